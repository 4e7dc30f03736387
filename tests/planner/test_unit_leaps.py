"""Each subject leaps between its own modes, and warm-up brings that in where chains stay apart."""

import numpy as np
from scipy.special import expit

import jaxgibbs as jg
from jaxgibbs.planner.policy import leaps


def test_default_settings_give_each_subject_both_of_its_signs(monkeypatch):
    """The data fix |u| at 1, so the posterior of the mean is known. No chain starts with u[1] below 0."""
    monkeypatch.setattr(leaps, "MOST_HOPPING_COLOURS", 0)  # as where no scan can find the modes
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
