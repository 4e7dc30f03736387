"""Reads data for a model: gives each plate one set of labels, codes text by it, and aligns labelled axes with it.

`read_for` reads a model's data. `read_further` reads whatever data comes later, and keeps the model's codes.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgibbs.compiler.labels import Labels, axis_labels
from jaxgibbs.compiler.plates import Axis, Plate, Plates, find_plates
from jaxgibbs.compiler.uses import Kind, find_series, find_uses
from jaxgibbs.errors import DataError, warn
from jaxgibbs.io.aligning import Aligner, Order, as_levels, positions, text_index
from jaxgibbs.io.cells import Coded, Value, alphabetical, spelling, warn_of_twins
from jaxgibbs.io.data import Data, merge, read_parts
from jaxgibbs.io.keys import keyed
from jaxgibbs.io.labelled import Labelled, is_text
from jaxgibbs.io.levels import (
    Levels,
    check_series,
    check_uses,
    extended,
    hint,
    listed,
    named_as,
    pooled,
    recoded,
    refuse_twin,
)
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Program

_COMPONENTS = 10_000  # a longer axis is of cases, whose labels need not be compared to find the plates


def read_for(program: Program, source: Any) -> Data:
    """The data of a new model. Data that is coded already, as `with_data` and a pickle pass it, stays as it is."""
    if isinstance(source, Data) and source.origin is not None:
        return source
    data = read_further(program, Data(), source, refit=True)
    return replace(data, origin=data.only(walk.names(program)))


def read_further(
    program: Program,
    fitted: Data,
    source: Any,
    *,
    refit: bool = False,
    batch: bool = False,
    set_aside: Collection[str] = (),
) -> Data:
    """What `source` gives, in the codes and the order of the `fitted` data. `fitted | result` is the whole.

    A new label gets the next code. In a `refit` no draws are reused, so an axis such as the columns of a design matrix
    may take other labels. A `batch` is a refit whose arrays have a leading data-set axis, which has position -1 in the
    result's `indexes`. The fitted values of the variables in `set_aside` are unused, so new cases need not match them.
    """
    used = walk.names(program)
    parts = list(read_parts(source, used))
    given = {name: own for part in parts for name, own in part.values.items()}
    has_labels = any(own.indexes or isinstance(own.value, Coded) for own in given.values())
    if not (has_labels or fitted.levels or fitted.indexes or len(parts) > 1 or any(part.table for part in parts)):
        return Data.of(merge(parts))
    if not batch:
        parts = keyed(parts, _plates(program, fitted, given, False), used, fitted, refit)
    variables = merge(parts)
    own = {name: x for name, x in variables.items() if name in used}
    plates = _plates(program, fitted, own, batch)
    coder = _Coder(program, Aligner(program, plates, fitted, own, refit or batch, batch, set_aside))
    moved = (name for name, x in coder.variables.items() if not np.array_equal(x.array, variables[name].array, True))
    return replace(_as_data(variables | coder.variables, batch), faults=coder.faults, rearranged=frozenset(moved))


def labels_of(
    program: Program, data: Data, shapes: Mapping[str, tuple[int, ...]], batched: Collection[str] = ()
) -> dict[Axis, Labels]:
    """The text that names the cells along the axes of arrays with these shapes, as `make_fit` takes it."""
    text = {axis: index for axis, index in data.indexes.items() if axis[1] >= 0 and is_text(index) and index.is_unique}
    if not text and not data.levels:
        return {}
    tuples = {id(index): index for index in text.values()}  # the columns of a table share one index
    labels = {key: tuple(index.tolist()) for key, index in tuples.items()}
    given = {axis: labels[id(index)] for axis, index in text.items()}
    return axis_labels(plates_of(program, data, batched), data.levels, given, shapes)


def plates_of(program: Program, data: Data, batched: Collection[str] = ()) -> Plates:
    values = {name: x[0] if name in batched else x for name, x in data.values.items()}
    short = {axis: index for axis, index in data.indexes.items() if len(index) <= _COMPONENTS and is_text(index)}
    return find_plates(program, values, data.levels, {axis: index for axis, index in short.items() if axis[1] >= 0})


def _plates(program: Program, fitted: Data, variables: Mapping[str, Labelled], batch: bool) -> Plates:
    new = _as_data(variables, batch)
    batched = [name for name, x in new.values.items() if batch and x.ndim and len(x)]
    return plates_of(program, replace(fitted | new, levels=new.levels | fitted.levels), batched)


def _as_data(variables: Mapping[str, Labelled], batch: bool) -> Data:
    data = Data.of(variables)
    return replace(data, indexes={(name, k - batch): index for (name, k), index in data.indexes.items()})


class _Coder:
    """Codes and aligns the aligner's `variables`, one plate at a time."""

    def __init__(self, program: Program, aligner: Aligner) -> None:
        self._aligner, self.variables, self._fitted = aligner, aligner.variables, aligner.fitted
        self._refit, self._batch, self._kept = aligner.refit, aligner.batch, aligner.kept
        self._uses, self.faults = find_uses(program), dict[int, DataError]()
        self._series = find_series(program)
        aligner.align(aligner.datasets, ())
        text = [*self._fitted.levels, *self._columns(self.variables)]
        coded = dict.fromkeys(plate for name in text if (plate := aligner.plates.of_values(name)))
        levels = {plate: own for plate in coded if (own := self._code(plate))}
        for plate in aligner.axes:
            if plate not in levels and plate is not aligner.datasets:
                aligner.align(plate, levels.values())

    def _set(self, name: str, value: Value) -> None:
        self.variables[name] = replace(self.variables[name], value=value)

    def _code(self, plate: Plate) -> Levels:
        """Gives the plate's codes their one set of levels, and puts its labelled axes in that order."""
        names = [name for name in plate.codes if name in self.variables]
        known = [self._fitted.levels[name] for name in plate.codes if name in self._fitted.levels]
        fitted = [order for order in self._aligner.fitted_orders(plate) if is_text(order.index)]
        known += [tuple(order.index) for order in fitted]
        old = max(known, key=len, default=())
        if not old and self._keeps_numbers(plate, names):
            return ()
        levels = old or pooled(self._columns(names))
        for name in names:
            self._set(name, named_as(self.variables[name].value, levels))
            if self._batch and old:
                self._blank_faults(name, old)
        columns = self._columns(names)
        orders = {axis: own for axis, order in self._aligner.orders(plate).items() if (own := as_levels(order, levels))}
        in_use = {label: name for name, column in columns.items() for label in column.used()}
        levels = self._grown(old, columns, orders) if old else self._first_levels(plate, columns, orders)
        if old and self._refit and not self._batch:
            if self._replaces_groups(plate, levels, columns, in_use):
                old, levels = (), self._first_levels(plate, columns, orders)
            elif levels not in (old, alphabetical(levels)) and (plain := self._aligner.unlabelled(plate, orders)):
                text = f"{plain[0]} has no labels, and is taken to be in the order {listed(levels)}, new labels last."
                warn(f"{text} Label it, to be sure.")
        self._check_room(plate, levels, old, in_use, orders)
        for name in plate.codes:
            if name in columns or (name in self._kept and name in self._fitted.levels):
                check_uses(name, self._uses.get(name, ()), levels, old, name in columns and columns[name].declared)
        for name in names:
            if name in columns or name in self._fitted.levels:
                self._set(name, recoded(self.variables[name].value, levels, name))
        # A category may list further levels, for which the model has no cell.
        wanted = levels
        if in_use.keys().isdisjoint(levels[plate.size :]) and all(len(o.index) < len(levels) for o in orders.values()):
            wanted = levels[: plate.size]
        for order in fitted if self._refit and not self._batch else ():
            if order.name in self._kept and (lacking := [x for x in levels[len(order.index) :] if x in in_use]):
                problem = f"{order.name} has no value for {listed(lacking)}, which {in_use[lacking[0]]} has"
                raise DataError(problem, None, f"Give {order.name} again, with every label.")
        if orders:
            whole = Order(next(iter(columns), plate.codes[0]), text_index(wanted))
            self._aligner.move(plate, {axis: (positions(order, whole), whole) for axis, order in orders.items()})
        return levels

    def _replaces_groups(
        self, plate: Plate, levels: Levels, columns: Mapping[str, Coded], in_use: Collection[str]
    ) -> bool:
        """Whether the data brings a whole set of groups, for which the old codes leave no room and are not needed."""
        if plate.size is None or set(in_use).isdisjoint(levels[plate.size :]):
            return False
        return self._kept.isdisjoint([*plate.codes, *dict(plate.axes)]) and len(pooled(columns)) == plate.size

    def _blank_faults(self, name: str, old: Levels) -> None:
        """A label that would be refused fails only the data sets that have it."""
        column = self.variables[name].value
        if not isinstance(column, Coded) or not column.codes.ndim:
            return
        errors: dict[int, DataError] = {}
        known, spellings = set(old), {spelling(level): level for level in old}
        for code, label in enumerate(column.labels, 1):
            try:
                if label not in known:
                    refuse_twin(name, label, spellings)
                    check_uses(name, self._uses.get(name, ()), (*old[:2], label), old[:2], False)
            except DataError as error:
                errors[code] = error
        faulty = np.isin(column.codes, list(errors))
        for dataset, code in zip(np.nonzero(faulty)[0].tolist(), column.codes[faulty].tolist(), strict=True):
            self.faults.setdefault(dataset, errors[int(code)])
        self._set(name, replace(column, codes=np.where(faulty, np.nan, column.codes)))

    def _columns(self, names: Collection[str]) -> dict[str, Coded]:
        return {name: value for name in names if isinstance(value := self.variables[name].value, Coded)}

    def _keeps_numbers(self, plate: Plate, names: Collection[str]) -> bool:
        """A category of numbers is those numbers, unless they can only be the names of groups, as 101 and 205 are."""
        columns = self._columns(names)
        numbers = {name: x for name, column in columns.items() if (x := column.numbers) is not None}
        if len(numbers) < len(columns):
            if not self._refit:
                name = next(name for name in columns if name not in numbers)
                raise DataError(f"{name} is text, but the fitted data has no labels for it", None, "Give numbers.")
            return False
        distinct = np.unique(np.concatenate([[np.nan], *(x.ravel() for x in numbers.values())]))[:-1]
        fit = ((distinct >= 1) & (distinct <= (plate.size or len(distinct))) & (distinct % 1 == 0)).all()
        as_number = any(use.kind not in (Kind.CODE, Kind.SHOWN) for n in names for use in self._uses.get(n, ()))
        before = self._kept if self._refit and plate.size else self._fitted.values
        was_number = any(name in before for name in plate.codes)
        if plate.axes and not (fit or as_number or was_number):
            return False
        for name, x in numbers.items():
            self._set(name, x)
        return True

    def _first_levels(self, plate: Plate, columns: Mapping[str, Coded], orders: Mapping[Axis, Order]) -> Levels:
        """A label that only a labelled axis has is a group without cases."""
        levels = pooled(columns)
        if len(columns) > 1 and all(column.labels != levels for column in columns.values()):
            warn_of_twins(levels, lambda label: next(name for name in columns if label in columns[name].labels))
        declared, extra = any(column.declared for column in columns.values()), Levels()
        for order in orders.values():
            if not order.index.isin(levels).any():
                positions(order, Order(next(iter(columns)), text_index(levels)))
            extra = extended(levels + extra, order.name, order.index.unique())[len(levels) :]
        # Cases that name each other, as in a pedigree, stay in the order of their table.
        rows = next((orders[name, 0].index.unique() for name in columns if (name, 0) in orders), None)
        if rows is not None and not declared:
            return extended(tuple(rows), next(iter(columns)), levels + extra)
        if declared:
            return levels + alphabetical(extra)
        levels = alphabetical(levels + extra)
        for axis in (axis for axis in plate.axes if axis in self._series and columns):
            check_series(next(iter(columns)), levels, self._series[axis])
        return levels

    def _grown(self, old: Levels, columns: Mapping[str, Coded], orders: Mapping[Axis, Order]) -> Levels:
        levels = old
        for name, column in columns.items():
            levels = extended(levels, name, column.used())
        for order in orders.values():
            levels = extended(levels, order.name, order.index.unique())
        return old + alphabetical(levels[len(old) :])

    def _check_room(
        self, plate: Plate, levels: Levels, old: Levels, in_use: Mapping[str, str], orders: Mapping[Axis, Order]
    ) -> None:
        """In a batch, the compiler finds which data sets have a code that is too large."""
        if plate.size is None or len(levels) <= plate.size or self._batch:
            return
        room = f"the model has room for only {plate.size} of the {len(levels)} labels"
        more = "For a new group, also raise the number of groups."
        known = old or tuple(label for label in levels if label in in_use)
        for order in orders.values():
            if len(extra := order.index[~order.index.isin([*known, *in_use])]):
                problem = f"{order.name} has the label '{extra[0]}', which no case has, and {room}"
                raise DataError(problem, None, f"{hint(extra[0], known)} Correct it or leave it out. {more}")
        for label in levels[plate.size :] if old else ():
            if label in in_use:
                new = ", which the fitted data does not" * (label not in old)
                remedy = f"{hint(label, old)} {more}" if new else "Fitted labels keep their codes."
                remedy += " To code the labels afresh, build a new Model." * self._refit
                raise DataError(f"{in_use[label]} has the label '{label}'{new}, and {room}", None, remedy)
