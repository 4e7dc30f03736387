"""What an optimisation maximises, and over which coordinates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgibbs.analysis.censoring import integrate_censored
from jaxgibbs.analysis.concavity import is_unimodal
from jaxgibbs.analysis.exact_sums import Summed, interacting
from jaxgibbs.analysis.latents import Declined, leaves_of
from jaxgibbs.analysis.terms import Term, terms_of
from jaxgibbs.analysis.transforms import Coordinates
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.compiler.scope import BadDatasets
from jaxgibbs.errors import ModelError
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends
from jaxgibbs.graph.evaluate import Arguments, Evaluator
from jaxgibbs.graph.nodes import Leaf, Node, ordered
from jaxgibbs.library.supports import POSITIVE_DEFINITE, SIMPLEX
from jaxgibbs.optimize import idle
from jaxgibbs.optimize.ceilings import Ceiling
from jaxgibbs.optimize.effects import Effects
from jaxgibbs.optimize.integral import Integral
from jaxgibbs.optimize.latent_evidence import refuse_inexact, require_same_readers
from jaxgibbs.optimize.latent_nodes import Request, integrated, place_of, refuse_rough
from jaxgibbs.optimize.smoothing import Smoothing

_DERIVATIVES = 10  # evaluations of a density that the gradient of its integral is worth


def _read(terms: list[Term]) -> frozenset[Leaf]:
    return frozenset().union(*(term.node.leaves for term in terms))


def _likelihood(terms: list[Term], hidden: list[Latent]) -> list[Term]:
    """The observed rows, and the laws of the unknowns that are summed or integrated out of them."""
    chosen = [term for term in terms if term.observed]
    states = [term for term in terms if not term.observed and term.latent in hidden]
    while more := [t for t in states if t not in chosen and t.latent and t.latent.leaf in _read(chosen)]:
        chosen += more
    return chosen


def _against(blamed: np.ndarray, error: ModelError) -> ModelError:
    """The error for the data sets that are surely to blame, if any are, which spares a batch the search for them."""
    named = blamed.size > 1 and blamed.any()
    return BadDatasets(dict.fromkeys(np.flatnonzero(blamed).tolist(), error)) if named else error


def _refuse_empty(terms: list[Term], kind: str, datasets: int) -> None:
    empty = np.ones(datasets, bool)
    for term in terms:
        empty &= ~idle.present(term).any(axis=1)
    if empty.any():
        what = "node" if kind == "map" else "observed node"
        error = ModelError(
            f"the model has no {what} with a density to maximise", None, "Put the responses in the data."
        )
        raise _against(empty, error)


def _moving_bounds(dropped: list[Term], cells: Mapping[Leaf, np.ndarray]) -> list[Term]:
    """A dropped prior leaves its support behind, as far as the remaining unknowns set it."""
    found = []
    for term in dropped:
        for check in term.factor.checks:
            whole = term.rows.size == term.factor.rows.size
            if whole and check.kind == "bound" and all(k in cells and cells[k].all() for k in check.holds.leaves):
                found.append(replace(term, node=g.apply("penalty", check.holds)))
    return found


def work_of(roots: list[Node]) -> int:
    """The numbers that one evaluation computes."""
    return sum(node.size for node in ordered(roots, lambda node: node.inputs) if node.leaves)


class Problem:
    """The `terms` as a function of the unconstrained vector `leaf`, with no Jacobian.

    `whole` is the model before any node was fixed. The `latents` are estimated, the `states` are summed out, and the
    effects of the `integral`, if there is one, are integrated out. `cells` marks what the terms read of the continuous.
    `doublings` raise the `ceiling` of any unbounded counts.
    """

    def __init__(
        self, joint: FactorGraph, whole: FactorGraph, request: Request, datasets: int = 1, doublings: int = 0
    ) -> None:
        self.joint, everything = joint, integrate_censored(joint, terms_of(joint, whole.arrays))
        places = integrated(whole, request)
        hidden = [latent for latent in joint.latents if latent.discrete or place_of(latent.statement) in places]
        self.kind, terms = request.kind, everything if request.kind == "map" else _likelihood(everything, hidden)
        _refuse_empty(terms, request.kind, datasets)
        if datasets > 1:
            require_same_readers(everything, joint.latents)
        dropped = [term for term in everything if term not in terms]
        self.dropped = tuple(dict.fromkeys(term.name for term in dropped))
        latents = [latent for latent in joint.latents if latent.leaf in _read(terms)]
        self.states = [latent for latent in latents if latent.discrete]
        self.latents = [latent for latent in latents if latent not in hidden]
        self.effects = [latent for latent in latents if latent in hidden and not latent.discrete]
        continuous = [*self.latents, *self.effects]
        self._refuse_tied()
        refuse_inexact(terms, joint.latents, datasets)
        refuse_rough(self.effects, terms)
        self.cells = depends.upstream(depends.everywhere(term.node for term in terms), leaves_of(continuous))
        self.used, self._pins = idle.cells_used(terms, continuous), list[Node]()  # the same by data set
        self._lay_coordinates()
        rough = frozenset().union(*(depends.jumps([t.factor.density], leaves_of(self.latents)) for t in terms))
        self.jumps = list(dict.fromkeys(latent.name for latent in self.latents if latent.leaf in rough))
        terms = terms + _moving_bounds(dropped, self.cells)
        effects = Effects(self.effects, self.used) if self.effects else None
        # With effects this is no proof, but a generalised linear mixed model seldom has a second maximum.
        self.unimodal = all(is_unimodal([t]) for t in terms if t.observed) if effects else is_unimodal(terms)
        self.smoothing = Smoothing(() if effects else (term.node for term in terms))
        terms = [replace(term, node=(effects.placed if effects else self.smoothing)(term.node)) for term in terms]
        self.ceiling, states = None, self.states
        if request.kind == "marginal" and (ceiling := Ceiling(states, terms, doublings)).counts:
            self.ceiling, states, terms = ceiling, ceiling.states, ceiling.terms
        self.sums: list[Summed] = []
        for own in interacting(states, terms):
            self.sums.append(_summed(own, terms, datasets))
            terms = self.sums[-1].outside
        self._rest = [*(term.node for term in terms), *self._pins]
        needs = [need for own in self.sums for need in own.needs]
        self.integral, scales = None, effects.scales if effects else frozenset()
        self.spreads = np.array([latent.leaf in scales for latent, _ in self.owners], bool)  # of the effects' priors
        self.scalars = np.array([latent.support.elementwise for latent, _ in self.owners], bool)
        if effects:
            self.integral = Integral(effects, terms, self._pins, self.sums, request.quadrature)
            needs += self.integral.needs
        self.arguments = Arguments([*self._rest, *self.values.values(), self._inside, *needs])
        self.work = work_of(self._rest) + sum(int(own.candidates) * work_of([own.table]) for own in self.sums) + 1
        self.work += _DERIVATIVES * (self.work + self.integral.work) if self.integral else 0

    def _refuse_tied(self) -> None:
        for latent in self.latents:
            if latent.tied:
                problem = f"cannot optimise {latent.label}, which an observed sum ties to other nodes"
                remedy = "Write one term as the total less the others, fix the terms, or use sample()."
                raise ModelError(problem, latent.statement.relation.span, remedy)

    def _lay_coordinates(self) -> None:
        """`owners` has, for each coordinate, its latent and its place among that latent's coordinates."""
        self.values: dict[Leaf, Node] = {}
        self.owners: list[tuple[Latent, int]] = []
        self.leaf, self.inverse, self._inside = Leaf("estimate", 0), g.literal(0), g.literal(1)
        self.logarithmic, self.counts = np.zeros((1, 0), bool), np.zeros(1, int)  # of the parameters, by data set
        if not self.latents:
            return
        transforms = Coordinates(self.latents)
        marked = [(node, self.cells[leaf]) for leaf, node in transforms.values.items()]
        free = np.flatnonzero(depends.upstream(marked, transforms.leaf.leaves).get(transforms.leaf, []))
        places = [(latent, k) for latent, at in transforms.places.items() for k in range(at.size)]
        self.leaf, self.owners = Leaf("estimate", free.size), [places[k] for k in free]
        unused = idle.unused(transforms, self.used)[:, free]
        self._pins, self.counts = idle.pinning(unused, self.leaf), (~unused).sum(axis=1)
        coordinates, inverse = g.segment(self.leaf, free, transforms.leaf.size), transforms.inverse
        if self.effects:
            coordinates, inverse = _by_pivots(transforms, coordinates, "*"), _by_pivots(transforms, inverse, "/")
        placed = g.Substitution({transforms.leaf: coordinates})
        self.values = {leaf: placed(node) for leaf, node in transforms.values.items()}
        self.inverse, self._inside = g.take(inverse, free), placed(transforms.inside)
        self.logarithmic = transforms.logarithmic[:, free]

    @property
    def size(self) -> int:
        return self.leaf.size

    def ends(self, dataset: int) -> tuple[np.ndarray, np.ndarray]:
        """Whether the unknown meets an edge of its support as each coordinate goes down, and as it goes up."""
        edges, ev = {}, Evaluator.on_host({}, dataset)
        for latent in self.latents:
            below, above = (np.isfinite(ev(end)) for end in (latent.lower, latent.upper))
            edges[latent] = np.array([below | above, below & above])
        flags = np.zeros((2, self.size), bool)
        for k, (latent, place) in enumerate(self.owners):
            if latent.support.elementwise:
                flags[:, k] = edges[latent][:, place]
            elif latent.support == POSITIVE_DEFINITE:
                row, column = np.tril_indices(latent.shape[0])
                flags[0, k] = (row == column)[place // latent.rows]
            else:
                flags[:, k] = latent.support == SIMPLEX
        return flags[0], flags[1]

    def label(self, coordinate: int) -> str:
        latent, place = self.owners[coordinate]
        return latent.statement.array.label(int(latent.cells[place])) if latent.support.elementwise else latent.label

    def evaluator(self, q: Any, data: Mapping[str, Any]) -> Evaluator:
        ev = Evaluator.traced({self.leaf: q}, self.arguments, data)
        return ev.given({leaf: ev(node) for leaf, node in self.values.items()})

    def is_inside(self, ev: Evaluator) -> Any:
        """False where a value has rounded to the edge of its support."""
        return ev(self._inside)[0] != 0

    def loss(self, q: Any, widths: Any, data: Mapping[str, Any]) -> Any:
        """Minus the log density, if there are no effects."""
        ev = self.evaluator(q, data).given({self.smoothing.widths: widths})
        parts = [*map(ev, self._rest), *(own.log_marginals(ev) for own in self.sums)]
        return jnp.where(self.is_inside(ev), -sum(map(jnp.sum, parts)), jnp.inf)


def _by_pivots(transforms: Coordinates, vector: Node, operation: str) -> Node:
    """Multiplies or divides what is below the diagonal of each Cholesky factor by the pivot of its column.

    With the columns in units of their pivots, a matrix that becomes singular does so in a single coordinate.
    """
    pivots = own = np.arange(vector.size)
    for latent, at in transforms.places.items():
        if latent.support == POSITIVE_DEFINITE:
            column, pivots = np.tril_indices(latent.shape[0])[1], pivots.copy()
            pivots[at] = at.reshape(-1, latent.rows)[column * (column + 3) // 2].ravel()
    below, others = np.flatnonzero(pivots != own), np.flatnonzero(pivots == own)
    if not below.size:
        return vector
    scaled = g.apply(operation, g.take(vector, below), g.apply("exp", g.take(vector, pivots[below])))
    return g.merge([(scaled, below), (g.take(vector, others), others)])


def _is_unbounded(latent: Latent, terms: list[Term]) -> np.ndarray:
    """For each data set, whether it needs a cell that nothing bounds from above."""
    if latent.leaf.range.upper < np.inf or any(node.leaves for end in latent.bounds[1] for node in end.nodes):
        return np.zeros(1, bool)
    return (idle.cells_used(terms, [latent])[latent.leaf] & np.isinf(g.value_of(latent.upper))).any(axis=1)


def _summed(latents: list[Latent], terms: list[Term], datasets: int) -> Summed:
    try:
        return Summed(latents, terms)
    except Declined as reason:
        latent = max(latents, key=lambda latent: (latent.leaf.range.upper - latent.leaf.range.lower, latent.leaf.size))
        problem = f"cannot optimise over {latent.label}, which is discrete and cannot be summed out: {reason}"
        remedy = f"Hold {latent.name} with fixed=, or use sample()."
        remedy += " An upper bound, as in T(, 200), makes a count finite." * (latent.leaf.range.upper == np.inf)
        blamed = np.broadcast_to(_is_unbounded(latent, terms), datasets)
        raise _against(blamed, ModelError(problem, latent.statement.relation.span, remedy)) from None
