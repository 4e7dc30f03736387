"""A smooth stand-in for a model with counts, in which each count is a real number.

It only proposes, so it need not be a good likeness everywhere. It is made to have no walls where the counts have them.
"""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.analysis.latents import bounds_of, cell_numbers, leaves_of
from jaxgibbs.analysis.smoothness import differentiable
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.calls import DistributionCall
from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends, linear
from jaxgibbs.graph.nodes import Leaf, Node, dependants
from jaxgibbs.graph.rewrites import parts_of
from jaxgibbs.graph.symbolic import SYMBOLIC, Value, opaque
from jaxgibbs.library.backend import Backend
from jaxgibbs.library.discrete import POISSON
from jaxgibbs.library.records import BINARY, Array, Domain, Function
from jaxgibbs.numerics.elementary import log

_LEAST_IN_A_LOG, _LEAST_LOG_RATE = 0.25, -8.0
_EXCESS_MASS = 0.024  # times (log m)^2 is about the log mass of a smoothed Poisson law, for log m from -8 to 0
_FAR = 1e30  # stands for an infinite bound


@jax.custom_jvp
def _rough_log_gamma(z: Array) -> Array:
    """Stirling's series about z - 1/2, up to a constant: good to 0.001 from 1 on, and continued by a parabola below."""
    u, below = jnp.maximum(z, 1.0) - 0.5, jnp.minimum(z - 1.0, 0.0)
    return u * log(u) - u - 1 / (24 * u + 1.81) + below * (1.13 * below - 0.567)


