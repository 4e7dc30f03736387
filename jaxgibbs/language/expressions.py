"""The expression grammar, by precedence climbing, and the token cursor that the statement grammar shares."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from jaxgibbs import limits
from jaxgibbs.errors import ModelError, ModelSyntaxError, Source, Span
from jaxgibbs.language.lexer import Token, tokens
from jaxgibbs.language.ranges import Colon, ambiguous_range
from jaxgibbs.language.syntax import (
    NO_NAMES,
    AmbiguousRange,
    Call,
    Chain,
    Dialect,
    Expression,
    Number,
    UserNames,
    Variable,
)
from jaxgibbs.language.walk import children

_OR, _AND, _NOT, _COMPARE, _SUM, _PRODUCT, _SPECIAL, _RANGE, _SIGN, _POWER = range(1, 11)
_LEVELS = {
    "||": _OR,
    "&&": _AND,
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), _COMPARE),
    **dict.fromkeys(("+", "-"), _SUM),
    **dict.fromkeys(("*", "/"), _PRODUCT),
    **dict.fromkeys(("%*%", "%%", "%/%"), _SPECIAL),
    ":": _RANGE,
    **dict.fromkeys(("^", "**"), _POWER),
}
_CLOSER = {"(": ")", "[": "]"}

# Later passes recurse over the tree, so its height is bounded too. Horner's rule has two operators to a bracket.
_HEIGHT = 2 * limits.NESTING + 2

IF_NIMBLE = 'If this is a NIMBLE model, give dialect="nimble".'
NO_IF = "BUGS has no if statement. Write x <- ifelse(condition, a, b), or loop over the subscripts that apply."


class ExpressionParser:
    def __init__(
        self, source: Source, dialect: Dialect | None = None, user: UserNames = NO_NAMES, start: int = 0
    ) -> None:
        self.source, self.dialect, self.user = source, dialect, user
        self.ambiguous: list[AmbiguousRange] = []
        self._colons: list[Colon] = []  # those outside brackets in the subscript or loop range being read
        self._index_depth = -1  # the depth of that subscript or range
        self._tokens = tokens(source, start, dialect == "nimble")
        self._ahead: Token | None = None
        self.token = next(self._tokens)
        self.last = Token("end", "", 0, 0)
        self.depth = 0  # brackets, loops, signs and powers that are open
        self._waiting = 0  # operands that wait for the one being read

    def advance(self) -> Token:
        self.last, self.token, self._ahead = self.token, self._ahead or next(self._tokens), None
        return self.last

    def peek(self) -> Token:
        self._ahead = self._ahead or next(self._tokens)
        return self._ahead

    def accept(self, kind: str) -> bool:
        if self.token.kind != kind:
            return False
        self.advance()
        return True

    def expect(self, kind: str, wanted: str, remedy: str) -> Token:
        if self.token.kind != kind:
            raise self.unexpected(wanted, remedy)
        return self.advance()

    def span(self, first: Token, last: Token | None = None) -> Span:
        return Span(self.source, first.start, (last or first).stop)

    def since(self, first: Token) -> Span:
        return self.span(first, self.last)

    def error(self, problem: str, remedy: str, token: Token | None = None) -> ModelSyntaxError:
        return ModelSyntaxError(problem, self.span(token or self.token), remedy)

    def unexpected(self, wanted: str, remedy: str) -> ModelSyntaxError:
        found = "the end of the text" if self.token.kind == "end" else f"'{self.token.text[:40]}'"
        return self.error(f"expected {wanted} but found {found}", remedy)

    def descend(self) -> None:
        self.depth += 1
        if self.depth > limits.NESTING:
            raise _too_deep(self.span(self.last))

    def expression(self, lowest: int = _OR) -> Expression:
        """An expression whose operators outside brackets bind at least as tightly as `lowest`."""
        first = self.token
        self._waiting += 1
        if self._waiting > _HEIGHT + limits.NESTING:  # brackets wait too, but add no height
            raise _too_deep(self.span(first))
        left = self._operand(lowest)
        while (level := _LEVELS.get(self.token.kind, 0)) >= lowest:
            if level == _POWER:
                self.advance()
                exponent = self._nested(_SIGN)
                left = Call("^", (left, exponent), self.since(first))
            elif level in (_COMPARE, _RANGE):
                before, operator, after = self.last, self.advance().kind, self.token
                left = Call(operator, (left, self.expression(level + 1)), self.since(first))
                if level == _RANGE and self.depth == self._index_depth:
                    self._colons.append(Colon(left, before.stop, after.start))
                if _LEVELS.get(self.token.kind) == level:
                    remedy = "A range is from:to, in steps of 1." if level == _RANGE else "Write a < b && b < c."
                    raise self.error(f"'{self.token.text}' cannot follow '{operator}'", remedy)
            else:
                rest = []
                while _LEVELS.get(self.token.kind) == level:
                    rest.append((self.advance().kind, self.expression(level + 1)))
                left = Chain(left, tuple(rest), self.since(first))
        self._waiting -= 1
        if not self._waiting and self.last.stop - first.start > _HEIGHT:
            _check_height(left)
        return left

    def index(self) -> Expression:
        """A subscript or the values of a loop. WinBUGS has ranges only there, and its `:` binds last."""
        outer = self._colons, self._index_depth
        self._colons, self._index_depth = [], self.depth
        value = self.expression()
        colons, (self._colons, self._index_depth) = self._colons, outer
        if len(colons) != 1 or not (both := ambiguous_range(value, colons[0])):
            return value
        self.ambiguous.append(both)
        return {None: both, "jags": value, "winbugs": both.winbugs}[self.dialect]

    def variable(self, name: Token) -> Variable:
        """The variable whose name has just been read."""
        subscripts = self.bracketed(self.index, blanks=True) if self.token.kind == "[" else None
        if self.token.kind == "[":
            raise self.error("unexpected second '['", f"Put all subscripts in one pair: {name.text[:40]}[i, j].")
        return Variable(name.text, subscripts, self.since(name))

    def call(self, name: Token) -> Call:
        """The call whose name has just been read."""
        arguments = tuple(item for item in self.bracketed(self.expression, blanks=False) if item is not None)
        return Call(name.text, arguments, self.since(name))

    def function(self, name: Token) -> Expression:
        """The value of the built-in function whose name has just been read."""
        return self.call(name)

    def in_library(self, call: Call) -> Call:
        """The call of a function by the name that it has in the library."""
        if law := self.user.orphans.get(call.name):
            problem = f"{call.name} belongs to the built-in {law}, which you have replaced"
            raise ModelError(problem, call.span, f"Give your distribution a log_cdf, or pass {call.name} in functions.")
        return replace(call, name=self.user.functions.get(call.name, call.name))

    def word(self, name: Token) -> Expression:
        """The value of a name that has just been read, and is no function."""
        if name.text in ("TRUE", "FALSE") and self.token.kind != "[":
            raise self.error(f"BUGS has no {name.text}", "Write 1 for TRUE and 0 for FALSE.", name)
        return self.variable(name)

    def subscripted(self, first: Token, value: Expression) -> Expression:
        """A value that is no variable, with the subscripts at the cursor."""
        raise self.error("only a name takes subscripts", "Give the value a name with <-, and subscript that.")

    def bracketed(self, item: Callable[[], Expression], *, blanks: bool) -> tuple[Expression | None, ...]:
        """The items between the bracket at the cursor and its partner. Empty brackets hold one blank."""
        opening = self.advance()
        closer = _CLOSER[opening.kind]
        self.descend()
        items: list[Expression | None] = []
        while not items or self.accept(","):
            may_be_blank = blanks or (not items and self.token.kind == closer)
            items.append(None if may_be_blank and self.token.kind in (",", closer) else item())
        self.close(opening, f"',' or '{closer}'")
        self.depth -= 1
        return tuple(items)

    def close(self, opening: Token, wanted: str) -> None:
        closer = _CLOSER[opening.kind]
        if self.accept(closer):
            return
        if self.token.kind == "<-":
            remedy = "To compare with a negative number, leave a space: a < -1."
        elif self.token.kind == "=":
            remedy = "Arguments go by position, without names. To compare two values, write ==. " + IF_NIMBLE
        else:
            remedy = f"The '{opening.kind}' on line {self.span(opening).line} is still open: "
            remedy += f"close it with '{closer}', or add the comma or operator that is missing."
        raise self.unexpected(wanted, remedy)

    def _nested(self, lowest: int) -> Expression:
        self.descend()
        inner = self.expression(lowest)
        self.depth -= 1
        return inner

    def _operand(self, lowest: int) -> Expression:
        first = self.token
        if first.kind not in ("number", "name", "(", "-", "+", "!"):
            after = f" after '{self.last.text}'"
            raise self.unexpected("a value" + after, "A value is a number, a variable or a function call.")
        self.advance()
        if first.kind == "+":
            return self._nested(_SIGN)
        if first.kind in ("-", "!"):
            # As in R, `!a == b` denies the comparison.
            operand = self._nested(_SIGN if first.kind == "-" else max(_NOT, min(lowest, _SIGN)))
            return Call("neg" if first.kind == "-" else "!", (operand,), self.since(first))
        value: Expression
        if first.kind == "number":
            value = Number(float(first.text), self.span(first))
            if math.isinf(value.value):
                raise self.error(f"{first.text[:40]} is too large", "The largest number is about 1.8E308.", first)
        elif first.kind == "(":
            value = self._nested(_OR)
            self.close(first, "')'")
        elif self.token.kind == "(":
            if first.text == "if":
                raise self.error("unexpected 'if'", NO_IF, first)
            is_built_in = first.text not in self.user.functions and first.text not in self.user.orphans
            value = self.function(first) if is_built_in else self.in_library(self.call(first))
        else:
            value = self.word(first)
        return self.subscripted(first, value) if self.token.kind == "[" else value


def _check_height(expression: Expression) -> None:
    layer = [expression]
    for _ in range(_HEIGHT):
        layer = [child for node in layer for child in children(node)]
        if not layer:
            return
    raise _too_deep(layer[0].span)


def _too_deep(span: Span) -> ModelSyntaxError:
    return ModelSyntaxError(
        f"brackets, operators and loops are nested beyond the limit of {limits.NESTING} levels",
        span,
        "Give the inner parts names of their own with <-.",
    )
