"""Which draws a prediction takes from the fit: those of the same cases, and of parameters whose prior is as it was."""

import numpy as np
import pandas as pd
import pytest
from test_predict import DRAWS, assert_normal, fit_at, flat

import jaxgibbs as jg
from jaxgibbs.results.fit import make_fit

BASKETS = """model {
  for (j in 1:J) { y[j] ~ dnorm(theta[j], n[j]); theta[j] ~ dnorm(m, 1); gain[j] <- theta[j] - target[j] }
  m ~ dnorm(0, 1)
}"""
THETA = [10, 20, 30]


def baskets(n=(4, 4, 4)):
    return jg.Model(BASKETS, {"J": 3, "y": [0, 0, 0], "n": n, "target": [0, 0, 0]}), fit_at(theta=THETA, m=-5)


def simulated(result):
    return set(result["predictions"].attrs["simulated"].split(", ")) - {""}


def test_data_that_no_density_reads_never_makes_a_case_new():
    model, fit = baskets()
    assert (flat(model.predict(fit, {"target": [1, 2, 3]}, "gain"), "gain") == [9, 18, 27]).all()


def test_nor_do_the_covariates_of_rows_without_a_response():
    model = jg.Model(BASKETS, {"J": 3, "y": [0, 0, None], "n": [4, 4, 4], "target": [0, 0, 0]})
    assert_normal(flat(model.predict(fit_at(theta=THETA, m=-5), {"n": [4, 4, 1]}, seed=1), "y"), THETA, [0.5, 0.5, 1])


def test_cases_decides_where_the_data_could_mean_either():
    model, fit = baskets()
    assert_normal(flat(model.predict(fit, {"n": [1, 1, 1]}, seed=1, cases="same"), "y"), THETA, 1)
    assert_normal(flat(model.predict(fit, {"n": [1, 1, 1]}, seed=1, cases="new"), "y"), -5, np.sqrt(2))
    assert_normal(flat(model.predict(fit, seed=1, cases="new"), "y", "posterior_predictive"), -5, np.sqrt(1.25))
    with pytest.raises(jg.ModelError, match="cases cannot be 'old'"):
        model.predict(fit, cases="old")


@pytest.mark.parametrize("data", [{"n": [1, 1, 1]}, {"J": 4, "n": [1, 1, 1, 2]}, {"J": 1, "n": [4]}])
def test_unset_the_error_names_both(data):
    model, fit = baskets()
    with pytest.raises(jg.DataError, match=r'(?s)cases="same".*theta.*cases="new"'):
        model.predict(fit, data)


def test_some_data_can_only_mean_one_thing():
    model, fit = baskets(n=[1, 2, 3])
    assert_normal(flat(model.predict(fit, {"J": 1, "n": 4}, seed=1), "y"), -5, np.sqrt(1.25))
    assert_normal(flat(model.predict(fit, {"J": 4, "n": [5, 6, 7, 8]}, "theta", 1), "theta"), -5, 1)
    theta = flat(model.predict(fit, {"J": 4, "n": [1, 2, 3, 4]}, "theta", 1), "theta")
    assert (theta[:, :3] == THETA).all()
    assert_normal(theta[:, 3], -5, 1)


def test_labels_say_which_cases_are_the_fitted_ones():
    table = pd.DataFrame({"y": 0.0, "n": 4.0}, ["lung", "skin", "bone"])
    model = jg.Model(BASKETS.replace("target[j]", "1"), [table, {"J": 3}])
    result = model.predict(fit_at(theta=THETA, m=-5), {"J": 2, "n": pd.Series({"liver": 1, "bone": 1})}, seed=1)
    assert result["predictions"]["y"]["y_dim_0"].values.tolist() == ["liver", "bone"]
    assert_normal(flat(result, "y"), [-5, 30], np.sqrt([2, 1]))


