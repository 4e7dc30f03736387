"""The namespaces that formulas run in: NumPy with SciPy on the host, and JAX.

A backend has every name of its array module, `special` and `linalg` for the matching modules, and the vocabulary
below. Symbolic formulas keep to the operators `+ - * / < <= > >= &`, `log`, `log1m`, `log1p`, `exp`, `sqrt`, `square`,
`abs`, `power`, `lgamma`, `softplus`, `times`, `equal`, `where`, `minimum`, `maximum`, `floor`, `total`, `length`,
`pick`, `logdet`, `inverse`, `quadratic`, `inner` and `arccos`. There a scalar spreads over a vector by `spread`,
and `v[..., table]` selects from one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax

from jaxgibbs.backend.materialize import stored
from jaxgibbs.library.records import ROUNDING, Array
from jaxgibbs.numerics import dense, elementary, vectorised

_LGAMMA_OVERFLOWS = 1e305


class Backend:
    def __init__(self, module: Any) -> None:
        self._module, self.is_jax = module, module is jnp

    @property
    def special(self) -> Any:
        """Both libraries import it on first use, which takes longer than sampling a small model."""
        return jax.scipy.special if self.is_jax else scipy.special

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def loop(self, count: int, body: Callable[[Any, Any], Any], value: Any) -> Any:
        """`value = body(i, value)` for i below `count`."""
        if self.is_jax:
            return lax.fori_loop(0, count, body, value)
        for i in range(count):
            value = body(i, value)
        return value

    def scan(self, step: Callable[[Any, list[Array]], tuple[Any, list[Array]]], carry: Any, xs: list[Array]) -> Any:
        """The stacked `ys` of `carry, ys = step(carry, x)`, where `x` runs along the first axes of `xs`."""
        if self.is_jax:
            return lax.scan(step, carry, xs)[1]
        results = []
        for x in zip(*xs, strict=True):
            carry, ys = step(carry, list(x))
            results.append(ys)
        return [np.stack(column) for column in zip(*results, strict=True)]

    def exp(self, x: Array) -> Array:
        return elementary.exp(x) if self.is_jax else np.exp(x)

    def log1p(self, x: Array) -> Array:
        return elementary.log1p(x) if self.is_jax else np.log1p(x)

    def logistic(self, x: Array) -> Array:
        return elementary.logistic(x) if self.is_jax else self.special.expit(x)

    def log(self, x: Array) -> Array:
        return _log(x) if self.is_jax else np.log(x)

    def log1m(self, x: Array) -> Array:
        """log(1 - x)."""
        return self.log(1.0 - x)

    def lgamma(self, x: Array) -> Array:
        if self.is_jax:
            return vectorised.log_gamma(jnp.asarray(x, float))
        x = np.asarray(x)
        # The constant of a scalar's prior is all that many models need. Only the last axis decides, so that the
        # rounding does not depend on the number of lanes.
        if x.dtype == np.float64 and x.shape[-1:] in ((), (1,)) and np.all((x > 0) & (x < _LGAMMA_OVERFLOWS)):
            return np.reshape([*map(math.lgamma, x.ravel().tolist())], x.shape)[()]
        return self.special.gammaln(x)

    def softplus(self, x: Array) -> Array:
        """log(1 + exp(x))."""
        return elementary.softplus(jnp.asarray(x, float)) if self.is_jax else np.logaddexp(x, 0.0)

    def log_ndtr(self, x: Array) -> Array:
        return vectorised.log_normal_cdf(jnp.asarray(x, float)) if self.is_jax else self.special.log_ndtr(x)

    def times(self, a: Array, b: Array) -> Array:
        """The product in which an exact 0 beats infinity and NaN."""
        return _times(a, b) if self.is_jax else np.where((a == 0) | (b == 0), 0.0, a * b)

    def stored(self, x: Array) -> Array:
        """The same array, of which every reader sees the same bits."""
        return stored(x) if self.is_jax else x

    def unrounded(self, x: Array, upper: float = np.inf) -> Array:
        """Probabilities or weights, of which those that rounding took just below 0 or above `upper` are put back."""
        inside = self.clip(x, 0.0, upper)
        return self.where(self.abs(x - inside) <= ROUNDING, inside, x)

    def total(self, v: Array) -> Array:
        return self.sum(v, axis=-1)

    def length(self, v: Array) -> int:
        return int(v.shape[-1])

    def spread(self, x: Array) -> Array:
        """A scalar of each node, ready to combine with that node's vectors."""
        return self.asarray(x)[..., None]

    def pick(self, v: Array, k: Array) -> Array:
        """Element `k` of a vector, counting from 1."""
        return self.total(self.where(self.spread(k) == self.arange(1, v.shape[-1] + 1), v, 0.0))

    def diagonal(self, m: Array, axis1: int, axis2: int) -> Array:
        """Of square matrices."""
        return dense.diagonal(self._module, m, axis1, axis2)

    def cholesky(self, m: Array) -> Array:
        """The lower factor; NaN unless the matrix is positive definite."""
        return dense.cholesky(self._module, m)

    def logdet(self, m: Array) -> Array:
        """Of a symmetric positive definite matrix; NaN for any other."""
        value = 2 * self.total(self.log(self.diagonal(self.cholesky(m), axis1=-2, axis2=-1)))
        return self.where(self.symmetric(m), value, np.nan)

    def inverse(self, m: Array) -> Array:
        """Of a symmetric positive definite matrix; NaN for any other."""
        root = dense.solve_lower(self._module, self.cholesky(m), self.eye(m.shape[-1], dtype=m.dtype))
        value = dense.product(self._module, self.swapaxes(root, -1, -2), root)
        return self.where(self.symmetric(m)[..., None, None], value, np.nan)

    def symmetric(self, m: Array) -> Array:
        scale = self.sqrt(self.abs(self.diagonal(m, axis1=-2, axis2=-1)))
        slack = max(1e-7, 100 * float(np.finfo(m.dtype).eps)) * scale[..., :, None] * scale[..., None, :]
        return self.all(self.abs(m - self.swapaxes(m, -1, -2)) <= slack, axis=(-2, -1))

    def quadratic(self, m: Array, v: Array) -> Array:
        """v' m v."""
        return self.total(self.einsum("...ij,...j->...i", m, v) * v)

    def inner(self, a: Array, b: Array) -> Array:
        """The sum of the elementwise product of two matrices."""
        return self.sum(a * b, axis=(-2, -1))


def _finite_or_zero(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0.0)


# An impossible state has weight 0 in a sum over states, and must then add 0 to the gradient, not 0 * inf.
@jax.custom_jvp
def _log(x: Array) -> Array:
    return elementary.log(x)


@_log.defjvp
def _log_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    return _log(x), dx * jnp.where(x > 0, 1 / x, 0.0)


@jax.custom_jvp
def _times(a: Array, b: Array) -> Array:
    return jnp.where((a == 0) | (b == 0), 0.0, a * b)


_times.defjvps(lambda da, _, a, b: da * _finite_or_zero(b), lambda db, _, a, b: db * _finite_or_zero(a))


NUMPY = Backend(np)
JAX = Backend(jnp)
