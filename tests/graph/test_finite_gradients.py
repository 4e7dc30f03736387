"""What a model does not use never reaches its gradient, and links take infinite arguments."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxgibbs as jg
from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Constant, Leaf

PRIORS = "a ~ dnorm(0, 1)  b ~ dnorm(0, 1)"
POINT = np.array([0.4, -1.3])


def check_derivatives(code, data):
    """Compares the gradient and Hessian at `POINT` with differences, and returns the log density there."""
    model = jg.Model(f"model {{ {code}  {PRIORS} }}", data)

    def density(point):
        return model.log_density({"a": point[0], "b": point[1]})

    with precision_scope():
        every = jax.jit(lambda point: (*jax.value_and_grad(density)(point), jax.hessian(density)(point)))
        value, gradient, hessian = every(POINT)
        up, down = ([every(POINT + sign * step) for step in 1e-6 * np.eye(2)] for sign in (1, -1))
    assert np.isfinite(value)
    for order, exact in enumerate([gradient, hessian]):
        differences = [(np.asarray(u[order]) - np.asarray(d[order])) / 2e-6 for u, d in zip(up, down, strict=True)]
        np.testing.assert_allclose(exact, differences, rtol=1e-5, atol=1e-5, equal_nan=False)
    return float(value) - stats.norm.logpdf(POINT).sum()


@pytest.mark.parametrize(
    "mean",
    [
        "ifelse(x[i] > a, b * sqrt(x[i] - a), 0)",
        "ifelse(b > 0, sqrt(b) * x[i], a)",
        "ifelse(x[i] > a, exp(b * log(x[i] - a)) / a, b)",
        "ifelse(x[i] < a, a * exp(-1000 * b * x[i]), b)",
        "step(x[i] - a) * b * sqrt(x[i] - a)",
        "b * sqrt(exp(a) * x[i])",
        "ifelse(x[i] > a, prod(sqrt(x[i] - a + x)), b) + ifelse(b > 0, max(sqrt(b + x)), 0)",
        "ifelse(x[i] > a, interp.lin(sqrt(x[i] - a), x, b * x), 0)",
    ],
)
def test_an_untaken_branch_leaves_the_derivatives_alone(mean):
    check_derivatives(f"for (i in 1:4) {{ y[i] ~ dnorm({mean}, 1) }}", {"x": [0, 1, 2, 4], "y": [1, 2, 0, 1]})


def test_an_untaken_branch_of_a_recursion_leaves_the_derivatives_alone():
    code = """m[1] <- a
    for (t in 2:60) { r[t] <- sqrt(m[t - 1])  m[t] <- ifelse(m[t - 1] > 0, b * r[t], a - 0.3 * m[t - 1]) }
    for (t in 1:60) { y[t] ~ dnorm(m[t], 1) }"""
    check_derivatives(code, {"y": np.zeros(60)})


@pytest.mark.parametrize("predictor", ["a + b * log(x[i])", "(log(x[i]) - a) / b", "a - b * log(x[i])"])
@pytest.mark.parametrize(
    ("link", "inverse"),
    [("logit", special.expit), ("probit", special.ndtr), ("cloglog", lambda e: -np.expm1(-np.exp(e)))],
)
def test_links_take_a_dose_of_zero(link, inverse, predictor):
    x = np.array([0, 1, 2, 4.0])
    with np.errstate(divide="ignore"):
        (a, b), logs = POINT, np.log(x)
    p = inverse({"a + ": a + b * logs, "(log": (logs - a) / b, "a - ": a - b * logs}[predictor[:4]])
    y = [20 * p[0], 15, 10, 4]
    code = f"for (i in 1:4) {{ {link}(p[i]) <- {predictor}  y[i] ~ dbin(p[i], 20) }}"
    assert check_derivatives(code, {"x": x, "y": y}) == pytest.approx(stats.binom.logpmf(y, 20, p).sum())


@pytest.mark.parametrize("padding", [0, -1, np.nan, 1e5])
def test_a_masked_row_leaves_the_gradient_alone(padding):
    leaf, mask = Leaf("b", 1), Constant(np.array([[1.0, 0.0], [1.0, 1.0]]))
    x = Constant(np.array([[2.0, padding], [2.0, 3.0]]))
    scaled = g.apply("*", leaf, x)
    for term, slope in [
        (g.apply("/", 1, scaled), -0.5),
        (g.apply("sqrt", scaled), 0.5**0.5),
        (g.apply("-", scaled, g.apply("exp", scaled)), 2 - 2 * np.exp(2)),
    ]:
        masked = g.apply("*", mask, term)
        with precision_scope():
            value, found = jax.value_and_grad(lambda b, m=masked: Evaluator.traced({leaf: b})(m)[0].sum())(np.ones(1))
        assert np.isfinite(value)
        np.testing.assert_allclose(found, slope)


def test_a_model_that_discards_nothing_has_no_guards():
    code = """for (i in 1:4) { y[i] ~ dbern(ilogit(a + b * x[i]))  k[i] ~ dpois(exp(a + b * x[i]))
    z[i] ~ dt(a * x[i] / (b + x[i]), 1, 4) }"""
    model = jg.Model(f"model {{ {code} {PRIORS} }}", {"x": [0, 1, 2, 4], **dict.fromkeys("ykz", (0, 1, 1, 0))})
    with precision_scope():
        program = str(jax.make_jaxpr(jax.grad(model.log_density))({"a": 0.4, "b": 0.3}))
    assert program.count("is_finite") <= 1
