"""The rule for unknowns that are jointly normal given the rest: one exact draw of them all.

Student t and Laplace errors are normal given a weight on each row, which is drawn first and then forgotten.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.kernels.noise import Noise
from jaxgibbs.kernels.schedule import Clock
from jaxgibbs.library.backend import JAX
from jaxgibbs.planner.board import Board, Declined, Move, Tuning, Update, by_variable
from jaxgibbs.planner.normal_form import NormalSystem, normal_factors

NAME = "Gaussian block"


class Gaussian(Update):
    name = "gaussian"
    failure = "has a precision matrix that is singular to working precision, as with collinear covariates"

    def __init__(self, board: Board, pieces: Sequence[Piece]) -> None:
        self.pieces, self.factors = pieces, normal_factors(board, pieces)
        self._system = system = NormalSystem([own.form for own in self.factors], [piece.leaf for piece in pieces])
        self.size = sum(piece.leaf.size for piece in pieces)
        self._mixtures = [
            (own, [own.form.residual, *(value.flat(own.form.rows) for value in own.factor.law.parameters)])
            for own in self.factors
            if own.weights
        ]
        self.roots: list[Node] = [system.shift, *(part for part in system.matrix if part)]
        self.needs = [*self.roots, *system.elimination.tables, *(node for _, nodes in self._mixtures for node in nodes)]
        rounds, wide = len(system.elimination.rounds), system.elimination.dense.size
        how = f", {self.size - wide} of them eliminated in {rounds} round{'s' * (rounds > 1)}" if rounds else ""
        self.title = f"one normal draw of {self.size} cell{'s' * (self.size > 1)}{how}"
        self.title += ", through a scale mixture" * bool(self._mixtures)

    def weighted(self, ev: Evaluator, noise: Noise) -> Evaluator:
        """With fresh weights for the scale mixtures."""
        weights: dict[Leaf, Any] = {}
        for own, nodes in self._mixtures:
            assert own.weights and own.factor.law.distribution.mixing
            weights[own.weights] = own.factor.law.distribution.mixing(JAX, noise, *map(ev, nodes))
        return ev.given(weights)

    def draw(self, ev: Evaluator, noise: Noise) -> tuple[dict[Leaf, Any], Any]:
        """A draw, and its log density up to a constant."""
        system, normal = self._system, noise.normal((self.size,))
        x, log_determinant = system.elimination.draw(
            ev, [part and ev(part) for part in system.matrix], ev(system.shift), normal
        )
        ends = np.cumsum([piece.leaf.size for piece in self.pieces])
        values = {piece.leaf: x[end - piece.leaf.size : end] for piece, end in zip(self.pieces, ends, strict=True)}
        return values, 0.5 * (log_determinant - jnp.sum(normal * normal))

    def step(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> Move:
        values, _ = self.draw(self.weighted(ev, noise), noise)
        return Move(values, all_finite(values))


def all_finite(values: dict[Leaf, Any]) -> Any:
    return jnp.all(jnp.isfinite(jnp.concatenate(list(values.values()))))


def _is_normal(board: Board, pieces: Sequence[Piece]) -> bool:
    try:
        normal_factors(board, pieces)
    except Declined as reason:
        board.decline(NAME, pieces if len(pieces) == 1 and not pieces[0].discrete else [], reason)
        return False
    return True


def candidates(board: Board) -> list[Piece]:
    return [piece for piece in board.open if _is_normal(board, [piece])]


def _add(board: Board, pieces: list[Piece]) -> None:
    """If the block is too large to factorise, tries each variable alone."""
    try:
        board.add(Gaussian(board, pieces))
    except Declined as reason:
        if len(groups := by_variable(pieces)) == 1:
            return board.decline(NAME, pieces, reason)
        for group in groups:
            _add(board, group)


def rule(board: Board) -> None:
    pieces = candidates(board)
    blocks: list[list[Piece]] = [pieces] if pieces and _is_normal(board, pieces) else []
    for piece in [] if blocks else pieces:
        if block := next((block for block in blocks if _is_normal(board, [*block, piece])), None):
            block.append(piece)
        else:
            blocks.append([piece])
    # Latent scores are drawn before the few coefficients that multiply them, which would otherwise fit their noise.
    for block in sorted(blocks, key=lambda block: -sum(piece.leaf.size for piece in block)):
        _add(board, block)
