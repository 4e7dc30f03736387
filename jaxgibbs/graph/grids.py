"""Lays the rows of a long sum out in a grid, so that a subscript is a broadcast and its gradient a matrix product.

Gathers and scatters run one element at a time. In a grid whose lines each belong to one group, such as a person, and
whose columns may each belong to another, such as an item, both vectorise. Empty cells are masked.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.index import Index, distinct, elements_of, ranks_within
from jaxgibbs.graph.nodes import Apply, Evaluation, Leaf, Node, Reduce, Segment, Take, ordered
from jaxgibbs.graph.rewrites import PRODUCTS
from jaxgibbs.library.records import Array

_LEAST_ROWS, _MOST_TABLES = 400, 4
_WIDTHS = (4, 8, 16, 32)
# Rough nanoseconds for a row of a value with its gradient, on a CPU.
_LOOKUP, _BROADCAST, _ARITHMETIC, _FUNCTION = 1.3, 0.2, 0.1, 1.0
_CHEAP = {"+", "-", "neg", "square", *PRODUCTS}
_LOOP = 32  # the cost of starting and ending a vectorised loop, in cells
_WORTHWHILE = 0.85


@dataclass(frozen=True)
class _Grid:
    """`places` holds each row's position on the two axes."""

    places: tuple[np.ndarray, np.ndarray]

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        return int(self.places[0].max()) + 1, int(self.places[1].max()) + 1

    @property
    def cells(self) -> int:
        return self.shape[0] * self.shape[1]

    def along(self, table: Index) -> tuple[int, np.ndarray] | None:
        """The axis whose position alone decides a table's entry, and those entries."""
        for axis in (1, 0):
            places, entries = self.places[axis], np.zeros(self.shape[axis], table.array.dtype)
            entries[places] = table.array
            if np.array_equal(entries[places], table.array):
                return axis, entries
        return None

    @functools.cached_property
    def spares(self) -> np.ndarray:
        """One row of each line. Its empty cells repeat that row, as a new pair of values might have no gradient."""
        rows = np.empty(self.shape[1], np.int32)
        rows[self.places[1]] = np.arange(self.places[1].size)
        return rows

    def rows(self) -> np.ndarray:
        """The row in each cell."""
        rows = np.tile(self.spares, (self.shape[0], 1))
        rows[self.places] = np.arange(self.places[1].size)
        return rows.ravel()

    def filled(self) -> np.ndarray:
        filled = np.zeros(self.shape)
        filled[self.places] = 1
        return filled


