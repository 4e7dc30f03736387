"""Data and initial values, from any source, as named float64 arrays."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxgibbs.errors import DataError, closest
from jaxgibbs.io.arrays import MAX_AXES, check_size, convert
from jaxgibbs.io.cells import Coded, Value, tidy
from jaxgibbs.io.files import Block, Records, read_file

_COLUMN = re.compile(rf"([^\[\]]+?) ?\[ ?((?:, ?[1-9][0-9]{{0,8}} ?){{0,{MAX_AXES - 1}}})\]")


@dataclass(frozen=True, eq=False)
class Data:
    """Arrays by name, with NaN for NA, and the labels behind those that were text: code 1 is the first label."""

    values: dict[str, np.ndarray] = field(default_factory=dict)
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)


def read_data(
    source: Any, levels: Mapping[str, Sequence[str]] | None = None, *, needed: Container[str] | None = None
) -> Data:
    """Read None, Data, a mapping, a DataFrame, a path, or a list of them.

    `levels` are the labels of an earlier read, whose codes are then reused. If `needed` names the model's
    variables, a table's other columns are left out with a warning when they cannot be read.
    """
    values = _merge(_blocks(source, needed))
    for name, labels in (levels or {}).items():
        if name in values:
            values[name] = _recode(name, values[name], tuple(labels))
    return Data(
        {name: _numbers(value) for name, value in values.items()},
        {name: value.labels for name, value in values.items() if isinstance(value, Coded)},
    )


def read_inits(inits: Any, chains: int) -> list[dict[str, np.ndarray]]:
    """Each chain's initial values, from None, a mapping or a path for all chains, or a list with one per chain."""
    if isinstance(inits, str | os.PathLike):
        blocks = read_file(inits)
        # Lists that repeat each other's names cannot be parts of one set.
        per_chain = len(blocks) > 1 and (isinstance(blocks, Records) or blocks[0].keys() & blocks[1].keys())
        groups = [[block] for block in blocks] if per_chain else [blocks]
        sets = [_merge((os.fspath(inits), block) for block in group) for group in groups]
    else:
        sets = [_merge(_blocks(item, None)) for item in (inits if isinstance(inits, list | tuple) else [inits])]
    if len(sets) not in (1, chains) or (isinstance(inits, list | tuple) and len(sets) != chains):
        raise DataError(
            f"the number of sets of initial values ({len(sets)}) is not the number of chains ({chains})",
            remedy="Give a list with one set per chain, or one set, not in a list, for all chains.",
        )
    for values in sets:
        for name, value in values.items():
            if isinstance(value, Coded):
                raise DataError(f"the initial value of {name} is text", remedy="Initial values are numbers or NA.")
    return [{name: _numbers(v).copy() for name, v in sets[chain % len(sets)].items()} for chain in range(chains)]


def _numbers(value: Value) -> np.ndarray:
    return value.codes if isinstance(value, Coded) else value


def _blocks(source: Any, needed: Container[str] | None) -> Iterator[tuple[str | None, Mapping[Any, Any]]]:
    """Each block of named values, with the name of its file."""
    pandas = sys.modules.get("pandas")
    for item in source if isinstance(source, list | tuple) else [source]:
        if isinstance(item, Data):
            coded = {name: Coded(item.values[name], labels) for name, labels in item.levels.items()}
            yield None, item.values | coded
        elif isinstance(item, Mapping):
            yield None, item
        elif isinstance(item, str | os.PathLike):
            blocks = read_file(item, needed)
            for block in [_columns(blocks)] if isinstance(blocks, Records) else blocks:
                yield os.fspath(item), block
        elif pandas and isinstance(item, pandas.DataFrame):
            from jaxgibbs.io.tables import read_frame

            yield None, read_frame(item, needed)
        elif item is not None:
            raise DataError(
                f"values cannot be read from an object of type {type(item).__name__}",
                remedy='Give a mapping such as {"y": y}, a DataFrame, the path of a file, or a list of them.',
            )


