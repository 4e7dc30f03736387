"""A scan whose steps can be joined, in a few array operations for each doubling of its length.

On an accelerator each turn of a loop starts kernels of its own, however little they have to do. Joining neighbours
halves the chain, and the states that this skips then follow from the others all at once (Blelloch 1990).
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

Binary = Callable[[jax.Array, jax.Array], jax.Array]


def _part(x: jax.Array, start: int, stop: int, stride: int = 1) -> jax.Array:
    return lax.slice_in_dim(x, start, stop, stride, axis=-2)


def states(join: Binary, apply: Binary, start: jax.Array, steps: jax.Array) -> jax.Array:
    """The `start`, and the state after each step. All have steps on the last axis but one, and lanes on the last.

    `apply(state, step)` is the next state, and `join(first, second)` is one step that does what those two do.
    """
    count = steps.shape[-2]
    if count == 1:
        return jnp.concatenate([start, apply(start, steps)], axis=-2)
    paired = count - count % 2
    even = states(join, apply, start, join(_part(steps, 0, paired, 2), _part(steps, 1, paired, 2)))
    before = _part(even, 0, count - count // 2)
    both = jnp.stack([before, apply(before, _part(steps, 0, count, 2))], axis=-2)
    both = both.reshape(*start.shape[:-2], -1, start.shape[-1])
    return both if count % 2 else jnp.concatenate([both, _part(even, count // 2, count // 2 + 1)], axis=-2)
