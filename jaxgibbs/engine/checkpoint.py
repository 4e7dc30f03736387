"""A run's journal on disk, from which the same call resumes after a crash.

The first record identifies the run. The others are appended, and one that is torn counts as never written. Whenever the
file has doubled it is replaced by one without superseded states, so its size and its cost are linear in the draws.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from jaxgibbs.engine import format_1, hosts, journal
from jaxgibbs.engine.identity import difference
from jaxgibbs.engine.saved import FORMAT, Record
from jaxgibbs.engine.store import UNSTARTED, Progress, Store
from jaxgibbs.errors import ModelError
from jaxgibbs.io.atomic import atomic, check_writable, unwritable

INTERVAL = 2.0  # least seconds between two saves within a block
_PATIENCE = 20  # times the duration of a save until the next, so that a slow disk gets fewer
_LEAST_REWRITE = 2**24
_PROGRESS = ("stage", "choices")  # the entries of a header that change as a call goes on
_ELSEWHERE = "It is left as it was. Choose another path, or delete it to start afresh."


def stored_header(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The identity and settings of the run in a checkpoint. Empty if there is none at this path."""
    header = None
    with contextlib.suppress(OSError, TypeError, ValueError):  # the run itself says what is wrong with the path
        if (found := Path(path).expanduser()).is_file():
            with found.open("rb") as file:
                header = journal.header(file)
    return header or {}


class Checkpoint(contextlib.AbstractContextManager):
    """Opening it restores the stores, each given with its block size. Of several processes the first writes it."""

    def __init__(self, path: Path, identity: Mapping[str, Any], stores: Mapping[Store, int]) -> None:
        self._path, self._identity, self._stores = Path(os.path.realpath(path)), identity, stores
        self._file: IO[bytes] | None = None
        self._writes, self._has_work = hosts.is_first(), False
        self.format = FORMAT  # as it was found
        self.fault: ModelError | None = None  # why the latest save failed
        self._rewrite = False  # whether the next save must replace the file
        try:
            self._open()
        except BaseException as error:
            self._close()
            if isinstance(error, OSError):
                raise unwritable(self._path, error) from error
            raise
        self._saved = {store: store.sweeps.copy() for store in stores}
        self._next_save = time.monotonic() + INTERVAL

    def save(self, store: Store, first: int, stop: int, force: bool, settle: Callable[[], None]) -> None:
        """Adds what a block has added, if that is due or forced. A full disk sets `fault`, and the run goes on.

        `settle` brings the store up to date.
        """
        began, since = time.monotonic(), int(self._saved[store][first])
        due = began >= self._next_save
        if not self._writes or not (due or (force and (stop == len(store.sweeps) or not self.fault))):
            return
        settle()
        try:
            if not self._rewrite:
                self._append(store.progress(first, stop, since), sync=due or stop == len(store.sweeps))
                self._saved[store][first:stop] = store.sweeps[first]
            if self._rewrite:
                self._replace()
                self._saved = {own: own.sweeps.copy() for own in self._stores}
            self.fault = None
        except (OSError, ModelError) as error:
            self.fault = unwritable(self._path, error) if isinstance(error, OSError) else error
            self._rewrite = True
        if due:
            self._next_save = began + max(INTERVAL, _PATIENCE * (time.monotonic() - began))

    def __exit__(self, kind: object, *details: object) -> None:
        self._close()
        if kind is not None and self._writes and not self._has_work:
            # It would only refuse the call that corrects the fault.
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
                self._replace(empty=True)
            return
        self._file = self._path.open("r+b" if self._writes else "rb")
        header = journal.header(self._file)
        if header is None:
            raise ModelError(f"{self._path} is not a jaxgibbs checkpoint, or is damaged", remedy=_ELSEWHERE)
        self.format = header["version"]
        if self.format > FORMAT:
            problem = f"the checkpoint {self._path} has format {self.format}, and this jaxgibbs reads up to {FORMAT}"
            raise ModelError(problem, remedy="Upgrade jaxgibbs.")
        if how := difference(header, {k: x for k, x in self._identity.items() if k not in _PROGRESS}):
            raise self._refusal(how)
        if self._writes:
            self._lock(self._file)
        if header.get("stage", 0) < self._identity.get("stage", 0):  # it is replaced once this stage has progress
            self._has_work = self._rewrite = True
            return
        records = self._records(self._file)
        for progress in format_1.progress(header, records) if self.format == 1 else map(Progress.from_record, records):
            self._has_work = True
            for store in self._stores:
                try:
                    store.restore(progress)
                except ModelError as error:
                    raise self._refusal(error.problem) from None
        # The file of another format or plan stays as it is until there is progress to save.
        self._rewrite = self.format < FORMAT or not all(store.tuned.all() for store in self._stores)
        if self._writes and not self._rewrite:
            self._file.seek(self._base_size)
            self._file.truncate()

    def _refusal(self, how: str) -> ModelError:
        return ModelError(f"the checkpoint {self._path} was written {how}", remedy=_ELSEWHERE)

    def _records(self, file: IO[bytes]) -> Iterator[Record]:
        self._base_size = file.tell()
        while (record := journal.read(file)) is not None:
            self._base_size = file.tell()
            yield record

    def _append(self, progress: Progress, sync: bool) -> None:
        assert self._file is not None
        journal.write(self._file, progress.to_record())
        self._file.flush()
        if sync:
            os.fsync(self._file.fileno())
        self._has_work, self._rewrite = True, self._file.tell() > max(_LEAST_REWRITE, 2 * self._base_size)

    def _replace(self, empty: bool = False) -> None:
        with atomic(self._path) as partial, partial.open("wb") as file:
            file.write(journal.MAGIC)
            journal.write(file, ({"version": FORMAT, **self._identity}, {}))
            for store, size in () if empty else self._stores.items():
                for first, stop in store.blocks(size):
                    if store.sweeps[first] != UNSTARTED:
                        journal.write(file, store.progress(first, stop, 0).to_record())
            self._close()  # Windows cannot replace an open file
        self._file = self._path.open("r+b")
        self._lock(self._file)
        self._base_size, self._rewrite, self._has_work = self._file.seek(0, os.SEEK_END), False, not empty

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
