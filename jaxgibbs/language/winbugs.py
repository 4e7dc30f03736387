"""What WinBUGS and OpenBUGS write or mean otherwise than JAGS."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jaxgibbs.errors import ModelSyntaxError, Source
from jaxgibbs.language import walk
from jaxgibbs.language.forms import filled
from jaxgibbs.language.lexer import Token
from jaxgibbs.language.statements import StatementParser
from jaxgibbs.language.syntax import (
    YOURS,
    Bounds,
    Call,
    Expression,
    Loop,
    Program,
    Relation,
    Stochastic,
    UserNames,
    Variable,
)

# By name and number of arguments, which are a, b, c, d and e.
_DIFFERENT = {
    ("trunc", 1): "floor(a)",
    ("gammap", 2): "pgamma(b, a, 1)",
    ("dhyper", 4): "dhyper(a, c - a, b, d)",  # the first group, the number drawn, and both groups together
    **{(f"{kind}.hyper", 5): f"{kind}.hyper(a, b, d - b, c, e)" for kind in ("cdf", "pdf", "dev")},
}
_NODE_FUNCTIONS = {"cumulative": "cdf", "density": "pdf", "deviance": "dev"}


def _in_jags_terms(call: Call) -> Call:
    """The call itself if it means the same in both dialects."""
    formula = _DIFFERENT.get((call.name, len(call.arguments)))
    restated = filled(formula, dict(zip("abcde", call.arguments, strict=False)), call.span) if formula else call
    assert isinstance(restated, Call)
    return restated


def _of_node(call: Call, model: Sequence[Relation | Loop]) -> Call:
    """`cumulative(y[i], x)` and its like, with the distribution of the node written out: `cdf.norm(x, mu[i], tau)`."""
    node, value = call.arguments
    found = [
        (relation, {loop.counter for loop in loops})
        for relation, loops in walk.relations(model)
        if isinstance(relation, Stochastic) and isinstance(node, Variable) and relation.target.name == node.name
    ]
    if len(found) == 1 and isinstance(node, Variable):
        relation, counters = found[0]
        left, right = relation.target.subscripts or (), node.subscripts or ()
        places = {a.name: b for a, b in zip(left, right, strict=False) if isinstance(a, Variable) and b}
        plain = not any(walk.children(own) for own in left if own)
        truncated = relation.bounds and relation.bounds.kind == "T"
        if plain and places.keys() == counters and len(counters) == len(left) == len(right) and not truncated:
            law = relation.distribution
            name = f"{_NODE_FUNCTIONS[call.name]}.{law.name.removeprefix(YOURS).removeprefix('d')}"
            return Call(name, (value, *(_at(own, places) for own in law.arguments)), call.span)
    problem = f"{call.name}() needs a node of one untruncated ~ relation, whose subscripts are its loop counters"
    remedy = f"Write the distribution out, as in {_NODE_FUNCTIONS[call.name]}.norm(x, mu, tau)."
    raise ModelSyntaxError(problem, call.span, remedy)


def _at(expression: Expression, places: Mapping[str, Expression]) -> Expression:
    if isinstance(expression, Variable) and not expression.subscripts and expression.name in places:
        return replace(places[expression.name], span=expression.span)
    return walk.with_children(expression, lambda child: _at(child, places))


class WinbugsParser(StatementParser):
    """Functions of a node's distribution need the whole `model`, so a text that has them is read a second time."""

    def __init__(self, source: Source, user: UserNames, model: walk.Body | None = None) -> None:
        super().__init__(source, "winbugs", user)
        self._model, self._needs_model, self._departs = model, False, False
        self._in_bounds: set[str] = set()  # the names that some I(,) reads

    def program(self) -> Program:
        program = super().program()
        if self._needs_model:
            return WinbugsParser(self.source, self.user, program.model).program()
        defined = {relation.target.name for relation, _ in walk.relations(program.model)}
        return replace(program, departs=self._departs or not defined.isdisjoint(self._in_bounds))

    def function(self, name: Token) -> Expression:
        call = super().function(name)
        assert isinstance(call, Call)
        if call.name not in _NODE_FUNCTIONS or len(call.arguments) != 2:
            return self._restated(call)
        self._needs_model = self._model is None
        return call if self._model is None else self.in_library(_of_node(call, self._model))

    def _restated(self, call: Call) -> Call:
        restated = _in_jags_terms(call)
        self._departs |= restated is not call
        return restated

    def distribution(self, call: Call) -> Call:
        return self._restated(call)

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
