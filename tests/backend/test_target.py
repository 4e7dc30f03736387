"""Which device computes. CPUs under the name of a GPU stand in for one, and run its forms."""

import jax
import numpy as np
import pytest
from engine_fakes import Chain, settings

from jaxgibbs.backend import target
from jaxgibbs.backend.compile import compiled
from jaxgibbs.backend.programs import Store
from jaxgibbs.backend.target import Load, Target, find, suited, using
from jaxgibbs.engine import checkpoint, geometry
from jaxgibbs.engine import run as engine
from jaxgibbs.errors import ModelError

SMALL, WIDE, LONG = Load(4, 2000, 100), Load(100_000, 2000, 100), Load(4, 10**7, 100)
MANY_SCALARS = Load(10_000, 5000, 5000)


class Pooling(Chain):
    def retune(self, xp, state, number, warmup):
        pooled = state["tuning"]["pooled"] + number * state["x"][..., 0].mean(1, keepdims=True)
        return state | {"tuning": state["tuning"] | {"pooled": pooled}}


BATCH = Pooling(np.arange(70.0))


@pytest.mark.parametrize(
    ("device", "words"),
    [
        ("tpu", r"finds no tpu here.*jaxgibbs\[tpu\]"),
        ("cpu:999", "finds only cpu:0"),
        ("cpu:0,0", "different devices"),
        *((wrong, "device cannot be") for wrong in ("graphics", "", "cpu:-1", 0, [], ["cpu"])),
    ],
)
def test_an_absent_or_misspelt_device_is_refused(device, words):
    with pytest.raises(ModelError, match=f"(?s){words}"):
        find(device)


def test_only_work_that_fills_an_accelerator_goes_to_it(stand_in_gpu):
    chosen = [suited([load]).platform for load in (SMALL, MANY_SCALARS, WIDE, LONG)]
    assert chosen == ["cpu", "cpu", "gpu", "gpu"]
    assert suited([SMALL], earlier="gpu") == stand_in_gpu
    assert suited([SMALL], earlier="tpu").platform == "cpu"
    with using("gpu"):
        assert suited([SMALL], earlier="cpu") == stand_in_gpu
    with jax.default_device(jax.devices("cpu")[0]):
        assert suited([WIDE]).platform == "cpu"


def test_the_target_is_part_of_the_key_that_spares_tracing():
    def key(platform):
        return Store(Target(platform, (jax.devices("cpu")[0],)), {}, ()).structure(target.for_cpu)

    assert key("cpu") and key("cpu") == key("cpu") != key("gpu")


def test_neither_jax_nor_the_cache_gives_one_target_the_program_of_another():
    def function(x):
        return x + target.for_cpu()

    traced, found = jax.jit(function), []
    for platform in ("cpu", "gpu"):
        with using(Target(platform, (jax.devices("cpu")[0],))):
            found.append([int(traced(0)), int(compiled(function, np.int32(0))(np.int32(0)))])
    assert found == [[1, 1], [0, 0]]


def test_another_thread_gets_the_target(stand_in_gpu):
    seen = []
    with using("cpu"):
        compiled(lambda x: 3 * x - 17, np.zeros(7), while_compiling=lambda: seen.append(target.current().platform))
    assert seen == ["cpu"]


@pytest.mark.parametrize("summary_only", [False, True])
@pytest.mark.parametrize("order", [("cpu", "gpu"), ("gpu", "cpu")])
def test_a_batch_resumes_on_another_kind_of_device(stand_in_gpu, order, summary_only, tmp_path, monkeypatch):
    """The two cut the batch into different blocks, and the first run ends in the middle of one."""
    sizes = {"_MANY_LANES": 0, "_MUCH_WORK": 0, "_SIMD_SLOTS": 32, "_RESIDENT_LANES": 75, "_SCRATCH_SHARE": 1e-3}
    for name, value in sizes.items():
        monkeypatch.setattr(geometry, name, value)
    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    monkeypatch.setattr(checkpoint, "_PATIENCE", 0)
    chosen = {"batch": True, "summary_only": summary_only}
    with using("cpu"):
        expected = engine.run(BATCH, settings(**chosen))
    chosen, step, begun = settings(**chosen, checkpoint=tmp_path / "run"), engine._Run._step, []

    def crashing(run, store, block, at):
        begun.extend([at] * (at == 0))
        if len(begun) == 2 and at >= chosen.warmup:
            raise InterruptedError
        return step(run, store, block, at)

    with using(order[0]), monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(engine._Run, "_step", crashing)
        engine.run(BATCH, chosen)
    assert checkpoint.stored_header(chosen.checkpoint)
    with using(order[1]):
        found = engine.run(BATCH, chosen)
    assert not found.notices and not found.failures
    # R-hat is left out, as rounding decides which of the two middle draws is nearer to their median.
    results = [[*own.arrays.values(), *(x["mean"] for x in own.summary.values())] for own in (found, expected)]
    for x, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(x, wanted, rtol=1e-8, atol=1e-10)
