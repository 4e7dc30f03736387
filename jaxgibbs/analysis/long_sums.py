"""Long sums of normal unknowns, such as `mean(u[])`, as cells of their own.

Spelled out, a sum of n effects joins all of them in every row that reads it, and the precision matrix is dense. As one
more cell, which a linear constraint holds to the sum, it leaves the matrix as sparse as it was.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.analysis.sparse_cholesky import MOST_DENSE, MOST_ROUNDS
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.linear import Part
from jaxgibbs.graph.nodes import Leaf, Node, Reduce, dependants

_LONG = 12  # terms, up to which the cells that a sum joins never count as dense ones
_CELLS_EACH = 4  # a sum adds two dense cells, so it must spare more than that
_DEPENDENT = 1e-6  # a squared sine of the angle between one sum's weights and those of others


@dataclass(frozen=True, eq=False)
class Total:
    """Long weighted sums of a normal block's cells, which become further cells of that block.

    `leaf` stands for some of the sums in `node`. Their `weights` have a column for each cell of the block.
    """

    node: Node
    leaf: Leaf
    weights: sparse.csr_array


class Totals:
    """Finds the sums that are long, few, and linear with fixed weights in the cells of some leaves."""

    def __init__(self, leaves: Sequence[Leaf], spelled_out: Collection[Node]) -> None:
        ends = np.cumsum([0] + [leaf.size for leaf in leaves])
        self._moving, self._starts, self._count = (
            frozenset(leaves),
            dict[Node, int](zip(leaves, ends, strict=False)),
            ends[-1],
        )
        self._values: dict[Node, Node | None] = dict.fromkeys(spelled_out)
        self._totals: list[Total] = []

    def replaced(self, root: Node) -> tuple[Node, list[Total]]:
        """The node in terms of totals, and those totals."""
        nodes = dependants([root], self._moving)
        for sums in sorted((x for x in nodes if isinstance(x, Reduce)), key=lambda x: -x.size):
            if sums not in self._values:
                weights = self._weights(sums)
                self._values[sums] = None if weights is None else self._value(sums, weights)
        done = {node: value for node in nodes if (value := self._values.get(node))}
        for node in nodes:
            if node not in done and any(child in done for child in node.children):
                done[node] = g.rebuild(node, [done.get(child, child) for child in node.children])
        root = done.get(root, root)
        return root, [total for total in self._totals if total.leaf in root.leaves]

    def _weights(self, node: Reduce) -> sparse.csr_array | None:
        is_long = node.width > _LONG and sum(leaf.size for leaf in node.leaves) >= _CELLS_EACH * node.size
        has_room = 2 * (node.size + sum(total.leaf.size for total in self._totals)) <= MOST_DENSE
        if node.operation != "sum" or not is_long or not has_room or not node.leaves <= self._moving:
            return None
        slopes, rest = linear.split([Part.whole(node, np.arange(node.size))], self._moving, thorough=True)
        if any(not isinstance(part.node, Leaf) or g.value_of(part.weight).ndim > 1 for part in slopes):
            return None
        weights = sparse.csr_array((node.size, self._count))
        for part in slopes:
            cells, values = self._starts[part.node] + part.elements, g.value_of(g.spread(part.weight, part.target.size))
            weights += sparse.csr_array((values, (part.target, cells)), shape=weights.shape)
        is_plain = weights.count_nonzero() and np.isfinite(weights.data).all()
        return weights if is_plain and not g.value_of(linear.add_up(rest, node.size)).any() else None

    def _value(self, node: Node, weights: sparse.csr_array) -> Node | None:
        """Only independent sums get cells. The others are made from those, as a table's sum is from its rows' sums."""
        known = [total.weights for total in self._totals]
        first = sum(total.leaf.size for total in self._totals)
        new = np.flatnonzero(_independent(sparse.vstack([*known, weights], format="csr"))[first:])
        own = [Total(node, Leaf("total", new.size), weights[new])] if new.size else []
        if new.size == node.size:
            self._totals += own
            return own[0].leaf
        basis = sparse.vstack([total.weights for total in self._totals + own], format="csr")
        shares = np.linalg.solve((basis @ basis.T).toarray(), (basis @ weights.T).toarray())
        shares[np.abs(shares) < 1e-12 * np.abs(shares).max()] = 0
        if abs(sparse.csr_array(shares.T) @ basis - weights).max() > 1e-10 * abs(weights).max():
            return None
        self._totals += own
        (column, row), cells = np.nonzero(shares), g.concat([total.leaf for total in self._totals])
        terms = g.apply("*", g.constant(shares[column, row]), g.take(cells, column))
        order = np.argsort(row, kind="stable")
        width = int(np.bincount(row).max())
        places = (np.arange(row.size) - np.searchsorted(row[order], row[order])) * node.size + row[order]
        empty = np.setdiff1d(np.arange(width * node.size), places)
        return g.reduce("sum", g.merge([(g.take(terms, order), places), (g.literal(0), empty)]), width)


def short_sums(roots: Sequence[Node], moving: frozenset[Leaf]) -> list[Node]:
    """The sums that may become totals, but whose cells could also be eliminated in rounds, one term at a time."""
    return [x for x in dependants(roots, moving) if isinstance(x, Reduce) and _LONG < x.width <= MOST_ROUNDS]


def _independent(rows: sparse.csr_array) -> np.ndarray:
    """Whether each row is independent of those before it."""
    gram, found = (rows @ rows.T).toarray(), np.zeros(rows.shape[0], bool)
    for k, length in enumerate(gram.diagonal().copy()):
        if gram[k, k] > _DEPENDENT * length:
            found[k] = True
            gram[k:, k:] -= np.outer(gram[k:, k], gram[k, k:]) / gram[k, k]
    return found


def unsolvable(totals: Sequence[Total], sparse_cells: np.ndarray) -> list[Total]:
    """The totals that add no independent equations in the sparse cells, through which constraints are solved."""
    if not totals:
        return []
    found = _independent(sparse.vstack([total.weights for total in totals], format="csr")[:, sparse_cells])
    ends = np.cumsum([total.leaf.size for total in totals])
    return [total for total, own in zip(totals, np.split(found, ends[:-1]), strict=True) if not own.all()]
