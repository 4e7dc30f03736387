"""Links, trigonometry, interpolation, sorting and matrix functions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jaxgibbs.library import shapes
from jaxgibbs.library.matrices import checked_root
from jaxgibbs.library.records import REAL, Array, Domain, Function, Shape

_SHORT = 16  # up to here, comparing all pairs is cheaper than XLA's sort
_UNIT, _POSITION = Domain(-1, 1), Domain(1, whole=True)
_HALF_TURN = Domain(-math.pi / 2, math.pi / 2)


def _elementary(name: str, values: Domain = REAL) -> Function:
    aliases = ("a" + name.removeprefix("arc"),) if name.startswith("arc") else ()
    return Function(name, lambda xp, x: getattr(xp, name)(x), (0,), values=values, aliases=aliases)


def _interpolate(xp: Any, x: Array, xs: Array, ys: Array) -> Array:
    """Linear between the points, and flat beyond them."""
    x = xp.spread(x)
    left, right, low, high = xs[..., :-1], xs[..., 1:], ys[..., :-1], ys[..., 1:]
    inside = (left <= x) & (x < right)
    share = (xp.where(inside, x, left) - left) / (right - left)
    value = xp.total(xp.where(inside, low + share * (high - low), 0.0))
    value = xp.where(x[..., 0] < xs[..., 0], ys[..., 0], xp.where(x[..., 0] >= xs[..., -1], ys[..., -1], value))
    return xp.where(shapes.increasing(xp, xs) & ~xp.isnan(x[..., 0]), value, np.nan)


def _unless_nan(xp: Any, v: Array, result: Array) -> Array:
    return xp.where(xp.any(xp.isnan(v), axis=-1, keepdims=True), np.nan, result.astype(v.dtype))


def _pairwise(xp: Any, v: Array) -> bool:
    return bool(xp.is_jax and v.shape[-1] <= _SHORT)


def _arrange(xp: Any, v: Array, values: Array) -> Array:
    """The values in the order that sorts a short v."""
    places = xp.arange(1, v.shape[-1] + 1)[:, None]
    return xp.total(xp.where(rank(xp, v)[..., None, :] == places, values[..., None, :], 0))


def rank(xp: Any, v: Array) -> Array:
    """The place of each element in increasing order, from 1. Ties go by position."""
    if not _pairwise(xp, v):
        return _unless_nan(xp, v, xp.argsort(xp.argsort(v, axis=-1, stable=True), axis=-1) + 1)
    v = xp.stored(v)  # each element is compared with itself too
    this, other = v[..., :, None], v[..., None, :]
    ahead = xp.where(np.tri(v.shape[-1], dtype=bool), other <= this, other < this)
    return _unless_nan(xp, v, xp.total(ahead.astype(v.dtype)))


def _order(xp: Any, v: Array) -> Array:
    positions = _arrange(xp, v, xp.arange(v.shape[-1])) if _pairwise(xp, v) else xp.argsort(v, axis=-1, stable=True)
    return _unless_nan(xp, v, positions + 1)


def _sort(xp: Any, v: Array) -> Array:
    return _unless_nan(xp, v, _arrange(xp, v, v) if _pairwise(xp, v) else xp.sort(v, axis=-1))


def _element(xp: Any, v: Array, k: Array) -> Array:
    return xp.where((k >= 1) & (k <= xp.length(v)) & (k == xp.round(k)), xp.pick(v, k), np.nan)


def _rank_of(xp: Any, v: Array, k: Array) -> Array:
    """How many elements are at most element k, as in WinBUGS."""
    v = xp.stored(v)
    own = _element(xp, v, k)
    count = xp.total((v <= xp.spread(own)).astype(v.dtype))
    return xp.where(xp.isnan(own) | xp.any(xp.isnan(v), axis=-1), np.nan, count)


def _eigenvalues(xp: Any, m: Array) -> Array:
    """Of a symmetric matrix, in increasing order; NaN for any other."""
    valid = xp.symmetric(m)[..., None]
    return xp.where(valid, xp.linalg.eigvalsh(xp.where(valid[..., None], m, 0.0)), np.nan)


def _upper_root(xp: Any, m: Array) -> Array:
    return xp.swapaxes(checked_root(xp, m), -1, -2)


def _general_inverse(xp: Any, m: Array) -> Array:
    """NaN if the matrix is singular."""
    finite = xp.where(xp.isfinite(m), m, 0.0)
    valid = (xp.all(xp.isfinite(m), axis=(-2, -1)) & (xp.linalg.slogdet(finite)[0] != 0))[..., None, None]
    return xp.where(valid, xp.linalg.inv(xp.where(valid, m, xp.eye(m.shape[-1], dtype=m.dtype))), np.nan)


def _scalar_of_square(matrix: Shape) -> Shape:
    shapes.square(matrix)
    return ()


FUNCTIONS = (
    Function("probit", lambda xp, p: xp.special.ndtri(p), (0,)),
    Function("cloglog", lambda xp, p: xp.log(-xp.log1p(-p)), (0,)),
    Function("log.1p", lambda xp, x: xp.log1p(x), (0,)),
    _elementary("sin", _UNIT),
    _elementary("cos", _UNIT),
    _elementary("tan"),
    _elementary("sinh"),
    _elementary("cosh", Domain(1)),
    _elementary("tanh", _UNIT),
    _elementary("arcsin", _HALF_TURN),
    _elementary("arccos", Domain(0, math.pi)),
    _elementary("arctan", _HALF_TURN),
    _elementary("arcsinh"),
    _elementary("arccosh", Domain(0)),
    _elementary("arctanh"),
    Function("interp.lin", _interpolate, (0, 1, 1), shapes.scalar_of_vectors),
    Function("sort", _sort, (1,), shapes.vector),
    Function("rank", rank, (1,), shapes.vector, _POSITION, continuous=False),
    Function("rank.of", _rank_of, (1, 0), shapes.scalar, _POSITION, continuous=False),
    Function("ranked", lambda xp, v, k: _element(xp, _sort(xp, v), k), (1, 0), shapes.scalar),
    Function("eigen.vals", _eigenvalues, (2,), lambda matrix: shapes.square(matrix)[:1]),
    Function("order", _order, (1,), shapes.vector, _POSITION, continuous=False),
    Function("inverse", lambda xp, m: xp.inverse(m), (2,), shapes.square),
    Function("chol", _upper_root, (2,), shapes.square),
    Function("solve", _general_inverse, (2,), shapes.square),
    Function("inverse.lower", lambda xp, m: _general_inverse(xp, xp.tril(m)), (2,), shapes.square),
    Function("logdet", lambda xp, m: xp.logdet(m), (2,), _scalar_of_square),
)
