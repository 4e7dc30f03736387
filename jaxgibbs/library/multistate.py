"""Markov processes in continuous time, as in JAGS's `msm` module: the matrix exponential and `dmstate`."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxgibbs.library import matrices, shapes
from jaxgibbs.library.backend import Backend
from jaxgibbs.library.discrete import CATEGORICAL
from jaxgibbs.library.records import BINARY, NONNEGATIVE, Array, Condition, Distribution, Function, Parameter, Shape
from jaxgibbs.numerics import matrix_exponential, variates

_STATE = CATEGORICAL.values
_ROW_SLACK = 1e-6  # by which a row of rates may miss a sum of 0, as in JAGS


def _table(xp: Backend, time: Array, rates: Array) -> Array:
    """The log transition probabilities, row after row."""
    logs = matrix_exponential.log_transitions(xp, time, rates)
    return logs.reshape(*logs.shape[:-2], -1)


def _are_rates(xp: Backend, rates: Array) -> Array:
    size = rates.shape[-1]
    slack = _ROW_SLACK + 4 * size * float(np.finfo(rates.dtype).eps) * xp.max(xp.abs(rates), axis=-1)
    signs = xp.all((rates >= 0) | np.eye(size, dtype=bool), axis=(-2, -1))
    return signs & xp.all(xp.abs(xp.total(rates)) <= slack, axis=-1)


_TABLE = Function(matrices.TRANSITIONS, _table, (0, 2), lambda time, rates: (rates[0] ** 2,))
_ARE_RATES = Function("are rates", _are_rates, (2,), shapes.scalar, BINARY, continuous=False)


def _call(xp: Any, function: Function, *arguments: Array) -> Array:
    """On arrays the function runs, and on symbolic values it becomes one node."""
    return function.compute(xp, *arguments) if isinstance(xp, Backend) else xp.call(function, *arguments)


def _log_density(xp: Any, x: Array, before: Array, time: Array, rates: Array) -> Array:
    """The states only pick from a table, so a sum over hidden states computes no exponential again."""
    return xp.pick(_call(xp, _TABLE, time, rates), (before - 1) * xp.length(rates) + x)


def _log_chances(xp: Backend, before: Array, time: Array, rates: Array) -> Array:
    """Of each state at the end of the time."""
    logs = matrix_exponential.log_transitions(xp, time, rates)
    return xp.pick(xp.swapaxes(logs, -1, -2), xp.spread(before))


def _shape(before: Shape, time: Shape, rates: Shape) -> Shape:
    shapes.square(rates)
    return ()


MULTISTATE = Distribution(
    "dmstate",
    (Parameter("earlier state", _STATE), Parameter("time", NONNEGATIVE), Parameter("rates", rank=2)),
    log_density=_log_density,
    draw=lambda xp, noise, *parameters: variates.categorical(noise, _log_chances(xp, *parameters)) + 1,
    start=lambda xp, *parameters: CATEGORICAL.start(xp, xp.exp(_log_chances(xp, *parameters))),
    values=_STATE,
    bounds=lambda xp, before, time, rates: (None, xp.length(rates)),
    shape=_shape,
    conditions=(
        Condition(
            lambda xp, before, time, rates: _call(xp, _ARE_RATES, rates),
            "rates that are at least 0 off the diagonal, and that add up to 0 in each row",
        ),
        Condition(lambda xp, before, time, rates: before <= xp.length(rates), "an earlier state with a row of rates"),
    ),
    symbolic=True,
)

RECORDS = (MULTISTATE,)
FUNCTIONS = (Function("mexp", matrix_exponential.exponential, (2,), shapes.square),)
