"""Reading a user's file, with a message in place of every OSError."""

from __future__ import annotations

import os
from pathlib import Path

from jaxgibbs.errors import ModelError, closest

FilePath = str | os.PathLike[str]


def read_bytes(path: FilePath, limit: int, error: type[ModelError] = ModelError) -> bytes:
    """The content of a file of at most `limit` bytes."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            # A pipe has no size to ask for, so it is measured as it is read.
            size, blocks = os.fstat(file.fileno()).st_size, []
            total = 0
            while max(size, total) <= limit and (block := file.read(2**24)):
                blocks.append(block)
                total += len(block)
    except (OSError, ValueError) as fault:
        raise unreadable(path, fault, error) from None
    if max(size, total) > limit:
        raise error(f"{path} is larger than the limit of {limit / 2**20:,.0f} MiB")
    return b"".join(blocks)


def read_text(path: FilePath, limit: int, error: type[ModelError] = ModelError) -> str:
    """The text of a UTF-8 file. Other bytes become U+FFFD, which is harmless in a comment and refused elsewhere."""
    text = read_bytes(path, limit, error).decode("utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def unreadable(path: FilePath, fault: Exception, error: type[ModelError] = ModelError) -> ModelError:
    """The error for a file that cannot be opened."""
    remedy = None
    if isinstance(fault, FileNotFoundError):
        folder = Path(path).parent
        try:
            near = closest(Path(path).name, os.listdir(folder))
        except OSError:
            near = None
        remedy = f"Did you mean {folder / near}?" if near else f"Relative paths start from {Path.cwd()}."
    reason = getattr(fault, "strerror", None) or str(fault)
    return error(f"cannot read {os.fspath(path)[:300]}: {reason.lower()}", remedy=remedy)
