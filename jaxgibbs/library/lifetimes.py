"""The distributions of waiting times and extremes that OpenBUGS adds to those of JAGS."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from jaxgibbs.library.discrete import NEGATIVE_BINOMIAL
from jaxgibbs.library.positive import WEIBULL, hazard_tails, log_hazard_of, log_start, representable
from jaxgibbs.library.records import NONNEGATIVE, POSITIVE, Array, Distribution, Domain, Formula, Parameter
from jaxgibbs.library.shapes import around
from jaxgibbs.library.tails import with_tails
from jaxgibbs.numerics import variates
from jaxgibbs.numerics.special import LOG_2, LOG_ROOT_2PI, Tails, log1mexp, logistic_tails, normal_tails

_LOCATION, _SCALE = Parameter("location"), Parameter("scale", POSITIVE)
_SHAPE, _RATE = Parameter("shape", POSITIVE), Parameter("rate", POSITIVE)


def _by_hazard(record: Distribution, log_hazard: Formula, inverse: Formula, falling: bool = False) -> Distribution:
    """With the tails and draws of a law under which H(x) is a standard exponential. The formulas are of log H.

    H is the cumulative hazard, or if it is `falling` that of -x.
    """
    order = slice(None, None, -1 if falling else 1)
    return with_tails(
        replace(record, draw=lambda xp, noise, *own: inverse(xp, xp.log(noise.exponential(own[0].shape)), *own)),
        lambda xp, x, *own: hazard_tails(xp, log_hazard(xp, x, *own))[order],
        lambda xp, log_p, log_q, *own: inverse(xp, log_hazard_of(xp, *(log_p, log_q)[order]), *own),
    )


GOMPERTZ = _by_hazard(
    Distribution(
        "dgpz",
        (_SHAPE, _RATE),
        log_density=lambda xp, x, a, r: xp.log(r) + a * x - r / a * xp.expm1(a * x),
        draw=None,
        start=lambda xp, a, r: (xp.log1p(LOG_2 * a / r) / a, 1 / (a + r)),
        values=NONNEGATIVE,
    ),
    lambda xp, x, a, r: xp.log(r / a) + a * x + log1mexp(xp, -a * x),
    lambda xp, log_h, a, r: xp.softplus(log_h + xp.log(a / r)) / a,
)

LOG_LOGISTIC = with_tails(
    Distribution(
        "dlog.logis",
        (_SHAPE, _SCALE),
        log_density=lambda xp, x, b, s: (
            xp.log(b) - xp.log(x) + b * (xp.log(x) - xp.log(s)) - 2.0 * xp.softplus(b * (xp.log(x) - xp.log(s)))
        ),
        draw=lambda xp, noise, b, s: representable(xp, s * xp.exp(xp.special.logit(noise.uniform(b.shape)) / b)),
        start=lambda xp, b, s: log_start(xp, xp.log(s), 2 / b),
        values=POSITIVE,
        symbolic=True,
    ),
    lambda xp, x, b, s: logistic_tails(xp, b * xp.log(x / s)),
    lambda xp, log_p, log_q, b, s: s * xp.exp((log_p - log_q) / b),
)


def _inverse_gaussian_tails(xp: Any, x: Array, m: Array, k: Array) -> Tails:
    root = xp.sqrt(k / x)
    below, above = normal_tails(xp, root * (x / m - 1))
    mirrored = 2 * k / m + normal_tails(xp, -root * (x / m + 1))[0]
    return xp.logaddexp(below, mirrored), above + log1mexp(xp, xp.minimum(mirrored - above, 0.0))


INVERSE_GAUSSIAN = with_tails(
    Distribution(
        "dinv.gauss",
        (Parameter("mean", POSITIVE), _SHAPE),
        log_density=lambda xp, x, m, k: (
            0.5 * xp.log(k) - 1.5 * xp.log(x) - 0.5 * k * xp.square(x / m - 1.0) / x - LOG_ROOT_2PI
        ),
        draw=lambda xp, noise, m, k: variates.inverse_gaussian(noise, m, k),
        start=lambda xp, m, k: log_start(xp, -xp.log(1 / m + 1 / k), xp.sqrt(m / k)),
        values=POSITIVE,
        symbolic=True,
    ),
    _inverse_gaussian_tails,
)

SHIFTED_WEIBULL = _by_hazard(
    Distribution(
        "dweib3",
        (_SHAPE, _RATE, Parameter("lower bound")),
        log_density=lambda xp, x, v, r, c: WEIBULL.log_density(xp, x - c, v, r),
        draw=None,
        start=lambda xp, v, r, c: around(xp, c + WEIBULL.start(xp, v, r)[0], WEIBULL.start(xp, v, r)[1]),
        bounds=lambda xp, v, r, c: (c, None),
        symbolic=True,
    ),
    lambda xp, x, v, r, c: xp.log(r) + v * xp.log(x - c),
    lambda xp, log_h, v, r, c: c + xp.exp((log_h - xp.log(r)) / v),
)

GUMBEL = _by_hazard(
    Distribution(
        "dgumbel",
        (_LOCATION, _RATE),
        log_density=lambda xp, x, m, r: xp.log(r) - r * (x - m) - xp.exp(r * (m - x)),
        draw=None,
        start=lambda xp, m, r: around(xp, m, 1.3 / r),
        symbolic=True,
    ),
    lambda xp, x, m, r: -r * (x - m),
    lambda xp, log_h, m, r: m - log_h / r,
    falling=True,
)

_TINY = 1e-8  # a shape below which the next term of a series is lost in rounding


def _unbent(xp: Any, x: Array, m: Array, s: Array, e: Array) -> Array:
    """log(1 + e z) / e of the standardised value z, which is z at e = 0."""
    z, small = (x - m) / s, xp.abs(e) < _TINY
    return xp.where(small, z - 0.5 * e * xp.square(z), xp.log1p(e * z) / xp.where(small, 1.0, e))


def _bent(xp: Any, y: Array, m: Array, s: Array, e: Array) -> Array:
    """The inverse of `_unbent`."""
    small = xp.abs(e) < _TINY
    return m + s * xp.where(small, y + 0.5 * e * y * y, xp.expm1(e * y) / xp.where(small, 1.0, e))


def _end(xp: Any, m: Array, s: Array, e: Array, side: float) -> Array:
    """Where 1 + e z is 0, if that is on this side (-1 or 1) of the location."""
    return xp.where(side * e < 0, m - s / xp.where(side * e < 0, e, 1.0), side * math.inf)


def _extreme_density(xp: Any, x: Array, m: Array, s: Array, e: Array) -> Array:
    y = _unbent(xp, x, m, s, e)
    return 0.0 - xp.log(s) - (1.0 + e) * y - xp.exp(0.0 - y)


EXTREME_VALUE = _by_hazard(
    Distribution(
        "dgev",
        (_LOCATION, _SCALE, Parameter("shape")),
        log_density=_extreme_density,
        draw=None,
        start=lambda xp, m, s, e: around(xp, m + 0 * e, s),
        bounds=lambda xp, m, s, e: (_end(xp, m, s, e, -1.0), _end(xp, m, s, e, 1.0)),
        symbolic=True,
    ),
    lambda xp, x, *own: -_unbent(xp, x, *own),
    lambda xp, log_h, *own: _bent(xp, -log_h, *own),
    falling=True,
)

GENERALISED_PARETO = _by_hazard(
    Distribution(
        "dgpar",
        (Parameter("lower bound"), _SCALE, Parameter("shape")),
        log_density=lambda xp, x, m, s, e: 0.0 - xp.log(s) - (1.0 + e) * _unbent(xp, x, m, s, e),
        draw=None,
        start=lambda xp, m, s, e: around(xp, m + s / (1.5 + xp.abs(e)), s / (1.5 + xp.abs(e))),
        bounds=lambda xp, m, s, e: (m, _end(xp, m, s, e, 1.0)),
        symbolic=True,
    ),
    lambda xp, x, *own: xp.log(_unbent(xp, x, *own)),
    lambda xp, log_h, *own: _bent(xp, xp.exp(log_h), *own),
)


def _geometric(first: int) -> Distribution:
    """The failures before a success, plus `first`."""

    def tails(xp: Any, x: Array, p: Array) -> Tails:
        log_q = (x - first + 1) * xp.log1p(-p)
        return log1mexp(xp, log_q), log_q

    record = Distribution(
        f"dgeom{first}",
        NEGATIVE_BINOMIAL.parameters[:1],
        log_density=lambda xp, x, p: xp.log(p) + xp.times(x - float(first), xp.log1m(p)),
        draw=lambda xp, noise, p: first + xp.floor(noise.exponential(p.shape) / -xp.log1p(-p)),
        start=lambda xp, p: (first + xp.floor((1 - p) / p), xp.sqrt(1 - p) / p),
        values=Domain(first, whole=True),
        symbolic=True,
    )
    return with_tails(record, tails)


RECORDS = (
    GOMPERTZ,
    LOG_LOGISTIC,
    INVERSE_GAUSSIAN,
    SHIFTED_WEIBULL,
    GUMBEL,
    EXTREME_VALUE,
    GENERALISED_PARETO,
    _geometric(0),
    _geometric(1),
)
