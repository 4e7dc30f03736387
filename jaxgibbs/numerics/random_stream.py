"""Counter-based random numbers that cost a few fused operations per call site.

With 64-bit integers the generator is SplitMix64 (Steele, Lea and Flood 2014). A stream is one word, so deriving one
per data set, chain, sweep and call site needs no loop. Without them it is JAX's Threefry.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgibbs.numerics.elementary import log, polynomial

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BRANCH = np.uint64(0xD1B54A32D192ED03)
_ROUNDS = (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))
_SINE = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(10)]


def _mix(z: jax.Array) -> jax.Array:
    for shift, factor in _ROUNDS:
        z = lax.mul(lax.bitwise_xor(z, lax.shift_right_logical(z, shift)), factor)
    return lax.bitwise_xor(z, lax.shift_right_logical(z, np.uint64(31)))


def host_uniform(keys: list[np.ndarray]) -> np.ndarray:
    """A uniform draw for each combination of some broadcasting integer keys, by the same mixing in NumPy."""
    z = np.zeros(1, np.uint64)
    for key in keys:
        z = z + (key.astype(np.uint64) + np.uint64(1)) * _GOLDEN
        for shift, factor in _ROUNDS:
            z = (z ^ (z >> shift)) * factor
        z = z ^ (z >> np.uint64(31))
    return ((z >> np.uint64(12)) + 0.5) * 2.0**-52


class RandomStream:
    """A stream of random numbers. Each call made while tracing takes fresh ones.

    The body of a loop is traced once, so it must draw from `stream.at(iteration)`, where `stream = noise.split()` was
    taken outside the loop.
    """

    def __init__(self, key: jax.Array) -> None:
        self._key = key
        self._used = 0

    @classmethod
    def from_words(cls, words: Any) -> RandomStream:
        """The stream of two uint32 words."""
        if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            return cls(jax.random.wrap_key_data(jnp.asarray(words), impl="threefry2x32"))
        wide = jnp.asarray(words).astype(np.uint64)
        return cls(lax.bitwise_or(lax.shift_left(wide[0], np.uint64(32)), wide[1]))

    @property
    def _wide(self) -> bool:
        return self._key.dtype == np.uint64

    def at(self, index: Any) -> RandomStream:
        """The independent stream with this number, which may be traced."""
        if not self._wide:
            return RandomStream(jax.random.fold_in(self._key, index))
        offset = lax.mul(lax.convert_element_type(index + 1, np.uint64), _BRANCH)
        return RandomStream(_mix(lax.add(self._key, offset)))

    def split(self) -> RandomStream:
        """A stream independent of all others taken from this one."""
        self._used += 1
        if not self._wide:
            return RandomStream(jax.random.fold_in(jax.random.fold_in(self._key, 2**31 - 1), self._used))
        return RandomStream(_mix(lax.add(self._key, np.uint64(self._used * int(_GOLDEN) % 2**64))))

    def uniform(self, shape: tuple[int, ...] = ()) -> jax.Array:
        """Uniform draws strictly between 0 and 1."""
        size = math.prod(shape)
        if not self._wide:
            return ((jax.random.bits(self.split()._key, shape, np.uint32) >> 9).astype(np.float32) + 0.5) * 2.0**-23
        first = lax.add(self._key, np.uint64((self._used + 1) * int(_GOLDEN) % 2**64))
        self._used += size
        bits = _mix(lax.add(lax.mul(lax.iota(np.uint64, size), _GOLDEN), first))
        # 52 bits as the mantissa of a number in [1, 2).
        mantissa = lax.bitwise_or(lax.shift_right_logical(bits, np.uint64(12)), np.uint64(0x3FF << 52))
        return lax.sub(lax.bitcast_convert_type(mantissa, np.float64), 1 - 2.0**-53).reshape(shape)

    def normal(self, shape: tuple[int, ...] = ()) -> jax.Array:
        """Box-Muller, with the sine as a polynomial so that it vectorises."""
        radius = lax.sqrt(lax.mul(log(self.uniform(shape)), -2.0))
        angle = lax.sub(self.uniform(shape), 0.5)
        return lax.mul(radius, lax.mul(polynomial(_SINE, lax.mul(angle, angle)), angle))

    def exponential(self, shape: tuple[int, ...] = ()) -> jax.Array:
        return lax.neg(log(self.uniform(shape)))
