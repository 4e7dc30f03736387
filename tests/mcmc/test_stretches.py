"""A preconditioner of many coordinates finds the ridges among a few of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.mcmc import metric


@pytest.mark.parametrize("xp", [np, jnp])
def test_six_collinear_coordinates_among_thousands_are_whitened(xp):
    rng, size, tied = np.random.default_rng(0), 3000, np.arange(6) * 400
    root = np.linalg.qr(rng.normal(size=(6, 6)))[0] * [3, 3, 1, 1, 0.3, 0.3]
    white = rng.normal(size=(1, 4, 64, size))
    draws, slopes = white.copy(), -white
    draws[..., tied], slopes[..., tied] = white[..., tied] @ root.T, -white[..., tied] @ np.linalg.inv(root)
    old = metric.Metric(*(x[None] for x in metric.Metric.identity(size)))
    with precision_scope("float64"):
        learn = jax.jit(metric.learn, static_argnums=0) if xp is jnp else metric.learn
        learned = metric.Metric(*(np.asarray(x[0]) for x in learn(xp, old, draws, slopes, np.arange(64), 64)))
    covariance = np.stack([learned.velocity(1.0 * (np.arange(size) == k))[tied] for k in tied])
    np.testing.assert_allclose(np.linalg.eigvals(np.linalg.solve(covariance, root @ root.T)), 1, atol=0.05)
