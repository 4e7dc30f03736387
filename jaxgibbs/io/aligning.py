"""Puts the labelled axes of one plate into one order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxgibbs.compiler.plates import Axis, Plate, Plates, order_matters
from jaxgibbs.errors import DataError, warn
from jaxgibbs.io.cells import as_label, as_numbers
from jaxgibbs.io.data import Data
from jaxgibbs.io.labelled import Labelled, is_key, is_text
from jaxgibbs.io.levels import Levels, extended, hint, listed
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Program, Stochastic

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


class Aligner:
    """Reorders the axes of `variables`, which add to or replace the `fitted` data. Options are as in `read_further`."""

    def __init__(
        self,
        program: Program,
        plates: Plates,
        fitted: Data,
        variables: Mapping[str, Labelled],
        refit: bool,
        batch: bool,
        set_aside: Collection[str],
    ) -> None:
        self.plates, self.fitted, self.variables, self.refit, self.batch = plates, fitted, dict(variables), refit, batch
        self.kept = fitted.values.keys() - variables.keys() - set(set_aside)
        self._random = {r.target.name for r, _ in walk.relations(program.model) if isinstance(r, Stochastic)}
        self.datasets = Plate()
        self.axes: dict[Plate, list[Axis]] = defaultdict(list)  # of the arrays as they are given
        for name, own in variables.items():
            for k in range(own.array.ndim):
                self.axes[self.datasets if batch and not k else plates.of_axis(name, k - batch)].append((name, k))

    def orders(self, plate: Plate) -> dict[Axis, Order]:
        indexes = {(name, k): self.variables[name].indexes.get(k) for name, k in self.axes.get(plate, ())}
        return {axis: Order(axis[0], index) for axis, index in indexes.items() if index is not None}

    def fitted_orders(self, plate: Plate) -> list[Order]:
        return [Order(axis[0], self.fitted.indexes[axis]) for axis in plate.axes if axis in self.fitted.indexes]

    def align(self, plate: Plate, coded: Collection[Levels]) -> None:
        """Without text codes, a plate keeps the order that it has, or takes that of its first labelled axis.

        `coded` has the levels of the other plates.
        """
        orders, fitted = self.orders(plate), self.fitted_orders(plate)
        settled = [order for order in fitted if order.name in self.kept]
        moves: dict[Axis, tuple[np.ndarray, Order]] = {}
        for axis, order in orders.items():
            if not is_text(order.index):
                move = self._by_number(plate, order, [other for other in settled if not is_text(other.index)])
            else:
                others = [other for other in settled if is_text(other.index) and other.index.is_unique]
                move = self._by_text(plate, order, others, [other for other in fitted if is_text(other.index)])
                move = move or _following(plate, order, coded)
            if move:
                moves[axis] = move
            if not any(order.index is other.index for other in settled) and (not move or move[1] not in settled):
                settled.append(Order(order.name, move[1].index) if move else order)
        self.move(plate, moves, bool(plate.codes) and not any(numbered(o.index) is not None for o in orders.values()))

    def _by_number(self, plate: Plate, order: Order, settled: list[Order]) -> tuple[np.ndarray, Order] | None:
        has_codes = any(name in self.variables or name in self.fitted.values for name in plate.codes)
        if has_codes and (found := numbered(order.index)) is not None:
            return found, Order(order.name, order.index[found])
        if any(agree(order.index, other.index) for other in settled):
            return None
        for other in settled:
            if (found := reordering(order, other)) is not None:
                return found, other
            if is_key(order.index) and is_key(other.index) and order.index.names == other.index.names:
                text = f"{order.name} and {other.name} have different indexes, and are matched by position."
                warn(f"{text} If that is meant, drop the indexes with .to_numpy().")
                break
        return None

    def _by_text(
        self, plate: Plate, order: Order, settled: list[Order], fitted: list[Order]
    ) -> tuple[np.ndarray, Order] | None:
        if any(agree(order.index, other.index) for other in settled):
            return None
        former = [other for other in fitted if other.name == order.name]
        # New cases need not be those of the other fitted data, which a prediction may never read.
        new_cases = not self.refit and self._is_of_cases(plate)
        for other in settled:
            if new_cases and other.name in self.kept and len(other.index) != len(order.index):
                continue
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
            if former and not self.refit and not new_cases:
                return positions(order, other), other
        return None

    def _is_of_cases(self, plate: Plate) -> bool:
        """Whether new data may bring other things than the fit has: the rows of a response, or what no draw is of."""
        random = [(name in self.fitted.values, k) for name, k in plate.axes if name in self._random]
        return (True, 0) in random or all(observed for observed, _ in random)

    def unlabelled(self, plate: Plate, aligned: Collection[Axis]) -> list[str]:
        """The variables whose order along a plate matters, and is given by position alone."""
        orders = self.orders(plate).items()
        labelled = {*aligned, *(axis for axis, order in orders if is_text(order.index) or is_key(order.index))}
        axes = [axis for axis in self.axes.get(plate, ()) if axis not in labelled]
        return [name for name, k in axes if order_matters(self.variables[name].array, k)]

    def move(
        self, plate: Plate, moves: Mapping[Axis, tuple[np.ndarray, Order]], has_numeric_codes: bool = False
    ) -> None:
        """Takes the cells at these positions along each axis, which then has that order."""
        moved = [name for (name, _), (found, _) in moves.items() if (found != np.arange(len(found))).any()]
        for (name, k), (found, order) in moves.items():
            self.variables[name] = self.variables[name].taken(k, found, order.index)
        if not moved:
            return
        unlabelled = self.unlabelled(plate, moves)
        unlabelled += [name for name in plate.codes if has_numeric_codes and name in self.variables]
        if unlabelled:
            index = next(order.index for (name, _), (_, order) in moves.items() if name == moved[0])
            text = f"{moved[0]} is put in the order {listed(index)} by its labels. {unlabelled[0]} has none, and is"
            warn(f"{text} taken to be in that order already. Label it too, to be sure.")


def _following(plate: Plate, order: Order, coded: Collection[Levels]) -> tuple[np.ndarray, Order] | None:
    """An array that the model ties to no other, as in `h[j - 1]`, still follows the plate whose labels it has."""
    for levels in coded if len({name for name, _ in plate.axes}) == 1 and order.index.is_unique else ():
        if len(levels) == len(order.index) and order.index.isin(levels).all():
            whole = Order(order.name, text_index(levels))
            return positions(order, whole), whole
    return None
