"""The statistics that a summary-only run keeps in place of its draws."""

from __future__ import annotations

import numpy as np

from jaxgibbs.results.statistics import LEAST_DRAWS, QUANTILES, statistics

__all__ = ["LEAST_DRAWS", "STATISTICS", "WORKING_COPIES", "summarise"]

STATISTICS = ("mean", "sd", *QUANTILES, "ess_bulk", "r_hat")
WORKING_COPIES = 12  # of the draws, that `summarise` may hold at once on a device


def summarise(draws: np.ndarray) -> np.ndarray:
    """(..., chain, draw, cell) -> (..., statistic, cell), in NumPy or in JAX. On a CPU, NumPy is far faster."""
    return statistics(draws, STATISTICS)
