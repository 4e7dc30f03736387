"""Coordinates for unknowns whose bounds are other unknowns, as in `T(cut[k - 1],)` or `dunif(0, top)`.

Each is measured from its bounds, so it moves with them and the density has no edge. The bounds come first, so the
Jacobian is triangular and its determinant is the product of the charts' own slopes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from jaxgibbs.compiler.factors import support_bounds
from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends, recursion
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.program.coordinates import Coordinates, chart

_FEW, _PER_BOUND = 20, 4  # cells; a bound that carried more along with it could hardly move


def _moving_bounds(piece: Piece) -> list[list[Node]]:
    sides = support_bounds(piece.prior.law)
    return [[bound.flat(piece.rows) for bound in side if bound.node.leaves] for side in sides]


def is_tetherable(piece: Piece, informed: frozenset[Leaf]) -> bool:
    """Of a continuous piece. A bound that is not `informed` by data would drag what the data pin down along a curve.

    Bounds that censoring sets do not qualify, as two cells might then bound each other.
    """
    if piece.tied or piece.prior.law.shape or not piece.prior.edges:
        return False
    bounds = [bound for side in _moving_bounds(piece) for bound in side]
    censored = sum(bool(bound.node.leaves) for side in piece.bounds for bound in side) > len(bounds)
    leaves = frozenset().union(*(bound.leaves for bound in bounds))
    if censored or not leaves <= informed or any(leaf.range.whole for leaf in leaves) or depends.jumps(bounds, leaves):
        return False
    few = piece.leaf.size <= max(_FEW, _PER_BOUND * sum(leaf.size for leaf in leaves))
    return few and all(bound.finite for bound in bounds)


def _between_moving_bounds(piece: Piece) -> Piece:
    lowers, uppers = _moving_bounds(piece)
    lower = functools.reduce(functools.partial(g.apply, "maximum"), lowers, piece.lower)
    return replace(
        piece, lower=lower, upper=functools.reduce(functools.partial(g.apply, "minimum"), uppers, piece.upper)
    )


class TetheredCoordinates(Coordinates):
    """Every piece whose bounds move must be tetherable."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        super().__init__(pieces)
        if tethered := [piece for piece in pieces if piece.prior.edges]:
            for piece in tethered:
                self.charts[piece] = chart(_between_moving_bounds(piece), g.take(self.leaf, self.places[piece]))
            placed = g.Substitution(recursion.resolve(self.values))
            for piece in tethered:
                own = self.charts[piece]
                self.charts[piece] = replace(
                    own, value=placed(piece.leaf), log_jacobian=placed(own.log_jacobian), inside=placed(own.inside)
                )
