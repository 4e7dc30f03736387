"""The squared differences in an intrinsic CAR prior, in a form whose gradient is cheap on a large map.

It is x' Q x, with the slope 2 Q x. Written pair by pair, reverse mode would scatter twice for each pair. Here Q x is
gathered once, for both the value and the slope. Second derivatives are wrong, so it is for gradient blocks alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxgibbs.analysis.fields import is_field
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.index import Index, gather, ranks_within, scatter_add
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.symbolic import SYMBOLIC, Value, elementwise, lift, opaque
from jaxgibbs.library.adjacency import Map
from jaxgibbs.library.records import Array, Function

_MANY_PAIRS = 400  # from which lookups outweigh the start of a few more loops
_SCATTERED = 4  # the cost of a neighbour that does not fit in the table, in lookups


def _held(xp: Any, x: Array) -> Array:
    return lax.stop_gradient(x) if xp.is_jax else x


_HELD = Function("held", _held, (0,))


def _product(xp: Any, x: Array, table: Array, weights: Array, pairs: Array, others: Array) -> Array:
    """Q x, as a constant of the gradient. The tables have leading axes of length 1."""
    x, (area, neighbour) = xp.stored(_held(xp, x)), pairs.reshape(2, -1).astype(np.int32)
    columns = table.reshape(-1, x.shape[-1]).astype(np.int32)
    total = sum(w * (x - gather(xp, x, at)) for at, w in zip(columns, weights.reshape(len(columns), -1), strict=True))
    return scatter_add(xp, total, area, others.ravel() * (gather(xp, x, area) - gather(xp, x, neighbour)))


def _times_laplacian(areas: Map, x: Value) -> Value:
    """A table has each area's first few neighbours, and the area itself in place of those that it lacks."""
    entries, size = areas.matrix().tocoo(), areas.size
    place = ranks_within(entries.row)
    beyond = entries.nnz - np.cumsum(np.bincount(place))
    width = 1 + int(np.argmin(size * np.arange(beyond.size) + _SCATTERED * beyond))
    fits = place < width
    fits[0] = False  # so that the list of the others is never empty
    table, weights = np.tile(np.arange(size), (width, 1)), np.ones((width, size))
    table[place[fits], entries.row[fits]], weights[place[fits], entries.row[fits]] = (
        entries.col[fits],
        entries.data[fits],
    )
    tables = table, weights[:, :1] if (weights == 1).all() else weights, np.array([entries.row, entries.col])[:, ~fits]
    return opaque("laplacian", _product, [x, *map(lift, (*tables, entries.data[~fits]))], (size,))


def with_quick_slopes(terms: Sequence[Node], latents: Sequence[Latent]) -> list[Node]:
    """Terms with the same values and gradients."""
    done: dict[Node, Node] = {}
    for latent in filter(is_field, latents):
        prior, law, field = latent.prior, latent.prior.law, latent.prior.law.distribution.field
        assert field and prior.x
        is_map = field.areas.first.size >= _MANY_PAIRS and Index.of(field.areas.first).stride is None
        if is_map and field.mean is None and prior.mask is None:
            zeros = Value(g.literal(0, field.areas.size), law.shape)
            once = SYMBOLIC.total(prior.x * _times_laplacian(field.areas, prior.x))  # with half the slope
            exponent = 0.5 * law.parameters[field.precision] * (2 * once - elementwise(_HELD, once))
            density = law.distribution.log_density(SYMBOLIC, zeros, *law.parameters) - exponent
            done[prior.density] = density.flat(latent.rows)
    return [done.get(term, term) for term in terms]
