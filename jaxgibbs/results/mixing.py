"""Diagnostics over many cells at once, for the check that follows every run. Axes are (chain, draw, cell)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxgibbs.results.statistics import statistics

_PROBES = 63  # draws from which a cell's quantiles are guessed
_BATCHES = 32  # over all chains, for the batch-means ESS


class Screen(NamedTuple):
    """Rough diagnostics per cell. Constant cells and holes have R-hat 1 and an infinite ESS."""

    rhat: np.ndarray
    ess: np.ndarray
    drift: np.ndarray  # t statistic of the change from the first half of a chain to the second, over chains
    varies: np.ndarray
    broken: np.ndarray  # some draw is infinite, or some but not all are NaN


def screen(values: np.ndarray, superchains: int = 0) -> Screen:
    """Diagnostics of two indicators: above the median, and in the tails.

    Like ranks they are immune to heavy tails, but they need no sort and one byte a draw. With `superchains`,
    R-hat is nested (Margossian et al. 2024) over that many groups of consecutive chains.
    """
    chains, length, _ = values.shape
    picks = np.linspace(0, chains * length - 1, _PROBES).astype(int)
    probes = np.sort(values[picks // length, picks % length], axis=0)
    low, middle, high = probes[_PROBES // 8], probes[_PROBES // 2], probes[-1 - _PROBES // 8]
    with np.errstate(all="ignore"):
        # A discrete cell whose median is its top value has no draws above it.
        above = values > np.where(middle == probes[-1], np.nextafter(middle, -np.inf), middle)
        tails = values < low
        tails |= values > high
        varies = (probes[0] < probes[-1]) | tails.any(axis=(0, 1))
        broken = ~np.isfinite(values.sum(axis=(0, 1)))
        if broken.any():
            odd = values[:, :, broken]
            broken[broken] = ~np.isfinite(odd).all(axis=(0, 1)) & ~np.isnan(odd).all(axis=(0, 1))
        first, second = _indicator(above, superchains), _indicator(tails, superchains)
    rhat, ess, drift = np.fmax(first[0], second[0]), np.fmin(first[1], second[1]), np.fmax(first[2], second[2])
    return Screen(np.fmax(rhat, 1), np.fmin(ess, np.inf), np.fmax(drift, 0), varies & ~broken, broken)


def _indicator(flags: np.ndarray, superchains: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    chains, length, cells = flags.shape
    if length < 2:
        shares = np.repeat(flags, 2, axis=1).astype(np.float64)
        per_half = size = 1
    else:
        per_half = max(1, min(_BATCHES // (2 * chains), length // 2))
        size = length // (2 * per_half)
        batches = flags[:, length - 2 * per_half * size :].view(np.uint8).reshape(chains, 2 * per_half, size, cells)
        shares = batches.sum(axis=2, dtype=np.uint16 if size < 2**16 else np.uint32) / size
    share = shares.mean(axis=(0, 1))
    variance = share * (1 - share)
    halves = shares.reshape(chains, 2, per_half, cells).mean(axis=2)
    if not superchains:
        within = (halves * (1 - halves)).mean(axis=(0, 1))
        rhat = np.sqrt(1 - 2 / length + halves.var(axis=(0, 1), ddof=1) / within)
        return rhat, 2 * per_half * chains * variance / shares.var(axis=(0, 1), ddof=1), np.zeros(cells)
    means = halves.mean(axis=1)
    groups = np.stack([group.mean(axis=0) for group in np.array_split(means, superchains)])
    rhat = np.sqrt(1 + groups.var(axis=0, ddof=1) / (groups * (1 - groups)).mean(axis=0))
    change = halves[:, 1] - halves[:, 0]
    drift = np.abs(change.mean(axis=0)) * np.sqrt(chains) / change.std(axis=0, ddof=1)
    return rhat, chains * variance / means.var(axis=0, ddof=1), drift


def rank_diagnostics(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rank-normalised split R-hat, and the lesser of the bulk and tail ESS."""
    rhat, bulk, tail = statistics(values, ("r_hat", "ess_bulk", "ess_tail"))
    return rhat, np.fmin(bulk, tail)
