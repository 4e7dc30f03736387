"""Finds the nodes of which a reader may discard elements that are not finite, as an untaken branch or a mask does.

Such nodes are marked as `guarded`, and `slopes.py` then keeps their derivatives finite.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jaxgibbs.graph import ranges
from jaxgibbs.graph.nodes import Apply, Constant, Node, Pick, Recurrence, Take, ordered
from jaxgibbs.graph.postponed import shape_of


def with_guards(node: Node) -> Node:
    """A new node, after marking whatever it may discard."""
    match node:
        case Apply() if node.leaves:
            _guard_arguments(node)
        case Pick() if not node.options.stays_finite:
            _guard([node.options])
        case Recurrence() if node.reads_infinity or any(head.guarded for head in node.heads):
            _guard(node.children)
    return node


def _guard_arguments(node: Apply) -> None:
    first, last = node.children[0], node.children[-1]
    if node.name == "ifelse":
        _guard(node.children[1:])
    elif node.name == "minimum":  # a ceiling on an exp is there because it may overflow
        for x in _factors(first) + _factors(last):
            x.guarded |= isinstance(x, Apply) and x.name == "exp"
    elif node.name in ("*", "product"):
        _guard(x for factor, x in ((first, last), (last, first)) if _masks(factor, x))
    elif node.name in ("/", "log") and _has_zero_data(last):
        node.reads_infinity = node.guarded = True
    elif node.name in ("sqrt", "^") and (_has_zero_data(first) or _has_switch(first)):  # as in sqrt(b * dose)
        node.guarded = True


def _guard(roots: Iterable[Node]) -> None:
    """Marks nodes, and all below them, as having elements that a reader may discard."""

    def fresh(nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if node.leaves and not node.regular and not node.guarded_below]

    for node in ordered(fresh(roots), lambda node: fresh((*node.children, *node.inputs))):
        node.guarded = node.guarded_below = True


def _factors(node: Node) -> list[Node]:
    """The nodes of which an exact 0 makes an element of this one 0."""

    def below(node: Node) -> Sequence[Node]:
        if isinstance(node, Apply) and node.name in ("*", "product", "neg", "/"):
            return node.children[:1] if node.name == "/" else node.children
        return node.children if isinstance(node, Take) else ()

    return ordered([node], below)


def _has_zero_data(node: Node) -> bool:
    return any(isinstance(x, Constant) and x.has_zero for x in _factors(node))


def _has_switch(node: Node) -> bool:
    """Whether a factor is a whole number that varies and may be 0, such as an indicator."""
    return any(x.leaves and x.range.whole and not ranges.nonzero(x.range) for x in _factors(node))


def is_mask(node: Node) -> bool:
    """Whether a node is data of a batch with some zeros, which is how a data set leaves out a row."""
    data = node.source if isinstance(node, Take) else node
    return isinstance(data, Constant) and len(shape_of(data)) > 1 and data.has_zero


def _masks(factor: Node, other: Node) -> bool:
    """Whether an exact 0 in one factor of a product may hide an element of the other that is not finite."""
    if other.regular or other.guarded_below:
        return False
    return is_mask(factor) or (not other.stays_finite and (_has_zero_data(factor) or _has_switch(factor)))
