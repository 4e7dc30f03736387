"""Diagnostics over many cells at once, for the check that follows every run.

ArviZ loops over cells in Python and takes longer to import than a small model takes to sample. The tests hold
`rank_diagnostics` to its values. Arrays have the axes (chain, draw, cell).
"""

from __future__ import annotations

import functools
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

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
    """Rank-normalised split R-hat, and the lesser of the bulk and tail ESS (Vehtari et al. 2021)."""
    half = values.shape[1] // 2
    cells = np.moveaxis(values, 2, 0)
    split = np.concatenate([cells[:, :, :half], cells[:, :, -half:]], axis=1)
    with np.errstate(all="ignore"):
        scores = _normal_scores(split)
        folded = _normal_scores(np.abs(split - np.median(split, axis=(1, 2), keepdims=True)))
        low, high = np.quantile(cells, [0.05, 0.95], axis=(1, 2), keepdims=True)
        ess = np.fmin(_ess(scores), np.fmin(_ess(1.0 * (split <= low)), _ess(1.0 * (split <= high))))
        return np.fmax(_rhat(scores), _rhat(folded)), ess


def _normal_scores(split: np.ndarray) -> np.ndarray:
    flat = split.reshape(len(split), -1)
    count = flat.shape[1]
    order = np.argsort(flat, axis=1)
    ordered = np.take_along_axis(flat, order, axis=1)
    # Ties share the mean of their first and last places, so twice a rank is a whole number.
    edges = np.ones((len(flat), count + 1), bool)
    edges[:, 1:-1] = ordered[:, 1:] != ordered[:, :-1]
    places = np.arange(count)
    first = np.maximum.accumulate(np.where(edges[:, :-1], places, 0), axis=1)
    last = np.minimum.accumulate(np.where(edges[:, 1:], places, count)[:, ::-1], axis=1)[:, ::-1]
    scores = np.empty(flat.shape)
    np.put_along_axis(scores, order, _score_table(count)[first + last], axis=1)
    return scores.reshape(split.shape)


@functools.lru_cache(maxsize=1)
def _score_table(count: int) -> np.ndarray:
    """Blom's normal score of each whole and half rank."""
    shares = (np.arange(count) / 2 + 5 / 8) / (count + 1 / 4)
    lower = np.fromiter(map(NormalDist().inv_cdf, shares.tolist()), np.float64, count)
    return np.concatenate([lower, -lower[-2::-1]])


def _rhat(split: np.ndarray) -> np.ndarray:
    within = (split - split[:, :, :1]).var(axis=2, ddof=1).mean(axis=1)  # exactly 0 for chains that never move
    between = (split - split[:, :1, :1]).mean(axis=2).var(axis=1, ddof=1)
    return np.sqrt(1 - 1 / split.shape[2] + between / within)


def _ess(split: np.ndarray) -> np.ndarray:
    """Geyer's initial monotone sequence, on autocorrelations pooled over chains. NaN for a constant."""
    _, chains, length = split.shape
    means = split.mean(axis=2)
    size = 1 << (2 * length - 1).bit_length()
    spectrum = np.fft.rfft(split - means[:, :, None], size)
    covariance = np.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=1), size)[:, :length] / length
    total = covariance[:, :1] + means.var(axis=1, ddof=1)[:, None]
    rho = 1 - (covariance[:, :1] * length / (length - 1) - covariance) / total
    rho[:, 0] = 1
    count = max(1, (length - 1) // 2)
    even = rho[:, : 2 * count : 2]
    pairs = even + rho[:, 1 : 2 * count : 2]
    kept = np.logical_and.accumulate(pairs > 0, axis=1)
    kept[:, -1] = False
    following = np.take_along_axis(even, kept.sum(axis=1, keepdims=True), axis=1)[:, 0]
    time = 2 * np.where(kept, np.minimum.accumulate(pairs, axis=1), 0).sum(axis=1) - 1 + np.maximum(following, 0)
    return np.where(total[:, 0] > 0, chains * length / np.maximum(time, 1 / np.log10(chains * length)), np.nan)
