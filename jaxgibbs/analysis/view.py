"""The model as an update sees it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence

from jaxgibbs.analysis.conjugacy import tail_terms
from jaxgibbs.analysis.edges import off_edge
from jaxgibbs.analysis.gaussian import NormalConditional, check_normal
from jaxgibbs.analysis.latents import Declined, leaves_of
from jaxgibbs.analysis.marginalization import Marginalization
from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Leaf, Node


class ModelView:
    """The joint density, indexed by unknown. It never changes: `marginal` gives a new view.

    An update that moves a neighbour of one of the `sums` may use the density with that sum's unknowns summed out.
    """

    def __init__(self, joint: FactorGraph) -> None:
        self.joint = joint
        self.sums: tuple[Marginalization, ...] = ()
        self._resting: frozenset[Latent] = frozenset()
        self._tails = [(latent, term) for latent in joint.latents for term in tail_terms(latent)]
        self._normal: dict[tuple[Latent, ...], NormalConditional] = {}
        self._factors: dict[Leaf, list[int]] = {latent.leaf: [] for latent in joint.latents}
        for k, factor in enumerate(joint.sampled):
            for leaf in factor.leaves:
                self._factors[leaf].append(k)

    def marginal(self, sums: Iterable[Marginalization]) -> ModelView:
        """The view in which these discrete unknowns are summed out."""
        view = copy.copy(self)
        view.sums = tuple(sums)
        return view

    def with_tails_of(self, latents: Iterable[Latent]) -> ModelView:
        """The view in which these latents too get draws, exact or from their priors, that may round to an edge."""
        view = copy.copy(self)
        view._resting = self._resting.union(latents)
        return view

    def off_edge(self, latent: Latent) -> Node:
        """0 in the cells whose value stands for a whole tail, which local moves must neither enter nor leave."""
        return off_edge(latent) if latent in self._resting else g.literal(1, latent.leaf.size)

    def sums_near(self, latents: Iterable[Latent]) -> list[Marginalization]:
        """The sums that share a factor with some latents."""
        near = self.blanket(latents)
        return [own for own in self.sums if near & leaves_of(own.latents)]

    def factors(self, latents: Iterable[Latent]) -> list[Factor]:
        return [self.joint.sampled[k] for k in sorted({k for latent in latents for k in self._factors[latent.leaf]})]

    def terms(self, latents: Sequence[Latent]) -> list[Node]:
        """The terms of the log density that change with some latents."""
        leaves = leaves_of(latents)
        terms = [term for factor in self.factors(latents) for term in factor.terms]
        terms += [term for latent, term in self._tails if latent not in latents]
        return [term for term in terms if term.leaves & leaves]

    def blanket(self, latents: Iterable[Latent]) -> frozenset[Leaf]:
        """The leaves that share a factor with some latents."""
        return frozenset().union(*(factor.leaves for factor in self.factors(latents)))

    def is_normal(self, latents: Sequence[Latent]) -> bool:
        """Whether some latents are jointly normal given the rest."""
        try:
            check_normal(self.factors(latents), latents)
        except Declined:
            return False
        return True

    def normal_conditional(self, latents: Sequence[Latent]) -> NormalConditional:
        """Raises `Declined` if there is none, or it is too large to factorise."""
        if (key := tuple(latents)) not in self._normal:
            self._normal[key] = NormalConditional(self.factors(latents), latents)
        return self._normal[key]

    def independent_groups(self, latents: Iterable[Latent]) -> list[list[Latent]]:
        """Groups whose latents share no factor, so that one compiled update serves each group."""
        groups: list[list[Latent]] = []
        for latent in latents:
            near = self.blanket([latent])
            group = next((group for group in groups if near.isdisjoint(leaves_of(group))), None)
            if group is None:
                groups.append([latent])
            else:
                group.append(latent)
        return groups
