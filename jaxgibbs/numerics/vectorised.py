"""Two special functions written in operations that XLA vectorises and keeps inside a fused loop.

Its own log gamma is a library call, and its log of the normal distribution function evaluates three approximations.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax

from jaxgibbs.numerics.elementary import exp, log, log1p, polynomial

_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
_SHIFT = 8
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_STIRLING = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]


def _shifted(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """An argument large enough for Stirling's series, the product of the steps up to it, and that product's slope."""
    small = x < _SHIFT
    y = jnp.where(small, x, 0.0)
    # x (x + 1) ... (x + 7), by pairing the outer factors.
    u = y * (y + 7)
    a, b = u * (u + 6), (u + 10) * (u + 12)
    slope = (2 * y + 7) * ((2 * u + 6) * b + a * (2 * u + 22))
    return jnp.where(small, x + _SHIFT, x), jnp.where(small, a * b, 1.0), jnp.where(small, slope, 0.0)


def _stirling(z: jax.Array) -> jax.Array:
    inverse = 1 / z
    return (z - 0.5) * log(z) - z + _LOG_ROOT_2PI + polynomial(_STIRLING, inverse * inverse) * inverse


@jax.custom_jvp
def log_gamma(x: jax.Array) -> jax.Array:
    """Infinite from 0 down, which is right for whole numbers; no density needs the others."""
    z, product, _ = _shifted(x)
    value = _stirling(z) - log(product)
    return jnp.where((x <= 0) | (x == np.inf), np.inf, jnp.where((x == 1) | (x == 2), 0.0, value))


@log_gamma.defjvp
def _log_gamma_slope(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (x,), (z, product, slope) = primals, _shifted(primals[0])
    square = 1 / (z * z)
    series = square * polynomial([b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)], square)
    return log_gamma(x), tangents[0] * jnp.where(x > 0, log(z) - 0.5 / z - series - slope / product, 0.0)


@jax.custom_jvp
def log_gamma_of_counts(x: jax.Array) -> jax.Array:
    """The same for whole numbers. The small ones are listed, which saves a log and its divisions."""
    value = _stirling(jnp.maximum(x, _SHIFT))
    for small in range(1, _SHIFT):
        value = jnp.where(x == small, math.lgamma(small), value)
    return jnp.where((x <= 0) | (x == np.inf), np.inf, value)


log_gamma_of_counts.defjvp(lambda primals, tangents: jax.jvp(log_gamma, primals, tangents))


@functools.cache
def _tail_series() -> list[float]:
    """log(erfcx(z) / t) is smooth in t = 2 / (2 + z) on [0, 1]. These are its coefficients in 2 t - 1."""

    def smooth(s: np.ndarray) -> Any:
        return np.log(scipy.special.erfcx(4 / (s + 1) - 2) * 2 / (s + 1))

    return np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebinterpolate(smooth, 25)).tolist()


def _normal_tail(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """log P(Z < x), and x^2 / 2 more than that."""
    t = 2 / (2 + lax.abs(x) * math.sqrt(0.5))
    scaled, half = log(0.5 * t) + polynomial(_tail_series(), 2 * t - 1), 0.5 * x * x
    upper = log1p(-exp(scaled - half))
    return jnp.where(x < 0, scaled - half, upper), jnp.where(x < 0, scaled, upper + half)


@jax.custom_jvp
def log_normal_cdf(x: jax.Array) -> jax.Array:
    return _normal_tail(x)[0]


@log_normal_cdf.defjvp
def _log_normal_cdf_slope(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (x,) = primals
    return log_normal_cdf(x), tangents[0] * _normal_hazard(x)


@jax.custom_jvp
def _normal_hazard(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), exp(-_LOG_ROOT_2PI - _normal_tail(x)[1]), 0.0)


_normal_hazard.defjvps(lambda dx, hazard, x: -dx * hazard * jnp.where(jnp.isfinite(x), x + hazard, 0.0))
