"""Decides, cell by cell, which unknowns the sweep needs and which can wait until a draw is kept."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxgibbs.compiler.calls import CONSTRAINT, LIKELIHOOD, TOTAL, DistributionCall
from jaxgibbs.compiler.cycles import cycle_error
from jaxgibbs.compiler.layout import Statement
from jaxgibbs.compiler.reach import Reach
from jaxgibbs.compiler.relations import Relations
from jaxgibbs.compiler.scope import refuse, require_alike
from jaxgibbs.compiler.unfolding import unfold
from jaxgibbs.errors import DataError, ModelError
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends, linear, recursion
from jaxgibbs.graph.index import elements_of
from jaxgibbs.graph.nodes import Concat, Leaf, Node, Recurrence, Take, dependants
from jaxgibbs.graph.symbolic import Value, opaque
from jaxgibbs.library.records import Array, Distribution, Formula, weakly_cached
from jaxgibbs.numerics import connected

NOWHERE = (-math.inf, math.inf)  # the ends of an interval that says nothing


class Role(enum.IntEnum):
    """How the sampler treats a cell of a `~` statement."""

    OBSERVED = 0
    FORWARD = 1  # no observed descendant: simulated for kept draws
    CENSORED = 2  # only known to lie in an interval: integrated out, and simulated for kept draws
    FREE = 3  # an ordinary unknown of the sweep
    TIED = 4  # a term of an observed sum
    PARTLY = 5  # a vector with some elements observed


@dataclass(eq=False)
class Site:
    """Rows of a stochastic statement that have one law. `elements` index its leaf, with the axes (element, row).

    `seen` and `roles` have a first axis of data sets, whose length is 1 if they all agree. `given` is what all have.
    """

    statement: Statement
    rows: np.ndarray
    law: DistributionCall
    leaf: Leaf
    evidence: list[tuple[np.ndarray, Node, Node]] = field(default_factory=list)  # rows, and the interval of each

    def __post_init__(self) -> None:
        width, array = self.statement.width, self.statement.array
        self.elements = elements_of(self.rows, self.statement.scope.count, width).reshape(width, -1)
        self.cells = self.statement.cells[self.elements]
        self.seen, self.given = array.given(self.cells), array.always_given[self.cells]
        self.sometimes = (array.ever_given[self.cells] & ~self.given).any(axis=0)
        self.roles = np.where(self.seen.all(axis=1), Role.OBSERVED, Role.FORWARD).astype(np.int8)
        self.absorbed = np.zeros(self.rows.size, bool)
        self.padding = np.zeros(self.rows.size, bool)  # would have a density if the batch had no NA

    def marked(self, cells: Mapping[Any, np.ndarray]) -> np.ndarray:
        """By data set, the rows that have an unknown cell among those marked in each leaf."""
        if self.leaf not in cells:
            return np.zeros((1, self.rows.size), bool)
        return np.asarray((np.atleast_2d(cells[self.leaf])[:, self.elements] & ~self.seen).any(axis=1))

    def live(self, needed: Mapping[Leaf, np.ndarray]) -> np.ndarray:
        """By data set, the rows that have a density."""
        return np.asarray(self.seen.any(axis=1) | self.marked(needed))

    def mark(self, cells: dict[Leaf, np.ndarray], rows: np.ndarray) -> bool:
        """Adds the unknown cells of some rows of each data set, and says whether any was new."""
        old, own = cells.get(self.leaf, np.zeros((1, self.leaf.size), bool)), rows[:, None] & ~self.seen
        if new := bool((own & ~old[:, self.elements]).any()):
            cells[self.leaf] = np.array(np.broadcast_to(old, (max(len(old), len(own)), self.leaf.size)))
            cells[self.leaf][:, self.elements] |= own
        return new

    def reading(self, values: list[Value]) -> Node:
        """A node, never evaluated, whose element for each row reads that row of the values."""
        moving = [value for value in values if any(node.leaves for node in value.nodes)]
        return opaque("reads", _never, moving).flat(self.rows.size) if moving else g.literal(0, self.rows.size)

    @functools.cached_property
    def parents(self) -> Node:
        return self.reading(self.law.values)

    @property
    def ancestors(self) -> Node:
        """As `parents`, without the bounds that are no more its parents than its children."""
        return self.reading(list(self.law.parameters)) if self.law.mutual else self.parents

    def is_kept(self, keep: Collection[str]) -> bool:
        """Whether it has a density even with no observed descendant."""
        return self.law.censored or self.law.mutual or self.statement.array.name in keep

    def error(self, row: int, problem: str, remedy: str, kind: type[ModelError] = ModelError) -> ModelError:
        return kind(f"{self.statement.label(int(self.rows[row]))} {problem}", self.statement.relation.span, remedy)


def sites_of(relations: Relations) -> list[Site]:
    laws = relations.laws.items()
    return [Site(statement, rows, law, relations.leaves[statement]) for statement, own in laws for rows, law in own]


def needed_by_dataset(sites: Sequence[Site], reach: Reach, keep: Collection[str]) -> dict[Leaf, np.ndarray]:
    """The unknown cells that are evidence, or have an observed descendant, found a generation at a time."""
    needed: dict[Leaf, np.ndarray] = {}
    for site in sites:
        if site.is_kept(keep):
            site.mark(needed, np.ones((1, site.rows.size), bool))
    while True:
        read = reach.upstream((site.parents, site.live(needed)) for site in sites)
        if not sum(site.mark(needed, site.marked(read)) for site in sites):
            return needed


def descendants(sites: Sequence[Site], reach: Reach, cells: dict[Leaf, np.ndarray]) -> dict[Node, np.ndarray]:
    """By data set, the elements that follow from some cells, directly or through other unknowns."""
    while True:
        found = reach.downstream(cells)
        if not sum(site.mark(cells, found[site.parents]) for site in sites if site.parents in found):
            return found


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


@weakly_cached
def _end_formula(record: Distribution, side: int) -> Formula:
    return lambda xp, *values: record.interval(xp, *values)[side]  # type: ignore[misc]


def _ends(site: Site, record: Distribution, others: list[Value]) -> list[Node]:
    """The interval that each row of an indicator sets: the whole line in a data set that lacks the row."""
    assert site.statement.array.node is not None
    data = g.take(site.statement.array.node, site.cells)
    given = g.apply("==", data, data) if site.sometimes.any() else None
    x = Value(g.apply("ifelse", given, data, 0) if given else data)
    ends = [opaque("interval", _end_formula(record, side), [x, *others]).flat(site.rows.size) for side in (0, 1)]
    return [g.apply("ifelse", given, end, far) for end, far in zip(ends, NOWHERE, strict=True)] if given else ends


class Roles:
    """Gives every row of every site its role. The variables in `keep` stay in the sweep whatever their role."""

    def __init__(self, relations: Relations, keep: Collection[str]) -> None:
        self.sites = sites_of(relations)
        self.ties: list[Tie] = []
        self._leaves = frozenset(relations.leaves.values())
        self.batched = any(array.is_batched for array in relations.arrays.values())
        ancestors = self._ancestry()
        reach = Reach(site.parents for site in self.sites if self.batched)
        # Whether a data set may need fewer cells than the graph reads.
        self.masked = bool(reach.switches) or any(site.sometimes.any() for site in self.sites)
        if self.masked:
            # A long recursion ties all its inputs to all its terms, so it would keep cells that a data set lacks.
            for node in dependants([site.parents for site in self.sites], self._leaves):
                if isinstance(node, Recurrence):
                    require_alike(*(site.seen for site in self.sites if site.leaf in node.leaves))
            needed = needed_by_dataset(self.sites, reach, keep)
        else:
            kept = [site for site in self.sites if site.is_kept(keep)]
            needed = ancestors([(site.parents, site.given.any(axis=0)) for site in self.sites], kept)
        if responses := [site for site in self.sites if site.statement.array.is_batched]:
            possible = ancestors(depends.everywhere(site.parents for site in responses), responses)
            for site in self.sites:
                site.padding = np.asarray(site.marked(possible).any(axis=0))
        self._absorb_indicators()
        marks = [mark for site in self.sites for mark in self._marks(site, needed)]
        read: Mapping[Any, np.ndarray] = (
            Reach(node for node, _ in marks).upstream(marks) if self.masked else depends.upstream(marks, self._leaves)
        )
        for site in self.sites:
            if site.law.distribution is TOTAL:
                self._tie(site)
        for site in self.sites:
            self._assign(site, needed, read, site.statement.array.name in keep)

    def _ancestry(self) -> Callable[[list[tuple[Node, np.ndarray]], list[Site]], dict[Leaf, np.ndarray]]:
        """Refuses cycles. Gives the search for the unknown cells in some sites, or above them or marked elements."""
        definitions = [
            (site.leaf, site.elements[unknown], g.take(site.ancestors, np.nonzero(unknown)[1]))
            for site in self.sites
            if (unknown := ~site.given).any()
        ]
        graph, first = depends.element_graph(definitions)
        try:
            recursion.check_acyclic(graph, first)
        except recursion.Cycle:
            self._check_unfolded(definitions)

        def search(marks: list[tuple[Node, np.ndarray]], sites: list[Site]) -> dict[Leaf, np.ndarray]:
            cells = [(leaf, np.flatnonzero(mask)) for leaf, mask in depends.upstream(marks, self._leaves).items()]
            cells += [(site.leaf, site.elements[~site.given]) for site in sites]
            sources = [first[leaf] + own for leaf, own in cells if leaf in first]
            found = connected.reachable(graph, np.concatenate([np.zeros(0, int), *sources]))
            return {leaf: found[None, start : start + leaf.size] for leaf, start in first.items()}

        return search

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
            if self.masked:
                require_alike(*Reach(first.nodes).switches)
            ends = _ends(site, record, others)
            for leaf, cells, rows in direct_reads(first.flat(count)):
                for owner in (other for other in self.sites if other.leaf is leaf and other.statement.width == 1):
                    own = np.full(leaf.size, -1)
                    own[owner.rows] = np.arange(owner.rows.size)
                    once = np.zeros(cells.size, bool)
                    once[np.unique(cells, return_index=True)[1]] = True
                    once &= ~taken[leaf][cells]
                    if not once[own[cells] >= 0].all():  # which is absorbed depends on which are observed
                        require_alike(*(other.seen for other in self.sites if other.law.distribution.interval))
                    if (at := np.flatnonzero(once & (own[cells] >= 0))).size:
                        taken[leaf][cells[at]] = site.absorbed[rows[at]] = True
                        owner.evidence.append((own[cells[at]], g.take(ends[0], rows[at]), g.take(ends[1], rows[at])))

    def _marks(self, site: Site, needed: dict[Leaf, np.ndarray]) -> list[tuple[Node, np.ndarray]]:
        """What the rows with a density read, other than through an absorbed indicator."""
        live = site.live(needed)
        marks = [(site.parents, live & ~site.absorbed)]
        return [*marks, (site.reading(site.law.values[1:]), live & site.absorbed)] if site.absorbed.any() else marks

    def _tie(self, site: Site) -> None:
        total = site.law.parameters[0].flat(site.rows.size)
        if self.masked:
            terms = (other.seen for other in self.sites if other.leaf in total.leaves)
            require_alike(site.seen, *terms, *Reach([total]).switches)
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

    def _assign(self, site: Site, needed: dict[Leaf, np.ndarray], read: Mapping[Any, np.ndarray], kept: bool) -> None:
        if site.given.all():
            return
        record, free = site.law.distribution, site.marked(needed)
        if record is LIKELIHOOD or record is CONSTRAINT:
            unseen = f"has {record.name} but is not observed"
            dummy = "Give it the value 1 in the data. It cannot be simulated or held out: name other nodes in monitor."
            _refuse(~site.seen[:, 0], lambda at: site.error(at[-1], unseen, dummy))
        roles = np.where(free, np.int8(Role.FREE), site.roles)
        if record.log_cdf is not None and not kept:
            roles = np.where(free & ~site.marked(read), np.int8(Role.CENSORED), roles)
        if record.value_condition and not (record.rank or record.values.whole or kept):
            problem = f"is unknown, and no update can move between the separate values of {record.name}"
            remedy = "Give a new node a dbern distribution, and compute this one from it with ifelse()."
            _refuse(roles == Role.FREE, lambda at: site.error(at[-1], problem, remedy))
        for tie in self.ties:
            if tie.leaf is site.leaf:
                roles[:, np.isin(site.rows, tie.cells)] = Role.TIED
        partly = np.asarray(site.seen.any(axis=1) & ~site.seen.all(axis=1))
        if not record.support.elementwise or record.values.whole or math.isfinite(record.values.lower):
            whole = f"A {record.name} node must be wholly observed or wholly NA."
            _refuse(partly, lambda at: site.error(at[-1], "is partly observed and partly missing", whole, DataError))
        if partly.any() and site.marked(read)[:, partly.any(axis=0)].any():
            require_alike(site.seen)  # only a response is masked element by element
        site.roles = np.where(partly, np.int8(Role.PARTLY), roles)


def _refuse(bad: np.ndarray, explain: Callable[[tuple[int, ...]], ModelError]) -> None:
    refuse(bad if len(bad) > 1 else bad[0], explain)
