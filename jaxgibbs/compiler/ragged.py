"""Rewrites a model so that data sets of different sizes share one graph.

Every loop runs as far as in the largest data set. The rows that a data set lacks are *absent*: they have no data, and
so no density. This module pads the loops and relations, and `ragged_expressions.py` the expressions in them.

What cannot be written so, such as a `dmnorm` over the cases, raises `CannotPad`.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from jaxgibbs.compiler import layout
from jaxgibbs.compiler.expressions import Expressions, by_shape
from jaxgibbs.compiler.ragged_expressions import CannotPad, ExpressionPadder, make_call, range_ends, require_built_ins
from jaxgibbs.compiler.ragged_sizes import Axes, Differences
from jaxgibbs.compiler.relations import Library, Relations
from jaxgibbs.compiler.scope import Scope
from jaxgibbs.graph import algebra as g
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import (
    Call,
    Deterministic,
    Expression,
    Loop,
    Program,
    Relation,
    Stochastic,
    Variable,
)


@dataclass(frozen=True, eq=False)
class PaddedProgram(Program):
    """A program whose loops and ranges run as far as in the largest data set of a batch.

    `absent` marks, by variable, the cells that each data set lacks, with the axes (data set, cell).
    """

    absent: dict[str, np.ndarray] = field(kw_only=True)

    def without_absent(
        self, data: Mapping[str, np.ndarray], batched: Collection[str]
    ) -> tuple[dict[str, np.ndarray], set[str]]:
        """The data with NA in the absent cells, and the names that are then batched."""
        blanked = {}
        for name in self.absent.keys() & data.keys():
            x, absent = data[name], self.absent[name]
            whole = np.where(absent, np.nan, x.reshape(-1, absent.shape[1]))
            blanked[name] = whole.reshape(len(whole), *x.shape[name in batched :])
        return {**data, **blanked}, {*batched, *blanked}

    def mark_absent(self, relations: Relations) -> None:
        """Has the absent cells reported as NaN."""
        for name, absent in self.absent.items():
            array = relations.arrays[name]
            array.absent = absent
            array.unset = absent if array.unset is None else array.unset | absent


@dataclass
class _Rows:
    """Where a relation's rows exist in a data set, and what must then hold if that data set is valid on its own."""

    exist: list[Expression]
    required: list[Expression] = field(default_factory=list)
    target: Axes = ()


class _LeftSide(NamedTuple):
    target: layout.Target
    exist: np.ndarray  # (data set, row)
    ends: list[Expression | None]  # of each subscript that is a range, in each data set


