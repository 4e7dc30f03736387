"""Puts the labelled axes of one plate into one order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxgibbs.errors import DataError
from jaxgibbs.io.cells import as_label, as_numbers
from jaxgibbs.io.labelled import is_key, is_text
from jaxgibbs.io.levels import Levels, extended, hint, listed

if TYPE_CHECKING:
    import pandas as pd

BY_POSITION = "To go by position instead, drop the labels, as .to_numpy() does."


@dataclass(frozen=True, eq=False)
class Order:
    """The labels along an axis of a variable."""

    name: str
    index: pd.Index


def text_index(labels: Sequence[str]) -> pd.Index:
    import pandas as pd

    return pd.Index(labels, dtype=object)


def as_levels(order: Order, levels: Levels) -> Order | None:
    """The labels as they are spelt among the levels, or None if they are mere row numbers."""
    index = order.index
    if is_text(index):
        return order
    if index.dtype.kind not in "iufb":  # a category of dates or periods has their text as its levels
        spelt = text_index([str(label) for label in index])
        return Order(order.name, spelt) if spelt.isin(levels).any() else None
    if (numbers := as_numbers(levels)) is None or (index.name is None and not np.isin(numbers, index).all()):
        return None
    names = dict(zip(numbers.tolist(), levels, strict=True))
    return Order(order.name, text_index([names.get(x) or as_label(x) for x in index.tolist()]))


def positions(order: Order, wanted: Order) -> np.ndarray:
    """Where each wanted label is. A label that is repeated, missing or extra is an error."""
    index, name = order.index, order.name
    if not index.is_unique:
        problem = f"{name} has the label '{index[index.duplicated()][0]}' more than once"
        raise DataError(problem, None, f"Give one value for each label. {BY_POSITION}")
    found, extra = index.get_indexer(wanted.index), index[~index.isin(wanted.index)]
    if len(extra):
        extended(tuple(wanted.index), name, extra)
        problem = f"{name} has the label '{extra[0]}', which {wanted.name} does not"
        raise DataError(problem, None, f"{hint(extra[0], tuple(wanted.index))} {BY_POSITION}")
    if (found < 0).any():
        problem = f"{name} has no value for {listed(wanted.index[found < 0])}, which {wanted.name} has"
        raise DataError(problem, None, f"Give a value, or NA, for each label. {BY_POSITION}")
    return np.asarray(found)


def numbered(index: pd.Index) -> np.ndarray | None:
    """Where each of the numbers 1, 2, ... is, if the labels are those numbers."""
    if index.dtype.kind not in "iuf":
        return None
    found = np.argsort(index.to_numpy())
    return found if np.array_equal(index.to_numpy()[found], np.arange(1, len(index) + 1)) else None


def overlap(first: pd.Index, second: pd.Index) -> bool:
    """Whether two sets of text labels are of the same things, unlike the columns y1, y2 and x1, x2 of wide tables."""
    if first is second or first.isin(second).any():
        return True
    return not set(map(str.casefold, first)).isdisjoint(map(str.casefold, second))


def agree(first: pd.Index, second: pd.Index) -> bool:
    """Whether one is the start of the other, as the fitted years are of the years of a forecast."""
    return first is second or first[: len(second)].equals(second[: len(first)])


def reordering(order: Order, other: Order) -> np.ndarray | None:
    """For two indexes of the same numbers or dates, the positions that put one in the other's order."""
    first, second = order.index, other.index
    if len(first) != len(second) or not (first.is_unique and second.is_unique) or first.nlevels != second.nlevels:
        return None
    if ((found := first.get_indexer(second)) < 0).any():
        return None
    if not (is_key(first) and is_key(second)):
        raise DataError(
            f"{order.name} and {other.name} have the same row numbers in their pandas index, but in different orders",
            remedy=f"To match the rows by those numbers, use .sort_index() on both. {BY_POSITION}",
        )
    return np.asarray(found)
