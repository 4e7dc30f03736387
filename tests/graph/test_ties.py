"""A node has one value in a draw, wherever it is read."""

import jax
import numpy as np
import pytest

import jaxgibbs as jg
from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Leaf, ordered

OPTIONS = {"seed": 1, "draws": 200, "warmup": 20, "progress": False, "check_convergence": False}
DATA = {"K": 6, "r": [12, 14, 13, 15, 9, 20], "x": np.linspace(0.1, 2, 6), "X": np.cos(np.arange(60)).reshape(6, 10)}
PRIORS = """for (k in 1:K) { r[k] ~ dbin(p[k], 30)  p[k] ~ dbeta(1, 1)  u[k] ~ dgamma(20, 10) }
for (j in 1:10) { b[j] ~ dnorm(X[1, j], 1) }"""
READERS = """for (k in 1:K) {
  gap[k] <- C[k] - C[1]   ratio[k] <- C[k] / C[2]   regret[k] <- top - C[k]
  best[k] <- equals(C[k], max(C[]))   worst[k] <- C[k] <= min(C[1:3], C[4:6])   copied[k] <- C[k] == third
  middle[k] <- C[k] == sorted[3]   chosen[k] <- C[k] == C[which]
}
top <- max(C[])   third <- C[3]   sorted <- sort(C[])   ranks <- rank(C[])   which ~ dcat(x[])"""
NAMES = ["C", "gap", "ratio", "regret", "best", "worst", "copied", "middle", "chosen", "top", "ranks"]


def check(draws):
    found = {name: draws[name].values for name in NAMES}
    assert (found["gap"][..., 0] == 0).all()
    assert (found["ratio"][..., 1] == 1).all()
    assert (found["regret"].min(axis=-1) == 0).all()
    for name in ("best", "worst", "copied", "middle", "chosen"):
        assert (found[name].sum(axis=-1) == 1).all(), name
    assert (found["ranks"].sum(axis=-1) == 21).all()
    return found


@pytest.mark.parametrize(
    "value", ["u[k] * 1100 + 300 * p[k]", "1e3 * exp(p[k] * x[k]) * log(u[k] + 1)", "1e3 * inprod(X[k, ], b[]) + p[k]"]
)
def test_monitors_and_predictions_see_one_value(value):
    model = jg.Model(f"model {{ {PRIORS}  for (k in 1:K) {{ C[k] <- {value} }}  {READERS} }}", DATA)
    fit = model.sample(monitor=[*NAMES, "p"], **OPTIONS)
    found = check(fit["posterior"])
    assert (found["top"] == found["C"].max(axis=-1)).all()
    check(model.simulate(300, monitor=NAMES, seed=1)["prior"])


def test_a_density_sees_one_value():
    code = """model { for (k in 1:6) { a[k] ~ dnorm(0, 1)  C[k] <- 1e3 * exp(0.3 * a[k]) + 7.1 * a[k]
      best[k] <- equals(C[k], max(C[])) * step(C[k] - C[1]) }
      one ~ dbern(sum(best[]) * equals(C[1] - min(C[1], 1e9), 0)) }"""
    model, points = jg.Model(code, {"one": 1}), np.random.default_rng(1).normal(size=(500, 6))
    with precision_scope():
        assert np.isfinite(jax.jit(jax.vmap(lambda a: model.log_density({"a": a})))(points)).all()


def test_only_an_element_that_meets_itself_is_stored():
    whole = g.apply("exp", Leaf("a", 100))

    def stored(first, second):
        gap = g.apply("-", g.take(whole, first), g.take(whole, second))
        return [
            node.size for node in ordered([gap], lambda node: node.children) if getattr(node, "name", 0) == "stored"
        ]

    assert stored([1, 2, 3], [0, 1, 2]) == []
    assert stored([1, 2, 3], [1, 1, 1]) == [3]
