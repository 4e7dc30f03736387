"""No error of JAX's leaves a step of `Chains` as it is."""

import jax
import pytest

import jaxgibbs as jg
from jaxgibbs.engine.block import Block


@pytest.mark.parametrize("step", ["adapt", "update", "sample"])
def test_a_failure_of_jax_is_explained_and_the_chains_go_on(step, monkeypatch):
    def fail(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    run = jg.Model("model { y ~ dnorm(a, 1)  a ~ dnorm(0, 1) }", {"y": 1}).chains(2, seed=1, progress=False)
    run.adapt(5)
    with monkeypatch.context() as patch, pytest.raises(jg.ModelError, match="memory"):
        patch.setattr(Block, "advance", fail)
        getattr(run, step)(5)
    run.update(3)
    assert run.sweeps == (13 if step == "adapt" else 8)  # adaptation that was asked for is finished first
