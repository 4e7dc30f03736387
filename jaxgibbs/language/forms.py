"""Restates a call of another dialect in JAGS's terms, by filling its arguments into a formula."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from jaxgibbs.errors import Source, Span
from jaxgibbs.language import walk
from jaxgibbs.language.expressions import ExpressionParser
from jaxgibbs.language.syntax import Expression, Variable


@functools.cache
def _parsed(formula: str) -> Expression:
    return ExpressionParser(Source(formula, None)).expression()


def blanks(formula: str) -> set[str]:
    """The names that a formula needs values for."""
    return {variable.name for variable in walk.variables(_parsed(formula))}


def filled(formula: str, arguments: Mapping[str, Expression], span: Span) -> Expression:
    """The formula of these arguments. Messages point at an argument for a part that reads no other, else at `span`."""

    def fill(part: Expression) -> Expression:
        if isinstance(part, Variable):
            return arguments[part.name]
        read = {variable.name for variable in walk.variables(part)}
        return replace(walk.with_children(part, fill), span=arguments[read.pop()].span if len(read) == 1 else span)

    return replace(fill(_parsed(formula)), span=span)
