"""The table of posterior summaries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxgibbs.results.fit import SUMMARY, Draws, Fit, draws_of, group_names, statistics_of
from jaxgibbs.results.observed import observed_cells

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("mean", "sd", "median", "2.5%", "97.5%", "mcse", "ess_bulk", "ess_tail", "r_hat")
STORED_COLUMNS = ("mean", "sd", "median", "2.5%", "25%", "75%", "97.5%", "mcse", "ess_bulk", "r_hat")
_BLOCK = 2**22  # values summarised at once, which bounds the working memory


def summary(
    fit: Fit, variables: str | Sequence[str] | None = None, *, group: str | None = None, observed: bool = False
) -> pd.DataFrame:
    """One row per node: mean, sd, median, central 95% interval, MCSE of the mean, ESS and R-hat.

    Holes are left out, and so are the posterior's observed cells unless `observed` is set. Constant nodes have no
    diagnostics. A batch is indexed by (dataset, node), and its failed data sets have NaN. A summary-only fit has
    quartiles, and no tail ESS.
    """
    import pandas as pd

    columns: tuple[str, ...]
    if group in (None, "posterior", SUMMARY) and SUMMARY in group_names(fit):
        names = fit[SUMMARY]["statistic"].values.tolist()
        columns, parts = STORED_COLUMNS, [(own, _stored(own, names)) for own in statistics_of(fit, variables)]
    else:
        columns, parts = COLUMNS, [(own, _computed(own)) for own in draws_of(fit, variables, group) if own.values.size]
    nodes: list[str] = []
    tables, shown = [], []
    hides = not observed and group in (None, "posterior", SUMMARY) and {"posterior", SUMMARY} & set(group_names(fit))
    for draws, table in parts:
        unknown = ~observed_cells(fit, draws) if hides else np.ones(table.shape[:2], bool)
        present = np.flatnonzero((unknown & (table[:, :, -1] != 0)).any(axis=0))
        shown.append(unknown[:, present])
        nodes += [draws.node(cell) for cell in present.tolist()]
        tables.append(table[:, present, :-1])
    rows = np.concatenate(tables, axis=1).reshape(-1, len(columns)) if tables else np.empty((0, len(columns)))
    if parts and (datasets := parts[0][0].datasets) is not None:
        index = pd.MultiIndex.from_product([datasets, nodes], names=["dataset", "node"])
    else:
        index = pd.Index(nodes, name="node")
    frame = pd.DataFrame(rows, index=index, columns=list(columns), copy=False)
    return frame if all(own.all() for own in shown) else frame[np.concatenate(shown, axis=1).ravel()]


def _stored(statistics: Draws, names: list[str]) -> np.ndarray:
    """As `_computed`, from the statistics that a summary-only run kept."""
    kept = dict(zip(names, statistics.values[0], strict=True))
    kept |= {f"{name[1:]}%": x for name, x in kept.items() if name.startswith("q")}
    kept["mcse"] = kept["sd"] / np.sqrt(kept["ess_bulk"])
    return np.stack([*(kept[name] for name in STORED_COLUMNS), ~np.isnan(kept["median"])], axis=-1, dtype=np.float64)


def _computed(draws: Draws) -> np.ndarray:
    """`_rows` with the axes (data set, cell, column)."""
    chains, length, sets, cells = draws.values.shape
    flat = draws.values.reshape(chains, length, sets * cells)
    step = max(1, _BLOCK // (chains * length))
    rows = np.concatenate([_rows(flat[:, :, i : i + step]) for i in range(0, sets * cells, step)])
    return rows.reshape(sets, cells, -1)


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
