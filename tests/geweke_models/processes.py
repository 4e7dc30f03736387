"""Gaussian processes that are integrated out."""

import numpy as np

from geweke_models.tools import model, planted, wrap
from jaxgibbs.analysis import covariance_integral
from jaxgibbs.library import matrices


@model(
    """r ~ dunif(0.3, 2); s ~ dunif(0.3, 1.5); a ~ dnorm(0, 1)
    for (i in 1:7) { for (j in 1:7) { C[i, j] <- exp(-r * abs(i - j)) } }
    u[1:7] ~ dmnorm(rep(0, 7), inverse(C))
    for (i in 1:7) { y[i] ~ dnorm(a + s * u[site[i]], 4) }""",
    ["integrated out", "by their covariance matrix"],
)
def latent_process(rng, n):
    """One site is seen twice, and one not at all."""
    r, s, a = rng.uniform(0.3, 2, (n, 1)), rng.uniform(0.3, 1.5, (n, 1)), rng.normal(size=(n, 1))
    site, u = np.array([1, 2, 2, 4, 5, 6, 7]), rng.normal(size=(n, 7))
    for i in range(1, 7):
        u[:, i] = np.exp(-r[:, 0]) * u[:, i - 1] + np.sqrt(1 - np.exp(-2 * r[:, 0])) * u[:, i]
    return {"site": site}, {"r": r, "s": s, "a": a, "u": u}, {"y": rng.normal(a + s * u[:, site - 1], 0.5)}


planted(
    "a process integrated out without its determinant",
    "latent_process",
    None,
    wrap(matrices, "log_determinant", lambda f, *a: 0 * f(*a)),
)
planted(
    "a trend held at its mean",
    "latent_process",
    "by their covariance matrix",
    wrap(covariance_integral._Process, "coefficients", lambda f, own, normal: f(own, 0 * normal)),
)
