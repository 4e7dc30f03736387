"""The points of a likelihood: the independent observations that scores leave out, add up and compare."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.analysis.censoring import integrate_censored, is_decisive
from jaxgibbs.analysis.exact_sums import Summed, interacting
from jaxgibbs.analysis.latents import Declined, by_variable, leaves_of
from jaxgibbs.analysis.terms import Term, terms_of
from jaxgibbs.compiled.draws import DrawMap, read_draws
from jaxgibbs.compiled.fixing import fixed_in
from jaxgibbs.compiled.model import Compiled, building
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.compiler.layout import Array
from jaxgibbs.compiler.scope import cell_name
from jaxgibbs.errors import ModelError
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Arguments, Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Node
from jaxgibbs.library.records import Shape
from jaxgibbs.optimize import idle
from jaxgibbs.optimize.problem import work_of
from jaxgibbs.results.fit import Fit

SEVERAL = "observed"  # the name of the points when they are of several responses

_TRICKS = {"dpois": 0, "dbern": 1, "dbin": 1}  # the value that each is given


def _sum(latents: list[Latent], terms: list[Term]) -> Summed:
    """Sums out states that belong to cases. One that all cases share, such as a change point, is a parameter."""
    near = [term for term in terms if term.node.leaves & leaves_of(latents)]
    if any(not term.observed and term.latent not in latents for term in near):
        raise Declined("other unknowns depend on it")
    if any(term.fault and not term.fault.finite for term in near):
        raise Declined("a row that reads it cannot be scored")
    return Summed(latents, near, as_one=any(term.fault for term in near))


def _sums(states: list[Latent], terms: list[Term]) -> list[Summed]:
    """Takes the largest variables first, and tries again those whose descendants have since been taken."""
    variables = by_variable(states)
    variables.sort(key=lambda latents: -sum(latent.leaf.size for latent in latents))
    sums: list[Summed] = []
    taken: list[Latent] = []
    for latents in variables * 2:
        if latents[0] not in taken:
            with contextlib.suppress(Declined):
                joined = [p for own in interacting(taken + latents, terms) if set(own) & set(latents) for p in own]
                sums = [_sum(joined, terms), *(own for own in sums if not set(own.latents) & set(joined))]
                taken += latents
    # Evidence that needs a sum may need that of several variables at once, as a pedigree does.
    for joined in interacting([latent for latents in variables for latent in latents], terms):
        left = leaves_of(latent for latent in joined if latent not in taken)
        if any(term.fault and term.node.leaves & left for term in terms):
            with contextlib.suppress(Declined):
                sums = [_sum(joined, terms), *(own for own in sums if not set(own.latents) & set(joined))]
    return sums


def _scored(terms: list[Term]) -> list[Term]:
    """The rows that are points. One that censors a value adds nothing to that value's own, nor does a constraint."""
    for term in terms:
        if term.fault:
            statement = term.factor.statement
            problem = f"the likelihood of {statement.label(int(term.rows[0]))} is the probability that it holds, which "
            problem += f"cannot be computed exactly: {term.fault.reason}"
            remedy = (
                "Let it bound a single scalar node, as in dinterval(t, limit), or write its probability in dbern()."
            )
            raise ModelError(problem, statement.relation.span, remedy)
    witnesses = {term.witness.name for term in terms if term.witness}
    responses = {term.name for term in terms if not is_decisive(term)} - witnesses

    def is_certain(term: Term) -> bool:
        return is_decisive(term) or (
            term.name in witnesses and not term.node.leaves and not g.value_of(term.node).any()
        )

    return [term for term in terms if term.name in responses or not is_certain(term)]


def _shown(term: Term) -> Term:
    """The rows that name the points of a term: its own, unless their variable is not in the data at all."""
    return term.witness if term.witness and term.factor.statement.array.data is None else term


@dataclass(frozen=True, eq=False)
class Heads:
    """The first observed cell of each point. `which` says of which of the `variables`, each a name and a shape."""

    variables: tuple[tuple[str, Shape], ...]
    which: np.ndarray
    cells: np.ndarray

    def subset(self, at: np.ndarray) -> Heads:
        return replace(self, which=self.which[at], cells=self.cells[at])

    def label(self, point: int) -> str:
        name, shape = self.variables[int(self.which[point])]
        return cell_name(name, shape, int(self.cells[point]))

    @property
    def labels(self) -> list[str]:
        return [self.label(point) for point in range(self.cells.size)]

    @property
    def names(self) -> np.ndarray:
        return np.array([name for name, _ in self.variables], object)[self.which]


