"""The warp of a scale's coordinate."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.mcmc.warps import Warp


def test_a_warp_is_inverted_and_has_its_stated_slope_far_into_both_tails():
    x = np.array([-200, -20, -3, -1, -0.5, 0, 4, 200.0])[:, None] + np.zeros(4)
    warp = Warp(np.array([1, -0.5, 0.3, 0]), np.full(4, -1.0), np.array([0.2, 0.5, 3, 1]))
    warped = warp.backward(np, x)
    back, log_slope = warp.forward(np, warped)
    with jax.enable_x64(True):
        slope = jax.jit(jax.grad(lambda y: warp.forward(jnp, y)[0].sum()))(warped)
    np.testing.assert_allclose(back, x, atol=1e-9)
    np.testing.assert_allclose(slope, np.exp(log_slope), rtol=1e-9)
    np.testing.assert_allclose([warped[3], slope[3]], [x[3], np.ones(4)])
