"""Recognises the priors of a mixture's weights that can be integrated out given the counts of its components.

A stick can be broken in many idioms. Weights that are analytic in the unknowns, and that agree with a formula at random
points, agree with it everywhere. So they are compared by value.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxgibbs.analysis.conjugacy import conditional
from jaxgibbs.analysis.latents import Declined
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import ranges
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Apply, Leaf, Node, Pick, Reduce, Rowwise, ordered
from jaxgibbs.graph.symbolic import Value, opaque
from jaxgibbs.library.backend import JAX, Backend
from jaxgibbs.library.records import COUNT, PROBABILITY, Array
from jaxgibbs.library.supports import SIMPLEX
from jaxgibbs.numerics import variates
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.numerics.special import log_total

_ANALYTIC = {"+", "-", "neg", "*", "product", "/", "square", "sqrt", "exp", "log", "log1m", "stored"}


class Weights:
    """The weights of `count` components, as a function of one latent whose prior has the `parameters`.

    The methods ignore any truncation of that prior, and `allows` says whether a draw of theirs is within it.
    """

    latent: Latent
    count: int
    parameters: Sequence[Node]
    words: str
    is_ordered = False  # whether the prior prefers some order of the components' sizes
    is_cut = False  # whether the prior is truncated
    overshoot: Leaf | None = None  # an auxiliary unknown among the parameters

    def expected_empty(self, labels: int) -> float:
        """About how many components some labels leave empty a priori."""
        raise NotImplementedError

    def log_weights(self, x: jax.Array) -> jax.Array:
        """Up to a constant."""
        raise NotImplementedError

    def log_integral(self, xp: Backend, counts: Array, *parameters: Array) -> Array:
        """Of the unnormalised prior times the probability of labels with these counts, which are on the last axis."""
        raise NotImplementedError

    def log_marginal(self, ev: Evaluator, counts: jax.Array) -> jax.Array:
        """Of labels with these counts, up to a term in the parameters."""
        return jnp.asarray(self.log_integral(JAX, counts, *map(ev, self.parameters)))

    def augmented(self, ev: Evaluator, noise: RandomStream, labels: jax.Array) -> Evaluator:
        """With a fresh draw of the `overshoot` for this number of labels, which the other methods need."""
        return ev

    def log_expected(self, ev: Evaluator, counts: jax.Array) -> jax.Array:
        """The logs of the weights at the latent's conditional mean, up to a constant."""
        raise NotImplementedError

    def draw(self, ev: Evaluator, noise: RandomStream, counts: jax.Array) -> jax.Array:
        raise NotImplementedError

    def allows(self, ev: Evaluator, x: jax.Array) -> jax.Array:
        return jnp.all((x >= ev(self.latent.lower)) & (x <= ev(self.latent.upper)))


class Dirichlet(Weights):
    """A Dirichlet vector, or gamma variables of one rate that are divided by their sum."""

    words = "Dirichlet weights"

    def __init__(self, latent: Latent) -> None:
        own, law = conditional([latent.prior], latent), latent.prior.law
        if own.family == "Dirichlet" and latent.rows == 1:
            self.parameters = [law.parameters[0].flat(1)]
        elif law.distribution.name == "dgamma" and g.single(law.parameters[1].node).size == 1:
            self.parameters = [law.parameters[0].flat(latent.rows), g.single(law.parameters[1].node)]
        else:
            raise Declined("its weights are not Dirichlet")
        if not ranges.positive(self.parameters[0].range):
            raise Declined("a weight may be ruled out")
        self.latent, self.count = latent, latent.leaf.size

    def expected_empty(self, labels: int) -> float:
        """Unknown parameters are taken to be 1."""
        shapes = self.parameters[0]
        a = np.atleast_2d(Evaluator.on_host({leaf: np.ones(leaf.size) for leaf in shapes.leaves})(shapes))
        b = a.sum(axis=1, keepdims=True) - a
        return float(np.exp(scipy.special.betaln(a, b + labels) - scipy.special.betaln(a, b)).sum(axis=1).max())

    def log_weights(self, x: jax.Array) -> jax.Array:
        return jnp.asarray(JAX.log(x))

    def log_integral(self, xp: Backend, counts: Array, *parameters: Array) -> Array:
        shapes = parameters[0] + counts
        return xp.total(xp.lgamma(shapes)) - xp.lgamma(xp.total(shapes))

    def log_expected(self, ev: Evaluator, counts: jax.Array) -> jax.Array:
        return self.log_weights(ev(self.parameters[0]) + counts)

    def draw(self, ev: Evaluator, noise: RandomStream, counts: jax.Array) -> jax.Array:
        shapes = ev(self.parameters[0])
        if self.latent.support == SIMPLEX:
            return variates.dirichlet(noise, shapes + counts)
        logs = variates.log_gamma(noise, jnp.append(shapes + counts, jnp.sum(shapes)))  # the sum keeps its prior
        x = JAX.exp(logs[:-1] - log_total(JAX, logs[:-1]) + logs[-1]) / ev(self.parameters[1])
        return jnp.maximum(x, np.finfo(x.dtype).tiny)


