"""New data laid over the fitted data: the sizes of the plates, what was left stale, and room for the responses."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from jaxgibbs.compiler import layout
from jaxgibbs.compiler.build import compile_joint
from jaxgibbs.compiler.expressions import Expressions
from jaxgibbs.compiler.plates import Plate
from jaxgibbs.compiler.relations import Library, Relations
from jaxgibbs.compiler.scope import Scope
from jaxgibbs.errors import DataError, ModelError
from jaxgibbs.io.data import Data
from jaxgibbs.io.labelled import is_text
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Expression, Program, Relation, Variable
from jaxgibbs.predict.design import Design
from jaxgibbs.predict.fitted import FittedModel
from jaxgibbs.predict.rewriting import Body, extent_of, is_range, only, right_side, upper_end, value_reads

Arrays = Mapping[str, np.ndarray]


def overlap(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[slice, ...]:
    """The cells that arrays of two shapes both have."""
    return tuple(slice(min(pair)) for pair in zip(a, b, strict=True))


def differs(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """Cell by cell, beyond the rounding that a trip through a text file brings."""
    return ~np.isclose(new, old, rtol=1e-12, atol=0, equal_nan=True)


def run_data_block(program: Program, data: Arrays, library: Library, seed: int | None) -> dict[str, np.ndarray]:
    """The variables that a program's data block defines, computed afresh."""
    made = {relation.target.name for relation, _ in walk.relations(program.data)}
    if not made:
        return {}
    block = replace(program, model=(), declarations=tuple(own for own in program.declarations if own.name in made))
    inputs = {name: x for name, x in data.items() if name not in made}
    arrays = compile_joint(block, inputs, (), library, np.arange(1), seed).arrays
    return {name: a.data.reshape(a.shape) for name, a in arrays.items() if name in made and a.data is not None}


@dataclass(frozen=True)
class _Resized:
    """An axis of a given array that has another length than it had in the fit."""

    name: str
    axis: int
    before: int
    after: int


