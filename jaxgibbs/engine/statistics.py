"""Summaries of many series at once, in NumPy."""

from __future__ import annotations

import numpy as np

from jaxgibbs.results import ranks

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
        split = ranks.halves(series[varying])
        scores = ranks.normal_scores(split)
        table[varying, -2] = ranks.ess(scores.astype(np.float32))
        table[varying, -1] = ranks.r_hat(split, scores, table[varying, STATISTICS.index("median")])
    return table
