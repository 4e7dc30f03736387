"""The functions of whole arrays that are compiled to selections and sums, so that the algebra can see through them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jaxgibbs import limits
from jaxgibbs.compiler.subscripts import is_structural
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.fingerprints import always_zero
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.symbolic import Ragged, Value, align, describe, elementwise, make, opaque, reduced
from jaxgibbs.library.records import Shape

_SPELLED_OUT = 200_000  # terms of a matrix-matrix product up to which it is written as sums

# The functions that `ragged_expressions.py` puts in for data sets of different sizes. No model can spell them.
LARGEST, WITHIN, MEAN_WITHIN, SD_WITHIN = "<largest>", "<within>", "<mean within>", "<sd within>"


def _over_all(operation: str, combine: str) -> Callable[..., Value]:
    return lambda *values: functools.reduce(
        functools.partial(elementwise, combine), [reduced(operation, value) for value in values]
    )


def stored_together(values: Sequence[Value]) -> int:
    """The rows that a function of the values has to store."""
    varying = [v for v in values if v.rows or v.stored > 1]
    alike = len({(v.rows, v.stored) for v in varying}) == 1
    return max((v.stored if alike else v.count for v in varying), default=1)


def length(v: Value) -> Value:
    if v.filled is None:
        return Value(g.literal(v.width))
    return make(g.constant(v.filled.reshape(v.width, -1).sum(axis=0)), (), v.rows)


def _largest(v: Value) -> Value:
    """Over the data sets of a batch."""
    if v.node.leaves:
        raise ValueError("it must follow from the data alone")
    return replace(v, node=g.constant(np.fmax.reduce(np.atleast_2d(g.value_of(v.node)))))


def _within(v: Value, fill: Value | float, *lengths: Value) -> Value:
    """With `fill` in the elements that are beyond a data set's own length along some axis."""
    if not lengths or not v.shape:
        return v
    if len(lengths) != len(v.shape):
        raise ValueError("one of its axes has length 1")
    pairs = zip(np.indices(v.shape), lengths, strict=True)
    inside = functools.reduce(Value.__and__, (Value(g.constant(at), v.shape) < n for at, n in pairs))
    if v.filled is None:
        return elementwise("ifelse", inside, v, fill)
    v = v.expanded(inside.count)
    return replace(elementwise("ifelse", inside, replace(v, filled=None), fill).expanded(v.count), filled=v.filled)


def _count(v: Value, lengths: Sequence[Value]) -> Value:
    if not lengths:
        return length(v)
    return reduced("sum", _within(replace(v, node=g.literal(1, v.node.size)), 0.0, *lengths))


def _mean(v: Value, *lengths: Value) -> Value:
    return reduced("sum", _within(v, 0.0, *lengths)) / _count(v, lengths)


def _sd(v: Value, *lengths: Value) -> Value:
    if v.width < 2:
        raise ValueError("it needs at least two values")
    if v.rows and all(g.single(n.node).size == 1 for n in lengths):  # so that each distinct row is centred once
        return make(_sd(Value(v.dense().node, v.shape), *lengths).node, (), v.rows)
    squares = _within(elementwise("square", v - _mean(v, *lengths)), 0.0, *lengths)
    return elementwise("sqrt", reduced("sum", squares) / (_count(v, lengths) - 1))


def _by_column(v: Value) -> Value:
    return v.rearranged(np.arange(v.width).reshape(v.shape).ravel(order="F"))


def _inprod(a: Value, b: Value) -> Value:
    if a.width != b.width:
        a.dense(), b.dense()
        raise ValueError(f"its arguments have {a.width} and {b.width} elements")
    return reduced("sum", a * b if a.shape == b.shape else _by_column(a) * _by_column(b))


def _combine(*values: Value) -> Value:
    aligned, rows, stored = align([_by_column(v) for v in values])
    parts = [Value(v.node, v.shape).expanded(stored).node for v in aligned]
    return make(g.concat(parts), (sum(v.width for v in values),), rows)


