"""Data, initial values and monitors as R's `dump` text, in the forms that JAGS reads."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxgibbs import limits
from jaxgibbs.clients import seeds
from jaxgibbs.errors import DataError
from jaxgibbs.io.cells import Coded
from jaxgibbs.io.labelled import bare
from jaxgibbs.io.rtext import read_r_text
from jaxgibbs.io.text import read_text

if TYPE_CHECKING:
    from jaxgibbs.clients.monitors import Monitor


def read_dump(path: str) -> dict[str, ArrayLike]:
    """As in JAGS, a factor is its codes, and the names of cells mean nothing."""
    found: dict[str, ArrayLike] = {}
    for block in read_r_text(read_text(path, limits.DATA_BYTES, DataError), path):
        for name, labelled in block.items():
            value = bare(labelled)
            value = value.codes if isinstance(value, Coded) else value
            if (value.dtype == object) != (name == seeds.NAME):
                raise DataError(f"{path}: {name} must be {'text' if name == seeds.NAME else 'numeric'}")
            found[name] = " ".join(value.flat) if name == seeds.NAME else value
    return found


def dump(values: Mapping[str, ArrayLike]) -> str:
    """The `.RNG` items come first."""
    lines = []
    for name in sorted(values):
        value = values[name]
        lines.append(f'`{name}` <- "{value}"\n' if isinstance(value, str) else f"`{name}` <- \n{_array(value)}\n")
    return "".join(lines)


def dump_monitors(kind: str, monitors: Sequence[Monitor]) -> str:
    """A list that is named for the monitors' type, with the iteration and chain axes named."""
    items = []
    for own in sorted(monitors, key=lambda monitor: monitor.name):
        axes = [""] * len(own.shape) + ["iteration"] * (kind == "trace") + ["chain"] * (not own.pooled)
        values = own.values
        extents = f"structure({_extents(values)}, .Names = {_strings(axes)})"
        items.append(f'"{own.name}" = structure({_vector(values)}, .Dim = {extents})')
    return f"`{kind}` <-\nlist(" + ",\n".join(items) + ")\n"


def _array(value: ArrayLike) -> str:
    x = np.asarray(value, float)
    if x.ndim > 1:
        return f"structure({_vector(x)}, .Dim = {_extents(x)})"
    return _vector(x)[2:-1] if x.size == 1 else _vector(x)


def _vector(x: np.ndarray) -> str:
    """With every digit, so that a state which was valid stays so."""
    text = re.sub(r"\.0\b", "", ",".join(map(repr, x.ravel(order="F").astype(float).tolist())))
    return f"c({text.replace('nan', 'NA').replace('inf', 'Inf')})" if x.size else "numeric(0)"


def _extents(x: np.ndarray) -> str:
    return f"c({','.join(f'{n}L' for n in x.shape)})"


def _strings(texts: Sequence[str]) -> str:
    return 'c("' + '","'.join(texts) + '")'
