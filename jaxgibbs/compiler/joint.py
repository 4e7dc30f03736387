"""The compiled model: its unknowns in latents, the factors of its density, and the value of every variable."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from jaxgibbs.compiler import forward, masking
from jaxgibbs.compiler.calls import TOTAL, DistributionCall
from jaxgibbs.compiler.ceilings import impose_ceilings
from jaxgibbs.compiler.choices import check_choices
from jaxgibbs.compiler.factors import Factor, Interval, make_factor, parameter_checks, support_bounds, verify_constant
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.compiler.layout import Array, Statement, fill
from jaxgibbs.compiler.reach import Reach
from jaxgibbs.compiler.relations import Relations
from jaxgibbs.compiler.roles import NOWHERE, Role, Roles, Site, descendants
from jaxgibbs.compiler.scope import require_alike
from jaxgibbs.compiler.unfolding import unfold
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear, ranges, recursion
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Constant, Leaf, Node
from jaxgibbs.graph.symbolic import Value, elementwise, opaque
from jaxgibbs.language.syntax import Stochastic
from jaxgibbs.library.records import REAL, Domain
from jaxgibbs.library.supports import SIMPLEX


@dataclass(frozen=True)
class Sum:
    """An observed total: its terms, as (latent, cells, the total that each is part of), and what they add up to."""

    terms: list[tuple[Latent, np.ndarray, np.ndarray]]
    totals: Node


@dataclass(eq=False)
class Group:
    """Rows of a site with the same kind of evidence and one role, or in a batch the same set of roles.

    `role` is the last of that set. The unknown cells are those of `latent`, or of `drawn` where they are simulated.
    """

    site: Site
    at: np.ndarray
    role: Role
    evidence: Interval
    latent: Latent | None = None
    drawn: Leaf | None = None

    @property
    def leaf(self) -> Leaf | None:
        return self.latent.leaf if self.latent else self.drawn

    @property
    def unknown(self) -> np.ndarray:
        """Which of its elements are not data in every data set."""
        return ~self.site.given[:, self.at].ravel()

    @property
    def free(self) -> np.ndarray:
        """The unknown elements that their law does not hold at 0, as it does the islands of a map."""
        return self.unknown & ~np.isin(np.arange(self.unknown.size) // self.at.size, self.site.law.distribution.zeros)

    @functools.cached_property
    def seen(self) -> np.ndarray:
        """Which elements are data, with the axes (data set, element, row)."""
        return self.site.seen[:, :, self.at]

    def having(self, *roles: Role) -> np.ndarray:
        """Which rows have one of some roles, with the axes (data set, row)."""
        return np.isin(self.site.roles[:, self.at], roles)

    @functools.cached_property
    def law(self) -> DistributionCall:
        whole = self.at.size == self.site.rows.size
        return self.site.law if whole else self.site.law.changed(lambda value: value.subset(self.at))


def _groups(site: Site) -> Iterator[Group]:
    count = site.rows.size
    ends: list[Node] = []
    for side, nowhere in enumerate(NOWHERE):
        parts = [(interval[side], rows) for rows, *interval in site.evidence]
        rest = np.ones(count, bool)
        for _, rows in parts:
            rest[rows] = False
        ends.append(g.merge([*parts, (g.literal(nowhere), np.flatnonzero(rest))]))
    bounded = np.zeros((2, count), bool)
    for rows, *interval in site.evidence:
        for side, end in enumerate(interval):
            bounded[side, rows] = bool(end.leaves) or np.atleast_2d(g.value_of(end) != NOWHERE[side]).any(axis=0)
    kinds = np.bitwise_or.reduce(1 << site.roles, axis=0).astype(int)
    for flag in (site.padding, *bounded, site.absorbed):
        kinds = 2 * kinds + flag
    for at in g.groups(kinds).values():
        lower, upper = (Value(g.take(end, at)) if bounded[side, at[0]] else None for side, end in enumerate(ends))
        yield Group(site, at, Role(site.roles[:, at[0]].max()), (lower, upper))


def _bounds(law: DistributionCall, evidence: Interval) -> tuple[list[Value], list[Value]]:
    (lowers, uppers), (above, at_most) = support_bounds(law), evidence
    if above:
        lowers.append(elementwise("floor", above) + 1 if law.distribution.values.whole else above)
    return lowers, [*uppers, at_most] if at_most else uppers


def _is_censoring(site: Site) -> bool:
    """Whether its bounds are those of C(,), which say nothing of a value that was seen."""
    relation = site.statement.relation
    return isinstance(relation, Stochastic) and relation.bounds is not None and relation.bounds.kind == "C"


def _tightest(function: str, end: Node, bounds: list[Value]) -> Node:
    """Of the bounds that are known before sampling."""
    for bound in bounds:
        end = end if bound.node.leaves else g.apply(function, end, g.single(bound.node))
    return end


def _new_latent(group: Group) -> Latent:
    site, law = group.site, group.law
    record, cells = law.distribution, site.cells[:, group.at].ravel()[group.free]
    lowers, uppers = _bounds(law, group.evidence)
    if law.censored and law.shape:  # each unknown element has its own
        at = np.flatnonzero(group.unknown)
        lowers, uppers = ([Value(g.take(end.flat(group.at.size), at)) for end in side] for side in (lowers, uppers))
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
    elif record.support == SIMPLEX:
        weights = law.parameters[0].node
        zeros = Evaluator.on_host({leaf: np.full(leaf.size, np.nan) for leaf in weights.leaves})(weights) == 0
        require_alike(np.atleast_2d(zeros))  # they set the simplex's dimension
        open_ = ranges.positive(law.parameters[0].node.range) or bool(law.parameters[0].node.leaves)
        values = Domain(0, 1, open_, open_ and math.prod(law.shape) > 1)
    else:
        values = Domain(least, most, least > -math.inf, most < math.inf)
    shape = () if group.role == Role.PARTLY else (cells.size // group.at.size,) if record.zeros else law.shape
    leaf = Leaf(site.leaf.name, cells.size, values, simplex=math.prod(shape) * (record.support == SIMPLEX))
    lower, upper = g.spread(lower, cells.size), g.spread(upper, cells.size)
    return Latent(leaf, site.statement, cells, shape, record.support, group.role == Role.TIED, lower, upper)


def _data(group: Group) -> Node:
    """In a batch, a valid value stands in the cells that a data set lacks."""
    data = g.take(group.site.statement.array.node or g.literal(np.nan), group.site.cells[:, group.at])
    if not group.site.sometimes[group.at].any():
        return data
    return masking.filled(g.value_of(data), masking.inside(group.site.leaf.range))


def _or_data(group: Group, x: Node, linear: bool = False) -> Node:
    """The rows as `x` has them, except in the cells that only some data sets observe."""
    if not group.site.sometimes[group.at].any():
        return x
    shape = (group.site.statement.width,)
    return masking.either(group.seen, Value(_data(group), shape), Value(x, shape), linear).flat(group.at.size)


def _held(group: Group, latent: Latent) -> Node:
    """The rows, with a latent in the cells that are not data in every data set."""
    seen, unseen = np.flatnonzero(~group.free), np.flatnonzero(group.free)
    if not seen.size:
        return latent.leaf
    known = g.literal(0) if group.law.distribution.zeros else g.take(_data(group), seen)
    return g.merge([(latent.leaf, unseen), (known, seen)])


def _reported(group: Group) -> Node:
    """The values of the rows in a draw."""
    if group.leaf is None:
        return _data(group)
    x = _held(group, group.latent) if group.latent else group.leaf
    if group.latent and group.drawn:
        shape, simulated = group.law.shape, group.having(Role.FORWARD, Role.CENSORED)
        x = masking.either(simulated, Value(group.drawn, shape), Value(x, shape), linear=False).flat(group.at.size)
    return _or_data(group, x)


def _read(group: Group) -> Node:
    """The rows as the densities of a batch read them. What a data set simulates, only its masked rows read."""
    if group.latent:
        return _or_data(group, _held(group, group.latent), linear=group.site.leaf.range == REAL)
    if group.seen.any():
        return _data(group)
    return g.literal(masking.inside(group.site.leaf.range), group.seen[0].size)


class FactorGraph:
    """The variables in `keep` have latents for all their unknown cells, even those with no observed descendant."""

    def __init__(self, relations: Relations, keep: Collection[str] = ()) -> None:
        self.relations, self.arrays = relations, relations.arrays
        roles = Roles(relations, keep)
        self._sites, self.groups = roles.sites, [group for site in roles.sites for group in _groups(site)]
        for group in self.groups:
            if group.role >= Role.FREE:
                group.latent = _new_latent(group)
            if group.having(Role.FORWARD, Role.CENSORED).any():
                group.drawn = Leaf(group.site.leaf.name, group.seen[0].size, group.site.leaf.range)
        self._final = self._substitution(_reported)
        self._in_densities = self._substitution(_read) if roles.masked else self._final
        self.latents = [group.latent for group in self.groups if group.latent]
        self.factors = [factor for group in self.groups for factor in self._factors(group)]
        impose_ceilings(self.factors, self.latents)
        self.sums = [self._sum(site) for site in roles.sites if site.law.distribution is TOTAL and site.parents.leaves]
        if not keep:
            check_choices((choice.mapped(self._final) for choice in relations.choices), self.latents)

    def _substitution(self, value: Callable[[Group], Node]) -> g.Substitution:
        parts: dict[Leaf, list[tuple[Node, np.ndarray]]] = {leaf: [] for leaf in self.relations.leaves.values()}
        for group in self.groups:
            parts[group.site.leaf].append((value(group), group.site.elements[:, group.at].ravel()))
        return g.Substitution({leaf: g.merge(own) for leaf, own in parts.items()})

    @staticmethod
    def _law(group: Group, change: g.Substitution) -> tuple[DistributionCall, Interval]:
        lower, upper = (end and end.mapped(change) for end in group.evidence)
        return group.law.mapped(change), (lower, upper)

    def _factor(self, group: Group, x: Node | None, where: np.ndarray, observed: bool = True) -> Factor:
        """The density of the rows that `where` marks in each data set."""
        law, evidence = self._law(group, self._in_densities)
        if observed and x is not None and _is_censoring(group.site):  # a row that other data sets of a batch censor
            law = replace(law, lower=None, upper=None)
        law, mask = (law, None) if where.all() else (masking.without_infinities(law, where), masking.as_node(where))
        site, value = group.site, None if x is None else Value(x, law.shape)
        absorbed = bool(site.absorbed[group.at[0]])
        return make_factor(
            site.statement,
            site.rows[group.at],
            law,
            value,
            observed=observed,
            evidence=evidence,
            mask=mask,
            absorbed=absorbed,
        )

    def _factors(self, group: Group) -> Iterator[Factor]:
        site, observed = group.site, group.having(Role.OBSERVED)
        if observed.any() and group.role != Role.PARTLY:
            yield self._factor(group, _data(group), observed)
        if (censored := group.having(Role.CENSORED)).any():
            yield self._factor(group, None, censored)
        if group.latent:
            yield from self._priors(group, group.latent)
        elif group.role == Role.FORWARD and not site.padding[group.at[0]]:
            assert group.drawn
            law = self._law(group, self._final)[0]
            checks = tuple(parameter_checks(site.statement, law, group.at.size))
            x = Value(group.drawn, law.shape)
            verify_constant(Factor(site.statement, site.rows[group.at], law, x, False, site.leaf, checks))

    def _priors(self, group: Group, latent: Latent) -> Iterator[Factor]:
        site, (law, evidence) = group.site, self._law(group, self._in_densities)
        latent.bounds = lowers, uppers = _bounds(law, evidence)
        if not latent.discrete and not law.shape:  # the ranges of the latents may have settled a bound
            latent.lower = _tightest("maximum", latent.lower, lowers)
            latent.upper = _tightest("minimum", latent.upper, uppers)
        rows = group.having(group.role)
        active = (rows[:, None] & ~group.seen).reshape(len(rows), -1)[:, group.free]
        latent.active = None if active.all() else active
        if group.role == Role.PARTLY:
            if group.having(Role.FREE).any():
                require_alike(site.seen, site.roles)
            latent.prior = self._factor(group, _read(group), group.having(Role.PARTLY, Role.OBSERVED))
            if latent.active is not None:
                owners = np.tile(site.rows[group.at], site.statement.width)[group.unknown]
                yield masking.idle_elements(site.statement, owners, latent.leaf, ~active)
        elif latent.active is None:
            latent.prior = self._factor(group, _held(group, latent), rows, observed=False)
        else:
            if (idle := masking.idle_law(site.statement, law, evidence, group.at.size)) is None:
                require_alike(rows)
            assert idle
            own = self._factor(group, latent.leaf, rows, observed=False)
            latent.prior = masking.prior_unless_idle(own, idle, evidence, rows)
        yield latent.prior

    def _sum(self, site: Site) -> Sum:
        total = self._in_densities(site.law.parameters[0].flat(site.rows.size))
        owners = {latent.leaf: latent for latent in self.latents}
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
        found = []
        for group in self.groups:
            if group.drawn:
                site, rows = group.site, np.tile(group.having(Role.FORWARD, Role.CENSORED), group.site.statement.width)
                unused = None if rows.all() else Constant(np.where(rows, np.nan, 0.0))
                law, evidence = self._law(group, self._final)
                found.append(
                    forward.Simulation(group.drawn, site.statement, site.rows[group.at], law, evidence, unused)
                )
        return found

    @functools.cached_property
    def simulated(self) -> g.Substitution:
        """Replaces the unknowns that are outside the sweep by draws."""
        leaves = [own.leaf for own in self.simulations]
        draws, heads = unfold([own.draw for own in self.simulations], frozenset(leaves))
        return g.Substitution(recursion.resolve(dict(zip(leaves, draws, strict=True)) | heads))

    def statement_value(self, statement: Statement) -> Node:
        """In terms of the latents and of the leaves of `simulations`."""
        node, unset = self._implied(self._final(self._unplaced(statement))), statement.array.unset
        return node if unset is None else g.apply("ifelse", masking.as_node(unset[:, statement.cells]), np.nan, node)

    @functools.cached_property
    def _implied(self) -> g.Substitution:
        """An indicator is a function of its parents in the data sets that do not observe it."""
        values = {}
        for own in self.simulations:
            if (record := own.law.distribution).interval:
                function = self.relations.functions[record.name]
                value = opaque(record.name, function.compute, own.law.parameters, (), record.values, continuous=False)
                values[own.leaf] = value.flat(own.rows.size)
        return g.Substitution(values)

    def _unplaced(self, statement: Statement) -> Node:
        return self.relations.values.get(statement) or self.relations.leaves[statement]

    @functools.cached_property
    def _from_padding(self) -> dict[Node, np.ndarray]:
        """The elements that follow from rows which a data set lacks, and whose parameters may be anything."""
        cells: dict[Leaf, np.ndarray] = {}
        for site in self._sites:
            site.mark(cells, site.padding & (site.roles == Role.FORWARD))
        if not cells:
            return {}
        reach = Reach([*(site.parents for site in self._sites), *self.relations.values.values()])
        return descendants(self._sites, reach, cells)

    def defined(self, array: Array) -> Node:
        """0 in the cells of a variable that may be NaN: its holes, and in a batch what follows from padding."""
        defined = np.zeros((1, array.size), bool)
        for statement in array.statements:
            own = ~self._from_padding.get(self._unplaced(statement), np.zeros((1, 1), bool))
            defined = np.array(np.broadcast_to(defined, (max(len(defined), len(own)), array.size)))
            defined[:, statement.cells] = own
        defined = defined if array.unset is None else defined & ~array.unset
        return g.literal(1) if defined.all() else masking.as_node(defined)

    def value(self, array: Array) -> Node:
        """A whole variable in row-major order, in terms of the latents and of fresh draws."""
        return self.simulated(fill(array, [(self.statement_value(s), s.cells) for s in array.statements]))
