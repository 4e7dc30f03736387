"""The rule for smooth continuous unknowns: Hamiltonian Monte Carlo on all of them together."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.analysis.components import Components
from jaxgibbs.analysis.cost import GRADIENT, operations
from jaxgibbs.analysis.dependent_bounds import BoundRelativeCoordinates
from jaxgibbs.analysis.edges import all_hold
from jaxgibbs.analysis.effect_choice import choose_effects
from jaxgibbs.analysis.guidance import find_guide
from jaxgibbs.analysis.latents import leaves_of
from jaxgibbs.analysis.marginalization import Tables
from jaxgibbs.analysis.roughness import with_quick_slopes
from jaxgibbs.analysis.smoothness import differentiable, has_walls
from jaxgibbs.analysis.stand_ins import FIRST_INFORMATION, Probes, StandIns
from jaxgibbs.analysis.unit_blocks import Blocks, UnitBlocks, find_units
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.backend.target import for_cpu
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.fusion import fuse_predictors
from jaxgibbs.graph.grids import total_in_grids
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.mcmc import hmc, hmc_adaptation, metric, schedule
from jaxgibbs.mcmc.schedule import Clock
from jaxgibbs.mcmc.warps import Warp
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.planner.candidate import Candidate, Proposals
from jaxgibbs.planner.update import Move, Tuning, Update

_TYPICAL_STEPS = 6
_RETRIES_OVERHEAD = 10_000  # operations that it adds to every sweep to be able to retry a trajectory
_MOST_FOR_BLOCKS = 0.05  # of the density's cost, that a matrix for each unit may add; units with few data gain little
_MOST_LOST = 200  # sweeps in a row at a state with no density, after which rounding is not its cause
_NEGLIGIBLE = 30  # a log ratio of masses
_NEGLIGIBLE_PART = 5  # the same for a component, from its mean log density in a window, before the margin for its size


class Signals(NamedTuple):
    """Leaves through which a gradient block tells other updates that it needs their help."""

    struggles: Leaf
    is_refused: Leaf


class Parameters(NamedTuple):
    trajectory: hmc.Parameters
    effects: StandIns | None
    warp: Warp | None = None  # of the ordinary coordinates
    blocks: Blocks | None = None


class Cache(NamedTuple):
    """Where the last trajectory ended."""

    known: Any  # false until there has been one, and whenever the coordinates change
    coordinates: Any  # with the effects centred, to tell whether anything has moved the chain since
    position: Any
    log_density: Any
    gradient: Any
    lost: Any  # sweeps in a row at a state with no density
    restarted: Any  # for each component, whether warm-up has put another chain's position here


class Adaptation(NamedTuple):
    trajectory: hmc_adaptation.Adaptation
    effects: Probes | None
    log_volume: Any  # of the chain's region, in the last window


GradientTuning = Tuning[Parameters, Cache, hmc.Diagnostics, Adaptation]


class Gradient(Update):
    """Hamiltonian Monte Carlo.

    A position holds the coordinates of the ordinary latents, and then the whitened ones of the effects. If the
    block falls into independent components, it is a table with a column for each.
    """

    name, version = "hmc", 6
    method = (
        "Hamiltonian Monte Carlo moves a whole block along its gradient. Rescaled random effects are non-centred as "
        "far as their data call for."
    )
    pools = schedule.ENDS

    def __init__(self, model: ModelView, latents: Sequence[Latent], rule: GradientBlock) -> None:
        self._signals, self._lengthening, most_work = rule.signals, rule.lengthening, rule.most_work
        self._sums = sums = model.sums_near(latents)
        self.latents, hidden = latents, [latent for total in sums for latent in total.latents]
        bounding = frozenset().union(*(latent.prior.edges for latent in latents))
        unbounding, every = [p for p in latents if p.leaf not in bounding], model.terms([*latents, *hidden])
        guide = None if sums else find_guide(model, [p for p in unbounding if not model.off_edge(p).leaves], every)
        guided = guide.latents if guide else []
        self._effects = effects = choose_effects(
            [p for p in unbounding if p not in guided], leaves_of([*hidden, *guided]), most_work, every
        )
        ordinary = [latent for latent in latents if not effects or latent not in effects.latents]
        self._parts = parts = [BoundRelativeCoordinates(ordinary), *([effects.own] if effects else [])]
        every = guide.place(parts[0]) if guide else every
        values = {leaf: node for part in parts for leaf, node in part.values.items()}
        self._moving = [part.leaf for part in parts] + ([effects.probed] if effects else [])
        own, seen = g.Substitution(values), g.Substitution(values | (effects.seen.values if effects else {}))
        self._values = {leaf: own(node) for leaf, node in values.items()}
        priors = {term for latent in latents if latent not in ordinary for term in latent.prior.terms}
        terms = [term for term in every if term not in priors]
        nodes: list[Node] = []
        ends = [1]
        for total in sums:
            tables = total.tables(terms, leaves_of(latents))
            terms, nodes = tables.rest, nodes + tables.nodes
            ends.append(1 + len(nodes))
        terms, apart = (
            with_quick_slopes(some, latents) for some in (terms, [term for term in every if term in priors])
        )
        terms = [*map(seen, terms), *map(own, apart)]
        transforms = [transform for part in parts for transform in part.transforms.values()]
        terms += [seen(transform.log_jacobian) for transform in transforms]
        self._off_edge = all_hold([model.off_edge(latent) for latent in latents])
        inside = [own(transform.inside) for transform in transforms]
        self._size = size = sum(part.leaf.size for part in parts)
        # These come as one number for the whole block, and so cannot be shared out among components.
        whole = sums or effects or self._off_edge.leaves or min(latent.leaf.size for latent in latents) == 1
        self._components = components = Components(
            size, None if whole else parts[0].leaf, [*terms, *inside, *self._values.values()]
        )
        self._roots = fuse_predictors([components.total(terms, frozenset(self._moving)), *map(seen, nodes)])
        self._roots[0] = total_in_grids(self._roots[0], frozenset(self._moving))
        self._accepted = Leaf("accepted", components.count)
        self._taken = {leaf: components.spread(self._accepted, node) for leaf, node in self._values.items()}
        self._tables = [Tables(self._roots[first:end], []) for first, end in itertools.pairwise(ends)]
        self._system = (
            [root and own(root) for root in (*effects.system.matrix, effects.system.shift)] if effects else []
        )
        self._roots += [root for root in self._system if root]
        self._powers = effects.scale_powers(own, parts[0].leaf) if effects else None
        self._warp = None if self._powers is None else Warp(*(Leaf(name, self._powers.size) for name in Warp._fields))
        self._blocks = None
        if components.count == 1 and not metric.is_dense(size) and not (effects and effects.is_cell_by_cell):
            firsts = zip(parts, (0, parts[0].leaf.size), strict=False)
            places = {p: first + at for part, first in firsts for p, at in part.places.items() if p not in guided}
            blocks = UnitBlocks(find_units(places, hidden, model.terms([*latents, *hidden])))
            # The preconditioner's own directions serve a few units as well.
            if not metric.is_dense(blocks.cells) and blocks.cost <= _MOST_FOR_BLOCKS * self._density_cost:
                self._blocks = blocks
        self._inverses = [part.inverse for part in parts if part.latents]
        self._inside = g.all_of([components.all_hold(inside), own(self._off_edge)])
        self._walls, self._is_guided = has_walls(model, latents), bool(guide)
        # If no other update changes this density, a trajectory can start from the last one's gradient.
        summed = [latent for total in sums if total.is_complete for latent in total.latents]
        self._alone = model.blanket([*latents, *hidden]) <= leaves_of([*latents, *summed])
        self.needs = [
            *self._roots,
            *self._inverses,
            self._inside,
            self._off_edge,
            *self._values.values(),
            *self._taken.values(),
            *components.needs,
            *(self._blocks.needs if self._blocks else []),
            *(effects.needs if effects else []),
            *(need for total in sums for need in total.needs),
        ]
        self.title = f"Hamiltonian Monte Carlo on {size} coordinate{'s' * (size > 1)}"
        self.title += f" in {components.count} independent parts" * (components.count > 1)
        self.title += f", with a matrix for each of {self._blocks.count} units" if self._blocks else ""
        groups = {own.verb: [p for total in sums if total.verb == own.verb for p in total.latents] for own in sums}
        for words, group in (groups | {"rescaled": effects.latents if effects else [], "guided": guided}).items():
            self.title += f", with {', '.join(dict.fromkeys(latent.name for latent in group))} {words}" * bool(group)

    @property
    def cost(self) -> float:
        return self.measured_cost({"n_steps": _TYPICAL_STEPS})

    @property
    def _density_cost(self) -> float:
        sums = sum(total.cost(tables) for total, tables in zip(self._sums, self._tables, strict=True))
        return operations(self._roots, self._moving) + sums

    def measured_cost(self, diagnostics: Mapping[str, float]) -> float:
        step = GRADIENT * (self._density_cost + (self._blocks.cost if self._blocks else 0))
        return operations(self.needs) + diagnostics["n_steps"] * step

    def initial_tuning(self) -> GradientTuning:
        scale = np.where(np.arange(self._size) < self._parts[0].leaf.size, 1.0, FIRST_INFORMATION**0.5)
        shape = self._components.shape
        leaders = self._parts[0].leaf.size if self._effects and self._effects.is_cell_by_cell else 0
        trajectory, history = hmc_adaptation.start(scale if self._effects else np.ones(shape), leaders)
        stand_ins, probes = self._effects.tuner.start() if self._effects else (None, None)
        no, zero, zeros = np.array(False), np.zeros(()), np.zeros(shape)
        warp = self._warp and Warp.none(self._parts[0].leaf.size)
        blocks = self._blocks.start() if self._blocks else None
        return Tuning(
            Parameters(trajectory, stand_ins, warp, blocks),
            Cache(no, np.zeros(self._size), zeros, zeros[0], zeros, zero, np.zeros(shape[1:], bool)),
            hmc.Diagnostics(no, np.zeros((), np.int32)),
            Adaptation(history, probes, zero),
        )

    def publish(self, parameters: Parameters, clock: Clock) -> dict[Leaf, Any]:
        own = parameters.trajectory
        values = {
            self._signals.struggles: hmc_adaptation.struggles(own, clock),
            self._signals.is_refused: hmc_adaptation.is_refused(own),
        }
        values |= zip(self._warp or (), parameters.warp or (), strict=True)
        values |= self._blocks.leaf_values(parameters.blocks) if self._blocks and parameters.blocks else {}
        return values | (self._effects.leaf_values(parameters.effects) if self._effects and parameters.effects else {})

    def _vector(self, ev: Evaluator, position: jax.Array) -> jax.Array:
        """The ordinary coordinates, still warped, and then the whitened ones of the effects."""
        return self._blocks.correlated(ev, position) if self._blocks else self._components.vector(ev, position)

    def _position(self, ev: Evaluator, vector: jax.Array, noise: RandomStream) -> jax.Array:
        """Undoes `_vector`."""
        return self._blocks.decorrelated(ev, vector) if self._blocks else self._components.table(ev, vector, noise)

    def _unwarped(self, ev: Evaluator, warped: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        """The ordinary coordinates at the start of a position, and the log Jacobian."""
        if not self._warp:
            return warped, 0.0
        ordinary, log_slopes = Warp(*map(ev, self._warp)).forward(jnp, warped)
        return ordinary, jnp.sum(log_slopes)

    def _log_density(self, ev: Evaluator, position: Any, offset: Any) -> tuple[Any, Any]:
        """Also gives that of each component, and the effects, which their children see moved by the offset."""
        count, effects, value = self._parts[0].leaf.size, self._effects, self._components.spare_density(ev, position)
        warped, drawn = jnp.split(self._vector(ev, position), [count])
        ordinary, log_slope = self._unwarped(ev, warped)
        ev = ev.given({self._parts[0].leaf: ordinary})
        if effects:
            factors = effects.factors(ev, self._system)
            drawn, value = factors.unwhiten(drawn), log_slope - 0.5 * factors.log_determinant
            ev = ev.given({effects.leaf: drawn, effects.probed: drawn + offset})
        pairs = zip(self._sums, self._tables, strict=True)
        value += ev(self._roots[0]).reshape(self._components.shape[1:])
        value += sum(total.log_marginal(ev, tables) for total, tables in pairs)
        return jnp.sum(value), (value, drawn)

    def _coordinates(self, ev: Evaluator, point: hmc.Point) -> list[jax.Array]:
        """Of each part, with the effects centred."""
        ordinary = self._vector(ev, point.position)[: self._parts[0].leaf.size]
        return [self._unwarped(ev, ordinary)[0], *point.notes[:1]]

    def _placed(self, ev: Evaluator, point: hmc.Point) -> Evaluator:
        return ev.given({part.leaf: x for part, x in zip(self._parts, self._coordinates(ev, point), strict=True)})

    def step(self, ev: Evaluator, tuning: Tuning, noise: RandomStream, clock: Clock) -> Move:
        (parameters, cache, _, adaptation), effects, count = tuning, self._effects, self._parts[0].leaf.size
        inner = ev.given({})
        for total in self._sums:
            inner = total.candidates(inner)
        inner.hoist(self._roots, self._moving)
        here = jnp.concatenate([ev(node) for node in self._inverses])
        # More than the rounding of the transforms means that the user has set the state.
        slack = 1000 * np.finfo(here.dtype).eps * (1 + jnp.abs(here))
        left = effects.without_levels(cache.coordinates) if effects else cache.coordinates
        known = self._alone and cache.known & jnp.all(jnp.abs(here - left) <= slack)
        if effects and effects.own.centred:  # their levels go on from where the last trajectory left them, if it can
            here = jnp.where(known, cache.coordinates, effects.with_levels(ev, here, noise))
        position = here
        probing, offset = effects.tuner.probe(noise, parameters.effects, clock) if effects else (False, here[count:])

        def whitened() -> jax.Array:
            assert effects
            factors = effects.factors(inner.given({self._parts[0].leaf: here[:count]}), self._system)
            ordinary = parameters.warp.backward(jnp, here[:count]) if parameters.warp else here[:count]
            return jnp.concatenate([ordinary, factors.whiten(here[count:])])

        def evaluate(position: Any, probes: Any) -> hmc.Point:
            both = jax.grad(functools.partial(self._log_density, inner), (0, 1), has_aux=True)
            (gradient, slope), (value, drawn) = both(position, jnp.where(probes, offset, 0.0))
            return hmc.Point(position, value, gradient, (drawn, slope) if effects else ())

        if effects:
            position = jax.lax.cond(known, lambda: here, whitened) if self._alone else whitened()
        position = jnp.where(known | cache.restarted, cache.position, self._position(ev, position, noise))
        start = hmc.Point(position, cache.log_density, cache.gradient, (here[count:],) * 2 if effects else ())
        first_turn = jnp.where(probing, -1, known)

        def allowed(end: hmc.Point) -> Any:
            return self._placed(ev, end)(self._inside).reshape(end.log_density.shape) != 0

        movable = ev(self._off_edge)[0] != 0
        own = parameters.trajectory, adaptation.trajectory.ascent
        # On an accelerator all chains run as one, and would wait for each other's retries.
        retries = (self._is_guided or self.cost > 5 * _RETRIES_OVERHEAD) and for_cpu()
        options = self._walls, movable, retries
        outcome = hmc.transition(noise, evaluate, start, first_turn, allowed, *own, clock, *options)
        point, moved = outcome.point, self._placed(ev, outcome.point)
        taken = ev.given({self._accepted: (outcome.accepted | cache.restarted).reshape(-1)})
        values = {x: jnp.where(taken(self._taken[x]), moved(node), ev(x)) for x, node in self._values.items()}
        lost = jnp.where(jnp.all(jnp.isfinite(point.log_density)) | ~movable, 0, cache.lost + 1)
        coordinates = jnp.concatenate(self._coordinates(ev, point))
        cache = Cache(
            True, coordinates, point.position, point.log_density, point.gradient, lost, jnp.zeros_like(cache.restarted)
        )
        trajectory, history = hmc_adaptation.observe(parameters.trajectory, adaptation.trajectory, outcome, clock)
        probes = None
        if effects:
            slopes = outcome.start.notes[1], outcome.probed[1]
            probes = effects.tuner.observe(ev, here[count:], slopes, (probing, offset), adaptation.effects)
        parameters = parameters._replace(trajectory=trajectory)
        adaptation = adaptation._replace(trajectory=history, effects=probes)
        return Move(values, lost < _MOST_LOST, Tuning(parameters, cache, outcome.diagnostics, adaptation))

    def stranded(self, tuning: GradientTuning) -> tuple[np.ndarray, np.ndarray] | None:
        """Chains whose region has negligible mass by Laplace's estimate. Only a whole density can be compared.

        The margin allows for the spread of the log density over typical draws, and for correlations, which the volume
        ignores.
        """
        if not self._alone:
            return None
        volume = tuning.adaptation.log_volume
        height = tuning.cache.log_density.reshape(*volume.shape, -1).sum(axis=-1)
        return hmc_adaptation.outweighed(height, volume, self._size, _NEGLIGIBLE + self._size)

    def _parts_restarted(self, xp: Any, tuning: GradientTuning, volume: np.ndarray, clock: Clock) -> GradientTuning:
        """Each stranded component goes on from another chain's. With many, no chain is free of them as a whole."""
        cache, own, window = tuning.cache, tuning.parameters.trajectory, tuning.adaptation.trajectory.window
        size, mean = self._components.shape[0], window.log_densities / xp.maximum(window.sweeps, 1)
        margin = _NEGLIGIBLE_PART + size**0.5
        lost, best = hmc_adaptation.outweighed(mean, volume, size, margin)
        lost &= cache.log_density < xp.take_along_axis(mean, best[:, None], axis=1) - margin  # it may just have arrived
        lost &= xp.logical_and(clock.within(schedule.METRIC), xp.logical_not(clock.within(schedule.FIRST)))
        source = xp.where(lost, best[:, None], np.arange(lost.shape[1])[:, None])
        cache = cache._replace(position=xp.take_along_axis(cache.position, source[:, :, None], axis=1), restarted=lost)
        own = own._replace(log_step=xp.take_along_axis(own.log_step, source, axis=1))
        return tuning._replace(parameters=tuning.parameters._replace(trajectory=own), cache=cache)

    def retune(self, xp: Any, tuning: Tuning, clock: Clock) -> GradientTuning:
        volume = hmc_adaptation.log_volume(xp, tuning.adaptation.trajectory, clock)
        if self._components.count > 1:
            if self._alone and volume.shape[1] > 1:
                tuning = self._parts_restarted(xp, tuning, volume, clock)
            volume = xp.sum(volume, axis=-1)
        (trajectory, stand_ins, warp, blocks), cache, diagnostics, (history, probes, _) = tuning
        if warp and self._powers is not None:
            warp = hmc_adaptation.rewarp(xp, warp, self._powers, history, clock)
        magnified = 1.0
        if self._effects:
            stand_ins, probes, factors = self._effects.tuner.retune(xp, stand_ins, probes, history.window.climbs, clock)
            magnified = xp.concatenate(
                [xp.ones_like(cache.position[:, 0, : self._parts[0].leaf.size]), factors], axis=1
            )
        if self._blocks and blocks and (xp is not np or clock.within(schedule.METRIC)):
            age, recent = hmc_adaptation.recent_history(xp, history, clock)
            factors = xp.broadcast_to(magnified, cache.position[:, 0].shape)[:, None, None]
            seen = history.draws, history.slopes, age < recent
            blocks, draws, slopes = self._blocks.retune(xp, blocks, *seen, factors, clock.within(schedule.METRIC))
            history, magnified = history._replace(draws=draws, slopes=slopes), 1.0
        trajectory, history = hmc_adaptation.retune(xp, trajectory, history, clock, magnified, self._lengthening)
        cache = cache._replace(known=xp.zeros_like(cache.known))
        parameters = Parameters(trajectory, stand_ins, warp, blocks)
        return Tuning(parameters, cache, diagnostics, Adaptation(history, probes, volume))


@dataclass(frozen=True)
class GradientBlock:
    """Proposes one block of all the free latents that are smooth, with the view's sums beside them summed out."""

    most_work: float  # that whitening the effects may take, in evaluations of the density
    signals: Signals = field(default_factory=lambda: Signals(Leaf("struggles", 1), Leaf("is refused", 1)))
    lengthening: hmc_adaptation.Lengthening = hmc_adaptation.ALONE
    name = "gradient block"

    def propose(self, model: ModelView, free: Sequence[Latent]) -> Proposals:
        smooth, reasons = differentiable(model, free)
        yield from reasons
        if smooth:
            build = functools.partial(Gradient, model, smooth, self)
            yield Candidate(smooth, build, model.sums_near(smooth))
