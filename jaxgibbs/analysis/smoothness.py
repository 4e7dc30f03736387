"""Finds the unknowns in which the density has a gradient."""

from __future__ import annotations

from collections.abc import Sequence

from jaxgibbs.analysis.dependent_bounds import can_follow_bounds
from jaxgibbs.analysis.latents import Declined, leaves_of, where
from jaxgibbs.analysis.transforms import dimension
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph.nodes import Leaf


def jumps(factor: Factor) -> frozenset[Leaf]:
    """The leaves in which a density is not continuous. The mass of whole numbers is a staircase in their bounds."""
    law = factor.law
    ends = [*(factor.interval or ()), law.lower, law.upper] if law.distribution.values.whole else []
    return factor.jumps.union(*(node.leaves for end in ends if end for node in end.nodes))


def has_walls(model: ModelView, latents: Sequence[Latent]) -> bool:
    """Whether some values of the latents might make a parameter invalid, such as a mean count below 0."""
    leaves = leaves_of(latents)
    checks = (check for factor in model.factors(latents) for check in factor.checks)
    return any(check.kind == "parameter" and check.holds.leaves & leaves for check in checks)


def differentiable(model: ModelView, latents: Sequence[Latent]) -> tuple[list[Latent], list[Declined]]:
    """The continuous latents in which the density is smooth while they move together, and why the others are not.

    A bound that moves is no edge if the latent that it bounds is among these, and so moves with it.
    """
    found = [latent for latent in latents if not latent.discrete and dimension(latent)]
    informed = frozenset().union(*(factor.leaves for factor in model.joint.sampled if factor.observed))
    able = {latent for latent in found if can_follow_bounds(latent, informed)}
    reasons: list[Declined] = []
    while True:
        following, rough = {latent.prior for latent in found if latent in able}, set()
        for latent in found:
            for factor in model.factors([latent]):
                if latent.leaf in jumps(factor) or (latent.leaf in factor.edges and factor not in following):
                    reasons.append(Declined(f"{where(factor)} has a jump or a moving bound in it", [latent]))
                    rough.add(latent)
        if not rough:
            return found, reasons
        found = [latent for latent in found if latent not in rough]
