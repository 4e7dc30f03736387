"""Draws from a normal distribution given its sparse precision matrix, at a cost near its number of entries.

A few *dense* cells touch many others. The rest are eliminated in rounds, each an independent set and so a few array
operations: one round for a group of random effects, and about log2(T) for a chain of T steps (cyclic reduction).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sparse

from jaxgibbs.graph.index import Index, ranges
from jaxgibbs.kernels import dense

_MOST_DENSE = 1000
_MOST_ROUNDS = 30


class TooDense(Exception):
    pass


class Tables(Protocol):
    def take(self, x: Any, index: Index) -> Any: ...

    def segment(self, x: Any, index: Index, size: int) -> Any: ...


@dataclass(frozen=True)
class Round:
    """Entries are listed diagonal first. An edge joins a pivot to a cell that remains."""

    entries: int  # of the next round
    pivots: Index
    rest: Index
    edges: Index
    edge_pivot: Index
    edge_rest: Index
    carried: Index  # the entries among the remaining cells
    left: Index  # pairs of edges at one pivot
    right: Index
    sums: Index  # the next round's entry for each carried entry, and then for each pair
    restore: Index  # puts the pivots and the rest back in order


def _sound(pivots: jax.Array, diagonal: jax.Array) -> jax.Array:
    """NaN where a pivot is mostly the rounding error of the entry that it came from."""
    return jnp.where(pivots > 50 * np.finfo(pivots.dtype).eps * diagonal, pivots, jnp.nan)


def _neighbours(low: np.ndarray, high: np.ndarray, count: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(2 * low.size, bool), (np.r_[low, high], np.r_[high, low])), shape=(count, count))


def _independent_set(graph: sparse.csr_array) -> np.ndarray:
    """Greedy, fewest neighbours first, since eliminating a cell joins all of its neighbours."""
    degree = np.diff(graph.indptr)
    chosen, blocked = degree == 0, [False] * degree.size
    starts, others = graph.indptr.tolist(), graph.indices.tolist()
    order = np.argsort(degree, kind="stable")
    for cell in order[(degree[order] > 0) & (degree[order] <= 2 * np.median(degree) + 2)].tolist():
        if not blocked[cell]:
            chosen[cell] = True
            for other in others[starts[cell] : starts[cell + 1]]:
                blocked[other] = True
    return chosen


def _round(low: np.ndarray, high: np.ndarray, is_pivot: np.ndarray) -> tuple[Round, np.ndarray, np.ndarray]:
    """Eliminates the pivots from a graph with the edges low < high, and gives the edges that are left."""
    count, pivots, rest = is_pivot.size, np.flatnonzero(is_pivot), np.flatnonzero(~is_pivot)
    place = np.where(is_pivot, np.cumsum(is_pivot), np.cumsum(~is_pivot)) - 1
    touched = is_pivot[low] | is_pivot[high]
    ends = np.where(is_pivot[low], [low, high], [high, low])
    edges = np.flatnonzero(touched)[np.argsort(ends[0, touched], kind="stable")]
    pivot, other = place[ends[:, edges]]
    earlier = np.arange(edges.size) - np.searchsorted(pivot, pivot) + 1
    left, right = np.repeat(np.arange(edges.size), earlier), ranges(np.searchsorted(pivot, pivot), earlier)
    a = np.r_[np.arange(rest.size), place[low[~touched]], np.minimum(other[left], other[right])]
    b = np.r_[np.arange(rest.size), place[high[~touched]], np.maximum(other[left], other[right])]
    keys, sums = np.unique(np.where(a == b, a, rest.size * (1 + a) + b), return_inverse=True)
    carried = np.r_[rest, count + np.flatnonzero(~touched)]
    tables = map(Index.of, (pivots, rest, count + edges, pivot, other, carried, left, right, sums))
    restore = Index.of(np.where(is_pivot, place, pivots.size + place))
    low, high = np.divmod(keys[rest.size :] - rest.size, max(rest.size, 1))
    return Round(keys.size, *tables, restore), low, high


class Elimination:
    """The order of elimination for a pattern, given as the cells of its entries off the diagonal."""

    def __init__(self, first: np.ndarray, second: np.ndarray, count: int) -> None:
        graph = _neighbours(first, second, count)
        is_dense = np.full(count, count <= dense.SMALL)
        while (degree := (graph @ (~is_dense).astype(int)) * ~is_dense).max() > max(12, 2 * count**0.5):
            is_dense |= degree > 0.6 * degree.max()
        while (stuck := self._plan(graph, is_dense)).size:
            is_dense[stuck] = True
        self.order = Index.of(np.argsort(np.r_[self.sparse, self.dense]))
        self._cells = Index.of(self.sparse), Index.of(self.dense)

    def _plan(self, graph: sparse.csr_array, is_dense: np.ndarray) -> np.ndarray:
        """Makes the rounds, and gives the cells that are left when they stop paying."""
        self.dense, self.sparse = np.flatnonzero(is_dense), np.flatnonzero(~is_dense)
        if self.dense.size > _MOST_DENSE or self.dense.size * self.sparse.size > 2e7:
            raise TooDense
        upper = sparse.triu(graph[self.sparse][:, self.sparse], 1, format="csr")
        upper.sort_indices()
        low, high = (x.astype(np.int64) for x in upper.nonzero())
        self._keys = self.sparse.size * low + high
        self.rounds: list[Round] = []
        cells = self.sparse
        while cells.size:
            pivots = _independent_set(_neighbours(low, high, cells.size))
            crowded = cells.size <= 64 and 5 * pivots.sum() < cells.size
            few = cells.size <= 3 and self.dense.size + cells.size <= dense.SMALL and len(self.rounds) > 2
            if crowded or few or len(self.rounds) == _MOST_ROUNDS or low.size > max(2e4, 5 * self._keys.size):
                break
            step, low, high = _round(low, high, pivots)
            self.rounds.append(step)
            cells = cells[~pivots]
        return cells

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Of the three parts of the matrix: among the sparse cells, dense by sparse, and dense by dense."""
        return self.sparse.size + self._keys.size, self.dense.size * self.sparse.size, self.dense.size**2

    def locate(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The part and position of some entries. Of two that mirror each other, only one has a part; the other has -1."""
        count, wide = self.sparse.size, self.dense.size
        a, b = self.order.array[first].astype(np.int64), self.order.array[second].astype(np.int64)
        part = np.where(a < b, -1, (a >= count).astype(int) + (b >= count))
        among = np.where(a == b, a, count + np.searchsorted(self._keys, count * b + a))
        return part, np.choose(part, [among, (a - count) * count + b, (a - count) * wide + b - count], mode="clip")

    @property
    def tables(self) -> list[Index]:
        own = [x for step in self.rounds for x in vars(step).values() if isinstance(x, Index)]
        return [*own, self.order, *self._cells]

    def draw(self, ev: Tables, parts: list[Any], shift: jax.Array, normal: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A draw with precision Q and mean Q^-1 shift, from standard normal draws, and the log determinant of Q."""
        entries, border, corner = parts
        diagonal = entries
        count, wide = self.sparse.size, self.dense.size
        log_determinant, factors, used = jnp.zeros((), shift.dtype), [], 0
        if count:
            side = ev.take(shift, self._cells[0])[None]
            border = jnp.concatenate([border.reshape(wide, count), side]) if wide else side
        for step in self.rounds:
            root = jax.lax.rsqrt(_sound(ev.take(entries, step.pivots), ev.take(diagonal, step.pivots)))
            diagonal = ev.take(diagonal, step.rest) if step.rest.size else diagonal
            solved, edges = ev.take(border, step.pivots) * root, None
            log_determinant -= 2 * jnp.sum(jnp.log(root))
            if step.edges.size:
                edges = ev.take(entries, step.edges) * ev.take(root, step.edge_pivot)
                fill = -ev.take(edges, step.left) * ev.take(edges, step.right)
                entries = ev.segment(jnp.concatenate([ev.take(entries, step.carried), fill]), step.sums, step.entries)
                passed = ev.segment(edges * ev.take(solved, step.edge_pivot), step.edge_rest, step.rest.size)
                border = ev.take(border, step.rest) - passed
            elif step.rest.size:
                entries, border = ev.take(entries, step.carried), ev.take(border, step.rest)
            factors.append((root, solved, edges))
        x = jnp.zeros(0, shift.dtype)
        if wide:
            corner, side = corner.reshape(wide, wide), ev.take(shift, self._cells[1])[:, None]
            diagonal = jnp.diagonal(corner)
            if count:
                solved = jnp.concatenate([factor[1] for factor in factors], axis=1)
                schur = dense.product(jnp, solved[:wide], solved.T)
                corner, side = corner - schur[:, :wide], side - schur[:, wide:]
            lower = dense.cholesky(jnp, corner)
            pivots = _sound(jnp.diagonal(lower) ** 2, diagonal)
            log_determinant += jnp.sum(jnp.log(pivots))
            centred = dense.solve_lower(jnp, lower, side) + (normal[count:] + 0 * pivots)[:, None]
            x = dense.solve_lower(jnp, lower, centred, transpose=True)[:, 0]
        later = x[:0]
        for step, (root, solved, edges) in zip(self.rounds[::-1], factors[::-1], strict=True):
            own = solved[wide] + normal[used : used + root.size] - (x @ solved[:wide] if wide else 0.0)
            if edges is not None:
                own -= ev.segment(edges * ev.take(later, step.edge_rest), step.edge_pivot, root.size)
            later, used = ev.take(jnp.concatenate([own * root, later]), step.restore), used + root.size
        return ev.take(jnp.concatenate([later, x]), self.order), log_determinant
