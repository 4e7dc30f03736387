"""Extending, stopping and resuming a run, through `Model`."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import jaxgibbs as jg
from jaxgibbs.engine.console import Bar

QUIET = {"progress": False, "check_convergence": False}
CODE = "model { for (i in 1:3) { y[i] ~ dpois(exp(a + b * i)) }; a ~ dnorm(0, 1); b ~ dnorm(0, 1) }"
DATA = {"y": [1, 3, 6]}
RUN = {"warmup": 150, "thin": 2, "seed": 3, **QUIET}


@pytest.fixture(scope="module")
def model():
    return jg.Model(CODE, DATA)


def assert_same(fit, other):
    for group in ("posterior", "sample_stats"):
        assert fit[group].equals(other[group])
        assert {n: x.dtype for n, x in fit[group].items()} == {n: x.dtype for n, x in other[group].items()}


def test_extending_gives_the_draws_of_one_longer_run(model, tmp_path):
    run = RUN | {"inits": {"a": 0.5}}
    short, whole = model.sample(30, **run), model.sample(100, **run)
    longer = model.extend(short, 20, **QUIET)
    assert_same(model.extend(short, 70, **QUIET), whole)
    jg.save(longer, tmp_path / "fit.nc")
    last = jg.Model(CODE, DATA).extend(jg.load(tmp_path / "fit.nc"), 50, **QUIET)
    assert_same(last, whole)
    assert last.attrs == whole.attrs


def test_extending_refuses_another_model_and_a_cut_fit(model):
    fit = model.sample(10, **RUN)
    with pytest.raises(jg.ModelError, match="another model or other data"):
        model.with_data({"y": [1, 3, 7]}).extend(fit)
    with pytest.raises(jg.ModelError, match="lost some chains"):
        model.extend(fit.sel(chain=[1, 2]))
    with pytest.raises(jg.ModelError, match="expected a fit"):
        model.extend({})


def test_until_ess_says_what_stopped_it(model):
    fit = model.sample(50, until_ess=1500, **RUN)
    assert fit.attrs["stopped"] == "ess_reached"
    assert fit.attrs["draws"] == fit["posterior"].sizes["draw"] > 50
    assert jg.summary(fit)["ess_bulk"].min() > 1490
    with pytest.warns(jg.ConvergenceWarning, match="cap, with 80 draws"):
        assert model.sample(50, until_ess=1e6, max_draws=80, **RUN).attrs["stopped"] == "cap_reached"


@pytest.mark.parametrize("phase", ["warm-up", "sampling"])
def test_ctrl_c_keeps_the_draws_and_the_run_goes_on(model, monkeypatch, phase):
    pending = [signal.SIGINT]

    def show(self, label, done, total):
        if pending and label == phase and done > 151 * (phase == "sampling"):
            signal.raise_signal(pending.pop())

    with monkeypatch.context() as patch:
        patch.setattr(Bar, "show", show)
        patch.setattr("jaxgibbs.engine.run.STEP_SECONDS", 1e-9)
        with pytest.warns(jg.ModelWarning, match="interrupted"):
            fit = model.sample(100, **RUN | {"check_convergence": phase == "warm-up"})
    kept = fit["posterior"].sizes["draw"]
    assert fit.attrs["stopped"] == "interrupted"
    assert 0 < kept < 100 if phase == "sampling" else kept == 0
    assert_same(model.extend(fit, 100 - kept, **QUIET), model.sample(100, **RUN))


def test_a_killed_run_resumes_to_the_same_draws_without_a_seed(model, tmp_path):
    path, run = tmp_path / "run.checkpoint", {"draws": 200, "warmup": 150, **QUIET}
    child = f"""
import os, signal, jaxgibbs as jg
from jaxgibbs.engine import checkpoint
from jaxgibbs.engine import run

def save(self, store, first, stop, force, settle, calls=[], save=checkpoint.Checkpoint.save):
    save(self, store, first, stop, force=True, settle=settle)
    calls.append(first)
    if len(calls) == 200:
        os.kill(os.getpid(), signal.SIGKILL)

run.STEP_SECONDS, checkpoint.Checkpoint.save = 1e-9, save
jg.Model({CODE!r}, {DATA!r}).sample(checkpoint={str(path)!r}, **{run!r})
"""
    assert subprocess.run([sys.executable, "-c", child], check=False).returncode == -signal.SIGKILL
    before = path.read_bytes()
    with pytest.raises(jg.ModelError, match="other data"):
        model.with_data({"y": [1, 3, 7]}).sample(checkpoint=path, **run)
    assert path.read_bytes() == before
    with pytest.MonkeyPatch.context() as patch:
        reached = []
        patch.setattr(Bar, "show", lambda self, label, done, total: reached.append(done))
        resumed = model.sample(checkpoint=path, **run)
    assert min(reached) > 200  # it did not start again
    assert_same(resumed, model.sample(seed=resumed.attrs["seed"], **run))
    assert np.isfinite(resumed["posterior"]["a"]).all()
