"""The model as an update sees it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence

from jaxgibbs.analysis.conjugacy import tail_terms
from jaxgibbs.analysis.discrete import DiscreteSum
from jaxgibbs.analysis.edges import off_edge
from jaxgibbs.analysis.gaussian import NormalConditional, normal_factors
from jaxgibbs.analysis.latents import Declined, leaves_of
from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.joint import Joint, Piece
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Leaf, Node


class ModelView:
    """The joint density, indexed by unknown. It never changes: `marginal` gives a new view.

    An update that moves a neighbour of one of the `sums` may use the density with that sum's unknowns summed out.
    """

    def __init__(self, joint: Joint) -> None:
        self.joint = joint
        self.sums: tuple[DiscreteSum, ...] = ()
        self._resting: frozenset[Piece] = frozenset()
        self._tails = [(piece, term) for piece in joint.pieces for term in tail_terms(piece)]
        self._normal: dict[tuple[Piece, ...], NormalConditional] = {}
        self._factors: dict[Leaf, list[int]] = {piece.leaf: [] for piece in joint.pieces}
        for k, factor in enumerate(joint.sampled):
            for leaf in factor.leaves:
                self._factors[leaf].append(k)

    def marginal(self, sums: Iterable[DiscreteSum]) -> ModelView:
        """The view in which these discrete unknowns are summed out."""
        view = copy.copy(self)
        view.sums = tuple(sums)
        return view

    def with_tails_of(self, pieces: Iterable[Piece]) -> ModelView:
        """The view in which these pieces are at times drawn from their priors, whose draws may round to an edge."""
        view = copy.copy(self)
        view._resting = frozenset(pieces)
        return view

    def off_edge(self, piece: Piece) -> Node:
        """0 in the cells whose value stands for a whole tail, which local moves must neither enter nor leave."""
        return off_edge(piece) if piece in self._resting else g.literal(1, piece.leaf.size)

    def sums_near(self, pieces: Iterable[Piece]) -> list[DiscreteSum]:
        """The sums that share a factor with some pieces."""
        near = self.blanket(pieces)
        return [own for own in self.sums if near & leaves_of(own.pieces)]

    def factors(self, pieces: Iterable[Piece]) -> list[Factor]:
        return [self.joint.sampled[k] for k in sorted({k for piece in pieces for k in self._factors[piece.leaf]})]

    def terms(self, pieces: Sequence[Piece]) -> list[Node]:
        """The terms of the log density that change with some pieces."""
        leaves = leaves_of(pieces)
        terms = [term for factor in self.factors(pieces) for term in factor.terms]
        terms += [term for piece, term in self._tails if piece not in pieces]
        return [term for term in terms if term.leaves & leaves]

    def blanket(self, pieces: Iterable[Piece]) -> frozenset[Leaf]:
        """The leaves that share a factor with some pieces."""
        return frozenset().union(*(factor.leaves for factor in self.factors(pieces)))

    def is_normal(self, pieces: Sequence[Piece]) -> bool:
        """Whether some pieces are jointly normal given the rest."""
        try:
            normal_factors(self.factors(pieces), pieces)
        except Declined:
            return False
        return True

    def normal_conditional(self, pieces: Sequence[Piece]) -> NormalConditional:
        """Raises `Declined` if there is none, or it is too large to factorise."""
        if (key := tuple(pieces)) not in self._normal:
            self._normal[key] = NormalConditional(self.factors(pieces), pieces)
        return self._normal[key]

    def independent_groups(self, pieces: Iterable[Piece]) -> list[list[Piece]]:
        """Groups whose pieces share no factor, so that one compiled update serves each group."""
        groups: list[list[Piece]] = []
        for piece in pieces:
            near = self.blanket([piece])
            group = next((group for group in groups if near.isdisjoint(leaves_of(group))), None)
            if group is None:
                groups.append([piece])
            else:
                group.append(piece)
        return groups
