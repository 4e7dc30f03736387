"""Spreads a study's true values and designs out into a grid of scenarios."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxgibbs.compiler.plates import find_plates
from jaxgibbs.errors import DataError
from jaxgibbs.io.data import merge, read_parts
from jaxgibbs.io.datasets import is_source, is_table
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Program

Point = tuple[Hashable | None, Any]  # the user's label, if any, and the values

_SPELT = 6  # cells of an array that a label shows


def points(given: Any, rank: Callable[[str], int | None], sizes: Collection[str] = ()) -> list[Point]:
    """A mapping gives every combination of the names that have one axis more than their `rank` in the model.

    A list of mappings, or a mapping of them by label, gives those of each in turn.
    """
    if isinstance(given, list | tuple):
        if not given:
            raise DataError("the grid is empty", None, "Give at least one set of values.")
        return [
            point for own in given for point in ([(None, own)] if isinstance(own, list) else points(own, rank, sizes))
        ]
    if not isinstance(given, Mapping):
        return [(None, {} if given is None else given)]
    if given and all(rank(name) is None and is_source(own) for name, own in given.items()):
        return [(label, x) for label, own in given.items() for _, x in points([own], rank, sizes)]
    spread = {
        name: list(x) for name, x in given.items() if _rank_of(x) == (rank(name) or 0) + 1 and rank(name) is not None
    }
    if empty := [name for name, x in spread.items() if not x]:
        raise DataError(f"the grid has no values of {empty[0]}", None, "Give at least one.")
    arrays = [name for name in spread if rank(name)]
    if arrays and (size := next((name for name in spread if name in sizes), None)):
        remedy = f'Give a list of designs, as in [{{"{size}": ..., "{arrays[0]}": ...}}, ...].'
        raise DataError(f"the grid would pair every {size} with every {arrays[0]}", None, remedy)
    return [(None, {**given, **dict(zip(spread, own, strict=True))}) for own in itertools.product(*spread.values())]


def table_rows(table: Any) -> list[dict[str, np.ndarray]]:
    """The values in each row of a DataFrame or a file. Columns such as `b[,1]` and `b[,2]` make a vector."""
    columns = {name: np.atleast_1d(own.array) for name, own in merge(read_parts(table, None)).items()}
    if len(counts := {len(x) for x in columns.values()}) != 1:
        raise DataError(
            "the true values are not a table", None, "Give a column for each name, and a row for each scenario."
        )
    return [{name: x[k] for name, x in columns.items()} for k in range(counts.pop())]


def first_values(program: Program, values: Mapping[str, Any]) -> dict[str, Any]:
    """The first point of a grid, in the names that are data. A model can be built with it."""
    ranks, defined = (
        find_plates(program).ranks,
        {own.target.name for own, _ in walk.relations(program.data + program.model)},
    )
    data = {name: x for name, x in values.items() if name in walk.names(program) - defined}
    return dict(points(data, lambda name: ranks.get(name, 0))[0][1])


def _rank_of(x: Any) -> int:
    """Also of a list of arrays that differ in length. Labelled values are never a grid."""
    if isinstance(x, list | tuple | range):
        return 1 + (_rank_of(x[0]) if len(x) else 0)
    return -1 if isinstance(x, Mapping) or is_table(x) else np.ndim(x)


def columns(
    labels: Sequence[Hashable | None], values: Sequence[Mapping[str, np.ndarray]], name: str
) -> dict[str, list[Any]]:
    """What tells some points apart: the user's labels, the short values that differ, or else a number, as `name`."""
    found: dict[str, list[Any]] = {name: list(labels)} if None not in labels else {}
    for key in dict.fromkeys(key for own in values for key in own) if len(set(labels) - {None}) < len(labels) else ():
        arrays = [np.ravel(own.get(key, np.nan)) for own in values]
        if max(x.size for x in arrays) <= _SPELT and len({x.tobytes() for x in arrays}) > 1:
            found[key] = _spelt(arrays)
    if len(labels) > 1 and len({tuple(map(str, own)) for own in zip(*found.values(), strict=True)}) < len(labels):
        found = {name: list(range(1, len(labels) + 1))} | {key: x for key, x in found.items() if key != name}
    return found


def _spelt(arrays: Sequence[np.ndarray]) -> list[Any]:
    """One number stands for an array that has it throughout."""
    if all((x == x[0]).all() for x in arrays):
        numbers = np.array([x[0] for x in arrays])
        return list((numbers.astype(int) if (numbers % 1 == 0).all() else numbers).tolist())
    return ["drawn" if np.isnan(x).all() else ",".join(f"{cell:g}" for cell in x) for x in arrays]
