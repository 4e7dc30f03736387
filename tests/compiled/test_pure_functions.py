"""`log_density` and `kernel` under the user's own transformations and settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxgibbs as jg

CODE = """model {
  for (i in 1:N) { y[i] ~ dpois(exp(b[g[i]] + c * x[i])) }
  for (j in 1:2) { b[j] ~ dnorm(0, tau) }
  c ~ dnorm(0, 1)
  tau ~ dgamma(3, 2)
  sigma <- 1 / sqrt(tau)
}"""
X, GROUP, Y = np.linspace(-1, 1, 8), np.array([1, 2, 2, 1, 1, 2, 1, 2]), np.array([0, 2, 1, 1, 2, 5, 3, 7])
POINT = {"b": np.array([0.3, 0.9]), "c": 0.7, "tau": 1.3}


def make():
    return jg.Model(CODE, {"N": 8, "x": X, "g": GROUP, "y": Y})


@pytest.fixture(scope="module")
def model():
    return make()


def by_scipy(b, c, tau):
    prior = stats.norm.logpdf(b, 0, tau**-0.5).sum() + stats.norm.logpdf(c) + stats.gamma.logpdf(tau, 3, scale=0.5)
    return prior + stats.poisson.logpmf(Y, np.exp(b[GROUP - 1] + c * X)).sum()


@pytest.mark.parametrize("order", [(False, True), (True, False)])
def test_the_density_under_transformations(order):
    model, slopes = make(), np.array([-0.5, 0.0, 0.7])
    slope = (by_scipy(**POINT | {"c": 0.7 + 1e-6}) - by_scipy(**POINT | {"c": 0.7 - 1e-6})) / 2e-6

    def at(c):
        return model.log_density(POINT | {"c": c})

    def everything(slopes):
        return jax.vmap(at)(slopes), jax.lax.scan(lambda _, c: (0, at(c)), 0, slopes)[1], jax.grad(at)(slopes[2])

    for wide in order:
        with jax.enable_x64(wide):
            mapped, scanned, gradient = jax.jit(everything)(slopes)
            assert mapped.dtype == (np.float64 if wide else np.float32)
        wanted, tolerance = [by_scipy(**POINT | {"c": c}) for c in slopes], 1e-12 if wide else 1e-5
        np.testing.assert_allclose([mapped, scanned], [wanted] * 2, rtol=tolerance)
        np.testing.assert_allclose(gradient, slope, rtol=1e-6 if wide else 1e-4)


def test_the_density_outside_the_support_and_with_bad_values(model):
    assert jax.jit(model.log_density)(POINT | {"tau": -1.0}) == -np.inf
    for values, message in [({"b": POINT["b"]}, "no value"), (POINT | {"b": 1.0}, "but b is"), ([1], "mapping")]:
        with pytest.raises(jg.ModelError, match=message):
            model.log_density(values)


def test_the_kernel_adapts_and_agrees_with_sample(model):
    before = dict(jax.config.values)
    wanted = jg.summary(model.sample(4000, 500, seed=1, monitor=["c", "sigma"], progress=False))
    kernel, chains = model.kernel(warmup=300, monitor=["c", "sigma"]), 32

    def chain(key):
        def sweep(state, key):
            state = kernel.step(key, state)
            return state, (kernel.monitor(key, state), state.tuning)

        keys = jax.random.split(key, 601)
        return jax.lax.scan(sweep, kernel.init(keys[0]), keys[1:])

    for wide in (False, True):
        with jax.enable_x64(wide), jax.numpy_rank_promotion("raise"):
            last, (draws, tuning) = jax.device_get(
                jax.jit(jax.vmap(chain))(jax.random.split(jax.random.key(0), chains))
            )
        assert draws["c"].dtype == (np.float64 if wide else np.float32)
        assert not last.fault.any()
        assert (last.sweeps == 600).all()
        for name, x in draws.items():
            means = x[:, 300:].mean(axis=1)
            error = np.hypot(means.std(ddof=1) / np.sqrt(chains), wanted.loc[name, "mcse"])
            assert abs(means.mean() - wanted.loc[name, "mean"]) < 5 * error
        # Some setting is learned in warm-up, and then stays.
        settled = [x for x in jax.tree.leaves(tuning) if (x[:, 300:] == x[:, -1:]).all()]
        assert any((x[:, 0] != x[:, -1]).all() for x in settled)
    assert dict(jax.config.values) == before


def test_a_kernel_made_while_tracing_serves_both_precisions():
    model, made = jg.Model("model { m ~ dnorm(0, 1); y ~ dnorm(m, 1e6) }", {"y": 2}), []

    def once(key):
        made.extend([] if made else [model.kernel(inits={"m": 5})])
        state = made[0].init(key)
        return state.values["m"], made[0].step(key, state).values["m"]

    for wide in (True, False):
        with jax.enable_x64(wide):
            np.testing.assert_allclose(jax.jit(once)(jax.random.PRNGKey(1)), [5, 2], atol=0.01)
    assert jnp.isclose(once(jax.random.key(1))[1], 2, atol=0.01)
    with pytest.raises(jg.ModelError, match="warmup"):
        model.kernel(warmup=-1)
