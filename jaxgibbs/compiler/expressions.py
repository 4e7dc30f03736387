"""Compiles an expression for all the rows of its loops at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol, TypeVar

import numpy as np

from jaxgibbs.compiler import arrays, r_arrays, subscripts
from jaxgibbs.compiler.scope import Scope, refuse
from jaxgibbs.compiler.subscripts import Selection
from jaxgibbs.errors import DataError, ModelError, Span, closest
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import symbolic
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.symbolic import Ragged, Value
from jaxgibbs.language import walk
from jaxgibbs.language.ranges import SAY_WHICH, both_readings
from jaxgibbs.language.syntax import AmbiguousRange, Call, Chain, Dialect, Expression, Number, Variable
from jaxgibbs.language.unsupported import OWN_CODE, unsupported
from jaxgibbs.library.records import Function, Shape

_T = TypeVar("_T")
_ARRAY_FUNCTIONS = arrays.ARRAY_FUNCTIONS | r_arrays.R_FUNCTIONS


class Names(Protocol):
    """What an expression needs to know of the variables and functions that it names."""

    functions: Mapping[str, Function]
    empty: Mapping[str, Shape]  # the data that has no cells
    dialect: Dialect | None

    def extents(self, variable: Variable) -> Shape: ...

    def read(self, variable: Variable, cells: np.ndarray, optional: bool) -> Node:
        """The values of some cells. Only `optional` cells, among which a random subscript chooses, may be holes."""

    def note_choice(self, variable: Variable, chosen: Selection, positions: Sequence[Value], scope: Scope) -> None: ...


@contextmanager
def blamed_on(name: str, span: Span) -> Iterator[None]:
    """Shape rules raise ValueError, and leave it to the caller to say where."""
    try:
        yield
    except ValueError as error:
        raise ModelError(f"{name} cannot take these arguments: {error}", span, "Check their subscripts.") from None


def check_count(name: str, given: int, least: int, most: float, span: Span, wanted: str = "") -> None:
    if not least <= given <= most:
        count = f"{'at least ' * (most > least)}{least} argument{'s' * (least != 1)}"
        remedy = f"Write {name}({wanted})." if wanted else "docs/distributions.md lists the arguments."
        raise ModelError(f"{name} takes {count}, but has {given}", span, remedy)


_SUMMARIES = {"sum", "prod", "min", "max", "mean", "sd", "inprod", "length"}


def is_scalar(expression: Expression, names: Names) -> bool:
    """Whether it is sure to be one number, judged without reading a cell."""
    if isinstance(expression, Variable) and expression.subscripts is None:
        return math.prod(names.extents(expression)) == 1
    if isinstance(expression, Variable) and None in (expression.subscripts or ()):
        return False
    if isinstance(expression, Call) and expression.name in _SUMMARIES:
        return True
    if isinstance(expression, Call) and expression.name not in names.functions:
        return False
    return all(is_scalar(child, names) for child in walk.children(expression))


def _keeps_axis(subscript: Expression | None) -> bool:
    """Even if its length is 1, as NIMBLE reads it."""
    return subscript is None or (isinstance(subscript, Call) and subscript.name == ":")


class Expressions:
    """Compiles expressions to values of the graph, for all the rows of a scope at once.

    `reads` gathers the fixed selections whose values are used, other than in a subscript.
    """

    def __init__(self, names: Names, scope: Scope, guarded: bool = False) -> None:
        self.names, self.scope, self._guarded = names, scope, guarded
        self.reads: list[tuple[str, Selection]] = []
        self._forms: dict[Expression, r_arrays.Form] = {}  # only in NIMBLE

    def __call__(self, expression: Expression) -> Value:
        match expression:
            case Number():
                return Value(g.literal(expression.value))
            case Variable():
                return self._variable(expression)
            case AmbiguousRange():
                return self._either_reading(expression)
            case Chain():
                return self._chain(expression)
        if expression.name == ":":
            first, last = (self.whole(end, "the range limit") for end in expression.arguments)
            return arrays.squeezed(subscripts.range_value(first, last, expression.span, self.scope))
        if expression.name in ("length", "dim"):
            return self._measure(expression)
        if expression.name not in self.names.functions and (error := unsupported(expression.name, expression.span)):
            raise error
        if expression.name == "[":
            return self._part(expression)
        if expression.names and expression.name in {*self.names.functions, *_ARRAY_FUNCTIONS}:
            raise ModelError(
                f"{expression.name} takes no names for its arguments", expression.span, "Give them in order."
            )
        outer, self._guarded = self._guarded, self._guarded or expression.name == "ifelse"
        values = [self(argument) for argument in expression.arguments]
        self._guarded = outer
        value, form = self.call(expression.name, values, expression.span), self._form_of(expression.arguments)
        if expression.name == "t":
            return self._formed(expression, value, "column" if form == "row" else "row")
        function = self.names.functions.get(expression.name)
        return self._formed(expression, value, form if function and not any(function.ranks) else None)

    def _formed(self, expression: Expression, value: Value, form: r_arrays.Form) -> Value:
        if form and len(value.shape) == 1 and self.names.dialect == "nimble":
            self._forms[expression] = form
        return value

    def _form_of(self, operands: Sequence[Expression]) -> r_arrays.Form:
        """An elementwise operation passes it on."""
        return next((self._forms[own] for own in operands if own in self._forms), None)

    def aside(self, expression: Expression) -> Value:
        """Without adding to `reads`."""
        return Expressions(self.names, self.scope, self._guarded)(expression)

    def whole(self, expression: Expression, what: str) -> np.ndarray:
        """A scalar that shapes the graph: one integer, or one for each row."""
        value = self.aside(expression)
        if value.shape:
            raise ModelError(f"{what} {expression.span.text} is not a scalar", expression.span, "Give it a subscript.")
        return self._integers(value, what, expression.span)

    def _integers(self, scalar: Value, what: str, span: Span) -> np.ndarray:
        return subscripts.whole_numbers(Value(g.single(scalar.node)), what, span, self.scope)[0]

    def subscripts(self, variable: Variable, extents: Shape) -> list[Value]:
        subscripts.check_rank(variable, extents)
        given = variable.subscripts or (None,) * len(extents)
        return [self.subscript(s, n, variable.span) for s, n in zip(given, extents, strict=True)]

    def subscript(self, expression: Expression | None, extent: int, span: Span) -> Value:
        if expression is None:
            subscripts.check_size(extent, span.text, span)
            return arrays.squeezed(Value(g.constant(np.arange(1, extent + 1)), (extent,)))
        value = self.aside(expression)
        return value if value.shape else Value(g.single(value.node))

    def _variable(self, variable: Variable) -> Value:
        if variable.name in self.scope.counters and variable.subscripts is None:
            return Value(g.constant(self.scope.counters[variable.name]))
        extents = self.names.extents(variable)
        positions = self.subscripts(variable, extents)
        chosen = subscripts.select(variable, extents, positions, self.scope)
        node = self.names.read(variable, chosen.cells, chosen.random)
        if chosen.random:
            self.names.note_choice(variable, chosen, positions, self.scope)
        else:
            self.reads.append((variable.name, chosen))
        axes = [x for x, own in zip(positions, variable.subscripts or (), strict=False) if _keeps_axis(own)]
        form: r_arrays.Form = None if len(axes) != 2 else "column" if axes[0].shape else "row"
        return self._formed(variable, symbolic.make(node, chosen.shape, chosen.rows, chosen.filled), form)

    def _part(self, call: Call) -> Value:
        whole, *given = call.arguments
        positions = [None if isinstance(x, Call) and not x.name else self.subscript(x, 0, call.span) for x in given]
        with blamed_on("[ ]", call.span):
            return r_arrays.part(self(whole), positions, call.span, self.scope)

    def _chain(self, chain: Chain) -> Value:
        operators = [operator for operator, _ in chain.rest]
        values = [self(chain.first), *(self(operand) for _, operand in chain.rest)]
        form = self._form_of([chain.first] if "%*%" in operators else walk.children(chain))
        if len(operators) > 8 and set(operators) <= {"+", "-", "*", "&&", "||"}:
            # Pairwise, so that a generated sum of thousands of terms is a shallow graph.
            values[1:] = [-v if operator == "-" else v for operator, v in zip(operators, values[1:], strict=True)]
            return self._formed(chain, self._pairwise(operators[0].replace("-", "+"), values, chain.span), form)
        value = values[0]
        for (operator, syntax), operand in zip(chain.rest, values[1:], strict=True):
            if operator == "/" and value.node.leaves and not self._guarded:
                self._check_divisor(operand, syntax.span)
            if operator == "%*%" and self.names.dialect == "nimble":
                value, form = self._product_in_r(value, operand, form, self._forms.get(syntax), chain.span)
            else:
                value = self.call(operator, [value, operand], chain.span)
        return self._formed(chain, value, form)

    def _product_in_r(
        self, a: Value, b: Value, left: r_arrays.Form, right: r_arrays.Form, span: Span
    ) -> tuple[Value, r_arrays.Form]:
        with blamed_on("%*%", span):
            if len(a.shape) == len(b.shape) == 1 and r_arrays.is_outer(left, right):
                return r_arrays.outer_product(a, b), None
        return self.call("%*%", [a, b], span), r_arrays.product_form(a, b, left)

    def _either_reading(self, both: AmbiguousRange) -> Value:
        """With no dialect to decide, a range has a value only if its two readings agree."""
        value = self._chain(both)
        summaries = symbolic.reduced("min", value), symbolic.reduced("max", value), arrays.length(value)
        least, most, length, first, last = np.broadcast_arrays(
            *(self._integers(summary, "a value of the range", both.span) for summary in summaries),
            *(self.whole(end, "the range limit") for end in both.winbugs.arguments),
        )
        if (differ := (least != first) | (most != last) | (length != last - first + 1)).any():
            row = int(differ.argmax())
            jags, winbugs = both_readings(both)
            steps = "" if length[row] == most[row] - least[row] + 1 else f"{length[row]} values from "
            problem = f"JAGS reads {both.span.text} as {jags}, and WinBUGS as {winbugs}. That is "
            problem += f"{steps}{least[row]} to {most[row]} against {first[row]} to {last[row]}{self.scope.when(row)}"
            raise ModelError(problem, both.span, SAY_WHICH)
        return value

    def _check_divisor(self, divisor: Value, span: Span) -> None:
        def explain(at: tuple[int, ...]) -> ModelError:
            problem = f"the divisor {span.text} is 0{self.scope.when(at[-1])}"
            return DataError(problem, span, "Correct the data, or guard the division with ifelse().")

        if not any(node.leaves for node in divisor.nodes):
            refuse(g.value_of(symbolic.reduced("min", symbolic.elementwise("abs", divisor)).node) == 0, explain)

    def _pairwise(self, operator: str, values: Sequence[Value], span: Span) -> Value:
        if len(values) == 1:
            return values[0]
        halves = values[: len(values) // 2], values[len(values) // 2 :]
        return self.call(operator, [self._pairwise(operator, half, span) for half in halves], span)

    def _measure(self, call: Call) -> Value:
        """`length` and `dim` read no cell, so they work on arrays with NA and on nodes."""
        check_count(call.name, len(call.arguments), 1, 1, call.span)
        argument = call.arguments[0]
        if isinstance(argument, Variable) and argument.name in self.names.empty and not any(argument.subscripts or ()):
            lengths = [Value(g.literal(n)) for n in self.names.empty[argument.name]]
        elif isinstance(argument, Variable) and argument.name not in self.scope.counters:
            positions = self.subscripts(argument, self.names.extents(argument))
            lengths = [arrays.length(position) for position in positions]
        else:
            lengths = [Value(g.literal(n)) for n in self.aside(argument).dense().shape or (1,)]
        return self.call("prod" if call.name == "length" else "c", lengths, call.span)

    def call(self, name: str, values: Sequence[Value], span: Span) -> Value:
        function = self.names.functions.get(name)
        if name not in _SUMMARIES - {"inprod"}:
            widths = [value.width for value in values] or [1]
            width = sum(widths) if name == "c" else max(widths)
            subscripts.check_size(width * arrays.stored_together(values), "this expression", span)
        with blamed_on(name, span):
            if function is None and name in _ARRAY_FUNCTIONS:
                compute, least, most = _ARRAY_FUNCTIONS[name]
                check_count(name, len(values), least, most, span)
                return arrays.squeezed(compute(*values))
            if function is None:
                near = closest(name, [*self.names.functions, *_ARRAY_FUNCTIONS, "length", "dim"])
                remedy = f"Did you mean {near}?" if near else "Subscripts take square brackets."
                raise ModelError(f"unknown function {name}", span, f"{remedy} {OWN_CODE}")
            check_count(name, len(values), len(function.ranks), len(function.ranks), span)
            if not any(function.ranks):
                return symbolic.elementwise(function, *values)
            ranked = [arrays.with_rank(value, rank).dense() for value, rank in zip(values, function.ranks, strict=True)]
            shape = function.shape(*(value.shape for value in ranked)) if function.shape else ()
            value = symbolic.opaque(
                function.name, function.compute, ranked, shape, function.values, function.continuous
            )
            return arrays.squeezed(value)


def by_shape(scope: Scope, compile_rows: Callable[[Scope], _T]) -> list[tuple[np.ndarray, _T]]:
    """Compiles all rows together if it can, and else each group of rows whose arrays have the same shapes."""
    try:
        return [(np.arange(scope.count), compile_rows(scope))]
    except Ragged as ragged:
        groups = g.groups(ragged.labels)
    assert len(groups) > 1
    return [(rows[at], result) for rows in groups.values() for at, result in by_shape(scope.subset(rows), compile_rows)]
