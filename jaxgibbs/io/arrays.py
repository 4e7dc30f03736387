"""Python, NumPy, JAX and pandas values to fresh float64 arrays."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgibbs import limits
from jaxgibbs.errors import DataError
from jaxgibbs.io.cells import Coded, Place, Value, interpret, tidy

MAX_AXES = 32


def convert(value: Any, name: str) -> Value:
    """The array or the codes that a value stands for. `name` is what messages call it."""
    if isinstance(value, Coded):
        return _category(value.codes, value.labels, value.declared)
    if isinstance(value, Mapping):
        raise DataError(f"{name} holds named values", remedy="Give each variable as a number or a list of its own.")
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(getattr(value, "dtype", None), pandas.CategoricalDtype):
        factor = pandas.Categorical(value)
        return _category(factor.codes + 1.0, tuple(map(str, factor.categories)), True)
    if hasattr(value, "toarray"):  # a SciPy sparse matrix
        check_size(math.prod(value.shape), name)
        value = value.toarray()
    if hasattr(value, "__array__"):
        array = _as_array(value, name)
        check_size(array.size, name)
        # bfloat16 is no NumPy float, but casts like one.
        if array.dtype.kind in "biuf" or np.can_cast(array.dtype, np.float64):
            numbers = np.array(array, dtype=np.float64, order="C")
            if np.ma.isMaskedArray(array):
                numbers[np.ma.getmaskarray(array)] = np.nan
            return numbers
        shape, cells = array.shape, list(array.ravel()) if array.dtype.kind in "mM" else array.ravel().tolist()
    else:
        shape, cells = _flatten(value, name)
    return reshape(interpret(cells, _subscripts(name, shape)), shape)


def _category(codes: np.ndarray, labels: Sequence[str], declared: bool) -> Coded:
    """Fresh codes, in which labels that look the same are one."""
    positions: dict[str, int] = {}
    table = [positions.setdefault(tidy(label), len(positions) + 1) for label in labels]
    return Coded(Coded(codes, tuple(labels)).look_up(table), tuple(positions), declared)


def reshape(value: Value, shape: tuple[int, ...], order: Any = "C") -> Value:
    if isinstance(value, Coded):
        return replace(value, codes=value.codes.reshape(shape, order=order))
    return value.reshape(shape, order=order)


def check_size(cells: int, name: str) -> None:
    if cells > limits.CELLS:
        raise DataError(f"{name} has {cells:,} cells, more than the limit of {limits.CELLS:,}")


def _as_array(value: Any, name: str) -> np.ndarray:
    try:
        return value if np.ma.isMaskedArray(value) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as fault:
        raise DataError(
            f"{name} cannot be read as an array: {str(fault).splitlines()[0]}",
            remedy="Data must be concrete values, outside jax.jit.",
        ) from None


def _subscripts(name: str, shape: Sequence[int]) -> Place:
    def place(position: int) -> str:
        return f"{name}[{','.join(str(i + 1) for i in np.unravel_index(position, shape))}]" if shape else name

    return place


def _is_nested(kind: type) -> bool:
    if issubclass(kind, str | bytes | np.generic):
        return False
    return issubclass(kind, Sequence) or hasattr(kind, "__array__")


def _flatten(value: Any, name: str) -> tuple[tuple[int, ...], list[Any]]:
    """The shape and the cells of nested lists, one axis at a time. NumPy would drop the masks of inner arrays."""
    shape: list[int] = []
    cells = [value]
    while nested := {kind for kind in set(map(type, cells)) if _is_nested(kind)}:
        if any(hasattr(kind, "__array__") for kind in nested):
            check_size(sum(getattr(cell, "size", 1) for cell in cells if isinstance(cell, np.ndarray)), name)
            cells = [_unpack(cell, name) if hasattr(cell, "__array__") else cell for cell in cells]
            continue
        lengths = [len(cell) if type(cell) in nested else None for cell in cells]
        length = lengths[0]
        if length is None or lengths.count(length) < len(cells):
            odd, place = next(i for i, n in enumerate(lengths) if n != length), _subscripts(name, shape)
            sizes = ["is a single value" if n is None else f"has {n} values" for n in (length, lengths[odd])]
            raise DataError(
                f"{place(0)} {sizes[0]} but {place(odd)} {sizes[1]}",
                remedy="An array is rectangular: fill short rows with NA (None in Python, null in JSON).",
            )
        shape.append(length)
        check_size(len(cells) * length, name)
        if len(shape) > MAX_AXES:
            raise DataError(f"{name} has more than {MAX_AXES} dimensions")
        cells = list(itertools.chain.from_iterable(cells))
    return tuple(shape), cells


def _unpack(cell: Any, name: str) -> Any:
    array = _as_array(cell, name)
    return (array.astype(str) if array.dtype.kind in "mM" else array).tolist()
