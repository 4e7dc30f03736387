"""Puts the chosen updates in order, and proves that the sweep is valid."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jaxgibbs.analysis.latents import leaves_of
from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.planner.candidate import Candidate
from jaxgibbs.planner.update import Update
from jaxgibbs.program.coordinates import dimension


class UnsoundPlan(Exception):
    """The updates do not make a valid sweep. That is a fault of a rule or of the policy, and never of the model."""


def reads(candidate: Candidate) -> frozenset[Leaf]:
    """The leaves whose current values an update uses: all under its nodes, but for those that it sums over."""
    leaves = frozenset().union(*(need.leaves for need in candidate.update.needs if isinstance(need, Node)))
    sums = [*candidate.marginalizes, *filter(None, [candidate.redraws])]
    return leaves - leaves_of(piece for total in sums for piece in total.pieces)


def verify(pieces: Iterable[Piece], order: Sequence[Candidate]) -> None:
    """Refuses a sweep that leaves an unknown without an update, or that reads or ends with a stale value.

    A move with z summed out keeps only the marginal law of the rest. So z is stale until it is drawn afresh.
    """
    settled = {piece for candidate in order for piece in candidate.settles}
    if missed := [piece.label for piece in pieces if piece not in settled and dimension(piece)]:
        raise UnsoundPlan(f"{', '.join(missed)} has no update")
    stale: set[Piece] = set()
    for candidate in order:
        if stale and (read := sorted(piece.label for piece in stale if piece.leaf in reads(candidate))):
            raise UnsoundPlan(f"the {candidate.update.name} update reads {', '.join(read)} before it is redrawn")
        stale.update(piece for total in candidate.marginalizes for piece in total.pieces)
        stale.difference_update(candidate.redraws.pieces if candidate.redraws else ())
    if stale:
        raise UnsoundPlan(f"{', '.join(sorted(piece.label for piece in stale))} is summed out and never redrawn")


def schedule(pieces: Iterable[Piece], chosen: Sequence[Candidate]) -> tuple[Update, ...]:
    """The updates that sum something out come first, then the redraws of that, and then the rest in their order."""
    redraws = {candidate.redraws: candidate for candidate in chosen if candidate.redraws}
    partners = {own: [redraws[total] for total in own.marginalizes if total in redraws] for own in chosen}
    marginal = [candidate for candidate in chosen if candidate.marginalizes]
    for candidate in chosen:
        candidate.update.partners = [partner.update for partner in partners[candidate]]
    order = list(dict.fromkeys([*marginal, *(partner for own in marginal for partner in partners[own]), *chosen]))
    verify(pieces, order)
    return tuple(candidate.update for candidate in order)
