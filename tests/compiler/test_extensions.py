"""Functions and distributions that users write in JAX."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import jaxgibbs as jg

QUIET = {"seed": 1, "progress": False, "check_convergence": False}
Y = np.array([100.3, 101.9, 99.6, 100.8, 103.0])


def gumbel(x, location, scale):
    z = (x - location) / scale
    return -z - jnp.exp(-z) - jnp.log(scale)


def draw_gumbel(key, location, scale):
    return location + scale * jax.random.gumbel(key)


def log_cdf_gumbel(x, location, scale):
    return -jnp.exp((location - x) / scale)


def density(model, **values):
    with jax.enable_x64(True):
        return float(jax.jit(model.log_density)(values))


def test_a_distribution_gives_its_posterior_and_its_draws():
    law = jg.distribution(gumbel, draw_gumbel, parameters={"scale": "positive"})
    code = """model {
      m ~ dgumbel(100, 3)
      for (i in 1:5) { y[i] ~ dgumbel(m, 1) }
      for (j in 1:2) { e[j] ~ dgumbel(j, 2) }
    }"""
    model = pickle.loads(pickle.dumps(jg.Model(code, {"y": Y}, distributions={"dgumbel": law})))
    assert "Hamiltonian" in str(model.plan())
    fit = model.sample(**QUIET)
    grid = np.linspace(96, 104, 2001)
    weight = stats.gumbel_r.pdf(grid, 100, 3) * stats.gumbel_r.pdf(Y[:, None], grid).prod(axis=0)
    row = jg.summary(fit).loc["m"]
    assert abs(row["mean"] - integrate.trapezoid(grid * weight) / integrate.trapezoid(weight)) < 5 * row["mcse"]
    e = fit["posterior"]["e"].values.reshape(-1, 2)
    assert stats.kstest(e[:, 1], stats.gumbel_r(2, 2).cdf).pvalue > 1e-4
    assert abs(np.corrcoef(e.T)[0, 1]) < 5 / np.sqrt(len(e))
    with pytest.raises(jg.ModelError, match=r"scale.*above 0"):
        jg.Model("model { y ~ dgumbel(0, -1) }", {"y": 1}, distributions={"dgumbel": law})


def test_a_log_cdf_gives_truncation_draws_and_the_derived_functions():
    laws = {"dgumbel": jg.distribution(gumbel, log_cdf=log_cdf_gumbel)}
    code = """model {
      x ~ dgumbel(0, 2) T(1, )
      free ~ dgumbel(0, 2)
      v <- c(dgumbel(1, 0, 2), logdensity.gumbel(1, 0, 2), pgumbel(1, 0, 2), qgumbel(0.3, 0, 2))
    }"""
    model, exact = jg.Model(code, distributions=laws), stats.gumbel_r(0, 2)
    assert density(model, x=1.5) == pytest.approx(exact.logpdf(1.5) - exact.logsf(1), rel=1e-12)
    draws = model.sample(500, 0, monitor=["free", "v"], **QUIET)["posterior"]
    np.testing.assert_allclose(draws["v"][0, 0], [exact.pdf(1), exact.logpdf(1), exact.cdf(1), exact.ppf(0.3)], 1e-9)
    assert stats.kstest(draws["free"].values.ravel(), exact.cdf).pvalue > 1e-4


def test_a_discrete_distribution_with_a_moving_bound():
    def ramp(k, n):
        return jnp.log(2 * k / (n * (n + 1)))

    laws = {"dramp": jg.distribution(ramp, support=(1, lambda n: n), discrete=True)}
    model = jg.Model("model { k ~ dramp(4); y ~ dpois(k); more ~ dramp(4) }", {"y": 1}, distributions=laws)
    row, k = jg.summary(model.sample(monitor="k", **QUIET)).loc["k"], np.arange(1, 5)
    assert abs(row["mean"] - np.average(k, weights=k * stats.poisson.pmf(1, k))) < 5 * row["mcse"]
    with pytest.raises(jg.ModelError, match="neither a draw nor a log_cdf"):
        model.sample(**QUIET)
    with pytest.raises(jg.ModelError, match="at most 4"):
        model.with_data({"more": 5})


def test_functions_of_scalars_and_of_arrays_run_in_float64_on_data_and_unknowns():
    functions = {
        "product": lambda a, b: a + 1e-10 * b,  # the algebra has an operation of this name
        "norm": jg.function(lambda v, w: jnp.sqrt(v @ v) * w, ranks=(1, 0)),
        "running": jg.function(jnp.cumsum, ranks=(1,)),
    }
    code = """model {
      for (i in 1:2) { y[i] ~ dnorm(product(m, x[i, 1]) + norm(x[i, ], m) + r[i], product(1, 3)) }
      r <- running(x[1, ])
      m ~ dnorm(0, 1)
    }"""
    x, y = np.array([[3.0, 4], [5, 12]]), np.array([1.0, 2])
    mean = 0.3 + 1e-10 * x[:, 0] + 0.3 * np.array([5, 13]) + [3, 7]
    wanted = stats.norm.logpdf(y, mean, (1 + 3e-10) ** -0.5).sum() + stats.norm.logpdf(0.3)
    model = jg.Model(code, {"x": x, "y": y}, functions=functions)
    assert density(model, m=0.3) == pytest.approx(wanted, rel=1e-13)
    row, slopes = jg.summary(model.sample(monitor="m", **QUIET)).loc["m"], np.array([6, 14])
    assert abs(row["mean"] - slopes @ (y - [3, 7]) / (1 + slopes @ slopes)) < 5 * row["mcse"]
    assert not jax.config.jax_enable_x64


def test_code_without_a_gradient_stays_out_of_the_gradient_sampler():
    def halved(x):
        return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)

    code = "model { a ~ dnorm(0, 1); b ~ dnorm(0, 1); y ~ dpois(exp(f(a + b))) }"
    for own, gradient in [(jnp.tanh, True), (halved, False), (jg.function(jnp.sign, smooth=False), False)]:
        updates = jg.Model(code, {"y": 1}, functions={"f": own}).plan().updates
        assert any("Hamiltonian" in update.title for update in updates) == gradient


@pytest.mark.parametrize("call", ["f(m)", "m + f(2)"])
def test_changed_code_refuses_an_old_checkpoint(tmp_path, call):
    def sample(shift):
        table = np.array([0, shift])
        functions = {"f": lambda x: x + jnp.interp(x, np.array([0.0, 1]), table)}
        model = jg.Model(
            f"model {{ m ~ dnorm(0, 1); y ~ dnorm({call}, 1) }}", {"y": 1}, plain=True, functions=functions
        )
        return model.sample(5, 5, checkpoint=tmp_path / "run", **QUIET)["posterior"]

    assert sample(1.5).equals(sample(1.5))
    with pytest.raises(jg.ModelError, match="another model"):
        sample(2.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"functions": {"2f": jnp.exp}}, "begins with a letter"),
        ({"functions": [jnp.exp]}, "must be a mapping"),
        ({"functions": {"f": 3}}, "must be a function"),
        ({"functions": {"f": lambda: 1}}, "at least one argument"),
        ({"functions": {"f": lambda x: 1 if x > 0 else 0}}, "jnp.where in place of if"),
        ({"functions": {"f": lambda x: jnp.ones(2)}}, "must give one number"),
        ({"functions": {"f": lambda x, y: x}}, "f takes 2"),
        ({"functions": {"f": jg.function(lambda v: np.sort(v), ranks=(1,))}}, "cannot trace"),
        ({"distributions": {"gumbel": gumbel}}, "begins with d"),
        ({"distributions": {"dflat2": lambda x: 0.0}}, "at least one parameter"),
    ],
)
def test_bad_extensions_are_refused(options, message):
    with pytest.raises(jg.ModelError, match=message):
        jg.Model("model { x ~ dnorm(f(1), 1) }", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"support": "postive"}, "'positive'"),
        ({"support": (1, 0)}, "lower, upper"),
        ({"parameters": {"sd": "positive"}}, "location, scale"),
        ({"ranks": (3, 0)}, "0 .scalar."),
        ({"draw": lambda key: 1.0}, "draw of gumbel"),
    ],
)
def test_bad_distributions_are_refused(options, message):
    with pytest.raises(jg.ModelError, match=message):
        jg.distribution(gumbel, **options)
