"""Traversals of the syntax tree, in the order of the text, and copies of it with parts changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from jaxgibbs.language.syntax import Call, Chain, Expression, Loop, Program, Relation, Stochastic, Variable

Body = tuple[Relation | Loop, ...]
Loops = tuple[Loop, ...]
E = TypeVar("E", bound=Expression)
Change = Callable[[Expression], Expression]


def children(expression: Expression) -> tuple[Expression, ...]:
    """The operands, arguments or subscripts directly below an expression."""
    if isinstance(expression, Call):
        return expression.arguments
    if isinstance(expression, Chain):
        return (expression.first, *(operand for _, operand in expression.rest))
    if isinstance(expression, Variable) and expression.subscripts:
        return tuple(subscript for subscript in expression.subscripts if subscript is not None)
    return ()


def with_children(expression: E, change: Change) -> E:
    if isinstance(expression, Call):
        return replace(expression, arguments=tuple(map(change, expression.arguments)))
    if isinstance(expression, Chain):
        rest = tuple((symbol, change(operand)) for symbol, operand in expression.rest)
        return replace(expression, first=change(expression.first), rest=rest)
    if isinstance(expression, Variable) and expression.subscripts:
        return replace(expression, subscripts=tuple(own and change(own) for own in expression.subscripts))
    return expression


def variables(expression: Expression) -> Iterator[Variable]:
    """Every variable in an expression, those within subscripts included."""
    pending = [expression]
    while pending:
        node = pending.pop()
        if isinstance(node, Variable):
            yield node
        pending.extend(reversed(children(node)))


def relations(
    body: Iterable[Relation | Loop], loops: tuple[Loop, ...] = ()
) -> Iterator[tuple[Relation, tuple[Loop, ...]]]:
    """Every relation of a block with the loops around it, outermost first."""
    for statement in body:
        if isinstance(statement, Loop):
            yield from relations(statement.body, (*loops, statement))
        else:
            yield statement, loops


def rewritten(body: Body, change: Callable[[Relation, Loops], Iterable[Relation | Loop]], loops: Loops = ()) -> Body:
    """With each relation replaced by what `change` gives for it. Loops that become empty are removed."""
    items: list[Relation | Loop] = []
    for item in body:
        if not isinstance(item, Loop):
            items += change(item, loops)
        elif inner := rewritten(item.body, change, (*loops, item)):
            items.append(replace(item, body=inner))
    return tuple(items)


def stochastic_names(body: Iterable[Relation | Loop]) -> list[str]:
    """The variables that stand before a `~`."""
    return list(dict.fromkeys(own.target.name for own, _ in relations(body) if isinstance(own, Stochastic)))


def names(program: Program) -> set[str]:
    """Every name that a program uses as a variable or a counter."""
    found: list[Expression | None] = [*program.declarations]
    for relation, loops in relations(program.data + program.model):
        found += [relation.target, *(loop.values for loop in loops)]
        if isinstance(relation, Stochastic):
            found.append(relation.distribution)
            if relation.bounds:
                found += [relation.bounds.lower, relation.bounds.upper]
        else:
            found.append(relation.value)
    return {variable.name for expression in set(found) if expression for variable in variables(expression)}
