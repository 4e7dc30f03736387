"""Compiles the right-hand side of every relation of a block. Deterministic nodes are inlined into their readers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from jaxgibbs.compiler import layout
from jaxgibbs.compiler.calls import (
    FRACTIONAL,
    DistributionCall,
    compile_law,
    distribution_of,
    implied_value,
    is_indicator,
)
from jaxgibbs.compiler.choices import Choice
from jaxgibbs.compiler.cycles import ObservedCycles, cycle_error, names_read
from jaxgibbs.compiler.expressions import Expressions, by_shape, is_scalar
from jaxgibbs.compiler.layout import DATA, HOLE, Array, Statement, Target
from jaxgibbs.compiler.mutual_bounds import with_mutual_bounds
from jaxgibbs.compiler.scope import Scope, refuse
from jaxgibbs.compiler.subscripts import Selection, check_size, is_structural
from jaxgibbs.compiler.transformed import refuse_computed_observations
from jaxgibbs.errors import DataError, ModelError, closest
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import recursion
from jaxgibbs.graph.index import elements_of
from jaxgibbs.graph.nodes import Head, Leaf, Node, ordered
from jaxgibbs.graph.symbolic import Value, describe, make
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Deterministic, Loop, Relation, Stochastic, Variable
from jaxgibbs.library.records import Distribution, Function, Shape


@dataclass(frozen=True)
class Library:
    """The functions and distributions that a model may name."""

    functions: Mapping[str, Function]
    distributions: Mapping[str, Distribution]


_T = TypeVar("_T")
_NESTED = 25  # statements compiled inside each other, past which the stack is unwound


class _TooDeep(Exception):
    """The innermost open statement is to be compiled first, from the top of the stack."""


class Relations:
    """After construction: `values` of the deterministic statements, and `laws` and `leaves` of the stochastic ones.

    `cells_read` marks the cells that some expression reads, for each variable that has both data and a `~`.
    """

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
        self.empty: Mapping[str, Shape] = {name: x.shape[name in batched :] for name, x in data.items() if not x.size}
        self.statements: list[Statement] = []
        self.values: dict[Statement, Node] = {}
        self.laws: dict[Statement, list[tuple[np.ndarray, DistributionCall]]] = {}
        self.leaves: dict[Statement, Leaf] = {}
        self.choices: list[Choice] = []
        self._defined = {relation.target.name for relation, _ in walk.relations(body)}
        self.cells_read = {
            name: np.zeros(self.arrays[name].size, bool) for name in walk.stochastic_names(body) if name in self.arrays
        }
        self.dialect = next((own.dialect for own, _ in walk.relations(body) if isinstance(own, Stochastic)), None)
        self._declared = {variable.name: variable for variable in declarations}
        self._unshaped: dict[str, Target | None] = {}
        self._open: dict[Statement, None] = {}  # each waits for the next
        self._depth = 0
        self._cycles = ObservedCycles((relation for relation, _ in walk.relations(body)), self.arrays)
        self._heads: dict[Statement, Leaf] = {}
        self._laid_out = False
        self._lay_out(body)
        self._laid_out = True
        parents = {name: list(names_read(target.relation)) for name, target in self._unshaped.items() if target}
        for name in ordered(parents, lambda name: [parent for parent in parents[name] if parent in parents]):
            self._array(name)
        # Variables keep the order of the text, which the plan and the fit show.
        self.statements.sort(key=lambda s: (s.array.name in parents, s.array.name in parents and s.relation.span.start))
        for statement in self.statements:
            if isinstance(statement.relation, Deterministic):
                self._value(statement)
        for statement in self.statements:
            if isinstance(statement.relation, Stochastic):
                self.laws[statement] = self._compile(statement, self._law)
        if self.dialect != "winbugs":  # where observed values are constants, and close no cycle
            self._cycles.check(self.arrays)
        self.laws = with_mutual_bounds(self.laws, self.leaves)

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
            arrays[name] = Array(name, shape, given.data if given else None)
        for name, targets in found.items():
            if name in self.empty:
                remedy = f"Give {name} its values, or leave it out of the data if it is unknown."
                raise DataError(f"the data for {name} is empty", targets[0].relation.target.span, remedy)
            if name not in arrays and any(target.tables for target in targets):
                arrays[name] = Array(name, layout.implied_shape(name, targets))
            elif name not in arrays and len(targets) == 1 and targets[0].scope.count == 1:
                self._unshaped[name] = targets[0]  # it takes the shape of its right-hand side
                continue
            array = arrays.setdefault(name, Array(name, ()))
            if not array.shape and any(target.tables for target in targets):
                array.shape = (1,) * max(len(target.tables) for target in targets)
            statements = [target.statement(array) for target in targets]
            refuse_computed_observations(statements, arrays)
            for statement in statements:
                self._define(statement)
            # Observed cells are read as data. Until now they had to show their statement, lest a second one claim them.
            seen = np.flatnonzero(array.always_given)
            array.source[seen], array.element[seen] = DATA, seen
        self.arrays = arrays

    def _define(self, statement: Statement) -> None:
        relation, array = statement.relation, statement.array
        parts = [statement]
        if isinstance(relation, Stochastic) and is_indicator(relation, self._library.distributions):
            seen = array.ever_given[statement.cells].reshape(statement.width, -1).any(axis=0)
            parts = _divided(statement, seen, implied_value(relation), relation)
        elif isinstance(relation, Stochastic) and relation.bounds and relation.bounds.kind == "C":
            # Censoring says nothing of a value that was seen, and its bounds may then be NA.
            seen = array.always_given[statement.cells].reshape(statement.width, -1).all(axis=0)
            blank = replace(relation.bounds, lower=None, upper=None)
            parts = _divided(statement, seen, relation, replace(relation, bounds=blank))
        elif isinstance(relation, Stochastic) and relation.dialect == "winbugs" and not relation.bounds:
            parts = self._by_fractions(statement, relation)
        for part in parts:
            array.define(part)
            self.statements.append(part)
            if isinstance(part.relation, Stochastic):
                values = distribution_of(part.relation.distribution, self._library.distributions).values
                self.leaves[part] = Leaf(array.name, part.cells.size, values)
                if values.whole:
                    array.snap(part.cells)

    def _by_fractions(self, statement: Statement, relation: Stochastic) -> list[Statement]:
        """Sets apart the observed counts that are not whole."""
        array, call = statement.array, relation.distribution
        record = FRACTIONAL.get(distribution_of(call, self._library.distributions))
        if record is None or array.data is None or statement.shape:
            return [statement]
        x = np.atleast_2d(array.data)[:, statement.cells]
        fractions = (np.abs(x - np.round(x)) > 1e-8).any(axis=0) & array.always_given[statement.cells]
        fractional = replace(relation, distribution=replace(call, name=record.name))
        return _divided(statement, fractions, relation, fractional) if fractions.any() else [statement]

    def _array(self, name: str) -> Array:
        if name in self._unshaped and (target := self._unshaped[name]):
            self._unshaped[name] = None
            try:
                self.arrays[name] = Array(name, tuple(n for n in self._shape_of(target) if n > 1))
            except _TooDeep:
                self._unshaped[name] = target
                raise
            self._define(target.statement(self.arrays[name]))
        # A node that is met while its own shape is being found is in a cycle, which is reported later.
        return self.arrays.get(name) or Array(name, ())

    def _shape_of(self, target: Target) -> Shape:
        relation, compile_ = target.relation, Expressions(self, target.scope)
        if isinstance(relation, Deterministic):
            scalar = not target.scope.counters and is_scalar(relation.value, self)
            return () if scalar else compile_(relation.value).shape
        record = distribution_of(relation.distribution, self._library.distributions)
        return compile_law(relation, record, compile_).shape if record.rank else ()

    def extents(self, variable: Variable) -> Shape:
        name = variable.name
        if name in self.arrays or name in self._unshaped:
            return self._array(name).extents
        if name in self.empty:
            raise DataError(f"{name} is used, but its data is empty", variable.span, f"Give {name} its values.")
        if name in self._declared and not self._laid_out:
            return layout.declared_shape(self._declared[name], self) or (1,)
        near = closest(name, [other for other in (*self.arrays, *self._unshaped) if other != name])
        hint = f"The {'model' if near in self._defined else 'data'} has {near}: did you mean that? " if near else ""
        if name in self._defined and not self._laid_out:
            problem = f"{name} sets a loop bound or a subscript on the left, so it must be data"
            remedy = f"{hint}Give {name} in the data, or compute it in a data {{ }} block before the model."
            raise ModelError(problem, variable.span, remedy)
        remedy = f"{hint}Give {name} in the data, or define it in the model."
        if name in self._defined:
            remedy = f"The loop that would define {name} has an empty range."
        raise ModelError(f"unknown variable {name}", variable.span, remedy)

    def read(self, variable: Variable, cells: np.ndarray, optional: bool) -> Node:
        name = variable.name
        if name not in self.arrays and name in self._unshaped:
            problem = f"there is a directed cycle through {', '.join(n for n in self._unshaped if self._is_open(n))}"
            raise ModelError(problem, variable.span, "A node cannot be among its own ancestors.")
        array = self.arrays.get(name) or Array(name, self.extents(variable))
        if name in self.cells_read:
            self.cells_read[name][cells] = True
        parts = []
        for source, at in g.groups(array.source[cells]).items():
            if source == HOLE and not optional:
                raise self._missing(variable, array, int(cells[at[0]]))
            if source == DATA and not optional:
                self._check_given(variable, array, cells[at])
            parts.append((g.take(self._source(array, source), array.element[cells[at]]), at))
        return g.merge(parts)

    def _check_given(self, variable: Variable, array: Array, cells: np.ndarray) -> None:
        if array.data is not None and not array.always_given[cells].all():
            refuse(np.isnan(array.data[..., cells]), lambda at: self._missing(variable, array, int(cells[at[-1]])))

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

    def note_choice(self, variable: Variable, chosen: Selection, positions: Sequence[Value], scope: Scope) -> None:
        array, cells = self._array(variable.name), chosen.cells.reshape(math.prod(chosen.shape), -1)
        holes = np.where((array.source[cells] < 0) & ~array.always_given[cells], cells + 1, 0).max(axis=0)
        pairs = zip(positions, array.extents, strict=True)
        random = tuple((x.node, extent) for x, extent in pairs if x.width == 1 and not is_structural(x))
        self.choices.append(Choice(variable, array, scope, random, make(g.constant(holes), (), chosen.rows).node))

    def _compile(
        self, statement: Statement, compile_rows: Callable[[Statement, Expressions], _T]
    ) -> list[tuple[np.ndarray, _T]]:
        def attempt(scope: Scope) -> tuple[_T, list[tuple[str, Selection]]]:
            compile_ = Expressions(self, scope)
            return compile_rows(statement, compile_), compile_.reads

        parts = by_shape(statement.scope, attempt)
        for rows, (_, reads) in parts:
            self._cycles.note(statement, rows, reads)
        return [(rows, result) for rows, (result, _) in parts]

    def _law(self, statement: Statement, compile_: Expressions) -> DistributionCall:
        relation = statement.relation
        assert isinstance(relation, Stochastic)
        law = compile_law(relation, distribution_of(relation.distribution, self._library.distributions), compile_)
        _check_shapes(statement, law.shape)
        return law

    def _value(self, statement: Statement) -> Node:
        """A statement that is met while it is being compiled is recursive, and a head stands in for it."""
        if statement in self._open:
            return self._heads.setdefault(statement, Head(statement.array.name, statement.cells.size, finite=False))
        if statement not in self.values:
            self._open[statement] = None
            if self._depth >= _NESTED:
                raise _TooDeep
            if self._depth:
                self._finish(statement)
            while not self._depth and self._open:
                with contextlib.suppress(_TooDeep):
                    self._finish(next(reversed(self._open)))
        return self.values[statement]

    def _finish(self, statement: Statement) -> None:
        count, width = statement.scope.count, statement.width
        self._depth += 1
        try:
            parts = self._compile(statement, self._right_side)
        finally:
            self._depth -= 1
        self.values[statement] = g.merge([(node, elements_of(rows, count, width)) for rows, node in parts])
        del self._open[statement]
        if statement in self._heads:
            self._close_recursion(statement)
        self._check_constant(statement)

    def _right_side(self, statement: Statement, compile_: Expressions) -> Node:
        relation, scope = statement.relation, compile_.scope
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

    def _close_recursion(self, statement: Statement) -> None:
        """Solves the recursion that ends here, unless it reads one that is still open."""
        owners = {leaf: own for own, leaf in self._heads.items()}

        def below(own: Statement) -> list[Statement]:
            read = self.values[own].leaves if own in self.values else frozenset()
            return [other for leaf, other in owners.items() if leaf in read]

        nested = any(own in self._open for own in self._heads)
        members = ordered([statement], below) if nested else list(self._heads)
        if any(own in self._open for own in members):
            return
        heads = {own: self._heads.pop(own) for own in members}
        try:
            solved = g.Substitution(recursion.solve([(leaf, self.values[s]) for s, leaf in heads.items()]))
        except recursion.Cycle as cycle:
            raise cycle_error([(owners[leaf], cell) for leaf, cell in cycle.cells]) from None
        self.values = {s: solved(heads.get(s, node)) for s, node in self.values.items()}
        self.choices = [choice.mapped(solved) for choice in self.choices]

    def _check_constant(self, statement: Statement) -> None:
        def explain(at: tuple[int, ...]) -> ModelError:
            label = statement.array.label(int(statement.cells[at[-1]]))
            remedy = "Look for a division by 0, or a log, root or power of a negative number, in the data that it uses."
            problem = f"{label} is not a number{statement.scope.when(at[-1] % statement.scope.count)}"
            return DataError(problem, statement.relation.span, remedy)

        if not self.values[statement].leaves:
            refuse(np.isnan(g.value_of(self.values[statement])), explain)


def _divided(statement: Statement, seen: np.ndarray, unknown: Relation, observed: Relation) -> list[Statement]:
    """The rows that are not `seen` and those that are, each with its own relation."""
    return [
        Statement(
            observed if kind else unknown,
            statement.scope.subset(rows),
            statement.array,
            statement.shape,
            statement.cells[elements_of(rows, seen.size, statement.width)],
        )
        for kind, rows in g.groups(seen.astype(int)).items()
    ]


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
