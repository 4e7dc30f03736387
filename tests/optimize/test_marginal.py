"""The marginal MLE, against lme4's figures and against likelihoods that are written out."""

import importlib.util
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxgibbs as jg
from jaxgibbs import closed_form

_spec = importlib.util.spec_from_file_location("mixed_models", Path(__file__).parents[2] / "scripts/mixed_models.py")
mixed_models = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(mixed_models)

# From `scripts/benchmark_marginal.py --figures`. The modes and deviations are of the first three groups' intercepts.
LME4 = {
    "linear": {
        "b": [-0.3781583, 0.70934551],
        "se": [0.12598675, 0.092113352],
        "spread": [0.94247521, 0.65440791, 0.45396301, 0.75990286],
        "modes": [-1.0835627, -0.58490552, 0.38569735],
        "deviations": [0.2313248, 0.23378965, 0.23911199],
        "log_likelihood": -823.328505,
        "aic": 1658.657011,
    },
    "crossed": {
        "b": [-0.37750618, 0.41634332],
        "se": [0.16875383, 0.097197525],
        "spread": [0.72804442, 0.38244609],
        "modes": [-0.50530336, -0.084418331, 0.13808114],
        "deviations": [0.50835891, 0.49734769, 0.48595737],
        "log_likelihood": -385.385645,
        "aic": 778.771291,
    },
    "quadrature": {
        "b": [-0.58148056, 0.47301676],
        "se": [0.14012615, 0.098900029],
        "spread": [0.80286741],
        "modes": [-0.44416978, -0.84525904, 0.024166543],
        "deviations": [0.53554812, 0.5596352, 0.50694973],
        "log_likelihood": -374.869876,
        "aic": 755.739751,
    },
}
ONE_WAY = """model {
  for (i in 1:N) { mu[i] <- u[g[i]]; y[i] ~ dnorm(mu[i], 1 / s^2) }
  for (j in 1:7) { u[j] ~ dnorm(m, tau) }
  m ~ dnorm(0, 1.0E-6); s ~ dunif(0, 100); tau ~ dgamma(0.001, 0.001)
  between <- 1 / sqrt(tau)
}"""
GROUP, NOISE = np.repeat(np.arange(6), 5), np.random.RandomState(1).normal(size=(6, 5))
WITHIN = (NOISE - NOISE.mean(axis=1, keepdims=True)).ravel()
APART, ALIKE = (50 + WITHIN + width * np.linspace(-1, 1, 6)[GROUP] for width in (3, 0.1))


def one_way(y=APART):
    """The seventh group has no data."""
    return jg.Model(ONE_WAY, {"N": 30, "g": GROUP + 1, "y": y})


def assert_is_the_maximum(best, names, log_likelihood):
    found = np.hstack([best.values[name] for name in names])
    wanted = optimize.minimize(lambda p: -log_likelihood(*p), 1.01 * found, method="Nelder-Mead", tol=1e-7)
    assert best.status == "converged" and best.parameters == found.size
    assert_allclose([best.log_likelihood, *found], [-wanted.fun, *wanted.x], atol=1e-4)


@pytest.mark.parametrize(("name", "method"), [("linear", "exact"), ("crossed", "laplace"), ("quadrature",) * 2])
def test_it_equals_lme4(name, method):
    mixed = mixed_models.MODELS[name]
    best = jg.Model(mixed.code, mixed.data(mixed.simulate(mixed_models.SMALL))).optimize("marginal")
    assert (best.status, best.method, best.latent[0]) == ("converged", method, "u")
    modes, deviations = (own["u"].reshape(60, -1)[:3, 0] for own in (best.values, best.standard_errors))
    found = best.values | {"se": best.standard_errors["b"], "log_likelihood": best.log_likelihood, "aic": best.aic}
    found |= {"modes": modes - best.values["b"][0] * (name == "quadrature"), "deviations": deviations}
    for key, wanted in LME4[name].items():
        assert_allclose(found[key], wanted, atol=1e-4, err_msg=key)


