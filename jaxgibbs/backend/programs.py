"""Compiled programs that are kept for reuse, in memory and in the cache folder.

A program is stored under the digest of its lowered text. The fingerprint of the function that it was traced from leads
to that digest, which spares a later process the tracing. Both include all else that the machine code depends on.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import platform
import sys
import threading
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import scipy
from jax.experimental import serialize_executable
from jaxlib import xla_client

from jaxgibbs.backend import cache
from jaxgibbs.backend.fingerprint import fingerprint
from jaxgibbs.backend.memo import Memo
from jaxgibbs.backend.target import Target

_MOST_KEPT = 32
_VARIABLES = ("JAXGIBBS_", "XLA_", "LIBTPU_")  # how the names of those begin that a trace or the compiler may read


@dataclass(frozen=True)
class Program:
    """An executable. With a witness, it returns a pair of which only the first is wanted."""

    executable: Any
    has_witness: bool
    uses_lapack: bool

    def __call__(self, *arguments: Any) -> Any:
        results = self.executable(*arguments)
        return results[0] if self.has_witness else results


class _Recent(Memo):
    """The programs that this process has used last."""

    def __init__(self) -> None:
        self.programs: OrderedDict[str, Program] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str) -> Program | None:
        with self._lock:
            if key in self.programs:
                self.programs.move_to_end(key)
            return self.programs.get(key)

    def put(self, key: str, program: Program) -> None:
        with self._lock:
            self.programs[key] = program
            if len(self.programs) > _MOST_KEPT:
                self.programs.popitem(last=False)


recent = _Recent()


class Store:
    """The programs for some target, options and arguments, under JAX's present settings. No key finds nothing."""

    def __init__(self, target: Target, options: dict[str, Any], examples: object) -> None:
        self._client, self._types = target.devices[0].client, jax.tree.map(_type_of, examples)
        settings = sorted(jax.config.values.items())
        self._target = _digest(_target(target), options, settings, _variables(), jax.tree.leaves(self._types))
        # A user's own cache takes the place of ours. Hosts must all compile or none, as they may share the work.
        own = jax.config.jax_compilation_cache_dir or jax.process_count() > 1  # type: ignore[attr-defined]
        path = None if own else cache.folder()
        self._folder = cache.Folder(path) if path else None

    def structure(self, traced: object) -> str | None:
        """The key of what tracing would give: `traced` holds the function and whatever lowers it."""
        found = fingerprint((traced, self._types)) if self._folder else None
        return found and _digest(found, self._target, source_digest())

    def linked(self, structure: str | None) -> str | None:
        """The key of the program that such a function was last traced to. It can then be loaded with no import."""
        if not (stored := structure and self._folder and self._folder.get(structure)):
            return None
        key, uses_lapack = pickle.loads(stored)
        if uses_lapack:
            _find_lapack()
        return key

    def link(self, structure: str | None, key: str | None) -> None:
        if structure and key and self._folder and (program := self.get(key)):
            self._folder.touch(key)
            self._folder.put(structure, pickle.dumps((key, program.uses_lapack)))

    def key(self, lowered: Any, text: str) -> str | None:
        # The text leaves out which Python functions are called back, and the values of arrays that a function closes
        # over if JAX passes them as hidden arguments.
        if "callback" in text or "jax.const" in text:
            return None
        trees = fingerprint((lowered.in_tree, lowered.out_tree))
        return trees and _digest(text, trees, self._target)

    def put(self, key: str | None, program: Program) -> None:
        if key is None:
            return
        recent.put(key, program)
        with contextlib.suppress(
            ValueError, AttributeError, pickle.PicklingError, jax.errors.JaxRuntimeError
        ):  # not all can be
            if self._folder:
                used = [device.id for device in program.executable.runtime_executable().local_devices()]
                serialized = serialize_executable.serialize(program.executable)
                self._folder.put(key, pickle.dumps((serialized, used, program.has_witness, program.uses_lapack)))

    def get(self, key: str | None) -> Program | None:
        return (recent.get(key) or self._load(key)) if key else None

    def _load(self, key: str) -> Program | None:
        if not (stored := self._folder and self._folder.get(key)):
            return None
        try:
            (code, given, made), used, has_witness, uses_lapack = pickle.loads(stored)
            by_id = {device.id: device for device in self._client.devices()}
            devices = [by_id[k] for k in used]
            executable = serialize_executable.deserialize_and_load(code, given, made, self._client, devices)
        except (ImportError, AttributeError, jax.errors.JaxRuntimeError):  # such as a class that has since moved
            return None
        program = Program(executable, has_witness, uses_lapack)
        recent.put(key, program)
        return program


@functools.cache
def _find_lapack() -> None:
    """JAX imports the library's routines from SciPy only when it lowers a call of one."""
    jax.jit(jax.lax.linalg.cholesky).lower(np.eye(2))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _type_of(example: Any) -> str:
    return repr((jax.typeof(example), getattr(example, "sharding", None), getattr(example, "committed", None)))


def _variables() -> list[tuple[str, str]]:
    return sorted(pair for pair in os.environ.items() if pair[0].startswith(_VARIABLES) and pair[0] != cache.VARIABLE)


def _target(target: Target) -> list[object]:
    """The software and the hardware. A folder may be shared by machines with different processors."""
    devices = list(target.devices)
    found: list[object] = [target.platform, sys.version, *(module.__version__ for module in (jax, jaxlib, np, scipy))]
    found += [platform.machine(), np.show_config("dicts").get("SIMD Extensions"), devices[0].client.platform_version]
    found += [(own.platform, own.device_kind, own.id, getattr(own, "compute_capability", None)) for own in devices]
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # not every back end describes itself
        found.append(xla_client.get_topology_for_devices(devices).fingerprint())
    return found


@functools.cache
def source_digest() -> str:
    """Of the package's files, which covers the modules that are imported only while a function is traced."""
    digest = hashlib.sha256()
    for folder, _, names in sorted(os.walk(Path(__file__).parent.parent)):
        for name in sorted(name for name in names if name.endswith(".py")):
            digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()
