"""Which elements depend on which, without ever listing the pairs that a long sum couples."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.graph.nodes import Apply, Leaf, Link, Node, Pick, Recurrence, Rowwise, dependants, ordered
from jaxgibbs.numerics import connected

_MOST_PAIRS = 20_000_000
_series: weakref.WeakKeyDictionary[Recurrence, list[Link]] = weakref.WeakKeyDictionary()


class Entangled(Exception):
    """Too many elements depend on too many cells to list."""


def _linked(roots: Iterable[Node], leaves: frozenset[Leaf]) -> list[Node]:
    """As `dependants`, but passes over the inside of a recurrence."""

    def below(node: Node) -> list[Node]:
        children = node.inputs if isinstance(node, Recurrence) else node.children
        return [child for child in children if not child.leaves.isdisjoint(leaves)]

    return ordered([root for root in roots if not root.leaves.isdisjoint(leaves)], below)


def _incidence(rows: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """Column `j` has its one entry in row `rows[j]`."""
    return sparse.csr_array((np.ones(rows.size, bool), (rows, np.arange(rows.size))), shape=shape)


def _series_links(node: Recurrence) -> list[Link]:
    """Links that keep apart the series of a recurrence which never read each other, such as those of two subjects."""
    if node in _series:
        return _series[node]
    if any(body.leaves.isdisjoint(node.heads) for body in node.children):
        return node.links()
    graph, first = wiring(node)
    count, series = connected.components(graph)
    readers: dict[Node, list[tuple[Node, Link]]] = {}
    for reader in first:
        for link in reader.links():
            if link.child in node.fixed:
                readers.setdefault(node.fixed[link.child], []).append((reader, link))
    cells = np.concatenate([series[first[head] : first[head] + head.size] for head in node.heads])
    links = []
    for child in node.inputs:
        # The vertices are the series, the child's elements, and the groups of each link between the two.
        edges, end = [], count + child.size
        for reader, link in readers[child]:
            own, below = np.arange(reader.size), np.arange(link.child.size)
            elements = below if link.child is child else link.child.tables[0].array
            edges.append((series[first[reader] + own], end + (own if link.own_group is None else link.own_group)))
            edges.append((count + elements, end + (below if link.child_group is None else link.child_group)))
            end += link.groups
        groups, group = connected.components(_graph(edges, end))
        links.append(Link(child, groups, group[count : count + child.size], group[cells]))
    return _series.setdefault(node, links)


def _graph(edges: Sequence[tuple[np.ndarray, np.ndarray]], count: int) -> sparse.csr_array:
    tails, ends = (np.concatenate([np.zeros(0, int), *(edge[side] for edge in edges)]) for side in (0, 1))
    return sparse.csr_array((np.ones(tails.size, bool), (tails, ends)), shape=(count, count))


def reads(roots: Sequence[Node], units: Mapping[Leaf, np.ndarray], count: int) -> list[sparse.csr_array]:
    """For each root, which of `count` units each element reads. `units` gives the unit of each cell of some leaves."""
    known: dict[Node, sparse.csr_array] = {}
    for node in _linked(roots, frozenset(units)):
        if isinstance(node, Leaf):
            known[node] = _incidence(units[node], (count, node.size)).T.tocsr()
            continue
        for link in _series_links(node) if isinstance(node, Recurrence) else node.links():
            if link.child not in known:
                continue
            matrix = known[link.child]
            if link.child_group is not None:
                matrix = _incidence(link.child_group, (link.groups, link.child.size)) @ matrix
            if link.own_group is not None:
                if np.diff(matrix.indptr)[link.own_group].sum() > max(_MOST_PAIRS, 8 * node.size):
                    raise Entangled
                matrix = matrix[link.own_group]
            known[node] = known[node] + matrix if node in known else matrix
    return [known[root] if root in known else sparse.csr_array((root.size, count), dtype=bool) for root in roots]


def upstream(marked: Iterable[tuple[Node, np.ndarray]], leaves: frozenset[Leaf]) -> dict[Leaf, np.ndarray]:
    """The cells of the leaves that some marked elements read. A mask may have leading axes."""
    masks: dict[Node, np.ndarray] = {}

    def mark(node: Node, mask: np.ndarray) -> None:
        masks[node] = masks[node] | mask if node in masks else mask

    for node, mask in marked:
        mark(node, mask)
    for node in reversed(_linked(list(masks), leaves)):
        for link in node.links():
            if not link.child.leaves.isdisjoint(leaves):
                mask = masks[node]
                if link.own_group is not None:
                    *lead, own = np.nonzero(mask)
                    mask = np.zeros((*mask.shape[:-1], link.groups), bool)
                    mask[(*lead, link.own_group[own])] = True
                mark(link.child, mask if link.child_group is None else mask[..., link.child_group])
    return {leaf: masks[leaf] for leaf in leaves if leaf in masks}


def downstream(root: Node, node: Node, marked: np.ndarray) -> np.ndarray:
    """The elements of a root that read some marked elements of a node below it. The masks have one leading axis."""
    masks = {node: marked}
    for reader in _linked([root], node.leaves):
        for link in reader.links() if masks.keys() & reader.children else ():
            if (mask := masks.get(link.child)) is not None:
                if link.child_group is not None:
                    mask = (_incidence(link.child_group, (link.groups, link.child.size)) @ mask.T).T
                masks[reader] = masks.get(reader, False) | (mask if link.own_group is None else mask[:, link.own_group])
    return masks[root]


def everywhere(nodes: Iterable[Node]) -> list[tuple[Node, np.ndarray]]:
    return [(node, np.ones(node.size, bool)) for node in nodes]


def element_graph(definitions: Sequence[tuple[Leaf, np.ndarray, Node]]) -> tuple[sparse.csr_array, dict[Leaf, int]]:
    """Edges from each element to those that it reads, and the first vertex of each leaf.

    A definition says that the given cells of a leaf read the elements of a node, one for one.
    """
    graph, first = _vertices(definitions)
    return graph, {leaf: first[leaf] for leaf, _, _ in definitions}


def wiring(node: Recurrence, fixed: Iterable[Node] = ()) -> tuple[sparse.csr_array, dict[Node, int]]:
    """The `element_graph` of the inside of a recurrence, and of some nodes that its heads leave fixed."""
    return _vertices([(x, np.arange(x.size), body) for x, body in zip(node.heads, node.children, strict=True)], fixed)


def _vertices(
    definitions: Sequence[tuple[Leaf, np.ndarray, Node]], others: Iterable[Node] = ()
) -> tuple[sparse.csr_array, dict[Node, int]]:
    """As `element_graph`, with the first vertex of every node that reads the leaves, and of some others."""
    heads = list(dict.fromkeys(leaf for leaf, _, _ in definitions))
    leaves = frozenset(heads)
    first: dict[Node, int] = {}
    count = 0
    nodes = [*_linked([*heads, *(node for _, _, node in definitions)], leaves), *dict.fromkeys(others)]
    for node in nodes:
        first[node], count = count, count + node.size
    edges = [
        (first[leaf] + cells, first[node] + np.arange(node.size)) for leaf, cells, node in definitions if node in first
    ]
    for node in nodes:
        for link in node.links():
            if link.child not in first:
                continue
            own, child = first[node] + np.arange(node.size), first[link.child] + np.arange(link.child.size)
            if link.child_group is None:
                edges.append((own, child if link.own_group is None else child[link.own_group]))
            elif link.own_group is None:
                edges.append((own[link.child_group], child))
            else:
                edges += [(own, count + link.own_group), (count + link.child_group, child)]
                count += link.groups
    return _graph(edges, count), first


def deciders(node: Node) -> tuple[Node, ...]:
    """The children in which a node is not continuous, or has no derivative that JAX can take."""
    match node:
        case Pick():
            return (node.choice,)
        case Apply(name="ifelse"):
            return node.children[:1]
        case Apply() if not node.function.continuous:
            return node.children
        case Rowwise() if not node.signature.continuous:
            return node.children
    return ()


def jumping(node: Node) -> frozenset[Leaf]:
    """The leaves below a node's `deciders`."""
    return frozenset().union(*(child.leaves for child in deciders(node)))


def jumps(roots: Iterable[Node], leaves: frozenset[Leaf]) -> frozenset[Leaf]:
    """The leaves that reach some root through a step or a choice. `continuity.py` says which of them make it jump."""
    return leaves & frozenset().union(*map(jumping, dependants(roots, leaves)))


def colour(matrix: sparse.csr_array) -> np.ndarray:
    """First-fit colours for the columns, so that no row has two columns of one colour."""
    shared = matrix[np.diff(matrix.indptr) > 1]
    count = matrix.shape[1]
    if not shared.shape[0]:
        return np.zeros(count, int)
    if np.diff(shared.indptr).max() == count:
        return np.arange(count)
    columns = shared.tocsc()
    starts, rows = columns.indptr.tolist(), columns.indices.tolist()
    taken, colours = [0] * shared.shape[0], []
    for column in range(count):
        mine = rows[starts[column] : starts[column + 1]]
        used = 0
        for row in mine:
            used |= taken[row]
        free = ~used & (used + 1)
        for row in mine:
            taken[row] |= free
        colours.append(free.bit_length() - 1)
    return np.array(colours)