class Padder:
    """Pads a program that has no data block, for data whose `batched` arrays are padded already.

    `extents` has the own shapes of those arrays, with the axes (data set, axis). Compile `program` with `data` and
    `batched`, and then ask `invalid` which data sets read what they do not have.
    """

    def __init__(
        self,
        program: Program,
        data: Mapping[str, np.ndarray],
        batched: Collection[str],
        extents: Mapping[str, np.ndarray],
        library: Library,
    ) -> None:
        require_built_ins(library)
        self._differences, self._library = Differences(program, data, batched, extents), library
        self.data, self.batched = self._differences.data, self._differences.batched
        self._count = len(data[next(iter(batched))])
        self._rows: dict[Relation, _Rows] = {}
        self._read: set[str] = set()  # the variables whose values some expression reads
        self._whole: dict[str, Relation] = {}  # the variables that take their shape from their right side
        self._done: dict[Relation, Relation] = {}

        declarations = tuple(self._declared(variable) for variable in program.declarations)
        body = self._left_sides(program.model, [], set())
        absent, defined = self._lay_out(body)
        model = self._right_sides(body)
        for name, relation in defined.items():
            if name in self._read and self._has_data(name, absent[name]):  # its readers need what must be blanked
                raise CannotPad(relation.target.span)
        # A loop that stops short of a data set's own observations is worth a warning, as in a single fit.
        self.unread = [name for name in defined if name in batched and self._has_spare_rows(name, absent[name])]
        same = vars(replace(program, declarations=declarations, model=model))
        self.program = PaddedProgram(**same, absent=absent)

    def invalid(self, relations: Relations) -> np.ndarray:
        """Which data sets would be refused on their own. It also finds the absent cells of whole-array relations."""
        bad = np.zeros(self._count, bool)
        for statement in relations.statements:
            rows, scope = self._rows_of(statement.relation), statement.scope
            exist = self._all(rows.exist, relations, scope)
            bad |= (exist & ~self._all(rows.required, relations, scope)).any(axis=1)
            if any(rows.target):
                if len(rows.target) != len(statement.shape):
                    raise CannotPad(statement.relation.span)
                beyond = np.zeros((self._count, statement.width, scope.count), bool)
                for length, positions in zip(rows.target, np.indices(statement.shape), strict=True):
                    if length:
                        beyond |= positions.reshape(-1, 1) >= _numbers(length, relations, scope)[:, None]
                array = statement.array
                absent = self.program.absent.setdefault(array.name, np.zeros((self._count, array.size), bool))
                absent[:, statement.cells] |= beyond.reshape(self._count, -1)
        self.program.mark_absent(relations)
        return bad

    def _rows_of(self, relation: Relation) -> _Rows:
        """The compiler may have put another relation in its place, for the same target."""
        return self._rows.get(relation) or next(x for own, x in self._rows.items() if own.target is relation.target)

    def _all(self, conditions: Iterable[Expression], names: Relations, scope: Scope) -> np.ndarray:
        holds = np.ones((self._count, scope.count), bool)
        for condition in conditions:
            holds &= _numbers(condition, names, scope) == 1
        return holds

    def _has_data(self, name: str, cells: np.ndarray) -> bool:
        return name in self.data and bool((cells & ~np.isnan(self.data[name].reshape(-1, cells.shape[1]))).any())

    def _has_spare_rows(self, name: str, absent: np.ndarray) -> bool:
        rows = absent.reshape(self._count, *self._differences.shapes[name][:1], -1)
        return self._has_data(name, np.broadcast_to(rows.all(axis=-1, keepdims=True), rows.shape).reshape(absent.shape))

    def _data_only(self) -> Relations:
        return Relations((), (), self.data, self.batched, self._library)

    def _inside(self, counters: Iterable[str]) -> ExpressionPadder:
        """For the expressions inside the loops of some counters."""
        return ExpressionPadder(self._differences, self._library, counters, self._read, self._find_axes)

    def _find_axes(self, name: str) -> None:
        if name in self._whole and name not in self._differences.axes:
            self._relation(self._whole[name])

    # Loops and left sides, which read only data

    def _declared(self, variable: Variable) -> Variable:
        pad = self._inside(())
        sizes = [size and pad.rewrite(size)[0] for size in variable.subscripts or ()]
        if variable.name not in self.data and all(sizes):
            names = self._data_only()
            own = [np.broadcast_to(_numbers(size, names, Scope())[:, 0], self._count) for size in sizes if size]
            extents = np.array(own, int).reshape(len(own), self._count).T
            self._differences.shapes[variable.name] = tuple(extents.max(axis=0).tolist())
            self._differences.note_extents(variable.name, extents, variable.span)
        return replace(variable, subscripts=tuple(size and pad.widest(size) for size in sizes) or None)

    def _left_sides(
        self, body: Iterable[Relation | Loop], exist: list[Expression], counters: set[str]
    ) -> tuple[Relation | Loop, ...]:
        items: list[Relation | Loop] = []
        for item in body:
            if not isinstance(item, Loop):
                items.append(relation := replace(item))
                self._rows[relation] = _Rows(exist)
                continue
            if item.counter in counters:
                raise CannotPad(item.values.span)
            pad, counter, own = self._inside(counters), Variable(item.counter, None, item.values.span), []
            if ends := range_ends(item.values):
                first, last = (pad.rewrite(end)[0] for end in ends)
                own = [make_call(test, counter, end) for test, end in ((">=", first), ("<=", last)) if pad.varies(end)]
                values: Expression = Call(":", (pad.widest(first, -1), pad.widest(last)), item.values.span)
            else:
                values = pad.uniform(item.values)
            inner = self._left_sides(item.body, [*exist, *own], counters | {item.counter})
            for relation, _ in walk.relations(inner):
                self._rows[relation].required += pad.required
            items.append(replace(item, values=values, body=inner))
        return tuple(items)

    def _lay_out(self, body: Sequence[Relation | Loop]) -> tuple[dict[str, np.ndarray], dict[str, Relation]]:
        """Notes the extents of the defined arrays. Gives the absent cells, and a relation of each variable with any."""
        names, found = self._data_only(), dict[str, list[_LeftSide]]()
        for relation, scope in layout.scoped(body, names, Scope()):
            pad, written = self._inside(scope.counters), relation.target.subscripts or ()
            subscripts = tuple(own and pad.rewrite(own)[0] for own in written)
            ends = [pad.rewrite(range_ends(own)[1])[0] if range_ends(own) else None for own in written]
            padded = replace(relation, target=replace(relation.target, subscripts=subscripts or None))
            for target in layout.targets(padded, scope, names):
                exist = self._all(self._rows[relation].exist, names, target.scope)
                found.setdefault(relation.target.name, []).append(_LeftSide(target, exist, ends))
            if not written and relation.target.name not in self._differences.shapes:
                self._whole[relation.target.name] = relation
        absent, defined = {}, {}
        for name, targets in found.items():
            if name in self._whole:
                if not targets[0].exist.all():
                    raise CannotPad(self._whole[name].span)
                continue
            if name not in self._differences.shapes:
                self._infer_extents(name, targets, names)
            array = layout.Array(name, self._differences.shapes[name] or (1,) * len(targets[0].target.tables))
            cells = np.zeros((self._count, array.size), bool)
            for target, exist, _ in targets:
                if not exist.all():
                    statement = target.statement(array)
                    cells[:, statement.cells] = np.tile(~exist, statement.width)
            if cells.any():
                absent[name], defined[name] = cells, targets[0].target.relation
        return absent, defined

    def _infer_extents(self, name: str, targets: Sequence[_LeftSide], names: Relations) -> None:
        """An array that is neither data nor declared reaches as far as the rows that exist in each data set."""
        shape = self._differences.shapes[name] = layout.implied_shape(name, [own.target for own in targets])
        extents = np.zeros((self._count, len(shape)), int)
        for target, exist, ends in targets:
            for k, (table, end) in enumerate(zip(target.tables, ends, strict=True)):
                if table is not None:
                    last = _numbers(end, names, target.scope) if end else table.max(axis=0)
                    extents[:, k] = np.maximum(extents[:, k], np.where(exist, last, 0).max(axis=1))
        self._differences.note_extents(name, extents, targets[0].target.relation.span)

    # Right sides

    def _right_sides(
        self, body: Iterable[Relation | Loop], counters: Iterable[str] = ()
    ) -> tuple[Relation | Loop, ...]:
        return tuple(
            replace(item, body=self._right_sides(item.body, [*counters, item.counter]))
            if isinstance(item, Loop)
            else self._relation(item, counters)
            for item in body
        )

    def _relation(self, relation: Relation, counters: Iterable[str] = ()) -> Relation:
        if relation in self._done:
            return self._done[relation]
        pad, rows, name = self._inside(counters), self._rows[relation], relation.target.name
        self._differences.axes.setdefault(name, ())  # which a cycle meets
        target, rows.target = pad.subscripted(relation.target)
        new: Relation
        if isinstance(relation, Deterministic):
            value, axes = pad.rewrite(relation.value)
            if name in self._whole:
                rows.target = self._differences.axes[name] = axes
            else:
                rows.target = pad.paired([(target, rows.target), (value, axes)], relation.span)
            new = replace(relation, target=target, value=value)
        elif any(rows.target):
            raise CannotPad(relation.target.span)
        else:
            new = _stochastic(replace(relation, target=target), rows, pad)
            if name in self._whole and (record := self._library.distributions.get(relation.distribution.name)):
                self._differences.axes[name] = (None,) * record.rank
        rows.required += pad.required
        self._done[relation], self._rows[new] = new, rows
        return new


def _stochastic(relation: Stochastic, rows: _Rows, pad: ExpressionPadder) -> Stochastic:
    """With its parameters and bounds padded."""
    call, bounds = relation.distribution, relation.bounds
    call = replace(call, arguments=tuple(map(pad.uniform, call.arguments)))
    if bounds:
        ends = [end and pad.uniform(end) for end in (bounds.lower, bounds.upper)]
        for condition in rows.exist if bounds.kind != "T" else ():  # an NA within bounds would be a censored case
            ends = [
                e and make_call("ifelse", condition, e, far) for e, far in zip(ends, (-math.inf, math.inf), strict=True)
            ]
        bounds = replace(bounds, lower=ends[0], upper=ends[1])
    return replace(relation, distribution=call, bounds=bounds)


def _numbers(expression: Expression, names: Relations, scope: Scope) -> np.ndarray:
    """A scalar that follows from the data, with the axes (data set, row). The first may have length 1."""
    parts = by_shape(scope, lambda rows: Expressions(names, rows)(expression).flat(rows.count))
    if any(node.leaves or node.size != rows.size for rows, node in parts):
        raise CannotPad(expression.span)
    return np.atleast_2d(g.value_of(g.merge([(node, rows) for rows, node in parts])))
