"""Variable elimination against a sum over all joint values, and the work that it shares."""

import itertools

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from quick_compilation import quickly
from scipy.special import logsumexp, softmax

import jaxgibbs as jg
from jaxgibbs.analysis.and_or_graph import AndOrGraph, Limits
from jaxgibbs.analysis.elimination import Elimination
from jaxgibbs.analysis.latents import Declined, cell_numbers
from jaxgibbs.analysis.nested_sums import NestedSum
from jaxgibbs.analysis.thresholds import SideSum
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.numerics.random_stream import RandomStream

pytestmark = pytest.mark.filterwarnings("ignore:The model does not use")

LIMITS = Limits(edges=2048, work=1e8, levels=100)
PRIORS = "a ~ dunif(0, 1); b ~ dunif(0, 1); c ~ dunif(0, 1)"
ENTRY = """for (i in 1:M) {{
      w[i] ~ dbern(a); z[i, 1] ~ dbern(0.3)
      for (t in 2:T) {{ z[i, t] ~ dbern(b * z[i, t - 1] + 0.4 * unborn[i, t - 1]) }}
      for (t in 1:T) {{ y[i, t] ~ dbern(w[i] * z[i, t] * c) }}
      {}
    }}"""
MEMORIES = {
    "recursion": "unborn[i, 1] <- 1 - z[i, 1]; for (t in 2:T) { unborn[i, t] <- unborn[i, t - 1] * (1 - z[i, t]) }",
    "product": "for (t in 1:T) { unborn[i, t] <- prod(1 - z[i, 1:t]) }",
    "sum": "for (t in 1:T) { unborn[i, t] <- 1 - step(sum(z[i, 1:t]) - 1) }",
    "maximum": "for (t in 1:T) { unborn[i, t] <- ifelse(max(z[i, 1:t]) > 0, 0, 1) }",
}
SEEN = {"M": 2, "T": 6, "y": [[0, 0, 1, 0, 0, 0], [0] * 6]}
MODELS = {name: (ENTRY.format(memory), SEEN) for name, memory in MEMORIES.items() if name != "maximum"} | {
    "ragged tree": (
        """for (i in 1:3) {
          w[i] ~ dbern(a)
          for (j in 1:n[i]) { z[i, j] ~ dbern(w[i] * b); y[i, j] ~ dbin(z[i, j] * c, 2) }
        }
        for (k in 1:2) { v[k] ~ dbin(0.2 + 0.5 * z[1, 2], k); x[k] ~ dnorm(a * v[k], 1) }
        lone ~ dbern(b); x[3] ~ dnorm(lone, 1)""",
        {"n": [4, 1, 2], "y": [[0, 0, 1, 0], [0, *[np.nan] * 3], [0, 0, np.nan, np.nan]], "x": [0.3, 1.0, -0.4]},
    ),
    "flag above a multistate chain": (
        """move[1, 1:3] <- c(a * b, a * (1 - b), 1 - a); move[2, 1:3] <- c(0, b, 1 - b); move[3, 1:3] <- c(0, 0, 1)
        for (k in 1:2) { see[k, 1, 1:2] <- c(c / k, 1 - c / k); see[k, 2, 1:2] <- c(a, 1 - a) }
        for (k in 1:2) { see[k, 3, 1:2] <- c(0, 1) }
        kind ~ dcat(c(b, 1)); z[1] ~ dcat(c(1, 1, 0))
        for (t in 2:7) { z[t] ~ dcat(move[z[t - 1], ]); y[t] ~ dcat(see[kind, z[t], ]) }""",
        {"y": [np.nan, 2, 1, 2, 1, 2, 2]},
    ),
    "loop with vector functions": (
        """for (t in 1:5) { z[t] ~ dbin(a, 2); y[t] ~ dnorm(b * z[t] - z[1 + t %% 5], 1) }
        sorted <- sort(c(z[1], z[3], 2 * c)); x ~ dt(sorted[2], 1, 3)""",
        {"y": [0.1, -1.0, 2.0, 0.1, 0.4], "x": 0.7},
    ),
    "siblings with mirrored contexts": (
        """v[1] <- a; v[2] <- c
        for (i in 1:2) {
          w[i] ~ dbern(0.5); z[i, 1] ~ dbern(b); m[i, 1] <- z[i, 1]
          for (t in 2:4) { m[i, t] <- max(m[i, t - 1], z[i, t]); z[i, t] ~ dbern(v[w[i] + 1]) }
          for (t in 1:4) { y[i, t] ~ dpois(v[1 + m[i, t]]) }
        }""",
        {"y": [[0, 1, 0, 0], [0, 0, 2, 0]]},
    ),
    "count of the past": (
        "for (t in 1:11) { z[t] ~ dbern(a); y[t] ~ dpois(b + c * sum(z[1:t])) }",
        {"y": [0, 1, 0, 2, 1, 1, 3, 2, 5, 2, 4]},
    ),
}
NESTED = {
    "three layers, partly known": (
        """for (i in 1:3) {
          w[i] ~ dbern(a)
          for (j in 1:2) {
            z[i, j] ~ dbern(w[i] * ilogit(b + j))
            for (k in 1:n[j]) { u[i, j, k] ~ dbern(z[i, j] * c); y[i, j, k] ~ dpois(u[i, j, k] * exp(a * k)) }
          }
        }""",
        {
            "n": [2, 1],
            "w": [1, np.nan, np.nan],
            "z": [[1, np.nan], *[[np.nan] * 2] * 2],
            "y": [[[2, 0], [0, np.nan]], [[0, 0], [0, np.nan]], [[0, 1], [0, np.nan]]],
        },
    ),
    "categories, of which one has invalid parameters": (
        """law[1, 1:3] <- c(a, 1 - a, 0); law[2, 1:3] <- c(b, b, 1)
        for (i in 1:2) {
          w[i] ~ dbern(a)
          for (j in 1:3) { z[i, j] ~ dcat(law[w[i] + 1, ]); y[i, j] ~ dbin(1.5 * c * z[i, j], 2) }
        }""",
        {"y": [[0, 1, 2], [1, 0, 0]]},
    ),
}


