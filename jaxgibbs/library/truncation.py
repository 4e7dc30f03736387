"""The mass of an interval, and draws from it, for any distribution with a `log_cdf`.

The interval is lower < X <= upper. A bound may be None, or infinite in some elements.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxgibbs.library.records import Array, Distribution
from jaxgibbs.library.tails import both_tails, invert
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.numerics.special import log_between


def log_mass(
    xp: Any, distribution: Distribution, lower: Array | None, upper: Array | None, *parameters: Array
) -> Array:
    """log P(lower < X <= upper); -inf if the interval is empty."""
    if lower is None and upper is None:
        return xp.zeros_like(distribution.start(xp, *parameters)[0])
    if lower is None:
        return both_tails(xp, distribution, upper, *parameters)[0]
    if upper is None:
        return both_tails(xp, distribution, lower, *parameters)[1]
    return log_between(xp, *(both_tails(xp, distribution, bound, *parameters) for bound in (lower, upper)))


def draw_between(
    xp: Any,
    noise: RandomStream,
    distribution: Distribution,
    lower: Array | None,
    upper: Array | None,
    *parameters: Array,
) -> Array:
    """A draw by inversion, in logarithms so that it holds far in either tail; NaN if the interval has no mass."""
    left = (-np.inf, 0.0) if lower is None else both_tails(xp, distribution, lower, *parameters)
    right = (0.0, -np.inf) if upper is None else both_tails(xp, distribution, upper, *parameters)
    mass = log_between(xp, left, right)
    u = noise.uniform(np.broadcast_shapes(mass.shape, xp.shape(distribution.start(xp, *parameters)[0])))
    log_p, log_q = xp.logaddexp(left[0], xp.log(u) + mass), xp.logaddexp(right[1], xp.log1p(-u) + mass)
    x = invert(xp, distribution, log_p, log_q, *parameters)
    lower = xp.asarray(-np.inf if lower is None else lower, x.dtype)
    upper = xp.asarray(np.inf if upper is None else upper, x.dtype)
    if distribution.values.whole:
        return xp.where(mass > -np.inf, xp.clip(x, xp.floor(lower + 1e-7) + 1, xp.floor(upper + 1e-7)), np.nan)
    # The mass of a very narrow interval rounds to 0, yet it has points to offer.
    possible = (lower < upper) & (left[1] > -np.inf) & (right[0] > -np.inf)
    info = np.finfo(x.dtype)
    inside = xp.where(xp.isinf(lower), lower, lower + xp.maximum(xp.abs(lower) * float(info.eps), float(info.tiny)))
    return xp.where(possible, xp.clip(x, inside, upper), np.nan)
