"""The marginal likelihood against closed forms. The fits hold exact draws, so only the estimator is tested."""

import math

import numpy as np
import pytest
from scipy import integrate, special, stats

import jaxgibbs as jg
from jaxgibbs.numerics.bridge import NormalProposal, bridge
from jaxgibbs.predict.evidence import _effective_draws
from jaxgibbs.results.fit import make_fit

pytestmark = pytest.mark.filterwarnings("error::jaxgibbs.errors.ModelWarning")

COUNT = 4000


def fit_of(**draws):
    return make_fit({f"posterior/{name}": x.reshape(4, -1, *x.shape[1:]) for name, x in draws.items()}, {})


def check(model, fit, exact, most=0.02):
    found = model.marginal_likelihood(fit)
    assert found.mcse < most and abs(found.log - exact) < 4 * found.mcse
    return found


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def test_bayesian_ridge(rng):
    x, y = rng.normal(size=(30, 3)), rng.normal(size=30)
    code = "model { for (i in 1:30) { y[i] ~ dnorm(inprod(x[i, ], b), 2) }; for (j in 1:3) { b[j] ~ dnorm(0, 0.5) } }"
    posterior = jg.closed_form.bayesian_ridge(x, y, phi=0.5, tau=2, intercept=False)
    fit = fit_of(b=rng.multivariate_normal(posterior.mean, posterior.covariance, COUNT))
    exact = stats.multivariate_normal(cov=x @ x.T / 0.5 + np.eye(30) / 2).logpdf(y)
    model = jg.Model(code, {"x": x, "y": y})
    check(model, fit, exact)
    with pytest.raises(jg.ModelError, match="chains disagree"):
        model.marginal_likelihood(fit_of(b=np.sort(fit["posterior"]["b"].values.reshape(-1, 3), axis=0)))
    with pytest.raises(jg.ModelError, match="Sample again with b in monitor"):
        model.marginal_likelihood(fit_of(other=np.zeros(COUNT)))


def test_every_support_keeps_its_constants(rng):
    """Independent parts: a beta-binomial, a truncated and a uniform prior, a simplex, a Wishart and a random walk."""
    code = """model {
      r ~ dbin(p, 20); p ~ dbeta(2, 3)
      a ~ dnorm(m, 1); m ~ dnorm(0, 1) T(0, )
      c ~ dnorm(w, 1); w ~ dunif(0, 5)
      k ~ dmulti(q, 9); q ~ ddirch(alpha)
      v ~ dmnorm(zero, P); P ~ dwish(R, 4)
      d ~ dnorm(s[2] - s[1], 1); s ~ drw1(1, 1:3)
    }"""
    k, v = np.array([2, 3, 4]), np.array([0.5, -1])
    data = {"r": 7, "a": 1, "c": 1, "k": k, "alpha": [1, 2, 3], "v": v, "zero": [0, 0], "R": np.eye(2), "d": 1}
    half = math.sqrt(0.5)
    walk = np.cumsum([np.zeros(COUNT), rng.normal(0.5, half, COUNT), rng.normal(size=COUNT)], axis=0).T
    fit = fit_of(
        p=rng.beta(9, 16, COUNT),
        m=stats.truncnorm.rvs(-0.5 / half, np.inf, 0.5, half, COUNT, random_state=rng),
        w=stats.truncnorm.rvs(-1, 4, 1, 1, COUNT, random_state=rng),
        q=rng.dirichlet(k + np.arange(1, 4), COUNT),
        P=stats.wishart.rvs(5, np.linalg.inv(np.eye(2) + np.outer(v, v)), COUNT, rng),
        s=walk - walk.mean(axis=1, keepdims=True),
    )
    exact = stats.betabinom.logpmf(7, 20, 2, 3) + 2 * stats.norm.logpdf(1, 0, math.sqrt(2))
    exact += math.log(2 * stats.norm.cdf(0.5 / half)) + math.log((stats.norm.cdf(4) - stats.norm.cdf(-1)) / 5)
    exact += stats.dirichlet_multinomial.logpmf(k, [1, 2, 3], 9) + stats.multivariate_t(None, np.eye(2) / 3, 3).logpdf(
        v
    )
    check(jg.Model(code, data), fit, exact)


