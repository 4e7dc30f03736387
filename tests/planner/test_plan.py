"""Which update each unknown gets, on models that a rule fits and on models that it only nearly fits."""

import numpy as np
import pytest

import jaxgibbs as jg
from jaxgibbs.analysis.count_sums import ChainSum
from jaxgibbs.analysis.discrete import CountSum, DiscreteSum
from jaxgibbs.analysis.elimination import Elimination
from jaxgibbs.analysis.thinning import ThinnedSum
from jaxgibbs.planner.rules.conjugate import Conjugate
from jaxgibbs.planner.rules.enumeration import Enumerate
from jaxgibbs.planner.rules.exchange import Exchange
from jaxgibbs.planner.rules.gaussian import Gaussian
from jaxgibbs.planner.rules.gradient import Gradient
from jaxgibbs.planner.rules.jumps import Jump
from jaxgibbs.planner.rules.leaps import SurveyedLeap
from jaxgibbs.planner.rules.marginal import Marginal
from jaxgibbs.planner.rules.slicing import OccasionalSlice, Slice, StandbySlice
from jaxgibbs.planner.rules.summing import Redraw

pytestmark = pytest.mark.filterwarnings("ignore:The model does not use")

DATA = {"y": [0.3, 1.2, 0.7, 2.1], "x": [1.0, 2.0, 0.5, -1.0], "k": [1, 0, 1, 1], "c": [1, 2, 3, 1], "R": np.eye(2)}
DATA["Y"] = np.reshape(DATA["y"] + DATA["x"], (4, 2))
NORMAL = "a ~ dnorm(0, 1); b ~ dnorm(0, 1)"


def plan_of(priors, row, **options):
    return jg.Model(f"model {{ {priors}\n for (i in 1:4) {{ {row} }} }}", DATA, **options).plan()


def updates_of(plan, name):
    found = [update for update in plan.updates if any(latent.name == name for latent in update.latents)]
    assert found, plan
    return found


def kinds(plan, name):
    return {type(update.sum if isinstance(update, Redraw) else update) for update in updates_of(plan, name)}


@pytest.mark.parametrize(
    ("priors", "row"),
    [
        (NORMAL, "y[i] ~ dnorm(a + b * x[i], 1)"),
        (NORMAL, "y[i] ~ dnorm((a - 2 * b) / x[i] + exp(x[i]), 1)"),
        (NORMAL, "y[i] ~ dlnorm(a + b * x[i], 1)"),
        (NORMAL, "y[i] ~ dt(a + b * x[i], 1, 4)"),
        (NORMAL, "y[i] ~ ddexp(a + b * x[i], 1)"),
        (NORMAL, "y[i] ~ dnorm(ifelse(k[i], a, b), 1)"),
        (NORMAL, "Y[i, 1:2] ~ dmnorm(c(a, a + b), R)"),
        ("a ~ dt(0, 1, 3); b ~ ddexp(a, 1)", "y[i] ~ dnorm(b, 1)"),
    ],
)
def test_a_linear_model_gets_one_normal_draw(priors, row):
    (update,) = plan_of(priors, row).updates
    assert isinstance(update, Gaussian)
    assert {latent.name for latent in update.latents} == {"a", "b"}


@pytest.mark.parametrize(
    ("priors", "row"),
    [
        (NORMAL, "y[i] ~ dnorm(b + a * x[i] + 1e-12 * a * a, 1)"),
        (NORMAL, "y[i] ~ dnorm(b + x[i] / a, 1)"),
        (NORMAL, "y[i] ~ dnorm(b + abs(a), 1)"),
        (NORMAL, "y[i] ~ dnorm(b + max(a, -100), 1)"),
        (NORMAL, "y[i] ~ dnorm(b + ifelse(a > 100, 0, a), 1)"),
        (NORMAL, "y[i] ~ dnorm(a + b, exp(a))"),
        (NORMAL, "y[i] ~ dt(a + b, 1, 3 + a * a)"),
        (NORMAL, "y[i] ~ dnorm(a + b, 1) T(-5, )"),
        (NORMAL, "y[i] ~ dnorm(b, 1) T(a - 10, )"),
        (NORMAL, "y[i] ~ dnorm(a + b, 1); k[i] ~ dbern(ilogit(a))"),
        (NORMAL, "y[i] ~ dnorm(a + b, 1); x[i] ~ dunif(a - 10, 10)"),
        (NORMAL, "y[i] ~ dnorm(a + b, 1); t[i] ~ dnorm(a, 1); k[i] ~ dinterval(t[i], 0)"),
        ("a ~ dnorm(0, 1) T(-100, ); b ~ dnorm(0, 1)", "y[i] ~ dnorm(a + b, 1)"),
        ("a ~ dnorm(0, 1) T(b, ); b ~ dnorm(0, 1)", "y[i] ~ dnorm(a, 1)"),
        ("a ~ dlnorm(0, 1); b ~ dnorm(0, 1)", "y[i] ~ dnorm(a + b, 1)"),
    ],
)
def test_a_nearly_linear_model_gets_no_normal_draw(priors, row):
    plan = plan_of(priors, row)
    normal = [update for update in plan.updates if isinstance(update, Gaussian | Marginal)]
    drawn = [latent.name for u in normal for latent in u.latents if latent not in getattr(u, "scales", ())]
    assert "a" not in drawn
    assert kinds(plan, "a") & {Gradient, Slice}


