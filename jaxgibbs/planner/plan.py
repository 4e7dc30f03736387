"""Applies the rules in order, and puts the updates in an order that is valid."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from jaxgibbs.compiler.joint import Joint, Piece
from jaxgibbs.compiler.roles import Role
from jaxgibbs.planner import (
    collapse,
    conjugate,
    enumeration,
    exchange,
    gaussian,
    gradient,
    marginal,
    relaxation,
    slicing,
)
from jaxgibbs.planner.board import Board, Update

Rule = Callable[[Board], None]

FAST_RULES: tuple[Rule, ...] = (
    collapse.rule,
    gradient.rule,
    gaussian.rule,
    marginal.rule,
    conjugate.rule,
    relaxation.rule,
)
PLAIN_RULES: tuple[Rule, ...] = (enumeration.rule, slicing.rule)


@dataclass(frozen=True)
class Plan:
    """The updates of one sweep, in order. Print it."""

    joint: Joint
    updates: tuple[Update, ...]
    reasons: dict[Piece, dict[str, str]]

    def __str__(self) -> str:
        lines, explained = [], set()
        for k, update in enumerate(self.updates, 1):
            lines.append(f"{k}. {', '.join(piece.label for piece in update.pieces)}: {update.title}")
            for piece in update.pieces:
                if piece not in explained and not any(piece in later.pieces for later in self.updates[k:]):
                    explained.add(piece)
                    lines += [f"     {piece.label}: no {rule}, as {why}" for rule, why in self.reasons[piece].items()]
        for role, words in ((Role.CENSORED, "Integrated out, and simulated"), (Role.FORWARD, "Simulated")):
            if names := [group.site.statement.array.name for group in self.joint.groups if group.role == role]:
                lines.append(f"{words} for kept draws only: {', '.join(dict.fromkeys(names))}")
        return "\n".join(lines) or "The model has no unknowns."

    __repr__ = __str__


def _scheduled(updates: list[Update]) -> list[Update]:
    """What some updates integrate out is redrawn straight after them, before any other can read its stale value.

    Each of those updates integrates out every such piece that shares a density with its own.
    """
    marginal = [update for update in updates if update.partners]
    return list(dict.fromkeys([*marginal, *(partner for update in marginal for partner in update.partners), *updates]))


def make_plan(joint: Joint, plain: Collection[str] = ()) -> Plan:
    """The variables in `plain` get only the scalar updates."""
    board = Board(joint)
    conjugate.note_tails(board)
    exchange.rule(board)
    board.held = held = [piece for piece in board.open if piece.name in plain]
    board.open = [piece for piece in board.open if piece not in held]
    board.decline("faster update", held, "the plain one was asked for")
    for rule in FAST_RULES:
        rule(board)
    board.open += held
    for rule in PLAIN_RULES:
        rule(board)
    return Plan(joint, tuple(_scheduled(board.updates)), board.reasons)
