"""Exact linear regression: least squares, ridge, and ridge's Bayesian posterior and predictive.

All three minimise |y - X b|^2 + sum_j penalty_j b_j^2, which is least squares on X with the rows
diag(sqrt(penalty)) stacked above it. One QR factorisation solves that. X'X is never formed, because
its condition number is the square of X's.

`x` has a row per case and a column per covariate; a vector is one column. With `intercept=True` a
column of ones goes before them, so the intercept is the first coefficient.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import linalg, special

from jaxgibbs.errors import DataError, ModelError

__all__ = ["LeastSquares", "Posterior", "Predictive", "Ridge", "bayesian_ridge", "ols", "ridge"]

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class LeastSquares:
    """An ordinary least-squares fit. With as many coefficients as rows, `sigma` and `covariance` are NaN."""

    coefficients: Floats
    covariance: Floats = field(repr=False)
    residuals: Floats = field(repr=False)
    sigma: float  # sqrt(residual sum of squares / degrees_of_freedom)
    degrees_of_freedom: int
    intercept: bool = field(repr=False)
    _root: Floats = field(repr=False)  # covariance = _root @ _root.T

    @property
    def standard_errors(self) -> Floats:
        return np.sqrt(np.diag(self.covariance))

    def predict(self, x: ArrayLike, *, noise: bool = True) -> Predictive:
        """New responses at the rows of x, with Student's t intervals. Without `noise`, the regression line there."""
        design = _new_rows(x, self.coefficients.size, self.intercept)
        variance = self.sigma**2 if noise else 0.0
        return Predictive(design @ self.coefficients, design @ self._root, variance, self.degrees_of_freedom)


class Ridge(np.ndarray):
    """The coefficients of a ridge regression: an array that also predicts. Arithmetic on it gives plain arrays."""

    intercept: bool

    def predict(self, x: ArrayLike) -> Predictive:
        """The regression line at the rows of x. A penalty alone gives it no interval: `bayesian_ridge` does."""
        if not hasattr(self, "intercept"):
            raise ModelError("only the whole result of ridge() predicts, and not a part or a copy of it")
        return Predictive(_new_rows(x, self.size, self.intercept) @ np.asarray(self), None, np.nan)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __reduce__(self) -> tuple[Any, ...]:
        return _as_ridge, (np.asarray(self), vars(self))


def _as_ridge(coefficients: Floats, attributes: dict[str, bool]) -> Ridge:
    found = coefficients.view(Ridge)
    vars(found).update(attributes)
    return found


@dataclass(frozen=True, eq=False)
class Predictive:
    """Predictions at new rows. They are jointly normal, or after least squares Student's t with `sd` as the scale."""

    mean: Floats
    _line: Floats | None = field(repr=False)  # the regression line has covariance _line @ _line.T
    _noise: float = field(repr=False)  # the variance of one error
    degrees_of_freedom: float = np.inf

    @property
    def _root(self) -> Floats:
        if self._line is None:
            remedy = "bayesian_ridge(x, y, phi=penalty * tau, tau=tau) has the same mean, and intervals."
            raise ModelError("a ridge estimate is biased by an unknown amount, so it has no interval", None, remedy)
        return self._line

    @property
    def sd(self) -> Floats:
        return np.sqrt(np.sum(self._root**2, axis=1) + self._noise)

    @property
    def covariance(self) -> Floats:
        """A matrix of rows by rows; `sd` and `interval` do without it."""
        return self._root @ self._root.T + self._noise * np.eye(len(self.mean))

    def interval(self, probability: float = 0.95) -> tuple[Floats, Floats]:
        """The lower and upper ends of each response's central interval."""
        probability = _positive(probability, "probability")
        if probability >= 1:
            raise ModelError(f"probability must be below 1, but is {probability:g}")
        half = -special.stdtrit(self.degrees_of_freedom, (1 - probability) / 2) * self.sd
        return self.mean - half, self.mean + half


