"""Gives each relation its rows, and each array its extents and a table of what defines every cell."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from jaxgibbs.compiler import subscripts
from jaxgibbs.compiler.expressions import Expressions, Names, by_shape
from jaxgibbs.compiler.scope import Scope, cell_name
from jaxgibbs.errors import DataError, ModelError
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.index import ranges
from jaxgibbs.graph.nodes import Constant, Node
from jaxgibbs.language.syntax import Call, Deterministic, Loop, Relation, Variable
from jaxgibbs.library.records import Shape

HOLE, DATA = -1, -2


@dataclass(eq=False)
class Array:
    """A variable. `source` holds, for each cell in row-major order, `HOLE`, `DATA` or the number of a statement."""

    name: str
    shape: Shape
    data: np.ndarray | None = None  # flat, after a data-set axis in a batch
    statements: list[Statement] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape)
        self.node: Node | None = None if self.data is None else Constant(self.data)
        given = np.zeros((1, self.size), bool) if self.data is None else np.atleast_2d(~np.isnan(self.data))
        self.always_given, self.ever_given = np.asarray(given.all(axis=0)), np.asarray(given.any(axis=0))
        self.source = np.where(self.ever_given, DATA, HOLE).astype(np.int32)
        self.element = np.arange(self.size, dtype=np.int32)
        self.unset: np.ndarray | None = None  # (data set, cell): what follows from the missing covariates of padding
        self.absent: np.ndarray | None = None  # (data set, cell): the cells that a smaller data set does not have

    @property
    def extents(self) -> Shape:
        return self.shape or (1,)

    def label(self, cell: int) -> str:
        return cell_name(self.name, self.shape, cell)

    @property
    def is_batched(self) -> bool:
        return self.data is not None and self.data.ndim > 1

    def given(self, cells: np.ndarray) -> np.ndarray:
        """Which of some cells are data, after an axis of data sets that has length 1 if they all agree."""
        if self.data is None or (self.always_given[cells] == self.ever_given[cells]).all():
            return self.always_given[cells][None]
        return ~np.isnan(self.data[:, cells])

    def snap(self, cells: np.ndarray) -> None:
        """Observed counts that rounding error has moved off a whole number go back to it."""
        if self.data is not None and self.node is not None and not self.node.range.whole:
            own = self.data[..., cells]
            if (off := np.isclose(own, np.round(own), rtol=0, atol=1e-8) & (own != np.round(own))).any():
                self.data = self.data.copy()
                self.data[..., cells] = np.where(off, np.round(own), own)
                self.node = Constant(self.data)

    def define(self, statement: Statement) -> None:
        cells, span = statement.cells, statement.relation.span
        if (taken := self.source[cells] >= 0).any():
            cell = int(cells[taken.argmax()])
            earlier = self.statements[self.source[cell]].relation
            remedy = "Give each node one relation."
            if type(earlier) is not type(statement.relation):
                remedy += " To transform data before it is modelled, compute it in a data { } block."
            raise ModelError(f"{self.label(cell)} is defined twice, here and on line {earlier.span.line}", span, remedy)
        self.element[cells] = np.arange(cells.size)
        if (again := self.element[cells] != np.arange(cells.size)).any():
            row = int(again.argmax()) % statement.scope.count
            problem = f"{self.label(int(cells[again.argmax()]))} is defined{statement.scope.when(row)} and again later"
            raise ModelError(problem, span, "Use every loop counter in its subscripts, or move it out of the loop.")
        if isinstance(statement.relation, Deterministic) and (given := self.ever_given[cells]).any():
            problem = f"{self.label(int(cells[given.argmax()]))} is computed with <-, so it cannot be given as data"
            raise DataError(problem, span, "Give it a distribution with ~, or remove it from the data (or make it NA).")
        self.source[cells] = len(self.statements)
        self.statements.append(statement)


@dataclass(eq=False)
class Statement:
    """A relation over rows that each define cells of one shape. Element `e` of row `r` is `cells[e * count + r]`."""

    relation: Relation
    scope: Scope
    array: Array
    shape: Shape
    cells: np.ndarray

    @property
    def width(self) -> int:
        return self.cells.size // self.scope.count

    def label(self, row: int) -> str:
        """The node that a row defines, such as `y[3]` or `p[2,1:4]`."""
        if not self.array.shape:
            return self.array.name
        own = self.cells[row :: self.scope.count]
        first, last = (np.unravel_index(cell, self.array.shape) for cell in (own[0], own[-1]))
        parts = [f"{a + 1}:{b + 1}" if a != b else f"{a + 1}" for a, b in zip(first, last, strict=True)]
        return f"{self.array.name}[{','.join(parts)}]"


def scoped(body: Iterable[Relation | Loop], names: Names, scope: Scope) -> Iterator[tuple[Relation, Scope]]:
    """Each relation that runs at all, with its rows."""
    for item in body:
        if not isinstance(item, Loop):
            yield item, scope
            continue
        for _, inner in by_shape(scope, functools.partial(_enter, item, names)):
            if inner.count:
                yield from scoped(item.body, names, inner)


def _enter(loop: Loop, names: Names, scope: Scope) -> Scope:
    compile_, values = Expressions(names, scope), loop.values
    if isinstance(values, Call) and values.name == ":":
        first, last = (np.broadcast_to(compile_.whole(end, "the loop bound"), scope.count) for end in values.arguments)
        lengths = np.maximum(last - first + 1, 0)
        subscripts.check_size(lengths.sum(dtype=float), f"the loop over {loop.counter}", values.span)
        outer, counter = np.repeat(np.arange(scope.count), lengths), ranges(first, lengths)
    elif isinstance(values, Variable) and values.name in names.empty:
        outer = counter = np.zeros(0, int)
    else:
        value = compile_(values)
        subscripts.check_size(value.width * scope.count, f"the loop over {loop.counter}", values.span)
        value = value.expanded(scope.count)
        table = subscripts.whole_numbers(value, "the loop range", values.span, scope).T
        filled = np.ones(table.shape, bool) if value.filled is None else value.filled.reshape(value.width, -1).T
        outer, counter = np.nonzero(filled)[0], table[filled]
    return Scope({**scope.subset(outer).counters, loop.counter: counter}, counter.size)


@dataclass(frozen=True)
class Target:
    """The subscripts on the left of a relation: for each dimension a table (element, row), or None if blank."""

    relation: Relation
    scope: Scope
    tables: list[np.ndarray | None]

    def statement(self, array: Array) -> Statement:
        variable, count = self.relation.target, self.scope.count
        subscripts.check_rank(variable, array.extents)
        cells, shape = np.zeros((1, count), np.int64), []
        for axis, extent in enumerate(array.extents):
            table = self.tables[axis] if self.tables else None
            table = np.arange(1, extent + 1)[:, None] if table is None else table
            subscripts.check_inside(variable, axis, table, extent, np.arange(count), self.scope)
            subscripts.check_size(cells.size * len(table), variable.span.text, variable.span)
            cells = (cells[:, None] * extent + table - 1).reshape(-1, count)
            shape.append(len(table))
        return Statement(self.relation, self.scope, array, tuple(n for n in shape if n > 1), cells.ravel())


def targets(relation: Relation, scope: Scope, names: Names) -> list[Target]:
    variable = relation.target
    if variable.name in scope.counters and variable.subscripts is None:
        raise ModelError(f"the loop counter {variable.name} cannot be defined", variable.span, "Rename one of them.")

    def tables(rows: Scope) -> list[np.ndarray | None]:
        found: list[np.ndarray | None] = []
        for syntax in variable.subscripts or ():
            if syntax:
                value = Expressions(names, rows)(syntax).dense()
                subscripts.check_size(value.width * rows.count, variable.span.text, variable.span)
                found.append(subscripts.whole_numbers(value.expanded(), "the subscript", syntax.span, rows))
            else:
                found.append(None)
        return found

    return [Target(relation, scope.subset(rows), found) for rows, found in by_shape(scope, tables)]


def declared_shape(variable: Variable, names: Names) -> Shape:
    compile_ = Expressions(names, Scope())
    shape = tuple(int(compile_.whole(size, "the extent")[0]) if size else 0 for size in variable.subscripts or ())
    if min(shape, default=1) < 1:
        raise ModelError(f"{variable.span.text} is declared with an extent below 1", variable.span, "Check the data.")
    subscripts.check_size(math.prod(shape), variable.name, variable.span)
    return shape


def implied_shape(name: str, found: list[Target]) -> Shape:
    """The smallest array that holds every target."""
    written = [target for target in found if target.tables]
    first = written[0].relation.target
    extents = [0] * len(written[0].tables)
    for target in written:
        variable = target.relation.target
        if len(target.tables) != len(extents):
            problem = f"{variable.span.text} and {first.span.text} on line {first.span.line} differ in their subscripts"
            raise ModelError(problem, variable.span, f"Give {name} the same number of subscripts everywhere.")
        for axis, table in enumerate(target.tables):
            if table is not None:
                subscripts.check_inside(variable, axis, table, math.inf, np.arange(target.scope.count), target.scope)
                extents[axis] = max(extents[axis], int(table.max()))
    if 0 in extents:
        problem = f"the extent of {name} is unknown where {first.span.text} leaves a subscript blank"
        raise ModelError(problem, first.span, f"Write the range, as in 1:K, or declare it: var {name}[...].")
    subscripts.check_size(math.prod(extents), name, first.span)
    return tuple(extents)


def data_arrays(data: Mapping[str, np.ndarray], batched: Iterable[str]) -> dict[str, Array]:
    lead = {name: int(name in batched) for name in data}
    return {
        name: Array(name, value.shape[lead[name] :], value.reshape(*value.shape[: lead[name]], -1))
        for name, value in data.items()
        if value.size
    }


def fill(array: Array, values: list[tuple[Node, np.ndarray]]) -> Node:
    """A whole array from the values of some cells, with data or NaN in the others."""
    rest = np.ones(array.size, bool)
    for _, cells in values:
        rest[cells] = False
    others = np.flatnonzero(rest)
    return g.merge([*values, (g.take(array.node, others) if array.node and others.size else g.literal(np.nan), others)])
