"""The plan: the updates that the policy chose, in the scheduler's order."""

from __future__ import annotations

import copy
from collections.abc import Collection
from dataclasses import dataclass

from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.joint import Joint
from jaxgibbs.compiler.roles import Role
from jaxgibbs.planner.candidate import Candidate
from jaxgibbs.planner.policy import Selection, select
from jaxgibbs.planner.scheduler import schedule
from jaxgibbs.planner.update import Update


@dataclass(frozen=True)
class Plan:
    """The updates of one sweep, in order. Print it."""

    joint: Joint
    updates: tuple[Update, ...]
    selection: Selection

    @property
    def runners_up(self) -> list[Candidate]:
        """Valid updates that the policy passed over. None is built until it is asked for."""
        return self.selection.runners_up()

    def including(self, extra: Candidate) -> Plan:
        """The plan with one of its runners-up as well. The other updates stay the same objects."""
        selection = copy.copy(self.selection)
        selection.chosen = [*selection.chosen, extra]
        return Plan(self.joint, schedule(self.joint.pieces, selection.chosen), selection)

    def __str__(self) -> str:
        lines, explained = [], set()
        for k, update in enumerate(self.updates, 1):
            lines.append(f"{k}. {', '.join(piece.label for piece in update.pieces)}: {update.title}")
            for piece in update.pieces:
                if piece not in explained and not any(piece in later.pieces for later in self.updates[k:]):
                    explained.add(piece)
                    lines += [
                        f"     {piece.label}: no {rule}, as {why}"
                        for rule, why in self.selection.reasons[piece].items()
                    ]
        for role, words in ((Role.CENSORED, "Integrated out, and simulated"), (Role.FORWARD, "Simulated")):
            if names := [group.site.statement.array.name for group in self.joint.groups if group.role == role]:
                lines.append(f"{words} for kept draws only: {', '.join(dict.fromkeys(names))}")
        return "\n".join(lines) or "The model has no unknowns."

    __repr__ = __str__


def make_plan(joint: Joint, plain: Collection[str] = ()) -> Plan:
    """The variables in `plain` get only the scalar updates."""
    selection = select(ModelView(joint), plain)
    return Plan(joint, schedule(joint.pieces, selection.chosen), selection)
