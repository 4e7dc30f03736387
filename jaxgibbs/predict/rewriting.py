"""Tools to prune and rewrite a model's syntax, and to say which of its variables are defined from which."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from jaxgibbs.graph.nodes import ordered
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Call, Deterministic, Expression, Relation, Variable
from jaxgibbs.language.walk import Body as Body
from jaxgibbs.language.walk import Change as Change
from jaxgibbs.language.walk import E as E
from jaxgibbs.language.walk import Loops as Loops
from jaxgibbs.language.walk import rewritten as rewritten
from jaxgibbs.language.walk import with_children as with_children


def only(body: Body, names: Collection[str]) -> Body:
    """The relations that define the named variables."""
    return rewritten(body, lambda relation, _: [relation] if relation.target.name in names else [])


def within(relation: Relation, loops: Loops) -> Body:
    """One relation alone in its loops."""
    body: Body = (relation,)
    for loop in reversed(loops):
        body = (replace(loop, body=body),)
    return body


def right_side(relation: Relation) -> list[Expression]:
    """The value of a relation, or the arguments and bounds of its distribution."""
    if isinstance(relation, Deterministic):
        return [relation.value]
    ends = (relation.bounds.lower, relation.bounds.upper) if relation.bounds else ()
    return [*relation.distribution.arguments, *filter(None, ends)]


def with_right_side(relation: Relation, change: Change) -> Relation:
    if isinstance(relation, Deterministic):
        return replace(relation, value=change(relation.value))
    bounds = relation.bounds
    if bounds:
        lower, upper = (end and change(end) for end in (bounds.lower, bounds.upper))
        bounds = replace(bounds, lower=lower, upper=upper)
    call = replace(relation.distribution, arguments=tuple(map(change, relation.distribution.arguments)))
    return replace(relation, distribution=call, bounds=bounds)


def extent_of(relation: Relation, loops: Loops) -> list[Expression]:
    """What decides the cells that a relation defines: the ranges of its loops, and the subscripts on its left."""
    return [*(loop.values for loop in loops), *walk.children(relation.target)]


def is_range(expression: Expression | None) -> bool:
    return isinstance(expression, Call) and expression.name == ":"


def upper_end(expression: Expression) -> Expression:
    """`N` for `1:N`. Anything but a range is its own end."""
    return walk.children(expression)[1] if is_range(expression) else expression


def measures(expression: Expression) -> bool:
    """Whether it is a call of `length` or `dim`, which reads a shape and no value."""
    return isinstance(expression, Call) and expression.name in ("length", "dim")


def names_in(found: Iterable[Expression]) -> set[str]:
    return {variable.name for expression in found for variable in walk.variables(expression)}


def value_reads(found: Iterable[Expression]) -> list[Variable]:
    """The variables whose values some expressions read: in `length(x[1:n])` that is `n`, but not `x`."""

    def below(expression: Expression) -> Sequence[Expression]:
        children = walk.children(expression)
        if measures(expression) and children and isinstance(children[0], Variable):
            return walk.children(children[0])
        return children

    return [part for part in ordered(found, below) if isinstance(part, Variable)]


class Lineage:
    """Which variables are defined from which, by name. Each variable is among its own ancestors and descendants.

    With `shapes=False`, a variable is not a parent for its shape alone, nor for being a loop's bound unless
    `bounds` is set.
    """

    def __init__(self, body: Body, shapes: bool = True, bounds: bool = False) -> None:
        self.parents: dict[str, set[str]] = {}
        self._children: dict[str, set[str]] = {}
        for relation, loops in walk.relations(body):
            if shapes:
                read = names_in([*extent_of(relation, loops), *right_side(relation)])
            else:
                extent = extent_of(relation, loops) if bounds else []
                read = {variable.name for variable in value_reads([*extent, *right_side(relation)])}
            read -= {loop.counter for loop in loops}
            self.parents.setdefault(relation.target.name, set()).update(read)
            for name in read:
                self._children.setdefault(name, set()).add(relation.target.name)

    def ancestors(self, names: Iterable[str], stop: Collection[str] = ()) -> set[str]:
        """The search does not go above the variables in `stop`."""
        return set(ordered(names, lambda name: () if name in stop else self.parents.get(name, ())))

    def descendants(self, names: Iterable[str]) -> set[str]:
        return set(ordered(names, lambda name: self._children.get(name, ())))

    def last(self, names: Collection[str]) -> list[str]:
        """Those with no other below them, unless that one is above them too."""
        return [name for name in names if self.descendants([name]).intersection(names) <= self.ancestors([name])]
