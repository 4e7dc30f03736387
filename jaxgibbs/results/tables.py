"""Tables of numbers as text, rounded for reading."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

_FORMATS = {"ess_bulk": ".0f", "ess_tail": ".0f", "r_hat": ".3f", "mcse": "#.2g"}
_SPREADS = ("sd", "se")
_MOST_DIGITS = 16


def printable(label: object) -> str:
    """Without control characters, which would break a line or command a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(label))


def number(value: object, column: object = None, spread: float = math.nan) -> str:
    """Four significant digits, or as many as reach the second digit of the `spread`. An undefined value is a dash."""
    if not isinstance(value, float):
        return printable(value)
    if math.isnan(value):
        return "-"
    if column in _FORMATS:
        return format(value, _FORMATS[str(column)]).rstrip(".")
    digits = 4
    if 0 < spread < abs(value) < math.inf and column not in _SPREADS:
        needed = math.floor(math.log10(abs(value))) - math.floor(math.log10(spread)) + 2
        digits = min(max(digits, needed), _MOST_DIGITS)
    if abs(value) < 1e9 and (value.is_integer() or abs(value) >= 10 ** (digits - 1) - 0.05):
        return f"{value + 0:.0f}"
    return f"{value:#.{digits}g}".rstrip(".")


def _spreads(table: pd.DataFrame) -> np.ndarray:
    """The least positive measure of each row's spread. A heavy tail can make the sd far wider than the interval."""
    measures = [table[name] for name in _SPREADS if name in table.columns]
    if {"2.5%", "97.5%"} <= set(table.columns):
        measures.append((table["97.5%"] - table["2.5%"]) / 2)
    values = np.array(measures, float).reshape(len(measures), len(table))
    return np.where(values > 0, values, np.inf).min(axis=0, initial=np.inf)


def cells(table: pd.DataFrame) -> list[list[str]]:
    """The heading and the rows, each starting with its index."""
    flat = table.reset_index(names=[name or "" for name in table.index.names], allow_duplicates=True)
    rows = zip(flat.itertuples(index=False, name=None), _spreads(table).tolist(), strict=True)
    body = ([number(x, column, spread) for x, column in zip(row, flat.columns, strict=True)] for row, spread in rows)
    return [list(map(number, flat.columns)), *body]


def as_text(table: pd.DataFrame) -> str:
    """Aligned columns, never wrapped or cut short."""
    rows = cells(table)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = ["<"] * table.index.nlevels + [">"] * len(table.columns)
    return "\n".join("  ".join(map("{:{}{}}".format, row, aligns, widths)).rstrip() for row in rows)
