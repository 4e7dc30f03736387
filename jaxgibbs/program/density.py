"""The joint log density as a pure JAX function of named arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jaxgibbs.compiler.joint import Joint, Piece
from jaxgibbs.errors import DataError
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Leaf
from jaxgibbs.program.inits import flat_values


def leaf_values(pieces: list[Piece], values: Mapping[str, Any]) -> dict[Leaf, Any]:
    """Picks each piece's cells out of whole arrays, in the caller's precision."""
    ev, found = Evaluator.traced({}), {}
    for piece in pieces:
        if piece.name not in values:
            remedy = f"Give values for {', '.join(dict.fromkeys(own.name for own in pieces))}."
            raise DataError(f"no value is given for {piece.label}", piece.statement.relation.span, remedy)
        whole = flat_values(piece.statement.array, jnp.asarray(values[piece.name], ev.dtype), "value")
        found[piece.leaf] = ev.take(whole, Index.of(piece.cells))
    return found


class LogDensity:
    """With every constant. Minus infinity outside the support, and where a parameter is invalid."""

    def __init__(self, joint: Joint) -> None:
        self._pieces = joint.pieces
        self._total = linear.add_up([linear.Part.whole(factor.checked) for factor in joint.factors], 1)
        self._bounds = {piece: (g.single(piece.lower), g.single(piece.upper)) for piece in joint.pieces}

    def __call__(self, values: Mapping[str, Any]) -> Any:
        leaves = leaf_values(self._pieces, values)
        ev = Evaluator.traced(leaves)
        total = ev(self._total)[0]
        valid = ~jnp.isnan(total)
        # The graph takes each unknown's own support for granted.
        for piece, (lower, upper) in self._bounds.items():
            x = leaves[piece.leaf]
            valid &= jnp.all((x >= ev(lower)) & (x <= ev(upper)) & ((x == jnp.round(x)) | (not piece.discrete)))
        return jnp.where(valid, total, -jnp.inf)
