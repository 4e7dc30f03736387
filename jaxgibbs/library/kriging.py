"""Gaussian processes on points of the plane, whose correlation falls with distance."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jaxgibbs.library import shapes
from jaxgibbs.library.multivariate import NORMAL_BY_COVARIANCE
from jaxgibbs.library.records import POSITIVE, Array, Condition, Distribution, Domain, Formula, Parameter

Points = tuple[Array, Array]  # their x and y


def distances(xp: Any, a: Points, b: Points) -> Array:
    """A row for each of the first points, and a column for each of the second."""
    row, column = np.indices((xp.length(a[0]), xp.length(b[0])))
    return xp.sqrt(xp.square(a[0][..., row] - b[0][..., column]) + xp.square(a[1][..., row] - b[1][..., column]))


def _over_matrix(xp: Any, x: Array) -> Array:
    return xp.spread(xp.spread(x))


def _powered_exponential(xp: Any, d: Array, phi: Array, kappa: Array) -> Array:
    """exp(-(phi d)^kappa), in a form that has slopes at d = 0."""
    logs = _over_matrix(xp, xp.log(phi)) + xp.log(xp.where(d > 0, d, 1.0))
    return xp.exp(xp.where(d > 0, -1.0, 0.0) * xp.exp(_over_matrix(xp, kappa) * logs))


def _disc(xp: Any, d: Array, alpha: Array) -> Array:
    """The share of a disc of diameter alpha that another covers at the distance d."""
    ratio = d / _over_matrix(xp, alpha)
    near = xp.where(ratio < 1, ratio, 0.0)
    return xp.where(ratio < 1, (xp.arccos(near) - near * xp.sqrt(1 - xp.square(near))) * (2 / math.pi), 0.0)


def _are_distinct(xp: Any, mean: Array, x: Array, y: Array, *rest: Array) -> Array:
    same = xp.where(distances(xp, (x, y), (x, y)) > 0, 0.0, 1.0)
    return xp.inner(same, same) <= xp.length(x)


def _process(name: str, correlation: Formula, *own: Parameter) -> Distribution:
    def as_normal(formula: Formula | None) -> Formula:
        assert formula

        def restated(xp: Any, first: Any, mean: Array, x: Array, y: Array, t: Array, *rest: Array) -> Any:
            covariance = correlation(xp, distances(xp, (x, y), (x, y)), *rest) / _over_matrix(xp, t)
            return formula(xp, first, mean, covariance)

        return restated

    return Distribution(
        name,
        (*(Parameter(own, rank=1) for own in ("mean", "x coordinates", "y coordinates")), _PRECISION, *own),
        log_density=as_normal(NORMAL_BY_COVARIANCE.log_density),
        draw=as_normal(NORMAL_BY_COVARIANCE.draw),
        start=lambda xp, mean, x, y, t, *rest: shapes.around(xp, mean, xp.spread(1 / xp.sqrt(t))),
        rank=1,
        shape=shapes.vector,
        conditions=(Condition(_are_distinct, "points that all differ"),),
        symbolic=True,
        rigid=(1, 2),
        normal_form=as_normal(NORMAL_BY_COVARIANCE.normal_form),
    )


_PRECISION, _POWER = Parameter("precision", POSITIVE), Parameter("power kappa", Domain(0, 2, open_lower=True))

# Each is (xp, distances, *the parameters after the precision).
CORRELATIONS: dict[str, Formula] = {"spatial.exp": _powered_exponential, "spatial.disc": _disc}
RECORDS = (
    _process("spatial.exp", _powered_exponential, Parameter("decay rate phi", POSITIVE), _POWER),
    _process("spatial.disc", _disc, Parameter("range alpha", POSITIVE)),
)
