"""The search from several starts: the best optimum is found and the others are named, alone and in a batch."""

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxgibbs as jg
from jaxgibbs import examples
from jaxgibbs.optimize import api as driver
from jaxgibbs.optimize import multistart
from jaxgibbs.optimize.latent_nodes import Request
from jaxgibbs.optimize.problem import Problem
from jaxgibbs.optimize.result import Estimate, merged

UNITS = np.array([1e-3, 1.0, 1e4])
CAUCHY = "model { for (i in 1:length(y)) { y[i] ~ dt(m, t, 1) }; m ~ dnorm(0, 1e-6) }"
CLUSTERS = 5000 + np.r_[np.linspace(-1, 1, 5), np.linspace(59, 61, 7), np.linspace(-81, -79, 4)]


def best_fit(residuals, start):
    """The normal log-likelihood at the least-squares optimum near a start."""
    e = optimize.least_squares(residuals, start).fun
    return stats.norm.logpdf(e, 0, np.sqrt(np.mean(e**2))).sum()


def in_all_units(code, y, wanted, **shared):
    many = jg.Model(code, {"y": y, **shared}).optimize_batch({"y": UNITS[:, None] * y}, "mle")
    assert many.log_density == pytest.approx(wanted - len(y) * np.log(UNITS), abs=1e-5)
    return many


def test_a_ridge_regression_leaves_its_collapsed_mode():
    model = examples.load("stacks_d")
    best = model.optimize()
    assert best.converged and best.values["b"] == pytest.approx([0.706, 1.302, -0.144], abs=1e-3)
    (collapsed,) = best.other_optima
    assert np.abs(collapsed.values["b"]).max() < 0.02 and collapsed.log_density < best.log_density
    assert "2 different optima" in str(best)
    chosen = model.optimize(inits={"beta": [0, 0, 0], "beta0": 17, "tau": 0.01, "phi": 50})
    assert chosen.log_density == pytest.approx(collapsed.log_density) and not chosen.other_optima


def test_a_spike_of_unbounded_density_does_not_hide_the_interior_mode():
    y = 1e5 + 1e3 * np.random.default_rng(0).normal(size=10)
    code = """model {
      for (j in 1:10) { y[j] ~ dnorm(u[j], 1e-4); u[j] ~ dnorm(m, 1 / s^2) }
      m ~ dflat(); s ~ dunif(0, 1e4)
    }"""
    best, total = jg.Model(code, {"y": y}).optimize(), y.var()
    variance = (total - 2e4 + np.sqrt(total**2 - 4e4 * total)) / 2  # solves v = total (v / (v + 1e4))^2
    assert best.converged and best.values["s"] == pytest.approx(np.sqrt(variance), rel=1e-6)


def test_every_cluster_of_a_cauchy_sample_is_listed():
    many = jg.Model(CAUCHY, {"y": CLUSTERS, "t": 1}).optimize_batch(
        {"y": UNITS[:, None] * CLUSTERS, "t": UNITS**-2}, "mle"
    )
    assert many.values["m"] / UNITS == pytest.approx(5060, abs=0.2)
    for unit, others in zip(UNITS, many.other_optima, strict=True):
        assert [own.values["m"] / unit for own in others] == pytest.approx([5000, 4920], abs=0.3)
    assert "different optima in 3 of them" in str(many)


def test_an_equally_high_peak_is_listed_and_a_mirror_image_is_only_mentioned():
    many = jg.Model(CAUCHY, {"y": [0, 1], "t": 1}).optimize_batch({"y": [[10, 30], [-10, 10]]}, "mle")
    (twin,) = many.other_optima[0]
    assert twin.values["m"] + many.values["m"][0] == pytest.approx(40)
    assert not many.other_optima[1] and "mirror images" in many.message[1]


