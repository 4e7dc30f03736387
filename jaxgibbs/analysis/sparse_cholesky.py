"""The Cholesky factor of a sparse precision matrix, at a cost near its number of entries.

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
from jaxgibbs.numerics import dense
from jaxgibbs.numerics.elementary import log

_MOST_DENSE = 1000
_MOST_ROUNDS = 30
_PIECE = 2**15  # entries at a time, so that the temporaries stay in cache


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
    firsts = np.searchsorted(pivot, np.asarray(pivot))
    earlier = np.arange(edges.size) - firsts + 1
    left, right = np.repeat(np.arange(edges.size), earlier), ranges(firsts, earlier)
    a = np.r_[np.arange(rest.size), place[low[~touched]], np.minimum(other[left], other[right])]
    b = np.r_[np.arange(rest.size), place[high[~touched]], np.maximum(other[left], other[right])]
    keys, sums = np.unique(np.where(a == b, a, rest.size * (1 + a) + b), return_inverse=True)
    carried = np.r_[rest, count + np.flatnonzero(~touched)]
    restore = np.where(is_pivot, place, pivots.size + place)
    tables = map(Index.of, (pivots, rest, count + edges, pivot, other, carried, left, right, sums, restore))
    low, high = np.divmod(keys[rest.size :] - rest.size, max(rest.size, 1))
    return Round(keys.size, *tables), low, high


class SparseCholesky:
    """The order of elimination for a pattern, given as the cells of its entries off the diagonal."""

    def __init__(self, first: np.ndarray, second: np.ndarray, count: int) -> None:
        graph = _neighbours(first, second, count)
        is_dense = np.full(count, count <= dense.SMALL)
        while (degree := (graph @ (~is_dense).astype(int)) * ~is_dense).max() > max(12, 2 * count**0.5):
            is_dense |= degree > 0.6 * degree.max()
        while (stuck := self._plan(graph, is_dense)).size:
            is_dense[stuck] = True
        self.order = Index.of(np.argsort(np.r_[self.sparse, self.dense]))
        self.cells = Index.of(self.sparse), Index.of(self.dense)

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
        """The part and position of some entries. Of two that mirror each other, one has the part -1."""
        part, position = np.empty(first.size, np.int8), np.empty(first.size, np.int64)
        for start in range(0, first.size, _PIECE):
            at = slice(start, start + _PIECE)
            part[at], position[at] = self._locate(first[at], second[at])
        return part, position

    def _locate(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count, wide = self.sparse.size, self.dense.size
        a, b = self.order.array[first].astype(np.int64), self.order.array[second].astype(np.int64)
        part = np.where(a < b, -1, (a >= count).astype(int) + (b >= count))
        among = np.where(a == b, a, count + np.searchsorted(self._keys, count * b + a))
        return part, np.choose(part, [among, (a - count) * count + b, (a - count) * wide + b - count], mode="clip")

    @property
    def tables(self) -> list[Index]:
        own = [x for step in self.rounds for x in vars(step).values() if isinstance(x, Index)]
        return [*own, self.order, *self.cells]

    def draw(self, ev: Tables, parts: list[Any], shift: jax.Array, normal: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A draw with precision Q and mean Q^-1 shift, from standard normal draws, and the log determinant of Q."""
        factors = CholeskyFactor(self, ev, parts, shift)
        return factors.unwhiten(normal), factors.log_determinant


