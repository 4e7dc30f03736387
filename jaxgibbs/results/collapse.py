"""Finds the spreads of random effects whose posterior reaches closer to 0 than a sampler can follow.

Below about 1e-8 of their mean, effects cannot be told from it in floating point. Most priors have no mass there, but
`dgamma(0.001, 0.001)` on a standard deviation has 98%. Chains may then mix well over the rest, and miss that.
"""

from __future__ import annotations

import numpy as np

from jaxgibbs.analysis.priors import has_quantiles, prior_quantile
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf

_NARROWER = 1e8  # a ratio of precisions, which draws span only if the likelihood has levelled off
_BELOW = 0.05  # of the prior, that must lie below all the draws


def collapsing_spreads(joint: FactorGraph) -> list[Latent]:
    """The scalars with a fixed prior that alone set the precision of some unobserved normal nodes."""
    setters = {leaf for p in joint.latents if p.prior.law.distribution.normal_form for leaf in _precision_leaves(p)}
    return [p for p in joint.latents if p.leaf in setters and p.leaf.size == 1 and not p.discrete and has_quantiles(p)]


def _precision_leaves(effects: Latent) -> frozenset[Leaf]:
    leaves = frozenset().union(*(node.leaves for value in effects.prior.law.parameters[1:2] for node in value.nodes))
    return leaves if len(leaves) == 1 else frozenset()


def has_collapsed(joint: FactorGraph, spread: Latent, least: np.ndarray, greatest: np.ndarray) -> np.ndarray:
    """For each data set, from the range of its draws."""
    found = np.zeros(least.shape, bool)
    for effects in (latent for latent in joint.latents if latent.prior.law.distribution.normal_form):
        if _precision_leaves(effects) == {spread.leaf}:
            precision = effects.prior.law.parameters[1].flat(effects.rows)
            narrow, wide = (Evaluator.on_host({spread.leaf: x[:, None]})(precision) for x in (least, greatest))
            found |= ((narrow / _NARROWER > wide) & (wide >= 0)).any(axis=-1)  # off a diagonal, signs may change
    return found & (least > prior_quantile(spread, _BELOW)) if found.any() else found
