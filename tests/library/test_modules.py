"""`mexp`, `dmstate` and `dwiener` at extreme parameters, and in models."""

import jax
import numpy as np
import pytest
from diffusion import diffusion
from scipy import linalg

import jaxgibbs as jg
from jaxgibbs.graph.algebra import value_of
from jaxgibbs.graph.nodes import Rowwise, ordered
from jaxgibbs.library.backend import JAX, NUMPY
from jaxgibbs.library.registry import DISTRIBUTIONS, FUNCTIONS

STIFF = np.array([[-1e8, 1e8, 0, 0], [2e8, -2e8 - 1e-3, 1e-3, 0], [0, 0, -1e-6, 1e-6], [0, 0, 0, 0]])
# Decision time, bias and drift, for boundaries 1 apart. Then, from series computed to 250 digits, the logs at the lower
# boundary of: the density, the chances of an earlier and of a later time given that boundary, and its own chance.
PASSAGES = [
    (1e-08, 0.5, 1, -12499974.4810646, -12500007.9297229, 0, -1.31326168751822),
    (0.001, 0.0001, 0, 0.23234901329235, -0.00242631176910305, -6.02259587572644, -0.000100005000333358),
    (0.06, 0.9999, -2, -8.91801334924441, -5.97163006831143, -0.0025533382179872, -7.80576055736385),
    (0.3, 0.2, -40, -232.829657453859, -9.49106718984885e-105, -239.521083703929, -1.6038107100635e-28),
    (0.499, 0.51, 5e-05, -1.31833325913961, -0.117285708728723, -2.20121212195707, -0.71337538819409),
    (0.501, 0.3, 8, -19.9701294607585, -6.98379099064233e-09, -18.7796739492328, -4.80001356175438),
    (10000.0, 0.7, -2, -69345.6892109164, 0, -69347.2858664769, -0.339896971034547),
]
# Times, and the logs of the first row of exp(t STIFF), computed to 60 digits.
STIFF_ROWS = {
    1e-12: (-9.99900003333583e-05, -9.21049036822618, -44.4423639449468, -86.9874829083203),
    1: (-0.405798441439275, -1.09894562200255, -8.00653473305002, -22.5151367542103),
    1000.0: (-0.738798441438535, -1.43194562200181, -1.26118128989583, -8.80792840981355),
    10000000.0: (-3333.73879843403, -3334.4319456146, -9.99699549097969, -4.55375762003122e-05),
}
MEXP, MULTISTATE, WIENER = FUNCTIONS["mexp"].compute, DISTRIBUTIONS["dmstate"], DISTRIBUTIONS["dwiener"]
RATES = "Q[1, 1] <- -q; Q[1, 2] <- q; Q[2, 1] <- 0.5; Q[2, 2] <- -0.5; q ~ dexp(1)"


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize(("size", "scale"), [(1, 3), (3, 1), (5, 30), (12, 2)])
def test_mexp_of_any_matrix(size, scale):
    a = np.random.default_rng(size).normal(0, scale, (2, size, size))
    np.testing.assert_allclose(MEXP(NUMPY, a), linalg.expm(a), 1e-10)
    assert np.isnan(MEXP(NUMPY, a * np.inf)).all()


@pytest.mark.parametrize("copies", [1, 5], ids=["each its own", "shared powers"])
def test_small_probabilities_hold_at_stiff_rates_and_any_time(copies):
    times, expected = np.tile(list(STIFF_ROWS), copies), np.tile(list(STIFF_ROWS.values()), (copies, 1))
    found = MULTISTATE.log_density(NUMPY, np.arange(1.0, 5)[:, None], 1.0, times, STIFF)
    np.testing.assert_allclose(found.T, expected, 1e-12, 1e-13)
    np.testing.assert_allclose(MEXP(NUMPY, times[:, None, None] * STIFF)[:, 0], np.exp(expected), 1e-12)
    np.testing.assert_array_equal(MULTISTATE.log_density(NUMPY, np.array([1.0, 2]), 1.0, 0.0, STIFF), [0, -np.inf])


def test_the_slope_holds_where_the_probability_underflows():
    """Staying in a state that is left at rate r has the log probability -r t."""

    def stays(rate, times):
        return MULTISTATE.log_density(JAX, 1.0, 1.0, times, rate * np.array([[-1.0, 1], [0, 0]])).sum()

    times = np.array([[0, 1e-9], [3, 1e6]])
    run = jax.jit(
        jax.vmap(jax.value_and_grad(stays), (None, 0)), compiler_options={"xla_backend_optimization_level": 0}
    )
    np.testing.assert_allclose(run(2.0, times), np.outer([-2, -1], times.sum(axis=1)), 1e-11, 1e-13)


