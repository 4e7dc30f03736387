"""The one unit of cost: elements computed. It reads no clock, so a choice by cost is the same in every run."""

from __future__ import annotations

from collections.abc import Iterable

from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Leaf, Node, dependants

GRADIENT = 3  # a value with its gradient, in evaluations of the value
_OVERHEAD = 8  # of starting an array operation, however short the array


def operations(needs: Iterable[Node | Index], moving: Iterable[Leaf] | None = None) -> int:
    """The cost of evaluating some nodes, or of evaluating them again after the `moving` leaves have changed."""
    roots = [need for need in needs if isinstance(need, Node)]
    leaves = frozenset().union(*(root.leaves for root in roots)) if moving is None else frozenset(moving)
    return sum(node.work + _OVERHEAD for node in dependants(roots, leaves) if node.children)