class CholeskyFactor:
    """The Cholesky factor of Q, with the shift solved through it as one more row of the dense border."""

    def __init__(self, plan: SparseCholesky, ev: Tables, parts: list[Any], shift: jax.Array) -> None:
        self._plan, self._ev, self._wide = plan, ev, plan.dense.size
        (entries, border, corner), count, wide = parts, plan.sparse.size, plan.dense.size
        self.log_determinant, diagonal = jnp.zeros((), shift.dtype), entries
        self._rounds: list[tuple[Round, Any, Any, Any]] = []
        if count:
            side = ev.take(shift, plan.cells[0])[None]
            border = jnp.concatenate([border.reshape(wide, count), side]) if wide else side
        for step in plan.rounds:
            pivots = ev.take(entries, step.pivots)
            pivots = _sound(pivots, ev.take(diagonal, step.pivots)) if self._rounds else pivots
            root, edges = jax.lax.rsqrt(pivots), None
            solved = ev.take(border, step.pivots) * root
            self.log_determinant += jnp.sum(log(pivots))
            if step.rest.size:
                diagonal, entries, border, before = (
                    ev.take(diagonal, step.rest),
                    ev.take(entries, step.carried),
                    ev.take(border, step.rest),
                    entries,
                )
            if step.edges.size:
                edges = ev.take(before, step.edges) * ev.take(root, step.edge_pivot)
                fill = -ev.take(edges, step.left) * ev.take(edges, step.right)
                entries = ev.segment(jnp.concatenate([entries, fill]), step.sums, step.entries)
                border -= ev.segment(edges * ev.take(solved, step.edge_pivot), step.edge_rest, step.rest.size)
            self._rounds.append((step, root, solved, edges))
        if wide:
            corner, side = corner.reshape(wide, wide), ev.take(shift, plan.cells[1])[:, None]
            diagonal = jnp.diagonal(corner)
            if count:
                solved = jnp.concatenate([own[2] for own in self._rounds], axis=1)
                schur = dense.product(jnp, solved[:wide], solved.T)
                corner, side = corner - schur[:, :wide], side - schur[:, wide:]
            self._lower = dense.cholesky(jnp, corner)
            pivots = _sound(jnp.diagonal(self._lower) ** 2, diagonal)
            self.log_determinant += jnp.sum(log(pivots))
            self._side = dense.solve_lower(jnp, self._lower, side)[:, 0] + 0 * pivots

    def _expected(self, own: tuple[Round, Any, Any, Any], wide: jax.Array, later: jax.Array) -> jax.Array:
        """The pivots' mean over their standard deviation, given the dense cells and those of later rounds."""
        step, root, solved, edges = own
        mean = solved[self._wide] - (wide @ solved[: self._wide] if self._wide else 0.0)
        if edges is None:
            return mean
        return mean - self._ev.segment(edges * self._ev.take(later, step.edge_rest), step.edge_pivot, root.size)

    def _split(self, x: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        """The dense cells of a vector, and its sparse cells as they stand before each round and after the last."""
        ev, plan = self._ev, self._plan
        levels = [ev.take(x, plan.cells[0]) if plan.sparse.size else x[:0]]
        for step in plan.rounds:
            levels.append(ev.take(levels[-1], step.rest) if step.rest.size else x[:0])
        return ev.take(x, plan.cells[1]) if self._wide else x[:0], levels

    def unwhiten(self, normal: jax.Array) -> jax.Array:
        """The draw that standard normal draws, one for each cell, stand for."""
        ev, (wide, levels), later = self._ev, self._split(normal), normal[:0]
        if self._wide:
            wide = dense.solve_lower(jnp, self._lower, (self._side + wide)[:, None], transpose=True)[:, 0]
        for own, level in zip(self._rounds[::-1], levels[-2::-1], strict=True):
            x = (self._expected(own, wide, later) + ev.take(level, own[0].pivots)) * own[1]
            later = ev.take(jnp.concatenate([x, later]), own[0].restore)
        return ev.take(jnp.concatenate([later, wide]), self._plan.order)

    def whiten(self, x: jax.Array) -> jax.Array:
        """The inverse of `unwhiten`."""
        ev, (wide, levels), later = self._ev, self._split(x), x[:0]
        for own, level, rest in zip(self._rounds[::-1], levels[-2::-1], levels[:0:-1], strict=True):
            normal = ev.take(level, own[0].pivots) / own[1] - self._expected(own, wide, rest)
            later = ev.take(jnp.concatenate([normal, later]), own[0].restore)
        return ev.take(
            jnp.concatenate([later, wide @ self._lower - self._side if self._wide else wide]), self._plan.order
        )
