"""Many random effects follow the fixed effects that the data cannot tell from them."""

import numpy as np
from geweke import Experiment
from scipy.special import expit
from test_normal_structure import plan_of

from jaxgibbs.analysis import effect_choice
from jaxgibbs.analysis.confounding import confounded_part
from jaxgibbs.graph.evaluate import Evaluator

RNG = np.random.default_rng(0)
DATA = {"x": RNG.normal(size=(40, 4)), "w": RNG.normal(size=40), "v": np.tile([1, -1], 2), "y": np.ones((40, 4))}


def added(predictor):
    code = f"""p ~ dunif(0, 1); for (k in 1:3) {{ b[k] ~ dnorm(0, 1) }}
        for (i in 1:40) {{ u[i, 1:2] ~ dmnorm(c(0, 0), R * p)
          for (j in 1:4) {{ y[i, j] ~ dbern(ilogit({predictor})) }} }}"""
    joint = plan_of(code, R=np.eye(2), **{name: x for name, x in DATA.items() if f"{name}[" in code}).joint
    leaves = {latent.name: latent.leaf for latent in joint.latents}
    state = {leaves["p"]: np.array([0.8]), leaves["b"]: np.array([2.0, 3.0, 5.0])[: leaves["b"].size]}
    terms = [factor.density for factor in joint.sampled if factor.observed]
    node = confounded_part(terms, leaves["u"], frozenset(state))
    return node and Evaluator.on_host(state)(node).reshape(2, 40)


def test_intercepts_slopes_and_a_subjects_covariate_are_found():
    found = added("logit(p) + b[1] * w[i] + u[i, 1] + (b[2] + u[i, 2]) * x[i, j] + exp(b[3] * v[j])")
    np.testing.assert_allclose(found, [np.log(4) + 2 * DATA["w"], np.full(40, 3)], atol=1e-5)


def test_a_contrast_within_subjects_is_not():
    assert added("b[1] * v[j] + u[i, 1] + u[i, 2]") is None


def test_effects_that_follow_an_intercept_keep_the_posterior(monkeypatch):
    def simulate(rng, lanes):
        a, s = rng.logistic(0, 0.5, (lanes, 1)), rng.uniform(0.3, 1.5, (lanes, 1))
        u = rng.normal(0, s, (lanes, 3))
        return {}, {"a": a, "s": s, "u": u}, {"y": rng.binomial(4, expit(a + u))}

    monkeypatch.setattr(effect_choice, "MANY_EFFECTS", 0)
    code = """model { a ~ dlogis(0, 2); s ~ dunif(0.3, 1.5)
        for (j in 1:3) { u[j] ~ dnorm(0, pow(s, -2)); y[j] ~ dbin(ilogit(a + u[j]), 4) } }"""
    own = Experiment(code, simulate)
    assert {leaf.name for leaf in own.plan.updates[0]._effects._added.leaves} == {"a"}
    outcome = own.run()
    assert min(outcome.moved.values()) > 0.2, outcome.moved
    assert outcome.z < outcome.limit, outcome.worst
