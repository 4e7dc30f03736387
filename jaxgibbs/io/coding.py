"""Reads data for a model: gives each plate one set of labels, codes text by it, and aligns labelled axes with it.

`read_for` reads a model's data. `read_further` reads whatever data comes later, and keeps the model's codes.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgibbs.compiler.labels import Labels, axis_labels
from jaxgibbs.compiler.plates import Axis, Plate, Plates, find_plates
from jaxgibbs.compiler.uses import Kind, Use, find_uses
from jaxgibbs.errors import DataError, ModelWarning
from jaxgibbs.io.aligning import (
    Order,
    agree,
    as_levels,
    numbered,
    overlap,
    positions,
    reordering,
    text_index,
)
from jaxgibbs.io.cells import Coded, Value, alphabetical, warn_of_twins
from jaxgibbs.io.data import Data, merge, read_parts
from jaxgibbs.io.keys import keyed
from jaxgibbs.io.labelled import Labelled, is_key, is_text
from jaxgibbs.io.levels import Levels, extended, hint, listed, named_as, pooled, recoded
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Program, Stochastic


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
    coder = _Coder(program, fitted, {n: x for n, x in variables.items() if n in used}, refit or batch, batch, set_aside)
    data = Data.of(variables | coder.variables)
    return replace(data, indexes={(name, k - batch): index for (name, k), index in data.indexes.items()})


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
    return find_plates(program, {n: x[0] if n in batched else x for n, x in data.values.items()}, data.levels)


def _plates(program: Program, fitted: Data, variables: Mapping[str, Labelled], batch: bool) -> Plates:
    new = Data.of(variables)
    batched = [name for name, x in new.values.items() if batch and x.ndim and len(x)]
    return plates_of(program, replace(fitted | new, levels=new.levels | fitted.levels), batched)


class _Coder:
    """Codes and aligns `variables`, one plate at a time."""

    def __init__(
        self,
        program: Program,
        fitted: Data,
        variables: Mapping[str, Labelled],
        refit: bool,
        batch: bool,
        set_aside: Collection[str],
    ) -> None:
        self.variables, self._fitted, self._refit, self._batch = dict(variables), fitted, refit, batch
        self._kept = fitted.values.keys() - variables.keys() - set(set_aside)
        self._random = {r.target.name for r, _ in walk.relations(program.model) if isinstance(r, Stochastic)}
        self._plates, self._uses = _plates(program, fitted, variables, batch), find_uses(program)
        datasets = Plate()
        self._axes: dict[Plate, list[Axis]] = defaultdict(list)  # of the arrays as they are given
        for name, own in variables.items():
            for k in range(own.array.ndim):
                self._axes[datasets if batch and not k else self._plates.of_axis(name, k - batch)].append((name, k))
        text = [*fitted.levels, *(name for name, own in variables.items() if isinstance(own.value, Coded))]
        coded = dict.fromkeys(plate for name in text if (plate := self._plates.of_values(name)))
        self._levels = {plate: levels for plate in coded if (levels := self._code(plate))}
        for plate in self._axes:
            if plate not in self._levels:
                self._align_uncoded(plate)

    def _orders(self, plate: Plate) -> dict[Axis, Order]:
        indexes = {(name, k): self.variables[name].indexes.get(k) for name, k in self._axes.get(plate, ())}
        return {axis: Order(axis[0], index) for axis, index in indexes.items() if index is not None}

    def _fitted_orders(self, plate: Plate) -> list[Order]:
        return [Order(axis[0], self._fitted.indexes[axis]) for axis in plate.axes if axis in self._fitted.indexes]

    def _set(self, name: str, value: Value) -> None:
        self.variables[name] = replace(self.variables[name], value=value)

    def _code(self, plate: Plate) -> Levels:
        """Gives the plate's codes their one set of levels, and puts its labelled axes in that order."""
        names = [name for name in plate.codes if name in self.variables]
        known = [self._fitted.levels[name] for name in plate.codes if name in self._fitted.levels]
        known += [tuple(order.index) for order in self._fitted_orders(plate) if plate.codes and is_text(order.index)]
        old = max(known, key=len, default=())
        if not old and self._keeps_numbers(plate, names):
            return ()
        levels = old or pooled(self._columns(names))
        for name in names:
            self._set(name, named_as(self.variables[name].value, levels))
        columns = self._columns(names)
        orders = {axis: own for axis, order in self._orders(plate).items() if (own := as_levels(order, levels))}
        in_use = {label: name for name, column in columns.items() for label in column.used()}
        levels = self._grown(old, columns, orders) if old else self._first_levels(plate, columns, orders)
        self._check_room(plate, levels, old, in_use, orders)
        for name in plate.codes:
            if name in columns or (name in self._kept and name in self._fitted.levels):
                _check_uses(name, self._uses.get(name, ()), levels, old, name in columns and columns[name].declared)
        for name in names:
            if name in columns or name in self._fitted.levels:
                self._set(name, recoded(self.variables[name].value, levels, name))
        # A category may list levels for which the model has no cell.
        wanted = levels[: plate.size] if all(len(o.index) < len(levels) for o in orders.values()) else levels
        whole = Order(next(iter(columns), plate.codes[0]), text_index(wanted)) if orders else None
        self._move(plate, {axis: (positions(order, whole), whole) for axis, order in orders.items() if whole}, False)
        return levels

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
        was_number = any(
            name in self._kept or (name in self._fitted.values and not self._refit) for name in plate.codes
        )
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
        declared, extra = any(column.declared for column in columns.values()), ()
        for order in orders.values():
            if not order.index.isin(levels).any():
                positions(order, Order(next(iter(columns)), text_index(levels)))
            extra = extended(levels + extra, order.name, order.index.unique())[len(levels) :]
        # Cases that name each other, as in a pedigree, stay in the order of their table.
        rows = next((orders[name, 0].index.unique() for name in columns if (name, 0) in orders), None)
        if rows is not None and not declared:
            return extended(tuple(rows), next(iter(columns)), levels + extra)
        return levels + alphabetical(extra) if declared else alphabetical(levels + extra)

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

    def _align_uncoded(self, plate: Plate) -> None:
        """Without text codes, a plate keeps the order that it has, or takes that of its first labelled axis."""
        orders, fitted = self._orders(plate), self._fitted_orders(plate)
        settled = [order for order in fitted if order.name in self._kept]
        moves: dict[Axis, tuple[np.ndarray, Order]] = {}
        for axis, order in orders.items():
            if not is_text(order.index):
                move = self._by_number(plate, order, [other for other in settled if not is_text(other.index)])
            else:
                others = [other for other in settled if is_text(other.index) and other.index.is_unique]
                move = self._by_text(plate, order, others, [other for other in fitted if is_text(other.index)])
            if move:
                moves[axis] = move
            if not any(order.index is other.index for other in settled) and (not move or move[1] not in settled):
                settled.append(Order(order.name, move[1].index) if move else order)
        self._move(plate, moves, bool(plate.codes) and not any(numbered(o.index) is not None for o in orders.values()))

    def _by_number(self, plate: Plate, order: Order, settled: list[Order]) -> tuple[np.ndarray, Order] | None:
        has_codes = any(name in self.variables or name in self._fitted.values for name in plate.codes)
        if has_codes and (found := numbered(order.index)) is not None:
            return found, Order(order.name, order.index[found])
        if any(agree(order.index, other.index) for other in settled):
            return None
        for other in settled:
            if (found := reordering(order, other)) is not None:
                return found, other
            if is_key(order.index) and is_key(other.index) and order.index.names == other.index.names:
                text = f"{order.name} and {other.name} have different indexes, and are matched by position."
                warnings.warn(f"{text} If that is meant, drop the indexes with .to_numpy().", ModelWarning, 6)
                break
        return None

    def _by_text(
        self, plate: Plate, order: Order, settled: list[Order], fitted: list[Order]
    ) -> tuple[np.ndarray, Order] | None:
        if any(agree(order.index, other.index) for other in settled):
            return None
        former = [other for other in fitted if other.name == order.name]
        for other in settled:
            if overlap(order.index, other.index) or any(agree(own.index, other.index) for own in former):
                return positions(order, other), other
        if not order.index.is_unique:
            return None
        for other in former or fitted:
            other = Order(f"the fitted {other.name}", other.index)
            if other.index.is_unique and other.index.isin(order.index).all():
                labels = extended(tuple(other.index), order.name, order.index)
                whole = Order(other.name, text_index(labels))
                return positions(order, whole), whole
            if former and not self._refit and not self._is_of_cases(plate):
                return positions(order, other), other
        # An array that the model reads only as in `h[j - 1]` still follows the plate whose labels it has.
        for levels in self._levels.values() if len({name for name, _ in plate.axes}) == 1 else ():
            if len(levels) == len(order.index) and order.index.isin(levels).all():
                whole = Order(order.name, text_index(levels))
                return positions(order, whole), whole
        return None

    def _is_of_cases(self, plate: Plate) -> bool:
        """Whether new data may bring other things than the fit has: the rows of a response, or what no draw is of."""
        random = [(name in self._fitted.values, k) for name, k in plate.axes if name in self._random]
        return (True, 0) in random or all(observed for observed, _ in random)

    def _move(self, plate: Plate, moves: Mapping[Axis, tuple[np.ndarray, Order]], has_numeric_codes: bool) -> None:
        moved = [name for (name, _), (found, _) in moves.items() if (found != np.arange(len(found))).any()]
        for (name, k), (found, order) in moves.items():
            self.variables[name] = self.variables[name].taken(k, found, order.index)
        if not moved:
            return
        orders = self._orders(plate)
        labelled = {axis for axis, order in orders.items() if is_text(order.index) or is_key(order.index)} | {*moves}
        unlabelled = [n for n, k in self._axes[plate] if (n, k) not in labelled and _varies(self.variables[n].array, k)]
        unlabelled += [name for name in plate.codes if has_numeric_codes and name in self.variables]
        if unlabelled:
            index = next(order.index for (name, _), (_, order) in moves.items() if name == moved[0])
            text = f"{moved[0]} is put in the order {listed(index)} by its labels. {unlabelled[0]} has none, and is"
            warnings.warn(f"{text} taken to be in that order already. Label it too, to be sure.", ModelWarning, 6)


def _varies(array: np.ndarray, axis: int) -> bool:
    """Whether the order along an axis matters. It does not for a constant or for a multiple of the identity."""
    if array.ndim == 2 and array.shape[0] == array.shape[1] > 1:
        return not np.array_equal(array, np.where(np.eye(len(array), dtype=bool), array[0, 0], array[0, 1]))
    return not np.array_equal(array, np.roll(array, 1, axis), equal_nan=True)


def _check_uses(name: str, uses: Collection[Use], levels: Levels, old: Levels, declared: bool) -> None:
    """Refuses text where the model would compute with its codes."""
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
