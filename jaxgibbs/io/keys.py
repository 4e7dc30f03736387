"""Finds the key column of a table: the one that says which group, or which case, each row describes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from jaxgibbs.compiler.plates import Plate, Plates
from jaxgibbs.io.cells import Coded
from jaxgibbs.io.data import Data, Part, same
from jaxgibbs.io.labelled import Labelled, as_index, is_text


def _is_table(part: Part) -> bool:
    lengths = {own.array.shape[:1] for own in part.values.values() if own.array.ndim}
    return len(lengths) == 1 and sum(own.array.ndim > 0 for own in part.values.values()) > 1


def keyed(parts: Sequence[Part], plates: Plates, used: Collection[str], fitted: Data, refit: bool) -> list[Part]:
    """The sources, in which each table's key has become the index of its other columns.

    In a table of sites beside `u[site[i]]`, the key is the column `site`, or else a column that the model does not use
    and whose text is the sites' labels. The cases' column `site` may be among the `fitted` data: always in a `refit`,
    and otherwise if the table has another number of rows than there are cases.
    """
    known: dict[Plate | None, list[tuple[Part | None, Collection[str]]]] = defaultdict(list)
    for name, labels in fitted.levels.items():
        known[plates.of_values(name)].append((None, labels))
    for axis, index in fitted.indexes.items():
        known[plates.of_axis(*axis)] += [(None, index)] if is_text(index) else []
    columns = {part: _by_plate(part, plates, used) if _is_table(part) else {} for part in parts}
    for part in parts:
        for heading, column in part.values.items():
            name = _name(heading)
            if isinstance(column.value, Coded):
                for plate in [plates.of_values(name)] if name in used else columns[part]:
                    known[plate].append((part if name not in used else None, column.value.labels))
            for k, index in column.indexes.items():
                known[plates.of_axis(name, k)] += [(part, index)] if is_text(index) else []
    result = []
    for part in parts:
        values, spent = dict(part.values), set()
        for plate, headings in columns[part].items():
            indexed = any(0 in values[h].indexes and is_text(values[h].indexes[0]) for h in headings)
            others = [labels for source, labels in known[plate] if source is not part]
            key = None if indexed else _label_column(part, used, others)
            spent.add(key)
            for name in plate.codes:
                own, cases = part.values.get(name), plates.of_axis(name, 0)
                if own is None or own.array.ndim != 1 or cases is plate:
                    continue
                stays = refit or (cases.size not in (None, own.array.size) and _is_unique(own))
                is_listing = part.table and (isinstance(own.value, Coded) or (stays and _is_shorter(own, name, fitted)))
                repeated = any(not same(own, other.values.get(name, own)) for other in parts)
                if columns[part][cases] == [name] and (repeated or (is_listing and stays and name in fitted.values)):
                    key = name
                    spent.add(key)
                elif is_listing and _is_unique(own):  # a table with one case for each group
                    key = name
            if key is not None:
                index = as_index(_cells(part.values[key])).rename(key)
                values |= {h: Labelled(values[h].value, {**values[h].indexes, 0: index}) for h in headings}
        result.append(Part(part.source, {name: own for name, own in values.items() if name not in spent}))
    return result


def _is_shorter(column: Labelled, name: str, fitted: Data) -> bool:
    return column.array.size < fitted.values.get(name, column.array).size


def _name(heading: str) -> str:
    return heading.partition("[")[0].strip()


def _by_plate(part: Part, plates: Plates, used: Collection[str]) -> dict[Plate, list[str]]:
    """The columns that the model uses, by the plate that their rows are."""
    found = defaultdict(list)
    for heading, own in part.values.items():
        if own.array.ndim and _name(heading) in used:
            found[plates.of_axis(_name(heading), 0)].append(heading)
    return dict(found)


def _label_column(part: Part, used: Collection[str], others: Sequence[Collection[str]]) -> str | None:
    """The unused column of text that has the most of the labels by which other sources know these rows."""
    wanted = {label.casefold() for labels in others for label in labels}
    shared = {}
    for name, own in part.values.items():
        if wanted and _name(name) not in used and isinstance(own.value, Coded) and own.array.ndim == 1:
            count = len(wanted.intersection(label.casefold() for label in own.value.labels))
            if count == len(wanted) or (count and _is_unique(own)):
                shared[name] = count
    return max(shared, key=shared.__getitem__, default=None)


def _is_unique(column: Labelled) -> bool:
    return len(np.unique(column.array)) == len(column.array)


def _cells(column: Labelled) -> np.ndarray:
    if not isinstance(column.value, Coded):
        return column.value
    return np.array(["NA", *column.value.labels], object)[np.nan_to_num(column.array).astype(np.intp)]
