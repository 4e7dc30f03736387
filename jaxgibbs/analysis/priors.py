"""Draws from priors, and quantiles of those that have no unknown parameter."""

from __future__ import annotations

import numpy as np

from jaxgibbs.compiler.factors import support_bounds
from jaxgibbs.compiler.forward import Simulation
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Node
from jaxgibbs.library.backend import NUMPY
from jaxgibbs.library.registry import DISTRIBUTIONS


def law_draw(latent: Latent) -> Node | None:
    """A fresh draw of all its cells from their law, which ignores any bounds that evidence puts on them."""
    prior, law = latent.prior, latent.prior.law
    known = DISTRIBUTIONS.get(law.distribution.name) is law.distribution and law.distribution.draw is not None
    if not known or law.censored or law.mutual or prior.observed or prior.mask is not None or law.shape != latent.shape:
        return None
    return Simulation(latent.leaf, latent.statement, prior.rows, law, (None, None), None).draw


def prior_draw(latent: Latent) -> Node | None:
    """That draw, but None unless the law is known to be normalised over the values that the cells may take."""
    is_bounded_by_evidence = sum(map(len, latent.bounds)) > sum(map(len, support_bounds(latent.prior.law)))
    return None if latent.tied or is_bounded_by_evidence else law_draw(latent)


def has_quantiles(latent: Latent) -> bool:
    record, law = latent.prior.law.distribution, latent.prior.law
    is_fixed = latent.prior.leaves <= {latent.leaf} and not any(node.leaves for v in law.values for node in v.nodes)
    return bool(is_fixed and record.quantile and record.log_cdf) and not any(value.shape for value in law.parameters)


def prior_quantile(latent: Latent, share: float | np.ndarray) -> np.ndarray:
    """Of each cell, within its bounds. In a batch it is that of the first data set."""
    law, ev = latent.prior.law, Evaluator.on_host({}, 0)
    record, lower, upper = law.distribution, ev(latent.lower), ev(latent.upper)
    assert record.quantile and record.log_cdf
    parameters = [np.broadcast_to(ev(value.flat(latent.rows)), latent.rows) for value in law.parameters]
    with np.errstate(all="ignore"):
        below, within = (np.exp(record.log_cdf(NUMPY, end, *parameters)) for end in (lower - latent.discrete, upper))
        return np.asarray(np.clip(record.quantile(NUMPY, below + share * (within - below), *parameters), lower, upper))
