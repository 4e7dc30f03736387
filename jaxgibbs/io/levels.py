"""Sets of labels: pools those of several columns into one order, and codes a column against such a set."""

from __future__ import annotations

import heapq
import itertools
import re
import string
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxgibbs.errors import DataError, Span, closest
from jaxgibbs.io.cells import Coded, Value, alphabetical, as_label, as_numbers, spelling

if TYPE_CHECKING:
    from jaxgibbs.compiler.uses import Use

Levels = tuple[str, ...]  # code 1 is the first

_LISTED = 10


def pooled(columns: Mapping[str, Coded]) -> Levels:
    """The labels of all the columns. Those of categories come first, in their order, and the rest alphabetically."""
    orders = {name: column.labels for name, column in columns.items() if column.declared}
    first = _merged(orders)
    rest = alphabetical({label for column in columns.values() for label in column.labels}.difference(first))
    numbers = as_numbers(rest)
    return first + (rest if numbers is None else tuple(rest[k] for k in np.argsort(numbers)))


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
        refuse_twin(name, label, spellings)
    return (*levels, *new)


def refuse_twin(name: str, label: str, spellings: Mapping[str, str]) -> None:
    """`spellings` has each known label by its `spelling`."""
    if twin := spellings.get(spelling(label)):
        raise DataError(
            f"{name} has the label '{label}', which differs only in case or spacing from '{twin}'",
            remedy=f"Did you mean '{twin}'? Spell it so, or give a new group a name of its own.",
        )


def named_as(value: Value, levels: Levels) -> Value:
    """Where the levels are numbers, the value's numbers as labels. Elsewhere numbers stay, as they are the codes."""
    if isinstance(value, Coded) and set(value.labels) <= set(levels):
        return value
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


def check_uses(name: str, uses: Collection[Use], levels: Levels, old: Levels, declared: bool) -> None:
    """Refuses text where the model would compute with its codes. The `old` levels have passed already."""
    from jaxgibbs.compiler.uses import Kind  # which loads JAX, as reading a file must not

    if levels == old:
        return
    codes = ", ".join(f"'{label}' is {code}" for code, label in enumerate(levels[:4], 1)) + ", ..." * (len(levels) > 4)
    for use in uses:
        if use.kind is Kind.SUCCESSES:
            example = f"{name} == '{levels[-1]}'" if levels else "0 and 1"
            raise DataError(f"{name} is text, but the model needs 0 and 1, or counts", use.span, f"Give {example}.")
        if use.kind is Kind.LITERAL and not old and use.literal not in range(1, len(levels) + 2):
            problem = f"{name} is text, and none of its codes is {use.literal:g}: {codes}"
            raise DataError(problem, use.span, f"Compare with a code, or give {name} as numbers.")
        if len(levels) == 2 and not old:
            continue
        found = f"has the new label '{levels[len(old)]}'" if old else f"is text with the labels {listed(levels)}"
        if use.kind is Kind.AMOUNT:
            remedy = f"Give {name} as numbers, or give each label an effect of its own, as in b[{name}[i]]."
            raise DataError(f"{name} {found}, but the model computes with it", use.span, remedy)
        if use.kind is Kind.ORDER and (old or not declared):
            remedy = "Give the labels in their order, to a new Model, as a pd.Categorical or an R factor."
            raise DataError(f"{name} {found}, but the model needs to know their order", use.span, remedy)


def check_series(name: str, levels: Levels, span: Span) -> None:
    """Refuses plain text whose order matters, unless it was plainly written to be sorted."""
    if len(levels) > 2 and not _sorts_as_meant(levels):
        raise DataError(
            f"{name} is text, and the model would take its alphabetical order {listed(levels)} as that of a series",
            span,
            f"Give {name} as the numbers 1, 2, ..., or its labels in their order, as a pd.Categorical or an R factor.",
        )


def _sorts_as_meant(levels: Levels) -> bool:
    """As A, B, C do, and `1 low`, `2 high`, and `wk09`, `wk10`, and dates that begin with the year."""
    if [label.casefold() for label in levels] == list(string.ascii_lowercase[: len(levels)]):
        return True
    parts = [re.split(r"(\d+)", label) for label in levels]
    if min(map(len, parts)) == 1 or len({(own[0], len(own[1])) for own in parts}) > 1:
        return False
    same_form = len({(*own[::2], *map(len, own[1::2])) for own in parts}) == 1
    if len(parts[0]) == 3 or len(parts[0][1]) in (1, 4):  # otherwise it may be a day or a month, before the year
        return same_form or len({own[1] for own in parts}) == len(parts)
    return False


def hint(label: str, levels: Sequence[str]) -> str:
    near = closest(label, levels[:10_000])
    return f"Did you mean '{near}'?" if near else f"The labels are {listed(levels)}."


def listed(labels: Collection[object]) -> str:
    return ", ".join(f"'{label}'" for label in itertools.islice(labels, _LISTED)) + ", ..." * (len(labels) > _LISTED)