def _repeat(v: Value, times: Value) -> Value:
    if not is_structural(times):
        raise ValueError("the number of repeats must follow from the data alone")
    table = np.atleast_2d(g.value_of(times.dense().expanded().node))[0].reshape(times.width, -1)
    if (table != table[:, :1]).any():
        raise Ragged(np.unique(table.T, axis=0, return_inverse=True)[1].ravel())
    counts = table[:, 0]
    if times.width not in (1, v.width) or (counts < 0).any() or (counts != np.round(counts)).any() or not counts.any():
        raise ValueError("it needs one positive whole count, or one count for each element")
    if counts.mean() * v.width * v.stored > limits.CELLS:
        raise ValueError(f"its result would pass the limit of {limits.CELLS:,} cells")
    elements, whole = np.arange(v.width), counts.astype(int)
    return _by_column(v).rearranged(np.tile(elements, whole[0]) if times.width == 1 else np.repeat(elements, whole))


def _transpose(v: Value) -> Value:
    if len(v.shape) > 2:
        raise ValueError("it needs a vector or a matrix")
    return v.rearranged(np.arange(v.width).reshape(v.shape).T)


def matrix_product(a: Value, b: Value) -> Value:
    a, b = a.dense(), b.dense()
    if a.width == 1 or b.width == 1:
        return a * b
    left: Shape = a.shape if len(a.shape) == 2 else (1, *a.shape)
    right: Shape = b.shape if len(b.shape) == 2 else (*b.shape, 1)
    if len(left) > 2 or len(right) > 2 or left[1] != right[0]:
        raise ValueError(f"it cannot multiply {describe(a.shape)} by {describe(b.shape)}")
    shape = tuple(n for n in (left[0], right[1]) if n > 1)
    if len(shape) == 2 and math.prod(left) * right[1] * max(a.stored, b.stored) > _SPELLED_OUT:
        return opaque("%*%", _multiply, [a, b], shape)
    if math.prod(left) * right[1] * stored_together([a, b]) > limits.CELLS:
        raise ValueError(f"its terms would pass the limit of {limits.CELLS:,} cells")
    k, i, j = np.indices((left[1], left[0], right[1]))
    terms = a.rearranged(i * left[1] + k) * b.rearranged(k * right[1] + j)
    node, width = _without_zeros(terms.node, left[1]) if a.node.leaves and b.node.leaves else (terms.node, left[1])
    return make(g.reduce("sum", node, width), shape, terms.rows)


def _without_zeros(terms: Node, width: int) -> tuple[Node, int]:
    """The terms of some sums and their number, less those that a diagonal or banded matrix makes 0 in every state."""
    zeros = always_zero(terms).reshape(width, -1)
    kept = max(width - int(zeros.sum(axis=0).min()), 1)
    if kept == width:
        return terms, width
    order = np.argsort(zeros, axis=0, kind="stable")[:kept]
    return g.take(terms, order * zeros.shape[1] + np.arange(zeros.shape[1])), kept


def _multiply(xp: object, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a @ b


# Each with its least and greatest number of arguments.
ARRAY_FUNCTIONS: dict[str, tuple[Callable[..., Value], int, float]] = {
    "sum": (_over_all("sum", "+"), 1, math.inf),
    "prod": (_over_all("prod", "*"), 1, math.inf),
    "min": (_over_all("min", "minimum"), 1, math.inf),
    "max": (_over_all("max", "maximum"), 1, math.inf),
    "dsum": (lambda *values: functools.reduce(Value.__add__, values), 1, math.inf),
    "c": (_combine, 1, math.inf),
    "mean": (_mean, 1, 1),
    "sd": (_sd, 1, 1),
    "t": (_transpose, 1, 1),
    "inprod": (_inprod, 2, 2),
    "rep": (_repeat, 2, 2),
    "%*%": (matrix_product, 2, 2),
    LARGEST: (_largest, 1, 1),
    WITHIN: (_within, 3, math.inf),
    MEAN_WITHIN: (_mean, 2, math.inf),
    SD_WITHIN: (_sd, 2, math.inf),
}


def with_rank(value: Value, rank: int) -> Value:
    """Gives a value the axes that a parameter has, since values drop those of length 1."""
    shape = tuple(n for n in value.shape if n > 1)
    if rank == 1 and len(shape) > 1:
        return _by_column(value)
    if len(shape) > rank or (shape and len(shape) < rank):
        value.dense()
        wanted = ("a scalar", "a vector", "a matrix")[rank]
        raise ValueError(f"it needs {wanted} there, not {'a vector of ' * (len(shape) == 1)}{describe(shape)}")
    return make(value.node, shape or (1,) * rank, value.rows, value.filled)


def squeezed(value: Value) -> Value:
    return make(value.node, tuple(n for n in value.shape if n > 1), value.rows, value.filled)