def test_the_factors_of_a_product_are_not_drawn_as_one_normal():
    plan = plan_of(NORMAL, "y[i] ~ dnorm(a * b * x[i], 1)")
    assert {latent.name for update in plan.updates for latent in update.latents} == {"a", "b"}
    assert not any(isinstance(update, Gaussian) and len(update.latents) > 1 for update in plan.updates)


@pytest.mark.parametrize(
    ("priors", "row", "family"),
    [
        ("a ~ dgamma(1, 1)", "y[i] ~ dnorm(0, a * c[i])", "gamma"),
        ("a ~ dexp(1)", "c[i] ~ dpois(a * y[i])", "gamma"),
        ("a ~ dchisqr(3)", "y[i] ~ dgamma(2, a / c[i])", "gamma"),
        ("a ~ dgamma(1, 1)", "y[i] ~ dweib(2, a)", "gamma"),
        ("a ~ dunif(0, 1)", "k[i] ~ dbin(a, c[i])", "beta"),
        ("a ~ dbeta(1, 2)", "c[i] ~ dnegbin(1 - a, 2)", "beta"),
        ("a[1:3] ~ ddirch(c(1, 1, 1))", "c[i] ~ dcat(a)", "Dirichlet"),
        ("a[1:2, 1:2] ~ dwish(R, 3)", "Y[i, 1:2] ~ dmnorm(c(0, 0), a)", "Wishart"),
    ],
)
def test_a_conjugate_prior_gets_an_exact_draw(priors, row, family):
    (update,) = plan_of(priors, row).updates
    assert isinstance(update, Conjugate)
    assert family in update.title


@pytest.mark.parametrize(
    ("priors", "row"),
    [
        ("a ~ dgamma(1, 1) T(0.1, )", "c[i] ~ dpois(a)"),
        ("a ~ dgamma(1, 1) T(, 1)", "c[i] ~ dpois(a)"),
        ("b ~ dexp(1); a ~ dgamma(1, 1) T(, b)", "c[i] ~ dpois(a)"),
        ("a ~ dgamma(1, 1)", "c[i] ~ dpois(a + 1e-12)"),
        ("a ~ dgamma(1, 1)", "c[i] ~ dpois(a) T(1, )"),
        ("a ~ dgamma(1, 1)", "y[i] ~ dnorm(a, a)"),
        ("a ~ dgamma(1, 1)", "y[i] ~ dnorm(0, 1 / a)"),
        ("a ~ dgamma(1, 1)", "y[i] ~ dgamma(a, 1)"),
        ("a ~ dgamma(1, 1)", "y[i] ~ dunif(0, a)"),
        ("a ~ dgamma(1, 1)", "k[i] ~ dbern(a)"),
        ("a[1] ~ dgamma(1, 1); a[2] ~ dgamma(1, 1)", "c[i] ~ dpois(a[1] + a[2])"),
        ("a ~ dbeta(1, 1) T(0.2, )", "k[i] ~ dbern(a)"),
        ("a ~ dunif(0, 0.9)", "k[i] ~ dbern(a)"),
        ("a ~ dbeta(1, 1)", "k[i] ~ dbern(0.9 * a)"),
        ("a[1:3] ~ ddirch(c(1, 1, 1))", "c[i] ~ dcat(a * c(1, 2, 3))"),
        ("a[1:3] ~ ddirch(c(1, 1, 1))", "k[i] ~ dbern(a[1] + a[2])"),
        ("a[1:2, 1:2] ~ dwish(R, 3)", "Y[i, 1:2] ~ dmnorm.vcov(c(0, 0), a)"),
        ("a[1:2, 1:2] ~ dwish(R, 3)", "y[i] ~ dnorm(0, a[1, 1])"),
    ],
)
def test_a_nearly_conjugate_prior_gets_none(priors, row):
    assert Conjugate not in kinds(plan_of(priors, row), "a")


