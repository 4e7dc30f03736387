"""The compiled model: its unknowns in pieces, the factors of its density, and the value of every variable."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jaxgibbs.compiler import forward
from jaxgibbs.compiler.calls import TOTAL, Law
from jaxgibbs.compiler.choices import check_choices
from jaxgibbs.compiler.factors import Factor, Interval, make_factor, parameter_checks, support_bounds, verify_constant
from jaxgibbs.compiler.layout import Array, Statement, fill
from jaxgibbs.compiler.relations import Relations
from jaxgibbs.compiler.roles import Role, Roles, Site
from jaxgibbs.compiler.unfolding import unfold
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear, ranges, recursion
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.graph.symbolic import Value, elementwise
from jaxgibbs.library.records import Domain, Shape, Space

_NOWHERE = (-math.inf, math.inf)


@dataclass(eq=False)
class Piece:
    """Unknown cells of one statement that the sweep holds as one leaf, in rows of one shape.

    `lower` and `upper` are the inclusive bounds of each element that are known before sampling.
    """

    leaf: Leaf
    statement: Statement
    cells: np.ndarray
    shape: Shape
    space: Space
    tied: bool
    lower: Node
    upper: Node
    prior: Factor = None  # type: ignore[assignment]  # its factor is made once every leaf exists
    bounds: tuple[Sequence[Value], Sequence[Value]] = ((), ())  # the lower and upper ones of each row, moving or not

    @property
    def name(self) -> str:
        return self.statement.array.name

    @property
    def rows(self) -> int:
        return self.leaf.size // math.prod(self.shape)

    @property
    def discrete(self) -> bool:
        return self.leaf.range.whole

    @property
    def label(self) -> str:
        """Such as `tau`, `beta[2:5]`, or `z[1:90,2:6] (311 cells)`."""
        array = self.statement.array
        if not array.shape:
            return array.name
        ends = [(int(axis.min()) + 1, int(axis.max()) + 1) for axis in np.unravel_index(self.cells, array.shape)]
        box = ",".join(f"{a}:{b}" if a < b else f"{a}" for a, b in ends)
        whole = math.prod(b - a + 1 for a, b in ends) == self.cells.size
        return f"{array.name}[{box}]" + ("" if whole else f" ({self.cells.size} cells)")


@dataclass(frozen=True)
class Sum:
    """An observed total: its terms, as (piece, cells, the total that each is part of), and what they must add up to."""

    terms: list[tuple[Piece, np.ndarray, np.ndarray]]
    totals: Node


@dataclass(eq=False)
class Group:
    """Rows of a site with one role, and the same kind of evidence."""

    site: Site
    at: np.ndarray
    role: Role
    evidence: Interval
    leaf: Leaf | None = None
    piece: Piece | None = None

    @property
    def sometimes(self) -> bool:
        return bool(self.site.sometimes[self.at[0]])

    @property
    def unknown(self) -> np.ndarray:
        """Which of its elements are not data."""
        return ~self.site.given[:, self.at].ravel()

    @functools.cached_property
    def law(self) -> Law:
        whole = self.at.size == self.site.rows.size
        return self.site.law if whole else self.site.law.changed(lambda value: value.subset(self.at))


def _groups(site: Site) -> Iterator[Group]:
    count = site.rows.size
    ends: list[Node] = []
    for side, nowhere in enumerate(_NOWHERE):
        parts = [(interval[side], rows) for rows, *interval in site.evidence]
        rest = np.ones(count, bool)
        for _, rows in parts:
            rest[rows] = False
        ends.append(g.merge([*parts, (g.literal(nowhere), np.flatnonzero(rest))]))
    bounded = np.zeros((2, count), bool)
    for rows, *interval in site.evidence:
        for side, end in enumerate(interval):
            bounded[side, rows] = bool(end.leaves) or np.atleast_2d(g.value_of(end) != _NOWHERE[side]).any(axis=0)
    for at in g.groups(((site.role * 2 + site.sometimes) * 2 + bounded[0]) * 2 + bounded[1]).values():
        lower, upper = (Value(g.take(end, at)) if bounded[side, at[0]] else None for side, end in enumerate(ends))
        yield Group(site, at, Role(site.role[at[0]]), (lower, upper))


def _bounds(law: Law, evidence: Interval) -> tuple[list[Value], list[Value]]:
    (lowers, uppers), (above, at_most) = support_bounds(law), evidence
    if above:
        lowers.append(elementwise("floor", above) + 1 if law.distribution.values.whole else above)
    return lowers, [*uppers, at_most] if at_most else uppers


def _tightest(function: str, end: Node, bounds: list[Value]) -> Node:
    """Of the bounds that are known before sampling."""
    for bound in bounds:
        end = end if bound.node.leaves else g.apply(function, end, g.single(bound.node))
    return end


def _new_piece(group: Group) -> Piece:
    site, law = group.site, group.law
    record, cells = law.distribution, site.cells[:, group.at].ravel()[group.unknown]
    lowers, uppers = _bounds(law, group.evidence)
    lower = _tightest("maximum", g.literal(record.values.lower), lowers)
    upper = _tightest("minimum", g.literal(record.values.upper), uppers)
    least = max([lower.range.lower] + [bound.node.range.lower for bound in lowers])
    most = min([upper.range.upper] + [bound.node.range.upper for bound in uppers])
    if record.values.whole:
        lower, upper = (
            g.apply("ceiling", g.apply("maximum", lower, least)),
            g.apply("floor", g.apply("minimum", upper, most)),
        )
        values = Domain(float(np.ceil(least)), float(np.floor(most)), whole=True)
    elif record.space == "simplex":
        open_ = ranges.positive(law.parameters[0].node.range) or bool(law.parameters[0].node.leaves)
        values = Domain(0, 1, open_, open_ and math.prod(law.shape) > 1)
    else:
        values = Domain(least, most, least > -math.inf, most < math.inf)
    shape = () if group.role == Role.PARTLY else law.shape
    leaf = Leaf(site.leaf.name, cells.size, values, simplex=math.prod(shape) * (record.space == "simplex"))
    lower, upper = g.spread(lower, cells.size), g.spread(upper, cells.size)
    return Piece(leaf, site.statement, cells, shape, record.space, group.role == Role.TIED, lower, upper)


class Joint:
    """The variables in `keep` have pieces for all their unknown cells, even those with no observed descendant."""

    def __init__(self, relations: Relations, keep: Collection[str] = ()) -> None:
        self.relations, self.arrays = relations, relations.arrays
        roles = Roles(relations, keep)
        self.groups = [group for site in roles.sites for group in _groups(site)]
        parts: dict[Leaf, list[tuple[Node, np.ndarray]]] = {leaf: [] for leaf in relations.leaves.values()}
        for group in self.groups:
            site, elements = group.site, group.site.elements[:, group.at].ravel()
            if group.role >= Role.FREE:
                group.piece = _new_piece(group)
                group.leaf = group.piece.leaf
            elif group.role != Role.OBSERVED:
                group.leaf = Leaf(site.leaf.name, elements.size, site.leaf.range)
            parts[site.leaf].append((self._x(group), elements))
        self._final = g.Substitution({leaf: g.merge(own) for leaf, own in parts.items()})
        self.pieces = [group.piece for group in self.groups if group.piece]
        self.factors = [factor for group in self.groups for factor in self._factors(group)]
        self.sums = [self._sum(site) for site in roles.sites if site.law.distribution is TOTAL and site.parents.leaves]
        if not keep:
            check_choices((choice.mapped(self._final) for choice in relations.choices), self.pieces)

    def _data(self, group: Group) -> Node:
        return g.take(group.site.statement.array.node or g.literal(np.nan), group.site.cells[:, group.at])

    def _x(self, group: Group) -> Node:
        if group.leaf is None:
            return self._data(group)
        seen, unseen = np.flatnonzero(~group.unknown), np.flatnonzero(group.unknown)
        return g.merge([(group.leaf, unseen), (g.take(self._data(group), seen), seen)]) if seen.size else group.leaf

    def _law(self, group: Group) -> tuple[Law, Interval]:
        lower, upper = (end and end.mapped(self._final) for end in group.evidence)
        return group.law.mapped(self._final), (lower, upper)

    def _factors(self, group: Group) -> Iterator[Factor]:
        site, (law, evidence) = group.site, self._law(group)
        rows, count = site.rows[group.at], group.at.size
        make = functools.partial(make_factor, site.statement)
        mask = None
        if group.sometimes:
            data = self._data(group)
            given = g.apply("==", data, data)
            mask = g.reduce("min", given, site.statement.width)
            stand_in = g.constant(np.nanmax(g.value_of(data), axis=0))
            yield make(rows, law, Value(g.apply("ifelse", given, data, stand_in), law.shape), observed=True, mask=mask)
        if group.role == Role.CENSORED:
            yield make(rows, law, None, observed=True, evidence=evidence, mask=mask and g.apply("!", mask))
        elif group.role == Role.FORWARD:
            checks = tuple(parameter_checks(site.statement, law, count))
            if not group.sometimes:
                verify_constant(
                    Factor(site.statement, rows, law, Value(self._x(group), law.shape), False, site.leaf, checks)
                )
        elif group.piece:
            piece, x = group.piece, Value(self._x(group), law.shape)
            piece.bounds = lowers, uppers = _bounds(law, evidence)
            if not piece.discrete and not piece.shape:  # the ranges of the pieces may have settled a bound
                piece.lower = _tightest("maximum", piece.lower, lowers)
                piece.upper = _tightest("minimum", piece.upper, uppers)
            piece.prior = make(rows, law, x, observed=group.role == Role.PARTLY, evidence=evidence)
            yield piece.prior
        else:
            x = Value(self._x(group), law.shape)
            for absorbed, at in g.groups(site.absorbed[group.at].astype(int)).items():
                own = law if at.size == count else law.changed(lambda value, at=at: value.subset(at))  # type: ignore[misc]
                yield make(rows[at], own, x.subset(at), observed=True, absorbed=bool(absorbed))

    def _sum(self, site: Site) -> Sum:
        total = self._final(site.law.parameters[0].flat(site.rows.size))
        owners = {piece.leaf: piece for piece in self.pieces}
        terms, rest = linear.split([linear.Part.whole(total, np.arange(total.size))], total.leaves, thorough=True)
        assert site.statement.array.node is not None
        remainder = g.apply("-", g.take(site.statement.array.node, site.cells), linear.add_up(rest, total.size))
        return Sum([(owners[part.node], part.elements, part.target) for part in terms], remainder)  # type: ignore[index]

    @functools.cached_property
    def terms(self) -> list[Node]:
        """The parts of the log density that updates must evaluate. Observed sums hold by construction."""
        return [term for factor in self.sampled for term in factor.terms if term.leaves]

    @functools.cached_property
    def sampled(self) -> list[Factor]:
        return [factor for factor in self.factors if factor.leaves and factor.law.distribution is not TOTAL]

    @functools.cached_property
    def simulations(self) -> list[forward.Simulation]:
        return [
            forward.Simulation(
                group.leaf,
                group.site.statement,
                group.site.rows[group.at],
                *self._law(group),
                self._data(group) if group.sometimes else None,
            )
            for group in self.groups
            if group.leaf and not group.piece
        ]

    @functools.cached_property
    def simulated(self) -> g.Substitution:
        """Replaces the unknowns that are outside the sweep by draws."""
        leaves = [own.leaf for own in self.simulations]
        draws, heads = unfold([own.draw for own in self.simulations], frozenset(leaves))
        return g.Substitution(recursion.resolve(dict(zip(leaves, draws, strict=True)) | heads))

    def statement_value(self, statement: Statement) -> Node:
        """In terms of the pieces and of the leaves of `simulations`."""
        return self._final(self.relations.values.get(statement) or self.relations.leaves[statement])

    def value(self, array: Array) -> Node:
        """A whole variable in row-major order, in terms of the pieces and of fresh draws."""
        return self.simulated(fill(array, [(self.statement_value(s), s.cells) for s in array.statements]))
