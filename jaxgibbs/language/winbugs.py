"""The calls of WinBUGS and OpenBUGS that JAGS lacks or reads otherwise."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jaxgibbs.errors import ModelSyntaxError
from jaxgibbs.language import walk
from jaxgibbs.language.forms import filled
from jaxgibbs.language.syntax import Call, Expression, Loop, Relation, Stochastic, Variable

# By name and number of arguments, which are a, b, c, d and e.
_DIFFERENT = {
    ("trunc", 1): "floor(a)",
    ("gammap", 2): "pgamma(b, a, 1)",
    ("dhyper", 4): "dhyper(a, c - a, b, d)",  # the first group, the number drawn, and both groups together
    **{(f"{kind}.hyper", 5): f"{kind}.hyper(a, b, d - b, c, e)" for kind in ("cdf", "pdf", "dev")},
}
NODE_FUNCTIONS = {"cumulative": "cdf", "density": "pdf", "deviance": "dev"}


def in_jags_terms(call: Call) -> Call:
    """The call itself if it means the same in both dialects."""
    formula = _DIFFERENT.get((call.name, len(call.arguments)))
    restated = filled(formula, dict(zip("abcde", call.arguments, strict=False)), call.span) if formula else call
    assert isinstance(restated, Call)
    return restated


def of_node(call: Call, model: Sequence[Relation | Loop]) -> Call:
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
            name = f"{NODE_FUNCTIONS[call.name]}.{law.name.removeprefix('d')}"
            return Call(name, (value, *(_at(own, places) for own in law.arguments)), call.span)
    problem = f"{call.name}() needs a node of one untruncated ~ relation, whose subscripts are its loop counters"
    remedy = f"Write the distribution out, as in {NODE_FUNCTIONS[call.name]}.norm(x, mu, tau)."
    raise ModelSyntaxError(problem, call.span, remedy)


def _at(expression: Expression, places: Mapping[str, Expression]) -> Expression:
    if isinstance(expression, Variable) and not expression.subscripts and expression.name in places:
        return replace(places[expression.name], span=expression.span)
    return walk.with_children(expression, lambda child: _at(child, places))
