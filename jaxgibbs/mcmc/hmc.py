"""Hamiltonian Monte Carlo with a jittered trajectory, and its adaptation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgibbs.mcmc import climb, metric, schedule
from jaxgibbs.mcmc.metric import Metric
from jaxgibbs.mcmc.schedule import Clock
from jaxgibbs.numerics.random_stream import RandomStream

Tuning = dict[str, Any]

_EARLY_REJECTION = 0.2
_REJECTION, _LEAST_REJECTION = 0.07, 0.03  # aimed at; each window with divergences halves it
_LENGTH = 1.5  # about a quarter period, after which a normal target has forgotten its start
_EARLY_STEPS, _MOST_STEPS = 24, 256
_DIVERGENCE = 1000.0
_OFTEN_REFUSED = 0.3  # a share of trajectories well above any that the step size aims at


class Point(NamedTuple):
    position: jax.Array
    log_density: jax.Array
    gradient: jax.Array
    notes: Any  # arrays that the caller wants from the same evaluation


class _Approach(NamedTuple):
    met: jax.Array  # whether the trajectory has been on an invalid point
    energy: jax.Array  # at the last point before that


class Outcome(NamedTuple):
    start: Point
    probed: Any  # the notes of the probe
    point: Point
    accepted: jax.Array
    diverged: jax.Array
    steps: jax.Array
    tuning: Tuning


def _natural_step(size: int) -> float:
    return math.log(0.8 * size**-0.25)


def initial_tuning(size: int) -> Tuning:
    history = np.zeros((int(np.clip(2 * size, 64, 200)) if size <= 2000 else 64, size))
    scalars = {
        "log_step": _natural_step(size) - 1,
        "length": _LENGTH,
        "count": 0.0,
        "step_sum": 0.0,
        "weight": 0.0,
        "climbs": 0.0,
        "climbing": 1.0,
        "divergences": 0.0,
        "rejection": _REJECTION,
        "refusals": 0.0,
        "refused": 1.0,
    }
    sums = {name: np.zeros(size) for name in ("jump", "growth", "stride", "width")} | {
        "draws": history,
        "slopes": history,
    }
    return {name: np.array(x) for name, x in scalars.items()} | sums | Metric.identity(size)._asdict()


def struggles(tuning: Tuning, clock: Clock) -> jax.Array:
    """Whether warm-up met divergences or many rejections, or needed far smaller steps than a normal target would.

    It is constant after warm-up.
    """
    small = tuning["log_step"] < _natural_step(tuning["scale"].size) - 1
    troubled = small | (tuning["rejection"] < 0.9 * _REJECTION) | is_refused(tuning, clock)
    return troubled & ~(clock.adapting & clock.within(schedule.SHAPE))


def is_refused(tuning: Tuning, clock: Clock) -> jax.Array:
    """Whether many trajectories failed in the last window of warm-up, as they do at a wall, or none has been seen."""
    return tuning["refused"] > _OFTEN_REFUSED


def log_volume(xp: Any, tuning: Tuning, clock: Clock) -> Any:
    """Of the region that each chain is in, up to a constant; NaN if it has not moved.

    A normal coordinate's variance is the spread of its draws over that of their gradients, even before a chain mixes.
    """
    age, recent = _history(xp, tuning, clock)
    share = (age < recent)[:, None] / xp.maximum(recent, 1)
    draws, slopes = (
        xp.sum(share * (x - xp.sum(share * x, axis=2, keepdims=True)) ** 2, axis=2)
        for x in (tuning["draws"] - tuning["position"][:, :, None], tuning["slopes"] - tuning["gradient"][:, :, None])
    )
    return 0.25 * xp.sum(xp.log(draws / slopes), axis=-1)


def _history(xp: Any, tuning: Tuning, clock: Clock) -> tuple[Any, Any]:
    """The age of each slot of the history, and the age below which a slot belongs to the settled part of the window."""
    slots = tuning["draws"].shape[2]
    recent = xp.minimum(xp.floor(0.8 * tuning["count"][0, 0]), xp.clip(clock.number - climb.SWEEPS, 0, slots))
    return (clock.number - 1 - xp.arange(slots)) % slots, recent


def _metric(tuning: Tuning) -> Metric:
    return Metric(*(tuning[name] for name in Metric._fields))


def _either(condition: jax.Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def _rotating(angle: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The times of a kick and of a drift, 2 tan(angle / 2) and sin(angle), with which a step is a rotation.

    That holds for a standard normal target, so the energy error is only what the preconditioner leaves. Any two times
    keep the step reversible and its volume. Equal ones are safer far out in a tail, where the slope hardly changes.
    """
    push = 2 * jnp.tan(0.5 * angle)
    return push, push / (1 + 0.25 * push * push)


