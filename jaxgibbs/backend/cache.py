"""The folder of compiled programs that later processes reuse.

JAX's own store writes in place, keeps a damaged entry for ever, and is only reached once a program has been lowered.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
from pathlib import Path

VARIABLE = "JAXGIBBS_CACHE_DIR"
MOST_BYTES = 512 * 2**20
MOST_ENTRIES = 2_000  # each write looks at them all, and each data set adds a small one
_SUFFIX = ".jaxgibbs"  # only files named so are ever deleted
_DIGEST = hashlib.sha256().digest_size


class Folder:
    """Checksummed entries, of which the least recently used go first. No operation raises."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def get(self, key: str) -> bytes | None:
        entry = self._path / (key + _SUFFIX)
        try:
            with open(entry, "rb", opener=_without_detours) as file:
                stored = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
        except OSError:
            return None
        if _checksum(key, stored[_DIGEST:]) != stored[:_DIGEST]:
            return None
        self.touch(key)
        return stored[_DIGEST:]

    def touch(self, key: str) -> None:
        """Counts as a use."""
        with contextlib.suppress(OSError):
            os.utime(self._path / (key + _SUFFIX))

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
        for count, (_, size, entry) in enumerate(sorted(entries, reverse=True), 1):
            total += size
            if total > MOST_BYTES or count > MOST_ENTRIES:
                entry.unlink(missing_ok=True)


def _without_detours(path: str, flags: int) -> int:
    """Follows no link, and waits for no pipe."""
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0))


def _is_trusted(status: os.stat_result) -> bool:
    """Loading an entry runs its code, so nobody but this user or the administrator may be able to write it."""
    if sys.platform == "win32":
        return True
    return stat.S_ISREG(status.st_mode) and status.st_uid in (os.getuid(), 0) and not status.st_mode & 0o022


def _checksum(key: str, value: bytes) -> bytes:
    return hashlib.sha256(key.encode() + value).digest()


def folder() -> Path | None:
    """The cache folder, created if need be; None if it is turned off or cannot be used."""
    chosen = os.environ.get(VARIABLE)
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