def test_a_variance_of_zero_leaves_the_fit_without_effects():
    best = one_way(ALIKE).optimize("marginal")
    assert best.status == "singular" and best.converged and "tau" in best.message
    assert best.values["between"] == 0 and np.isnan(best.standard_errors["between"])
    assert_allclose([best.values["m"], best.values["s"]], [50, ALIKE.std()], rtol=1e-6)
    assert_allclose(best.standard_errors["m"], ALIKE.std() / np.sqrt(30), rtol=1e-3)
    assert_allclose(best.aic, 6 - 2 * stats.norm.logpdf(ALIKE, 50, ALIKE.std()).sum(), atol=1e-5)


def test_a_batch_has_each_data_sets_own_maximum():
    gapped = np.where((GROUP == 2) | (np.arange(30) == 0), np.nan, APART)
    many = one_way().optimize_batch({"y": [APART, ALIKE, gapped]}, "marginal")
    assert many.status.tolist() == ["converged", "singular", "converged"] and np.isnan(many.values["u"][2, 2])
    within = WITHIN @ WITHIN / 24  # a balanced design has a closed form
    assert_allclose(many.values["between"][0] ** 2, np.linspace(-3, 3, 6).var() - within / 5, rtol=1e-5)
    seen = ~np.isnan(gapped)
    m, s, between = (many.values[name][2] for name in ("m", "s", "between"))
    covariance = s**2 * np.eye(24) + between**2 * np.equal.outer(GROUP[seen], GROUP[seen])
    assert_allclose(many.log_likelihood[2], stats.multivariate_normal.logpdf(gapped[seen] - m, cov=covariance))


def test_predictions_use_the_modes_and_draw_the_groups_without_data():
    model, new = one_way(), {"N": 2, "g": [1, 7]}
    best = model.optimize("marginal")
    mu = model.predict(pickle.loads(pickle.dumps(best)), new, "mu", seed=1)["predictions"]["mu"].values[0]
    assert_allclose(mu[:, 0], best.values["u"][0])
    assert stats.kstest(mu[:, 1], stats.norm(best.values["m"], best.values["between"]).cdf).pvalue > 1e-3
    draws = best.normal_approximation(400, seed=1)["posterior"]
    assert_allclose(draws["m"].mean(), best.values["m"])
    assert_allclose(draws["m"].std(), best.standard_errors["m"], rtol=4 / np.sqrt(400))
    assert_allclose(draws["u"].values[0, :, 0].std(), best.standard_errors["u"][0], rtol=4 / np.sqrt(800))


def test_site_effects_beside_summed_states():
    code = """model {
      for (i in 1:80) { z[i] ~ dbern(psi); e[i] ~ dnorm(0, 1); k[i] ~ dbin(z[i] * ilogit(m + s * e[i]), 8) }
      psi ~ dbeta(1, 1); m ~ dnorm(0, 0.1); s ~ dunif(0, 5)
    }"""
    rng, grid = np.random.RandomState(3), np.linspace(-8, 8, 161)
    k = rng.binomial(8, special.expit(0.5 + rng.normal(size=80)) * (rng.uniform(size=80) < 0.6))

    def log_likelihood(psi, m, s):
        seen = stats.binom.pmf(np.arange(9)[:, None], 8, special.expit(m + s * grid)) @ stats.norm.pdf(grid) / 10
        return np.log(psi * seen[k] + (1 - psi) * (k == 0)).sum()

    best = jg.Model(code, {"k": k}).optimize("marginal", latent="e", inits={"s": 1})
    assert (best.latent, best.method) == (("e", "z"), "quadrature")
    assert_is_the_maximum(best, ["psi", "m", "s"], log_likelihood)


def test_unbounded_counts_are_summed_out_and_drawn_for_predictions():
    code = "model { for (i in 1:6) { N[i] ~ dpois(rate); k[i] ~ dbin(0.1, N[i]) } rate ~ dgamma(1, 1) }"
    k = np.array([3, 5, 4, 6, 2, 4])  # the first ceiling cuts the counts short
    best = jg.Model(code, {"k": k}).optimize("marginal", inits={"rate": 30})
    assert_allclose([best.values["rate"], best.log_likelihood], [40, stats.poisson.logpmf(k, 4).sum()], rtol=1e-6)
    unseen = best.as_fit(seed=1)["posterior"]["N"].values - k
    assert abs(unseen.mean() - 36) < 4 * np.sqrt(36 / unseen.size)


