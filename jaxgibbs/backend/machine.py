"""The cores and the memory that this process may use."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from jaxgibbs.errors import ModelError

_CGROUPS = Path("/sys/fs/cgroup")


def cores() -> int:
    """How many threads to compute on: `JAXGIBBS_THREADS`, or else the cores that this process may run on."""
    chosen = os.environ.get("JAXGIBBS_THREADS", "").strip()
    if chosen:
        if not chosen.isdecimal() or int(chosen) < 1:
            raise ModelError(f"JAXGIBBS_THREADS must be a whole number of at least 1, not {chosen!r}")
        return int(chosen)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_memory() -> float:
    """The bytes that this process can still take; infinite where the system does not say."""
    return max(0, min([math.inf, *_system_memory(), *_cgroup_memory(), *_address_space()]))


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def _fields(path: Path) -> dict[str, int]:
    """The lines "name number ..." of a kernel file."""
    try:
        rows = [line.split() for line in path.read_text().splitlines()]
    except OSError:
        return {}
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _system_memory() -> Iterator[int]:
    if available := _fields(Path("/proc/meminfo")).get("MemAvailable"):
        yield available * 1024
    else:
        with contextlib.suppress(AttributeError, ValueError, OSError):
            yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _cgroup_memory() -> Iterator[int]:
    """Containers and Slurm set their limit on the process's control group or on one above it."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, limit, used = _CGROUPS, "memory.max", "anon"
        elif "memory" in controllers.split(","):
            root, limit, used = _CGROUPS / "memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        inner = Path(group.lstrip("/"))
        for folder in (root / part for part in (inner, *inner.parents)):
            with contextlib.suppress(OSError, ValueError):
                yield int((folder / limit).read_text()) - _fields(folder / "memory.stat").get(used, 0)


def _address_space() -> Iterator[int]:
    if sys.platform != "win32":
        import resource

        for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
            limit = resource.getrlimit(kind)[0]
            if limit != resource.RLIM_INFINITY:
                yield limit - 1024 * _fields(Path("/proc/self/status")).get(used, 0)
