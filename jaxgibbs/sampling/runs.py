"""Whole runs in one call: of one data set, of a batch, and the continuation of a fit."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxgibbs.backend.target import is_open
from jaxgibbs.compiled.batch import Batch, split_batch
from jaxgibbs.compiled.model import Compiled
from jaxgibbs.compiler.unread import unread_in_batch
from jaxgibbs.engine.checkpoint import stored_header
from jaxgibbs.engine.identity import difference
from jaxgibbs.engine.run import Settings, Snapshot, fresh_seed
from jaxgibbs.engine.saved import UnnamedChains
from jaxgibbs.engine.settings import whole_number
from jaxgibbs.engine.statistics import STATISTICS
from jaxgibbs.errors import ModelError, ModelWarning, warn
from jaxgibbs.io.cells import Coded
from jaxgibbs.results.fit import Draws, Fit, draws_of, group_names, model_name
from jaxgibbs.sampling import format_1
from jaxgibbs.sampling.finishing import finish
from jaxgibbs.sampling.fits import snapshot_of
from jaxgibbs.sampling.job import GivenInits, Job, Names, batch_identity, initial_values, monitored_names
from jaxgibbs.sampling.warm_up import as_stored, is_choosing, resume_warm_up, warm_and_sample


def settings_for(seed: int | None, checkpoint: Any, draws: int, **others: Any) -> Settings:
    if seed is None and checkpoint is not None:
        seed = stored_header(checkpoint).get("seed")
    seed = fresh_seed() if seed is None else seed
    return Settings(whole_number("draws", draws, 1), seed=seed, checkpoint=checkpoint, **others)


def recorded_names(model: Compiled, monitor: Names, settings: Settings, log_likelihood: bool) -> list[str]:
    """The monitored variables, and those that the log-likelihood needs, which is refused here if it cannot be had."""
    draws = settings.draws * settings.chains
    names = monitored_names([model], monitor, draws)
    if log_likelihood:
        from jaxgibbs.predict.scores import needed_names

        names += needed_names(model, draws)
    return list(dict.fromkeys(names))


def given_inits(model: Compiled, inits: Any, chains: int) -> GivenInits:
    return None if inits is None else model.arranger.inits(inits, chains)


def sample(
    model: Compiled, settings: Settings, thin: int | None, monitor: Names, inits: Any, check: bool, log_likelihood: bool
) -> Fit:
    """If `thin` is None, warm-up chooses it."""
    header = _header(settings)
    format_1.check_meaning(model, None, header, f"the checkpoint {settings.checkpoint}")
    job = Job(
        model, recorded_names(model, monitor, settings, log_likelihood), given_inits(model, inits, settings.chains)
    )
    thin = header.get("thin") if thin is None else thin
    return finish(
        *warm_and_sample(job, settings, None if thin is None else whole_number("thin", thin, 1)), check, log_likelihood
    )


def _header(settings: Settings) -> dict[str, Any]:
    return stored_header(settings.checkpoint) if settings.checkpoint else {}


def _prepare(group: Compiled) -> None:
    """Plans the group and its simulations, which any monitor needs."""
    group.monitoring(group.default_names[:1])


def sample_batch(model: Compiled, data: Any, settings: Settings, monitor: Names, inits: Any, check: bool) -> Fit:
    given = given_inits(model, inits, settings.chains)

    def prepare(group: Compiled) -> None:
        _prepare(group)
        with warnings.catch_warnings(action="ignore", category=ModelWarning):  # the job warns, once
            initial_values(group, given)

    header = _header(settings)
    one_stream = format_1.has_one_stream(model, header)
    batch = (format_1.split_with_one_stream if one_stream else split_batch)(model, data, prepare)
    format_1.check_meaning(model, batch, header, f"the checkpoint {settings.checkpoint}")
    for text in unread_in_batch(model.program, model.relations, [(own.numbers, own.relations) for own in batch.groups]):
        warn(text)
    held = len(STATISTICS) if settings.summary_only else settings.draws * settings.chains
    job = Job(model, monitored_names(batch.groups, monitor, held * batch.size), given, batch)
    job.identity[format_1.ONE_STREAM] = one_stream
    return finish(job, settings, job.run(settings), check)


def extend(model: Compiled, fit: Fit, draws: int, check: bool, **options: Any) -> Fit:
    """The fit with `draws` more draws per chain. `options` are the settings that do not define the chains."""
    groups, snapshot = group_names(fit), snapshot_of(fit)
    if snapshot is None:
        remedy = "A summary-only fit keeps none, nor does an interrupted batch. Use checkpoint for those."
        raise ModelError("the fit holds no state of its chains, so it cannot be extended", None, remedy)
    stored, settings = snapshot.metadata, snapshot.settings(whole_number("draws", draws, 1), **options)
    batch, one_stream = None, settings.batch and format_1.has_one_stream(model, stored)
    if settings.batch:
        held = _held_data(fit)
        data = _stored_batch(held, stored["batched"])
        split = functools.partial(format_1.split_with_one_stream, held=held) if one_stream else split_batch
        batch = split(model, data, _prepare)
    identity = _identity(model, batch, stored["version"])
    if identity != stored["model"]:
        format_1.check_meaning(model, batch, stored, "the fit")  # it may know the reason
    _check_identity(stored, {"model": identity})
    job = as_stored(Job(model, stored["monitor"], None, batch, fit.attrs.get("device") if is_open() else None), stored)
    job.identity[format_1.ONE_STREAM] = one_stream
    _check_identity(stored, {"user_code": job.identity["user_code"]})
    if is_choosing(snapshot):
        return finish(*resume_warm_up(job, settings, snapshot), check)
    earlier, scored = _earlier_draws(fit, job, settings), "log_likelihood" in groups
    kept = next(iter(earlier.values())).shape[1]
    if scored:
        recorded_names(model, job.names, dataclasses.replace(settings, draws=kept + settings.draws), scored)
    result = job.run(settings, _with_last_draw(snapshot, earlier, fit.attrs.get("draws") == kept > 0))
    arrays = result.arrays
    for key in dict.fromkeys([*earlier, *arrays]):
        # A statistic that only one of two plans reports is 0 under the other.
        old = earlier.get(key, np.zeros((settings.chains, kept, job.datasets)))
        new = arrays.get(key, np.zeros((settings.chains, result.draws, job.datasets)))
        arrays[key] = np.concatenate([old, new], axis=1, dtype=settings.precision)
        arrays[key][:, :, list(result.failures)] = np.nan
    return finish(job, settings, dataclasses.replace(result, draws=kept + result.draws), check, scored)


def _identity(model: Compiled, batch: Batch | None, version: int) -> str:
    if batch is None:
        return model.identity
    return model.identity_with(batch.given) if version == 1 else batch_identity(model, batch)


def _check_identity(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    if how := difference(stored, wanted):
        remedy = "Build the Model from the same text and data as the fit, and in the same dialect."
        raise ModelError(f"the fit cannot be extended, as it was made {how}", None, remedy)


def _with_last_draw(snapshot: Snapshot, earlier: Mapping[str, np.ndarray], uncut: bool) -> Snapshot:
    """States of format 1 are told apart with the help of the last draw, if the fit still ends with it."""
    if not (uncut and isinstance(chains := snapshot.parts[0], UnnamedChains)):
        return snapshot
    last = {key: x[:, -1].reshape(len(x), x.shape[2], -1).swapaxes(0, 1) for key, x in earlier.items()}
    return Snapshot([dataclasses.replace(chains, last_draw=last)], snapshot.metadata)


def _held_data(fit: Fit) -> dict[str, np.ndarray]:
    groups = [fit[group] for group in ("observed_data", "constant_data") if group in group_names(fit)]
    return {model_name(x): x.values for group in groups for x in group.data_vars.values()}


def _stored_batch(held: Mapping[str, np.ndarray], batched: Mapping[str, Any]) -> dict[str, Any]:
    """The data that `sample_batch` was given, whose shapes and labels are in `batched`."""
    batch: dict[str, Any] = {}
    for name, (shape, levels) in batched.items():
        if name not in held or held[name].size != np.prod(shape):
            raise ModelError(f"the fit has lost some of the data {name}", None, "Extend the fit as it was returned.")
        values = held[name].reshape(shape).astype(float)
        batch[name] = Coded(values, tuple(levels)) if levels else values
    return batch


def _earlier_draws(fit: Fit, job: Job, settings: Settings) -> dict[str, np.ndarray]:
    """With the axes that the engine gives."""
    found = {"posterior": list(draws_of(fit, job.variables, "posterior"))}
    if "sample_stats" in group_names(fit):
        found["sample_stats"] = list(draws_of(fit, None, "sample_stats"))
    earlier, chain_numbers = {}, fit["posterior"].indexes.get("chain", ())
    remedy = "Extend the fit as it was returned, and select afterwards."
    for group, variables in found.items():
        for draws in variables:
            key, (chains, length, datasets, _) = f"{group}/{draws.name}", draws.values.shape
            shapes = [sweep.shapes[key] for sweep in job.samplers if key in sweep.shapes]
            shape = tuple(map(max, zip(*shapes, strict=True)))
            if (chains, datasets, draws.shape) != (settings.chains, job.datasets, shape):
                problem = f"the fit has lost some chains, data sets or cells of {draws.name}"
                raise ModelError(problem, None, remedy)
            if _is_reordered(chain_numbers, ()) or _has_moved_cells(draws, job):
                raise ModelError(f"the chains or cells of {draws.name} are not in the model's order", None, remedy)
            earlier[key] = draws.values.reshape(chains, length, datasets, *shape)
    return earlier


def _has_moved_cells(draws: Draws, job: Job) -> bool:
    axes = enumerate(draws.coordinates)
    return any(_is_reordered(found, job.labels.get((draws.name, axis), ())) for axis, found in axes)


def _is_reordered(coordinates: Any, labels: Sequence[Any]) -> bool:
    """An axis may also have other labels than today's, or none, as in a fit from an earlier version."""
    found = np.asarray(coordinates).tolist()
    if set(found) == set(labels):
        return found != list(labels)
    return all(isinstance(x, int) for x in found) and found != sorted(set(found))
