"""The rule for unknowns that are jointly normal given the rest: one exact draw of them all."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from jaxgibbs.analysis.gaussian import NormalConditional, normal_factors
from jaxgibbs.analysis.latents import Declined, by_variable
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.kernels.noise import Noise
from jaxgibbs.kernels.schedule import Clock
from jaxgibbs.planner.candidate import Candidate, Proposals
from jaxgibbs.planner.update import Move, Tuning, Update, all_finite


class Gaussian(Update):
    """One draw from a normal conditional."""

    name = "gaussian"
    method = "A normal draw is a Gibbs step for a whole block, as in the glm module of JAGS."
    is_exact = True
    failure = NormalConditional.failure

    def __init__(self, law: NormalConditional) -> None:
        self._law, self.pieces, self.needs, self.title = law, law.pieces, law.needs, law.words

    @property
    def cost(self) -> float:
        return self._law.cost

    def step(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> Move:
        values, _ = self._law.draw(self._law.weighted(ev, noise), noise)
        return Move(values, all_finite(values))


def _factorised(model: ModelView, pieces: list[Piece]) -> Proposals:
    """If the block is too large to factorise, tries each variable alone."""
    try:
        law = model.normal_conditional(pieces)
    except Declined as reason:
        if len(groups := by_variable(pieces)) == 1:
            yield Declined(reason, pieces)
        else:
            for group in groups:
                yield from _factorised(model, group)
    else:
        yield Candidate(pieces, functools.partial(Gaussian, law))


class GaussianBlock:
    """Proposes the free pieces that are normal, in as few blocks as are jointly so."""

    name = "Gaussian block"

    def propose(self, model: ModelView, free: Sequence[Piece]) -> Proposals:
        pieces = []
        for piece in (piece for piece in free if not piece.discrete):
            try:
                normal_factors(model.factors([piece]), [piece])
                pieces.append(piece)
            except Declined as reason:
                yield Declined(reason, [piece])
        blocks: list[list[Piece]] = [pieces] if pieces and model.is_normal(pieces) else []
        for piece in [] if blocks else pieces:
            if block := next((block for block in blocks if model.is_normal([*block, piece])), None):
                block.append(piece)
            else:
                blocks.append([piece])
        # Latent scores are drawn before the few coefficients that multiply them, which would otherwise fit their noise.
        for block in sorted(blocks, key=lambda block: -sum(piece.leaf.size for piece in block)):
            yield from _factorised(model, block)
