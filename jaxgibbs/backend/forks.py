"""Finds out whether this process is a fork of one that had started JAX, whose threads a fork does not copy."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from jaxgibbs.errors import ForkError

_NO_EXEC = 0x40  # Linux's flag on a process that was forked and has run no new program since


def _has_started() -> bool:
    """JAX has no public way to ask that does not start it."""
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


def _lacks_threads() -> bool:
    """Whether this is a fork without XLA's threads. It tells of a fork that came before this module was imported."""
    try:
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
        names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    except (OSError, ValueError, IndexError):
        return False
    return bool(flags & _NO_EXEC) and not any("XLA" in name for name in names)


_is_broken = _has_started() and _lacks_threads()


def _after_fork() -> None:
    global _is_broken
    _is_broken = _has_started()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def refuse_fork() -> None:
    """Raises where JAX would wait for ever."""
    if _is_broken:
        remedy = (
            'Start the workers with multiprocessing.get_context("spawn"), or before the first fit. Threads also work, '
            "and sample_batch fits many data sets on all cores."
        )
        raise ForkError("this process was forked from one that had used JAX, which cannot run in it", None, remedy)
