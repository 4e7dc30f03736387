"""K-fold cross-validation: all folds are refitted as one batch, whose data sets each lack the responses of a fold."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable
from typing import Any

from jaxgibbs.compiled.model import Compiled
from jaxgibbs.engine.settings import Settings
from jaxgibbs.errors import ConvergenceWarning, ModelError, SamplingError, warn
from jaxgibbs.predict.cross_validation import KFold, monitored, score_folds
from jaxgibbs.predict.folds import Folds
from jaxgibbs.predict.points import trick_note
from jaxgibbs.results import convergence
from jaxgibbs.results.fit import failures
from jaxgibbs.sampling import runs


def kfold(
    compiled: Compiled,
    folds: Any,
    by: Any,
    joint: bool,
    responses: str | Iterable[str] | None,
    settings: Settings,
    inits: Any,
) -> KFold:
    if joint and by is None and not isinstance(folds, str):
        raise ModelError("joint scores whole groups, and there are none", None, "Say what they are with by.")
    division = Folds(compiled, folds, by, responses, settings.seed)
    model, batch = division.training()
    names, given = monitored(compiled, division, batch), runs.given_inits(compiled, inits, settings.chains)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".* data sets failed")  # an error below
        fit = runs.sample_batch(model, batch, settings, names, given, False)
    if fit.attrs["stopped"] == "interrupted":
        raise KeyboardInterrupt
    for number, reason in failures(fit).items():
        raise SamplingError(f"the model cannot be fitted without fold {division.names[number - 1]}: {reason}")

    def in_folds(problem: str) -> str:
        problem = re.sub(r"data set (\d+)", lambda found: f"fold {division.names[int(found[1]) - 1]}", problem)
        return problem.replace("data sets", "folds")

    problems = [in_folds(problem) for problem in convergence.problems(fit)]
    result = score_folds(division, model, batch, fit, joint, settings.seed, problems)
    if result.problems:
        lines = ["the cross-validation scores may be wrong.", *(f"- {problem}" for problem in result.problems)]
        warn("\n".join(lines), ConvergenceWarning)
    if result.tricks:
        warn(trick_note(result.tricks))
    return result
