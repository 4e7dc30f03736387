"""Independent parts of a gradient block."""

import numpy as np

import jaxgibbs as jg
from jaxgibbs.planner.update import Move


def test_a_stranded_part_restarts_and_one_in_a_mode_with_weight_stays(monkeypatch):
    """Each `a` has modes at -3 and 3. The negative one weighs exp(-18) where `m` is 3, and 1/2 where it is 0."""
    code = """model { for (j in 1:9) {
      a[j] ~ dnorm(m[j], 1)  b[j] ~ dlogis(0, 20)  y[j] ~ dt(a[j]^2 + b[j], 25, 100)
    } }"""
    model = jg.Model(code, {"m": [3, 3, 0] * 3, "y": [9] * 9})
    assert any("9 independent parts" in update.title for update in model.plan().updates), str(model.plan())
    for update in model.plan().updates:
        if update.name != "hmc":  # leaps would cross between the modes by themselves
            monkeypatch.setattr(type(update), "step", lambda *_: Move({}))
    inits = [{"a": [-3, 3, 3] * 3}, {"a": [3, -3, -3] * 3}]
    fit = model.sample(draws=20, warmup=200, chains=2, inits=inits, seed=1, progress=False, check_convergence=False)
    signs = np.sign(fit["posterior"]["a"].values).mean(axis=1)
    assert signs.tolist() == [[1] * 9, [1, 1, -1] * 3]
