"""The rule for unknowns whose conditional is a gamma, beta, Dirichlet or Wishart distribution.

It knows no prior or likelihood by name. It asks whether the log density is linear in the family's statistics, and the
coefficients are then the family's parameters.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Apply, Node, Rowwise
from jaxgibbs.graph.symbolic import Value, opaque
from jaxgibbs.kernels import variates
from jaxgibbs.kernels.noise import Noise
from jaxgibbs.kernels.schedule import Clock
from jaxgibbs.library.records import BINARY, Array
from jaxgibbs.planner.board import Board, Declined, Move, Tuning, Update, where

NAME = "conjugate draw"
_FEW_COUNTS = 10
_STATISTICS = {
    "gamma": ("log", "value"),
    "beta": ("log", "log1m"),
    "Dirichlet": ("log",),
    "Wishart": ("logdet", "value"),
}


@dataclass(frozen=True)
class Conditional:
    """The parameters of a piece's conditional: shape and rate, two shapes, weights, or freedom and rate matrix."""

    piece: Piece
    family: str
    parameters: tuple[Node, ...]

    @property
    def is_wide(self) -> bool:
        """Whether proportions rest on so few counts that no state of the other unknowns can pin them down."""
        return self.family in ("beta", "Dirichlet") and all(node.range.upper <= _FEW_COUNTS for node in self.parameters)

    @property
    def may_underflow(self) -> bool:
        """Whether a shape may be so small that draws come closer to an edge than floats can."""
        count = 1 + (self.family == "beta")
        priors = (value.node for value in self.piece.prior.law.parameters)
        pairs = zip(self.parameters[:count], priors, strict=False)
        return any(shape.range.lower < 0.25 and 0 < _least_positive(prior) < 0.25 for shape, prior in pairs)


def _least_positive(node: Node) -> float:
    values = np.ones(1) if node.leaves else g.value_of(node)
    return float(values.min(initial=1.0, where=values > 0))


def _family(piece: Piece) -> str:
    if piece.space in ("simplex", "positive_definite"):
        return "Dirichlet" if piece.space == "simplex" else "Wishart"
    lower, upper = piece.lower.range, piece.upper.range
    if piece.space == "interval" and not piece.discrete and lower.lower == lower.upper == 0:
        if upper.lower == math.inf:
            return "gamma"
        if upper.lower == upper.upper == 1:
            return "beta"
    raise Declined("its support is not that of a gamma, beta, Dirichlet or Wishart")


def _statistic(part: linear.Part, piece: Piece) -> tuple[str, np.ndarray]:
    """Which statistic a part is, and of which cells or rows."""
    node, elements, name = part.node, part.elements, "value"
    if isinstance(node, Apply) and node.name in ("log", "log1m"):
        name, node = node.name, node.children[0]
    elif isinstance(node, Rowwise) and node.signature.name == "logdet":
        width = math.prod(piece.shape)
        source, cells = linear.selection(linear.Part.whole(node.children[0]))
        rows = cells[: node.rows]
        if source is piece.leaf and np.array_equal(cells, (np.arange(width)[:, None] * piece.rows + rows).ravel()):
            return "logdet", rows[elements]
    source, cells = linear.selection(linear.Part(node, elements, part.weight, part.target))
    return (name if source is piece.leaf else ""), cells


def coefficients(factors: Sequence[Factor], piece: Piece, family: str) -> list[Node]:
    """Of each of the family's statistics in the log density of some factors."""
    found: dict[str, list[Node]] = {name: [] for name in _STATISTICS[family]}
    sizes = {name: piece.rows if name == "logdet" else piece.leaf.size for name in found}
    for factor in factors:
        for part in linear.split(map(linear.Part.whole, factor.terms), frozenset([piece.leaf]), thorough=True)[0]:
            name, cells = _statistic(part, piece)
            if name not in found:
                raise Declined(f"{where(factor)} does not have the form of a {family} density in it")
            found[name].append(g.segment(g.spread(part.weight, cells.size), cells, sizes[name]))
    return [g.add_all(sums, sizes[name]) for name, sums in found.items()]


