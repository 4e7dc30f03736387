"""Makes JAX before 0.12 compile a whole CPU program as one kernel, as later versions do for loops by themselves.

Otherwise each operation of each sweep is dispatched on its own, which triples the cost of a small model. The private
parts of JAX used here cannot move, as only released versions reach this module.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

NEEDED = jax.__version_info__ < (0, 12)

_UNFIT = re.compile(r"hlo\.(scatter|sort|custom_call|fft|top_k|cholesky|triangular_solve|convolution)\b")


def lower(lowering: Callable[..., Any], function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, str] | None:
    """The lowered program and its text, or None if it holds an operation that cannot be part of a kernel.

    The program returns a pair, of which the first is the result of `function`. `lowering` takes a function and
    some lowering rules.
    """
    from jax.experimental.xla_metadata import set_xla_metadata

    def program(*args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)

        # XLA aborts the process if it finds an argument of a kernel unused, which its own simplifications can bring
        # about. So a cell of each goes into an extra result, and empty ones stay outside.
        def kernel(filled: list[Any]) -> Any:
            given = iter(filled)
            inner = [next(given) if leaf.size else jnp.zeros(leaf.shape, leaf.dtype) for leaf in leaves]
            cells = [lax.slice(leaf, (0,) * leaf.ndim, (1,) * leaf.ndim).reshape(1) for leaf in filled]
            witness = lax.concatenate([lax.convert_element_type(cell, np.float32) for cell in cells], 0)
            return function(*jax.tree.unflatten(tree, inner)), witness

        results = jax.jit(kernel)([leaf for leaf in leaves if leaf.size])
        return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")

    leaves = [jax.typeof(leaf) for leaf in jax.tree.leaves(args)]
    if not any(leaf.size for leaf in leaves) or not all(_is_real(leaf.dtype) for leaf in leaves):
        return None
    lowered = lowering(program, _rules())
    text = lowered.as_text()
    return None if _UNFIT.search(text) else (lowered, text)


def _is_real(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


@functools.cache
def _rules() -> Any:
    """The gradient of every gather is a scatter, which fits in a kernel once it is written as a loop."""
    from jax._src.interpreters import mlir

    def rule(primitive: Any, combine: Callable[[Any, Any], Any]) -> Any:
        def lowering(context: Any, *operands: Any, **params: Any) -> Any:
            numbers = params["dimension_numbers"]
            if numbers.operand_batching_dims:
                return mlir._lowerings[primitive].rule(context, *operands, **params)
            loop = functools.partial(_scatter_loop, combine, numbers, params["mode"])
            return mlir.lower_fun(loop, multiple_results=False)(context, *operands)

        return primitive, lowering

    return rule(lax.scatter_add_p, lax.add), rule(lax.scatter_p, lambda old, new: new)


def _scatter_loop(
    combine: Callable[[Any, Any], Any], numbers: Any, mode: Any, operand: Any, indices: Any, updates: Any
) -> Any:
    if not operand.size or not updates.size:
        return operand
    count, sizes = math.prod(indices.shape[:-1]), iter(updates.shape[axis] for axis in numbers.update_window_dims)
    window = [1 if axis in numbers.inserted_window_dims else next(sizes) for axis in range(operand.ndim)]
    updates = jnp.moveaxis(updates, numbers.update_window_dims, range(indices.ndim - 1, updates.ndim))
    updates, indices = updates.reshape(count, *window), indices.reshape(count, indices.shape[-1])
    axes = numbers.scatter_dims_to_operand_dims

    def update(number: Any, operand: Any) -> Any:
        index, value = (lax.dynamic_index_in_dim(a, number, keepdims=False) for a in (indices, updates))
        start = [index[axes.index(a)] if a in axes else np.zeros((), index.dtype) for a in range(operand.ndim)]
        old = lax.dynamic_slice(operand, start, window, allow_negative_indices=False)
        new = combine(old, value)
        if mode == lax.GatherScatterMode.FILL_OR_DROP:
            last = np.array([operand.shape[axis] - window[axis] for axis in axes], np.int32)
            new = jnp.where(jnp.all((index >= 0) & (index <= last)), new, old)
        return lax.dynamic_update_slice(operand, new, start, allow_negative_indices=False)

    return lax.fori_loop(np.int32(0), np.int32(count), update, operand)
