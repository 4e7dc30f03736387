"""Values so close to 0 or 1 that they stand for a whole tail of their law.

Half of the draws from `dgamma(0.001, 0.001)` round to the smallest float. That value has a mass and not a density, so
only an exact draw or a draw from the prior may enter it, and a move that weighs densities must not leave it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.symbolic import Value, opaque
from jaxgibbs.library.records import BINARY, Array

_MARGIN = 0.9  # a power of the smallest gap; within it floats are too coarse for a change of coordinates


def on_edge(xp: Any, x: Array, upper: Array) -> Array:
    info = np.finfo(x.dtype)
    return ((x > 0) & (x < info.tiny**_MARGIN)) | ((upper == 1) & (x >= 1 - info.epsneg**_MARGIN))


def off_bounds(xp: Any, x: Array, lower: Array, upper: Array) -> Array:
    """Draws that have rounded to a bound of 0 or 1 become the nearest float inside."""
    info = np.finfo(x.dtype)
    return xp.where((x == 0) & (lower == 0), info.tiny, xp.where((x == 1) & (upper == 1), 1 - info.epsneg, x))


def _off_edge(xp: Any, x: Array, upper: Array) -> Array:
    return xp.where(on_edge(xp, x, upper), 0.0, 1.0)


def off_edge(latent: Latent) -> Node:
    """0 in the cells that are on an edge, and 1 in the others."""
    if latent.discrete or latent.lower.range.upper < 0:
        return g.literal(1, latent.leaf.size)
    return opaque(
        "off edge", _off_edge, [Value(latent.leaf), Value(latent.upper)], values=BINARY, continuous=False
    ).node


def all_hold(nodes: list[Node]) -> Node:
    """1 if every element of every node is."""
    return g.all_of(g.reduce("min", node, node.size) for node in nodes)
