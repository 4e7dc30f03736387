"""Arrays whose axes have labels: pandas and xarray objects, mappings keyed by label, and R's names and dimnames."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs.errors import DataError
from jaxgibbs.io.arrays import MAX_AXES, check_size, convert
from jaxgibbs.io.cells import Coded, Value, as_numbers, tidy
from jaxgibbs.io.levels import listed, pooled, recoded

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Labelled:
    """A value with an index for each axis that has one, by the axis's position from 0."""

    value: Value
    indexes: Mapping[int, pd.Index] = field(default_factory=dict)

    @property
    def array(self) -> np.ndarray:
        """The numbers, or the codes of text."""
        return self.value.codes if isinstance(self.value, Coded) else self.value

    def holding(self, array: np.ndarray, indexes: Mapping[int, pd.Index]) -> Labelled:
        return Labelled(replace(self.value, codes=array) if isinstance(self.value, Coded) else array, indexes)

    def taken(self, axis: int, positions: np.ndarray, index: pd.Index) -> Labelled:
        """With the cells at these positions along an axis, which `index` then labels. Position -1 gives NA."""
        array = self.array.take(positions, axis)
        np.moveaxis(array, axis, 0)[positions < 0] = np.nan
        return self.holding(array, {**self.indexes, axis: index})


def read_value(value: Any, name: str, depth: int = 0) -> Labelled:
    """A fresh copy of any value, with the labels of its axes. `name` is what messages call it."""
    if isinstance(value, Labelled):
        return Labelled(convert(value.value, name), value.indexes)
    if isinstance(value, Mapping | list | tuple):
        cells = list(value.values()) if isinstance(value, Mapping) else value
        if any(map(has_labels, set(map(type, cells)))):
            if depth == MAX_AXES:
                raise DataError(f"{name} has more than {MAX_AXES} dimensions")
            whole = _stacked([read_value(cell, f"{name}[{k}]", depth + 1) for k, cell in enumerate(cells, 1)], name)
        else:
            whole = Labelled(convert(cells, name))
        return Labelled(whole.value, {0: as_index(value), **whole.indexes}) if isinstance(value, Mapping) else whole
    if not has_labels(type(value)):
        return Labelled(convert(value, name))
    labels = value.axes if hasattr(type(value), "axes") else [value.indexes.get(dimension) for dimension in value.dims]
    return labelled(convert(value, name), labels)


def has_labels(kind: type) -> bool:
    pandas, xarray = sys.modules.get("pandas"), sys.modules.get("xarray")
    kinds = (*((pandas.Series, pandas.DataFrame) if pandas else ()), *((xarray.DataArray,) if xarray else ()))
    return issubclass(kind, (Mapping, *kinds))


def labelled(value: Value, labels: Iterable[Iterable[Any] | None]) -> Labelled:
    """A value with labels, or None, for each axis in turn. Labels that do not match their axis's length are dropped."""
    shape, indexes = Labelled(value).array.shape, [None if own is None else as_index(own) for own in labels]
    fitting = zip(indexes, shape, strict=False)
    return Labelled(value, {k: index for k, (index, n) in enumerate(fitting) if index is not None and len(index) == n})


def with_names(value: Any, names: Iterable[Any]) -> Any:
    """A value from a file, with the row, column or element names that the file has for each axis, if all are given."""
    texts = [np.ravel(own).tolist() if isinstance(own, list | np.ndarray) else [None] for own in map(bare, names)]
    found = labelled(bare(value), (own if all(isinstance(x, str) and x for x in own) else None for own in texts))
    return found if found.indexes else value


def with_row_names(column: Any, names: Any) -> Any:
    """A table's row names label its columns if they are words. Numbers only say where the rows once were."""
    found = with_names(column, [names]) if isinstance(bare(column), np.ndarray | Coded) else column
    return found if isinstance(found, Labelled) and is_text(found.indexes.get(0, ())) else column


def bare(value: Any) -> Any:
    return value.value if isinstance(value, Labelled) else value


def as_index(labels: Iterable[Any]) -> pd.Index:
    """An index of tidy text if the labels are words. Numbers, even in quotes, and dates stay what they are."""
    import pandas as pd

    index = labels if isinstance(labels, pd.Index) else pd.Index(list(labels))
    if isinstance(index, pd.CategoricalIndex):
        index = pd.Index(np.asarray(index), name=index.name)
    if index.inferred_type not in ("string", "mixed", "mixed-integer", "interval") or index.nlevels > 1:
        return index
    which, distinct = pd.factorize(index, use_na_sentinel=False)
    words = [tidy(str(label)) for label in distinct.tolist()]
    if (numbers := as_numbers(words)) is not None:
        return pd.Index(numbers[which], name=index.name)
    return pd.Index(np.array(words, object)[which], dtype=object, name=index.name)


def is_text(index: pd.Index | tuple[()]) -> bool:
    return isinstance(next(iter(index[:1]), None), str)


def is_key(index: pd.Index) -> bool:
    """Whether an index says which thing each cell is, unlike the row numbers that pandas leaves on a table."""
    return index.is_unique and (index.dtype.kind not in "iuf" or index.name is not None)


def _stacked(rows: Sequence[Labelled], name: str) -> Labelled:
    """Labelled arrays along a new first axis, each in the order of the first."""
    shape, indexes = rows[0].array.shape, {}
    if any(row.array.shape != shape for row in rows):
        remedy = "Give every row the same labels, or give each variable as a number or a list of its own."
        raise DataError(f"{name} holds named values that do not form a rectangular array", remedy=remedy)
    check_size(len(rows) * rows[0].array.size, name)
    for axis, index in rows[0].indexes.items():
        if not all(axis in row.indexes and row.indexes[axis].is_unique for row in rows):
            continue
        positions = np.array([row.indexes[axis].get_indexer(index) for row in rows])
        if (positions == np.arange(len(index))).all() or (is_key(index) and (positions >= 0).all()):
            rows = [row.taken(axis, own, index) for row, own in zip(rows, positions, strict=True)]
            indexes[axis + 1] = index
        elif is_text(index) and (positions[1:] >= 0).any():
            row = int((positions < 0).any(axis=1).argmax())
            problem = f"{name}[{row + 1}] lacks {listed(index[positions[row] < 0])}, which {name}[1] has"
            raise DataError(problem, remedy="Give every row the same labels, or drop the labels with .to_numpy().")
    text = {f"{name}[{k}]": row.value for k, row in enumerate(rows, 1) if isinstance(row.value, Coded)}
    if not text:
        return Labelled(np.stack([row.array for row in rows]), indexes)
    if any(not isinstance(row.value, Coded) and not np.isnan(row.array).all() for row in rows):
        raise DataError(f"{next(iter(text))} holds labels, but other rows of {name} hold numbers")
    levels = pooled(text)
    codes = np.stack([recoded(row.value, levels, name).codes for row in rows])
    return Labelled(Coded(codes, levels, any(own.declared for own in text.values())), indexes)
