"""Conditional densities of many scalars at once, for updates that move one colour at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sparse
from jax import lax

from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends, linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.kernels.noise import Noise
from jaxgibbs.planner.board import Board, by_variable

_T = TypeVar("_T")
_MOST_UPDATES = 6  # of one rule, past which small pieces share one to save compile time


class Colouring:
    """Units of one colour share no row of any term. `density` has, for each unit, the sum of the rows that read it."""

    def __init__(self, terms: Sequence[Node], leaf: Leaf, units: np.ndarray) -> None:
        count, moving = int(units.max()) + 1, frozenset([leaf])
        terms = [term for term in terms if leaf in term.leaves]
        try:
            matrices = depends.reads(terms, {leaf: units}, count)
            colours = depends.colour(sparse.vstack(matrices, format="csr")) if terms else np.zeros(count, int)
        except depends.Entangled:
            matrices, colours = [], np.arange(count)
        self.count, self.colours = int(colours.max()) + 1, g.constant(colours)
        if self.count == count:
            self.density = g.spread(linear.varying_sum(terms, moving), count)
        else:
            pairs = [matrix.nonzero() for matrix in matrices]
            parts = [linear.Part(t, rows, g.literal(1), own) for t, (rows, own) in zip(terms, pairs, strict=True)]
            self.density = linear.add_up(linear.split(parts, moving)[0], count)

    @property
    def needs(self) -> list[Node]:
        return [self.density, self.colours]

    @property
    def words(self) -> str:
        return f" in {self.count} colours" if self.count > 1 else ""

    def each(
        self, ev: Evaluator, noise: Noise, move: Callable[[Noise, Any, _T], _T], state: _T, repeats: int = 1
    ) -> _T:
        """Applies `move(noise, active, state)` to one colour after another."""
        if self.count * repeats == 1:
            return move(noise, jnp.ones(self.density.size, bool), state)
        colours, stream = ev(self.colours), noise.split()
        return lax.fori_loop(
            0, self.count * repeats, lambda k, state: move(stream.at(k), colours == k % self.count, state), state
        )


def blocks(board: Board, pieces: Sequence[Piece]) -> list[list[Piece]]:
    """Pieces to update together: the parts of one small variable, and pieces that share no factor."""
    groups = [group for group in by_variable(pieces) if len(group) > 2]
    groups += board.independent_groups(piece for piece in pieces if not any(piece in group for group in groups))
    small = [group for group in groups if sum(piece.leaf.size for piece in group) <= 8]
    if len(groups) > _MOST_UPDATES and small:
        groups = [group for group in groups if group not in small] + [[piece for group in small for piece in group]]
    return groups
