"""The grammar of NIMBLE, whose models are R code."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from jaxgibbs.errors import ModelSyntaxError, Source, Span
from jaxgibbs.language import nimble_calls
from jaxgibbs.language.forms import filled
from jaxgibbs.language.lexer import Token
from jaxgibbs.language.statements import StatementParser
from jaxgibbs.language.syntax import (
    Bounds,
    Call,
    Deterministic,
    Expression,
    Loop,
    Number,
    Program,
    Relation,
    Stochastic,
    UserNames,
    Variable,
)

_OPENING = re.compile(r"#[^\n]*|\b(nimbleCode)\s*\(\s*(?:code\s*=\s*)?")
_CONSTANTS = {"TRUE": 1.0, "FALSE": 0.0, "Inf": math.inf}
_IF = "It reads if (condition) { ... } else { ... }, and the condition follows from the data."


def code_blocks(text: str) -> list[re.Match[str]]:
    """The calls of `nimbleCode` outside comments."""
    return [match for match in _OPENING.finditer(text) if match[1]] if "nimbleCode" in text else []


class NimbleParser(StatementParser):
    """Reads the one `nimbleCode({...})` of an R script, or else a whole text of statements, with or without braces."""

    def __init__(self, source: Source, user: UserNames) -> None:
        blocks = code_blocks(source.text)
        if len(blocks) > 1:
            remedy = "Give the text of one model."
            raise ModelSyntaxError("this is a second nimbleCode()", Span(source, *blocks[1].span(1)), remedy)
        self._is_wrapped = bool(blocks)
        super().__init__(source, "nimble", user, blocks[0].end() if blocks else 0)

    def program(self) -> Program:
        if self._is_wrapped:
            model = self._block("Write nimbleCode({ ... }).")
            if self.token.kind != ")":  # the rest is R, and is not read
                raise self.unexpected("')' after the model", "Is there one '}' too many?")
        else:
            if self.token.text == "model" and self.peek().kind == "{":
                self.advance()
            items: list[Relation | Loop] = []
            self._semicolons()
            while self.token.kind != "end":
                items += self._statement()
                self._semicolons()
            model = tuple(items)
        return Program((), (), model, self.source, "nimble", departs=True, user=self.user)

    def _statement(self) -> tuple[Relation | Loop, ...]:
        if self.token.kind == "{":
            self.descend()
            body = self._block(_IF)
            self.depth -= 1
            return body
        return self._conditional() if self.token.text == "if" else super()._statement()

    def _body(self) -> tuple[Relation | Loop, ...]:
        return self._block(_IF) if self.token.kind == "{" else self._statement()

    def _conditional(self) -> tuple[Loop, ...]:
        """Each branch is a loop that runs once or not at all."""
        keyword = self.advance()
        opening = self.expect("(", "'('", _IF)
        test = {"test": self.expression()}
        self.close(opening, "')'")
        header = self.since(keyword)
        self.descend()
        branches = [Loop("if", filled("1:(test != 0)", test, header), self._body(), header)]
        if self._word("else"):
            branches.append(Loop("else", filled("1:(test == 0)", test, header), self._body(), header))
        self.depth -= 1
        return tuple(branches)

    def _linked(self, first: Token, link: str, target: Variable) -> tuple[Relation, ...]:
        """`log(s) ~ d` gives the distribution to a new node, `log_s`."""
        lifted = replace(target, name=f"{link}_{target.name}")
        relation = self._stochastic(first, lifted)
        return relation, Deterministic(target, link, lifted, relation.span)

    def _target(self, name: Token) -> Variable:
        """`x[]` takes its extent from the data or from the right-hand side."""
        target = self.variable(name)
        return target if any(target.subscripts or ()) else replace(target, subscripts=None)

    def _stochastic(self, first: Token, target: Variable) -> Stochastic:
        if self.token.text in ("T", "I") and self.peek().kind == "(":
            relation = self._truncated(first, target)
        else:
            relation = super()._stochastic(first, target)
        call, bounds = relation.distribution, relation.bounds
        if call.name == "dhalfflat" and call.name not in self.user.distributions:
            lower = {"a": bounds.lower} if bounds and bounds.lower else {}
            least = filled("max(a, 0)" if lower else "0", lower, call.span)
            call, bounds = replace(call, name="dflat"), Bounds("T", least, bounds.upper if bounds else None, call.span)
        return replace(relation, distribution=call, bounds=bounds)

    def _truncated(self, first: Token, target: Variable) -> Stochastic:
        remedy = "Truncation reads T(distribution(...), lower, upper), and either bound may be blank."
        keyword = self.advance()
        opening = self.advance()
        name = self.expect("name", "a distribution", remedy)
        if self.token.kind != "(":
            raise self.unexpected("the distribution's parameters", remedy)
        call, ends = self._law(name), list[Expression | None]()
        for nowhere in ("-Inf", "Inf"):
            self.expect(",", "','", remedy)
            end = None if self.token.kind in (",", ")") else self.expression()
            ends.append(None if end and end.span.text == nowhere else end)
        self.close(opening, "')'")
        return Stochastic(target, call, Bounds("T", ends[0], ends[1], self.since(keyword)), self.since(first), "nimble")

    def index(self) -> Expression:
        """R reads a range as JAGS does."""
        return self.expression()

    def call(self, name: Token) -> Call:
        names: list[str] = []

        def argument() -> Expression:
            is_named = self.token.kind == "name" and self.peek().kind == "="
            names.append(self.advance().text if is_named else "")
            if is_named:
                self.advance()
            return self.expression()

        arguments = tuple(item for item in self.bracketed(argument, blanks=False) if item is not None)
        return Call(name.text, arguments, self.since(name), tuple(names) if any(names) else ())

    def function(self, name: Token) -> Expression:
        return nimble_calls.function(self.call(name))

    def distribution(self, call: Call) -> Call:
        return nimble_calls.distribution(call)

    def word(self, name: Token) -> Expression:
        return Number(_CONSTANTS[name.text], self.span(name)) if name.text in _CONSTANTS else self.variable(name)

    def subscripted(self, first: Token, value: Expression) -> Expression:
        subscripts = self.bracketed(self.expression, blanks=True)
        span = self.since(first)
        return Call("[", (value, *(own or Call("", (), span) for own in subscripts)), span)
