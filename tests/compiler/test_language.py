"""What each construct of the language means, evaluated on the host."""

import warnings

import numpy as np
import pytest
from scipy import signal, stats

import jaxgibbs as jg
from jaxgibbs.analysis.transforms import Coordinates
from jaxgibbs.compiled.batch import split_batch
from jaxgibbs.graph.evaluate import Evaluator

NA, INF = np.nan, np.inf
DATA = {
    "v": [5, 3, 5, 3],
    "n": [2, 1, 3],
    "M": [[1, 2, 3], [4, 5, 6]],
    "column": [[1], [2], [3]],
    "A": np.arange(24).reshape(2, 3, 4),
    "s": 7,
    "one": [7],
    "gappy": [1, NA, 3],
    "none": [],
    "no.rows": np.zeros((0, 3)),
}


def build(code, data=DATA):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "The model does not use|.*the model never reads")
        return jg.Model(code if "model" in code else f"model {{ {code} }}", data)


def state(model, values):
    joint = model._compiled.keeping(values)
    return joint, Evaluator.on_host({p.leaf: np.ravel(values[p.name]).astype(float)[p.cells] for p in joint.latents})


def value(code, data=DATA, **values):
    """Of the variable r."""
    joint, ev = state(build(code, data), values)
    return ev(joint.value(joint.arrays["r"])).reshape(joint.arrays["r"].shape)


def log_density(code, data=DATA, **values):
    joint, ev = state(build(code, data), values)
    return sum(ev(factor.checked).sum() for factor in joint.factors)


EXPRESSIONS = {
    "c(-2^2, 2^-1, 2^3^2, 2**3, 0^0)": [-4, 0.5, 512, 8, 1],
    "-1:2": [-1, 0, 1, 2],
    "1:3-1": [0, 1, 2],
    "c(2 && 3, 0 || 0, 1 + 1 == 2, !3, 7 %% 3, 7 %/% 2, -7 %% 3)": [1, 0, 1, 0, 1, 3, 2],
    "c(0 * log(0), 0 * exp(1000), log(0), logit(0), probit(0))": [0, 0, -INF, -INF, -INF],
    "c(step(0), equals(0.1 + 0.2, 0.3), 0.1 + 0.2 == 0.3)": [1, 1, 0],
    "round(c(-2.5, -0.5, 0.5, 2.5))": [-2, 0, 1, 3],
    "c(dround(2.5, 0), trunc(-1.7), floor(-1.2), ceiling(1.2))": [2, -1, -2, 2],
    "c(max(v, n), min(v, 4), sum(v, n, 1), prod(n, 2))": [5, 3, 23, 12],
    "c(M)": [1, 4, 2, 5, 3, 6],
    "sort(M)": [1, 2, 3, 4, 5, 6],
    "rank(M)": [1, 4, 2, 5, 3, 6],
    "c(rank(v), order(v))": [3, 1, 4, 2, 2, 4, 1, 3],
    "c(rep(c(1, 2), 2), rep(1:3, n))": [1, 2, 1, 2, 1, 1, 2, 3, 3, 3],
    "c(mean(M), sd(n), inprod(M, M), inprod(M, 1:6))": [3.5, 1, 91, 86],
    "c(interp.lin(0, 1:3, n), interp.lin(2.5, 1:3, n), interp.lin(9, 1:3, n))": [2, 2, 3],
    "M %*% n": [13, 31],
    "c(1, 1) %*% M %*% n": 44,
    "M %*% t(M)": [[14, 32], [32, 77]],
    "n %*% column": 13,
    "M[1:1, 1:3] * column": [1, 4, 9],
    "M[c(2, 2, 1), c(3, 1)]": [[6, 4], [6, 4], [3, 1]],
    "A[2, , 2:3]": [[13, 14], [17, 18], [21, 22]],
    "v[n[2:3]]": [5, 5],
    "v[4 / 2]": 3,
    "c(s[1], s[], one, one[1], sum(one), mean(s))": [7] * 6,
    "c(dim(M[1,]), dim(A), length(M), length(gappy), length(s))": [1, 3, 2, 3, 4, 6, 3, 1],
    "c(length(none), length(none[]), dim(no.rows))": [0, 0, 0, 3],
    "ifelse(n > 1, log(n - 1), 9)": [0, 9, np.log(2)],
    "ilogit(log(n))": [2 / 3, 1 / 2, 3 / 4],
}


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_expressions(text):
    np.testing.assert_allclose(value(f"r <- {text}"), np.array(EXPRESSIONS[text], float), strict=True)


