"""The sums that give each edge of an AND/OR graph its log weight: by lookups, or by a matrix product."""

from __future__ import annotations

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sparse

from jaxgibbs.analysis.and_or_graph import AndOrGraph, Entries
from jaxgibbs.analysis.latents import Declined
from jaxgibbs.backend.materialize import stored
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.hashing import classes, hash_sums, hashed
from jaxgibbs.graph.index import Index, distinct, gather, ranges
from jaxgibbs.graph.nodes import Node

IMPOSSIBLE = -1e30  # as a log weight; it is finite, so that a count of 0 cancels it
LOOKUP, _MULTIPLY_ADD = 4, 0.5  # operations; a lookup does not vectorise, and a matrix product does so best
_MOST_LOOKUPS = 50_000_000  # in one table, which is held in memory


class LinearMap(Protocol):
    """A matrix times a vector, with the nodes and tables that it `needs` and its `cost` in operations."""

    needs: list[Node | Index]
    cost: float

    def __call__(self, ev: Evaluator, x: jax.Array) -> jax.Array: ...


class Lookups:
    """Some rows of a sparse matrix times a vector, with each row padded to the longest.

    `rows` has the axes (level, row). The row -1 may give any element of the vector.
    """

    def __init__(self, matrix: sparse.csr_array, rows: np.ndarray) -> None:
        filled = np.flatnonzero(rows >= 0)
        own = matrix[rows.ravel()[filled]]
        lengths = np.diff(own.indptr)
        self._shape = (len(rows), int(lengths.max(initial=1)), rows.shape[1])
        if self._shape[1] * rows.size > _MOST_LOOKUPS:
            raise Declined("its table of joint values is too large")
        level, row = np.divmod(np.repeat(filled, lengths), rows.shape[1])
        at = level, ranges(np.zeros_like(lengths), lengths), row
        index, counts = np.zeros(self._shape, np.int32), np.zeros(self._shape)
        index[at], counts[at] = own.indices, own.data
        if Index.of(index).is_stored:
            # Padding reads elements in turn. If all of it read one, each of the gradient's additions would wait.
            reach = index.max(axis=(1, 2), keepdims=True) + 1
            index = np.where(counts == 0, np.arange(index.size).reshape(self._shape) % reach, index)
        counts[:, 0][rows < 0] = 1
        self._index, self._counts = Index.of(index), [] if (counts == 1).all() else [g.constant(counts)]
        self.needs: list[Node | Index] = [self._index, *self._counts]
        self.cost: float = index.size * (LOOKUP if self._index.is_stored else 1)

    def _added(self, found: jax.Array, *counts: jax.Array) -> jax.Array:
        found = found * counts[0] if counts else found
        return found.reshape(*found.shape[:-1], *self._shape[1:]).sum(axis=-2)

    def __call__(self, ev: Evaluator, x: jax.Array) -> jax.Array:
        """For a single level."""
        return self._added(ev.take(x, self._index), *map(ev, self._counts))

    def by_level(self, ev: Evaluator) -> list[jax.Array]:
        """The tables for `of_level`, with the levels on their first axis."""
        return [table.reshape(self._shape[0], -1) for table in (ev.table(self._index), *map(ev, self._counts))]

    def of_level(self, ev: Evaluator, x: jax.Array, index: jax.Array, *counts: jax.Array) -> jax.Array:
        return self._added(gather(ev.xp, x, index), *counts)


