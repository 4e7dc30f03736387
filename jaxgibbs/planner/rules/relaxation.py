"""The rule for counts that are tied to each other and to their rates: one more move, by which they all travel together.

A count plus noise is a real number, and its density extends smoothly between the whole numbers. A reversible update of
that extension proposes, and the exact density of the rounded proposal has the last word (delayed acceptance, Christen
and Fox 2005). The noise leans as the smooth density does, so that the two differ only by its curvature.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgibbs.analysis.cost import GRADIENT, operations
from jaxgibbs.analysis.latents import Declined, bounds_of, cell_numbers
from jaxgibbs.analysis.relaxed import RelaxedModel, relax
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf
from jaxgibbs.library.records import Array
from jaxgibbs.mcmc import climb, schedule
from jaxgibbs.mcmc.schedule import Clock
from jaxgibbs.numerics.elementary import exp, log
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.planner.candidate import Candidate, Proposals
from jaxgibbs.planner.update import Move, Tuning, Update, like

_STEEPEST, _FLATTEST = 8.0, 0.01  # slopes of the noise's log density; its formulas divide by the slope


class Parameters(NamedTuple):
    proposal: tuple  # those of the update that proposes
    held: Array  # 1 for the counts that are left to slices
    on: Array
    period: Array  # sweeps from one round of slices to the next


class Cache(NamedTuple):
    proposal: tuple | None
    diagnostics: tuple | None  # of the proposal; they say nothing of the draws, so a fit does not record them


class Window(NamedTuple):
    """Sums over a window of warm-up."""

    sweeps: Array
    successes: Array
    squared_slopes: Array  # for each count; their mean is the curvature of its log density


class Adaptation(NamedTuple):
    proposal: tuple | None
    window: Window


class _Noise(NamedTuple):
    """The law of the noise from -1/2 to 1/2 whose log density has some slopes."""

    slope: Array

    def draw(self, u: Array) -> Array:
        return log(1 + u * (exp(self.slope) - 1)) / self.slope - 0.5

    def log_density(self, x: Array) -> Array:
        return self.slope * (x + 0.5) - log((exp(self.slope) - 1) / self.slope)


class Relaxed(Update):
    """A proposal for counts and their continuous neighbours in a smooth model, rounded and then judged exactly."""

    name, version = "relaxation", 4
    method = "Counts as real numbers move together, and are then rounded and accepted by their exact density."
    title = "Hamiltonian proposal with the counts as real numbers, if warm-up shows that it pays"
    pools = schedule.ENDS

    def __init__(self, relaxed: RelaxedModel, proposal: Candidate, rule: RelaxedCounts) -> None:
        self._relaxed, self._proposal, self._rule = relaxed, proposal.update, rule
        self.latents, self._counts = [*relaxed.counts, *relaxed.reals], g.concat([p.leaf for p in relaxed.counts])
        self._exact, self._bounds = relaxed.exact, bounds_of(relaxed.counts)
        nodes = self._counts, self._exact, relaxed.smooth, relaxed.relaxed, relaxed.coordinates, *self._bounds
        self.needs = [*nodes, *self._proposal.needs]

    @property
    def cost(self) -> float:
        judging = operations([self._exact]) + (1 + GRADIENT) * operations([self._relaxed.smooth])
        return self._proposal.cost + 2 * judging

    def initial_tuning(self) -> Tuning:
        own, zero, zeros = self._proposal.initial_tuning(), np.zeros(1), np.zeros(self._counts.size)
        parameters = Parameters(own.parameters, zeros, np.array(True), np.ones((), np.int32))
        adaptation = Adaptation(own.adaptation, Window(zero, zero, zeros))
        return Tuning(parameters, Cache(own.cache, own.diagnostics), None, adaptation)

    def publish(self, parameters: Parameters, clock: Clock) -> dict[Leaf, Array]:
        return {self._rule.slices_are_due: clock.number % parameters.period == 0}

    def _noise(self, ev: Evaluator, counts: Array) -> _Noise:
        slope = jax.grad(lambda x: ev.given({self._relaxed.values: x})(self._relaxed.smooth)[0])(counts)
        return _Noise(jnp.where(jnp.abs(slope) > _FLATTEST, jnp.clip(slope, -_STEEPEST, _STEEPEST), _FLATTEST))

    def _excess(self, ev: Evaluator, law: _Noise, values: Array, held: Array) -> Array:
        """The log of the exact density of the counts and their noise, over the smooth density."""
        of_noise = jnp.sum(jnp.where(held, 0.0, law.log_density(values - ev(self._counts))))
        return ev(self._exact)[0] + of_noise - ev.given({self._relaxed.values: values})(self._relaxed.smooth)[0]

    def _move(self, ev: Evaluator, tuning: Tuning, noise: RandomStream, clock: Clock) -> tuple[list[Array], Tuning]:
        relaxed, counts, held = self._relaxed, ev(self._counts), tuning.parameters.held != 0
        ev = ev.given(self._proposal.publish(tuning.parameters.proposal, clock) | {relaxed.held: ev.as_float(held)})
        law = self._noise(ev, counts)
        values = counts + jnp.where(held, 0.0, law.draw(noise.uniform(counts.shape)))
        before, here = self._excess(ev, law, values, held), ev.given({relaxed.values: values})
        start = here.given({relaxed.free: jnp.where(held, noise.normal(held.shape), here(relaxed.coordinates))})
        move = self._proposal.step(start, _of_proposal(tuning), noise.split(), clock)

        ends = here.given(move.values)(relaxed.relaxed)
        whole = jnp.floor(ends + 0.5)
        inside = jnp.clip(whole, *map(ev, self._bounds))
        new = {leaf: inside[at[0] : at[-1] + 1] for leaf, at in cell_numbers(relaxed.counts).items()}
        there = ev.given(new | {latent.leaf: move.values[latent.leaf] for latent in relaxed.reals})
        gain = self._excess(there, self._noise(there, inside), ends, held) - before
        ascending = clock.adapting & (clock.number < climb.SWEEPS)
        taken = jnp.all(inside == whole) & jnp.isfinite(gain) & (ascending | (jnp.log(noise.uniform()) < gain))

        moved = taken & jnp.any(inside != counts)
        window = jax.tree.map(jnp.add, tuning.adaptation.window, Window(1, moved, law.slope**2))
        learned = _with_proposal(tuning.parameters, move.tuning or _of_proposal(tuning), window)
        return [jnp.where(taken, there(p.leaf), ev(p.leaf)) for p in self.latents], like(learned, tuning)

    def step(self, ev: Evaluator, tuning: Tuning, noise: RandomStream, clock: Clock) -> Move:
        """A loop of at most one turn works in place, where a condition would copy the metric and warm-up's history."""

        def turn(state: tuple[Array, list[Array], Tuning]) -> tuple[Array, list[Array], Tuning]:
            here = ev.given({latent.leaf: x for latent, x in zip(self.latents, state[1], strict=True)})
            return jnp.array(False), *self._move(here, state[2], stream, clock)

        stream, start = noise.split(), (tuning.parameters.on, [ev(latent.leaf) for latent in self.latents], tuning)
        _, values, tuning = lax.while_loop(lambda state: state[0], turn, start)
        return Move({latent.leaf: x for latent, x in zip(self.latents, values, strict=True)}, True, tuning)

    def retune(self, xp: ModuleType, tuning: Tuning, clock: Clock) -> Tuning:
        """The counts that rounding disturbs most are held. That is settled before the proposal's metric is."""
        rule, window, own = self._rule, tuning.adaptation.window, tuning.parameters
        success, curvature = (xp.mean(x / xp.maximum(window.sweeps, 1), axis=1, keepdims=True) for x in window[1:])
        ranked = xp.sort(curvature, axis=-1)
        affordable = xp.cumsum(ranked**2, axis=-1) <= rule.most_roughness
        limit = xp.max(xp.where(affordable, ranked, -1.0), axis=-1, keepdims=True)
        shaping = clock.within(schedule.SHAPE)
        sorting = shaping & ~xp.asarray(clock.within(schedule.FIRST))
        held = xp.where(sorting, curvature > limit, own.held)
        are_small = sorting & ~affordable[..., -1] & (ranked[..., ranked.shape[-1] // 2] > rule.most_middle_curvature)
        on = own.on & ~are_small & (shaping | (success[..., 0] >= rule.least_success))
        trusted = on & ~xp.any(held != 0, axis=-1)
        period = xp.where(trusted, xp.maximum(xp.round(rule.longest_period * success[..., 0]), 1), 1)
        proposal = self._proposal.retune(xp, _of_proposal(tuning), clock)
        return _with_proposal(Parameters((), held, on, period), proposal, Window(*map(xp.zeros_like, window)))


def _of_proposal(tuning: Tuning) -> Tuning:
    return Tuning(
        tuning.parameters.proposal, tuning.cache.proposal, tuning.cache.diagnostics, tuning.adaptation.proposal
    )


def _with_proposal(parameters: Parameters, proposal: Tuning, window: Window) -> Tuning:
    cache, adaptation = Cache(proposal.cache, proposal.diagnostics), Adaptation(proposal.adaptation, window)
    return Tuning(parameters._replace(proposal=proposal.parameters), cache, None, adaptation)


@dataclass(frozen=True)
class RelaxedCounts:
    """Proposes one move of the free counts and reals in which the density is smooth but for rounding."""

    # One update of all the given latents of a smooth model. It must satisfy detailed balance, and not only invariance.
    reversible_update: Callable[[ModelView, Sequence[Latent]], Candidate]
    most_roughness: float  # the sum of the squared curvatures of the counts that move
    most_middle_curvature: float  # their median, beyond which the move is switched off if it cannot take all counts
    least_success: float  # the share of proposals below which warm-up switches the move off
    longest_period: int  # sweeps between rounds of slices, if every proposal succeeds
    slices_are_due: Leaf = field(default_factory=lambda: Leaf("slices are due", 1))
    name = "relaxed move"

    def propose(self, model: ModelView, free: Sequence[Latent]) -> Proposals:
        counts, reals = ([latent for latent in free if latent.discrete == kind] for kind in (True, False))
        if (relaxed := relax(model, counts, reals)) is None:
            yield Declined("a density is not smooth in it", counts)
            return
        build = functools.partial(Relaxed, relaxed, self.reversible_update(relaxed.view, relaxed.moving), self)
        yield Candidate([*relaxed.counts, *relaxed.reals], build, assists=free)
