"""Integrates a case's latent value out of the observations that only say where it lies.

Given the latent `t`, a row such as `c ~ dbern(step(t - 3))` has probability 1, so its evidence would count for nothing.
Such rows are step functions of `t`. Their integral is a sum over the steps, with the mass of each from the distribution
function of `t`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.analysis.breakpoints import BETWEEN, breakpoints
from jaxgibbs.analysis.latents import Declined, leaves_of
from jaxgibbs.analysis.paths import cell_numbers
from jaxgibbs.analysis.terms import Fault, Term
from jaxgibbs.compiler.calls import CONSTRAINT, TOTAL
from jaxgibbs.compiler.factors import exclusive
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends, linear
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.graph.symbolic import Value, elementwise, lift, opaque
from jaxgibbs.library import truncation
from jaxgibbs.library.continuous import UNIFORM
from jaxgibbs.library.indicators import INTERVAL
from jaxgibbs.library.records import Array, Distribution, Formula, weakly_cached

_MOST_POINTS = 200  # at which the evidence on one latent value may jump


def is_decisive(term: Term) -> bool:
    """Whether its rows have probability 0 or 1 given their parents."""
    law = term.factor.law
    if term.is_indicator or term.factor.x is None:
        return term.is_indicator
    if law.distribution.name not in ("dbern", "dbin", "dcat"):
        return law.distribution is CONSTRAINT
    chance = law.parameters[0].node.range
    return chance.whole and (law.distribution.name != "dcat" or chance.upper <= 1)


def integrate_censored(joint: FactorGraph, terms: Sequence[Term], partly: bool = False) -> list[Term]:
    """The terms, with each censored value and the rows that censor it replaced by the probability of that evidence.

    A value that other rows read too cannot be integrated out of the whole density. With `partly`, its density is split
    all the same, into that probability and an unobserved rest. Rows that cannot be integrated get a `fault`.
    """
    terms = _with_witnesses(joint, terms)
    scalars = leaves_of(latent for latent in joint.latents if _is_integrable(latent) and not _is_finite(latent))
    moving = leaves_of(latent for latent in joint.latents if not latent.discrete) & scalars
    flags = [
        t.observed and bool(is_decisive(t) or t.factor.edges & moving or depends.jumps([t.factor.density], scalars))
        for t in terms
    ]
    suspects = [_explicit(_window(term, moving)) for term, flag in zip(terms, flags, strict=True) if flag]
    if not joint.latents or not (suspects or any(latent.prior.law.censored for latent in joint.latents)):
        return terms
    others = [term for term, flag in zip(terms, flags, strict=True) if not flag]
    cases = _Cases(joint.latents, suspects, others)
    found = [new for term in others for new in cases.integrated(term, partly)]
    originals = (term for term, flag in zip(terms, flags, strict=True) if flag)
    return found + [left for k, term in enumerate(originals) for left in cases.left_of(k, term)]


def _is_integrable(latent: Latent) -> bool:
    law = latent.prior.law
    scalar = not latent.shape and not latent.prior.observed and not any(value.shape for value in law.parameters)
    return scalar and not latent.tied and law.distribution.log_cdf is not None


def _is_finite(latent: Latent) -> bool:
    return latent.discrete and math.isfinite(latent.leaf.range.upper - latent.leaf.range.lower)


def _in_rows(term: Term, value: Value) -> Node:
    """A scalar of the term's factor, in the term's rows."""
    rows = term.factor.rows
    order = np.argsort(rows)
    return g.take(value.flat(rows.size), order[np.searchsorted(rows, term.rows, sorter=order)])


def _with_witnesses(joint: FactorGraph, terms: Sequence[Term]) -> list[Term]:
    """The compiler has integrated out the values that one `dinterval` or `dround` reads as they are.

    Those indicators lose their rows here, and become the witnesses of the values.
    """
    groups = [group for group in joint.groups if group.leaf and not group.latent]
    sizes = np.cumsum([0, *(group.leaf.size for group in groups if group.leaf)])
    numbers = {group.leaf: np.arange(*sizes[k : k + 2]) for k, group in enumerate(groups) if group.leaf}
    found = [term for term in terms if not term.is_indicator]
    seen: dict[tuple[object, int], tuple[Term, int]] = {}
    for term in (term for term in terms if term.is_indicator):
        value = term.factor.law.parameters[0]
        if value.shape or value.node.leaves.isdisjoint(numbers):
            found.append(term)
            continue
        matrix = depends.reads([_in_rows(term, value)], numbers, sizes[-1])[0]
        rows = np.flatnonzero(np.diff(matrix.indptr))
        for k, at in g.groups(
            np.searchsorted(sizes, cells := matrix.indices[matrix.indptr[rows]], "right") - 1
        ).items():
            site, own = groups[k].site, groups[k].at[cells[at] - sizes[k]]
            for cell, row in zip(site.rows[own].tolist(), rows[at].tolist(), strict=True):
                seen[site.statement, cell] = term, row
        if rows.size < term.rows.size:
            found.append(term.subset(np.setdiff1d(np.arange(term.rows.size), rows)))
    return [part for term in found for part in _witnessed(term, seen)]


def _witnessed(term: Term, seen: dict[tuple[object, int], tuple[Term, int]]) -> list[Term]:
    if term.factor.x is not None or not seen:
        return [term]
    pairs = [seen.get((term.factor.statement, row), (None, 0)) for row in term.rows.tolist()]
    sources = list(dict.fromkeys(source for source, _ in pairs))
    rows, parts = np.array([row for _, row in pairs]), []
    for k, at in g.groups(np.array([sources.index(source) for source, _ in pairs])).items():
        source = sources[k]
        parts.append(replace(term.subset(at), witness=source and source.subset(rows[at])))
    return parts


def _window(term: Term, moving: frozenset[Leaf]) -> Term:
    """Cancels terms in the width of a uniform density, so that `dunif(t - h, t + h)` is a step function of t."""
    factor, count = term.factor, term.factor.rows.size
    if factor.law.distribution is not UNIFORM or factor.mask is not None or any(exclusive(factor.law)):
        return term
    lower, upper = factor.law.parameters
    parts, rest = linear.split([linear.Part.whole((upper - lower).flat(count), np.arange(count))], moving, True)
    parts = [part for part in parts if part.weight.leaves or g.value_of(part.weight).any()]
    width = Value(linear.add_up([*parts, *rest], count))
    holds = [(width > 0).node, *(check.holds for check in factor.checks if check.kind == "bound")]
    density = g.add_all([(-elementwise("log", width)).node, *(g.apply("penalty", own) for own in holds)], count)
    return replace(term, node=_in_rows(term, Value(density)))


def _explicit(term: Term) -> Term:
    """An indicator's density as a comparison, even where the compiler has made it a bound on the latent value."""
    law, x = term.factor.law, term.factor.x
    record = law.distribution
    if x is None or x.shape or not term.is_indicator:
        return term
    value, *rest = law.parameters
    if record is INTERVAL and any(node.leaves for node in rest[0].nodes):
        lower, upper = lift(-np.inf), lift(np.inf)
        for k in range(rest[0].width):
            cut = rest[0].rearranged(np.array(k))
            lower = elementwise("ifelse", x > k, elementwise("maximum", lower, cut) if k else cut, lower)
            upper = elementwise("ifelse", elementwise("==", x, k), cut, upper)
    elif record.interval is not None:
        lower, upper = (opaque("interval", _end(record, side), [x, *rest]) for side in (0, 1))
    elif record is TOTAL and value.node.range.whole:
        lower, upper = x - 0.5, x + 0.5
    else:
        return term
    holds = elementwise(BETWEEN, value, lower, upper)
    if term.factor.mask is not None:
        holds = elementwise("maximum", holds, elementwise("!", term.factor.mask))
    return replace(term, node=g.apply("penalty", _in_rows(term, holds)))


