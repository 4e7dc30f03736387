"""R-hat and the effective sample size (ESS) of many series at once, in NumPy or JAX.

Both compare the variance within chains with that of all draws. Arrays have the axes (series, chain, draw).
"""

from __future__ import annotations

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np

_LAGS = (8, 16, 48)  # tried in turn on the host. A Fourier transform, which gives all lags, costs as much as 50


def namespace(x: np.ndarray) -> ModuleType:
    """`numpy` or `jax.numpy`, whichever the array belongs to."""
    return x.__array_namespace__()


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Along the last axis. On a GPU a matrix product would round float32 to 10 bits."""
    return np.vecdot(a, b) if isinstance(a, np.ndarray) else (a * b).sum(axis=-1)


class Variances(NamedTuple):
    """Series as deviations from their chains' means. A variance is exactly 0 where the draws are all equal."""

    deviations: np.ndarray
    within: np.ndarray  # the mean of the chains' variances
    between: np.ndarray  # the variance of their means

    @staticmethod
    def of(series: np.ndarray) -> Variances:
        _, chains, length = series.shape
        first = series[:, :, :1]
        deviations = series - first
        shifts = deviations.sum(axis=2, keepdims=True) / length
        deviations -= shifts
        means = (first - first[:, :1] + shifts)[:, :, 0]
        means -= means.sum(axis=1, keepdims=True) / chains
        within = dot(deviations, deviations).sum(axis=1) / (chains * (length - 1))
        return Variances(deviations, within, dot(means, means) / (chains - 1))

    def r_hat(self) -> np.ndarray:
        """Infinite for chains that are stuck at different values, and NaN for a constant."""
        return (1 - 1 / self.deviations.shape[2] + self.between / self.within) ** 0.5

    def ess(self) -> np.ndarray:
        """From autocorrelations pooled over the chains. A constant counts in full."""
        xp, (_, chains, length) = namespace(self.deviations), self.deviations.shape
        time = self._time_by_lags() if xp is np else self._time(_all_products(self.deviations))[0]
        size = chains * length
        return xp.where(self.within + self.between == 0, size, size / xp.maximum(time, 1 / math.log10(size)))

    def _time(self, products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The autocorrelation time by Geyer's initial monotone sequence, and whether that goes on past the lags given.

        `products` are the sums of products of deviations, with the axes (series, lag).
        """
        xp, (_, chains, length) = namespace(products), self.deviations.shape
        within = self.within[:, None]
        total = within * (1 - 1 / length) + self.between[:, None]
        correlation = 1 - (within - products / (chains * length)) / total
        count = min(max(1, (length - 1) // 2), products.shape[1] // 2)
        index = xp.arange(count)
        even = xp.where(index == 0, 1, correlation[:, : 2 * count : 2])
        pairs = even + correlation[:, 1 : 2 * count : 2]
        least = _running_minimum(pairs)
        end = (least[:, :-1] > 0).sum(axis=1, keepdims=True)
        # Half of the first pair left out steadies the estimate for antithetic chains.
        extra = xp.where((index == end) & ((even > 0) | (pairs >= 0)), even, 0)
        return xp.where(index < end, 2 * least, extra).sum(axis=1) - 1, least[:, -1] > 0

    def _time_by_lags(self) -> np.ndarray:
        """Most sequences end within a few lags, so further lags are computed only for those that do not."""
        count, _, length = self.deviations.shape
        time, rows, left, products = np.empty(count), np.arange(count), self, np.empty((count, 0))
        for lags in (lags for lags in _LAGS if lags < length):
            x = left.deviations
            more = [np.vecdot(x[:, :, k:], x[:, :, : length - k]) for k in range(products.shape[1], lags)]
            products = np.concatenate([products, np.array(more).sum(axis=2).T], axis=1)
            time[rows], going = left._time(products)
            if not going.any():
                return time
            if not going.all():
                rows, products, left = rows[going], products[going], Variances(*(own[going] for own in left))
        time[rows] = left._time(_all_products(left.deviations))[0]
        return time


def _all_products(deviations: np.ndarray) -> np.ndarray:
    """At every lag, summed over the chains. Zeros keep the ends of a chain from meeting."""
    xp, length = namespace(deviations), deviations.shape[2]
    padded = min(odd << (-(-2 * length // odd) - 1).bit_length() for odd in (1, 3, 5))
    spectrum = xp.fft.rfft(deviations, padded)
    return xp.fft.irfft((spectrum.real**2 + spectrum.imag**2).sum(axis=1), padded)[:, :length]


def _running_minimum(x: np.ndarray) -> np.ndarray:
    if isinstance(x, np.ndarray):
        return np.minimum.accumulate(x, axis=1)
    import jax

    return jax.lax.cummin(x, axis=1)  # `jnp.minimum.accumulate` is a sequential loop
