"""The table of posterior summaries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxgibbs.backend.machine import cores
from jaxgibbs.results.fit import SUMMARY, Draws, Fit, draws_of, group_names, statistics_of
from jaxgibbs.results.observed import observed_cells
from jaxgibbs.results.statistics import statistics_of_each

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("mean", "sd", "median", "2.5%", "97.5%", "mcse", "ess_bulk", "ess_tail", "r_hat")
STORED_COLUMNS = ("mean", "sd", "median", "2.5%", "25%", "75%", "97.5%", "mcse", "ess_bulk", "r_hat")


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
        columns, parts = COLUMNS, list(_computed([own for own in draws_of(fit, variables, group) if own.values.size]))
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
    """A table as from `_computed`, of the statistics that a summary-only run kept."""
    kept = dict(zip(names, statistics.values[0], strict=True))
    kept |= {f"{name[1:]}%": x for name, x in kept.items() if name.startswith("q")}
    kept["mcse"] = kept["sd"] / np.sqrt(kept["ess_bulk"])
    return np.stack([*(kept[name] for name in STORED_COLUMNS), ~np.isnan(kept["median"])], axis=-1, dtype=np.float64)


def _computed(variables: Sequence[Draws]) -> Iterator[tuple[Draws, np.ndarray]]:
    """Each variable with its table (data set, cell, column), whose extra last column is 0 for holes."""
    names = [f"q{column[:-1]}" if column.endswith("%") else column for column in COLUMNS]
    tables = statistics_of_each([np.moveaxis(draws.values, 2, 0) for draws in variables], names, cores())
    for draws, table in zip(variables, tables, strict=True):
        if len(draws.values) == 1:
            table[:, :, names.index("r_hat")] = np.nan
        present = ~np.isnan(table[:, :, 0])
        if not present.all():
            present = ~np.isnan(np.fmax.reduce(draws.values, axis=(0, 1)))
        yield draws, np.dstack([table, present])
