"""Steps whose branches meet are no jumps, constraints are walls, and true jumps stay jumps."""

import numpy as np
import pytest
from scipy import stats

import jaxgibbs as jg
from jaxgibbs.analysis import smoothness
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import continuity
from jaxgibbs.graph.nodes import Constant, Leaf
from jaxgibbs.planner.policy import leaps

pytestmark = pytest.mark.filterwarnings("ignore::jaxgibbs.ModelWarning")

N = 150
RNG = np.random.default_rng(1)
DATA = {
    "x": RNG.normal(size=N),
    "year": np.linspace(1900, 2020, N),
    "dose": np.resize([0, 10, 100, 1000], N),
    "y": RNG.normal(size=N),
    "count": RNG.poisson(2, N),
    "yes": RNG.integers(2, size=N),
    "one": np.ones(N),
    "zero": np.zeros(N),
    "g": np.resize([1, 2, 3], N),
    "Y": RNG.normal(size=(N, 2)),
    "R": np.eye(2),
}
PRIORS = """a ~ dnorm(0, 1); b ~ dnorm(0, 1); c ~ dnorm(0, 1); k ~ dnorm(0, 1.0E-8); s ~ dexp(1)
    for (j in 1:3) { u[j] ~ dnorm(0, 1); v[j] ~ dnorm(0, 1); w[j] <- u[j] + (b - c) * v[j] }"""


def verdict(row, extra=""):
    """The names in which the density has no gradient, and whether the others meet walls."""
    code = f"model {{ {PRIORS}; {extra}\n for (i in 1:{N}) {{ {row} }} \n y0 ~ dnorm(a + b + c + k + sum(w), s) }}"
    view = ModelView(jg.Model(code, DATA | {"y0": 0.0})._compiled.joint)
    latents = [latent for latent in view.joint.latents if not latent.discrete]
    smooth = smoothness.differentiable(view, latents)[0]
    return "".join(sorted({p.name for p in latents if p not in smooth})), smoothness.has_walls(view, smooth)


def normal(mean):
    return f"y[i] ~ dnorm({mean}, s)"


@pytest.mark.parametrize(
    "row",
    [
        normal("ifelse(a * x[i] < 0.2, 0.2, a * x[i])"),
        normal("a + b * step(x[i] - k) * (x[i] - k)"),
        normal("a + b * (year[i] > k) * (year[i] - k) + c * (year[i] <= k) * (k - year[i])^2"),
        normal("step(x[i] - k) * (a + b * x[i]) + (1 - step(x[i] - k)) * (a + b * k)"),
        normal("step(x[i] - k) * a + step(k - x[i]) * a * exp(x[i] - k)"),
        normal("ifelse(x[i] < v[g[i]], u[g[i]] + b * x[i], w[g[i]] + c * x[i])"),
        normal("ifelse(x[i] < k, a, ifelse(x[i] < k + s, a + (b - a) * (x[i] - k) / s, b))"),
        normal("a + ifelse(x[i] > k && x[i] < k + s, (x[i] - k) * (k + s - x[i]), 0)"),
        normal("inprod(u, step(x[i] - v) * pow(x[i] - v, 3))"),
        normal("a + u[1 + step(x[i] - k)] * (x[i] - k)"),
        normal("ifelse(x[i] > k, b * sqrt(x[i] - k), 0)"),
        normal("ifelse(equals(a, 0), log(year[i]), (pow(year[i], a) - 1) / a)"),
        normal("ifelse(abs(a) < 1.0E-6, x[i], (exp(a * x[i]) - 1) / a)"),
        normal("ifelse(a * x[i] > 20, a * x[i], log(1 + exp(a * x[i])))"),
        "count[i] ~ dpois(ifelse(a + b * x[i] > 50, 1.0E+20, exp(a + b * x[i])))",
        "count[i] ~ dpois(ifelse(a + b * x[i] <= 0, 1.0E-5, a + b * x[i]))",
        "yes[i] ~ dbern(step(dose[i] - k) * (1 - exp(-s * (dose[i] - k))))",
        "r[i] <- abs(y[i] - a); zero[i] ~ dpois(1.0E+4 + ifelse(r[i] < s, r[i]^2 / 2, s * (r[i] - s / 2)))",
    ],
)
def test_branches_that_meet_are_smooth(row):
    assert verdict(row)[0] == ""


@pytest.mark.parametrize(
    ("row", "rough"),
    [
        (normal("a + b * step(x[i] - k)"), "k"),
        (normal("a + b * step(year[i] - k) * year[i]"), "k"),
        (normal("a + b * step(dose[i] - k) * dose[i]"), "k"),
        (normal("b * step(x[i] - k) * (x[i] - k) + step(x[i] - c)"), "c"),
        (normal("ifelse(x[i] < v[g[i]], u[g[i]] + c * x[i], w[g[i]] + b * x[i])"), "v"),
        (normal("ifelse(a > 0, b, 0) * x[i]"), "a"),
        (normal("ifelse(a < 0.2, 0.1, a)"), "a"),
        (normal("step(x[i] - k) * (x[i] - k) / abs(x[i] - k)"), "k"),
        (normal("floor(k) + x[i]"), "k"),
        (normal("u[1 + step(x[i] - k)]"), "k"),
        (normal("equals(max(a, 0), 0)"), "a"),
        ("y[i] ~ dnorm(b * step(x[i] - k) * (x[i] - k), ifelse(x[i] < k, s, 1))", "k"),
        ("yes[i] ~ dbern(ilogit(a * year[i] + b * step(year[i] - k)))", "k"),
        ("zero[i] ~ dpois(1.0E+6 + (y[i] - step(x[i] - k))^2)", "k"),
        ("z[i] ~ dnorm(a, 1); yes[i] ~ dbern(step(z[i]))", "z"),
        ("z[i] ~ dnorm(0, 1); one[i] ~ dbern(step((2 * yes[i] - 1) * (a + z[i])))", "az"),
    ],
)
def test_true_jumps_are_found(row, rough):
    assert verdict(row)[0] == rough


