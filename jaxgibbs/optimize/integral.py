"""The integral of a density over the effects u, and its gradient in the parameters q, as JAX functions.

With f the log density, m its mode in u and H minus its Hessian there, the Laplace approximation to the log integral is
f(q, m) - log det(H / 2 pi) / 2. It is exact if f is quadratic. If no row reads two effects the integral is a product of
scalar ones, which Gauss-Hermite quadrature takes around m on the scale of H (Liu and Pierce 1994).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special

from jaxgibbs.analysis.exact_sums import Summed
from jaxgibbs.analysis.latents import Declined
from jaxgibbs.analysis.terms import Term
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Node
from jaxgibbs.library.records import Array
from jaxgibbs.numerics.special import LOG_ROOT_2PI
from jaxgibbs.optimize.effects import Effects
from jaxgibbs.optimize.hessian import Hessian
from jaxgibbs.optimize.latent_nodes import MOST_POINTS, refusal

EXACT, QUADRATURE, LAPLACE = "exact", "quadrature", "laplace"
_NEGLIGIBLE = -40.0  # the log of a point's share of its integral

At = Callable[[Array], Evaluator]  # from the parameters


class Rule(NamedTuple):
    """The integral of exp(f) is about the sum of exp(f(z) + log weight) over the first `size` points z."""

    points: Array
    log_weights: Array
    size: Array


@functools.cache
def gauss_hermite(count: int) -> Rule:
    """Padded, so that one compiled program serves every count."""
    z, weights = special.roots_hermitenorm(count)
    spare = 0, MOST_POINTS - count
    return Rule(np.pad(z, spare), np.pad(np.log(weights) + z * z / 2, spare), np.int32(count))


class Integral:
    """Of the `terms` and `sums`, in the effects' coordinates, and of `pins`, which read no effect.

    `points` is the user's count for a quadrature, if any.
    """

    def __init__(
        self, effects: Effects, terms: Sequence[Term], pins: Sequence[Node], sums: Sequence[Summed], points: int | None
    ) -> None:
        self.effects, self.points, self._leaf = effects, points, effects.leaf
        try:
            self._hessian = hessian = Hessian(effects, terms, sums)
        except Declined as reason:
            raise refusal(effects.latents, reason) from None
        self._others = [*(term.node for term in terms if self._leaf not in term.node.leaves), *pins]
        separate = all(rows.widest <= 1 for rows in hessian.rows)
        self.method = EXACT if hessian.is_constant else QUADRATURE if separate and points != 1 else LAPLACE
        if self.method == LAPLACE and (points or 1) > 1:
            problem = "quadrature needs scalar effects of independent groups, but one density reads several"
            raise refusal(effects.latents, problem, "Leave quadrature out for the Laplace approximation.")
        self._groups: list[Index] = []  # the effect that each row reads, or one past the last
        for rows in hessian.rows if self.method == QUADRATURE else ():
            assert rows.reads is not None
            group = np.full(rows.reads.shape[0], self._leaf.size)
            group[np.diff(rows.reads.indptr) > 0] = rows.reads.indices
            self._groups.append(Index.of(group))
        self.needs: list[Node | Index] = [*hessian.needs, *effects.terms, *self._groups]
        self.work = hessian.work

    def _log_density(self, ev: Evaluator, u: Array) -> Array:
        """Of the rows that read the effects."""
        ev = ev.given({self._leaf: u})
        return sum(jnp.sum(rows.value(ev)) for rows in self._hessian.rows)

    def _solve(self, ev: Evaluator, u: Array, shift: Array) -> Array:
        return self._hessian.factor(ev.given({self._leaf: u}), shift).unwhiten(jnp.zeros_like(u))

    def newton(self, ev: Evaluator, u: Array, damping: Array, normal: Array) -> tuple[Array, Array, Array]:
        """The log density, Newton's step and its decrement. Standard `normal` draws scatter the step by H^-1."""
        height, gradient = jax.value_and_grad(functools.partial(self._log_density, ev))(u)
        step = self._hessian.factor(ev.given({self._leaf: u}), gradient, damping=damping).unwhiten(normal)
        return height, step, step @ gradient

    def log_integral(self, at: At, q: Array, mode: Array, rule: Rule) -> tuple[Array, Array, Array]:
        """With the other terms added; its gradient in q; and the diagonal of H^-1.

        The mode moves with q by H^-1 times the mixed derivatives of f. So its share of the gradient is the slope in q
        of f's derivative along one direction, which one solve gives.
        """
        if self.method == QUADRATURE:
            value, slope, pull, variances = self._quadrature(at, q, mode, rule)
        else:
            laplace = functools.partial(self._laplace, at)
            value, (slope, pull, ridge) = jax.value_and_grad(laplace, (0, 1, 2))(q, mode, jnp.zeros_like(mode))
            variances = -2 * ridge
        direction = self._solve(at(q), mode, pull)

        def remainder(q: Array) -> tuple[Array, Array]:
            ev = at(q)
            others = sum((jnp.sum(ev(node)) for node in self._others), jnp.zeros(()))
            return others + jax.jvp(functools.partial(self._log_density, ev), (mode,), (direction,))[1], others

        more, others = jax.grad(remainder, has_aux=True)(q)
        return value + others, slope + more, variances

    def _laplace(self, at: At, q: Array, u: Array, ridge: Array) -> Array:
        ev = at(q).given({self._leaf: u})
        height = sum(jnp.sum(rows.value(ev)) for rows in self._hessian.rows)
        return height - 0.5 * self._hessian.factor(ev, jnp.zeros_like(u), ridge).log_determinant + u.size * LOG_ROOT_2PI

    def _by_group(self, ev: Evaluator, u: Array) -> Array:
        """The log density of each effect's rows, and last of the rows that read none."""
        ev, pairs = ev.given({self._leaf: u}), zip(self._hessian.rows, self._groups, strict=True)
        return sum(ev.segment(rows.value(ev), group, u.size + 1) for rows, group in pairs)

    def _quadrature(self, at: At, q: Array, mode: Array, rule: Rule) -> tuple[Array, Array, Array, Array]:
        """The log integral, its slopes in q and in the mode, and the variances.

        One loop over the points adds up the integrals, and a second their slopes, so memory does not grow with the
        count. The second keeps to the span of points that matter, as beyond it a slope may not be finite.
        """
        sd, back = jax.vjp(lambda q, u: jnp.sqrt(self._solve(at(q), u, jnp.ones_like(u))), q, mode)
        fixed = at(q)
        peak = self._by_group(fixed, mode)

        def add(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            total, low, high = state
            z = rule.points[k]
            logs = (self._by_group(fixed, mode + sd * z) - peak)[:-1] + rule.log_weights[k]
            counts = logs > _NEGLIGIBLE
            low, high = jnp.where(counts, jnp.minimum(low, z), low), jnp.where(counts, jnp.maximum(high, z), high)
            return total + jnp.where(counts, jnp.exp(logs), 0.0), low, high

        total, low, high = lax.fori_loop(0, rule.size, add, (jnp.zeros_like(mode),) * 3)

        def add_slopes(k: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            z = jnp.clip(rule.points[k], low, high)
            heights, pullback = jax.vjp(lambda q, u: self._by_group(at(q), u), q, mode + sd * z)
            shares = jnp.where(z == rule.points[k], jnp.exp((heights - peak)[:-1] + rule.log_weights[k]) / total, 0.0)
            slope, pull = pullback(jnp.append(shares, 1 / rule.size))
            return sums[0] + slope, sums[1] + pull, sums[2] + z * pull

        slope, pull, stretch = lax.fori_loop(0, rule.size, add_slopes, (jnp.zeros_like(q), jnp.zeros_like(sd), 1 / sd))
        through_sd = back(stretch)
        return jnp.sum(peak) + jnp.sum(jnp.log(total * sd)), slope + through_sd[0], pull + through_sd[1], sd * sd
