"""Censoring, empty data sets and later rounds in the optima of a batch."""

import numpy as np
import pytest
from scipy import optimize, stats

import jaxgibbs as jg
from jaxgibbs.initialize import dispersal
from jaxgibbs.library.backend import NUMPY
from jaxgibbs.library.discrete import POISSON
from jaxgibbs.library.truncation import log_mass
from jaxgibbs.numerics import special
from jaxgibbs.optimize import api as driver
from jaxgibbs.optimize import multistart

NA = np.nan


@pytest.mark.parametrize("law", ["dnorm(m, 1); z[i] ~ dbern(step(t[i] - 2))", "dnorm(m, 1); z[i] ~ dinterval(t[i], 2)"])
def test_a_censored_value_is_integrated_out_where_only_other_data_sets_read_it(law):
    code = f"model {{ for (i in 1:3) {{ t[i] ~ {law}; w[i] ~ dnorm(t[i], 1) }}; m ~ dflat() }}"
    t, z, w = [0.5, 1.5, NA], [0, 0, 1], np.array([[0, 1, 4], [0, 1, NA]])
    many = jg.Model(code, {"t": t, "z": z, "w": w[0]}).optimize_batch({"w": w})
    exact = optimize.minimize_scalar(lambda m: -stats.norm.logpdf(t[:2], m).sum() - stats.norm.logsf(2, m))
    assert many.values["m"][1] == pytest.approx(exact.x, abs=1e-5)


def test_censoring_that_cannot_be_integrated_is_refused_where_it_occurs():
    code = "model { for (i in 1:3) { z[i] ~ dinterval(t[i]^2 + sin(3 * t[i]), 2); t[i] ~ dnorm(m, 1) }; m ~ dflat() }"
    t = np.array([[0.1, NA, 0.3], [0.1, 0.2, 0.3], [0.1, 0.2, NA]])
    model = jg.Model(code, {"t": t[0], "z": [0, 1, 0]})
    for kind in ("map", "mle"):
        with pytest.raises(jg.ModelError, match=r"probability that z\[2\] holds cannot be computed exactly"):
            model.optimize(kind)
    many = model.optimize_batch({"t": t, "z": np.isnan(t) * 1.0})
    assert list(many.status) == ["invalid", "converged", "invalid"] and "z[3]" in many.message[2]
    assert many.values["m"][1] == pytest.approx(0.2)


@pytest.mark.parametrize("kind", ["map", "mle"])
def test_a_data_set_with_no_observation_has_no_optimum(kind):
    model = jg.Model("model { for (i in 1:2) { y[i] ~ dnorm(m, 1) }; m ~ dnorm(2, 1) }", {"y": [1, 3]})
    many = model.optimize_batch({"y": [[1, 3], [NA, NA], [2, NA]]}, kind)
    assert list(many.status) == ["converged", "invalid", "converged"] and "density to maximise" in many.message[1]
    assert many.values["m"] == pytest.approx([2, NA, 2], nan_ok=True)


def test_an_unbounded_count_is_refused_without_a_build_for_each_data_set(monkeypatch):
    builds, task = [], driver._Task
    monkeypatch.setattr(driver, "_Task", lambda *arguments: builds.append(1) or task(*arguments))
    code = "model { y ~ dbin(p, N); N ~ dpois(5) T(, most); p ~ dbeta(2, 2) }"
    many = jg.Model(code, {"y": 2, "most": 9}).optimize_batch({"most": [np.inf] * 6 + [9, 12]})
    assert list(many.status) == ["invalid"] * 6 + ["converged"] * 2 and len(builds) <= 3


def test_no_round_is_repeated_and_only_unsettled_data_sets_get_more(monkeypatch):
    rounds, search = [], multistart.Multistart.__call__

    def noting(self, found, turn):
        rounds.extend((dataset, turn) for dataset in found)
        return search(self, found, turn)

    monkeypatch.setattr(multistart.Multistart, "__call__", noting)
    monkeypatch.setattr(driver, "_MOST_LANES", 16)
    ys = np.array([-3, -3, 3, 3.1]) * [[0.01], [9], [0.01], [0.01], [9]]
    jg.Model("model { for (i in 1:4) { y[i] ~ dt(m, 1, 1) }; m ~ dflat() }", {"y": ys[0]}).optimize_batch({"y": ys})
    assert len(set(rounds)) == len(rounds) and {dataset for dataset, turn in rounds if turn} == {1, 4}


@pytest.mark.parametrize(("law", "dispersed"), [("dbern(ilogit(m))", False), ("dt(m, 1, 1)", True)])
def test_chains_are_dispersed_unless_the_density_is_log_concave(monkeypatch, law, dispersed):
    moves = []
    monkeypatch.setattr(dispersal.Dispersal, "_make", lambda *arguments: moves.append(arguments))
    compiled = jg.Model(f"model {{ for (i in 1:2) {{ y[i] ~ {law} }}; m ~ dnorm(0, 1) }}", {"y": [0, 1]})._compiled
    values, _ = compiled.starter([{latent: np.full(1, NA) for latent in compiled.joint.latents}] * 2, np.arange(1), 1)
    assert bool(moves) == dispersed and all(np.ptp(x) > 0 for x in values.values())


def test_an_open_end_needs_no_long_series_however_large_the_mean(monkeypatch):
    monkeypatch.setattr(special, "_MOST_TERMS", 100)
    mean = np.array([3.0, 1e6, 1e14])
    for lower, upper in ((4.0, np.inf), (-np.inf, 4.0)):
        with np.errstate(all="ignore"):
            mass = log_mass(NUMPY, POISSON, np.array(lower), np.array(upper), mean)
        assert np.exp(mass) == pytest.approx(stats.poisson.cdf(upper, mean) - stats.poisson.cdf(lower, mean))
