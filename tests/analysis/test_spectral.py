"""Effects with one unknown scale are whitened at every value of it, by one decomposition."""

import jax
import numpy as np
import pytest
from quick_compilation import quickly

import jaxgibbs as jg
from jaxgibbs.analysis.effect_choice import choose_effects
from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.mcmc.schedule import Clock
from jaxgibbs.planner.policy.continuous import MOST_FACTORISATION

CODE = """model {{
  t ~ dgamma(1, 1); r ~ dunif(0, 1)
  for (k in 1:4) {{ b[k] ~ dnorm(1, 1e-6) }}
  for (j in 1:N) {{ u[j] ~ dnorm(inprod(X[j, ], b[]), {}); y[j] ~ dpois(r * exp(u[j])) }}
}}"""


def regression(precision, groups=12):
    rng = np.random.default_rng(0)
    data = {"N": groups, "X": rng.normal(size=(groups, 4)), "y": np.ones(groups)}
    data |= {"w": rng.uniform(0.5, 2, groups)} if "w[j]" in precision else {}
    latents = jg.Model(CODE.format(precision), data).plan().joint.latents
    return data, {p.name: p for p in latents}, choose_effects(latents, frozenset(), MOST_FACTORISATION)


def test_the_coordinates_are_standard_normal_whatever_the_scale():
    (data, latents, effects), rng = regression("t * w[j]"), np.random.default_rng(1)
    u, b = (effects.own.places[latents[name]] for name in "ub")
    stand_ins, sums = jax.tree.map(lambda x: x[None, None], effects.tuner.start())
    curvature, slope = np.zeros((2, 1, 1, 16))
    curvature[..., u], slope[..., u] = rng.uniform(1, 9, 12), rng.normal(size=12)
    sums = sums._replace(curvature=curvature, slope=slope, probes=np.ones((1, 1, 1)))
    tuned = effects.tuner.retune(np, stand_ins, sums, np.zeros((1, 1)), Clock(300, 1000))[0]
    tuned = jax.tree.map(lambda x: x[0, 0], tuned)
    assert tuned.spectrum

    def placed(t, normal):
        ev = Evaluator.traced({latents["t"].leaf: t[None]} | effects.leaf_values(tuned))
        factor = effects.factors(ev, [*effects.system.matrix, effects.system.shift])
        x = factor.unwhiten(normal)
        return x, factor.whiten(x), factor.log_determinant

    scales, normals = np.array([1e-3, 1.0, 1e5]), np.eye(17)[:, 1:]
    with precision_scope("float64"):
        found = jax.device_get(quickly(jax.vmap(jax.vmap(placed, (None, 0)), (0, None)), scales, normals))
    design, prior, constants = np.zeros((12, 16)), np.isin(np.arange(16), b) * 1e-6, []
    design[:, u], design[:, b] = np.eye(12), -data["X"]
    for t, x, back, log_determinant in zip(scales, *found, strict=True):
        precision = t * (design.T * data["w"]) @ design + np.diag(prior + tuned.information)
        np.testing.assert_allclose(x[0], np.linalg.solve(precision, prior + tuned.pull), atol=1e-8)
        np.testing.assert_allclose((x[1:] - x[0]) @ precision @ (x[1:] - x[0]).T, np.eye(16), atol=1e-8)
        np.testing.assert_allclose(back, normals, atol=1e-8)
        constants.append(np.linalg.slogdet(precision)[1] - log_determinant[0])
    assert np.ptp(constants) < 1e-8


@pytest.mark.parametrize(("precision", "groups"), [("t + r * w[j]", 12), ("pow(t, w[j])", 12), ("t", 200)])
def test_several_scales_or_many_effects_keep_their_cholesky_factor(precision, groups):
    assert regression(precision, groups)[2].tuner.start()[0].spectrum is None
