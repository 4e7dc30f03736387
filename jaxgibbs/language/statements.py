"""The statement grammar of JAGS, on which those of the other dialects build: blocks, loops and relations."""

from __future__ import annotations

import re
from dataclasses import replace

from jaxgibbs.errors import ModelSyntaxError, Source
from jaxgibbs.language.expressions import IF_NIMBLE, NO_IF, ExpressionParser
from jaxgibbs.language.lexer import Token
from jaxgibbs.language.syntax import (
    Bounds,
    Call,
    Deterministic,
    Dialect,
    Expression,
    Loop,
    Program,
    Relation,
    Stochastic,
    UserNames,
    Variable,
)
from jaxgibbs.language.unsupported import ODE

_LAYOUT = "A file holds an optional var list, an optional data { ... } block, and then model { ... }."
_RELATION = "A relation reads x ~ distribution(...) or x <- value."
_LOOP = "A loop reads for (i in 1:N) { ... }, with the braces."
# By name and number of arguments. They have no other meaning, so JAGS's dialect takes them too.
_WINBUGS_FUNCTIONS = {("rank", 2): "rank.of", ("inprod2", 2): "inprod"}
_SQUARE_BOUNDS = re.compile(r"T ?\[[^\[\]\n#]{1,80}\]\s*[;}A-Za-z]")  # no arrow follows, so T is no variable


