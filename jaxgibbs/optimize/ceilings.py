"""Makes counts with no upper bound finite, by a ceiling that is raised until it no longer matters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxgibbs.analysis.latents import leaves_of
from jaxgibbs.analysis.terms import Term
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.errors import ModelError
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Leaf

DOUBLINGS = 4
UNCHANGED = 1e-5  # in the log-likelihood
_MARGIN = 30


class Ceiling:
    """The `states` and `terms` with the unbounded `counts` cut off at `top`. Their laws are not scaled up to make good
    what is lost, so the likelihood can only rise with the ceiling."""

    def __init__(self, states: Sequence[Latent], terms: Sequence[Term], doublings: int) -> None:
        self.counts = [latent for latent in states if latent.leaf.range.upper == np.inf]
        data = [term.factor.x.node for term in terms if term.factor.x and term.node.leaves & leaves_of(self.counts)]
        seen = [node.range.upper for node in data if not node.leaves and node.range.whole]
        self.top = (2 * max([0, *seen, *(p.lower.range.upper for p in self.counts)]) + _MARGIN) * 2**doublings
        leaves = {p.leaf: Leaf(p.leaf.name, p.leaf.size, replace(p.leaf.range, upper=self.top)) for p in self.counts}
        self.states = [
            replace(p, leaf=leaves[p.leaf], upper=g.apply("minimum", p.upper, self.top)) if p.leaf in leaves else p
            for p in states
        ]
        bounded = g.Substitution(leaves)
        self.terms = [replace(term, node=bounded(term.node)) for term in terms]

    def refusal(self) -> ModelError:
        problem = f"cannot sum out {self.counts[0].label}: the maximum still changes as its bound rises to {self.top:g}"
        remedy = "The data may not limit it, as when detection is poor. Bound it, as in T(, 200), or use sample()."
        return ModelError(problem, self.counts[0].statement.relation.span, remedy)
