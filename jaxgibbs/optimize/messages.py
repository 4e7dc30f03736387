"""The words for how a search ended."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxgibbs.optimize.optima import End
from jaxgibbs.optimize.problem import Problem


def _listed(labels: list[str]) -> str:
    labels = list(dict.fromkeys(labels))
    if len(labels) > 6:
        return f"{', '.join(labels[:5])} and {len(labels) - 5} more"
    return " and ".join(filter(None, [", ".join(labels[:-1]), *labels[-1:]])) or "the unknowns"


def describe(problem: Problem, end: End, dataset: int) -> tuple[str, str]:
    """The status and the message."""
    cause, heading = end.cause, end.heading
    jumps = f" The density may jump in {_listed(problem.jumps)}, where gradients see nothing: try other inits."
    jumps *= bool(problem.jumps)
    if cause == "kink":
        return "converged", f"The optimum is on a kink, so there is no Hessian and no standard error.{jumps}"
    if cause == "optimum":
        limit = " There are too many unknowns for standard errors." * (end.axes is None)
        return "converged", f"The density falls in every direction from this point.{limit}{jumps}"
    if cause == "invalid":
        return "invalid", "The density or its gradient is not finite at the start. Give other inits."
    blamed = np.flatnonzero(heading).tolist()
    names = _listed([problem.label(k) for k in blamed[:1000]])
    if cause == "ridge":
        text = f"Other values of {names} fit equally well, so this optimum is one of many."
        return (
            "unidentified",
            f"{text} Drop a redundant term, fix one of them, or use priors that tell them apart.{jumps}",
        )
    if cause == "fence":
        return "boundary", f"The search in {names} ended against a bound that other nodes or the data set."
    if cause == "stalled":
        return (
            "stalled",
            f"The search stopped while {names} could still improve. Try other inits or another seed.{jumps}",
        )
    if cause == "spike":
        text = f"The density grows without limit at an extreme of {names}, as when a variance collapses to 0."
        return "boundary", f"{text} Hold it with fixed=, give it a prior that vanishes there, or use sample()."
    down, up = problem.ends(dataset)
    if edge := [problem.label(k) for k in blamed if (up if heading[k] > 0 else down)[k]]:
        return "boundary", f"The density is greatest at the edge of the range of {_listed(edge)}."
    if (down | up)[blamed].all():
        text = f"The density keeps rising with {names}, as when a variance collapses to 0."
        return "boundary", f"{text} Hold it with fixed=, or use sample()."
    text = f"The density keeps rising as {names} run{'s' * (len(blamed) == 1)} to infinity"
    return "unbounded", f"{text}, as when covariates separate the outcomes. A proper prior gives a finite mode."


def describe_rivals(problem: Problem, ends: Sequence[End], mirrored: bool, spikes: Sequence[End]) -> str:
    """Sentences on where the other starts ended. The first of the `ends` is the reported one."""
    text = ""
    if len(ends) > 1:
        gaps = ", ".join(f"{max(round(ends[0].log_density - end.log_density, 3), 0):.3g}" for end in ends[1:6])
        text += f" The starts ended at {len(ends)} different optima, and none is higher than this one. In log density,"
        text += f" those in other_optima lie lower by {gaps}{', ...' * (len(ends) > 6)}."
    if mirrored:
        text += " It has mirror images that are equally high, as when labels switch or signs flip."
    if spikes and ends[0].cause != "spike":
        names = _listed([problem.label(k) for k in np.flatnonzero(spikes[0].heading)[:1000].tolist()])
        text += f" The density also grows without limit at an extreme of {names}, but such a spike is no estimate."
    return text
