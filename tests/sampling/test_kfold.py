"""Cross-validation, held-out scores and fixed unknowns, against closed forms."""

import numpy as np
import pytest
from scipy import stats

import jaxgibbs as jg
from jaxgibbs.predict.folds import Folds
from jaxgibbs.results.fit import make_fit

pytestmark = pytest.mark.filterwarnings("error::jaxgibbs.errors.ModelWarning")

RNG = np.random.default_rng(1)
X = RNG.normal(size=(24, 2))
Y = X @ [1.0, -1.0] + RNG.normal(size=24)
RIDGE = "model { for (i in 1:N) { y[i] ~ dnorm(inprod(x[i, ], b), tau) }; for (j in 1:2) { b[j] ~ dnorm(0, 2) }; %s }"
QUICK = {"warmup": 50, "progress": False}


def ridge_scores(train, test):
    predictive = jg.closed_form.bayesian_ridge(X[train], Y[train], phi=2, tau=1, intercept=False).predict(X[test])
    return stats.norm.logpdf(Y[test], predictive.mean, predictive.sd)


def check(result, exact):
    assert result.converged and result.mcse < 0.15 and abs(result.elpd - exact.sum()) < 4 * result.mcse
    assert np.abs(result.pointwise - exact).max() < 4 * result.mcse


def test_ridge_folds_and_their_comparison():
    model = jg.Model(RIDGE % "tau <- 1", {"N": 24, "x": X, "y": Y})
    result, exact = model.kfold(4, **QUICK), np.empty(24)
    for fold in range(1, 5):
        exact[result.folds == fold] = ridge_scores(result.folds != fold, result.folds == fold)
    check(result, exact)
    assert np.bincount(result.folds).tolist() == [0, 6, 6, 6, 6]
    assert result.se == pytest.approx(np.sqrt(24) * exact.std(ddof=1), rel=0.02)
    noise = model.with_data({"x": X[::-1]}).kfold(result.folds, **QUICK)
    table, gaps = jg.compare({"noise": noise, "signal": result}), noise.pointwise - result.pointwise
    assert list(table.index) == ["signal", "noise"]
    assert table.loc["noise", ["elpd_diff", "se_diff"]].tolist() == pytest.approx(
        [gaps.sum(), 24**0.5 * gaps.std(ddof=1)]
    )
    with pytest.warns(jg.ConvergenceWarning, match="fold [1-4]"):
        short = model.with_data({"y": Y + 1}).kfold(4, draws=20, **QUICK)
    assert not short.converged and "may be wrong" in str(short)
    with pytest.raises(jg.ModelError, match="different observations"):
        jg.compare({"one": result, "other": short})


def test_a_fixed_precision_is_a_parameter_in_all_that_follows():
    train, test = np.arange(18), np.arange(18, 24)
    model = jg.Model(RIDGE % "tau ~ dgamma(1, 1)", {"N": 18, "x": X[train], "y": Y[train]})
    fit = model.sample(fixed={"tau": 1}, seed=1, log_likelihood=True, **QUICK)
    assert (fit["posterior"]["tau"] == 1).all() and list(fit["observed_data"].data_vars) == ["y"]
    longer = model.extend(fit, 10, progress=False)
    assert longer["log_likelihood"]["y"].shape == (4, 1010, 18) and "tau" not in str(model.plan(longer))
    row = jg.compare({"ridge": model.log_likelihood(fit, {"N": 6, "x": X[test], "y": Y[test]})}).iloc[0]
    assert abs(row["elpd"] - ridge_scores(train, test).sum()) < 4 * row["mcse"] < 0.2
    evidence = model.marginal_likelihood(fit)
    exact = stats.multivariate_normal(cov=X[train] @ X[train].T / 2 + np.eye(18)).logpdf(Y[train])
    assert abs(evidence.log - exact) < 4 * evidence.mcse < 0.02


def test_folds_hold_the_fixed_unknowns():
    model = jg.Model(RIDGE % "tau ~ dgamma(100, 1)", {"N": 24, "x": X, "y": Y})
    first = np.arange(24) < 12
    result = model.kfold(first, fixed={"tau": 1}, inits={"tau": 5}, **QUICK)
    check(result, np.concatenate([ridge_scores(~first, first), ridge_scores(first, ~first)]))
    with pytest.raises(jg.ModelError, match="y cannot be fixed"):
        model.with_data({"y": [np.nan, *Y[1:]]}).kfold(2, fixed={"y": [0, *[np.nan] * 23]})


def test_a_known_state_does_not_give_its_held_out_response_away():
    y = np.array([0, 3, 0, 2, 5, 0])
    code = "model { for (i in 1:6) { y[i] ~ dpois(2 * z[i]); z[i] ~ dbern(p) }; p ~ dbeta(4000, 4000) }"
    model = jg.Model(code, {"y": y, "z": np.where(y > 0, 1, np.nan)})
    exact = np.log((stats.poisson.pmf(y, 2) + (y == 0)) / 2)
    with pytest.warns(jg.ModelWarning, match="known cells of z"):
        assert model.kfold(2, **QUICK).pointwise == pytest.approx(exact, abs=0.005)
    dic = model.dic(make_fit({"posterior/p": np.full((1, 2), 0.5)}, {}))
    assert dic.mean_deviance == pytest.approx(-2 * exact.sum())
    assert dic.points.loc["y[2]", "fitted"] == pytest.approx(2)


