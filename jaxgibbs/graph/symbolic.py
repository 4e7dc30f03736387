"""Scalars, vectors and matrices with one value per row of a loop, and the backend that runs formulas on them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any

import numpy as np

from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import ranges
from jaxgibbs.graph.fingerprints import fingerprints
from jaxgibbs.graph.hashing import classes, hash_columns
from jaxgibbs.graph.index import Index, distinct, elements_of
from jaxgibbs.graph.nodes import Apply, Node, Rowwise, Signature, Take
from jaxgibbs.graph.prefixes import IDENTITY
from jaxgibbs.graph.rewrites import parts_of
from jaxgibbs.library import matrices
from jaxgibbs.library.backend import Backend
from jaxgibbs.library.functions import FUNCTIONS
from jaxgibbs.library.records import REAL, Domain, Formula, Function, Shape, weakly_cached
from jaxgibbs.numerics.dense import SMALL


class Ragged(Exception):
    """Rows differ in shape where that cannot be padded. Rows with the same label can be compiled together."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels


@dataclass(frozen=True)
class Rows:
    """Row `r` of the loop has stored row `table[r] * width + choice[r]`."""

    table: Index
    width: int = 1
    choice: Node | None = None


def _operator(name: str, flipped: bool = False) -> Callable[[Value, Any], Value]:
    return lambda a, b: elementwise(name, b, a) if flipped else elementwise(name, a, b)


