"""Data and initial values, from any source, as named float64 arrays."""

from __future__ import annotations

import inspect
import math
import os
import re
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs.errors import DataError
from jaxgibbs.io.arrays import MAX_AXES, check_size
from jaxgibbs.io.cells import Coded, alphabetical, tidy
from jaxgibbs.io.files import Block, Records, read_file
from jaxgibbs.io.labelled import Labelled, as_index, is_text, read_value
from jaxgibbs.io.levels import named_as, pooled, recoded

if TYPE_CHECKING:
    import pandas as pd

_TABLES = (".csv", ".tsv", ".xlsx", ".xlsm")
_COLUMN = re.compile(rf"([^\[\]]+?) ?\[ ?((?:, ?[1-9][0-9]{{0,8}} ?){{0,{MAX_AXES - 1}}})\]")


@dataclass(frozen=True, eq=False)
class Data:
    """Arrays by name, with NaN for NA, and the labels behind those that were text: code 1 is the first label.

    `indexes` label the axes that came with labels, by variable and position from 0. Once data is coded for a model,
    `origin` is the data that the model, or the first of those from which `with_data` made it, was built with.
    """

    values: dict[str, np.ndarray] = field(default_factory=dict)
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    indexes: dict[tuple[str, int], pd.Index] = field(default_factory=dict)
    origin: Data | None = None
    faults: dict[int, DataError] = field(default_factory=dict)  # in a batch, by the data set's position from 0
    rearranged: frozenset[str] = frozenset()  # those whose codes or order are not what they would have on their own

    @classmethod
    def of(cls, variables: Mapping[str, Labelled]) -> Data:
        return cls(
            {name: own.array for name, own in variables.items()},
            {name: own.value.labels for name, own in variables.items() if isinstance(own.value, Coded)},
            {(name, k): index for name, own in variables.items() for k, index in own.indexes.items()},
        )

    def only(self, names: Container[str]) -> Data:
        return Data(
            {name: x for name, x in self.values.items() if name in names},
            {name: labels for name, labels in self.levels.items() if name in names},
            {axis: index for axis, index in self.indexes.items() if axis[0] in names},
            self.origin,
            rearranged=frozenset(name for name in self.rearranged if name in names),
        )

    def __or__(self, further: Data) -> Data:
        """With the variables of `further` replaced or added."""
        kept = self.only(self.values.keys() - further.values.keys())
        values, levels = self.values | further.values, kept.levels | further.levels
        rearranged = kept.rearranged | further.rearranged
        return Data(values, levels, kept.indexes | further.indexes, self.origin, rearranged=rearranged)


@dataclass(frozen=True, eq=False)
class Part:
    """The values of one table, mapping or list in a file, and how a message calls that source."""

    source: str
    values: dict[str, Labelled]
    table: bool = False  # whether the values are surely columns, whose rows belong together


def read_data(
    source: Any, levels: Mapping[str, Sequence[str]] | None = None, *, needed: Container[str] | None = None
) -> Data:
    """Read None, Data, a mapping, a DataFrame, a path, or a list of them, without regard to any model.

    `levels` are the labels of an earlier read, whose codes are then reused. If `needed` names the model's
    variables, a table's other columns are left out with a warning when they cannot be read.
    """
    variables = merge(read_parts(source, needed))
    for name, own in variables.items():
        if levels and name in levels:
            fitted = tuple(levels[name])
            variables[name] = replace(own, value=recoded(named_as(own.value, fitted), fitted, name))
        elif isinstance(own.value, Coded) and (numbers := own.value.numbers) is not None:
            variables[name] = replace(own, value=numbers)
    return Data.of(variables)


def _plain(name: str, own: Labelled) -> np.ndarray:
    if (numbers := own.value.numbers if isinstance(own.value, Coded) else own.value) is None:
        raise DataError(f"the initial value of {name} is text", remedy="Initial values are numbers or NA.")
    return numbers


def read_inits(
    inits: Any, chains: int, arrange: Callable[[str, Labelled], np.ndarray] = _plain
) -> list[dict[str, np.ndarray]]:
    """Each chain's initial values, from None, a mapping or a path for all chains, or a list with one per chain.

    A function is called for each chain, with its number from 1 if it takes an argument. `arrange` puts a variable's
    values in a model's order and codes.
    """
    if callable(inits):
        numbered = bool(inspect.signature(inits).parameters)
        inits = [inits(chain) if numbered else inits() for chain in range(1, chains + 1)]
    if isinstance(inits, str | os.PathLike):
        blocks = read_file(inits)
        # Lists that repeat each other's names cannot be parts of one set.
        per_chain = len(blocks) > 1 and (isinstance(blocks, Records) or blocks[0].keys() & blocks[1].keys())
        groups = [[block] for block in blocks] if per_chain else [blocks]
        sets = [merge(_part(block, os.fspath(inits)) for block in group) for group in groups]
    else:
        sets = [merge(read_parts(item, None)) for item in (inits if isinstance(inits, list | tuple) else [inits])]
    if len(sets) not in (1, chains) or (isinstance(inits, list | tuple) and len(sets) != chains):
        raise DataError(
            f"the number of sets of initial values ({len(sets)}) is not the number of chains ({chains})",
            remedy="Give a list with one set per chain, or one set, not in a list, for all chains.",
        )
    arrays = [{name: arrange(name, own) for name, own in variables.items()} for variables in sets]
    return [{name: x.copy() for name, x in arrays[chain % len(sets)].items()} for chain in range(chains)]


