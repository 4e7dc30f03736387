"""Makes XLA compute an array once and keep it in memory.

XLA otherwise copies cheap arithmetic into each loop that reads its result, and the copies may round differently.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxgibbs.backend import target


def unfused(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`function(x)`, fused neither with what makes `x` nor with what reads the result. So is its gradient."""
    if target.compiler() != "cpu":
        return lax.optimization_barrier(function(x))
    # On a CPU, JAX before 0.12 removes barriers before it fuses.
    with set_xla_metadata(inlineable="false"):
        return jax.jit(function)(x)


def _copy(x: jax.Array) -> jax.Array:
    return x * 1  # JAX would forward a bare argument past the call


def stored(x: jax.Array) -> jax.Array:
    """The same array, of which every reader sees the same bits."""
    return unfused(_copy, x)
