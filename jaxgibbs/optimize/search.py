"""Minimises an objective in every lane: optax's L-BFGS to get near, and then Newton's method to finish.

The loops run on the host around small compiled programs, so a lane's result does not depend on the other lanes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from jaxgibbs.backend.compile import compiled, devices
from jaxgibbs.optimize.curvature import curvature_at, dot
from jaxgibbs.optimize.objective import DENSE, Objective
from jaxgibbs.optimize.smoothing import EXACT

_NEWTON_STEPS = 200
_STAGES = 24  # each rounds the kinks a tenth as far as the one before
_STRIDE = 3.0  # of a log or a logit in one step: far out they are flat, and the way back is slow
EXTREME = 100.0  # a log or a logit that no optimum has
# The decrement g' H^-1 g is the squared distance from the optimum, in standard errors.
_ARRIVED, NEAR = 1e-11, 1e-5


@dataclass
class Point:
    q: np.ndarray
    loss: np.ndarray
    gradient: np.ndarray

    @staticmethod
    def at(objective: Objective, q: np.ndarray) -> Point:
        return Point(q, *objective(q))

    def take(self, other: Point, lanes: np.ndarray) -> None:
        self.q, self.loss = np.where(lanes[:, None], other.q, self.q), np.where(lanes, other.loss, self.loss)
        self.gradient = np.where(lanes[:, None], other.gradient, self.gradient)

    @property
    def noise(self) -> np.ndarray:
        """What rounding may add to the loss."""
        return 1e-13 * (10 + np.abs(self.loss))


def advance(objective: Objective, point: Point, step: np.ndarray, live: np.ndarray) -> np.ndarray:
    """Moves by as much of the step as lowers the loss enough (Armijo's rule), and says which lanes moved."""
    length = 1 / np.maximum(np.abs(step * objective.curved).max(axis=1) / _STRIDE, 1.0)
    fall = -dot(step, point.gradient)
    pending = live & np.isfinite(fall) & (fall > 0)
    moved = np.zeros_like(live)
    for turn in range(40):
        q = np.where(pending[:, None], point.q + length[:, None] * step, point.q)
        pending &= (q != point.q).any(axis=1)
        if not pending.any():
            break
        trial = Point.at(objective, q)
        good = pending & (trial.loss < point.loss - 1e-4 * length * fall + point.noise * (turn == 0))
        point.take(trial, good)
        moved, pending, length = moved | good, pending & ~good, length * (0.5 if turn < 6 else 0.15)
    return moved


@functools.lru_cache(maxsize=8)
def _lbfgs(lanes: int, size: int, device: Any) -> tuple[Callable[..., Any], Any]:
    """The compiled update and its first state. It sees only points and gradients, so it serves every model."""
    method, zeros = optax.scale_by_lbfgs(), np.zeros((lanes, size))
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(jax.vmap(method.init), zeros))
    return compiled(jax.vmap(method.update), zeros, state, zeros), state


def approach(objective: Objective, point: Point) -> None:
    """Stops early, since Newton's method is faster near the end and shows whether there is an optimum at all."""
    lanes, size = point.q.shape
    padding = [(0, 0), (0, -size % 16)]
    update, state = _lbfgs(lanes, size + padding[1][1], devices()[0])
    live = np.isfinite(point.loss)
    for _ in range(20 + size // 2):
        direction, state = update(np.pad(point.gradient, padding), state, np.pad(point.q, padding))
        before = point.loss
        live = advance(objective, point, -np.asarray(direction)[:, :size], live)
        live &= before - point.loss > (1e-2 if size <= DENSE else 1e-4)
        if not live.any():
            break


def polish(objective: Objective, point: Point, live: np.ndarray, goal: float = _ARRIVED) -> None:
    """Newton's method, until the decrement is below the goal. Only the strictest also asks for a convex loss."""
    live = live & np.isfinite(point.loss)
    best, idle = np.full(len(live), np.inf), np.zeros(len(live), int)
    for _ in range(_NEWTON_STEPS):
        if not live.any():
            break
        curvature = curvature_at(objective, point.q, live)
        step = -curvature.solve(point.gradient)
        decrement, before, noise = -dot(step, point.gradient), point.loss, point.noise
        live = advance(objective, point, step, live)
        # Rounding sets a floor to the decrement. Where the objective is concave, a small one means nothing.
        gaining = (decrement < 0.7 * best) | (before - point.loss > 10 * noise) | (curvature.concave & (decrement > 0))
        best, idle = np.minimum(best, decrement), np.where(gaining, 0, idle + 1)
        live &= ((decrement > goal) | (curvature.concave & (goal == _ARRIVED))) & (idle < 3)
        live &= np.abs(point.q * objective.curved).max(axis=1) <= EXTREME


def minimise(objective: Objective, start: np.ndarray, scales: np.ndarray) -> Point:
    """Kinks are first rounded over their `scales`, and then ever less until that no longer shows in the loss."""
    kinked = bool(objective.problem.smoothing.kinks)
    objective.widths = scales if kinked else np.full_like(scales, EXACT)
    point, live = Point.at(objective, start), np.ones(len(start), bool)
    approach(objective, point)
    polish(objective, point, live)
    earlier = point.q
    for stage in range(1, _STAGES if kinked else 0):
        objective.widths = np.where(live[:, None], 0.1 * objective.widths, objective.widths)
        # Near a kink the optimum is linear in the width, so the last two predict the next.
        guess = Point.at(objective, point.q + 0.1 * (point.q - earlier))
        earlier, point = point.q, Point.at(objective, point.q)
        point.take(guess, live & (guess.loss < point.loss))
        polish(objective, point, live)
        live &= (stage < 6) | ~(np.abs(point.loss - objective.value(point.q, EXACT)) < 1e-8 + 100 * point.noise)
        if not live.any():
            break
    return point


def on_kink(objective: Objective, point: Point) -> np.ndarray:
    """Rounding a kink changes the loss in proportion to the width at the kink, and to its square anywhere else."""
    if not objective.problem.smoothing.kinks:
        return np.zeros(len(point.q), bool)
    exact = objective.value(point.q, EXACT)
    narrow, wide = (np.abs(objective.value(point.q, factor * objective.widths) - exact) for factor in (10, 100))
    return (narrow > point.noise) & (wide < 40 * narrow)