def test_equal_sizes_are_not_one_plate():
    code = """model {
      for (i in 1:N) { u[i] ~ dnorm(0, 1); for (t in 1:T) { y[i, t] ~ dnorm(u[i] + b[t] * w[i, t] + x[t], 1) } }
      for (t in 1:T) { b[t] ~ dnorm(0, 1) }
    }"""
    data = {"N": 2, "T": 2, "x": [0, 1], "w": np.full((2, 2), 2), "y": np.zeros((2, 2))}
    model, fit = jg.Model(code, data), fit_at(u=[10, 20], b=[3, 4])
    assert simulated(model.predict(fit, {"x": [5, 6]}, cases="new")) == {"y", "b"}
    assert simulated(model.predict(fit, {"w": np.ones((2, 2))}, cases="new")) == {"y", "u"}
    model = jg.Model(code.replace("b[t] * w[i, t] + ", ""), {k: x for k, x in data.items() if k != "w"})
    assert_normal(flat(model.predict(fit, {"x": [5, 6]}, seed=1), "y"), [[15, 16], [25, 26]], 1)


def test_new_sites_of_an_occupancy_model_and_more_visits_to_the_old():
    code = """model {
      for (i in 1:N) {
        z[i] ~ dbern(ilogit(b * x[i]))
        for (k in 1:K) { y[i, k] ~ dbern(z[i] * p) }
      }
      b ~ dnorm(0, 1); p ~ dbeta(1, 1); occupied <- sum(z)
    }"""
    model = jg.Model(code, {"N": 3, "K": 2, "x": [1, 2, 3], "y": [[1, 0], [0, 0], [0, 0]], "z": [1, None, None]})
    fit = fit_at(z=[1, 0, 1], b=50, p=1)
    assert (flat(model.predict(fit, {"K": 3}), "y") == np.array([[1], [0], [1]]) * np.ones(3)).all()
    result = model.predict(fit, {"N": 4, "x": [-1, 5, 6, 7]}, ["y", "occupied"])
    assert (flat(result, "occupied") == 3).all() and flat(result, "y").dtype == np.int64


def test_a_longer_series_goes_on_from_its_observations():
    code = "model { for (t in 2:T) { y[t] ~ dnorm(r * y[t - 1] + x[t - 1], 1) }; r ~ dunif(0, 1) }"
    model = jg.Model(code, {"T": 3, "y": [8, 1, 4], "x": [0, 0]})
    draws = flat(model.predict(fit_at(r=0.5), {"T": 5, "x": [0, 0, 10, 0]}, seed=1), "y")
    assert (draws[:, :3] == [8, 1, 4]).all()
    assert_normal(draws[:, 3:], [12, 6], np.sqrt([1, 1.25]))


def test_a_shorter_horizon_keeps_the_fitted_states():
    code = """model {
      s[1] ~ dnorm(0, 1); for (t in 2:(T + H)) { s[t] ~ dnorm(s[t - 1] + push[t - 1], 1) }
      for (t in 1:T) { y[t] ~ dnorm(s[t], 1) }
    }"""
    model, fit = jg.Model(code, {"T": 2, "H": 3, "y": [0, 0], "push": np.zeros(4)}), fit_at(s=[1, 2, 3, 4, 5])
    s = flat(model.predict(fit, {"H": 2, "push": [0, 0, 10]}, "s", 1), "s")
    assert (s[:, :3] == [1, 2, 3]).all()
    assert_normal(s[:, 3], 13, 1)


ECONOMIC = """model {
  r ~ dbin(p, 20); p ~ dbeta(a, 1)
  spread ~ dunif(1, 2); utility ~ dnorm(0, spread)
  for (k in 1:2) { cost[k] ~ dnorm(tariff[k], 1) }
  benefit <- utility * p - sum(cost) - price
}"""


