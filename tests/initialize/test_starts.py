"""Starts are valid, differ between chains and respect initial values, in the models where JAGS needs help."""

import numpy as np
import pytest
from interpreter import Interpreter

import jaxgibbs as jg
from jaxgibbs.compiled.batch import split_batch
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.initialize.inits import given_values

NA = np.nan
RNG = np.random.default_rng(0)
X = RNG.normal(size=40)


def starts(model, inits=None, seed=1, central=0):
    """Whole arrays with a leading axis of 4 chains, and the log density of each chain."""
    joint = model._compiled.joint
    given = given_values(joint, {name: np.asarray(x, float) for name, x in (inits or {}).items()})
    values, failures = model._compiled.starter([given] * 4, np.arange(1), seed, central)
    if failures:
        raise failures[0]
    arrays = {latent.name: np.full((4, latent.statement.array.size), NA) for latent in joint.latents}
    ev = Evaluator.on_host({latent.leaf: x[0] for latent, x in values.items()})
    for latent, x in values.items():
        assert ((x[0] >= ev(latent.lower)) & (x[0] <= ev(latent.upper))).all()
        arrays[latent.name][:, latent.cells] = x[0]
    return arrays, sum(ev(factor.checked).sum(axis=-1) for factor in joint.factors)


def simulated(code, observed, fixed, **data):
    """The model with data that it makes itself from some `fixed` parameters."""
    code = f"model {{ {code} }}"
    arrays = Interpreter(code, data | fixed, np.random.default_rng(2)).arrays
    return code, data | {name: arrays[name] for name in observed.split()}


def given(code, **data):
    return f"model {{ {code} }}", data