def _columns(records: Records) -> Block:
    names = dict.fromkeys(name for record in records for name in record)
    check_size(len(names) * len(records), "the table of JSON records")
    return {name: [record.get(name) for record in records] for name in names}


def _merge(blocks: Iterator[tuple[str | None, Mapping[Any, Any]]]) -> dict[str, Value]:
    found: dict[str, dict[tuple[int, ...], tuple[Value, str]]] = {}
    for file, block in blocks:
        origin = file or "the values given directly"
        for key, raw in block.items():
            if not isinstance(key, str):
                raise DataError(f"{key!r} is not the name of a variable", remedy="Names are strings.")
            name = tidy(key)
            if name.startswith(".RNG"):
                continue
            value = convert(raw, f"{file}: {name}" if file else name)
            # A heading such as `x[]` or `x[,2]` gives one column of x.
            index: tuple[int, ...] = ()
            if (column := _COLUMN.fullmatch(name)) and _numbers(value).ndim == 1:
                name, index = column[1], tuple(int(i) - 1 for i in column[2].split(",")[1:])
            parts = found.setdefault(name, {})
            first = next(iter(parts), index)
            rival = parts.get(index if len(first) == len(index) else first)
            if rival and not (index in parts and _same(rival[0], value)):
                where = f"in {origin}" if rival[1] == origin else f"in {rival[1]} and in {origin}"
                raise DataError(f"{key} is given twice with different values, {where}", remedy="Remove one of them.")
            parts[index] = value, origin
    return {name: parts[()][0] if () in parts else _assemble(name, parts) for name, parts in found.items()}


def _same(a: Value, b: Value) -> bool:
    labels = [value.labels if isinstance(value, Coded) else None for value in (a, b)]
    return labels[0] == labels[1] and np.array_equal(_numbers(a), _numbers(b), equal_nan=True)


def _assemble(name: str, parts: Mapping[tuple[int, ...], tuple[Value, str]]) -> np.ndarray:
    """The array whose columns came from tables. A column that none gives is NA."""
    lengths = {len(_numbers(value)): origin for value, origin in parts.values()}
    if len(lengths) > 1:
        raise DataError(
            f"the columns of {name} differ in length: " + ", ".join(f"{n} in {o}" for n, o in lengths.items())
        )
    shape = (*lengths, *(max(axis) + 1 for axis in zip(*parts, strict=True)))
    check_size(math.prod(n or 1 for n in shape), name)
    array = np.full(shape, np.nan)
    for index, (value, origin) in parts.items():
        if isinstance(value, Coded):
            raise DataError(f"a column of {name} holds text in {origin}", remedy="A matrix's columns hold numbers.")
        np.moveaxis(array, 0, -1)[index] = value
    return array


def _recode(name: str, value: Value, fitted: tuple[str, ...]) -> Coded:
    codes = {label: code for code, label in enumerate(fitted, 1)}
    if not isinstance(value, Coded):
        # Numbers are the codes themselves, unless the fitted labels are numbers too.
        distinct = np.unique(value[~np.isnan(value)])
        labels = tuple(str(x) if str(x) in codes else f"{x:.15g}" for x in distinct.tolist())
        if not any(label in codes for label in labels):
            return Coded(value, fitted)
        value = Coded(np.where(np.isnan(value), np.nan, np.searchsorted(distinct, value) + 1), labels)
    table = np.array([np.nan, *(codes.get(label, 0) for label in value.labels)])
    positions = np.nan_to_num(value.codes).astype(np.intp)
    recoded = np.asarray(table[positions])
    if (recoded == 0).any():
        label = value.labels[positions[recoded == 0][0] - 1]
        near = closest(label, fitted)
        known = ", ".join(f"'{known}'" for known in fitted[:10]) + (", ..." if len(fitted) > 10 else "")
        raise DataError(
            f"{name} has the label '{label}', which the fitted data does not",
            remedy=f"Did you mean '{near}'?" if near else f"The fitted labels are {known}.",
        )
    return Coded(recoded, fitted)
