"""Dense linear algebra on the last two axes, for NumPy or `jax.numpy`.

Small matrices use plain array operations: a LAPACK call costs microseconds, and stops XLA from compiling the loop
around it as one kernel.
"""

from __future__ import annotations

from typing import Any

import jax.scipy.linalg
import numpy as np

SMALL = 6
_SMALL_PRODUCT = 4096  # multiplications


def product(xp: Any, a: Any, b: Any) -> Any:
    if xp is np or a.shape[-2] * a.shape[-1] * b.shape[-1] > _SMALL_PRODUCT:
        return a @ b
    return xp.sum(a[..., :, :, None] * b[..., None, :, :], axis=-2)


def cholesky(xp: Any, m: Any) -> Any:
    """The lower factor, read from the lower triangle; NaN unless the matrix is positive definite."""
    size = m.shape[-1]
    if size > SMALL and xp is not np:
        return jax.lax.linalg.cholesky(m, symmetrize_input=False)
    if size > SMALL:
        try:
            return np.linalg.cholesky(m)
        except np.linalg.LinAlgError:
            return np.stack([cholesky(np, one) for one in m]) if m.ndim > 2 else np.full_like(m, np.nan)
    columns: list[Any] = []
    for j in range(size):
        column = m[..., :, j]
        for earlier in columns:
            column = column - earlier * earlier[..., j : j + 1]
        pivot = column[..., j : j + 1]
        columns.append(xp.where(np.arange(size) >= j, column, 0.0) / xp.sqrt(xp.where(pivot > 0, pivot, np.nan)))
    return xp.stack(columns, axis=-1)


def solve_lower(xp: Any, lower: Any, b: Any, transpose: bool = False) -> Any:
    """Solves `lower @ x = b`, or `lower.T @ x = b`, for a matrix `b`."""
    size = lower.shape[-1]
    lead = np.broadcast_shapes(lower.shape[:-2], b.shape[:-2])
    b = xp.broadcast_to(b, lead + b.shape[-2:])
    if size > SMALL and xp is not np:
        lower = xp.broadcast_to(lower, (*lead, size, size))
        return jax.scipy.linalg.solve_triangular(lower, b, lower=True, trans=int(transpose))
    rows = {}
    for j in reversed(range(size)) if transpose else range(size):
        rows[j] = b[..., j, :] / lower[..., j, j, None]
        b = b - (lower[..., j, :, None] if transpose else lower[..., :, j, None]) * rows[j][..., None, :]
    return xp.stack([rows[j] for j in range(size)], axis=-2)
