"""Continuous distributions on a half-line."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxgibbs.library.records import NONNEGATIVE, POSITIVE, Array, Distribution, Parameter
from jaxgibbs.library.shapes import around
from jaxgibbs.library.tails import with_tails
from jaxgibbs.numerics import variates
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.numerics.special import (
    LOG_2,
    LOG_PI,
    LOG_ROOT_2PI,
    Tails,
    beta_tails,
    clamp,
    gamma_tails,
    log1mexp,
    log_beta,
    normal_inverse,
    normal_tails,
)

_SHAPE, _RATE = Parameter("shape", POSITIVE), Parameter("rate", POSITIVE)
_FREEDOM = Parameter("degrees of freedom", POSITIVE)


def representable(xp: Any, x: Array) -> Array:
    """A draw that rounded to 0 or infinity, moved to the nearest float that can serve as a precision."""
    info = np.finfo(x.dtype)
    return clamp(xp, x, float(info.tiny), float(info.max))


def log_start(xp: Any, log_centre: Array, log_spread: Array) -> tuple[Array, Array]:
    """A start from a location and a spread on the log scale."""
    centre = xp.exp(xp.clip(log_centre, -80.0, 80.0))
    return around(xp, centre, centre * xp.minimum(log_spread, 3.0))


def hazard_tails(xp: Any, log_hazard: Array) -> Tails:
    """From the log of the cumulative hazard H = -log P(X > x). While H is tiny, P(X <= x) = H."""
    top = 0.99 * float(np.log(np.finfo(log_hazard.dtype).max))
    log_q = xp.where(log_hazard > top, -np.inf, -xp.exp(xp.minimum(log_hazard, top)))
    return xp.where(log_hazard < -40, log_hazard, log1mexp(xp, log_q)), log_q


def log_hazard_of(xp: Any, log_p: Array, log_q: Array) -> Array:
    """The inverse of `hazard_tails`."""
    hazard = -xp.where(log_p < log_q, log1mexp(xp, log_p), log_q)
    return xp.where(log_p < -40, log_p, xp.log(hazard))


def _log_gamma_ratio(xp: Any, noise: RandomStream, n: Array, m: Array) -> Array:
    """The log of an F(n, m) draw."""
    logs = variates.log_gamma(noise, xp.stack(xp.broadcast_arrays(n, m)) / 2)
    return logs[0] - logs[1] + xp.log(m / n)


LOGNORMAL = with_tails(
    Distribution(
        "dlnorm",
        (Parameter("mean of the log"), Parameter("precision of the log", POSITIVE)),
        log_density=lambda xp, x, m, t: 0.5 * xp.log(t) - 0.5 * t * xp.square(xp.log(x) - m) - xp.log(x) - LOG_ROOT_2PI,
        draw=lambda xp, noise, m, t: representable(xp, xp.exp(m + noise.normal(m.shape) / xp.sqrt(t))),
        start=lambda xp, m, t: log_start(xp, m, 1 / xp.sqrt(t)),
        values=POSITIVE,
        symbolic=True,
        normal_form=lambda xp, x, m, t: (xp.log(x) - m, t),
    ),
    lambda xp, x, m, t: normal_tails(xp, (xp.log(x) - m) * xp.sqrt(t)),
    lambda xp, log_p, log_q, m, t: xp.exp(m + normal_inverse(xp, log_p, log_q) / xp.sqrt(t)),
)

EXPONENTIAL = with_tails(
    Distribution(
        "dexp",
        (_RATE,),
        log_density=lambda xp, x, r: xp.log(r) - r * x,
        draw=lambda xp, noise, r: noise.exponential(r.shape) / r,
        start=lambda xp, r: (1 / r, 1 / r),
        values=NONNEGATIVE,
        symbolic=True,
    ),
    lambda xp, x, r: (log1mexp(xp, -r * x), -r * x),
    lambda xp, log_p, log_q, r: xp.exp(log_hazard_of(xp, log_p, log_q)) / r,
)

GAMMA = with_tails(
    Distribution(
        "dgamma",
        (_SHAPE, _RATE),
        log_density=lambda xp, x, a, r: a * xp.log(r) - xp.lgamma(a) + xp.times(a - 1.0, xp.log(x)) - r * x,
        draw=lambda xp, noise, a, r: representable(xp, variates.gamma(noise, a) / r),
        start=lambda xp, a, r: (a / r, xp.sqrt(a) / r),
        values=NONNEGATIVE,
        symbolic=True,
    ),
    lambda xp, x, a, r: gamma_tails(xp, a, xp.log(r) + xp.log(x)),
)

GENERALISED_GAMMA = with_tails(
    Distribution(
        "dgen.gamma",
        (_SHAPE, _RATE, Parameter("power", POSITIVE)),
        log_density=lambda xp, x, a, r, b: (
            xp.log(b) + a * b * xp.log(r) - xp.lgamma(a) + xp.times(a * b - 1.0, xp.log(x)) - xp.power(r * x, b)
        ),
        draw=lambda xp, noise, a, r, b: representable(xp, xp.exp(variates.log_gamma(noise, a) / b) / r),
        start=lambda xp, a, r, b: log_start(xp, xp.log(a) / b - xp.log(r), 1 / (b * xp.sqrt(a))),
        values=NONNEGATIVE,
        symbolic=True,
        aliases=("dggamma",),
    ),
    lambda xp, x, a, r, b: gamma_tails(xp, a, b * (xp.log(r) + xp.log(x))),
)

WEIBULL = with_tails(
    Distribution(
        "dweib",
        (_SHAPE, _RATE),
        log_density=lambda xp, x, v, r: xp.log(v) + xp.log(r) + xp.times(v - 1.0, xp.log(x)) - r * xp.power(x, v),
        draw=lambda xp, noise, v, r: representable(xp, xp.exp(xp.log(noise.exponential(v.shape) / r) / v)),
        start=lambda xp, v, r: log_start(xp, -xp.log(r) / v, 1 / v),
        values=NONNEGATIVE,
        symbolic=True,
        aliases=("dweibull",),
    ),
    lambda xp, x, v, r: hazard_tails(xp, xp.log(r) + v * xp.log(x)),
    lambda xp, log_p, log_q, v, r: xp.exp((log_hazard_of(xp, log_p, log_q) - xp.log(r)) / v),
)

CHI_SQUARED = with_tails(
    Distribution(
        "dchisqr",
        (_FREEDOM,),
        log_density=lambda xp, x, k: (
            xp.times(0.5 * k - 1.0, xp.log(x)) - 0.5 * x - 0.5 * LOG_2 * k - xp.lgamma(0.5 * k)
        ),
        draw=lambda xp, noise, k: 2 * variates.gamma(noise, k / 2),
        start=lambda xp, k: (k, xp.sqrt(2 * k)),
        values=NONNEGATIVE,
        symbolic=True,
        aliases=("dchisq",),
    ),
    lambda xp, x, k: gamma_tails(xp, k / 2, xp.log(x) - LOG_2),
)


def _f_density(xp: Any, x: Array, n: Array, m: Array) -> Array:
    scale = 0.5 * n * (xp.log(n) - xp.log(m)) - log_beta(xp, 0.5 * n, 0.5 * m)
    return scale + xp.times(0.5 * n - 1.0, xp.log(x)) - 0.5 * (n + m) * xp.log1p(n * x / m)


F = with_tails(
    Distribution(
        "df",
        (Parameter("numerator degrees of freedom", POSITIVE), Parameter("denominator degrees of freedom", POSITIVE)),
        log_density=_f_density,
        draw=lambda xp, noise, n, m: representable(xp, xp.exp(_log_gamma_ratio(xp, noise, n, m))),
        start=lambda xp, n, m: log_start(xp, 0 * n, xp.sqrt(2 / n + 2 / m)),
        values=NONNEGATIVE,
        symbolic=True,
    ),
    lambda xp, x, n, m: beta_tails(xp, n / 2, m / 2, xp.log(n / m) + xp.log(x)),
)

PARETO = with_tails(
    Distribution(
        "dpar",
        (_SHAPE, Parameter("lower bound", POSITIVE)),
        log_density=lambda xp, x, a, c: xp.log(a) + a * xp.log(c) - (a + 1.0) * xp.log(x),
        draw=lambda xp, noise, a, c: representable(xp, c * xp.exp(noise.exponential(a.shape) / a)),
        start=lambda xp, a, c: (c * xp.exp(LOG_2 / xp.maximum(a, 0.5)), c / xp.maximum(a, 0.5)),
        values=POSITIVE,
        bounds=lambda xp, a, c: (c, None),
        symbolic=True,
    ),
    lambda xp, x, a, c: (log1mexp(xp, -a * xp.log(x / c)), -a * xp.log(x / c)),
    lambda xp, log_p, log_q, a, c: c * xp.exp(-log_q / a),
)


def _scaled_gamma_density(xp: Any, x: Array, s: Array, k: Array) -> Array:
    """x s^2 is F(k, 1)."""
    scale = 0.5 * k * xp.log(k) + k * xp.log(s) - xp.lgamma(0.5 * k) + xp.lgamma(0.5 * (k + 1.0)) - 0.5 * LOG_PI
    return scale + xp.times(0.5 * k - 1.0, xp.log(x)) - 0.5 * (k + 1.0) * xp.log1p(k * xp.square(s) * x)


SCALED_GAMMA = with_tails(
    Distribution(
        "dscaled.gamma",
        (Parameter("scale", POSITIVE), _FREEDOM),
        log_density=_scaled_gamma_density,
        draw=lambda xp, noise, s, k: representable(xp, xp.exp(_log_gamma_ratio(xp, noise, k, 1.0)) / (s * s)),
        start=lambda xp, s, k: log_start(xp, -2 * xp.log(s), xp.sqrt(2 + 2 / k)),
        values=POSITIVE,
        symbolic=True,
    ),
    lambda xp, x, s, k: beta_tails(xp, k / 2, 0.5, xp.log(k * s * s) + xp.log(x)),
)

RECORDS = (LOGNORMAL, EXPONENTIAL, GAMMA, GENERALISED_GAMMA, WEIBULL, CHI_SQUARED, F, PARETO, SCALED_GAMMA)