@pytest.mark.parametrize(
    ("priors", "row"),
    [
        (NORMAL, "k[i] ~ dbern(ilogit(b + step(a - x[i])))"),
        (NORMAL, "k[i] ~ dbern(ilogit(ifelse(a > x[i], b, 0)))"),
        (NORMAL, "k[i] ~ dbern(ilogit(b + round(a)))"),
        ("a ~ dunif(1, 4); b ~ dnorm(0, 1)", "k[i] ~ dbern(ilogit(b * x[trunc(a)]))"),
        (NORMAL, "y[i] ~ dunif(a - 10, 10 + exp(b))"),
    ],
)
def test_a_density_with_a_jump_is_sliced(priors, row):
    assert kinds(plan_of(priors, row), "a") - {Jump, SurveyedLeap} == {Slice}


def test_a_logistic_regression_is_one_gradient_block():
    (update,) = plan_of(NORMAL, "k[i] ~ dbern(ilogit(a + b * x[i]))").updates
    assert isinstance(update, Gradient)


def test_the_scale_of_normal_effects_moves_with_them_and_alone():
    plan = plan_of("s ~ dunif(0, 10)", "u[i] ~ dnorm(0, pow(s, -2)); y[i] ~ dnorm(u[i], 1)")
    assert kinds(plan, "u") == {Marginal}
    assert kinds(plan, "s") > {Marginal}


def test_effects_are_rescaled_unless_their_prior_reads_a_summed_out_state():
    effects = "s ~ dunif(0, 10)", "z[i] ~ dbern(0.5); u[i] ~ dnorm({}, pow(s, -2)); c[i] ~ dpois(exp(u[i] + z[i]))"
    free, tied = (updates_of(plan_of(effects[0], effects[1].format(mean)), "u")[0] for mean in ("0", "z[i]"))
    assert "u rescaled" in free.title
    assert "z summed out" in tied.title
    assert "rescaled" not in tied.title


CHAIN = "p ~ dbeta(1, 1); z[1] ~ dbern(0.5); z[2] ~ dbern(0.5)"


@pytest.mark.parametrize(
    ("priors", "row", "expected"),
    [
        ("p ~ dbeta(1, 1)", "z[i] ~ dbern(0.5); k[i] ~ dbern(z[i] * p)", {DiscreteSum}),
        (CHAIN, "z[i + 2] ~ dbern(0.2 + 0.5 * z[i + 1]); k[i] ~ dbern(z[i + 2] * p)", {DiscreteSum}),
        (CHAIN, "z[i + 2] ~ dbern(0.2 + 0.3 * z[i + 1] + 0.3 * z[i]); k[i] ~ dbern(z[i + 2] * p)", {Elimination}),
        ("y[1] ~ dnorm(sum(z), 1)", "z[i] ~ dbern(0.5); k[i] ~ dbern(0.1 + z[i] / 2)", {Elimination}),
        ("", "z[i] ~ dbern(0.5); y[i] ~ dnorm(z[i] + z[1 + i %% 4], 1)", {Elimination}),
        ("y[1] ~ dnorm(sum(z), 1)", "z[i] ~ dbin(0.5, 9); c[i] ~ dpois(z[i])", {Elimination}),
        ("z[5] ~ dbin(0.5, 9)", "z[i] ~ dbin(0.5, 9); y[i] ~ dnorm(z[i] + z[5], 1)", {Elimination}),
        ("", "z[i] ~ dbin(0.5, 9); y[i] ~ dnorm(z[i] + z[1 + i %% 4], 1)", {Enumerate}),
        ("p ~ dbeta(1, 1)", "z[i] ~ dnegbin(0.5, 3); c[i] ~ dbin(p, z[i])", {CountSum, Slice}),
        ("p ~ dbeta(1, 1)", "z[i] ~ dpois(3); c[i] ~ dbin(p, z[i])", {ThinnedSum}),
        ("z[1] ~ dpois(3)", "z[i + 1] ~ dpois(1 + z[i]); c[i] ~ dbin(0.5, z[i + 1])", {ChainSum, OccasionalSlice}),
        ("", "z[i] ~ dpois(1); w[i] ~ dpois(2); c[i] ~ dsum(z[i], w[i])", {Exchange}),
    ],
)
def test_discrete_unknowns_are_summed_out_only_where_that_is_cheap(priors, row, expected):
    assert kinds(plan_of(priors, row), "z") == expected


