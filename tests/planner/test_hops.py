"""Effects whose likelihood has several hills get hops, wherever the chains start."""

import numpy as np
import pytest
from moments import assert_mean, draws
from scipy.special import expit

import jaxgibbs as jg

NORMAL = "u[i] ~ dnorm(m, 1)"


def hops(prior, row, scale=1.0):
    code = f"model {{ m ~ dnorm(0, 1); t ~ dgamma(1, 1); for (i in 1:12) {{ {prior}; {row} }} }}"
    return any(update.name == "hop" for update in jg.Model(code, {"y": scale * np.arange(1, 13)}).plan().updates)


@pytest.mark.parametrize(
    "parts",
    [
        (NORMAL, "y[i] ~ dnorm(u[i]^2, t)"),
        (NORMAL, "y[i] ~ dnorm(u[i]^2, t)", 1e-4),
        (NORMAL, "y[i] ~ dnorm(u[i]^2, t)", 1e8),
        ("u[i] ~ dnorm(1, 1)", "y[i] ~ dpois(exp(m + abs(u[i])))"),
        (NORMAL, "y[i] ~ dnorm(20 * m - u[i]^2, 100)"),
        (NORMAL, "y[i] ~ dpois(exp(m - u[i]^2))", 10),
        (NORMAL, "y[i] ~ dnorm(cos(u[i]), t)", 0.05),
        ("u[i] ~ dbeta(t, 2)", "y[i] ~ dbin(2 * u[i] * (1 - u[i]), 40)"),
        ("u[i, 1:2] ~ dmnorm(c(m, m), inverse(S[i, , ])); S[i, 1, 1:2] <- c(2, 1); S[i, 2, 1:2] <- c(1, 2)",
         "y[i] ~ dnorm(sqrt(u[i, 1]^2 + u[i, 2]^2), t)"),
        (NORMAL, "v[i] ~ dnorm(u[i]^2, 100); y[i] ~ dnorm(v[i], t)"),
    ],
    ids=str,
)  # fmt: skip
def test_several_hills_are_found(parts):
    assert hops(*parts)


@pytest.mark.parametrize(
    "parts",
    [
        (NORMAL, "y[i] ~ dpois(exp(u[i]))"),
        (NORMAL, "y[i] ~ dnorm(u[i]^3, t)"),
        (NORMAL, "y[i] ~ dbin(0.2 + 0.7 * ilogit(u[i]), 14)"),
        (NORMAL, "y[i] ~ dnegbin(exp(u[i]) / (exp(u[i]) + t), exp(u[i]))"),
        ("u[i] ~ dgamma(t, t)", "y[i] ~ dweib(2, u[i] * exp(m))"),
    ],
    ids=str,
)
def test_one_hill_needs_no_hops(parts):
    assert not hops(*parts)


def test_one_chain_that_starts_with_one_sign_finds_the_other():
    """The data fix |u| at 1, so the posterior of the mean is known."""
    code = "model { m ~ dnorm(0.3, 25); for (i in 1:6) { u[i] ~ dnorm(m, 1); y[i] ~ dnorm(u[i]^2, 1e6) } }"
    model = jg.Model(code, {"y": np.ones(6)})
    fit = model.sample(8000, chains=1, seed=1, inits={"u": np.ones(6)}, progress=False, check_convergence=False)
    m = np.linspace(-1, 2, 601)
    weights = np.exp(-12.5 * (m - 0.3) ** 2 - 3 * m * m) * np.cosh(m) ** 6
    assert_mean(1.0 * (draws(fit, "u") > 0), np.average(expit(2 * m), weights=weights))
