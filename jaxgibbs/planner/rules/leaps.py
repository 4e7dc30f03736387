"""The rule for separate modes in a few unknowns: they are all proposed afresh, from a mixture that covers the modes.

The move is iterated sampling-importance-resampling. It draws some points from the mixture, adds the current one, and
picks one of them in proportion to the density over the mixture's. That keeps the posterior whatever the mixture is.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgibbs.analysis.components import Components
from jaxgibbs.analysis.cost import operations
from jaxgibbs.analysis.landscape import Landscape
from jaxgibbs.analysis.latents import leaves_of
from jaxgibbs.analysis.transforms import Coordinates, dimension
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.mcmc import schedule
from jaxgibbs.mcmc.mixture import Mixture
from jaxgibbs.mcmc.schedule import Clock
from jaxgibbs.numerics import dense
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.planner.candidate import Candidate, Proposals
from jaxgibbs.planner.update import UNTUNED, Move, Tuning, Update

_FEWEST_COMPONENTS = 4
_CHAINS = 8  # that lend a component each


def _by_weight(noise: RandomStream, weights: jax.Array) -> jax.Array:
    """Gumbel's way to draw by log weights on the last axis. It gives 0 if none is finite."""
    weights = jnp.where(jnp.isfinite(weights), weights, -jnp.inf)
    return jnp.argmax(weights - jnp.log(noise.exponential(weights.shape)), axis=-1)


class Leap(Update):
    """Weighs `tries` proposals from a mixture of so many `components` against the current point."""

    name = "leap"
    method = (
        "A leap proposes a few unknowns afresh from a mixture fitted to their posterior, and corrects for the "
        "difference by importance weights."
    )

    def __init__(self, land: Landscape, components: int, tries: int) -> None:
        self.latents, self._land, self._tries = land.latents, land, tries
        self._inverse, self._values = land.coordinates.inverse, land.coordinates.values
        self.needs = [land.density, land.off_edge, self._inverse, *self._values.values()]
        self._cost = (tries + 1) * (land.cost + 3 * components * land.size**2 + 100 * land.size)

    @property
    def cost(self) -> float:
        return self._cost

    def _leap(self, ev: Evaluator, noise: RandomStream, mixture: Mixture, fences: Any = None) -> list[jax.Array]:
        """`fences` marks some components. The chain stays nearest to the one that it is nearest to now."""
        leaf, tries, mixture = self._land.coordinates.leaf, self._tries, Mixture(*map(jnp.asarray, mixture))
        here, movable = ev(self._inverse), ev(self._land.off_edge)[0] != 0
        if self._land.blur.any():  # a discrete cell's coordinate is drawn given its value
            blur = self._land.blur.astype(ev.dtype) * noise.normal(here.shape)
            here, movable = here + blur, movable & jnp.all(jnp.abs(blur) < 0.5)
        fresh = mixture.draw(jnp, noise.uniform((tries, 3)), noise.normal((tries, leaf.size)))
        points = jnp.concatenate([here[None], fresh])
        heights = jax.vmap(lambda point: ev.given({leaf: point})(self._land.density)[0])(points)
        white = mixture.whitened(jnp, points)
        weights = heights - jax.nn.logsumexp(mixture.log_terms(jnp, white), axis=1)
        if fences is not None:
            nearest = jnp.argmin(jnp.where(fences, jnp.sum(white * white, axis=-1), jnp.inf), axis=1)
            weights = jnp.where(nearest == nearest[0], weights, -jnp.inf)
        best = _by_weight(noise, weights)
        there = ev.given({leaf: points[best]})
        return [jnp.where((best > 0) & movable, there(node), ev(own)) for own, node in self._values.items()]


class Labelling(NamedTuple):
    is_given: Any  # whether initial values have chosen one of the mirror images


