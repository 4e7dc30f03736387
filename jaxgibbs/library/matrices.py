"""The log determinant and the quadratic form of a large covariance matrix, from one Cholesky factor.

Each takes the matrix beside its factor, and states its slope in the matrix itself. Differentiating the factorisation
would cost several times as much.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.library.backend import JAX, Backend
from jaxgibbs.library.records import Array, Shape
from jaxgibbs.numerics import dense, matrix_exponential

_CALL = 3000  # operations to call LAPACK at all
TRANSITIONS = "log transitions"  # the function behind dmstate
EXPONENTIALS = ("mexp", TRANSITIONS)  # so dear that it pays to look for rows with equal arguments


def work(name: str, shapes: tuple[Shape, ...]) -> int:
    """The operations that a function takes to compute one result from arguments of these shapes."""
    if name in EXPONENTIALS:
        return 2 * matrix_exponential.PRODUCTS * shapes[-1][0] ** 3
    if not shapes or len(shapes[0]) != 2:
        return 0
    rows, columns = shapes[0]
    factorisation = rows**3 // 3 + 2 * rows * rows + _CALL * (rows > dense.SMALL)
    match name:
        case "cholesky":
            return factorisation
        case "logdet":  # given the factor, only its slope costs anything
            return factorisation // len(shapes)
        case "inverse":
            return 4 * factorisation
        case "%*%":
            return rows * columns * shapes[1][-1] // 2
    return rows * columns


def checked_root(xp: Backend, m: Array) -> Array:
    """The lower Cholesky factor of a symmetric positive definite matrix; NaN for any other."""
    return xp.where(xp.symmetric(m)[..., None, None], xp.cholesky(m), np.nan)


def log_determinant(xp: Backend, m: Array, root: Array) -> Array:
    return _traced_log_determinant(m, root) if xp.is_jax else _log_determinant(xp, root)


def inverse_quadratic(xp: Backend, m: Array, root: Array, v: Array) -> Array:
    """v' inverse(m) v. The arguments have an axis of rows, on which the matrices may have length 1."""
    return _traced_inverse_quadratic(m, root, v) if xp.is_jax else xp.total(xp.square(_solve(xp, root, v)))


def _log_determinant(xp: Backend, root: Array) -> Array:
    return 2 * xp.total(xp.log(xp.diagonal(root, axis1=-2, axis2=-1)))


def _solve(xp: Backend, root: Array, v: Array, transpose: bool = False) -> Array:
    """Rows that share a factor are solved in one call."""
    module = jnp if xp.is_jax else np
    if root.shape[-3] > 1:
        return dense.solve_lower(module, root, v[..., None], transpose)[..., 0]
    return xp.swapaxes(dense.solve_lower(module, root[..., 0, :, :], xp.swapaxes(v, -1, -2), transpose), -1, -2)


@jax.custom_jvp
def _traced_log_determinant(m: Array, root: Array) -> Array:
    return _log_determinant(JAX, root)


@_traced_log_determinant.defjvp
def _log_determinant_slope(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """The slope is the inverse. It is a function of the factor, through which second derivatives pass."""
    m, root = primals
    half = dense.solve_lower(jnp, root, jnp.eye(m.shape[-1], dtype=m.dtype))
    return _traced_log_determinant(m, root), JAX.inner(jnp.swapaxes(half, -1, -2) @ half, tangents[0])


@jax.custom_jvp
def _traced_inverse_quadratic(m: Array, root: Array, v: Array) -> Array:
    return JAX.total(jnp.square(_solve(JAX, root, v)))


@_traced_inverse_quadratic.defjvp
def _inverse_quadratic_slope(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """With a = inverse(m) v, the slopes are -a a' and 2 a."""
    (m, root, v), (dm, _, dv) = primals, tangents
    white = _solve(JAX, root, v)
    a = _solve(JAX, root, white, transpose=True)
    pushed = a @ dm[..., 0, :, :] if m.shape[-3] == 1 < a.shape[-2] else JAX.total(dm * a[..., None, :])
    return JAX.total(jnp.square(white)), JAX.total(a * (2 * dv - pushed))
