"""Scores and predictions at data that the fit has not seen, against NumPy on the fit's draws."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxgibbs as jg
from jaxgibbs.compiled.matching import RECORD, record
from jaxgibbs.results.fit import make_fit

pytestmark = pytest.mark.filterwarnings("error::jaxgibbs.errors.ModelWarning")

X, NEW = np.array([1.0, 6, 2, 9, 4]), np.array([0.5, 7, 3])
DATA, HELD_OUT = {"N": 5, "x": X, "y": [0, 1, 0, 2, 1]}, {"N": 3, "x": NEW, "y": [1, 0, 2]}
CODES = {
    "scale": lambda v: (v - v.mean()) / v.std(),
    "above_least": lambda v: v - v.min(),
    "so_far": lambda v: v.cumsum(),
    "log_scale": lambda v: jnp.log(v) - jnp.log(v).mean(),
    "powers": lambda v: (v / v.max())[:, None] ** jnp.arange(2),
}
FUNCTIONS = {name: jg.function(code, ranks=[1]) for name, code in CODES.items()}


def fit_of(model, count=2, **values):
    """One chain, whose draws all have these values."""
    compiled = model._compiled
    draws = {f"posterior/{name}": np.broadcast_to(x, (1, count, *np.shape(x))) for name, x in values.items()}
    data = {f"{'observed' if name == 'y' else 'constant'}_data/{name}": x for name, x in compiled.data.values.items()}
    return make_fit(draws, {"model": model.code, RECORD: record(compiled)}, labels=compiled.labels, constants=data)


def scores(fit):
    (found,) = fit["log_likelihood"].data_vars.values()
    return found.values[0]


def regression(covariate, more="", block="", data=DATA):
    rows = f"for (i in 1:N) {{ y[i] ~ dnorm(mu[i], 1); mu[i] <- b * ({covariate}) }}"
    return jg.Model(f"{block} model {{ {rows}; b ~ dnorm(0, 1); {more} }}", data, functions=FUNCTIONS)


@pytest.mark.parametrize(
    ("spelling", "wanted"),
    [
        (["x[i] - mean(x[])"], NEW - X.mean()),
        (["x[i] - s[N] / N", "s[1] <- x[1]; for (i in 2:N) { s[i] <- s[i - 1] + x[i] }"], NEW - X.mean()),
        (["x[i] / sqrt(x %*% x)"], NEW / np.sqrt(X @ X)),
        (["z[i]", "", "data { z <- x / sd(x) }"], NEW / X.std(ddof=1)),
        (["i - N / 2 + x[i]"], np.arange(1, 4) - 2.5 + NEW),
        (["z[i]", "z[1:N] <- scale(x[1:N])"], (NEW - X.mean()) / X.std()),
        (["z[i]", "", "data { z <- above_least(log(x)) }"], np.log(NEW / X.min())),
        (["z[i]", "z <- so_far(x)"], NEW.cumsum()),
    ],
)
def test_summaries_keep_their_fitted_values(spelling, wanted):
    model = regression(*spelling)
    fit, expected = fit_of(model, b=0.5), stats.norm.logpdf(HELD_OUT["y"], 0.5 * wanted)
    assert_allclose(scores(model.with_data(HELD_OUT).log_likelihood(fit))[0], expected)
    assert_allclose(model.predict(fit, HELD_OUT, "mu")["predictions"]["mu"][0, 0], 0.5 * wanted)


@pytest.mark.parametrize("spelling", [("z[i]", "z <- log_scale(x)"), ("z[i, 2]", "z <- powers(x)")])
def test_a_function_that_hides_another_summary_is_refused(spelling):
    model = regression(*spelling)
    with pytest.raises(jg.ModelError, match="summarises the fitted cases"):
        model.predict(fit_of(model, b=1.0), HELD_OUT)
    assert scores(model.with_data({"y": [0] * 5}).log_likelihood(fit_of(model, b=1.0))).shape == (2, 5)


def test_a_fold_is_centred_as_its_own_training_rows_were():
    whole = regression("x[i] - mean(x[])")
    fit, fold = fit_of(whole.with_data(HELD_OUT), b=1.0), {"N": 2, "x": X[:2], "y": [0, 1]}
    wanted, test = X[:2] - NEW.mean(), whole.with_data(fold)
    with pytest.warns(jg.ModelWarning, match="DIC's penalty"):
        assert test.dic(fit).mean_deviance == pytest.approx(-2 * stats.norm.logpdf([0, 1], wanted).sum())
    assert_allclose(test.predict(fit, monitor="mu")["posterior_predictive"]["mu"][0, 0], wanted)
    assert_allclose(test.predict(fit)["observed_data"]["y"], [0, 1])
    assert_allclose(test.predict(fit, {"x": [8, 9]}, "mu")["predictions"]["mu"][0, 0], [8, 9] - NEW.mean())
    del fit["constant_data"]["x"]
    with pytest.raises(jg.ModelError, match="no longer holds its x"):
        test.log_likelihood(fit)


def test_one_row_is_scored_with_the_imputed_mean_and_without_the_fitted_rows():
    gapped = DATA | {"x": [1, 6, None, 9, 4]}
    model = regression("(x[i] - mean(x[])) / sd(x[])", "for (i in 1:N) { x[i] ~ dnorm(0, 1) }", data=gapped)
    found = scores(model.log_likelihood(fit_of(model, b=1.0, x=X), {"N": 1, "x": [3], "y": [1]}))
    assert_allclose(found[0], stats.norm.logpdf([3, 1], [0, (3 - X.mean()) / X.std(ddof=1)]))


def test_a_new_group_has_its_predictive_density():
    code = "model { for (i in 1:N) { y[i] ~ dnorm(u[g[i]], 1) }; for (j in 1:J) { u[j] ~ dnorm(m, 1) }; m ~ dflat() }"
    model = jg.Model(code, {"N": 2, "J": 2, "g": ["b", "c"], "y": [0, 1]})
    fit = fit_of(model, 2000, u=[5.0, 7.0], m=3.0)
    found = np.exp(scores(model.with_data({"J": 3, "g": ["a", "c"], "y": [4, 6]}).log_likelihood(fit)))
    assert_allclose(found[:, 1], stats.norm.pdf(6, 7))
    assert abs(found[:, 0].mean() - stats.norm.pdf(4, 3, np.sqrt(2))) < 4 * stats.sem(found[:, 0])


def test_cases_says_whose_effects_are_meant():
    code = "model { for (i in 1:2) { u[i] ~ dnorm(0, 1.0E12); for (t in 1:2) { y[i, t] ~ dnorm(u[i], 1) } } }"
    model, y = jg.Model(code, {"y": np.eye(2)}), np.array([[2.0, 3], [4, 5]])
    fit, own = fit_of(model, u=[1.0, 2.0]), stats.norm.logpdf(y, [[1], [2]])
    with pytest.warns(jg.ModelWarning, match="taken to be the fitted rows"):
        assert_allclose(scores(model.log_likelihood(fit, {"y": y}))[0], own)
    assert_allclose(scores(model.log_likelihood(fit, {"y": y}, "same"))[0], own)
    assert_allclose(scores(model.log_likelihood(fit, {"y": y}, "new"))[0], stats.norm.logpdf(y), rtol=1e-4)


def test_states_that_are_summed_out_and_censored_values_leave_no_doubt():
    rows = "z[i] ~ dbern(ilogit(a * (x[i] - mean(x)))); t[i] ~ dexp(1 + z[i]); c[i] ~ dinterval(t[i], 2)"
    model = jg.Model(
        f"model {{ for (i in 1:2) {{ {rows} }}; a ~ dnorm(0, 1) }}", {"x": [1, 3], "t": [1, None], "c": [0, 1]}
    )
    held_out, p = model.with_data({"x": [4, 5], "t": [None, 0.5], "c": [1, 0]}), special.expit([2, 3])
    wanted = (1 - p) * np.exp([-2, -0.5]) + p * [np.exp(-4), 2 * np.exp(-1)]
    assert_allclose(scores(held_out.log_likelihood(fit_of(model, a=1.0)))[0], np.log(wanted))


def test_a_scenario_may_be_a_table_of_the_groups():
    sites = pd.DataFrame({"site": ["b", "a"], "height": [2.0, 1.0]})
    model = regression("height[site[i]]", data=[sites, {"N": 3, "site": ["b", "a", "b"], "y": [0, 1, 2]}])
    found = model.predict(fit_of(model, b=1.0), sites.assign(height=[20.0, 10.0]), "mu")
    assert_allclose(found["predictions"]["mu"][0, 0], [20, 10, 20])


def test_the_zeros_trick_scores_other_rows():
    rows = "for (i in 1:N) { zero[i] ~ dpois(1 + (x[i] - m)^2) }; m ~ dnorm(0, 1)"
    model = jg.Model(f"data {{ for (i in 1:N) {{ zero[i] <- 0 }} }} model {{ {rows} }}", {"N": 5, "x": X})
    with pytest.warns(jg.ModelWarning, match="zeros or ones trick"):
        found = model.with_data({"N": 3, "x": NEW}).log_likelihood(fit_of(model, m=1.0))
    assert_allclose(scores(found)[0], -1 - (NEW - 1) ** 2)


def test_the_start_of_a_series_keeps_its_states():
    walk = "s[1] ~ dnorm(0, 1); for (t in 2:N) { s[t] ~ dnorm(s[t - 1], 1) }"
    model = jg.Model(f"model {{ {walk}; for (t in 1:N) {{ y[t] ~ dnorm(s[t], 1) }} }}", {"N": 5, "y": X})
    found = model.with_data({"N": 3, "y": X[:3]}).log_likelihood(fit_of(model, s=X / 2))
    assert_allclose(scores(found)[0], stats.norm.logpdf(X[:3] / 2))


def test_a_new_group_leaves_the_standardised_effects_of_the_others():
    data = {"N": 3, "J": 3, "g": [1, 2, 3], "y": [0, 1, 2]}
    model = regression("z[g[i]]", "z <- scale(u); for (j in 1:J) { u[j] ~ dnorm(0, 1) }", data=data)
    found = model.predict(fit_of(model, b=1.0, u=NEW), {"N": 2, "J": 4, "g": [2, 4]}, "mu")
    assert_allclose(found["predictions"]["mu"][0, :, 0], stats.zscore(NEW)[1])


def test_a_response_whose_length_bounds_the_loop_is_predicted_with_the_others():
    code = "model { for (i in 1:length(y)) { y[i] ~ dpois(m * x[i]); w[i] ~ dpois(m) }; m ~ dexp(1) }"
    model = jg.Model(code, {"x": X, "y": DATA["y"], "w": DATA["y"]})
    fit = fit_of(model, m=1.0)
    assert set(model.predict(fit)["posterior_predictive"].data_vars) == {"y", "w"}
    assert [x.shape for x in model.predict(fit, {"x": NEW})["predictions"].data_vars.values()] == [(1, 2, 3)] * 2
