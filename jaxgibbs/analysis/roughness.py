"""The squared differences in an intrinsic CAR prior, in a form whose gradient is cheap on a large map.

It is x' Q x, with the slope 2 Q x. Written pair by pair, reverse mode would scatter twice for each pair. Here Q x is
gathered once, for both the value and the slope. Second derivatives are wrong, so it is for gradient blocks alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax import lax

from jaxgibbs.analysis.fields import is_field
from jaxgibbs.analysis.neighbours import summed_differences
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.symbolic import SYMBOLIC, Value, elementwise
from jaxgibbs.library.records import Array, Function

_MANY_PAIRS = 400  # from which lookups outweigh the start of a few more loops


def _held(xp: Any, x: Array) -> Array:
    return lax.stop_gradient(x) if xp.is_jax else x


_HELD = Function("held", _held, (0,))


def with_quick_slopes(terms: Sequence[Node], latents: Sequence[Latent]) -> list[Node]:
    """Terms with the same values and gradients."""
    done: dict[Node, Node] = {}
    for latent in filter(is_field, latents):
        prior, law, field = latent.prior, latent.prior.law, latent.prior.law.distribution.field
        assert field and prior.x
        is_map = field.areas.first.size >= _MANY_PAIRS and Index.of(field.areas.first).stride is None
        if is_map and field.mean is None and prior.mask is None:
            zeros = Value(g.literal(0, field.areas.size), law.shape)
            pulls = summed_differences(field.areas.matrix(), elementwise(_HELD, prior.x))
            once = SYMBOLIC.total(prior.x * pulls)  # with half the slope
            exponent = 0.5 * law.parameters[field.precision] * (2 * once - elementwise(_HELD, once))
            density = law.distribution.log_density(SYMBOLIC, zeros, *law.parameters) - exponent
            done[prior.density] = density.flat(latent.rows)
    return [done.get(term, term) for term in terms]