RELATIONS = {
    "for (i in 3:1) { r[i] <- nowhere[i] }  r[1] <- 1": [1],
    "for (i in c(1, 3)) { r[i] <- i }": [1, NA, 3],
    "for (i in s) { r <- i }": 7,
    "r <- 1  for (i in none) { a[i] <- 1 }  for (i in 1:length(none)) { none[i] ~ dnorm(0, 1) }": 1,
    "for (s in 1:2) { r[s] <- s }": [1, 2],
    "for (i in 1:3) { for (j in 1:n[i]) { r[i, j] <- j } }": [[1, 2, NA], [1, NA, NA], [1, 2, 3]],
    "for (i in 1:2) { for (j in c(1:n[i], 4)) { r[i, j] <- j } }": [[1, 2, NA, 4], [1, NA, NA, 4]],
    "for (i in 1:3) { r[i, 1:n[i]] <- v[1:n[i]] }": [[5, 3, NA], [5, NA, NA], [5, 3, 5]],
    "for (i in 1:3) { r[i] <- mean(v[i:4]) + max(-v[1:i]) + prod(n[1:i]) }": [1, 8 / 3, 7],
    "for (i in 2:4) { r[i - 1] <- sd(v[1:i]) + inprod(v[1:i], 1:i) }": [
        2**0.5 + 11,
        (4 / 3) ** 0.5 + 26,
        (4 / 3) ** 0.5 + 38,
    ],
    "for (i in 1:3) { r[i] <- sum(sort(v[1:i]) * (1:i)) }": [5, 13, 28],
    "for (i in 1:3) { r[i, n[i]] <- i }": [[NA, 1, NA], [2, NA, NA], [NA, NA, 3]],
    "k <- 2  r = v[k] + sum(v[1:k])": 11,
    "gappy[2] <- 9  r <- gappy": [1, 9, 3],
    "logit(r[1]) <- 0  log(r[2]) <- 0  probit(r[3]) <- 0  cloglog(r[4]) <- 0": [0.5, 1, 0.5, 1 - np.exp(-1)],
    "c <- 1  t <- 2  T <- 3  sd <- 4  r <- c(c, t, T, sd)": [1, 2, 3, 4],
    "var r[2, 3]; model { for (i in 1:2) { r[i,] <- i * n } }": [[2, 1, 3], [4, 2, 6]],
    "var z[3], r[K]; data { K <- length(n) - 1  z[] <- 2 * n } model { r[] <- z[1:K] }": [4, 2],
    "var z[s]; data { for (i in 1:2) { z[i] <- i } } model { r <- length(z) + z[2] }": 9,
    "var n[3, 1]; data { z <- n[3, 1] } model { r <- z }": 3,
    "r[c(3, 1)] <- v[1:2]": [3, NA, 5],
    "r <- c(length(c(n, v)), dim(t(M)), sum(n[1:(4 / 2)]))": [7, 3, 2, 3],
    "data { D <- dim(M) } model { for (i in 1:D[2]) { r[i] <- i } }": [1, 2, 3],
    "r[1] <- 1  r[2] <- 1  for (t in 3:6) { r[t] <- r[t - 1] + r[t - 2] }": [1, 1, 2, 3, 5, 8],
    "r[4] <- 1  for (t in 1:3) { r[t] <- sum(r[(t + 1):4]) }": [4, 2, 1, 1],
    # A scalar between two cells of one statement is no cycle.
    "for (t in 1:2) { r[t] <- b[t] + 1 }  b[1] <- 1  b[2] <- k  k <- 3 * r[1]": [2, 7],
    # One recursion sets the ranges of another.
    "r[1] <- 0  for (t in 2:4) { r[t] <- r[t - 1] + sum(v[1:e[t]])  e[t] <- e[t - 1] + 1 }  e[1] <- 1": [0, 8, 21, 37],
}


@pytest.mark.parametrize("code", RELATIONS)
def test_relations(code):
    np.testing.assert_allclose(value(code), np.array(RELATIONS[code], float), strict=True)


@pytest.mark.parametrize(
    ("code", "values", "expected"),
    [
        ("k ~ dcat(c(1, 1))  r <- M[k,]", {"k": 2}, [4, 5, 6]),
        ("k ~ dcat(n)  j ~ dbern(0.5)  r <- A[j + 1, k, 4]", {"k": 3, "j": 1}, 23),
        ("k ~ dcat(n)  for (i in 1:2) { r[i] <- sum(A[i, k, 1:(i + 1)]) }", {"k": 2}, [9, 51]),
        ("k ~ dcat(n)  r <- v[n[k]]", {"k": 1}, 3),
        ("k ~ dbern(0.5)  r <- gappy[1 + 2 * k]", {"k": 1}, 3),
        ("x ~ dunif(0.5, 3.5)  r <- n[round(x)]", {"x": 2.7}, 3),
        ("r[1] ~ dcat(n)  for (t in 2:4) { r[t] <- n[r[t - 1]] }", {"r": [1, NA, NA, NA]}, [1, 2, 1, 2]),
        ("b ~ dnorm(0, 1)  for (i in 1:3) { r[i] <- ifelse(n[i] > 1, b / (n[i] - 1), 0) }", {"b": 4}, [4, 0, 2]),
        ("x ~ dnorm(0, 1)  r ~ dinterval(x, c(1, 2))", {"x": 2}, 1),
    ],
)
def test_values_that_depend_on_unknowns(code, values, expected):
    np.testing.assert_allclose(value(code, **values), expected)


