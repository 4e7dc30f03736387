"""The closed forms against statsmodels, scikit-learn, published figures and exact arithmetic."""

import json
import re
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, DotProduct, WhiteKernel
from sklearn.linear_model import Ridge

from jaxgibbs import examples
from jaxgibbs.closed_form import bayesian_ridge, ols, ridge
from jaxgibbs.errors import ModelError


def simulate(rows=40, columns=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(2, 1, (rows, columns)) + rng.normal(size=(rows, 1))
    return x, 3 + x @ rng.normal(size=columns) + rng.normal(size=rows)


def test_ols_gives_the_published_stack_loss_fit():
    data = json.loads(examples.files("stacks_a")[1][0].read_text())
    fit = ols(data["x"], data["Y"])
    assert_allclose(fit.coefficients, [-39.91967442, 0.71564020, 1.29528612, -0.15212252], rtol=1e-7)
    assert fit.degrees_of_freedom == 17


@pytest.mark.parametrize("intercept", [True, False])
def test_ols_matches_statsmodels(intercept):
    x, y = simulate()
    fit, want = ols(x, y, intercept=intercept), sm.OLS(y, sm.add_constant(x) if intercept else x).fit()
    assert_allclose(fit.coefficients, want.params, rtol=1e-10)
    assert_allclose(fit.covariance, want.cov_params(), rtol=1e-10)
    assert_allclose(fit.standard_errors, want.bse, rtol=1e-10)
    assert_allclose(fit.residuals, want.resid, atol=1e-11)
    assert fit.sigma**2 == pytest.approx(want.scale)


def test_ols_is_accurate_where_the_normal_equations_are_singular():
    # The columns differ by 2^-27, so X'X has a condition number past 1 / eps. The data are exact in binary.
    x = np.column_stack([np.arange(20), np.arange(20) + 2.0**-27 * (np.arange(20) % 3)])
    assert np.linalg.cond(x.T @ x) > 1e15
    assert_allclose(ols(x, 1 + x @ [2, 3]).coefficients, [1, 2, 3], rtol=1e-5)


def test_the_units_of_a_column_do_not_matter():
    x, y = simulate()
    units = np.array([1e-100, 1, 1e20, 1e100])
    assert_allclose(ols(x * units, y).coefficients * [1, *units], ols(x, y).coefficients, rtol=1e-10)


def test_a_saturated_fit_has_no_error_estimate():
    fit = ols([0, 2], [1, 5])
    assert_allclose(fit.coefficients, [1, 2])
    assert np.isnan(fit.sigma)
    assert np.isnan(fit.standard_errors).all()


def test_a_response_of_zeros_gives_zeros():
    assert_allclose(ols(simulate()[0], np.zeros(40)).coefficients, 0)


def test_tables_are_accepted():
    x, y = simulate()
    table = pd.DataFrame(x).assign(y=y).convert_dtypes()
    assert_allclose(ols(table.drop(columns="y"), table[["y"]]).coefficients, ols(x, y).coefficients)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda x: 0.1 * x[:, 0] - 7 * x[:, 2], "dependent: x[, 1], x[, 3], x[, 5]\n"),
        (lambda x: np.full(len(x), 0.3), "dependent: the intercept, x[, 5]\n"),
        (lambda x: np.zeros(len(x)), "x[, 5] is all zeros"),
        (lambda x: np.eye(len(x)), "40 rows cannot determine 45 coefficients"),
    ],
)
def test_dependent_columns_are_named_unless_a_penalty_separates_them(extra, message):
    x, y = simulate()
    x = np.column_stack([x, extra(x)])
    for unpenalised in (lambda: ols(x, y), lambda: ridge(x, y, 0), lambda: bayesian_ridge(x, y, phi=0, tau=1)):
        with pytest.raises(ModelError, match=re.escape(message)):
            unpenalised()
    want = Ridge(alpha=0.5, solver="svd").fit(x, y)
    assert_allclose(ridge(x, y, 0.5), [want.intercept_, *want.coef_], atol=1e-10)


@pytest.mark.parametrize("penalty", [0, 1e-3, 2.5, 1e6])
def test_ridge_matches_scikit_learn(penalty):
    x, y = simulate()
    free = Ridge(alpha=penalty, solver="svd").fit(x, y)
    assert_allclose(ridge(x, y, penalty), [free.intercept_, *free.coef_], rtol=1e-9)
    shrunk = Ridge(alpha=penalty, solver="svd", fit_intercept=False)
    assert_allclose(ridge(x, y, penalty, intercept=False), shrunk.fit(x, y).coef_, rtol=1e-9)
    assert_allclose(ridge(x, y, penalty, penalize_intercept=True), shrunk.fit(sm.add_constant(x), y).coef_, rtol=1e-9)


