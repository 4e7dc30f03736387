"""Sets of labels: pools those of several columns into one order, and codes a column against such a set."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from jaxgibbs.errors import DataError, closest
from jaxgibbs.io.cells import Coded, Value, alphabetical, as_label, as_numbers, spelling

Levels = tuple[str, ...]  # code 1 is the first

_LISTED = 10


def pooled(columns: Mapping[str, Coded]) -> Levels:
    """The labels of all the columns. Those of categories come first, in their order, and the rest alphabetically."""
    orders = {name: column.labels for name, column in columns.items() if column.declared}
    first = _merged(orders)
    return first + alphabetical({label for column in columns.values() for label in column.labels}.difference(first))


def _merged(orders: Mapping[str, Levels]) -> Levels:
    """One order that agrees with each, and is alphabetical where they leave a choice."""
    if len(distinct := set(orders.values())) < 2:
        return distinct.pop() if distinct else ()
    followers, waiting = defaultdict(list), Counter[str]()
    for order in distinct:
        for label, follower in itertools.pairwise(order):
            followers[label].append(follower)
            waiting[follower] += 1
    ready = sorted({(order[0].casefold(), order[0]) for order in distinct if order and not waiting[order[0]]})
    merged = []
    while ready:
        merged.append(heapq.heappop(ready)[1])
        for follower in followers[merged[-1]]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, (follower.casefold(), follower))
    if any(waiting.values()):
        disputed = [f"{name} has {listed([x for x in order if waiting[x]])}" for name, order in orders.items()]
        raise DataError(
            f"{' and '.join(orders)} share one set of labels, but their categories' orders conflict: "
            + "; ".join(disputed),
            remedy="Give them the same categories, or make all but one of them plain text.",
        )
    return tuple(merged)


def extended(levels: Levels, name: str, labels: Iterable[str]) -> Levels:
    """The levels and, after them, the new labels. A label that is only another spelling of a level is refused."""
    known = set(levels)
    if not (new := [label for label in labels if label not in known]):
        return levels
    spellings = {spelling(level): level for level in levels}
    for label in new:
        if twin := spellings.get(spelling(label)):
            raise DataError(
                f"{name} has the label '{label}', which differs only in case or spacing from '{twin}'",
                remedy=f"Did you mean '{twin}'? Spell it so, or give a new group a name of its own.",
            )
    return (*levels, *new)


def named_as(value: Value, levels: Levels) -> Value:
    """Where the levels are numbers, the value's numbers as labels. Elsewhere numbers stay, as they are the codes."""
    known, numbers = as_numbers(levels), value.numbers if isinstance(value, Coded) else value
    if known is None or numbers is None:
        return value
    distinct, which = np.unique(numbers, return_inverse=True)
    names = dict(zip(known.tolist(), levels, strict=True))
    labels = tuple(names.get(x) or as_label(x) for x in distinct[~np.isnan(distinct)].tolist())
    return Coded(np.where(np.isnan(numbers), np.nan, which.reshape(numbers.shape) + 1), labels, declared=False)


def recoded(value: Value, levels: Levels, name: str) -> Coded:
    """The value with the codes of these levels, among which each of its labels must be."""
    if not isinstance(value, Coded):
        return Coded(value, levels)
    if value.labels == levels:
        return value
    codes = {label: code for code, label in enumerate(levels, 1)}
    for label in value.used():
        if label not in codes:
            raise DataError(
                f"{name} has the label '{label}', which the fitted data does not", None, hint(label, levels)
            )
    return Coded(value.look_up([codes.get(label, np.nan) for label in value.labels]), levels, value.declared)


def hint(label: str, levels: Sequence[str]) -> str:
    near = closest(label, levels[:10_000])
    return f"Did you mean '{near}'?" if near else f"The labels are {listed(levels)}."


def listed(labels: Collection[object]) -> str:
    return ", ".join(f"'{label}'" for label in itertools.islice(labels, _LISTED)) + ", ..." * (len(labels) > _LISTED)
