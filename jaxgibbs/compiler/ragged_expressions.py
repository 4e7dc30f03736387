"""Pads the expressions of a model, so that data sets of different sizes can share them.

Every range runs as far as in the largest data set. A function of a whole array gets each data set's own lengths, and
leaves out what is beyond:

    mean(x[1:N])   becomes   mean_within(x[1:largest(N)], N)
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from jaxgibbs.compiler.arrays import LARGEST, MEAN_WITHIN, SD_WITHIN, WITHIN
from jaxgibbs.compiler.ragged_sizes import Axes, Differences
from jaxgibbs.compiler.relations import Library
from jaxgibbs.errors import ModelError, Span
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import (
    Call,
    Chain,
    Expression,
    Number,
    Variable,
)
from jaxgibbs.library.registry import FUNCTIONS

_NEUTRAL = {"sum": 0.0, "prod": 1.0, "min": math.inf, "max": -math.inf}
_ORDERINGS = ("sort", "rank", "order")
_RELIED_ON = (*_NEUTRAL, *_ORDERINGS, "mean", "sd", "inprod", "t", "dsum", "ifelse")


class CannotPad(ModelError):
    """Padding would change the meaning of an expression."""

    def __init__(self, span: Span) -> None:
        super().__init__(f"{span.text.splitlines()[0]} differs in size between the data sets", span)


def require_built_ins(library: Library) -> None:
    """Padding knows some functions by name, and so cannot work if the user has replaced one."""
    for name in (name for name in _RELIED_ON if library.functions.get(name) is not FUNCTIONS.get(name)):
        raise ModelError(f"the model has its own function {name}, and padding needs the built-in one")


def make_call(name: str, *arguments: Expression | float) -> Call:
    """A call that the text does not have. It takes the span of its first argument that is an expression."""
    span = next(argument.span for argument in arguments if not isinstance(argument, float | int))
    return Call(name, tuple(Number(x, span) if isinstance(x, float | int) else x for x in arguments), span)


def range_ends(expression: Expression | None) -> tuple[Expression, ...]:
    """The two ends of a range `a:b`, and none for any other expression."""
    return expression.arguments if isinstance(expression, Call) and expression.name == ":" else ()


class ExpressionPadder:
    """Pads expressions that stand inside the loops of some `counters`.

    `required` collects the conditions under which a data set would be valid on its own, such as that a subscript is
    within its own extent. The names of the variables whose values are read are added to `read`. `find_axes` is called
    before the axes of a variable are looked up, as they may follow from a relation that is yet to be padded.
    """

    def __init__(
        self,
        differences: Differences,
        library: Library,
        counters: Iterable[str],
        read: set[str],
        find_axes: Callable[[str], None],
    ) -> None:
        self._differences, self._library, self._counters = differences, library, set(counters)
        self._read, self._find_axes = read, find_axes
        self.required: list[Expression] = []

    def varies(self, expression: Expression) -> bool:
        return self._differences.varies(expression, self._counters)

    def widest(self, end: Expression, sign: int = 1) -> Expression:
        """The largest value of a range's end over the data sets, or the smallest if `sign` is negative."""
        if not self.varies(end):
            return end
        return make_call(LARGEST, end) if sign > 0 else make_call("neg", make_call(LARGEST, make_call("neg", end)))

    def uniform(self, expression: Expression) -> Expression:
        """Pads an expression whose shape must be the same in all the data sets."""
        new, axes = self.rewrite(expression)
        if any(axes):
            raise CannotPad(expression.span)
        return new

    def rewrite(self, expression: Expression) -> tuple[Expression, Axes]:
        """The padded expression, and each data set's own lengths along its axes."""
        if isinstance(expression, Number):
            return expression, ()
        if isinstance(expression, Variable):
            if expression.subscripts is None and expression.name in self._counters:
                return expression, ()
            self._read.add(expression.name)
            self._find_axes(expression.name)
            return self.subscripted(expression)
        if isinstance(expression, Chain):
            return self._chain(expression)
        if ends := range_ends(expression):
            first, last = (self.rewrite(end)[0] for end in ends)
            if self.varies(first):
                raise CannotPad(expression.span)
            if not self.varies(last):
                return replace(expression, arguments=(first, last)), (None,)
            self.required.append(make_call("<=", first, last))
            return replace(expression, arguments=(first, self.widest(last))), (
                make_call("+", make_call("-", last, first), 1),
            )
        return self._function(expression)

    def subscripted(self, variable: Variable) -> tuple[Variable, Axes]:
        """As `rewrite`, for a variable on either side of a relation. It does not count as read."""
        own = self._differences.axes.get(variable.name, ())
        if variable.subscripts is None:
            return variable, own
        if len(own) != len(variable.subscripts):
            if any(own):
                raise CannotPad(variable.span)
            own = (None,) * len(variable.subscripts)
        subscripts: list[Expression | None] = []
        axes: list[Expression | None] = []
        for subscript, extent in zip(variable.subscripts, own, strict=True):
            new, inner = self.rewrite(subscript) if subscript else (None, (extent,))
            subscripts.append(new)
            axes += inner
            if new and extent:
                self.required.append(make_call("<=", make_call("max", self._within(new, inner, 1)), extent))
        return replace(variable, subscripts=tuple(subscripts)), tuple(axes)

    def _chain(self, chain: Chain) -> tuple[Expression, Axes]:
        parts = [self.rewrite(operand) for operand in walk.children(chain)]
        operators = [operator for operator, _ in chain.rest]
        if "%*%" not in operators:
            rest = tuple(zip(operators, (new for new, _ in parts[1:]), strict=True))
            return replace(chain, first=parts[0][0], rest=rest), self.paired(parts, chain.span)
        left, axes = parts[0]
        for operator, (right, others) in zip(operators, parts[1:], strict=True):
            if operator != "%*%" or not axes or not others:
                axes = self.paired([(left, axes), (right, others)], chain.span)
            else:
                if axes[-1] or others[0]:
                    if not (axes[-1] and others[0]):
                        raise CannotPad(chain.span)
                    self.required.append(make_call("==", axes[-1], others[0]))
                    left, right = self._within(left, axes, 0), self._within(right, others, 0)
                axes = axes[:-1] + others[1:]
            left = Chain(left, ((operator, right),), chain.span)
        return left, axes

    def paired(self, parts: Sequence[tuple[Expression, Axes]], span: Span) -> Axes:
        """The axes of an operation that pairs off the cells of its operands."""
        axes = max((own for _, own in parts), key=lambda own: (any(own), len(own)), default=())
        for operand, own in parts if any(axes) else ():
            if not any(own):
                self.required += [make_call("==", make_call("length", operand), 1)] if own else []
            elif [bool(length) for length in own] != [bool(length) for length in axes]:
                raise CannotPad(span)
            else:
                self.required += [
                    make_call("==", a, b) for a, b in zip(own, axes, strict=True) if a and b and a is not b
                ]
        return axes

    def _function(self, call: Call) -> tuple[Expression, Axes]:
        name, read = call.name, set(self._read)
        parts = [self.rewrite(argument) for argument in call.arguments]
        if name in ("length", "dim"):
            self._read &= read
        new, function = replace(call, arguments=tuple(x for x, _ in parts)), self._library.functions.get(name)
        if name == "dsum" or (function and not any(function.ranks)):
            return new, self.paired(parts, call.span)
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
            return make_call("sum", self._within(make_call("*", x, parts[1][0]), self.paired(parts, call.span), 0)), ()
        if name in ("mean", "sd") and len(parts) == 1:
            self.required.append(make_call(">", self._length(x, axes), int(name == "sd")))
            return make_call(MEAN_WITHIN if name == "mean" else SD_WITHIN, x, *lengths), ()
        if name == "length" and len(parts) == 1:
            return self._length(x, axes), ()
        if name in _ORDERINGS and len(parts) == len(axes) == 1:
            return self._within(make_call(name, self._within(x, axes, math.inf)), axes, 1), axes
        raise CannotPad(call.span)

    @staticmethod
    def _within(x: Expression, axes: Axes, fill: float) -> Expression:
        """`x`, with `fill` beyond each data set's own lengths."""
        return make_call(WITHIN, x, fill, *(length or math.inf for length in axes)) if any(axes) else x

    @staticmethod
    def _length(x: Expression, axes: Axes) -> Expression:
        """Each data set's own number of cells in `x`, without reading any."""
        if all(axes):
            return functools.reduce(functools.partial(make_call, "*"), filter(None, axes))
        total: Expression = make_call("length", x)
        for length in filter(None, axes):
            total = make_call("*", make_call("/", total, make_call(LARGEST, length)), length)
        return total
