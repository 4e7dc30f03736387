"""A user's function from a covariate of all the cases to a value for each, such as one that standardises.

Its summaries are hidden in its code, so it is tried on the fitted covariate to see what it does.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxgibbs.errors import DataError
from jaxgibbs.language.syntax import Call
from jaxgibbs.library.backend import NUMPY, Backend
from jaxgibbs.library.records import Array, Function
from jaxgibbs.predict.as_fitted import AS_FITTED


def _rescaled(xp: Backend, new: Array, before: Array, after: Array, axis: int) -> Array:
    """New values on the line that leads from the fitted values `before` to those `after`, along an axis."""
    centre, level = (xp.mean(x, axis, keepdims=True) for x in (before, after))
    spread = xp.sum((before - centre) ** 2, axis, keepdims=True)
    slope = xp.sum((before - centre) * (after - level), axis, keepdims=True) / xp.where(spread > 0, spread, 1.0)
    return level + slope * (new - centre)


def _rescaling(rank: int, axis: int) -> Function:
    def compute(xp: Backend, new: Array, before: Array, after: Array) -> Array:
        return _rescaled(xp, new, before, after, axis - rank)

    return Function(f"axis {axis} of {rank} rescaled{AS_FITTED}", compute, (rank,) * 3, lambda new, *_: new)


RESCALINGS = {(rank, axis): _rescaling(rank, axis) for rank in (1, 2) for axis in range(rank)}


def rescaling(call: Call, function: Function, values: Sequence[np.ndarray], at: int, axis: int) -> Function | None:
    """What carries the fitted call over to new cases, or None if no case's result depends on the cases far after it.

    The cases lie along `axis` of the argument `at`. A function that summarises them must only shift and scale.
    """
    fitted, count = values[at], values[at].shape[axis]

    def result(x: np.ndarray) -> np.ndarray:
        return np.asarray(function.compute(NUMPY, *values[:at], x, *values[at + 1 :]))

    def with_last(value: np.ndarray) -> np.ndarray:
        return np.concatenate([np.delete(fitted, -1, axis), value], axis)

    def close(a: np.ndarray, b: np.ndarray) -> bool:
        return np.allclose(a, b, rtol=0, atol=1e-7 * np.abs(b[np.isfinite(b)]).max(initial=0), equal_nan=True)

    before = result(fitted)
    if before.shape.count(count) != 1 and before.shape != fitted.shape:
        return None  # a result for each pair of cases, or for none
    along = axis if before.shape == fitted.shape else before.shape.index(count)
    low, high = fitted.min(axis, keepdims=True), fitted.max(axis, keepdims=True)
    beyond = [high + 0.7 * (high - low) + 0.1, np.where(low > 0, 0.3 * low, low - 0.7 * (high - low) - 0.1)]
    trials = [(x, result(x)) for x in map(with_last, beyond)]
    early = np.arange((count + 1) // 2)
    if all(close(y.take(early, along), before.take(early, along)) or np.isnan(y).all() for _, y in trials):
        return None
    if before.shape == fitted.shape and all(
        close(_rescaled(NUMPY, x, x, y, axis), y) for x, y in [(fitted, before), *trials]
    ):
        return RESCALINGS[fitted.ndim, axis]
    raise DataError(
        f"{call.name} summarises the fitted cases in its own code, and would do so afresh for the new data",
        call.span,
        "Compute the summaries in the model and pass them as arguments, as in f(x[], mean(x[])). To apply it to the "
        "new data on purpose, give its result as data.",
    )