class SurveyedLeap(Leap):
    """From a fixed mixture: in every sweep at first, and then in a share `rate`, to which the other updates adapt.

    `mirrors` are the components of modes that differ only in a sign or in their labels. People choose among those by
    their initial values, so chains that were given any keep to their own.
    """

    title = "leaps among the modes that a search has found"
    crosses_modes = True

    def __init__(self, land: Landscape, mixture: Mixture, mirrors: np.ndarray, tries: int, rate: float) -> None:
        # The first component is repeated up to a power of 2, so that other data share the compiled program.
        count = len(mixture.weights)
        chosen = np.r_[np.arange(count), np.zeros(max(1 << (count - 1).bit_length(), _FEWEST_COMPONENTS) - count, int)]
        mixture = Mixture.of((mixture.weights / np.bincount(chosen))[chosen], *(own[chosen] for own in mixture[1:3]))
        super().__init__(land, chosen.size, tries)
        self._parts, self._rate = [(g.constant(part), part.shape) for part in mixture], rate
        self._mirrors = g.constant(np.isin(np.arange(chosen.size), mirrors))
        self.needs = [*self.needs, *(node for node, _ in self._parts), self._mirrors]

    @property
    def cost(self) -> float:
        return self._rate * self._cost

    def initial_tuning(self) -> Tuning:
        return UNTUNED._replace(parameters=Labelling(np.array(False)))

    def from_inits(self, tuning: Tuning) -> Tuning:
        return tuning._replace(parameters=Labelling(np.array(True)))

    def step(self, ev: Evaluator, tuning: Tuning, noise: RandomStream, clock: Clock) -> Move:
        mixture = Mixture(*(ev(node).reshape(shape) for node, shape in self._parts))
        fences = (ev(self._mirrors) != 0) & tuning.parameters.is_given
        leap = functools.partial(self._leap, ev.given({}), noise, mixture, fences)
        if self._rate < 1:
            is_due = (clock.adapting & clock.within(schedule.FIRST)) | (clock.phase(ev.dtype) < self._rate)
            values = lax.cond(is_due, leap, lambda: [ev(leaf) for leaf in self._values])
        else:
            values = leap()
        return Move(dict(zip(self._values, values, strict=True)))


class ConstrainedLeap(Update):
    """A leap that sums over discrete unknowns as if some `constraints` did not join them, and the `redraws` of those.

    Together these are reversible for the model without the constraints, which then only accept or reject the whole.
    """

    name, method, crosses_modes = "constrained_leap", Leap.method, True

    def __init__(self, leap: Update, redraws: Sequence[Update], constraints: Sequence[Node]) -> None:
        self._leap, self._redraws, parts = leap, redraws, [leap, *redraws]
        self.latents = [latent for part in parts for latent in part.latents]
        self._weight = linear.varying_sum(constraints, leaves_of(self.latents))
        self.needs = [self._weight, *(need for part in parts for need in part.needs)]
        summed = ", ".join(dict.fromkeys(latent.name for redraw in redraws for latent in redraw.latents))
        self.title = f"{leap.title}, accepted by the constraints on {summed}"

    @property
    def cost(self) -> float:
        return self._leap.cost + sum(redraw.cost for redraw in self._redraws) + 2 * operations([self._weight])

    def initial_tuning(self) -> Tuning:
        return self._leap.initial_tuning()

    def from_inits(self, tuning: Tuning) -> Tuning:
        return self._leap.from_inits(tuning)

    def step(self, ev: Evaluator, tuning: Tuning, noise: RandomStream, clock: Clock) -> Move:
        values = self._leap.step(ev, tuning, noise.split(), clock).values
        for redraw in self._redraws:
            values = values | redraw.step(ev.given(values), UNTUNED, noise.split(), clock).values
        taken = -noise.exponential() < self._gain(ev, ev.given(values))
        return Move({leaf: jnp.where(taken, x, ev(leaf)) for leaf, x in values.items()})

    def _gain(self, here: Evaluator, there: Evaluator) -> jax.Array:
        return jnp.asarray(there(self._weight) - here(self._weight))[0]


class Moments(NamedTuple):
    """Of a chain's coordinates in a window of warm-up. Leading axes, if any, run over independent units."""

    count: Any
    mean: Any
    scatter: Any

    def including(self, x: jax.Array) -> Moments:
        gap, share = x - self.mean, 1 / (self.count[..., None] + 1)
        scatter = self.scatter + ((1 - share) * gap)[..., None] * gap[..., None, :]
        return Moments(self.count + 1, self.mean + share * gap, scatter)


def _unlearned(units: tuple[int, ...], components: int, size: int) -> Tuning:
    """No component has any weight, so no proposal is taken."""
    zeros, roots = np.zeros((*units, components)), np.tile(np.eye(size), (*units, components, 1, 1))
    mixture = Mixture(zeros, np.zeros((*units, components, size)), roots, roots, zeros)
    return Tuning(
        mixture, None, None, Moments(np.zeros(units), np.zeros((*units, size)), np.zeros((*units, size, size)))
    )