def economic(*names):
    rng = np.random.default_rng(0)
    draws = {name: rng.uniform(1, 2, (2, DRAWS // 2)) for name in ("p", "spread", "utility")}
    draws |= {"p": draws["p"] - 1, "cost": rng.normal(size=(2, DRAWS // 2, 2))}
    draws["benefit"] = draws["utility"] * draws["p"] - draws["cost"].sum(axis=-1)
    fit = make_fit({f"posterior/{name}": draws[name] for name in names or draws}, {})
    return jg.Model(ECONOMIC, {"r": 10, "a": 1, "tariff": [0, 0], "price": 0}), fit


def test_scenarios_pair_with_the_fit_draw_by_draw():
    model, fit = economic("p", "utility", "cost", "benefit")
    result = model.predict(fit, {"price": 100}, "benefit")
    assert flat(result, "benefit") == pytest.approx(flat(fit, "benefit", "posterior") - 100)
    assert not simulated(result)


def test_only_the_inputs_whose_distribution_changes_are_drawn_afresh():
    model, fit = economic()
    result = model.predict(fit, {"tariff": [0, 50]}, ["cost", "utility"], 1)
    assert (flat(result, "cost")[:, 0] == flat(fit, "cost", "posterior")[:, 0]).all()
    assert_normal(flat(result, "cost")[:, 1], 50, 1)
    assert simulated(result) == {"cost"}
    assert simulated(model.predict(fit, {"spread": 1.5}, "benefit")) == {"utility"}


def test_an_input_that_the_fit_lacks_is_drawn_afresh_with_all_below_it():
    model, fit = economic("p", "utility", "cost", "benefit")
    with pytest.warns(jg.ModelWarning, match="no draws of spread, so fresh ones"):
        assert simulated(model.predict(fit, {"price": 1}, ["spread", "benefit"])) == {"spread", "utility"}


def test_new_data_cannot_change_a_prior_that_the_data_updated():
    model, fit = economic()
    with pytest.raises(jg.DataError, match=r"(?s)the new a changes the distribution of p.*Sample again"):
        model.predict(fit, {"a": 5}, "benefit")
    assert not simulated(model.predict(fit, {"a": 5}, "benefit", cases="same"))


def test_a_new_label_is_a_new_group_and_labels_its_results():
    code = "model { for (i in 1:N) { y[i] ~ dnorm(u[g[i]], 1) }; for (j in 1:J) { u[j] ~ dnorm(0, 1) } }"
    model, fit = jg.Model(code, {"N": 2, "J": 2, "g": ["Erie", "Huron"], "y": [0, 0]}), fit_at(u=[10, 20])
    result = model.predict(fit, {"J": 3, "g": ["Huron", "Alder"]}, ["y", "u"], 1)
    assert result["predictions"]["u"]["u_dim_0"].values.tolist() == ["Erie", "Huron", "Alder"]
    assert_normal(flat(result, "y"), [20, 0], np.sqrt([1, 2]))


def test_simulated_counts_are_integers():
    model = jg.Model("model { for (i in 1:2) { y[i] ~ dpois(rate) }; rate ~ dgamma(1, 1) }", {"y": [0, 2]})
    prior, posterior = model.simulate(10), model.predict(fit_at(rate=1))
    groups = (prior["prior_predictive"], prior["observed_data"], posterior["posterior_predictive"])
    assert {group["y"].dtype for group in groups} == {np.dtype(np.int64)}


def test_a_model_with_no_data_pairs_its_scenarios_too():
    model = jg.Model("model { u ~ dnorm(0, 1); benefit <- u - price }", {"price": 0})
    assert (flat(model.predict(fit_at(u=7), {"price": 2}, "benefit"), "benefit") == 5).all()


def test_responses_stay_as_observed_unless_the_new_data_bears_on_them():
    code = "model { r ~ dbin(p, n); p ~ dbeta(1, 1); later ~ dbin(p, m); total <- r + later }"
    model, fit = jg.Model(code, {"r": 3, "n": 10, "m": 5}), fit_at(p=1, later=5)
    assert (flat(model.predict(fit, {"m": 20}, "total"), "total") == 23).all()
    assert (flat(model.predict(fit, {"n": 20}, "total"), "total") == 25).all()


def test_a_fitted_effect_is_not_lost_when_a_constraint_moves_to_a_new_group():
    code = """model {
      for (i in 1:2) { y[i] ~ dnorm(a[g[i]], 1) }
      for (j in 1:(J - 1)) { a[j] ~ dnorm(0, 1) }; a[J] <- -sum(a[1:(J - 1)])
    }"""
    with pytest.raises(jg.DataError, match=r"a\[2\] is computed in the fit"):
        jg.Model(code, {"J": 2, "g": [1, 2], "y": [0, 0]}).predict(fit_at(a=[1, -1]), {"J": 3, "g": [2, 3]})