class Points:
    """The independent points of the likelihood: observed nodes, and the sets of them that summed-out states join.

    The `unscored` variables are only read, and the `fixed` ones are not summed out. `members` are the observed rows,
    with the point of each. The `rows` are those that are points by themselves, and the first members. `priors` are
    those of the unknowns that are not summed out.
    """

    def __init__(self, joint: FactorGraph, unscored: Collection[str] = (), fixed: Collection[str] = ()) -> None:
        terms = integrate_censored(joint, terms_of(joint, vectors="split"), partly=True)
        terms = [term for term in terms if term.name not in unscored]
        self.censored = {term.name for term in terms if term.witness or term.factor.law.censored}
        states = [latent for latent in joint.latents if latent.discrete and latent.name not in {*unscored, *fixed}]
        self._states = {latent.name for latent in states}
        chosen = [own.latents for own in _sums(states, terms)]
        summed = leaves_of(latent for own in chosen for latent in own)
        self.priors = [t for t in terms if t.latent and not t.observed and t.node.leaves.isdisjoint(summed)]
        terms = [term for term in terms if term.observed or any(term.latent in own for own in chosen)]
        self._sums: list[Summed] = []
        for latents in chosen:
            self._sums.append(Summed(latents, terms))
            terms = self._sums[-1].outside
        self.rows = _scored(terms)
        offsets = np.cumsum([0, *(term.rows.size for term in self.rows), *(own.size for own in self._sums)])
        members = [(term, offsets[k] + np.arange(term.rows.size)) for k, term in enumerate(self.rows)]
        for offset, own in zip(offsets[len(self.rows) :], self._sums, strict=False):
            members += [(t, offset + units) for t, units in zip(own.inside, own.units, strict=True) if t.observed]
        if not members:
            raise ModelError(
                "the model has no observed node, so it has no likelihood", None, "Put the responses in the data."
            )
        self._lay_out(members)
        roots = [*(term.node for term in self.rows), *(own.table for own in self._sums)]
        read = frozenset().union(*(root.leaves for root in roots)) - summed
        self.latents = [latent for latent in joint.latents if latent.leaf in read]
        self.work = work_of(roots) + sum(int(own.candidates) * work_of([own.table]) for own in self._sums) + self.size
        self.tricks = tricks_among(term for term, _ in members)

    def _lay_out(self, members: list[tuple[Term, np.ndarray]]) -> None:
        """Orders the points by their first observed cell, so that two models of the same data agree point for point."""
        shown = [_shown(term) for term, _ in members]
        arrays = dict(sorted({term.name: term.factor.statement.array for term in shown}.items()))
        names, self._shown = list(arrays), shown
        member = np.concatenate([np.full(at.size, k) for k, (_, at) in enumerate(members)])
        which = np.array([names.index(term.name) for term in shown])[member]
        rows, points = np.concatenate([term.rows for term in shown]), np.concatenate([at for _, at in members])
        cells = np.concatenate([term.cells[0] for term in shown])
        order = np.lexsort((cells, which))
        _, firsts, counts = np.unique(points[order], return_index=True, return_counts=True)
        heads, counts = order[np.sort(firsts)], counts[np.argsort(firsts)]
        self._order, self.size, self._first_rows = points[heads], heads.size, (member[heads], rows[heads], counts)
        place = np.zeros(points.max() + 1, int)
        place[self._order] = np.arange(self.size)
        self.members = [(term, place[at]) for term, at in members]
        self.heads = Heads(tuple((name, array.shape) for name, array in arrays.items()), which[heads], cells[heads])
        self.name = names[0] if len(names) == 1 else SEVERAL
        # The variables whose observed cells are each a point.
        self.cellwise = {
            name: array
            for k, (name, array) in enumerate(arrays.items())
            if (counts[self.heads.which == k] == 1).all()
            and (self.heads.which == k).sum() == sum(term.cells.size for term in shown if term.name == name)
        }

    @property
    def labels(self) -> list[str]:
        """Such as `y[3]`, `k[1:2]` or `y[2,1] and 3 more`."""
        return [
            self._shown[member].factor.statement.label(row) + f" and {count - 1} more" * (count > 1)
            for member, row, count in zip(*(x.tolist() for x in self._first_rows), strict=True)
        ]

    def present(self, datasets: int) -> np.ndarray:
        """Which points each data set of a batch has."""
        found = np.zeros((datasets, self.size), bool)
        for term, at in self.members:
            sets, rows = np.nonzero(np.broadcast_to(idle.present(term), (datasets, at.size)))
            found[sets, at[rows]] = True
        return found

    def observations(self, kept: np.ndarray | None = None, dataset: int = 0) -> np.ndarray:
        """The observed values in the order of the points: in all, or in those that are `kept` of a batch's data set.

        States that are known only where a response reveals them, as `z = 1` where a count is positive, add nothing.
        """
        parts = [np.zeros((3, 0))]
        for term, (_, at) in zip(self._shown, self.members, strict=True):
            data = term.factor.statement.array.data
            if data is not None and not (term.name in self._states and np.unique(data[~np.isnan(data)]).size == 1):
                values = (data[dataset] if data.ndim > 1 else data)[term.cells]
                parts.append(np.reshape(np.broadcast_arrays(values, term.cells, at), (3, -1)))
        values, cells, points = np.hstack(parts)
        order = np.lexsort((cells, points))
        return values[order[(~np.isnan(values) & (kept is None or np.isin(points, kept)))[order]]]

    @property
    def arrays(self) -> list[Array]:
        """The variables whose draws the points read."""
        return list(dict.fromkeys(latent.statement.array for latent in self.latents))

    def read(self, fit: Fit) -> Mapping[str, np.ndarray]:
        return read_draws(fit, self.arrays, "the log-likelihood")

    def scorer(self, at: np.ndarray | None = None, means: Iterable[Node] | None = None) -> DrawMap:
        """The log-likelihood of each point in each draw, or only of those `at` some places.

        With `means` it gives their total in each draw instead, then the mean of each point, and those of the nodes.
        """
        order, sums, extra = self._order if at is None else self._order[at], self._sums, list(means or ())
        with building():
            nodes = [term.node for term in self.rows]
            if at is not None and not sums:
                nodes, order = [g.take(g.concat(nodes), order)], np.arange(order.size)
        index, summarised = Index.of(order), means is not None

        def points(ev: Evaluator, number: jax.Array, words: jax.Array) -> list[jax.Array]:
            values = ev.take(jnp.concatenate([*map(ev, nodes), *(own.log_marginals(ev) for own in sums)]), index)
            return [jnp.sum(values), values, *map(ev, extra)] if summarised else [values]

        arguments = Arguments([*nodes, *extra, index, *(need for own in sums for need in (own.table, *own.needs))])
        work = self.work if sums else work_of([*nodes, *extra]) + order.size
        return DrawMap(points, arguments, work, summarised * (1 + len(extra)))

    @functools.cached_property
    def of_all(self) -> DrawMap:
        return self.scorer()


