"""R's serialization format, version 2 in native byte order, for vectors and lists. R needs no code to read or write it.

The section "Serialization Formats" of the manual R Internals describes it.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

_SYMBOL, _PAIR, _CHARS, _LOGICAL, _INTEGER, _REAL, _STRINGS, _LIST, _RAW = 1, 2, 9, 10, 13, 14, 16, 19, 24
_NULL, _REFERENCE = 254, 255
_IS_OBJECT, _HAS_ATTRIBUTES, _HAS_TAG, _IS_UTF8 = 1 << 8, 1 << 9, 1 << 10, 1 << 15
_HEADER = b"B\n" + struct.pack("=3i", 2, 0x40000, 0x20300)  # the format, the writer's R and the oldest that can read it
_NA = np.array(0x7FF00000000007A2, np.uint64)  # the NaN that R shows as NA
_SLAB = 2**17  # values that are rearranged at once, within the cache


@dataclass(frozen=True)
class Doubles:
    """One numeric vector: the arrays end to end, each with its first subscript fastest. NaN becomes NA."""

    arrays: Sequence[np.ndarray]


@dataclass(frozen=True)
class Object:
    """A vector or list with attributes."""

    value: object
    attributes: Mapping[str, object] = field(default_factory=dict)


def strings(texts: Sequence[str]) -> np.ndarray:
    return np.array(texts, object)


def write(file: BinaryIO, value: object) -> None:
    """A mapping becomes a named list, and a Python list one without names."""
    file.write(_HEADER)
    file.writelines(_encoded(value, {}))


def _integers(*numbers: int) -> bytes:
    return struct.pack(f"={len(numbers)}i", *numbers)


def _chars(text: str) -> bytes:
    data = text.replace("\0", " ").encode(errors="replace")
    return _integers(_CHARS | _IS_UTF8, len(data)) + data


def _encoded(value: object, attributes: Mapping[str, object]) -> Iterator[bytes | memoryview]:
    def head(kind: int, length: int) -> bytes:
        flags = kind | _HAS_ATTRIBUTES * bool(attributes) | _IS_OBJECT * ("class" in attributes)
        return _integers(flags, length) if length < 2**31 else struct.pack("=2i2I", flags, -1, *divmod(length, 2**32))

    match value:
        case None:
            yield _integers(_NULL)
        case Object():
            yield from _encoded(value.value, value.attributes)
        case Mapping():
            yield from _encoded(list(value.values()), {"names": strings(list(value)), **attributes})
            return
        case list():
            yield head(_LIST, len(value))
            for item in value:
                yield from _encoded(item, {})
        case bytes():
            yield head(_RAW, len(value)) + value
        case Doubles():
            yield head(_REAL, sum(x.size for x in value.arrays))
            for x in value.arrays:
                yield from _slabs(np.atleast_1d(x).T)
        case _:
            x = np.asarray(value)
            if x.dtype.kind == "f":
                shape = {"dim": np.array(x.shape)} if x.ndim > 1 else {}
                yield from _encoded(Doubles([x]), {**shape, **attributes})
                return
            if x.dtype.kind in "OU":
                yield head(_STRINGS, x.size) + b"".join(map(_chars, x.ravel().tolist()))
            else:
                yield head(_LOGICAL if x.dtype == bool else _INTEGER, x.size) + x.astype(np.int32).tobytes()
    for name, own in attributes.items():
        yield _integers(_PAIR | _HAS_TAG, _SYMBOL) + _chars(name)
        yield from _encoded(own, {})
    if attributes:
        yield _integers(_NULL)


def _slabs(x: np.ndarray) -> Iterator[memoryview]:
    """The values in row-major order."""
    if not x.size:
        return
    if not (step := _SLAB // (x.size // len(x))):
        for row in x:
            yield from _slabs(row)
        return
    for first in range(0, len(x), step):
        slab = np.array(x[first : first + step], float, order="C")
        if np.isnan(slab.min()):
            slab.view(np.uint64)[np.isnan(slab)] = _NA
        yield slab.data


def read(file: BinaryIO) -> Any:
    """Takes NULL, lists, and vectors of doubles, strings or bytes. A single double without `dim` is a scalar."""
    file.read(len(_HEADER))
    symbols: list[str] = []

    def integer() -> int:
        return struct.unpack("=i", file.read(4))[0]

    def item() -> Any:
        flags = integer()
        kind = flags & 255
        if kind == _NULL:
            return None
        if kind == _REFERENCE:
            return symbols[(flags >> 8) - 1]
        if kind == _SYMBOL:
            symbols.append(item())
            return symbols[-1]
        if kind == _PAIR:
            name, value = item(), item()
            return {name: value} | (item() or {})
        if kind == _CHARS:
            return file.read(max(integer(), 0)).decode(errors="replace")
        if kind == _RAW:
            return file.read(integer())
        if kind in (_STRINGS, _LIST):
            items = [item() for _ in range(integer())]
            names = item().get("names") if flags & _HAS_ATTRIBUTES else None
            return items if names is None else dict(zip(names, items, strict=True))
        if kind not in (_INTEGER, _REAL):
            raise ValueError(f"R sent a value of type {kind}")
        dtype = np.dtype(float if kind == _REAL else np.int32)
        x = np.frombuffer(file.read(integer() * dtype.itemsize), dtype)
        shape = item().get("dim") if flags & _HAS_ATTRIBUTES else None
        x = np.where(np.isnan(x), np.nan, x) if kind == _REAL else x  # NA is a NaN that signals
        return x.reshape(np.atleast_1d(shape), order="F") if shape is not None else x[0] if x.size == 1 else x

    return item()
