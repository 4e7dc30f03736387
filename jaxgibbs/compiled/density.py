"""The joint log density as a pure JAX function of named arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.errors import DataError
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Leaf
from jaxgibbs.initialize.inits import flat_values


def leaf_values(latents: list[Latent], values: Mapping[str, Any]) -> dict[Leaf, Any]:
    """Picks each latent's cells out of whole arrays, in the caller's precision."""
    ev, found = Evaluator.traced({}), {}
    for latent in latents:
        if latent.name not in values:
            remedy = f"Give values for {', '.join(dict.fromkeys(own.name for own in latents))}."
            raise DataError(f"no value is given for {latent.label}", latent.statement.relation.span, remedy)
        whole = flat_values(latent.statement.array, jnp.asarray(values[latent.name], ev.dtype), "value")
        found[latent.leaf] = ev.take(whole, Index.of(latent.cells))
    return found


class LogDensity:
    """The joint log density, with every constant. It is minus infinity outside the support or at invalid parameters."""

    def __init__(self, joint: FactorGraph) -> None:
        self._latents = joint.latents
        self._total = linear.add_up([linear.Part.whole(factor.checked) for factor in joint.factors], 1)
        self._bounds = {latent: (g.single(latent.lower), g.single(latent.upper)) for latent in joint.latents}

    def __call__(self, values: Mapping[str, Any]) -> Any:
        leaves = leaf_values(self._latents, values)
        ev = Evaluator.traced(leaves)
        total = ev(self._total)[0]
        valid = ~jnp.isnan(total)
        # The graph takes each unknown's own support for granted.
        for latent, (lower, upper) in self._bounds.items():
            x = leaves[latent.leaf]
            valid &= jnp.all((x >= ev(lower)) & (x <= ev(upper)) & ((x == jnp.round(x)) | (not latent.discrete)))
        return jnp.where(valid, total, -jnp.inf)