def test_beta_binomial_scores():
    r, n = np.array([3, 7, 4, 9, 0, 5]), np.array([10, 12, 9, 15, 4, 11])
    model = jg.Model("model { for (i in 1:N) { r[i] ~ dbin(p, n[i]) }; p ~ dbeta(2, 3) }", {"N": 6, "r": r, "n": n})
    exact = stats.betabinom.logpmf(r, n, 2 + r.sum() - r, 3 + (n - r).sum() - (n - r))
    check(model.kfold(6, **QUICK), exact)
    rest = model.with_data({"N": 5, "r": r[1:], "n": n[1:]})
    draws = make_fit({"posterior/p": np.random.default_rng(1).beta(27, 29, (4, 1000))}, {})
    row = jg.compare({"rest": rest.log_likelihood(draws, {"N": 1, "r": r[:1], "n": n[:1]})}).iloc[0]
    assert abs(row["elpd"] - exact[0]) < 4 * row["mcse"] < 0.05


def test_the_effects_of_a_held_out_group_are_integrated_out():
    code = """model {
      for (i in 1:20) { y[i] ~ dnorm(u[g[i]], 16) }
      for (j in 1:4) { u[j] ~ dnorm(m, 1) }
      m ~ dnorm(0, 1)
    }"""
    g = np.tile(np.arange(4), 5)
    y = np.array([-1.0, 0, 0.5, 2])[g] + np.random.default_rng(1).normal(0, 0.25, 20)
    model, covariance = (
        jg.Model(code, {"y": y, "g": np.array(list("abcd"))[g]}),
        1.0 + (g == g[:, None]) + np.eye(20) / 16,
    )

    def density(rows):
        return stats.multivariate_normal(cov=covariance[np.ix_(rows, rows)]).logpdf(y[rows])

    each = [density((g != g[i]) | (np.arange(20) == i)) - density(g != g[i]) for i in range(20)]
    result = model.kfold("g", **QUICK)
    assert result.folds[:4].tolist() == list("abcd") and result.converged
    assert abs(result.elpd - sum(each)) < 4 * result.mcse < 1
    check(model.kfold(4, by="g", joint=True, **QUICK), np.array([density(g >= 0) - density(g != j) for j in range(4)]))


def training(code, data, folds, **options):
    return Folds(jg.Model(code, data)._compiled, folds, options.get("by"), options.get("responses"), 1).training()[1]


def test_all_the_evidence_of_a_case_is_held_out():
    code = """model {
      for (i in 1:3) { x[i] ~ dnorm(a, 1); t[i] ~ dexp(exp(a * x[i])); c[i] ~ dinterval(t[i], 2) }
      a ~ dnorm(0, 1)
    }"""
    data = {"x": [1, 2, 3], "t": [1, None, 0.5], "c": [0, 1, 0]}
    batch = training(code, data, [1, 2, 1])
    assert set(batch) == {"t", "c"} and np.isnan(batch["c"]).tolist() == [[True, False, True], [False, True, False]]
    assert np.isnan(training(code, data, [1, 2, 1], responses=["x", "t"])["x"]).sum() == 3
    made = "data { for (i in 1:2) { y[i] <- log(w[i]) } } model { for (i in 1:2) { y[i] ~ dnorm(a, 1) }; a ~ dflat() }"
    assert np.array_equal(training(made, {"w": [1, 1]}, [1, 2])["y"], [[np.nan, 0], [0, np.nan]], equal_nan=True)
    with pytest.warns(jg.ModelWarning, match=r"y\[3\] reads a response that is held out"):
        training("model { for (i in 2:3) { y[i] ~ dnorm(a * y[i - 1], 1) }; a ~ dflat() }", {"y": [1, 2, 3]}, [1, 1, 2])


@pytest.mark.parametrize(
    ("bounds", "folds", "options", "reason"),
    [
        ("", 4, {}, "from 2 to the number of cases, 3"),
        ("", [1, 2], {}, r"shape \(2,\), but y has \(3,\)"),
        ("", [1, np.nan, 2], {}, r"NA for y\[2\]"),
        ("", [1, 1, 1], {}, "one fold"),
        ("", [1, 2, 2], {"by": [1, 1, 2]}, "in several folds"),
        ("", 2, {"by": "site"}, "site, which is not data"),
        ("", 2, {"responses": "a"}, "not an observed variable"),
        ("I(0, )", 2, {}, r"y\[1\] cannot be held out"),
    ],
)
def test_refusals(bounds, folds, options, reason):
    code = f"model {{ for (i in 1:3) {{ y[i] ~ dnorm(a, 1) {bounds} }}; a ~ dnorm(0, 1) }}"
    with pytest.raises(jg.ModelError, match=reason):
        training(code, {"y": [1, 2, 3]}, folds, **options)
