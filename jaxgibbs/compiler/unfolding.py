"""Opens solved recursions again. A closed one ties every input to every output, which can look like a cycle."""

from __future__ import annotations

from collections.abc import Sequence

from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Leaf, Node, Recurrence, dependants


def unfold(roots: Sequence[Node], leaves: frozenset[Leaf]) -> tuple[list[Node], dict[Leaf, Node]]:
    """The roots with new leaves for each recurrence that reads the given ones, and what each new leaf equals."""
    done: dict[Node, Node] = {}
    definitions: dict[Leaf, Node] = {}
    for node in dependants(roots, leaves):
        children = [done.get(child, child) for child in node.children]
        if isinstance(node, Recurrence):
            heads = {head: Leaf(head.name, head.size, finite=False) for head in node.heads}
            definitions.update(zip(heads.values(), map(g.Substitution(heads), children), strict=True))
            done[node] = g.concat(list(heads.values()))
        elif any(child in done for child in node.children):
            done[node] = g.rebuild(node, children)
    return [done.get(root, root) for root in roots], definitions
