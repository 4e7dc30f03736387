"""Finds the axes that the levels of text data name: in `u[lake[i]]`, the cells of `u` are the lakes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Deterministic, Expression, Program, Relation, Variable

Axis = tuple[str, int]  # a variable, and the position of a subscript counted from 0
Levels = tuple[str, ...]


def axis_labels(program: Program, levels: Mapping[str, Levels]) -> dict[Axis, Levels]:
    """Labels pass on to the axes that share a counter with a labelled one, unless two sets of labels compete."""
    if not levels:
        return {}
    direct: dict[Axis, set[Levels]] = defaultdict(set)
    by_relation: dict[object, set[Axis]] = defaultdict(set)
    by_loop: dict[object, set[Axis]] = defaultdict(set)
    read_otherwise: set[Axis] = set()
    for relation, loops in walk.relations(program.data + program.model):
        counters = {loop.counter: loop for loop in loops}
        for variable in _variables(relation):
            for k, subscript in enumerate(variable.subscripts or ()):
                axis = variable.name, k
                if isinstance(subscript, Variable) and subscript.name in counters and subscript.subscripts is None:
                    by_relation[relation, subscript.name].add(axis)
                    by_loop[counters[subscript.name]].add(axis)
                elif isinstance(subscript, Variable) and subscript.name in levels:
                    direct[axis].add(levels[subscript.name])
                elif variable is not relation.target:
                    read_otherwise.add(axis)
    # One loop may give priors to the lakes and to as many slopes, which the model then reads as b[1] or b[].
    links = [*by_relation.values(), *(axes - (read_otherwise - direct.keys()) for axes in by_loop.values())]
    labels = {axis: next(iter(found)) for axis, found in direct.items() if len(found) == 1}
    for family in _families(links):
        if len(found := set().union(*(direct.get(axis, ()) for axis in family))) == 1:
            labels |= dict.fromkeys(family, found.pop())
    return labels


def _variables(relation: Relation) -> Iterator[Variable]:
    expressions: list[Expression | None] = [relation.target]
    if isinstance(relation, Deterministic):
        expressions.append(relation.value)
    else:
        expressions.append(relation.distribution)
        expressions += [relation.bounds.lower, relation.bounds.upper] if relation.bounds else []
    for expression in expressions:
        yield from walk.variables(expression) if expression else ()


def _families(links: list[set[Axis]]) -> list[set[Axis]]:
    """The unions of the sets that overlap."""
    families: list[set[Axis]] = []
    for link in links:
        joined = link.union(*(family for family in families if not family.isdisjoint(link)))
        families = [*(family for family in families if family.isdisjoint(link)), joined]
    return families
