"""Solves definitions that refer to themselves, by putting their elements in levels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import scipy.sparse as sparse

import jaxgibbs.graph.algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.depends import element_graph
from jaxgibbs.graph.index import Index, ranges
from jaxgibbs.graph.nodes import (
    OVERHEAD,
    Apply,
    Concat,
    Head,
    Leaf,
    Node,
    Recurrence,
    Take,
    dependants,
    is_drawn,
    ordered,
)
from jaxgibbs.graph.ranges import within
from jaxgibbs.library.records import NONNEGATIVE, POSITIVE, REAL
from jaxgibbs.numerics import connected

# Nodes that an unrolled recursion may take. Unrolled, it shows exactly which cells each element reads, which is worth
# more when the unknowns are discrete and move one colour at a time.
_UNROLLED, _UNROLLED_DISCRETE = 120, 600
_REPEATED = 2  # times as many, counting the selections of what the levels read besides each other
_MASKED = 2  # what a slot costs if masks pick its branch, against one that computes both


class Cycle(Exception):
    """Some cells depend on themselves."""

    def __init__(self, cells: list[tuple[Leaf, int]]) -> None:
        self.cells = cells


def check_acyclic(graph: sparse.csr_array, first: Mapping[Leaf, int]) -> None:
    labels = connected.on_cycles(graph)
    if (cyclic := labels >= 0).any():
        inside = labels == labels[cyclic.argmax()]
        found = {leaf: np.flatnonzero(inside[start : start + leaf.size]) for leaf, start in first.items()}
        raise Cycle([(leaf, int(cell)) for leaf, cells in found.items() for cell in cells[:3]])


def levels_of(definitions: Sequence[tuple[Leaf, Node]]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each cell of each leaf, the length of the longest chain of such cells below it, and of any linked to it."""
    graph, first = element_graph([(leaf, np.arange(leaf.size), body) for leaf, body in definitions])
    check_acyclic(graph, first)
    is_cell = np.zeros(graph.shape[0], int)
    for leaf, start in first.items():
        is_cell[start : start + leaf.size] = 1
    readers = graph.T.tocsr()
    starts, targets, step = readers.indptr.tolist(), readers.indices.tolist(), is_cell.tolist()
    waiting, level = np.diff(graph.indptr).tolist(), [0] * graph.shape[0]
    ready = [vertex for vertex, count in enumerate(waiting) if not count]
    for vertex in ready:
        above = level[vertex] + step[vertex]
        for reader in targets[starts[vertex] : starts[vertex + 1]]:
            level[reader] = max(level[reader], above)
            waiting[reader] -= 1
            if not waiting[reader]:
                ready.append(reader)
    count, series = connected.components(graph)
    levels, lengths = np.array(level), np.zeros(count, int)
    np.maximum.at(lengths, series, levels)
    cells = [slice(first[leaf], first[leaf] + leaf.size) for leaf, _ in definitions]
    return [levels[own] for own in cells], [lengths[series[own]] for own in cells]


def _schedule(body: Node, level: np.ndarray, depth: int) -> Index:
    level = level[: body.rows] if is_drawn(body) else level
    order, counts = np.argsort(level, kind="stable"), np.bincount(level, minlength=depth)
    table = np.full((depth, counts.max()), -1)
    table[level[order], ranges(np.zeros(depth, int), counts)] = order
    return Index.of(table)


def _is_nonlinear_process(heads: Sequence[Leaf], bodies: Sequence[Node], others: frozenset[Leaf]) -> bool:
    """Whether new continuous noise enters each step, and not as a sum. Only a loop shows the states then."""
    noise = frozenset(leaf for leaf in others if 2 * leaf.size > heads[0].size)
    if not noise or any(leaf.range.whole for leaf in others):
        return False
    parts = linear.split(map(linear.Part.whole, bodies), noise | frozenset(heads), thorough=True)[0]
    return not all(isinstance(part.node, Leaf) for part in parts)


