"""Computes some nodes in another form than their own, where XLA would not vectorise that on a CPU."""

from __future__ import annotations

import functools

import jax.numpy as jnp

from jaxgibbs.backend import target
from jaxgibbs.backend.materialize import stored
from jaxgibbs.graph.nodes import Apply, Evaluation, Node, Pick, Reduce
from jaxgibbs.library.backend import Backend
from jaxgibbs.library.records import Array
from jaxgibbs.numerics import vectorised

_MANY = 200  # elements, from which a loop's speed matters more than its start
_FEW_TERMS = 8


def _is_large(x: Array) -> bool:
    return x.size >= _MANY and target.for_cpu()


def compute(node: Node, ev: Evaluation, *inputs: Array) -> Array:
    """As `node.compute`, for an evaluator that traces."""
    if isinstance(node, Apply) and node.name == "lgamma" and node.children[0].range.whole:
        if _is_large(inputs[0]):
            return vectorised.log_gamma_of_counts(ev.as_float(inputs[0]))
    elif isinstance(node, Reduce) and node.operation == "sum" and not node.shortcut and node.width <= _FEW_TERMS:
        if len(inputs) == 1 and inputs[0].ndim > 1:
            inputs = (apart(ev.xp, inputs[0]),)
        elif len(inputs) == 2 and inputs[1].ndim > 1 and _is_large(inputs[0]) and not node.needs_guard(ev):
            # A product of two matrices would be a library call, which is slow at such a width.
            pairs = zip(*(jnp.split(x, node.width, axis=-1) for x in inputs), strict=True)
            return functools.reduce(jnp.add, [column * factor for column, factor in pairs])
    elif isinstance(node, Pick) and inputs[1].ndim > 1 and node.size == 1:
        return stored(node.compute(ev, *inputs))  # or it would be looked up again for every row that reads it
    return node.compute(ev, *inputs)


def apart(xp: Backend, x: Array) -> Array:
    """An array that is about to be reshaped, transposed or summed. XLA would not vectorise a loop that did both."""
    return stored(x) if xp.is_jax and _is_large(x) else x
