"""Rewrites a model so that data sets of different sizes share one graph.

Every loop and range runs as far as in the largest data set. The rows that a data set lacks are *absent*: they have no
data, and so no density. A function of a whole array gets each data set's own lengths, and leaves out what is beyond:

    mean(x[1:N])   becomes   mean_within(x[1:largest(N)], N)

What cannot be written so, such as a `dmnorm` over the cases, raises `CannotPad`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from jaxgibbs.compiler import layout
from jaxgibbs.compiler.arrays import LARGEST, MEAN_WITHIN, SD_WITHIN, WITHIN
from jaxgibbs.compiler.expressions import Expressions, by_shape
from jaxgibbs.compiler.relations import Library, Relations
from jaxgibbs.compiler.scope import Scope
from jaxgibbs.errors import ModelError, Span
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import ordered
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import (
    Call,
    Chain,
    Deterministic,
    Expression,
    Loop,
    Number,
    Program,
    Relation,
    Stochastic,
    Variable,
)
from jaxgibbs.library.registry import FUNCTIONS

# For each axis of a value, the data set's own length, or None where all the data sets have the same.
Axes = tuple[Expression | None, ...]

_NEUTRAL = {"sum": 0.0, "prod": 1.0, "min": math.inf, "max": -math.inf}
_ORDERINGS = ("sort", "rank", "order")
_RELIED_ON = (*_NEUTRAL, *_ORDERINGS, "mean", "sd", "inprod", "t", "dsum", "ifelse")


class CannotPad(ModelError):
    """Padding would change the meaning of an expression."""

    def __init__(self, span: Span) -> None:
        super().__init__(f"{span.text.splitlines()[0]} differs in size between the data sets", span)


@dataclass(frozen=True, eq=False)
class PaddedProgram(Program):
    """`absent` marks, by variable, the cells that each data set lacks, with the axes (data set, cell)."""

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


def extents_name(name: str) -> str:
    """Of the array that has each data set's own extents of a variable. No model can spell it."""
    return f"dim({name})"


@dataclass
class _Rows:
    """Where a relation's rows exist in a data set, and what must then hold if that data set is valid on its own."""

    exist: list[Expression]
    required: list[Expression] = field(default_factory=list)
    target: Axes = ()


def _call(name: str, *arguments: Expression | float) -> Call:
    span = next(argument.span for argument in arguments if not isinstance(argument, float | int))
    return Call(name, tuple(Number(x, span) if isinstance(x, float | int) else x for x in arguments), span)


def _ends(expression: Expression | None) -> tuple[Expression, ...]:
    return expression.arguments if isinstance(expression, Call) and expression.name == ":" else ()


