"""Puts the chosen updates in order, and proves that the sweep is valid."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from jaxgibbs.analysis.latents import leaves_of
from jaxgibbs.analysis.transforms import dimension
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.planner.candidate import Candidate
from jaxgibbs.planner.update import Update


class UnsoundPlan(Exception):
    """The updates do not make a valid sweep. That is a fault of a rule or of the policy, and never of the model."""


def reads(candidate: Candidate) -> frozenset[Leaf]:
    """The leaves whose current values an update uses: all under its nodes, but for those that it sums over."""
    leaves = frozenset().union(*(need.leaves for need in candidate.update.needs if isinstance(need, Node)))
    sums = [*candidate.marginalizes, *filter(None, [candidate.redraws])]
    return leaves - leaves_of(latent for total in sums for latent in total.latents)


def verify(latents: Iterable[Latent], order: Sequence[Candidate]) -> None:
    """Refuses a sweep that leaves an unknown without an update, or that reads or ends with a stale value.

    A move with z summed out keeps only the marginal law of the rest. So z is stale until it is drawn afresh.
    """
    settled = {latent for candidate in order for latent in candidate.settles}
    if missed := [latent.label for latent in latents if latent not in settled and dimension(latent)]:
        raise UnsoundPlan(f"{', '.join(missed)} has no update")
    stale: set[Latent] = set()
    for candidate in order:
        if stale and (read := sorted(latent.label for latent in stale if latent.leaf in reads(candidate))):
            raise UnsoundPlan(f"the {candidate.update.name} update reads {', '.join(read)} before it is redrawn")
        stale.update(latent for total in candidate.marginalizes for latent in total.latents)
        stale.difference_update(candidate.redraws.latents if candidate.redraws else ())
    if stale:
        raise UnsoundPlan(f"{', '.join(sorted(latent.label for latent in stale))} is summed out and never redrawn")


def unread_redraws(model: ModelView, chosen: Sequence[Candidate]) -> Iterator[Candidate]:
    """The redraws that have no part in the chain: every update that meets their unknowns sums over all their values."""
    for own in chosen:
        if own.redraws and own.redraws.is_complete:
            others, leaves = [other for other in chosen if other is not own], leaves_of(own.writes)
            given = model.blanket(p for other in others if own.redraws not in other.marginalizes for p in other.writes)
            if leaves.isdisjoint(given) and all(leaves.isdisjoint(reads(other)) for other in others):
                yield own


def schedule(latents: Iterable[Latent], chosen: Sequence[Candidate]) -> tuple[Update, ...]:
    """The updates that sum something out come first, then the redraws of that, and then the rest in their order."""
    redraws = {candidate.redraws: candidate for candidate in chosen if candidate.redraws}
    partners = {own: [redraws[total] for total in own.marginalizes if total in redraws] for own in chosen}
    marginal = [candidate for candidate in chosen if candidate.marginalizes]
    for candidate in chosen:
        candidate.update.partners = [partner.update for partner in partners[candidate]]
    order = list(dict.fromkeys([*marginal, *(partner for own in marginal for partner in partners[own]), *chosen]))
    verify(latents, order)
    return tuple(candidate.update for candidate in order)
