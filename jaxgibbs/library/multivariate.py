"""Distributions of real vectors and of positive definite matrices."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from jaxgibbs.library import shapes
from jaxgibbs.library.continuous import t_scale
from jaxgibbs.library.records import POSITIVE, Array, Condition, Distribution, Parameter
from jaxgibbs.library.supports import POSITIVE_DEFINITE
from jaxgibbs.numerics import dense, variates
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.numerics.special import LOG_2, LOG_PI, LOG_ROOT_2PI

_MEAN, _PRECISION = Parameter("mean", rank=1), Parameter("precision matrix", rank=2)
_FREEDOM = Parameter("degrees of freedom", POSITIVE)
_DEFINITE = Condition(lambda xp, x, *parameters: xp.isfinite(xp.logdet(x)), "a symmetric positive definite matrix")


def _diagonal(xp: Any, m: Array) -> Array:
    return xp.diagonal(m, axis1=-2, axis2=-1)


def _diagonal_matrix(xp: Any, v: Array) -> Array:
    return v[..., None] * xp.eye(v.shape[-1], dtype=v.dtype)


def _centred_draw(xp: Any, noise: RandomStream, precision: Array) -> Array:
    """With precision L L', solves L' x = z."""
    z = noise.normal((*precision.shape[:-1], 1))
    return dense.solve_lower(jnp, xp.cholesky(precision), z, transpose=True)[..., 0]


def _marginal_sd(xp: Any, precision: Array) -> Array:
    return xp.sqrt(_diagonal(xp, xp.inverse(precision)))


NORMAL = Distribution(
    "dmnorm",
    (_MEAN, _PRECISION),
    log_density=lambda xp, x, m, p: 0.5 * xp.logdet(p) - 0.5 * xp.quadratic(p, x - m) - LOG_ROOT_2PI * xp.length(m),
    draw=lambda xp, noise, m, p: m + _centred_draw(xp, noise, p),
    start=lambda xp, m, p: shapes.around(xp, m, _marginal_sd(xp, p)),
    rank=1,
    shape=shapes.mean_and_matrix,
    symbolic=True,
    normal_form=lambda xp, x, m, p: (x - m, p),
)

NORMAL_BY_COVARIANCE = Distribution(
    "dmnorm.vcov",
    (_MEAN, Parameter("covariance matrix", rank=2)),
    log_density=lambda xp, x, m, v: (
        -0.5 * xp.logdet(v) - 0.5 * xp.quadratic(xp.inverse(v), x - m) - LOG_ROOT_2PI * xp.length(m)
    ),
    draw=lambda xp, noise, m, v: m + xp.total(xp.cholesky(v) * noise.normal(m.shape)[..., None, :]),
    start=lambda xp, m, v: shapes.around(xp, m, xp.sqrt(_diagonal(xp, v))),
    rank=1,
    shape=shapes.mean_and_matrix,
    symbolic=True,
    normal_form=lambda xp, x, m, v: (x - m, xp.inverse(v)),
)


def _t_density(xp: Any, x: Array, m: Array, p: Array, k: Array) -> Array:
    size = xp.length(m)
    scale = xp.lgamma(0.5 * (k + size)) - xp.lgamma(0.5 * k) - 0.5 * size * (xp.log(k) + LOG_PI)
    return scale + 0.5 * xp.logdet(p) - 0.5 * (k + size) * xp.log1p(xp.quadratic(p, x - m) / k)


STUDENT = Distribution(
    "dmt",
    (Parameter("location", rank=1), _PRECISION, _FREEDOM),
    log_density=_t_density,
    draw=lambda xp, noise, m, p, k: m + _centred_draw(xp, noise, p) * xp.spread(t_scale(xp, noise, k)),
    start=lambda xp, m, p, k: shapes.around(
        xp, m, _marginal_sd(xp, p) * xp.spread(xp.sqrt(1 + 2 / xp.maximum(k, 1.0)))
    ),
    rank=1,
    shape=shapes.mean_and_matrix,
    symbolic=True,
)


def _log_multigamma(xp: Any, half: Array, size: int) -> Array:
    value = xp.lgamma(half) + 0.25 * size * (size - 1) * LOG_PI
    for j in range(1, size):
        value = value + xp.lgamma(half - 0.5 * j)
    return value


def _wishart_density(xp: Any, x: Array, r: Array, k: Array) -> Array:
    size = xp.length(r)
    scale = 0.5 * k * xp.logdet(r) - 0.5 * LOG_2 * size * k - _log_multigamma(xp, 0.5 * k, size)
    return scale + 0.5 * (k - (size + 1.0)) * xp.logdet(x) - 0.5 * xp.inner(r, x)


def _wishart_start(xp: Any, r: Array, k: Array) -> tuple[Array, Array]:
    v, k = xp.inverse(r), xp.asarray(k)[..., None, None]
    variances = _diagonal(xp, v)
    return k * v, xp.sqrt(k * (v * v + variances[..., :, None] * variances[..., None, :]))


WISHART = Distribution(
    "dwish",
    (Parameter("rate matrix", rank=2), _FREEDOM),
    log_density=_wishart_density,
    draw=lambda xp, noise, r, k: variates.wishart(noise, r, k),
    start=_wishart_start,
    support=POSITIVE_DEFINITE,
    rank=2,
    shape=shapes.square,
    conditions=(Condition(lambda xp, r, k: k >= xp.length(r), "at least as many degrees of freedom as rows"),),
    value_condition=_DEFINITE,
    symbolic=True,
)


def _scaled_wishart_density(xp: Any, x: Array, s: Array, k: Array) -> Array:
    """Huang and Wand (2013): Wishart(diag(2 k a), k + p - 1), with each a ~ gamma(1/2, s^-2) integrated out."""
    size = xp.length(s)
    half = 0.5 * (k + size - 1)
    scale = size * (half * xp.log(k) + xp.lgamma(half + 0.5) - 0.5 * LOG_PI) - _log_multigamma(xp, half, size)
    rates = xp.total(xp.log(xp.spread(k) * _diagonal(xp, x) + 1 / (s * s)))
    return scale - xp.total(xp.log(s)) + (0.5 * k - 1) * xp.logdet(x) - (half + 0.5) * rates


def _scaled_wishart_draw(xp: Any, noise: RandomStream, s: Array, k: Array) -> Array:
    rates = xp.spread(k) * xp.square(s * noise.normal(s.shape))
    return variates.wishart(noise, _diagonal_matrix(xp, rates), k + xp.length(s) - 1)


def _scaled_wishart_start(xp: Any, s: Array, k: Array) -> tuple[Array, Array]:
    s = xp.broadcast_arrays(s, xp.spread(k))[0]
    return _diagonal_matrix(xp, 1 / (s * s)), 1 / (s[..., :, None] * s[..., None, :])


SCALED_WISHART = Distribution(
    "dscaled.wishart",
    (Parameter("scales", POSITIVE, 1), _FREEDOM),
    log_density=_scaled_wishart_density,
    draw=_scaled_wishart_draw,
    start=_scaled_wishart_start,
    support=POSITIVE_DEFINITE,
    rank=2,
    shape=lambda s, k: shapes.vector(s) * 2,
    value_condition=_DEFINITE,
)


RECORDS = (NORMAL, NORMAL_BY_COVARIANCE, STUDENT, WISHART, SCALED_WISHART)
