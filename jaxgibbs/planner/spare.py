"""Slice updates that stand by for a gradient block in which unknowns move with their bounds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.kernels import hmc
from jaxgibbs.kernels.noise import Noise
from jaxgibbs.kernels.schedule import Clock
from jaxgibbs.planner.board import Board, Move, Tuning, Update
from jaxgibbs.planner.slicing import Slice


class Spare(Slice):
    """Moves unknowns and their bounds one at a time, but only if warm-up finds that the gradient block struggles.

    It does where a bound is known far less well than what it bounds, as below an empty category.
    """

    name = "standby_slice"

    def __init__(self, board: Board, pieces: Sequence[Piece], block: Update) -> None:
        super().__init__(board, pieces)
        self.watched, self.title = block, f"{self.title}, if the gradient block struggles"

    def step(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> Move:
        def moved() -> tuple[Any, ...]:
            move = Slice.step(self, ev.given({}), tuning, noise, clock)
            return [move.values[piece.leaf] for piece in self.pieces], move.valid, move.tuning["width"]

        still = [ev(piece.leaf) for piece in self.pieces], jnp.array(True), tuning["width"]
        values, valid, width = lax.cond(hmc.struggles(tuning["watched"], clock), moved, lambda: still)
        return Move({piece.leaf: x for piece, x in zip(self.pieces, values, strict=True)}, valid, {"width": width})
