"""The policy for rates of summed-out states whose priors, such as `dgamma(0.001, 0.001)`, have most mass next to 0.

Only an exact draw reaches that mass, but it is made given the states, which hold the rate in place. Where the data
speak against a rate of 0, the rate therefore moves in the gradient block as well.
"""

from __future__ import annotations

import contextlib

import numpy as np

from jaxgibbs.analysis.conjugacy import conditional
from jaxgibbs.analysis.latents import Declined
from jaxgibbs.analysis.paths import reads
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g


def _with_positive_data(model: ModelView, states: list[Latent]) -> np.ndarray:
    """The cells that some observation above 0 reads, in every data set."""
    found = np.zeros(sum(latent.leaf.size for latent in states))
    for factor in model.factors(states):
        if factor.observed and factor.x and not factor.x.node.leaves and not factor.x.shape:
            seen = np.atleast_2d(g.value_of(factor.x.flat(factor.rows.size))) > 0
            found = found + seen.astype(float) @ reads([factor.density], states)[0].astype(float)
    return np.asarray(np.atleast_2d(found > 0).all(axis=0))


def is_seen_rate(model: ModelView, latent: Latent, small_shape: float) -> bool:
    """Whether each cell is the rate or chance of a summed-out state below which something was observed."""
    with contextlib.suppress(Declined):
        own = conditional(model.factors([latent]), latent)
        near_1 = own.family == "beta" and own.parameters[1].range.lower < small_shape
        for total in model.sums_near([latent]) if own.family in ("gamma", "beta") and not near_1 else ():
            if any(p.discrete and latent.leaf in p.prior.leaves for p in total.latents):
                states = list(total.latents)
                below = reads([own.parameters[0]], states)[0].astype(float)
                return bool((below @ _with_positive_data(model, states)).all())
    return False