class Sticks(Weights):
    """Each component takes a beta share of what the earlier ones leave, and the last takes all that is left.

    Or else the last takes a share too, and the weights are divided by their sum. That is the same as drawing a label
    again whenever it falls beyond the last. Given the `overshoot`, the number of such draws, the shares are beta again.
    """

    words, is_ordered = "stick-breaking weights", True

    def __init__(self, latent: Latent, count: int) -> None:
        self.latent, self.count, size, law = latent, count, latent.leaf.size, latent.prior.law
        if law.distribution.name not in ("dbeta", "dunif") or law.censored:
            raise Declined("its sticks are not beta")
        is_beta = law.distribution.name == "dbeta"
        self.parameters = [value.flat(size) if is_beta else g.literal(1, size) for value in law.parameters]
        if size == count:
            self.overshoot = Leaf("overshoot", 1, COUNT)
            self.parameters = [self.parameters[0], g.apply("+", self.parameters[1], self.overshoot)]
        self.is_cut = latent.lower.range.upper > 0 or latent.upper.range.lower < 1
        self._later = np.tri(count, size, -1)

    def expected_empty(self, labels: int) -> float:
        """Sticks are chosen so as to have components to spare."""
        return np.inf

    def log_weights(self, x: jax.Array) -> jax.Array:
        shares = JAX.log(x) if self.overshoot else jnp.append(JAX.log(x), 0.0)
        return jnp.asarray(shares + jnp.sum(self._later * JAX.log1m(x), axis=-1))

    def _shapes(self, xp: Backend, counts: Array, a: Array, b: Array) -> tuple[Array, Array]:
        later = xp.sum(counts[..., None] * self._later, axis=-2)
        return a + counts[..., : later.shape[-1]], b + later

    def log_integral(self, xp: Backend, counts: Array, *parameters: Array) -> Array:
        a, b = self._shapes(xp, counts, *parameters)
        logs = xp.lgamma(xp.stack(xp.broadcast_arrays(a, b, a + b)))
        return xp.total(logs[0] + logs[1] - logs[2])

    def augmented(self, ev: Evaluator, noise: RandomStream, labels: jax.Array) -> Evaluator:
        """The overshoot is negative binomial."""
        if not self.overshoot:
            return ev
        odds = 1 / jnp.expm1(-jnp.sum(jnp.log1p(-ev(self.latent.leaf)), keepdims=True))
        mean = odds * variates.gamma(noise, labels[None], at_least_one=True)
        return ev.given({self.overshoot: variates.poisson(noise, mean)})

    def log_expected(self, ev: Evaluator, counts: jax.Array) -> jax.Array:
        a, b = self._shapes(JAX, counts, *map(ev, self.parameters))
        return self.log_weights(jnp.minimum(a / (a + b), 0.999))

    def draw(self, ev: Evaluator, noise: RandomStream, counts: jax.Array) -> jax.Array:
        return variates.beta(noise, *self._shapes(JAX, counts, *map(ev, self.parameters)))

    def log_likelihood(self, counts: Node) -> Node:
        """Terms that add up to the log probability of the labels, in which the shares are apart if they can be."""
        x, (later, sticks) = self.latent.leaf, np.nonzero(self._later)
        rests, passed = g.apply("log1m", x), g.segment(g.take(counts, later), sticks, x.size)
        taken = g.apply("*", g.take(counts, np.arange(x.size)), g.apply("log", x))
        terms = [g.apply("+", taken, g.apply("*", passed, rests))]
        if self.overshoot:
            total = g.apply("log1m", g.apply("exp", g.reduce("sum", rests, x.size)))
            terms.append(g.apply("neg", g.apply("*", g.reduce("sum", counts, self.count), total)))
        return g.concat(terms)


