"""What a run returns: the results of all its samplers, in the order of the batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from jaxgibbs.engine.sampler import Failures, Job
from jaxgibbs.engine.saved import failures_to_json
from jaxgibbs.engine.settings import Settings
from jaxgibbs.engine.snapshot import Snapshot
from jaxgibbs.engine.statistics import STATISTICS
from jaxgibbs.engine.store import OF_THE_PLAN, Store
from jaxgibbs.errors import SamplingError

Stopped = Literal["complete", "interrupted", "ess_reached", "cap_reached"]


@dataclass(frozen=True, eq=False)
class Result:
    """An interrupted run has the draws that all chains reached, which may be none.

    A batch that is interrupted while its data sets stand at different sweeps lists the unfinished ones as failures.
    """

    arrays: dict[str, np.ndarray]  # (chain, draw, data set, *shape); empty in summary-only mode
    summary: dict[str, dict[str, np.ndarray]]  # by name and statistic, (data set, *shape); only in summary-only mode
    failures: Failures  # by number; their results are NaN
    stopped: Stopped
    snapshot: Snapshot | None  # None in summary-only mode, and for such a batch
    draws: int  # per chain
    notices: Sequence[str] = ()  # what the user should know of how it ran


def collect(
    job: Job,
    stores: Sequence[Store],
    settings: Settings,
    identity: Mapping[str, Any],
    stopped: Stopped,
    notices: Sequence[str],
) -> Result:
    """It empties the stores."""
    first, reached = stores[0], np.concatenate([store.sweeps for store in stores])
    sweeps = int(reached.max())
    level = bool((reached == sweeps).all()) and not settings.summary_only
    # Once `until_ess` extends a batch, every data set has at least the draws of the round before.
    draws = first.drawn(int(reached.min()) if first.target > settings.draws else sweeps)
    needed = first.target if settings.summary_only else max(draws, 1)
    unfinished = SamplingError("the run was interrupted before this data set was finished")
    failures = dict(job.rejected)
    for store in stores:
        numbers = store.sampler.numbers.tolist()
        for begin, end in () if level else store.blocks():
            if store.drawn(int(store.sweeps[begin])) < needed:
                failures |= dict.fromkeys(numbers[begin:end], unfinished)
        failures |= {numbers[row]: error for row, error in store.failures.items()}
    failures = dict(sorted(failures.items()))

    names = list(dict.fromkeys(name for store in stores for name in store.shapes))
    if settings.summary_only:
        tables = {name: _joined(name, [(s, s.summary.pop(name, None)) for s in stores], job.datasets) for name in names}
        summary = {name: dict(zip(STATISTICS, np.moveaxis(x, 1, 0), strict=True)) for name, x in tables.items()}
        return Result({}, summary, failures, stopped, None, first.target, notices)
    arrays = {}
    for name in names:
        array = _joined(name, [(store, store.draws.pop(name, None)) for store in stores], job.datasets)[:, :, :draws]
        array[list(failures)] = np.nan
        arrays[name] = np.moveaxis(array, 0, 2)
    snapshot = None
    if level:
        burn_in = settings.unkept + draws * settings.thin
        metadata = {**identity, "sweeps": sweeps, "burn_in": burn_in, "failures": failures_to_json(failures)}
        snapshot = Snapshot([store.saved(*block) for store in stores for block in store.blocks()], metadata)
    return Result(arrays, {}, failures, stopped, snapshot, draws, notices)


def _joined(name: str, flat: Sequence[tuple[Store, np.ndarray | None]], datasets: int) -> np.ndarray:
    """One result of all data sets, with its cells in their shape. Those that a data set lacks are NaN."""
    parts = [(s.sampler.numbers, x.reshape(x.shape[:-1] + s.shapes[name])) for s, x in flat if x is not None]
    return padded(parts, datasets, 0 if name.startswith(OF_THE_PLAN) else np.nan)


def padded(parts: Sequence[tuple[np.ndarray, np.ndarray]], datasets: int, filler: float) -> np.ndarray:
    """One array from those of some data sets, each given after their numbers. It is as large as the largest."""
    if len(parts[0][0]) == datasets:
        return parts[0][1]
    shape = np.max([x.shape[1:] for _, x in parts], axis=0)
    whole = np.full((datasets, *shape), filler, parts[0][1].dtype)
    for numbers, x in parts:
        corner: list[np.ndarray | slice] = [numbers, *(slice(extent) for extent in x.shape[1:])]
        whole[tuple(corner)] = x
    return whole
