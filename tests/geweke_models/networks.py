"""Random effects with one unknown scale, which the gradient block whitens by a spectrum."""

import math

import numpy as np
from scipy.special import expit

from geweke_models.tools import awkward, model, planted, wrap
from jaxgibbs.analysis.spectral import SpectralFactor, Spectrum


@awkward.register
def _(own: Spectrum, rng):
    size = math.isqrt(own.turn.size)
    turn = np.linalg.qr(rng.normal(size=(size, size)))[0]
    vectors = (np.eye(size) + rng.uniform(-0.15, 0.15, (size, size))) @ turn
    return Spectrum(vectors.ravel(), np.linalg.inv(vectors).ravel(), turn.ravel(), *rng.uniform(0.5, 1.5, (2, size)))


@model(
    """s ~ dunif(0.4, 2); for (k in 1:2) { d[k] ~ dnorm(0, 1) }
    for (i in 1:2) {
      u[i, 1] ~ dnorm(d[1], pow(s, -2)); u[i, 2] ~ dnorm(d[2] + (u[i, 1] - d[1]) / 2, pow(s, -2) * 4 / 3)
      for (k in 1:2) { y[i, k] ~ dbin(ilogit(u[i, k]), 4) }
    }""",
    ["with d, u rescaled"],
)
def network(rng, n):
    """Trials with three arms, whose two contrasts have the correlation 1/2."""
    s, d = rng.uniform(0.4, 2, (n, 1)), rng.normal(size=(n, 2))
    u = d[:, None] + s[..., None] * rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], (n, 2))
    return {}, {"s": s, "d": d, "u": u}, {"y": rng.binomial(4, expit(u))}


def _without_volume(build, factor, *arguments):
    build(factor, *arguments)
    factor.log_determinant *= 0


planted("a spectrum without its Jacobian", "network", "Hamiltonian", wrap(SpectralFactor, "__init__", _without_volume))
