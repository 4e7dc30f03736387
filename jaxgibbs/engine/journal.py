"""The bytes of a checkpoint: a magic line and then records, each `length, JSON, arrays, CRC-32`."""

from __future__ import annotations

import json
import math
import os
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from jaxgibbs.engine.saved import Record

MAGIC = b"jaxgibbs checkpoint\n"
_WORD = struct.Struct("<I")


def write(file: IO[bytes], record: Record) -> None:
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


def header(file: IO[bytes]) -> dict[str, Any] | None:
    record = read(file) if file.read(len(MAGIC)) == MAGIC else None
    return None if record is None else record[0]


def read(file: IO[bytes]) -> Record | None:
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
