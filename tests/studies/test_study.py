"""Simulation studies, against what theory says of their tables."""

import math
from statistics import NormalDist

import numpy as np
import pandas as pd
import pytest

import jaxgibbs as jg
from jaxgibbs.predict.fitted import FittedModel
from jaxgibbs.studies import run
from jaxgibbs.studies.observing import observed_names

QUICK = {"draws": 500, "warmup": 20, "chains": 2, "progress": False}
MEAN = "model { for (i in 1:N) { y[i] ~ dnorm(m, 1) }  m ~ dnorm(0, 1.0E-8)  odds <- exp(m) }"
CENSORED = "model { for (i in 1:N) { t[i] ~ dexp(r); c[i] ~ dinterval(t[i], end[i]) }  r ~ dgamma(3, 3) }"
NA = np.nan


def agrees(table, column, exact):
    return (abs(table[column] - exact) <= 4 * table[f"{column}_mcse"]).all()


def scenarios(code, data, truth=None, designs=None):
    return run._scenarios(FittedModel(jg.Model(code, data)._compiled), truth, designs)


@pytest.fixture(scope="module")
def z_test():
    """With a flat prior and a known variance, the posterior interval is the confidence interval."""
    return jg.Model(MEAN, {"N": 3}).study({"m": [0, 0.5]}, 1000, {"N": [9, 16]}, **QUICK)


def test_a_thousand_replicates_have_the_coverage_power_and_error_of_theory(z_test):
    table = z_test.table()
    assert list(table.index) == [(n, m, node) for n in (9, 16) for m in (0, 0.5) for node in ("m", "odds")]
    assert (table["used"] == 1000).all()
    assert agrees(table, "coverage", 0.95)
    assert not agrees(table, "coverage", 0.9)
    assert table["coverage_mcse"].to_numpy() == pytest.approx(math.sqrt(0.95 * 0.05 / 1000), rel=0.25)
    mean, phi = table.xs("m", level="node"), np.vectorize(NormalDist().cdf)
    n, m = (mean.index.get_level_values(name).to_numpy() for name in ("N", "m"))
    assert agrees(mean, "bias", 0)
    assert agrees(mean, "rmse", n**-0.5)
    assert mean["rmse_mcse"].to_numpy() == pytest.approx((2000 * n) ** -0.5, rel=0.2)
    assert agrees(mean, "power", phi(m * n**0.5 - 1.96) + phi(-m * n**0.5 - 1.96))
    assert agrees(table.xs("odds", level="node"), "bias", np.exp(m) * np.expm1(1 / n))
    one_sided = z_test.table({"odds": 1}, alternative="greater").xs("odds", level="node")
    assert agrees(one_sided, "power", phi(m * n**0.5 - 1.96))


def test_each_estimate_belongs_to_its_own_data_set(z_test):
    rows = z_test.estimates.xs("m", level="node")
    means = np.array([z_test.datasets[key]["y"].mean() for key in rows.index])
    assert (abs(rows["estimate"] - means) < 6 * rows["sd"] / math.sqrt(1000)).all()
    assert np.unique(means).size == 4000


@pytest.mark.filterwarnings("ignore::jaxgibbs.ConvergenceWarning")
def test_an_estimate_at_an_edge_stays_in_the_table():
    """A third of these data sets are all successes. Without them the MLE would seem biased, and always to cover."""
    table = jg.Model("model { r ~ dbin(p, 10); p ~ dbeta(1, 1) }").study({"p": 0.9}, 200, method="mle").table()
    assert table.loc["p", "used"] == 200 and table.loc["p", "no_interval"] > 40
    assert agrees(table, "bias", 0)
    assert agrees(table, "coverage", 0.65)  # of Wald's interval, which holds 0.9 after 6 to 9 successes


def test_the_marginal_mle_of_a_study_integrates_out_what_it_is_told_to():
    code = "model { for (i in 1:8) { y[i] ~ dnorm(m + z[i], 1); z[i] ~ dnorm(0, 1) }  m ~ dnorm(0, 1) }"
    study = jg.Model(code).study({"m": 1}, 5, method="marginal", latent="z")
    assert study.estimates["sd"].to_numpy() == pytest.approx(0.5, rel=1e-4)