HARD = {
    "ordered thresholds": lambda: given(
        """for (k in 1:5) { raw[k] ~ dnorm(0, 0.01) }  cut[1:5] <- sort(raw)  b ~ dnorm(0, 0.001)
        for (i in 1:40) { for (k in 1:5) { logit(Q[i, k]) <- cut[k] - b * x[i] }
          p[i, 1] <- Q[i, 1]  for (k in 2:5) { p[i, k] <- Q[i, k] - Q[i, k - 1] }  p[i, 6] <- 1 - Q[i, 5]
          y[i] ~ dcat(p[i,]) }""",
        x=X,
        y=np.arange(40) % 6 + 1,
    ),
    "unsorted thresholds": lambda: given(
        "for (k in 1:9) { cut[k] ~ dnorm(0, 0.01) }  for (i in 1:40) { y[i] ~ dordered.logit(0, cut) }",
        y=np.arange(40) % 10 + 1,
    ),
    "thresholds by differences": lambda: given(
        """for (k in 1:7) { cut[k] ~ dnorm(0, 0.01)  logit(Q[k]) <- cut[k] }
        p[1] <- Q[1]  for (k in 2:7) { p[k] <- Q[k] - Q[k - 1] }  p[8] <- 1 - Q[7]
        for (i in 1:40) { y[i] ~ dcat(p) }""",
        y=np.arange(40) % 8 + 1,
    ),
    "each threshold bounds the next": lambda: given(
        """cut[1] ~ dnorm(0, 0.1)  for (k in 2:12) { cut[k] ~ dnorm(0, 0.1) T(cut[k - 1],) }
        for (i in 1:40) { y[i] ~ dordered.probit(0, cut) }""",
        y=np.arange(40) % 13 + 1,
    ),
    "latent responses between thresholds": lambda: given(
        """for (k in 1:4) { raw[k] ~ dnorm(0, 0.01) }  cut <- sort(raw)  m ~ dnorm(0, 1)
        for (i in 1:40) { z[i] ~ dnorm(m, 1)  y[i] ~ dinterval(z[i], cut)  w[i] ~ dnorm(z[i], 1) }""",
        y=np.arange(40) % 5,
        w=X,
    ),
    "sums of bounded counts": lambda: given(
        """p ~ dunif(0, 1)  q ~ dunif(0, 1)
        for (i in 1:4) { a[i] ~ dbin(p, 10)  b[i] ~ dbin(q, 300)  y[i] ~ dsum(a[i], b[i]) }""",
        y=[0, 310, 12, 150],
    ),
    "a sum whose term has a child": lambda: given(
        "for (i in 1:3) { a[i] ~ dpois(2)  b[i] ~ dpois(20)  y[i] ~ dsum(a[i], b[i])  w[i] ~ dbin(0.5, a[i]) }",
        y=[30, 25, 9],
        w=[28, 0, 9],
    ),
    "latent multinomial counts": lambda: given(
        "for (i in 1:2) { z[i, 1:3] ~ dmulti(c(8, 1, 1), 20)  for (k in 1:3) { y[i, k] ~ dbin(0.5, z[i, k]) } }",
        y=[[1, 9, 8], [0, 0, 20]],
    ),
    "Jolly-Seber": lambda: simulated(
        """phi ~ dunif(0, 1)  p ~ dunif(0, 1)  for (t in 1:8) { entry[t] ~ dunif(0, 1) }
        for (i in 1:40) { z[i, 1] ~ dbern(entry[1])
          for (t in 2:8) { z[i, t] ~ dbern(phi * z[i, t - 1] + entry[t] * prod(1 - z[i, 1:(t - 1)])) }
          for (t in 1:8) { y[i, t] ~ dbern(z[i, t] * p) } }""",
        "y",
        {"phi": 0.85, "p": 0.3, "entry": np.full(8, 0.2)},
    ),
    "Jolly-Seber with an absence": lambda: given(
        """for (i in 1:2) { z[i, 1] ~ dbern(0.2)
          for (t in 2:6) { z[i, t] ~ dbern(0.4 * z[i, t - 1] + 0.2 * prod(1 - z[i, 1:(t - 1)])) }
          for (t in 1:6) { y[i, t] ~ dbern(z[i, t] * p[t]) } }  m ~ dnorm(0, 1)  w ~ dnorm(m, 1)""",
        y=[[0, 1, 0, 0, 0, 1], [0, 0, 1, 0, 1, 0]],
        p=[1, 0.5, 0.5, 0.5, 0.5, 1],
        w=0,
    ),
    "multistate with one-way moves": lambda: simulated(
        """s ~ dunif(0, 1)  p ~ dunif(0, 1)
        for (a in 1:5) { for (b in 1:5) {
          P[a, b] <- ifelse(a == 5, b == 5, s * (b == a) + s * (b == a + 1) + (1 - s) * (b == 5))
          O[a, b] <- ifelse(a == 5, b == 5, p * (b == a) + (1 - p) * (b == 5)) } }
        for (i in 1:40) { z[i, 1] <- 1
          for (t in 2:12) { z[i, t] ~ dcat(P[z[i, t - 1],])  y[i, t] ~ dcat(O[z[i, t],]) } }""",
        "y",
        {"s": 0.95, "p": 0.25},
    ),
    "N-mixture": lambda: simulated(
        """a ~ dnorm(0, 0.01)  p ~ dunif(0, 1)
        for (i in 1:20) { N[i] ~ dpois(exp(a))  for (j in 1:3) { y[i, j] ~ dbin(p, N[i]) } }""",
        "y",
        {"a": 7, "p": 0.5},
    ),
    "zero-inflated N-mixture with availability": lambda: simulated(
        """l ~ dgamma(0.01, 0.01)  p ~ dunif(0, 1)
        for (i in 1:20) { z[i] ~ dbern(0.4)  M[i] ~ dpois(z[i] * l)
          for (j in 1:3) { N[i, j] ~ dbin(0.6, M[i])  for (k in 1:2) { y[i, j, k] ~ dbin(p, N[i, j]) } } }""",
        "y",
        {"l": 150, "p": 0.5},
    ),
    "open N-mixture": lambda: simulated(
        """l ~ dunif(0, 100)  s ~ dunif(0, 1)  r ~ dunif(0, 5)  p ~ dunif(0, 1)
        for (i in 1:15) { N[i, 1] ~ dpois(l)
          for (t in 2:6) { S[i, t] ~ dbin(s, N[i, t - 1])  G[i, t] ~ dpois(r)  N[i, t] <- S[i, t] + G[i, t] }
          for (t in 1:6) { y[i, t] ~ dbin(p, N[i, t]) } }""",
        "y",
        {"l": 90, "s": 0.9, "r": 4, "p": 0.8},
    ),
    "integrated population": lambda: simulated(
        """s ~ dunif(0, 1)  f ~ dunif(0, 1)  young[1] ~ dpois(100)  old[1] ~ dpois(100)
        for (t in 2:25) { young[t] ~ dpois(f * N[t - 1])  old[t] ~ dbin(s, N[t - 1]) }
        for (t in 1:25) { N[t] <- young[t] + old[t]  y[t] ~ dpois(N[t]) }""",
        "y",
        {"s": 0.6, "f": 0.45},
    ),
    "a population that the prior's centre extinguishes": lambda: simulated(
        """s ~ dbeta(1, 9)  N[1] ~ dpois(300)  for (t in 2:20) { N[t] ~ dbin(s, N[t - 1]) }
        for (t in 1:20) { y[t] ~ dpois(N[t]) }""",
        "y",
        {"s": 0.95},
    ),
    "an epidemic with reported cases": lambda: simulated(
        """b ~ dunif(0, 2)  S[1] <- 500  I[1] <- 5
        for (t in 1:50) { new[t] ~ dbin(1 - exp(-b * I[t] / 500), S[t])  gone[t] ~ dbin(0.2, I[t])
          S[t + 1] <- S[t] - new[t]  I[t + 1] <- I[t] + new[t] - gone[t]  y[t] ~ dbin(0.5, new[t]) }""",
        "y",
        {"b": 0.35},
    ),
    "removal sampling": lambda: given(
        """N ~ dpois(l)  l ~ dgamma(0.01, 0.01)  p ~ dunif(0, 1)  left[1] <- N
        for (t in 1:4) { y[t] ~ dbin(p, left[t])  left[t + 1] <- left[t] - y[t] }""",
        y=[900, 520, 310, 170],
    ),
    "a linear probability": lambda: given(
        "a ~ dnorm(0, 1e-4)  b ~ dnorm(0, 1e-4)  for (i in 1:40) { y[i] ~ dbern(a + b * x[i]) }", x=X, y=X > 0.3
    ),
    "a relative risk": lambda: given(
        "a ~ dnorm(0, 1e-4)  b ~ dnorm(0, 1e-4)  for (i in 1:40) { y[i] ~ dbern(exp(a + b * x[i])) }", x=X, y=X > 0.3
    ),
    "probabilities with a remainder": lambda: given(
        "for (k in 1:7) { p[k] ~ dunif(0, 1) }  p[8] <- 1 - sum(p[1:7])  y ~ dmulti(p, 36)", y=np.arange(1, 9)
    ),
    "a covariance from its correlations": lambda: given(
        """for (k in 1:3) { s[k] ~ dunif(0, 10)  V[k, k] <- s[k]^2 }  r ~ dunif(-1, 0)
        for (a in 1:2) { for (b in (a + 1):3) { V[a, b] <- 1.5 * r * s[a] * s[b]  V[b, a] <- V[a, b] } }
        y ~ dmnorm.vcov(c(0, 0, 0), V)""",
        y=X[:3],
    ),
    "a uniform's ends": lambda: given(
        "a ~ dnorm(0, 1e-6)  b ~ dgamma(0.01, 0.01)  for (i in 1:40) { y[i] ~ dunif(a, b) }", y=5e4 + 1e3 * X
    ),
    "a threshold below the data": lambda: given(
        "c ~ dunif(0, 1e6)  for (i in 1:3) { y[i] ~ dpar(2, c) }", y=[0.01, 0.2, 3]
    ),
    "a shift below the data": lambda: given(
        "c ~ dunif(0, 10)  r ~ dexp(1)  for (i in 1:3) { o[i] ~ dbern(dexp(y[i] - c, r) / 100) }",
        y=[0.2, 0.4, 3],
        o=[1, 1, 1],
    ),
    "covariates of 1e6": lambda: given(
        "a ~ dnorm(0, 1e-4)  b ~ dnorm(0, 1e-4)  for (i in 1:40) { y[i] ~ dpois(exp(a + b * x[i])) }",
        x=1e6 * X,
        y=np.arange(40) % 5,
    ),
    "a positive slope on years": lambda: given(
        "a ~ dnorm(0, 1e-4)  b ~ dexp(1)  for (i in 1:40) { y[i] ~ dpois(exp(a + b * x[i])) }",
        x=1980 + np.arange(40),
        y=np.arange(40) % 5,
    ),
    "wide uniforms on the log scale": lambda: given(
        "a ~ dunif(0, 1000)  b ~ dunif(-5, 100)  for (i in 1:40) { y[i] ~ dpois(exp(a + b * x[i])) }",
        x=X,
        y=np.arange(40) % 5,
    ),
    "a Weibull with long times": lambda: given(
        "v ~ dunif(0, 100)  a ~ dnorm(0, 1e-4)  for (i in 1:40) { y[i] ~ dweib(v, exp(a)) }", y=2000 * np.exp(X)
    ),
    "the ones trick": lambda: given(
        "m ~ dnorm(0, 1e-6)  s ~ dunif(0, 10)  for (i in 1:40) { o[i] ~ dbern(dnorm(y[i], m, 1 / s^2) / 1000) }",
        y=500 + X,
        o=np.ones(40),
    ),
    "a precision with a normal prior": lambda: given("t ~ dnorm(0, 1e-4)  for (i in 1:40) { y[i] ~ dnorm(0, t) }", y=X),
    "a constraint on a sum": lambda: given(
        "for (k in 1:3) { b[k] ~ dnorm(0, 0.01) }  o ~ dbern(step(b[1] - b[2] - 1) * step(b[2] - b[3] - 1))", o=1
    ),
}