def _by_chain(xp: Any, moments: Moments) -> Moments:
    """From moments with the axes (data set, chain, ...), a component for each chain, after any axis of units."""
    chains = np.arange(_CHAINS) % moments.count.shape[1]
    return Moments(*(xp.moveaxis(own[:, None, chains], 2, moments.count.ndim) for own in moments))


def _with_population(xp: Any, each: Moments) -> Moments:
    """With one more component for every unit, which covers all chains and units."""
    count, mean, scatter = (xp.mean(own, axis=(2, 3), keepdims=True) for own in each)
    gaps = each.mean - mean
    scatter += count[..., None, None] * xp.mean(gaps[..., None] * gaps[..., None, :], axis=(2, 3), keepdims=True)
    pairs = zip(each, (count, mean, scatter), strict=True)
    return Moments(*(xp.concatenate([own, xp.broadcast_to(x, own[:, :, :, :1].shape)], axis=3) for own, x in pairs))


def _learned(xp: Any, tuning: Tuning, components: Moments, clock: Clock) -> Tuning:
    """The mixture is fitted once, early in warm-up."""
    count, mean, scatter = components
    eye = xp.eye(mean.shape[-1], dtype=mean.dtype)
    roots = dense.cholesky(xp, scatter * (1 + 1e-3 * eye) / count[..., None, None])
    volumes = xp.sum(xp.log(xp.sum(roots * eye, axis=-1)), axis=-1)
    is_sound = xp.isfinite(volumes)  # not so for a chain that has not moved
    roots = xp.where(is_sound[..., None, None], roots, eye)
    whiteners = dense.solve_lower(xp, roots, xp.broadcast_to(eye, roots.shape))
    weights = is_sound / xp.maximum(xp.sum(is_sound, axis=-1, keepdims=True), 1)
    new = Mixture(weights, xp.nan_to_num(mean), roots, whiteners, xp.where(is_sound, volumes, 0.0))
    is_due = xp.logical_and(clock.within(schedule.SHAPE), xp.logical_not(clock.within(schedule.EARLY)))
    mixture = Mixture(*(xp.where(is_due, *pair) for pair in zip(new, tuning.parameters, strict=True)))
    return Tuning(mixture, None, None, Moments(*map(xp.zeros_like, tuning.adaptation)))


class LearnedLeap(Leap):
    """From a mixture with a component for each chain."""

    name, title = "learned_leap", "leaps among the places where the chains have been"
    pools = (schedule.EARLY, schedule.SHAPE)

    def __init__(self, land: Landscape, tries: int) -> None:
        super().__init__(land, _CHAINS, tries)

    def initial_tuning(self) -> Tuning:
        return _unlearned((), _CHAINS, self._land.size)

    def step(self, ev: Evaluator, tuning: Tuning, noise: RandomStream, clock: Clock) -> Move:
        moments = tuning.adaptation.including(ev(self._inverse))
        ev.hoist([self._land.density], [self._land.coordinates.leaf])
        values = dict(zip(self._values, self._leap(ev, noise, tuning.parameters), strict=True))
        return Move(values, True, tuning._replace(adaptation=moments))

    def retune(self, xp: Any, tuning: Tuning, clock: Clock) -> Tuning:
        return _learned(xp, tuning, _by_chain(xp, tuning.adaptation), clock)


