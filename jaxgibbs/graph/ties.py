"""Gives a node one value where it meets itself, as in `C[k] - C[1]` or `equals(x[k], max(x[]))`.

The algebra computes a selection such as `C[1]` apart from the whole, and XLA makes further copies. Each may round
differently. Where an element can be on both sides, both are made to read one stored array.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

import jaxgibbs.graph.algebra as g
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Apply, Concat, Node, Pick, Reduce, Rowwise, Take, ordered
from jaxgibbs.library.operators import BY_NAME

SHOW_TIES = {"-", "/", "<", "<=", ">", ">=", "==", "!=", "equals"}  # functions for which equal arguments are special

Origin = tuple[Node, np.ndarray]  # a node and some of its elements


def _copied(node: Node) -> Sequence[Node]:
    """The children of which a node only chooses elements."""
    match node:
        case Take() | Concat() | Reduce(operation="min" | "max") | Apply(name="minimum" | "maximum" | "stored"):
            return node.children
        case Apply(name="ifelse"):
            return node.children[1:]
        case Pick():
            return [node.options]
        case Rowwise() if node.signature.name == "sort":
            return node.children
    return ()


def only_chooses(node: Node) -> bool:
    return bool(_copied(node))


def _origin(node: Node) -> Origin:
    """The largest node that this one is known to be a selection of."""
    elements = np.arange(node.size)
    while node.origin:
        node, index = node.origin
        elements = index.array[elements]
    return node, elements


def _computed(side: Node) -> dict[Node, Origin]:
    """The results of arithmetic that a side chooses from."""
    ends = [node for node in ordered([side], _copied) if node.leaves and not _copied(node)]
    return {node: _origin(node) for node in ends if not node.is_source}


def _roots(side: Node) -> set[Node]:
    return {root for root, _ in _computed(side).values()}


def _identities(node: Node) -> np.ndarray | None:
    """A number for each element that tells which element of which node it is; None if that is not fixed."""
    if not _copied(node) or not node.leaves:
        root, elements = _origin(node)
        return (root.id << 32) + elements.astype(np.int64) if node.leaves else np.full(node.size, -1)
    if not isinstance(node, Take | Concat) and getattr(node, "name", "") != "stored":
        return None
    parts = []
    for child in node.children:
        if (part := _identities(child)) is None:
            return None
        parts.append(part)
    return parts[0][node.index.array] if isinstance(node, Take) else np.concatenate(parts)


def operands(function: str, a: Node, b: Node) -> list[Node]:
    """The arguments of an elementwise function. `Q[k] - Q[k - 1]` is left alone, as no element meets itself."""
    if a.leaves.isdisjoint(b.leaves) or _roots(a).isdisjoint(_roots(b)):
        return [a, b]
    first, second = _identities(a), _identities(b)
    if first is not None and second is not None and not ((first == second) & (first >= 0)).any():
        return [a, b]
    a, b = together([a, b])
    if function == "/":  # XLA would multiply by the reciprocal of a repeated divisor
        b = g.as_written(BY_NAME["stored"], [g.spread(b, max(a.size, b.size))])
    return [a, b]


def together(sides: Sequence[Node]) -> list[Node]:
    """Equal nodes, in which whatever more than one of them chooses from is computed once and stored."""
    reads: dict[Node, dict[int, list[tuple[Node, np.ndarray]]]] = {}
    for number, side in enumerate(sides):
        for node, (root, elements) in _computed(side).items():
            reads.setdefault(root, {}).setdefault(number, []).append((node, elements))
    done: dict[Node, Node] = {}
    for root, by_side in reads.items():
        if len(by_side) > 1 and not root.range.whole:
            parts = list(itertools.chain(*by_side.values()))
            used = np.unique(np.concatenate([elements for _, elements in parts]))
            kept = g.as_written(BY_NAME["stored"], [g.take(root, used)])
            done |= {node: g.select(kept, Index.of(np.searchsorted(used, elements))) for node, elements in parts}
    if not done:
        return list(sides)
    for node in ordered(sides, _copied):
        children = [done.get(child, child) for child in node.children]
        if _copied(node) and children != list(node.children):
            done[node] = _with_children(node, children)
    return [done.get(side, side) for side in sides]


def _with_children(node: Node, children: list[Node]) -> Node:
    """As `rebuild`, but moves no selection below a stored node."""
    if isinstance(node, Take):
        return g.select(children[0], node.index)
    if isinstance(node, Apply):
        return children[0] if node.name == "stored" else g.as_written(node.function, children)
    return g.rebuild(node, children)
