"""The convergence check on unknowns that never move and that no monitored node shows."""

import numpy as np
import pytest

import jaxgibbs as jg
from jaxgibbs.sampling import finishing
from jaxgibbs.sampling.fits import snapshot_of

# One cell at a time, the sampler cannot move counts whose total is fixed. The states z are sound: seen, or in doubt.
CODE = """model {
  for (i in 1:2) { n[i] ~ dpois(10) }
  ok ~ dbern(equals(n[1] + n[2], total))
  for (j in 1:6) { z[j] ~ dbern(0.6); seen[j] ~ dbern(0.3 * z[j]) }
  m ~ dnorm(0, 1); y ~ dnorm(m + n[1] / 10, 1)
}"""
MODEL = jg.Model(CODE, {"ok": 1, "total": 20, "y": 1, "seen": [1, 1, 0, 0, 0, 0]}, plain=True)
RUN = {"seed": 1, "monitor": ["m"], "inits": {"n": [10, 10]}, "progress": False}


def test_they_are_named_and_the_fit_stays_as_it_was(monkeypatch):
    with pytest.warns(jg.ConvergenceWarning, match="never moved from one value of n"):
        fit = MODEL.sample(**RUN)
    assert fit.attrs["frozen"] == "n[1] (not monitored), n[2] (not monitored)"
    monkeypatch.setattr(finishing, "frozen_unmonitored", lambda *_: [])
    unwatched = MODEL.sample(**RUN)
    assert snapshot_of(fit).digest == snapshot_of(unwatched).digest
    np.testing.assert_array_equal(fit["posterior"]["m"], unwatched["posterior"]["m"])


def test_a_batch_names_the_data_set_and_passes_over_one_that_failed():
    data = {"ok": np.array([0, 1, 0, 1]), "total": np.array([20, 20, 20, -1])}
    with pytest.warns(jg.ModelWarning):
        fit = MODEL.sample_batch(data, seed=1, monitor=["m"], progress=False, check_convergence=False)
    assert list(jg.failures(fit)) == [4] and fit.attrs["frozen"] == "n[1] (not monitored) in data set 2"


def test_continuous_unknowns_that_each_chain_holds_at_its_own_start():
    code = "model { for (i in 1:3) { a[i] ~ dnorm(0, 1) }  ok ~ dbern(equals(a[1] + a[2], 1)); y ~ dnorm(a[3], 1) }"
    inits = [{"a": [k, 1 - k, 0]} for k in (1.0, 2.0, 3.0, 4.0)]
    model = jg.Model(code, {"ok": 1, "y": 1}, plain=True)
    fit = model.sample(seed=1, monitor=["a[3]"], inits=inits, progress=False, check_convergence=False)
    assert fit.attrs["frozen"] == "a[1] (not monitored), a[2] (not monitored)"


def test_a_finished_checkpoint_is_judged_again_and_stays_as_it_is(tmp_path):
    run = RUN | {"checkpoint": tmp_path / "run", "check_convergence": False}
    fit, stored = MODEL.sample(**run), run["checkpoint"].read_bytes()
    assert MODEL.sample(**run).attrs["frozen"] == fit.attrs["frozen"] and run["checkpoint"].read_bytes() == stored