NORM = stats.norm.logpdf
DENSITIES = {
    "data beyond the loop": ("for (i in 1:2) { y[i] ~ dnorm(0, 1) }", {"y": [1, 2, 99]}, {}, NORM([1, 2]).sum()),
    "a missing response": ("for (i in 1:2) { y[i] ~ dnorm(0, 1) }", {"y": [1, NA]}, {}, NORM(1)),
    "point masses": (
        "y[1] ~ dbern(0)  y[2] ~ dpois(0)  y[3] ~ dbin(0.3, 0)  y[4] ~ dnegbin(1, 2)  y[5:6] ~ dmulti(c(0, 0), 0)",
        {"y": np.zeros(6)},
        {},
        0,
    ),
    "an exact zero from a state": ("z ~ dbern(0.5)  y ~ dpois(z * 3)", {"y": 0}, {"z": 0}, np.log(0.5)),
    "arrays of one cell": (
        "k ~ dcat(w[])  y[1:1] ~ dmnorm(w, P[,])  P[1:1, 1:1] ~ dwish(R, 2)  p[1:1] ~ ddirch(w)",
        {"w": [2], "k": 1, "y": [3], "R": [[1]], "p": [1]},
        {"P": [[4]]},
        NORM(3, 2, 0.5) + stats.chi2.logpdf(4, 2),
    ),
    "weights in a matrix": ("y ~ dcat(M)", {"M": [[1, 2], [3, 4]], "y": 2}, {}, np.log(0.3)),
    "categories that differ by row": (
        "for (i in 1:2) { y[i] ~ dcat(w[1:(i + 1)]) }",
        {"w": [1, 2, 3], "y": [2, 3]},
        {},
        np.log(1 / 3),
    ),
    "truncation": ("m ~ dflat()  y ~ dnorm(m, 1) T(0,)", {"y": 1}, {"m": 2}, NORM(1, 2) - stats.norm.logcdf(2)),
    "discrete truncation": ("y ~ dpois(2) T(1,)", {"y": 1}, {}, np.log(2 / np.expm1(2))),
    "an infinite bound": ("y ~ dnorm(0, 1) T(0, u)", {"y": 1, "u": INF}, {}, NORM(1) + np.log(2)),
    "I(,) of fixed parameters": ("y ~ dnorm(0, 1) I(0,)", {"y": 1}, {}, NORM(1) + np.log(2)),
    "I(,) as censoring": ("m ~ dflat()  y ~ dnorm(m, 1) I(1,)", {}, {"m": 2}, stats.norm.logsf(1, 2)),
    "censoring": ("r ~ dflat()  t ~ dexp(r)  y ~ dinterval(t, 3)", {"y": 1}, {"r": 2}, -6),
    "infinite cut points": (
        "m ~ dflat()  for (i in 1:3) { t[i] ~ dnorm(m, 1)  y[i] ~ dinterval(t[i], cut[i,]) }",
        {"y": [1, 1, 1], "t": [NA, NA, 2], "cut": [[-INF, 1], [0, INF], [-INF, INF]]},
        {"m": 0},
        stats.norm.logcdf(1) + np.log(0.5) + NORM(2),
    ),
    "rounding": ("t ~ dnorm(0, 1)  y ~ dround(t, 0)", {"y": 0}, {}, np.log(2 * stats.norm.cdf(0.5) - 1)),
    "nearly whole data": (
        "y ~ dbin(0.5, n)  z ~ dpois(1)  w ~ dbern(p[y])",
        {"y": 3 + 1e-9, "n": 3 - 1e-9, "z": -1e-10, "w": 1, "p": [0, 0, 1]},
        {},
        np.log(1 / 8) - 1,
    ),
    "a partly observed vector": (
        "y[1:2] ~ dmnorm(c(0, 0), P)",
        {"y": [1, NA], "P": np.eye(2)},
        {"y": [NA, 2]},
        NORM([1, 2]).sum(),
    ),
    "a transformed response": ("data { z <- sqrt(y) } model { z ~ dnorm(0, 1) }", {"y": 4}, {}, NORM(2)),
    "an observed chain": ("for (t in 2:3) { y[t] ~ dnorm(y[t - 1], 1) }", {"y": [1, 2, 4]}, {}, NORM([1, 2]).sum()),
    "counts given their own total": ("y ~ dmulti(c(1, 1), n)  n <- sum(y)", {"y": [1, 1]}, {}, np.log(0.5)),
    "a response as its own subscript": ("y ~ dpois(m[y])", {"y": 2, "m": [9, 1]}, {}, -1 - np.log(2)),
}


