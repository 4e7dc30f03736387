"""Compares new data with the fitted data: what has another size, what was left stale, and whether the cases are new."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from jaxgibbs.errors import DataError
from jaxgibbs.estimate.rewriting import Body, expressions, last_value
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Call, Variable


def _overlap(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(min(pair)) for pair in zip(a, b, strict=True))


class Changes:
    """`new` holds only what the user gave, and what a data block makes of it."""

    def __init__(self, old: Mapping[str, np.ndarray], new: Mapping[str, np.ndarray]) -> None:
        self.old, self.new = old, new
        self.lengths: dict[int, int] = {}  # what each fitted length has become
        for name in sorted(old.keys() & new.keys(), key=lambda name: (old[name].ndim, name)):
            a, b = old[name], new[name]
            if not a.ndim and b.size == 1 and a % 1 == b.item() % 1 == 0 and b.item() > 0:
                pairs = [(int(a), int(b.item()))]
            else:
                pairs = list(zip(a.shape, self._shaped(name).shape, strict=False))
            self.lengths |= {before: after for before, after in pairs if before != after}

    def _shaped(self, name: str) -> np.ndarray:
        """One case may be given as a number."""
        return np.atleast_1d(self.new[name]) if self.old[name].ndim else self.new[name]

    def resized(self, array: np.ndarray, axes: int | None = None) -> np.ndarray:
        """With the new lengths on its first `axes`, and NaN in the cells that it gains."""
        shape = tuple(self.lengths.get(int(n), int(n)) for n in array.shape[:axes])
        result = np.full(shape + array.shape[len(shape) :], np.nan)
        result[_overlap(array.shape, result.shape)] = array[_overlap(array.shape, result.shape)]
        return result

    def replace_cases(self, count: int, ignored: Collection[str]) -> bool:
        """Whether the fitted `count` cases are gone, rather than kept as they were and perhaps added to."""
        for name in (self.old.keys() & self.new.keys()).difference(ignored):
            a, b = self.old[name], self._shaped(name)
            if count in a.shape:
                if a.ndim != b.ndim:
                    return True
                both = _overlap(a.shape, b.shape)
                if not np.array_equal(a[both], b[both], equal_nan=True):
                    return True
        return self.lengths.get(count, count) < count

    def refuse_stale(self, body: Body, ignored: Collection[str]) -> None:
        """A loop that is too short would silently drop new rows, and old covariates would pair with new ones."""
        uses = [use for use in self._bounded(body) if use[1].name not in ignored]
        resized = {}
        for bound, variable, axis in uses:
            before = self.old[variable.name].shape[axis]
            shape = self._shaped(variable.name).shape if variable.name in self.new else ()
            if axis < len(shape) and shape[axis] != before:
                resized[bound] = variable.name
                if bound not in self.new and self.old[bound] == before:
                    problem = f"the new {variable.name} has {shape[axis]} {'columns' if axis else 'rows'}"
                    problem += f", but {bound} is still {before}, as in the fitted data"
                    raise DataError(problem, variable.span, f'Give "{bound}": {shape[axis]} in the new data.')
        for bound, variable, axis in uses:
            name, before = variable.name, self.old[variable.name].shape[axis]
            if bound in resized and name not in self.new and self.old[bound] == before:
                problem = f"{bound} and {resized[bound]} are new, but {name} still holds the {before} fitted cases"
                raise DataError(problem, variable.span, f"Give {name} in the new data.")

    def _bounded(self, body: Body) -> Iterator[tuple[str, Variable, int]]:
        """Each axis of a data array whose subscript runs up to a number in the data, with that number's name."""
        for relation, loops in walk.relations(body):
            ends = {loop.counter: last_value(loop) for loop in loops}
            for variable in (v for whole in expressions(relation, loops) for v in walk.variables(whole)):
                if variable.name in self.old:
                    for axis, own in enumerate((variable.subscripts or ())[: self.old[variable.name].ndim]):
                        end = ends.get(own.name) if isinstance(own, Variable) else None
                        end = own.arguments[1] if isinstance(own, Call) and own.name == ":" else end
                        if isinstance(end, Variable) and end.name in self.old and self.old[end.name].size == 1:
                            yield end.name, variable, axis
