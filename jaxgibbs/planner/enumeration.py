"""The rule for discrete unknowns with few values: an exact draw from each conditional, one colour at a time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Node
from jaxgibbs.kernels.forward import draw_states
from jaxgibbs.kernels.noise import Noise
from jaxgibbs.kernels.schedule import Clock
from jaxgibbs.planner.board import Board, Move, Tuning, Update, leaves_of
from jaxgibbs.planner.colours import Colouring, blocks
from jaxgibbs.planner.slicing import bounds_of
from jaxgibbs.program.coordinates import Coordinates

NAME = "enumeration"
FEW = 16
_COUPLING_ROWS = 8
_MOST_WORK = 2_000_000  # values times rows, up to which more values are enumerated, as their law may have several modes


def states(piece: Piece) -> float:
    return piece.leaf.range.upper - piece.leaf.range.lower + 1


def is_enumerable(board: Board, pieces: Sequence[Piece]) -> bool:
    """Counts have one mode as a rule, and are cheaper to slice. Categories, such as a change point, need not."""
    most = max(map(states, pieces))
    categories = all(value.shape for piece in pieces for value in piece.prior.law.parameters[-1:])
    return most <= FEW or (categories and most * sum(term.size for term in board.terms(pieces)) <= _MOST_WORK)


def _summed(board: Board, pieces: Sequence[Piece]) -> tuple[list[Node], list[Update]]:
    """The pieces' terms with the discrete unknowns around them summed out, if all can be; and who redraws those."""
    near = [u for u in board.updates if u.pieces[0].discrete and board.blanket(pieces) & leaves_of(u.pieces)]
    terms: list[Node] | None = board.terms([*pieces, *(piece for update in near for piece in update.pieces)])
    for update in near:
        terms = terms and update.marginal_terms(terms)
    return (terms, near) if terms else (board.terms(pieces), [])


class Enumerate(Update):
    name = "enumeration"

    def __init__(self, board: Board, pieces: Sequence[Piece]) -> None:
        self.pieces, self._states = pieces, int(max(map(states, pieces)))
        self._coordinates = coordinates = Coordinates(pieces)
        self._inverse, self._bounds = coordinates.inverse, bounds_of(pieces)
        terms, self.partners = _summed(board, pieces)
        self.terms = [term for term in coordinates.terms(terms) if coordinates.leaf in term.leaves]
        self.colouring = Colouring(self.terms, coordinates.leaf, np.arange(coordinates.leaf.size))
        self.title = f"exact draw among {self._states} values{self.colouring.words}"
        self.title += "".join(f", with {update.pieces[0].name} summed out" for update in self.partners)
        self.needs = [*self.colouring.needs, self._inverse, *self._bounds, *coordinates.values.values()]

    def _draw(self, ev: Evaluator, density: Node, noise: Noise, active: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        (x, valid), (lower, upper) = state, map(ev, self._bounds)
        values = lower + jnp.arange(self._states, dtype=lower.dtype)[:, None]
        table = ev.given({self._coordinates.leaf: jnp.where(active & (values <= upper), values, x)})(density)
        chosen, possible = draw_states(noise, jnp.where(values <= upper, table, -jnp.inf))
        return jnp.where(active & possible, lower + chosen, x), valid & jnp.all(possible | ~active)

    def _sweep(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> tuple[Any, Any, Tuning]:
        draw = functools.partial(self._draw, ev, self.colouring.density)
        return *self.colouring.each(ev, noise, draw, (ev(self._inverse), jnp.array(True))), tuning

    def step(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> Move:
        ev.hoist([need for need in self.needs if isinstance(need, Node)], [self._coordinates.leaf])
        x, valid, tuning = self._sweep(ev, tuning, noise, clock)
        moved = ev.given({self._coordinates.leaf: x})
        return Move({own: moved(node) for own, node in self._coordinates.values.items()}, valid, tuning)


class LooselyCoupled(Enumerate):
    """Where a few densities, such as that of a sum, couple all cells, they only accept or reject a draw of many.

    Cells are also drawn singly, in turn: one a sweep if warm-up shows few rejections, and up to all of them.
    """

    def __init__(self, board: Board, pieces: Sequence[Piece]) -> None:
        super().__init__(board, pieces)
        leaf = self._coordinates.leaf
        self._light = Colouring([t for t in self.terms if t.size > _COUPLING_ROWS], leaf, np.arange(leaf.size))
        self._coupling = linear.varying_sum([t for t in self.terms if t.size <= _COUPLING_ROWS], leaf.leaves)
        self.pays = self._light.count <= 3 and self._light.density.leaves
        self.title = f"draw among {self._states} values{self._light.words}, accepted by the densities that couple them"
        self.needs = [*self.needs, *self._light.needs, self._coupling]

    def initial_tuning(self) -> Tuning:
        return {"rejections": np.ones(())}

    def _sweep(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> tuple[Any, Any, Tuning]:
        def coupling(x: Any) -> Any:
            return ev.given({self._coordinates.leaf: x})(self._coupling)[0]

        def propose(noise: Noise, active: Any, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
            new, valid = self._draw(ev, self._light.density, noise, active, state[:2])
            taken = jnp.log(noise.uniform()) < coupling(new) - coupling(state[0])
            return jnp.where(taken, new, state[0]), valid, state[2] | ~taken

        x, valid, rejected = self._light.each(
            ev, noise, propose, (ev(self._inverse), jnp.array(True), jnp.array(False))
        )
        count, colours, stream = self.colouring.count, ev(self.colouring.colours), noise.split()
        first = jnp.floor(count * noise.uniform()).astype(jnp.int32)

        def single(k: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
            return self._draw(ev, self.colouring.density, stream.at(k), colours == (first + k) % count, state)

        turns = jnp.clip(count * tuning["rejections"] ** 2, 1, count).astype(jnp.int32)
        rejections = tuning["rejections"] + jnp.where(clock.adapting, 0.02, 0.0) * (rejected - tuning["rejections"])
        x, valid = lax.fori_loop(0, turns, single, (x, valid))
        return x, valid, {"rejections": rejections}


def _update(board: Board, pieces: Sequence[Piece]) -> Enumerate:
    plain = Enumerate(board, pieces)
    coupled = plain.colouring.count > 8 and any(term.size <= _COUPLING_ROWS for term in plain.terms)
    return loose if coupled and (loose := LooselyCoupled(board, pieces)).pays else plain


def rule(board: Board) -> None:
    discrete = [piece for piece in board.open if piece.discrete]
    few = [piece for piece in discrete if is_enumerable(board, [piece])]
    board.decline(NAME, set(discrete) - set(few), "it has too many values")
    for wide in (False, True):
        for block in blocks(board, [piece for piece in few if (states(piece) > FEW) == wide]):
            board.add(_update(board, block))