@pytest.fixture(autouse=True)
def _float64():
    with precision_scope("float64"):
        yield


def states_of(code, data):
    """The discrete latents, their terms, and the leaves of the other unknowns."""
    joint = jg.Model(f"model {{ {PRIORS}\n {code} }}", data).plan().joint
    states = [latent for latent in joint.latents if latent.discrete]
    return states, ModelView(joint).terms(states), [latent.leaf for latent in joint.latents if not latent.discrete]


def brute_force(states, terms, values):
    """All joint values, and the log weight of each."""
    spans = [np.arange(p.leaf.range.lower, p.leaf.range.upper + 1) for p in states for _ in range(p.leaf.size)]
    grid = np.array(list(itertools.product(*spans)))
    ev = Evaluator.on_host(values | {leaf: grid[:, at] for leaf, at in cell_numbers(states).items()})
    with np.errstate(invalid="ignore"):
        weights = sum(ev(term).sum(axis=-1) for term in terms)
    return grid, np.where(np.isnan(weights), -np.inf, weights)


def marginal(total, terms, leaves):
    tables = total.tables(terms, frozenset(leaves))

    def of(x):
        ev = Evaluator.traced({leaf: x[k : k + 1] for k, leaf in enumerate(leaves)})
        return total.log_marginal(total.candidates(ev), tables) + sum(ev(term).sum() for term in tables.rest)

    return of


def many_draws(total, terms, leaves, point, count):
    def draw(words):
        old = {latent.leaf: np.full(latent.leaf.size, np.nan) for latent in total.latents}
        ev = Evaluator.traced(old | {leaf: point[k : k + 1] for k, leaf in enumerate(leaves)})
        new = total.draw(ev, total.tables(terms, frozenset()), RandomStream.from_words(words))
        return jax.numpy.concatenate([new[latent.leaf] for latent in total.latents])

    return jax.vmap(draw)(np.random.default_rng(0).integers(2**32, size=(count, 2), dtype=np.uint32))


def assert_counts(counts, draws, shares):
    least, most = scipy.stats.binom.interval(1 - 1e-9, draws, shares)
    assert np.all((counts >= least) & (counts <= most))


