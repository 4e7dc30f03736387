"""RandomStream has the stated laws, and its streams are independent, with and without 64-bit integers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxgibbs.numerics.random_stream import RandomStream

COUNT = 50_000
WORDS = np.array([0, 1], np.uint32)


@pytest.fixture(params=[True, False], ids=["float64", "float32"], autouse=True)
def precision(request):
    with jax.enable_x64(request.param):
        yield


def compiled(function):
    options = {"xla_backend_optimization_level": 1}
    return jax.jit(lambda words: jnp.stack(function(RandomStream.from_words(words))), compiler_options=options)


def independent(a, b):
    """Whether pairs fill the unit square evenly, at level 1e-6."""
    cells = np.histogram2d(a, b, 12, [(0, 1), (0, 1)])[0]
    return stats.chisquare(cells.ravel()).pvalue > 1e-6


def test_laws():
    run = compiled(lambda noise: [draw((4 * COUNT,)) for draw in (noise.uniform, noise.normal, noise.exponential)])
    u, z, e = np.asarray(run(WORDS), float)
    assert u.min() > 0 and u.max() < 1
    assert all(stats.kstest(x, law).pvalue > 1e-4 for x, law in ((u, "uniform"), (z, "norm"), (e, "expon")))
    assert stats.binomtest(int((np.abs(z) > 3).sum()), len(z), 2 * stats.norm.sf(3)).pvalue > 1e-4
    assert independent(u[::2], u[1::2]) and independent(u, stats.norm.cdf(z))
    assert not independent(u, 1 - u)


def test_calls_and_streams_are_independent():
    def streams(noise):
        first = noise.uniform((COUNT,))
        child = noise.split()
        others = [noise.split(), noise.at(0), noise.at(1), child.at(0), child.split(), child, noise]
        return [first, *(stream.uniform((COUNT,)) for stream in others)]

    run = compiled(streams)
    u = np.asarray(run(WORDS))
    np.testing.assert_array_equal(u, run(WORDS))
    neighbours = [np.asarray(run(np.array(words, np.uint32)))[0] for words in ([0, 2], [1, 1])]
    for a, b in itertools.combinations([*u, *neighbours], 2):
        assert independent(a, b)
        assert len(np.intersect1d(a, b)) < COUNT / 50  # no shifted copy; float32 has chance collisions


def test_numbered_streams_are_independent():
    def first_draws(noise):
        def of(i):
            return [stream.uniform() for stream in (noise.at(i), noise.at(i).at(0), noise.at(0).at(i))]

        return jax.vmap(of)(jnp.arange(1, COUNT + 1))

    u = np.asarray(compiled(first_draws)(WORDS))
    assert all(independent(row[::2], row[1::2]) for row in u)
    assert all(independent(a, b) for a, b in itertools.combinations(u, 2))