@dataclass(frozen=True, eq=False)
class Posterior:
    """The joint normal posterior of the coefficients."""

    mean: Floats
    tau: float
    intercept: bool
    _root: Floats = field(repr=False)  # covariance = _root @ _root.T

    @property
    def covariance(self) -> Floats:
        return self._root @ self._root.T

    @property
    def sd(self) -> Floats:
        return np.sqrt(np.sum(self._root**2, axis=1))

    def predict(self, x: ArrayLike, *, noise: bool = True) -> Predictive:
        """New responses at the rows of x: normal with mean X m and covariance X S X', plus I / tau with `noise`."""
        design = _new_rows(x, self.mean.size, self.intercept)
        return Predictive(design @ self.mean, design @ self._root, 1 / self.tau if noise else 0.0)


def ols(x: ArrayLike, y: ArrayLike, *, intercept: bool = True) -> LeastSquares:
    """Minimises |y - X b|^2. Linearly dependent columns are refused, since b is then not unique."""
    design, response = _regression(x, y, intercept)
    coefficients, root = _solve(design, response, np.zeros(design.shape[1]), intercept)
    residuals = response - design @ coefficients
    freedom = design.shape[0] - design.shape[1]
    sigma = float(linalg.norm(residuals) / np.sqrt(freedom)) if freedom else np.nan
    root = sigma * root
    return LeastSquares(coefficients, root @ root.T, residuals, sigma, freedom, bool(intercept), root)


def ridge(
    x: ArrayLike, y: ArrayLike, penalty: float, *, intercept: bool = True, penalize_intercept: bool = False
) -> Ridge:
    """The b that minimises |y - X b|^2 + penalty |b|^2, where |b| leaves out the intercept unless asked.

    A positive penalty makes b unique even with dependent columns, or with more columns than rows.
    """
    design, response = _regression(x, y, intercept)
    penalties = np.full(design.shape[1], _positive(penalty, "penalty", or_zero=True))
    if intercept and not penalize_intercept:
        penalties[0] = 0
    return _as_ridge(_solve(design, response, penalties, intercept)[0], {"intercept": bool(intercept)})


def bayesian_ridge(
    x: ArrayLike, y: ArrayLike, *, phi: float, tau: float, intercept: bool = True, intercept_precision: float = 0.0
) -> Posterior:
    """The posterior under `y[i] ~ dnorm(inprod(X[i, ], b), tau)` and `b[j] ~ dnorm(0, phi)`, with tau and phi known.

    The intercept has the prior `dnorm(0, intercept_precision)`. A precision of 0 is a flat prior. With D the
    diagonal of prior precisions, the covariance is S = (tau X'X + D)^-1 and the mean is m = tau S X'y, which
    is ridge regression with penalty phi / tau.
    """
    design, response = _regression(x, y, intercept)
    tau = _positive(tau, "tau")
    precisions = np.full(design.shape[1], _positive(phi, "phi", or_zero=True))
    if intercept:
        precisions[0] = _positive(intercept_precision, "intercept_precision", or_zero=True)
    if float(precisions.max()) / tau == np.inf:
        raise ModelError(f"a prior precision divided by tau overflows: {precisions.max():g} / {tau:g}")
    mean, root = _solve(design, response, precisions / tau, intercept)
    return Posterior(mean, tau, bool(intercept), root / np.sqrt(tau))


