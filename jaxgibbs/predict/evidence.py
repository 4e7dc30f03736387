"""The marginal likelihood: the density of the data, with every unknown summed or integrated out under its prior."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.analysis.censoring import integrate_censored
from jaxgibbs.analysis.dependent_bounds import BoundRelativeCoordinates, can_follow_bounds
from jaxgibbs.analysis.exact_sums import Summed, interacting
from jaxgibbs.analysis.latents import Declined, leaves_of
from jaxgibbs.analysis.terms import Term, terms_of
from jaxgibbs.analysis.transforms import Coordinates
from jaxgibbs.compiled.draws import DrawMap, checked_seed, extent, read_draws, require_posterior
from jaxgibbs.compiled.fixing import as_sampled, fixed_in
from jaxgibbs.compiled.matching import as_it_was_fitted
from jaxgibbs.compiled.model import Compiled, building
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.compiler.layout import Array, fill
from jaxgibbs.errors import ModelError, warn
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends
from jaxgibbs.graph.evaluate import Arguments, Evaluator
from jaxgibbs.graph.nodes import Node
from jaxgibbs.library.registry import DISTRIBUTIONS
from jaxgibbs.numerics.bridge import NormalProposal, bridge
from jaxgibbs.optimize.problem import work_of
from jaxgibbs.predict.constraints import is_constraint, log_mass_of_constraints, log_mass_within_bounds
from jaxgibbs.predict.points import fingerprint, points_of, trick_note, tricks_among
from jaxgibbs.predict.relabelling import Draws, Symmetry, symmetries
from jaxgibbs.results import convergence
from jaxgibbs.results.fit import Fit, as_tree, group_names, make_fit
from jaxgibbs.results.statistics import statistics

_LEAST_DRAWS = 12  # in a chain, so that each of its parts has a few
_MOST_ERROR = 0.3  # beyond it a few draws carry the bridge, and the estimate of the error is itself too small
_PROPOSAL_WORK = 1e8  # numbers, within which there are up to four proposals for each draw


@dataclass(frozen=True)
class MarginalLikelihood:
    """`log` is the log density of the data under the model, and `mcse` its Monte Carlo error. Higher is better.

    `constraints` are the observed variables that were taken as restrictions on the prior, and not as data.
    """

    log: float
    mcse: float
    constraints: tuple[str, ...] = ()
    tricks: tuple[str, ...] = ()
    fingerprint: str = field(default="", repr=False)  # of the observations, in any order

    def __float__(self) -> float:
        return self.log

    def __str__(self) -> str:
        lines = [f"log marginal likelihood {self.log:.3f} (Monte Carlo error {self.mcse:.3f})"]
        lines += [f"The prior is normalised under the constraint {', '.join(self.constraints)}."] * bool(
            self.constraints
        )
        return "\n".join(lines + [trick_note(self.tricks)] * bool(self.tricks))


def _refusal(latent: Latent, reason: str, remedy: str) -> ModelError:
    problem = f"the marginal likelihood cannot be computed, as {latent.label} {reason}"
    return ModelError(problem, latent.statement.relation.span, remedy)


def _check_prior(latent: Latent) -> None:
    record, law = latent.prior.law.distribution, latent.prior.law
    if record.draw is None and law.mutual:
        reason = "and other nodes bound each other, and the volume that they leave is not known"
        raise _refusal(latent, reason, "Put independent unknowns in order with sort().")
    if record.draw is None and DISTRIBUTIONS.get(record.name) is record:
        raise _refusal(latent, f"has the improper prior {record.name}", "Give it a proper prior.")
    if latent.tied and not latent.discrete:
        raise _refusal(latent, "is tied to other nodes by a sum", "Write one term as the total less the others.")
    if law.censored and not latent.statement.array.ever_given.any():
        reason = "has bounds in I(,) and unknown parameters, so its prior is not normalised"
        raise _refusal(latent, reason, "Write T(,) for truncation, or dinterval for censoring.")


class _Posterior:
    """The joint density of the data and of the continuous unknowns' coordinates, with every constant.

    `given` are the arrays before any node was fixed.
    """

    def __init__(self, compiled: Compiled, given: Mapping[str, Array]) -> None:
        joint = compiled.joint
        terms = integrate_censored(joint, terms_of(joint, given))
        for term in (term for term in terms if not term.observed and not term.latent and term.node.leaves):
            statement = term.factor.statement
            problem = f"{statement.label(int(term.rows[0]))} was fixed, but the unknowns above it were not"
            raise ModelError(problem, statement.relation.span, "Fix those too, or none, for a marginal likelihood.")
        terms = [term for term in terms if term.observed or term.latent]
        if not any(term.observed for term in terms):
            raise ModelError("the model has no observed node", None, "Put the responses in the data.")
        read = frozenset().union(*(term.node.leaves for term in terms))
        latents = [latent for latent in joint.latents if latent.leaf in read]
        for latent in joint.latents:
            if latent in latents or any(term.latent is latent for term in terms):
                _check_prior(latent)
        if own := sorted(
            {name for t in terms if (name := t.factor.law.distribution.name) not in {*DISTRIBUTIONS, "dsum"}}
        ):
            warn(f"The marginal likelihood is right only if {', '.join(own)} integrates to 1, with every constant.")
        self.tricks, self.constraints = tricks_among(terms), [term for term in terms if is_constraint(term, latents)]
        self.latents = [latent for latent in latents if not latent.discrete]
        self.arrays = list(dict.fromkeys(latent.statement.array for latent in self.latents))
        sums = []
        for states in interacting([latent for latent in latents if latent.discrete], terms):
            sums.append(_summed(states, terms))
            terms = sums[-1].outside
        self._compile([term.node for term in terms], sums)

    def _compile(self, nodes: list[Node], sums: list[Summed]) -> None:
        leaves = leaves_of(self.latents)
        following = all(can_follow_bounds(latent, leaves) for latent in self.latents if latent.prior.edges)
        self.coordinates = own = (BoundRelativeCoordinates if following else Coordinates)(self.latents)
        # A latent's cells that were integrated out keep no density, so they have no coordinates.
        cells = depends.upstream(depends.everywhere([*nodes, *(t.node for s in sums for t in s.inside)]), leaves)
        used = [cells[p.leaf] if p.support.elementwise else np.ones(at.size, bool) for p, at in own.places.items()]
        self.used = np.concatenate([np.zeros(0, bool), *used])
        slopes, self._constant = [], 0.0
        for (latent, transform), mask in zip(own.transforms.items(), used, strict=True):
            if not mask.all() and transform.log_constant:
                raise _refusal(
                    latent, "is bounded, and censored in only some cells", "Use dinterval on the node itself."
                )
            slopes.append(
                transform.log_jacobian if mask.all() else g.take(transform.log_jacobian, np.flatnonzero(mask))
            )
            self._constant += transform.log_constant
        values, inside = own.values, own.inside if self.latents else g.literal(1)

        def density(ev: Evaluator, number: jax.Array, words: jax.Array) -> list[jax.Array]:
            ev = ev.given({leaf: ev(node) for leaf, node in values.items()})
            total = sum(map(jnp.sum, [*map(ev, nodes), *(own.log_marginals(ev) for own in sums)]), jnp.zeros(()))
            return [jnp.where(ev(inside)[0] != 0, total + sum(jnp.sum(ev(x)) for x in slopes), -jnp.inf), total]

        roots = [*nodes, *slopes, *values.values(), inside]
        self.work = work_of(roots) + sum(int(own.candidates) * work_of([own.table]) for own in sums) + 1
        self._program = DrawMap(density, Arguments([*roots, *(x for own in sums for x in own.needs)]), self.work)

    def coordinates_of(self, draws: Draws) -> np.ndarray:
        ev = Evaluator.on_host({p.leaf: draws[p.name][:, p.cells].astype(float) for p in self.latents})
        return np.asarray(ev(self.coordinates.inverse))[:, self.used]

    def _whole(self, q: np.ndarray) -> np.ndarray:
        whole = np.zeros((len(q), self.used.size))
        whole[:, self.used] = q
        return whole

    def variable(self, array: Array, q: np.ndarray) -> np.ndarray:
        values = self.coordinates.values
        with building():
            node = fill(array, [(values[p.leaf], p.cells) for p in self.latents if p.name == array.name])
        return np.asarray(Evaluator.on_host({self.coordinates.leaf: self._whole(q)})(node))

    def _run(self, q: np.ndarray) -> list[np.ndarray]:
        sources = {self.coordinates.leaf: (self._whole(q), np.arange(self.used.size))}
        return [np.where(np.isnan(x), -np.inf, x) for x in self._program(sources, len(q))]

    def __call__(self, q: np.ndarray, orders: Sequence[Symmetry] = ()) -> np.ndarray:
        """Within the region where some labels are in order."""
        density, arrays = self._run(q)[0] + self._constant, {array.name: array for array in self.arrays}
        for order in orders:
            density[~order.holds(self.variable(arrays[order.key], q))] = -np.inf
        return density

    def at_values(self, draws: Draws) -> np.ndarray:
        """The density of the values themselves. It is NaN where they are outside their bounds."""
        q = np.nan_to_num(self.coordinates_of(draws))
        same = np.ones(len(q), bool)
        for latent in self.latents:
            back = self.variable(latent.statement.array, q)[:, latent.cells]
            used = self.used[self.coordinates.places[latent]] if latent.support.elementwise else True
            same &= np.all(
                np.isclose(back, draws[latent.name][:, latent.cells], 1e-5, 1e-12) | np.logical_not(used), axis=1
            )
        return np.where(same, self._run(q)[1], np.nan)


def _summed(states: list[Latent], terms: list[Term]) -> Summed:
    try:
        return Summed(states, terms)
    except Declined as reason:
        latent = max(states, key=lambda p: (p.leaf.range.upper - p.leaf.range.lower, p.leaf.size))
        remedy = "An upper bound, as in T(, 200), makes a count finite. " * (latent.leaf.range.upper == np.inf)
        remedy += "Its own draws give the probabilities of its values, and kfold() compares models without this sum."
        raise _refusal(latent, f"is discrete and cannot be summed out: {reason}", remedy) from None


def _require_convergence(fit: Fit, draws: Draws, arrays: Sequence[Array], lead: tuple[int, int]) -> None:
    """Judges the draws that are used, after they are relabelled."""
    posterior = {f"posterior/{array.name}": draws[array.name].reshape(*lead, *array.shape) for array in arrays}
    others = {name: as_tree(fit)[name].to_dataset() for name in group_names(fit) if name == "sample_stats"}
    found = convergence.problems(make_fit(posterior, dict(fit.attrs), others=others))
    if found or lead[1] < _LEAST_DRAWS:
        problem = "the marginal likelihood needs a fit that has converged, and this one has not"
        raise ModelError(problem, None, " ".join(found) or "Raise draws.")


def _effective_draws(series: np.ndarray) -> float:
    spread, error = statistics(series[..., None], ("sd", "mcse"))[:, 0]
    return float(min((spread / error) ** 2, series.size)) if error > 0 else float(series.size)


def _integral(posterior: _Posterior, fit: Fit, seed: int) -> tuple[float, float]:
    """The first half of each chain shapes the proposal, and the second is bridged to it."""
    lead, draws = extent(fit), read_draws(fit, posterior.arrays, "the marginal likelihood")
    orders, relabelled = symmetries(posterior.arrays, draws, posterior.at_values), dict(draws)
    for order in orders:
        relabelled = dict(order.ordered(relabelled))
    _require_convergence(fit, relabelled, posterior.arrays, lead)
    q = posterior.coordinates_of(relabelled).reshape(*lead, -1)
    if (bad := ~np.isfinite(q).all(axis=(0, 1)) | (np.ptp(q, axis=(0, 1)) == 0)).any():
        place = np.flatnonzero(posterior.used)[bad.argmax()]
        latent = next(latent for latent, at in posterior.coordinates.places.items() if place in at)
        raise _refusal(
            latent, "has draws that never move or lie on an edge of its support", "Use a less extreme prior."
        )
    first, second = np.split(q, [lead[1] // 2], axis=1)
    proposal, own = NormalProposal(first), second.reshape(-1, q.shape[2])
    count = len(own) * int(np.clip(_PROPOSAL_WORK / (posterior.work * len(own)), 1, 4))
    x = np.vstack([own, proposal.draw(np.random.default_rng(seed), count)])
    at_x, opposite = posterior(x, orders), posterior(2 * proposal.mean - x, orders)
    if not np.isfinite(at_x[: len(own)]).all():
        problem = "the marginal likelihood cannot be computed, as some draws have no density under the model"
        raise ModelError(problem, None, "Use the model that made the fit, and sample in float64.")
    ratios = proposal.log_ratios(x, at_x, opposite)
    log, error = bridge(ratios[: len(own)].reshape(second.shape[:2]), ratios[len(own) :], _effective_draws)
    if error > _MOST_ERROR:
        problem = f"{lead[0] * lead[1]:,} draws are too few for the marginal likelihood over {q.shape[2]:,} unknowns"
        raise ModelError(problem, None, "Take ten times as many, or compare the models with kfold().")
    return log + sum(order.log_copies for order in orders), error


def marginal_likelihood(compiled: Compiled, fit: Fit, seed: int | None) -> MarginalLikelihood:
    """It is conditional on any values that were fixed in the fit."""
    seed = checked_seed(seed)
    extent(fit)
    require_posterior(fit, "the marginal likelihood")
    if as_it_was_fitted(compiled, fit) is not compiled:
        raise ModelError("the fit was made with other data", None, "Use the model that made the fit.")
    held, fixed = as_sampled(compiled, fit), fixed_in(compiled, fit)
    with building():
        posterior = _Posterior(held, compiled.joint.arrays)
    log, error = _integral(posterior, fit, seed) if posterior.latents else (posterior(np.zeros((1, 0)))[0], 0.0)
    masses = (
        [log_mass_of_constraints(compiled, fixed, posterior.constraints, held.joint.latents, seed)]
        if posterior.constraints
        else []
    )
    if mutual := [latent for latent in held.joint.latents if latent.prior.law.mutual]:
        masses.append(log_mass_within_bounds(mutual, posterior.constraints, seed))
    for mass, doubt in masses:
        log, error = log - mass, math.hypot(error, doubt)
    if posterior.tricks:
        warn(trick_note(posterior.tricks))
    names = tuple(dict.fromkeys(term.name for term in posterior.constraints))
    observed = ""
    with contextlib.suppress(ModelError):  # some likelihoods have no points
        observed = fingerprint(np.sort(points_of(compiled, fit).observations()))
    return MarginalLikelihood(float(log), error, names, posterior.tricks, observed)
