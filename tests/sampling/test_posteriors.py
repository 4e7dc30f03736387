"""Whole runs, from starts through warm-up, against closed forms and against JAGS."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from moments import LIMIT, assert_mean, assert_moments, by_quadrature, draws, mean_and_error

import jaxgibbs as jg

CASES = sorted(path.parent for path in (Path(__file__).parents[1] / "cases").glob("*/reference.json"))


def sample(code, data, plain=False):
    model = jg.Model(f"model {{ {code} }}", data, plain=plain)
    return model.sample(draws=3000, warmup=500, seed=1, progress=False, check_convergence=False)


@pytest.mark.parametrize("plain", [False, True])
def test_regression_with_a_normal_gamma_prior(plain):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12, 2))
    y = x @ [1, -2] + rng.normal(size=12)
    code = """tau ~ dgamma(2, 1); for (j in 1:2) { b[j] ~ dnorm(0, tau / 2) }
        for (i in 1:12) { y[i] ~ dnorm(inprod(x[i, ], b), tau) }"""
    fit = sample(code, {"x": x, "y": y}, plain)
    covariance = np.linalg.inv(x.T @ x + np.eye(2) / 2)
    mean = covariance @ x.T @ y
    shape, rate = 2 + 6, 1 + (y @ y - mean @ x.T @ y) / 2
    assert_moments(draws(fit, "tau"), shape / rate, shape**0.5 / rate)
    assert_moments(draws(fit, "b"), mean, np.sqrt(np.diag(covariance) * rate / (shape - 1)))


def test_eight_schools():
    y, s = np.array([28, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18])
    code = """m ~ dnorm(0, 0.01); sd ~ dunif(0, 20)
        for (j in 1:8) { u[j] ~ dnorm(m, pow(sd, -2)); y[j] ~ dnorm(u[j], pow(s[j], -2)) }"""
    fit = sample(code, {"y": y, "s": s})
    exact = by_quadrature(
        lambda m, sd: scipy.stats.norm.logpdf(y, m[..., None], np.hypot(sd[..., None], s)).sum(-1) - m**2 / 200,
        np.linspace(-30, 40, 141),
        np.arange(0.05, 20, 0.1),
    )
    for name, moments in zip(("m", "sd"), exact, strict=True):
        assert_moments(draws(fit, name), *moments)


def test_an_unbounded_count_is_not_cut_off():
    """The unseen part of a thinned Poisson count is Poisson, and here spreads over many blocks of counts."""
    fit = sample("p ~ dbeta(2, 8); N ~ dpois(400); y ~ dbin(p, min(N, 9999))", {"y": 70})
    ((mean, sd),) = by_quadrature(lambda p: 71 * np.log(p) + 7 * np.log1p(-p) - 400 * p, np.arange(5e-4, 1, 1e-3))
    assert_moments(draws(fit, "p"), mean, sd)
    assert_moments(draws(fit, "N"), 70 + 400 * (1 - mean), np.sqrt(400 * (1 - mean) + (400 * sd) ** 2))


def test_censored_lifetimes_and_their_imputation():
    data = {"t": [0.5, 1.2, None, 0.1, None], "late": [0, 0, 1, 0, 1]}
    fit = sample("r ~ dgamma(3, 1); for (i in 1:5) { t[i] ~ dexp(r); late[i] ~ dinterval(t[i], 2) }", data)
    shape, rate = 3 + 3, 1 + 1.8 + 2 * 2
    assert_moments(draws(fit, "r"), shape / rate, shape**0.5 / rate)
    assert_mean(draws(fit, "t")[..., [2, 4]], 2 + rate / (shape - 1))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_case_agrees_with_jags_without_initial_values(case):
    monitor, reference = (
        json.loads((case / f"{name}.json").read_text())[key]
        for name, key in (("case", "monitor"), ("reference", "nodes"))
    )
    model = jg.Model.from_file(case / "model.bug", case / "data.json")
    fit = model.sample(draws=3000, seed=1, monitor=monitor, progress=False, check_convergence=False)
    for node, expected in reference.items():
        name, _, subscripts = node.rstrip("]").partition("[")
        x = draws(fit, name)[(..., *(int(k) - 1 for k in subscripts.split(",") if k))].reshape(4, -1)
        if not expected["sd"]:
            np.testing.assert_allclose(x, expected["mean"], rtol=1e-6, err_msg=node)
            continue
        if not expected.get("heavy_tail"):
            mean, error = mean_and_error(x)
            assert error < 0.15 * expected["sd"], node
            assert abs(mean - expected["mean"]) < LIMIT * np.hypot(error, expected["mcse"]), node
        for threshold, share, noise in expected["below"]:
            mean, error = mean_and_error(x < threshold)
            least = np.sqrt(share * (1 - share) / x.size)  # a rare event may not show in the batches
            assert abs(mean - share) <= LIMIT * np.hypot(max(error, least), noise), (node, threshold)
