"""Finds the independent components of a density, such as sites that share no unknown, and lays them side by side."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.compiler.unfolding import unfold
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends, linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.numerics import connected
from jaxgibbs.numerics.random_stream import RandomStream


def _labels(coordinates: Leaf, roots: Sequence[Node]) -> dict[Node, np.ndarray]:
    """The component of each coordinate and of each element of the roots, from 0; -1 if it reads no coordinate."""
    opened, states = unfold(roots, coordinates.leaves)
    marks = {root: Leaf("root", root.size) for root in roots}
    definitions = [(coordinates, coordinates), *states.items(), *zip(map(marks.get, roots), opened, strict=True)]
    graph, first = depends.element_graph([(leaf, np.arange(leaf.size), node) for leaf, node in definitions if leaf])
    # A constant that several components read does not tie them together.
    moves = connected.reachable(graph.T.tocsr(), first[coordinates] + np.arange(coordinates.size))
    labels = np.full(moves.size, -1)
    labels[moves] = connected.components(graph[moves][:, moves])[1]
    return {root: labels[first[mark] :][: mark.size] for root, mark in (marks | {coordinates: coordinates}).items()}


def _columns(sizes: np.ndarray) -> np.ndarray:
    """A column for each component. Small ones share a column, as long as the largest, so that little is padding."""
    columns, column, used, height = np.zeros(sizes.size, int), 0, 0, int(sizes.max())
    for k in np.argsort(-sizes, kind="stable").tolist():
        column, used = (column + 1, 0) if used + sizes[k] > height else (column, used)
        columns[k], used = column, used + int(sizes[k])
    return columns


class Components:
    """Coordinates as a table with a column for each independent component, or as a plain vector if there is one.

    No element of the `roots` reads two columns. Spare cells hold standard normal unknowns that nothing reads.
    """

    def __init__(self, size: int, coordinates: Leaf | None = None, roots: Sequence[Node] = ()) -> None:
        self.shape: tuple[int, ...] = (size,)
        self.count = 1
        self.needs: list[Node | Index] = []
        if coordinates is None:
            return
        labels = _labels(coordinates, roots)
        columns = np.append(_columns(np.bincount(labels[coordinates])), -1)
        if not columns.max():
            return
        self._column = {root: columns[own] for root, own in labels.items()}
        own = self._column[coordinates]
        heights, order = np.bincount(own), np.argsort(own, kind="stable")
        self.count, self.shape = heights.size, (int(heights.max()), heights.size)
        places = np.empty(size, int)
        places[order] = (np.arange(size) - (np.cumsum(heights) - heights)[own[order]]) * self.count + own[order]
        cells = np.full(self.shape[0] * self.count, -1)
        cells[places] = np.arange(size)
        self._places, self._cells = Index.of(places), Index.of(np.maximum(cells, 0))
        self._spare = g.constant(cells < 0) if cells.size > size else None
        self._owners = {root: Index.of(np.maximum(own, 0)) for root, own in self._column.items()}
        self.needs = [self._places, self._cells, *filter(None, [self._spare])]

    def total(self, terms: Sequence[Node], moving: frozenset[Leaf]) -> Node:
        """For each column, the sum of the elements of some roots, up to what the moving leaves do not change."""
        if self.count == 1:
            return linear.varying_sum(terms, moving)
        parts = [linear.Part.whole(term, self._column[term]) for term in terms]
        parts = [part.subset(np.flatnonzero(part.target >= 0)) for part in parts if part.target.max() >= 0]
        return linear.add_up(linear.split(parts, moving)[0], self.count)

    def all_hold(self, conditions: Sequence[Node]) -> Node:
        """For each column, whether all the elements of some roots are true."""
        if self.count == 1:
            return g.all_of(g.reduce("min", own, own.size) for own in conditions)
        failures = [g.segment(g.apply("!", own), self._owners[own], self.count) for own in conditions if own.leaves]
        return g.apply("!", g.add_all(failures, self.count))

    def spread(self, columns: Node, root: Node) -> Node:
        """For each element of a root, the value of its column."""
        return columns if self.count == 1 else g.take(columns, self._owners[root])

    def table(self, ev: Evaluator, vector: jax.Array, noise: RandomStream) -> jax.Array:
        """The coordinates in their columns, with fresh draws in the spare cells."""
        if self.count == 1:
            return vector
        cells = ev.take(vector, self._cells)
        cells = cells if self._spare is None else jnp.where(ev(self._spare) != 0, noise.normal(cells.shape), cells)
        return cells.reshape(self.shape)

    def vector(self, ev: Evaluator, table: jax.Array) -> jax.Array:
        return table if self.count == 1 else ev.take(table.ravel(), self._places)

    def spare_density(self, ev: Evaluator, table: jax.Array) -> jax.Array | float:
        if self.count == 1 or self._spare is None:
            return 0.0
        return -0.5 * jnp.sum(ev(self._spare).reshape(self.shape) * table * table, axis=0)
