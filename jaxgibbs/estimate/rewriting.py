"""Rewrites a model's syntax for prediction: prunes it, and keeps summaries of the data at their fitted values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from jaxgibbs.graph.nodes import ordered
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import (
    Call,
    Chain,
    Deterministic,
    Expression,
    Loop,
    Number,
    Relation,
    Variable,
)

Body = tuple[Relation | Loop, ...]

FITTED = " as fitted"  # the suffix of a variable's copy that has the fitted data
_SUMMARIES = ("mean", "sd", "sum", "min", "max")


def rewritten(
    body: Body, change: Callable[[Relation, tuple[Loop, ...]], Relation | None], loops: tuple[Loop, ...] = ()
) -> Body:
    """Each relation changed or, for None, removed. Loops that become empty go too."""
    items: list[Relation | Loop | None] = []
    for item in body:
        if isinstance(item, Loop):
            inner = rewritten(item.body, change, (*loops, item))
            items.append(replace(item, body=inner) if inner else None)
        else:
            items.append(change(item, loops))
    return tuple(item for item in items if item)


def only(body: Body, names: Collection[str]) -> Body:
    return rewritten(body, lambda relation, _: relation if relation.target.name in names else None)


def expressions(relation: Relation, loops: tuple[Loop, ...]) -> list[Expression]:
    """All that a relation reads."""
    found = [*(loop.values for loop in loops), *walk.children(relation.target)]
    if isinstance(relation, Deterministic):
        return [*found, relation.value]
    ends = (relation.bounds.lower, relation.bounds.upper) if relation.bounds else ()
    return [*found, relation.distribution, *(end for end in ends if end)]


def parts(expression: Expression) -> list[Expression]:
    return ordered([expression], walk.children)


def names_in(found: Iterable[Expression]) -> set[str]:
    return {variable.name for expression in found for variable in walk.variables(expression)}


class Lineage:
    """Which variables are defined from which, by name. Each variable is among its own ancestors and descendants."""

    def __init__(self, body: Body) -> None:
        self._parents: dict[str, set[str]] = {}
        self._children: dict[str, set[str]] = {}
        for relation, loops in walk.relations(body):
            read = names_in(expressions(relation, loops)) - {loop.counter for loop in loops}
            self._parents.setdefault(relation.target.name, set()).update(read)
            for name in read:
                self._children.setdefault(name, set()).add(relation.target.name)

    def ancestors(self, names: Iterable[str]) -> set[str]:
        return set(ordered(names, lambda name: self._parents.get(name, ())))

    def descendants(self, names: Iterable[str]) -> set[str]:
        return set(ordered(names, lambda name: self._children.get(name, ())))

    def last(self, names: Collection[str]) -> list[str]:
        """Those with no other below them, unless that one is above them too."""
        return [name for name in names if self.descendants([name]).intersection(names) <= self.ancestors([name])]


def last_value(loop: Loop) -> Expression:
    values = loop.values
    return values.arguments[1] if isinstance(values, Call) and values.name == ":" else values


def end_of(loop: Loop) -> str:
    """Loops with the same end, such as `1:N` and `2:N`, run over the same things. Equal numbers may be chance."""
    end = last_value(loop)
    return f"{loop.counter} to {end.value}" if isinstance(end, Number) else "".join(end.span.text.split())


def ranges_in(found: Iterable[Expression]) -> Iterator[Call]:
    return (part for whole in found for part in parts(whole) if isinstance(part, Call) and part.name == ":")


def _with_children(expression: Expression, change: Callable[[Expression], Expression]) -> Expression:
    if isinstance(expression, Call):
        return replace(expression, arguments=tuple(map(change, expression.arguments)))
    if isinstance(expression, Chain):
        rest = tuple((symbol, change(operand)) for symbol, operand in expression.rest)
        return replace(expression, first=change(expression.first), rest=rest)
    if isinstance(expression, Variable) and expression.subscripts:
        return replace(expression, subscripts=tuple(own and change(own) for own in expression.subscripts))
    return expression


def _is_summary(expression: Expression) -> bool:
    return isinstance(expression, Call) and expression.name in _SUMMARIES and len(expression.arguments) == 1


class Freezer:
    """Makes the summaries of data, such as `mean(x[, j])` or `sum(x) / N`, read the fitted data.

    A coefficient of a centred covariate means what it does only about the fitted centre. A summary is the largest
    expression of `constant` variables that reads the `changed` arrays only inside a mean, sd, sum, min or max, and
    that has none of the `cases` counters: `sum(x[i, ])` belongs to a case, and follows it.
    """

    def __init__(
        self,
        constant: Collection[str],
        scalars: Collection[str],
        changed: set[str],
        counters: set[str],
        cases: set[str],
    ) -> None:
        self._constant, self._changed, self._counters, self._cases = constant, changed, counters, cases
        self._arrays = changed.difference(scalars)

    def _applies(self, expression: Expression) -> bool:
        names = names_in([expression])
        if names & self._cases or not (names - self._counters).issubset(self._constant):
            return False
        tops = ordered([expression], lambda e: () if _is_summary(e) or _is_size(e) else walk.children(e))
        return (
            bool(names_in(filter(_is_summary, tops)) & self._arrays)
            and not any(isinstance(top, Variable) and top.name in self._arrays for top in tops)
            and not names_in(ranges_in([expression])) & self._counters
        )

    def _renamed(self, expression: Expression) -> Expression:
        expression = _with_children(expression, self._renamed)
        if isinstance(expression, Variable) and expression.name in self._changed - self._counters:
            return replace(expression, name=expression.name + FITTED)
        return expression

    def _frozen(self, expression: Expression) -> Expression:
        if isinstance(expression, Variable):  # its subscripts select among the new data
            return expression
        return self._renamed(expression) if self._applies(expression) else _with_children(expression, self._frozen)

    def __call__(self, relation: Relation) -> Relation:
        if isinstance(relation, Deterministic):
            return replace(relation, value=self._frozen(relation.value))
        arguments = tuple(map(self._frozen, relation.distribution.arguments))
        return replace(relation, distribution=replace(relation.distribution, arguments=arguments))


def _is_size(expression: Expression) -> bool:
    return isinstance(expression, Call) and expression.name in ("length", "dim")