def test_summed_out_states_are_redrawn_before_anything_reads_them():
    row = """z[i] ~ dbern(0.5); k[i] ~ dbern(z[i] * p); y[i] ~ dnorm(z[i] + step(a), 1)
        N[i] ~ dpois(3); c[i] ~ dbin(p, N[i])"""
    updates = plan_of("p ~ dbeta(1, 1); a ~ dnorm(0, 1)", row).updates
    (first,) = [k for k, update in enumerate(updates) if update.partners]
    assert [update.latents[0].name for update in updates[first + 1 : first + 3]] in (["z", "N"], ["N", "z"])
    assert set(updates[first + 1 : first + 3]) == set(updates[first].partners)


def test_states_that_two_updates_sum_out_are_redrawn_after_both():
    row = "z[i] ~ dbern(n / 10); k[i] ~ dbern(z[i] * p)"
    updates = plan_of("p ~ dbeta(20, 20); n ~ dbin(0.5, 9)", row, plain="n").updates
    assert [type(update) for update in updates] == [Gradient, Enumerate, Redraw]
    assert list(updates[0].partners) == list(updates[1].partners) == [updates[2]]


def test_plain_asks_for_the_scalar_updates():
    priors, row = "a ~ dnorm(0, 1); t ~ dgamma(1, 1)", "z[i] ~ dbern(0.5); y[i] ~ dnorm(a * z[i], t)"
    assert {type(update) for update in plan_of(priors, row, plain=True).updates} == {Slice, Enumerate}
    one = plan_of(priors, row, plain="t")
    assert kinds(one, "t") == {Slice}
    assert kinds(one, "z") == {DiscreteSum}


def test_the_plan_says_why_a_rule_did_not_apply_and_what_stays_outside_the_sweep():
    text = str(plan_of("a ~ dnorm(0, 1); new ~ dnorm(a, 1)", "y[i] ~ dnorm(a * a, 1)"))
    assert "the mean of y ~ dnorm (line 2) is not linear in it" in text
    assert "Simulated for kept draws only: new" in text


@pytest.mark.parametrize(("shape", "kind"), [(1, Conjugate), (20, Gradient)])
def test_a_proportion_keeps_its_exact_draw_only_if_it_rests_on_few_counts(shape, kind):
    updates = plan_of(f"p ~ dbeta({shape}, 1)", "z[i] ~ dbern(0.5); k[i] ~ dbern(z[i] * p)").updates
    assert {type(update) for update in updates} == {Redraw, kind}


BOUNDED = "y[i] ~ dnorm(a + b, 1)"


@pytest.mark.parametrize(
    "priors",
    [
        "a ~ dnorm(0, 1); b ~ dnorm(0, 1) T(a,)",
        "a ~ dgamma(2, 1); b ~ dunif(-a, min(a, 1))",
        "a ~ dunif(0, 1); b ~ dpar(3, a)",
    ],
)
def test_an_unknown_moves_with_its_bounds_in_the_gradient_block(priors):
    block, *others = plan_of(priors, BOUNDED).updates
    assert isinstance(block, Gradient) and len(block.latents) == 2
    assert {type(update) for update in others} == {StandbySlice}


def test_a_bound_without_data_of_its_own_stays_out_of_the_gradient_block():
    assert kinds(plan_of("a ~ dnorm(0, 0.01); b ~ dnorm(0, 0.01) T(a,)", "y[i] ~ dnorm(b, 1)"), "a") == {Slice}


@pytest.mark.parametrize(
    ("priors", "plain"),
    [
        ("a ~ dnorm(0, 1); b ~ dnorm(0, 1) T(a,)", ["b"]),
        ("a ~ dnorm(0, 1); b ~ dnorm(0, 1) T(a,); x[1] ~ dnorm(step(b), 1)", []),
        ("a ~ dnorm(0, 1); b ~ dnorm(a, 1) I(step(a),)", []),
        ("a ~ dnorm(0, 1); z ~ dbern(0.5); b ~ dnorm(0, 1) T(a + z,)", []),
        ("a ~ dnorm(0, 1); b ~ dnorm(0, 1); for (j in 1:50) { u[j] ~ dunif(a, 9); v[j] ~ dnorm(u[j], 1) }", []),
        ("a ~ dnorm(0, 1); b ~ dnorm(0, 1); k[1] ~ dinterval(a, b); k[3] ~ dinterval(b, a - 1)", []),
    ],
)
def test_a_bound_that_cannot_carry_its_unknown_along_stays_out_of_the_gradient_block(priors, plain):
    model = jg.Model(f"model {{ {priors}\n for (i in 1:4) {{ {BOUNDED} }} }}", DATA | {"v": np.ones(50)}, plain=plain)
    assert Gradient not in kinds(model.plan(), "a")