@_rough_log_gamma.defjvp
def _rough_digamma(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (z,) = primals
    u, below = jnp.maximum(z, 1.0) - 0.5, jnp.minimum(z - 1.0, 0.0)
    return _rough_log_gamma(z), tangents[0] * (log(u) + 24 * (1 / (24 * u + 1.81)) ** 2 + 2.26 * below)


_LOG_GAMMA = Function("rough log gamma", lambda xp, z: _rough_log_gamma(z) if xp.is_jax else xp.lgamma(z), (0,))


class _Smoothing:
    """Puts real numbers in place of the counts, and drops the rounding of whatever `moving` leaves change."""

    def __init__(self, counts: Mapping[Leaf, Node], moving: frozenset[Leaf]) -> None:
        self._done, self._moving = dict[Node, Node](counts.items()), moving

    def __call__(self, root: Node) -> Node:
        done = self._done
        for node in dependants([root], self._moving):
            if node not in done:
                done[node] = self._rebuilt(node, [done.get(child, child) for child in node.children])
        return done.get(root, root)

    def _floored(self, weight: Node) -> Node:
        """The log of a rate that a flag can set to 0, which would leave no density to a count plus noise."""
        is_flagged = any(leaf.range.whole for leaf in weight.leaves - self._moving)
        return g.apply("maximum", weight, _LEAST_LOG_RATE) if is_flagged and not weight.finite else weight

    def _rebuilt(self, node: Node, children: list[Node]) -> Node:
        if parts_of(node, "round", "trunc", "floor", "ceiling"):
            return children[0]
        if children == list(node.children):
            return node
        if node.children[0].range.whole and parts_of(node, "lgamma"):
            return g.apply(_LOG_GAMMA, children[0])
        if node.children[0].range.whole and parts_of(node, "log"):
            return g.apply("log", g.apply("maximum", children[0], _LEAST_IN_A_LOG))
        if parts_of(node, "*", "product") and any(child.range.whole for child in node.children):
            children = list(map(self._floored, children))
        return g.rebuild(node, children)


def _mapped(factor: Factor, change: Callable[[Node], Node]) -> Factor:
    x = factor.x and factor.x.mapped(change)
    return replace(factor, law=factor.law.mapped(change), x=x, density=change(factor.density))


def _normalised(prior: Factor) -> Factor:
    """The prior of a count, changed so that a smoothed Poisson law keeps a mass of about 1 however small its mean m.

    Between -1/2 and 0 the factor m^x grows without limit as m falls. Trajectories would run off towards m = 0 and all
    be rejected, just where counts of 0 and a small rate hold each other fast.
    """
    law, x = prior.law, prior.x
    if law.distribution is not POISSON or law.truncated or x is None or prior.unfilled:
        return prior
    (mean,) = law.parameters
    log_mean = SYMBOLIC.maximum(SYMBOLIC.log(mean), _LEAST_LOG_RATE)
    log_mass = _EXCESS_MASS * SYMBOLIC.square(SYMBOLIC.minimum(log_mean, 0.0))
    density = (x * log_mean - mean - SYMBOLIC.lgamma(x + 1.0) - log_mass).flat(prior.rows.size)
    return replace(prior, density=g.apply("*", prior.mask or 1, density))


def _unbounded(latent: Latent, leaf: Leaf) -> Latent:
    lower, upper = g.literal(-math.inf, leaf.size), g.literal(math.inf, leaf.size)
    return replace(
        latent, leaf=leaf, cells=np.resize(latent.cells, leaf.size), lower=lower, upper=upper, bounds=((), ())
    )


def _changed(model: ModelView, factors: Mapping[Factor, Factor], latents: Sequence[Latent], *more: Factor) -> ModelView:
    """The model with some factors in place of others, and with these latents."""
    joint = copy.copy(model.joint)
    joint.sampled = [*(factors.get(factor, factor) for factor in joint.sampled), *more]
    joint.latents = [replace(p, prior=factors[p.prior]) if p.prior in factors else p for p in latents]
    return ModelView(joint)


def _latents(model: ModelView, leaves: Sequence[Leaf]) -> list[Latent]:
    by_leaf = {latent.leaf: latent for latent in model.joint.latents}
    return [by_leaf[leaf] for leaf in leaves]


def _smoothed(model: ModelView, counts: Sequence[Latent], reals: Sequence[Latent]) -> tuple[ModelView, list[Latent]]:
    """The model with the counts as real numbers, and its latents for the counts and the reals."""
    loose = {p.leaf: Leaf(p.leaf.name, p.leaf.size, Domain(p.leaf.range.lower - 0.5)) for p in counts}
    smoothing, owners = _Smoothing(loose, leaves_of([*counts, *reals])), {p.prior: p.leaf for p in counts}
    factors: dict[Factor, Factor] = {}
    for factor in model.factors([*counts, *reals]):
        leaf = owners.get(factor)
        new = _mapped(_normalised(factor) if leaf else factor, smoothing)
        if leaf and leaf.range.upper < math.inf and depends.jumps([new.density], loose[leaf].leaves):
            new = replace(new, density=g.literal(0, leaf.size))  # a table of probabilities is left to the exact density
        # A bound that smoothing would move is left to the exact density, so that every state has coordinates.
        checks = tuple(check for check in factor.checks if smoothing(check.holds) is check.holds)
        if new.density is not factor.density or len(checks) < len(factor.checks):
            factors[factor] = replace(new, checks=checks)
    view = _changed(
        model, factors, [_unbounded(p, loose[p.leaf]) if p.leaf in loose else p for p in model.joint.latents]
    )
    return view, _latents(view, [*loose.values(), *(latent.leaf for latent in reals)])


def _bends(xp: Backend, free: Array, *ends: Array) -> list[Array]:
    """How far the map from coordinates to counts departs from a line, near a lower end and perhaps an upper one."""
    return [side * xp.softplus(side * (end - free)) for side, end in zip((1, -1), ends, strict=False)]


def _counts_at(xp: Backend, free: Array, held: Array, values: Array, *ends: Array) -> Array:
    return xp.where(held != 0, values, free + sum(_bends(xp, free, *ends)))


def _log_slopes(xp: Backend, free: Array, held: Array, values: Array, *ends: Array) -> Array:
    """Up to a constant. A held count's coordinate has a standard normal density instead."""
    below, *above = _bends(xp, free, *ends)
    return xp.where(held != 0, -0.5 * free * free, sum(above) - below)


def _coordinates_of(xp: Backend, values: Array, *ends: Array) -> Array:
    gaps = (xp.minimum(side * (end - values), -1e-6) for side, end in zip((1, -1), ends, strict=False))
    return values + sum(side * xp.log(1 - xp.exp(gap)) for side, gap in zip((1, -1), gaps, strict=False))


class RelaxedModel:
    """The model with some counts as real numbers, so that a gradient block can propose moves of them.

    `view` is a model in which `moving` are smooth: the coordinates of the `counts`, and then the `reals`. The map from
    the coordinates `free` to the counts is linear except within a unit of their bounds, so that sums stay sums. A count
    that is `held` has its element of `values` instead, and its coordinate is standard normal. `exact` and `smooth` are
    the parts of the two log densities that differ, the second as a function of `values`.
    """

    def __init__(self, model: ModelView, counts: Sequence[Latent], reals: Sequence[Latent]) -> None:
        self.counts, self.reals = counts, reals
        size, (smooth, images) = sum(latent.leaf.size for latent in counts), _smoothed(model, counts, reals)
        self.free, self.held, self.values = Leaf("free", size), Leaf("held", size, BINARY), Leaf("values", size)

        # Functions of whole vectors are computed once, where elementwise ones would be for each selection from them.
        def of_vectors(formula: Callable[..., Array], *nodes: Node) -> Node:
            return opaque(formula.__name__, formula, [Value(x, (size,)) for x in (*nodes, *ends)], (size,)).node

        lower, upper = bounds_of(counts)
        ends = [g.apply("-", lower, 0.5), g.apply("minimum", g.apply("+", upper, 0.5), _FAR)]
        ends = ends if upper.range.lower < math.inf else ends[:1]
        self.relaxed, log_slopes = (of_vectors(f, self.free, self.held, self.values) for f in (_counts_at, _log_slopes))
        self.coordinates = of_vectors(_coordinates_of, self.values)
        cells = cell_numbers(images[: len(counts)])
        placed, at_values = (
            g.Substitution({leaf: g.take(node, at) for leaf, at in cells.items()})
            for node in (self.relaxed, self.values)
        )

        # The Jacobian is the prior of the coordinates. Its law is only a name, of which no analysis makes anything.
        law, rows = DistributionCall(POISSON, (Value(g.literal(1)),), ()), np.resize(counts[0].prior.rows, size)
        prior = Factor(counts[0].statement, rows, law, Value(self.free), False, log_slopes, ())
        own = [replace(_unbounded(counts[0], leaf), prior=prior) for leaf in (self.free, self.held, self.values)]
        factors = {factor: _mapped(factor, placed) for factor in smooth.factors(images[: len(counts)])}
        view = _changed(smooth, factors, [*own, *(p for p in smooth.joint.latents if p.leaf not in cells)], prior)
        self.moving = _latents(view, [self.free, *(latent.leaf for latent in reals)])
        self.view = view.with_tails_of(self.moving[1:])

        before, after = Counter(model.terms([*counts, *reals])), Counter(smooth.terms(images))
        self.exact = linear.varying_sum((before - after).elements(), leaves_of([*counts, *reals]))
        self.smooth = linear.varying_sum(map(at_values, (after - before).elements()), leaves_of(reals) | {self.values})


def relax(model: ModelView, counts: Sequence[Latent], reals: Sequence[Latent]) -> RelaxedModel | None:
    """For as many of these unknowns as the density is smooth in but for rounding. None if no count is among them."""
    while counts:
        view, images = _smoothed(model, counts, reals)
        smooth = set(differentiable(view, images)[0])
        if len(smooth) == len(images):
            return RelaxedModel(model, counts, reals)
        kept = [own for own, image in zip([*counts, *reals], images, strict=True) if image in smooth]
        counts, reals = ([latent for latent in kept if latent.discrete == kind] for kind in (True, False))
    return None
