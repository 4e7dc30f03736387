"""CSV, TSV and xlsx files, and DataFrames: each column is a vector."""

from __future__ import annotations

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxgibbs.errors import DataError, warn
from jaxgibbs.io.arrays import check_size, convert
from jaxgibbs.io.cells import DateError, Value, interpret, is_number, tidy
from jaxgibbs.io.labelled import with_row_names
from jaxgibbs.io.rtable import SAMPLE, SEPARATORS, read_r_table
from jaxgibbs.limits import CELLS

_COMMA = re.compile(r"[-+]?[0-9]*,[0-9]+(?:[eE][-+]?[0-9]+)?")
_POINT = re.compile(r"[-+]?[0-9]*\.[0-9]+(?:[eE][-+]?[0-9]+)?")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.IGNORECASE)
_HEADER = "The first row names the columns, and each row below it is one case."

Needed = Container[str] | None


def read_frame(frame: pd.DataFrame, needed: Needed) -> dict[str, Value]:
    names = [tidy(str(name)) for name in frame.columns]
    _check_names(names, "the DataFrame")
    return _collect({name: partial(convert, frame.iloc[:, j], name) for j, name in enumerate(names)}, needed)


def read_delimited(text: str, name: str, needed: Needed) -> dict[str, Value]:
    # Excel's `sep=;` line and leading comments become empty rows, which keeps the rows' numbers.
    preamble = re.match(r"(?:(?:sep=.|#(?![,;\t])[^\n]*|)\n){0,200}", text)
    skipped = preamble.group() if preamble else ""
    text = "\n" * skipped.count("\n") + text[len(skipped) :]
    if found := read_r_table(text, name):
        return _read_grid(found[0], name, needed, found[1])
    try:
        separator, width = _separator(text)
        check_size(width * text.count("\n"), name)
        grid = pd.read_csv(
            io.StringIO(text),
            sep=r"\s+" if separator == " " else separator,
            header=None,
            names=range(width),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (ValueError, csv.Error) as fault:
        reason = str(fault).strip().rpartition("error: ")[2]
        remedy = "Every row needs the header's number of cells, and every quote its partner."
        raise DataError(f"{name} cannot be read as a table: {reason}", remedy=remedy) from None
    cells = grid.to_numpy()
    # Spaces cannot show which cell is empty, so the cells after it would land in the wrong columns.
    if separator == " " and (short := (cells[:, 0] != "") & (cells[:, -1] == "")).any():
        problem = f"{name}, row {short.argmax() + 1} has fewer than {width} values"
        raise DataError(problem, remedy="Between spaces, write NA for a missing value.")
    return _read_grid(cells, name, needed, separator)


def _check_extent(sheet: Any, name: str) -> None:
    """One stray cell far away makes a small file a huge grid. Formatting alone can inflate the size that it states."""
    if sheet.max_row and sheet.max_row * sheet.max_column <= CELLS:
        return
    sheet.reset_dimensions()
    width = 0
    for row, cells in enumerate(sheet.iter_rows(values_only=True)):
        if filled := [column for column, value in enumerate(cells) if value is not None]:
            width = max(width, filled[-1] + 1)
            if (row + 1) * width > CELLS:
                problem = f"{name}, sheet '{sheet.title}' reaches cell {_cell(row, width - 1)}"
                raise DataError(f"{problem}, past the limit of {CELLS:,} cells", remedy="Clear any stray cells.")


def read_workbook(content: bytes, name: str, needed: Needed) -> dict[str, Value]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # openpyxl reports the styles that it drops
            book = pd.ExcelFile(io.BytesIO(content), engine="openpyxl")
            for sheet in book.book.worksheets:
                _check_extent(sheet, name)
            sheets = book.parse(sheet_name=None, header=None, dtype=object, na_filter=False)
    except DataError:
        raise
    except Exception as fault:  # a damaged workbook raises whatever its zip and XML readers do
        raise DataError(f"{name} cannot be read as a workbook: {fault}", remedy="Save it as .xlsx or CSV.") from None
    filled = [title for title, sheet in sheets.items() if sheet.size]
    if not filled:
        raise DataError(f"{name} is empty", remedy=_HEADER)
    # Sheets of notes often come first, and are smaller than the data.
    chosen = max(filled, key=lambda title: sheets[title].size)
    if len(filled) > 1:
        name = f"{name}, sheet '{chosen}'"
        others = ", ".join(f"'{title}'" for title in filled if title != chosen)
        warn(f"only {name} is read, as the largest, and not {others}")
    grid = sheets[chosen].to_numpy(dtype=object, copy=True)
    if len(errors := np.argwhere(pd.isna(grid))):  # empty cells are "", so these are #N/A, #DIV/0! and the like
        message = f"{name}: spreadsheet errors are read as NA, the first in cell {_cell(*errors[0])}"
        warn(message)
    return _read_grid(grid, name, needed, None)


def _cell(row: int, column: int) -> str:
    """A spreadsheet's name for a cell, such as B4."""
    letters, number = "", int(column) + 1
    while number:
        number, letter = divmod(number - 1, 26)
        letters = chr(ord("A") + letter) + letters
    return f"{letters}{row + 1}"


def _separator(text: str) -> tuple[str, int]:
    """The separator that gives most rows one length, and the longest row. Commas lose ties: they may be decimal."""
    lines = text.lstrip("\n").split("\n", SAMPLE)[:SAMPLE]
    best, most = (",", 1), 0
    for separator in SEPARATORS:
        spaced = [" ".join(line.split()) for line in lines] if separator == " " else lines
        rows = [row for row in csv.reader(spaced, delimiter=separator, skipinitialspace=True) if row]
        lengths = Counter(len(row) for row in rows if len(row) > 1)
        agreeing = max(lengths.values(), default=0)
        if separator == " " and (most or agreeing < len(rows) or not any(map(is_number, rows[-1] if rows else ()))):
            continue  # the spaces may be within labels
        split = (",".join(row) for row in rows if len(row) > 1)
        if separator == "," and rows and len(rows[0]) == 1 and all(map(_COMMA.fullmatch, split)):
            continue  # one column with decimal commas
        if agreeing > most:
            best, most = (separator, max(lengths)), agreeing
    return best if most else ("\t", 1)


def _read_grid(grid: np.ndarray, name: str, needed: Needed, separator: str | None) -> dict[str, Value]:
    filled = np.array([[not isinstance(c, str) or bool(c.strip()) for c in column] for column in grid.T], bool).T
    if not filled.any():
        raise DataError(f"{name} is empty", remedy=_HEADER)
    columns, rows = np.flatnonzero(filled.any(axis=0)), np.flatnonzero(filled.any(axis=1))
    filled = filled[:, columns]
    header = _header_row(filled, rows)
    rows = rows[rows > header]
    names = [tidy(str(cell)) for cell in grid[header, columns]]
    if all(is_number(heading) for heading in names if heading) or not len(rows):
        problem = f"row {header + 1} holds numbers, not names" if len(rows) else "there are no rows below the header"
        raise DataError(f"{name}: {problem}", remedy=_HEADER)
    _check_names([heading for heading in names if heading], f"{name}, row {header + 1}")
    _check_rows(grid[:, columns], filled, rows, header, name)

    def place(j: int, i: int) -> str:
        return f"{name}, row {rows[i] + 1}: {names[j] or 'the value'} (cell {_cell(int(rows[i]), int(columns[j]))})"

    cells = [grid[rows, column].tolist() for column in columns]
    for j, heading in enumerate(names):
        # A first column without a name holds the row names that R and pandas write.
        if j and not heading:
            i = int(np.argmax(filled[rows, j]))
            remedy = "Name the column or remove it. If a cell holds the separator, put it in quotes."
            raise DataError(f"{place(j, i)} is '{str(cells[j][i])[:40]}', in a column without a name", remedy=remedy)
    if separator:
        _settle_decimal_mark(cells, separator, place)
    readers = {heading: partial(interpret, cells[j], partial(place, j)) for j, heading in enumerate(names) if heading}
    return {name: with_row_names(x, None if names[0] else cells[0]) for name, x in _collect(readers, needed).items()}


def _header_row(filled: np.ndarray, rows: np.ndarray) -> int:
    """The first row that is about as full as the table; titles above it are sparse."""
    counts = filled[rows[:SAMPLE]].sum(axis=1)
    for row, count in zip(rows, counts, strict=False):
        if 2 * count > counts.max() or (filled.shape[1] == 2 and filled[row, 1]):
            return int(row)
    return int(rows[0])


def _check_names(names: list[str], where: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f"{where}: {count} columns are named '{name}'", remedy="Give each a name of its own.")


def _check_rows(grid: np.ndarray, filled: np.ndarray, rows: np.ndarray, header: int, name: str) -> None:
    """Refuse rows that may not be cases, and gaps that may be."""
    if filled.shape[1] == 1 and rows[-1] - header > len(rows):
        gap = np.setdiff1d(np.arange(header + 1, rows[-1]), rows)[0]
        raise DataError(f"{name}, row {gap + 1} is empty", remedy="Write NA if a value is missing, or remove the row.")
    last = rows[-1]
    first_cell = tidy(str(grid[last, np.argmax(filled[last])]))
    if filled.shape[1] == 1 or len(rows) == 1 or is_number(first_cell):
        return
    is_total = _TOTAL.fullmatch(first_cell) and not (grid[rows[:-1]] == first_cell).any()
    # A lone label may be a case whose values are all missing, unless it stands apart or reads like no label.
    apart = last - rows[-2] > 1 and " " in first_cell
    is_note = filled[last].sum() == 1 and (apart or ": " in first_cell or not any(map(str.isalnum, first_cell)))
    if is_total or is_note:
        raise DataError(
            f"{name}, row {last + 1} ('{first_cell[:40]}') looks like a total or a note", remedy="Remove it."
        )


def _settle_decimal_mark(cells: list[list[Any]], separator: str, place: Callable[[int, int], str]) -> None:
    """Turn decimal commas into points if the table shows that they are decimal. "1,234" alone does not."""

    def matching(pattern: re.Pattern[str], mark: str) -> list[tuple[int, int]]:
        marked = [(j, column) for j, column in enumerate(cells) if mark in "".join(column)]
        return [(j, i) for j, column in marked for i, cell in enumerate(column) if pattern.fullmatch(cell.strip())]

    def ambiguous(found: list[tuple[int, int]]) -> bool:
        return bool(found) and all(_GROUPED.fullmatch(cells[j][i].strip()) for j, i in found)

    commas = matching(_COMMA, ",")
    points = matching(_POINT, ".") if commas or separator == ";" else []
    if commas and (ambiguous(commas) or (points and not ambiguous(points))):
        return  # `interpret` refuses them, cell by cell
    if ambiguous(points):
        j, i = points[0]
        raise DataError(
            f"{place(j, i)} is '{cells[j][i]}', where the point may mark thousands or decimals",
            remedy="Save the table without thousands separators, or with commas between the cells.",
        )
    for j, i in commas:
        cells[j][i] = cells[j][i].replace(",", ".")


def _collect(readers: dict[str, Any], needed: Needed) -> dict[str, Value]:
    """Spreadsheets hold dates and remarks beside the data, which need not stop a model that does not use them."""
    values = {}
    for name, read in readers.items():
        try:
            values[name] = read()
        except DataError as fault:
            if name.partition("[")[0] in needed if needed is not None else not isinstance(fault, DateError):
                raise
            warn(f"column {name} is left out: {fault.problem}")
    return values