def test_bounded_effects_keep_the_constants_of_their_density():
    code = """model {
      for (i in 1:30) { k[i] ~ dbin(p[i] / 5, 15); p[i] ~ dunif(0, 5) }
      for (i in 1:30) { n[i] ~ dpois(rate[i]); rate[i] ~ dgamma(a, b) }
      a ~ dexp(1); b ~ dexp(1)
    }"""
    n = np.random.RandomState(1).negative_binomial(3, 0.3, 30)
    best = jg.Model(code, {"n": n, "k": np.arange(30) % 16}).optimize("marginal", latent="p")
    assert_is_the_maximum(best, "ab", lambda a, b: stats.nbinom.logpmf(n, a, b / (1 + b)).sum() - 30 * np.log(16))


def test_the_mle_integrates_over_missing_covariates():
    code = """model {
      for (i in 1:30) { y[i] ~ dnorm(a + b * x[i], 1 / s^2); x[i] ~ dnorm(0, 1) }
      a ~ dnorm(0, 0.01); b ~ dnorm(0, 0.01); s ~ dunif(0, 10)
    }"""
    x = np.random.RandomState(2).normal(size=30)
    y, lost = 1 + 2 * x + WITHIN, np.arange(30) < 10

    def log_likelihood(a, b, s):
        responses = stats.norm.logpdf(y, a + b * x * ~lost, np.hypot(s, b * lost))
        return responses.sum() + stats.norm.logpdf(x[~lost]).sum()

    best = jg.Model(code, {"y": y, "x": np.where(lost, np.nan, x)}).optimize("mle")
    assert (best.latent, best.method) == (("x",), "exact")
    assert_is_the_maximum(best, "abs", log_likelihood)


@pytest.mark.parametrize(
    ("mean", "prior", "options", "words"),
    [
        ("u[j] + step(u[j])", "dnorm(0, t)", {}, r"cannot integrate out u\[1:3\]: the density of y ~ dnorm .* jumps"),
        ("u[j]", "ddexp(0, t)", {}, r"u\[1:3\]: the density of u ~ ddexp .* corner"),
        ("u[j]", "dunif(0, t)", {}, r"u\[1:3\]: it meets an edge"),
        ("exp(u[j] + u[1])", "dnorm(0, t)", {"quadrature": 5}, "one density reads several"),
        ("u[j]", "dnorm(0, t)", {"latent": "uu"}, "latent names uu"),
        ("u[j]", "dnorm(0, t)", {"quadrature": 0}, "from 1 to 255"),
    ],
)
def test_refusals_name_the_node_and_the_reason(mean, prior, options, words):
    code = f"model {{ for (j in 1:3) {{ y[j] ~ dnorm({mean}, 1); u[j] ~ {prior} }} t ~ dexp(1) }}"
    with pytest.raises(jg.ModelError, match=words):
        jg.Model(code, {"y": [1, 2, 3]}).optimize("marginal", **options)


def test_least_squares_and_ridge_predict():
    x, y, new = NOISE.ravel(), APART, np.array([-1.0, 3.0])
    line, spread = stats.linregress(x, y), np.sum((x - x.mean()) ** 2)
    fit, mean = closed_form.ols(x, y), line.intercept + line.slope * new
    for noise in (True, False):
        half = stats.t.ppf(0.95, 28) * line.stderr * np.sqrt(spread * (noise + 1 / 30) + (new - x.mean()) ** 2)
        assert_allclose(fit.predict(new, noise=noise).interval(0.9), [mean - half, mean + half])
    ridge = pickle.loads(pickle.dumps(closed_form.ridge(x, y, 4)))
    assert_allclose(ridge.predict(new).mean, closed_form.bayesian_ridge(x, y, phi=8, tau=2).predict(new).mean)
    assert type(ridge + 1) is np.ndarray
    with pytest.raises(jg.ModelError, match="no interval"):
        ridge.predict(new).interval()
