"""Each subject leaps between its own modes, and warm-up brings that in where chains stay apart."""

import jax
import numpy as np
import pytest
from geweke import Experiment
from geweke_models.tools import no_jacobian
from scipy.special import expit

import jaxgibbs as jg
from jaxgibbs.mcmc.mixture import Mixture
from jaxgibbs.planner import trials


def subjects(rng, lanes):
    """The last subject has one unknown fewer, which leaves a spare cell."""
    m = rng.normal(size=(lanes, 1))
    u, s = rng.normal(m, size=(lanes, 3)), rng.lognormal(m, size=(lanes, 2))
    return {}, {"m": m, "u": u, "s": s}, {"y": rng.normal(u * u + np.c_[s, np.zeros(lanes)])}


def awkward_mixtures(parameters, rng):
    roots = np.tril(rng.uniform(0.3, 1, parameters.roots.shape))
    parts = rng.uniform(size=roots.shape[:2]), rng.normal(size=roots.shape[:3]), roots
    return jax.tree.map(lambda *units: np.stack(units), *map(Mixture.of, *parts))


@pytest.mark.parametrize("is_planted", [False, True])
def test_unit_leaps_keep_the_posterior_unless_an_error_is_planted(is_planted, monkeypatch):
    code = """model { m ~ dnorm(0, 1); for (i in 1:3) { u[i] ~ dnorm(m, 1) }
        for (i in 1:2) { s[i] ~ dlnorm(m, 1); y[i] ~ dnorm(u[i]^2 + s[i], 1) }  y[3] ~ dnorm(u[3]^2, 1) }"""
    if is_planted:
        no_jacobian("s")(monkeypatch)
    own = Experiment(code, subjects)
    own.plan = trials.with_runners_up(own.plan, ["u", "s"])
    outcome = own.run(only="have been, in 3 independent parts", tune=awkward_mixtures)
    assert min(outcome.moved.values()) > 0.2, outcome.moved
    assert (outcome.z > outcome.limit) == is_planted, outcome.worst


def test_default_settings_give_each_subject_both_of_its_signs():
    """The data fix |u| at 1, so the posterior of the mean is known. No chain starts with u[1] below 0."""
    code = """model { m ~ dnorm(0.3, 25)
        for (i in 1:6) { u[i] ~ dnorm(m, 1); y[i] ~ dnorm(u[i]^2, 400); positive[i] <- step(u[i]) } }"""
    model = jg.Model(code, {"y": np.ones(6)})
    inits = [{"u": np.r_[1, sign * (-1) ** np.arange(5)]} for sign in (1, -1, 1, -1)]
    fit = model.sample(seed=1, inits=inits, monitor=["m", "positive"], progress=False)
    assert "have been, in 6 independent parts" in str(model.plan(fit))
    m = np.linspace(-1, 2, 601)
    weights = np.exp(-12.5 * (m - 0.3) ** 2 - 3 * m * m) * np.cosh(m) ** 6
    table = jg.summary(fit, "positive")
    error = table["mean"] - np.average(expit(2 * m), weights=weights)
    assert (abs(error) < 4 * table["sd"] / table["ess_bulk"] ** 0.5).all() and table["ess_bulk"].min() > 400
