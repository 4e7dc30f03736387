"""The directions in which thousands of coordinates follow a few *leaders*, such as the scales of a map's effects.

Among so many, the noise in plain covariances of draws hides those directions. But a coordinate's slope has no
covariance with any other coordinate (Stein's identity), and mirrors most of its own noise. So their sum has the same
covariance with a leader, and far less noise.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Responses(NamedTuple):
    """Sums over sweeps. The leaders are the first coordinates."""

    sweeps: Any
    leaders: Any
    followers: Any
    products: Any

    @staticmethod
    def start(leaders: int, size: int) -> Responses:
        return Responses(np.zeros(()), np.zeros(leaders), np.zeros(size), np.zeros((leaders, size)))

    def added(self, position: Any, gradient: Any, scale: Any) -> Responses:
        """With one more point of one chain. `scale` is about each coordinate's standard deviation."""
        leaders, followers = position[: len(self.leaders)], position + scale * scale * gradient
        terms = 1, leaders, followers, leaders[:, None] * followers
        return Responses(*(total + term for total, term in zip(self, terms, strict=True)))

    def covariances(self, xp: Any) -> Any:
        """Of each leader with every coordinate, over all chains. The sums have the leading axes (data set, chain)."""
        sweeps, leaders, followers, products = (xp.sum(x, axis=1) for x in self)
        count = xp.maximum(sweeps, 1)[:, None, None]
        found = products / count - leaders[:, :, None] * followers[:, None] / count**2
        return xp.where(xp.isfinite(found), found, 0.0)
