"""Finds the unknowns in which the density has a gradient."""

from __future__ import annotations

from collections.abc import Sequence

from jaxgibbs.analysis.latents import Declined, leaves_of, where
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph.nodes import Leaf
from jaxgibbs.program.coordinates import dimension
from jaxgibbs.program.tethers import is_tetherable


def jumps(factor: Factor) -> frozenset[Leaf]:
    """The leaves in which a density is not continuous. The mass of whole numbers is a staircase in their bounds."""
    law = factor.law
    ends = [*(factor.interval or ()), law.lower, law.upper] if law.distribution.values.whole else []
    return factor.jumps.union(*(node.leaves for end in ends if end for node in end.nodes))


def has_walls(model: ModelView, pieces: Sequence[Piece]) -> bool:
    """Whether some values of the pieces might make a parameter invalid, such as a mean count below 0."""
    leaves = leaves_of(pieces)
    checks = (check for factor in model.factors(pieces) for check in factor.checks)
    return any(check.kind == "parameter" and check.holds.leaves & leaves for check in checks)


def differentiable(model: ModelView, pieces: Sequence[Piece]) -> tuple[list[Piece], list[Declined]]:
    """The continuous pieces in which the density is smooth while they move together, and why the others are not.

    A bound that moves is no edge if the piece that it bounds is among these, and so moves with it.
    """
    found = [piece for piece in pieces if not piece.discrete and dimension(piece)]
    informed = frozenset().union(*(factor.leaves for factor in model.joint.sampled if factor.observed))
    tetherable = {piece for piece in found if is_tetherable(piece, informed)}
    reasons: list[Declined] = []
    while True:
        tethered, rough = {piece.prior for piece in found if piece in tetherable}, set()
        for piece in found:
            for factor in model.factors([piece]):
                if piece.leaf in jumps(factor) or (piece.leaf in factor.edges and factor not in tethered):
                    reasons.append(Declined(f"{where(factor)} has a jump or a moving bound in it", [piece]))
                    rough.add(piece)
        if not rough:
            return found, reasons
        found = [piece for piece in found if piece not in rough]