def points_of(compiled: Compiled, fit: Fit = None) -> Points:
    with building():
        return Points(compiled.joint, fixed=fixed_in(compiled, fit))


def fingerprint(values: np.ndarray) -> str:
    """A digest by which two scores are seen to be of the same observations.

    Whole numbers count by their ranks, as categories may be coded from 0 or from 1, and others to about 7 digits.
    """
    kept = np.unique(values, return_inverse=True)[1] if (values % 1 == 0).all() else values + 0.0
    return hashlib.sha256(kept.astype(np.float32).tobytes()).hexdigest()[:16]


def tricks_among(terms: Iterable[Term]) -> tuple[str, ...]:
    """The variables that carry a likelihood by the zeros or ones trick.

    Their data is all 0 or all 1. Unlike a real response's, their parameter is not in its range by construction, or
    else their name gives them away.
    """
    found = []
    for term in terms:
        factor, data = term.factor, term.factor.statement.array.data
        value = _TRICKS.get(factor.law.distribution.name)
        if term.observed and value is not None and data is not None and not is_decisive(term):
            ends = factor.law.parameters[0].node.range
            unproved = ends.lower < 0 or (value == 1 and ends.upper > 1)
            if (unproved or re.search("zero|ones|^one$|dummy", term.name.lower())) and not (
                abs(data - value) > 0
            ).any():
                found.append(term.name)
    return tuple(dict.fromkeys(found))


def trick_note(tricks: Collection[str]) -> str:
    text = f"{', '.join(tricks)} looks like the zeros or ones trick, so its constant is in the score of each point."
    return f"{text} Compare only with models that use the same constant, or write the likelihood as a distribution."
