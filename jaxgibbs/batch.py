"""One model over many data sets: checks the batch, and sets aside its invalid members."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgibbs.compiled import Compiled
from jaxgibbs.compiler.scope import BadDatasets
from jaxgibbs.errors import DataError, ModelError, closest
from jaxgibbs.graph.symbolic import describe
from jaxgibbs.io.data import Data, read_data
from jaxgibbs.language import walk

_AXIS = "Stack the data sets along a new first axis, as np.stack does, and give shared data to Model."


@dataclass(frozen=True, eq=False)
class Batch:
    """Data sets in groups that each share one graph. Each is in one group, by its `numbers`, or else is rejected."""

    given: Data  # the model's data, with the batch's arrays as they came
    batched: tuple[str, ...]  # the names of those arrays
    groups: Sequence[Compiled]
    rejected: Mapping[int, ModelError]  # by position from 0

    @property
    def size(self) -> int:
        return len(self.given.values[self.batched[0]])


def split_batch(compiled: Compiled, data: Any) -> Batch:
    """The model over the data sets."""
    whole, rejected = compile_batch(compiled, data)
    given, names = whole.given, tuple(whole.batched)
    if rejected:
        numbers = np.setdiff1d(whole.numbers, list(rejected))
        valid = Data(given.values | {name: given.values[name][numbers] for name in names}, given.levels)
        whole = Compiled(compiled.program, valid, compiled.library, compiled.plain, names, numbers, compiled.seed)
    return Batch(given, names, [whole], rejected)


def compile_batch(compiled: Compiled, data: Any) -> tuple[Compiled, dict[int, ModelError]]:
    """The model over the data sets, and the faults of the invalid ones by their position from 0.

    A copy of a valid data set stands in for each invalid one, so that the others keep their positions, and with them
    their random numbers.
    """
    batch = read_data(data, compiled.data.levels)
    _check(compiled, batch)
    given = Data(compiled.data.values | batch.values, compiled.data.levels | batch.levels)
    usable, rejected = given, dict[int, ModelError]()
    while True:
        try:
            batched = Compiled(compiled.program, usable, compiled.library, compiled.plain, tuple(batch.values))
        except BadDatasets as found:
            # Each round passes one more check for all data sets, so there are no more rounds than checks.
            if found.errors.keys() <= rejected.keys():
                raise
            rejected = found.errors | rejected
            rows = _stand_ins(len(next(iter(batch.values.values()))), rejected)
            usable = Data(given.values | {name: x[rows] for name, x in batch.values.items()}, given.levels)
        else:
            rejected = dict(sorted(rejected.items()))
            batched.rejected, batched.given = rejected, given
            return batched, rejected


def _stand_ins(count: int, rejected: dict[int, ModelError]) -> np.ndarray:
    if len(rejected) == count:
        first = rejected[0]
        raise DataError(f"no data set of the batch is valid. In the first, {first.problem}", first.span, first.remedy)
    rows, valid = np.arange(count), np.ones(count, bool)
    valid[list(rejected)] = False
    return np.where(valid, rows, valid.argmax())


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
