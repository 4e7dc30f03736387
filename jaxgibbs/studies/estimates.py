"""Fits the replicates of a study as one batch, and keeps of each node what the study's table needs."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgibbs.compiled.model import Compiled
from jaxgibbs.engine.settings import Settings
from jaxgibbs.optimize.api import optimize_batch
from jaxgibbs.optimize.latent_nodes import Request
from jaxgibbs.results import statistics as of_draws
from jaxgibbs.results.fit import Fit, draws_of, failures, group_names, statistics_of
from jaxgibbs.sampling import runs

COLUMNS = ("estimate", "median", "sd", "lower", "upper", "ess_bulk", "r_hat")

# Among thousands of replicates many pass the limits for a single fit by chance, so these are wider.
RHAT, ESS, DIVERGENT = 1.05, 100, 0.01

_STORED_LEVEL = 0.95  # of the interval that a summary-only run keeps


@dataclass(frozen=True)
class Estimates:
    """`values` has, by variable, an array with the axes (data set, *shape, column). `failures` count from 0."""

    values: dict[str, np.ndarray]
    unconverged: np.ndarray
    failures: dict[int, str]


def by_sampling(
    model: Compiled, data: Any, names: Sequence[str], level: float, settings: Settings, inits: Any
) -> Estimates:
    """The estimate is the posterior mean, and the interval is the central one."""
    settings = dataclasses.replace(settings, summary_only=level == _STORED_LEVEL)
    fit, values = runs.sample_batch(model, data, settings, names, inits, False), {}
    if settings.summary_only:
        stored = fit["posterior_summary"]["statistic"].values.tolist()
        wanted = [stored.index(name) for name in ("mean", "median", "sd", "q2.5", "q97.5", "ess_bulk", "r_hat")]
        for own in statistics_of(fit):
            values[own.name] = np.moveaxis(own.values[0, wanted], 0, -1).reshape(-1, *own.shape, len(COLUMNS))
    for own in () if settings.summary_only else draws_of(fit):
        table = of_draws.statistics(np.moveaxis(own.values, 2, 0), ("mean", "median", "sd", "ess_bulk", "r_hat"))
        ends = np.quantile(own.values, [(1 - level) / 2, (1 + level) / 2], axis=(0, 1))
        table = np.concatenate([table[:, :3], ends.swapaxes(0, 1), table[:, 3:]], axis=1)
        values[own.name] = table.swapaxes(1, 2).reshape(-1, *own.shape, len(COLUMNS))
    poor = [((x[..., -1] > RHAT) | (x[..., -2] < ESS)).reshape(len(x), -1).any(axis=1) for x in values.values()]
    unconverged = np.any(poor, axis=0) | (_divergent_share(fit) > DIVERGENT)
    return Estimates(values, unconverged, {number - 1: text for number, text in failures(fit).items()})


def _divergent_share(fit: Fit) -> np.ndarray:
    for group in {"sample_stats", "sample_stats_summary"}.intersection(group_names(fit)):
        if (x := fit[group].data_vars.get("diverging")) is not None:
            return np.asarray(x.sel(statistic="mean") if "statistic" in x.dims else x.mean(["chain", "draw"]))
    return np.zeros(1)


def by_optimizing(
    model: Compiled, data: Any, names: Sequence[str] | None, level: float, request: Request, inits: Any
) -> Estimates:
    """The interval is Wald's: the estimate, plus or minus a normal quantile times its standard error."""
    best = optimize_batch(model, data, request, None, inits, names, 0)
    z = statistics.NormalDist().inv_cdf((1 + level) / 2)
    errors: Mapping[str, np.ndarray] = best.standard_errors
    values = {
        name: np.stack(
            [x, x, errors[name], x - z * errors[name], x + z * errors[name], x * np.nan, x * np.nan], axis=-1
        )
        for name, x in best.values.items()
    }
    failed = {int(k): best.message[k] for k in np.flatnonzero(best.status == "invalid")}
    return Estimates(values, ~best.converged, failed)
