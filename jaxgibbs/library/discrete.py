"""Distributions of one count or one category."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxgibbs.library import shapes
from jaxgibbs.library.records import (
    BINARY,
    COUNT,
    NONNEGATIVE,
    POSITIVE,
    PROBABILITY,
    Array,
    Condition,
    Distribution,
    Domain,
    Formula,
    Parameter,
)
from jaxgibbs.library.tails import invert, with_tails
from jaxgibbs.numerics import variates
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.numerics.special import (
    Tails,
    beta_tails,
    forward_mode,
    gamma_tails,
    log_beta,
    log_between,
    logistic_tails,
    normal_tails,
    summed_weights,
)

_CATEGORY = Domain(1, whole=True)
_PROBABILITY, _SIZE = Parameter("probability", PROBABILITY), Parameter("size", COUNT)


def _log_choose(xp: Any, n: Array, x: Array) -> Array:
    return xp.lgamma(n + 1.0) - xp.lgamma(x + 1.0) - xp.lgamma(n - x + 1.0)


BERNOULLI = Distribution(
    "dbern",
    (_PROBABILITY,),
    log_density=lambda xp, x, p: xp.times(x, xp.log(p)) + xp.times(1.0 - x, xp.log1m(p)),
    draw=lambda xp, noise, p: xp.where(noise.uniform(p.shape) < p, 1.0, 0.0 * p),
    start=lambda xp, p: (xp.floor(p + 0.5), xp.sqrt(p * (1 - p))),
    values=BINARY,
    symbolic=True,
)

BINOMIAL = with_tails(
    Distribution(
        "dbin",
        (_PROBABILITY, _SIZE),
        log_density=lambda xp, x, p, n: xp.times(x, xp.log(p)) + xp.times(n - x, xp.log1m(p)) + _log_choose(xp, n, x),
        draw=lambda xp, noise, p, n: variates.binomial(noise, xp.round(n), xp.unrounded(p, 1)),
        start=lambda xp, p, n: (xp.floor(n * p + 0.5), xp.sqrt(n * p * (1 - p))),
        values=COUNT,
        bounds=lambda xp, p, n: (None, n),
        symbolic=True,
        aliases=("dbinom",),
    ),
    lambda xp, x, p, n: beta_tails(xp, xp.maximum(n - x, 0.5), x + 1, xp.log1m(p) - xp.log(p)),
)

POISSON = with_tails(
    Distribution(
        "dpois",
        (Parameter("mean", NONNEGATIVE),),
        log_density=lambda xp, x, mean: xp.times(x, xp.log(mean)) - mean - xp.lgamma(x + 1.0),
        draw=lambda xp, noise, mean: variates.poisson(noise, mean),
        start=lambda xp, mean: (xp.floor(mean), xp.sqrt(mean)),
        values=COUNT,
        symbolic=True,
    ),
    lambda xp, x, mean: gamma_tails(xp, x + 1, xp.log(mean))[::-1],
)


def _negative_binomial_density(xp: Any, x: Array, p: Array, r: Array) -> Array:
    # Gamma(x + r) / Gamma(r), with its factor r taken out so that r may be 0.
    rising = xp.lgamma(xp.maximum(x, 1.0) + r) - xp.lgamma(r + 1.0) + xp.times(xp.minimum(x, 1.0), xp.log(r))
    return r * xp.log(p) + xp.times(x, xp.log1m(p)) + rising - xp.lgamma(x + 1.0)


def _negative_binomial_draw(xp: Any, noise: RandomStream, p: Array, r: Array) -> Array:
    return variates.poisson(noise, xp.where(r == 0, 0.0, variates.gamma(noise, r)) * (1 - p) / p)


NEGATIVE_BINOMIAL = with_tails(
    Distribution(
        "dnegbin",
        (Parameter("probability", Domain(0, 1, open_lower=True)), Parameter("size", NONNEGATIVE)),
        log_density=_negative_binomial_density,
        draw=_negative_binomial_draw,
        start=lambda xp, p, r: (xp.floor(r * (1 - p) / p), xp.sqrt(r * (1 - p)) / p),
        values=COUNT,
        symbolic=True,
        aliases=("dnbinom",),
    ),
    lambda xp, x, p, r: beta_tails(
        xp, xp.where(r == 0, 1.0, r), x + 1, xp.where(r == 0, np.inf, xp.log(p) - xp.log1m(p))
    ),
)


@forward_mode
def _beta_binomial_tails(xp: Any, x: Array, a: Array, b: Array, n: Array) -> Tails:
    def log_ratio(j: Array) -> Array:
        return xp.log((n - j + 1) * (j - 1 + a) / (j * (n - j + b)))

    return summed_weights(xp, x, xp.zeros_like(n), n, log_ratio)[1:]


BETA_BINOMIAL = with_tails(
    Distribution(
        "dbetabin",
        (Parameter("first shape", POSITIVE), Parameter("second shape", POSITIVE), _SIZE),
        log_density=lambda xp, x, a, b, n: (
            xp.lgamma(x + a)
            + xp.lgamma(xp.maximum(n - x, 0.0) + b)
            - xp.lgamma(n + a + b)
            - log_beta(xp, a, b)
            + _log_choose(xp, n, x)
        ),
        draw=lambda xp, noise, a, b, n: variates.binomial(noise, xp.round(n), variates.beta(noise, a, b)),
        start=lambda xp, a, b, n: (
            xp.floor(n * a / (a + b) + 0.5),
            xp.sqrt(n * a * b * (a + b + n) / (a + b + 1)) / (a + b),
        ),
        values=COUNT,
        bounds=lambda xp, a, b, n: (None, n),
        symbolic=True,
        aliases=("dbetabinom",),
    ),
    _beta_binomial_tails,
)


def _hyper_bounds(xp: Any, n1: Array, n2: Array, m: Array, psi: Array) -> tuple[Array, Array]:
    return xp.maximum(m - n2, 0.0), xp.minimum(n1, m)


@forward_mode
def _hyper_sums(xp: Any, x: Array, n1: Array, n2: Array, m: Array, psi: Array) -> tuple[Array, Array, Array]:
    def log_ratio(j: Array) -> Array:
        return xp.log(psi * (n1 - j + 1) * (m - j + 1) / (j * (n2 - m + j)))

    return summed_weights(xp, x, *_hyper_bounds(xp, n1, n2, m, psi), log_ratio)


def _hyper_start(xp: Any, n1: Array, n2: Array, m: Array, psi: Array) -> tuple[Array, Array]:
    """The mode, where successive masses are equal, is the root of a quadratic."""
    b, c = psi * (n1 + m + 2) + n2 - m, psi * (n1 + 1) * (m + 1)
    root = 2 * c / (b + xp.sqrt(xp.maximum(b * b - 4 * (psi - 1) * c, 0.0)))
    x = xp.clip(xp.floor(root), *_hyper_bounds(xp, n1, n2, m, psi))
    return x, 1 / xp.sqrt(sum(1 / (cell + 0.5) for cell in (x, n1 - x, m - x, n2 - m + x)))


def _hyper_draw(xp: Any, noise: RandomStream, *parameters: Array) -> Array:
    u = noise.uniform(parameters[0].shape)
    return invert(xp, HYPERGEOMETRIC, xp.log(u), xp.log1p(-u), *parameters)


HYPERGEOMETRIC: Distribution = with_tails(
    Distribution(
        "dhyper",
        (
            Parameter("size of the first group", COUNT),
            Parameter("size of the second group", COUNT),
            Parameter("number drawn", COUNT),
            Parameter("odds ratio", POSITIVE),
        ),
        log_density=lambda xp, x, *parameters: _hyper_sums(xp, xp.round(x), *parameters)[0],
        draw=_hyper_draw,
        start=_hyper_start,
        values=COUNT,
        bounds=_hyper_bounds,
        conditions=(Condition(lambda xp, n1, n2, m, psi: m <= n1 + n2, "no more drawn than the two groups hold"),),
    ),
    lambda xp, x, *parameters: _hyper_sums(xp, x, *parameters)[1:],
)


def _category_start(xp: Any, w: Array) -> tuple[Array, Array]:
    """The likeliest category, and the root mean square distance from it."""
    mode = xp.argmax(w, axis=-1).astype(w.dtype)
    distance = xp.arange(w.shape[-1], dtype=w.dtype) - xp.spread(mode)
    return mode + 1, xp.sqrt(xp.total(w * xp.square(distance)) / xp.total(w))


CATEGORICAL = Distribution(
    "dcat",
    (Parameter("weights", NONNEGATIVE, 1),),
    log_density=lambda xp, x, w: xp.pick(xp.log(w), x) - xp.log(xp.total(w)),
    draw=lambda xp, noise, w: variates.categorical(noise, xp.log(xp.unrounded(w))) + 1,
    start=_category_start,
    values=_CATEGORY,
    bounds=lambda xp, w: (None, xp.length(w)),
    shape=shapes.scalar,
    symbolic=True,
)


def _ordered(name: str, tails: Formula, error: Formula) -> Distribution:
    """The class, from 1, in which the location plus an error falls."""

    def classify(xp: Any, latent: Array, cuts: Array) -> Array:
        return 1 + xp.total((cuts < xp.spread(latent)).astype(cuts.dtype))

    def log_density(xp: Any, x: Array, m: Array, cuts: Array) -> Array:
        first, last = x < 2, x > xp.length(cuts)
        low, high = tails(xp, xp.pick(cuts, x - 1) - m), tails(xp, xp.pick(cuts, x) - m)
        return xp.where(first, high[0], xp.where(last, low[1], log_between(xp, low, high)))

    return Distribution(
        name,
        (Parameter("location"), Parameter("cut points", rank=1)),
        log_density=log_density,
        draw=lambda xp, noise, m, cuts: classify(xp, m + error(xp, noise, m.shape), cuts),
        start=lambda xp, m, cuts: shapes.around(xp, classify(xp, m, cuts), xp.ones_like(m)),
        values=_CATEGORY,
        bounds=lambda xp, m, cuts: (None, xp.length(cuts) + 1),
        shape=shapes.scalar,
        conditions=(Condition(lambda xp, m, cuts: shapes.increasing(xp, cuts), "increasing cut points"),),
    )


RECORDS = (
    BERNOULLI,
    BINOMIAL,
    POISSON,
    NEGATIVE_BINOMIAL,
    BETA_BINOMIAL,
    HYPERGEOMETRIC,
    CATEGORICAL,
    _ordered("dordered.logit", logistic_tails, lambda xp, noise, shape: xp.special.logit(noise.uniform(shape))),
    _ordered("dordered.probit", normal_tails, lambda xp, noise, shape: noise.normal(shape)),
)
