"""The fallback rule: slice sampling, one coordinate at a time, which needs nothing but the density."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Node
from jaxgibbs.kernels.noise import Noise
from jaxgibbs.kernels.schedule import Clock
from jaxgibbs.kernels.slice import learn_width, slice_move
from jaxgibbs.planner.board import Board, Move, Tuning, Update
from jaxgibbs.planner.colours import Colouring, blocks
from jaxgibbs.program.coordinates import Coordinates, dimension


def bounds_of(pieces: Sequence[Piece]) -> tuple[Node, Node]:
    return g.concat([piece.lower for piece in pieces]), g.concat([piece.upper for piece in pieces])


class Slice(Update):
    name = "slice"

    def __init__(self, board: Board, pieces: Sequence[Piece]) -> None:
        self.pieces, self._whole = pieces, pieces[0].discrete
        self._coordinates = coordinates = Coordinates(pieces)
        self._inverse, self._bounds = coordinates.inverse, bounds_of(pieces) if self._whole else ()
        edges = [g.apply("penalty", chart.inside) for chart in coordinates.charts.values()]
        terms = [*coordinates.terms(board.terms(pieces)), *edges]
        self._colouring = Colouring(terms, coordinates.leaf, np.arange(coordinates.leaf.size))
        self.title = f"{'discrete ' * self._whole}slice sampling{self._colouring.words}"
        self.needs = [*self._colouring.needs, self._inverse, *self._bounds, *coordinates.values.values()]

    def initial_tuning(self) -> Tuning:
        return {"width": np.full(self._coordinates.leaf.size, 4.0 if self._whole else 1.0)}

    def step(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> Move:
        leaf, density, start = self._coordinates.leaf, self._colouring.density, ev(self._inverse)
        bounds = [ev(bound) for bound in self._bounds]
        ev.hoist([density], [leaf])

        def log_density(q: Any) -> Any:
            inside = jnp.clip(q, *bounds) if bounds else q
            return jnp.where(inside == q, ev.given({leaf: inside})(density), -jnp.inf)

        def move(noise: Noise, active: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
            q, valid = state
            shift, fine = slice_move(noise, lambda shift: log_density(q + shift), tuning["width"], active, self._whole)
            return q + shift, valid & fine

        q, valid = self._colouring.each(ev, noise, move, (start, jnp.array(True)))
        width = learn_width(tuning["width"], q - start, clock.number, clock.warmup, 2.0 if self._whole else 1e-30)
        moved = ev.given({leaf: q})
        return Move({own: moved(node) for own, node in self._coordinates.values.items()}, valid, {"width": width})


def rule(board: Board) -> None:
    for discrete in (False, True):
        pieces = [piece for piece in board.open if piece.discrete == discrete and dimension(piece)]
        for block in blocks(board, pieces):
            board.add(Slice(board, block))
