"""The two readings of a range with arithmetic beside it: `1 : n + k` is `(1:n) + k` or `1:(n + k)`."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from jaxgibbs.language.syntax import AmbiguousRange, Call, Chain, Expression
from jaxgibbs.language.walk import children

SAY_WHICH = 'Add the brackets that you mean, or give dialect="jags" or "winbugs" (in the command, --dialect).'


class Colon(NamedTuple):
    """A range as JAGS reads it, and where the text before its `:` stops and the text after it starts."""

    call: Call
    before: int
    after: int


def ambiguous_range(expression: Expression, colon: Colon) -> AmbiguousRange | None:
    """Both readings of an expression with one `:` outside brackets, if only arithmetic surrounds that range."""
    if not isinstance(expression, Chain) or not (ends := _split(expression, colon)):
        return None
    winbugs = Call(":", ends, expression.span)
    return AmbiguousRange(expression.first, expression.rest, expression.span, colon.call.span, winbugs)


def _split(expression: Expression, colon: Colon) -> tuple[Expression, ...] | None:
    """All that stands before the colon, and all that stands after it."""
    if expression is colon.call:
        return colon.call.arguments
    if not isinstance(expression, Chain) or expression.rest[0][0] in ("&&", "||"):
        return None
    operands, rest, span = children(expression), expression.rest, expression.span
    at = next(k for k, operand in enumerate(operands) if operand.span.stop > colon.before)
    if not (ends := _split(operands[at], colon)):
        return None
    first, last = ends
    if at > 0:
        first = Chain(operands[0], (*rest[: at - 1], (rest[at - 1][0], first)), replace(span, stop=colon.before))
    if rest[at:]:
        last = Chain(last, rest[at:], replace(span, start=colon.after))
    return first, last


def both_readings(both: AmbiguousRange) -> tuple[str, str]:
    """The text with the brackets that JAGS implies, and with those that WinBUGS implies."""
    whole, inner, text = both.span, both.inner, both.span.source.text
    jags = f"{text[whole.start : inner.start]}({inner.text}){text[inner.stop : whole.stop]}"
    ends = (f"({end.span.text})" if isinstance(end, Chain) else end.span.text for end in both.winbugs.arguments)
    return jags, ":".join(ends)
