"""Finds the matrix products in long arrays whose rows form a table, such as species by sites.

A predictor `b[k, 1] + b[k, 2] * x[i] + inprod(load[k, ], score[i, ])` looks up each coefficient for each row, and its
gradient scatters as often. Both run one element at a time. As a product of two small matrices it needs neither.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.fingerprints import fingerprints
from jaxgibbs.graph.hashing import classes
from jaxgibbs.graph.index import Index, elements_of, ranks_within
from jaxgibbs.graph.nodes import Apply, Constant, Evaluation, Node, Reduce, Segment, Take, ordered
from jaxgibbs.graph.rewrites import PRODUCTS, parts_of
from jaxgibbs.library.records import Array

LEAST_CELLS = 1000  # of a table; below that the start of a matrix product costs more than it saves
_LEAST_SIDE = 8  # of a table, for its lines to vectorise
_MOST_PADDING = 1.5  # cells of a table for each row that it holds
_LOOKUP = 4  # operations

Shape = tuple[int, int, int]  # tables, lines of each, and columns
Summand = tuple[Node, Node]  # a node and its constant weight


class MatrixProducts(Node):
    """For each table, `left` (terms, lines) transposed times `right` (terms, columns). It is made last.

    Both children have the axes (term, table, line or column), and are finite.
    """

    finite = True

    def __init__(self, left: Node, right: Node, shape: Shape) -> None:
        super().__init__(int(np.prod(shape)), left, right)
        self.shape, self.terms = shape, left.size // (shape[0] * shape[1])

    @property
    def work(self) -> int:
        return self.size * (1 + self.terms // 4)

    def compute(self, ev: Evaluation, *inputs: Array) -> Array:
        left, right = (x.reshape(*x.shape[:-1], self.terms, self.shape[0], -1) for x in inputs)
        tables = ev.xp.matmul(ev.xp.moveaxis(left, -3, -1), ev.xp.moveaxis(right, -3, -2))
        return tables.reshape(*tables.shape[:-3], -1)


class LineSums(Node):
    """The sums of `size` equal runs of elements. It is made last."""

    def __init__(self, source: Node, size: int) -> None:
        super().__init__(size, source)
        self.finite = source.finite

    def compute(self, ev: Evaluation, *inputs: Array) -> Array:
        return inputs[0].reshape(*inputs[0].shape[:-1], self.size, -1).sum(axis=-1)


def sums_lines(node: Segment) -> bool:
    """Whether it adds up each of the long lines of a large table."""
    width = node.source.size // node.size
    return node.source.size >= LEAST_CELLS and width > _LEAST_SIDE and node.index.grid == (1, node.size, width)


class _Factor:
    """A node, with a code for each element that is equal only where their formulas are."""

    def __init__(self, node: Node) -> None:
        self.node = g.single(node)
        self.codes = fingerprints(self.node)

    def without(self, axis: int, shape: Shape) -> Node | None:
        """Its entries, if it is the same all along an axis of the tables."""
        if self.node.size == 1:
            return g.spread(self.node, shape[0] * shape[3 - axis])
        table = self.codes.reshape(shape)
        if not (table == table.take([0], axis)).all():
            return None
        return g.take(self.node, np.arange(table.size).reshape(shape).take(0, axis).ravel())

    def shape(self) -> Shape | None:
        """The tables in which it is the same along each line, or down each column."""
        grid = Index.of(classes(self.codes)[1]).grid
        return grid and (grid if grid[2] > 1 else (1, grid[0], grid[1]))


def _sides(factors: Sequence[_Factor], shape: Shape) -> tuple[Node, Node] | None:
    """A product as one factor for each line and one for each column."""
    sides = [g.literal(1, shape[0] * shape[1]), g.literal(1, shape[0] * shape[2])]
    for factor in factors:
        found = ((side, own) for side in (0, 1) if (own := factor.without(2 - side, shape)))
        if not factor.node.stays_finite or not (first := next(found, None)):
            return None
        sides[first[0]] = g.apply("*", sides[first[0]], first[1])
    return sides[0], sides[1]


def _is_looked_up(node: Node) -> bool:
    return isinstance(node, Take | Constant) or node.size == 1


def _products(node: Node, weight: Node) -> list[list[_Factor]]:
    """A summand as a sum of products of lookups, which has several terms if it is an inner product; else nothing."""
    terms = [node]
    if isinstance(node, Reduce) and node.operation == "sum" and node.inputs == node.children:
        factors = parts_of(node.source, *PRODUCTS)
        if factors and all(map(_is_looked_up, factors)) and node.width**2 <= node.size:
            terms = [g.take(node.source, k * node.size + np.arange(node.size)) for k in range(node.width)]
    products = [[*(parts_of(term, *PRODUCTS) or [term]), weight] for term in terms]
    return (
        [list(map(_Factor, own)) for own in products] if all(_is_looked_up(x) for own in products for x in own) else []
    )


def as_matrix_products(summands: Sequence[Summand]) -> Node | None:
    """A sum with as many terms as possible in one product, if two look something up and one varies both ways."""
    terms = {own: products for own in summands if own[0].leaves and (products := _products(*own))}
    lookups = {x.node: x for own in terms.values() for factors in own for x in factors if x.node.leaves}
    shapes = dict.fromkeys(filter(None, (x.shape() for x in lookups.values())))
    best: dict[Summand, list[tuple[Node, Node]]] = {}
    chosen, most = None, 1
    for shape in (shape for shape in shapes if min(shape[1:]) >= _LEAST_SIDE):
        found = {own: [_sides(factors, shape) for factors in products] for own, products in terms.items()}
        whole = {own: list(filter(None, pairs)) for own, pairs in found.items() if all(pairs)}
        long = [pair for own, pairs in whole.items() if own[0].size > 1 for pair in pairs]
        if len(long) > most and any(all(g.single(side).size > 1 for side in pair) for pair in long):
            best, chosen, most = whole, shape, len(long)
    if chosen is None:
        return None
    left, right = map(g.concat, zip(*(pair for own in summands for pair in best.get(own, ())), strict=True))
    return g.add_all(
        [MatrixProducts(left, right, chosen), *(g.apply("*", *own) for own in summands if own not in best)]
    )


def _at_rows(root: Node, rows: np.ndarray, done: dict[Node, Node]) -> Node:
    """As `take`, but computes a repeated row again, where `take` would look its result up."""

    def is_open(node: Node) -> bool:
        return node not in done and isinstance(node, Apply) and node.size > 1 and node.name != "stored"

    for node in ordered([root], lambda node: node.children if is_open(node) else ()):
        if isinstance(node, Apply) and is_open(node):
            done[node] = g.as_written(node.function, [done[child] for child in node.children])
        elif node in done or node.size == 1:
            done.setdefault(node, node)
        elif isinstance(node, Reduce) and node.operation == "sum" and not node.shortcut:
            done[node] = g.reduce(
                "sum", _at_rows(node.source, elements_of(rows, node.size, node.width), {}), node.width
            )
        elif isinstance(node, Take):
            done[node] = g.select(node.source, Index.of(node.index.array[rows]))
        else:
            done[node] = g.select(node, Index.of(rows)) if node.leaves else g.take(node, rows)
    return done[root]


class Tabulation:
    """Rewrites sums within groups, such as over the visits to each site, so that they scatter nothing."""

    def __init__(self) -> None:
        self._done: dict[Index, dict[Node, Node]] = {}  # sums over the same groups go on sharing their work

    def __call__(self, node: Node) -> Node:
        if (
            not isinstance(node, Segment)
            or not node.index.is_stored
            or node.source.size < LEAST_CELLS
            or sums_lines(node)
        ):
            return node
        groups = node.index.array
        width = int(np.bincount(groups).max())
        if width * node.size > _MOST_PADDING * groups.size:
            return node
        # The first row of each group, then the second, and so on. A group that runs out repeats a row, which is masked.
        rows, filled = np.zeros((width, node.size), int), np.zeros((width, node.size))
        places, every = (ranks_within(groups), groups), np.arange(groups.size)
        rows[places], filled[places] = every, 1
        table = _at_rows(node.source, np.where(filled, rows, rows[0]).ravel(), self._done.setdefault(node.index, {}))
        return g.reduce("sum", table if filled.all() else g.apply("*", g.constant(filled), table), width)


def work_with_lookups(roots: Iterable[Node]) -> int:
    """The operations of some nodes, where a lookup that is neither a slice nor a broadcast counts as several."""
    nodes = [node for node in ordered(roots, lambda node: node.inputs) if node.leaves]
    lookups = (
        x.index
        for x in nodes
        if isinstance(x, Take | Segment) and x.index.is_stored and not (isinstance(x, Take) and x.index.grid)
    )
    return sum(node.work for node in nodes) + _LOOKUP * sum(index.size for index in lookups)
