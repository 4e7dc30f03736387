"""What a run of cells from a table, a list or a file means: numbers, NA, or labels that become codes."""

from __future__ import annotations

import datetime
import math
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgibbs.errors import DataError, warn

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
    declared: bool = True  # whether the user gave the labels' order, as a category or a factor does

    @property
    def numbers(self) -> np.ndarray | None:
        """The cells of a category of numbers."""
        table = as_numbers(self.labels)
        return None if table is None else self.look_up(table)

    def look_up(self, table: Sequence[float] | np.ndarray) -> np.ndarray:
        """For each cell, its label's entry in the table."""
        return np.asarray(np.append(np.nan, table)[np.nan_to_num(self.codes).astype(np.intp)])

    def used(self) -> list[str]:
        """The labels that some cell has."""
        counts = np.bincount(np.nan_to_num(self.codes).astype(np.intp).ravel())
        return [self.labels[k] for k in np.flatnonzero(counts[1:])]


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
    # Each distinct text is read once, so that a long column of few labels costs one look-up a cell.
    texts = cells if kinds == {str} else [cell if isinstance(cell, str) else "" for cell in cells]
    distinct = {text: k for k, text in enumerate(dict.fromkeys(texts))}
    which = np.fromiter(map(distinct.__getitem__, texts), np.intp, len(cells))
    meanings = [_read(text) for text in distinct]
    values = np.array([math.nan if isinstance(meaning, str) else meaning for meaning in meanings])[which]
    if kinds != {str}:
        for position in np.flatnonzero(which == distinct.get("", -1)).tolist():
            if not isinstance(cells[position], str):
                values[position] = _number(cells[position], place, position)
    words: dict[str, int] = {}  # with the first position of each
    for meaning, position in zip(meanings, np.unique(which, return_index=True)[1].tolist(), strict=True):
        if isinstance(meaning, str):
            words.setdefault(meaning, position)
    if not words:
        return values
    is_word = np.array([isinstance(meaning, str) for meaning in meanings])[which]
    numeric = np.flatnonzero(~np.isnan(values)).tolist()
    _refuse_damaged_numbers(words, int(is_word.sum()), values[numeric], place)
    spelt = [tidy(str(cells[position])) for position in numeric]
    words |= dict(zip(spelt[::-1], numeric[::-1], strict=True))
    labels = alphabetical(words)
    warn_of_twins(labels, lambda label: place(words[label]))
    codes: dict[str | float, int] = {label: code for code, label in enumerate(labels, 1)}
    values = np.array([codes.get(meaning, math.nan) for meaning in meanings], np.float64)[which]
    values[numeric] = [codes[label] for label in spelt]
    return Coded(values, labels, declared=False)


def alphabetical(labels: Iterable[str]) -> tuple[str, ...]:
    """As R orders a factor, so that codes do not depend on the order of the rows."""
    return tuple(sorted(labels, key=lambda label: (label.casefold(), label)))


def spelling(label: str) -> str:
    """What is left of a label without its case, its spaces and a final point."""
    return unicodedata.normalize("NFKC", label).casefold().replace(" ", "").rstrip(".")


def warn_of_twins(labels: Iterable[str], place: Callable[[str], str]) -> None:
    seen: dict[str, str] = {}
    for label in labels:
        if (twin := seen.setdefault(spelling(label), label)) != label:
            warn(f"{place(label)}: '{label}' and '{twin}' count as different labels")


def as_numbers(labels: Iterable[str]) -> np.ndarray | None:
    """The numbers that labels spell, if each spells a different one."""
    numbers = []
    for label in labels:
        if isinstance(number := _read(label), str) or math.isnan(number):
            return None
        numbers.append(number)
    return np.array(numbers) if 0 < len(numbers) == len(set(numbers)) else None


def as_label(number: float) -> str:
    return str(int(number)) if float(number).is_integer() else repr(float(number))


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


def _refuse_damaged_numbers(words: dict[str, int], count: int, numbers: np.ndarray, place: Place) -> None:
    """Text counts as labels only if it outweighs the numbers beside it and does not look like numbers itself."""
    for word, position in words.items():
        if "\ufffd" in word:
            raise DataError(f"{place(position)} ('{word[:40]}') is not UTF-8", remedy="Save the file as UTF-8.")
    suspects = [word for word in words if _DATE.fullmatch(word)]
    if 2 * len(suspects) > len(words) and not len(numbers):
        raise _date(place(words[suspects[0]]), suspects[0])
    suspects = [word for word in words if _DRESSED.fullmatch(word) or _MEASURED.fullmatch(word)]
    if 2 * len(suspects) > len(words):
        raise DataError(
            f"{place(words[suspects[0]])} is '{suspects[0][:40]}', which is not a plain number",
            remedy="Write numbers like -1234.5, without units or thousands separators. Start labels with a letter.",
        )
    if len(numbers) >= count or len(np.unique(numbers)) >= len(words):
        word, position = next(iter(words.items()))
        raise DataError(
            f"{place(position)} is '{word[:40]}', but other cells are numbers",
            remedy="Correct it, or write NA if it is missing. If all are labels, start each with a letter.",
        )
