"""The smooth stand-in for a model with counts."""

import numpy as np
from scipy import special

import jaxgibbs as jg
from jaxgibbs.analysis.relaxed import relax
from jaxgibbs.graph.evaluate import Evaluator


def test_a_smoothed_poisson_count_does_not_draw_its_rate_towards_zero():
    """The count's mass over the real line is the weight that the smooth model gives to the rate."""
    code = "model { level ~ dnorm(0, 0.01); N ~ dpois(exp(level)); y ~ dnorm(N, 1e-9) }"
    model = jg.Model(code, {"y": 0}).plan().selection.model
    count, level = sorted(model.joint.latents, key=lambda latent: not latent.discrete)
    relaxed = relax(model, [count], [level])

    def log_mass(log_rate):
        values = {relaxed.values: np.arange(-0.495, 40, 0.01)[:, None], level.leaf: np.array([log_rate])}
        return special.logsumexp(Evaluator.on_host(values)(relaxed.smooth))

    assert np.ptp([log_mass(log_rate) for log_rate in (2.0, 0.0, -2.0, -4.0, -8.0, -50.0)]) < 0.3
