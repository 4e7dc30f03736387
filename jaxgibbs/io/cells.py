"""What a run of cells from a table, a list or a file means: numbers, NA, or labels that become codes."""

from __future__ import annotations

import datetime
import math
import re
import sys
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgibbs.errors import DataError, ModelWarning

NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"

_PLAIN = re.compile(rf"{NUMBER}|[-+]?inf(?:inity)?", re.IGNORECASE)
_WORDS = {
    **dict.fromkeys(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "."), math.nan),
    "true": 1.0,
    "false": 0.0,
}
# Amounts such as "1,234", "12 %", "$5", "(3.2)", "<0.5" and "'42" would make a wrong model as labels.
_DRESSED = re.compile(
    r"[-+(<>=~' $\u20ac\u00a3\u00a5]*[.,]?[0-9][0-9.,' \u2019]*(?:[eE][-+]?[0-9]+)?[-%) $\u20ac\u00a3]*"
)
_MEASURED = re.compile(r"[-+]?[0-9]+[.,][0-9]+ ?[^0-9]{1,8}")
_DATE = re.compile(r"(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{2,4})(?:[ T]\d\d?:.*)?")


@dataclass(frozen=True)
class Coded:
    """Labels as 1-based codes, with NaN for NA."""

    codes: np.ndarray
    labels: tuple[str, ...]


Value = np.ndarray | Coded
Place = Callable[[int], str]  # how a message calls the cell at a position


class DateError(DataError):
    """A date has no one meaning as a number."""


def interpret(cells: Sequence[Any], place: Place) -> Value:
    """A vector of numbers, or of codes if the cells are text."""
    kinds = set(map(type, cells))
    if kinds <= {float, int, bool, type(None), np.float64, np.int64, np.bool_}:
        try:
            return np.array(cells, dtype=np.float64)
        except OverflowError:
            pass
    if kinds == {str}:
        try:
            if "_" not in "".join(cells):  # Python reads the label "1_2" as 12
                return np.fromiter(map(float, cells), np.float64, len(cells))
        except ValueError:
            pass
    values = np.empty(len(cells))
    words: dict[str, list[int]] = {}
    known: dict[str, float | str] = {}
    for position, cell in enumerate(cells):
        if isinstance(cell, str):
            meaning = known[cell] if cell in known else known.setdefault(cell, _read(cell))
        else:
            meaning = _number(cell, place, position)
        if isinstance(meaning, str):
            words.setdefault(meaning, []).append(position)
            meaning = math.nan
        values[position] = meaning
    if not words:
        return values
    _refuse_damaged_numbers(words, values[~np.isnan(values)], place)
    for position in np.flatnonzero(~np.isnan(values)).tolist():
        words.setdefault(tidy(str(cells[position])), []).append(position)
    # Alphabetical, as R orders a factor, so that the codes do not depend on the order of the rows.
    labels = tuple(sorted(words, key=lambda label: (label.casefold(), label)))
    spellings: dict[str, str] = {}
    for code, label in enumerate(labels, 1):
        values[words[label]] = code
        twin = spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if twin != label:
            message = f"{place(words[label][0])}: '{label}' and '{twin}' count as different labels"
            warnings.warn(message, ModelWarning, stacklevel=2)
    return Coded(values, labels)


def tidy(text: str) -> str:
    """Text without the differences that a reader cannot see."""
    return unicodedata.normalize("NFC", " ".join(text.replace("\u200b", "").replace("\ufeff", "").split()))


def is_number(text: str) -> bool:
    return _PLAIN.fullmatch(text) is not None


def _read(cell: str) -> float | str:
    text = tidy(cell)
    signed = text.replace("\u2212", "-")
    return float(signed) if is_number(signed) else _WORDS.get(text.lower(), text)


def _number(cell: Any, place: Place, position: int) -> float:
    pandas = sys.modules.get("pandas")
    if cell is None or cell is np.ma.masked or (pandas and (cell is pandas.NA or cell is pandas.NaT)):
        return math.nan
    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta | np.datetime64 | np.timedelta64):
        raise _date(place(position), cell)
    try:
        if not isinstance(cell, bytes | complex | np.complexfloating):
            return float(cell)
    except OverflowError:
        raise DataError(f"{place(position)} is too large", remedy="The largest number is about 1.8e308.") from None
    except (TypeError, ValueError):
        pass
    raise DataError(
        f"{place(position)} is of type {type(cell).__name__}",
        remedy="Data are real numbers, labels, or lists and arrays of them.",
    )


def _date(where: str, cell: object) -> DateError:
    return DateError(f"{where} is a date or a time ({cell})", remedy="Give it as a number, such as days from a start.")


def _refuse_damaged_numbers(words: dict[str, list[int]], numbers: np.ndarray, place: Place) -> None:
    """Text counts as labels only if it outweighs the numbers beside it and does not look like numbers itself."""
    for word, positions in words.items():
        if "\ufffd" in word:
            raise DataError(f"{place(positions[0])} ('{word[:40]}') is not UTF-8", remedy="Save the file as UTF-8.")
    suspects = [word for word in words if _DATE.fullmatch(word)]
    if 2 * len(suspects) > len(words) and not len(numbers):
        raise _date(place(words[suspects[0]][0]), suspects[0])
    suspects = [word for word in words if _DRESSED.fullmatch(word) or _MEASURED.fullmatch(word)]
    if 2 * len(suspects) > len(words):
        raise DataError(
            f"{place(words[suspects[0]][0])} is '{suspects[0][:40]}', which is not a plain number",
            remedy="Write numbers like -1234.5, without units or thousands separators. Start labels with a letter.",
        )
    if len(numbers) >= sum(map(len, words.values())) or len(np.unique(numbers)) >= len(words):
        word, positions = next(iter(words.items()))
        raise DataError(
            f"{place(positions[0])} is '{word[:40]}', but other cells are numbers",
            remedy="Correct it, or write NA if it is missing. If all are labels, start each with a letter.",
        )