@pytest.mark.parametrize(
    "prior",
    [
        "for (j in 1:3) { u[j] ~ dnorm(0, 1) }; b <- sort(u)",
        "for (j in 1:3) { b[j] ~ dnorm(0, 1) }; one ~ dbern(step(b[2] - b[1]) * step(b[3] - b[2]))",
        "b[1] ~ dnorm(0, 1) I(, b[2]); b[2] ~ dnorm(0, 1) I(b[1], b[3]); b[3] ~ dnorm(0, 1) I(b[2], )",
    ],
)
def test_an_ordered_prior_is_normalised(prior, rng):
    y = np.array([-1.0, 0, 2])
    free = rng.normal(y * 0.8, math.sqrt(0.2), (3 * COUNT, 3))
    ordered = free[(np.diff(free) > 0).all(axis=1)][:COUNT]
    steps = stats.multivariate_normal(-np.diff(y * 0.8), [[0.4, -0.2], [-0.2, 0.4]]).cdf([0, 0])
    exact = stats.norm.logpdf(y, 0, math.sqrt(1.25)).sum() + math.log(6 * steps)
    data = {"y": y} | ({"one": 1} if "one" in prior else {})
    model = jg.Model(f"model {{ for (j in 1:3) {{ y[j] ~ dnorm(b[j], 4) }}; {prior} }}", data)
    found = check(model, fit_of(b=ordered, u=ordered[:, [2, 0, 1]]), exact)
    assert found.constraints == (("one",) if "one" in prior else ())


def test_states_are_summed_and_censored_values_integrated(rng):
    code = """model {
      for (i in 1:3) { z[i] ~ dbern(p); y[i] ~ dbern(0.2 + 0.6 * z[i]) }
      t ~ dexp(p); over ~ dinterval(t, 2); p ~ dbeta(1, 1)
    }"""

    def likelihood(p):
        return (0.2 + 0.6 * p) ** 2 * (0.8 - 0.6 * p) * np.exp(-2 * p)

    tried = rng.uniform(size=20 * COUNT)
    fit = fit_of(p=tried[rng.uniform(0, 0.06, tried.size) < likelihood(tried)][:COUNT])
    check(jg.Model(code, {"y": [1, 1, 0], "over": 1}), fit, math.log(integrate.quad(likelihood, 0, 1)[0]))


@pytest.mark.parametrize(
    ("prior", "reason"),
    [
        ("m ~ dflat()", "m has the improper prior dflat"),
        ("m ~ dpois(3)", "m is discrete and cannot be summed out"),
        ("m ~ dnorm(a, 1) I(0, ); a ~ dnorm(0, 1)", "m has bounds in I"),
    ],
)
def test_refusals_name_the_node(prior, reason):
    with pytest.raises(jg.ModelError, match=reason):
        jg.Model(f"model {{ y ~ dnorm(m, 1); {prior} }}", {"y": 1}).marginal_likelihood(fit_of(m=np.ones(8)))


def test_the_error_is_honest_for_correlated_draws_of_a_skewed_density(rng):
    def log_density(x):
        return np.sum(2 * x - np.exp(x), axis=1)  # logs of gamma(2, 1) values, so the integral is 1

    scores = []
    for _ in range(60):
        noise = rng.normal(size=(4, 400, 6))
        for t in range(1, 400):
            noise[:, t] = 0.8 * noise[:, t - 1] + 0.6 * noise[:, t]
        table = np.linspace(-6, 6, 2000)
        draws = np.interp(noise, table, np.log(special.gammaincinv(2, special.ndtr(table))))
        proposal = NormalProposal(draws[:, :200])
        x = np.vstack([draws[:, 200:].reshape(-1, 6), proposal.draw(rng, 800)])
        ratios = proposal.log_ratios(x, log_density(x), log_density(2 * proposal.mean - x))
        log, error = bridge(ratios[:800].reshape(4, 200), ratios[800:], _effective_draws)
        scores.append(log / error)
    assert abs(np.mean(scores)) < 4 / math.sqrt(60) and abs(np.std(scores) - 1) < 4 / math.sqrt(120)
