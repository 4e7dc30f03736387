"""The normal laws that describe the priors of random effects, in the effects' unconstrained coordinates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from jaxgibbs.analysis.conjugacy import coefficients
from jaxgibbs.analysis.fields import Uncentred, dependence_leaves, is_field, prior_moments
from jaxgibbs.analysis.latents import Declined
from jaxgibbs.analysis.transforms import Coordinates
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.graph.symbolic import SYMBOLIC


@dataclass(frozen=True)
class NearNormal:
    """A latent's coordinates are about normal, with this mean and precision. Both may read other latents.

    A Markov field has each cell's precision given the others.
    """

    mean: Node
    precision: Node


def near_normal(latent: Latent) -> NearNormal | None:
    """None if no normal law describes its prior. The description need not be exact, as it only shapes coordinates."""
    prior, law = latent.prior, latent.prior.law
    if is_field(latent):
        return NearNormal(*prior_moments(latent))
    if (
        prior.observed
        or prior.x is None
        or not latent.support.elementwise
        or latent.lower.leaves
        or latent.upper.leaves
    ):
        return None
    if law.distribution.normal_form is None:
        return _at_mode(latent)
    # The coordinate must be the value, as it nearly is between wide bounds, or the log of a lognormal one.
    is_log = law.distribution.values.lower == 0
    if (law.lower or law.upper) if is_log else Coordinates([latent]).logarithmic.any():
        return None
    precision = law.distribution.normal_form(SYMBOLIC, prior.x, *law.parameters)[1]
    return NearNormal(law.parameters[0].flat(latent.rows), precision.flat(latent.rows))


def _at_mode(latent: Latent) -> NearNormal | None:
    """The normal law that touches a gamma density of the log, or a beta density of the logit, at its mode.

    With bounds, the coordinate measures from them. So does the mode, which is kept between them.
    """
    lower, upper = latent.lower, latent.upper
    family = "beta" if upper.range.upper <= 1 else "gamma"
    if lower.range.lower < 0:
        return None
    try:
        a, b = coefficients([latent.prior], latent, family)
    except Declined:
        return None
    a, b = g.apply("+", a, 1), g.apply("+", b, 1) if family == "beta" else g.apply("neg", b)
    if not a.leaves or a.range.upper <= 0 or g.literal_value(b) == 0:  # the last two have no mode
        return None
    scale = g.apply("+", a, b) if family == "beta" else b  # the mode is a / scale

    def within(gap: Node, whole: Node) -> Node:
        return g.apply("maximum", gap, g.apply("/", whole, g.apply("+", g.apply("*", 2, whole), 2)))

    above = within(g.apply("-", a, g.apply("*", lower, scale)), a) if lower.range.upper else a
    if family == "gamma" and not upper.finite:
        return NearNormal(g.apply("log", g.apply("/", above, b)), above)
    is_whole = family == "beta" and upper.range.lower == 1
    below = b if is_whole else within(g.apply("-", g.apply("*", upper, scale), a), b)
    precision = g.apply("/", g.apply("product", above, below), g.apply("+", above, below))
    return NearNormal(g.apply("log", g.apply("/", above, below)), precision)


def jointly_normal(priors: Mapping[Latent, NearNormal]) -> dict[Latent, NearNormal]:
    """Drops the latents that enter a precision, or a mean in which their coordinates are not linear."""
    scales = frozenset().union(*(own.precision.leaves for own in priors.values()), *map(dependence_leaves, priors))
    priors = {latent: prior for latent, prior in priors.items() if latent.leaf not in scales}
    transforms = {latent: Uncentred([latent]) for latent in priors}
    placed = g.Substitution({leaf: node for own in transforms.values() for leaf, node in own.local.items()})
    moving = frozenset(own.leaf for own in transforms.values())
    parts = linear.split([linear.Part.whole(placed(own.mean)) for own in priors.values()], moving, True)[0]
    curved = frozenset().union(*(part.node.leaves for part in parts if not isinstance(part.node, Leaf)))
    return {latent: prior for latent, prior in priors.items() if transforms[latent].leaf not in curved}
