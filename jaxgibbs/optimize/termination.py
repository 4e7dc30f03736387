"""Judges where a search has ended. Only a point that the density falls away from in every direction has converged."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from jaxgibbs.optimize.curvature import Dense, Implicit, curvature_at, dot, signs
from jaxgibbs.optimize.objective import Objective
from jaxgibbs.optimize.search import EXTREME, NEAR, Point, on_kink

_PROBE = 0.01  # standard errors
_FAR = 10.0  # the distance that a log or a logit has run, if it is running away


@dataclass
class Terminations:
    """For each lane: a `cause`, and the `heading` of the coordinates that are to blame, which is 0 for the others.

    `axes` are a square root of the inverse Hessian, and NaN in the lanes that have none.
    """

    cause: np.ndarray
    heading: np.ndarray
    axes: np.ndarray | None = None

    def rule(self, cause: str, lanes: np.ndarray, heading: np.ndarray | float = 0.0) -> None:
        """The first ruling on a lane stands."""
        lanes = lanes & self.open
        self.cause[lanes], self.heading = cause, np.where(lanes[:, None], heading, self.heading)

    @property
    def open(self) -> np.ndarray:
        return self.cause == ""


def _leading(direction: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The signs of the coordinates that make up a direction."""
    size = np.abs(direction * scale)
    return np.sign(direction) * (size > 1e-3 * size.max(axis=1, keepdims=True))


def judge(objective: Objective, start: np.ndarray, point: Point) -> Terminations:
    q, travel = point.q, point.q - start
    terminations = Terminations(np.full(len(q), "", object), np.zeros_like(q))
    terminations.rule("invalid", ~np.isfinite(point.loss))
    curvature = curvature_at(objective, q, terminations.open)
    step = -curvature.solve(point.gradient)
    stationary, kinked = -dot(step, point.gradient) < NEAR, on_kink(objective, point)

    # Either the density still climbs along a scale that has run far, or it is a spike thinner than rounding.
    far = np.sign(travel) * (objective.curved & (np.abs(travel) > _FAR))
    climbing = far * ((far * point.gradient < -1e-3) | (np.abs(q) > EXTREME))
    terminations.rule("spike", ~stationary & climbing.any(axis=1), climbing)
    terminations.rule("spike", (np.abs(q) * curvature.scale > 1e13).any(axis=1) & far.any(axis=1), far)
    if (~stationary & terminations.open).any():
        nudge = step / np.maximum(1e3 * np.abs(step / (np.abs(q) + 1e-3)).max(axis=1, keepdims=True), 1.0)
        blocked = np.isinf(objective.value(q + nudge))
        terminations.rule("fence", ~stationary & blocked, _leading(step, curvature.scale))
        terminations.rule("stalled", ~stationary, _leading(step, curvature.scale))

    # On a slope that levels out for ever, Newton's steps stay long, and the curvature fades along them.
    moving = np.sign(step) * (np.abs(step) > 1e-4 * (np.abs(q) + np.abs(start)))
    if (candidates := moving.any(axis=1) & terminations.open).any():
        here, ahead = (dot(step, objective.along(q + k * step, step)) for k in (0, 8))
        behind = dot(step, objective.along(q - 4 * step, step))
        terminations.rule("runaway", candidates & ~(ahead > 0.3 * here) & (here > 0) & (behind > 1.5 * here), moving)
    if isinstance(curvature, Dense):
        _probe(objective, point, travel, curvature, kinked, terminations)
        terminations.axes = np.where((terminations.open & ~kinked)[:, None, None], curvature.axes, np.nan)
    else:
        _recover(objective, q, curvature, terminations)
    terminations.rule("kink", kinked)
    terminations.rule("optimum", terminations.open)
    return terminations


def _rises(objective: Objective, point: Point, direction: np.ndarray) -> np.ndarray:
    """Forwards and backwards."""
    return np.array([objective.value(point.q + side * direction) - point.loss for side in (1, -1)])


def _probe(
    objective: Objective,
    point: Point,
    travel: np.ndarray,
    curvature: Dense,
    kinked: np.ndarray,
    terminations: Terminations,
) -> None:
    """Checks the Hessian against the loss itself. On a ridge it promises a bowl that is not there."""

    def is_bowl(direction: np.ndarray, sides: int = 1) -> np.ndarray:
        """Whether the loss rises as promised on so many sides. On another there may be a wall."""
        ratio = _rises(objective, point, _PROBE * direction) / (0.5 * _PROBE**2)
        return kinked | ((((ratio > 0.5) & (ratio < 2)).sum(axis=0) >= sides) & (ratio > 0.1).all(axis=0))

    axes, size = curvature.axes, point.q.shape[1]
    mixed = np.einsum("k,lkj->lj", signs(1, size)[0], axes) / np.sqrt(size)
    suspect = terminations.open & (curvature.flat.any(axis=1) | ~is_bowl(axes[:, 0]) | ~is_bowl(mixed, sides=2))
    if not suspect.any():
        return
    weak = curvature.flat | ~np.stack([is_bowl(axes[:, k]) for k in range(size)], axis=1)
    # A search can overshoot onto a plateau. Then going on costs nothing, but going back does.
    shares = weak * np.einsum("lkj,lj->lk", curvature.vectors, travel * curvature.scale)
    for ray in (np.einsum("lk,lkj->lj", shares, curvature.vectors) / curvature.scale, travel):
        onward, back = _rises(objective, point, ray)
        terminations.rule(
            "runaway", suspect & (onward < 1e-6) & (back > 1e-3), _leading(ray, 1 / (np.abs(travel) + 1e-9))
        )
    involved = np.einsum("lk,lkj->lj", weak, curvature.vectors**2) > 1e-6
    downhill = _rises(objective, point, _PROBE * axes[:, 0]).min(axis=0) < -1e-6
    terminations.rule("stalled", suspect & curvature.concave & downhill, involved)
    terminations.rule("ridge", suspect & weak.any(axis=1), involved)


def _recover(objective: Objective, q: np.ndarray, curvature: Implicit, terminations: Terminations) -> None:
    """Solving H x = H z gives z back, but for its part along the flat directions."""
    z = signs(1, q.shape[1]) / curvature.scale
    lost = np.abs((z - curvature.solve(objective.along(q, z))) * curvature.scale) > 1e-3
    terminations.rule("stalled", curvature.concave)
    terminations.rule("ridge", lost.any(axis=1), lost)
