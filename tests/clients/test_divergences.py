"""Jeffreys's divergences against sums and integrals of SciPy's densities."""

import numpy as np
import pytest
from scipy import stats

from jaxgibbs.clients.divergences import between_chains
from jaxgibbs.compiler.calls import DistributionCall
from jaxgibbs.graph.symbolic import lift
from jaxgibbs.library.registry import DISTRIBUTIONS

LINE, HALF_LINE, COUNTS = np.arange(-60, 60, 0.01), np.arange(0.0005, 80, 0.001), np.arange(60)
PLANE = np.stack(np.meshgrid(*[np.arange(-9, 9, 0.1)] * 2), axis=-1).reshape(-1, 2)
TRIALS = np.stack([np.arange(6), 5 - np.arange(6)], axis=1)
CASES = {
    "dnorm": ([0, 1], [1, 2], lambda m, t: stats.norm.logpdf(LINE, m, t**-0.5)),
    "dlnorm": ([0, 3], [0.5, 4], lambda m, t: stats.lognorm.logpdf(HALF_LINE, t**-0.5, scale=np.exp(m))),
    "dbern": ([0.2], [0.7], lambda p: stats.bernoulli.logpmf([0, 1], p)),
    "dbin": ([0.2, 9], [0.4, 9], lambda p, n: stats.binom.logpmf(COUNTS[:10], n, p)),
    "dpois": ([2], [5], lambda m: stats.poisson.logpmf(COUNTS, m)),
    "dexp": ([1], [3], lambda r: stats.expon.logpdf(HALF_LINE, scale=1 / r)),
    "dgamma": ([2, 1], [4, 3], lambda a, r: stats.gamma.logpdf(HALF_LINE, a, scale=1 / r)),
    "dcat": ([[1, 2, 3]], [[4, 1, 2]], lambda w: np.log(np.divide(w, sum(w)))),
    "dmulti": ([[1, 2], 5], [[3, 1], 5], lambda w, n: stats.multinomial.logpmf(TRIALS, n, np.divide(w, sum(w)))),
    "dmnorm": (
        [[0, 1], [[2, 1], [1, 2]]],
        [[1, 0], [[1, 0], [0, 3]]],
        lambda m, p: stats.multivariate_normal.logpdf(PLANE, m, np.linalg.inv(p)),
    ),
}


def exact(log_p, log_q):
    """On an even grid, whose spacing cancels."""
    p, q = (np.exp(own) / np.exp(own).sum() for own in (log_p, log_q))
    return ((p - q) * (log_p - log_q)).sum()


def found(name, a, b, draws=1, lower=None):
    law = DistributionCall(DISTRIBUTIONS[name], (lift(0.0),) * len(a), (), None if lower is None else lift(lower))
    pairs = [*zip(a, b, strict=True), *[(lower, lower)] * (lower is not None)]
    return between_chains(law, [np.array(x, float)[:, None, None].repeat(draws, 1) for x in pairs], [1])


@pytest.mark.parametrize("name", CASES)
def test_formulas(name):
    a, b, density = CASES[name]
    assert found(name, a, b).item() == pytest.approx(exact(density(*a), density(*b)), rel=1e-4)


def test_equal_members_on_an_edge_do_not_diverge():
    assert (found("dbern", [0], [0]).item(), found("dbern", [0], [0.5]).item()) == (0, np.inf)


def test_other_families_are_simulated_within_their_bounds():
    estimates = found("dlogis", [0, 1], [1, 2], 2000, lower=0.0)
    wanted = exact(stats.logistic.logpdf(HALF_LINE), stats.logistic.logpdf(HALF_LINE, 1, 0.5))
    assert abs(estimates.mean() - wanted) < 4 * stats.sem(estimates, axis=None) < 0.1 * wanted