def _solve(design: Floats, response: Floats, penalties: Floats, intercept: bool) -> tuple[Floats, Floats]:
    """The minimiser, and W with W W' = (X'X + diag(penalties))^-1."""
    rows, width = design.shape
    # Penalty rows come first: Householder QR keeps the accuracy of small rows only below large ones.
    stacked = np.block([[np.diag(np.sqrt(penalties)), np.zeros((width, 1))], [design, response[:, None]]])
    # Scaling the columns makes the test of rank blind to their units.
    scale = np.abs(stacked).max(axis=0)
    scale[scale == 0] = 1
    # The factor of [A y] is [R Q'y], so Q is never needed.
    factor = np.asarray(np.linalg.qr(stacked / scale, mode="r"))
    triangle, projected = factor[:width, :width], factor[:width, width]
    _require_full_rank(triangle, rows, intercept)
    coefficients = linalg.solve_triangular(triangle, projected) * scale[width] / scale[:width]
    return coefficients, linalg.solve_triangular(triangle, np.eye(width)) / scale[:width, None]


def _require_full_rank(triangle: Floats, rows: int, intercept: bool) -> None:
    width = len(triangle)
    _, singular, directions = np.linalg.svd(triangle)
    null = directions[singular <= singular[0] * (rows + width) * np.finfo(float).eps]
    if not len(null):
        return
    if rows < width:
        problem = f"{rows} rows cannot determine {width} coefficients"
    else:
        # A column takes part in a dependence if the null space has a component along it.
        involved = np.flatnonzero(np.linalg.norm(null, axis=0) > 1e-6)
        labels = ["the intercept"] * bool(intercept) + [f"x[, {j}]" for j in range(1, width + 1)]
        listed = ", ".join(labels[j] for j in involved[:10]) + (", ..." if len(involved) > 10 else "")
        problem = f"{listed} is all zeros" if len(involved) == 1 else f"these columns are linearly dependent: {listed}"
    raise DataError(problem, remedy="Drop a column, or shrink the coefficients with a larger ridge penalty or phi.")


def _regression(x: ArrayLike, y: ArrayLike, intercept: bool) -> tuple[Floats, Floats]:
    design, response = _design(x, intercept), _finite(y, "y")
    if response.ndim == 2 and response.shape[1] == 1:
        response = response[:, 0]
    if response.ndim != 1:
        raise DataError(f"y must be a vector, but has shape {response.shape}")
    if len(response) != len(design):
        raise DataError(f"x has {len(design)} rows, but y has {len(response)} values")
    if not design.size:
        raise DataError(f"there is nothing to fit: x has shape {np.shape(x)}")
    return design, response


def _new_rows(x: ArrayLike, width: int, intercept: bool) -> Floats:
    design = _design(x, intercept)
    if design.shape[1] != width:
        raise DataError(
            f"the fit has {width - intercept} covariates, but x has shape {np.shape(x)}",
            remedy="Give x a row per case and a column per covariate; one case is [[x1, x2, ...]].",
        )
    return design


def _design(x: ArrayLike, intercept: bool) -> Floats:
    values = _finite(x, "x")
    if values.ndim not in (1, 2):
        raise DataError(f"x must be a vector or a matrix, but has shape {values.shape}")
    return np.column_stack([np.ones(len(values)), values] if intercept else [values])


def _finite(values: ArrayLike, name: str) -> Floats:
    try:
        array: np.ma.MaskedArray = np.ma.asarray(values)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"it holds {array.dtype.name} values")
        numbers = np.asarray(np.ma.filled(array.astype(float), np.nan))
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"{name} must be a rectangular array of real numbers, none missing: {error}") from None
    bad = np.argwhere(~np.isfinite(numbers))
    if len(bad):
        cell = f"{name}[{', '.join(map(str, bad[0] + 1))}]" if numbers.ndim else name
        raise DataError(f"{cell} is {numbers[tuple(bad[0])]}", remedy="Closed forms need complete, finite data.")
    return numbers


def _positive(value: float, name: str, *, or_zero: bool = False) -> float:
    try:
        number = float(_finite(value, name).item())
    except (DataError, ValueError):
        raise ModelError(f"{name} must be one finite number, but is {value!r}") from None
    if number < 0 or (number == 0 and not or_zero):
        raise ModelError(f"{name} must be {'0 or more' if or_zero else 'above 0'}, but is {number:g}")
    return number
