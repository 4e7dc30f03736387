"""The rule for Poisson counts that are seen through binomial or Poisson observations, and for flags above them.

Their sum over all values has a closed form (see `analysis/thinning.py`), and so has their exact draw.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from jaxgibbs.analysis.latents import Declined
from jaxgibbs.analysis.paths import cells_read
from jaxgibbs.analysis.sightings import extents, find_design, last_repeated_root
from jaxgibbs.analysis.thinning import ThinnedSum
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.planner.candidate import Candidate, Proposals
from jaxgibbs.planner.redraw import Redraw


class RedrawThinned(Redraw):
    """Draws the flags, and then for each count how many animals were seen and how many were not."""

    def __init__(self, model: ModelView, total: ThinnedSum) -> None:
        super().__init__(model, total)
        self.crosses_modes = total.couples_states  # single steps leave a flag as it started


@dataclass(frozen=True)
class Thinning:
    """Proposes one sum over the free counts, and over the `flags` beside them."""

    flags: Sequence[Latent]
    most_mean_degree: float  # of the series, which sets the cost of a gradient
    most_degree: int  # of one series, whose coefficients take its square to compute
    most_entries: float  # of all series, padded to the longest
    name = "closed-form sum"

    def _sum(self, model: ModelView, counts: Sequence[Latent]) -> ThinnedSum:
        design = find_design(model.factors(counts), counts)
        degrees = extents(design.sightings, sum(latent.leaf.size for latent in design.counts))[1]
        is_dear = degrees.max(axis=0).mean() > self.most_mean_degree or degrees.max() > self.most_degree
        if is_dear or degrees.size * (last_repeated_root(design.sightings, degrees.max()) + 1) > self.most_entries:
            raise Declined("too many animals were seen")
        if self.flags:
            if len({p.leaf.range for p in self.flags}) > 1 or any(p.shape or p.tied for p in self.flags):
                raise Declined("the states above it take different values")
            cells_read(model.terms(self.flags), self.flags, 1)
        return ThinnedSum(design, self.flags)

    def propose(self, model: ModelView, free: Sequence[Latent]) -> Proposals:
        try:
            total = self._sum(model, free)
        except Declined as reason:
            yield Declined(reason, free)
        else:
            yield Candidate(total.latents, functools.partial(RedrawThinned, model, total), redraws=total)
