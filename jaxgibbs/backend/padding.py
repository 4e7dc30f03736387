"""Padding that is safe on a CPU. The gradient of every slice is a pad.

XLA fuses the arithmetic that makes a pad's operand into the pad's own loop, where it reads its inputs under a mask.
With AVX-512, LLVM then drops the mask of a load that feeds a fused multiply-add, so the loop reads far outside the
array, and the process dies if that memory is not mapped. Long arithmetic under the mask of a short pad has also given
wrong gradients. Here no arithmetic runs under a mask.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir
from jaxlib.mlir.dialects import stablehlo

from jaxgibbs.backend import target
from jaxgibbs.backend.materialize import stored, unfused

_SHORT = 64  # elements; a pad that only copies so few is unrolled, and needs no mask

Config = Sequence[tuple[int, int, int]]  # the padding before, after and between the elements of each axis


def _is_masked(inner: int, outer: int) -> bool:
    """Whether padding from one size to another makes a loop with masked loads."""
    return 1 < inner < outer and target.compiler() == "cpu"


def lower_pad(context: Any, x: Any, value: Any, *, padding_config: Config) -> Any:
    """A lowering rule for `lax.pad`: a copy into a filled array, which XLA cannot see to be one number."""
    operand, (result,) = context.avals_in[0], context.avals_out
    before, after, between = (list(column) for column in zip(*padding_config, strict=True))

    def copied(x: jax.Array, value: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice(unfused(lambda own: jnp.full(result.shape, own), value), x, before)

    if _is_masked(operand.size, result.size):
        if result.size > _SHORT and min(before + after) >= 0 and not any(between):
            return mlir.lower_fun(copied, multiple_results=False)(context, x, value)
        (x,) = mlir.lower_fun(stored, multiple_results=False)(
            context.replace(avals_in=[operand], avals_out=[operand]), x
        )
    return [stablehlo.pad(x, value, before, after, between)]


def fill(filling: jax.Array, total: int) -> jax.Array:
    """One repeated number that is to join others in an array of `total` elements, which XLA would make a pad."""
    return stored(filling) if _is_masked(total - filling.size, total) else filling


@jax.custom_jvp
def _with_stored_slope(x: jax.Array) -> jax.Array:
    return x


_with_stored_slope.defjvps(lambda dx, _, __: stored(dx))


def window(x: jax.Array, start: int, stop: int, step: int = 1) -> jax.Array:
    """A slice of the last axis. Its gradient is safe even in a program that the user compiles."""
    part = lax.slice_in_dim(x, start, stop, step, axis=-1)
    return _with_stored_slope(part) if _is_masked(part.size, x.size) else part
