"""exp and log of float64 arrays on a CPU, in plain arithmetic that is good to a few units in the last place.

XLA's own run one element at a time on short arrays, and its log does so at any length before JAX 0.12, at five to ten
times the cost. Each of these ends in a division, which XLA holds too dear to compute again in every loop that reads it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgibbs.backend import target

_LEAST = 4  # elements
_MANTISSA, _BIAS = np.uint64(52), 2.0**52 + 1023  # a whole k plus the bias has 2^k's exponent in its last bits
_ONE, _ROOT_HALF, _TWO_52 = np.array([1.0, math.sqrt(0.5), 2.0**52]).view(np.uint64)
_LOG_2 = 0.693145751953125, 1.4286068203094173e-06  # the first part times a whole k is exact
# Padé approximants: exp(r) = P(r) / P(-r), and atanh(z) / z as a ratio of polynomials in z^2.
_EXP = [math.comb(6, k) / math.perm(12, k) for k in range(7)]
_ATANH = (1, -23 / 15, 383 / 585, -5053 / 75075), (1, -28 / 15, 14 / 13, -28 / 143, 7 / 1287)

Unary = Callable[[Any], jax.Array]


def polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    value = lax.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = lax.add(lax.mul(value, x), float(coefficient))
    return value


def _instead_of(native: Unary, slope: Callable[[jax.Array, jax.Array], jax.Array]) -> Callable[[Unary], Unary]:
    """`slope` takes the argument and the value."""

    def wrap(formula: Unary) -> Unary:
        own = jax.custom_jvp(jax.jit(formula))
        own.defjvps(lambda dx, value, x: dx * slope(x, value))

        @functools.wraps(formula)
        def either(x: Any) -> jax.Array:
            pays = np.size(x) >= _LEAST and jnp.result_type(x) == np.float64 and target.for_cpu()
            return own(x) if pays else native(x)

        return either

    return wrap


def _two_to(k: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(lax.bitcast_convert_type(k + _BIAS, np.uint64) << _MANTISSA, np.float64)


def _exp_parts(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """k, a and b, where exp(x) = 2^k a / b."""
    k = lax.floor(x * math.log2(math.e) + 0.5)
    r = x - k * _LOG_2[0] - k * _LOG_2[1]
    even, odd = polynomial(_EXP[::2], r * r), r * polynomial(_EXP[1::2], r * r)
    return k, even + odd, even - odd


@_instead_of(jnp.exp, lambda x, value: value)
def exp(x: Any) -> jax.Array:
    """The power of 2 is shared between the two sides of the division, which then overflows by itself."""
    k, top, bottom = _exp_parts(lax.clamp(-750.0, x, 750.0))
    half = lax.floor(0.5 * k)
    return top * _two_to(half) / (bottom * _two_to(half - k))


def _log(x: jax.Array, less_one: jax.Array | None = None) -> jax.Array:
    """With x = 2^k m and m near 1, this is k log(2) + 2 atanh((m - 1) / (m + 1))."""
    bits = lax.bitcast_convert_type(x, np.uint64)
    exponent = (bits + (_ONE - _ROOT_HALF)) >> _MANTISSA
    k = lax.bitcast_convert_type(exponent | _TWO_52, np.float64) - _BIAS
    gap = lax.bitcast_convert_type(bits - (exponent << _MANTISSA) + _ONE, np.float64) - 1
    gap = gap if less_one is None else lax.select(k == 0, less_one, gap)
    z = gap / (1 + 0.5 * gap)
    top, bottom = (polynomial([c / 4**j for j, c in enumerate(own)], z * z) for own in _ATANH)
    edge = lax.select(x == 0, lax.full_like(x, -np.inf), lax.select(x < 0, lax.full_like(x, np.nan), x))
    return lax.select((x > 0) & (x < np.inf), k * math.log(2) * bottom + z * top, edge) / bottom


@_instead_of(jnp.log, lambda x, value: 1 / x)
def log(x: Any) -> jax.Array:
    return _log(x)


@_instead_of(jnp.log1p, lambda x, value: 1 / (1 + x))
def log1p(x: Any) -> jax.Array:
    return _log(1 + x, x)


@_instead_of(jax.nn.sigmoid, lambda x, value: value * (1 - value))
def logistic(x: Any) -> jax.Array:
    return 1 / (1 + exp(-x))


@_instead_of(lambda x: jnp.exp(x) / (2 + jnp.exp(x)), lambda x, value: value * (1 - value))
def _third_at_most(x: Any) -> jax.Array:
    """z = exp(x) / (2 + exp(x)), for x up to 0. Then log(1 + exp(x)) = 2 atanh(z)."""
    k, top, bottom = _exp_parts(lax.max(x, -709.0))  # where the power of 2 has become 0
    top = top * _two_to(k)
    return top / (2 * bottom + top)


@functools.cache
def _atanh_series() -> list[float]:
    """2 atanh(z) / z as a polynomial in z^2 up to 1/9: Taylor's, shortened in Chebyshev's basis."""
    taylor = np.polynomial.Polynomial(2 / np.arange(1.0, 41.0, 2))
    shorter = taylor.convert(domain=[0, 1 / 9], kind=np.polynomial.Chebyshev).truncate(10)
    return [float(c) for c in shorter.convert(kind=np.polynomial.Polynomial).coef]


def _softplus_and_slope(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    z = _third_at_most(jnp.where(x < 0, x, -x))  # `where` has the one-sided slope at 0 that `abs` lacks
    value = jnp.where(x < 0, 0.0, x) + z * polynomial(_atanh_series(), z * z)
    return value, jnp.where(x < 0, 2 * z, 1 - z) / (1 + z)


@jax.custom_jvp
def softplus(x: jax.Array) -> jax.Array:
    """log(1 + exp(x)). With its slope it takes two divisions and no log."""
    return _softplus_and_slope(x)[0]


@softplus.defjvp
def _softplus_slope(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    value, slope = _softplus_and_slope(*primals)
    return value, tangents[0] * slope
