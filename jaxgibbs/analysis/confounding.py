"""Finds the fixed effects that data cannot tell from random ones, as in `avg + dev[i]` or `b * dose[i] + u[i]`.

Linear predictors read the random effects u and the other unknowns b as Z u + X b. Where X is about Z A, the data see
only u + A b, which is what hierarchical centring would have sampled (Gelfand, Sahu and Carlin 1995).
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.linear import Part
from jaxgibbs.graph.nodes import Apply, Leaf, Node, dependants
from jaxgibbs.graph.rewrites import PRODUCTS

_EXPLAINED = 0.5  # the share of a column's sum of squares above which the random effects can stand in for it
_RIDGE = 1e-9  # for effects that the predictors do not identify, such as a slope from one visit
_NEGLIGIBLE = 1e-6  # of the largest entry in a column of A


def _predictors(terms: Sequence[Node], leaf: Leaf) -> list[Node]:
    """The arguments that read a leaf, of the functions that are not linear."""

    def is_linear(node: Apply) -> bool:
        is_scaling = node.name in PRODUCTS and not all(child.leaves for child in node.children)
        return is_scaling or node.name in ("+", "-", "neg", "stored")

    nodes = [node for node in dependants(terms, leaf.leaves) if isinstance(node, Apply) and not is_linear(node)]
    return list(dict.fromkeys(child for node in nodes for child in node.children if leaf in child.leaves))


def _matrix(entries: Sequence[tuple[Part, int, int]], shape: tuple[int, int]) -> sparse.csc_array:
    """From parts, each with its first row and its first column."""
    values = np.concatenate([np.broadcast_to(g.value_of(part.weight), part.target.shape) for part, _, _ in entries])
    rows = np.concatenate([part.target + row for part, row, _ in entries])
    return sparse.csc_array((values, (rows, np.concatenate([p.elements + at for p, _, at in entries]))), shape=shape)


def shared_part(terms: Sequence[Node], effects: Leaf, others: Leaf) -> Node | None:
    """For each effect, the cell of the `others` that is added wherever it is read, as in u[i] + v[i], or else 0.

    None unless the terms read the others in that way alone. Columns are matched by their products with a fixed vector.
    """
    marks, generator = {leaf: np.zeros(leaf.size) for leaf in (effects, others)}, np.random.default_rng(0)
    for node in dict.fromkeys([*_predictors(terms, effects), *_predictors(terms, others)]):
        rows = generator.uniform(1, 2, node.size)
        for part in linear.split([Part.whole(node, np.arange(node.size))], node.leaves, thorough=True)[0]:
            if isinstance(part.node, Leaf) and part.node in marks:
                weights = np.atleast_2d(g.value_of(part.weight)).mean(axis=0)
                np.add.at(marks[part.node], part.elements, weights * rows[part.target])
    read, order = np.flatnonzero(marks[others]), np.argsort(marks[effects])
    wanted = marks[others][read]
    found = order[np.searchsorted(marks[effects][order], wanted - 1e-13 * np.abs(wanted)).clip(max=effects.size - 1)]
    if not read.size or np.unique(found).size < read.size or not np.allclose(marks[effects][found], wanted, 1e-12, 0):
        return None
    return g.merge([(g.take(others, read), found), (g.literal(0), np.setdiff1d(np.arange(effects.size), found))])


def confounded_part(terms: Sequence[Node], effects: Leaf, others: frozenset[Leaf]) -> Node | None:
    """A b for some effects, where b is made of the `others` and has few cells; None if that is 0."""
    from scipy.sparse.linalg import splu

    random, fixed = list[tuple[Part, int, int]](), list[tuple[Part, int, int]]()
    starts, rows, columns = dict[Node, int](), 0, 0
    for node in _predictors(terms, effects):
        parts = linear.split([Part.whole(node, np.arange(node.size))], node.leaves, thorough=True)[0]
        parts = [part for part in parts if part.weight.finite and g.value_of(part.weight).ndim == 1]
        if own := [(part, rows, 0) for part in parts if part.node is effects]:
            for part in (part for part in parts if part.node.leaves <= others and part.node.size**2 < effects.size):
                if part.node not in starts:
                    starts[part.node], columns = columns, columns + part.node.size
                fixed.append((part, rows, starts[part.node]))
            random, rows = random + own, rows + node.size
    if not fixed:
        return None
    z, x = _matrix(random, (rows, effects.size)), _matrix(fixed, (rows, columns))
    if np.bincount(z.indices).max() ** 2 > effects.size:  # a long sum of effects would make Z' Z dense
        return None
    gram, cross = z.T @ z, (z.T @ x).toarray()
    ridge = sparse.diags_array(np.where(gram.diagonal() > 0, _RIDGE * gram.diagonal(), 1.0))
    a = splu((gram + ridge).tocsc()).solve(cross)
    a *= np.sum(a * cross, axis=0) > _EXPLAINED * (x * x).sum(axis=0)
    column, cell = np.nonzero((np.abs(a) > _NEGLIGIBLE * np.abs(a).max(axis=0)).T)
    if not cell.size:
        return None
    part = Part(g.concat(list(starts)), column, g.constant(a[cell, column]), cell)
    return part.as_product(effects.size) or part.total(effects.size)