def test_passage_times_hold_at_extremes():
    t, b, v, density, earlier, later, chance = np.array(PASSAGES).T
    np.testing.assert_allclose(FUNCTIONS["dlogwiener"].compute(NUMPY, -t, 1.0, 0.0, b, v), density, 1e-13)
    np.testing.assert_allclose(WIENER.log_density(NUMPY, t, 1.0, 0.0, 1 - b, -v), density, 1e-10)
    np.testing.assert_allclose(WIENER.log_cdf(NUMPY, -t, 1.0, 0.0, b, v), chance + later, 1e-10)
    other = np.log(-np.expm1(chance))
    found = WIENER.log_survival(NUMPY, -t, 1.0, 0.0, b, v)
    np.testing.assert_allclose(found, np.logaddexp(other, chance + earlier), 1e-9, 1e-13)
    assert (WIENER.log_density(NUMPY, np.array([-0.3, 0.1, 0.3]), 1.0, 0.3, 0.5, 1.0) == -np.inf).all()


@pytest.mark.parametrize(
    "line",
    [
        "s[i] ~ dmstate(1, t[i], Q[,])",
        "P[i, 1:2, 1:2] <- mexp(Q[,] * t[i]); s[i] ~ dcat(P[i, 1, ])",
    ],
)
def test_equal_intervals_share_an_exponential(line):
    data = {"s": np.tile([1, 2, 2, 1], 15), "t": np.tile([1, 2, 0.5], 20)}
    terms = jg.Model(f"model {{ for (i in 1:60) {{ {line} }} {RATES} }}", data)._compiled.joint.terms
    calls = [node for node in ordered(terms, lambda node: node.children) if isinstance(node, Rowwise)]
    assert max(node.rows for node in calls) == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y ~ dmstate(1, 1, Q[,] + 0.1)", "add up to 0 in each row"),
        ("y ~ dmstate(3, 1, Q[,])", "an earlier state with a row"),
        ("y ~ dmstate(1, -1, Q[,])", "the time of y"),
        ("y ~ dmstate(2, 1, Q[,])", "y = 1 is impossible"),
        ("y ~ dwiener(1, 1.5, 0.5, Q[1, 1])", "y = 1 is impossible"),
        ("x ~ dwiener(1, 0.3, 0.5, Q[1, 1]); y ~ dnorm(x, 1)", "separate values of dwiener"),
    ],
)
def test_mistakes_are_named(line, message):
    with pytest.raises(jg.ModelError, match=message):
        jg.Model(f"model {{ {line} }}", {"y": 1, "Q": [[-1, 1], [0, 0]]})


def test_each_non_decision_time_is_bounded_by_its_own_least_response_time():
    code = """model {
      for (i in 1:4) { y[i] ~ dwiener(1, delay[who[i]], 0.5, 1) }
      for (k in 1:3) { delay[k] ~ dunif(0, 0.6) }
    }"""
    (latent,) = jg.Model(code, {"y": [0.5, -0.3, 0.9, 0.4], "who": [1, 1, 2, 3]})._compiled.joint.latents
    np.testing.assert_array_equal(value_of(latent.upper), [0.3, 0.6, 0.4])


def test_posteriors_agree_with_quadrature():
    """Both kinds in one model, to share a compilation. The least response time cuts off most of the delay's prior."""
    code = f"""model {{
      for (i in 1:20) {{ s[i + 1] ~ dmstate(s[i], t[i], Q[,]) }}  {RATES}
      for (j in 1:6) {{ y[j] ~ dwiener(1, delay, 0.3, 0.5) }}  delay ~ dunif(0, 1)
    }}"""
    s, t = np.tile([1, 1, 2, 2, 2, 1, 2], 3), np.linspace(0.1, 3, 20)
    y = np.array([-0.21, 0.45, -0.26, 0.9, -0.33, 0.38])
    model = jg.Model(code, {"s": s, "t": t, "y": y})
    assert "Hamiltonian" in str(model.plan())
    table = jg.summary(model.sample(chains=2, warmup=300, thin=1, seed=1, progress=False, check_convergence=False))
    rates, delays = np.linspace(0.01, 16, 800), np.linspace(0.0005, 0.2085, 209)
    total = rates[:, None] + 0.5
    leaves = np.where(s[:-1] == 1, rates[:, None], 0.5) / total * -np.expm1(-total * t)
    weights = {
        "q": (rates, np.exp(-rates) * np.where(np.diff(s), leaves, 1 - leaves).prod(axis=1)),
        "delay": (
            delays,
            np.exp([diffusion(1, delay, 0.3, 0.5).logpdf(y).sum() for delay in delays[:-1]] + [-np.inf]),
        ),
    }
    for name, (grid, weight) in weights.items():
        assert abs(table.loc[name, "mean"] - np.average(grid, weights=weight)) < 4.5 * table.loc[name, "mcse"]