@pytest.mark.parametrize("name", [*MODELS, *NESTED])
def test_the_sum_its_gradient_and_its_draws_agree_with_all_joint_values(name):
    states, terms, leaves = states_of(*(MODELS | NESTED)[name])
    total = NestedSum(states, terms, 8) if name in NESTED else Elimination(states, terms, LIMITS)
    point = np.array([0.6, 0.45, 0.3])[: len(leaves)]

    def exact(x):
        return brute_force(states, terms, {leaf: x[k : k + 1] for k, leaf in enumerate(leaves)})

    grid, weights = exact(point)
    both = jax.value_and_grad(marginal(total, terms, leaves))
    (value, slope), draws = quickly(lambda x: (both(x), many_draws(total, terms, leaves, x, 20_000)), point)
    assert value == pytest.approx(logsumexp(weights), abs=1e-10)
    steps = 1e-6 * np.eye(point.size)
    differences = [logsumexp(exact(point + h)[1]) - logsumexp(exact(point - h)[1]) for h in steps]
    np.testing.assert_allclose(slope, np.divide(differences, 2e-6), atol=1e-6)
    numbers = np.ravel_multi_index((np.asarray(draws) - grid[0]).astype(int).T, (grid[-1] - grid[0] + 1).astype(int))
    assert_counts(np.bincount(numbers, minlength=len(grid)), len(draws), softmax(weights))


def entry_likelihood(y, a, b, c):
    """Of histories under `ENTRY`, by the forward algorithm on unborn, alive and dead."""
    law, move = np.tile([1.0, 0, 0], (len(y), 1)), np.array([[0.6, 0.4, 0], [0, b, 1 - b], [0, 0, 1]])
    for t, seen in enumerate(y.T):
        law = (law @ move if t else np.array([0.7, 0.3, 0])) * np.where(seen[:, None], [0, c, 0], [1, 1 - c, 1])
    return np.log(a * law.sum(axis=1) + (1 - a) * ~y.any(axis=1))


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_memory_of_the_whole_past_becomes_a_state_and_augmented_animals_cost_nothing(memory):
    times = 14
    y = np.random.default_rng(0).uniform(size=(12, times)) < 0.15
    sizes = []
    for extra in (1, 30):
        padded = np.r_[y, np.zeros((extra, times), bool)]
        states, terms, leaves = states_of(ENTRY.format(MEMORIES[memory]), {"M": len(padded), "T": times, "y": padded})
        sizes.append(AndOrGraph(states, terms, LIMITS).nodes.sum())
    assert sizes[0] == sizes[1] < 3 * times * (len(y) + 2)
    totals = Elimination(states, terms, LIMITS).log_marginals
    values = dict(zip(leaves, np.array([[0.6], [0.8], [0.3]]), strict=True))
    np.testing.assert_allclose(
        quickly(lambda: totals(Evaluator.traced(values))), entry_likelihood(padded, 0.6, 0.8, 0.3)
    )


def test_a_memory_too_long_for_the_compiler_to_unroll_is_still_a_state(monkeypatch):
    monkeypatch.setattr("jaxgibbs.graph.recursion._UNROLLED_DISCRETE", 0)
    y = np.array(SEEN["y"], bool)
    states, terms, leaves = states_of(ENTRY.format(MEMORIES["recursion"]), SEEN)
    totals = Elimination(states, terms, LIMITS._replace(levels=0)).log_marginals
    values = dict(zip(leaves, np.array([[0.6], [0.8], [0.3]]), strict=True))
    np.testing.assert_allclose(quickly(lambda: totals(Evaluator.traced(values))), entry_likelihood(y, 0.6, 0.8, 0.3))


