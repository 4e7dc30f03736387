"""Vague priors and redundant parameters leave the gradient block as it would be without them."""

import numpy as np
import pytest

import jaxgibbs as jg

pytestmark = pytest.mark.filterwarnings("ignore:The model does not use")


def titles(code, **data):
    return {
        update.title: {latent.name for latent in update.latents}
        for update in jg.Model(f"model {{ {code} }}", data).plan().updates
    }


@pytest.mark.parametrize(
    ("predictor", "rescaled"),
    [
        ("u[i] - mean(u[])", "u"),
        ("u[i] - u[1 + i %% 6]", "u"),
        ("a + u[i]", "u"),
        ("u[i] - a", "u"),
        ("u[i]", "u, m"),
        ("a * i + u[i]", "u, m"),
    ],
)
def test_a_mean_is_whitened_with_its_effects_only_if_the_data_see_it(predictor, rescaled):
    code = f"""for (i in 1:6) {{ u[i] ~ dnorm(m, tau); y[i] ~ dpois(exp({predictor})) }}
        m ~ dnorm(0, 1e-4); a ~ dnorm(0, 1e-4); tau ~ dgamma(1, 1)"""
    assert any(title.endswith(f"with {rescaled} rescaled") for title in titles(code, y=np.arange(6)))


@pytest.mark.parametrize(("second", "has_gradient"), [(3, True), (0, False)])
def test_a_vague_rate_of_counts_keeps_its_exact_draw_and_has_a_gradient_if_all_were_seen(second, has_gradient):
    code = """p ~ dunif(0, 1)
        for (k in 1:2) { rate[k] ~ dgamma(0.001, 0.001)
          for (i in 1:8) { N[i, k] ~ dpois(rate[k]); y[i, k] ~ dbin(p, N[i, k]) } }"""
    moving = [title for title, names in titles(code, y=np.tile([2, second], (8, 1))).items() if "rate" in names]
    assert "exact gamma draw" in moving
    assert any("Hamiltonian" in title for title in moving) == has_gradient
