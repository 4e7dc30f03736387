"""The layout of R's write.table(): each row starts with a row name, for which the header has no cell."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from jaxgibbs.errors import DataError
from jaxgibbs.io.arrays import check_size
from jaxgibbs.io.cells import is_number

SEPARATORS = "\t;|, "
SAMPLE = 50  # rows in which the separator and the header are looked for

_QUOTED_NAMES = re.compile(rf'"[^"]*"(?:(?:[{SEPARATORS}]|  +)"[^"]*")*')
_NUMBERED = re.compile(rf'"1"([{SEPARATORS}]).*\n"2"\1')


def read_r_table(text: str, name: str) -> tuple[np.ndarray, str] | None:
    """The cells, with an empty one above any row names, and the separator. None if this is some other table."""
    header, *lines = [*islice(filter(str.strip, _lines(text)), SAMPLE)] or [""]
    if lines and _NUMBERED.match(header + lines[0]):
        raise DataError(f"{name} has row names but no column names", remedy="In R, write it with col.names = TRUE.")
    quoted = bool(_QUOTED_NAMES.fullmatch(header.strip()))
    for spelling in _spellings(text, header) if quoted else [text]:
        for separator in SEPARATORS:
            try:
                names, *rows = [*islice(filter(None, _rows(spelling, separator, quoted)), SAMPLE)] or [[]]
            except csv.Error:
                continue
            lengths = {len(row) for row in rows if all(names[1:])}
            if lengths == {len(names) + 1}:
                if _are_row_names(names, rows, lines, separator, quoted):
                    return _grid(spelling, separator, quoted, len(names) + 1, name), separator
            # Other tables need no care, unless a space is an empty cell or a quote is escaped.
            elif lengths == {len(names)} != {1} and quoted and (separator == " " or spelling is not text):
                return _grid(spelling, separator, quoted, len(names), name), separator
    return None


def _spellings(text: str, header: str) -> Iterator[str]:
    """A table with quoted names, in the forms in which `csv` may be able to read it."""
    # write.table() escapes a quote with a backslash, where write.csv() doubles it.
    forms = [text.replace('\\"', '""'), text] if '\\"' in text else [text]
    yield from forms
    if '" ' in header:  # someone may have aligned the columns
        yield re.sub(r'("[^"]*")|^ +| +$|( ) +', r"\1\2", forms[0], flags=re.MULTILINE)


def _lines(text: str) -> Iterator[str]:
    return (line.group() for line in re.finditer(r"[^\n]*\n|[^\n]+", text))


def _rows(text: str, separator: str, quoted: bool) -> Iterator[list[str]]:
    """Under quoted names each space parts two cells, as `na = ""` needs. Otherwise spaces may align the columns."""
    if separator == " " and not quoted:
        return (line.split() for line in _lines(text))
    return csv.reader((line if line.strip() else "" for line in _lines(text)), delimiter=separator, strict=True)


def _are_row_names(names: list[str], rows: list[list[str]], lines: list[str], separator: str, quoted: bool) -> bool:
    """Rows can also be one cell longer than the first by mistake, or because that one is a title."""
    first = [row[0] for row in rows]
    if not all(first) or not all(names) or len(set(first)) < len(first):
        return False
    # An empty last column is a stray separator, unless R's quoted row numbers show that it comes of `na = ""`.
    numbered = quoted and first[0].isdigit() and lines[0].count('"') < 2 * len(names)
    if not any(row[-1] for row in rows) and not numbered:
        return False
    has_values = any(is_number(cell.replace(",", ".")) or cell in ("NA", "TRUE", "FALSE") for cell in rows[0][1:])
    if quoted:
        return lines[0].startswith('"') and (has_values or first[0].isdigit() or separator == " ")
    if separator == "," or set("".join(names)) & set(SEPARATORS.strip(" ")):  # a comma may be within a number
        return False
    if separator == " " and len(names) == 1:  # or else one column of labels, such as Spring 2020
        return has_values and first == [str(k + 1) for k in range(len(first))]
    return has_values or first[0].isdigit()


def _grid(text: str, separator: str, quoted: bool, width: int, name: str) -> np.ndarray:
    check_size(width * text.count("\n"), name)
    remedy = "Write NA for a missing value, and put a label in quotes if it holds the separator."
    grid: list[list[str]] = []
    seen_header = False
    try:
        for row in _rows(text, separator, quoted):
            if row and seen_header and len(row) != width:
                raise DataError(f"{name}, row {len(grid) + 1} has {len(row)} cells, not {width}", remedy=remedy)
            grid.append([""] * (width - len(row)) + row)
            seen_header |= bool(row)
    except csv.Error as fault:
        raise DataError(f"{name}, row {len(grid) + 1} cannot be read: {fault}", remedy=remedy) from None
    return np.array(grid, dtype=object)
