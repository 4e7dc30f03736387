"""Helpers for lists of unknowns, and the answer of an analysis that does not apply."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Leaf, Node


class Declined(Exception):
    """Why a method does not apply, in words for the user. A rule also names the `pieces` that it passes by."""

    def __init__(self, reason: object, pieces: Iterable[Piece] = ()) -> None:
        super().__init__(str(reason))
        self.pieces = tuple(pieces)


def leaves_of(pieces: Iterable[Piece]) -> frozenset[Leaf]:
    return frozenset(piece.leaf for piece in pieces)


def by_variable(pieces: Iterable[Piece]) -> list[list[Piece]]:
    groups: dict[str, list[Piece]] = {}
    for piece in pieces:
        groups.setdefault(piece.name, []).append(piece)
    return list(groups.values())


def cell_numbers(pieces: Sequence[Piece]) -> dict[Leaf, np.ndarray]:
    """Numbers the cells of some pieces consecutively."""
    ends = np.cumsum([0] + [piece.leaf.size for piece in pieces])
    return {piece.leaf: np.arange(ends[k], ends[k + 1]) for k, piece in enumerate(pieces)}


def bounds_of(pieces: Sequence[Piece]) -> tuple[Node, Node]:
    return g.concat([piece.lower for piece in pieces]), g.concat([piece.upper for piece in pieces])


def where(factor: Factor) -> str:
    return (
        f"{factor.statement.array.name} ~ {factor.law.distribution.name} (line {factor.statement.relation.span.line})"
    )
