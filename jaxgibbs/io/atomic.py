"""Writing a file so that it is either complete or as it was before."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxgibbs.errors import ModelError
from jaxgibbs.io.text import FilePath


@contextmanager
def atomic(path: FilePath) -> Iterator[Path]:
    """A temporary path with the same suffix, which replaces `path` when the block ends without an error."""
    target, temporary = _reserve(path)
    try:
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as fault:
        raise unwritable(path, fault) from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: FilePath, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace")


def check_writable(path: FilePath) -> None:
    """Raise now the ModelError that writing `path` would raise after a long run."""
    trial = _reserve(path)[1]
    try:
        trial.write_bytes(b"0")  # a full disk still has room for an empty file
    except OSError as fault:
        raise unwritable(path, fault) from None
    finally:
        trial.unlink()


def check_folder(folder: FilePath) -> None:
    """Raise now if files cannot be written in a folder, which is not created yet if it is missing."""
    path = Path(os.path.abspath(os.path.expanduser(folder)))
    nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
    if not os.path.isdir(nearest):
        raise ModelError(f"cannot write in {folder}: {nearest.name} is a file", remedy="Name a folder.")
    try:
        with tempfile.TemporaryDirectory(dir=nearest) as trial:
            (trial / path.relative_to(nearest)).mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=trial) as file:
                file.write(b"0")
    except (OSError, ValueError) as fault:
        raise unwritable(folder, fault) from None


def make_folder(folder: FilePath) -> Path:
    check_folder(folder)
    path = Path(os.path.expanduser(folder))
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as fault:
        raise unwritable(folder, fault) from None
    return path


@contextmanager
def folder_to_fill(folder: FilePath) -> Iterator[Path]:
    """The folder, which is created if it is missing, and then removed again if the block puts nothing in it."""
    path = Path(os.path.abspath(os.path.expanduser(folder)))
    missing = [place for place in (path, *path.parents) if not os.path.lexists(place)]
    try:
        yield make_folder(folder)
    finally:
        with suppress(OSError):
            for place in missing:
                place.rmdir()


def unwritable(path: FilePath, fault: Exception) -> ModelError:
    """The error for a file that cannot be written."""
    if isinstance(fault, FileNotFoundError):
        return ModelError(f"cannot write {path}: the folder {Path(path).parent} does not exist", remedy="Create it.")
    reason = getattr(fault, "strerror", None) or str(fault)
    full = getattr(fault, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    remedy = "Make room, or write to another disk." if full else None
    return ModelError(f"cannot write {path}: {reason.lower()}", remedy=remedy)


def _reserve(path: FilePath) -> tuple[Path, Path]:
    """The file behind any links, and a new empty file beside it: a rename is atomic only within one file system."""
    try:
        target = Path(os.path.realpath(os.path.expanduser(path)))
        if target.exists() and not target.is_file():
            raise ModelError(f"cannot write {path}: it is a folder or a device", remedy="Name a file.")
        if target.exists() and not os.access(target, os.W_OK):
            raise ModelError(f"cannot write {path}: the file is read-only")
        temporary = target.with_name(f".{target.stem[:40]}.{secrets.token_hex(4)}{target.suffix}")
        temporary.touch(exist_ok=False)
    except (OSError, ValueError) as fault:
        raise unwritable(path, fault) from None
    return target, temporary
