"""The sweep as pure functions, for the user's own `jit`, `scan` and `vmap`. They follow the caller's precision."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgibbs.compiled.density import leaf_values
from jaxgibbs.compiled.model import Compiled, building
from jaxgibbs.compiler.layout import fill
from jaxgibbs.engine.settings import Settings
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.initialize.inits import given_values
from jaxgibbs.numerics.random_stream import RandomStream

_STARTS = 64


class KernelState(NamedTuple):
    """One chain between two sweeps."""

    values: dict[str, jax.Array]  # whole arrays: data in observed cells, NaN in those that the sweep does not hold
    tuning: dict[str, Any]
    sweeps: jax.Array
    fault: jax.Array  # 0, or the number in the plan of an update that met an invalid state and stopped the chain


def _noise(key: jax.Array) -> RandomStream:
    return RandomStream.from_words(jax.random.bits(key, (2,), np.uint32))


def _on_device(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(np.array(x, jax.dtypes.canonicalize_dtype(x.dtype))), tree)


def _jitted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under the JAX settings that a sweep assumes. Without `jit`, each call would compile the sweep's loops anew."""

    @functools.wraps(function)
    def scoped(*arguments: Any, **keywords: Any) -> Any:
        with (
            jax.default_matmul_precision("highest"),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            return function(*arguments, **keywords)

    return jax.jit(scoped)


class Kernel:
    """A model's sampler as the pure functions `init`, `step` and `monitor`.

    Each chain adapts on its own during its first `warmup` steps, and is a fixed Markov kernel afterwards.
    """

    def __init__(self, compiled: Compiled, warmup: int, inits: Any, monitor: list[str]) -> None:
        joint, self.warmup = compiled.joint, Settings(1, warmup, 1, 1, 0).warmup
        self._latents, self._sweep = joint.latents, compiled.monitoring(monitor)
        with building():
            self._arrays = {
                array: fill(array, [(p.leaf, p.cells) for p in joint.latents if p.statement.array is array])
                for array in dict.fromkeys(latent.statement.array for latent in joint.latents)
            }
        count = int(np.clip(2_000_000 // max(self._sweep.work, 1), 4, _STARTS))
        given = [given_values(joint, compiled.arranger.inits(inits, 1)[0])] * count
        self._starts, failures = self._sweep.start(np.arange(1), count, 0, given)
        if failures:
            raise failures[0]
        self.init, self.step, self.monitor = _jitted(self._init), _jitted(self._step), _jitted(self._monitor)

    def _outer(self, inner: dict[str, Any], sweeps: Any) -> KernelState:
        ev = Evaluator.traced(self._sweep.values(inner))
        values = {array.name: ev(node).reshape(array.shape) for array, node in self._arrays.items()}
        return KernelState(values, inner["tuning"], sweeps, inner["fault"])

    def _inner(self, state: KernelState) -> dict[str, Any]:
        values = self._sweep.keyed(leaf_values(self._latents, state.values))
        return {"values": values, "tuning": state.tuning, "fault": state.fault}

    def _init(self, key: jax.Array) -> KernelState:
        """One of a pool of valid, dispersed starts, which were found on the host."""
        chosen = jax.random.randint(key, (), 0, self._starts["fault"].shape[1])
        inner = _on_device(jax.tree.map(lambda x: x[0, 0], self._starts))
        inner["values"] = {name: x[0, chosen] for name, x in _on_device(self._starts["values"]).items()}
        return self._outer(inner, jnp.zeros((), np.int32))

    def _step(self, key: jax.Array, state: KernelState) -> KernelState:
        """One sweep."""
        sweep, done = self._sweep, state.sweeps + 1
        inner = sweep.sweep(
            self._inner(state), _on_device(sweep.shared), _noise(key), state.sweeps, np.int32(self.warmup)
        )
        if ends := sweep.windows(self.warmup):

            def retuned(carry: tuple[Any, Any]) -> tuple[Any, Any]:
                alone = {"tuning": jax.tree.map(lambda x: x[None, None], carry[1])}
                return False, jax.tree.map(lambda x: x[0, 0], sweep.retune(jnp, alone, done, self.warmup)["tuning"])

            # Under vmap a cond would run at every step, and a loop only when some chain needs it.
            due = jnp.any(done == np.array(ends, np.int32))
            inner["tuning"] = lax.while_loop(lambda carry: carry[0], retuned, (due, inner["tuning"]))[1]
        return self._outer(inner, done)

    def _monitor(self, key: jax.Array, state: KernelState) -> dict[str, jax.Array]:
        """The monitored variables of a state, derived and simulated ones included."""
        report = self._sweep.report(self._inner(state), _on_device(self._sweep.shared), _noise(key))
        return {name.removeprefix("posterior/"): x for name, x in report.items() if name.startswith("posterior/")}