def test_a_huge_penalty_keeps_the_digits_of_a_tiny_coefficient():
    exact = Fraction(1 * 2 + 2 * 3 + 3 * 7, 1 + 4 + 9 + 10**30)  # x'y / (x'x + penalty)
    assert_allclose(ridge([1, 2, 3], [2, 3, 7], 1e30, intercept=False), [float(exact)], rtol=1e-12)


def test_a_flat_prior_gives_least_squares():
    x, y = simulate()
    want = sm.OLS(y, sm.add_constant(x)).fit()
    posterior = bayesian_ridge(x, y, phi=0, tau=1 / want.scale)
    assert_allclose(posterior.mean, want.params, rtol=1e-10)
    assert_allclose(posterior.sd, want.bse, rtol=1e-10)


def test_the_posterior_mean_is_ridge_with_penalty_phi_over_tau():
    x, y = simulate()
    want = Ridge(alpha=3 / 0.2).fit(x, y)
    assert_allclose(bayesian_ridge(x, y, phi=3, tau=0.2).mean, [want.intercept_, *want.coef_], rtol=1e-10)


def test_the_posterior_is_proportional_to_prior_times_likelihood():
    x, y = simulate()
    posterior = bayesian_ridge(x, y, phi=3, tau=0.2, intercept_precision=0.05)
    points = np.random.default_rng(1).normal(size=(50, 5))  # more than the 21 terms of a quadratic in 5 unknowns
    prior = stats.norm.logpdf(points, scale=np.array([0.05, 3, 3, 3, 3]) ** -0.5).sum(axis=1)
    likelihood = stats.norm.logpdf(y, points @ sm.add_constant(x).T, 0.2**-0.5).sum(axis=1)
    gap = prior + likelihood - stats.multivariate_normal(posterior.mean, posterior.covariance).logpdf(points)
    assert np.ptp(gap) < 1e-8


@pytest.mark.parametrize(("rows", "intercept"), [(40, True), (40, False), (3, True)])
def test_the_predictive_matches_a_gaussian_process_with_a_linear_kernel(rows, intercept):
    (x, y), (new, _) = simulate(rows), simulate(6, seed=1)
    phi, tau = 3.0, 0.2
    kernel = ConstantKernel(1 / phi) * DotProduct(1.0 if intercept else 1e-12) + WhiteKernel(1 / tau)
    process = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(x, y)
    mean, covariance = process.predict(new, return_cov=True)

    predictive = bayesian_ridge(x, y, phi=phi, tau=tau, intercept=intercept, intercept_precision=phi).predict(new)
    sd = np.sqrt(np.diag(covariance))
    assert_allclose(predictive.mean, mean, rtol=1e-9)
    assert_allclose(predictive.covariance, covariance, rtol=1e-9)
    assert_allclose(predictive.sd, sd, rtol=1e-9)
    assert_allclose(predictive.interval(0.8), stats.norm.interval(0.8, mean, sd), rtol=1e-9)


X, Y = [[1, 2], [2, 1], [3, 5], [4, 4]], [1, 2, 3, 5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ols(X, Y[:3]), "x has 4 rows, but y has 3 values"),
        (lambda: ols(X, X), "y must be a vector"),
        (lambda: ols([X], Y), "x must be a vector or a matrix"),
        (lambda: ols(3, Y), "x must be a vector or a matrix"),
        (lambda: ols(None, Y), "x is nan"),
        (lambda: ols([], []), "nothing to fit"),
        (lambda: ols([[1, 2], [3]], [1, 2]), "x must be a rectangular array"),
        (lambda: ols(X, list("1234")), "y must be a rectangular array of real numbers"),
        (lambda: ols(X, np.array(Y) * 1j), "complex128"),
        (lambda: ols(X, [1, pd.NA, 3, 4]), "none missing"),
        (lambda: ols(X, [1, None, 3, 4]), "y[2] is nan"),
        (lambda: ols(X, np.ma.masked_equal(Y, 3)), "y[3] is nan"),
        (lambda: ols([*X[:3], [4, np.inf]], Y), "x[4, 2] is inf"),
        (lambda: ridge(X, Y, -1), "penalty must be 0 or more, but is -1"),
        (lambda: ridge(X, Y, np.nan), "penalty must be one finite number"),
        (lambda: ridge(X, Y, [1, 2]), "penalty must be one finite number"),
        (lambda: bayesian_ridge(X, Y, phi=1, tau=0), "tau must be above 0"),
        (lambda: bayesian_ridge(X, Y, phi="1", tau=1), "phi must be one finite number"),
        (lambda: bayesian_ridge(X, Y, phi=1e200, tau=1e-200), "overflows"),
        (lambda: bayesian_ridge(X, Y, phi=1, tau=1, intercept_precision=-2), "intercept_precision must be 0 or more"),
        (lambda: bayesian_ridge(X, Y, phi=1, tau=1).predict([1, 2]), "the fit has 2 covariates"),
        (lambda: bayesian_ridge(X, Y, phi=1, tau=1).predict(X).interval(95), "probability must be below 1"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        call()
