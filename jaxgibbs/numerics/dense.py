"""Dense linear algebra on the last two axes, for NumPy or `jax.numpy`.

Small matrices use plain array operations: a LAPACK call costs microseconds, and stops XLA from compiling the loop
around it as one kernel. A GPU's libraries likewise keep that loop out of a CUDA graph, so that it waits for the host at
every turn. There, matrices of middling size are worked through in a loop over panels, each of a few columns.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgibbs.backend import target

SMALL = 6
_SMALL_PRODUCT = 4096  # multiplications
_PANEL, _MIDDLING = 4, 64  # each panel passes over the whole matrix, which in a larger one costs more than a wait


def product(xp: Any, a: Any, b: Any) -> Any:
    if xp is np or a.shape[-2] * a.shape[-1] * b.shape[-1] > _SMALL_PRODUCT:
        return a @ b
    return xp.sum(a[..., :, :, None] * b[..., None, :, :], axis=-2)


def diagonal(xp: Any, m: Any, axis1: int = -2, axis2: int = -1) -> Any:
    """Of square matrices. On an accelerator it is a slice, whose gradient needs no scatter."""
    if xp is np or target.for_cpu():
        return xp.diagonal(m, axis1=axis1, axis2=axis2)
    m = jnp.moveaxis(m, (axis1, axis2), (-2, -1))
    flat = m.reshape(*m.shape[:-2], m.shape[-1] ** 2)
    return lax.slice_in_dim(flat, 0, None, m.shape[-1] + 1, axis=-1)


def cholesky(xp: Any, m: Any) -> Any:
    """The lower factor, read from the lower triangle; NaN unless the matrix is positive definite."""
    size = m.shape[-1]
    if size > SMALL and xp is not np:
        return _cholesky_by_panels(m) if _by_panels(size) else lax.linalg.cholesky(m, symmetrize_input=False)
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
        if _by_panels(size):
            return _solve_by_panels(lower, b, transpose)
        lower = xp.broadcast_to(lower, (*lead, size, size))
        return jax.scipy.linalg.solve_triangular(lower, b, lower=True, trans=int(transpose))
    rows = {}
    for j in reversed(range(size)) if transpose else range(size):
        rows[j] = b[..., j, :] / lower[..., j, j, None]
        b = b - (lower[..., j, :, None] if transpose else lower[..., :, j, None]) * rows[j][..., None, :]
    return xp.stack([rows[j] for j in range(size)], axis=-2)


def _by_panels(size: int) -> bool:
    return size <= _MIDDLING and target.current().platform == "gpu"


def _in_whole_panels(m: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The matrix extended by an identity, and the first column of each panel."""
    size, extra = m.shape[-1], -m.shape[-1] % _PANEL
    ones = np.diag(np.arange(size + extra) >= size).astype(m.dtype)
    whole = jnp.pad(m, [(0, 0)] * (m.ndim - 2) + [(0, extra)] * 2) + ones
    return whole, jnp.arange(0, size, _PANEL, dtype=np.int32)


def _panel(m: jax.Array, first: jax.Array, axis: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(m, first, _PANEL, m.ndim + axis)


def _through_panel(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b` over the columns of one panel, spelled out so that it fuses."""
    return sum(a[..., :, k, None] * b[..., None, k, :] for k in range(_PANEL))  # type: ignore[return-value]


def _cholesky_by_panels(m: jax.Array) -> jax.Array:
    def eliminate(rest: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        panel = _panel(rest, first, -1)
        corner, is_below = cholesky(jnp, _panel(panel, first, -2)), jnp.arange(rest.shape[-1]) >= first + _PANEL
        across = solve_lower(jnp, corner, jnp.where(is_below, panel.mT, 0.0))
        columns = lax.dynamic_update_slice_in_dim(across.mT, corner, first, rest.ndim - 2)
        return rest - _through_panel(across.mT, across), columns

    whole, firsts = _in_whole_panels(m)
    lower = jnp.moveaxis(lax.scan(eliminate, whole, firsts)[1], 0, -2).reshape(whole.shape)
    return lower[..., : m.shape[-1], : m.shape[-1]]


def _solve_by_panels(lower: jax.Array, b: jax.Array, transpose: bool) -> jax.Array:
    size, (whole, firsts) = lower.shape[-1], _in_whole_panels(lower)
    rows = jnp.arange(whole.shape[-1])[:, None]

    def substitute(rest: jax.Array, first: jax.Array) -> tuple[jax.Array, None]:
        panel = _panel(whole, first, -2).mT if transpose else _panel(whole, first, -1)
        corner, is_open = _panel(panel, first, -2), rows < first if transpose else rows >= first + _PANEL
        x = solve_lower(jnp, corner.mT if transpose else corner, _panel(rest, first, -2), transpose)
        rest = jnp.where(is_open, rest - _through_panel(panel, x), rest)
        return lax.dynamic_update_slice_in_dim(rest, x, first, rest.ndim - 2), None

    b = jnp.pad(b.astype(lower.dtype), [(0, 0)] * (b.ndim - 2) + [(0, len(rows) - size), (0, 0)])
    return lax.scan(substitute, b, firsts, reverse=transpose)[0][..., :size, :]
