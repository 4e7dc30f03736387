"""Brings a valid start in from where the density is too steep for any update, as with a mean of exp(500)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from jaxgibbs.analysis.transforms import Coordinates
from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.initialize.lanes import Lanes

_SHIFTS = [sign * 2.0**power for power in (-1, 0, 1, 2, 3, 4, 6, 8) for sign in (-1, 1)]
_MOST_ROUNDS = 30
FAR_OUT = 50  # below the log density at a prior's centre: ten standard deviations of a normal one


def allowance(factor: Factor) -> float:
    """How far below 0 a row's log density may be. A normal law is safe much further out, as it is only quadratic."""
    return 1e24 if factor.law.distribution.normal_form else 2e3


def shrink(lanes: Lanes, factors: Sequence[Factor], coordinates: Mapping[Latent, Coordinates]) -> None:
    """Shifts whole latents, the most useful first. A shift must halve the excess, so that no scale collapses."""
    zero = np.zeros(lanes.count)

    def excess(ev: Evaluator, own: Sequence[Factor]) -> np.ndarray:
        """Not finite in a state that is invalid."""
        gaps = (-allowance(factor) - ev(factor.checked) for factor in own)
        return sum((np.where(gap > -np.inf, np.maximum(gap, 0), np.nan).sum(axis=-1) for gap in gaps), zero)

    for _ in range(_MOST_ROUNDS):
        steep = frozenset().union(*(f.checked.leaves for f in factors if (excess(lanes.ev, [f]) > 0).any()))
        best, winners, states = excess(lanes.ev, factors) / 2, np.full(lanes.count, -1), {}
        latents = [latent for latent in coordinates if latent.leaf in steep and not latent.discrete]
        latents.sort(key=lambda latent: latent.leaf.size)  # so that an intercept moves, and not the effects around it
        for k, latent in enumerate(latents):
            own, states[latent] = coordinates[latent], lanes.values[latent.leaf]
            for shift in _SHIFTS:
                x = lanes.moved(latent, own, lanes.ev(own.inverse) + shift)
                after = excess(lanes.ev.given({latent.leaf: x}), factors)
                better = (after < 0.9 * best) & np.isfinite(best)
                best, winners = np.where(better, after, best), np.where(better, k, winners)
                states[latent] = np.where(better[:, None], x, states[latent])
        if (winners < 0).all():
            return
        for k in np.unique(winners[winners >= 0]):
            lanes.set(latents[k], np.where((winners == k)[:, None], states[latents[k]], lanes.values[latents[k].leaf]))
