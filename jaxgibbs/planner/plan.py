"""The plan: the updates that the policy chose, in the scheduler's order."""

from __future__ import annotations

import copy
from collections.abc import Collection
from dataclasses import dataclass

from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.planner.candidate import Candidate
from jaxgibbs.planner.policy import runners_up, select
from jaxgibbs.planner.policy.discrete import LEAST_DEFERRED_DRAW
from jaxgibbs.planner.policy.selection import Selection
from jaxgibbs.planner.printing import describe
from jaxgibbs.planner.scheduler import schedule, unread_redraws
from jaxgibbs.planner.update import Update


@dataclass(frozen=True)
class Plan:
    """The updates of one sweep, in order. Print it."""

    joint: FactorGraph
    updates: tuple[Update, ...]
    selection: Selection

    @property
    def runners_up(self) -> list[Candidate]:
        """Valid updates that the policy passed over. None is built until it is asked for."""
        return runners_up(self.selection)

    @property
    def deferred(self) -> list[Update]:
        """The redraws that only the sweeps whose result is seen need to make. The chain is the same without them."""
        unread = unread_redraws(self.selection.model, self.selection.chosen)
        return [own.update for own in unread if own.cost >= LEAST_DEFERRED_DRAW]

    def including(self, extra: Candidate) -> Plan:
        """The plan with one of its runners-up as well. The other updates stay the same objects."""
        selection = copy.copy(self.selection)
        selection.chosen = [*selection.chosen, extra]
        return Plan(self.joint, schedule(self.joint.latents, selection.chosen), selection)

    def __str__(self) -> str:
        return describe(self.joint, self.updates, self.selection)

    __repr__ = __str__


def make_plan(joint: FactorGraph, plain: Collection[str] = ()) -> Plan:
    """The variables in `plain` get only the scalar updates."""
    selection = select(ModelView(joint), plain)
    return Plan(joint, schedule(joint.latents, selection.chosen), selection)