@pytest.mark.filterwarnings("ignore::jaxgibbs.ConvergenceWarning")
def test_censored_replicates_from_the_prior_are_calibrated_and_failures_are_counted():
    model = jg.Model(CENSORED, {"N": 2, "end": [0.5, 0.5], "t": [0.2, NA], "c": [0, 1]})
    study = model.study(None, 600, {"N": 6}, level=0.5, **QUICK)
    assert agrees(study.table(), "coverage", 0.5)
    assert study.drawn == ("r",)
    t, c = (np.array([own[name] for own in study.datasets.values()]) for name in "tc")
    assert np.array_equal(np.isnan(t), c == 1)
    assert 0 < c.mean() < 1

    def spoil(drawn):
        return {"t": drawn["t"] * (-1 if drawn["r"] > 1 else 1)}

    with pytest.warns(jg.ModelWarning, match="of 20 replicates failed"):
        study = model.study(None, 20, observe=spoil, **QUICK | {"draws": 20})
    lost, row = study.estimates["truth"] > 1, study.table().loc["r"]
    assert list(study.failures) == [replicate for replicate, _ in lost.index[lost]]
    assert (row["failed"], row["used"], row["unconverged"]) == (lost.sum(), (~lost).sum(), (~lost).sum())
    assert study.table(converged_only=True).loc["r", "used"] == 0


def test_grids():
    code = "model { for (i in 1:N) { y[i] ~ dnorm(b[1] + b[2] * x[i], 1) }  for (k in 1:2) { b[k] ~ dnorm(0, 1) } }"
    data = {"N": 3, "x": [1, 2, 3]}

    def labels(*grid):
        return [own.labels for own in scenarios(code, data, *grid)]

    assert labels({"b": [1, 2]}) == [{}]
    assert labels({"b": [[1, 2], [1, 3]]}) == [{"b": "1,2"}, {"b": "1,3"}]
    assert labels(pd.DataFrame({"b[,1]": [1, 1], "b[,2]": [2, 3]})) == [{"b": "1,2"}, {"b": "1,3"}]
    assert labels({"null": {"b": 0}, "hope": {"b": 1}}) == [{"scenario": "null"}, {"scenario": "hope"}]
    assert labels({"b": 0}, [{"x": np.arange(n)} for n in (8, 9)]) == [{"N": 8}, {"N": 9}]
    with pytest.raises(jg.DataError, match="x has 3 values along an axis for which a design needs 2"):
        labels({"b": 0, "N": [2, 3]})
    with pytest.raises(jg.DataError, match="pair every N with every x"):
        labels({"b": 0}, {"N": [1, 2], "x": [[1], [1, 2]]})


def test_a_loop_to_the_length_of_the_response_follows_the_covariates():
    code = "model { for (i in 1:length(y)) { y[i] ~ dnorm(b * x[i], 1) }  b ~ dnorm(0, 1) }"
    (own,) = scenarios(code, {"x": [1, 2], "y": [1, 2]}, {"b": 1}, {"x": np.arange(7)})
    assert own.design.fitted.arrays["y"].shape == (7,)


def test_states_that_the_models_own_responses_reveal_are_hidden():
    code = "model { for (i in 1:3) { z[i] ~ dbern(psi); y[i] ~ dbin(z[i] / 2, 4) }  psi ~ dbeta(1, 1) }"
    model = FittedModel(jg.Model(code, {"y": [0, 2, 1], "z": [NA, 1, 1]})._compiled)
    assert observed_names(model, (), None) == ["y"]


@pytest.mark.parametrize(
    ("relations", "data", "message"),
    [
        ("zero ~ dpois(9 + m^2)", {"zero": 0}, "zero is 0 throughout, as in a zeros or ones trick"),
        ("t ~ dexp(exp(m)) I(2, )", {"t": NA}, r"t is censored by I\(,\)"),
        ("y ~ dnorm(m, 1); again ~ dnorm(m, 1)", {}, "which of y, again are observed"),
    ],
)
def test_what_cannot_be_simulated_is_refused_by_name(relations, data, message):
    with pytest.raises(jg.ModelError, match=message):
        jg.Model(f"model {{ m ~ dnorm(0, 1); {relations} }}", data).study({"m": 0}, 5)
