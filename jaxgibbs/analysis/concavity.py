"""Proves that a log density has one optimum, so that one start is enough. Most generalised linear models do."""

from __future__ import annotations

from collections.abc import Sequence

from jaxgibbs.analysis.terms import Term
from jaxgibbs.compiler.factors import Factor
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.convexity import are_concave, is_affine
from jaxgibbs.graph.nodes import Apply, Leaf, dependants
from jaxgibbs.graph.rewrites import PRODUCTS
from jaxgibbs.library.continuous import NORMAL

_POWERS = {"pow", "square", "sqrt", "/", *PRODUCTS}


def _is_least_squares(factor: Factor) -> bool:
    """Normal rows with a linear mean and one precision, a power of its own unknown, have one maximum as well."""
    law = factor.law
    if law.distribution is not NORMAL or len(law.values) > 2 or not factor.x or factor.x.node.leaves:
        return False
    mean, precision = (g.single(value.flat(factor.rows.size)) for value in law.parameters)
    powers = all(
        node.range.lower >= 0
        if isinstance(node, Leaf)
        else isinstance(node, Apply) and node.name in _POWERS and sum(bool(x.leaves) for x in node.children) == 1
        for node in dependants([precision], precision.leaves)
    )
    return powers and precision.size == 1 and mean.leaves.isdisjoint(precision.leaves) and is_affine(mean)


def is_unimodal(terms: Sequence[Term]) -> bool:
    """Whether the sum of some terms is proved to have no optimum but the global one."""
    moving = [term for term in terms if term.node.leaves]
    if any(leaf.range.whole for term in moving for leaf in term.node.leaves):
        return False
    if len(moving) == 1 and _is_least_squares(moving[0].factor):
        return True
    return are_concave([term.node for term in moving])
