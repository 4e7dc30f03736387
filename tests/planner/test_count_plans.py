"""Which update the policy gives to counts that are tied to each other, and how warm-up places their blocks."""

import numpy as np
import pytest
from moments import assert_mean, draws
from scipy import stats

import jaxgibbs as jg

OPEN = """for (i in 1:12) {{
  z[i] ~ dbern(a); N[i, 1] ~ {first}
  for (t in 2:3) {{ S[i, t] ~ dbin(a, N[i, t - 1]); R[i, t] ~ dpois({arrive}); N[i, t] <- R[i, t] + S[i, t] }}
  for (t in 1:3) {{ y[i, t] ~ dbin(a, N[i, t]) }}
}}"""
ALONE = "for (i in 1:12) {{ z[i] ~ dbern(a); for (t in 1:3) {{ N[i, t] ~ dpois({mean}); y[i, t] ~ {law} }} }}"
STAGES = """for (i in 1:12) {
  N[i, 1] ~ dpois(4); J[i, 1] ~ dpois(3)
  for (t in 2:3) { J[i, t] ~ dpois(a * N[i, t - 1]); N[i, t] ~ dbin(a, N[i, t - 1] + J[i, t - 1]) }
  for (t in 1:3) { y[i, t] ~ dpois(N[i, t]) }
}"""
FILTERED, RELAXED = {"count_filter", "occasional_slice"}, {"relaxation", "count_walk"}


def updates(code, largest, name="N", **options):
    plan = jg.Model(f"model {{ a ~ dbeta(1, 1); {code} }}", {"y": np.full((12, 3), largest)}, **options).plan()
    return {update.name for update in plan.updates if any(latent.name == name for latent in update.latents)}


@pytest.mark.parametrize(
    ("code", "largest", "expected"),
    [
        (OPEN.format(first="dpois(5 * a)", arrive="a"), 4, FILTERED),
        (OPEN.format(first="dcat(rep(1, 40))", arrive="a * N[i, t - 1]"), 4, FILTERED),
        (OPEN.format(first="dpois(5 * a)", arrive="a"), 400, RELAXED),
        (OPEN.format(first="dpois(500)", arrive="a"), 4, RELAXED),
        (STAGES, 4, RELAXED),
    ],
    ids=["small counts", "flat first count", "large counts", "large prior", "stages"],
)
def test_chains_are_filtered_if_that_is_affordable_and_otherwise_relaxed(code, largest, expected):
    assert updates(code, largest) == expected


@pytest.mark.parametrize(
    "code",
    [
        OPEN.format(first="dpois(5 * z[i])", arrive="a * z[i]"),
        ALONE.format(mean="5 * z[i]", law="dpois(a + N[i, t])"),
        ALONE.format(mean="5", law="dbin(a * z[i], N[i, t] + 1)"),
    ],
    ids=["above a chain", "above counts", "beside counts"],
)
def test_a_flag_is_summed_out_with_its_counts(code):
    assert updates(code, 4, "z") - {"regeneration"} == {"count_filter"}


@pytest.mark.parametrize(
    ("prior", "expected"),
    [("b ~ dnorm(0, 1)", False), ("m ~ dunif(1, 9); b ~ dnorm(0, m)", True)],
    ids=["fixed", "not"],
)
def test_a_rate_beside_relaxed_counts_needs_no_gradient_block_of_its_own_if_its_prior_is_fixed(prior, expected):
    found = updates(f"{prior}; {STAGES.replace('dpois(N[', 'dpois(exp(b) * N[')}", 4, "b")
    assert "relaxation" in found
    assert ("hmc" in found) == expected


def test_a_plain_term_of_a_total_is_neither_summed_out_nor_relaxed():
    assert updates(OPEN.format(first="dpois(5 * a)", arrive="a"), 4, "S", plain=["S"]) == {"slice"}


