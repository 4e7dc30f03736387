"""Censored cases in the log-likelihood, however the censoring is spelt, against SciPy."""

import numpy as np
import pytest
from scipy import stats

import jaxgibbs as jg
from jaxgibbs.predict.scores import needed_names
from jaxgibbs.results.fit import make_fit

NA = np.nan
LAW = stats.expon(scale=2)


def scores(code, data, **values):
    """The variable of the log-likelihood at one draw."""
    fit = make_fit({f"posterior/{name}": np.array(x, float)[None, None] for name, x in values.items()}, {})
    (found,) = jg.Model(code, data).log_likelihood(fit)["log_likelihood"].data_vars.values()
    return found[0, 0]


def survival(evidence, prior="dexp(r)"):
    return f"model {{ for (i in 1:4) {{ t[i] ~ {prior}; {evidence} }}; r ~ dgamma(1, 1) }}"


@pytest.mark.parametrize(
    "evidence",
    [
        "c[i] ~ dinterval(t[i], u[i])",
        "c[i] ~ dinterval(log(t[i]), log(u[i]))",
        "c[i] ~ dinterval(t[i] / (1 + t[i]), u[i] / (1 + u[i]))",
        "c[i] ~ dinterval(pow(t[i], 3), pow(u[i], 3))",
        "c[i] ~ dinterval(1 - exp(-r * t[i]), 1 - exp(-r * u[i]))",
        "c[i] ~ dinterval(-u[i], -t[i])",
        "c[i] ~ dbern(step(t[i] - u[i]))",
        "c[i] ~ dbern(dinterval(t[i], u[i]))",
        "c[i] ~ dbern(equals(min(t[i], u[i]), u[i]))",
        "c[i] ~ dbin(ifelse(sqrt(t[i]) > sqrt(u[i]), 1, 0), 1)",
        "one[i] ~ dbern(c[i] * step(t[i] - u[i]) + (1 - c[i]) * step(u[i] - t[i]))",
        "zero[i] ~ dpois(1.0E10 * c[i] * step(u[i] - t[i]))",
    ],
)
def test_every_spelling_of_right_censoring_has_the_same_points(evidence):
    data = {"t": [1, NA, 0.5, NA], "c": [0, 1, 0, 1], "u": [3, 3, 3, 30], "one": [1] * 4, "zero": [0] * 4}
    code = survival(evidence)
    found = scores(code, {name: x for name, x in data.items() if f"{name}[i]" in code}, r=0.5)
    assert found.name == "t"
    assert found.values == pytest.approx([LAW.logpdf(1), LAW.logsf(3), LAW.logpdf(0.5), LAW.logsf(30)])


@pytest.mark.parametrize(
    ("evidence", "wanted"),
    [
        ("c[i] ~ dinterval(log(t[i]), log(c(1, 2)))", LAW.cdf(2) - LAW.cdf(1)),
        ("c[i] ~ dinterval(t[i], 1); d[i] ~ dinterval(-t[i], -2)", LAW.cdf(2) - LAW.cdf(1)),
        ("c[i] ~ dinterval(t[i], 1); d[i] ~ dinterval(t[i], c(0.5, 2))", LAW.cdf(2) - LAW.cdf(1)),
        ("c[i] ~ dbern(step(t[i] - 1) * step(2 - t[i]))", LAW.cdf(2) - LAW.cdf(1)),
        ("c[i] ~ dbern(equals(trunc(t[i]), 1))", LAW.cdf(2) - LAW.cdf(1)),
        ("c[i] ~ dinterval(abs(t[i] - 2), 1)", LAW.cdf(1) + LAW.sf(3)),
        ("c[i] ~ dinterval((t[i] - 1) * (t[i] - 3), 0)", LAW.cdf(1) + LAW.sf(3)),
        ("c[i] ~ dbern(t[i] < 1 || t[i] > 3)", LAW.cdf(1) + LAW.sf(3)),
        ("c[i] ~ dround(log(t[i]), 3)", LAW.cdf(np.exp(1.0005)) - LAW.cdf(np.exp(0.9995))),
        ("c[i] ~ dbern(0.1 + 0.8 * step(t[i] - 3))", 0.1 + 0.8 * LAW.sf(3)),
    ],
)
def test_a_value_that_is_never_seen_has_the_probability_of_its_evidence(evidence, wanted):
    found = scores(survival(evidence), {name: [1] * 4 for name in "cd" if f"{name}[i] ~" in evidence}, r=0.5)
    assert found.name == "c" and found.values == pytest.approx([np.log(wanted)] * 4)


