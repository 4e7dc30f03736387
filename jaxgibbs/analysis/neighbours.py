"""Sums over each cell's neighbours on a map, by lookups in a table, and the coordinates that are made with them.

Whitened one by one, the cells of a field keep the precision I - L - L', where L holds the partial correlations of each
with its earlier neighbours. The *shear* z + L z takes those out, but for terms of second order. It is triangular with a
unit diagonal, so its Jacobian is 1 whatever L is, and L may depend on the variances.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.sparse as sparse

from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import gather, ranks_within, scatter_add
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.graph.symbolic import Value, lift, opaque
from jaxgibbs.library.records import Array

_SCATTERED = 4  # the cost of a neighbour that does not fit in the table, in lookups


def _differences(xp: Any, x: Array, table: Array, weights: Array, pairs: Array, others: Array) -> Array:
    """The tables have leading axes of length 1."""
    x, (cell, neighbour) = xp.stored(x), pairs.reshape(2, -1).astype(np.int32)
    columns = table.reshape(-1, x.shape[-1]).astype(np.int32)
    total = sum(w * (x - gather(xp, x, at)) for at, w in zip(columns, weights.reshape(len(columns), -1), strict=True))
    return scatter_add(xp, total, cell, others.ravel() * (gather(xp, x, cell) - gather(xp, x, neighbour)))


def summed_differences(matrix: sparse.csr_array, x: Value) -> Value:
    """For each cell i, the sum of w[i, j] (x[i] - x[j]).

    A table has each cell's first few neighbours, and the cell itself in place of those that it lacks.
    """
    entries, size = matrix.tocoo(), matrix.shape[0]
    place = ranks_within(entries.row)
    beyond = entries.nnz - np.cumsum(np.bincount(place))
    width = 1 + int(np.argmin(size * np.arange(beyond.size) + _SCATTERED * beyond))
    fits = place < width
    fits[0] = False  # so that the list of the others is never empty
    table, weights, at = np.tile(np.arange(size), (width, 1)), np.ones((width, size)), (place[fits], entries.row[fits])
    table[at], weights[at] = entries.col[fits], entries.data[fits]
    tables = table, weights[:, :1] if (weights == 1).all() else weights, np.array([entries.row, entries.col])[:, ~fits]
    return opaque("laplacian", _differences, [x, *map(lift, (*tables, entries.data[~fits]))], (size,))


def _earlier(matrix: sparse.csr_array) -> tuple[sparse.csr_array, int]:
    """Each cell's earlier neighbours, and the longest path through them. A random order keeps that short."""
    entries, rank = matrix.tocoo(), np.random.default_rng(0).permutation(matrix.shape[0])
    kept = rank[entries.col] < rank[entries.row]
    lower = sparse.csr_array((entries.data[kept], (entries.row[kept], entries.col[kept])), shape=matrix.shape)
    reached, depth = np.ones(rank.size, bool), 0
    while (reached := abs(lower) @ reached > 0).any():
        depth += 1
    return lower, depth


class Shear:
    """A triangular change of a field's coordinates that takes out the correlations between neighbours.

    It acts on the coordinates from `first` on, with L = diag(`share`) D^-1/2 W D^-1/2 on the earlier neighbours.
    """

    def __init__(self, first: int, weights: sparse.csr_array, diagonal: np.ndarray, share: Node) -> None:
        self.share, self._ends, self._leaf = share, (first, first + share.size), Leaf("white", share.size)
        lower, self._depth = _earlier(weights)
        white, root = Value(self._leaf, (share.size,)), diagonal**-0.5
        self.needs = [
            (white * (root**2 * own.sum(axis=1)) - summed_differences(own, white * root) * root).flat(1)
            for own in (lower, sparse.csr_array(lower.T))
        ]

    def _times(self, ev: Evaluator, x: Array, transposed: bool = False) -> Array:
        return ev.given({self._leaf: x})(self.needs[transposed])

    def _changed(self, x: Array, change: Callable[[Array], Array]) -> Array:
        """With the field's cells changed. The gradient of a split is one copy, where slices would each be padded."""
        before, own, after = jax.numpy.split(x, self._ends)
        return jax.numpy.concatenate([before, change(own), after])

    def apply(self, ev: Evaluator, share: Array, x: Array) -> Array:
        """The gradient is looked up in the transposed table, where reverse mode would scatter."""
        times = jax.custom_vjp(lambda z: self._times(ev, z))
        times.defvjp(lambda z: (self._times(ev, z), None), lambda _, slope: (self._times(ev, slope, True),))
        return self._changed(x, lambda own: own + share * times(own))

    def undo(self, ev: Evaluator, share: Array, x: Array) -> Array:
        """Each round makes the cells one step further along the paths exact."""
        return self._changed(
            x, lambda own: jax.lax.fori_loop(0, self._depth, lambda _, z: own - share * self._times(ev, z), own)
        )