class _Scattered:
    """A sparse matrix times a vector, for rows whose lengths differ too much to be padded."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        entries, self._size = matrix.tocoo(), matrix.shape[0]
        self._columns, self._rows, self._counts = Index.of(entries.col), Index.of(entries.row), g.constant(entries.data)
        self.needs: list[Node | Index] = [self._columns, self._rows, self._counts]
        self.cost: float = 2 * LOOKUP * matrix.nnz

    def __call__(self, ev: Evaluator, x: jax.Array) -> jax.Array:
        return ev.segment(ev(self._counts) * ev.take(x, self._columns), self._rows, self._size)


class _Product:
    """The weights as (edges of a cell, profiles) times (profiles, cells)."""

    def __init__(self, graph: AndOrGraph, edges: np.ndarray, entries: Entries, profile: np.ndarray) -> None:
        cells, lane = distinct(graph.edge_cell[edges[edges >= 0]], graph.values.size)
        kinds, profile = distinct(profile, int(profile.max()) + 1)
        self._shape = slots, profiles, lanes = int(graph.edges[cells].max()), kinds.size, cells.size
        places, at = np.zeros(edges.size, int), (graph.edge_number[entries.edge], profile)
        places[edges >= 0] = graph.edge_number[edges[edges >= 0]] * lanes + lane
        atoms, filled, counts = (
            np.zeros((slots, profiles), int),
            np.zeros((slots, profiles)),
            np.zeros((profiles, lanes)),
        )
        atoms[at], filled[at] = entries.atom, 1
        rows = np.flatnonzero(np.diff(entries.row, prepend=-1))
        np.add.at(counts, (profile[rows], np.searchsorted(cells, graph.edge_cell[entries.edge[rows]])), 1)
        self._atoms, self._places = Index.of(atoms), Index.of(places)
        self._filled, self._counts = g.constant(filled), g.constant(counts)
        self.needs: list[Node | Index] = [self._atoms, self._filled, self._counts, self._places]
        self.cost: float = (_MULTIPLY_ADD * lanes + LOOKUP) * atoms.size + counts.size
        self.cost += LOOKUP * edges.size * self._places.is_stored

    def __call__(self, ev: Evaluator, x: jax.Array) -> jax.Array:
        slots, profiles, lanes = self._shape
        left = (ev(self._filled) * ev.take(x, self._atoms)).reshape(slots, profiles)
        table = jnp.matmul(left, ev(self._counts).reshape(profiles, lanes), precision="highest")
        return ev.take(table.ravel(), self._places)


class _Shared:
    """The different sums, each computed once, and then looked up for every edge. That of -1 may be any of them."""

    def __init__(self, sums: LinearMap, count: int, labels: np.ndarray) -> None:
        self._sums, self._edges = sums, Lookups(sparse.eye_array(count, format="csr"), labels[None])
        self.needs, self.cost = [*sums.needs, *self._edges.needs], sums.cost + self._edges.cost

    def __call__(self, ev: Evaluator, x: jax.Array) -> jax.Array:
        return self._edges(ev, stored(self._sums(ev, x)))


def _by_lookups(matrix: sparse.csr_array) -> LinearMap:
    is_ragged = np.diff(matrix.indptr).max() * matrix.shape[0] > 2 * matrix.nnz
    return _Scattered(matrix) if is_ragged else Lookups(matrix, np.arange(matrix.shape[0])[None])


class _Weights:
    def __init__(self, constant: np.ndarray, parts: list[LinearMap]) -> None:
        self._constant, self._parts = g.constant(constant), parts
        self.needs: list[Node | Index] = [self._constant, *(need for part in parts for need in part.needs)]
        self.cost = constant.size + sum(part.cost for part in parts)

    def __call__(self, ev: Evaluator, x: jax.Array) -> jax.Array:
        return sum((part(ev, x) for part in self._parts), ev(self._constant))


def _profiles(graph: AndOrGraph, entries: Entries) -> np.ndarray:
    """For each entry, the *profile* of its row: the class of those that add the same to each edge of their cells.

    An item that many people answer has one profile for each answer.
    """
    rows, row = distinct(entries.row, int(entries.row.max()) + 1)
    return classes(hash_sums(hashed(graph.edge_number[entries.edge], entries.atom), row, rows.size))[1][row]


def edge_weights(graph: AndOrGraph, edges: np.ndarray) -> LinearMap:
    """The cheapest way from the graph's atoms to the log weights of some edges, among which -1 is an impossible one."""
    constant, place = np.where(edges < 0, IMPOSSIBLE, graph.constant[edges]), np.full(graph.edge_cell.size, -1)
    place[edges[edges >= 0]] = np.flatnonzero(edges >= 0)
    entries = graph.entries.at(place[graph.entries.edge] >= 0)

    def looked_up(own: Entries) -> list[LinearMap]:
        if not own.edge.size:
            return []
        counts = np.ones(own.edge.size), (place[own.edge], own.atom)
        matrix = sparse.csr_array(counts, shape=(edges.size, graph.atoms.size))
        filled, labels = np.flatnonzero(edges >= 0), np.full(edges.size, -1)
        first, labels[filled] = classes(hash_sums(hashed(own.atom), place[own.edge], edges.size)[filled])
        ways = [_by_lookups(matrix), _Shared(_by_lookups(matrix[filled[first]]), first.size, labels)]
        return [min(ways, key=lambda way: way.cost)]

    if entries.edge.size:
        profile, cells = _profiles(graph, entries), np.unique(graph.edge_cell[edges[edges >= 0]])
        common = (2 * LOOKUP * np.bincount(profile) > _MULTIPLY_ADD * cells.size * graph.edges[cells].max())[profile]
        if common.any():
            product = _Product(graph, edges, entries.at(common), profile[common])
            ways = [looked_up(entries), [product, *looked_up(entries.at(~common))]]
            return _Weights(constant, min(ways, key=lambda parts: sum(part.cost for part in parts)))
    return _Weights(constant, looked_up(entries))
