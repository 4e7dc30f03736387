"""`device=`, the choice that is made without it, and what a fit records."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import jaxgibbs as jg
from jaxgibbs.backend import target
from jaxgibbs.cli import main

CODE = "model { for (i in 1:3) { y[i] ~ dnorm(m, 1) }  m ~ dnorm(0, 1) }"
MODEL = jg.Model(CODE, {"y": [1.0, 2.0, 4.0]})
QUIET = {"progress": False, "check_convergence": False}
RUN = {"draws": 20, "warmup": 10, "seed": 1, **QUIET}

SEVERAL = f"""
import numpy as np, jax, jaxgibbs as jg
from jaxgibbs.engine.executable import memo

model = jg.Model({CODE!r}, {{"y": [1.0, 2.0, 4.0]}})
one = model.sample(**{RUN}, device=jax.devices()[2])
two = model.extend(one, 5, device="cpu:1,0", **{QUIET})
again = model.extend(one, 5, **{QUIET})
assert [fit.attrs["device"] for fit in (one, two, again)] == ["cpu:2", "cpu:1,0", "cpu:2"]
np.testing.assert_allclose(two["posterior"]["m"], again["posterior"]["m"], atol=1e-12)
built = [own for own in memo(model._compiled.monitoring(["m"])).values() if hasattr(own, "geometry")]
assert [[device.id for device in own.geometry.devices] for own in built] == [[2], [1, 0]]
"""


def test_some_of_several_devices():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}
    subprocess.run([sys.executable, "-c", SEVERAL], env=environment, check=True, timeout=120)


def test_a_small_fit_stays_on_the_cpu_unless_it_is_sent_to_the_gpu(stand_in_gpu):
    here, there = MODEL.sample(**RUN), MODEL.sample(**RUN, device="gpu")
    assert [fit.attrs["device"] for fit in (here, there)] == ["cpu", "gpu"]
    np.testing.assert_allclose(here["posterior"]["m"], there["posterior"]["m"], atol=1e-12)
    assert MODEL.extend(there, 5, **QUIET).attrs["device"] == "gpu"
    assert MODEL.extend(there, 5, **QUIET, device="cpu").attrs["device"] == "cpu"
    predicted = [MODEL.predict(here, seed=1, device=own)["posterior_predictive"]["y"] for own in (None, "gpu")]
    np.testing.assert_allclose(*predicted, atol=1e-12)
    chains = pickle.loads(pickle.dumps(MODEL.chains(seed=1, progress=False, device="gpu")))
    chains.adapt(10)
    assert chains.sample(5, check_convergence=False).attrs["device"] == "gpu"


def test_many_lanes_go_to_the_gpu_and_the_fit_can_be_extended_without_one(stand_in_gpu, monkeypatch):
    monkeypatch.setattr(target, "_LAUNCH", 20)
    assert MODEL.sample(**RUN).attrs["device"] == "cpu"
    fit = MODEL.sample(**RUN, chains=640)
    assert fit.attrs["device"] == "gpu"
    monkeypatch.undo()
    assert MODEL.extend(fit, 5, **QUIET).attrs["device"] == target.find("cpu").name


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        *((name, ()) for name in ("sample", "chains", "optimize", "simulate", "kfold")),
        *((name, (None,)) for name in ("sample_batch", "optimize_batch", "extend", "predict", "log_likelihood", "dic")),
        ("marginal_likelihood", (None,)),
        ("study", (None, 1)),
    ],
)
def test_whatever_computes_refuses_an_absent_device(method, arguments):
    with pytest.raises(jg.ModelError, match="finds only cpu:0"):
        getattr(MODEL, method)(*arguments, device="cpu:999")


@pytest.mark.parametrize("command", ["sample", "optimize"])
def test_so_does_the_command(command, tmp_path, capsys):
    (tmp_path / "model.bug").write_text(CODE)
    with pytest.raises(SystemExit) as ended:
        main([command, str(tmp_path / "model.bug"), "--set", "y=c(1,2,4)", "--device", "cpu:999"])
    assert ended.value.code and "finds only cpu:0" in capsys.readouterr().err
