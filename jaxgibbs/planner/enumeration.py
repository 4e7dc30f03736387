"""The rule for discrete unknowns with few values: an exact draw from each conditional, one colour at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.kernels.forward import draw_states
from jaxgibbs.kernels.noise import Noise
from jaxgibbs.kernels.schedule import Clock
from jaxgibbs.planner.board import Board, Move, Tuning, Update
from jaxgibbs.planner.colours import Colouring, blocks
from jaxgibbs.planner.slicing import bounds_of
from jaxgibbs.program.coordinates import Coordinates

NAME = "enumeration"
FEW = 16
_MOST_WORK = 2_000_000  # values times rows, up to which more values are enumerated, as their law may have several modes


def states(piece: Piece) -> float:
    return piece.leaf.range.upper - piece.leaf.range.lower + 1


def is_enumerable(board: Board, pieces: Sequence[Piece]) -> bool:
    """Counts have one mode as a rule, and are cheaper to slice. Categories, such as a change point, need not."""
    most = max(map(states, pieces))
    categories = all(value.shape for piece in pieces for value in piece.prior.law.parameters[-1:])
    return most <= FEW or (categories and most * sum(term.size for term in board.terms(pieces)) <= _MOST_WORK)


class Enumerate(Update):
    def __init__(self, board: Board, pieces: Sequence[Piece]) -> None:
        self.pieces, self._states = pieces, int(max(map(states, pieces)))
        self._coordinates = coordinates = Coordinates(pieces)
        self._inverse, self._bounds = coordinates.inverse, bounds_of(pieces)
        terms = coordinates.terms(board.terms(pieces))
        self._colouring = Colouring(terms, coordinates.leaf, np.arange(coordinates.leaf.size))
        self.title = f"exact draw among {self._states} values{self._colouring.words}"
        self.needs = [*self._colouring.needs, self._inverse, *self._bounds, *coordinates.values.values()]

    def step(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> Move:
        leaf, density = self._coordinates.leaf, self._colouring.density
        lower, upper = map(ev, self._bounds)
        values = lower + jnp.arange(self._states, dtype=lower.dtype)[:, None]
        ev.hoist([density], [leaf])

        def move(noise: Noise, active: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
            x, valid = state
            table = ev.given({leaf: jnp.where(active & (values <= upper), values, x)})(density)
            chosen, possible = draw_states(noise, jnp.where(values <= upper, table, -jnp.inf))
            return jnp.where(active & possible, lower + chosen, x), valid & jnp.all(possible | ~active)

        x, valid = self._colouring.each(ev, noise, move, (ev(self._inverse), jnp.array(True)))
        moved = ev.given({leaf: x})
        return Move({own: moved(node) for own, node in self._coordinates.values.items()}, valid)


def rule(board: Board) -> None:
    discrete = [piece for piece in board.open if piece.discrete]
    few = [piece for piece in discrete if is_enumerable(board, [piece])]
    board.decline(NAME, set(discrete) - set(few), "it has too many values")
    for wide in (False, True):
        for block in blocks(board, [piece for piece in few if (states(piece) > FEW) == wide]):
            board.add(Enumerate(board, block))
