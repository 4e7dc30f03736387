"""Upper bounds that observations put on a parameter of their law: a non-decision time is below each response time.

The density is 0 beyond them in any case. Knowing them gives valid starts, and coordinates in which no cliff is near.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Constant, Take
from jaxgibbs.graph.symbolic import Value
from jaxgibbs.library import wiener


def impose_ceilings(factors: Sequence[Factor], latents: Sequence[Latent]) -> None:
    """Lowers the upper bounds of the real scalars that are themselves such a parameter."""
    owners = {latent.leaf: latent for latent in latents if not (latent.discrete or latent.shape or latent.tied)}
    for factor in factors:
        if factor.law.distribution not in wiener.RECORDS or factor.x is None or factor.x.node.leaves:
            continue
        count = factor.rows.size
        delay = factor.law.parameters[wiener.DELAY].flat(count)
        source, cells = (delay.source, delay.index.array) if isinstance(delay, Take) else (delay, np.arange(count))
        if (latent := owners.get(source)) is None:  # type: ignore[call-overload]
            continue
        times = np.abs(g.value_of(g.apply("ifelse", factor.mask or 1, factor.x.flat(count), np.inf, size=count)))
        least = np.full((*times.shape[:-1], source.size), np.inf)
        np.minimum.at(least.T, cells, times.T)
        # Where the prior leaves no room, the search for a start reports the impossible observation.
        ceiling = Constant(np.where(least > g.value_of(latent.lower), least, np.inf))
        latent.upper = g.apply("minimum", latent.upper, ceiling)
        latent.bounds = latent.bounds[0], [*latent.bounds[1], Value(ceiling)]