class StatementParser(ExpressionParser):
    """Words such as `data`, `T` and `for` are keywords only where the next token says so."""

    def __init__(self, source: Source, dialect: Dialect | None, user: UserNames, start: int = 0) -> None:
        super().__init__(source, dialect, user, start)
        self._closed_loops: list[tuple[Token, Token]] = []

    def program(self) -> Program:
        declarations: list[Variable] = []
        while self._word("var"):
            declarations.append(self._declaration())
            while self.accept(","):
                declarations.append(self._declaration())
            self._semicolons()
        data = self._block(_LAYOUT) if self._word("data") else ()
        self._semicolons()
        # WinBUGS also writes `model;` and `model name;`, or only the braces.
        if self._word("model"):
            if self.token.kind == "name" and self.peek().kind in (";", "{"):
                self.advance()
            self._semicolons()
        elif self.token.kind != "{":
            raise self.unexpected("'model'", _LAYOUT)
        model = self._block("Put the relations between the braces of model { ... }.")
        self._finish(self.last)
        return Program(
            tuple(declarations), data, model, self.source, self.dialect, tuple(self.ambiguous), user=self.user
        )

    def function(self, name: Token) -> Expression:
        call = self.call(name)
        return replace(call, name=_WINBUGS_FUNCTIONS.get((call.name, len(call.arguments)), call.name))

    def distribution(self, call: Call) -> Call:
        """A built-in distribution in JAGS's terms."""
        return call

    def _law(self, name: Token) -> Call:
        """The distribution whose name has just been read."""
        call, own = self.call(name), self.user.distributions.get(name.text)
        return replace(call, name=own) if own else self.distribution(call)

    def _finish(self, closing: Token) -> None:
        self._semicolons()
        if self.token.kind != "end":
            remedy = f"The model ends with the '}}' on line {self.span(closing).line}: is there one '}}' too many?"
            remedies = {"list": "Put data and initial values in files of their own.", "data": _LAYOUT, "model": _LAYOUT}
            raise self.unexpected("nothing after the model", remedies.get(self.token.text, remedy))

    def _word(self, word: str) -> bool:
        return self.token.text == word and self.accept("name")

    def _semicolons(self) -> None:
        while self.accept(";"):
            pass

    def _declaration(self) -> Variable:
        remedy = "Declarations read var a, b[N], c[N, 2];"
        if self.token.text in ("data", "model") and self.peek().kind == "{":
            raise self.unexpected("a variable to declare", remedy)
        variable = self.variable(self.expect("name", "a variable to declare", remedy))
        if None in (variable.subscripts or ()):
            raise ModelSyntaxError(f"the declaration of {variable.name} has a blank extent", variable.span, remedy)
        return variable

    def _block(self, remedy: str) -> tuple[Relation | Loop, ...]:
        opening = self.expect("{", "'{'", remedy)
        body: list[Relation | Loop] = []
        while True:
            self._semicolons()
            if self.accept("}"):
                return tuple(body)
            if self.token.kind == "end" or (self.token.text == "model" and self.peek().kind == "{"):
                raise self.error("this '{' is never closed", self._where_to_close(), opening)
            body += self._statement()

    def _statement(self) -> tuple[Relation | Loop, ...]:
        return (self._loop(),) if self.token.text == "for" else self._relation()

    def _body(self) -> tuple[Relation | Loop, ...]:
        return self._block(_LOOP)

    def _target(self, name: Token) -> Variable:
        return self.variable(name)

    def _where_to_close(self) -> str:
        """A loop that lacks its brace takes the next one, which the indentation gives away."""
        text = self.source.text

        def indent(token: Token) -> int:
            before = text[text.rfind("\n", 0, token.start) + 1 : token.start]
            return len(before) - len(before.lstrip())

        for keyword, closing in self._closed_loops[:500]:
            if indent(closing) < indent(keyword):
                return f"Add the missing '}}', probably to the loop that starts on line {self.span(keyword).line}."
        return "Add the missing '}'."

    def _loop(self) -> Loop:
        keyword = self.advance()
        opening = self.expect("(", "'('", _LOOP)
        counter = self.expect("name", "the name of a counter", _LOOP)
        if not self._word("in"):
            raise self.unexpected("'in'", _LOOP)
        values = self.index()
        self.close(opening, "')'")
        header = self.since(keyword)
        self.descend()
        body = self._body()
        self.depth -= 1
        self._closed_loops.append((keyword, self.last))
        return Loop(counter.text, values, body, header)

    def _relation(self) -> tuple[Relation, ...]:
        first = self.expect("name", "a relation, a loop or '}'", self._statement_remedy())
        if first.text in ("if", "else", "while") and self.token.kind in ("(", "{"):
            raise self.error(
                f"unexpected '{first.text}'", _LOOP if first.text == "while" else f"{NO_IF} {IF_NIMBLE}", first
            )
        link = None
        if self.token.kind == "(":
            link = first.text
            self.advance()
            if link in ("T", "I", "C"):
                remedy = "T(lower, upper) comes once, straight after a distribution. For a value, use min and max."
                raise self.error(f"unexpected '{link}('", remedy, first)
            remedy = "A link function holds one variable, as in logit(p[i]) <- value."
            target = self._target(self.expect("name", "a variable", remedy))
            if link == "D" and self.token.kind == ",":
                raise self.error("the differential equation D(,) is not supported", ODE, first)
            self.expect(")", "')'", remedy)
            if link in self.user.functions:
                problem = f"your {link} cannot be a link, as its inverse is not known"
                raise self.error(problem, "Apply the inverse on the right-hand side.", first)
        else:
            target = self._target(first)
        if self._arrow():
            value = self.expression()
            return (Deterministic(target, link, value, self.since(first)),)
        if self.token.kind != "~":
            remedy = "Write the arrow <- without a space." if self.token.kind == "<" else _RELATION
            raise self.unexpected(f"'~' or '<-' after '{self.since(first).text[:40]}'", remedy)
        self.advance()
        return self._linked(first, link, target) if link else (self._stochastic(first, target),)

    def _linked(self, first: Token, link: str, target: Variable) -> tuple[Relation, ...]:
        """The rest of a relation that has a link function before its `~`."""
        remedy = f"Give it a name of its own: z ~ distribution(...) and {link[:40]}({target.span.text[:40]}) <- z."
        raise self.error(f"the link function {link[:40]} cannot stand before '~'", remedy, first)

    def _arrow(self) -> bool:
        return self.accept("<-") or self.accept("=")

    def _statement_remedy(self) -> str:
        if self.token.kind in (")", "]"):
            return f"This '{self.token.kind}' closes nothing. Remove it, or add its partner."
        if self.token.kind == ",":
            return "Relations are not separated by commas, and decimals take a point."
        return _RELATION

    def _stochastic(self, first: Token, target: Variable) -> Stochastic:
        remedy = "After ~ comes a distribution with its parameters, such as dnorm(0, 1). For a value, write <-."
        name = self.expect("name", "a distribution", remedy)
        if self.token.kind != "(":
            raise self.error(f"expected a distribution with parameters but found '{name.text[:40]}'", remedy, name)
        if name.text == "T":
            raise self.error("T(,) stands before its distribution", f"Write dnorm(0, 1) T(0,). {IF_NIMBLE}", name)
        distribution = self._law(name)
        last = self.last
        # R2jags models are R functions, which need `%_%` or `;` before the bounds.
        joined = self.accept("%_%")
        self._semicolons()
        bounds = None
        if self.token.text in ("T", "I", "C") and self.peek().kind == "(":
            bounds, last = self._bounds(), self.last
        elif joined:
            raise self.unexpected("T(lower, upper) after '%_%'", "Remove the %_%.")
        elif _SQUARE_BOUNDS.match(self.source.text, self.token.start):
            raise self.error("unexpected 'T['", "Bounds take round brackets: T(lower, upper).")
        elif self.token.kind in ("+", "-", "*", "/", "^"):
            remedy = "A distribution takes no arithmetic. Give the draw a name, and compute with that after <-."
            raise self.error(f"unexpected '{self.token.text}' after a distribution", remedy)
        return Stochastic(target, distribution, bounds, self.span(first, last), self.dialect)

    def _bounds(self) -> Bounds:
        kind = self.advance()
        items = self.bracketed(self.expression, blanks=True)
        if len(items) != 2:
            raise ModelSyntaxError(
                f"{kind.text}(,) takes a lower and an upper bound, not {len(items)}",
                self.since(kind),
                f"Either may be blank, as in {kind.text}(0, ).",
            )
        return Bounds(kind.text, items[0], items[1], self.since(kind))
