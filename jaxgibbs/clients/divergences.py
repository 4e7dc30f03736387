"""Jeffreys's divergence J between two members of a family: the sum of both Kullback-Leibler divergences.

In an exponential family it is the difference of the natural parameters times that of the mean statistics.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import digamma, logit

from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.compiler.calls import DistributionCall
from jaxgibbs.library import truncation
from jaxgibbs.library.backend import JAX, NUMPY
from jaxgibbs.library.records import Distribution
from jaxgibbs.numerics.random_stream import RandomStream

_REPLICATES = 4  # for each chain and draw, where there is no formula

Parameters = Sequence[np.ndarray]


def _product(natural: tuple[np.ndarray, np.ndarray], means: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """It is 0 for equal members, even on an edge where their natural parameters are infinite."""
    return NUMPY.times(natural[0] - natural[1], means[0] - means[1])


def _normal(a: Parameters, b: Parameters) -> np.ndarray:
    (m, s), (n, t) = a, b
    return 0.5 * ((m - n) ** 2 * (s + t) + (s - t) ** 2 / (s * t))


def _multinormal(a: Parameters, b: Parameters) -> np.ndarray:
    (m, s), (n, t) = a, b
    spreads = NUMPY.inner(s - t, np.linalg.inv(t) - np.linalg.inv(s))
    return 0.5 * (NUMPY.quadratic(s + t, m - n) + spreads)


def _bernoulli(a: Parameters, b: Parameters) -> np.ndarray:
    p, q = NUMPY.unrounded(a[0], 1), NUMPY.unrounded(b[0], 1)
    return _product((logit(p), logit(q)), (p, q))


def _poisson(a: Parameters, b: Parameters) -> np.ndarray:
    return _product((np.log(a[0]), np.log(b[0])), (a[0], b[0]))


def _categorical(a: Parameters, b: Parameters) -> np.ndarray:
    p, q = (NUMPY.unrounded(own[0]) / own[0].sum(axis=-1, keepdims=True) for own in (a, b))
    return _poisson([p], [q]).sum(axis=-1)


def _gamma(a: Parameters, b: Parameters) -> np.ndarray:
    (j, r), (k, s) = a, b
    return (j - k) * (digamma(j) - digamma(k) - np.log(r / s)) - (r - s) * (j / r - k / s)


_FORMULAS: dict[str, Callable[[Parameters, Parameters], np.ndarray]] = {
    "dnorm": _normal,
    "dlnorm": _normal,
    "dmnorm": _multinormal,
    "dbern": _bernoulli,
    "dbin": lambda a, b: NUMPY.times(a[1], _bernoulli(a, b)),
    "dpois": _poisson,
    "dcat": _categorical,
    "dmulti": lambda a, b: NUMPY.times(a[1], _categorical(a, b)),
    "dexp": lambda a, b: (a[0] - b[0]) ** 2 / (a[0] * b[0]),
    "dgamma": _gamma,
}


def between_chains(law: DistributionCall, values: Parameters, seed: Sequence[int]) -> np.ndarray:
    """J with the axes (pair, draw, row), for the pairs of chains in the order of `np.triu_indices`.

    `values` are those of `law.values`, with the axes (chain, draw, row, *shape). The support must not vary.
    """
    first, second = np.triu_indices(len(values[0]), 1)
    if law.distribution.name in _FORMULAS and not (law.lower or law.upper):
        with np.errstate(all="ignore"):
            return _FORMULAS[law.distribution.name]([x[first] for x in values], [x[second] for x in values])
    count = len(law.parameters)
    lower, upper = values[count] if law.lower else None, values[-1] if law.upper else None
    if lower is not None and law.distribution.values.whole:
        lower = np.ceil(lower) - 1  # as an interval that leaves out its lower end
    words = np.random.SeedSequence(seed).generate_state(2)
    with precision_scope("float64"):
        return np.asarray(_simulated(law.distribution, words, lower, upper, values[:count]))


@functools.partial(jax.jit, static_argnums=0)
def _simulated(
    record: Distribution, words: jax.Array, lower: jax.Array | None, upper: jax.Array | None, values: list[jax.Array]
) -> jax.Array:
    """An unbiased estimate: r(x) - r(y), with r the log ratio of the densities and x and y drawn from each.

    Constants such as a truncation's mass cancel. All chains draw with the same noise, which cancels most of the error.
    """
    first, second = np.triu_indices(len(values[0]), 1)

    def replicate(k: jax.Array, total: jax.Array) -> jax.Array:
        def draw(lower: jax.Array | None, upper: jax.Array | None, own: list[jax.Array]) -> jax.Array:
            noise = RandomStream.from_words(words).at(k)
            if lower is None and upper is None:
                return record.draw(JAX, noise, *own)  # type: ignore[misc]
            return truncation.draw_between(JAX, noise, record, lower, upper, *own)

        x = jax.vmap(draw)(lower, upper, values)
        table = jax.vmap(lambda own: record.log_density(JAX, own, *values))(x)  # (drawn in, scored in, draw, row)
        return total + table[first, first] - table[first, second] + table[second, second] - table[second, first]

    return jax.lax.fori_loop(0, _REPLICATES, replicate, jnp.zeros((first.size, *values[0].shape[1:3]))) / _REPLICATES
