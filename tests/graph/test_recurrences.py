"""Loops over levels and running totals give the values and slopes of the plain recursions, at about their cost."""

import jax
import numpy as np
import pytest
from interpreter import Interpreter

import jaxgibbs as jg
from jaxgibbs.analysis.cost import operations
from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.graph import depends, recursion
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.fingerprints import fingerprints
from jaxgibbs.graph.nodes import Leaf, Recurrence, Reduce, ordered

pytestmark = pytest.mark.filterwarnings("ignore::jaxgibbs.ModelWarning")

RNG = np.random.default_rng(2)
DATA = {
    "y": RNG.normal(size=(3, 12)),
    "z": RNG.normal(size=80),
    "last": [7, 12, 9],
    "parent": [1 + int(RNG.integers(max(t - 3, 0), t + 1)) for t in range(40)],
    "way": RNG.integers(1, 3, 12),
}
PRIORS = "for (j in 1:12) { a[j] ~ dnorm(0, 1); p[j] <- ilogit(a[j]) }"
LOOPS = {
    "ragged series": """for (i in 1:3) { h[i, 1] <- a[i]
        for (t in 2:last[i]) { h[i, t] <- sqrt(p[i] * h[i, t - 1]^2) + y[i, t]
          z[12 * i + t] ~ dnorm(h[i, t], 1) } }""",
    "three lags": """for (t in 1:3) { h[t] <- a[t] }
        for (t in 4:30) { h[t] <- p[1] * h[t - 1] - p[2] * tanh(h[t - 3]); z[t] ~ dnorm(h[t], 1) }""",
    "a long lag": """h[1] <- a[1]
        for (t in 2:80) { h[t] <- p[1] * h[t - 1] + p[2] * h[max(t - 70, 1)]; z[t] ~ dnorm(log(h[t]^2), 1) }""",
    "a tree": "h[1] <- a[1]; for (t in 2:40) { h[t] <- sin(h[parent[t - 1]]) + a[2]; z[t] ~ dnorm(h[t], 1) }",
    "two stages": """young[1] <- p[1]; old[1] <- p[2]; for (t in 2:12) {
        young[t] <- p[3] * old[t - 1] + p[t] * young[t - 1]
        old[t] <- old[t - 1] * exp(-old[t - 1]) + young[t] / (1 + young[t - 1]); z[t] ~ dnorm(log(old[t]), 1) }""",
    "a projection": """for (j in 1:3) { n[j, 1] <- p[j]; for (k in 1:3) { A[j, k] <- p[3 * j + k] } }
        for (t in 2:12) { n[1:3, t] <- A %*% n[1:3, t - 1] / sum(n[1:3, t - 1]); z[t] ~ dnorm(n[2, t], 1) }""",
    "matrix products": """for (t in 1:6) { for (j in 1:2) { for (k in 1:2) { S[t, j, k] <- p[t + j + 2 * k] } } }
        for (t in 1:6) { U[t, t, 1:2, 1:2] <- S[t, 1:2, 1:2]
          for (j in (t + 1):6) { U[t, j, 1:2, 1:2] <- U[t, j - 1, 1:2, 1:2] %*% S[j, 1:2, 1:2] }
          for (j in t:6) { z[6 * t + j] ~ dnorm(log(U[t, j, 1, 2]), 1) } }""",
    "a banded matrix": """for (j in 1:4) { n[j, 1] <- p[j]
          for (k in 1:4) { A[j, k] <- (k == j || k == j + 1) * p[j + 2 * k] } }
        for (t in 2:12) { n[1:4, t] <- A %*% n[1:4, t - 1]; z[t] ~ dnorm(log(sum(n[1:4, t])), 1) }""",
    "functions of vectors": """h[1, 1:3] <- a[1:3]
        for (t in 2:12) { h[t, 1:3] <- sort(h[t - 1, 1:3] * y[1:3, t] + a[t]); z[t] ~ dnorm(h[t, 1], 1) }""",
    "a choice": """h[1, 1:2] <- a[1:2]; for (t in 2:12) { z[t] ~ dnorm(h[t, 1], 1)
        for (k in 1:2) { h[t, k] <- h[t - 1, 1 + step(h[t - 1, k] - 0.1)] * y[k, t] + a[t] } }""",
    "a learning rule": """for (k in 1:2) { h[1, k] <- 1; for (t in 2:12) {
        h[t, k] <- ifelse(t == 4 * k, p[1] / (t == 4 * k), h[t - 1, k] / (1 + p[2] + log(t != 4 * k) * a[3]))
        z[12 * k + t] ~ dnorm(h[t, k], 1) } }""",
    "all the past": "h[1] <- a[1]; for (t in 2:12) { h[t] <- a[t] + mean(h[1:(t - 1)]); z[t] ~ dnorm(h[t], 1) }",
}
RANGES = {
    "products": "for (t in 1:12) { for (j in t:12) { z[j * (j - 1) / 2 + t] ~ dnorm(prod(p[t:j]), 1) } }",
    "with data": """for (i in 1:3) { for (t in 1:12) { z[12 * i + t] ~ dnorm(inprod(a[1:t], y[i, 1:t]), 1) } }""",
    "to the end": """for (i in 1:3) { for (t in 1:12) { z[12 * i + t] ~ dnorm(prod(p[t:12] - y[i, t:12]), 1) } }""",
    "with a zero": """for (j in 1:12) { q[j] <- p[j] * (way[j] - 1) }
        for (t in 1:12) { for (j in t:12) { z[j * (j - 1) / 2 + t] ~ dnorm(prod(q[t:j]), 1) } }""",
}