def transition(
    noise: RandomStream,
    evaluate: Callable[[jax.Array, jax.Array], Point],
    start: Point,
    first_turn: Any,
    allowed: Callable[[Point], jax.Array],
    tuning: Tuning,
    clock: Clock,
    walls: bool = False,
    movable: Any = True,
) -> Outcome:
    """One trajectory, as one loop so that `evaluate(position, probing)` is compiled once.

    Its `first_turn` is 1 if `start` is complete, 0 if that must be evaluated, and -1 if a probe is wanted there first.
    With `walls`, the density may be invalid in places that the posterior touches. A trajectory that reaches one with
    little energy error is no sign of too long a step, so it does not shrink the step or count as a divergence.
    A start that is not `movable` stays where it is.
    """
    shape, dtype = _metric(tuning), start.position.dtype
    # Now and then small steps let a chain leave a stiff region.
    careful = clock.number % 16 == 15
    # Jitter keeps a long trajectory from ending half a period on, at the distance from the mode where it began.
    jitter = jnp.minimum(0.45 * tuning["length"], 1.0) * (clock.phase(dtype) - 0.5)
    time = tuning["length"] * (1 + jitter) * jnp.where(careful, 0.5, 1.0).astype(dtype)
    longest = jnp.exp(tuning["log_step"]) * jnp.where(careful, 0.25, 1.0).astype(dtype)
    early = clock.within(schedule.EARLY) & clock.adapting
    steps = jnp.clip(jnp.ceil(time / longest), 1, jnp.where(early, _EARLY_STEPS, _MOST_STEPS)).astype(jnp.int32)
    climbing = early & (clock.number < climb.SWEEPS) & (tuning["climbing"] > 0)
    size, steps = jnp.minimum(longest, time / steps), jnp.where(climbing, climb.STEPS, steps)
    push, glide = _either(early | careful, (size, size), _rotating(size))
    normal = noise.normal(start.position.shape)

    def leap(state: tuple[Any, ...]) -> tuple[Any, ...]:
        turn, probed, first, last, momentum, strides, approach = state
        kick = jnp.where(turn > 1, 1.0, jnp.where(turn == 1, 0.5, 0.0)).astype(dtype)
        momentum = momentum + kick * push * last.gradient
        drift = jnp.where(climbing, jnp.sign(last.gradient) * strides.size, glide * shape.velocity(momentum))
        point = evaluate(last.position + jnp.where(turn > 0, drift, 0.0), turn < 0)
        # Any force that depends on the position alone keeps the move exact.
        point = point._replace(gradient=jnp.where(jnp.isfinite(point.gradient), point.gradient, 0.0))
        adjusted, kept = climb.adjusted(strides, last.gradient, point.gradient, point.log_density - last.log_density)
        stepped = climbing & (turn > 0)
        if walls:
            level = momentum + jnp.where(turn > 0, 0.5 * push, 0.0) * point.gradient
            energy = 0.5 * jnp.sum(level * shape.velocity(level)) - point.log_density
            met = (turn > 0) & (approach.met | ~jnp.isfinite(point.log_density))
            approach = _Approach(met, jnp.where(met, approach.energy, energy))
        strides, last = _either(stepped, adjusted, strides), _either(stepped & ~kept, last, point)
        return (
            turn + 1,
            _either(turn < 0, point.notes, probed),
            _either(turn == 0, point, first),
            last,
            momentum,
            strides,
            approach,
        )

    strides = climb.Strides(jnp.where(clock.number == 0, 0.1 * shape.scale, tuning["stride"]), tuning["width"])
    approach = _Approach(jnp.array(False), 0.5 * jnp.sum(normal * normal) - start.log_density) if walls else None
    state = jnp.asarray(first_turn, jnp.int32), start.notes, start, start, shape.momentum(normal), strides, approach
    _, probed, start, end, momentum, strides, approach = lax.while_loop(lambda state: state[0] <= steps, leap, state)
    momentum = momentum + 0.5 * push * end.gradient
    velocity, rise = shape.velocity(momentum), end.log_density - start.log_density
    gain = rise - 0.5 * (jnp.sum(momentum * velocity) - jnp.sum(normal * normal))
    # No trajectory at equilibrium rises this far, as its kinetic energy changes by about the root of the dimension.
    far, open_ended = rise > 10 + 3 * math.sqrt(normal.size), jnp.any(strides.size > 1e3 * shape.scale)
    gain = jnp.where(climbing, jnp.where(far | open_ended, 0.0, -jnp.inf), gain)
    gain = jnp.where((gain < jnp.inf) & allowed(end), gain, -jnp.inf)
    # A start whose density has rounded to nothing is left for any point that has some, and teaches nothing.
    sound = jnp.isfinite(start.log_density) & movable
    accepted = movable & jnp.where(sound, jnp.log(noise.uniform()) < gain, jnp.isfinite(end.log_density) & allowed(end))
    point, blocked = _either(accepted, end, start), jnp.array(False)
    if approach is not None:
        before = 0.5 * jnp.sum(normal * normal) - start.log_density - approach.energy
        blocked = approach.met & ~accepted & ~climbing
        gain = jnp.where(blocked & sound, before, gain)
    diverged = (gain < -_DIVERGENCE) & ~climbing & sound

    # The rounding of a large density rejects moves however small the step, which must not shrink for that.
    chance = jnp.exp(jnp.minimum(gain + 2 * np.finfo(dtype).eps * jnp.abs(start.log_density), 0.0))
    chance = jnp.where(sound, chance, 0.0)
    aim = jnp.where(early, _EARLY_REJECTION, tuning["rejection"])
    rate = jnp.where(careful & ~diverged, 0.0, 0.7 * aim**-0.5 * (tuning["count"] + 3) ** -0.6)
    lost = diverged & (tuning["count"] < 25) & early
    change = jnp.where(clock.adapting & ~climbing & sound, jnp.where(lost, -1.4, rate * (chance - 1 + aim)), 0.0)
    goes_on = (
        climbing
        & (far | open_ended)
        & (clock.number + 1 < climb.SWEEPS)
        & Clock(clock.number + 1, clock.warmup).within(schedule.EARLY)
    )
    chance = jnp.where(blocked, 0.0, chance)
    jump, velocity = (jnp.where(chance > 0, x, 0.0) for x in (end.position - start.position, velocity))
    slot, weight = clock.number % len(tuning["draws"]), jnp.where(careful, 0.0, chance)
    learned = {
        "log_step": jnp.clip(tuning["log_step"] + change, -60.0, 0.7),
        "count": tuning["count"] + 1,
        "climbing": goes_on,
        "divergences": tuning["divergences"] + diverged,
        "refusals": tuning["refusals"] + ~accepted,
        "stride": strides.size,
        "width": strides.width,
        "scale": jnp.where(climbing & ~goes_on & (strides.width > 0), strides.width, shape.scale),
        "climbs": tuning["climbs"] + (far & accepted & ~climbing),
        "step_sum": tuning["step_sum"] + tuning["log_step"],
        "weight": tuning["weight"] + weight,
        "jump": tuning["jump"] + weight * jump * jump,
        "growth": tuning["growth"] + weight * jump * velocity * size * steps,
        "draws": lax.dynamic_update_index_in_dim(tuning["draws"], point.position, slot, 0),
        "slopes": lax.dynamic_update_index_in_dim(tuning["slopes"], point.gradient, slot, 0),
    }
    return Outcome(start, probed, point, accepted, diverged, steps, tuning | learned)


