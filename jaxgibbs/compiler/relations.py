"""Compiles the right-hand side of every relation of a block. Deterministic nodes are inlined into their readers."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxgibbs.compiler import layout
from jaxgibbs.compiler.calls import Law, compile_law, distribution_of, implied_value, is_indicator
from jaxgibbs.compiler.expressions import Expressions, by_shape
from jaxgibbs.compiler.layout import DATA, HOLE, Array, Statement, Target
from jaxgibbs.compiler.scope import Scope, refuse
from jaxgibbs.compiler.subscripts import check_size
from jaxgibbs.errors import DataError, ModelError, closest
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import recursion
from jaxgibbs.graph.index import elements_of
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.graph.symbolic import Value, describe
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Deterministic, Loop, Relation, Stochastic, Variable
from jaxgibbs.library.records import Distribution, Function, Shape


@dataclass(frozen=True)
class Library:
    functions: Mapping[str, Function]
    distributions: Mapping[str, Distribution]


def cycle_error(cells: Sequence[tuple[Statement, int]]) -> ModelError:
    names = ", ".join(dict.fromkeys(statement.label(cell % statement.scope.count) for statement, cell in cells[:8]))
    remedy = "A node cannot be among its own ancestors. Check the subscripts, such as t for t - 1."
    return ModelError(f"there is a directed cycle through {names}", cells[0][0].relation.span, remedy)


class Relations:
    """After construction: `values` of the deterministic statements, and `laws` and `leaves` of the stochastic ones."""

    def __init__(
        self,
        body: Sequence[Relation | Loop],
        declarations: Sequence[Variable],
        data: Mapping[str, np.ndarray],
        batched: Collection[str],
        library: Library,
    ) -> None:
        self.functions, self._library = library.functions, library
        self.arrays = layout.data_arrays(data, batched)
        self.statements: list[Statement] = []
        self.values: dict[Statement, Node] = {}
        self.laws: dict[Statement, list[tuple[np.ndarray, Law]]] = {}
        self.leaves: dict[Statement, Leaf] = {}
        self.choices: list[tuple[Variable, Node, int]] = []
        self._defined = {relation.target.name for relation, _ in walk.relations(body)}
        self._declared = {variable.name: variable for variable in declarations}
        self._unshaped: dict[str, Target | None] = {}
        self._open: list[Statement] = []
        self._heads: dict[Statement, Leaf] = {}
        self._laid_out = False
        self._lay_out(body)
        self._laid_out = True
        for name in list(self._unshaped):
            self._array(name)
        for statement in self.statements:
            if isinstance(statement.relation, Deterministic):
                self._value(statement)
        for statement in self.statements:
            if isinstance(statement.relation, Stochastic):
                self.laws[statement] = by_shape(statement.scope, lambda rows, s=statement: self._law(s, rows))  # type: ignore[misc]

    def _lay_out(self, body: Sequence[Relation | Loop]) -> None:
        found: dict[str, list[Target]] = {}
        for relation, scope in layout.scoped(body, self, Scope()):
            found.setdefault(relation.target.name, []).extend(layout.targets(relation, scope, self))
        arrays = dict(self.arrays)
        for name, variable in self._declared.items():
            shape = layout.declared_shape(variable, self)
            given = arrays.get(name)
            if given and [n for n in given.shape if n > 1] != [n for n in shape if n > 1]:
                problem = f"{name} is declared as {describe(shape)}, but its data is {describe(given.shape)}"
                raise DataError(problem, variable.span, "Make the two agree.")
            arrays[name] = Array(name, shape, given and given.data)
        for name, targets in found.items():
            if name not in arrays and any(target.tables for target in targets):
                arrays[name] = Array(name, layout.implied_shape(name, targets))
            elif name not in arrays and len(targets) == 1 and targets[0].scope.count == 1:
                self._unshaped[name] = targets[0]  # it takes the shape of its right-hand side
                continue
            array = arrays.setdefault(name, Array(name, ()))
            if not array.shape and any(target.tables for target in targets):
                array.shape = (1,) * max(len(target.tables) for target in targets)
            for target in targets:
                self._define(target.statement(array))
        self.arrays = arrays

    def _define(self, statement: Statement) -> None:
        relation, array = statement.relation, statement.array
        parts = [statement]
        if isinstance(relation, Stochastic) and is_indicator(relation, self._library.distributions):
            # Where it is not observed, an indicator is only a function of its parents.
            seen = array.ever_given[statement.cells].reshape(statement.width, -1).any(axis=0)
            parts = []
            for kind, rows in g.groups(seen.astype(int)).items():
                cells = statement.cells[elements_of(rows, seen.size, statement.width)]
                own = relation if kind else implied_value(relation)
                parts.append(replace(statement, relation=own, scope=statement.scope.subset(rows), cells=cells))
        for part in parts:
            array.define(part)
            self.statements.append(part)
            if isinstance(part.relation, Stochastic):
                values = distribution_of(part.relation.distribution, self._library.distributions).values
                self.leaves[part] = Leaf(array.name, part.cells.size, values)
                seen = part.cells[array.always_given[part.cells]]
                array.source[seen], array.element[seen] = DATA, seen

    def _array(self, name: str) -> Array:
        if name in self._unshaped and (target := self._unshaped[name]):
            self._unshaped[name] = None
            relation, compile_ = target.relation, Expressions(self, target.scope)
            if isinstance(relation, Deterministic):
                shape = compile_(relation.value).shape
            elif (record := distribution_of(relation.distribution, self._library.distributions)).rank:
                shape = compile_law(relation, record, compile_).shape
            else:
                shape = ()
            self.arrays[name] = Array(name, tuple(n for n in shape if n > 1))
            self._define(target.statement(self.arrays[name]))
        # A node that is met while its own shape is being found is in a cycle, which is reported later.
        return self.arrays.get(name) or Array(name, ())

    def extents(self, variable: Variable) -> Shape:
        name = variable.name
        if name in self.arrays or name in self._unshaped:
            return self._array(name).extents
        if name in self._declared and not self._laid_out:
            return layout.declared_shape(self._declared[name], self) or (1,)
        if name in self._defined and not self._laid_out:
            remedy = f"Give {name} in the data, or compute it in a data {{ }} block before the model."
            raise ModelError(
                f"{name} sets a loop bound or a subscript on the left, so it must be data", variable.span, remedy
            )
        near = closest(name, [*self.arrays, *self._unshaped])
        remedy = f"Give {name} in the data, or define it in the model."
        if name in self._defined:
            remedy = f"The loop that would define {name} has an empty range."
        elif near:
            remedy = f"The {'model' if near in self._defined else 'data'} has {near}: did you mean that? {remedy}"
        raise ModelError(f"unknown variable {name}", variable.span, remedy)

    def read(self, variable: Variable, cells: np.ndarray, optional: bool) -> Node:
        name = variable.name
        if name not in self.arrays and name in self._unshaped:
            problem = f"there is a directed cycle through {', '.join(n for n in self._unshaped if self._is_open(n))}"
            raise ModelError(problem, variable.span, "A node cannot be among its own ancestors.")
        array = self.arrays.get(name) or Array(name, self.extents(variable))
        parts = []
        for source, at in g.groups(array.source[cells]).items():
            if source == HOLE and not optional:
                raise self._missing(variable, array, int(cells[at[0]]))
            if source == DATA and not optional and array.data is not None and not array.always_given[cells[at]].all():
                own = cells[at]
                refuse(
                    np.isnan(array.data[..., own]), lambda i, own=own: self._missing(variable, array, int(own[i[-1]]))
                )  # type: ignore[misc]
            parts.append((g.take(self._source(array, source), array.element[cells[at]]), at))
        return g.merge(parts)

    def _is_open(self, name: str) -> bool:
        return self._unshaped[name] is None and name not in self.arrays

    def _source(self, array: Array, source: int) -> Node:
        if source < 0:
            return array.node if source == DATA and array.node else g.literal(np.nan)
        statement = array.statements[source]
        return self.leaves[statement] if statement in self.leaves else self._value(statement)

    def _missing(self, variable: Variable, array: Array, cell: int) -> ModelError:
        label = array.label(cell)
        if not self._laid_out:
            problem = f"{label} sets a loop bound or a subscript on the left, but the data has no value for it"
            return DataError(problem, variable.span, "Give it in the data, or compute it in a data { } block.")
        if array.data is not None:
            remedy = f"Fill it in, drop that case, or give {array.name} a distribution so that it is imputed."
            return DataError(f"{label} is NA in the data, and no relation defines it", variable.span, remedy)
        remedy = f"Define {label}, or narrow the subscripts so that they leave it out."
        return ModelError(f"{label} is used, but no relation defines it and it is not data", variable.span, remedy)

    def note_choice(self, variable: Variable, position: Value, extent: int) -> None:
        self.choices.append((variable, position.flat(position.count), extent))

    def _law(self, statement: Statement, scope: Scope) -> Law:
        relation = statement.relation
        assert isinstance(relation, Stochastic)
        record = distribution_of(relation.distribution, self._library.distributions)
        law = compile_law(relation, record, Expressions(self, scope))
        _check_shapes(statement, law.shape)
        return law

    def _value(self, statement: Statement) -> Node:
        if statement in self.values:
            return self.values[statement]
        if statement in self._open:
            return self._heads.setdefault(statement, Leaf(statement.array.name, statement.cells.size, finite=False))
        self._open.append(statement)
        count, width = statement.scope.count, statement.width
        parts = by_shape(statement.scope, lambda rows: self._right_side(statement, rows))
        self.values[statement] = g.merge([(node, elements_of(rows, count, width)) for rows, node in parts])
        self._open.pop()
        if statement in self._heads and not any(other in self._heads for other in self._open):
            self._close_recursion()
        self._check_constant(statement)
        return self.values[statement]

    def _right_side(self, statement: Statement, scope: Scope) -> Node:
        relation, compile_ = statement.relation, Expressions(self, scope)
        assert isinstance(relation, Deterministic)
        value = compile_(relation.value).dense()
        if relation.link:
            links = {f.link: f.name for f in self.functions.values() if f.link}
            if relation.link not in links:
                remedy = f"The links are {', '.join(sorted(links))}. Move any other function to the right-hand side."
                raise ModelError(f"unknown link function {relation.link}", relation.span, remedy)
            value = compile_.call(links[relation.link], [value], relation.span)
        _check_shapes(statement, value.shape)
        check_size(value.width * scope.count, relation.target.span.text, relation.span)
        return value.flat(scope.count)

    def _close_recursion(self) -> None:
        heads, self._heads = self._heads, {}
        try:
            solved = g.Substitution(recursion.solve([(leaf, self.values[s]) for s, leaf in heads.items()]))
        except recursion.Cycle as cycle:
            owners = {leaf: statement for statement, leaf in heads.items()}
            raise cycle_error([(owners[leaf], cell) for leaf, cell in cycle.cells]) from None
        self.values = {s: solved(heads.get(s, node)) for s, node in self.values.items()}
        self.choices = [(variable, solved(node), extent) for variable, node, extent in self.choices]

    def _check_constant(self, statement: Statement) -> None:
        def explain(at: tuple[int, ...]) -> ModelError:
            label = statement.array.label(int(statement.cells[at[-1]]))
            remedy = "Look for a division by 0, or a log, root or power of a negative number, in the data that it uses."
            problem = f"{label} is not a number{statement.scope.when(at[-1] % statement.scope.count)}"
            return DataError(problem, statement.relation.span, remedy)

        if not self.values[statement].leaves:
            refuse(np.isnan(g.value_of(self.values[statement])), explain)


def _check_shapes(statement: Statement, shape: Shape) -> None:
    shape = tuple(n for n in shape if n > 1)
    if shape != statement.shape:
        target = statement.relation.target.span.text
        problem = (
            f"the two sides differ in shape: {target} is {describe(statement.shape)}, the right is {describe(shape)}"
        )
        remedy = (
            "Use a loop to define an array one element at a time." if math.prod(shape) == 1 else "Check the subscripts."
        )
        raise ModelError(problem, statement.relation.span, remedy)