class _Levelled:
    """Definitions, with the level of each cell and the length of its series."""

    def __init__(self, heads: Sequence[Leaf], bodies: Sequence[Node]) -> None:
        self.heads, self.bodies = heads, bodies
        self.levels, self.lengths = levels_of(list(zip(heads, bodies, strict=True)))
        self.depth = max(int(level.max()) for level in self.levels) + 1

    @property
    def slots(self) -> int:
        """What a loop computes, with each level padded to the widest."""
        return self.depth * sum(int(np.bincount(level).max()) + OVERHEAD for level in self.levels)


def solve(definitions: Sequence[tuple[Leaf, Node]]) -> dict[Leaf, Node]:
    """Values for leaves, each of which equals a body that may read any of them."""
    heads, bodies = [leaf for leaf, _ in definitions], [body for _, body in definitions]
    others = frozenset().union(*(body.leaves for body in bodies)) - set(heads)
    inside = dependants(bodies, frozenset(heads))
    if not any(isinstance(node, Apply) and g.is_steered(node.function, node.children) for node in inside):
        exact = _Levelled(heads, bodies)
        return dict(zip(heads, _short(exact, others) or _looped(exact), strict=True))
    # With plain leaves for heads, each cell reads only the branch that its data take.
    plain = {head: Leaf(head.name, head.size, head.range, finite=head.finite) for head in heads}
    try:
        exact = _Levelled([*plain.values()], [*map(g.Substitution(plain), bodies)])
    except Cycle as cycle:
        original = dict(zip(plain.values(), heads, strict=True))
        raise Cycle([(original[leaf], cell) for leaf, cell in cycle.cells]) from None
    return dict(zip(heads, _short(exact, others) or _looped(_cheaper(exact, heads, bodies, others)), strict=True))


def _cheaper(exact: _Levelled, heads: Sequence[Leaf], bodies: Sequence[Node], others: frozenset[Leaf]) -> _Levelled:
    """The definitions with only the branches that their data take, or with both.

    Both keep the levels alike, as in a learning rule that updates the chosen option and lets the others decay. But
    where a branch starts a new series, as in data with one row for each subject and trial, they make one long series.
    Discrete unknowns need to know exactly what each cell reads.
    """
    if any(leaf.range.whole for leaf in others):
        return exact
    try:
        both = _Levelled(heads, bodies)
    except Cycle:
        return exact
    return both if both.slots <= _MASKED * exact.slots else exact


def _short(own: _Levelled, others: frozenset[Leaf]) -> list[Node] | None:
    """The values of the heads written out level by level, unless that takes too many nodes."""
    heads, bodies, depth = own.heads, own.bodies, own.depth
    budget = _UNROLLED_DISCRETE if any(leaf.range.whole for leaf in others) else _UNROLLED
    small = depth * len(dependants(bodies, frozenset(heads))) <= budget
    short = depth <= 3 or (small and not _is_nonlinear_process(heads, bodies, others))
    if not short or any(map(is_drawn, bodies)):
        return None
    values = list(_unroll(heads, bodies, own.levels, depth).values())
    # Where series end on different levels, each level selects from all the earlier ones again, at a quadratic cost.
    size = len(dependants(values, others)) - len(dependants(bodies, others))
    return values if depth <= 3 or budget == _UNROLLED_DISCRETE or size <= _REPEATED * budget else None


def _looped(own: _Levelled) -> list[Node]:
    """The values of the heads, as selections from one loop.

    Cells are renumbered level by level, so that the algebra lays the data out as the loop reads it. The longest
    series come first, so that each keeps its place in the level when others end.
    """
    orders = [
        np.arange(body.size) if is_drawn(body) else np.lexsort((-length, level))
        for body, level, length in zip(own.bodies, own.levels, own.lengths, strict=True)
    ]
    places = [np.argsort(order) for order in orders]
    heads, bodies = _renumbered(own.heads, [*map(g.take, own.bodies, orders)], places)
    levels = map(np.take, own.levels, orders)
    schedules = tuple(_schedule(body, level, own.depth) for body, level in zip(bodies, levels, strict=True))
    whole = g.recurrence(heads, bodies, schedules, own.depth)
    offsets = np.cumsum([0] + [head.size for head in heads])
    return [g.take(whole, offset + at) for offset, at in zip(offsets, places, strict=False)]


