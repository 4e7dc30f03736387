"""The engine's result as a fit, with the data, the chains' states and the settings beside the draws."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

import jaxgibbs
from jaxgibbs.compiled.data_groups import LEVELS, batch_levels, data_groups
from jaxgibbs.compiled.matching import RECORD, record
from jaxgibbs.compiled.model import Compiled
from jaxgibbs.engine.result import Result
from jaxgibbs.engine.settings import Settings
from jaxgibbs.engine.snapshot import Snapshot
from jaxgibbs.engine.statistics import STATISTICS
from jaxgibbs.results.fit import FAILURES, Fit, group_names, make_fit
from jaxgibbs.sampling.job import Job

STATE = "sampler_state"  # the group that holds the snapshot
_WHOLE = {"sample_stats/diverging": bool, "sample_stats/n_steps": np.int32}


def as_fit(job: Job, settings: Settings, result: Result) -> Fit:
    import pandas as pd
    import xarray as xr

    datasets = job.batch.labels if job.batch else ()
    arrays = {key: x if settings.batch else x[:, :, 0] for key, x in result.arrays.items()}
    attrs = _attributes(job.model, settings, result) | job.target(settings.chains).attributes
    attrs |= {LEVELS: batch_levels(job.batch)} if job.batch else {}
    for key in _WHOLE.keys() & arrays.keys():
        arrays[key] = np.fmax(arrays[key], 0).astype(_WHOLE[key])  # a failed data set has NaN
    for key in list(result.summary):  # one at a time, so that few are held twice
        arrays[key.replace("/", "_summary/")] = np.stack(list(result.summary.pop(key).values()))
    others = {}
    if result.failures:
        messages = np.array([str(error) for error in result.failures.values()], object)
        failed = [datasets[k] if datasets else k + 1 for k in result.failures]
        others[FAILURES] = xr.Dataset({"message": ("failed", messages)}, {"failed": pd.Index(failed)})
    if result.snapshot is not None:
        given, names = (job.batch.given, job.batch.batched) if job.batch else (job.model.data, ())
        batched = {name: (given.values[name].shape, given.levels.get(name)) for name in names}
        stored = Snapshot(result.snapshot.parts, result.snapshot.metadata | {"batched": batched}).to_arrays()
        # Its axes are its own, so that nothing takes it for draws, and a selection of chains leaves it whole.
        others[STATE] = xr.Dataset(
            {name: xr.Variable([f"{name}_{k}" for k in range(x.ndim)], x) for name, x in stored.items()}
        )
    constants, by_dataset = data_groups(job.model, job.batch)
    return make_fit(
        arrays,
        attrs,
        batch=settings.batch,
        labels=job.labels,
        constant_labels=job.groups[0].labels,
        constants=constants,
        batched=by_dataset,
        leading={"statistic": STATISTICS, "dataset": ()} if settings.summary_only else None,
        datasets=datasets,
        others=others,
    )


def snapshot_of(fit: Fit) -> Snapshot | None:
    """The chains' last states, if the fit holds them."""
    if STATE not in group_names(fit):
        return None
    return Snapshot.from_arrays({name: x.values for name, x in fit[STATE].variables.items()})


def _attributes(model: Compiled, settings: Settings, result: Result) -> dict[str, Any]:
    example = next(iter(result.arrays.values() or next(iter(result.summary.values())).values()))
    return {
        "model": model.program.source.text,
        "dialect": model.program.dialect,
        RECORD: None if settings.batch else record(model),
        "draws": result.draws,
        **{name: getattr(settings, name) for name in ("warmup", "chains", "thin", "seed", "until_ess", "max_draws")},
        "precision": example.dtype.name,
        "stopped": result.stopped,
        "inference_library": "jaxgibbs",
        "inference_library_version": jaxgibbs.__version__,
        "jax_version": jax.__version__,
        "numpy_version": np.__version__,
    }