def test_tests_repeated_on_each_case_make_one_point():
    code = survival("for (j in 1:3) { c[i, j] ~ dbern(step(j - t[i])) }")
    found = scores(code, {"c": [[1, 1, 1], [0, 1, 1], [0, NA, 1], [0, 0, 0]]}, r=0.5)
    assert np.exp(found.values).ravel() == pytest.approx(LAW.cdf([1, 2, 3, np.inf]) - LAW.cdf([0, 1, 1, 3]))


def test_truncation_divides_and_censoring_by_bounds_does_not():
    evidence, data = "c[i] ~ dinterval(log(t[i]), 1)", {"c": [1] * 4}
    mass = LAW.cdf(5) - LAW.cdf(np.e)
    assert scores(survival(evidence, "dexp(r) T(, 5)"), data, r=0.5)[0] == pytest.approx(np.log(mass / LAW.cdf(5)))
    assert scores(survival(evidence, "dexp(r) I(, 5)"), data, r=0.5)[0] == pytest.approx(np.log(mass))


def test_a_censored_count_keeps_its_ties():
    code = survival("c[i] ~ dbern(step(log(t[i]) - log(u[i])))", "dpois(r)")
    found = scores(code, {"c": [1, 0, 1, 0], "u": [3, 3, 2.5, 1]}, r=2)
    law = stats.poisson(2)
    assert found.values == pytest.approx([law.logsf(2), law.logcdf(2), law.logsf(2), law.logpmf(0)])


def test_cut_points_and_shared_effects_are_parameters():
    code = """model {
      for (i in 1:4) { e[i] ~ dlogis(0, 1); y[i] ~ dinterval(u[g[i]] + e[i], cut[]) }
      for (j in 1:2) { u[j] ~ dnorm(0, tau); raw[j] ~ dnorm(0, 1) }
      cut <- sort(raw); tau ~ dexp(1)
    }"""
    found = scores(code, {"y": [0, 1, 2, 1], "g": [1, 1, 2, 2]}, u=[0.3, -1], raw=[1, -0.5])
    edges = stats.logistic.cdf(np.array([-np.inf, -0.5, 1, np.inf]) - np.array([[0.3], [0.3], [-1], [-1]]))
    assert found.name == "y" and found.values == pytest.approx(np.log(np.diff(edges)[range(4), [0, 1, 2, 1]]))


def test_a_censored_case_of_a_mixture_is_summed_over_its_class():
    code = survival("z[i] ~ dbern(0.3); c[i] ~ dbern(step(t[i] - 3))", "dexp(r * (1 + z[i]))")
    found, other = scores(code, {"t": [1, NA, 2, NA], "c": [0, 1, 0, 1]}, r=0.5), stats.expon()
    assert found.name == "t"
    assert np.exp(found.values[:2]) == pytest.approx(
        [0.7 * LAW.pdf(1) + 0.3 * other.pdf(1), 0.7 * LAW.sf(3) + 0.3 * other.sf(3)]
    )


@pytest.mark.parametrize("bound", ["; c[i] ~ dinterval(x[i], 3)", "; c[i] ~ dbern(step(x[i] - 3))", "I(3 * c[i], )"])
def test_a_censored_covariate_counts_and_its_response_is_given_its_draws(bound):
    code = f"model {{ for (i in 1:2) {{ y[i] ~ dnorm(x[i], 1); x[i] ~ dexp(r) {bound} }}; r ~ dexp(1) }}"
    found = scores(code, {"x": [1, NA], "y": [0, 5], "c": [0, 1]}, r=0.5, x=[1, 4])
    assert list(found["observed_dim_0"].values) == ["x[1]", "x[2]", "y[1]", "y[2]"]
    assert found.values == pytest.approx([LAW.logpdf(1), LAW.logsf(3), *stats.norm.logpdf([1, 1])])


def test_constraints_on_parameters_are_no_points():
    code = """model {
      for (j in 1:3) { y[j] ~ dnorm(b[j] + a, 1); b[j] ~ dnorm(m, 1) }
      for (j in 1:2) { rising[j] ~ dbern(step(b[j + 1] - b[j])) }
      a ~ dnorm(0, 1); positive ~ dinterval(a, 0); m ~ dnorm(0, 1)
    }"""
    found = scores(code, {"y": [1, 2, 3], "rising": [1, 1], "positive": 1}, b=[0, 1, 2], a=1)
    assert found.name == "y" and found.values == pytest.approx(stats.norm.logpdf([0, 0, 0]))


