"""The objective whose effects are integrated out. Each evaluation first finds their mode by Newton's method."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgibbs.optimize.integral import EXACT, QUADRATURE, Rule, gauss_hermite
from jaxgibbs.optimize.objective import Objective
from jaxgibbs.optimize.problem import Problem

_FIRST_POINTS = 7
_MOST_STEPS = 200  # towards the mode, counting those that are taken back
_AT_MODE, _NEAR_MODE = 1e-12, 1e-6  # Newton's decrement; rounding may keep it above the first
_LEAST_DAMPING = 1 / 16
_DIFFERENCE = 1e-3  # the step of a central difference, in standard errors


class MarginalObjective(Objective):
    """`points` is each lane's count for a quadrature. A `held` coordinate is at its `anchor`, in a bowl of its own.

    Any other is drawn towards its anchor by a slope of `pull`.
    `modes` and `variances` describe the effects at the point that was evaluated last.
    """

    def __init__(self, problem: Problem, lanes: int) -> None:
        super().__init__(problem, lanes)
        assert problem.integral
        self.integral = problem.integral

    def begin(self, effects: np.ndarray) -> None:
        """Forgets earlier searches, and takes the effects' first coordinates."""
        shape, integral, self._guess = (len(effects), self.problem.size), self.integral, np.array(effects)
        self._lowest = np.full(len(effects), np.inf)  # the loss at which `_guess` was the mode
        self._viable = np.ones(len(effects), bool)  # false once a lane's start has turned out to have no mode
        self.modes, self.variances = self._guess, np.full_like(self._guess, np.nan)
        self.points = np.full(len(effects), integral.points or _FIRST_POINTS if integral.method == QUADRATURE else 1)
        self.held, self._steps = np.zeros(shape, bool), np.full(shape, 1e-4)
        self.anchor, self.pull = np.zeros(shape), np.zeros(shape)

    def _newton(self, q: np.ndarray, u: np.ndarray, damping: np.ndarray, normal: np.ndarray) -> list[np.ndarray]:
        def newton(data: Any, q: Any, *rest: Any) -> Any:
            return self.integral.newton(self.problem.evaluator(q, data), *rest)

        return self._call("newton", newton, q, u, damping, normal)

    def _modes(self, q: np.ndarray) -> np.ndarray:
        """NaN in the lanes that have none. A step that loses height is shortened, and an indefinite Hessian damped."""
        live, zeros = np.isfinite(q).all(axis=1) & self._viable, np.zeros_like(self._guess)
        u, step, found = self._guess, zeros, np.full_like(zeros, np.nan)
        damping, length = np.zeros(len(q)), np.ones(len(q))
        height, decrement = np.full(len(q), -np.inf), np.full(len(q), np.inf)
        for _ in range(_MOST_STEPS):
            if not live.any():
                break
            trial = u + length[:, None] * step
            reached, onward, gap = self._newton(q, trial, damping, zeros)
            higher = np.isfinite(reached) & ((reached >= height - 1e-12 * np.abs(height)) | (decrement < _NEAR_MODE))
            sound, plain = higher & np.isfinite(gap), damping == 0
            settled = (gap < _AT_MODE) | ((gap < _NEAR_MODE) & (gap > 0.25 * decrement))
            done = live & sound & plain & (settled | (self.integral.method == EXACT and gap < 1e6))
            found[done] = (trial + onward)[done]
            live &= ~done & (higher | (step.any(axis=1) & (length > 1e-12))) & (sound | ~higher | (damping < 1))
            live &= ~(sound & ~plain & (gap < _AT_MODE**2))  # a saddle
            u, height = np.where(higher[:, None], trial, u), np.where(higher, reached, height)
            step = np.where(sound[:, None], onward, np.where(higher[:, None], 0.0, step))
            decrement = np.where(sound, np.where(plain, gap, np.inf), decrement)
            length = np.where(higher, np.minimum(4 * length, 1.0), 0.25 * length)
            eased = np.where(damping > _LEAST_DAMPING, damping / 4, 0.0)
            damping = np.select([sound, higher], [eased, np.clip(4 * damping, _LEAST_DAMPING, 1)], damping)
        return found

    def _slope(self, q: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def slope(data: Any, q: Any, mode: Any, rule: Any) -> Any:
            value, *rest = self.integral.log_integral(lambda q: self.problem.evaluator(q, data), q, mode, rule)
            return jnp.where(self.problem.is_inside(self.problem.evaluator(q, data)), value, -jnp.inf), *rest

        away, q = np.where(self.held, q - self.anchor, 0.0), np.where(self.held, self.anchor, q)
        self.modes = self._modes(q)
        rule = Rule(*map(np.array, zip(*map(gauss_hermite, self.points.tolist()), strict=True)))
        value, gradient, self.variances = self._call("slope", slope, q, self.modes, rule)
        loss = np.where(np.isfinite(value) & np.isfinite(self.modes).all(axis=1), -value, np.inf)
        # The next search for the mode starts from that of the best point, which far trials cannot spoil.
        better = (loss < self._lowest + _NEAR_MODE / 100) & np.isfinite(gradient).all(axis=1)
        self._guess, self._lowest = (
            np.where(better[:, None], self.modes, self._guess),
            np.where(better, loss, self._lowest),
        )
        self._viable = np.isfinite(self._lowest)
        distance = np.hypot(1, q - self.anchor)
        loss = loss + np.sum(0.5 * away**2 + self.pull * distance, axis=1)
        return loss, np.where(self.held, away, self.pull * (q - self.anchor) / distance - gradient)

    def use_points(self, points: np.ndarray) -> None:
        """Losses from before the change no longer compare with later ones."""
        self._lowest = np.where(self._viable & (points != self.points), np.finfo(float).max, self._lowest)
        self.points = points

    def curvature(self, q: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """By central differences of the exact gradient. Those along the coordinates also tune the steps."""
        products = np.zeros(directions.shape)
        for k in range(directions.shape[1]):
            products[:, k] = self._difference(q, directions[:, k])
            for _ in range(3 * (directions.shape[1] == q.shape[1] and bool((directions[:, k, k] == 1).all()))):
                widest = 1e-2 * np.where(self.curved[:, k], 1.0, 1 + np.abs(q[:, k]))
                wanted = np.clip(_DIFFERENCE / np.sqrt(np.abs(products[:, k, k])), 1e-11 * np.abs(q[:, k]), widest)
                wanted = np.where(np.isnan(wanted), self._steps[:, k] / 100, wanted)
                off = (np.abs(np.log10(wanted / self._steps[:, k])) > 1.5) & np.isfinite(q).all(axis=1)
                self._steps[:, k] = np.where(np.isnan(products[:, k, k]) & ~off, self._steps[:, k], wanted)
                if not off.any():
                    break
                products[off, k] = self._difference(q, directions[:, k])[off]
        return products

    def _difference(self, q: np.ndarray, direction: np.ndarray) -> np.ndarray:
        length = 1 / np.maximum(np.abs(direction / self._steps).max(axis=1, keepdims=True), 1e-100)
        up, down = (self._slope(q + side * length * direction, self.widths)[1] for side in (1, -1))
        return (up - down) / (2 * length)

    def draw_effects(self, q: np.ndarray, normal: np.ndarray) -> np.ndarray:
        """From the normal law around their mode, given standard normal draws."""
        modes = self._modes(q)
        return modes + self._newton(q, modes, np.zeros(len(q)), normal)[1]