@dataclass(frozen=True, eq=False)
class Value:
    """Stores each distinct row once, so that `mean(x[])` inside a loop is one sum.

    Without `rows`, the node holds one row for all, or one for each. `filled` marks the elements that are not padding.
    """

    node: Node
    shape: Shape = ()
    rows: Rows | None = None
    filled: np.ndarray | None = None

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __and__ = _operator("&&")
    __array_ufunc__ = None

    def __neg__(self) -> Value:
        return elementwise("neg", self)

    def __getitem__(self, key: tuple[EllipsisType, np.ndarray]) -> Value:
        """`v[..., table]` selects from each row's vector."""
        return self.rearranged(key[1])

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def stored(self) -> int:
        return self.node.size // self.width

    @property
    def count(self) -> int:
        return self.rows.table.size if self.rows else self.stored

    def expanded(self, count: int = 1) -> Value:
        """With one stored row for each of the loop's."""
        if self.rows is None and (self.stored > 1 or count == 1):
            return self
        rows = self.rows or Rows(Index.of(np.zeros(count, int)))
        table, count = rows.table.array, rows.table.size
        if rows.choice is None:
            at = elements_of(table, self.stored, self.width)
            return Value(g.take(self.node, at), self.shape, None, None if self.filled is None else self.filled[at])
        lists = elements_of(table, self.dense().stored // rows.width, self.width)
        return Value(
            g.pick(self.node, rows.width, lists, g.take(rows.choice, np.arange(lists.size) % count)), self.shape
        )

    def flat(self, count: int) -> Node:
        return self.dense().expanded(count).node

    def subset(self, kept: np.ndarray) -> Value:
        """The value in some rows of the loop."""
        if self.rows is None and self.stored == 1:
            return self
        if self.rows is None:
            return Value(g.take(self.node, elements_of(kept, self.stored, self.width)), self.shape)
        width, choice = self.rows.width, self.rows.choice
        used, table = distinct(self.rows.table.array[kept], self.stored // width)
        stored = (used[:, None] * width + np.arange(width)).ravel()
        node = g.take(self.node, elements_of(stored, self.stored, self.width))
        return make(node, self.shape, Rows(Index.of(table), width, choice and g.take(choice, kept)))

    def mapped(self, change: Callable[[Node], Node]) -> Value:
        rows = self.rows and replace(self.rows, choice=self.rows.choice and change(self.rows.choice))
        return replace(self, node=change(self.node), rows=rows)

    @property
    def nodes(self) -> list[Node]:
        return [self.node, self.rows.choice] if self.rows and self.rows.choice else [self.node]

    def rearranged(self, order: np.ndarray) -> Value:
        """Each row's elements, counted row-major, as the array `order` lists them."""
        at = order.reshape(-1, 1) * self.stored + np.arange(self.stored)
        return make(g.take(self.dense().node, at), order.shape, self.rows)

    def dense(self) -> Value:
        if self.filled is None:
            return self
        patterns = np.unique(self.filled.reshape(self.width, -1).T, axis=0, return_inverse=True)[1].ravel()
        raise Ragged(patterns[self.rows.table.array * self.rows.width] if self.rows else patterns)

    def padded_with(self, fill: float) -> Value:
        if self.filled is None:
            return self
        inside, outside = np.flatnonzero(self.filled), np.flatnonzero(~self.filled)
        node = g.merge([(g.take(self.node, inside), inside), (g.literal(fill), outside)])
        return Value(node, self.shape, self.rows)


def make(node: Node, shape: Shape, rows: Rows | None, filled: np.ndarray | None = None) -> Value:
    value = Value(node, shape, rows, filled)
    if rows and rows.choice is None and (value.stored == 1 or rows.table.is_identity(value.stored)):
        return Value(node, shape, None, filled)
    return value if shape else value.expanded()


def lift(x: Value | Node | np.ndarray | float) -> Value:
    if isinstance(x, np.ndarray):
        return Value(g.constant(x), x.shape)
    return x if isinstance(x, Value) else Value(x if isinstance(x, Node) else g.literal(x))


def align(values: Sequence[Value]) -> tuple[list[Value], Rows | None, int]:
    """The values with one stored row or with the same stored rows; those rows; and their number."""
    values = [Value(g.single(v.node)) if not v.shape else v for v in values]
    varying = [v for v in values if v.rows or v.stored > 1]
    if len({(v.rows, v.stored) for v in varying}) > 1:
        values = [v.expanded() for v in values]
        return values, None, max(v.stored for v in values)
    return values, varying[0].rows if varying else None, varying[0].stored if varying else 1


def elementwise(function: Function | str, *arguments: Value | Node | float) -> Value:
    given = [lift(x) for x in arguments]
    values, rows, stored = align(given)
    arrays = [v for v in values if v.width > 1]
    if any(v.filled is not None for v in values) and any(
        v.filled is None or not np.array_equal(v.filled, np.asarray(arrays[0].filled)) for v in arrays
    ):
        for value in values:
            value.dense()
    if len({v.shape for v in arrays}) > 1:
        raise ValueError(f"its arguments have the shapes {' and '.join(describe(v.shape) for v in arrays)}")
    shape = max((v.shape for v in values), key=lambda s: (math.prod(s), len(s)))
    width = math.prod(shape)

    def laid_out(v: Value) -> Node:
        if v.node.size in (1, width * stored):
            return v.node
        positions = np.arange(width * stored)
        return g.take(v.node, positions // stored if v.width == width else positions % stored)

    size = width * stored if shape else max(v.node.size for v in given)
    return make(g.apply(function, *map(laid_out, values), size=size), shape, rows, arrays[0].filled if arrays else None)


def describe(shape: Shape) -> str:
    return " x ".join(map(str, shape)) if len(shape) > 1 else f"length {shape[0]}" if shape else "scalar"


def reduced(operation: str, value: Value) -> Value:
    """Over all of each row's elements."""
    # Padding repeats a row's last element, which leaves its extremes as they are.
    padded = value.padded_with(IDENTITY[operation]) if operation in IDENTITY else value
    return make(g.reduce(operation, padded.node, value.width), (), value.rows)


@weakly_cached
def _as_function(name: str, compute: Formula, count: int, values: Domain, continuous: bool) -> Function:
    return Function(name, compute, (0,) * count, values=values, continuous=continuous)


def _without_repeats(aligned: list[Value], rows: Rows | None, stored: int) -> tuple[list[Value], Rows | None, int]:
    """As `align`, with one stored row for all that have the same formulas and data, such as visits a year apart."""
    prints = [np.broadcast_to(fingerprints(v.node), v.node.size).reshape(-1, stored) for v in aligned if v.stored > 1]
    kept, table = classes(hash_columns(np.concatenate(prints)))
    fewer = [Value(v.node, v.shape).subset(kept) for v in aligned]
    return fewer, Rows(Index.of(table[rows.table.array] if rows else table)), kept.size


def opaque(
    name: str,
    compute: Formula,
    arguments: Sequence[Value],
    shape: Shape = (),
    values: Domain = REAL,
    continuous: bool = True,
) -> Value:
    """Calls a formula that the algebra cannot see into."""
    if not shape and not any(v.shape for v in arguments):
        return elementwise(_as_function(name, compute, len(arguments), values, continuous), *arguments)
    aligned, rows, stored = align([v.dense() for v in arguments])
    if name in matrices.EXPONENTIALS and stored > 1 and not (rows and rows.choice):
        aligned, rows, stored = _without_repeats(aligned, rows, stored)
    shapes = tuple(v.shape for v in aligned)
    work, guards_itself = matrices.work(name, shapes), name == matrices.TRANSITIONS
    signature = Signature(name, compute, shapes, shape, values, continuous, work=work, guards_itself=guards_itself)
    return make(g.rowwise(signature, [v.node for v in aligned], stored), shape, rows)


def checked_choice(position: Node, extent: int) -> Node:
    """A 1-based position counted from 0, and NaN where it is outside the extent."""
    choice = g.apply("-", position, 1)
    if ranges.within(position.range, Domain(1, extent)):
        return choice
    inside = g.apply("&&", g.apply(">=", position, 1), g.apply("<=", position, extent))
    return g.apply("ifelse", inside, choice, np.nan)


def _narrowed(node: Node, width: int, rows: int) -> tuple[Node | None, Node | None]:
    """For a node that holds a matrix in each row: its one number for each row, and its one matrix for all, or None."""
    node = g.single(node)
    if node.size == 1:
        return node, None
    if not isinstance(node, Take):
        return None, node if rows == 1 else None
    table = node.index.array.reshape(width, rows)
    number = g.take(node.source, table[0]) if (table == table[0]).all() else None
    return number, g.take(node.source, table[:, 0]) if (table == table[:, :1]).all() else None


def _unscaled(m: Value) -> tuple[Value, Value] | None:
    """A large matrix as a number that is not negative times another matrix, which may then be the same in all rows."""
    node = m.node
    if m.shape[0] <= SMALL or not isinstance(node, Apply) or node.name not in ("*", "product", "/"):
        return None
    for rest, factor in [node.children] if node.name == "/" else [node.children, node.children[::-1]]:
        number = _narrowed(factor, m.width, m.stored)[0]
        if number and number.range.lower >= 0 and rest.size == node.size:
            scale = make(g.spread(number, m.stored), (), m.rows) if number.size > 1 else Value(number)
            shared = _narrowed(rest, m.width, m.stored)[1]
            matrix = Value(shared, m.shape) if shared else replace(m, node=rest)
            return lift(1.0) / scale if node.name == "/" else scale, matrix
    return None


def _divided(x: Value, scale: Value) -> Value:
    """Where the scale is the reciprocal of a precision, the result is plainly linear in that."""
    top, bottom = parts_of(g.single(scale.node), "/") or (scale.node, None)
    return x * Value(bottom) if bottom and g.literal_value(top) == 1 else x / scale


def _inverted(m: Value) -> Value | None:
    """The matrix of which a large one is the inverse."""
    node = m.node
    if m.shape[0] > SMALL and isinstance(node, Rowwise) and node.signature.name == "inverse":
        return replace(m, node=node.children[0]) if node.signature.shape == m.shape else None
    return None


def covariance_behind(precision: Value) -> Value | None:
    """The unknown matrix of which a large precision matrix is written as the inverse, perhaps times a number."""
    if scaled := _unscaled(precision):
        covariance = covariance_behind(scaled[1])
        return covariance and _divided(covariance, scaled[0])
    return _inverted(precision)


def _with_root(m: Value) -> list[Value]:
    """A matrix and its Cholesky factor, which is one node however many read it."""
    return [m, opaque("cholesky", matrices.checked_root, [m], m.shape)]


_ARCCOS = next(function for function in FUNCTIONS if function.name == "arccos")


class Symbolic:
    """The symbolic vocabulary of `library.backend`."""

    def __getattr__(self, name: str) -> Callable[..., Value]:
        names = {"times": "*", "power": "^", "equal": "==", "where": "ifelse"}
        return functools.partial(elementwise, names.get(name, name))

    def call(self, function: Function, *arguments: Value) -> Value:
        """A function of arrays that is outside the vocabulary."""
        shape = function.shape(*(v.shape for v in arguments)) if function.shape else ()
        return opaque(function.name, function.compute, arguments, shape, function.values, function.continuous)

    def arccos(self, x: Value) -> Value:
        return elementwise(_ARCCOS, x)

    def total(self, v: Value) -> Value:
        return reduced("sum", v)

    def length(self, v: Value) -> int:
        return v.shape[-1]

    def spread(self, x: Value) -> Value:
        return x

    def pick(self, v: Value, k: Value) -> Value:
        count, length = max(v.count, k.count), v.width
        rows = v.rows or Rows(Index.of(np.arange(count) % v.stored))
        if rows.choice is not None and not k.node.leaves and g.value_of(k.node).ndim == 1:
            column = np.clip(g.value_of(k.node) - 1, 0, length - 1).astype(int)
            return Value(g.pick(v.node, rows.width, column * (v.stored // rows.width) + rows.table.array, rows.choice))
        options = g.take(v.node, np.arange(v.node.size).reshape(length, -1).T)
        choice = checked_choice(k.node, length)
        if rows.choice is not None:
            choice = g.apply("+", g.apply("*", rows.choice, length), choice)
        return Value(g.pick(options, rows.width * length, rows.table.array, choice))

    def logdet(self, m: Value) -> Value:
        if scaled := _unscaled(m):
            return m.shape[0] * self.log(scaled[0]) + self.logdet(scaled[1])
        if covariance := _inverted(m):
            return -self.logdet(covariance)
        if m.shape[0] > SMALL:
            return opaque("logdet", matrices.log_determinant, _with_root(m))
        return opaque("logdet", Backend.logdet, [m])

    def inverse(self, m: Value) -> Value:
        return opaque("inverse", Backend.inverse, [m], m.shape)

    def quadratic(self, m: Value, v: Value) -> Value:
        if scaled := _unscaled(m):
            return scaled[0] * self.quadratic(scaled[1], v)
        if covariance := _inverted(m):
            return self._inverse_quadratic(covariance, v)
        if not m.node.leaves and v.width > 8:
            return opaque("quadratic", Backend.quadratic, [m, v])
        row, column = np.indices(m.shape)
        return self.inner(m, v.rearranged(row) * v.rearranged(column))

    def _inverse_quadratic(self, m: Value, v: Value) -> Value:
        if scaled := _unscaled(m):
            return _divided(self._inverse_quadratic(scaled[1], v), scaled[0])
        if not m.node.leaves:
            return self.quadratic(self.inverse(m), v)
        return opaque("inverse quadratic", matrices.inverse_quadratic, [*_with_root(m), v])

    def inner(self, a: Value, b: Value) -> Value:
        return reduced("sum", a * b)


SYMBOLIC = Symbolic()
