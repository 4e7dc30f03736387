"""The engine's result as a fit, with the data, the chains' states and the settings beside the draws."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

import jaxgibbs
from jaxgibbs.compiled.matching import RECORD, record
from jaxgibbs.compiled.model import Compiled
from jaxgibbs.compiler.layout import Array
from jaxgibbs.compiler.ragged import extents_name
from jaxgibbs.engine.result import Result, padded
from jaxgibbs.engine.settings import Settings
from jaxgibbs.engine.snapshot import Snapshot
from jaxgibbs.engine.statistics import STATISTICS
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Stochastic
from jaxgibbs.results.fit import FAILURES, Fit, group_names, make_fit
from jaxgibbs.results.observed import as_counts
from jaxgibbs.sampling.job import Job

STATE = "sampler_state"  # the group that holds the snapshot
_WHOLE = {"sample_stats/diverging": bool, "sample_stats/n_steps": np.int32}


def as_fit(job: Job, settings: Settings, result: Result) -> Fit:
    import pandas as pd
    import xarray as xr

    datasets = job.batch.labels if job.batch else ()
    arrays = {key: x if settings.batch else x[:, :, 0] for key, x in result.arrays.items()}
    attrs = _attributes(job.model, settings, result)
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
    constants, by_dataset = _constants(job)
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


def _constants(job: Job) -> tuple[dict[str, np.ndarray], set[str]]:
    """The groups `observed_data` and `constant_data` as `make_fit` takes them, and the keys that are batched."""
    used, batch = walk.names(job.model.program), job.batch
    holders: dict[str, list[tuple[Compiled, Array, np.ndarray]]] = {}
    for group in job.groups:
        for name, array in group.joint.arrays.items():
            if array.data is not None and name in used:
                holders.setdefault(name, []).append((group, array, array.data))
    found, batched = {}, set()
    notes = {name: batch.given.values[name] for name in batch.batched if name not in used} if batch else {}
    made = {relation.target.name for relation, _ in walk.relations(job.model.program.data)}
    for name, own in holders.items():
        group, array, data = own[0]
        observed = any(isinstance(s.relation, Stochastic) for _, array, _ in own for s in array.statements)
        key = f"{'observed' if observed else 'constant'}_data/{name}"
        if batch and name in batch.batched:
            values = batch.given.values[name]
            values = values.reshape(batch.size, *array.shape) if values[0].size == array.size else values
        elif batch and name in batch.given.values and name not in made:  # a padded group may have blanked its copy
            values = batch.given.values[name].reshape(array.shape)
        elif data.ndim > 1 or any(not np.array_equal(x, data, True) for _, _, x in own):  # from the data block
            values = padded([(g.numbers, _by_dataset(g, a, x)) for g, a, x in own], job.datasets, np.nan)
            if batch and not used.issuperset(batch.batched) and array.shape:  # its data sets may differ in size
                shapes = padded([(g.numbers, _extents(g, a)) for g, a, _ in own], job.datasets, 0)
                notes[extents_name(name)] = shapes
        else:
            values = data.reshape(array.shape)
        values.flags.writeable = False  # every fit shares it with the model
        found[key] = as_counts(group.relations, name, values) if observed else values
        if values.ndim > len(array.shape):
            batched.add(key)
    notes = {f"constant_data/{name}": x for name, x in notes.items()}
    return found | notes, batched | notes.keys()


def _extents(group: Compiled, array: Array) -> np.ndarray:
    """Each data set's own shape of an array."""
    return group.data.values.get(extents_name(array.name), np.tile(np.array(array.shape, float), (group.datasets, 1)))


def _by_dataset(group: Compiled, array: Array, data: np.ndarray) -> np.ndarray:
    """What the data block made, without the rows that padding repeats."""
    x = np.broadcast_to(data, (group.datasets, array.size)).reshape(-1, *array.shape)
    if extents_name(array.name) not in group.data.values:
        return x
    beyond = np.indices(array.shape) >= _extents(group, array).reshape(len(x), -1, *[1] * len(array.shape))
    return np.where(beyond.any(axis=1), np.nan, x)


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
