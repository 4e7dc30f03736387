"""Residual deviances, leverages, the log prior and the scores of batches, against NumPy on the same draws."""

import warnings

import arviz as az
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxgibbs as jg
from jaxgibbs.plots import report
from jaxgibbs.plots.checks import Replicates
from jaxgibbs.predict.comparison import leave_one_out
from jaxgibbs.results.fit import as_tree, make_fit

pytestmark = pytest.mark.filterwarnings("error::jaxgibbs.errors.ModelWarning")

TWO = """model {
  for (i in 1:3) { r[i] ~ dbin(ilogit(a + u[i]), n[i]); u[i] ~ dnorm(0, tau) }
  for (j in 1:2) { y[j] ~ dnorm(a, 4) }
  a ~ dnorm(0, 1); tau ~ dgamma(2, 1)
}"""
R, N, Y = np.array([0, 4, 9]), np.array([10, 10, 12]), np.array([0.3, -0.6])
RNG = np.random.default_rng(1)
A, U, TAU = RNG.normal(0, 0.3, (2, 300)), RNG.normal([-1, 0, 1], 0.3, (2, 300, 3)), RNG.gamma(3, 0.5, (2, 300))
MODEL = jg.Model(TWO, {"r": R, "n": N, "y": Y})
FIT = make_fit({"posterior/a": A, "posterior/u": U, "posterior/tau": TAU}, {})


def test_residual_deviances_and_leverages_by_response():
    def deviance(fitted):
        return 2 * (special.xlogy(R, R / fitted) + special.xlogy(N - R, (N - R) / (N - fitted)))

    fitted, dic = N * special.expit(A[..., None] + U).reshape(-1, 3), MODEL.dic(FIT)
    residual = np.r_[deviance(fitted).mean(axis=0), 4 * np.mean((Y - A.reshape(-1, 1)) ** 2, axis=0)]
    leverage = residual - np.r_[deviance(fitted.mean(axis=0)), 4 * (Y - A.mean()) ** 2]
    points, means = dic.points, np.r_[fitted.mean(axis=0), A.mean(), A.mean()]
    assert list(points.index) == ["r[1]", "r[2]", "r[3]", "y[1]", "y[2]"]
    signed = np.sign(np.r_[R, Y] - means) * np.sqrt(residual)
    assert_allclose(
        points[["residual_deviance", "leverage", "fitted", "residual"]].T, [residual, leverage, means, signed]
    )
    assert_allclose(dic.responses["pD"], [leverage[:3].sum(), leverage[3:].sum(), dic.fitted_penalty])
    assert dic.responses.loc["total", "DIC"] == pytest.approx(dic.fitted_dic) and "residual_deviance" in str(dic)


def test_vectors_have_them_too_and_a_censored_case_has_none():
    code = "model { k ~ dmulti(w * c(1, 1, a), 6); t ~ dexp(a); c ~ dinterval(t, 1); a ~ dexp(1) }"
    k, a = np.array([0, 2, 4]), np.array([1.0, 3])
    dic = jg.Model(code, {"k": k, "w": [2, 2, 2], "c": 1}).dic(make_fit({"posterior/a": a[None]}, {}))
    fitted = 6 * np.c_[[1, 1], [1, 1], a] / (2 + a[:, None])
    residual, at_mean = (2 * special.xlogy(k, k / x).sum(axis=-1).mean() for x in (fitted, fitted.mean(axis=0)))
    assert_allclose(dic.responses.loc["k", ["residual_deviance", "pD"]], [residual, residual - at_mean])
    assert np.isnan(dic.fitted_dic) and np.isfinite(dic.dic)


def test_a_trick_is_named_in_a_comparison():
    code = "model { for (i in 1:2) { z[i] ~ dpois(%s) }; a ~ dnorm(0, 1) }"
    fit = make_fit({"posterior/a": A}, {})
    real = jg.Model(code % "exp(a)", {"z": [0, 0]}).dic(fit)
    with pytest.warns(jg.ModelWarning, match="z looks like the zeros or ones trick"):
        trick = jg.Model(code % "100 - logdensity.norm(i, a, 1)", {"z": [0, 0]}).dic(fit)
    with pytest.warns(jg.ModelWarning, match="z in trick looks like"):
        assert jg.compare({"trick": trick, "real": real})["trick"].to_dict() == {"real": "", "trick": "z"}


def test_arviz_checks_the_priors_and_each_of_several_responses(tmp_path):
    from arviz_stats import psense

    jg.save(MODEL.predict(MODEL.log_likelihood(FIT), seed=1), tmp_path / "fit.nc")
    fit = jg.load(tmp_path / "fit.nc")
    assert_allclose(fit["log_prior"]["u"], stats.norm.logpdf(U, 0, TAU[..., None] ** -0.5))
    assert_allclose(fit["log_prior"]["tau"], stats.gamma.logpdf(TAU, 2))
    with warnings.catch_warnings(action="ignore"):
        for group in ("prior", "likelihood"):
            assert psense(as_tree(fit), var_names=["a"], group=group)["a"] > 0
        pit = az.loo_pit(fit, y="y") if az.__version__.startswith("0.") else az.loo_pit(fit)["y"]
        assert az.loo(fit).n_data_points == 5
    assert pit[1] < 0.5 < pit[0]
    lacking = make_fit({"posterior/a": A, "posterior/u": U}, {})
    with pytest.raises(jg.ModelError, match="no draws of tau, which the log prior needs"):
        MODEL.log_prior(MODEL.log_likelihood(lacking))


