"""The folder of compiled programs that later processes reuse.

JAX's own store writes in place, keeps a damaged entry for ever and warns about it on every run. This one stands in for
it while one of our programs compiles, so the user's JAX configuration never changes.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

MOST_BYTES = 512 * 2**20
_SUFFIX = ".jaxgibbs"  # only files named so are ever deleted
_DIGEST = hashlib.sha256().digest_size

_lock = threading.Lock()
_users = 0


class Folder:
    """Checksummed entries, of which the least recently used go first. No operation raises."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def get(self, key: str) -> bytes | None:
        entry = self._path / (key + _SUFFIX)
        try:
            stored = entry.read_bytes()
        except OSError:
            return None
        if _checksum(key, stored[_DIGEST:]) != stored[:_DIGEST]:
            return None
        with contextlib.suppress(OSError):
            os.utime(entry)
        return stored[_DIGEST:]

    def put(self, key: str, value: bytes) -> None:
        with contextlib.suppress(OSError):
            handle, partial = tempfile.mkstemp(_SUFFIX, "partial-", self._path)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(_checksum(key, value) + value)
                os.replace(partial, self._path / (key + _SUFFIX))
            finally:
                Path(partial).unlink(missing_ok=True)
            self._trim()

    def _trim(self) -> None:
        entries = []
        for entry in self._path.glob("*" + _SUFFIX):
            with contextlib.suppress(OSError):  # another process may be trimming too
                status = entry.stat()
                entries.append((status.st_mtime_ns, status.st_size, entry))
        total = 0
        for _, size, entry in sorted(entries, reverse=True):
            total += size
            if total > MOST_BYTES:
                entry.unlink(missing_ok=True)


def _checksum(key: str, value: bytes) -> bytes:
    return hashlib.sha256(key.encode() + value).digest()


def folder() -> Path | None:
    """The cache folder, created if need be; None if it is turned off or cannot be used."""
    chosen = os.environ.get("JAXGIBBS_CACHE_DIR")
    if chosen == "":
        return None
    try:
        home = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
        path = (Path(chosen) if chosen else Path(home, "jaxgibbs")).expanduser()
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not chosen and sys.platform != "win32":
            # The entries are machine code, so nobody else may write them.
            status = path.stat()
            if status.st_uid != os.getuid():
                return None
            if status.st_mode & 0o077:
                path.chmod(0o700)
    except (OSError, RuntimeError):
        return None
    return path


@contextlib.contextmanager
def persistent() -> Iterator[None]:
    """Compilations in this scope, however short, go through the user's JAX cache or else through ours."""
    with contextlib.ExitStack() as stack:
        # These are private to JAX. Should they move, programs still compile, only uncached.
        with contextlib.suppress(ImportError, AttributeError, TypeError):
            from jax._src import compilation_cache, config

            stack.enter_context(config.persistent_cache_min_compile_time_secs(0))
            if not jax.config.jax_compilation_cache_dir and (path := folder()):  # type: ignore[attr-defined]
                stack.enter_context(_standing_in(compilation_cache, Folder(path)))
        yield


@contextlib.contextmanager
def _standing_in(module: Any, store: Folder) -> Iterator[None]:
    global _users
    with _lock:
        if module._cache is None:
            module._cache = store
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users and isinstance(module._cache, Folder):
                module._cache = None
