"""Awkward data and priors give the right posterior, or a message that names the cause."""

import warnings

import numpy as np
import pytest
from moments import assert_mean, assert_moments, by_quadrature, draws, linear_posterior
from scipy import special

import jaxgibbs as jg

_rng = np.random.default_rng(0)
X, NOISE, CHANCE = _rng.normal(size=(40, 2)), _rng.normal(size=40), _rng.uniform(size=40)
REGRESSION = (
    "for (j in 1:2) {{ b[j] ~ dnorm(0, prior[j]) }}\n for (i in 1:40) {{ m[i] <- inprod(x[i, ], b); y[i] ~ {} }}"
)
LINEAR, LOGISTIC = REGRESSION.format("dnorm(m[i], 1)"), REGRESSION.format("dbern(ilogit(m[i]))")


def sample(code, data, **settings):
    model = jg.Model(f"model {{ {code} }}", data)
    return model.sample(**{"draws": 3000, "seed": 1, "progress": False, "check_convergence": False} | settings)


def complaint(code, data):
    """The error or the warnings of a run with the default settings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            sample(code, data, draws=1000, check_convergence=True)
        except jg.ModelError as error:
            return str(error)
    return "\n".join(str(warning.message) for warning in caught if warning.category is jg.ConvergenceWarning)


def logistic_posterior(x, y, precision, *axes):
    def log_density(*b):
        m = np.stack(b, axis=-1) @ x.T
        return np.sum(y * m - np.logaddexp(m, 0), axis=-1) - precision * (b[0] ** 2 + b[1] ** 2) / 2

    return np.transpose(by_quadrature(log_density, *axes))


def test_linear_regression_on_covariates_of_order_1e6_and_1e_minus_6():
    x, y, prior = X * [1e6, 1e-6], X @ [1, -1] + NOISE, [1e-6, 1e-14]
    assert_moments(draws(sample(LINEAR, {"x": x, "y": y, "prior": prior}), "b"), *linear_posterior(x, y, prior))


def test_logistic_regression_on_covariates_of_order_1e6_and_1e_minus_6():
    y, scale = special.expit(X @ [1, -1]) > CHANCE, np.array([1e6, 1e-6])
    fit = sample(LOGISTIC, {"x": X * scale, "y": y, "prior": [1e-6, 1e-18]})
    assert_moments(draws(fit, "b") * scale, *logistic_posterior(X, y, 0, *[np.linspace(-6, 6, 121)] * 2))


def test_the_rounding_of_a_large_density_in_float32_does_not_freeze_the_chains():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    y = rng.poisson(600 * np.exp(0.3 * x))
    code = "for (i in 1:1000) { y[i] ~ dpois(exp(a + b * x[i])) }  a ~ dnorm(0, 0.01)  b ~ dnorm(0, 0.01)"
    b = draws(sample(code, {"x": x, "y": y}, draws=1000, precision="float32"), "b")
    information = np.sum(y * (x - np.average(x, weights=y)) ** 2)
    assert b.std() * np.sqrt(information) == pytest.approx(1, abs=0.1)  # five standard errors at an ESS of 1,250


@pytest.mark.parametrize("prior", ["dnorm(0, 1e-24)", "dunif(0, 1e10)"])
def test_a_response_near_1e9_with_a_spread_of_1(prior):
    fit = sample(
        f"m ~ {prior}; tau ~ dgamma(0.001, 0.001); for (i in 1:40) {{ y[i] ~ dnorm(m, tau) }}", {"y": 1e9 + NOISE}
    )
    shape, rate = 0.001 + 39 / 2, 0.001 + 40 * NOISE.var() / 2
    assert_moments(draws(fit, "m") - 1e9, NOISE.mean(), np.sqrt(rate / (shape - 1) / 40))
    assert_moments(draws(fit, "tau"), shape / rate, shape**0.5 / rate)


def test_group_effects_near_1e9():
    code = """m ~ dnorm(0, 1e-24); s ~ dunif(0, 5)
        for (j in 1:20) { u[j] ~ dnorm(m, pow(s, -2)); for (k in 1:2) { y[j, k] ~ dnorm(u[j], 1) } }"""
    y = NOISE.reshape(20, 2) + X[:20, :1]
    fit, means = sample(code, {"y": 1e9 + y}), y.mean(axis=1)
    ((mean, sd),) = by_quadrature(
        lambda s: -19 / 2 * np.log(s**2 + 0.5) - 10 * means.var() / (s**2 + 0.5), np.arange(0.005, 5, 0.01)
    )
    assert_moments(draws(fit, "s"), mean, sd)
    assert_moments(draws(fit, "m") - 1e9, means.mean(), np.sqrt((mean**2 + sd**2 + 0.5) / 20))


def test_exact_collinearity_leaves_one_direction_to_the_prior():
    x, y = X[:, :1] * [1, 3], X[:, 0] + NOISE
    b = draws(sample(LINEAR, {"x": x, "y": y, "prior": [1e-6, 1e-6]}), "b")
    assert_moments(b, *linear_posterior(x, y, 1e-6))
    assert_moments(b @ [1, 3], *linear_posterior(x[:, :1], y, 1e-7))


def test_exact_collinearity_in_a_logistic_regression():
    y = special.expit(X[:, 0]) > CHANCE
    b = draws(sample(LOGISTIC, {"x": X[:, :1] * [1, 1], "y": y, "prior": [1e-4, 1e-4]}), "b")
    mean, sd = logistic_posterior(X * [1, 0], y, 5e-5, np.linspace(-6, 6, 241), [0])
    assert_moments(b @ [1, 1], mean[0], sd[0])
    assert_moments(b @ [1, -1], 0, 2e4**0.5)


def test_collinearity_that_rounding_would_hide_is_named():
    assert "collinear" in complaint(LINEAR, {"x": X[:, :1] * [1e6, 3e6], "y": NOISE, "prior": [1e-6, 1e-6]})


def test_complete_separation_under_a_proper_prior():
    x, y = np.c_[np.ones(40), X[:, 0]], X[:, 0] > 0
    fit = sample(LOGISTIC, {"x": x, "y": y, "prior": [0.01, 0.01]})
    assert_moments(draws(fit, "b"), *logistic_posterior(x, y, 0.01, np.linspace(-15, 15, 151), np.linspace(0, 70, 141)))


def test_all_zero_counts_under_a_vague_gamma_prior():
    rate = draws(sample("r ~ dgamma(0.001, 0.001); for (i in 1:9) { y[i] ~ dpois(r) }", {"y": np.zeros(9)}), "r")
    assert np.all(rate > 0)
    for level in (1e-300, 1e-100, 1e-10):
        assert_mean(rate < level, special.gammainc(0.001, 9.001 * level))


def test_all_zero_counts_under_a_vague_prior_on_the_log():
    fit = sample("a ~ dnorm(0, 1e-3); for (i in 1:9) { y[i] ~ dpois(exp(a)) }", {"y": np.zeros(9)})
    (exact,) = by_quadrature(lambda a: -9 * np.exp(a) - a**2 / 2000, np.linspace(-250, 5, 5000))
    assert_moments(draws(fit, "a"), *exact)


def test_one_observation():
    fit = sample("m ~ dnorm(0, 1e-6); s ~ dunif(0, 10); y ~ dnorm(m, pow(s, -2))", {"y": 3})
    assert_moments(draws(fit, "s"), 5, 10 / 12**0.5)
    assert_moments(draws(fit, "m"), 3, 10 / 3**0.5)


def test_empty_groups_follow_their_prior():
    code = """m ~ dnorm(0, 1); for (j in 1:5) { u[j] ~ dnorm(m, 1) }
        for (i in 1:4) { y[i] ~ dnorm(u[g[i]], 1) }"""
    g, y = np.array([1, 1, 4, 4]), NOISE[:4] + 2
    prior = np.eye(5) + 1
    covariance = np.linalg.inv(np.linalg.inv(prior) + np.diag(np.bincount(g - 1, minlength=5)))
    mean = covariance @ np.bincount(g - 1, y, 5)
    assert_moments(draws(sample(code, {"g": g, "y": y}), "u"), mean, np.sqrt(np.diag(covariance)))


def test_dirichlet_weights_of_a_hundredth():
    fit = sample("p[1:4] ~ ddirch(rep(0.01, 4)); y[1:4] ~ dmulti(p, 5)", {"y": [3, 2, 0, 0]})
    p = draws(fit, "p")
    assert np.all(p > 0)
    assert_mean(p[..., 0], 3.01 / 5.04)
    for level in (1e-100, 1e-10):
        assert_mean(p[..., 2:] < level, special.betainc(0.01, 5.03, level))


def test_dirichlet_weights_of_a_hundredth_without_conjugacy():
    fit = sample("p[1:4] ~ ddirch(rep(0.01, 4)); y ~ dbin(p[1] + p[2], 5); k ~ dbin(p[1], 2)", {"y": 5, "k": 2})
    # Given y the sum is beta(7.02, 0.02), and independently the share of p[1] in it is beta(2.01, 0.01).
    p = draws(fit, "p")
    assert_mean(p[..., 2] + p[..., 3] < 1e-10, special.betainc(0.02, 7.02, 1e-10))
    assert_mean(p[..., 1] / (p[..., 0] + p[..., 1]) < 1e-10, special.betainc(0.01, 2.01, 1e-10))


def test_beta_draws_that_round_to_an_edge_do_not_bias_their_shapes():
    code = "a ~ dexp(1); b ~ dexp(1); for (i in 1:20) { p[i] ~ dbeta(a, b); y[i] ~ dbin(p[i], 10) }"
    fit, axis, beta = sample(code, {"y": np.repeat([0, 10], 10)}), np.arange(5e-4, 0.8, 1e-3), special.betaln
    exact = by_quadrature(lambda a, b: 10 * (beta(a, b + 10) + beta(a + 10, b) - 2 * beta(a, b)) - a - b, axis, axis)
    for name, (mean, _) in zip("ab", exact, strict=True):
        assert_mean(draws(fit, name), mean)


def test_a_dose_of_zero_under_a_power():
    dose = np.repeat([0, 0.5, 2, 4], 10)
    y = dose**2 / (dose**2 + 1) + NOISE / 5
    code = "h ~ dunif(0, 5); for (i in 1:40) { y[i] ~ dnorm(pow(d[i], h) / (pow(d[i], h) + 1), 25) }"
    (exact,) = by_quadrature(
        lambda h: -12.5 * np.sum((y - 1 + 1 / (dose ** h[:, None] + 1)) ** 2, axis=1), np.arange(0.005, 5, 0.01)
    )
    fit = sample(code, {"d": dose, "y": y})
    assert_moments(draws(fit, "h"), *exact)
    assert np.asarray(fit["sample_stats"]["n_steps"]).mean() < 20


@pytest.mark.parametrize(
    ("code", "data"),
    [
        ("a ~ dflat(); for (i in 1:40) { y[i] ~ dbern(ilogit(a * x[i])) }", {"x": X[:, 0], "y": X[:, 0] > 0}),
        ("a ~ dflat(); for (i in 1:9) { y[i] ~ dpois(exp(a)) }", {"y": np.zeros(9)}),
        ("a ~ dflat(); y ~ dnorm(step(a), 1)", {"y": 1}),
    ],
    ids=["separation", "zero counts", "sliced"],
)
def test_an_improper_posterior_is_named(code, data):
    assert "improper" in complaint(code, data)


def test_flat_priors_on_terms_that_the_data_cannot_tell_apart_are_named():
    message = complaint("a ~ dflat(); b ~ dflat(); for (i in 1:40) { y[i] ~ dnorm(a + b, 1) }", {"y": NOISE})
    assert "singular" in message
    assert "proper" in message


ORDERED = "a ~ dnorm(0, 0.01); b ~ dnorm(0, 0.01) T(a,); u ~ dnorm(a, 0.01); v ~ dnorm(b, {})"


def test_a_vague_bound_below_a_sharp_unknown():
    def log_density(a, b):
        inside = -0.01 * a**2 - 0.005 * b**2 - 500 * (b - 3) ** 2 - special.log_ndtr(-a / 10)
        return np.where(b > a, inside, -np.inf)

    exact = by_quadrature(log_density, np.linspace(-45, 3.3, 4001), np.linspace(2.8, 3.2, 101))
    fit = sample(ORDERED.format(1000), {"u": 0, "v": 3})
    assert_moments(draws(fit, "a"), *exact[0])
    assert jg.summary(fit)["ess_bulk"].min() > 1000


def test_initial_values_may_tie_with_a_moving_bound():
    fit = sample(ORDERED.format(0.01), {"u": 0, "v": 3}, inits={"a": 0, "b": 0})
    assert (draws(fit, "b") > draws(fit, "a")).all() and jg.summary(fit)["r_hat"].max() < 1.02