def test_many_tiny_counts_take_random_steps_in_few_colours_although_a_mean_joins_their_sites():
    code = """model { a ~ dbeta(1, 1); for (i in 1:60) {
      N[i, 1] ~ dpois(1); for (t in 1:3) { y[i, t] ~ dbern(1 - a^N[i, t]) }
      for (t in 2:3) { N[i, t] ~ dpois(a * mean(N[, t - 1])) }
    } }"""
    plan = jg.Model(code, {"y": np.arange(180).reshape(60, 3) % 2}).plan()
    (own,) = (update for update in plan.updates if update.latents[0].name == "N")
    assert own.title == "random steps in 2 colours"


def test_a_total_of_many_terms_is_not_filtered():
    code = "for (i in 1:12) { for (t in 1:3) { N[i, t] ~ dpois(a) } }"
    code += "; for (t in 1:3) { for (i in 1:12) { y[i, t] ~ dpois(sum(N[, t]) + 1) } }"
    assert "count_filter" not in updates(code, 4)


def test_a_bound_that_smoothing_would_move_is_left_to_the_exact_density():
    code = f"x ~ dunif(0, 9); v ~ dunif(0, round(x) + 1); {STAGES.replace('dpois(4)', 'dpois(v + x)')}"
    plan = jg.Model(f"model {{ a ~ dbeta(1, 1); {code} }}", {"y": np.full((12, 3), 4)}).plan()
    (relaxed,) = (update._relaxed for update in plan.updates if update.name == "relaxation")
    (v,) = (latent for latent in relaxed.moving if latent.name == "v")
    assert not v.prior.edges
    assert v.leaf in relaxed.exact.leaves


@pytest.mark.parametrize(("start", "size"), [(0, "min(N[i], 999)"), (1, "N[i]")], ids=["in blocks", "in closed form"])
def test_a_flag_goes_on_and_off_above_large_counts(start, size):
    """No block of consecutive integers holds both 0 and a count near 50."""
    code = f"for (i in 1:30) {{ z[i] ~ dbern(a); N[i] ~ dpois(50 * z[i]); y[i] ~ dbin(0.03, {size}) }}"
    y, grid = np.arange(30) % 2 * 2, np.linspace(0, 1, 1001)
    z = np.maximum(y > 0, start)
    fit = jg.Model(f"model {{ a ~ dbeta(1, 1); {code} }}", {"y": y}).sample(
        500, 300, 4, 1, seed=1, inits={"z": z, "N": 50 * z}, progress=False, check_convergence=False
    )
    weights = (np.outer(grid, stats.poisson.pmf(y, 1.5)) + np.outer(1 - grid, y == 0)).prod(axis=1)
    assert_mean(draws(fit, "a"), weights @ grid / weights.sum())


def test_a_flag_goes_off_above_a_path_of_large_counts():
    """The counts start far beyond any window, at sites where nothing was seen, and cannot reach 0 by themselves."""
    code = """model { for (i in 1:6) {
      z[i] ~ dbern(0.5); N[i, 1] ~ dpois(200 * z[i]); N[i, 2] ~ dbin(0.5, N[i, 1])
      for (t in 1:2) { y[i, t] ~ dbin(0.004, N[i, t]) }
    } }"""
    inits = {"z": np.ones(6), "N": np.tile([200, 100], (6, 1))}
    fit = jg.Model(code, {"y": np.zeros((6, 2))}).sample(
        500, 100, 2, 1, seed=1, inits=inits, monitor=["z"], progress=False, check_convergence=False
    )
    unseen = np.exp(-200 * (1 - 0.996 * (1 - 0.5 * 0.004)))
    assert_mean(draws(fit, "z").mean(axis=-1), unseen / (1 + unseen))


@pytest.mark.filterwarnings("ignore:.*never reads y")
@pytest.mark.parametrize(("mean", "expected"), [("z[i] * exp(b[1])", True), ("exp(z[i] * b[i])", False)])
def test_a_few_flags_are_summed_out_unless_they_switch_parameters(mean, expected):
    code = f"""for (i in 1:6) {{ z[i] ~ dbern(a); b[i] ~ dnorm(0, 0.01) }}
    for (i in 1:6) {{ for (t in 1:3) {{ N[i, t] ~ dpois({mean}); y[i, t] ~ dbin(a, N[i, t]) }} }}"""
    assert ("collapse" in updates(code, 4, "z")) == expected