@pytest.mark.parametrize(
    "row",
    [
        "one[i] ~ dbern(step(b - a))",
        "one[i] ~ dbern(step(v[2] - v[1]) * step(v[3] - v[2]))",
        "one[i] ~ dbern(ifelse(a + b * x[i] < 0, 0.5 * exp(-s), 0))",
        "zero[i] ~ dbern(a * a + b * b > 1)",
        "one[i] ~ dinterval(a - b * x[i], 0)",
    ],
)
def test_constraints_are_walls(row):
    assert verdict(row) == ("", True)


@pytest.mark.parametrize(
    ("row", "walls"),
    [
        (normal("a + b * (year[i] > k) * (year[i] - k) + c * (year[i] <= k) * (k - year[i])^2"), False),
        (normal("step(x[i] - k) * a + step(k - x[i]) * a * exp(x[i] - k)"), False),
        (normal("ifelse(x[i] < k, a + b * x[i], a + b * k + c * (x[i] - k))"), False),
        (normal("inprod(u, step(x[i] - v) * pow(x[i] - v, 3))"), False),
        ("r[i] <- abs(y[i] - a); zero[i] ~ dpois(1.0E+4 + ifelse(r[i] < s, r[i]^2 / 2, s * (r[i] - s / 2)))", False),
        ("one[i] ~ dbern(step(v[2] - v[1]) * step(v[3] - v[2]))", True),
        ("ok[i] <- step(a) * step(0.01 - a) * step(b - a); one[i] ~ dbern(ok[i] * ilogit(b))", True),
    ],
)
def test_the_usual_idioms_are_proved_without_a_probe(row, walls, monkeypatch):
    monkeypatch.delattr(continuity, "_judge")
    found = verdict(row)
    assert found[0] == "" and found[1] >= walls


def test_a_floor_proves_its_parameter_valid():
    assert verdict("count[i] ~ dpois(ifelse(a * x[i] < 0.2, 0.2, a * x[i]))") == ("", False)


def test_a_precision_matrix_does_not_hide_a_kink():
    row = "m[i, 1] <- step(x[i] - k) * (x[i] - k); m[i, 2] <- step(x[i] - c); Y[i, ] ~ dmnorm(m[i, ], W)"
    assert verdict(row, "W ~ dwish(R, 3)")[0] == "c"


@pytest.mark.parametrize(("change", "rough"), [("step(h[i] - k) * (h[i] - k)", ""), ("step(h[i] - k)", "k")])
def test_the_inside_of_a_recurrence_is_judged(change, rough):
    assert verdict(f"h[i + 1] <- 0.5 * h[i] + x[i] + {change}; {normal('h[i]')}", "h[1] <- 0")[0] == rough


def test_a_knot_is_still_a_change_point():
    code = "model { k ~ dunif(-2, 2); for (i in 1:150) { y[i] ~ dnorm(step(x[i] - k) * (x[i] - k), 1) } }"
    (factor,) = (factor for factor in jg.Model(code, DATA)._compiled.joint.sampled if factor.observed)
    assert {leaf.name for leaf in smoothness.jumps(factor)} == {"k"}


@pytest.mark.parametrize(("second", "rough"), [(0.0, set()), (0.5, {"k"})])
def test_a_jump_in_one_data_set_of_a_batch_counts(second, rough):
    k, x, lift = Leaf("k", 1), Constant(np.stack([DATA["x"], -DATA["x"]])), Constant(np.array([[0.0], [second]]))
    gap = g.apply("-", x, k)
    density = g.apply("*", g.apply("step", gap), g.apply("+", gap, lift))
    assert {leaf.name for leaf in continuity.breaks(density, frozenset([k])).jumps} == rough


@pytest.fixture
def unsurveyed(monkeypatch):
    """Models this small would get leaps and slices."""
    monkeypatch.setattr(leaps, "MOST_COORDINATES", 0)


def test_a_gradient_block_samples_within_a_wall(unsurveyed):
    """Of two independent standard normals in order, the larger has mean 1 / sqrt(pi)."""
    model = jg.Model("model { a ~ dnorm(0, 1); b ~ dnorm(0, 1); one ~ dbern(step(b - a)) }", {"one": 1})
    assert "Hamiltonian" in str(model.plan())
    table = jg.summary(model.sample(seed=1, chains=2))
    errors = (table.loc[["a", "b"], "mean"] - np.array([-1, 1]) / np.sqrt(np.pi)) / table.loc[["a", "b"], "mcse"]
    assert np.abs(errors).max() < 4


def test_a_gradient_block_crosses_a_wall_that_splits_the_space(unsurveyed):
    model = jg.Model("model { a ~ dnorm(0.2, 1); above <- step(a); one ~ dbern(step(abs(a) - 1)) }", {"one": 1})
    row = jg.summary(model.sample(seed=1, chains=2, monitor=["above"])).loc["above"]
    above, below = stats.norm.sf(1, 0.2), stats.norm.cdf(-1, 0.2)
    assert abs(row["mean"] - above / (above + below)) < 4 * row["mcse"] < 0.15


def test_a_step_that_another_hides_is_no_evidence_of_smoothness():
    """Probes that move k hold a near 0, where the second step is 0 in every row."""
    assert verdict("yes[i] ~ dbern(0.01 + 0.8 * step(year[i] - k) * step(a - year[i]))")[0] == "ak"
