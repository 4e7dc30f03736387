"""Reads and checks the values at which a user holds nodes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgibbs.compiled.model import Compiled
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.errors import DataError, ModelError, closest
from jaxgibbs.initialize.inits import check_support, flat_values
from jaxgibbs.results.fit import Fit

FIXED = "fixed"  # the attribute of a fit that has the values held in it, as JSON


def read_fixed(compiled: Compiled, fixed: Any) -> dict[str, np.ndarray]:
    """Flat arrays by name, NaN in the cells that stay free. One number holds every cell that has a distribution."""
    joint, found = compiled.joint, {}
    for name, value in compiled.arranger.fixed(fixed).items():
        random = _random_cells(joint, name)
        array = joint.arrays[name]
        flat = flat_values(array, value, "fixed value") if value.ndim else np.where(random, value, np.nan)
        if (clash := ~np.isnan(flat) & ~random).any():
            problem = f"cannot fix {array.label(int(clash.argmax()))}, which has no distribution"
            raise DataError(problem, array.statements[0].relation.span, "Make that fixed value NA.")
        for latent in joint.latents:
            if latent.name == name:
                check_support(latent, flat[latent.cells], "fixed value")
        found[name] = flat
    return found


def _random_cells(joint: FactorGraph, name: str) -> np.ndarray:
    names = list(dict.fromkeys(statement.array.name for statement in joint.relations.leaves))
    if name not in names:
        if name in joint.arrays and (statements := joint.arrays[name].statements):
            problem = f"cannot fix {name}, which is computed from other nodes"
            raise ModelError(problem, statements[0].relation.span, "Fix the nodes that it is computed from.")
        if name in joint.arrays:
            raise ModelError(f"cannot fix {name}, which is data", None, "Build the model with the other value.")
        near = closest(name.partition("[")[0], names)
        remedy = f"Did you mean {near}?" if near else f"The nodes with a distribution are {', '.join(names)}."
        remedy += " Give a whole array, with NaN in the cells that stay free." * ("[" in name)
        raise ModelError(f"cannot fix {name}, which is not a variable of the model", None, remedy)
    random = np.zeros(joint.arrays[name].size, bool)
    for statement in joint.arrays[name].statements:
        random[statement.cells] = statement in joint.relations.leaves
    return random


def holding(compiled: Compiled, fixed: Mapping[str, np.ndarray]) -> Compiled:
    """The model with the fixed values as data. So they are checked as data are, and other values compile nothing."""
    values = dict(compiled.data.values)
    for name, flat in fixed.items():
        array = compiled.joint.arrays[name]
        if array.data is not None:
            if (clash := array.ever_given & ~np.isnan(flat) & np.atleast_2d(array.data != flat).any(axis=0)).any():
                problem = f"cannot fix {array.label(int(clash.argmax()))}, which is observed"
                raise DataError(problem, array.statements[0].relation.span, "Make that fixed value NA.")
            flat = np.where(np.isnan(flat), array.data, flat)
        values[name] = flat.reshape(flat.shape[:-1] + array.shape)
    if not fixed:
        return compiled
    data = replace(compiled.data, values=values)
    return Compiled(
        compiled.program, data, compiled.library, compiled.plain, compiled.batched, compiled.numbers, compiled.seed
    )


def fixed_in(compiled: Compiled, fit: Fit) -> dict[str, np.ndarray]:
    """The values that were held in a fit, with NaN in the cells that were free."""
    stored = json.loads(getattr(fit, "attrs", {}).get(FIXED, "{}"))
    arrays = compiled.joint.arrays
    if any(name not in arrays or len(x) != arrays[name].size for name, x in stored.items()):
        raise ModelError("the fit was made with another model", None, "Ask the Model that made it.")
    return {name: np.array(x, float).reshape(arrays[name].shape) for name, x in stored.items()}


def as_sampled(compiled: Compiled, fit: Fit) -> Compiled:
    """The model on which the chains of a fit ran."""
    return holding(compiled, {name: x.ravel() for name, x in fixed_in(compiled, fit).items()})