def reordered_once(source: Node, index: Index) -> Node | None:
    """For a selection from a series joined to its first values, an equal one that reads the loop's result directly."""

    def reorders(part: Node) -> bool:
        return isinstance(part, Take) and isinstance(part.source, Recurrence) and part.index.is_stored

    if not isinstance(source, Concat) or not any(map(reorders, source.children)):
        return None
    whole = Concat(tuple(part.children[0] if reorders(part) else part for part in source.children))
    places = [part.tables[0].array if reorders(part) else np.arange(part.size) for part in source.children]
    return Take(whole, Index.of(np.concatenate([*map(np.add, places, whole.offsets)])[index.array]))


def _renumbered(
    heads: Sequence[Leaf], bodies: Sequence[Node], places: Sequence[np.ndarray]
) -> tuple[tuple[Leaf, ...], list[Node]]:
    """New heads, with the old cells at some places, and the bodies in terms of them.

    Bodies that are finite and within a range whenever their heads are, are so on every level by induction. That drops
    the checks of a variance or a population that stays positive, and lets logs undo what is computed from it.
    """

    def attempt(new: tuple[Leaf, ...]) -> tuple[tuple[Leaf, ...], list[Node]]:
        renumber = g.Substitution({head: g.take(own, at) for head, own, at in zip(heads, new, places, strict=True)})
        return new, [*map(renumber, bodies)]

    if not any(map(is_drawn, bodies)) and not any(head.finite for head in heads):
        for values in (POSITIVE, NONNEGATIVE, REAL):
            assumed = tuple(Head(head.name, head.size, values) for head in heads)
            for head in assumed:
                head.regular, head.compounds = False, True
            found = attempt(assumed)
            if all(body.finite and within(body.range, values) for body in found[1]):
                return found
    return attempt(tuple(Head(head.name, head.size, head.range, finite=head.finite) for head in heads))


def unrolled(node: Recurrence, bodies: Sequence[Node]) -> Node:
    """A recurrence written out level by level, with these bodies in place of its own."""
    levels = [np.zeros(head.size + 1, int) for head in node.heads]  # the spare cell takes the padding
    for own, schedule in zip(levels, node.schedules, strict=True):
        own[schedule.array.reshape(node.levels, -1)] = np.arange(node.levels)[:, None]
    values = _unroll(node.heads, bodies, [own[:-1] for own in levels], node.levels)
    return g.concat([values[head] for head in node.heads])


def _unroll(
    heads: Sequence[Leaf], bodies: Sequence[Node], levels: Sequence[np.ndarray], depth: int
) -> dict[Leaf, Node]:
    parts: dict[Leaf, list[tuple[Node, np.ndarray]]] = {head: [] for head in heads}
    values: dict[Leaf, Node] = {}
    for now in range(depth):
        known = g.Substitution(values)
        for head, body, level in zip(heads, bodies, levels, strict=True):
            if (at := np.flatnonzero(level == now)).size:
                parts[head].append((known(g.take(body, at)), at))
        values = {
            head: g.merge([*parts[head], (g.literal(np.nan), np.flatnonzero(level > now))])
            for head, level in zip(heads, levels, strict=True)
        }
    return values


def resolve(definitions: Mapping[Leaf, Node]) -> dict[Leaf, Node]:
    """As `solve`, for definitions of which only some read each other in a circle. The rest are substituted in turn."""
    leaves = list(definitions)
    number = {leaf: k for k, leaf in enumerate(leaves)}
    parents = [sorted(number[leaf] for leaf in body.leaves if leaf in number) for body in definitions.values()]
    starts, flat = np.cumsum([0, *map(len, parents)]), np.array([k for own in parents for k in own], np.int32)
    graph = sparse.csr_array((np.ones(flat.size), flat, starts), shape=(len(leaves), len(leaves)))
    labels = sparse.csgraph.connected_components(graph, connection="strong")[1] if leaves else flat
    members = g.groups(labels)
    values: dict[Leaf, Node] = {}
    for label in ordered(members, lambda label: [int(labels[p]) for k in members[label] for p in parents[k]]):
        known = g.Substitution(values)
        group = [(leaves[k], known(definitions[leaves[k]])) for k in members[label]]
        values |= solve(group) if len(group) > 1 or group[0][0] in group[0][1].leaves else dict(group)
    return values
