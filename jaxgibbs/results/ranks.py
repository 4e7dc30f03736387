"""Rank-normalised R-hat and ESS (Vehtari, Gelman, Simpson, Carpenter and Bürkner 2021) of many series at once.

ArviZ loops over series in Python and takes longer to import than a small model takes to sample. The tests hold these
to its values. Arrays have the axes (series, chain, draw).
"""

from __future__ import annotations

import functools

import numpy as np


def halves(series: np.ndarray) -> np.ndarray:
    """Each half of a chain as a chain of its own."""
    half = series.shape[2] // 2
    return np.concatenate([series[:, :, :half], series[:, :, -half:]], axis=1)


@functools.lru_cache(maxsize=1)
def _score_table(size: int) -> np.ndarray:
    """Blom's scores by twice the rank from 0, as ties share the mean of their ranks."""
    from scipy.special import ndtri

    return ndtri((np.arange(2 * size - 1) / 2 + 1 - 3 / 8) / (size + 1 / 4))


def normal_scores(series: np.ndarray) -> np.ndarray:
    size = series[0].size
    order = np.argsort(series.reshape(-1, size))
    order += size * np.arange(len(series))[:, None]
    ordered = series.ravel()[order]
    begins = np.ones(order.shape, bool)
    np.not_equal(ordered[:, 1:], ordered[:, :-1], out=begins[:, 1:])
    scores = np.empty(series.size)
    if begins.all():
        scores[order] = _score_table(size)[::2]
    else:
        first = np.flatnonzero(begins)
        lengths = np.diff(first, append=begins.size)
        scores[order.ravel()] = np.repeat(_score_table(size)[2 * (first % size) + lengths - 1], lengths)
    return scores.reshape(series.shape)


def _variance_ratio(series: np.ndarray) -> np.ndarray:
    within = (series - series[:, :, :1]).var(axis=2, ddof=1).mean(axis=1)  # exactly 0 for chains that never move
    between = (series - series[:, :1, :1]).mean(axis=2).var(axis=1, ddof=1)
    return np.sqrt(1 - 1 / series.shape[2] + between / within)


def r_hat(split: np.ndarray, scores: np.ndarray, median: np.ndarray) -> np.ndarray:
    """The worse of location and spread, from split chains, their normal scores and each series' median."""
    return np.fmax(_variance_ratio(scores), _variance_ratio(normal_scores(np.abs(split - median[:, None, None]))))


def ess(series: np.ndarray) -> np.ndarray:
    """Geyer's initial monotone sequence, on autocorrelations pooled over chains. NaN for a constant."""
    from scipy import fft

    count, chains, length = series.shape
    means, padded = series.mean(axis=2, keepdims=True), fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(series - means, padded)
    covariance = fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=1), padded)[:, :length] / length
    total = covariance[:, :1] + means.var(axis=1, ddof=1)
    correlation = 1 - (covariance[:, :1] * length / (length - 1) - covariance) / total
    correlation[:, 0] = 1
    pairs = correlation[:, : 2 * max(1, (length - 1) // 2)].reshape(count, -1, 2).sum(axis=2)
    kept = np.logical_and.accumulate(pairs > 0, axis=1)
    kept[:, -1] = False
    # Half of the first pair left out steadies the estimate for antithetic chains.
    extra = np.maximum(correlation[np.arange(count), 2 * kept.sum(axis=1)], 0)
    time = 2 * np.where(kept, np.minimum.accumulate(pairs, axis=1), 0).sum(axis=1) - 1 + extra
    return np.where(total[:, 0] > 0, chains * length / np.maximum(time, 1 / np.log10(chains * length)), np.nan)
