"""The density with a normal block integrated out.

For x normal with precision Q and mean m given the rest, the integral of p(x, rest) is p(m, rest) / sqrt(det Q) up to a
constant. The density is stationary in x at m, so its gradient need not go back through the solve for m.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax

from jaxgibbs.analysis.gaussian import NormalConditional, NormalFactor, NormalSystem, cells_by_leaf
from jaxgibbs.analysis.latents import Declined
from jaxgibbs.analysis.marginalization import Marginalization, Tables
from jaxgibbs.analysis.replicates import summarise
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.graph.symbolic import SYMBOLIC
from jaxgibbs.library.records import Array
from jaxgibbs.numerics.random_stream import RandomStream


@dataclass(frozen=True)
class _Integral:
    """Of the exponential of some `terms` over some `leaves`. Its log counts `repeats` times."""

    terms: list[Node]
    leaves: list[Leaf]
    system: NormalSystem | None  # None if no term reads the leaves
    repeats: float = 1.0


def _normaliser(own: NormalFactor) -> Node:
    """Half the log determinant of each row's precision."""
    law, x = own.factor.law, own.factor.x
    assert law.distribution.normal_form
    precision = law.distribution.normal_form(SYMBOLIC, x, *law.parameters)[1]
    logs = SYMBOLIC.logdet(precision) if precision.shape else SYMBOLIC.log(precision)
    return g.apply("*", 0.5, logs.flat(own.form.rows))


class NormalIntegral(Marginalization):
    """Integrates out a normal block whose children, outside it, are all data."""

    verb = "integrated out"

    def __init__(self, law: NormalConditional) -> None:
        priors = {latent.prior for latent in law.latents}
        if law.is_mixture:
            raise Declined("it is normal only given the weights of a scale mixture")
        if any(own.factor not in priors and not own.factor.observed for own in law.factors):
            raise Declined("it enters the prior of other unknowns")
        self._law, self.latents, self.words = law, law.latents, law.words
        self._normalisers: list[Node] = []
        self._integrals = [_Integral([own.factor.density for own in law.factors], law.leaves, law.system)]
        fixed = all(own.factor in priors or not (own.factor.x and own.factor.x.node.leaves) for own in law.factors)
        plain = fixed and not any(
            own.totals or own.factor.mask or own.factor.law.distribution.field for own in law.factors
        )
        if plain and (samples := summarise([own.form for own in law.factors], law.leaves)):
            self._normalisers = [_normaliser(own) for own in law.factors]
            self._integrals = [
                _Integral(
                    [form.log_density for form in own.forms],
                    [own.leaf],
                    NormalSystem(own.forms, [own.leaf]) if any(form.slopes for form in own.forms) else None,
                    own.repeats,
                )
                for own in samples
            ]
            self.verb += " on sufficient statistics"
        tables = [table for own in self._integrals if own.system for table in own.system.cholesky.tables]
        self.needs = [*tables, *(own.value for own in law.pins.values())]

    def tables(self, terms: Sequence[Node], moving: frozenset[Leaf]) -> Tables:
        nodes = []
        for own in self._integrals:
            nodes += [
                linear.varying_sum(own.terms, moving.union(own.leaves)),
                *(own.system.roots if own.system else ()),
            ]
        return Tables(
            nodes, [*(term for term in terms if term.leaves.isdisjoint(self._law.leaves)), *self._normalisers]
        )

    def candidates(self, ev: Evaluator) -> Evaluator:
        return ev.given({leaf: jnp.zeros(leaf.size, ev.dtype) for own in self._integrals for leaf in own.leaves})

    def log_marginal(self, ev: Evaluator, tables: Tables) -> Array:
        nodes, total = iter(tables.nodes), 0.0
        for own in self._integrals:
            density, at_mean, log_determinant = next(nodes), ev, jnp.zeros((), ev.dtype)
            if own.system:
                factor = own.system.factor(ev, [next(nodes) for _ in own.system.roots])
                mean = lax.stop_gradient(factor.unwhiten(jnp.zeros(own.system.size, ev.dtype)))
                values = self._law.values(ev, mean) if self._law.pins else cells_by_leaf(own.leaves, mean)
                at_mean, log_determinant = ev.given(values), factor.log_determinant
            total += own.repeats * (at_mean(density)[0] - 0.5 * log_determinant)
        return total

    def cost(self, tables: Tables) -> float:
        return sum(own.system.cholesky.cost for own in self._integrals if own.system)

    def draw(self, ev: Evaluator, tables: Tables, noise: RandomStream) -> dict[Leaf, Array]:
        return self._law.draw(ev, noise)[0]
