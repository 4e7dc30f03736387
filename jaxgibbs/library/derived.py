"""The functions that go with a distribution: `logdensity.X`, `dX`, `pX` and `qX`, and OpenBUGS's like them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jaxgibbs.library.records import (
    NONNEGATIVE,
    PROBABILITY,
    REAL,
    Array,
    Distribution,
    Domain,
    Formula,
    Function,
    Shape,
)
from jaxgibbs.library.supports import INDICATOR
from jaxgibbs.library.tails import both_tails, ends, invert
from jaxgibbs.numerics.special import constant

_NEARLY_WHOLE = 1e-8


def _each(xp: Any, holds: Array, rank: int) -> Array:
    return xp.all(holds, axis=tuple(range(-rank, 0))) if rank else holds


def _within(xp: Any, x: Array, domain: Domain) -> Array:
    holds = xp.isfinite(x) & (x > domain.lower if domain.open_lower else x >= domain.lower)
    holds = holds & (x < domain.upper if domain.open_upper else x <= domain.upper)
    return holds & (xp.abs(x - xp.round(x)) <= _NEARLY_WHOLE) if domain.whole else holds


def _valid(xp: Any, distribution: Distribution, *parameters: Array) -> Array:
    holds = xp.asarray(True)
    for parameter, value in zip(distribution.parameters, parameters, strict=True):
        inside = ~xp.isnan(value) if parameter.infinite else _within(xp, value, parameter.tolerated)
        holds = holds & _each(xp, inside, parameter.rank)
    for condition in distribution.conditions:
        holds = holds & condition.holds(xp, *parameters)
    return holds


def checked_log_density(xp: Any, distribution: Distribution, x: Array, *parameters: Array) -> Array:
    """The log density of any x: -inf outside the support, and NaN if a parameter is invalid."""
    lower, upper = ends(xp, distribution, *parameters)
    inside = _within(xp, x, distribution.values)
    known = _each(xp, ~xp.isnan(x), distribution.rank)
    if distribution.values.whole:
        x = xp.round(x)
    inside = _each(xp, inside & (x >= lower) & (x <= upper), distribution.rank)
    if distribution.value_condition is not None:
        inside = inside & distribution.value_condition.holds(xp, x, *parameters)
    # Outside, the formula runs at the centre: it then still exposes a bad matrix, and keeps gradients finite.
    centre = constant(xp, distribution.start(xp, *parameters)[0])
    value = distribution.log_density(xp, xp.where(inside[(..., *[None] * distribution.rank)], x, centre), *parameters)
    valid = _valid(xp, distribution, *parameters) & known & ~xp.isnan(value)
    return xp.where(valid, xp.where(inside, value, -np.inf), np.nan)


def _quantile(xp: Any, distribution: Distribution, p: Array, *parameters: Array) -> Array:
    if distribution.quantile is not None:
        x = distribution.quantile(xp, p, *parameters)
    else:
        lower, upper = ends(xp, distribution, *parameters)
        x = invert(xp, distribution, xp.log(p), xp.log1p(-p), *parameters)
        x = xp.where(p == 0, lower, xp.where(p == 1, upper, x))
    return xp.where(_valid(xp, distribution, *parameters) & (p >= 0) & (p <= 1), x, np.nan)


def derived_functions(distribution: Distribution) -> list[Function]:
    """`logdensity.X` and `dX` for the distribution `dX`, and with a `log_cdf` `pX`, `qX` and the log tails.

    OpenBUGS writes `pdf.X` and `cdf.X` for `dX` and `pX`, and has the deviance `dev.X`.
    """
    d = distribution
    ranks = (d.rank, *(parameter.rank for parameter in d.parameters))

    def shape(x: Shape, *parameters: Shape) -> Shape:
        expected = d.shape(*parameters) if d.shape else ()
        if tuple(x) != tuple(expected):
            raise ValueError(f"its first argument has shape {tuple(x)}, but the parameters imply {tuple(expected)}")
        return ()

    def function(prefixes: str, compute: Formula, values: Domain, continuous: bool) -> Function:
        name, *aliases = (own + name.removeprefix("d") for own in prefixes.split() for name in (d.name, *d.aliases))
        return Function(name, compute, ranks, shape if any(ranks) else None, values, continuous, tuple(aliases))

    def log_density(xp: Any, x: Array, *parameters: Array) -> Array:
        return checked_log_density(xp, d, x, *parameters)

    # A continuous density jumps at a bound that moves with the parameters.
    smooth = not d.rigid and (d.bounds is None or d.values.whole)
    functions = [function("logdensity.", log_density, REAL, smooth)]
    if d.support != INDICATOR:  # there dX is the implied value
        functions.append(function("d pdf.", lambda xp, *rest: xp.exp(log_density(xp, *rest)), NONNEGATIVE, smooth))
        functions.append(function("dev.", lambda xp, *rest: -2 * log_density(xp, *rest), REAL, smooth))
    smooth = not d.rigid_cdf and not d.values.whole
    if (log_cdf := d.log_cdf) is not None:

        def cdf(xp: Any, x: Array, *parameters: Array) -> Array:
            return xp.where(_valid(xp, d, *parameters) & ~xp.isnan(x), xp.exp(log_cdf(xp, x, *parameters)), np.nan)

        functions.append(function("p cdf.", cdf, PROBABILITY, smooth))

        def log_tail(side: int, xp: Any, x: Array, *parameters: Array) -> Array:
            return xp.where(_valid(xp, d, *parameters) & ~xp.isnan(x), both_tails(xp, d, x, *parameters)[side], np.nan)

        for side, prefix in enumerate(("logcdf.", "logsurvival.")):
            functions.append(function(prefix, functools.partial(log_tail, side), Domain(upper=0), smooth))
    if d.log_cdf is not None or d.quantile is not None:
        closed = Domain(d.values.lower, d.values.upper, whole=d.values.whole)
        smooth = smooth and d.quantile is not None
        functions.append(function("q", lambda xp, *values: _quantile(xp, d, *values), closed, smooth))
    return functions
