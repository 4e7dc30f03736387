"""The compiled search for the starts of a large batch."""

import jax
import numpy as np
import pytest

import jaxgibbs as jg
from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.compiled.batch import split_batch
from jaxgibbs.engine.block import Workers
from jaxgibbs.engine.geometry import Geometry
from jaxgibbs.engine.settings import Settings
from jaxgibbs.engine.starting import CompiledSearch

# Where `power` is 2, the sign of m is not identified. Where `top` is small, the centre of its prior is impossible.
CODE = """model {
  for (i in 1:20) { y[i] ~ dgamma(4, 4 / (shift + abs(m * (power == 2)) + m * (power == 1))) }
  w ~ dunif(0, top * s)
  m ~ dnorm(0, 1.0E-14)
  s ~ dexp(1)
}"""


def sweep_of(code, shared, batch):
    group = split_batch(jg.Model(code, shared)._compiled, batch).groups[0]
    return group.monitoring(group.default_names)


def test_starts_are_valid_and_dispersed_on_each_data_sets_scale():
    scales, chains, rows = np.array([10, 1e3, 1e5, 1e3, 1e3]), 16, np.arange(5)
    y = np.random.default_rng(0).gamma(4, 1 / 4, (5, 20)) * scales[:, None]
    batch = {"y": y, "power": [1, 1, 1, 2, 1], "top": [9, 9, 9, 9, 1e-3]}
    sweep = sweep_of(CODE, {"shift": 1, "w": 1, "power": 1, "top": 9}, batch)
    with precision_scope("float64"), Workers(2) as workers:
        search = CompiledSearch(sweep.search(None), Geometry((jax.devices()[0],), False, 1, 1, 5, search_group=32))
        found, valid = search(rows, rows, Settings(1, 0, chains, 1, 1), workers)
        alone, _ = search(rows[2:3], rows[2:3], Settings(1, 0, chains, 1, 1), workers)
    assert valid.tolist() == [True, True, True, False, False]
    assert all((alone[key][0] == x[2]).all() for key, x in found.items())
    states, failures = sweep.start_from(found, valid, rows, 1)
    values = {leaf.name: x[..., 0] for leaf, x in sweep.values(states).items()}
    ratios = values["m"][:3] / scales[:3, None]
    assert not failures and ((ratios > 0.1) & (ratios < 4)).all() and (ratios.std(axis=1) > 0.1).all()
    assert (values["s"][4] > 1e3).all() and (values["m"][3] > 0).any() and (values["m"][3] < 0).any()


@pytest.mark.parametrize("prior", ["k ~ dcat(p)", "k ~ dnorm(0, 1)"])
def test_the_host_keeps_categories_and_initial_values(prior):
    sweep = sweep_of(f"model {{ {prior}  m ~ dnorm(0, 1)  y ~ dnorm(m + k + p[1], 1) }}", {"p": [1, 1]}, {"y": [1, 2]})
    assert (sweep.search(None) is None) == ("dcat" in prior) and sweep.search([{}]) is None


@pytest.mark.parametrize(("mean", "is_compiled"), [("m", True), ("step(x[i] - m)", False), ("abs(x[i] - m)", False)])
def test_a_normal_mean_is_no_change_point(mean, is_compiled):
    code = f"model {{ for (i in 1:5) {{ y[i] ~ dnorm({mean}, tau * x[i]) }}  m ~ dnorm(0, 1)  tau ~ dexp(1) }}"
    sweep = sweep_of(code, {"x": np.arange(1.0, 6)}, {"y": np.arange(10.0).reshape(2, 5)})
    assert (sweep.search(None) is not None) == is_compiled
