"""Proves a log density concave, by the rules of disciplined convex programming (Grant, Boyd and Ye 2006).

Every local optimum is then the global one, so that one start is enough. This covers most generalised linear models.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from enum import Flag

from jaxgibbs.compiler.factors import Factor
from jaxgibbs.estimate.terms import Term
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Apply, Concat, Leaf, Node, Pick, Reduce, Segment, Take, dependants
from jaxgibbs.graph.rewrites import PRODUCTS
from jaxgibbs.library.continuous import NORMAL


class Bend(Flag):
    """What is proved of every element of a node."""

    UNKNOWN = 0
    CONVEX = 1
    CONCAVE = 2
    AFFINE = 3


_OPPOSITE = {Bend.CONVEX: Bend.CONCAVE, Bend.CONCAVE: Bend.CONVEX}
_RISING = {"exp": Bend.CONVEX, "softplus": Bend.CONVEX, "log": Bend.CONCAVE, "log_phi": Bend.CONCAVE}
_OF_AFFINE = {"square": Bend.CONVEX, "abs": Bend.CONVEX, "log1m": Bend.CONCAVE}
_POWERS = {"pow", "square", "sqrt", "/", *PRODUCTS}


def _negated(bend: Bend) -> Bend:
    return _OPPOSITE.get(bend, bend)


def _common(bends: Iterable[Bend]) -> Bend:
    return functools.reduce(operator.and_, bends)


def _scaled(bend: Bend, factor: Node) -> Bend:
    if factor.leaves:
        return Bend.UNKNOWN
    if factor.range.lower >= 0:
        return bend
    return _negated(bend) if factor.range.upper <= 0 else bend & _negated(bend)


def _of_call(name: str, arguments: Sequence[Node], bends: Sequence[Bend]) -> Bend:
    if name == "+":
        return _common(bends)
    if name in ("-", "neg"):
        return _common([*bends[:-1], _negated(bends[-1])])
    if name in PRODUCTS:
        return _scaled(bends[0], arguments[1]) | _scaled(bends[1], arguments[0])
    if name == "/":
        return _scaled(bends[0], arguments[1])
    if name == "ifelse" and not arguments[0].leaves:
        return _common(bends)
    if name in _RISING:
        return _RISING[name] & bends[0]
    return _OF_AFFINE.get(name, Bend.UNKNOWN) if bends[0] == Bend.AFFINE else Bend.UNKNOWN


def _bends(roots: Sequence[Node]) -> list[Bend]:
    """In all the unknowns together."""
    known: dict[Node, Bend] = {}
    for node in dependants(roots, frozenset().union(*(root.leaves for root in roots))):
        bends = [known.get(child, Bend.AFFINE) for child in node.children]
        adds = isinstance(node, Segment) or (isinstance(node, Reduce) and node.operation == "sum")
        selects = isinstance(node, Take | Concat) or (isinstance(node, Pick) and not node.choice.leaves)
        if isinstance(node, Leaf):
            known[node] = Bend.AFFINE
        elif isinstance(node, Apply):
            known[node] = _of_call(node.name, node.children, bends)
        else:
            known[node] = _common(bends) if adds or selects else Bend.UNKNOWN
    return [known.get(root, Bend.AFFINE) for root in roots]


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
    return (
        powers and precision.size == 1 and mean.leaves.isdisjoint(precision.leaves) and _bends([mean]) == [Bend.AFFINE]
    )


def is_unimodal(terms: Sequence[Term]) -> bool:
    """Whether the sum of some terms is proved to have no optimum but the global one."""
    moving = [term for term in terms if term.node.leaves]
    if any(leaf.range.whole for term in moving for leaf in term.node.leaves):
        return False
    if len(moving) == 1 and _is_least_squares(moving[0].factor):
        return True
    return all(Bend.CONCAVE in bend for bend in _bends([term.node for term in moving]))
