"""Normal blocks with cliques, long sums and replicates, and the coordinates of effects, against dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from quick_compilation import quickly

import jaxgibbs as jg
from jaxgibbs.analysis.effect_choice import choose_effects
from jaxgibbs.analysis.normal_integral import NormalIntegral
from jaxgibbs.analysis.stand_ins import StandIns
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.mcmc.schedule import Clock
from jaxgibbs.planner.policy.continuous import MOST_FACTORISATION


@pytest.fixture(autouse=True)
def _float64():
    with precision_scope("float64"):
        yield


def plan_of(code, **data):
    return jg.Model(f"model {{ {code} }}", data).plan()


def titles(plan):
    return " | ".join(update.title for update in plan.updates)


def some_state(joint, rng):
    return {
        p.leaf: (np.eye(p.shape[0]) + rng.uniform(0, 1)).ravel()
        if len(p.shape) == 2
        else rng.uniform(0.3, 0.9, p.leaf.size)
        for p in joint.latents
    }


def dense_law(joint, state, block):
    """The precision, mean and log integral of a block, from differences of the joint density, which is quadratic."""
    ends = np.cumsum([p.leaf.size for p in block])

    def density(x):
        values = {leaf: np.broadcast_to(v, (*x.shape[:-1], v.size)) for leaf, v in state.items()}
        ev = Evaluator.on_host(values | dict(zip([p.leaf for p in block], np.split(x, ends[:-1], -1), strict=True)))
        return sum(ev(term).sum(axis=-1) for term in joint.terms)

    unit = np.eye(ends[-1])
    zero, one = density(unit[0] * 0), density(unit)
    precision = one[:, None] + one - zero - density(unit[:, None] + unit)
    mean = np.linalg.solve(precision, (one - density(-unit)) / 2)
    return precision, mean, density(mean) - 0.5 * np.linalg.slogdet(precision)[1]


def _data():
    rng = np.random.default_rng(0)
    scores = rng.normal(50, 1, (40, 3))
    scores[:12, 0], scores[12, 1] = np.nan, np.nan
    return {
        "y": rng.normal(size=60),
        "x": rng.normal(size=60),
        "a": np.arange(60) % 30 + 1,
        "z": rng.normal(size=15),
        "k": np.arange(60) // 30 + 1,
        "scores": scores,
    }


SCALE = "s ~ dunif(0, 2); m ~ dnorm(0, 0.1); for (j in 1:30) { u[j] ~ dnorm(0.3, 1 / s^2) }"
# The model, and words of its block's title.
BLOCKS = {
    "mean taken out": (
        SCALE + "for (i in 1:60) { y[i] ~ dnorm(m + s * x[i] + u[a[i]] - mean(u[]), 2) }",
        "sums as constraints",
    ),
    "one effect balances the rest": (
        SCALE
        + """w[2:30] <- u[2:30]; w[1] <- -sum(u[2:30])
        for (i in 1:60) { y[i] ~ dnorm(m * x[i] + w[a[i]], s) }""",
        "sums as constraints",
    ),
    "a table less its margins": (
        """s ~ dunif(0, 2); for (j in 1:30) { for (l in 1:2) { u[j, l] ~ dnorm(0, s) } }
        for (l in 1:2) { side[l] <- mean(u[, l]) }
        for (i in 1:60) { y[i] ~ dnorm(u[a[i], k[i]] - side[k[i]] + 0.5 * mean(u[, ]), 2) }""",
        "sums as constraints",
    ),
    "cliques of two widths": (
        SCALE
        + """for (j in 1:15) { v[j] ~ dnorm(u[j] + m, 1); w[j] ~ dnorm(v[j], s) }
        for (i in 1:60) { y[i] ~ dnorm(m + u[a[i]], 2) }
        for (j in 1:15) { z[j] ~ dnorm(w[j], 1) }""",
        "60 of them eliminated in 3 rounds",
    ),
}


def setting(code, fixed):
    plan = plan_of(code, **{name: x for name, x in _data().items() if f"{name}[" in code})
    view = ModelView(plan.joint)
    block = [latent for latent in plan.joint.latents if latent.name not in fixed]
    return plan.joint, view, block, view.normal_conditional(block)


@pytest.mark.parametrize("name", BLOCKS)
def test_a_draw_has_the_law_and_the_density_of_the_dense_conditional(name):
    joint, _, block, law = setting(BLOCKS[name][0], {"s"})
    assert BLOCKS[name][1] in law.words
    assert law.system.cholesky.dense.size <= 5
    state = some_state(joint, np.random.default_rng(1))
    precision, mean, _ = dense_law(joint, state, block)

    class Noise:
        def __init__(self, z):
            self.normal = lambda shape: z

    def draw(z):
        values, log_density = law.draw(Evaluator.traced(state), Noise(z))
        return jnp.concatenate(list(values.values())), log_density

    x, log_density = quickly(jax.vmap(draw), np.eye(law.system.size + 1)[:, 1:])
    np.testing.assert_allclose(x[0], mean, atol=1e-8)
    np.testing.assert_allclose((x - mean).T @ (x - mean), np.linalg.inv(precision), atol=1e-8)
    exact = 0.5 * np.linalg.slogdet(precision)[1] - 0.5 * np.sum((x - mean) @ precision * (x - mean), axis=1)
    np.testing.assert_allclose(log_density, exact, atol=1e-7)


FACTORS = """for (j in 1:3) { load[j] ~ dunif(0, 3); level[j] ~ dunif(-99, 99); tau[j] ~ dgamma(1, 1) }
    slope ~ dunif(-9, 9); W ~ dwish(R, 3); R[1, 1] <- 1; R[2, 2] <- 1; R[1, 2] <- 0; R[2, 1] <- 0
    for (i in 1:40) {
      f[i, 1:2] ~ dmnorm(c(slope * x[i], 0), W)
      for (j in 1:3) { scores[i, j] ~ dnorm(level[j] + load[j] * f[i, 1] + f[i, 2], tau[j]) }
    }"""


@pytest.mark.parametrize(
    ("code", "fixed", "is_summarised"),
    [
        (FACTORS, {"load", "level", "tau", "slope", "W"}, True),
        (SCALE + "for (i in 1:60) { y[i] ~ dnorm(m + u[a[i]] * x[i], s) }", {"s", "m"}, False),
        (BLOCKS["mean taken out"][0], {"s"}, False),
    ],
    ids=["replicates with missing scores", "covariates that multiply effects", "a long sum"],
)
def test_the_integral_changes_as_the_dense_one_does(code, fixed, is_summarised):
    joint, _, block, law = setting(code, fixed)
    integral = NormalIntegral(law)
    assert ("sufficient statistics" in integral.verb) == is_summarised
    tables = integral.tables(joint.terms, frozenset(p.leaf for p in joint.latents if p not in block))

    def log_marginal(state):
        ev = integral.candidates(Evaluator.traced(dict(zip(leaves, state, strict=True))))
        return integral.log_marginal(ev, tables) + sum(jnp.sum(ev(term)) for term in tables.rest)

    states = [some_state(joint, np.random.default_rng(seed)) for seed in range(3)]
    leaves = list(states[0])
    found = quickly(jax.vmap(log_marginal), [np.stack([state[leaf] for state in states]) for leaf in leaves])
    np.testing.assert_allclose(np.diff(found), np.diff([dense_law(joint, own, block)[2] for own in states]), rtol=1e-6)


def test_sums_to_zero_cost_in_proportion_to_the_effects():
    def cost(count):
        code = f"""s ~ dunif(0, 2); m ~ dnorm(0, 0.1)
        for (j in 1:{count}) {{ u[j] ~ dnorm(0, s); y[j] ~ dnorm(m + u[j] - mean(u[]), 1) }}"""
        return sum(update.cost for update in plan_of(code, y=np.sin(np.arange(count))).updates)

    assert cost(2000) < 11 * cost(200)


@pytest.mark.parametrize("groups", [100, 600])
def test_sums_to_zero_within_many_groups_cost_in_proportion_to_the_groups(groups):
    def block(count):
        code = f"""for (i in 1:{count}) {{
          centre[i] <- mean(u[i, ])
          for (j in 1:14) {{ u[i, j] ~ dnorm(0, s); y[i, j] ~ dnorm(u[i, j] - centre[i], 1) }}
        }}
        s ~ dunif(0, 2)"""
        return plan_of(code, y=np.ones((count, 14))).updates[0]

    many = block(groups)
    assert f"one normal draw of {14 * groups} cells" in many.title
    assert many.cost < 1.2 * groups / 20 * block(20).cost


def effects_of(code, **data):
    joint = plan_of(code, **data).joint
    return joint, choose_effects(joint.latents, frozenset(), MOST_FACTORISATION)


@pytest.mark.parametrize(
    "prior",
    ["dbeta(m * s, (1 - m) * s) T(0.001, 0.999)", "dgamma(s, s / m) T(0.001, )", "dnorm(m, s) T(-10, 10)"],
)
def test_truncated_effects_are_whitened(prior):
    """With no data and a concentrated prior, the coordinates are standard normal whatever the concentration."""
    code = f"m ~ dunif(0, 1); s ~ dunif(1, 1e6); for (j in 1:3) {{ p[j] ~ {prior}; y[j] ~ dlogis(p[j], 1) }}"
    joint, effects = effects_of(code, y=np.zeros(3))
    m, s, p = (next(own for own in joint.latents if own.name == name) for name in "msp")
    assert effects.latents == [p]
    stand_ins = effects.tuner._with_spectrum(np, StandIns(np.full(3, 1e-9), np.zeros(3), precision=np.ones(3)))

    def drawn(concentration):
        ev = Evaluator.traced({m.leaf: jnp.array([0.3]), s.leaf: concentration} | effects.leaf_values(stand_ins))
        factor = effects.factors(ev, [*effects.system.matrix, effects.system.shift])
        return ev.given({effects.leaf: factor.unwhiten(jnp.array([-1.0, 0, 1]))})(effects.own.values[p.leaf])

    for concentration, x in zip([1e3, 1e5], quickly(jax.vmap(drawn), np.array([[1e3], [1e5]])), strict=True):
        sd = {"dbe": 0.21**0.5, "dga": 0.3, "dno": 1}[prior[:3]] / concentration**0.5
        np.testing.assert_allclose((x - 0.3) / sd, [-1, 0, 1], atol=0.05)


def test_probes_measure_the_curvature_of_each_vector():
    code = """W ~ dwish(R, 4)
    for (i in 1:8) { u[i, 1:3] ~ dmnorm(c(0, 0, 0), W); y[i] ~ dpois(exp(sum(u[i, ]))) }"""
    joint, effects = effects_of(code, R=np.eye(3), y=np.ones(8))
    rng, w = np.random.default_rng(0), next(latent.leaf for latent in joint.latents if latent.name == "W")
    roots = rng.normal(size=(8, 3, 4))
    curvature = np.einsum("rak,rbk,rs->arbs", roots, roots, np.eye(8)).reshape(24, 24)
    centre, (stand_ins, sums) = rng.normal(size=24), effects.tuner.start()
    ev = Evaluator.traced({w: jnp.eye(3).ravel()})

    def observe(sums, step):
        return effects.tuner.observe(ev, centre, (0 * step, -curvature @ step), (True, step), sums), None

    steps = rng.choice([-1, 1], (30, 24)) * rng.uniform(0.01, 0.1, 24)
    sums = quickly(lambda: jax.lax.scan(observe, sums, steps)[0])
    lanes = jax.tree.map(lambda x: np.asarray(x)[None, None], (stand_ins, sums))
    tuned = jax.tree.map(lambda x: x[0, 0], effects.tuner.retune(np, *lanes, np.zeros((1, 1)), Clock(300, 1000))[0])

    def placed(normal):
        given = ev.given(effects.leaf_values(tuned))
        return effects.factors(given, [*effects.system.matrix, effects.system.shift]).unwhiten(normal)

    x, covariance = quickly(jax.vmap(placed), np.eye(25)[:, 1:]), np.linalg.inv(curvature + np.eye(24))
    np.testing.assert_allclose(x[0], covariance @ curvature @ centre, atol=1e-4)
    np.testing.assert_allclose((x - x[0]).T @ (x - x[0]), covariance, atol=1e-4)


def test_each_level_above_an_effect_for_each_row_is_rescaled():
    rng = np.random.default_rng(0)
    code = """for (k in 1:3) { t[k] ~ dgamma(1, 1) }
    for (j in 1:80) { u[j] ~ dnorm(0, t[1]); v[j] ~ dnorm(0, t[2]) }
    for (i in 1:2000) { e[i] ~ dnorm(u[a[i]] + v[b[i]], t[3]); y[i] ~ dpois(exp(e[i])) }"""
    _, effects = effects_of(code, a=rng.integers(1, 81, 2000), b=rng.integers(1, 81, 2000), y=np.ones(2000))
    assert [latent.name for latent in effects.latents] == ["u", "v", "e"]
    assert effects.system.cholesky.dense.size == 0


def test_nothing_that_depends_on_an_effect_for_each_row_is_whitened_before_it():
    rng = np.random.default_rng(0)
    code = """for (k in 1:4) { t[k] ~ dgamma(1, 1) }
    for (j in 1:80) { u[j] ~ dnorm(0, t[1]); v[j] ~ dnorm(0, t[2]) }
    for (i in 1:2000) { e[i] ~ dnorm(u[a[i]] + v[b[i]], t[3]); y[i] ~ dpois(exp(e[i])) }
    m ~ dnorm(e[1], 1); for (j in 1:3) { w[j] ~ dnorm(m, t[4]); y[2000 + j] ~ dpois(exp(w[j])) }"""
    _, effects = effects_of(code, a=rng.integers(1, 81, 2000), b=rng.integers(1, 81, 2000), y=np.ones(2003))
    assert {latent.name for latent in effects.latents} == set("uvew")
    assert effects.system.shift.leaves.isdisjoint(effects.leaves)


def test_a_truncated_pareto_prior_has_no_mode_to_whiten_by():
    code = "s ~ dunif(0, 3); for (j in 1:3) { p[j] ~ dpar(s, 0.1) T(, 1); y[j] ~ dlogis(p[j], 1) }"
    assert effects_of(code, y=np.zeros(3))[1] is None


def test_effects_stay_in_their_exact_block_when_only_the_spread_needs_a_gradient():
    code = (
        SCALE
        + """c ~ dgamma(1, 1); d ~ dunif(2, 30)
    for (i in 1:60) { y[i] ~ dt(m + u[a[i]], c, d) }"""
    )
    found = titles(plan_of(code, **{name: _data()[name] for name in "ya"}))
    assert "Hamiltonian Monte Carlo on 2 coordinates" in found
    assert "moved with s by their marginal density" in found


@pytest.mark.parametrize(("count", "words"), [(4, "slice"), (100, "Hamiltonian")])
def test_the_parameters_of_a_covariance_get_a_gradient_if_slices_cost_more(count, words):
    code = f"""h ~ dunif(0, 5); r ~ dunif(0.1, 5); s ~ dunif(0.1, 3)
    for (i in 1:{count}) {{ for (j in 1:{count}) {{ C[i, j] <- h * exp(-abs(i - j) / r) + equals(i, j) * s }} }}
    y ~ dmnorm.vcov(zero, C)"""
    plan = plan_of(code, y=np.sin(np.arange(count)), zero=np.zeros(count))
    assert words in plan.updates[0].title