def test_each_data_set_of_a_batch_is_scored_and_predicted_as_its_own():
    code = "model { for (i in 1:N) { y[i] ~ dnorm(b * x[i], 1.0E4) }; b ~ dnorm(0, 1) }"
    nan = np.nan
    xs, ys = np.array([[1.0, 2, 3], [2, 1, nan], [1, 2, 3]]), np.array([[1.0, 2, 3], [4, 2, nan], [3, 6, 9]])
    b = np.random.default_rng(1).normal([1, 2, 3], 0.01, (2, 50, 3))
    constants = {"observed_data/y": ys, "constant_data/x": xs}
    fit = make_fit({"posterior/b": b}, {}, batch=True, constants=constants, batched=constants)
    model, mean = jg.Model(code, {"N": 3, "x": xs[0]}), b[..., None] * xs
    wanted = stats.norm.logpdf(ys, mean, 0.01)
    assert_allclose(model.log_likelihood(fit)["log_likelihood"]["y"], wanted)
    dic = model.dic(fit.sel(dataset=[2, 3]))
    assert_allclose(dic.mean_deviance, -2 * np.nansum(wanted, axis=3).mean(axis=(0, 1))[1:])
    assert dic[2].size == 2 and dic[2].fitted_penalty == pytest.approx(dic[2].plug_in_penalty)
    replicates = model.predict(fit, seed=1)["posterior_predictive"]["y"].values
    assert_allclose(replicates, mean, atol=0.05)
    assert abs(np.corrcoef((replicates - mean)[:, :, [0, 2]].swapaxes(0, 2).reshape(2, -1))[0, 1]) < 0.25
    new = np.array([[5.0, 6], [7, 8], [9, 10]])
    assert_allclose(model.predict(fit, {"N": 2, "x": new})["predictions"]["y"], b[..., None] * new, atol=0.05)
    held_out = model.log_likelihood(fit, {"N": 2, "x": [5, 6], "y": new})["log_likelihood"]["y"]
    assert_allclose(held_out, stats.norm.logpdf(new, b[..., None] * [5, 6], 0.01))
    with pytest.raises(jg.ModelError, match="another model"):
        jg.Model(code.replace("b * x", "b + x"), {"N": 3, "x": xs[0]}).dic(
            make_fit({"posterior/b": b}, {"model": code}, batch=True, constants=constants, batched=constants)
        )


def test_data_sets_of_different_sizes_keep_their_own_centres():
    code = "model { for (i in 1:N) { y[i] ~ dnorm(b * (x[i] - mean(x[])), 1.0E4) }; b ~ dnorm(0, 1) }"
    xs = {"a": np.array([1.0, 2, 6]), "b": np.array([0.0, 4]), "c": np.array([5.0, 3, 7])}
    table = pd.concat([pd.DataFrame({"trial": name, "x": x, "y": x - x.mean()}) for name, x in xs.items()])
    model = jg.Model(code, {"N": 3, "x": xs["a"]})
    fit = model.sample_batch(table, 20, 5, 1, seed=1, by="trial", progress=False, check_convergence=False)
    scores, new = model.log_likelihood(fit)["log_likelihood"]["y"], model.predict(fit, {"N": 1, "x": [9]}, "y", 1)
    for name, x in xs.items():
        b, centred = fit["posterior"]["b"].sel(dataset=name).values[..., None], x - x.mean()
        own = scores.sel(dataset=name).dropna("y_dim_0")
        assert_allclose(own, stats.norm.logpdf(centred, b * centred, 0.01))
        assert_allclose(new["predictions"]["y"].sel(dataset=name), b * (9 - x.mean()), atol=0.05)
    assert model.dic(fit)["b"].size == 2
    alone = model.with_data({"N": 2, "x": xs["b"], "y": [-2, 2]})
    assert alone.dic(fit.sel(dataset="b")).dic == pytest.approx(model.dic(fit)["b"].dic)
    with pytest.raises(jg.ModelError, match="other data"):
        alone.dic(fit.sel(dataset="c"))


def test_the_report_checks_the_model_against_its_data():
    assert "share of zeros of r" in report._predictive_checks(MODEL._compiled, FIT)
    elpd = leave_one_out(MODEL.log_likelihood(FIT)).pointwise.sum()
    assert f"density of {elpd:.1f} " in report._leave_one_out(MODEL._compiled, FIT)
    observed, _, _, p = Replicates("y", np.array([0.0, 2]), np.array([[0.0, 1], [1, 1], [1, 3], [2, 4]])).statistics()[
        "mean"
    ]
    assert (observed, p) == (1, 0.625)