def densities(model):
    return [factor.density for factor in model._compiled.joint.sampled if factor.observed]


def nodes_of(model):
    return ordered(densities(model), lambda node: node.children)


def check_against_the_interpreter(body):
    code = f"model {{ {PRIORS}\n {body} }}"
    model, (a, direction) = jg.Model(code, DATA), np.random.default_rng(3).normal(size=(2, 12))
    plain = [Interpreter(code, DATA | {"a": a + step * direction}).log_density() for step in (0, -1e-6, 1e-6)]
    with precision_scope():
        value, slope = jax.jit(jax.value_and_grad(lambda a: model.log_density({"a": a})))(a)
    np.testing.assert_allclose(value, plain[0], rtol=1e-10)
    np.testing.assert_allclose(np.asarray(slope) @ direction, (plain[2] - plain[1]) / 2e-6, rtol=1e-5)
    (latent,) = model._compiled.joint.latents
    host = Evaluator.on_host({latent.leaf: np.stack([a, a])[:, latent.cells]})
    np.testing.assert_allclose(
        sum(host(factor.density).sum(axis=-1) for factor in model._compiled.joint.sampled)
        - 0.5 * np.sum(np.delete(a, latent.cells) ** 2 + np.log(2 * np.pi)),
        [plain[0]] * 2,
    )
    return model


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_over_levels_equals_the_recursion(name, monkeypatch):
    monkeypatch.setattr(recursion, "_UNROLLED", 0)
    model = check_against_the_interpreter(LOOPS[name])
    assert any(isinstance(node, Recurrence) for node in nodes_of(model))


@pytest.mark.parametrize("name", RANGES)
def test_running_totals_equal_the_reductions(name):
    model = check_against_the_interpreter(RANGES[name])
    assert any(isinstance(node, Reduce) and node.shortcut for node in nodes_of(model))


@pytest.mark.parametrize("mean", ["sum(u[1:i])", "u[i] - mean(u[])", "exp(u[i] - sum(u) / n)"])
def test_the_cost_of_a_density_is_linear(mean):
    code = f"model {{ for (i in 1:n) {{ u[i] ~ dnorm(0, 1); y[i] ~ dt({mean}, 1, 3) }} }}"
    small, large = (operations(densities(jg.Model(code, {"n": n, "y": np.arange(n)}))) for n in (50, 200))
    assert large < 4 * small


@pytest.mark.parametrize(("rate", "together"), [("a[i]", False), ("a[1]", True)])
def test_series_read_only_their_own_cells(rate, together):
    code = f"""model {{ for (i in 1:3) {{ a[i] ~ dnorm(0, 1); h[i, 1] <- a[i]
        for (t in 2:80) {{ h[i, t] <- sin({rate} * h[i, t - 1]) }}
        z[i] ~ dnorm(h[i, 80], 1) }} }}"""
    model = jg.Model(code, {"z": np.zeros(3)})
    (latent,) = model._compiled.joint.latents
    (reads,) = depends.reads(densities(model), {latent.leaf: np.arange(3)}, 3)
    assert (reads.toarray() >= np.eye(3)).all()
    assert reads.toarray()[:, 0].all() == together


