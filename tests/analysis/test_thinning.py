"""The closed-form sum over the counts of an N-mixture, against a long direct sum."""

import numpy as np
import pytest
from scipy import special, stats

import jaxgibbs as jg
from jaxgibbs.analysis.thinning import ThinnedSum
from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.graph.evaluate import Evaluator

CODE = """model {{
  rate ~ dgamma(1, 0.1); p ~ dbeta(1, 1)
  for (i in 1:n) {{ N[i] ~ {prior}; w[i] ~ dpois(p * N[i] / 2); for (j in 1:3) {{ y[i, j] ~ {law} }} }}
}}"""


def closed_form(y, w, prior="dpois(rate)", law="dbin(p / j, N[i])", **known):
    plan = jg.Model(CODE.format(prior=prior, law=law), {"y": y, "w": w, "n": len(w)} | known).plan()
    return plan.selection.model, [own for own in plan.selection.marginal.sums if isinstance(own, ThinnedSum)]


def marginal(model, total, **values):
    tables = total.tables(model.terms(total.latents), frozenset())
    with precision_scope("float64"):
        ev = Evaluator.traced({p.leaf: np.array([values[p.name]]) for p in model.joint.latents if p.name in values})
        return float(total.log_marginal(ev, tables) + sum(ev(term).sum() for term in tables.rest))


def test_the_sum_is_exact_for_small_and_large_counts_and_missing_visits():
    rng = np.random.default_rng(0)
    counts = np.r_[0, 300, rng.poisson(6, 20)]
    y, w = rng.binomial(counts[:, None], 0.5 / np.arange(1, 4)).astype(float), rng.poisson(0.25 * counts)
    y[2], y[3, 1] = 0, np.nan
    model, (total,) = closed_form(y, w)

    def direct(rate, p):
        n = np.arange(4000)[:, None]
        seen = np.nansum(stats.binom.logpmf(y, n[..., None], p / np.arange(1, 4)), axis=-1)
        return special.logsumexp(
            stats.poisson.logpmf(n, rate) + stats.poisson.logpmf(w, p * n / 2) + seen, axis=0
        ).sum()

    gaps = [
        marginal(model, total, rate=rate, p=p) - direct(rate, p) for rate, p in [(6, 0.5), (900, 0.01), (0.1, 0.99)]
    ]
    assert np.ptp(gaps) < 1e-8


def test_a_site_whose_count_is_known_adds_its_own_density():
    y, w, known = np.array([[3.0, 1, 2], [4, 2, 0]]), np.array([1, 2]), 5
    whole, (total,) = closed_form(y, w, N=[np.nan, known])
    rest, (other,) = closed_form(y[:1], w[:1])

    def gap(rate, p):
        seen = stats.binom.logpmf(y[1], known, p / np.arange(1, 4)).sum() + stats.poisson.logpmf(w[1], p * known / 2)
        return marginal(whole, total, rate=rate, p=p) - marginal(rest, other, rate=rate, p=p) - seen

    assert gap(6, 0.5) == pytest.approx(gap(2, 0.8))


def test_a_huge_mean_with_a_tiny_detection_tends_to_the_poisson_limit():
    model, (total,) = closed_form(np.array([[3.0, 1, 2], [0, 2, 0]]), np.array([1, 0]))
    near, far = (marginal(model, total, rate=3 / p, p=p) for p in (1e-9, 1e-25))
    assert far == pytest.approx(near, abs=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        {"prior": "dpois(rate) T(1, )"},
        {"prior": "dnegbin(p, rate)"},
        {"law": "dbin(p, N[i] + 1)"},
        {"law": "dbin(p, 2 * N[i])"},
        {"law": "dbin(p / (1 + N[i]), N[i])"},
        {"law": "dbin(p, N[i]) T(1, )"},
        {"law": "dpois(p * N[i] * N[i])"},
        {"law": "dbin(p, N[1] + N[2])"},
    ],
    ids=str,
)
def test_other_laws_have_no_closed_form(change):
    assert not closed_form(np.ones((2, 3)), np.ones(2), **change)[1]


def design_of(rows, **data):
    code = f"model {{ rate ~ dgamma(1, 0.1); p ~ dbeta(1, 1); a ~ dbeta(1, 1)\n for (i in 1:3) {{ {rows} }} }}"
    selection = jg.Model(code, data).plan().selection
    return selection.model, [own for own in selection.marginal.sums if isinstance(own, ThinnedSum)]


POINTS = [(6, 0.5, 0.7), (60, 0.05, 0.2), (0.5, 0.95, 0.99)]
Y, W = np.array([[5, 2, 0], [0, 0, 0], [0, 3, 4]]), np.array([2, 0, 5])


def test_removals_shift_the_roots_and_may_be_followed_by_a_count():
    rows = """N[i, 1] ~ dpois(rate); w[i] ~ dbin(a, N[i, 3])
        for (j in 1:3) { y[i, j] ~ dbin(p, N[i, j]); N[i, j + 1] <- N[i, j] - y[i, j] }"""
    model, (total,) = design_of(rows, y=Y, w=W)

    def direct(rate, p, a):
        n = np.arange(400)[:, None]
        left = np.maximum(n[..., None] - (Y.cumsum(axis=1) - Y), 0)
        seen = stats.binom.logpmf(Y, left, p).sum(axis=-1) + stats.binom.logpmf(W, left[..., 2], a)
        return special.logsumexp(stats.poisson.logpmf(n, rate) + seen, axis=0).sum()

    assert np.ptp([marginal(model, total, rate=r, p=p, a=a) - direct(r, p, a) for r, p, a in POINTS]) < 1e-8


def test_subsets_of_subsets_are_summed_out():
    rows = """M[i] ~ dpois(rate); w[i] ~ dbin(p / 2, M[i])
        for (j in 1:3) { N[i, j] ~ dbin(a / j, M[i]); A[i, j] ~ dbin(0.8, N[i, j]); y[i, j] ~ dbin(p, A[i, j]) }"""
    model, (total,) = design_of(rows, y=Y, w=W)

    def direct(rate, p, a):
        m = np.arange(400)[:, None]
        seen = stats.binom.pmf(Y, m[..., None], 0.8 * p * a / np.arange(1, 4)).prod(axis=-1)
        return np.log((stats.poisson.pmf(m, rate) * seen * stats.binom.pmf(W, m, p / 2)).sum(axis=0)).sum()

    assert np.ptp([marginal(model, total, rate=r, p=p, a=a) - direct(r, p, a) for r, p, a in POINTS]) < 1e-8


@pytest.mark.parametrize(
    "rows",
    [
        "y[i, 1] ~ dbin(p, M[i] - 2)",
        "y[i, 1] ~ dpois(p * (M[i] - 1))",
        "N[i] ~ dbin(a, M[i]); for (j in 1:3) { y[i, j] ~ dbin(p, N[i]) }",
        "N[i] ~ dbin(a, M[i]); y[i, 1] ~ dbin(p, M[i] - N[i])",
        "N[i] ~ dbin(a / (1 + M[i]), M[i]); y[i, 1] ~ dbin(p, N[i])",
        "N[i] ~ dbin(a, M[i]) T(1, ); y[i, 1] ~ dbin(p, N[i])",
        "N[i] ~ dbin(a, 20); y[i, 1] ~ dbin(p, N[i]); y[i, 2] ~ dbin(p, N[i] + M[i])",
    ],
)
@pytest.mark.filterwarnings("ignore:line 2")
def test_other_removals_and_subsets_have_no_closed_form(rows):
    assert not design_of(f"M[i] ~ dpois(rate); {rows}", y=Y)[1]
