"""Closed forms, optax and Gibbs side by side, each against an independent implementation.

    python scripts/benchmark_closed_form.py [--quick]

It needs statsmodels and scikit-learn, and exits with 1 if a row misses its tolerance. Times include compilation.
"""

from __future__ import annotations

import argparse
import functools
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import statsmodels.api as sm
from scipy import optimize, stats
from sklearn.linear_model import Lasso, Ridge

import jaxgibbs as jg
from jaxgibbs import closed_form, examples
from jaxgibbs.io.data import read_data

STACKS_OLS = [-39.91967442, 0.71564020, 1.29528612, -0.15212252]
STACKS_LAD = 42.08116
ALLIGATORS_G2, ALLIGATORS_FREEDOM = 17.0798, 12
PHI, TAU, DRAWS = 0.5, 0.1, 4000


@dataclass(frozen=True)
class Row:
    """The error is relative for a point estimate, and in Monte Carlo standard errors for Gibbs."""

    method: str
    reference: str
    error: float
    tolerance: float
    seconds: float

    @property
    def passed(self) -> bool:
        return bool(self.error <= self.tolerance)


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def relative(found: Any, wanted: Any) -> float:
    return float(np.max(np.abs(np.subtract(found, wanted) / wanted)))


def data_of(name: str) -> dict[str, np.ndarray]:
    return read_data(examples.files(name)[1]).values


def model_of(name: str, data: dict[str, Any]) -> jg.Model:
    return jg.Model.from_file(examples.files(name)[0], data)


def optimum(model: jg.Model, kind: str, **options: Any) -> tuple[dict[str, np.ndarray], float]:
    """Values that did not converge are NaN, which fails every tolerance."""
    best, seconds = timed(lambda: model.optimize(kind, **options))
    return {name: x if best.converged else np.nan * x for name, x in best.values.items()}, seconds


def simulated(rows: int, columns: int, collinear: bool) -> dict[str, Any]:
    """Collinear columns come in pairs with a correlation of 0.999999, and their units span six powers of ten."""
    rng = np.random.default_rng(rows + columns)
    x, units = rng.normal(size=(rows, columns)), np.ones(columns)
    if collinear:
        x[:, 1::2] = x[:, ::2] + 1.4e-3 * x[:, 1::2]
        units = np.logspace(-3, 3, columns)
    y = x @ rng.normal(size=columns) + rng.normal(size=rows) / np.sqrt(TAU)
    return {"N": rows, "P": columns, "x": x * units, "y": y}


def moment_rows(
    title: str, draws: np.ndarray, mean: np.ndarray, covariance: np.ndarray, seconds: float
) -> Iterator[Row]:
    """Whitened draws have mean 0 and covariance I. A correct sampler misses a tolerance once in 10,000 runs."""
    sd = np.sqrt(np.diag(covariance))
    white = np.linalg.solve(np.linalg.cholesky(covariance / np.outer(sd, sd)), ((draws - mean) / sd).T)
    size, count = white.shape
    lag = max(float(np.mean(white[:, 1:] * white[:, :-1])), 0.0)
    effective = count * (1 - lag) / (1 + lag)
    spread = (white @ white.T / count - np.eye(size)) / np.sqrt(1 + np.eye(size))
    for what, misses, tests in (("mean", white.mean(axis=1), size), ("covariance", spread, size * (size + 1) / 2)):
        error = float(np.abs(misses).max() * np.sqrt(effective))
        yield Row("Gibbs", f"exact {title} {what}", error, stats.norm.isf(5e-5 / tests), seconds)