@pytest.mark.parametrize("name", HARD)
def test_a_valid_and_moderate_start_is_found(name):
    model = jg.Model(*HARD[name]())
    arrays, density = starts(model)
    rows = sum(factor.rows.size for factor in model._compiled.joint.factors)
    assert (np.abs(density) < 1e4 * rows).all()
    assert len(np.unique(np.nan_to_num(np.hstack(list(arrays.values()))), axis=0)) > 1


OCCUPANCY = given(
    """psi ~ dunif(0, 1)  s ~ dunif(0, 10)  m ~ dnorm(0, 1 / s^2)
    for (i in 1:4) { z[i] ~ dbern(psi)  y[i] ~ dbin(z[i] * ilogit(m), 3)  again[i] ~ dbin(z[i] * 0.5, 3)
      t[i] ~ dexp(s)  late[i] ~ dinterval(t[i], 2) }""",
    y=[0, 2, 0, 1],
    t=[1, NA, 0.5, NA],
    late=[0, 1, 0, NA],
)


def test_a_seed_fixes_the_starts():
    model = jg.Model(*OCCUPANCY)
    first, again, other = (starts(model, seed=seed)[0]["psi"] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).all() and np.unique(first).size == 4


def test_initial_values_are_kept_and_the_rest_is_filled_in():
    arrays, density = starts(jg.Model(*OCCUPANCY), {"psi": 0.25, "z": [1, NA, 0, NA]})
    assert (arrays["psi"] == 0.25).all() and (arrays["z"] == [1, 1, 0, 1]).all() and np.isfinite(density).all()


