"""The rule for discrete unknowns that, given the rest, are independent or form chains or small groups.

They are summed out while the continuous unknowns around them move, and then redrawn exactly. An unbounded count is
summed over the block of integers that it is in, and slice sampling takes it from block to block, so nothing is cut off.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgibbs.analysis.discrete import CountSum, DiscreteSum, GroupSum, radices
from jaxgibbs.analysis.latents import Declined
from jaxgibbs.analysis.paths import find_groups, find_paths
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.mcmc import schedule
from jaxgibbs.mcmc.schedule import Clock
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.planner.candidate import Candidate, Proposals
from jaxgibbs.planner.update import Move, Tuning, Update


class Redraw(Update):
    """Draws the unknowns of a sum exactly, given all others."""

    name = "collapse"
    method = (
        "Summed out: other updates see the marginal likelihood, as if you had written it by hand. The states are then"
        " drawn afresh."
    )
    is_exact = True

    def __init__(self, model: ModelView, total: DiscreteSum) -> None:
        self.latents, self.sum = total.latents, total
        self._tables = total.tables(model.terms(self.latents), frozenset())
        self.title = f"exact draw among {total.states} {'joint ' * isinstance(total, GroupSum)}values"
        if total.is_chained:
            self.title = f"forward filtering and backward sampling among {total.states} states"
        self.needs = [*self._tables.nodes, *total.needs]

    @property
    def cost(self) -> float:
        return self.sum.cost(self._tables)

    def step(self, ev: Evaluator, tuning: Tuning, noise: RandomStream, clock: Clock) -> Move:
        return Move(self.sum.draw(ev, self._tables, noise, tuning.get("anchor")), True, tuning)


class RedrawCounts(Redraw):
    """Draws counts within their blocks. Warm-up puts the anchor so that one block holds most of the mass."""

    pools = schedule.ENDS

    def __init__(self, model: ModelView, total: CountSum) -> None:
        super().__init__(model, total)
        self._counts, self.title = total.counts, f"exact draw within a block of {total.states} counts"

    def initial_tuning(self) -> Tuning:
        return {name: np.zeros(self._counts.size) for name in ("anchor", "sum")} | {"count": np.zeros(1)}

    def step(self, ev: Evaluator, tuning: Tuning, noise: RandomStream, clock: Clock) -> Move:
        learned = {"sum": tuning["sum"] + ev(self._counts), "count": tuning["count"] + 1}
        return replace(super().step(ev, tuning, noise, clock), tuning=tuning | learned)

    def retune(self, xp: Any, tuning: Tuning, clock: Clock) -> Tuning:
        mean = xp.mean(tuning["sum"] / tuning["count"], axis=1, keepdims=True)
        anchor = xp.maximum(xp.round(mean - 0.4 * self.sum.states), self.latents[0].leaf.range.lower)
        return {"anchor": anchor + 0 * tuning["sum"], "sum": 0 * tuning["sum"], "count": 0 * tuning["count"]}


@dataclass(frozen=True)
class Summing:
    """Proposes each way to sum over all the free latents together, the cheapest first."""

    block: int  # of integers, over which a count is summed
    most_joint_states: int
    name = "summing out"

    def propose(self, model: ModelView, free: Sequence[Latent]) -> Proposals:
        terms = model.terms(free)
        try:
            paths = find_paths(terms, free)
        except Declined as reason:
            yield Declined(reason, free)
        else:
            if len({latent.leaf.range for latent in free}) > 1:
                yield Declined("it interacts with discrete unknowns that take other values", free)
            else:
                values = DiscreteSum(free, paths)
                yield Candidate(free, functools.partial(Redraw, model, values), redraws=values)
            if paths.shape[0] == 1:
                counts = CountSum(free, paths.lane, self.block)
                yield Candidate(free, functools.partial(RedrawCounts, model, counts), redraws=counts, assists=free)
        with contextlib.suppress(Declined):
            groups = find_groups(terms, free)
            if np.bincount(groups, np.log(radices(free))).max() <= math.log(self.most_joint_states + 0.5):
                joint = GroupSum(free, groups)
                yield Candidate(free, functools.partial(Redraw, model, joint), redraws=joint)
