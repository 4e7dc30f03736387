"""From a compiled model and the user's settings to a fit, and from a fit to a longer one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, cast

import jax
import numpy as np

import jaxgibbs
from jaxgibbs.batch import compile_batch
from jaxgibbs.compiled import Compiled, SharedSweep
from jaxgibbs.engine.run import Result, Settings, Snapshot, fresh_seed, run, stored_seed
from jaxgibbs.engine.sampler import Sampler
from jaxgibbs.engine.statistics import STATISTICS
from jaxgibbs.errors import ConvergenceWarning, ModelError, ModelWarning
from jaxgibbs.io.cells import Coded
from jaxgibbs.io.data import read_inits
from jaxgibbs.program import outputs
from jaxgibbs.program.inits import given_values
from jaxgibbs.results import convergence
from jaxgibbs.results.fit import FAILURES, Fit, draws_of, group_names, make_fit

Names = str | Iterable[str] | None

_STATE = "sampler_state"  # the group that holds the snapshot
_WHOLE = {"sample_stats/diverging": bool, "sample_stats/n_steps": np.int32}
_NAMED = 10  # failed data sets that a warning lists


def settings_for(seed: int | None, checkpoint: Any, **others: Any) -> Settings:
    if seed is None and checkpoint is not None:
        seed = stored_seed(checkpoint)
    return Settings(seed=fresh_seed() if seed is None else seed, checkpoint=checkpoint, **others)


def monitored_names(compiled: Compiled, monitor: Names, draws: int = 1) -> list[str]:
    """By default, as many variables as the budget has room for at so many draws."""
    if monitor is None:
        return outputs.within_budget(compiled.joint, compiled.default_names, draws)
    names = [monitor] if isinstance(monitor, str) else list(monitor) if isinstance(monitor, Iterable) else []
    if not names:
        raise ModelError(f"monitor cannot be {monitor!r}", None, "Give a list of names, or None for the default.")
    return list(dict.fromkeys(map(str, names)))


def sample(
    compiled: Compiled,
    settings: Settings,
    monitor: Names,
    inits: Any,
    check_convergence: bool = False,
    log_likelihood: bool = False,
) -> Fit:
    held = len(STATISTICS) if settings.summary_only else settings.draws * settings.chains
    names = monitored_names(compiled, monitor, held * compiled.datasets)
    if log_likelihood:
        from jaxgibbs.comparison import needed_names

        names = list(dict.fromkeys([*names, *needed_names(compiled)]))
    sweep = compiled.monitoring(names)
    if inits is None:
        sweep.inits = [compiled.no_inits] * settings.chains
    else:
        sweep.inits = [given_values(compiled.joint, own) for own in read_inits(inits, settings.chains)]
    result = _run(sweep, settings, None)
    return _finish(compiled, sweep, settings, result, check_convergence, log_likelihood)


def extend(compiled: Compiled, fit: Fit, draws: int, check_convergence: bool, **options: Any) -> Fit:
    """The fit with `draws` more draws per chain. `options` are the settings that do not define the chains."""
    groups = group_names(fit)
    if _STATE not in groups:
        remedy = "A summary-only fit keeps none, nor does an interrupted batch. Use checkpoint for those."
        raise ModelError("the fit holds no state of its chains, so it cannot be extended", None, remedy)
    snapshot = Snapshot.from_arrays({name: x.values for name, x in fit[_STATE].variables.items()})
    settings = snapshot.settings(draws, **options)
    if settings.batch:
        compiled = compile_batch(compiled, _stored_batch(fit, snapshot.metadata["batched"]))[0]
    if snapshot.metadata["model"] != compiled.identity:
        remedy = "Build the Model from the same text and data as the fit."
        raise ModelError("the fit was made with another model or other data, so it cannot be extended", None, remedy)
    sweep = compiled.monitoring(snapshot.metadata["monitor"])
    earlier = _earlier_draws(fit, sweep, settings)
    sweep.resume([compiled.no_inits] * settings.chains)
    result = _run(sweep, settings, snapshot)
    for key, old in earlier.items():
        result.arrays[key] = np.concatenate([old, result.arrays[key]], axis=1, dtype=result.arrays[key].dtype)
        result.arrays[key][:, :, list(result.failures)] = np.nan
    result = dataclasses.replace(result, draws=next(iter(result.arrays.values())).shape[1])
    return _finish(compiled, sweep, settings, result, check_convergence, "log_likelihood" in groups)


def _stored_batch(fit: Fit, batched: Mapping[str, Any]) -> dict[str, Any]:
    """The data that `sample_batch` was given, whose shapes and labels are in `batched`."""
    groups = [fit[group] for group in ("observed_data", "constant_data") if group in group_names(fit)]
    held = {x.attrs.get("model_name", name): x.values for group in groups for name, x in group.data_vars.items()}
    batch: dict[str, Any] = {}
    for name, (shape, levels) in batched.items():
        if name not in held or held[name].size != np.prod(shape):
            raise ModelError(f"the fit has lost some of the data {name}", None, "Extend the fit as it was returned.")
        values = held[name].reshape(shape)
        batch[name] = Coded(values, tuple(levels)) if levels else values
    return batch


def _earlier_draws(fit: Fit, sweep: SharedSweep, settings: Settings) -> dict[str, np.ndarray]:
    """With the axes that the engine gives."""
    earlier = {}
    for key, shape in sweep.shapes.items():
        group, _, name = key.partition("/")
        draws = next(draws_of(fit, name, group))
        chains, length, datasets, _ = draws.values.shape
        if (chains, datasets, draws.shape) != (settings.chains, sweep.datasets, shape):
            problem = f"the fit has lost some chains, data sets or cells of {name}"
            raise ModelError(problem, None, "Extend the fit as it was returned, and select afterwards.")
        earlier[key] = draws.values.reshape(chains, length, datasets, *shape)
    return earlier


def _run(sweep: SharedSweep, settings: Settings, resume: Snapshot | None) -> Result:
    return run(cast("Sampler", sweep), settings, resume, while_compiling=_load_results)


def _load_results() -> None:
    """Imports all that a fit needs, while the other thread waits for XLA."""
    make_fit({"posterior/x": np.zeros((1, 1))}, {})


def _finish(
    compiled: Compiled, sweep: SharedSweep, settings: Settings, result: Result, check: bool, log_likelihood: bool
) -> Fit:
    fit = _as_fit(compiled, sweep, settings, result)
    _report(compiled, settings, result)
    if result.draws and log_likelihood:
        from jaxgibbs.comparison import add_log_likelihood

        fit = add_log_likelihood(compiled, fit)
    if result.draws and check:
        improper = (piece.name for piece in compiled.joint.pieces if piece.prior.law.distribution.draw is None)
        convergence.check(fit, list(dict.fromkeys(improper)))
    return fit


def _as_fit(compiled: Compiled, sweep: SharedSweep, settings: Settings, result: Result) -> Fit:
    import xarray as xr

    arrays = {key: x if settings.batch else x[:, :, 0] for key, x in result.arrays.items()}
    attrs = _attributes(compiled, settings, result)
    for key in _WHOLE.keys() & arrays.keys():
        arrays[key] = np.fmax(arrays[key], 0).astype(_WHOLE[key])  # a failed data set has NaN
    for key in list(result.summary):  # one at a time, so that few are held twice
        arrays[key.replace("/", "_summary/")] = np.stack(list(result.summary.pop(key).values()))
    others = {}
    if result.failures:
        messages = np.array([str(error) for error in result.failures.values()], object)
        others[FAILURES] = xr.Dataset({"message": ("failed", messages)}, {"failed": np.add(list(result.failures), 1)})
    if result.snapshot is not None:
        given = compiled.given
        metadata = result.snapshot.metadata | {
            "fingerprint": sweep.kind,
            "model": compiled.identity,
            "monitor": [key.removeprefix("posterior/") for key in sweep.outputs],
            "batched": {name: (given.values[name].shape, given.levels.get(name)) for name in compiled.batched},
        }
        stored = Snapshot(result.snapshot.arrays, metadata).to_arrays()
        # Its axes are its own, so that nothing takes it for draws, and a selection of chains leaves it whole.
        others[_STATE] = xr.Dataset(
            {name: xr.Variable([f"{name}_{k}" for k in range(x.ndim)], x) for name, x in stored.items()}
        )
    constants, batched = compiled.constants
    return make_fit(
        arrays,
        attrs,
        batch=settings.batch,
        labels=compiled.labels,
        constants=constants,
        batched=batched,
        leading={"statistic": STATISTICS, "dataset": ()} if settings.summary_only else None,
        others=others,
    )


def _attributes(compiled: Compiled, settings: Settings, result: Result) -> dict[str, Any]:
    example = next(iter(result.arrays.values() or next(iter(result.summary.values())).values()))
    return {
        "model": compiled.program.source.text,
        "draws": result.draws,
        **{name: getattr(settings, name) for name in ("warmup", "chains", "thin", "seed", "until_ess", "max_draws")},
        "precision": example.dtype.name,
        "stopped": result.stopped,
        "inference_library": "jaxgibbs",
        "inference_library_version": jaxgibbs.__version__,
        "jax_version": jax.__version__,
        "numpy_version": np.__version__,
    }


def _report(compiled: Compiled, settings: Settings, result: Result) -> None:
    """Warns of whatever makes a fit less than was asked for."""
    if result.stopped == "interrupted":
        kept = "its finished data sets" if result.snapshot is None else f"{result.draws:,} draws per chain"
        resume = " model.extend(fit, draws) continues it." if result.snapshot is not None else ""
        resume = " The same call resumes from the checkpoint." if settings.checkpoint else resume
        convergence.warn(f"The run was interrupted, and the fit has {kept}.{resume}", ModelWarning)
    if result.stopped == "cap_reached":
        text = f"The run stopped at its cap, with {result.draws:,} draws per chain, before every node had an ESS of "
        text += (
            f"{settings.until_ess:g} and an R-hat of at most {convergence.RHAT}. Raise max_draws, or extend the fit."
        )
        convergence.warn(text, ConvergenceWarning)
    if result.failures:
        failed = [dataset + 1 for dataset in result.failures]
        listed = ", ".join(map(str, failed[:_NAMED])) + ", ..." * (len(failed) > _NAMED)
        text = f"{len(failed):,} of {compiled.datasets:,} data sets failed, and their results are NaN: {listed} "
        text += f"(counted from 1). jaxgibbs.failures(fit) has every reason.\nData set {failed[0]}: "
        convergence.warn(text + str(result.failures[failed[0] - 1]), ModelWarning)