@pytest.mark.parametrize(("last", "is_one"), [("1 - sum(q[t, 1:3])", True), ("1 - sum(q[t, 2:3])", False)])
def test_terms_and_their_remainder_need_no_total(last, is_one):
    code = f"""model {{ {PRIORS}; for (t in 1:2) {{ q[t, 1] <- p[t] / 3; q[t, 2] <- 0; q[t, 3] <- p[t + 2] / 2
        q[t, 4] <- {last}; total[t] <- sum(q[t, ]); z[t] ~ dnorm(total[t], 1) }} }}"""
    (factor,) = (f for f in jg.Model(code, DATA)._compiled.joint.factors if f.observed)
    assert (not factor.density.leaves) == is_one


@pytest.mark.parametrize(
    ("first", "later", "proved"),
    [("p[1]", "p[2] * h[t - 1] + p[3]", True), ("a[1]", "p[2] * h[t - 1]", False), ("p[1]", "h[t - 1] - p[2]", False)],
)
def test_a_series_that_stays_positive_needs_no_check(first, later, proved):
    code = f"model {{ {PRIORS}; h[1] <- {first}; for (t in 2:80) {{ h[t] <- {later}; z[t] ~ dnorm(0, 1 / h[t]) }} }}"
    (factor,) = (f for f in jg.Model(code, DATA)._compiled.joint.factors if f.observed)
    assert (not factor.checks) == proved


@pytest.mark.parametrize(("restarts", "levels"), [("on[t] == 1", 39), ("t / 4 == round(t / 4)", 4)])
def test_a_loop_keeps_both_branches_only_where_that_pads_its_levels_less(restarts, levels, monkeypatch):
    """A run of restarts leaves one long series among many short ones. Regular ones make equal series."""
    monkeypatch.setattr(recursion, "_UNROLLED", 0)
    code = f"""model {{ a ~ dnorm(0, 1); h[1] <- 1; for (t in 2:40) {{
        h[t] <- ifelse({restarts} && on[1] == 0, a, sin(h[t - 1])); z[t] ~ dnorm(h[t], 1) }} }}"""
    model = jg.Model(code, {"on": np.r_[0, np.ones(15), np.zeros(24)], "z": np.zeros(40)})
    assert [node.levels for node in nodes_of(model) if isinstance(node, Recurrence)] == [levels]


def test_a_branch_that_is_not_taken_may_read_its_own_cell():
    code = """model { a ~ dnorm(0, 1)
        for (t in 1:80) { h[t] <- ifelse(t == 1, a, h[max(t - 1, 1)] + 1) }  y ~ dnorm(h[80], 1) }"""
    assert jg.Model(code, {"y": 79}).log_density({"a": 0.0}) == pytest.approx(-np.log(2 * np.pi))


def test_different_pairs_of_cells_have_different_sums_of_hashes():
    prints = fingerprints(Leaf("a", 200))
    sums = np.add.outer(prints, prints)[np.triu_indices(200)]
    assert np.unique(sums).size == sums.size


@pytest.mark.parametrize("operation", ["sum", "prod"])
def test_a_discarded_total_leaves_the_slopes_of_the_earlier_ones(operation):
    model = check_against_the_interpreter(
        f"""for (j in 1:30) {{ u[j] <- 1 + p[1] - 3 * (j == 20); v[j] <- sqrt(u[j]) }}
        for (t in 1:30) {{ z[t] ~ dnorm(ifelse(p[2] + t < 20, {operation}(v[1:t]), 0), 1) }}"""
    )
    assert any(isinstance(node, Reduce) and node.shortcut for node in nodes_of(model))


def test_a_ceiling_on_an_exp_that_overflows_has_a_slope():
    check_against_the_interpreter(
        "for (t in 1:9) { e[t] <- exp(p[1] * t^4); z[t] ~ dnorm(ifelse(e[t] > 9, 9, e[t]), 1) }"
    )


@pytest.mark.parametrize(("law", "y"), [("dnorm(on * h[t], 1)", 0), ("dbern(ilogit(h[t]))", 1)])
def test_a_series_that_overflows_may_still_have_a_density(law, y):
    code = f"""model {{ a ~ dnorm(0, 0.01); on ~ dbern(0.5); h[1] <- 1
        for (t in 2:100) {{ h[t] <- exp(a) * h[t - 1]; y[t] ~ {law} }} }}"""
    data, state = {"y": np.full(100, y)}, {"a": 9.0, "on": 0.0}
    expected = Interpreter(code, data | state).log_density()
    assert np.isfinite(expected)
    assert jg.Model(code, data).log_density(state) == pytest.approx(expected)
