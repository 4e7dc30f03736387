"""BUGS text to a syntax tree: blocks, loops and relations."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import get_args

from jaxgibbs import limits
from jaxgibbs.errors import ModelError, ModelSyntaxError, Source
from jaxgibbs.language import walk, winbugs
from jaxgibbs.language.expressions import NO_IF, ExpressionParser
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
    Variable,
)
from jaxgibbs.language.unsupported import ODE

_LAYOUT = "A file holds an optional var list, an optional data { ... } block, and then model { ... }."
_RELATION = "A relation reads x ~ distribution(...) or x <- value."
_LOOP = "A loop reads for (i in 1:N) { ... }, with the braces."
_SQUARE_BOUNDS = re.compile(r"T ?\[[^\[\]\n#]{1,80}\]\s*[;}A-Za-z]")  # no arrow follows, so T is no variable
_FILE_NAME = re.compile(r"[^{}~<\n]{1,300}\.(bugs?|jags?|txt|model|r)", re.IGNORECASE)


def parse(text: str, name: str | None = None, dialect: Dialect | None = None) -> Program:
    """The syntax tree of a model. `name` is what messages call the text, such as its file's name."""
    if not isinstance(text, str):
        raise ModelSyntaxError(
            f"a model is text, not {type(text).__name__}", remedy="To read a file, call Model.from_file(path)."
        )
    if dialect is not None and (not isinstance(dialect, str) or dialect not in get_args(Dialect)):
        known = " or ".join(f'"{known}"' for known in get_args(Dialect))
        raise ModelError(f"dialect cannot be {dialect!r}", remedy=f"Give {known}, or leave it out.")
    if len(text) > limits.MODEL_BYTES:
        raise ModelSyntaxError(
            f"{name or 'the model'} is longer than the limit of {limits.MODEL_BYTES // 2**20} MiB",
            remedy="Write repeated relations as loops, and move numbers into the data.",
        )
    if name is None and _FILE_NAME.fullmatch(text):
        raise ModelSyntaxError(f"'{text}' is a file's name, not a model", remedy="Call Model.from_file(path).")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    source = Source(text, name)
    return _WinbugsParser(source).program() if dialect == "winbugs" else _Parser(source, dialect).program()


class _Parser(ExpressionParser):
    """Words such as `data`, `T` and `for` are keywords only where the next token says so."""

    def __init__(self, source: Source, dialect: Dialect | None) -> None:
        super().__init__(source, dialect)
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
        return Program(tuple(declarations), data, model, self.source, self.dialect, tuple(self.ambiguous))

    def function(self, name: Token) -> Expression:
        call = self.call(name)
        return replace(call, name="rank.of") if call.name == "rank" and len(call.arguments) == 2 else call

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
            body.append(self._loop() if self.token.text == "for" else self._relation())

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
        body = self._block(_LOOP)
        self.depth -= 1
        self._closed_loops.append((keyword, self.last))
        return Loop(counter.text, values, body, header)

    def _relation(self) -> Relation:
        first = self.expect("name", "a relation, a loop or '}'", self._statement_remedy())
        if first.text in ("if", "else", "while") and self.token.kind in ("(", "{"):
            raise self.error(f"unexpected '{first.text}'", _LOOP if first.text == "while" else NO_IF, first)
        link = None
        if self.token.kind == "(":
            link = first.text
            self.advance()
            if link in ("T", "I", "C"):
                remedy = "T(lower, upper) comes once, straight after a distribution. For a value, use min and max."
                raise self.error(f"unexpected '{link}('", remedy, first)
            remedy = "A link function holds one variable, as in logit(p[i]) <- value."
            target = self.variable(self.expect("name", "a variable", remedy))
            if link == "D" and self.token.kind == ",":
                raise self.error("the differential equation D(,) is not supported", ODE, first)
            self.expect(")", "')'", remedy)
        else:
            target = self.variable(first)
        if self._arrow():
            value = self.expression()
            return Deterministic(target, link, value, self.since(first))
        if self.token.kind != "~":
            remedy = "Write the arrow <- without a space." if self.token.kind == "<" else _RELATION
            raise self.unexpected(f"'~' or '<-' after '{self.since(first).text[:40]}'", remedy)
        if link:
            remedy = f"Give it a name of its own: z ~ distribution(...) and {self.since(first).text[:40]} <- z."
            raise self.error(f"the link function {link[:40]} cannot stand before '~'", remedy, first)
        self.advance()
        return self._stochastic(first, target)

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
        distribution = self.call(name)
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


class _WinbugsParser(_Parser):
    """Functions of a node's distribution need the whole `model`, so a text that has them is read a second time."""

    def __init__(self, source: Source, model: walk.Body | None = None) -> None:
        super().__init__(source, "winbugs")
        self._model, self._needs_model, self._departs = model, False, False
        self._in_bounds: set[str] = set()  # the names that some I(,) reads

    def program(self) -> Program:
        program = super().program()
        if self._needs_model:
            return _WinbugsParser(self.source, program.model).program()
        defined = {relation.target.name for relation, _ in walk.relations(program.model)}
        return replace(program, departs=self._departs or not defined.isdisjoint(self._in_bounds))

    def function(self, name: Token) -> Expression:
        call = super().function(name)
        assert isinstance(call, Call)
        if call.name not in winbugs.NODE_FUNCTIONS or len(call.arguments) != 2:
            return self._restated(call)
        self._needs_model = self._model is None
        return call if self._model is None else winbugs.of_node(call, self._model)

    def _restated(self, call: Call) -> Call:
        restated = winbugs.in_jags_terms(call)
        self._departs |= restated is not call
        return restated

    def _stochastic(self, first: Token, target: Variable) -> Stochastic:
        relation = super()._stochastic(first, target)
        return replace(relation, distribution=self._restated(relation.distribution))

    def _bounds(self) -> Bounds:
        bounds = super()._bounds()
        if bounds.kind != "I":
            return bounds
        self._in_bounds.update(x.name for end in (bounds.lower, bounds.upper) if end for x in walk.variables(end))
        return replace(bounds, kind="C")

    def _arrow(self) -> bool:
        """WinBUGS lets a space into the arrow."""
        if self.token.kind == "<" and self.peek().kind == "-":
            return self.accept("<") and self.accept("-")
        return super()._arrow()

    def _finish(self, closing: Token) -> None:
        """WinBUGS stops reading at the model's brace. Only spare braces are let through, as they lose nothing."""
        while self.accept("}"):
            pass
        super()._finish(closing)
