"""A mixture of multivariate t distributions as a proposal, and its fit to a density by importance sampling."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

Array = Any  # of NumPy or of JAX
LogDensity = Callable[[np.ndarray], np.ndarray]  # of points on the last axis; minus infinity where there is none

_FREEDOM = 4  # degrees, for which a chi-square is a sum of two exponentials
_EVEN = 0.15  # of the weight, which all components share alike, since a mass may be underestimated
_ROUNDS = 4
_FAR = 12  # in a component's own scale
_INERTIA = 4  # draws for each coordinate that a component's old shape counts as


class Mixture(NamedTuple):
    """Component k is `centres[k] + roots[k] @ t`, with a standard multivariate t. `whiteners` invert the roots."""

    weights: Array
    centres: Array
    roots: Array
    whiteners: Array
    log_volumes: Array

    @staticmethod
    def of(weights: np.ndarray, centres: np.ndarray, roots: np.ndarray) -> Mixture:
        return Mixture(weights / weights.sum(), centres, roots, np.linalg.inv(roots), np.linalg.slogdet(roots)[1])

    def draw(self, xp: Any, uniform: Array, normal: Array) -> Array:
        """From three uniform draws and a standard normal vector for each point."""
        chosen = xp.sum(uniform[:, :1] > xp.cumsum(self.weights)[:-1], axis=1)
        stretch = xp.sqrt(-0.5 * _FREEDOM / xp.log(uniform[:, 1:2] * uniform[:, 2:]))
        return self.centres[chosen] + stretch * xp.sum(self.roots[chosen] * normal[:, None], axis=-1)

    def whitened(self, xp: Any, x: Array) -> Array:
        """With the axes (point, component, coordinate)."""
        return xp.sum(self.whiteners * (x[:, None] - self.centres)[:, :, None], axis=-1)

    def log_terms(self, xp: Any, white: Array) -> Array:
        """Of each component with its weight, up to a constant, at `whitened` points."""
        falls = 0.5 * (_FREEDOM + white.shape[-1]) * xp.log1p(xp.sum(white * white, axis=-1) / _FREEDOM)
        return xp.log(self.weights) - self.log_volumes - falls


class Fitted(NamedTuple):
    mixture: Mixture
    masses: np.ndarray  # the share of the density that each component accounts for
    efficiency: float  # effective draws for each proposal
    stray: float  # the share of the density that lies far from all components but the last
    invalid: float  # the share of the proposals near the mass that have no density


def fit(log_density: LogDensity, mixture: Mixture, draws: int, rng: np.random.Generator) -> Fitted:
    """Population Monte Carlo: steps of EM on weighted draws. The last component stays as it is."""
    count, size = mixture.centres.shape
    for _ in range(_ROUNDS):
        x = mixture.draw(np, rng.uniform(size=(draws, 3)), rng.normal(size=(draws, size)))
        white, heights = mixture.whitened(np, x), log_density(x)
        terms = mixture.log_terms(np, white)
        if not np.isfinite(heights).any():
            return Fitted(mixture, mixture.weights, 0.0, 0.0, 1.0)
        weights = scipy.special.softmax(heights - scipy.special.logsumexp(terms, axis=1))
        shares = weights[:, None] * scipy.special.softmax(terms, axis=1)
        masses = shares.sum(axis=0)
        own = np.nan_to_num(shares / masses)
        effective = np.nan_to_num(1 / np.sum(own * own, axis=0), posinf=0.0) * (np.arange(count) < count - 1)
        gain = effective / (effective + _INERTIA * size) * (masses * draws > 1)
        pulls = own * (_FREEDOM + size) / (_FREEDOM + np.sum(white * white, axis=-1))
        shift = gain[:, None] * np.nan_to_num(np.einsum("nk,nki->ki", pulls, white) / pulls.sum(axis=0)[:, None])
        scatter = np.einsum("nki,nkj->kij", pulls[..., None] * (white - shift), white - shift)
        stretch = np.linalg.cholesky(np.eye(size) + gain[:, None, None] * (scatter - np.eye(size)))
        centres = mixture.centres + np.einsum("kij,kj->ki", mixture.roots, shift)
        mixture = Mixture.of((1 - _EVEN) * masses + _EVEN / count, centres, mixture.roots @ stretch)
    nearest = terms.argmax(axis=1)
    invalid = np.bincount(nearest, heights == -np.inf, count) / np.maximum(np.bincount(nearest, minlength=count), 1)
    stray = weights @ (np.linalg.norm(white[:, :-1], axis=-1).min(axis=1) > _FAR)
    return Fitted(mixture, masses, 1 / (draws * float(weights @ weights)), float(stray), float(masses @ invalid))
