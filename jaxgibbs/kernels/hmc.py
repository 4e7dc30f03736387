"""Hamiltonian Monte Carlo with a jittered trajectory, and its adaptation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgibbs.kernels import metric, schedule
from jaxgibbs.kernels.metric import Metric
from jaxgibbs.kernels.noise import Noise
from jaxgibbs.kernels.schedule import Clock

Tuning = dict[str, Any]

_ACCEPTANCE = 0.8
_LENGTH = 1.5  # about a quarter period, after which a normal target has forgotten its start
_EARLY_STEPS, _MOST_STEPS = 24, 256
_DIVERGENCE = 1000.0


class Point(NamedTuple):
    position: jax.Array
    log_density: jax.Array
    gradient: jax.Array


class Outcome(NamedTuple):
    point: Point
    accepted: jax.Array
    diverged: jax.Array
    steps: jax.Array
    tuning: Tuning


def _natural_step(size: int) -> float:
    return math.log(0.8 * size**-0.25)


def initial_tuning(size: int) -> Tuning:
    history = np.zeros((int(np.clip(2 * size, 64, 200)) if size <= 2000 else 64, size))
    scalars = {"log_step": _natural_step(size) - 1, "length": _LENGTH, "count": 0.0, "step_sum": 0.0, "weight": 0.0}
    sums = {"jump": np.zeros(size), "growth": np.zeros(size), "draws": history, "slopes": history}
    return {name: np.array(x) for name, x in scalars.items()} | sums | Metric.identity(size)._asdict()


def _metric(tuning: Tuning) -> Metric:
    return Metric(*(tuning[name] for name in Metric._fields))


def _either(condition: jax.Array, a: Point, b: Point) -> Point:
    return Point(*(jnp.where(condition, x, y) for x, y in zip(a, b, strict=True)))


def transition(
    noise: Noise,
    log_density: Callable[[jax.Array], jax.Array],
    start: Point,
    known: Any,
    allowed: Callable[[jax.Array], jax.Array],
    tuning: Tuning,
    clock: Clock,
) -> Outcome:
    """One trajectory. Unless `known`, the start's density and gradient are computed by the loop's first turn."""
    shape, dtype = _metric(tuning), start.position.dtype
    # A low-discrepancy sequence shared by all chains. Now and then small steps let a chain leave a stiff region.
    phase = ((clock.number.astype(jnp.uint32) * np.uint32(2654435769)) >> 8).astype(dtype) * 2.0**-24
    careful = clock.number % 16 == 15
    time = tuning["length"] * (0.5 + phase) * jnp.where(careful, 0.5, 1.0).astype(dtype)
    longest = jnp.exp(tuning["log_step"]) * jnp.where(careful, 0.25, 1.0).astype(dtype)
    early = clock.within(schedule.EARLY) & clock.adapting
    steps = jnp.clip(jnp.ceil(time / longest), 1, jnp.where(early, _EARLY_STEPS, _MOST_STEPS)).astype(jnp.int32)
    size = jnp.minimum(longest, time / steps)
    normal = noise.normal(start.position.shape)
    # No trajectory at equilibrium climbs this far, as its kinetic energy changes by about the root of the dimension.
    far = 10 + 3 * math.sqrt(normal.size)

    def leap(state: tuple[jax.Array, Point, Point, jax.Array]) -> tuple[jax.Array, Point, Point, jax.Array]:
        turn, first, last, momentum = state
        drift = jnp.where(turn > 0, size, 0.0)
        momentum = momentum + jnp.where(turn == 1, 0.5, 1.0).astype(dtype) * drift * last.gradient
        position = last.position + drift * shape.velocity(momentum)
        value, gradient = jax.value_and_grad(log_density)(position)
        # Any force that depends on the position alone keeps the move exact.
        point = Point(position, value, jnp.where(jnp.isfinite(gradient), gradient, 0.0))
        # A chain that is still far out stops at the top of its climb, or its speed would carry it as far beyond.
        past = early & (turn > 1) & (last.log_density > first.log_density + far) & ~(value > last.log_density)
        return jnp.where(past, steps + 2, turn + 1), _either(turn == 0, point, first), _either(past, last, point), momentum

    state = jnp.asarray(known, jnp.int32), start, start, shape.momentum(normal)
    _, start, end, momentum = lax.while_loop(lambda state: state[0] <= steps, leap, state)
    momentum = momentum + 0.5 * size * end.gradient
    velocity, rise = shape.velocity(momentum), end.log_density - start.log_density
    gain = rise - 0.5 * (jnp.sum(momentum * velocity) - jnp.sum(normal * normal))
    gain = jnp.where(early & (rise > far) & (rise < jnp.inf), 0.0, gain)
    gain = jnp.where((gain < jnp.inf) & allowed(end.position), gain, -jnp.inf)
    accepted, diverged = jnp.log(noise.uniform()) < gain, gain < -_DIVERGENCE
    point = _either(accepted, end, start)

    chance = jnp.exp(jnp.minimum(gain, 0.0))
    rate = jnp.where(careful & ~diverged, 0.0, 1.5 * (tuning["count"] + 3) ** -0.6)
    lost = diverged & (tuning["count"] < 25) & early
    change = jnp.where(clock.adapting, jnp.where(lost, -1.4, rate * (chance - _ACCEPTANCE)), 0.0)
    jump, velocity = (jnp.where(chance > 0, x, 0.0) for x in (end.position - start.position, velocity))
    slot, weight = clock.number % len(tuning["draws"]), jnp.where(careful, 0.0, chance)
    learned = {
        "log_step": jnp.clip(tuning["log_step"] + change, -60.0, 0.7),
        "count": tuning["count"] + 1,
        "step_sum": tuning["step_sum"] + tuning["log_step"],
        "weight": tuning["weight"] + weight,
        "jump": tuning["jump"] + weight * jump * jump,
        "growth": tuning["growth"] + weight * jump * velocity * size * steps,
        "draws": lax.dynamic_update_index_in_dim(tuning["draws"], point.position, slot, 0),
        "slopes": lax.dynamic_update_index_in_dim(tuning["slopes"], point.gradient, slot, 0),
    }
    return Outcome(point, accepted, diverged, steps, tuning | learned)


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
    slots, size = tuning["draws"].shape[2:]
    count = tuning["count"][0, 0]
    age, recent = (clock.number - 1 - xp.arange(slots)) % slots, xp.minimum(xp.floor(0.8 * count), slots)
    reshaping, last = clock.within(schedule.METRIC), clock.number == clock.warmup
    new = {name: xp.zeros_like(tuning[name]) for name in ("count", "step_sum", "weight", "jump", "growth")}
    if xp is not np or reshaping:
        old = Metric(*(x[:, 0] for x in _metric(tuning)))
        factor = xp.broadcast_to(magnified, old.scale.shape)[:, None, None]
        learned = metric.learn(xp, old, tuning["draws"] * factor, tuning["slopes"] / factor, age, recent)
        new |= {name: xp.where(reshaping, x[:, None], tuning[name]) for name, x in learned._asdict().items()}
    factor = xp.where(reshaping | last, 1.0, _length_factor(xp, tuning, age < recent))
    new["length"] = xp.clip(tuning["length"] * factor, 0.5, 20.0)
    average = tuning["step_sum"] / xp.maximum(count, 1)
    restart = xp.where(
        clock.within(schedule.EARLY), xp.maximum(tuning["log_step"], _natural_step(size) - 1), tuning["log_step"]
    )
    new["log_step"] = xp.where(last, xp.minimum(average + 0.2, xp.mean(average, axis=1, keepdims=True)), restart)
    return tuning | new
