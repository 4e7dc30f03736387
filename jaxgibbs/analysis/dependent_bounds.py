"""Coordinates for unknowns whose bounds are other unknowns, as in `T(cut[k - 1],)` or `dunif(0, top)`.

Each is measured from its bounds, so it moves with them and the density has no edge. The bounds come first, so the
Jacobian is triangular and its determinant is the product of the transforms' own slopes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from jaxgibbs.analysis.transforms import Coordinates, transform
from jaxgibbs.compiler.factors import support_bounds
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends, recursion
from jaxgibbs.graph.nodes import Leaf, Node

_FEW, _PER_BOUND = 20, 4  # cells; a bound that carried more along with it could hardly move


def _moving_bounds(latent: Latent) -> list[list[Node]]:
    sides = support_bounds(latent.prior.law)
    return [[bound.flat(latent.rows) for bound in side if bound.node.leaves] for side in sides]


def can_follow_bounds(latent: Latent, informed: frozenset[Leaf]) -> bool:
    """Of a continuous latent. A bound that is not `informed` by data would drag what the data pin down along a curve.

    Bounds that censoring sets do not qualify, as two cells might then bound each other.
    """
    if latent.tied or latent.prior.law.mutual or latent.prior.law.shape or not latent.prior.edges:
        return False
    bounds = [bound for side in _moving_bounds(latent) for bound in side]
    censored = sum(bool(bound.node.leaves) for side in latent.bounds for bound in side) > len(bounds)
    leaves = frozenset().union(*(bound.leaves for bound in bounds))
    if censored or not leaves <= informed or any(leaf.range.whole for leaf in leaves) or depends.jumps(bounds, leaves):
        return False
    few = latent.leaf.size <= max(_FEW, _PER_BOUND * sum(leaf.size for leaf in leaves))
    return few and all(bound.finite for bound in bounds)


def _between_moving_bounds(latent: Latent) -> Latent:
    lowers, uppers = _moving_bounds(latent)
    lower = functools.reduce(functools.partial(g.apply, "maximum"), lowers, latent.lower)
    return replace(
        latent, lower=lower, upper=functools.reduce(functools.partial(g.apply, "minimum"), uppers, latent.upper)
    )


class BoundRelativeCoordinates(Coordinates):
    """Every latent whose bounds move must be able to follow them."""

    def __init__(self, latents: Sequence[Latent]) -> None:
        super().__init__(latents)
        if following := [latent for latent in latents if latent.prior.edges]:
            for latent in following:
                self.transforms[latent] = transform(
                    _between_moving_bounds(latent), g.take(self.leaf, self.places[latent])
                )
            placed = g.Substitution(recursion.resolve(self.values))
            for latent in following:
                own = self.transforms[latent]
                self.transforms[latent] = replace(
                    own, value=placed(latent.leaf), log_jacobian=placed(own.log_jacobian), inside=placed(own.inside)
                )
