"""What only a GPU can show."""

import jax
import numpy as np
import pytest

import jaxgibbs as jg

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")

CODE = """model {
  for (i in 1:length(y)) { y[i] ~ dpois(exp(a + u[g[i]])) }
  for (j in 1:40) { u[j] ~ dnorm(0, 1 / s^2) }
  a ~ dnorm(0, 0.1)  s ~ dunif(0, 3)
}"""


def test_a_seed_fixes_the_draws_where_gradients_are_scattered_and_they_agree_with_the_cpu():
    rng = np.random.default_rng(1)
    group = rng.choice(40, 3000, p=rng.dirichlet(np.ones(40)))
    model = jg.Model(CODE, {"g": group + 1, "y": rng.poisson(np.exp(rng.normal(0, 0.5, 40))[group])})
    first, second = (model.sample(seed=1, monitor=["a", "s"], device="gpu") for _ in range(2))
    assert first["posterior"].equals(second["posterior"])
    host = jg.summary(model.sample(seed=2, monitor=["a", "s"], device="cpu"))
    device = jg.summary(first)
    assert (abs(device["mean"] - host["mean"]) < 4.5 * np.hypot(device["mcse"], host["mcse"])).all()
