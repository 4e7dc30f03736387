"""Keeps the processes of a `jax.distributed` run in step. With one process, nothing here communicates."""

from __future__ import annotations

import hashlib
import secrets

import jax
import numpy as np

from jaxgibbs.backend.target import devices


def several() -> bool:
    return jax.process_count() > 1 and len({device.process_index for device in devices()}) > 1


def is_first() -> bool:
    return not several() or jax.process_index() == 0


def largest(*values: float) -> tuple[float, ...]:
    """The largest of each value over the processes."""
    return tuple(_gather(np.array(values, np.float32)).max(0).tolist()) if several() else values


def agree(facts: object) -> bool:
    """Whether every process has the same facts, as told by their `repr`."""
    if not several():
        return True
    digests = _gather(np.frombuffer(hashlib.sha256(repr(facts).encode()).digest(), np.uint32))
    return bool((digests == digests[0]).all())


def fresh_seed() -> int:
    """A new seed that is the same in every process and fits an int64."""
    words = np.array([secrets.randbits(31), secrets.randbits(32)], np.uint32)
    high, low = (_gather(words)[0] if several() else words).tolist()
    return high << 32 | low


def _gather(array: np.ndarray) -> np.ndarray:
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.process_allgather(array))