def _nested(groups: np.ndarray) -> Iterator[_Grid]:
    """Each group fills whole lines of some width."""
    counts, rank = np.bincount(groups), ranks_within(groups)
    for width in {min(width, int(counts.max())) for width in _WIDTHS}:
        lines = -(-counts // width)
        yield _Grid((rank % width, (np.cumsum(lines) - lines)[groups] + rank // width))


def _crossed(few: np.ndarray, many: np.ndarray) -> _Grid:
    """A line for each of the many groups. One of the few has as many columns as it has rows on any line."""
    rank, columns = ranks_within(few * (many.max() + 1) + many), np.zeros(few.max() + 1, np.int64)
    np.maximum.at(columns, few, rank + 1)
    return _Grid(((np.cumsum(columns) - columns)[few] + rank, many))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _broadcast(x: jax.Array, shape: tuple[int, int], axis: int) -> jax.Array:
    return jax.lax.broadcast_in_dim(x, shape, (axis,))


def _sum_onto(axis: int, table: Any) -> Any:
    """XLA vectorises this product better than a sum."""
    ones = jnp.ones(table.shape[1 - axis], table.dtype)
    return ones @ table if axis else table @ ones


_broadcast.defvjp(lambda *given: (_broadcast(*given), None), lambda _, axis, __, slope: (_sum_onto(axis, slope),))


class GridSum(Node):
    """The sum of an elementwise `body` over the filled cells of each line. It is made last, for reverse mode alone.

    Each of its `sources` is given by a child: a scalar, a whole grid, or the entries along an axis.
    """

    def __init__(self, body: Sequence[Node], sources: dict[Node, tuple[Node, int | None]], grid: _Grid) -> None:
        self._is_full = grid.cells == grid.places[0].size
        filled = g.literal(1) if self._is_full else g.constant(grid.filled())
        super().__init__(grid.shape[1], filled, *(child for child, _ in sources.values()))
        self._body, self.shape, self.tables = body, grid.shape, (Index.of(grid.places[0][grid.spares]),)
        self._axes = {source: axis for source, (_, axis) in sources.items()}

    @property
    def footprint(self) -> int:
        return len(self._body) * self.shape[0] * self.shape[1]

    def compute(self, ev: Evaluation, *inputs: Array) -> Array:
        filled, known = self._in_cells(inputs[0], None) > 0, {}
        for (source, axis), x in zip(self._axes.items(), inputs[1:], strict=True):
            known[source] = self._in_cells(x, axis)
            if axis == 0 and not self._is_full:
                known[source] = jnp.where(filled, known[source], ev.take(jax.lax.stop_gradient(x), self.tables[0]))
        for node in self._body:
            known[node] = node.compute(ev, *(known[child] for child in node.children))
        return _sum_onto(1, jnp.where(filled, known[self._body[-1]], 0.0))

    def _in_cells(self, x: Array, axis: int | None) -> Array:
        if axis is not None:
            return _broadcast(x, self.shape, axis)
        return x if x.size == 1 else x.reshape(self.shape)


def _is_product(node: Node) -> bool:
    return isinstance(node, Reduce) and len(node.inputs) == 2


def _rearranged(node: Node, rows: np.ndarray) -> Node:
    """A matrix product gets a matrix with these rows, so that its result is not looked up."""
    if not _is_product(node):
        return g.take(node, rows)
    matrix, vector = node.inputs
    entries = g.take(matrix, elements_of(rows, node.size, vector.size))
    return g.reduce(
        "sum", g.apply("product", entries, g.take(vector, np.arange(entries.size) // rows.size)), vector.size
    )


def _in_grid(terms: Node, targets: Index, size: int, moving: frozenset[Leaf]) -> Node | None:
    """The terms added to their targets among `size` sums in the cheapest grid, if that is cheaper than row by row."""
    count = terms.size

    def moves(node: Node) -> bool:
        return node.size == count and not node.leaves.isdisjoint(moving)

    def inside(node: Node) -> bool:
        return moves(node) and isinstance(node, Apply)

    nodes = ordered([terms], lambda node: node.children if inside(node) else ())
    body, sources = [x for x in nodes if isinstance(x, Apply) and inside(x)], [x for x in nodes if not inside(x)]
    lookups = [x for x in sources if moves(x) and isinstance(x, Take) and 2 * x.source.size <= count]
    lookups = [x for x in lookups if x.index.stride is None]
    products = [x for x in sources if moves(x) and _is_product(x)]
    if not body or not lookups:
        return None
    arithmetic = sum(_ARITHMETIC if x.name in _CHEAP else _FUNCTION for x in body)
    arithmetic += sum(2 * _ARITHMETIC * x.inputs[1].size for x in products)
    others = sum(map(moves, sources)) - len(lookups) - len(products)
    tables = list(dict.fromkeys(x.index for x in lookups))

    def cost(grid: _Grid) -> float:
        if grid.cells > 3 * count or not np.array_equal(targets.array[grid.spares][grid.places[1]], targets.array):
            return np.inf
        found = {table: grid.along(table) for table in tables}
        shares = [grid.shape[on[0]] / grid.cells if (on := found[x.index]) else 1.0 for x in lookups]
        cells = grid.shape[0] * (grid.shape[1] + _LOOP)
        return cells * (arithmetic + _BROADCAST * len(lookups) + _LOOKUP * (others + sum(shares)))

    groups = [distinct(table.array, int(table.array.max()) + 1)[1] for table in tables[:_MOST_TABLES]]
    crossed = itertools.starmap(_crossed, itertools.combinations(sorted(groups, key=np.max), 2))
    grids = itertools.chain(crossed, *map(_nested, groups))
    least, grid = min(((cost(grid), grid) for grid in grids), key=lambda pair: pair[0])
    if least > _WORTHWHILE * count * (arithmetic + _LOOKUP * len(lookups)):
        return None
    rows = grid.rows()
    given: dict[Node, tuple[Node, int | None]] = {}
    for x in sources:
        if x in lookups and isinstance(x, Take) and (on := grid.along(x.index)):
            given[x] = g.take(x.source, on[1]), on[0]
        else:
            given[x] = x if x.size == 1 else _rearranged(x, rows), None
    return g.segment(GridSum(body, given, grid), targets.array[grid.spares], size)


def total_in_grids(total: Node, moving: frozenset[Leaf]) -> Node:
    """A total, or one for each independent component, in which each long sum gets a grid if it gains from one."""
    if isinstance(total, Apply) and total.name == "+":
        return g.apply("+", *(total_in_grids(child, moving) for child in total.children))
    is_sum = isinstance(total, Reduce) and total.operation == "sum" and not _is_product(total)
    if (is_sum or isinstance(total, Segment)) and total.children[0].size >= _LEAST_ROWS:
        return _in_grid(total.children[0], Index.of(total.links()[0].child_group), total.size, moving) or total
    return total