class NewData:
    """The `given` arrays, for a `program` that has only the relations that the prediction needs.

    `before` and `after` have the number of things on each plate, in the fit and now. Where both label the things
    of a plate, `matches` has the fitted position of each new one, or -1.
    """

    def __init__(self, fitted: FittedModel, design: Design, program: Program, data: Data) -> None:
        given = data.values
        self._fitted, self._design, self._program = fitted, design, program
        # One case may be given as a number.
        self.given = {name: np.atleast_1d(x) if len(fitted.shape(name)) == 1 else x for name, x in given.items()}
        self._resized: dict[Plate, _Resized] = {}
        for name in sorted(self.given.keys() & fitted.data.keys()):
            for axis, lengths in enumerate(zip(fitted.shape(name), self.given[name].shape, strict=False)):
                if lengths[0] != lengths[1]:
                    self._resized.setdefault(design.axes(name)[axis], _Resized(name, axis, *lengths))
        self.matches = self._match_labels(data)
        self.values = {**self._old_data(), **self.given}
        self.values |= run_data_block(self._sizing_block(), self.values, fitted.compiled.library, fitted.compiled.seed)
        self._old_rows, self._new_rows = (self._rows(data) for data in (fitted.data, self.values))
        self.before, self.after = self._sizes(*self._old_rows), self._sizes(*self._new_rows)
        self._refuse_stale_bounds()
        for plate, resized in self._resized.items():
            self.before.setdefault(plate, resized.before)
            self.after.setdefault(plate, resized.after)

    @property
    def grown(self) -> set[Plate]:
        return {plate for plate, size in self.after.items() if size > self.before.get(plate, size)}

    @property
    def changed(self) -> set[str]:
        """The given variables that are not as they were fitted."""
        old = self._fitted.data
        return {n for n, x in self.given.items() if n not in old or x.shape != old[n].shape or differs(x, old[n]).any()}

    @property
    def reordered(self) -> set[Plate]:
        """The plates on which labels put some fitted thing in another place."""
        return {plate for plate, at in self.matches.items() if ((at >= 0) & (at != np.arange(at.size))).any()}

    def _match_labels(self, data: Data) -> dict[Plate, np.ndarray]:
        old, new = (
            {
                self._design.axes(name)[axis]: index
                for (name, axis), index in own.indexes.items()
                if axis < len(self._fitted.shape(name)) and is_text(index) and index.is_unique
            }
            for own in (self._fitted.compiled.data, data)
        )
        return {plate: old[plate].get_indexer(new[plate]) for plate in old.keys() & new.keys() & self._design.plates}

    def carried_over(self, name: str, old: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Fitted values of a variable in its new shape, by label or else by position. New cells are NaN."""
        if not shape or not old.ndim or old.ndim != len(shape):
            return np.full(shape, old.item() if old.size == 1 == math.prod(shape) else np.nan)
        for axis, (plate, length) in enumerate(zip(self._design.axes(name), shape, strict=True)):
            places = self.matches.get(plate, np.zeros(0))
            places = places if places.size == length else np.arange(length)
            known = np.expand_dims((places >= 0) & (places < old.shape[axis]), tuple(range(1, old.ndim - axis)))
            old = np.where(known, np.take(old, places, axis, mode="clip"), np.nan)
        return old

    def _old_data(self) -> dict[str, np.ndarray]:
        """An array that sets a size only by its length, as in `1:length(y)`, grows and shrinks with its plates."""
        data = dict(self._fitted.data)
        for name in data.keys() - self._design.structural:
            if not self._resized.keys().isdisjoint(axes := self._design.axes(name)):
                shape = tuple(self._stretched(n, plate) for n, plate in zip(data[name].shape, axes, strict=True))
                data[name] = np.broadcast_to(np.nan, shape)
        return data

    def _stretched(self, length: int, plate: Plate) -> int:
        resized = self._resized.get(plate)
        return max(length + resized.after - resized.before, 1) if resized else length

    def _sizing_block(self) -> Program:
        return replace(self._program, data=only(self._program.data, self._design.structural))

    def _rows(self, data: Arrays) -> tuple[Relations, list[tuple[Relation, Scope]]]:
        declared = [own for own in self._program.declarations if own.name not in data]
        names = Relations((), declared, data, (), self._fitted.compiled.library)
        body = self._program.data + self._program.model
        return names, [
            (self._design.defining[relation.target], scope) for relation, scope in layout.scoped(body, names, Scope())
        ]

    def _sizes(self, names: Relations, rows: list[tuple[Relation, Scope]]) -> dict[Plate, int]:
        """How far the loops over each plate run or, if it has none, its ranges such as `x[1:N]`."""
        by_loop: dict[Plate, int] = defaultdict(int)
        by_range: dict[Plate, int] = defaultdict(int)
        for relation, scope in rows:
            for counter, plate in self._design.counters[relation].items():
                if plate:
                    by_loop[plate] = max(by_loop[plate], int(scope.counters[counter].max()))
            for variable in _references(relation):
                for plate, subscript in self._design.subscripts(variable):
                    if subscript and is_range(subscript):
                        with contextlib.suppress(ModelError):  # the model block computes its end
                            last = Expressions(names, scope).whole(upper_end(subscript), "the range limit")
                            by_range[plate] = max(by_range[plate], int(last.max()))
        return {**by_range, **by_loop}

    def _refuse_stale_bounds(self) -> None:
        """A loop that is too short would silently drop new rows."""
        for plate, resized in self._resized.items():
            if not self.before.get(plate) == self.after.get(plate) == resized.before:
                continue
            problem = f"the new {resized.name} has {resized.after} {'columns' if resized.axis else 'rows'}"
            ends = [upper_end(values) for values in self._ranges_over(plate)]
            for end in ends:
                if isinstance(end, Variable) and np.array_equal(self.values.get(end.name, ()), resized.before):
                    problem += f", but {end.name} is still {resized.before}, as in the fitted data"
                    raise DataError(problem, end.span, f'Give "{end.name}": {resized.after} in the new data.')
            problem += f", but the model still reads {resized.before}"
            remedy = "The new data must set that bound, so write it in the model as a name such as N."
            raise DataError(problem, ends[0].span, remedy)

    def _ranges_over(self, plate: Plate) -> Iterator[Expression]:
        design, relations = self._design, [relation for relation, _ in self._new_rows[1]]
        for relation in relations:
            yield from (
                loop.values for loop in design.relations[relation] if design.counters[relation][loop.counter] is plate
            )
        for variable in (variable for relation in relations for variable in _references(relation)):
            yield from (s for own, s in design.subscripts(variable) if s and own is plate and is_range(s))

    def data_for(self, program: Program) -> dict[str, np.ndarray]:
        """The data of the rewritten program. An old covariate is refused where it would pair with new ones."""
        data, fitted = dict(self.values), self._fitted
        in_block, remade = _values_read(program.data), {r.target.name for r, _ in walk.relations(program.data)}
        for variable in (*in_block, *_values_read(program.model)):
            name = variable.name
            if name in self.given or name in remade or name not in fitted.data:
                continue
            for length, plate in zip(fitted.shape(name), self._design.axes(name), strict=True):
                resized = self._resized.get(plate)
                if resized and resized.before == length and (name not in fitted.random or variable in in_block):
                    problem = f"{resized.name} is new, but {name} still holds the {length} fitted cases"
                    raise DataError(problem, variable.span, f"Give {name} in the new data.")
                data[name] = fitted.data[name]
        return data

    def shape_of(self, name: str) -> tuple[int, ...]:
        """For an observed variable that is not given: its fitted shape, changed as far as its relations now reach."""
        before, after = (self._reach(name, *rows) for rows in (self._old_rows, self._new_rows))
        shape = []
        for axis, (length, plate) in enumerate(zip(self._fitted.shape(name), self._design.axes(name), strict=True)):
            if axis in after and after[axis] != before.get(axis):
                shape.append(after[axis])
            elif axis not in after and self.before.get(plate) == length:
                shape.append(self.after.get(plate, length))
            else:
                shape.append(length if axis in after else self._stretched(length, plate))
        return tuple(shape)

    def _reach(self, name: str, names: Relations, rows: list[tuple[Relation, Scope]]) -> dict[int, int]:
        """The last cell that a variable's relations define, along each axis where a subscript says so."""
        reach: dict[int, int] = defaultdict(int)
        for target in (t for r, scope in rows if r.target.name == name for t in layout.targets(r, scope, names)):
            for axis, table in enumerate(target.tables):
                if table is not None:
                    reach[axis] = max(reach[axis], int(table.max()))
        return dict(reach)


def _references(relation: Relation) -> Iterator[Variable]:
    return (variable for whole in (relation.target, *right_side(relation)) for variable in walk.variables(whole))


def _values_read(body: Body) -> list[Variable]:
    return value_reads(e for r, loops in walk.relations(body) for e in (*extent_of(r, loops), *right_side(r)))