def test_initial_values_of_simulated_and_censored_nodes_change_nothing():
    model = jg.Model(*OCCUPANCY)
    inits = {"again": [0, 1, 2, 3], "t": [NA, 3, NA, 9], "late": [NA, NA, NA, 1]}
    np.testing.assert_equal(starts(model, inits), starts(model))


def test_an_initial_value_on_an_edge_moves_inside():
    psi = starts(jg.Model(*OCCUPANCY), {"psi": 1})[0]["psi"]
    assert ((psi > 0.999) & (psi < 1)).all()


@pytest.mark.parametrize(
    ("inits", "words"),
    [
        ({"z": [0, 0, 0, 1]}, r"y\[2\] = 2 is impossible.*z\[2\] = 0"),
        ({"s": 25}, "s is 25, but it must be a number from 0 to 10"),
        ({"z": [0.5, 1, 1, 1]}, r"z\[1\] is 0.5, but it must be a whole number"),
        ({"z": [1, 1]}, "length 2, but z is length 4"),
        ({"t": [2, NA, NA, NA]}, r"t\[1\] has the initial value 2, but it is observed"),
    ],
)
def test_bad_initial_values_are_explained(inits, words):
    with pytest.raises(jg.ModelError, match=words):
        starts(jg.Model(*OCCUPANCY), inits)


def test_a_misspelt_initial_value_warns():
    with pytest.warns(jg.ModelWarning, match="Did you mean psi"):
        starts(jg.Model(*OCCUPANCY), {"Psi": 0.5})


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (given("N ~ dbin(0.5, 10)  y ~ dbin(0.5, N)", y=12), "y is 12, but here it must be at most"),
        (given("a ~ dbin(0.5, 2)  b ~ dbin(0.5, 2)  y ~ dsum(a, b)", y=7), "y = 7 is impossible under dsum"),
        (given("a ~ dexp(1)  for (i in 1:2) { y[i] ~ dgamma(a, 1) }", y=[2, 0]), r"y\[2\] = 0 has infinite density"),
        (given("a ~ dexp(1)  for (i in 1:2) { y[i] ~ dbeta(2, a) }", y=[1, 0.3]), r"(?s)y\[1\] = 1 has inf.*an edge"),
        (given("b ~ dnorm(0, 1)  m <- b * x  y ~ dnorm(m[2], 1)", x=[1, np.inf], y=1), r"x\[2\] is infinite in the"),
    ],
)
def test_the_node_that_blocks_every_start_is_named(case, words):
    with pytest.raises(jg.ModelError, match=words):
        starts(jg.Model(*case))