def test_a_constraint_on_all_the_labels_is_no_point():
    code = """model {
      for (i in 1:2) { z[i] ~ dbern(p); y[i] ~ dnorm(z[i], 1) }; ok ~ dinterval(sum(z), 0); p ~ dbeta(1, 1)
    }"""
    assert scores(code, {"y": [1, 0], "ok": 1}, z=[1, 0], p=0.5).values == pytest.approx(stats.norm.logpdf([0, 0]))


def test_states_that_depend_on_each_other_are_summed_out_of_sure_evidence():
    code = "model { a ~ dbern(p); b ~ dbern(0.2 + 0.5 * a); x ~ dbern(a); y ~ dbern(0.5 * b); p ~ dbeta(1, 1) }"
    assert np.exp(scores(code, {"x": 1, "y": 1}, p=0.4).values.sum()) == pytest.approx(0.4 * 0.7 * 0.5)


def test_an_observed_sum_of_finite_counts_has_their_convolution():
    code = survival("s[i] ~ dbin(0.4, 3); y[i] ~ dsum(s[i], t[i])", "dbin(0.4, 2)")
    assert scores(code, {"y": [0, 2, 3, 5]}, r=1).values == pytest.approx(stats.binom.logpmf([0, 2, 3, 5], 5, 0.4))


def test_the_imputed_part_of_a_vector_is_not_scored():
    code = """model {
      for (i in 1:2) { x[i, 1:2] ~ dmnorm(c(m, m), P); y[i] ~ dnorm(x[i, 2], 1) }; m ~ dnorm(0, 1)
    }"""
    precision = np.linalg.inv([[4, 1], [1, 1]])
    found = scores(code, {"x": [[1, NA], [2, NA]], "y": [0, 0], "P": precision}, m=0, x=[[1, 3], [2, 1]])
    assert found.values == pytest.approx([*stats.norm.logpdf([1, 2], 0, 2), *stats.norm.logpdf([3, 1])])


@pytest.mark.parametrize(
    "code",
    [
        survival("c[i] ~ dinterval(sin(t[i]), 0)"),
        survival("z[i] ~ dbern(0.5); c[i] ~ dinterval(z[i] + sin(t[i]), 0)"),
        survival("s[i] ~ dexp(r); c[i] ~ dbern(step(s[i] + t[i] - 1))"),
        survival("s[i] ~ dpois(r); c[i] ~ dsum(s[i], t[i])", "dpois(r)"),
        survival("v[i, 1:2] ~ dmnorm(c(r, r), P); c[i] ~ dinterval(v[i, 1], 0)"),
    ],
)
def test_evidence_with_no_exact_probability_is_named(code):
    model = jg.Model(code, {"c": [1] * 4} | ({"P": np.eye(2)} if "P" in code else {}))
    with pytest.raises(jg.ModelError, match=r"likelihood of c\[1\] .* cannot be computed exactly"):
        needed_names(model._compiled)


@pytest.mark.parametrize(
    ("evidence", "wanted"),
    [
        ("c[i] ~ dunif(t[i] - 0.25, t[i] + 0.25)", 2 * (LAW.cdf(1.25) - LAW.cdf(0.75))),
        ("c[i] ~ dunif(log(t[i]), log(t[i]) + r)", 2 * (LAW.cdf(np.e) - LAW.cdf(np.exp(0.5)))),
    ],
)
def test_censoring_may_be_written_as_a_support(evidence, wanted):
    assert scores(survival(evidence), {"c": [1] * 4}, r=0.5).values == pytest.approx([np.log(wanted)] * 4)


def test_a_support_with_no_exact_integral_is_refused_unless_it_bounds_a_random_effect():
    code = survival("c[i] ~ dunif(0, t[i])")
    with pytest.raises(jg.ModelError, match=r"likelihood of c\[2\]"):
        scores(code, {"c": [1] * 4, "t": [2, NA, 2, 2]}, r=0.5, t=[2] * 4)
    assert scores(code, {"c": [1] * 4}, r=0.5, t=[2] * 4).values == pytest.approx([np.log(0.5)] * 4)
