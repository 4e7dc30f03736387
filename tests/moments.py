"""Compares draws with known moments, in units of Monte Carlo error."""

import numpy as np

import jaxgibbs as jg

BATCHES = 10  # of each chain
LIMIT = 5.5  # with 40 batches, a right mean is this many errors off once in 400,000


def draws(fit, name):
    return np.asarray(fit["posterior"][name])


def mean_and_error(x):
    """Of draws with the axes (chain, draw, ...), by batch means."""
    means = x.reshape(len(x) * BATCHES, -1, *x.shape[2:]).mean(axis=1)
    return means.mean(axis=0), means.std(axis=0, ddof=1) / np.sqrt(len(means))


def assert_mean(x, expected, error=0.0):
    """`error` is that of the expected value. The draws must be worth 100 independent ones, or this tests little."""
    mean, own = mean_and_error(x - expected)
    assert np.all(np.abs(mean) <= LIMIT * np.hypot(own, error)), (mean + expected, expected, own)
    assert np.all(own <= 0.1 * x.std(axis=(0, 1)))


def assert_moments(x, mean, sd):
    assert_mean((x - mean) / sd, 0.0)
    assert_mean(((x - mean) / sd) ** 2, 1.0)


def by_quadrature(log_density, *axes):
    """The mean and standard deviation of each coordinate, on an even grid."""
    grids = np.meshgrid(*axes, indexing="ij")
    heights = log_density(*grids)
    weights = np.exp(heights - heights.max())
    means = [np.average(x, weights=weights) for x in grids]
    return [(m, np.average((x - m) ** 2, weights=weights) ** 0.5) for x, m in zip(grids, means, strict=True)]


def linear_posterior(x, y, precision):
    """Means and standard deviations of coefficients with priors around 0, given errors of variance 1."""
    q, r = np.linalg.qr(np.r_[x, np.diag(np.sqrt(np.broadcast_to(precision, x.shape[1])))])
    return np.linalg.solve(r, q[: len(y)].T @ y), np.linalg.norm(np.linalg.inv(r), axis=1)


def assert_posterior_mean(code, data, name, exact):
    """Within 4.5 standard errors, of a run that mixes well enough for that to say something."""
    fit = jg.Model(code, data).sample(2000, 500, thin=1, seed=1, progress=False, check_convergence=False)
    row = jg.summary(fit, name).iloc[0]
    assert row["ess_bulk"] > 400
    assert abs(row["mean"] - exact) < 4.5 * row["mcse"]
