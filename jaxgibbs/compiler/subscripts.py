"""Turns subscripts into tables of cells, checked on the host because JAX would clamp a bad one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxgibbs import limits
from jaxgibbs.compiler.scope import Scope, number, require_alike
from jaxgibbs.errors import ModelError, Span
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import symbolic
from jaxgibbs.graph.index import Index, distinct
from jaxgibbs.graph.symbolic import Rows, Value
from jaxgibbs.language.syntax import Variable
from jaxgibbs.library.records import Shape


def check_size(cells: float, what: str, span: Span) -> None:
    if cells > limits.CELLS:
        problem = f"{what} would have {cells:,.0f} cells, and the limit is {limits.CELLS:,}"
        raise ModelError(problem, span, "Check the loop bounds and subscripts, and the data that they come from.")


def is_structural(value: Value) -> bool:
    """Whether the value is known before sampling, and the same in every data set."""
    if any(node.leaves for node in value.nodes) or len(value.nodes) > 1:
        return False
    array = g.value_of(value.node)
    return array.ndim == 1 or bool((array == array[0]).all())


def whole_numbers(value: Value, what: str, span: Span, scope: Scope) -> np.ndarray:
    """The stored rows of a value that shapes the graph, as integers with the axes (element, row)."""
    if any(node.leaves for node in value.nodes):
        raise ModelError(f"{what} {span.text} depends on an unknown node", span, "It must follow from the data alone.")
    require_alike(np.atleast_2d(g.value_of(value.node)))
    array = np.atleast_2d(g.value_of(value.node))[0]
    rounded = np.round(array)
    if (bad := ~(np.isclose(array, rounded, rtol=0, atol=1e-8) & np.isfinite(array))).any():
        stored = int(bad.argmax()) % value.stored
        row = int((value.rows.table.array == stored).argmax()) if value.rows else stored
        problem = f"{what} {span.text} is {number(array[bad.argmax()])}{scope.when(row)}, which is not a whole number"
        raise ModelError(problem, span, "Use round() or trunc(), or correct the data.")
    return np.clip(rounded, -(2.0**60), 2.0**60).astype(np.int64).reshape(value.width, -1)


def joint_rows(columns: Sequence[np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
    """One row for each distinct combination of some integer columns, and the combination of every row."""
    labels, kinds = np.zeros(count, np.int64), 1
    for column in columns:
        if column.size > 1:
            values, codes = distinct(column - column.min(), int(np.ptp(column)) + 1)
            used, labels = distinct(labels * values.size + codes, kinds * values.size)
            kinds = used.size
    examples = np.empty(kinds, np.int64)
    examples[labels[::-1]] = np.arange(count)[::-1]
    return examples, labels


def range_value(first: np.ndarray, last: np.ndarray, span: Span, scope: Scope) -> Value:
    """`first:last`. Shorter rows are padded by repeating their last element."""
    first, last = np.broadcast_arrays(first, last)
    if (empty := last < first).any():
        row = int(empty.argmax())
        problem = f"the range {span.text} is {first[row]}:{last[row]}{scope.when(row)}, which is empty"
        raise ModelError(problem, span, "A range counts upwards. Only a loop may have an empty one.")
    examples, labels = joint_rows([first, last], first.size)
    first, last = first[examples], last[examples]
    length = int((last - first).max()) + 1
    check_size(length * examples.size, f"the range {span.text}", span)
    values = first + np.arange(length)[:, None]
    filled = None if (values <= last).all() else (values <= last).ravel()
    rows = Rows(Index.of(labels)) if examples.size > 1 else None
    return symbolic.make(g.constant(np.minimum(values, last)), (length,), rows, filled)


@dataclass(frozen=True)
class Selection:
    """The cells that a reference reads, laid out as the elements of a `Value`."""

    cells: np.ndarray
    shape: Shape
    rows: Rows | None
    filled: np.ndarray | None

    @property
    def random(self) -> bool:
        return self.rows is not None and self.rows.choice is not None


def check_rank(variable: Variable, extents: Shape) -> None:
    given = len(variable.subscripts or extents)
    if given != len(extents):
        shape = symbolic.describe(extents) if extents != (1,) else "a scalar"
        problem = f"{variable.span.text} has {given} subscript{'s' * (given > 1)}, but {variable.name} is "
        remedy = f"Give it {len(extents)} (a blank one takes the whole dimension), or correct its data."
        raise ModelError(problem + (f"a vector of {shape}" if "length" in shape else shape), variable.span, remedy)


def check_inside(
    variable: Variable, axis: int, table: np.ndarray, extent: float, rows: np.ndarray, scope: Scope
) -> None:
    if (outside := (table < 1) | (table > extent)).any():
        element, column = np.unravel_index(outside.argmax(), table.shape)
        value, name = table[element, column], variable.name
        position = "the subscript" if len(variable.subscripts or ()) <= 1 else f"subscript {axis + 1}"
        problem = f"{position} of {variable.span.text} is {value}{scope.when(int(rows[column]))}"
        if value < 1:
            remedy = f"In BUGS, subscripts start at 1. If codes for {name} count from 0, add 1 to them."
            raise ModelError(f"{problem}, which is out of range", variable.span, remedy)
        remedy = f"Check the loop bounds, and the size of {name} in the data or where it is defined."
        raise ModelError(f"{problem}, but {name} has only {extent} there", variable.span, remedy)


def select(variable: Variable, extents: Shape, subscripts: Sequence[Value], scope: Scope) -> Selection:
    """A random subscript makes every value that it could take a stored row, to be chosen from at run time."""
    spans = [(syntax or variable).span for syntax in variable.subscripts or [None] * len(extents)]
    fixed = {axis: s for axis, s in enumerate(subscripts) if s.width > 1 or is_structural(s)}
    tables = {axis: whole_numbers(s, "the subscript", spans[axis], scope) for axis, s in fixed.items()}
    if all(s.width == 1 and s.rows is None for s in fixed.values()) and len(fixed) == len(extents):
        examples = labels = np.arange(max(table.size for table in tables.values()))
    else:
        keys = [
            s.rows.table.array if s.rows else tables[axis][0] if s.width == 1 else np.arange(s.stored)
            for axis, s in fixed.items()
        ]
        examples, labels = joint_rows(keys, scope.count)
    random = [axis for axis in range(len(extents)) if axis not in fixed]
    width = math.prod(extents[axis] for axis in random)
    check_size(math.prod(s.width for s in fixed.values()) * examples.size * width, variable.span.text, variable.span)

    strides = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
    cells: np.ndarray = np.zeros((1, examples.size), np.int64)
    filled = np.ones((1, examples.size), bool)
    for axis, s in fixed.items():
        stored = s.rows.table.array[examples] if s.rows else examples % s.stored
        table = tables[axis][:, stored]
        check_inside(variable, axis, table, extents[axis], examples, scope)
        own: np.ndarray = np.ones(table.shape, bool) if s.filled is None else s.filled.reshape(s.width, -1)[:, stored]
        cells = (cells[:, None] + (table - 1) * strides[axis]).reshape(-1, examples.size)
        filled = (filled[:, None] & own).reshape(-1, examples.size)
    choice = g.literal(0)
    for axis in random:
        position = subscripts[axis].flat(subscripts[axis].count)
        # A leaf that is not `finite` stands for an open recursion, whose values are not known yet.
        if not position.range.whole and any(leaf.finite and not leaf.range.whole for leaf in position.leaves):
            problem = f"the subscript {spans[axis].text} of {variable.name} is not a whole number"
            raise ModelError(problem, spans[axis], "A random subscript must be discrete: use dcat, or round().")
        choice = g.apply("+", g.apply("*", choice, extents[axis]), symbolic.checked_choice(position, extents[axis]))
        cells = cells[..., None] + np.arange(extents[axis]) * strides[axis]
    shape = tuple(s.width for s in fixed.values() if s.width > 1)
    padding = None if filled.all() else np.repeat(filled.ravel(), width)
    if random:
        return Selection(cells.ravel(), shape, Rows(Index.of(labels), width, choice), padding)
    return Selection(cells.ravel(), shape, Rows(Index.of(labels)) if examples.size > 1 else None, padding)
