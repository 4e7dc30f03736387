"""Several devices, in one process or in two, give the draws of one device."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
from engine_fakes import NEVER, Chain, settings

from jaxgibbs.engine.run import run

BATCH = {"centres": [0.0, 1.0, 2.0, 3.0, 4.0], "breaks": [NEVER, 7, NEVER, NEVER, NEVER]}

WORKER = f"""
import os, sys
import jax, numpy as np

folder, process, address = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_num_cpu_devices", 2 if address else 4)
if address:
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )

from engine_fakes import Chain, settings
from jaxgibbs.engine.executable import memo
from jaxgibbs.engine.run import fresh_seed, run
from jaxgibbs.errors import ModelError

found = {{"seed": fresh_seed()}}
for lanes in ("loop", "vmap"):
    os.environ["JAXGIBBS_LANES"] = lanes
    sampler = Chain(**{BATCH})
    chosen = settings(batch=True, draws=300, checkpoint=f"{{folder}}/{{lanes}}")
    found[lanes] = run(sampler, chosen).arrays["posterior/x"]
    found["resumed_" + lanes] = run(sampler, chosen).arrays["posterior/x"]
    assert [len(p.geometry.devices) for p in memo(sampler).values() if hasattr(p, "geometry")] == [4]
try:
    run(sampler, settings(batch=True, seed=process))
except ModelError as error:
    found["refusal"] = str(error)
np.savez(f"{{folder}}/{{process}}.npz", **found)
"""


def launch(folder, processes, address=""):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    with contextlib.ExitStack() as stack:
        workers = []
        for process in range(processes):
            command = [sys.executable, "-c", WORKER, folder, str(process), address]
            worker = subprocess.Popen(command, cwd=Path(__file__).parents[1], env=environment)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        assert [worker.wait(timeout=120) for worker in workers] == [0] * processes
    expected = run(Chain(**BATCH), settings(batch=True, draws=300)).arrays["posterior/x"]
    results = [dict(np.load(folder / f"{process}.npz")) for process in range(processes)]
    for found in results:
        for lanes in ("loop", "vmap"):
            np.testing.assert_allclose(found[lanes], expected, atol=1e-12)
            np.testing.assert_array_equal(found["resumed_" + lanes], found[lanes])
    return results


def test_four_devices(tmp_path):
    assert "refusal" not in launch(tmp_path, 1)[0]


def test_two_processes(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    first, second = launch(tmp_path, 2, f"127.0.0.1:{port}")
    assert first["seed"] == second["seed"]
    assert "differ in their model, data, settings" in str(first["refusal"]) == str(second["refusal"])