@weakly_cached
def _end(record: Distribution, side: int) -> Formula:
    return lambda xp, *values: record.interval(xp, *values)[side]  # type: ignore[misc]


@dataclass(frozen=True)
class _Evidence:
    """Rows of one suspect, each with the cell of a latent that it censors, and the points at which they jump."""

    suspect: int
    rows: np.ndarray
    cells: np.ndarray
    points: Node
    point_rows: np.ndarray  # positions in `rows`


class _Cases:
    """Finds each suspect row's own latent cell: of the unknowns that it reads, the one that the fewest rows share.

    An unknown with a fixed prior and no observed cell is a parameter if other densities read it, or if it is a scalar
    that a loop reads. A decisive row of parameters alone is a constraint, and has no cell of its own.
    """

    def __init__(self, latents: Sequence[Latent], suspects: Sequence[Term], others: Sequence[Term]) -> None:
        self._latents, self._suspects, self._numbers = latents, suspects, cell_numbers(latents)
        self._owner = np.repeat(np.arange(len(latents)), [latent.leaf.size for latent in latents])
        # A prior reads its own cells, which does not make them shared.
        parents = [n for t in others for n in ([t.node] if t.observed else _parents(t))]
        self._shared = self._read_by(parents)
        self._evidence: dict[Latent, list[_Evidence]] = {latent: [] for latent in latents}
        self._faults: list[list[tuple[Fault, np.ndarray]]] = [[] for _ in suspects]
        self._taken = [np.zeros(term.rows.size, bool) for term in suspects]
        matrices = [self._reads(term) for term in suspects]
        self._counts = sum((np.bincount(m.indices, minlength=m.shape[1]) for m in matrices), np.zeros_like(self._owner))
        self._looped = np.zeros(self._owner.size, bool)
        for matrix in matrices:
            self._looped |= np.bincount(matrix.indices, minlength=matrix.shape[1]) > 1
        owns = [self._choose(k, matrix) for k, matrix in enumerate(matrices)]
        for matrix, own in zip(matrices, owns, strict=True):
            self._shared[matrix.indices[matrix.indices != np.repeat(own, np.diff(matrix.indptr))]] = True

    def _read_by(self, nodes: Sequence[Node]) -> np.ndarray:
        masks = depends.upstream(depends.everywhere(nodes), leaves_of(self._latents))
        return np.concatenate([masks.get(latent.leaf, np.zeros(latent.leaf.size, bool)) for latent in self._latents])

    def _reads(self, term: Term) -> sparse.csr_array:
        try:
            return depends.reads([term.node], self._numbers, self._owner.size)[0]
        except depends.Entangled:
            self._shared |= self._read_by([term.node])
            if is_decisive(term):
                fault = Fault("it reads too many unknowns", False)
                self._faults[self._suspects.index(term)].append((fault, np.arange(term.rows.size)))
            return sparse.csr_array((term.rows.size, self._owner.size), dtype=bool)

    def _by_cell(self, flags: Sequence[bool]) -> np.ndarray:
        return np.array(flags, bool)[self._owner]

    def _choose(self, k: int, matrix: sparse.csr_array) -> np.ndarray:
        """Records the evidence and the faults of a suspect's rows, and gives the cell of each, or -1."""
        term, latents, count = self._suspects[k], self._latents, matrix.shape[0]
        decisive = is_decisive(term)
        measured = self._by_cell([bool(latent.statement.array.ever_given.any()) for latent in latents])
        fixed = self._by_cell([not any(node.leaves for v in p.prior.law.values for node in v.nodes) for p in latents])
        single = self._by_cell([latent.statement.array.size == 1 for latent in latents])
        finite = self._by_cell(list(map(_is_finite, latents)))
        addends = self._by_cell([latent.tied and latent.discrete for latent in latents])
        is_own = measured | ~(fixed & (self._shared | (single & self._looped)))
        if not decisive:  # it has a likelihood as it is, so only a value that nothing else reads is its own
            is_own &= ~self._shared & (self._counts == 1) & ~finite & (measured | ~fixed)
        rows, cells = np.repeat(np.arange(count), np.diff(matrix.indptr)), matrix.indices
        rows, cells = rows[is_own[cells]], cells[is_own[cells]]
        # Finite states come last, as they can be summed out afterwards.
        rank = ((finite * (self._counts.max() + 1) + self._counts) * 2 + self._shared)[cells]
        order = np.lexsort((rank, rows))
        rows, cells, rank = rows[order], cells[order], rank[order]
        having, first, many = np.unique(rows, return_index=True, return_counts=True)
        best = np.repeat(first, many)
        rival = (np.arange(rows.size) != best) & (
            (rank == rank[best]) | (self._owner[cells] == self._owner[cells[best]])
        )
        own, contested = cells[first], np.isin(having, rows[rival])
        # Random effects that constrain each other, as in an ordering, are no case's own. Counts with a total are.
        is_case = (many == 1) | (measured | addends | ~self._shared)[own]
        chosen = np.full(count, -1)
        faults = [("it reads several latent values of one case", np.flatnonzero(is_case & contested))]
        usable = np.flatnonzero(is_case & ~contested)
        for number, at in g.groups(self._owner[own[usable]] * 2 + self._shared[own[usable]]).items():
            latent, at = latents[number // 2], usable[at]
            try:
                if not _is_integrable(latent) or (number % 2 and _is_finite(latent)):
                    raise Declined(f"{latent.name} ~ {latent.prior.law.distribution.name} cannot be integrated over it")
                points, point_rows = breakpoints(g.take(term.node, having[at]), latent.leaf)
                if np.bincount(own[at][point_rows]).max() > _MOST_POINTS:
                    raise Declined(f"it changes at too many values of {latent.name}")
            except Declined as reason:
                faults.append((str(reason), at))
            else:
                chosen[having[at]] = own[at]
                local = own[at] - self._numbers[latent.leaf][0]
                self._evidence[latent].append(_Evidence(k, having[at], local, points, point_rows))
        # A support that bounds a missing measurement censors it, whereas one that bounds a random effect is a model.
        bounded = measured & self._by_cell([p.leaf in term.factor.edges and not p.discrete for p in latents])
        for text, at in faults:
            at = at if decisive else at[bounded[own[at]]]
            for summable, part in g.groups(finite[own[at]].astype(int)).items():
                self._faults[k].append((Fault(text, bool(summable)), having[at[part]]))
        return chosen

    def integrated(self, term: Term, partly: bool) -> list[Term]:
        """What takes the place of a term, which changes only if it is the prior of censored values."""
        latent = term.latent
        if latent is None or term.observed or term.rows.size != latent.leaf.size or not _is_integrable(latent):
            return [term]
        shared = self._shared[self._numbers[latent.leaf]]
        source, rows = np.full(latent.leaf.size, -1), np.zeros(latent.leaf.size, int)
        for own in reversed(self._evidence[latent]):  # so that each cell is left with its first row
            source[own.cells[::-1]], rows[own.cells[::-1]] = own.suspect, own.rows[::-1]
        bounded = latent.prior.law.censored and any(exclusive(latent.prior.law))
        censored = ((source >= 0) | bounded) & (partly | ~shared)
        if (
            latent.discrete and not partly and not censored.all()
        ):  # a sum over the latent would count the others' values
            return [term]
        found = [] if censored.all() else [term.subset(np.flatnonzero(~censored))]
        for at in g.groups(np.where(censored, (source + 1) * 2 + shared, -1)).values():
            if censored[at[0]]:
                evidence, points = self._gather(latent, at)
                prior, mass = term.subset(at), _log_probability(latent, at, evidence, points)
                witness = self._suspects[source[at[0]]].subset(rows[at]) if source[at[0]] >= 0 else None
                found.append(replace(prior, node=mass, observed=True, latent=None, witness=witness))
                if shared[at[0]]:
                    found.append(replace(prior, node=g.apply("-", g.apply("+", prior.node, evidence), mass)))
        return found

    def _gather(self, latent: Latent, cells: np.ndarray) -> tuple[Node, Value]:
        """Takes the rows that censor some cells. Gives their log density for each cell, and a vector of its jumps."""
        place = np.full(latent.leaf.size, -1)
        place[cells] = np.arange(cells.size)
        densities, points, owners = [], [g.literal(0)], [cells[:0]]
        for own in self._evidence[latent]:
            if (at := np.flatnonzero(place[own.cells] >= 0)).size:
                self._taken[own.suspect][own.rows[at]] = True
                node = g.take(self._suspects[own.suspect].node, own.rows[at])
                densities.append(g.segment(node, place[own.cells[at]], cells.size))
                kept = np.flatnonzero((owner := place[own.cells[own.point_rows]]) >= 0)
                points.append(g.take(own.points, kept))
                owners.append(owner[kept])
        owner = np.concatenate(owners)
        order = np.argsort(owner, kind="stable")
        ranks = np.arange(owner.size) - np.searchsorted(owner[order], owner[order])
        table = np.zeros((ranks.max(initial=0) + 1, cells.size), int)  # padded with the spare point 0
        table[ranks, owner[order]] = order + 1
        return g.add_all(densities, cells.size), Value(g.take(g.concat(points), table.ravel()), (len(table),))

    def left_of(self, k: int, term: Term) -> list[Term]:
        """The rows of a suspect that were not integrated. `term` is the suspect as the compiler made it."""
        left, found = ~self._taken[k], []
        for fault, at in self._faults[k]:
            left[at] = False
            found.append(replace(self._suspects[k].subset(at), fault=fault))
        return [term.subset(np.flatnonzero(left)), *found] if left.any() else found


def _parents(term: Term) -> list[Node]:
    return [node for value in term.factor.law.values for node in value.nodes]


def _log_probability(latent: Latent, cells: np.ndarray, evidence: Node, points: Value) -> Node:
    """The log of the integral of exp(evidence) over the prior of each cell. The evidence is flat between the points."""
    prior, leaf, count = latent.prior, latent.leaf, cells.size
    law = prior.law.changed(lambda value: value.subset(cells))
    width = points.width * (2 if latent.discrete else 1)
    edges = opaque("edges", _whole_edges if latent.discrete else _edges, [points], (width,))
    inside = opaque("inside", _whole_inside if latent.discrete else _inside, [edges], (width + 1,))
    steps = [_at(evidence, leaf, cells, inside.rearranged(np.array(k)).flat(count)) for k in range(width + 1)]
    ends = [end or lift(nowhere) for end, nowhere in zip(exclusive(law), (-np.inf, np.inf), strict=True)]
    arguments = [edges, Value(g.concat(steps), (width + 1,)), *ends, *law.parameters]
    total = opaque("censored", _sum_of_steps(law.distribution, law.truncated), arguments).flat(count)
    valid = [check.holds for check in prior.checks if check.kind == "parameter" and leaf not in check.holds.leaves]
    return g.add_all([total, *(g.apply("penalty", g.take(holds, cells)) for holds in valid)])


def _at(node: Node, leaf: Leaf, cells: np.ndarray, values: Node) -> Node:
    place = np.zeros(leaf.size, int)
    place[cells] = np.arange(cells.size)
    return g.spread(g.Substitution({leaf: g.take(values, place)})(node), cells.size)


def _edges(xp: Any, points: Array) -> Array:
    return xp.sort(points, axis=-1)


def _whole_edges(xp: Any, points: Array) -> Array:
    """The whole number nearest to each point is a step by itself, so it does not matter on which side a tie falls."""
    return xp.sort(xp.concatenate([xp.round(points) - 1, xp.round(points)], axis=-1), axis=-1)


def _inside(xp: Any, edges: Array) -> Array:
    first, last = edges[..., :1], edges[..., -1:]
    middles = edges[..., :-1] / 2 + edges[..., 1:] / 2
    return xp.concatenate([first - 1 - xp.abs(first), middles, last + 1 + xp.abs(last)], axis=-1)


def _whole_inside(xp: Any, edges: Array) -> Array:
    return xp.concatenate([edges, edges[..., -1:] + 1], axis=-1)


@weakly_cached
def _sum_of_steps(record: Distribution, truncated: bool) -> Formula:
    def formula(xp: Any, edges: Array, heights: Array, least: Array, most: Array, *parameters: Array) -> Array:
        far = xp.full_like(edges[..., :1], np.inf)
        lower = xp.maximum(xp.concatenate([-far, edges], axis=-1), least[..., None])
        upper = xp.minimum(xp.concatenate([edges, far], axis=-1), most[..., None])
        live = (lower < upper) & (heights > -np.inf)
        # A step that does not count is given the whole line, whose mass has a finite gradient.
        lower, upper = xp.where(live, lower, -np.inf), xp.where(live, upper, np.inf)
        masses = truncation.log_mass(xp, record, lower, upper, *(x[..., None] for x in parameters))
        logs = xp.where(live, masses + xp.where(live, heights, 0.0), -np.inf)
        top = xp.max(xp.where(logs > -np.inf, logs, np.finfo(logs.dtype).min), axis=-1)
        total = top + xp.log(xp.sum(xp.exp(logs - top[..., None]), axis=-1))
        return total - truncation.log_mass(xp, record, least, most, *parameters) if truncated else total

    return formula
