"""One model over many data sets: checks the batch, groups it by structure, and sets aside its invalid members."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgibbs.compiled.model import Compiled
from jaxgibbs.compiled.uneven import Uneven
from jaxgibbs.compiler.ragged_sizes import extents_name
from jaxgibbs.compiler.scope import BadDatasets, UnlikeDatasets
from jaxgibbs.errors import DataError, ModelError, closest
from jaxgibbs.graph.algebra import groups
from jaxgibbs.graph.symbolic import describe
from jaxgibbs.io.coding import read_further
from jaxgibbs.io.data import Data
from jaxgibbs.io.datasets import DATASET, labels_of_datasets, own_levels_name, stacked
from jaxgibbs.language import walk

_AXIS = "Stack the data sets along a new first axis, as np.stack does, and give shared data to Model."


@dataclass(frozen=True, eq=False)
class Batch:
    """Data sets in groups that each share one graph. Each is in one group, by its `numbers`, or else is rejected."""

    given: Data  # the model's data, with the batch's arrays as they came, and the notes of `io.datasets`
    batched: tuple[str, ...]  # the names of those arrays
    groups: Sequence[Compiled]
    rejected: Mapping[int, ModelError]  # by position from 0

    @property
    def size(self) -> int:
        return len(self.given.values[self.batched[0]])

    @property
    def labels(self) -> Sequence[Any]:
        """Of the data sets. Empty if they are only counted."""
        return labels_of_datasets(self.given)


def split_batch(
    compiled: Compiled, data: Any, prepare: Callable[[Compiled], object] = lambda group: None, pad: bool = True
) -> Batch:
    """The model over the data sets, in as few groups as give each the answer of its own fit.

    `prepare` does whatever else may refuse a group, such as planning it, so that only those to blame are rejected.
    Without `pad`, data sets of different sizes never share a group, so that every group has the model's own program.
    """
    data, fitted = stacked(compiled.program, compiled.data, data), compiled.data
    if isinstance(data, Mapping) and (recoded := {name for name in fitted.values if own_levels_name(name) in data}):
        indexes = {axis: index for axis, index in fitted.indexes.items() if axis[0] not in data}
        fitted = replace(fitted, indexes=indexes).only(fitted.values.keys() - recoded)
    batch = read_further(compiled.program, fitted, data, batch=True)
    given, names = compiled.data | batch, tuple(batch.values)
    notes = {DATASET, *map(extents_name, names), *map(own_levels_name, names)}
    _check(compiled, batch := replace(batch.only(set(names) - notes), faults=batch.faults))
    size = len(given.values[names[0]])

    def build(numbers: np.ndarray) -> Compiled:
        own = {name: x if len(numbers) == size else x[numbers] for name, x in batch.values.items()}
        data = replace(given, values=given.values | own)
        prepare(
            group := Compiled(compiled.program, data, compiled.library, compiled.plain, names, numbers, compiled.seed)
        )
        return group

    uneven = Uneven(compiled, given, list(batch.values), prepare, pad) if len(batch.values) < len(names) else None
    division = _Division(uneven.build if uneven else build)
    division.rejected |= batch.faults
    valid = np.setdiff1d(np.arange(size), list(batch.faults))
    found = [group for part in (uneven.by_cost(valid) if uneven else [valid]) for group in division.divide(part)]
    if uneven:
        uneven.report(len(found))
    rejected = dict(sorted(division.rejected.items()))
    if not found:
        first = rejected[0]
        if first.span is None:
            raise first
        raise DataError(f"no data set of the batch is valid. In the first, {first.problem}", first.span, first.remedy)
    return Batch(given, names, sorted(found, key=lambda group: group.numbers[0]), rejected)


class _Division:
    """Divides data sets until `build` accepts each part, and notes those that it refuses."""

    def __init__(self, build: Callable[[np.ndarray], Compiled]) -> None:
        self._build = build
        self.rejected: dict[int, ModelError] = {}

    def divide(self, numbers: np.ndarray, rejoin: bool = True) -> list[Compiled]:
        found, pending = [], [numbers]
        while pending:
            if not (own := pending.pop()).size:
                continue
            try:
                found.append(self._build(own))
            except UnlikeDatasets as unlike:
                pending += [own[at] for at in groups(unlike.labels).values()]
            except BadDatasets as bad:
                self.rejected |= {int(own[k]): error for k, error in bad.errors.items()}
                pending.append(np.delete(own, list(bad.errors)))
            except ModelError as error:
                # A fault with no place in the model is one of the call, and the same for the whole group.
                if own.size == 1 or error.span is None:
                    self.rejected |= dict.fromkeys(own.tolist(), error.with_traceback(None))
                else:
                    found += self._halve(own, rejoin)
        return found

    def _halve(self, numbers: np.ndarray, rejoin: bool) -> list[Compiled]:
        """Finds who is to blame for an error that names nobody. The others may then share a graph again."""
        found = [group for half in np.array_split(numbers, 2) for group in self.divide(half, rejoin=False)]
        valid = np.array([number for number in numbers.tolist() if number not in self.rejected], int)
        return self.divide(valid) if rejoin and len(found) > 1 and valid.size < numbers.size else found


def _check(compiled: Compiled, batch: Data) -> None:
    if not batch.values:
        raise DataError("the batch has no data", None, 'Name what differs between the data sets, as in {"y": ys}.')
    used = walk.names(compiled.program)
    for name, values in batch.values.items():
        if name not in used:
            near = closest(name, used)
            remedy = f"Did you mean {near}?" if near else "Leave it out."
            raise DataError(f"the batch has {name}, which the model does not use", None, remedy)
        if not values.ndim or not values.size:
            raise DataError(f"{name} in the batch is {'empty' if values.ndim else 'a single number'}", None, _AXIS)
        array = compiled.joint.arrays.get(name)
        if array is not None and values.ndim - 1 < sum(n > 1 for n in array.shape):
            problem = f"{name} is {describe(array.shape)} in the model, so its batch needs one more axis than it has"
            raise DataError(f"{problem}: its shape is {values.shape}", None, _AXIS)
    counts = {name: len(values) for name, values in batch.values.items()}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} for {name}" for name, count in counts.items())
        raise DataError(f"the arrays of the batch differ in their number of data sets: {listed}", None, _AXIS)
