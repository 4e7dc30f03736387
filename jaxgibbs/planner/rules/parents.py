"""The rule for the parameters of a prior under which few cells meet data, such as a slab's scale or a concentration.

The many cells that only follow that prior would hold its parameters where they are. So those move with such cells
integrated out, which are then drawn afresh.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jaxgibbs.analysis.cost import operations
from jaxgibbs.analysis.priors import prior_draw
from jaxgibbs.analysis.restated import Integral, restated
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Node
from jaxgibbs.mcmc.schedule import Clock
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.planner.candidate import Candidate, Proposals, Rule
from jaxgibbs.planner.update import Move, Tuning, Update, all_finite

_VARIATE = 100  # operations for each cell that is drawn afresh
_FLOOR = 0.95  # a power of the smallest float: on the edge (see `edges.py`), but with room to be divided


class Collapsed(Update):
    """Another update, made with some cells integrated out, and then a draw of those."""

    def __init__(self, integral: Integral, candidate: Candidate, repeats: int) -> None:
        self._integral, self._inner, self._repeats = integral, (inner := candidate.update), repeats
        self.latents, self.needs = inner.latents, [*inner.needs, *integral.needs]
        self.name, self.version, self.method, self.failure = inner.name, inner.version, inner.method, inner.failure
        self.title, self.is_exact = f"{inner.title}, with {integral.words} integrated out", inner.is_exact
        self.crosses_modes, self.draws_tails = inner.crosses_modes, inner.draws_tails

    @property
    def cost(self) -> float:
        cells = sum(latent.leaf.size for latent in self._integral.latents)
        return self._inner.cost + self._repeats * (operations(self._integral.needs) + _VARIATE * cells)

    def initial_tuning(self) -> Tuning:
        return self._inner.initial_tuning()

    def step(self, ev: Evaluator, tuning: Tuning, noise: RandomStream, clock: Clock) -> Move:
        """A draw that overflows is turned down, with the move that led to it."""
        ev = self._integral.prepared(ev, noise)
        move = self._inner.step(ev, tuning, noise, clock)
        drawn = self._integral.redraw(ev.given(move.values), noise)
        values = {leaf: jnp.where(all_finite(drawn), x, ev(leaf)) for leaf, x in (move.values | drawn).items()}
        return Move(values, move.valid, move.tuning)


@dataclass(frozen=True)
class Collapsing:
    """Proposes what a rule that reads only densities does, with some cells integrated out."""

    rule: Rule
    integral: Integral
    repeats: int = 1  # how often that evaluates its nodes

    @property
    def name(self) -> str:
        return self.rule.name

    def propose(self, model: ModelView, free: Sequence[Latent]) -> Proposals:
        for own in self.rule.propose(restated(model, self.integral.priors()), free):
            if isinstance(own, Candidate):
                build = functools.partial(Collapsed, self.integral, own, self.repeats)
                yield Candidate(own.writes, build, assists=own.assists)
            else:
                yield own


class PriorProposal(Update):
    """A Metropolis step that proposes from the prior of a positive latent, and so reaches a tail that underflows."""

    name, title = "prior_proposal", "proposals from the prior"
    crosses_modes = draws_tails = True
    method = "A proposal from the prior is a Metropolis step. It reaches values too close to 0 for any other move."

    def __init__(self, model: ModelView, latent: Latent, draw: Node) -> None:
        terms = [term for term in model.terms([latent]) if term not in latent.prior.terms]
        self.latents, self._draw = [latent], draw
        self._likelihood = g.add_all([g.reduce("sum", term, term.size) for term in terms], 1)
        self.needs = [draw, self._likelihood]

    @property
    def cost(self) -> float:
        return operations(self.needs) + operations([self._likelihood], [self.latents[0].leaf]) + _VARIATE

    def step(self, ev: Evaluator, tuning: Tuning, noise: RandomStream, clock: Clock) -> Move:
        leaf, drawing = self.latents[0].leaf, ev.given({})
        drawing.stream = noise.split()
        new = jnp.asarray(drawing(self._draw))
        new = jnp.maximum(new, np.finfo(new.dtype).tiny ** _FLOOR)
        gain = ev.given({leaf: new})(self._likelihood) - ev(self._likelihood)
        return Move({leaf: jnp.where(jnp.log(noise.uniform((1,))) < gain, new, ev(leaf))})


class ProposingFromPrior:
    """Proposes that step for each of some positive latents, in aid of their other updates."""

    name = "proposal from the prior"

    def propose(self, model: ModelView, free: Sequence[Latent]) -> Proposals:
        for latent in free:
            if draw := prior_draw(latent):
                yield Candidate([latent], functools.partial(PriorProposal, model, latent, draw), assists=[latent])
