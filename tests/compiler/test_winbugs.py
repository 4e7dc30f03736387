"""The idioms of WinBUGS and OpenBUGS, against the same models written out."""

import pickle

import numpy as np
import pytest
from scipy import special, stats

import jaxgibbs as jg
from jaxgibbs.graph import algebra as g
from jaxgibbs.initialize.inits import given_values
from jaxgibbs.io.rtext import read_r_text

pytestmark = pytest.mark.filterwarnings("error::jaxgibbs.ModelWarning")


def model(body, data=None, dialect="winbugs"):
    return jg.Model(f"model {{ {body} }}", data, dialect=dialect)


def density(built, **values):
    return float(built.log_density(values))


def constant(body, name="x", dialect="winbugs", **data):
    joint = model(f"{body}  u ~ dnorm(0, 1)", data, dialect)._compiled.joint
    return g.value_of(joint.value(joint.arrays[name]))


ROOTS = "for (i in 1:3) { w[i] <- y[i] + 1  z[i] <- sqrt(w[i])  z[i] ~ dnorm(mu, 1) }  mu ~ dflat()"
Y = np.array([0.0, 3, 8])


def test_computed_data_are_observed():
    built = model(ROOTS, {"y": Y})
    expected = stats.norm(0.5).logpdf([1, 2, 3]).sum()
    assert density(built, mu=0.5) == pytest.approx(expected)
    assert density(pickle.loads(pickle.dumps(built)), mu=0.5) == pytest.approx(expected)
    assert density(built.with_data({"y": 0 * Y}), mu=0.5) == pytest.approx(3 * stats.norm(0.5).logpdf(1))
    with pytest.warns(jg.ModelWarning, match=r"z\[1\] has both <- and ~"):
        assert density(model(ROOTS, {"y": Y}, None), mu=0.5) == pytest.approx(expected)
    with pytest.raises(jg.ModelError, match="defined twice"):
        model(ROOTS, {"y": Y}, "jags")


def test_cells_that_are_not_computed_stay_unknown():
    built = model("z[1] <- 2  z[4] <- 2 * mu  for (i in 1:3) { z[i] ~ dnorm(mu, 1) }  mu ~ dflat()")
    assert density(built, mu=0.5) == pytest.approx(stats.norm(0.5).logpdf(2))


def test_a_doubtful_range_is_not_read_so_as_to_define_a_node_twice():
    body = "x[1] <- 0  for (t in 1:n + 1) { x[t] ~ dnorm(mu, 1) }  mu ~ dflat()"
    built = model(body, {"n": 2, "x": [np.nan, 1, 2]}, None)
    assert density(built, mu=0.0) == pytest.approx(stats.norm.logpdf([1, 2]).sum())


@pytest.mark.parametrize(("kind", "dialect"), [("C", None), ("I", "winbugs")])
def test_censoring_leaves_observed_values_alone(kind, dialect):
    body = f"for (i in 1:3) {{ t[i] ~ dexp(r) {kind}(cen[i],) }}  r ~ dflat() T(0,)"
    built = model(body, {"t": [1, np.nan, 2], "cen": [np.nan, 4, 9]}, dialect)
    assert density(built, r=0.5) == pytest.approx(2 * np.log(0.5) - 0.5 * 7)
    assert density(built, r=-0.5) == -np.inf


def test_censoring_leaves_alone_a_value_that_another_data_set_censors():
    built = model("for (i in 1:2) { t[i] ~ dexp(r) C(3,) }  r ~ dgamma(1, 1)", {"t": [1, np.nan]})
    modes = built.optimize_batch({"t": [[1, np.nan], [np.nan, 2]]})
    np.testing.assert_allclose(modes.values["r"], [1 / 5, 1 / 6], rtol=1e-4)


def test_the_second_inner_product_is_the_first():
    assert constant("x <- inprod2(v[], v[])", v=[1, 2]) == 5


def test_the_dialect_says_whether_unknown_bounds_divide_the_density():
    body = "a ~ dnorm(0, 1)  b ~ dnorm(0, 1) I(a,)  y ~ dnorm(b, 1)"
    plain = stats.norm.logpdf([0.5, 1, 0]).sum()
    assert density(model(body, {"y": 1}), a=0.5, b=1.0) == pytest.approx(plain)
    with pytest.warns(jg.ModelWarning, match="JAGS divides"):
        assert density(model(body, {"y": 1}, None), a=0.5, b=1.0) == pytest.approx(plain - stats.norm.logsf(0.5))
    assert model(body, {"y": 1})._compiled.identity != model(body, {"y": 1}, "jags")._compiled.identity


def test_nodes_that_bound_each_other_are_order_statistics():
    body = "a[1] ~ dunif(0, a[2])  a[2] ~ dunif(a[1], a[3])  a[3] ~ dunif(a[2], 1)"
    body += " lo ~ dnorm(0, 1) T(, hi)  hi ~ dnorm(0, 1) T(lo,)"
    fit = model(body).sample(2000, chains=2, thin=1, seed=1, progress=False)
    table = jg.summary(fit).loc[["a[1]", "a[2]", "a[3]", "lo", "hi"]]
    expected = [0.25, 0.5, 0.75, -(np.pi**-0.5), np.pi**-0.5]
    assert (table["mcse"] < 0.03).all()
    assert (abs(table["mean"] - expected) < 4.5 * table["mcse"]).all()


