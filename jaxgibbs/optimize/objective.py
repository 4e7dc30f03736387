"""A problem's loss and its derivatives, compiled once for a group of lanes. A lane is one start on one data set."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgibbs.backend.compile import compiled
from jaxgibbs.backend.guard import explaining
from jaxgibbs.errors import ForkError, ModelError
from jaxgibbs.optimize.problem import Problem
from jaxgibbs.optimize.smoothing import EXACT

NUMBERS = 10_000_000  # that one call may compute, which bounds its memory
DENSE = 1200  # coordinates, up to which the Hessian is formed


class NotDifferentiable(ModelError):
    """JAX cannot compile the loss or its derivatives, whatever the data."""


class Objective:
    """Takes and gives NumPy arrays whose first axis is the lane. Use it inside one `precision_scope`."""

    def __init__(self, problem: Problem, lanes: int) -> None:
        self.problem = problem
        self.widths = np.full((lanes, problem.smoothing.widths.size), EXACT)
        self.curved = problem.logarithmic[:1]  # the coordinates that are logs or logits
        self._shared = jax.device_put(problem.arguments.shared)
        self._batched: dict[str, Any] = {}
        self._block = int(np.clip(NUMBERS // (lanes * problem.work), 1, max(problem.size, 1)))
        self._programs: dict[str, Callable[..., Any]] = {}

    def load(self, datasets: np.ndarray) -> None:
        self.curved = self.problem.logarithmic[datasets % len(self.problem.logarithmic)]
        self._batched = jax.device_put({name: x[datasets] for name, x in self.problem.arguments.batched.items()})

    def _call(self, name: str, function: Callable[..., Any], *lanes: object) -> Any:
        def all_lanes(shared: Any, batched: Any, *rest: Any) -> Any:
            def one(own: Any, *rest: Any) -> Any:
                return function(shared | own, *rest)

            if len(self.widths) > 1:
                return jax.vmap(one)(batched, *rest)
            return jax.tree.map(lambda x: x[None], one(*jax.tree.map(lambda x: x[0], (batched, *rest))))

        arguments = self._shared, self._batched, *lanes
        if name not in self._programs:
            try:
                with explaining():
                    self._programs[name] = compiled(all_lanes, *arguments)
            except ForkError:
                raise
            except ModelError as error:
                remedy = "Optimising needs two derivatives of any function of your own. sample() may still work."
                raise NotDifferentiable(f"cannot optimise: {error.problem}", error.span, remedy) from error
        return jax.tree.map(np.array, self._programs[name](*arguments))

    def _slope(self, q: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._call("slope", lambda data, q, w: jax.value_and_grad(self.problem.loss)(q, w, data), q, widths)

    def value(self, q: np.ndarray, widths: np.ndarray | float | None = None) -> np.ndarray:
        """The loss, by default as it is smoothed at present."""
        widths = self.widths if widths is None else np.broadcast_to(widths, self.widths.shape)
        return np.nan_to_num(self._slope(q, widths)[0], nan=np.inf, posinf=np.inf, neginf=-np.inf)

    def __call__(self, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The loss and its gradient. A point where either is not finite counts as outside."""
        loss, gradient = self._slope(q, self.widths)
        valid = np.isfinite(loss) & np.isfinite(gradient).all(axis=1)
        return np.where(valid, loss, np.inf), np.where(valid[:, None], gradient, 0.0)

    def curvature(self, q: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The Hessian times each of some directions, which have the axes (lane, direction, coordinate)."""

        def products(data: Any, q: Any, widths: Any, directions: Any) -> Any:
            gradient = jax.grad(lambda q: self.problem.loss(q, widths, data))
            return jax.vmap(lambda direction: jax.jvp(gradient, (q,), (direction,))[1])(directions)

        count = directions.shape[1]
        block = self._block if count > 1 or self.problem.size <= DENSE else 1
        padded = np.pad(directions, [(0, 0), (0, -count % block), (0, 0)])
        parts = [
            self._call(f"curvature {block}", products, q, self.widths, padded[:, k : k + block])
            for k in range(0, count, block)
        ]
        return np.concatenate(parts, axis=1)[:, :count]

    def along(self, q: np.ndarray, direction: np.ndarray) -> np.ndarray:
        return self.curvature(q, direction[:, None])[:, 0]
