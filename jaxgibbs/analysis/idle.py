"""Cells that nothing reads at the current values of some discrete unknowns, and which so follow their priors.

Such are the coefficients that are switched off, and the parameters of the empty components of a mixture.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxgibbs.analysis.edges import off_bounds
from jaxgibbs.analysis.latents import Declined, where
from jaxgibbs.analysis.priors import prior_draw
from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf, Node, ordered
from jaxgibbs.library.records import REAL, Array
from jaxgibbs.numerics.random_stream import RandomStream


class IdleCells:
    """The cells of some latents that nothing reads at present, and the draws of them from their priors.

    `in_use` is 0 in the idle cells of each latent. No cell in use has an idle one as a parent.
    """

    def __init__(self, in_use: Mapping[Latent, Node]) -> None:
        self.in_use, self.latents, self._draws = in_use, list(in_use), {}
        self.words = f"the unused cells of {', '.join(dict.fromkeys(latent.name for latent in in_use))}"
        for latent in ordered(in_use, lambda own: [other for other in in_use if other.leaf in own.prior.leaves]):
            if (draw := prior_draw(latent)) is None:
                raise Declined(f"{where(latent.prior)} cannot be drawn from")
            self._draws[latent] = draw
        self.needs = [*in_use.values(), *self._draws.values(), *(end for p in in_use for end in (p.lower, p.upper))]

    def priors(self) -> dict[Factor, Factor]:
        """The priors with the idle cells integrated out. Their values are hidden, as a square may overflow."""
        real = {p.leaf: g.apply("*", mask, p.leaf) for p, mask in self.in_use.items() if p.leaf.range == REAL}
        hide, rows = g.Substitution(real), {p.prior: g.take(mask, np.arange(p.rows)) for p, mask in self.in_use.items()}
        return {prior: replace(prior, density=g.apply("*", mask, hide(prior.density))) for prior, mask in rows.items()}

    def prepared(self, ev: Evaluator, noise: RandomStream) -> Evaluator:
        return ev

    def redraw(self, ev: Evaluator, noise: RandomStream) -> dict[Leaf, Array]:
        """All the cells, with the idle ones drawn from their priors, parents first."""
        values: dict[Leaf, Array] = {}
        for latent, draw in self._draws.items():
            ev = ev.given(values)
            ev.stream = noise.split()
            x = off_bounds(jnp, ev(draw), ev(latent.lower), ev(latent.upper))
            values[latent.leaf] = jnp.where(ev(self.in_use[latent]) != 0, ev(latent.leaf), x)
        return values
