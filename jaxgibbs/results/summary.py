"""The table of posterior summaries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxgibbs.results.fit import Fit, draws_of

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("mean", "sd", "median", "2.5%", "97.5%", "mcse", "ess_bulk", "ess_tail", "r_hat")
_BLOCK = 2**22  # values summarised at once, which bounds the working memory


def summary(fit: Fit, variables: str | Sequence[str] | None = None, *, group: str | None = None) -> pd.DataFrame:
    """One row per node: mean, sd, median, central 95% interval, MCSE of the mean, ESS and R-hat.

    Holes are left out, and constant nodes have no diagnostics. A batch is indexed by (dataset, node).
    """
    import pandas as pd

    nodes: list[str] = []
    tables = []
    datasets = None
    for draws in draws_of(fit, variables, group):
        chains, length, sets, cells = draws.values.shape
        if not draws.values.size:
            continue
        flat = draws.values.reshape(chains, length, sets * cells)
        step = max(1, _BLOCK // (chains * length))
        rows = np.concatenate([_rows(flat[:, :, i : i + step]) for i in range(0, sets * cells, step)])
        tables.append(rows.reshape(sets, cells, -1))
        nodes += map(draws.node, range(cells))
        datasets = draws.datasets
    table = np.concatenate(tables, axis=1).reshape(-1, len(COLUMNS) + 1) if tables else np.empty((0, len(COLUMNS) + 1))
    if datasets is None:
        index = pd.Index(nodes, name="node")
    else:
        index = pd.MultiIndex.from_product([datasets, nodes], names=["dataset", "node"])
    present = table[:, -1] == 1
    return pd.DataFrame(table[present, :-1], index=index[present], columns=list(COLUMNS))


def _rows(block: np.ndarray) -> np.ndarray:
    """The columns for each cell of a (chain, draw, cell) block, and a last one that is 0 for holes."""
    from arviz_stats.base import array_stats

    values = np.ascontiguousarray(np.moveaxis(block, 2, 0), dtype=np.float64)
    cells, chains, length = values.shape
    pooled = values.reshape(cells, -1)
    rows = np.full((cells, len(COLUMNS) + 1), np.nan)
    rows[:, -1] = ~np.isnan(pooled).all(axis=1)
    constant = (pooled == pooled[:, :1]).all(axis=1)
    with np.errstate(all="ignore"):
        rows[:, 0] = pooled.mean(axis=1)
        if chains * length > 1:
            rows[:, 1] = pooled.std(axis=1, ddof=1)
        rows[:, 2:5] = np.quantile(pooled, [0.5, 0.025, 0.975], axis=1).T
        rows[constant, :5] = pooled[constant, :1]
        rows[constant, 1] = 0.0
        varies = ~constant & np.isfinite(pooled).all(axis=1)
        if length >= 4 and varies.any():
            moving = values[varies]
            # ArviZ takes a range below 1e-15 for a constant, so tiny quantities are rescaled by a power of two.
            scale = 2.0 ** np.floor(np.log2(np.abs(moving).max(axis=(1, 2))))
            moving /= scale[:, None, None]
            rows[varies, 5] = array_stats.mcse(moving) * scale
            rows[varies, 6] = array_stats.ess(moving, method="bulk")
            rows[varies, 7] = array_stats.ess(moving, method="tail", prob=(0.05, 0.95))
            if chains > 1:
                rows[varies, 8] = array_stats.rhat(moving)
    return rows
