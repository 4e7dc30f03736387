"""Keeps the unknowns that only other data sets of a batch use out of a data set's optimum."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from jaxgibbs.analysis.terms import Term
from jaxgibbs.analysis.transforms import Coordinates
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.compiler.masking import as_node
from jaxgibbs.compiler.reach import Reach
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Leaf, Node

_NONE, _ALL = np.zeros((1, 1), bool), np.ones((1, 1), bool)


def present(term: Term) -> np.ndarray:
    """Which of its rows each data set has."""
    factor = term.factor.unfilled or term.factor
    if factor.mask is None:
        return _ALL
    return np.atleast_2d(g.value_of(factor.mask) != 0)[:, np.searchsorted(factor.rows, term.rows)]


def cells_used(terms: Sequence[Term], latents: Sequence[Latent]) -> dict[Leaf, np.ndarray]:
    """For each latent, the cells on which the terms depend, with the axes (data set, cell)."""
    read = Reach(term.node for term in terms).upstream([(t.node, present(t)) for t in terms], alone=True)
    return {
        p.leaf: read.get(p.leaf, np.zeros((1, p.leaf.size), bool)) & (_ALL if p.active is None else p.active)
        for p in latents
    }


def unused(transforms: Coordinates, used: Mapping[Leaf, np.ndarray]) -> np.ndarray:
    """The coordinates that lead to no used cell, with the axes (data set, coordinate)."""
    marked = [(node, used[leaf]) for leaf, node in transforms.values.items()]
    read = Reach(transforms.values.values()).upstream(marked)
    return ~read.get(transforms.leaf, np.zeros((1, transforms.leaf.size), bool))


def pinning(idle: np.ndarray, estimate: Leaf) -> list[Node]:
    """-q^2 / 2 for the coordinates that a data set does not use: they have a peak, which adds 0."""
    return [g.apply("*", g.apply("*", -0.5, as_node(idle)), g.apply("square", estimate))] if idle.any() else []


def lacking(node: Node, used: Mapping[Leaf, np.ndarray]) -> np.ndarray:
    """Which elements depend on a cell that has no estimate, with the axes (data set, element)."""
    absent = {leaf: ~used.get(leaf, np.zeros((1, leaf.size), bool)) for leaf in node.leaves}
    return Reach([node]).downstream(absent).get(node, _NONE) | np.zeros(node.size, bool)
