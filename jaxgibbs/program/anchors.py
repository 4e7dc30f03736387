"""Starts an unknown at one of the data that it is compared with, as the c of `x[i] - c` or of `x[i] > c`.

Such an unknown is the place of a peak, a midpoint or a change point. Outside the range of the data it often has no
effect at all, so that no search would find the way.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.joint import Piece
from jaxgibbs.compiler.roles import direct_reads
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Apply, Constant, Node, dependants
from jaxgibbs.program.lanes import Lanes

_COMPARING = {"-", "<", "<=", ">", ">="}


class Anchors:
    """Of the continuous unknowns whose priors have no unknown parameters, and that are compared with several data."""

    def __init__(self, pieces: Sequence[Piece], factors: Sequence[Factor]) -> None:
        scalars = [piece for piece in pieces if piece.space == "interval" and not (piece.discrete or piece.tied)]
        self._pieces = {piece.leaf: piece for piece in scalars if piece.prior.checked.leaves <= {piece.leaf}}
        densities = [factor.density for factor in factors if factor.observed]
        nodes = dependants(densities, frozenset(self._pieces))
        self.data = {piece: (cells, data) for node in nodes for piece, cells, data in self._compared(node)}

    def _compared(self, node: Node) -> Iterator[tuple[Piece, np.ndarray, Node]]:
        """A piece, some of its cells with repeats, and the datum that each meets."""
        if isinstance(node, Apply) and node.name in _COMPARING:
            for data, unknown in (node.children, node.children[::-1]):
                if isinstance(data, Constant) and data.size > 1:
                    for leaf, cells, rows in direct_reads(g.spread(unknown, node.size)):
                        if leaf in self._pieces and cells.size > 2 * np.unique(cells).size:
                            yield self._pieces[leaf], cells, g.take(data, rows)

    def __call__(self, lanes: Lanes, chosen: np.ndarray) -> None:
        """The caller must check that the lanes are still valid."""
        for piece, (cells, data) in self.data.items():
            order = np.argsort(cells, kind="stable")
            used, first, counts = np.unique(cells[order], return_index=True, return_counts=True)
            u = lanes.keyed(piece.cells[used], (9, *piece.name.encode()))
            values = np.broadcast_to(lanes.ev(data), (lanes.count, cells.size))
            x = lanes.values[piece.leaf].copy()
            x[:, used] = np.take_along_axis(values, order[first + (u * counts).astype(int)], axis=1)
            inside = (x > lanes.ev(piece.lower)) & (x < lanes.ev(piece.upper))
            lanes.set(piece, np.where(chosen[:, None] & lanes.free[piece] & inside, x, lanes.values[piece.leaf]))
