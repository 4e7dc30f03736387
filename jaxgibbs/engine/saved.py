"""The states of some data sets' chains, with a name for every array, so that they outlive the plan that made them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxgibbs import errors
from jaxgibbs.errors import ModelError

FORMAT = 2
Record = tuple[dict[str, Any], dict[str, np.ndarray]]  # JSON and arrays
Packed = dict[str, Any]  # by dtype name, with the cells on the last axis


def prefixed(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """The arrays of a record whose names begin so, by the rest of their names."""
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


class Place(NamedTuple):
    """Where one array of a state lies."""

    name: str
    dtype: str
    first: int
    shape: tuple[int, ...]

    def view(self, packed: Packed) -> Any:
        cells = packed[self.dtype]
        return cells[..., self.first : self.first + math.prod(self.shape)].reshape(cells.shape[:-1] + self.shape)


@dataclass(frozen=True, eq=False)
class SavedChains:
    """The states of some data sets' chains, as a fit or a checkpoint stores them.

    `packed` has an array (data set, chain, cell) of each dtype, and `places` says what lies where in those.
    """

    numbers: np.ndarray  # the data sets' positions in their batch
    packed: Packed
    places: Sequence[Place]  # none in format 1
    cells: Mapping[str, np.ndarray]  # as in `Sampler`
    updates: list[Any] | None  # as in `Sampler`; None if the parameters are yet to be tuned

    def named(self) -> dict[str, np.ndarray]:
        return {place.name: place.view(self.packed) for place in self.places}

    def select(self, at: np.ndarray | slice) -> SavedChains:
        """Some of the data sets."""
        packed = {dtype: cells[at] for dtype, cells in self.packed.items()}
        return dataclasses.replace(self, numbers=self.numbers[at], packed=packed)

    def to_record(self) -> Record:
        counts = {name: cells.size for name, cells in self.cells.items()}
        facts = {"places": list(self.places), "cells": counts, "updates": self.updates}
        cells = np.concatenate([np.zeros(0, int), *self.cells.values()]).astype(np.int32)
        return facts, {"numbers": self.numbers, "cells": cells, **self.packed}

    @staticmethod
    def from_record(facts: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> SavedChains:
        places = [Place(name, dtype, first, tuple(shape)) for name, dtype, first, shape in facts["places"]]
        ends = np.cumsum(list(facts["cells"].values()), dtype=int)
        cells = dict(zip(facts["cells"], np.split(np.asarray(arrays["cells"]), ends), strict=False))
        packed = {place.dtype: arrays[place.dtype] for place in places}
        return SavedChains(np.asarray(arrays["numbers"]), packed, places, cells, facts["updates"])


@dataclass(frozen=True, eq=False)
class UnnamedChains(SavedChains):
    """States of format 1, whose arrays have no names. The last kept draw helps to tell what they hold."""

    last_draw: Mapping[str, np.ndarray] = field(default_factory=dict)  # (data set, chain, cell) by result, if any
    at_draw: bool = False  # whether no sweep has followed that draw
    same_model: bool = False  # whether they are known to be of the present model and data

    def select(self, at: np.ndarray | slice) -> UnnamedChains:
        packed, last = ({name: x[at] for name, x in arrays.items()} for arrays in (self.packed, self.last_draw))
        return dataclasses.replace(self, numbers=self.numbers[at], packed=packed, last_draw=last)


def failures_to_json(failures: Mapping[int, ModelError]) -> list[list[Any]]:
    return [[int(number), type(error).__name__, str(error)] for number, error in failures.items()]


def failures_from_json(rows: list[list[Any]]) -> dict[int, ModelError]:
    kinds = {kind.__name__: kind for kind in (errors.DataError, errors.SamplingError)}
    return {number: kinds.get(kind, ModelError)(text) for number, kind, text in rows}
