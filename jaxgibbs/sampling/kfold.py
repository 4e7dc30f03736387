"""K-fold cross-validation: all folds are refitted as one batch, whose data sets each lack the responses of a fold."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgibbs.compiled.fixing import holding, read_fixed
from jaxgibbs.compiled.model import Compiled
from jaxgibbs.engine.settings import Settings, whole_number
from jaxgibbs.errors import ConvergenceWarning, ModelError, SamplingError, warn
from jaxgibbs.planner.trials import COMPILATION, cost_of
from jaxgibbs.predict.cross_validation import KFold, monitored, score_folds
from jaxgibbs.predict.folds import Folds, without_revealed_states
from jaxgibbs.predict.points import trick_note
from jaxgibbs.results import convergence
from jaxgibbs.results.fit import Fit, draws_of, failures
from jaxgibbs.results.statistics import statistics_of_each
from jaxgibbs.sampling import runs
from jaxgibbs.sampling.fixed import free_starts

_DRAWS_PER_ESS, _MOST_THINNING = 3, 20
_DEAR = 2  # compilations, which the sweeps of all folds must cost for a short run to be worth trying
_SHORT: dict[str, Any] = {"draws": 300, "warmup": 200}  # so ten folds take 2.5 times the sweeps of a default fit


def _thinning(fit: Fit) -> int:
    """That which would give the slowest node of any fold one effective draw in a few."""
    arrays = [np.moveaxis(draws.values, 2, 0) for draws in draws_of(fit)]
    count = arrays[0].shape[1] * arrays[0].shape[2]
    least = min(np.fmin.reduce(ess, axis=None, initial=count) for ess in statistics_of_each(arrays, ["ess_bulk"]))
    return min(math.ceil(count / (_DRAWS_PER_ESS * least)), _MOST_THINNING)


def kfold(
    compiled: Compiled,
    folds: Any,
    by: Any,
    joint: bool,
    responses: str | Iterable[str] | None,
    fixed: Any,
    settings: Settings,
    draws: int | None,
    warmup: int | None,
    thin: int | None,
    inits: Any,
) -> KFold:
    """The lengths that are given override those of the `settings`.

    Without any, folds whose sweeps are dear first get a short run, as a sum over all of them needs fewer draws than a
    posterior does. Without `thin`, folds that have not converged are run again, with the thinning that they need.
    """
    if joint and by is None and not isinstance(folds, str):
        raise ModelError("joint scores whole groups, and there are none", None, "Say what they are with by.")
    responses = responses if isinstance(responses, str | None) else list(responses)
    compiled = without_revealed_states(compiled, responses)
    values = read_fixed(compiled, fixed)
    given, compiled = free_starts(compiled, inits, settings.chains, values), holding(compiled, values)
    division = Folds(compiled, folds, by, responses, settings.seed)
    model, batch = division.training()
    for name in (name for name in values if name in batch):
        if np.isnan(batch[name].reshape(division.names.size, -1)[:, ~np.isnan(values[name])]).any():
            problem = f"{name} cannot be fixed, as it would be held out and scored like an observation"
            raise ModelError(problem, None, "Fix only unknowns on which the responses depend.")
    names = monitored(compiled, division, batch)

    def fitted(settings: Settings) -> tuple[Fit, list[str]]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".* data sets failed")  # an error below
            fit = runs.sample_batch(model, batch, settings, names, given, False)
        if fit.attrs["stopped"] == "interrupted":
            raise KeyboardInterrupt
        for number, reason in failures(fit).items():
            raise SamplingError(f"the model cannot be fitted without fold {division.names[number - 1]}: {reason}")
        return fit, convergence.problems(fit)

    is_free = draws is None and warmup is None and thin is None and settings.until_ess is None
    lengths: dict[str, Any] = {"draws": draws, "warmup": warmup, "thin": thin}
    usual = replace(settings, **{name: n for name, n in lengths.items() if n is not None})
    whole_number("draws", usual.draws, 1)
    sweeps = division.names.size * usual.chains * (usual.warmup + usual.draws)
    is_dear = is_free and sweeps * cost_of(compiled.plan) > _DEAR * COMPILATION
    fit, problems = fitted(replace(usual, **_SHORT) if is_dear else usual)
    if problems and thin is None and settings.until_ess is None and ((needed := _thinning(fit)) > 1 or is_dear):
        fit, problems = fitted(replace(usual, thin=needed))

    def in_folds(problem: str) -> str:
        problem = re.sub(r"data set (\d+)", lambda found: f"fold {division.names[int(found[1]) - 1]}", problem)
        return problem.replace("data sets", "folds")

    result = score_folds(division, model, batch, fit, joint, settings.seed, list(map(in_folds, problems)))
    if result.problems:
        lines = ["the cross-validation scores may be wrong.", *(f"- {problem}" for problem in result.problems)]
        warn("\n".join(lines), ConvergenceWarning)
    if result.tricks:
        warn(trick_note(result.tricks))
    return result
