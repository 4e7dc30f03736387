"""The integral of a density, from draws of it, by bridge sampling.

It is Meng and Wong's optimal bridge to a normal fitted to other draws, after Meng and Schilling's reflection about the
mean, which removes skewness.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from scipy import optimize, special


class NormalProposal:
    """A normal distribution near some draws, of which there may be fewer than coordinates.

    Two thirds of the draws give its principal axes, and the others the variance along each. So an axis that is only
    noise gets the variance that it truly has.
    """

    def __init__(self, draws: np.ndarray) -> None:
        """`draws` has the axes (chain, draw, coordinate)."""
        size, cut = draws.shape[2], 2 * draws.shape[1] // 3
        self.mean, self._scale = draws.mean(axis=(0, 1)), draws.std(axis=(0, 1))
        first, second = ((part - self.mean).reshape(-1, size) / self._scale for part in np.split(draws, [cut], axis=1))
        # The axes are orthonormal rows. The directions that they leave out share one variance.
        self._axes = np.linalg.svd(first, full_matrices=False)[2]
        along, left = second @ self._axes.T, size - len(self._axes)
        self._spreads = np.sqrt(np.mean(along**2, axis=0))
        self._rest = math.sqrt(np.sum((second - along @ self._axes) ** 2) / (len(second) * left)) if left else 1.0
        logs = np.log(self._scale).sum() + np.log(self._spreads).sum() + left * math.log(self._rest)
        self._log_constant = -logs - size * math.log(2 * math.pi) / 2

    def _stretched(self, x: np.ndarray, power: int) -> np.ndarray:
        rest = self._rest**power
        return rest * x + ((x @ self._axes.T) * (self._spreads**power - rest)) @ self._axes

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.mean + self._scale * self._stretched(rng.standard_normal((count, self.mean.size)), 1)

    def log_density(self, x: np.ndarray) -> np.ndarray:
        return self._log_constant - np.sum(self._stretched((x - self.mean) / self._scale, -1) ** 2, axis=1) / 2

    def log_ratios(self, x: np.ndarray, at_x: np.ndarray, opposite: np.ndarray) -> np.ndarray:
        """Of the reflected target to this, given the target's log density at the points and at their reflections."""
        return np.logaddexp(at_x, opposite) - math.log(2) - self.log_density(x)


def bridge(own: np.ndarray, proposed: np.ndarray, effective: Callable[[np.ndarray], float]) -> tuple[float, float]:
    """The log of the integral and its standard error, from log ratios at the target's draws and at the proposal's.

    `effective` gives the effective sample size of the mean of a series over the target's draws.
    """
    centre = float(np.median(own))
    own, proposed = own - centre, proposed - centre
    odds = math.log(effective(special.expit(-own)) / proposed.size)

    def overlaps(log: float) -> tuple[np.ndarray, np.ndarray]:
        """The logs of the bridge over the target, at its draws, and over the proposal, at its own."""
        return special.log_expit(log - own - odds) + odds, special.log_expit(proposed + odds - log)

    def imbalance(log: float) -> float:
        first, second = (special.logsumexp(x) - math.log(x.size) for x in overlaps(log))
        return float(first - second)

    finite = np.concatenate([own.ravel(), proposed[np.isfinite(proposed)]])
    if finite.size == own.size:
        return math.nan, math.inf
    margin = abs(odds) + 2 * math.log(finite.size + proposed.size)
    log = optimize.brentq(imbalance, finite.min() - margin, finite.max() + margin, maxiter=2000)
    first, second = (np.exp(x - x.max()) for x in overlaps(log))
    variance = first.var() / first.mean() ** 2 / effective(first) + second.var() / second.mean() ** 2 / second.size
    return centre + log, math.sqrt(variance)
