"""Stretches of a few directions among many coordinates, of which a large preconditioner is made.

Arrays have a leading data-set axis, and belong to NumPy or to JAX.
"""

from __future__ import annotations

from typing import Any, NamedTuple


class Stretch(NamedTuple):
    """The matrix I + U' diag(factors - 1) U, where the `basis` U has orthonormal rows."""

    factors: Any
    basis: Any

    def applied(self, xp: Any, x: Any, power: float) -> Any:
        """The rows of `x` times a power of the matrix."""
        return x + (x @ xp.swapaxes(self.basis, 1, 2) * (self.factors[:, None] ** power - 1)) @ self.basis

    def around(self, xp: Any, inner: Stretch) -> Stretch:
        """Its root times another, times its root again, in only as many directions as that has: the most stretched."""
        frame = xp.swapaxes(xp.linalg.qr(xp.swapaxes(xp.concatenate([self.basis, inner.basis], axis=1), 1, 2))[0], 1, 2)
        half = inner.applied(xp, self.applied(xp, frame, 0.5), 0.5)
        factors, turn = xp.linalg.eigh(half @ xp.swapaxes(half, 1, 2))
        factors = xp.clip(factors, 1e-7, 1e7)
        kept = xp.argsort(-xp.abs(xp.log(factors)), axis=1)[:, : inner.factors.shape[1]]
        turn = xp.take_along_axis(turn, kept[:, None], axis=2)
        return Stretch(xp.take_along_axis(factors, kept, axis=1), xp.swapaxes(turn, 1, 2) @ frame)


def most_tied(xp: Any, draws: Any, slopes: Any, count: int) -> Any:
    """As unit rows, the coordinates that the others pin down most, such as collinear coefficients among many effects.

    The variance of a normal coordinate's draws, times that of its slopes, is its variance inflation factor.
    """
    inflation = xp.sum(draws * draws, axis=1) * xp.sum(slopes * slopes, axis=1)
    chosen = xp.argsort(-inflation, axis=1)[:, :count]
    return (chosen[..., None] == xp.arange(draws.shape[-1])).astype(draws.dtype)