def test_latent_classes_with_many_items_are_contracted_by_a_matrix_product():
    """Each person's own prior is looked up beside the product."""
    rng = np.random.default_rng(0)
    need, y, x = rng.integers(0, 2, (30, 3)), rng.integers(0, 2, (200, 30)), rng.uniform(size=200)
    code = """for (i in 1:200) {
      for (k in 1:3) { z[i, k] ~ dbern(a * x[i]) }
      for (j in 1:30) { y[i, j] ~ dbern(b * j / 30 + c * (1 - j / 30) * prod(pow(z[i, ], need[j, ]))) }
    }"""
    states, terms, leaves = states_of(code, {"need": need, "y": y, "x": x})
    total, classes = Elimination(states, terms, LIMITS), np.array(list(itertools.product((0, 1), repeat=3)))
    ease, log_mass, point = np.arange(1, 31) / 30, scipy.stats.bernoulli.logpmf, np.array([0.9, 0.5, 0.2])
    right = 0.5 * ease + 0.2 * (1 - ease) * (classes[:, None] >= need).all(axis=2)
    weights = log_mass(y[:, None], right).sum(axis=2) + log_mass(classes, 0.9 * x[:, None, None]).sum(axis=2)
    function = marginal(total, terms, leaves)
    value, draws = quickly(lambda at: (function(at), many_draws(total, terms, leaves, at, 500)), point)
    assert value == pytest.approx(logsumexp(weights, axis=1).sum(), abs=1e-8)
    assert "dot_general" in str(jax.make_jaxpr(function)(point))
    assert_counts(np.sum(draws, axis=0), 500, (softmax(weights, axis=1) @ classes).ravel()[states[0].cells])


def test_a_unit_that_is_impossible_at_some_parameters_has_no_density_there_and_keeps_its_states():
    code = "for (i in 1:2) { w[i] ~ dbern(a); z[i] ~ dbin(w[i] * b, 2); y[i] ~ dunif(0, c + z[i]) }"
    states, terms, leaves = states_of(code, {"y": [2.5, 0.1]})
    total, values = Elimination(states, terms, LIMITS), {latent.leaf: np.full(2, -7.0) for latent in states}
    ev = Evaluator.traced(values | dict(zip(leaves, np.array([[0.5], [0.5], [0.2]]), strict=True)))
    tables, noise = total.tables(terms, frozenset()), RandomStream.from_words(np.uint32([1, 2]))
    totals, new = quickly(lambda: (total.log_marginals(ev), list(total.draw(ev, tables, noise).values())))
    assert totals[0] == -np.inf < totals[1]
    assert all(x[0] == -7 < x[1] for x in new)


def test_an_optimum_sums_over_a_dense_group_in_which_nothing_merges():
    x = np.random.default_rng(0).normal(size=(17, 2))
    code = """model { for (k in 1:17) { z[k] ~ dbern(0.5) }
      for (j in 1:2) { y[j] ~ dnorm(mu + inprod(z, x[, j]), 1) }; mu ~ dnorm(0, 1) }"""
    gaps = np.array([3.0, -1.0]) - np.array(list(itertools.product((0, 1), repeat=17))) @ x
    best = scipy.optimize.minimize_scalar(lambda mu: mu**2 / 2 - logsumexp(-np.square(gaps - mu).sum(axis=1) / 2))
    assert jg.Model(code, {"y": [3.0, -1.0], "x": x}).optimize(seed=1).values["mu"] == pytest.approx(best.x, abs=1e-4)


@pytest.mark.parametrize(
    ("coupling", "summed"),
    [("dbern(step(sum(z) - 1))", False), ("dbern(equals(sum(z), 12))", True), ("dnorm(sum(z) - 11, 100)", True)],
)
def test_a_slack_constraint_is_not_worth_a_sum_but_a_tight_one_needs_it(coupling, summed):
    code = f"model {{ {PRIORS}; for (i in 1:14) {{ z[i] ~ dbern(a); y[i] ~ dnorm(b * z[i], c) }}; one ~ {coupling} }}"
    chosen = jg.Model(code, {"y": np.linspace(-1, 1, 14), "one": 1}).plan().selection.chosen
    assert any(candidate.redraws for candidate in chosen) == summed


@pytest.mark.parametrize(("covariate", "kind"), [("x[j]", NestedSum), ("0", Elimination)])
def test_sites_below_flags_are_written_out_unless_they_can_share_their_work(covariate, kind):
    code = f"""model {{ {PRIORS}
      for (k in 1:20) {{
        w[k] ~ dbern(a); e[k] ~ dnorm(0, 1)
        for (j in 1:100) {{ z[k, j] ~ dbern(w[k] * ilogit(e[k] + b * {covariate})); y[k, j] ~ dbin(z[k, j] * c, 3) }}
      }} }}"""
    rng = np.random.default_rng(0)
    chosen = jg.Model(code, {"y": rng.binomial(3, 0.1, (20, 100)), "x": rng.normal(size=100)}).plan().selection.chosen
    assert [type(own.redraws) for own in chosen if own.redraws] == [kind]