def test_a_data_set_starts_alike_in_any_batch():
    code, data = HARD["a sum whose term has a child"]()
    (compiled,) = split_batch(jg.Model(code, data)._compiled, {"w": [[28, 0, 9], [1, 20, 0], [5, 5, 5]]}).groups
    blank = [given_values(compiled.joint, {})] * 2
    together, failures = compiled.starter(blank, np.arange(3), 1)
    alone, _ = compiled.starter(blank, np.array([2]), 1)
    assert not failures
    for latent, x in together.items():
        np.testing.assert_array_equal(x[2], alone[latent][0])


GROWTH = """model {
  for (i in 1:6) {
    for (j in 1:8) { y[i, j] ~ dnorm(exp(e[i, 1]) / (1 + exp(e[i, 2] - exp(e[i, 3]) * day[j])), tau) }
    for (k in 1:3) { e[i, k] ~ dnorm(m[k], t[k]) }
  }
  for (k in 1:3) { m[k] ~ dnorm(0, 1e-4)  t[k] ~ dgamma(0.001, 0.001) }
  tau ~ dgamma(0.001, 0.001)
}"""


def growth(truth):
    rng, day = np.random.default_rng(4), np.linspace(100, 2000, 8)
    top, delay, rate = (truth + 0.05 * rng.normal(size=(6, 3))).T[..., None]
    return {"day": day, "y": np.exp(top) / (1 + np.exp(delay - np.exp(rate) * day)) + rng.normal(size=(6, 8))}


def test_a_curve_that_is_flat_at_the_centre_of_its_priors_starts_near_its_data():
    truth = np.array([6, 3, -5.5])
    model = jg.Model(GROWTH, growth(truth))
    arrays, density = starts(model)
    assert np.isfinite(density).all() and len(np.unique(arrays["m"][:, 0])) == 4
    np.testing.assert_allclose(np.median(arrays["m"], axis=0), truth, atol=1)
    table = jg.summary(model.sample(seed=1, monitor=["m"], progress=False, check_convergence=False))
    assert (table["r_hat"] < 1.05).all() and (np.abs(table["mean"] - truth) < 4 * table["sd"]).all()


def test_the_search_for_a_curve_keeps_initial_values():
    arrays, _ = starts(jg.Model(GROWTH, growth(np.array([6, 3, -5.5]))), {"m": [NA, 2.5, NA]})
    assert (arrays["m"][:, 1] == 2.5).all() and abs(np.median(arrays["m"][:, 2]) + 5.5) < 1


def test_each_data_set_of_a_batch_starts_near_its_own_curve():
    truths = np.array([[6, 3, -5.5], [3.5, 2, -6]])
    ys = np.stack([growth(truth)["y"] for truth in truths])
    ys[1, 0, 0] = NA
    (compiled,) = split_batch(jg.Model(GROWTH, growth(truths[0]))._compiled, {"y": ys}).groups
    together, alone = (
        compiled.starter([given_values(compiled.joint, {})] * 4, np.arange(first, 2), 1)[0] for first in (0, 1)
    )
    (m,) = (latent for latent in together if latent.name == "m")
    np.testing.assert_allclose(np.median(together[m], axis=1), truths, atol=1)
    np.testing.assert_array_equal(together[m][1], alone[m][0])


def test_the_search_for_a_curve_weighs_each_row_by_its_precision():
    x = np.linspace(-10, 10, 100)
    data = {"x": x, "weight": np.where(x > 6, 0.01, 100), "y": 2 * np.exp(-(x**2) / 2) + 8 * (x > 6)}
    for precision in ("weight[i]", "tau * weight[i]"):
        row = f"y[i] ~ dnorm(a * exp(-(x[i] - m)^2 / 2), {precision})"
        code = f"model {{ for (i in 1:100) {{ {row} }}  a ~ dnorm(0, 0.01)  m ~ dnorm(0, 0.04)  tau ~ dexp(1) }}"
        assert np.abs(starts(jg.Model(code, data), central=4)[0]["m"]).max() < 1


def test_a_users_function_is_not_searched_at_wild_values():
    code = "model { for (i in 1:40) { y[i] ~ dnorm(solved(exp(k), x[i]), 1) }  k ~ dnorm(0, 1) }"
    model = jg.Model(code, {"x": X, "y": 500 * X}, functions={"solved": lambda rate, x: rate * x})
    assert np.abs(starts(model)[0]["k"]).max() < 1