def test_each_element_of_a_vector_is_censored():
    body = "for (i in 1:2) { z[i, 1:2] ~ dmnorm(m[], P[,]) I(lo[i,], hi[i,]) }  m[1] <- 0  m[2] <- 0"
    data = {"P": np.linalg.inv([[1, 0.5], [0.5, 1]]), "lo": [[0, -50], [-50, 0]], "hi": [[50, 0], [50, 50]]}
    fit = model(body, data | {"z": [[np.nan, np.nan], [2, np.nan]]}).sample(2000, chains=2, seed=1, progress=False)
    table = jg.summary(fit).loc[["z[1,1]", "z[1,2]", "z[2,2]"]]
    quadrant = (1 - 0.5) / (2 * np.sqrt(2 * np.pi)) / (0.25 - np.arcsin(0.5) / (2 * np.pi))
    given = stats.truncnorm(-1 / 0.75**0.5, np.inf, 1, 0.75**0.5).mean()
    assert (table["mcse"] < 0.03).all()
    assert (abs(table["mean"] - [quadrant, -quadrant, given]) < 4.5 * table["mcse"]).all()


def test_an_observed_count_may_be_a_fraction():
    body, data = "for (i in 1:3) { r[i] ~ dbin(p, 4) }  p ~ dunif(0, 1)", {"r": [0.5, 2, np.nan]}
    expected = np.log(special.binom(4, [0.5, 2])).sum() + 2.5 * np.log(0.3) + 5.5 * np.log(0.7)
    assert density(model(body, data), p=0.3) == pytest.approx(expected)
    with pytest.raises(jg.ModelError, match="whole number"):
        model(body, data, None)


def test_a_likelihood_term_and_a_size_from_the_response():
    body = "d <- 0  d ~ dloglik(-3 * p)  y ~ dbin(p, n)  n <- y + 2  p ~ dflat() T(0, 1)"
    assert density(model(body, {"y": 3}), p=0.4) == pytest.approx(-1.2 + stats.binom(5, 0.4).logpmf(3))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("for (k in 1:4) { x[k] <- rank(v[], k) }", [4, 2, 4, 1]),
        ("for (k in 1:4) { x[k] <- ranked(v[], k) }", [1, 3, 5, 5]),
        ("x < - trunc(-v[2] / 2)", -2),
        ("x <- cdf.pois(v[2], 2)", stats.poisson(2).cdf(3)),
        ("x <- pdf.gamma(v[2], 2, 4)", stats.gamma(2, scale=0.25).pdf(3)),
        ("x <- dev.norm(v[2], 1, 4)", -2 * stats.norm(1, 0.5).logpdf(3)),
        ("x <- gammap(2, v[2])", stats.gamma(2).cdf(3)),
        ("x <- pdf.hyper(v[2], 5, 7, 11, 2)", stats.nchypergeom_fisher(11, 5, 7, 2).pmf(3)),
        ("x <- cumulative(v[2], 1)  for (i in 1:4) { v[i] ~ dpois(i) }", stats.poisson(2).cdf(1)),
        ("for (i in 1:2) { for (j in 1:2) { m[i, j] <- v[1 + abs(i - j)] } }  x[1:2] <- eigen.vals(m[,])", [2, 8]),
    ],
)
def test_functions(body, expected):
    np.testing.assert_allclose(constant(body, v=[5, 3, 5, 1]), expected)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("a ~ dnorm(0, 1)  b <- cut(a)", r"cut\(\) is not supported(?s:.*)Fit the part above"),
        ("a <- jump.lin.pred(X[,], k, 1)", r"jump.lin.pred(?s:.*)reversible jump"),
        ("D(c[1], t) <- -c[1]", r"D\(,\)(?s:.*)functions="),
        ("a ~ dnorm(0, 1)  z <- a  z ~ dnorm(0, 1)", "this one depends on a"),
        ("a ~ dnorm(0, 1)  d ~ dloglik(a)", "not observed"),
        ("a ~ dflat() T(0,)  b <- a", None),
        ("a ~ dunif(b, 1)  b ~ dunif(c, 1)  c ~ dunif(a, 1)", "only in pairs"),
        ("a ~ dunif(0, b)  b ~ dunif(a, top)  top ~ dexp(1)", "only in pairs"),
        ("a ~ dnorm(m, 1) T(, b)  b ~ dnorm(m, 1) T(a,)  m ~ dnorm(0, 1)", "parameters are unknown"),
        ("a ~ dnorm(b, 1) C(, b)  b ~ dnorm(a, 1) C(a,)", "directed cycle"),
    ],
)
def test_what_is_refused(body, words):
    with pytest.raises(jg.ModelError, match=words or "improper prior"):
        model(body).sample(1, progress=False)


def test_impossible_discrete_initial_values_are_replaced():
    built = model("for (i in 1:2) { z[i] ~ dbern(0.5)  y[i] ~ dbern(z[i] * 0.5) }", {"y": [1, 0]})
    with pytest.warns(jg.ModelWarning, match="initial values of z have probability 0"):
        (given,) = given_values(built._compiled.joint, {"z": np.zeros(2)}).values()
    np.testing.assert_array_equal(given, [np.nan, 0])


def test_slips_that_winbugs_lets_through():
    assert read_r_text("list(R = structure(.Data = c(1, 2), .\n Dim = c(1, 2)))", "data")[0]["R"].shape == (1, 2)
    assert density(model("x ~ dexp(1) }"), x=2.0) == pytest.approx(-2)