def read_parts(source: Any, needed: Container[str] | None) -> Iterator[Part]:
    pandas = sys.modules.get("pandas")
    for item in source if isinstance(source, list | tuple) else [source]:
        if isinstance(item, Part):
            yield item
        elif isinstance(item, Data):
            yield _part({name: _variable(item, name) for name in item.values})
        elif isinstance(item, Mapping):
            yield _part(item)
        elif isinstance(item, str | os.PathLike):
            blocks = read_file(item, needed)
            for block in [_columns(blocks)] if isinstance(blocks, Records) else blocks:
                table = isinstance(blocks, Records) or os.fspath(item).lower().endswith(_TABLES)
                yield replace(_part(block, os.fspath(item)), table=table)
        elif pandas and isinstance(item, pandas.DataFrame):
            from jaxgibbs.io.tables import read_frame

            rows = {0: as_index(item.index)}
            columns = {name: Labelled(column, rows) for name, column in read_frame(item, needed).items()}
            yield replace(_part(columns), table=True)
        elif item is not None:
            raise DataError(
                f"values cannot be read from an object of type {type(item).__name__}",
                remedy='Give a mapping such as {"y": y}, a DataFrame, the path of a file, or a list of them.',
            )


def _variable(data: Data, name: str) -> Labelled:
    x, labels = data.values[name], data.levels.get(name)
    indexes = {k: data.indexes[name, k] for k in range(np.ndim(x)) if (name, k) in data.indexes}
    return Labelled(x if labels is None else Coded(x, labels, labels != alphabetical(labels)), indexes)


def _part(block: Mapping[Any, Any], file: str | None = None) -> Part:
    values: dict[str, Labelled] = {}
    source = file or "the values given directly"
    for key, raw in block.items():
        if not isinstance(key, str):
            raise DataError(f"{key!r} is not the name of a variable", remedy="Names are strings.")
        if not (name := tidy(key)).startswith(".RNG"):
            value = read_value(raw, f"{file}: {name}" if file else name)
            if not same(values.setdefault(name, value), value):
                raise _twice(name, source, source)
    return Part(source, values)


def _columns(records: Records) -> Block:
    names = dict.fromkeys(name for record in records for name in record)
    check_size(len(names) * len(records), "the table of JSON records")
    return {name: [record.get(name) for record in records] for name in names}


def merge(parts: Iterable[Part]) -> dict[str, Labelled]:
    """The variables of all the sources, with the columns of each matrix put together."""
    found: dict[str, dict[tuple[int, ...], tuple[Labelled, str]]] = {}
    for part in parts:
        for heading, value in part.values.items():
            # A heading such as `x[]` or `x[,2]` gives one column of x.
            name, index = heading, tuple[int, ...]()
            if (column := _COLUMN.fullmatch(heading)) and value.array.ndim == 1:
                name, index = column[1], tuple(int(i) - 1 for i in column[2].split(",")[1:])
            columns = found.setdefault(name, {})
            first = next(iter(columns), index)
            rival = columns.get(index if len(first) == len(index) else first)
            if rival and not (index in columns and same(rival[0], value)):
                raise _twice(heading, rival[1], part.source)
            columns[index] = value, part.source
    return {name: own[()][0] if () in own else _assemble(name, own) for name, own in found.items()}


def _twice(name: str, first: str, second: str) -> DataError:
    where = f"in {first}" if first == second else f"in {first} and in {second}"
    return DataError(f"{name} is given twice with different values, {where}", remedy="Remove one of them.")


def same(a: Labelled, b: Labelled) -> bool:
    labels = [own.value.labels if isinstance(own.value, Coded) else None for own in (a, b)]
    return a is b or (labels[0] == labels[1] and np.array_equal(a.array, b.array, equal_nan=True))


def _assemble(name: str, columns: Mapping[tuple[int, ...], tuple[Labelled, str]]) -> Labelled:
    """The array whose columns came from tables. A column that none gives is NA."""
    lengths = {len(own.array): source for own, source in columns.values()}
    if len(lengths) > 1:
        raise DataError(
            f"the columns of {name} differ in length: " + ", ".join(f"{n} in {o}" for n, o in lengths.items())
        )
    shape = (*lengths, *(max(axis) + 1 for axis in zip(*columns, strict=True)))
    check_size(math.prod(n or 1 for n in shape), name)
    headings = {index: f"{name}[{''.join(f',{i + 1}' for i in index)}]" for index in columns}
    values = {index: own.value for index, (own, _) in columns.items()}
    text = {headings[index]: x for index, x in values.items() if isinstance(x, Coded) and x.numbers is None}
    rows = next((own.indexes for own, _ in columns.values() if own.indexes), {})
    levels, array = pooled(text), np.full(shape, np.nan)
    for index, (own, source) in columns.items():
        if own.indexes and is_text(own.indexes[0]) and not own.indexes[0].equals(rows[0]):
            problem = f"the rows of {headings[index]} in {source} are not those of the other columns of {name}"
            raise DataError(problem, remedy="Put the columns in one table.")
        column = recoded(own.value, levels, name).codes if headings[index] in text else _plain(name, own)
        if text and headings[index] not in text and not np.isnan(column).all():
            problem = f"{next(iter(text))} holds text, but {headings[index]} in {source} holds numbers"
            raise DataError(problem, remedy="The columns of a matrix are all numbers or all labels.")
        np.moveaxis(array, 0, -1)[index] = column
    return Labelled(Coded(array, levels, any(x.declared for x in text.values())) if text else array, rows)
