"""The model as a prediction needs it: with new data, without its responses, and with only what the monitors need."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxgibbs.compiled import Compiled
from jaxgibbs.compiler.build import compile_relations
from jaxgibbs.compiler.joint import Joint
from jaxgibbs.compiler.layout import DATA, Array
from jaxgibbs.compiler.relations import Relations
from jaxgibbs.compiler.roles import Role
from jaxgibbs.errors import ModelError
from jaxgibbs.estimate import rewriting
from jaxgibbs.estimate.changes import Changes
from jaxgibbs.estimate.rewriting import FITTED, Freezer, Lineage, end_of, names_in, only, rewritten
from jaxgibbs.graph import algebra as g
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Loop, Program, Relation, Stochastic


class Fitted:
    """The parts that a compiled model's variables play.

    The `responses` are the last of those with evidence: an observed covariate with a distribution is not one. The
    `indicators` are observed `dinterval`, `dround` and `dsum` nodes.
    """

    def __init__(self, compiled: Compiled) -> None:
        self.compiled, self.joint, self.arrays = compiled, compiled.joint, compiled.joint.arrays
        self.lineage = Lineage(compiled.program.model)
        self.data = {name: a.data.reshape(a.shape) for name, a in self.arrays.items() if a.data is not None}
        self.random = list(dict.fromkeys(statement.array.name for statement in compiled.relations.leaves))
        self.indicators: list[str] = []
        evidence = []
        for group in self.joint.groups:
            name = group.site.statement.array.name
            if group.site.law.distribution.space == "indicator":
                self.indicators.append(name)
            elif group.role not in (Role.FORWARD, Role.FREE):
                evidence.append(name)
        last = self.lineage.last(list(dict.fromkeys(evidence if evidence or self.indicators else self.random)))
        # An indicator is the response itself where what it censors is never seen.
        seen = [name for name in last if self.arrays[name].ever_given.any()]
        self.responses = last + [
            n for n in dict.fromkeys(self.indicators) if self.lineage.ancestors([n]).isdisjoint(seen)
        ]

    def case_counts(self) -> dict[str, int]:
        """The outermost loop around a response runs over its cases. For the end of each such loop, its value."""
        outer = {r: loops[0] for r, loops in walk.relations(self.compiled.program.model) if loops}
        return {
            end_of(outer[s.relation]): int(s.scope.counters[outer[s.relation].counter].max())
            for name in self.responses
            for s in self.arrays[name].statements
            if s.relation in outer
        }

    def is_constant(self, name: str) -> bool:
        values = self.compiled.relations.values
        array = self.arrays[name]
        return all(not values[s].leaves if s in values else array.always_given[s.cells].all() for s in array.statements)

    def constant(self, name: str) -> np.ndarray:
        array = self.arrays[name]
        return g.value_of(self.joint.value(array)).reshape(array.shape)

    def plain_data(self, name: str) -> np.ndarray:
        """The data of a variable in the cells that have no distribution, such as the first of an autoregression."""
        array = self.arrays[name]
        flat = np.where(array.source == DATA, np.nan if array.data is None else array.data, np.nan)
        for statement in array.statements:
            flat[statement.cells] = np.nan
        return flat.reshape(array.shape)


class Scenario:
    """`joint` has the `monitored` variables and their ancestors, with the `given` data and none for the `simulated`."""

    def __init__(
        self, fitted: Fitted, given: Mapping[str, np.ndarray], simulated: Collection[str], monitored: Sequence[str]
    ) -> None:
        self._fitted, self._simulated, self._cases = fitted, {*simulated, *fitted.indicators}, fitted.case_counts()
        program = self._program(given, monitored)
        self._data = fitted.data | dict(given)
        for name in walk.names(program):
            if name.endswith(FITTED):
                self._data[name] = fitted.constant(name.removesuffix(FITTED))
        self._given = dict(given)
        self._changes = Changes(fitted.data, self._given)
        if program.data:
            self._changes.refuse_stale(program.data, [r.target.name for r, _ in walk.relations(program.data)])
            self._run_data_block(program)
            self._changes = Changes(fitted.data, self._given)
        self._changes.refuse_stale(program.model, fitted.random)
        self._replaced = {end for end, n in self._cases.items() if self._changes.replace_cases(n, self._simulated)}
        self._loop_ends: dict[str, set[str]] = {}
        for relation, loops in walk.relations(fitted.compiled.program.model):
            self._loop_ends.setdefault(relation.target.name, set()).update(map(end_of, loops))
        self.joint = self._compile(program)

    def _program(self, given: Collection[str], monitored: Sequence[str]) -> Program:
        fitted, program = self._fitted, self._fitted.compiled.program
        both = Lineage(program.data + program.model)
        found = [
            e for r, loops in walk.relations(program.data + program.model) for e in rewriting.expressions(r, loops)
        ]
        sizes = names_in(rewriting.ranges_in(found))
        constant = {name for name in fitted.arrays if fitted.is_constant(name)} - fitted.lineage.descendants(
            self._simulated
        )
        scalars = {name for name, array in fitted.arrays.items() if not array.shape}
        new = both.descendants(given)
        laws = fitted.compiled.relations.laws
        censored = {s.relation for s, own in laws.items() if any(law.censored for _, law in own)}

        def change(relation: Relation, loops: tuple[Loop, ...]) -> Relation:
            name, counters = relation.target.name, {loop.counter for loop in loops}
            if isinstance(relation, Stochastic) and relation in censored and name in self._simulated:
                relation = replace(relation, bounds=None)
            if name not in sizes:
                cases = {loop.counter for loop in loops if end_of(loop) in self._cases}
                relation = Freezer(constant, scalars, new, counters, cases)(relation)
            return relation

        model, block = rewritten(program.model, change), rewritten(program.data, change)
        evidence = [name for name in fitted.random if name in given and name not in self._simulated]
        needed = Lineage(model).ancestors([*monitored, *evidence])
        made = Lineage(block).ancestors(needed - self._simulated)
        block = only(block, (made & Lineage(block).descendants(given)).difference(given))
        declared = tuple(own for own in program.declarations if own.name in needed | made)
        return replace(program, declarations=declared, data=block, model=only(model, needed))

    def _run_data_block(self, program: Program) -> None:
        made = {relation.target.name for relation, _ in walk.relations(program.data)}
        data = {name: x for name, x in self._data.items() if name not in made}
        block = replace(program, model=(), declarations=tuple(own for own in program.declarations if own.name in made))
        arrays = compile_relations(block, data, (), self._fitted.compiled.library).arrays
        for name in made & arrays.keys():
            self._data[name] = self._given[name] = np.reshape(arrays[name].data, arrays[name].shape)  # type: ignore[arg-type]

    def _compile(self, program: Program) -> Joint:
        """An array that is all NA takes its extents from the loops if it can. `length(y)` needs them to be guessed."""
        fitted, changes, data, blank = self._fitted, self._changes, dict(self._data), []
        for name in fitted.data.keys() & set(fitted.random):
            ends = self._loop_ends[name]
            if name in self._given and name not in self._simulated:
                continue
            if name in self._given:
                data[name] = np.full(self._given[name].shape, np.nan)
            elif ends & self._replaced:
                data[name] = np.nan * changes.resized(fitted.data[name])
            elif name in self._simulated:
                data[name] = changes.resized(fitted.plain_data(name))
            else:
                data[name] = changes.resized(fitted.data[name], None if ends & self._cases.keys() else 0)
            blank += [name] if np.isnan(data[name]).all() else []
        if blank and changes.lengths:
            with contextlib.suppress(ModelError):
                return self._joint(program, {name: x for name, x in data.items() if name not in blank})
        return self._joint(program, data)

    def _joint(self, program: Program, data: Mapping[str, np.ndarray]) -> Joint:
        return Joint(Relations(program.model, program.declarations, data, (), self._fitted.compiled.library))

    def _is_of_new_cases(self, old: Array, new: Array) -> bool:
        counts = [self._cases[end] for end in self._replaced]
        follows = old.shape[:1] != new.shape[:1] and any(
            (old.shape[:1], new.shape[:1]) == ((n,), (self._changes.lengths.get(n),)) for n in counts
        )
        return follows or bool(self._loop_ends[old.name] & self._replaced)

    def fitted_cells(self, new: Array, cells: np.ndarray) -> np.ndarray:
        """For some cells of a variable, the cell in the fit that has its draws, or -1 if it has to be simulated."""
        old, none = self._fitted.arrays.get(new.name), np.full(cells.size, -1)
        if old is None or len(old.extents) != len(new.extents) or new.name in self._simulated:
            return none
        if self._is_of_new_cases(old, new):
            return none
        index = np.array(np.unravel_index(cells, new.extents))
        same = np.ravel_multi_index(tuple(index), old.extents, mode="clip")
        sampled = np.zeros(old.size, bool)
        for piece in self._fitted.joint.pieces:
            if piece.name == new.name:
                sampled[piece.cells] = True
        return np.where((index < np.array(old.extents)[:, None]).all(axis=0) & sampled[same], same, none)