@pytest.mark.parametrize("name", DENSITIES)
def test_densities(name):
    code, data, values, expected = DENSITIES[name]
    assert log_density(code, data, **values) == pytest.approx(expected, abs=1e-12)


def test_a_data_block_draws_once():
    code = "data { for (i in 1:400) { z[i] ~ dnorm(3, 1) } } model { r <- z }"
    draws = value(code)
    assert abs(draws.mean() - 3) < 4 / 20 and (draws == value(code)).all()


def test_a_bound_that_ranges_settle_is_still_enforced():
    model = build("s ~ dexp(1)  x ~ dnorm(0, 1) T(s > 0,)  y ~ dnorm(x, 1)", {"y": 0})
    assert [latent.lower.range.lower for latent in model._compiled.joint.latents if latent.name == "x"] == [1]


def test_a_bound_that_only_some_data_sets_have_is_kept_in_each():
    model = build("z ~ dnorm(0, 1) T(a, b)  y ~ dnorm(z, 1)", {"a": 0, "b": 1, "y": 0})
    ends = {"a": [0, -INF, 2, -INF], "b": [INF, 0, 3, INF]}
    (latent,) = split_batch(model._compiled, ends).groups[0].joint.latents
    coordinates = Coordinates([latent])
    transform, ev = coordinates.transforms[latent], Evaluator.on_host({coordinates.leaf: np.log([3.0])})
    np.testing.assert_allclose(ev(transform.value).ravel(), [3, -3, 2.75, np.log(3)])
    np.testing.assert_allclose(ev(transform.log_jacobian).ravel(), np.log([3, 3, 3 / 16, 1]))
    np.testing.assert_allclose(Evaluator.on_host({latent.leaf: ev(transform.value)})(transform.inverse), np.log(3))


def test_a_response_may_be_missing_or_censored_in_only_some_data_sets():
    code = "m ~ dflat()  for (i in 1:2) { t[i] ~ dnorm(m, 1)  late[i] ~ dinterval(t[i], 1)  y[i] ~ dpois(exp(m)) }"
    batch = {"t": [[0, NA], [NA, -1], [NA, NA]], "late": [[0, 1], [0, 0], [1, 1]], "y": [[1, NA], [NA, NA], [2, 0]]}
    singles = [{name: x[k] for name, x in batch.items()} for k in range(3)]
    joint = split_batch(build(code, singles[0])._compiled, batch).groups[0].joint
    ev = Evaluator.on_host({joint.latents[0].leaf: np.array([0.3])})
    together = sum(ev(factor.checked).sum(axis=-1) for factor in joint.factors)
    np.testing.assert_allclose(together, [log_density(code, data, m=0.3) for data in singles])


MOVING_AVERAGE = "e[1] <- 0  for (t in 2:200) { y[t] ~ dnorm(0.8 * e[t - 1], 1)  e[t] <- y[t] - 0.8 * e[t - 1] }"


def errors_of(y):
    return signal.lfilter([1], [1, 0.8], y[..., 1:])


def test_a_missing_value_may_feed_the_recursion_that_it_depends_on():
    y = np.random.default_rng(1).normal(size=200)
    data = {"y": np.where(np.arange(200) % 50 == 49, NA, y)}
    assert log_density(MOVING_AVERAGE, data, y=y) == pytest.approx(NORM(errors_of(y)).sum())
    with pytest.raises(jg.ModelError, match=r"directed cycle through y\[2\]"):
        build(MOVING_AVERAGE.replace("dnorm(0.8 * e[t - 1]", "dnorm(e[t]"), {})


def test_such_a_recursion_is_simulated_forwards():
    fit = build(MOVING_AVERAGE, {}).sample(
        50, 0, 1, seed=1, monitor=["y", "e"], progress=False, check_convergence=False
    )
    e = fit["posterior"]["e"].values[0, :, 1:]
    np.testing.assert_allclose(e, errors_of(fit["posterior"]["y"].values[0]), atol=1e-9)
    assert abs(e.var() - 1) < 4 * np.sqrt(2 / e.size) and abs((e[:, 1:] * e[:, :-1]).mean()) < 4 / np.sqrt(e.size)