class UnitLeap(Update):
    """A learned leap for each unit, such as a subject, that is independent of the others given the other unknowns.

    Each unit has its own mixture and picks its own point, and one evaluation of the density serves them all. Among
    many units, some have a mode that no chain has met. So each mixture also has a wide component, fitted to all units.
    """

    name, method, pools = "unit_leap", Leap.method, LearnedLeap.pools

    def __init__(self, model: ModelView, latents: Sequence[Latent], tries: int) -> None:
        coordinates = Coordinates(latents)
        self.latents, self._tries, self._leaf, self._values = latents, tries, coordinates.leaf, coordinates.values
        edges = [g.apply("penalty", own.inside) for own in coordinates.transforms.values() if own.inside.leaves]
        terms = [*coordinates.terms(model.terms(latents)), *edges]
        self.units = units = Components(self._leaf.size, self._leaf, [*terms, *self._values.values()])
        self._density, self._inverse = units.total(terms, self._leaf.leaves), coordinates.inverse
        self._moved = Leaf("moved", units.count)
        self._taken = {leaf: units.spread(self._moved, node) for leaf, node in self._values.items()}
        self.needs = [self._density, self._inverse, *self._values.values(), *self._taken.values(), *units.needs]
        self.title = f"leaps among the places where the chains have been, in {units.count} independent parts"

    @property
    def cost(self) -> float:
        mixtures = 3 * _CHAINS * self.units.count * self.units.shape[0] ** 2
        return (self._tries + 1) * (operations([self._density], [self._leaf]) + mixtures + 100 * self._leaf.size)

    def initial_tuning(self) -> Tuning:
        return _unlearned((self.units.count,), _CHAINS + 1, self.units.shape[0])

    def step(self, ev: Evaluator, tuning: Tuning, noise: RandomStream, clock: Clock) -> Move:
        """Points have the axes (unit, point, coordinate)."""
        units, here = self.units, self.units.table(ev, ev(self._inverse), noise).T
        ev.hoist([self._density], [self._leaf])

        def heights(table: jax.Array) -> jax.Array:
            return ev.given({self._leaf: units.vector(ev, table)})(self._density) + units.spare_density(ev, table)

        def proposed(mixture: Mixture, own: jax.Array, *draws: jax.Array) -> tuple[jax.Array, jax.Array]:
            points = jnp.concatenate([own[None], mixture.draw(jnp, *draws)])
            return points, jax.nn.logsumexp(mixture.log_terms(jnp, mixture.whitened(jnp, points)), axis=1)

        draws = noise.uniform((units.count, self._tries, 3)), noise.normal((units.count, self._tries, here.shape[1]))
        points, log_proposal = jax.vmap(proposed)(tuning.parameters, here, *draws)
        best = _by_weight(noise, lax.map(heights, jnp.moveaxis(points, 0, -1)).T - log_proposal)
        chosen = jnp.take_along_axis(points, best[:, None, None], axis=1)[:, 0]
        there = ev.given({self._leaf: units.vector(ev, chosen.T), self._moved: best > 0})
        values = {x: jnp.where(there(self._taken[x]), there(node), ev(x)) for x, node in self._values.items()}
        return Move(values, True, tuning._replace(adaptation=tuning.adaptation.including(here)))

    def retune(self, xp: Any, tuning: Tuning, clock: Clock) -> Tuning:
        return _learned(xp, tuning, _with_population(xp, _by_chain(xp, tuning.adaptation)), clock)


@dataclass(frozen=True)
class SurveyedLeaps:
    """Proposes leaps of the latents of a landscape. They only assist, as the mixture may miss part of it."""

    land: Landscape
    mixture: Mixture
    mirrors: np.ndarray
    tries: int
    rate: float
    name = "leap"

    def propose(self, model: ModelView, free: Sequence[Latent]) -> Proposals:
        build = functools.partial(SurveyedLeap, self.land, self.mixture, self.mirrors, self.tries, self.rate)
        yield Candidate(self.land.latents, build, self.land.sums, assists=self.land.latents)


@dataclass(frozen=True)
class ConstrainedLeaps:
    """Proposes a leap and its redraws, which were made for the model without some constraints, as one update."""

    leap: Candidate
    redraws: Sequence[Candidate]
    constraints: Sequence[Node]
    name = "leap"

    def propose(self, model: ModelView, free: Sequence[Latent]) -> Proposals:
        def build() -> Update:
            return ConstrainedLeap(self.leap.update, [own.update for own in self.redraws], self.constraints)

        yield Candidate(free, build, assists=free)


@dataclass(frozen=True)
class LearnedLeaps:
    """Proposes leaps of the free latents that are continuous, given all the others."""

    tries: int
    name = "leap"

    def propose(self, model: ModelView, free: Sequence[Latent]) -> Proposals:
        if reals := [latent for latent in free if not latent.discrete and not latent.tied]:
            yield Candidate(reals, lambda: LearnedLeap(Landscape(model.marginal(()), reals), self.tries), assists=reals)


@dataclass(frozen=True)
class UnitLeaps:
    """Proposes leaps of the free latents that are continuous, if they fall into units of at most `size` coordinates."""

    tries: int
    size: int
    name = "leap"

    def propose(self, model: ModelView, free: Sequence[Latent]) -> Proposals:
        if reals := [p for p in free if not (p.discrete or p.tied or model.off_edge(p).leaves) and dimension(p)]:
            update = UnitLeap(model.marginal(()), reals, self.tries)
            if update.units.count > 1 and update.units.shape[0] <= self.size:
                yield Candidate(reals, lambda: update, assists=reals)
