"""Summaries of many series at once, in NumPy.

R-hat and ESS are the rank-normalised ones of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021).
"""

from __future__ import annotations

import functools

import numpy as np

QUANTILES = {"q2.5": 0.025, "q25": 0.25, "median": 0.5, "q75": 0.75, "q97.5": 0.975}
STATISTICS = ("mean", "sd", *QUANTILES, "ess_bulk", "r_hat")
LEAST_DRAWS = 4  # per chain, for ESS and R-hat

_PIECE = 2**16  # values at a time, so that the temporaries stay in cache


def summarise(draws: np.ndarray) -> np.ndarray:
    """(data set, chain, draw, cell) -> (data set, statistic, cell). ESS and R-hat are NaN for a constant cell."""
    datasets, chains, length, cells = draws.shape
    table = np.empty((datasets * cells, len(STATISTICS)))
    step = max(1, _PIECE // (chains * length))
    with np.errstate(all="ignore"):
        for first in range(0, len(table), step):
            dataset, cell = np.divmod(np.arange(first, min(first + step, len(table))), cells)
            table[first : first + step] = _statistics(np.ascontiguousarray(draws[dataset, :, :, cell], np.float64))
    return table.reshape(datasets, cells, len(STATISTICS)).swapaxes(1, 2)


def _statistics(series: np.ndarray) -> np.ndarray:
    """(series, chain, draw) -> (series, statistic)."""
    flat = series.reshape(len(series), -1)
    size = flat.shape[1]
    table = np.full((len(series), len(STATISTICS)), np.nan)
    ordered = np.sort(flat)
    table[:, 0] = flat.mean(1)
    table[:, 1] = np.sqrt(np.square(flat - table[:, :1]).sum(1) / (size - 1))
    below, fraction = np.divmod(np.array(list(QUANTILES.values())) * (size - 1), 1)
    low, high = ordered[:, below.astype(int)], ordered[:, np.minimum(below.astype(int) + 1, size - 1)]
    table[:, 2:-2] = np.where((low == high) | (fraction == 0), low, low + fraction * (high - low))
    table[np.isnan(ordered[:, -1])] = np.nan
    varying = ordered[:, 0] < ordered[:, -1]
    if series.shape[2] >= LEAST_DRAWS and varying.any():
        half, moving = series.shape[2] // 2, series[varying]
        split = np.concatenate([moving[:, :, :half], moving[:, :, -half:]], 1)
        scores = _normal_scores(split)
        folded = _normal_scores(np.abs(split - table[varying, STATISTICS.index("median"), None, None]))
        table[varying, -2] = _ess(scores)
        table[varying, -1] = np.fmax(_r_hat(scores), _r_hat(folded))
    return table


@functools.lru_cache(maxsize=1)
def _score_table(size: int) -> np.ndarray:
    """By twice the rank from 0, as ties share the mean of their ranks."""
    from scipy.special import ndtri

    return ndtri((np.arange(2 * size - 1) / 2 + 1 - 3 / 8) / (size + 1 / 4))


def _normal_scores(series: np.ndarray) -> np.ndarray:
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


def _r_hat(series: np.ndarray) -> np.ndarray:
    length = series.shape[2]
    return np.sqrt((length - 1) / length + series.mean(2).var(1, ddof=1) / series.var(2, ddof=1).mean(1))


def _ess(series: np.ndarray) -> np.ndarray:
    """Sums autocorrelations over Geyer's initial monotone sequence."""
    from scipy import fft

    count, chains, length = series.shape
    means = series.mean(2, keepdims=True)
    padded = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft((series - means).astype(np.float32), padded)
    covariance = fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(1), padded)[:, :length] / length
    within = covariance[:, :1] * length / (length - 1)
    correlation = 1 - (within - covariance) / (covariance[:, :1] + means.var(1, ddof=1))
    correlation[:, 0] = 1
    pairs = correlation[:, : 2 * max(1, (length - 1) // 2)].reshape(count, -1, 2).sum(2)
    positive = np.logical_and.accumulate(pairs > 0, 1)
    positive[:, -1] = False
    # Half of the first pair left out steadies the estimate for antithetic chains.
    extra = np.maximum(correlation[np.arange(count), 2 * positive.sum(1)], 0)
    time = 2 * (np.minimum.accumulate(pairs, 1) * positive).sum(1) - 1 + extra
    return chains * length / np.maximum(time, 1 / np.log10(chains * length))
