"""Newton steps: from the whole Hessian where it is small enough, and else by conjugate gradients."""

from __future__ import annotations

import numpy as np

from jaxgibbs.optimize.objective import DENSE, Objective

_RESOLUTION = 1e-14  # of an eigenvalue, relative to the largest
_MOST_PRODUCTS = 1000


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("lk,lk->l", a, b)


def signs(count: int, size: int) -> np.ndarray:
    """Fixed rows of 1 and -1 that follow no pattern of a model."""
    return np.random.default_rng(0).choice([-1.0, 1.0], (count, size))


class Dense:
    """The Hessian is scaled to a unit diagonal, so that units do not matter, and its eigenvalues are made positive.

    Row k of `axes` is one standard error along eigenvector k, the flattest first: `axes' axes` inverts the Hessian.
    """

    def __init__(self, objective: Objective, q: np.ndarray, live: np.ndarray) -> None:
        hessian = objective.curvature(q, np.broadcast_to(np.eye(q.shape[1]), (*q.shape, q.shape[1])))
        hessian = np.nan_to_num(0.5 * (hessian + hessian.swapaxes(1, 2)), posinf=0.0, neginf=0.0)
        scale = np.sqrt(np.abs(np.diagonal(hessian, axis1=1, axis2=2)))
        self.scale = np.where(scale > 1e-100, scale, 1.0)
        scaled = np.clip(hessian / self.scale[:, :, None] / self.scale[:, None], -1e50, 1e50)
        values, vectors = np.ones_like(q), np.zeros_like(hessian)
        values[live], vectors[live] = np.linalg.eigh(scaled[live])
        floor = _RESOLUTION * np.maximum(np.abs(values).max(axis=1, keepdims=True), 1.0)
        self.flat, self.concave = np.abs(values) <= floor, values[:, 0] < -1e-6
        self.vectors = vectors.swapaxes(1, 2)
        self.axes = self.vectors / np.sqrt(np.maximum(np.abs(values), floor))[:, :, None] / self.scale[:, None]

    def solve(self, vector: np.ndarray) -> np.ndarray:
        return np.einsum("lk,lkj->lj", np.einsum("lkj,lj->lk", self.axes, vector), self.axes)


class Implicit:
    """Only products with the Hessian. Its diagonal, estimated from a few of them, preconditions the solves."""

    def __init__(self, objective: Objective, q: np.ndarray, live: np.ndarray) -> None:
        self._objective, self._q, self._live, self.concave = objective, q, live, np.zeros(len(q), bool)
        products = [objective.along(q, np.broadcast_to(row, q.shape)) for row in signs(8, q.shape[1])]
        scale = np.mean(np.square(products), axis=0) ** 0.25
        self.scale = np.where((scale > 1e-100) & (scale < np.inf), scale, 1.0)

    def solve(self, vector: np.ndarray) -> np.ndarray:
        """Stops at a direction without positive curvature, and at the first one gives the scaled vector itself."""
        residual = vector / self.scale
        x, direction, size = np.zeros_like(vector), residual, dot(residual, residual)
        goal, live = 1e-20 * size, self._live & (size > 0)
        for turn in range(_MOST_PRODUCTS):
            product = self._objective.along(self._q, direction / self.scale) / self.scale
            bend = dot(direction, product)
            if not turn:
                x = np.where((bend > 0)[:, None], x, direction)
            self.concave |= live & (bend < -1e-6 * dot(direction, direction))
            live &= (bend > 0) & (size > goal)
            if not live.any():
                break
            length = np.where(live, size / bend, 0.0)[:, None]
            x, residual, before = x + length * direction, residual - length * product, size
            size = dot(residual, residual)
            direction = np.where(live[:, None], residual + (size / before)[:, None] * direction, 0.0)
        return x / self.scale


Curvature = Dense | Implicit


def curvature_at(objective: Objective, q: np.ndarray, live: np.ndarray) -> Curvature:
    """It means nothing in the lanes that are not `live`."""
    return (Dense if q.shape[1] <= DENSE else Implicit)(objective, q, live)
