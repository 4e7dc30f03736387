"""Missing and observed cells in a fit: what ArviZ makes of the groups, and what the tables show."""

import warnings

import numpy as np
import pandas as pd
import pytest

import jaxgibbs as jg
from jaxgibbs.compiled.draws import with_groups
from jaxgibbs.plots.selection import select
from jaxgibbs.predict.scores import align_predictive, needed_names
from jaxgibbs.results import tables
from jaxgibbs.results.fit import make_fit

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)
    import arviz as az

NA = np.nan
GRID = "model { for (i in 1:3) { for (j in 1:2) { y[i, j] ~ dbin(p, n[i, j]) } }; p ~ dbeta(1, 1) }"
TRIALS = np.array([[9, 9], [9, 0], [9, 9]])


def checked(y):
    """A fit with exact draws, their replicates and their scores."""
    rng, y = np.random.default_rng(1), np.array(y, float)
    model = jg.Model(GRID, {"y": y, "n": TRIALS})
    p = rng.beta(1 + np.nansum(y), 1 + np.nansum(TRIALS - y), (2, 500))
    replicates = rng.binomial(TRIALS, p[..., None, None]).astype(float)
    fit = make_fit({"posterior/p": p, "posterior_predictive/y": replicates}, {}, constants={"observed_data/y": y})
    return model, model.log_likelihood(align_predictive(model._compiled, fit)), replicates


@pytest.mark.parametrize(
    ("y", "coordinates"),
    [
        ([[4, 5], [3, 0], [2, 6]], [1, 2, 3]),
        ([[NA, NA], [3, 0], [2, 6]], [2, 3]),
        ([[4, NA], [3, 0], [NA, 6]], ["y[1,1]", "y[2,1]", "y[2,2]", "y[3,2]"]),
    ],
)
def test_the_three_groups_have_the_same_cells_and_arviz_takes_them(y, coordinates):
    _, fit, replicates = checked(y)
    seen = ~np.isnan(y)
    for group in ("observed_data", "posterior_predictive", "log_likelihood"):
        assert fit[group]["y_dim_0"].values.tolist() == coordinates
    assert fit["observed_data"]["y"].dtype == fit["posterior_predictive"]["y"].dtype == np.int64
    assert np.array_equal(fit["observed_data"]["y"].values.ravel(), np.array(y)[seen])
    assert np.array_equal(fit["posterior_predictive"]["y"].values.reshape(2, 500, -1), replicates[..., seen])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loo = az.loo(fit, pointwise=True)
        pit = az.loo_pit(fit, y="y") if az.__version__.startswith("0.") else az.loo_pit(fit)["y"]
    pointwise = (loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i).values.ravel()
    assert np.isfinite(pointwise).all() and np.isfinite(pit).all() and (loo.pareto_k < 0.7).all()
    assert pointwise[TRIALS[seen] == 0] == pytest.approx(0, abs=1e-9)


def test_the_whole_arrays_stay_through_a_second_prediction():
    y = [[4, NA], [3, 0], [NA, 6]]
    model, fit, replicates = checked(y)
    again = with_groups(fit, make_fit({"posterior_predictive/y": replicates + 1}, {}))
    again = align_predictive(model._compiled, again)
    assert np.array_equal(fit["posterior_predictive_whole"]["y"], replicates)
    assert np.array_equal(again["posterior_predictive_whole"]["y"], replicates + 1)
    assert np.array_equal(again["observed_data_whole"]["y"], y, equal_nan=True)
    assert again["observed_data"]["y"].values.tolist() == [4, 3, 0, 6]


def test_a_censored_case_keeps_its_replicate_and_a_missing_one_does_not():
    code = "model { for (i in 1:3) { t[i] ~ dexp(r); c[i] ~ dbern(step(t[i] - 2)) }; r ~ dexp(1) }"
    model = jg.Model(code, {"t": [1, NA, NA], "c": [0, NA, 1]})
    fit = make_fit({"posterior/r": np.ones((1, 2)), "posterior_predictive/t": np.ones((1, 2, 3))}, {})
    fit = model.log_likelihood(align_predictive(model._compiled, fit))
    assert fit["posterior_predictive"]["t_dim_0"].values.tolist() == [1, 3]
    assert fit["log_likelihood"]["t_dim_0"].values.tolist() == [1, 3]
    assert fit["posterior_predictive"]["t"].dtype == float


def test_scores_that_memory_cannot_hold_are_refused_beforehand():
    with pytest.raises(jg.ModelError, match="6 points in 1,000,000,000,000,000 draws"):
        needed_names(jg.Model(GRID, {"y": TRIALS, "n": TRIALS})._compiled, 10**15)


def with_data(data, batch=False):
    data = np.array(data)
    values = np.where(np.isnan(data), np.random.default_rng(0).normal(size=(2, 10, *data.shape)), data)
    batched = ["observed_data/y"] * batch
    return make_fit({"posterior/y": values}, {}, batch=batch, constants={"observed_data/y": data}, batched=batched)


def test_tables_leave_out_observed_cells():
    fit = with_data([1, NA, 3, NA])
    assert list(jg.summary(fit).index) == list(select(fit, None, 9, constants=True).nodes) == ["y[2]", "y[4]"]
    assert len(jg.summary(fit, observed=True)) == 4
    assert list(jg.summary(fit.sel(y_dim_0=[3, 4])).index) == ["y[4]"]


def test_each_data_set_of_a_batch_has_the_rows_of_its_own_fit():
    fit = with_data([[1, NA, 3], [NA, NA, 3], [1, 2, 3]], batch=True)
    assert list(jg.summary(fit).index) == [(1, "y[2]"), (2, "y[1]"), (2, "y[2]")]
    assert list(jg.summary(fit.sel(dataset=1)).index) == ["y[2]"]


@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1.0, 1e4, 1e9, 1e30])
@pytest.mark.parametrize("ratio", [0.5, 99.97, 100034.3, 1.23456789e11])
def test_a_table_resolves_the_sd_at_any_scale(scale, ratio):
    row = {"mean": ratio * scale, "sd": scale, "2.5%": (ratio - 1.96) * scale, "97.5%": (ratio + 1.96) * scale}
    shown = tables.cells(pd.DataFrame([row]))[1][1:]
    assert list(map(float, shown)) == pytest.approx(list(row.values()), abs=0.051 * scale, rel=0)
    assert len(shown[1]) <= 10
