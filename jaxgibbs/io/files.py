"""Choosing the reader for a data file, and the formats that need little reading: JSON and .npz."""

from __future__ import annotations

import io
import json
import os
import re
import zipfile
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np

from jaxgibbs import limits
from jaxgibbs.errors import DataError, Source, Span
from jaxgibbs.io.rtext import read_r_text
from jaxgibbs.io.text import FilePath, read_bytes, read_text

Block = dict[str, Any]

_FROM_R = 'In R, write it as text with dump(c("x", "y"), "data.R") or dput(data, "data.R").'
_UNREAD = {
    **dict.fromkeys((".rds", ".rdata", ".rda"), _FROM_R),
    **dict.fromkeys((".xls", ".ods", ".numbers", ".sav", ".dta", ".parquet"), "Save it as .xlsx or CSV."),
    ".odc": "In WinBUGS, save it as plain text.",
    ".npy": "Save the arrays with their names: numpy.savez(path, x=x).",
}
_COMMENT = re.compile(r"#[^\n]*")
_R_START = re.compile(
    r"""\s*(?:(?:list|structure)\s*\(|["'`]?[\w.]+["'`]?\s*(?:<-|=)|[\w.]+ *\[[ ,0-9]*\](?! *[,;]))"""
)


class Records(list[Block]):
    """A JSON list of objects: the rows of a table, or the initial values of each chain."""


def read_file(path: FilePath, needed: Container[str] | None = None) -> list[Block]:
    """The blocks of named values in a file. Only R, WinBUGS and JSON files can hold more than one."""
    name, suffix = os.fspath(path), Path(path).suffix.lower()
    if suffix in _UNREAD:
        raise DataError(f"{name}: {suffix} files are not read", remedy=_UNREAD[suffix])
    if suffix == ".npz":
        return [_read_npz(_read_archive(path), name)]
    if suffix in (".xlsx", ".xlsm"):
        from jaxgibbs.io.tables import read_workbook

        return [read_workbook(_read_archive(path), name, needed)]
    text = read_text(path, limits.DATA_BYTES, DataError)
    if "\x00" in text:
        raise DataError(f"{name} is not UTF-8 text: it may be UTF-16, or binary", remedy="Save it as UTF-8.")
    opening = _COMMENT.sub("", text[: 2**16]).lstrip()
    if suffix not in (".csv", ".tsv"):
        if suffix == ".json" or opening.startswith(("{", "[")):
            return read_json(text, name)
        if suffix == ".r" or (_R_START.match(opening) and not opening.startswith("sep=")):
            return read_r_text(text, name)
    from jaxgibbs.io.tables import read_delimited

    return [read_delimited(text, name, needed)]


def _read_archive(path: FilePath) -> bytes:
    content = read_bytes(path, limits.DATA_BYTES, DataError)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            size = sum(member.file_size for member in archive.infolist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        remedy = "It is damaged, protected by a password, or in another format than its name says."
        raise DataError(f"{path} is not an {Path(path).suffix} file", remedy=remedy) from None
    if size > limits.DATA_BYTES:
        raise DataError(f"{path} unpacks to more than the limit of {limits.DATA_BYTES // 2**20:,} MiB")
    return content


def _read_npz(content: bytes, name: str) -> Block:
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            return {key: archive[key] for key in archive.files}
    except Exception as fault:  # a damaged archive raises whatever zipfile, zlib and the header's parser do
        remedy = "Save arrays of numbers or text, with NaN for NA. Pickled objects are never loaded."
        raise DataError(f"{name} cannot be read: {fault}", remedy=remedy) from None


def read_json(text: str, name: str) -> list[Block]:
    def unique(pairs: list[tuple[str, Any]]) -> Block:
        block: Block = {}
        for key, value in pairs:
            if block.setdefault(key, value) is not value and block[key] != value:
                raise DataError(f"{name} gives {key} twice, with different values", remedy="Remove one of them.")
        return block

    try:
        content = json.loads(text, object_pairs_hook=unique, parse_int=float)
    except json.JSONDecodeError as fault:
        remedy = "Names take double quotes, NA is null, and there are no comments or trailing commas."
        raise DataError(
            f"invalid JSON: {fault.msg}", Span(Source(text, name), fault.pos, fault.pos + 1), remedy
        ) from None
    except RecursionError:
        raise DataError(f"{name} is nested beyond the limit of {limits.NESTING} levels") from None
    if isinstance(content, dict):
        return [content]
    if isinstance(content, list) and content and all(isinstance(item, dict) for item in content):
        return Records(content)
    raise DataError(f"{name} does not name its values", remedy='Write an object, such as {"N": 2, "y": [1.5, null]}.')
