"""Predictions and scores for the data sets of a batch, each at new data of its own, from draws and from optima."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxgibbs as jg

CODE = "model { for (i in 1:N) { mu[i] <- u[ward[i]]; y[i] ~ dnorm(mu[i], 1) }; for (j in 1:J) { u[j] ~ dnorm(0, 1) } }"
TABLE = pd.DataFrame(
    {"site": [*"nnnssssw"], "ward": [*"bbcaddef"], "y": [1.0, 3, 5, -1, 6, 8, np.nan, 4]}  # nothing is known of ward e
)
NEW = pd.DataFrame({"site": [*"sns"], "ward": [*"dca"], "y": [7.5, 3, 0]})
MEANS, NAN = np.array([[5, np.nan], [7, -1], [np.nan, np.nan]]), np.nan


@pytest.fixture(scope="module")
def model():
    return jg.Model(CODE, {"N": 2, "J": 2, "ward": ["a", "b"]})


@pytest.fixture(scope="module")
def optima(model):
    with pytest.warns(jg.ModelWarning, match="own codes"):
        return pickle.loads(pickle.dumps(model.optimize_batch(TABLE, "mle", by="site")))


def test_each_data_set_predicts_its_own_rows_by_its_own_labels(model, optima, tmp_path):
    jg.save(optima.as_fit(2), tmp_path / "fit.nc")
    named = {site: rows[["ward"]] for site, rows in NEW.groupby("site")}
    for fit, new, by in ((optima, NEW, "site"), (jg.load(tmp_path / "fit.nc"), named, None)):
        mu = model.predict(fit, new, "mu", by=by)["predictions"]["mu"]
        assert list(mu["dataset"].values) == ["n", "s", "w"]
        assert_allclose(mu[0, 0], MEANS, atol=1e-6)
    scores = model.log_likelihood(optima, NEW, by="site")["log_likelihood"]["y"]
    assert_allclose(scores[0, 0], stats.norm.logpdf([[3, NAN], [7.5, 0], [NAN, NAN]], MEANS), atol=1e-6)


def test_an_effect_without_an_estimate_is_drawn(model, optima):
    mu = model.predict(optima, {"s": {"ward": ["e", "a"]}}, "mu", seed=1)["predictions"]["mu"].sel(dataset="s")
    assert_allclose(mu[0].std("draw"), [1, 0], atol=0.1)


def test_new_data_must_be_of_the_data_sets(model, optima):
    with pytest.raises(jg.DataError, match="no data set S"):
        model.predict(optima, NEW.replace("s", "S"), by="site")
    with pytest.raises(jg.DataError, match="2 data sets, but the fit has 3"):
        model.predict(optima, [{"ward": ["b"]}, {"ward": ["a"]}])
    with pytest.raises(jg.DataError, match="data set n: ward has the label 'a'"):
        model.predict(optima, {"N": 1, "ward": ["a"]})


def test_an_optimum_does_not_pass_for_the_posterior(model):
    one = model.with_data({"y": [1, 2]})
    best = one.optimize()
    around = best.normal_approximation(seed=1)
    for call in (one.dic, one.marginal_likelihood, lambda fit: jg.compare({"a": one.log_likelihood(fit)})):
        with pytest.raises(jg.ModelError, match="stand in for an optimum"):
            call(around)
    with pytest.raises(jg.ModelError, match="aic"):
        jg.compare({"a": best})
