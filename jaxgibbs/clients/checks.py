"""What a user of JAGS must be told about some draws.

Such users judge R-hat and the effective sample size themselves, and their scripts often take short runs on purpose. So
only gross disagreement is reported, with the faults that those statistics do not show.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from jaxgibbs.results.fit import Fit, draws_of, group_names
from jaxgibbs.results.mixing import rank_diagnostics, screen

LEAST_DRAWS = 100  # per chain; fewer are not judged
_RHAT = 1.1  # the limit that jagsUI and R2jags print
_DIVERGENT = 0.001  # the share of divergent draws that passes in silence
_SCREENED = 250  # evenly spaced draws per chain, enough to show so large an R-hat
_CONFIRMED = 5  # suspects of each variable that get the exact R-hat


def faults(fit: Fit, whole: bool) -> Iterator[tuple[str, str]]:
    """The kind of each fault, and its description. R-hat is judged only if the fit spans most of the `whole` run."""
    if nodes := fit.attrs.get("frozen"):
        yield "frozen", f"{nodes} never moved, although the posterior has other values. Try other initial values."
    if nodes := fit.attrs.get("collapsed"):
        remedy = "Use a prior that does not pile up at 0, such as a uniform or half-t one for a standard deviation."
        yield "collapsed", f"the posterior of {nodes} has mass nearer to 0 than its draws can reach. {remedy}"
    if "sample_stats" in group_names(fit) and "diverging" in fit["sample_stats"].data_vars:
        diverged = fit["sample_stats"]["diverging"].values
        if diverged.sum() > max(1, _DIVERGENT * diverged.size):
            text = (
                f"the gradient sampler diverged in {diverged.sum()} of {diverged.size} draws, so it may miss a narrow"
            )
            yield "diverging", f"{text} part of the posterior. Lengthen the burn-in, or tighten the priors on scales."
    if whole and (worst := sorted(_disagreeing(fit), reverse=True)[:3]):
        nodes = ", ".join(f"{node} ({min(rhat, 99):.2f})" for rhat, node in worst)
        remedy = "Run longer, or look for several modes and for parameters that the data cannot tell apart."
        yield "rhat", f"R-hat is above {_RHAT} for {nodes}. {remedy}"


def _disagreeing(fit: Fit) -> Iterator[tuple[float, str]]:
    for draws in draws_of(fit):
        values = draws.values[:, :: max(1, draws.values.shape[1] // _SCREENED), 0]
        rough = screen(values)
        suspicion = np.where(rough.varies, rough.rhat, 1)
        suspects = [cell for cell in np.argsort(-suspicion)[:_CONFIRMED] if suspicion[cell] > (1 + _RHAT) / 2]
        if suspects:
            exact = rank_diagnostics(values[:, :, suspects].astype(float))[0]
            yield from ((rhat, draws.node(cell)) for rhat, cell in zip(exact, suspects, strict=True) if rhat > _RHAT)