def conditional(board: Board, piece: Piece) -> Conditional:
    family = _family(piece)
    first, *second = coefficients(board.factors([piece]), piece, family)
    if family == "Wishart":
        freedom = g.apply("+", g.apply("*", 2, first), piece.shape[0] + 1)
        return Conditional(piece, family, (freedom, g.apply("neg", second[0])))
    shape = g.apply("+", first, 1)
    if family == "Dirichlet":
        possible = g.apply(">", piece.prior.law.parameters[0].flat(piece.rows), 0)
        return Conditional(piece, family, (g.apply("*", possible, shape),))
    return Conditional(
        piece, family, (shape, g.apply("neg", second[0]) if family == "gamma" else g.apply("+", second[0], 1))
    )


def _at_floor(xp: Any, x: Array) -> Array:
    return xp.where(x <= np.finfo(x.dtype).tiny, 1.0, 0.0)


def _at_ceiling(xp: Any, x: Array) -> Array:
    return xp.where(x >= 1 - np.finfo(x.dtype).epsneg, 1.0, 0.0)


def note_tails(board: Board) -> None:
    """A draw that rounds to an edge stands for the whole tail there, whose mass is its density over its shape."""
    for piece in board.open:
        with contextlib.suppress(Declined):
            if (family := _family(piece)) == "Wishart" or piece.prior.density.leaves <= {piece.leaf}:
                continue
            edges = (_at_floor, _at_ceiling)[: 1 + (family == "beta")]
            for edge, power in zip(edges, coefficients([piece.prior], piece, family), strict=False):
                if power.leaves:
                    there = opaque("edge", edge, [Value(piece.leaf)], values=BINARY).node
                    board.tails.append(
                        (piece, g.apply("*", there, g.apply("neg", g.apply("log", g.apply("+", power, 1)))))
                    )


class Conjugate(Update):
    """Independent pieces of one family. Those of scalars share one draw."""

    name = "conjugate"
    failure = "has a conditional distribution that is improper, or whose parameters overflow"

    def __init__(self, conditionals: Sequence[Conditional]) -> None:
        self.pieces, self._family = [own.piece for own in conditionals], conditionals[0].family
        self.needs = self._parameters = [
            g.concat(nodes) for nodes in zip(*(c.parameters for c in conditionals), strict=True)
        ]
        self.title = f"exact {self._family} draw"

    def step(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> Move:
        (a, *rest), piece = map(ev, self._parameters), self.pieces[0]
        if self._family == "gamma":
            x = variates.gamma(noise, a, at_least_one=self._parameters[0].range.lower >= 1) / rest[0]
            x = jnp.where(rest[0] > 0, jnp.maximum(x, np.finfo(x.dtype).tiny), jnp.nan)
        elif self._family == "beta":
            x = variates.beta(noise, a, rest[0])
        elif self._family == "Dirichlet":
            x = variates.dirichlet(noise, a.reshape(-1, piece.rows).T).T.ravel()
        else:
            rate = jnp.moveaxis(rest[0].reshape(*piece.shape, piece.rows), -1, 0)
            x = jnp.moveaxis(variates.wishart(noise, rate + jnp.swapaxes(rate, 1, 2), a), 0, -1).ravel()
        ends = np.cumsum([own.leaf.size for own in self.pieces])
        values = {own.leaf: x[end - own.leaf.size : end] for own, end in zip(self.pieces, ends, strict=True)}
        return Move(values, jnp.all(jnp.isfinite(x)))


def rule(board: Board) -> None:
    found: dict[Piece, Conditional] = {}
    for piece in board.open:
        try:
            found[piece] = conditional(board, piece)
        except Declined as reason:
            board.decline(NAME, [piece] if piece.leaf.range.lower > -math.inf and not piece.discrete else [], reason)
    for family in _STATISTICS:
        pieces = [piece for piece, own in found.items() if own.family == family]
        for group in board.independent_groups(pieces) if family in ("gamma", "beta") else [[piece] for piece in pieces]:
            board.add(Conjugate([found[piece] for piece in group]))
