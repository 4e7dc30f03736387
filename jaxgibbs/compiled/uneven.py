"""Compiles the data sets of a batch that differ in size: padded into one graph where that is exact and cheaper."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from jaxgibbs.compiled.model import Compiled, building
from jaxgibbs.compiler.ragged import Padder
from jaxgibbs.compiler.ragged_sizes import extents_name
from jaxgibbs.compiler.scope import BadDatasets, UnlikeDatasets
from jaxgibbs.engine.result import padded
from jaxgibbs.errors import ModelError, warn
from jaxgibbs.graph.algebra import groups
from jaxgibbs.io.data import Data
from jaxgibbs.language import walk

# One more compilation takes about as long as this many padded rows do over a run of the default length. The grouping
# ignores the settings, as `extend` must find the groups again.
_ROWS_PER_COMPILATION = 50_000
_STEPS = 8  # sizes between which a group may end, for each doubling
_MANY_GROUPS = 20


class Uneven:
    """Groups and compiles the data sets of a batch whose arrays differ in shape.

    The `batched` arrays of `given` are padded with NA, and `extents_name(name)` has each data set's own shape.
    """

    def __init__(
        self, model: Compiled, given: Data, batched: list[str], prepare: Callable[[Compiled], object], pad: bool
    ) -> None:
        self._model, self._batched, self._prepare, self._pad = model, batched, prepare, pad
        self._given = given.only(walk.names(model.program))
        self._size = len(given.values[batched[0]])
        self._extents = {
            n: given.values[extents_name(n)].astype(int) for n in batched if extents_name(n) in given.values
        }
        self._shapes = np.hstack([np.ones((self._size, 1), int), *self._extents.values()])
        self._kinds = np.unique(self._shapes, axis=0, return_inverse=True)[1].ravel()
        self._refusal: ModelError | None = None
        self._unread: dict[str, None] = {}

    def by_cost(self, numbers: np.ndarray) -> list[np.ndarray]:
        """Divides data sets into ranges of size, so that compilations and padded rows together cost least."""
        if not self._pad:
            return [numbers[at] for at in groups(self._kinds[numbers]).values()]
        rows = self._shapes[numbers].max(axis=1)
        classes = [at for _, at in sorted(groups((_STEPS * np.log2(rows + 1)).astype(int)).items())]
        best: list[tuple[float, list[int]]] = [(0, [0])]  # for the first k classes: the least cost, and its cuts
        counts = np.cumsum([0, *map(len, classes)])
        for stop, last in enumerate(classes, 1):
            costs = [cost + (counts[stop] - counts[k]) * rows[last].max() for k, (cost, _) in enumerate(best)]
            start = int(np.argmin(costs))
            best.append((costs[start] + _ROWS_PER_COMPILATION, [*best[start][1], stop]))
        cuts = best[-1][1]
        return [numbers[np.sort(np.concatenate(classes[a:b]))] for a, b in itertools.pairwise(cuts)]

    def build(self, numbers: np.ndarray) -> Compiled:
        """A data set that fails when padded is tried at its own size, so that it gets its own fit or its own error."""
        kinds = self._kinds[numbers]
        alike = bool((kinds == kinds[0]).all())
        if alike:
            try:
                return self._prepared(self._exact(numbers))
            except UnlikeDatasets as unlike:  # perhaps in a loop bound alone
                if len(groups(unlike.labels)) <= 2 or not self._pad:
                    raise
                by_size = unlike
        else:
            by_size = UnlikeDatasets(kinds)
        try:
            return self._prepared(self._padded(numbers))
        except UnlikeDatasets:
            raise
        except BadDatasets as bad:
            labels = np.where(np.isin(np.arange(numbers.size), list(bad.errors)), by_size.labels + 1, 0)
            raise UnlikeDatasets(labels) from None
        except ModelError as error:
            self._refusal = self._refusal or error.with_traceback(None)
            raise by_size from None

    def report(self, count: int) -> None:
        """Warns of what padding hid, or of why there are so many groups."""
        for name in self._unread:
            warn(f"In some data sets the model never reads the last rows of {name}. Check the loop bounds.")
        if count > _MANY_GROUPS and self._refusal:
            warn(
                f"The batch needs {count} compilations, as its data sets cannot be padded to one size:\n{self._refusal}"
            )

    def _prepared(self, group: Compiled) -> Compiled:
        self._prepare(group)
        return group

    def _cut(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """The data of some data sets, at the size of the largest of them."""
        values = dict(self._given.values)
        for name in self._batched:
            corner = map(slice, self._extents[name][numbers].max(axis=0)) if name in self._extents else ()
            values[name] = values[name][(slice(None), *corner)][numbers]
        return values

    def _exact(self, numbers: np.ndarray) -> Compiled:
        """Of data sets of one size."""
        model, data = self._model, replace(self._given, values=self._cut(numbers))
        return Compiled(model.program, data, model.library, model.plain, self._batched, numbers, model.seed)

    def _padded(self, numbers: np.ndarray) -> Compiled:
        model, values, batched = self._model, self._cut(numbers), list(self._batched)
        extents = {name: own[numbers] for name, own in self._extents.items()}
        for name, parts in self._data_block(numbers).items():
            shapes = padded([(at, np.tile(x.shape[1:], (at.size, 1))) for at, x in parts], numbers.size, 0)
            values[name], extents[name] = padded(parts, numbers.size, np.nan), shapes.astype(int)
            batched.append(name)
        # A covariate repeats its last row, so that the absent rows have valid parameters.
        defined = {relation.target.name for relation, _ in walk.relations(model.program.model)}
        values |= {name: _repeating(values[name], own) for name, own in extents.items() if name not in defined}
        with building():
            padder = Padder(replace(model.program, data=()), values, batched, extents, model.library)
            data = replace(self._given, values=padder.data)
            group = Compiled(padder.program, data, model.library, model.plain, padder.batched, numbers, model.seed)
            if (invalid := padder.invalid(group.relations)).any():
                raise BadDatasets(dict.fromkeys(np.flatnonzero(invalid).tolist(), ModelError("it reads its padding")))
        self._unread |= dict.fromkeys(padder.unread)
        return group

    def _data_block(self, numbers: np.ndarray) -> Mapping[str, list[tuple[np.ndarray, np.ndarray]]]:
        """Runs it for each size, without padding. Each variable has parts: positions in `numbers`, and their values."""
        model, program = self._model, self._model.program
        made = {relation.target.name for relation, _ in walk.relations(program.data)}
        block = replace(program, declarations=tuple(v for v in program.declarations if v.name in made), model=())
        found: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
        pending = list(groups(self._kinds[numbers]).values()) if made else []
        while pending:
            at = pending.pop()
            data = Data(self._cut(numbers[at]))
            try:
                arrays = Compiled(block, data, model.library, (), self._batched, numbers[at], model.seed).joint.arrays
            except UnlikeDatasets as unlike:
                pending += [at[part] for part in groups(unlike.labels).values()]
                continue
            except ModelError as error:
                failed = at[list(error.errors)] if isinstance(error, BadDatasets) else at
                raise BadDatasets(dict.fromkeys(failed.tolist(), error)) from None
            for name in made & arrays.keys():
                if (flat := arrays[name].data) is not None:
                    x = np.broadcast_to(flat, (at.size, arrays[name].size))
                    found.setdefault(name, []).append((at, x.reshape(at.size, *arrays[name].shape)))
        return found


def _repeating(x: np.ndarray, extents: np.ndarray) -> np.ndarray:
    """With each data set's last cell along every axis in place of its padding."""
    for axis, own in enumerate(extents.T, 1):
        if (own < x.shape[axis]).any():
            at = np.minimum(np.arange(x.shape[axis]), np.maximum(own - 1, 0)[:, None])
            x = np.take_along_axis(x, np.expand_dims(at, [k for k in range(1, x.ndim) if k != axis]), axis)
    return x
