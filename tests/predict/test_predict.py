"""Predictions from fits whose draws are chosen, so that the right answer is known, and from one real fit."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxgibbs as jg
from jaxgibbs import examples
from jaxgibbs.io.data import read_data
from jaxgibbs.results.fit import group_names, make_fit

DRAWS = 1000
Z = 4.5  # Monte Carlo standard errors


def fit_at(**values):
    """A fit whose draws all have the given values."""
    shaped = {name: np.broadcast_to(np.array(x, float), (2, DRAWS // 2, *np.shape(x))) for name, x in values.items()}
    return make_fit({f"posterior/{name}": x for name, x in shaped.items()}, {})


def flat(fit, name, group="predictions"):
    x = fit[group][name].values
    return x.reshape(-1, *x.shape[2:])


def assert_normal(draws, mean, sd):
    white = (draws - mean) / sd
    assert np.abs(white.mean(axis=0)).max() < Z / np.sqrt(len(draws))
    assert np.abs(white.var(axis=0) - 1).max() < Z * np.sqrt(2 / len(draws))


def test_intervals_of_the_heteroscedastic_model_cover_at_their_nominal_rate():
    rng, rows, cases = np.random.default_rng(0), 2000, 3000
    x = np.c_[np.ones(rows + cases), rng.normal(size=rows + cases)]
    y = x @ [1, 2] + np.exp(x @ [-0.2, 0.6]) * rng.normal(size=len(x))
    model = jg.Model.from_file(examples.files("heteroscedastic")[0], {"N": rows, "P": 2, "x": x[:rows], "y": y[:rows]})
    fit = model.sample(draws=500, warmup=300, chains=2, seed=1, progress=False, check_convergence=False)
    draws = flat(model.predict(fit, {"N": cases, "x": x[rows:]}, seed=2), "y")
    for level in (0.5, 0.9):
        lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
        covered = (lower <= y[rows:]) & (y[rows:] <= upper)
        for half in (x[rows:, 1] < 0, x[rows:, 1] >= 0):  # the quiet cases and the noisy ones
            print(f"nominal {level:.0%}: {covered[half].mean():.1%} of {half.sum()} new cases")
            # The fitted half's sampling error counts too.
            assert abs(covered[half].mean() - level) < 3.5 * np.sqrt(level * (1 - level) * (2 / cases + 2 / rows))


def test_the_fitted_covariates_give_the_posterior_predictive():
    model, fit = examples.load("line"), fit_at(alpha=1, beta=2, tau=4)
    data = read_data(examples.files("line")[1]).values
    result = model.predict(fit, seed=1)
    assert set(group_names(result)) == {"posterior", "posterior_predictive", "observed_data"}
    assert group_names(fit) == ["posterior"]
    assert_normal(flat(result, "y", "posterior_predictive"), 1 + 2 * data["x"], 0.5)
    assert np.array_equal(result["observed_data"]["y"], data["y"])
    again, other = (model.predict(fit, seed=seed)["posterior_predictive"]["y"] for seed in (1, 2))
    assert again.equals(result["posterior_predictive"]["y"]) and not other.equals(again)


@pytest.mark.parametrize("given", [{}, {"y": [9.0, 9, 9]}, {"y": [np.nan] * 3}])
def test_a_loop_over_the_response_follows_the_new_covariates(given):
    new = pd.DataFrame({"x": [0.0, 1, 5]} | given)
    result = examples.load("line").predict(fit_at(alpha=1, beta=2, tau=4), new, seed=1)
    assert_normal(flat(result, "y"), [1, 3, 11], 0.5)


def test_each_prediction_uses_its_own_draw():
    alpha = np.arange(1200.0).reshape(2, 600)  # more than one call takes
    fit = make_fit({"posterior/alpha": alpha, "posterior/beta": -alpha}, {}).isel(draw=slice(3, None))
    mu = examples.load("line").predict(fit, {"x": [3.0]}, monitor="mu")["predictions"]["mu"]
    assert np.array_equal(mu[..., 0], -2 * alpha[:, 3:]) and mu["draw"][0] == 4


@pytest.mark.parametrize(
    ("before", "inside", "centred"),
    [
        ("", "", "x[i] - mean(x[])"),
        ("", "centre <- sum(x[1:N]) / N", "x[i] - centre"),
        ("data { z <- x - mean(x) }", "", "z[i]"),
    ],
)
def test_covariates_stay_centred_on_the_fitted_mean(before, inside, centred):
    code = f"""{before} model {{ {inside}
      for (i in 1:N) {{ mu[i] <- b * ({centred}) + sum(w[i, ]); y[i] ~ dnorm(mu[i], 1) }}
      b ~ dnorm(0, 1)
    }}"""
    model = jg.Model(code, {"N": 3, "x": [1, 2, 6], "w": np.ones((3, 2)), "y": [0, 0, 0]})
    result = model.predict(fit_at(b=2), {"N": 2, "x": [10, 20], "w": [[1, 2], [3, 4]]}, monitor="mu")
    assert flat(result, "mu")[0] == pytest.approx([17, 41])


def test_a_summary_of_the_responses_follows_the_simulated_ones():
    code = "model { for (i in 1:N) { y[i] ~ dnorm(b * x[i], 1) }; b ~ dnorm(0, 1); average <- mean(y) }"
    model = jg.Model(code, {"N": 2, "x": [1, 2], "y": [0, 0]})
    result = model.predict(fit_at(b=2), {"N": 3, "x": [4, 5, 6]}, monitor=["y", "average"], seed=1)
    assert flat(result, "average") == pytest.approx(flat(result, "y").mean(axis=1))


GROUPS = """model {
  for (i in 1:N) { e[i] ~ dnorm(0, 1); y[i] ~ dnorm(a[group[i]] + e[i], 1) }
  for (g in 1:G) { a[g] ~ dnorm(m, 0.5) }
  m ~ dnorm(0, 1)
}"""


def grouped():
    return jg.Model(GROUPS, {"N": 3, "G": 2, "group": ["east", "west", "west"], "y": [0, 0, 0]})


def test_groups_keep_their_effects_while_new_cases_and_groups_draw_theirs():
    model, fit = grouped(), fit_at(a=[10, 20], e=[100, 200, 300], m=-5)
    assert_normal(flat(model.predict(fit, seed=1), "y", "posterior_predictive"), [110, 220, 320], 1)
    assert_normal(flat(model.predict(fit, {"group": ["west"] * 3}, seed=1, cases="new"), "y"), 20, np.sqrt(2))
    result = model.predict(fit, {"N": 2, "G": 3, "group": ["alpine", "west"]}, seed=1)
    assert_normal(flat(result, "y"), [-5, 20], np.sqrt([4, 2]))
    assert set(result["predictions"].attrs["simulated"].split(", ")) == {"a", "e", "y"}


def test_a_series_continues_from_its_fitted_states():
    code = """model {
      level[1] ~ dnorm(0, 1); for (t in 2:T) { level[t] ~ dnorm(level[t - 1], tau) }
      for (t in 1:T) { y[t] ~ dnorm(level[t], 1) }
      tau ~ dexp(1)
    }"""
    result = jg.Model(code, {"T": 3, "y": [0, 0, 0]}).predict(fit_at(level=[1, 2, 7], tau=1), {"T": 5}, seed=1)
    assert_normal(flat(result, "y"), [1, 2, 7, 7, 7], np.sqrt([1, 1, 1, 2, 3]))


def test_given_responses_with_gaps_are_the_history_of_a_forecast():
    code = "model { for (t in 2:length(y)) { y[t] ~ dnorm(r * y[t - 1], 1) }; r ~ dunif(0, 1) }"
    model = jg.Model(code, {"y": [8, 1, 4]})
    draws = flat(model.predict(fit_at(r=0.5), {"y": [8, 1, 4, None, None]}, seed=1), "y")
    assert (draws[:, :3] == [8, 1, 4]).all()
    assert_normal(draws[:, 3:], [2, 1], np.sqrt([1, 1.25]))
    replicates = flat(model.predict(fit_at(r=0.5), seed=1), "y", "posterior_predictive_whole")
    assert_normal(replicates[:, 1:], [4, 2], np.sqrt([1, 1.25]))


def test_a_moving_average_feeds_its_simulated_residuals_back():
    code = """model {
      e[1] <- 2
      for (t in 2:40) { m[t] <- theta * e[t - 1]; y[t] ~ dnorm(m[t], 1); e[t] <- y[t] - m[t] }
      theta ~ dunif(0, 1)
    }"""
    result = jg.Model(code, {"y": np.r_[np.nan, np.zeros(39)]}).predict(fit_at(theta=0.8), seed=1)
    y = flat(result, "y", "posterior_predictive_whole")
    assert_normal(y[:, 1], 1.6, 1)
    assert_normal(y[:, 2:], 0, np.sqrt(1.64))
    assert_normal(y[:, 3:] - y[:, 2:-1], 0, np.sqrt(2 * (1.64 - 0.8)))


@pytest.mark.parametrize("relation", ["; c[i] ~ dinterval(t[i], limit[i])", "I(limit[i] * c[i], )"])
def test_censored_responses_are_predicted_uncensored(relation):
    code = f"model {{ for (i in 1:N) {{ t[i] ~ dnorm(m + x[i], 1) {relation} }}; m ~ dnorm(0, 1) }}"
    model = jg.Model(code, {"N": 2, "t": [1, None], "limit": [5, 5], "x": [0, 1], "c": [0, 1]})
    assert_normal(flat(model.predict(fit_at(m=1), seed=1), "t", "posterior_predictive"), [1, 2], 1)
    assert_normal(flat(model.predict(fit_at(m=1), {"N": 3, "x": [1, 2, 3]}, seed=1), "t"), [2, 3, 4], 1)


def test_a_covariate_with_a_distribution_keeps_its_data_and_its_imputations():
    code = (
        "model { for (i in 1:2) { x[i] ~ dnorm(m, 1); y[i] ~ dnorm(b * x[i], 1) }; m ~ dnorm(0, 1); b ~ dnorm(0, 1) }"
    )
    result = jg.Model(code, {"x": [3, None], "y": [0, 0]}).predict(fit_at(x=[3, 7], b=2), seed=1)
    assert_normal(flat(result, "y", "posterior_predictive"), [6, 14], 1)


def test_a_latent_state_cannot_be_learned_from_new_data():
    code = "model { for (i in 1:N) { x[i] ~ dnorm(0, 1); w[i] ~ dnorm(x[i], 1); y[i] ~ dnorm(x[i], 1) } }"
    model = jg.Model(code, {"N": 2, "w": [0, 0], "y": [0, 0]})
    with pytest.raises(jg.DataError, match=r"x\[1\] is not in the fit"):
        model.predict(fit_at(x=[1, 2]), {"N": 1, "w": [4]})


@pytest.mark.parametrize(
    ("fit", "options", "message"),
    [
        ({"a": [1, 2]}, {}, "no draws of e,"),
        ({"a": [1, 2]}, {"data": {"N": 1, "G": 3, "group": [3]}}, "no draws of m,"),
        ({"a": [1, 2, 3], "e": [1, 2, 3]}, {}, "in the fit, but"),
        ({"a": [1, 2]}, {"data": {"group": [1, 1]}}, "N is still 3"),
        ({"a": [1, 2]}, {"data": {"group": [1, 1, 2, 2]}}, 'Give "N": 4'),
        ({"a": [1, 2]}, {"data": {"N": 5}}, "The new data gives N"),
        ({"a": [1, 2]}, {"data": {"N": 1, "group": ["wets"]}}, "Did you mean 'west'"),
        ({"a": [1, 2]}, {"monitor": "Y"}, "Did you mean y"),
    ],
)
def test_faults_are_named(fit, options, message):
    with pytest.raises(jg.ModelError, match=message):
        grouped().predict(fit_at(**fit), **options)


def test_an_old_covariate_does_not_pair_with_new_ones():
    model = jg.Model("model { for (i in 1:N) { y[i] ~ dnorm(u[i] + v[i], 1) } }", {"N": 2, "u": [1, 2], "v": [1, 2]})
    with pytest.raises(jg.DataError, match="v still holds the 2 fitted cases"):
        model.predict(fit_at(b=1), {"N": 1, "u": [5]})


def test_a_misspelt_covariate_is_reported():
    with pytest.warns(jg.ModelWarning, match="new data X. The model has x"):
        examples.load("line").predict(fit_at(alpha=1, beta=2, tau=4), {"X": [1]})


@pytest.mark.parametrize("data", [None, {"y": [50, 50]}])
def test_the_prior_predictive_ignores_the_responses(data):
    code = (
        "model { for (i in 1:2) { y[i] ~ dnorm(m + b[i], 1); b[i] ~ dnorm(0, 1) }; m ~ dnorm(3, 0.5); twice <- 2 * m }"
    )
    result = jg.Model(code, data).simulate(DRAWS, seed=1, fixed={"b": [10, np.nan]})
    assert set(result["prior"].data_vars) == {"m", "b", "twice"}
    assert_normal(flat(result, "twice", "prior"), 6, np.sqrt(8))
    y, m = flat(result, "y", "prior_predictive"), flat(result, "m", "prior")
    assert_normal(y - m[:, None], [10, 0], np.sqrt([1, 2]))


def test_a_simulated_indicator_follows_its_latent_value():
    code = "model { for (i in 1:2) { z[i] ~ dnorm(m, 1); y[i] ~ dinterval(z[i], c(0, 1)) }; m ~ dnorm(0, 1) }"
    result = jg.Model(code, {"y": [2, 2]}).simulate(DRAWS, seed=1)
    y, z = (flat(result, name, "prior_predictive") for name in "yz")
    assert np.array_equal(y, np.digitize(z, [0, 1]))
    assert stats.kstest(z[:, 0] / np.sqrt(2), "norm").pvalue > 1e-4


def test_simulation_reports_what_it_cannot_draw():
    model = jg.Model("model { y ~ dnorm(0, t); t ~ dnorm(m, 1); m ~ dflat() }", {"y": 1})
    with pytest.raises(jg.ModelError, match="improper prior"):
        model.simulate()
    with pytest.raises(jg.ModelError, match="draws must be"):
        model.simulate(0)
    with pytest.warns(jg.ModelWarning, match="y is NaN in"):
        model.simulate(100, seed=1, fixed={"m": 0})
