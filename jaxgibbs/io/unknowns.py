"""Values for a model's unknowns, such as initial or fixed ones, in the model's order and codes."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxgibbs.compiler.labels import Labels
from jaxgibbs.compiler.plates import Axis, Plate, Plates
from jaxgibbs.errors import DataError
from jaxgibbs.io.aligning import Order, as_levels, numbered, overlap, positions, text_index
from jaxgibbs.io.cells import Coded
from jaxgibbs.io.coding import labels_of, plates_of
from jaxgibbs.io.data import Data, merge, read_inits, read_parts
from jaxgibbs.io.labelled import Labelled, has_labels, is_key, is_text, read_value
from jaxgibbs.io.levels import Levels, named_as, recoded
from jaxgibbs.language.syntax import Program


class Arranger:
    """Knows the labels of a model's arrays, which have these `shapes`, and reads values for them."""

    def __init__(
        self, program: Program, data: Data, shapes: Mapping[str, tuple[int, ...]], batched: Collection[str] = ()
    ) -> None:
        self._program, self._data, self._shapes, self._batched = program, data, shapes, batched

    @functools.cached_property
    def labels(self) -> dict[Axis, Labels]:
        return labels_of(self._program, self._data, self._shapes, self._batched)

    @functools.cached_property
    def _plates(self) -> Plates:
        return plates_of(self._program, self._data, self._batched)

    def inits(self, inits: Any, chains: int) -> list[dict[str, np.ndarray]]:
        """As `read_inits`. Numbers are codes, as they are in a fit."""
        return read_inits(inits, chains, self._arranged)

    def fixed(self, source: Any) -> dict[str, np.ndarray]:
        """From any source of data. As in data, numbers are labels where the labels are numbers."""
        found = {}
        for name, own in merge(read_parts(source, None)).items():
            found[name] = self._arranged(
                name, Labelled(named_as(own.value, self._data.levels.get(name, ())), own.indexes)
            )
        return found

    def values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Values without labels pass untouched, so JAX can trace them."""
        return {n: self._arranged(n, read_value(x, n)) if has_labels(type(x)) else x for n, x in values.items()}

    def _arranged(self, name: str, own: Labelled) -> np.ndarray:
        if isinstance(own.value, Coded):
            own = Labelled(self._codes(name, own.value), own.indexes)
        shape = self._shapes.get(name, ())
        # Axes of length 1 may be added or left out, unless there are as many axes as the model has.
        whole = own.array.ndim == len(shape)
        given, wanted = ([k for k, n in enumerate(s) if whole or n > 1] for s in (own.array.shape, shape))
        for k, position in zip(given, wanted, strict=False):
            if k in own.indexes and (found := self._positions(Order(name, own.indexes[k]), position)) is not None:
                own = own.taken(k, found, own.indexes[k])
        return own.array

    def _levels(self, plate: Plate) -> Levels:
        return max((self._data.levels.get(name, ()) for name in plate.codes), key=len, default=())

    def _codes(self, name: str, value: Coded) -> np.ndarray:
        plate = self._plates.of_values(name) or Plate()
        levels = self._levels(plate) or next((self.labels[axis] for axis in plate.axes if axis in self.labels), ())
        if levels:
            return recoded(named_as(value, levels), levels, name).codes
        if (numbers := value.numbers) is None:
            raise DataError(f"the value of {name} is text, but the model has no labels for it", None, "Give numbers.")
        return numbers

    def _positions(self, order: Order, position: int) -> np.ndarray | None:
        """Where each cell's value is, or -1 for a spare cell that has none. None leaves the order as it is."""
        axis = order.name, position
        labels, levels = self.labels.get(axis, ()), self._levels(self._plates.of_axis(*axis))
        own = as_levels(order, labels or levels)
        if own and (labels or levels) and (levels or overlap(own.index, text_index(labels))):
            labels = labels or levels[: self._shapes[order.name][position]]
            spare = len(levels) if levels and not own.index.isin(labels[len(levels) :]).any() else len(labels)
            found = positions(own, Order("the model", text_index(labels[:spare])))
            return np.append(found, np.full(len(labels) - len(found), -1))
        if is_key(order.index) and not is_text(order.index):
            for other in self._plates.of_axis(*axis).axes:
                index = self._data.indexes.get(other)
                if index is not None and is_key(index) and index.names == order.index.names:
                    found = order.index.get_indexer(index)
                    if len(index) == len(order.index) and (found >= 0).all():
                        return np.asarray(found)
        return numbered(order.index)
