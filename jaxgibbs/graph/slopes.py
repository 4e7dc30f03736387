"""Derivatives that stay finite where a value is not used.

The chain rule gives an untaken branch or a masked row the weight 0, and 0 times an infinite or NaN slope is NaN. So
each operation beneath one takes such a slope to be 0. Values never change, and neither does a slope that is finite.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

Operation = Callable[..., jax.Array]


def elementwise(operation: Operation, *inputs: jax.Array) -> jax.Array:
    """An elementwise operation of inputs that broadcast."""
    guarded = jax.custom_jvp(operation)

    def rule(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        moving = [k for k, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        shape = np.broadcast_shapes(*(x.shape for x in primals))

        def of_moving(given: dict[int, jax.Array]) -> jax.Array:
            return operation(*(given.get(k, x) for k, x in enumerate(primals)))

        # No two elements interact, so one backward pass gives every partial derivative.
        value, backward = jax.vjp(of_moving, {k: jnp.broadcast_to(primals[k], shape) for k in moving})
        (slopes,) = backward(jnp.ones_like(value))
        terms = [tangents[k] * jnp.where(jnp.isfinite(slopes[k]), slopes[k], 0.0) for k in moving]
        # The value goes through the guard again for the sake of second derivatives.
        return guarded(*primals), functools.reduce(jnp.add, terms, jnp.zeros_like(value))

    guarded.defjvp(rule, symbolic_zeros=True)
    return guarded(*inputs)


def rowwise(operation: Operation, rows: int, inputs: Sequence[jax.Array], counts: Sequence[int]) -> jax.Array:
    """An operation on each row of flat inputs, which hold `counts` rows: 1 or `rows`.

    A row whose value is not finite is differentiated as a constant copy of a row whose value is. That keeps NaN out
    of the slopes of the inputs that all rows share.
    """
    guarded = jax.custom_jvp(operation)

    def table(x: jax.Array, count: int) -> jax.Array:
        return x.reshape(*x.shape[:-1], -1, count)

    def rule(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        moving = [k for k, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        value = guarded(*primals)
        good = jnp.isfinite(table(value, rows)).all(axis=-2, keepdims=True)
        some, first = good.any(axis=-1, keepdims=True), jnp.argmax(good, axis=-1, keepdims=True)

        def replaced(x: jax.Array, count: int) -> jax.Array:
            x = jnp.broadcast_to(table(x, count), (*good.shape[:-2], x.shape[-1] // count, count))
            other = x if count == 1 else jnp.take_along_axis(x, first, axis=-1)
            return jnp.where(some if count == 1 else good, x, lax.stop_gradient(other)).reshape(*x.shape[:-2], -1)

        def of_moving(given: dict[int, jax.Array]) -> jax.Array:
            safe = operation(*(replaced(given.get(k, x), counts[k]) for k, x in enumerate(primals)))
            return jnp.where(good, table(safe, rows), 0.0).reshape(value.shape)

        return value, jax.jvp(of_moving, ({k: primals[k] for k in moving},), ({k: tangents[k] for k in moving},))[1]

    guarded.defjvp(rule, symbolic_zeros=True)
    return guarded(*inputs)
