"""A run's journal on disk, from which the same call resumes after a crash.

The file is a magic line and then records, each `length, JSON, arrays, CRC-32`. The first record identifies the run; the
others are appended, and one that is torn counts as never written. Whenever the file has doubled it is replaced by one
without superseded states, so both its size and the cost of writing it are linear in the draws.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import struct
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxgibbs.engine import hosts
from jaxgibbs.engine.snapshot import difference
from jaxgibbs.engine.store import UNSTARTED, Record, Store
from jaxgibbs.errors import ModelError
from jaxgibbs.io.atomic import atomic, check_writable, unwritable

INTERVAL = 2.0  # least seconds between two saves within a block
_PATIENCE = 20  # times the duration of a save until the next, so that a slow disk gets fewer
_MAGIC = b"jaxgibbs checkpoint\n"
_WORD = struct.Struct("<I")
_LEAST_REWRITE = 2**24
_ELSEWHERE = "It is left as it was. Choose another path, or delete it to start afresh."


def stored_seed(path: str | os.PathLike[str]) -> int | None:
    """The seed of the run in a checkpoint, or None if there is none at this path."""
    header = None
    with contextlib.suppress(OSError, TypeError, ValueError):  # the run itself says what is wrong with the path
        if (found := Path(path).expanduser()).is_file():
            with found.open("rb") as file:
                header = _header(file)
    return None if header is None else header.get("seed")


class Checkpoint(contextlib.AbstractContextManager):
    """Opening it restores the store. Of several processes all read it and the first writes it."""

    def __init__(self, path: Path, identity: dict[str, Any], store: Store, block: int) -> None:
        self._path, self._identity, self._store, self._block = Path(os.path.realpath(path)), identity, store, block
        self._file: IO[bytes] | None = None
        self._writes = hosts.is_first()
        try:
            with self._reporting():
                self._open()
        except BaseException:
            self._close()
            raise
        self._saved = store.sweeps.copy()
        self._next_save = time.monotonic() + INTERVAL

    def save(self, first: int, stop: int, force: bool) -> None:
        """Appends what a block has added, if that is due or forced."""
        began, store = time.monotonic(), self._store
        due = began >= self._next_save
        if not self._writes or not (due or force) or self._saved[first] == store.sweeps[first]:
            return
        assert self._file is not None
        with self._reporting():
            _write(self._file, store.record(first, stop, int(self._saved[first])))
            self._file.flush()
            if due or stop == len(store.sweeps):
                os.fsync(self._file.fileno())
                self._next_save = began + max(INTERVAL, _PATIENCE * (time.monotonic() - began))
            self._saved[first:stop] = store.sweeps[first]
            if self._file.tell() > max(_LEAST_REWRITE, 2 * self._base_size):
                self._replace(self._live_records())

    def __exit__(self, kind: object, *details: object) -> None:
        self._close()
        if kind is not None and self._writes and (self._saved == UNSTARTED).all():
            # It holds no work, and would only refuse the call that corrects the fault.
            with contextlib.suppress(OSError):
                self._path.unlink()

    def _close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # what a full disk refused is reported already
                self._file.close()

    def _open(self) -> None:
        check_writable(self._path)
        if not self._path.exists() or not self._path.stat().st_size:
            if self._writes:
                self._replace([])
            return
        self._file = self._path.open("r+b" if self._writes else "rb")
        header = _header(self._file)
        if header is None:
            raise ModelError(f"{self._path} is not a jaxgibbs checkpoint, or is damaged", remedy=_ELSEWHERE)
        if how := difference(header, self._identity):
            raise ModelError(f"the checkpoint {self._path} was written {how}", remedy=_ELSEWHERE)
        if self._writes:
            self._lock(self._file)
        self._base_size = self._file.tell()
        while (record := _read(self._file)) is not None:
            self._store.restore(record)
            self._base_size = self._file.tell()
        if self._writes:
            self._file.seek(self._base_size)
            self._file.truncate()

    def _live_records(self) -> Iterator[Record]:
        for first, stop in self._store.blocks(self._block):
            if self._store.sweeps[first] != UNSTARTED:
                yield self._store.record(first, stop, 0)

    def _replace(self, records: Iterable[Record]) -> None:
        with atomic(self._path) as partial, partial.open("wb") as file:
            file.write(_MAGIC)
            _write(file, (self._identity, {}))
            for record in records:
                _write(file, record)
            self._close()  # Windows cannot replace an open file
        self._file = self._path.open("r+b")
        self._lock(self._file)
        self._base_size = self._file.seek(0, os.SEEK_END)

    def _lock(self, file: IO[bytes]) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                remedy = "Wait for it to end, or choose another path."
                raise ModelError(f"another run is writing the checkpoint {self._path}", remedy=remedy) from None
            except OSError:
                return  # some cluster file systems have no locks

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise unwritable(self._path, error) from error


def _write(file: IO[bytes], record: Record) -> None:
    facts, arrays = record
    text = json.dumps([facts, [(name, array.dtype.str, array.shape) for name, array in arrays.items()]]).encode()
    file.write(_WORD.pack(len(text)) + text)
    checksum = zlib.crc32(text)
    for array in arrays.values():
        for piece in _pieces(array):
            checksum = zlib.crc32(piece, checksum)
            file.write(piece)
    file.write(_WORD.pack(checksum))


def _pieces(array: np.ndarray) -> Iterator[memoryview]:
    """The array's bytes in order, without a copy of the whole."""
    if array.nbytes > 2**20 and not array.flags.c_contiguous and array.ndim > 1:
        for part in array:
            yield from _pieces(part)
    else:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _header(file: IO[bytes]) -> dict[str, Any] | None:
    record = _read(file) if file.read(len(_MAGIC)) == _MAGIC else None
    return None if record is None else record[0]


def _read(file: IO[bytes]) -> Record | None:
    """The next record, or None if it is missing, torn or damaged. Its arrays map the file, and take no memory."""
    size = os.fstat(file.fileno()).st_size
    try:
        (length,) = _WORD.unpack(file.read(_WORD.size))
        text = file.read(min(length, size))
        facts, listing = json.loads(text)
        checksum, arrays = zlib.crc32(text), {}
        for name, code, shape in listing:
            dtype, at = np.dtype(code), file.tell()
            end = at + dtype.itemsize * math.prod(shape)
            if dtype.kind not in "biuf" or not at <= end <= size:
                return None
            arrays[name] = np.memmap(file, dtype, "r", at, tuple(shape)) if end > at else np.empty(shape, dtype)
            checksum = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, checksum)
            file.seek(end)
        intact = file.read(_WORD.size) == _WORD.pack(checksum) and isinstance(facts, dict)
    except (struct.error, ValueError, TypeError):
        return None
    return (facts, arrays) if intact else None
