"""Conditional densities of many scalars at once, for updates that move one colour at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sparse
from jax import lax

from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends, linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.numerics.random_stream import RandomStream

_T = TypeVar("_T")


class Colouring:
    """Units of one colour share no row of any term. `density` has, for each unit, the sum of the rows that read it."""

    def __init__(self, terms: Sequence[Node], units: Mapping[Leaf, np.ndarray]) -> None:
        """`units` gives the unit of each cell of the leaves that move."""
        count, moving = max(int(own.max()) for own in units.values()) + 1, frozenset(units)
        terms = [term for term in terms if moving & term.leaves]
        try:
            matrices = depends.reads(terms, units, count)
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
        self,
        ev: Evaluator,
        noise: RandomStream,
        move: Callable[[RandomStream, Any, _T], _T],
        state: _T,
        repeats: int = 1,
    ) -> _T:
        """Applies `move(noise, active, state)` to one colour after another."""
        if self.count * repeats == 1:
            return move(noise, jnp.ones(self.density.size, bool), state)
        colours, stream = ev(self.colours), noise.split()
        return lax.fori_loop(
            0, self.count * repeats, lambda k, state: move(stream.at(k), colours == k % self.count, state), state
        )