def test_the_frequency_of_a_sinusoid_is_found():
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 30, 50)
    y = 2 * np.sin(7.3 * x + 1) + rng.normal(size=50)
    code = """model {
      for (i in 1:50) { y[i] ~ dnorm(a * sin(w * x[i] + phase), tau) }
      a ~ dnorm(0, 1e-6); w ~ dunif(0, 10); phase ~ dunif(-4, 4); tau ~ dgamma(0.01, 0.01)
    }"""
    in_all_units(code, y, best_fit(lambda p: y - p[0] * np.sin(p[1] * x + p[2]), [2, 7.3, 1]), x=x)


def test_a_narrow_peak_is_found_far_from_the_centre_of_its_prior():
    x = np.linspace(400, 700, 60)
    y = 1 + 5 * np.exp(-(((x - 610) / 10) ** 2)) + 0.4 * np.random.default_rng(2).normal(size=60)
    code = """model {
      for (i in 1:60) { y[i] ~ dnorm(b + h * exp(-((x[i] - c) / w)^2), tau) }
      b ~ dnorm(0, 1e-6); h ~ dnorm(0, 1e-6); c ~ dunif(-1000, 1000); w ~ dunif(0, 100); tau ~ dgamma(0.01, 0.01)
    }"""
    in_all_units(
        code, y, best_fit(lambda p: y - p[0] - p[1] * np.exp(-(((x - p[2]) / p[3]) ** 2)), [1, 5, 610, 10]), x=x
    )


def test_a_mixture_finds_its_components_and_switched_labels_are_no_other_optimum():
    y = 1000 + np.repeat([0, 6, 15], [30, 20, 10]) + np.random.default_rng(3).normal(size=60)
    code = """model {
      for (i in 1:60) { y[i] ~ dnorm(m[z[i]], tau); z[i] ~ dcat(c(1, 1, 1)) }
      for (k in 1:3) { m[k] ~ dnorm(0, 1e-6) }; tau ~ dgamma(0.01, 0.01)
    }"""

    def loss(p):
        return -special.logsumexp(stats.norm.logpdf(y[:, None] - 1000, p[:3], np.exp(p[3])), axis=1, b=1 / 3).sum()

    many = in_all_units(code, y, -optimize.minimize(loss, [0, 6, 15, 0]).fun)
    for height, others in zip(many.log_density, many.other_optima, strict=True):
        assert all(own.log_density < height - 1 for own in others)


def test_a_flat_ridge_is_one_optimum():
    best = jg.Model("model { k ~ dbin(p * q, 9); p ~ dbeta(1, 1); q ~ dbeta(1, 1) }", {"k": 4}).optimize("mle")
    assert best.status == "unidentified" and not best.other_optima and "mirror" not in best.message


def test_a_batch_repeats_the_single_calls(monkeypatch):
    ys = np.random.default_rng(4).normal(size=(5, 6)) * [[0.1], [30], [0.1], [30], [30]]
    alone = [jg.Model(CAUCHY, {"y": y, "t": 1}).optimize() for y in ys]
    monkeypatch.setattr(driver, "_MOST_LANES", 16)  # two data sets at a time
    many = jg.Model(CAUCHY, {"y": ys[0], "t": 1}).optimize_batch({"y": ys})
    assert many.values["m"] == pytest.approx([float(own.values["m"]) for own in alone], abs=1e-6)
    assert list(many.message) == [own.message for own in alone]
    assert [bool(others) for others in many.other_optima] == [False, True, False, True, True]


def test_each_data_set_has_its_own_bounds():
    model = jg.Model("model { y ~ dnorm(m, 1); m ~ dnorm(0, 0.1) T(lower, ) }", {"y": -550, "lower": 0})
    many = model.optimize_batch({"lower": [0, -np.inf]})
    assert list(many.status) == ["boundary", "converged"] and many.values["m"] == pytest.approx([0, -500], abs=1e-6)


def test_a_wide_uniform_prior_is_no_log_scale():
    best = jg.Model("model { y ~ dnorm(m, 1); m ~ dunif(-1e4, 1e4) }", {"y": 5000}).optimize(inits={"m": 0})
    assert best.converged and best.values["m"] == pytest.approx(5000)


