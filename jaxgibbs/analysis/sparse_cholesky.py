"""The Cholesky factor of a sparse precision matrix, at a cost near its number of entries.

A few *dense* cells touch many others. The rest are eliminated in rounds, each an independent set and so a few array
operations: one round for a group of random effects, and about log2(T) for a chain of T steps (cyclic reduction).
If they fall into small separate cliques, as with a vector of effects for each subject, all cliques are factorised side
by side, with no index tables.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sparse

from jaxgibbs.backend.materialize import stored
from jaxgibbs.graph.index import Index, ranges
from jaxgibbs.numerics import connected, dense
from jaxgibbs.numerics.elementary import log

MOST_DENSE = 1000
MOST_ROUNDS = 30
_WIDEST_CLIQUE, _MOST_WIDTHS = 10, 3  # the program grows with the square of each width
_PIECE = 2**15  # entries at a time, so that the temporaries stay in cache


class TooDense(Exception):
    """The factor would have too large a dense corner."""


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
    """The order of elimination for a pattern, given as the cells of its entries off the diagonal.

    With k `constraints`, the last k cells are Lagrange multipliers: their rows of the matrix, times the other cells,
    are held at 0. The k cells before them need no precision of their own.
    """

    def __init__(self, first: np.ndarray, second: np.ndarray, count: int, constraints: int = 0) -> None:
        graph, self.constraints = _neighbours(first, second, count), constraints
        is_dense = np.full(count, count <= dense.SMALL)
        is_dense[count - 2 * constraints :] = True
        while (degree := (graph @ (~is_dense).astype(int)) * ~is_dense).max() > max(12, 2 * count**0.5):
            is_dense |= degree > 0.6 * degree.max()
        while (stuck := self._plan(graph, is_dense)).size:
            is_dense[stuck] = True
        self.order = Index.of(np.argsort(np.r_[self.sparse, self.dense]))
        self.cells = Index.of(self.sparse), Index.of(self.dense)
        self.pivots = Index.of(self._eliminated), Index.of(np.argsort(self._eliminated))

    def _plan(self, graph: sparse.csr_array, is_dense: np.ndarray) -> np.ndarray:
        """Makes the rounds or cliques, and gives the cells that are left when rounds stop paying."""
        self.dense, self.sparse = np.flatnonzero(is_dense), np.flatnonzero(~is_dense)
        if self.dense.size > MOST_DENSE or self.dense.size * self.sparse.size > 2e7:
            raise TooDense
        upper = sparse.triu(graph[self.sparse][:, self.sparse], 1, format="csr")
        upper.sort_indices()
        low, high = (x.astype(np.int64) for x in upper.nonzero())
        self._keys = self.sparse.size * low + high
        self._among = self.sparse.size + low.size
        self.rounds: list[Round] = []
        self.cliques: list[tuple[int, int]] = []  # a width, and how many have it
        self._eliminated = cells = np.arange(self.sparse.size)
        if low.size and self._plan_cliques(connected.components(upper)[1]):
            return cells[:0]
        eliminated = [cells[:0]]
        while cells.size:
            pivots = _independent_set(_neighbours(low, high, cells.size))
            crowded = cells.size <= 64 and 5 * pivots.sum() < cells.size
            few = cells.size <= 3 and self.dense.size + cells.size <= dense.SMALL and len(self.rounds) > 2
            if crowded or few or len(self.rounds) == MOST_ROUNDS or low.size > max(2e4, 5 * self._keys.size):
                break
            step, low, high = _round(low, high, pivots)
            self.rounds.append(step)
            eliminated.append(cells[pivots])
            cells = cells[~pivots]
        self._eliminated = np.concatenate(eliminated)
        return self.sparse[cells]

    def _plan_cliques(self, component: np.ndarray) -> bool:
        """Lays cells out by width, element and clique, and entries by width, column, row and clique."""
        sizes = np.bincount(component)
        widths, counts = np.unique(sizes, return_counts=True)
        if widths[-1] > min(_WIDEST_CLIQUE, counts[-1]) or widths.size > _MOST_WIDTHS:
            return False
        self.cliques = list(zip(widths.tolist(), counts.tolist(), strict=True))
        members, cells, diagonal, self._among = np.argsort(component, kind="stable"), [], [], 0
        for width, count in self.cliques:
            cells.append(members[sizes[component[members]] == width].reshape(count, width).T.ravel())
            for column in range(width):
                diagonal.append(self._among + np.arange(count))
                self._among += (width - column) * count
        self.sparse, self._diagonal = self.sparse[np.concatenate(cells)], np.concatenate(diagonal)
        return True

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Of the three parts of the matrix: among the sparse cells, dense by sparse, and dense by dense."""
        return self._among, self.dense.size * self.sparse.size, self.dense.size**2

    @property
    def cost(self) -> float:
        """The operations of a factorisation and a solve. An entry costs less in a clique, where none is looked up."""
        (among, border, _), wide = self.sizes, self.dense.size
        in_cliques = sum(count * width**2 * (width / 3 + wide + 2) for width, count in self.cliques)
        return (in_cliques or 10 * among) + 10 * self.order.size + border * wide + wide**3 / 3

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
        if self.cliques:
            among = self._diagonal.take(b, mode="clip") + a - b
        else:
            among = np.where(a == b, a, count + np.searchsorted(self._keys, count * b + a))
        return part, np.choose(part, [among, (a - count) * count + b, (a - count) * wide + b - count], mode="clip")

    @property
    def tables(self) -> list[Index]:
        own = [x for step in self.rounds for x in vars(step).values() if isinstance(x, Index)]
        return [*own, self.order, *self.cells, *self.pivots]

    def draw(self, ev: Tables, parts: list[Any], shift: jax.Array, normal: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A draw with precision Q and mean Q^-1 shift, from standard normal draws, and a number d.

        The draw's log density is (d - |normal|^2) / 2. Without constraints, d is the log determinant of Q.
        """
        factors = CholeskyFactor(self, ev, parts, shift)
        return factors.unwhiten(normal), factors.log_determinant + factors.unused(normal)


class _ByRounds:
    """The factor L of the sparse cells, and L^-1 times each row of a border, in the order of elimination."""

    def __init__(self, rounds: list[Round], ev: Tables, entries: jax.Array, border: jax.Array) -> None:
        self._ev, diagonal, solved, logs = ev, entries, [], []
        self._rounds: list[tuple[Round, jax.Array, jax.Array | None]] = []
        for step in rounds:
            pivots = ev.take(entries, step.pivots)
            pivots = _sound(pivots, ev.take(diagonal, step.pivots)) if self._rounds else pivots
            root, edges, before = jax.lax.rsqrt(pivots), None, entries
            solved.append(ev.take(border, step.pivots) * root)
            logs.append(jnp.sum(log(pivots)))
            if step.rest.size:
                diagonal, border = ev.take(diagonal, step.rest), ev.take(border, step.rest)
                entries = ev.take(entries, step.carried)
            if step.edges.size:
                edges = ev.take(before, step.edges) * ev.take(root, step.edge_pivot)
                fill = -ev.take(edges, step.left) * ev.take(edges, step.right)
                entries = ev.segment(jnp.concatenate([entries, fill]), step.sums, step.entries)
                border -= ev.segment(edges * ev.take(solved[-1], step.edge_pivot), step.edge_rest, step.rest.size)
            self._rounds.append((step, root, edges))
        self.solved, self.log_determinant = jnp.concatenate(solved, axis=1), sum(logs)

    def _from_later(self, step: Round, edges: jax.Array | None, later: jax.Array) -> jax.Array | float:
        if edges is None:
            return 0.0
        return self._ev.segment(edges * self._ev.take(later, step.edge_rest), step.edge_pivot, step.pivots.size)

    def solve(self, y: jax.Array) -> jax.Array:
        """The x for which L' x = y."""
        later, end = y[:0], y.size
        for step, root, edges in self._rounds[::-1]:
            x = (y[end - root.size : end] - self._from_later(step, edges, later)) * root
            later, end = self._ev.take(jnp.concatenate([x, later]), step.restore), end - root.size
        return later

    def times(self, x: jax.Array) -> jax.Array:
        """L' x."""
        parts = []
        for step, root, edges in self._rounds:
            own, x = self._ev.take(x, step.pivots), self._ev.take(x, step.rest) if step.rest.size else x[:0]
            parts.append(own / root + self._from_later(step, edges, x))
        return jnp.concatenate(parts)


class _ByCliques:
    """The same for separate cliques. Column j of their factors has the axes (row from j on, clique).

    Each column is stored, or XLA would copy its arithmetic into every later one, at a cost exponential in the width.
    """

    def __init__(self, cliques: list[tuple[int, int]], entries: jax.Array, border: jax.Array) -> None:
        self._groups: list[tuple[list[jax.Array], list[jax.Array]]] = []
        solved, logs, entry, cell = [], [], 0, 0
        for width, count in cliques:
            columns: list[jax.Array] = []
            roots, sides = [], list[jax.Array]()
            for j in range(width):
                column = entries[entry : entry + (width - j) * count].reshape(-1, count)
                side, diagonal = border[:, cell : cell + count], column[0]
                entry, cell = entry + column.size, cell + count
                for k, (earlier, known) in enumerate(zip(columns, sides, strict=True)):
                    column, side = column - earlier[j - k :] * earlier[j - k], side - earlier[j - k] * known
                pivots = _sound(column[0], diagonal) if j else diagonal
                roots.append(stored(jax.lax.rsqrt(pivots)))
                columns.append(stored(column * roots[-1]))
                sides.append(stored(side * roots[-1]))
                logs.append(pivots)
            solved += sides
            self._groups.append((columns, roots))
        self.solved, self.log_determinant = jnp.concatenate(solved, axis=1), jnp.sum(log(jnp.concatenate(logs)))

    def _tables(self, x: jax.Array) -> list[jax.Array]:
        ends = np.cumsum([columns[0].size for columns, _ in self._groups])
        parts = zip(jnp.split(x, ends[:-1]), self._groups, strict=True)
        return [part.reshape(columns[0].shape) for part, (columns, _) in parts]

    def solve(self, y: jax.Array) -> jax.Array:
        parts = []
        for table, (columns, roots) in zip(self._tables(y), self._groups, strict=True):
            later: list[jax.Array] = []
            for j in reversed(range(len(columns))):
                known = sum(columns[j][k] * x for k, x in enumerate(later, 1))
                later.insert(0, stored((table[j] - known) * roots[j]))
            parts += later
        return jnp.concatenate(parts)

    def times(self, x: jax.Array) -> jax.Array:
        groups = zip(self._tables(x), self._groups, strict=True)
        return jnp.concatenate([jnp.sum(c * table[j:], axis=0) for table, own in groups for j, c in enumerate(own[0])])


class CholeskyFactor:
    """The Cholesky factor of Q, with the shift solved through it as one more row of the dense border.

    With the sparse cells eliminated, constraints leave the corner [[S, G'], [G, -M]]. The dense cells then have the
    precision S + G' M^-1 G, and a draw of the sparse ones is projected onto the constraints.
    """

    def __init__(self, plan: SparseCholesky, ev: Tables, parts: list[Any], shift: jax.Array) -> None:
        (entries, border, corner), count, wide = parts, plan.sparse.size, plan.dense.size
        self._plan, self._ev, self._wide, self._free = plan, ev, wide, wide - plan.constraints
        self.log_determinant = jnp.zeros((), shift.dtype)
        if count:
            side = ev.take(shift, plan.cells[0])[None]
            border = jnp.concatenate([border.reshape(wide, count), side]) if wide else side
            self._sparse = (
                _ByCliques(plan.cliques, entries, border)
                if plan.cliques
                else _ByRounds(plan.rounds, ev, entries, border)
            )
            self._solved = self._sparse.solved
            self.log_determinant += self._sparse.log_determinant
        if wide:
            corner, side = corner.reshape(wide, wide), ev.take(shift, plan.cells[1])[:, None]
            diagonal = dense.diagonal(jnp, corner)[: self._free]
            if count:
                schur = dense.product(jnp, self._solved[:wide], self._solved.T)
                corner, side = corner - schur[:, :wide], side - schur[:, wide:]
            if plan.constraints:
                corner, side = self._constrained(corner, side)
            self._lower = dense.cholesky(jnp, corner)
            pivots = _sound(dense.diagonal(jnp, self._lower) ** 2, diagonal)
            self.log_determinant += jnp.sum(log(pivots))
            self._side = dense.solve_lower(jnp, self._lower, side)[:, 0] + 0 * pivots

    def _constrained(self, corner: jax.Array, side: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Eliminates the multipliers."""
        free = self._free
        self._root = dense.cholesky(jnp, -corner[free:, free:])
        self._links = dense.solve_lower(jnp, self._root, jnp.concatenate([corner[free:, :free], side[free:]], axis=1))
        self.log_determinant += 2 * jnp.sum(log(dense.diagonal(jnp, self._root)))
        added = dense.product(jnp, self._links[:, :free].T, self._links)
        return corner[:free, :free] + added[:, :free], side[:free] + added[:, free:]

    def _in_order(self, normal: jax.Array) -> jax.Array:
        return self._ev.take(self._ev.take(normal, self._plan.cells[0]), self._plan.pivots[0])

    def _across(self, white: jax.Array) -> jax.Array:
        """The part of the sparse cells' standard normal draws that would break the constraints."""
        return dense.solve_lower(jnp, self._root, (self._solved[self._free : self._wide] @ white)[:, None])[:, 0]

    def unused(self, normal: jax.Array) -> jax.Array | float:
        """The sum of squares of the part of some standard normal draws that `unwhiten` discards."""
        if not self._plan.constraints:
            return 0.0
        return jnp.sum(self._across(self._in_order(normal)) ** 2) + jnp.sum(normal[-self._plan.constraints :] ** 2)

    def _expected(self, wide: jax.Array) -> jax.Array:
        """L' times the mean of the sparse cells, given the dense ones."""
        return self._solved[self._wide] - (wide @ self._solved[: self._wide] if self._wide else 0.0)

    def unwhiten(self, normal: jax.Array) -> jax.Array:
        """The draw that standard normal draws, one for each cell, stand for."""
        ev, plan, wide, others = self._ev, self._plan, normal[:0], normal[:0]
        if self._wide:
            white = self._side + ev.take(normal, plan.cells[1])[: self._free]
            wide = dense.solve_lower(jnp, self._lower, white[:, None], transpose=True)[:, 0]
        if plan.sparse.size:
            white = self._in_order(normal)
            if plan.constraints:
                gap = self._links[:, :-1] @ wide - self._links[:, -1] + self._across(white)
                wide = jnp.concatenate([wide, dense.solve_lower(jnp, self._root, gap[:, None], transpose=True)[:, 0]])
            others = self._sparse.solve(self._expected(wide) + white)
        return ev.take(jnp.concatenate([others, wide]), plan.order)

    def whiten(self, x: jax.Array) -> jax.Array:
        """The inverse of `unwhiten`, where there are no constraints."""
        ev, plan, others = self._ev, self._plan, x[:0]
        wide = ev.take(x, plan.cells[1]) if self._wide else x[:0]
        if plan.sparse.size:
            others = ev.take(self._sparse.times(ev.take(x, plan.cells[0])) - self._expected(wide), plan.pivots[1])
        return ev.take(jnp.concatenate([others, wide @ self._lower - self._side if self._wide else wide]), plan.order)
