"""What rules see and what they make."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.joint import Joint, Piece
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.kernels.noise import Noise
from jaxgibbs.kernels.schedule import Clock
from jaxgibbs.library.records import Array

Tuning = dict[str, Any]


class Declined(Exception):
    """Why a rule does not apply, in words for the user."""


@dataclass(frozen=True)
class Move:
    """New values. If not `valid`, the update met a state with no density and the run stops."""

    values: dict[Leaf, Array]
    valid: Any = True
    tuning: Tuning = field(default_factory=dict)


class Update:
    """A Markov kernel that leaves the posterior invariant. It writes `pieces` and may integrate others out."""

    name: str  # keys its stored parameters, so it never changes
    version = 1  # rises whenever those parameters change their meaning
    title: str
    pieces: Sequence[Piece]
    needs: Sequence[Node | Index]  # every node and table that `step` evaluates
    partners: Sequence[Update] = ()  # redraw what this one integrates out; `step` sees their tuning under this name
    watched: Update | None = None  # one whose tuning `step` sees under this name
    statistics: Sequence[str] = ()  # the entries of its tuning that a fit records
    pools: Sequence[int] = ()  # the ends of the windows at which `retune` is needed, from `schedule.ENDS`
    failure = "met a state that has no density"

    def marginal_terms(self, terms: Sequence[Node]) -> list[Node] | None:
        """The terms with this update's pieces integrated out, if it can write that and redraws them exactly."""
        return None

    def stranded(self, tuning: Tuning) -> tuple[np.ndarray, np.ndarray] | None:
        """Which chains sit in a mode of no weight, and the chain of each data set that they should restart from."""
        return None

    def initial_tuning(self) -> Tuning:
        return {}

    def step(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> Move:
        raise NotImplementedError

    def retune(self, xp: Any, tuning: Tuning, clock: Clock) -> Tuning:
        """At the end of a window of warm-up. Every array has the leading axes (data set, chain)."""
        return tuning


def leaves_of(pieces: Iterable[Piece]) -> frozenset[Leaf]:
    return frozenset(piece.leaf for piece in pieces)


class Board:
    """The pieces that still lack an update, the updates so far, and each rule's reasons for passing a piece by."""

    def __init__(self, joint: Joint) -> None:
        self.joint, self.open = joint, list(joint.pieces)
        self.updates: list[Update] = []
        self.held: list[Piece] = []  # kept back from the fast rules
        self.tails: list[tuple[Piece, Node]] = []  # terms that count only while their piece stands still
        self.reasons: dict[Piece, dict[str, str]] = {piece: {} for piece in joint.pieces}
        self._factors: dict[Leaf, list[int]] = {piece.leaf: [] for piece in joint.pieces}
        for k, factor in enumerate(joint.sampled):
            for leaf in factor.leaves:
                self._factors[leaf].append(k)

    def factors(self, pieces: Iterable[Piece]) -> list[Factor]:
        return [self.joint.sampled[k] for k in sorted({k for piece in pieces for k in self._factors[piece.leaf]})]

    def terms(self, pieces: Sequence[Piece]) -> list[Node]:
        leaves = leaves_of(pieces)
        terms = [term for factor in self.factors(pieces) for term in factor.terms]
        terms += [term for piece, term in self.tails if piece not in pieces]
        return [term for term in terms if term.leaves & leaves]

    def blanket(self, pieces: Iterable[Piece]) -> frozenset[Leaf]:
        """The leaves that share a factor with some pieces."""
        return frozenset().union(*(factor.leaves for factor in self.factors(pieces)))

    def add(self, update: Update, claimed: Iterable[Piece] | None = None) -> None:
        taken = set(update.pieces if claimed is None else claimed)
        self.updates.append(update)
        self.open = [piece for piece in self.open if piece not in taken]

    def decline(self, rule: str, pieces: Iterable[Piece], reason: object) -> None:
        for piece in pieces:
            self.reasons[piece].setdefault(rule, str(reason))

    def independent_groups(self, pieces: Iterable[Piece]) -> list[list[Piece]]:
        """Groups whose pieces share no factor, so that one compiled update serves each group."""
        groups: list[list[Piece]] = []
        for piece in pieces:
            near = self.blanket([piece])
            group = next((group for group in groups if near.isdisjoint(leaves_of(group))), None)
            if group is None:
                groups.append([piece])
            else:
                group.append(piece)
        return groups


def where(factor: Factor) -> str:
    return (
        f"{factor.statement.array.name} ~ {factor.law.distribution.name} (line {factor.statement.relation.span.line})"
    )


def by_variable(pieces: Iterable[Piece]) -> list[list[Piece]]:
    groups: dict[str, list[Piece]] = {}
    for piece in pieces:
        groups.setdefault(piece.name, []).append(piece)
    return list(groups.values())
