"""The rule for discrete unknowns that, given the rest, are independent or form chains or trees of small width.

They are summed out while the continuous unknowns around them move, and then redrawn exactly. An unbounded count is
summed over the block of integers that it is in, and slice sampling takes it from block to block, so nothing is cut off.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxgibbs.analysis.and_or_graph import Limits
from jaxgibbs.analysis.discrete import CountSum, DiscreteSum
from jaxgibbs.analysis.elimination import Elimination
from jaxgibbs.analysis.latents import Declined
from jaxgibbs.analysis.marginalization import Marginalization
from jaxgibbs.analysis.nested_sums import NestedSum
from jaxgibbs.analysis.paths import find_paths
from jaxgibbs.analysis.thresholds import Sides, SideSum
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf
from jaxgibbs.mcmc import schedule
from jaxgibbs.mcmc.schedule import Clock
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.planner.candidate import Candidate, Proposals
from jaxgibbs.planner.redraw import Redraw
from jaxgibbs.planner.update import Move, Tuning


class Blocks(NamedTuple):
    anchor: Any


class _CountSums(NamedTuple):
    total: Any
    sweeps: Any


class RedrawCounts(Redraw):
    """Draws counts within their blocks. Warm-up puts the anchor so that one block holds most of the mass."""

    version, pools = 2, schedule.ENDS

    def __init__(self, model: ModelView, total: CountSum) -> None:
        super().__init__(model, total)
        self._counts, self._anchor, self._block = total.counts, total.anchor, total.states

    def initial_tuning(self) -> Tuning:
        zeros = np.zeros(self._counts.size)
        return Tuning(Blocks(zeros), None, None, _CountSums(zeros, np.zeros(1)))

    def publish(self, parameters: Blocks, clock: Clock) -> dict[Leaf, Any]:
        return {self._anchor: parameters.anchor}

    def step(self, ev: Evaluator, tuning: Tuning, noise: RandomStream, clock: Clock) -> Move:
        sums = _CountSums(tuning.adaptation.total + ev(self._counts), tuning.adaptation.sweeps + 1)
        return replace(super().step(ev, tuning, noise, clock), tuning=tuning._replace(adaptation=sums))

    def retune(self, xp: Any, tuning: Tuning, clock: Clock) -> Tuning:
        sums: _CountSums = tuning.adaptation
        mean = xp.mean(sums.total / sums.sweeps, axis=1, keepdims=True)
        anchor = xp.maximum(xp.round(mean - 0.4 * self._block), self.latents[0].leaf.range.lower)
        return Tuning(Blocks(anchor), None, None, _CountSums(*map(xp.zeros_like, sums)))


@dataclass(frozen=True)
class Summing:
    """Proposes each way to sum over all the free latents together, the quickest to plan first.

    A continuous one must be normal, and matter only by the side of a threshold that it is on.
    """

    block: int  # of integers, over which a count is summed
    copies: int  # of the terms, that a sum may spell out
    limits: Limits
    name = "summing out"

    def propose(self, model: ModelView, free: Sequence[Latent]) -> Proposals:
        latents, terms, sides = free, model.terms(free), None
        if not all(latent.discrete for latent in free):
            try:
                sides = Sides(free, terms)
            except Declined as reason:
                yield Declined(reason, free)
                return
            latents, terms = sides.states, sides.rewritten(terms)

        def exact(states: Marginalization) -> Candidate:
            total = SideSum(sides, states) if sides else states
            return Candidate(free, functools.partial(Redraw, model, total), redraws=total)

        try:
            paths = find_paths(terms, latents)
        except Declined:
            pass
        else:
            if len({latent.leaf.range for latent in latents}) == 1:
                yield exact(DiscreteSum(latents, paths))
            if paths.shape[0] == 1 and not sides:
                counts = CountSum(free, paths.lane, self.block)
                yield Candidate(free, functools.partial(RedrawCounts, model, counts), redraws=counts, assists=free)
        with contextlib.suppress(Declined):
            yield exact(NestedSum(latents, terms, self.copies))
        try:
            yield exact(Elimination(latents, terms, self.limits))
        except Declined as reason:
            yield Declined(reason, free)