def gibbs_rows(
    model: jg.Model, names: list[str], exact: closed_form.Posterior, new: dict[str, Any], design: np.ndarray
) -> Iterator[Row]:
    settings: dict[str, Any] = {"warmup": 100, "seed": 1, "progress": False, "check_convergence": False}
    fit, seconds = timed(lambda: model.sample(draws=DRAWS // 4, chains=4, monitor=names, **settings))
    draws = np.hstack([fit["posterior"][name].values.reshape(DRAWS, -1) for name in names])
    yield from moment_rows("posterior", draws, exact.mean, exact.covariance, seconds)
    group, seconds = timed(lambda: model.predict(fit, new, seed=2)["predictions"])
    (responses,), predictive = group.data_vars.values(), exact.predict(design)
    draws = responses.values.reshape(DRAWS, -1)
    yield from moment_rows("predictive", draws, predictive.mean, predictive.covariance, seconds)


def stacks_least_squares() -> Iterator[Row]:
    data = data_of("stacks_a")
    exact, seconds = timed(lambda: closed_form.ols(data["x"], data["Y"]))
    yield Row("closed form", "published OLS", relative(exact.coefficients, STACKS_OLS), 1e-6, seconds)
    values, seconds = optimum(examples.load("stacks_a"), "mle")
    found = np.r_[values["b0"], values["b"]]
    yield Row("optax MLE", "published OLS", relative(found, STACKS_OLS), 1e-6, seconds)
    wanted = sm.OLS(data["Y"], sm.add_constant(data["x"])).fit().params
    yield Row("optax MLE", "statsmodels OLS", relative(found, wanted), 1e-6, seconds)


def stacks_ridge() -> Iterator[Row]:
    """The model standardises x, and gives the intercept a precision of 1e-5."""
    data = data_of("stacks_d")
    centre, spread = data["x"].mean(axis=0), data["x"].std(axis=0, ddof=1)
    z = (data["x"] - centre) / spread
    exact, seconds = timed(lambda: closed_form.bayesian_ridge(z, data["Y"], phi=PHI, tau=TAU, intercept_precision=1e-5))
    stretch = np.r_[np.sqrt(PHI / 1e-5), 1, 1, 1]  # so that one penalty serves every column
    wanted = stretch * Ridge(PHI / TAU, fit_intercept=False).fit(sm.add_constant(z) * stretch, data["Y"]).coef_
    yield Row("closed form", "scikit-learn Ridge", relative(exact.mean, wanted), 1e-6, seconds)
    values, seconds = optimum(examples.load("stacks_d"), "map", fixed={"phi": PHI, "tau": TAU})
    yield Row(
        "optax MAP", "scikit-learn Ridge", relative(np.r_[values["beta0"], values["beta"]], wanted), 1e-6, seconds
    )
    new = np.array([[50.0, 18, 75], [65, 22, 85], [85, 28, 95]])
    model = model_of("stacks_d", data | {"phi": PHI, "tau": TAU})
    yield from gibbs_rows(model, ["beta0", "beta"], exact, {"N": 3, "x": new}, (new - centre) / spread)


def linear(rows: int, columns: int, collinear: bool) -> Iterator[Row]:
    data = simulated(rows, columns, collinear)
    x, y, model = data["x"], data["y"], model_of("ridge", data)
    wanted = sm.OLS(y, x).fit(method="qr").params
    fitted, seconds = timed(lambda: closed_form.ols(x, y, intercept=False))
    yield Row("closed form", "statsmodels OLS", relative(fitted.coefficients, wanted), 1e-6, seconds)
    values, seconds = optimum(model, "mle")
    yield Row("optax MLE", "statsmodels OLS", relative(values["beta"], wanted), 1e-6, seconds)
    wanted = Ridge(PHI / TAU, fit_intercept=False, solver="svd").fit(x, y).coef_
    found, seconds = timed(lambda: closed_form.ridge(x, y, PHI / TAU, intercept=False))
    yield Row("closed form", "scikit-learn Ridge", relative(found, wanted), 1e-6, seconds)
    values, seconds = optimum(model, "map", fixed={"phi": PHI, "tau": TAU})
    yield Row("optax MAP", "scikit-learn Ridge", relative(values["beta"], wanted), 1e-6, seconds)
    exact, new = closed_form.bayesian_ridge(x, y, phi=PHI, tau=TAU, intercept=False), 3 * x[:5]
    yield from gibbs_rows(model_of("ridge", data | {"phi": PHI, "tau": TAU}), ["beta"], exact, {"N": 5, "x": new}, new)


def least_absolute_sum(x: np.ndarray, y: np.ndarray) -> float:
    """By the dual linear programme: the greatest y'u with X'u = 0 and |u| <= 1."""
    return -optimize.linprog(-y, A_eq=(x / np.abs(x).max(axis=0)).T, b_eq=np.zeros(x.shape[1]), bounds=(-1, 1)).fun


def stacks_least_absolute() -> Iterator[Row]:
    data = data_of("stacks_b")
    values, seconds = optimum(examples.load("stacks_b"), "mle")
    total = np.abs(data["Y"] - values["b0"] - data["x"] @ values["b"]).sum()
    yield Row("optax MLE", "published sum (absolute)", abs(total - STACKS_LAD), 1e-4, seconds)
    wanted = least_absolute_sum(sm.add_constant(data["x"]), data["Y"])
    yield Row("optax MLE", "linear programme", relative(total, wanted), 1e-6, seconds)


def least_absolute(rows: int, columns: int) -> Iterator[Row]:
    data = simulated(rows, columns, True)
    values, seconds = optimum(model_of("least_absolute", data), "mle")
    total = np.abs(data["y"] - data["x"] @ values["beta"]).sum()
    yield Row("optax MLE", "linear programme", relative(total, least_absolute_sum(data["x"], data["y"])), 1e-6, seconds)


def lasso(rows: int, columns: int) -> Iterator[Row]:
    """A penalty that sets about a third of the coefficients to 0."""
    data, penalty = simulated(rows, columns, False), 0.4
    values, seconds = optimum(model_of("lasso", data), "map", fixed={"phi": penalty * rows * TAU, "tau": TAU})
    wanted = Lasso(penalty, fit_intercept=False, tol=1e-12, max_iter=100_000).fit(data["x"], data["y"]).coef_
    yield Row("optax MAP", "scikit-learn Lasso (absolute)", np.abs(values["beta"] - wanted).max(), 1e-4, seconds)


def generalised(name: str) -> Iterator[Row]:
    data = data_of(name)
    x, y = data["x"], data["y"]
    values, seconds = optimum(examples.load(name), "mle")
    if name == "softmax":
        found, wanted = values["beta"][:, 1:], sm.MNLogit(y, x).fit(method="newton", tol=1e-12, disp=False).params
    else:
        # The shape of a gamma does not move its coefficients, so the exponential has the same.
        counts = name in ("logistic", "binomial")
        family = sm.families.Binomial() if counts else sm.families.Gamma(sm.families.links.Log())
        response = np.c_[y, data.get("n", 1) - y] if counts else y
        found, wanted = values["beta"], sm.GLM(response, x, family).fit(method="newton", tol=1e-12).params
    yield Row("optax MLE", "statsmodels Newton-Raphson", relative(found, wanted), 1e-6, seconds)


def alligators() -> Iterator[Row]:
    """The multinomial logit is the Poisson model that has a level for each lake and size."""
    counts = data_of("alligators")["X"]
    values, seconds = optimum(examples.load("alligators"), "mle")
    yield Row("optax MLE", "published G2 (absolute)", abs(values["G2"] - ALLIGATORS_G2), 1e-4, seconds)
    lake, size, food = np.indices(counts.shape).reshape(3, -1)
    pairs = ((lake, size), (lake, food), (size, food))
    design = np.hstack([np.eye(20)[a * (b.max() + 1) + b] for a, b in pairs])
    basis = np.linalg.svd(design, full_matrices=False)[0][:, : np.linalg.matrix_rank(design)]
    poisson = sm.GLM(counts.ravel(), basis, sm.families.Poisson()).fit(tol=1e-12)
    yield Row("optax MLE", "statsmodels deviance", relative(values["G2"], poisson.deviance), 1e-6, seconds)
    estimated = sum(int(np.count_nonzero(values[name])) for name in ("alpha", "beta", "gamma"))
    freedom = counts[..., 1:].size - estimated
    yield Row("optax MLE", "12 degrees of freedom", abs(freedom - ALLIGATORS_FREEDOM), 0, seconds)


REGRESSIONS = ("logistic", "binomial", "softmax", "gamma_regression", "exponential_regression")
QUICK: dict[str, Callable[[], Iterator[Row]]] = {
    "Stacks, least squares": stacks_least_squares,
    "Stacks, ridge": stacks_ridge,
    "1,000 x 10, collinear": functools.partial(linear, 1000, 10, True),
    "Stacks, least absolute": stacks_least_absolute,
    "lasso, 200 x 12": functools.partial(lasso, 200, 12),
    **{name.removesuffix("_regression"): functools.partial(generalised, name) for name in REGRESSIONS},
    "Alligators": alligators,
}
LARGE: dict[str, Callable[[], Iterator[Row]]] = {
    "least absolute, 5,000 x 20": functools.partial(least_absolute, 5000, 20),
    "lasso, 10,000 x 100": functools.partial(lasso, 10_000, 100),
    "10,000 x 50": functools.partial(linear, 10_000, 50, False),
    "100,000 x 100, collinear": functools.partial(linear, 100_000, 100, True),
}


def run(cases: dict[str, Callable[[], Iterator[Row]]]) -> int:
    """Prints the rows as they come, and gives the exit status."""
    print(f"{'Problem':28}{'Method':13}{'Against':31}{'Error':>9}{'Allowed':>9}{'Seconds':>9}")
    failed = 0
    for title, rows in cases.items():
        for row in rows():
            failed += not row.passed
            figures = f"{row.error:9.2g}{row.tolerance:9.2g}{row.seconds:9.3f}"
            print(
                f"{title:28}{row.method:13}{row.reference:31}{figures}  {'ok' if row.passed else 'FAILED'}", flush=True
            )
    print(f"{failed} failed." if failed else "Every row passes.")
    return int(failed > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="leave out the large simulated problems")
    sys.exit(run(QUICK if parser.parse_args().quick else QUICK | LARGE))