def _length_factor(xp: Any, tuning: Tuning, used: Any) -> Any:
    """Lengthens trajectories while the slowest coordinate moves little and is still heading outwards at their end."""
    draws, share = tuning["draws"], (used / xp.sum(used))[:, None]
    mean = xp.mean(xp.sum(share * draws, axis=2, keepdims=True), axis=1, keepdims=True)
    variance = xp.mean(xp.sum(share * (draws - mean) ** 2, axis=2), axis=1)
    jump, growth = xp.sum(tuning["jump"], axis=1), xp.sum(tuning["growth"], axis=1)
    reach = jump / (2 * variance * xp.sum(tuning["weight"], axis=1)[:, None])
    slowest = xp.argmin(reach, axis=-1)[:, None]
    reach, outwards = (xp.take_along_axis(x, slowest, axis=-1) for x in (reach, growth / jump))
    longer = xp.where((reach < 0.6) & (outwards > 0.55), xp.minimum(xp.sqrt(0.8 / reach), 2.0), 1.0)
    return xp.where((reach > 1.2) | (outwards < 0.2), 0.8, longer)


def retune(xp: Any, tuning: Tuning, clock: Clock, magnified: Any = 1.0) -> Tuning:
    """Pools the chains at the end of a window. The coordinates are about to be `magnified` by that factor."""
    size, count, (age, recent) = tuning["draws"].shape[3], tuning["count"][0, 0], _history(xp, tuning, clock)
    reshaping, last = clock.within(schedule.METRIC), clock.number == clock.warmup
    new = {
        name: xp.zeros_like(tuning[name])
        for name in ("count", "climbs", "divergences", "step_sum", "weight", "jump", "growth", "refusals")
    }
    new["refused"] = xp.mean(tuning["refusals"], axis=1, keepdims=True) / xp.maximum(count, 1)
    if xp is not np or reshaping:
        old = Metric(*(x[:, 0] for x in _metric(tuning)))
        factor = xp.broadcast_to(magnified, old.scale.shape)[:, None, None]
        learned = metric.learn(xp, old, tuning["draws"] * factor, tuning["slopes"] / factor, age, recent)
        new |= {name: xp.where(reshaping, x[:, None], tuning[name]) for name, x in learned._asdict().items()}
    if xp is not np or not (reshaping or last):
        factor = xp.where(reshaping | last, 1.0, _length_factor(xp, tuning, age < recent))
        new["length"] = xp.clip(tuning["length"] * factor, 0.5, 20.0)
    troubled = ~xp.asarray(clock.within(schedule.SHAPE)) & (
        xp.mean(tuning["divergences"], axis=1, keepdims=True) > 0.0015 * count
    )
    new["rejection"] = xp.maximum(tuning["rejection"] * xp.where(troubled, 0.5, 1.0), _LEAST_REJECTION)
    average = tuning["step_sum"] / xp.maximum(count, 1)
    restart = xp.where(
        clock.within(schedule.EARLY), xp.maximum(tuning["log_step"], _natural_step(size) - 1), tuning["log_step"]
    )
    new["log_step"] = xp.where(last, xp.minimum(average + 0.2, xp.mean(average, axis=1, keepdims=True)), restart)
    return tuning | new
