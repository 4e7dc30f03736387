"""The words for how a search ended."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.optimize.integral import EXACT, LAPLACE, QUADRATURE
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
    if cause == "quadrature":
        names = _listed([latent.label for latent in problem.effects])
        return (
            "stalled",
            f"The quadrature over {names} does not settle, as with heavy tails or two modes. Use sample().",
        )
    if cause == "optimum" and end.edges.any():
        return _at_edges(problem, end, dataset)
    if cause == "invalid" and problem.effects:
        names = _listed([latent.label for latent in problem.effects])
        return "invalid", f"At the start the density has no smooth peak in {names}. Give other inits, or use sample()."
    if cause == "optimum":
        limit = " There are too many unknowns for standard errors." * (end.axes is None)
        return "converged", f"The density falls in every direction from this point.{limit}{jumps}"
    if cause == "invalid":
        return "invalid", "The density or its gradient is not finite at the start. Give other inits."
    blamed = np.flatnonzero(heading).tolist()
    names = _listed([problem.label(k) for k in blamed[:1000]])
    if cause == "ridge":
        text = f"Other values of {names} fit equally well, so this optimum is one of many."
        if problem.kind == "marginal" and not problem.effects:
            text += " If they are random effects with a fixed prior, name them in latent=."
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


def _at_edges(problem: Problem, end: End, dataset: int) -> tuple[str, str]:
    """A fit is singular at the edges that a variance or a correlation has by nature. Any other is a prior's."""
    ev, imposed, at = Evaluator.on_host({}, dataset), [], np.flatnonzero(end.edges).tolist()
    for k in at:
        latent, place = problem.owners[k]
        if latent.support.elementwise and problem.logarithmic[dataset % len(problem.logarithmic), k]:
            lower, upper = (ev(bound)[place] for bound in (latent.lower, latent.upper))
            reached = upper if end.edges[k] > 0 else lower
            if np.isfinite([lower, upper]).any() and reached not in (0, np.inf) and (lower, upper) != (-1, 1):
                imposed.append(problem.label(k))
    errors = "The other standard errors take that as known."
    if imposed:
        text = f"The likelihood is greatest at a bound that the prior puts on {_listed(imposed)}. {errors}"
        return "boundary", f"{text} Widen the prior if the bound is not meant."
    names = _listed([problem.label(k) for k in at])
    text = f"The fit is singular: the likelihood is greatest at the edge of the range of {names}"
    text += f", as when a variance is 0 or a correlation is 1 or -1. {errors}"
    if loose := [problem.label(k) for k in np.flatnonzero(end.held & (end.edges == 0)).tolist()]:
        text += f" There, other values of {_listed(loose)} fit equally well."
    return "singular", text


def describe_integral(problem: Problem, end: End) -> str:
    """Sentences on what was summed and integrated out, and how."""
    if problem.kind == "map":
        return ""
    text = f" Summed out exactly: {_listed([latent.name for latent in problem.states])}." * bool(problem.states)
    if problem.ceiling:
        text += f" Counts run up to {problem.ceiling.top:g}, and half that gives the same maximum."
    if problem.integral and end.effects:
        how = {
            EXACT: "exactly",
            QUADRATURE: f"by adaptive quadrature with {end.effects.points} points",
            LAPLACE: "by the Laplace approximation",
        }[problem.integral.method]
        text += f" Integrated out {how}: {_listed([latent.name for latent in problem.effects])}."
        if end.effects.error > 1e-4:
            text += f" The last doubling of the points changed the log-likelihood by {end.effects.error:.2g}."
    elif problem.kind == "marginal" and not problem.states:
        text += " No node is latent, so this is the plain maximum of the likelihood."
    return text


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