class WeightsGivenCounts:
    """Untruncated weights as an integral, for the updates of their prior's parameters, such as a concentration."""

    def __init__(self, weights: Weights, counts: Node) -> None:
        self._weights, self._counts = weights, counts
        self.latents, self.words = [weights.latent], weights.latent.name
        self.needs = [counts, *weights.parameters, weights.latent.leaf]

    def priors(self) -> dict[Factor, Factor]:
        weights, prior = self._weights, self._weights.latent.prior

        def log_integral(*nodes: Node) -> Node:
            return opaque("weights", weights.log_integral, [Value(node, (node.size,)) for node in nodes]).node

        unaugmented = g.Substitution({weights.overshoot: g.literal(0)} if weights.overshoot else {})
        before = log_integral(g.literal(0, weights.count), *map(unaugmented, weights.parameters))
        density = g.apply("-", log_integral(self._counts, *weights.parameters), before)
        return {prior: replace(prior, density=density)}

    def prepared(self, ev: Evaluator, noise: RandomStream) -> Evaluator:
        return self._weights.augmented(ev, noise, jnp.sum(ev(self._counts)))

    def redraw(self, ev: Evaluator, noise: RandomStream) -> dict[Leaf, Array]:
        return {self._weights.latent.leaf: self._weights.draw(ev, noise, ev(self._counts))}


def _is_analytic(root: Node) -> bool:
    def breaks(node: Node) -> bool:
        if isinstance(node, Apply):
            return node.name not in _ANALYTIC
        return node.operation in ("min", "max") if isinstance(node, Reduce) else isinstance(node, Pick | Rowwise)

    return not any(node.leaves and breaks(node) for node in ordered([root], lambda node: node.children))


def find_weights(model: ModelView, labels: Sequence[Latent]) -> Weights:
    """The prior of the weights that all of some `dcat` labels share. Nothing else may depend on those."""
    laws = [(own.prior.unfilled or own.prior).law for own in labels]
    if any(law.distribution.name != "dcat" or law.parameters[0].stored > 1 for law in laws):
        raise Declined("they are not the labels of one mixture")
    weights, count = laws[0].parameters[0].node, laws[0].parameters[0].width
    if len(weights.leaves) != 1 or any(law.parameters[0].node is not weights for law in laws):
        raise Declined("the labels do not share one set of weights")
    (latent,) = (own for own in model.joint.latents if own.leaf in weights.leaves)
    priors = {own.prior for own in (latent, *labels)}
    alone = set(model.factors([latent])) <= priors and latent.active is None and not latent.tied
    own_parent = any(latent.leaf in node.leaves for value in latent.prior.law.values for node in value.nodes)
    moving_bounds = any(bound.node.leaves for side in latent.bounds for bound in side)
    if not alone or own_parent or moving_bounds or latent.discrete or not _is_analytic(weights):
        raise Declined("its weights cannot be integrated out")

    def agrees(x: np.ndarray, expected: np.ndarray) -> bool:
        found = Evaluator.on_host({latent.leaf: x})(weights)
        return np.allclose(found / found.sum(axis=-1, keepdims=True), expected / expected.sum(), rtol=1e-9, atol=0)

    x = np.random.default_rng(0).uniform(0.2, 1.8, latent.leaf.size) / count
    if x.size == count:
        with contextlib.suppress(Declined):
            if agrees(shares := x / x.sum() if latent.support == SIMPLEX else x, shares):
                return Dirichlet(latent)
    are_shares = x.size in (count - 1, count) and not latent.shape and ranges.within(latent.leaf.range, PROBABILITY)
    if are_shares and agrees(x, (np.r_[x, 1] * np.r_[1, np.cumprod(1 - x)])[:count]):
        return Sticks(latent, count)
    raise Declined("its weights are neither Dirichlet nor broken from a stick")