def test_histories_that_never_merge_are_declined():
    code = "for (k in 1:30) { z[k] ~ dbern(a) }; y ~ dnorm(b * inprod(z, x), 1)"
    states, terms, _ = states_of(code, {"y": 1.0, "x": np.random.default_rng(0).normal(size=30)})
    with pytest.raises(Declined, match="too many joint values"):
        Elimination(states, terms, LIMITS)


@pytest.mark.parametrize(
    ("reader", "integrated"),
    [
        ("step(u[i])", True),
        ("(2 * u[i] < x[i])", True),
        ("ifelse(u[i] > 1, 1, b) * step(u[i] - 1)", True),
        ("step(u[i]) * step(u[i] - 1)", True),
        ("step(u[i] - b)", False),
        ("step(u[i] - u[4 - i])", False),
        ("step(u[i]) * ilogit(u[i])", False),
    ],
)
def test_a_normal_is_integrated_out_only_if_its_sides_of_fixed_thresholds_are_all_that_matters(reader, integrated):
    code = f"model {{ {PRIORS}; for (i in 1:3) {{ u[i] ~ dnorm(a, 1); y[i] ~ dbern(c * {reader}) }} }}"
    chosen = jg.Model(code, {"y": [0, 0, 1], "x": [0.5, -1, 2]}).plan().selection.chosen
    assert any(isinstance(candidate.redraws, SideSum) for candidate in chosen) == integrated


def test_a_stay_between_two_normal_dates_has_the_likelihood_of_all_pairs_of_intervals():
    """One date is far in a tail, two are equal, and one comparison is turned round."""
    code = f"""model {{ {PRIORS}
      for (i in 1:2) {{
        come[i] ~ dnorm(a, 1); go[i] ~ dnorm(2 * b, 4)
        for (t in 1:4) {{ y[i, t] ~ dbern(c * step(date[i, t] - come[i]) * (2 * date[i, t] < 2 * go[i])) }}
      }} }}"""
    date, y = np.array([[1.5, -1, 0.2, 0.2], [-12, -13, 1, 3]]), np.array([[0, 0, 1, 0], [1, 0, 0, 0]])
    plan = jg.Model(code, {"date": date, "y": y}).plan()
    (total,) = (own.redraws for own in plan.selection.chosen if own.redraws)
    leaves = sorted((p.leaf for p in plan.joint.latents if p not in total.latents), key=lambda leaf: leaf.name)
    expected = 0
    for dates, seen in zip(date, y, strict=True):
        ends = np.r_[-99, np.sort(dates), 99]
        middles = (ends[1:] + ends[:-1]) / 2
        chance = 0.3 * (dates > middles[:, None, None]) * (dates < middles[:, None])
        come, go = np.diff(scipy.stats.norm.cdf(ends, 0.6)), np.diff(scipy.stats.norm.cdf(ends, 0.9, 0.5))
        expected += np.log(come @ np.where(seen, chance, 1 - chance).prod(axis=2) @ go)
    function = marginal(total, ModelView(plan.joint).terms(total.latents), leaves)
    assert quickly(function, np.array([0.6, 0.45, 0.3])) == pytest.approx(expected, abs=1e-9)


def test_a_normal_beside_a_sum_of_counts_is_not_integrated_out_as_well():
    code = f"""model {{ {PRIORS}
      for (i in 1:12) {{
        u[i] ~ dnorm(a, 1); n[i, 1] ~ dpois(4 * b * step(u[i]) + 0.1); n[i, 2] ~ dpois(n[i, 1] / 2 + 1)
        for (t in 1:2) {{ y[i, t] ~ dbin(c, n[i, t]) }}
      }} }}"""
    chosen = jg.Model(code, {"y": np.arange(24).reshape(12, 2) % 3}).plan().selection.chosen
    assert [{latent.name for latent in own.writes} for own in chosen if own.redraws] == [{"n"}]