def _value_names(expression: Expression) -> set[str]:
    """The variables whose values it reads. `length(x)` reads none."""

    def below(part: Expression) -> Sequence[Expression]:
        if isinstance(part, Call) and part.name in ("length", "dim"):
            return [child for argument in part.arguments for child in walk.children(argument)]
        return walk.children(part)

    return {part.name for part in ordered([expression], below) if isinstance(part, Variable)}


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
        for name in (name for name in _RELIED_ON if library.functions.get(name) is not FUNCTIONS.get(name)):
            raise ModelError(f"the model has its own function {name}, and padding needs the built-in one")
        self.data, self.batched, self._library = dict(data), set(batched), library
        self._count = len(data[next(iter(batched))])
        self._axes: dict[str, Axes] = {}
        self._rows: dict[Relation, _Rows] = {}
        self._counters: set[str] = set()
        self._required: list[Expression] = []
        self._read: set[str] = set()
        self._shapes = {name: x.shape[name in batched :] for name, x in data.items()}
        self._varying = {name for name in batched if not _is_shared(data[name])}
        span = Span(program.source, 0, 0)
        for name, shape in self._shapes.items():
            self._note_extents(name, extents.get(name, np.array([shape])), span)
        self._vary_with_parents(program)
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
        rows = absent.reshape(self._count, *self._shapes[name][:1], -1)
        return self._has_data(name, np.broadcast_to(rows.all(axis=-1, keepdims=True), rows.shape).reshape(absent.shape))

    # What differs between the data sets

    def _note_extents(self, name: str, extents: np.ndarray, span: Span) -> None:
        differs, key = (extents != extents[0]).any(axis=0), extents_name(name)
        self._axes[name] = tuple(
            Variable(key, (Number(k + 1, span),), span) if own else None for k, own in enumerate(differs)
        )
        if differs.any():
            self.data[key] = extents.astype(float)
            self.batched.add(key)
            self._varying |= {name, key}

    def _vary_with_parents(self, program: Program) -> None:
        children: dict[str, set[str]] = {}
        for relation, loops in walk.relations(program.model):
            if isinstance(relation, Deterministic):
                for expression in (relation.value, *(loop.values for loop in loops)):
                    for variable in walk.variables(expression):
                        children.setdefault(variable.name, set()).add(relation.target.name)
        self._varying = set(ordered(self._varying, lambda name: children.get(name, ())))

    def _varies(self, expression: Expression) -> bool:
        return not self._varying.isdisjoint(_value_names(expression) - self._counters)

    def _widest(self, end: Expression, sign: int = 1) -> Expression:
        if not self._varies(end):
            return end
        return _call(LARGEST, end) if sign > 0 else _call("neg", _call(LARGEST, _call("neg", end)))

    def _data_only(self) -> Relations:
        return Relations((), (), self.data, self.batched, self._library)

    # Loops and left sides, which read only data

    def _declared(self, variable: Variable) -> Variable:
        sizes = [size and self._rewrite(size)[0] for size in variable.subscripts or ()]
        if variable.name not in self.data and all(sizes):
            names = self._data_only()
            own = [np.broadcast_to(_numbers(size, names, Scope())[:, 0], self._count) for size in sizes if size]
            extents = np.array(own, int).reshape(len(own), self._count).T
            self._shapes[variable.name] = tuple(extents.max(axis=0).tolist())
            self._note_extents(variable.name, extents, variable.span)
        return replace(variable, subscripts=tuple(size and self._widest(size) for size in sizes) or None)

    def _left_sides(
        self, body: Iterable[Relation | Loop], exist: list[Expression], counters: set[str]
    ) -> tuple[Relation | Loop, ...]:
        items: list[Relation | Loop] = []
        for item in body:
            self._counters, self._required = counters, []
            if not isinstance(item, Loop):
                items.append(relation := replace(item))
                self._rows[relation] = _Rows(exist)
                continue
            if item.counter in counters:
                raise CannotPad(item.values.span)
            counter, own = Variable(item.counter, None, item.values.span), []
            if ends := _ends(item.values):
                first, last = (self._rewrite(end)[0] for end in ends)
                own = [_call(test, counter, end) for test, end in ((">=", first), ("<=", last)) if self._varies(end)]
                values: Expression = Call(":", (self._widest(first, -1), self._widest(last)), item.values.span)
            else:
                values = self._uniform(item.values)
            checks = self._required
            inner = self._left_sides(item.body, [*exist, *own], counters | {item.counter})
            for relation, _ in walk.relations(inner):
                self._rows[relation].required += checks
            items.append(replace(item, values=values, body=inner))
        return tuple(items)

    def _lay_out(self, body: Sequence[Relation | Loop]) -> tuple[dict[str, np.ndarray], dict[str, Relation]]:
        """Notes the extents of the defined arrays. Gives the absent cells, and a relation of each variable with any."""
        names, found = self._data_only(), dict[str, list[tuple[layout.Target, np.ndarray, list[Expression | None]]]]()
        for relation, scope in layout.scoped(body, names, Scope()):
            self._counters, written = set(scope.counters), relation.target.subscripts or ()
            subscripts = tuple(own and self._rewrite(own)[0] for own in written)
            ends = [self._rewrite(_ends(own)[1])[0] if _ends(own) else None for own in written]
            padded = replace(relation, target=replace(relation.target, subscripts=subscripts or None))
            for target in layout.targets(padded, scope, names):
                exist = self._all(self._rows[relation].exist, names, target.scope)
                found.setdefault(relation.target.name, []).append((target, exist, ends))
            if not written and relation.target.name not in self._shapes:
                self._whole[relation.target.name] = relation
        absent, defined = {}, {}
        for name, targets in found.items():
            if name in self._whole:
                if not targets[0][1].all():
                    raise CannotPad(self._whole[name].span)
                continue
            if name not in self._shapes:
                shape = self._shapes[name] = layout.implied_shape(name, [target for target, _, _ in targets])
                extents = np.zeros((self._count, len(shape)), int)
                for target, exist, ends in targets:
                    for k, (table, end) in enumerate(zip(target.tables, ends, strict=True)):
                        if table is not None:
                            last = _numbers(end, names, target.scope) if end else table.max(axis=0)
                            extents[:, k] = np.maximum(extents[:, k], np.where(exist, last, 0).max(axis=1))
                self._note_extents(name, extents, targets[0][0].relation.span)
            array = layout.Array(name, self._shapes[name] or (1,) * len(targets[0][0].tables))
            cells = np.zeros((self._count, array.size), bool)
            for target, exist, _ in targets:
                if not exist.all():
                    statement = target.statement(array)
                    cells[:, statement.cells] = np.tile(~exist, statement.width)
            if cells.any():
                absent[name], defined[name] = cells, targets[0][0].relation
        return absent, defined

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
        outer, rows, name = (self._counters, self._required), self._rows[relation], relation.target.name
        self._counters, self._required = set(counters), rows.required
        self._axes.setdefault(name, ())  # which a cycle meets
        target, rows.target = self._subscripted(relation.target)
        new: Relation
        if isinstance(relation, Deterministic):
            value, axes = self._rewrite(relation.value)
            if name in self._whole:
                rows.target = self._axes[name] = axes
            else:
                rows.target = self._paired([(target, rows.target), (value, axes)], relation.span)
            new = replace(relation, target=target, value=value)
        elif any(rows.target):
            raise CannotPad(relation.target.span)
        else:
            new = self._stochastic(replace(relation, target=target), rows)
            if name in self._whole and (record := self._library.distributions.get(relation.distribution.name)):
                self._axes[name] = (None,) * record.rank
        self._counters, self._required = outer
        self._done[relation], self._rows[new] = new, rows
        return new

    def _stochastic(self, relation: Stochastic, rows: _Rows) -> Stochastic:
        call, bounds = relation.distribution, relation.bounds
        call = replace(call, arguments=tuple(map(self._uniform, call.arguments)))
        if bounds:
            ends = [end and self._uniform(end) for end in (bounds.lower, bounds.upper)]
            for condition in rows.exist if bounds.kind != "T" else ():  # an NA within bounds would be a censored case
                ends = [
                    e and _call("ifelse", condition, e, far) for e, far in zip(ends, (-math.inf, math.inf), strict=True)
                ]
            bounds = replace(bounds, lower=ends[0], upper=ends[1])
        return replace(relation, distribution=call, bounds=bounds)

    def _uniform(self, expression: Expression) -> Expression:
        """Where its shape must be the same in all the data sets."""
        new, axes = self._rewrite(expression)
        if any(axes):
            raise CannotPad(expression.span)
        return new

    def _rewrite(self, expression: Expression) -> tuple[Expression, Axes]:
        if isinstance(expression, Number):
            return expression, ()
        if isinstance(expression, Variable):
            if expression.subscripts is None and expression.name in self._counters:
                return expression, ()
            self._read.add(expression.name)
            if expression.name in self._whole and expression.name not in self._axes:
                self._relation(self._whole[expression.name])
            return self._subscripted(expression)
        if isinstance(expression, Chain):
            return self._chain(expression)
        if ends := _ends(expression):
            first, last = (self._rewrite(end)[0] for end in ends)
            if self._varies(first):
                raise CannotPad(expression.span)
            if not self._varies(last):
                return replace(expression, arguments=(first, last)), (None,)
            self._required.append(_call("<=", first, last))
            return replace(expression, arguments=(first, self._widest(last))), (_call("+", _call("-", last, first), 1),)
        return self._function(expression)

    def _subscripted(self, variable: Variable) -> tuple[Variable, Axes]:
        own = self._axes.get(variable.name, ())
        if variable.subscripts is None:
            return variable, own
        if len(own) != len(variable.subscripts):
            if any(own):
                raise CannotPad(variable.span)
            own = (None,) * len(variable.subscripts)
        subscripts: list[Expression | None] = []
        axes: list[Expression | None] = []
        for subscript, extent in zip(variable.subscripts, own, strict=True):
            new, inner = self._rewrite(subscript) if subscript else (None, (extent,))
            subscripts.append(new)
            axes += inner
            if new and extent:
                self._required.append(_call("<=", _call("max", self._within(new, inner, 1)), extent))
        return replace(variable, subscripts=tuple(subscripts)), tuple(axes)

    def _chain(self, chain: Chain) -> tuple[Expression, Axes]:
        parts = [self._rewrite(operand) for operand in walk.children(chain)]
        operators = [operator for operator, _ in chain.rest]
        if "%*%" not in operators:
            rest = tuple(zip(operators, (new for new, _ in parts[1:]), strict=True))
            return replace(chain, first=parts[0][0], rest=rest), self._paired(parts, chain.span)
        left, axes = parts[0]
        for operator, (right, others) in zip(operators, parts[1:], strict=True):
            if operator != "%*%" or not axes or not others:
                axes = self._paired([(left, axes), (right, others)], chain.span)
            else:
                if axes[-1] or others[0]:
                    if not (axes[-1] and others[0]):
                        raise CannotPad(chain.span)
                    self._required.append(_call("==", axes[-1], others[0]))
                    left, right = self._within(left, axes, 0), self._within(right, others, 0)
                axes = axes[:-1] + others[1:]
            left = Chain(left, ((operator, right),), chain.span)
        return left, axes

    def _paired(self, parts: Sequence[tuple[Expression, Axes]], span: Span) -> Axes:
        """The axes of an operation that pairs off the cells of its operands."""
        axes = max((own for _, own in parts), key=lambda own: (any(own), len(own)), default=())
        for operand, own in parts if any(axes) else ():
            if not any(own):
                self._required += [_call("==", _call("length", operand), 1)] if own else []
            elif [bool(length) for length in own] != [bool(length) for length in axes]:
                raise CannotPad(span)
            else:
                self._required += [_call("==", a, b) for a, b in zip(own, axes, strict=True) if a and b and a is not b]
        return axes

    def _function(self, call: Call) -> tuple[Expression, Axes]:
        name, read = call.name, set(self._read)
        parts = [self._rewrite(argument) for argument in call.arguments]
        if name in ("length", "dim"):
            self._read = read
        new, function = replace(call, arguments=tuple(x for x, _ in parts)), self._library.functions.get(name)
        if name == "dsum" or (function and not any(function.ranks)):
            return new, self._paired(parts, call.span)
        if name == "t" and len(parts) == 1:
            return new, parts[0][1][::-1]
        if not any(any(axes) for _, axes in parts):
            if name in ("inverse", *_ORDERINGS) and parts:
                return new, parts[0][1]
            return new, (None,) * (name in ("c", "rep", "dim") or bool(function and function.shape))
        x, axes = parts[0]
        lengths = [length or math.inf for length in axes]
        if name in _NEUTRAL:
            return replace(call, arguments=tuple(self._within(*part, _NEUTRAL[name]) for part in parts)), ()
        if name == "inprod" and len(parts) == 2:
            return _call("sum", self._within(_call("*", x, parts[1][0]), self._paired(parts, call.span), 0)), ()
        if name in ("mean", "sd") and len(parts) == 1:
            self._required.append(_call(">", self._length(x, axes), int(name == "sd")))
            return _call(MEAN_WITHIN if name == "mean" else SD_WITHIN, x, *lengths), ()
        if name == "length" and len(parts) == 1:
            return self._length(x, axes), ()
        if name in _ORDERINGS and len(parts) == len(axes) == 1:
            return self._within(_call(name, self._within(x, axes, math.inf)), axes, 1), axes
        raise CannotPad(call.span)

    @staticmethod
    def _within(x: Expression, axes: Axes, fill: float) -> Expression:
        return _call(WITHIN, x, fill, *(length or math.inf for length in axes)) if any(axes) else x

    @staticmethod
    def _length(x: Expression, axes: Axes) -> Expression:
        """Without reading a cell of `x`."""
        if all(axes):
            return functools.reduce(functools.partial(_call, "*"), filter(None, axes))
        total: Expression = _call("length", x)
        for length in filter(None, axes):
            total = _call("*", _call("/", total, _call(LARGEST, length)), length)
        return total


def _is_shared(x: np.ndarray) -> bool:
    return np.array_equal(x, np.broadcast_to(x[0], x.shape), equal_nan=True)


def _numbers(expression: Expression, names: Relations, scope: Scope) -> np.ndarray:
    """A scalar that follows from the data, with the axes (data set, row). The first may have length 1."""
    parts = by_shape(scope, lambda rows: Expressions(names, rows)(expression).flat(rows.count))
    if any(node.leaves or node.size != rows.size for rows, node in parts):
        raise CannotPad(expression.span)
    return np.atleast_2d(g.value_of(g.merge([(node, rows) for rows, node in parts])))
