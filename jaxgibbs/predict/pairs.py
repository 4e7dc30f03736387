"""Writes a table of comparisons between cases into the sums that read it.

After `below[i, k] <- step(x[i] - x[k])`, the rank `sum(below[i, ])` is `sum(step(x[i] - x[1:N]))`. Only that form can
compare a new case with the fitted ones, since the table has one set of cases on both of its axes.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from jaxgibbs.graph.nodes import ordered
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Call, Deterministic, Expression, Program, Relation, Variable
from jaxgibbs.predict.rewriting import (
    Body,
    Loops,
    is_range,
    measures,
    names_in,
    rewritten,
    with_children,
    with_right_side,
)


def with_pairs_inlined(program: Program) -> Program:
    return replace(program, data=_inlined(program.data), model=_inlined(program.model))


def _counters(variable: Variable) -> list[str]:
    return [own.name for own in variable.subscripts or () if isinstance(own, Variable) and own.subscripts is None]


def _compares_pairs(relation: Deterministic, loops: Loops) -> bool:
    """Whether it is a scalar function of two cases, one for each of its two loops, that reads one variable of both."""
    pair = _counters(relation.target)
    lengths = {len(set(pair)), len(loops), len(relation.target.subscripts or ())}
    if relation.link or lengths != {2} or set(pair) != {loop.counter for loop in loops}:
        return False
    parts = ordered([relation.value], walk.children)
    reads = [part for part in parts if isinstance(part, Variable) and part.subscripts]
    first, second = ({own.name for own in reads if counter in _counters(own)} for counter in pair)
    scalar = not any(map(is_range, parts)) and all(None not in (own.subscripts or ()) for own in reads)
    apart = names_in(loop.values for loop in loops).isdisjoint(pair) and all(
        len({*_counters(own)} & {*pair}) < 2 for own in reads
    )
    return scalar and apart and bool(first & second)


def _inlined(body: Body) -> Body:
    relations = list(walk.relations(body))
    definitions = Counter(relation.target.name for relation, _ in relations)
    tables = {
        relation.target.name: (relation, loops)
        for relation, loops in relations
        if isinstance(relation, Deterministic)
        and definitions[relation.target.name] == 1
        and _compares_pairs(relation, loops)
    }

    def change(part: Expression) -> Expression:
        line = part.arguments[0] if isinstance(part, Call) and len(part.arguments) == 1 and not measures(part) else None
        if not isinstance(line, Variable) or line.name not in tables or not line.subscripts:
            return with_children(part, change)
        if sum(own is None or is_range(own) for own in line.subscripts) != 1:
            return part
        relation, loops = tables[line.name]
        whole = {loop.counter: loop.values for loop in loops}
        values = {k: own or whole[k] for k, own in zip(_counters(relation.target), line.subscripts, strict=True)}
        return with_children(part, lambda _: _substituted(relation.value, values))

    def changed(relation: Relation, _: Loops) -> list[Relation]:
        return [with_right_side(relation, change)]

    return rewritten(body, changed) if tables else body


def _substituted(expression: Expression, values: dict[str, Expression]) -> Expression:
    if isinstance(expression, Variable) and expression.subscripts is None:
        return values.get(expression.name, expression)
    return with_children(expression, lambda child: _substituted(child, values))