def test_a_search_that_raises_fails_alone_and_in_plain_words(monkeypatch):
    search = multistart.minimise

    def fragile(objective, start, scales):
        if (start > 500).any():
            raise np.linalg.LinAlgError("no convergence\nand a long trace")
        return search(objective, start, scales)

    monkeypatch.setattr(multistart, "minimise", fragile)
    model = jg.Model("model { y ~ dt(m, 1, 4); m ~ dflat() }", {"y": 1000})
    many = model.optimize_batch({"y": [1, 2, 1000, 4]})
    assert many.values["m"] == pytest.approx([1, 2, np.nan, 4], nan_ok=True) and many.status[2] == "invalid"
    with pytest.raises(jg.ModelError, match=r"failed \(LinAlgError: no convergence\)"):
        model.optimize()


def test_a_fixed_value_that_one_data_set_refutes_fails_it_alone():
    model = jg.Model("model { y ~ dunif(0, top); top ~ dexp(1); k ~ dpois(r); r ~ dexp(1) }", {"y": 1, "k": 3})
    many = model.optimize_batch({"y": [1, 7, 2]}, "mle", fixed={"top": 5})
    assert list(many.status) == ["converged", "invalid", "converged"]


def test_groups_of_different_shapes_are_padded():
    def part(values):
        ending = np.ones(1), np.ones(1, bool), np.array(["converged"], object), np.array([""], object)
        return Estimate("map", values, values, *ending, (), np.array([None]), (), "exact", 1, {}, values)

    parts = [
        (np.array([2]), part({"u": np.ones((1, 1))})),
        (np.array([0]), part({"u": np.ones((1, 2)), "v": np.ones(1)})),
    ]
    whole = merged(parts, {1: jg.DataError("bad")}, 3)
    np.testing.assert_array_equal(whole.values["u"], [[1, 1], [np.nan, np.nan], [1, np.nan]])
    np.testing.assert_array_equal(whole.values["v"], [1, np.nan, np.nan])
    assert list(whole.converged) == [True, False, True] and whole.message[1] == "bad"


def test_a_function_without_derivatives_is_refused_in_plain_words():
    def outside(x):
        return jax.pure_callback(np.tanh, jax.ShapeDtypeStruct((), x.dtype), x, vmap_method="expand_dims")

    model = jg.Model("model { y ~ dnorm(f(m), 1); m ~ dnorm(0, 1) }", {"y": 0.5}, functions={"f": outside})
    with pytest.raises(jg.ModelError, match="two derivatives"):
        model.optimize()


@pytest.mark.parametrize(
    ("law", "kind", "unimodal"),
    [
        ("dbern(ilogit(a + b * x[i]))", "map", True),
        ("dbern(phi(a + b * x[i]))", "map", True),
        ("dpois(exp(a + b * x[i]))", "map", True),
        ("ddexp(a + b * x[i], 2)", "map", True),
        ("dnorm(a + b * x[i], 1 / s^2)", "mle", True),
        ("dnorm(a + b * x[i], 1 / s^2)", "map", False),  # a prior far from the data makes a second mode
        ("dnorm(a + b * x[i], 1 + sin(s))", "mle", False),
        ("dnorm(a + s * x[i], s)", "mle", False),
        ("dnorm(a * b * x[i], 1)", "mle", False),
        ("dnorm(abs(a - x[i]), 1)", "mle", False),
        ("dnorm(exp(a * x[i]), 1)", "mle", False),
        ("dt(a, 1, 4)", "mle", False),
    ],
)
def test_only_a_proof_of_one_mode_spares_the_other_starts(law, kind, unimodal):
    code = f"model {{ for (i in 1:4) {{ y[i] ~ {law} }}; a ~ dnorm(0, 1); b ~ dnorm(0, 1); s ~ dexp(1) }}"
    data = {"y": [0, 1, 1, 0]} | ({"x": [-1, 2, 0.5, 3]} if "x[i]" in law else {})
    joint = jg.Model(code, data)._compiled.joint
    assert Problem(joint, joint, Request(kind)).unimodal == unimodal
