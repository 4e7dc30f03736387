"""Decides, cell by cell, which unknowns the sweep needs and which can wait until a draw is kept."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxgibbs.compiler.calls import TOTAL, Law
from jaxgibbs.compiler.cycles import cycle_error
from jaxgibbs.compiler.layout import Statement
from jaxgibbs.compiler.relations import Relations
from jaxgibbs.compiler.unfolding import unfold
from jaxgibbs.errors import DataError, ModelError
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends, linear, recursion
from jaxgibbs.graph.index import elements_of
from jaxgibbs.graph.nodes import Concat, Leaf, Node, Take
from jaxgibbs.graph.symbolic import Value, opaque
from jaxgibbs.library.records import Array, Distribution, Formula


class Role(enum.IntEnum):
    OBSERVED = 0
    FORWARD = 1  # no observed descendant: simulated for kept draws
    CENSORED = 2  # only known to lie in an interval: integrated out, and simulated for kept draws
    FREE = 3
    TIED = 4  # a term of an observed sum
    PARTLY = 5  # a vector with some elements observed


@dataclass(eq=False)
class Site:
    """Rows of a stochastic statement that have one law. `elements` index its leaf, with the axes (element, row)."""

    statement: Statement
    rows: np.ndarray
    law: Law
    leaf: Leaf
    evidence: list[tuple[np.ndarray, Node, Node]] = field(default_factory=list)  # rows, and the interval of each

    def __post_init__(self) -> None:
        width, array = self.statement.width, self.statement.array
        self.elements = elements_of(self.rows, self.statement.scope.count, width).reshape(width, -1)
        self.cells = self.statement.cells[self.elements]
        self.given = array.always_given[self.cells]
        self.sometimes = (array.ever_given[self.cells] & ~self.given).any(axis=0)
        self.role = np.where(self.given.all(axis=0), Role.OBSERVED, Role.FORWARD)
        self.absorbed = np.zeros(self.rows.size, bool)

    def reading(self, values: list[Value]) -> Node:
        """A node, never evaluated, whose element for each row reads that row of the values."""
        moving = [value for value in values if any(node.leaves for node in value.nodes)]
        return opaque("reads", _never, moving).flat(self.rows.size) if moving else g.literal(0, self.rows.size)

    @functools.cached_property
    def parents(self) -> Node:
        return self.reading(self.law.values)

    def error(self, row: int, problem: str, remedy: str, kind: type[ModelError] = ModelError) -> ModelError:
        return kind(f"{self.statement.label(int(self.rows[row]))} {problem}", self.statement.relation.span, remedy)


def _never(xp: Any, *arguments: Array) -> Array:
    return np.zeros(())


@dataclass(frozen=True)
class Tie:
    """Cells of a leaf, and the row of an observed sum that each is a term of."""

    site: Site
    rows: np.ndarray
    leaf: Leaf
    cells: np.ndarray


def direct_reads(node: Node) -> list[tuple[Leaf, np.ndarray, np.ndarray]]:
    """Where a node is simply cells of leaves: each leaf, its cells, and their positions in the node."""
    found, pending = [], [(node, np.arange(node.size), np.arange(node.size))]
    while pending:
        node, cells, positions = pending.pop()
        if isinstance(node, Leaf):
            found.append((node, cells, positions))
        elif isinstance(node, Take):
            pending.append((node.source, node.index.array[cells], positions))
        elif isinstance(node, Concat):
            for k, at in g.groups(np.searchsorted(node.offsets, cells, side="right") - 1).items():
                pending.append((node.children[k], cells[at] - node.offsets[k], positions[at]))
    return found


@functools.cache
def _end_formula(record: Distribution, side: int) -> Formula:
    return lambda xp, *values: record.interval(xp, *values)[side]  # type: ignore[misc]


class Roles:
    """Gives every row of every site its role. The variables in `keep` stay in the sweep whatever their role."""

    def __init__(self, relations: Relations, keep: Collection[str]) -> None:
        self.sites = [
            Site(statement, rows, law, relations.leaves[statement])
            for statement, laws in relations.laws.items()
            for rows, law in laws
        ]
        self.ties: list[Tie] = []
        self._leaves = frozenset(relations.leaves.values())
        needed = self._needed(keep)
        self._absorb_indicators()
        read = depends.upstream([mark for site in self.sites for mark in self._marks(site, needed)], self._leaves)
        for site in self.sites:
            if site.law.distribution is TOTAL:
                self._tie(site)
        for site in self.sites:
            self._assign(site, needed, read, site.statement.array.name in keep)

    def _needed(self, keep: Collection[str]) -> dict[Leaf, np.ndarray]:
        """The unknown cells that are evidence, or have an observed descendant."""
        seen = [(site.parents, site.given.any(axis=0) | site.sometimes) for site in self.sites]
        marked = depends.upstream(seen, self._leaves)
        definitions = []
        for site in self.sites:
            if (unknown := ~site.given).any():
                definitions.append((site.leaf, site.elements[unknown], g.take(site.parents, np.nonzero(unknown)[1])))
                if site.law.censored or site.statement.array.name in keep:
                    marked[site.leaf] = np.array(marked.get(site.leaf, np.zeros(site.leaf.size, bool)))
                    marked[site.leaf][site.elements[unknown]] = True
        graph, first = depends.element_graph(definitions)
        try:
            recursion.check_acyclic(graph, first)
        except recursion.Cycle:
            self._check_unfolded(definitions)
        sources = [first[leaf] + np.flatnonzero(mask) for leaf, mask in marked.items() if leaf in first]
        found = recursion.reachable(graph, np.concatenate([np.zeros(0, int), *sources]))
        return {leaf: found[start : start + leaf.size] for leaf, start in first.items()}

    def _check_unfolded(self, definitions: list[tuple[Leaf, np.ndarray, Node]]) -> None:
        """A node may feed a recursion and depend on its earlier terms, as a missing value does in an ARMA model."""
        nodes, heads = unfold([node for _, _, node in definitions], self._leaves)
        opened = [(leaf, cells, node) for (leaf, cells, _), node in zip(definitions, nodes, strict=True)]
        opened += [(head, np.arange(head.size), body) for head, body in heads.items()]
        try:
            recursion.check_acyclic(*depends.element_graph(opened))
        except recursion.Cycle as cycle:
            owners = {site.leaf: site.statement for site in self.sites}
            raise cycle_error([(owners[leaf], cell) for leaf, cell in cycle.cells if leaf in owners]) from None

    def _absorb_indicators(self) -> None:
        """An observed `dinterval` or `dround` of an unknown becomes evidence on that unknown's own row."""
        taken = {site.leaf: np.zeros(site.leaf.size, bool) for site in self.sites}
        for site in self.sites:
            record, (first, *others) = site.law.distribution, site.law.parameters or (None,)
            if record.interval is None or first is None or site.statement.array.node is None:
                continue
            count = site.rows.size
            x = Value(g.take(site.statement.array.node, site.cells))
            ends = [opaque("interval", _end_formula(record, side), [x, *others]).flat(count) for side in (0, 1)]
            for leaf, cells, rows in direct_reads(first.flat(count)):
                for owner in (other for other in self.sites if other.leaf is leaf and other.statement.width == 1):
                    own = np.full(leaf.size, -1)
                    own[owner.rows] = np.arange(owner.rows.size)
                    once = np.zeros(cells.size, bool)
                    once[np.unique(cells, return_index=True)[1]] = True
                    at = np.flatnonzero(once & (own[cells] >= 0) & ~taken[leaf][cells] & ~site.sometimes[rows])
                    if at.size:
                        taken[leaf][cells[at]] = site.absorbed[rows[at]] = True
                        owner.evidence.append((own[cells[at]], g.take(ends[0], rows[at]), g.take(ends[1], rows[at])))

    def _marks(self, site: Site, needed: dict[Leaf, np.ndarray]) -> list[tuple[Node, np.ndarray]]:
        """What the rows with a density read, other than through an absorbed indicator."""
        live = site.given.any(axis=0) | site.sometimes
        if site.leaf in needed:
            live = live | needed[site.leaf][site.elements].any(axis=0)
        marks = [(site.parents, live & ~site.absorbed)]
        return [*marks, (site.reading(site.law.values[1:]), site.absorbed)] if site.absorbed.any() else marks

    def _tie(self, site: Site) -> None:
        total = site.law.parameters[0].flat(site.rows.size)
        remedy = "Make each term a different node with its own ~, and in one sum only."
        for part in linear.split([linear.Part.whole(total, np.arange(total.size))], self._leaves, thorough=True)[0]:
            weights = None if part.weight.leaves else g.value_of(part.weight)
            if not isinstance(part.node, Leaf) or weights is None or (weights != 1).any():
                raise site.error(0, "fixes a sum whose terms are not all plain nodes", remedy)
            self.ties.append(Tie(site, part.target, part.node, part.elements))
        own = [tie for tie in self.ties if tie.site is site]
        if len({tie.leaf.range.whole for tie in own}) > 1:
            raise site.error(0, "fixes a sum of discrete and continuous nodes", "Make them all of one kind.")
        for leaf in {tie.leaf for tie in own}:
            cells = np.concatenate([tie.cells for tie in self.ties if tie.leaf is leaf])
            if np.unique(cells).size < cells.size or any(s.leaf is leaf and s.statement.width > 1 for s in self.sites):
                raise site.error(0, f"fixes a sum in which {leaf.name} is a vector node, or is used twice", remedy)

    def _assign(self, site: Site, needed: dict[Leaf, np.ndarray], read: dict[Leaf, np.ndarray], kept: bool) -> None:
        record, unknown = site.law.distribution, site.role != Role.OBSERVED
        if not unknown.any():
            return
        site.role[unknown & needed[site.leaf][site.elements].any(axis=0)] = Role.FREE
        if record.log_cdf is not None and not kept:
            alone = ~read[site.leaf][site.elements[0]] if site.leaf in read else unknown
            site.role[(site.role == Role.FREE) & alone] = Role.CENSORED
        if record.support and not (record.rank or record.values.whole or kept) and (site.role == Role.FREE).any():
            problem = f"is unknown, and no update can move between the separate values of {record.name}"
            remedy = "Give a new node a dbern distribution, and compute this one from it with ifelse()."
            raise site.error(int((site.role == Role.FREE).argmax()), problem, remedy)
        for tie in self.ties:
            if tie.leaf is site.leaf:
                site.role[np.isin(site.rows, tie.cells)] = Role.TIED
        if (partly := unknown & site.given.any(axis=0)).any():
            if record.space != "interval" or record.values.whole or math.isfinite(record.values.lower):
                remedy = f"A {record.name} node must be wholly observed or wholly NA."
                raise site.error(int(partly.argmax()), "is partly observed and partly missing", remedy, DataError)
            site.role[partly] = Role.PARTLY
        if (clash := site.sometimes & (site.role > Role.CENSORED)).any():
            problem = "is observed in only some data sets, and other observations depend on it"
            remedy = "NA may move between data sets only in a response. Fit each pattern of NA as its own batch."
            raise site.error(int(clash.argmax()), problem, remedy, DataError)
