"""The rule for smooth continuous unknowns with no exact update: Hamiltonian Monte Carlo on all of them together."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.fusion import fuse_predictors
from jaxgibbs.kernels import hmc
from jaxgibbs.kernels.noise import Noise
from jaxgibbs.kernels.schedule import Clock
from jaxgibbs.planner import conjugate, gaussian
from jaxgibbs.planner.board import Board, Declined, Move, Tuning, Update, leaves_of, where
from jaxgibbs.planner.collapse import Collapse, CollapseCounts, Tables
from jaxgibbs.planner.rescaling import Rescaled
from jaxgibbs.program.coordinates import dimension

NAME = "gradient block"
_FEW = 4  # parameters of priors and precisions, up to which slices are cheaper
_LONG_CHAIN = 100


class Gradient(Update):
    statistics = ("diverging", "n_steps")

    def __init__(self, board: Board, pieces: Sequence[Piece], collapses: Sequence[Collapse]) -> None:
        self.pieces, hidden = pieces, [piece for collapse in collapses for piece in collapse.pieces]
        self.partners = self._collapses = collapses
        self._coordinates = coordinates = Rescaled(pieces, leaves_of(hidden))
        moving, placed = frozenset([coordinates.leaf]), g.Substitution(coordinates.values)
        terms, self._tables = board.terms([*pieces, *hidden]), []
        for collapse in collapses:
            tables = collapse.tables(terms, leaves_of(pieces))
            terms = tables.rest
            self._tables.append(tables.mapped(placed))
        density = linear.varying_sum([*map(placed, terms), *coordinates.jacobians], moving)
        self._density, *fused = fuse_predictors([density, *(node for tables in self._tables for node in tables.nodes)])
        self._tables = [Tables(fused[2 * k : 2 * k + 2], []) for k in range(len(collapses))]
        # If no other update changes this density, a trajectory can start from the last one's gradient.
        fixed = [
            piece for collapse in collapses if not isinstance(collapse, CollapseCounts) for piece in collapse.pieces
        ]
        self._alone = board.blanket([*pieces, *hidden]) <= leaves_of([*pieces, *fixed])
        self.needs = [self._density, coordinates.inverse, coordinates.inside, *coordinates.values.values()]
        self.needs += [*coordinates.needs, *(node for tables in self._tables for node in tables.nodes)]
        self.title = f"Hamiltonian Monte Carlo on {coordinates.leaf.size} coordinate{'s' * (coordinates.leaf.size > 1)}"
        for words, group in (("summed out", hidden), ("rescaled", coordinates.effects)):
            self.title += f", with {', '.join(dict.fromkeys(piece.name for piece in group))} {words}" * bool(group)

    def initial_tuning(self) -> Tuning:
        size = self._coordinates.leaf.size
        last = {"position": np.zeros(size), "log_density": np.zeros(()), "gradient": np.zeros(size)}
        flags = {"known": np.zeros((), bool), "diverging": np.zeros((), bool), "n_steps": np.zeros((), np.int32)}
        return hmc.initial_tuning(size) | self._coordinates.initial_tuning() | last | flags

    def step(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> Move:
        coordinates, leaf = self._coordinates, self._coordinates.leaf
        inner = ev = coordinates.tuned(ev, tuning)
        for collapse, own in zip(self._collapses, tuning["partners"], strict=True):
            inner = collapse.candidates(inner, own)
        inner.hoist([self._density, *(node for tables in self._tables for node in tables.nodes)], [leaf])

        def log_density(q: Any) -> Any:
            here = inner.given({leaf: q})
            pairs = zip(self._collapses, self._tables, strict=True)
            return here(self._density)[0] + sum(collapse.log_marginal(here, tables) for collapse, tables in pairs)

        def allowed(q: Any) -> Any:
            return ev.given({leaf: q})(coordinates.inside)[0] != 0

        position = ev(coordinates.inverse)
        known = self._alone and tuning["known"] & jnp.all(jnp.abs(position - tuning["position"]) <= _slack(position))
        start = hmc.Point(jnp.where(known, tuning["position"], position), tuning["log_density"], tuning["gradient"])
        outcome = hmc.transition(noise, log_density, start, known, allowed, tuning, clock)
        moved = ev.given({leaf: outcome.point.position})
        values = {own: jnp.where(outcome.accepted, moved(node), ev(own)) for own, node in coordinates.values.items()}
        seen = coordinates.observe(ev.given(values), outcome.point.gradient, tuning)
        flags = {"known": jnp.array(True), "diverging": outcome.diverged, "n_steps": outcome.steps}
        return Move(
            values, jnp.isfinite(outcome.point.log_density), outcome.tuning | seen | outcome.point._asdict() | flags
        )

    def retune(self, xp: Any, tuning: Tuning, clock: Clock) -> Tuning:
        rescaled, magnified = self._coordinates.retune(xp, tuning, clock)
        return hmc.retune(xp, tuning, clock, magnified) | rescaled | {"known": xp.zeros_like(tuning["known"])}


def _slack(position: Any) -> Any:
    """Rounding in the transforms. A larger change means that the user has set the state."""
    return 1000 * np.finfo(position.dtype).eps * (1 + jnp.abs(position))


def _smooth(board: Board) -> list[Piece]:
    found = []
    for piece in (piece for piece in board.open if not piece.discrete and dimension(piece)):
        if rough := next((factor for factor in board.factors([piece]) if piece.leaf in factor.jumps), None):
            board.decline(NAME, [piece], f"{where(rough)} has a jump or a moving bound in it")
        elif any(check.kind == "bound" for check in piece.prior.checks):
            board.decline(NAME, [piece], "its bounds move")
        else:
            found.append(piece)
    return found


def _shapes_data(board: Board, piece: Piece) -> bool:
    """Whether it reaches an observed node other than as the precision of a normal one."""
    for factor in (factor for factor in board.factors([piece]) if factor.observed):
        law = factor.law
        others = [value for k, value in enumerate(law.parameters) if k != 1 or law.distribution.normal_form is None]
        if any(piece.leaf in node.leaves for value in others for node in value.nodes) or factor.x is None:
            return True
    return False


def _exact(board: Board, pieces: Sequence[Piece]) -> tuple[set[Piece], set[Piece]]:
    """The pieces that have an exact update, and those of them which it serves better than a gradient would."""
    exact = set(gaussian.candidates(board))
    better = {
        p for p in exact if p.leaf.size > _LONG_CHAIN and any(p.leaf in v.node.leaves for v in p.prior.law.values)
    }
    for piece in pieces:
        with contextlib.suppress(Declined):
            own = conjugate.conditional(board, piece)
            exact.add(piece)
            better |= {piece} if own.family == "Wishart" or own.may_underflow else set()
    return exact, better


def rule(board: Board) -> None:
    """A parameter of the data's law is often tied to its neighbours, so they join the block even if they are exact."""
    smooth = _smooth(board)
    exact, better = _exact(board, smooth)
    collapses = [update for update in board.updates if isinstance(update, Collapse)]
    around = board.blanket(piece for collapse in collapses for piece in collapse.pieces)
    hard = [piece for piece in smooth if piece not in exact]
    chosen = [p for p in smooth if p not in better and (p.leaf in around or (p in hard and _shapes_data(board, p)))]
    while joining := [p for p in smooth if p not in chosen and p not in better and p.leaf in board.blanket(chosen)]:
        chosen += joining
    rest = [piece for piece in hard if piece not in chosen]
    if sum(map(dimension, rest)) > _FEW:
        chosen += rest
    else:
        board.decline(NAME, rest, "a slice is cheaper for so few parameters of priors and precisions")
    if chosen:
        near = [collapse for collapse in collapses if board.blanket(collapse.pieces) & leaves_of(chosen)]
        board.add(Gradient(board, [piece for piece in smooth if piece in chosen], near))
