"""Tables of numbers as text, rounded for reading."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_FORMATS = {"ess_bulk": ".0f", "ess_tail": ".0f", "r_hat": ".3f", "mcse": "#.2g"}


def printable(label: object) -> str:
    """Without control characters, which would break a line or command a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(label))


def number(value: object, column: object = None) -> str:
    """Four significant digits, or what suits a column of the summary. An undefined value is a dash."""
    if not isinstance(value, float):
        return printable(value)
    if math.isnan(value):
        return "-"
    if column in _FORMATS:
        return format(value, _FORMATS[str(column)]).rstrip(".")
    if 999.95 <= abs(value) < 1e9 or (value.is_integer() and abs(value) < 1e9):
        return f"{value + 0:.0f}"
    return f"{value:#.4g}"


def cells(table: pd.DataFrame) -> list[list[str]]:
    """The heading and the rows, each starting with its index."""
    flat = table.reset_index(names=[name or "" for name in table.index.names], allow_duplicates=True)
    rows = flat.itertuples(index=False, name=None)
    return [list(map(number, flat.columns)), *(list(map(number, row, flat.columns)) for row in rows)]


def as_text(table: pd.DataFrame) -> str:
    """Aligned columns, never wrapped or cut short."""
    rows = cells(table)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = ["<"] * table.index.nlevels + [">"] * len(table.columns)
    return "\n".join("  ".join(map("{:{}{}}".format, row, aligns, widths)).rstrip() for row in rows)
