"""The plan that drew a fit, in words: what warm-up tried, what it chose, and what mixed worst."""

from __future__ import annotations

import math
from dataclasses import dataclass

from jaxgibbs.compiled.model import Compiled
from jaxgibbs.errors import ModelError
from jaxgibbs.planner.plan import Plan
from jaxgibbs.planner.trials import BEYOND_THINNING, SLOW, Trial
from jaxgibbs.results.fit import Fit
from jaxgibbs.sampling.fits import snapshot_of
from jaxgibbs.sampling.warm_up import Choices


@dataclass(frozen=True)
class PlanInUse:
    """A plan with what warm-up found under it. Print it."""

    plan: Plan
    choices: Choices

    def __str__(self) -> str:
        trials, variant = self.choices.trials, self.choices.variant
        if not trials:
            return (
                f"{self.plan}\nWarm-up did not check this plan: it does so in single fits with a warmup of 334 or more."
            )
        last, lines = trials[-1], [str(self.plan)]
        if others := [trial for trial in trials if trial.variant != variant]:
            lines.append(f"Warm-up chose {variant}. Beside that, in work for each effective draw:")
            lines += [f"  {trial.variant}: {_beside(trial, last)}" for trial in others]
        else:
            lines.append(f"Warm-up kept {variant}.")
        if last.worst:
            lines.append(f"{last.worst} mixed worst, with an effective draw in {last.sweeps_per_ess:.2g} sweeps.")
        return "\n".join([*lines, *self._advice(last)])

    __repr__ = __str__

    def _advice(self, trial: Trial) -> list[str]:
        if trial.sweeps_per_ess <= SLOW:
            return []
        if trial.mixed and trial.sweeps_per_ess <= BEYOND_THINNING:
            thinned = (
                f"Thinning by {self.choices.thin} makes" if self.choices.thin != 1 else "Leaving thin unset would make"
            )
            return [f"{thinned} up for that. Centring covariates, or less vague priors, may make it quicker."]
        return [
            f"Thinning may not be enough. Compare the chains of {', '.join(trial.slow) or trial.worst}. If they sit "
            "apart, the posterior has several modes: order the components of a mixture, or fix a sign. If they wander, "
            "the data cannot tell some unknowns apart: constrain one, or monitor the combination that is identified."
        ]


def _beside(trial: Trial, chosen: Trial) -> str:
    if math.isinf(trial.effort):
        return "it met a state with no density"
    return f"{trial.effort / chosen.effort:.2g} times as much, with {trial.worst or 'nothing'} slowest"


def plan_in_use(model: Compiled, fit: Fit) -> PlanInUse:
    snapshot = snapshot_of(fit)
    if fit.attrs.get("model") != model.program.source.text:
        raise ModelError("the fit was made with another model", None, "Ask the Model that made it.")
    choices = Choices.of(snapshot.metadata if snapshot else {})
    return PlanInUse(model.planned(choices.variant), choices)
