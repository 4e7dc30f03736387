"""Finds what summarises the fitted cases.

A coefficient of `x[i] - mean(x[])` means what it does only about the fitted centre. So a *summary* is a reduction
across a plate that comes back into the likelihood of that plate's cases. A reduction that no likelihood reads, such as
a predicted total, is a result: it follows the new data, unless it repeats a summary.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from jaxgibbs.compiler import layout
from jaxgibbs.compiler.expressions import Expressions, by_shape
from jaxgibbs.compiler.plates import Plate
from jaxgibbs.compiler.scope import Scope
from jaxgibbs.errors import ModelError
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf, ordered
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Call, Deterministic, Expression, Relation, Variable
from jaxgibbs.library.records import Function
from jaxgibbs.predict.dependencies import scratch_copy
from jaxgibbs.predict.design import Design
from jaxgibbs.predict.fitted import FittedModel
from jaxgibbs.predict.reductions import Reduction, Reductions
from jaxgibbs.predict.rewriting import (
    Lineage,
    names_in,
    within,
)
from jaxgibbs.predict.vector_functions import rescaling


@dataclass
class Findings:
    """A relation's `direct` reductions, its `indirect` reads of variables that hold some, and which are summaries.

    `rescaled` has the calls of a user's function that standardise an argument: its position, and what does the same.
    """

    reductions: Reductions
    direct: dict[Expression, Reduction]
    indirect: dict[Expression, Reduction]
    summaries: set[Expression] = field(default_factory=set)
    rescaled: dict[Expression, tuple[int, Function]] = field(default_factory=dict)

    @property
    def all(self) -> list[Reduction]:
        return [*self.direct.values(), *self.indirect.values()]


class Summaries:
    """The summaries among the relations of the `needed` variables, when the new data has the `given` ones.

    Of those, the `changed` differ from the fitted data.
    """

    def __init__(
        self,
        fitted: FittedModel,
        design: Design,
        needed: Collection[str],
        given: Collection[str],
        simulated: Collection[str],
        changed: Collection[str],
    ) -> None:
        self._fitted, self._design, self._given, self._simulated = fitted, design, set(given), set(simulated)
        self._block = {relation for relation, _ in walk.relations(fitted.program.data)}
        self._lineage = Lineage(fitted.program.data + fitted.program.model, shapes=False)
        self.findings: dict[Relation, Findings] = {}
        self._holders: dict[str, tuple[frozenset[Plate], bool]] = {}  # the plates reduced, and whether by summaries
        self._stand_ins: dict[Leaf, np.ndarray] = {}
        order = {name: k for k, name in enumerate(ordered(self._lineage.parents, self._parents))}
        for relation in sorted(design.relations, key=lambda r: (r not in design.upstream, order[r.target.name])):
            name = relation.target.name
            if name not in design.structural and (name in needed or relation in design.upstream):
                self._examine(relation)
                if name in needed and relation in design.upstream:
                    self._try_functions(relation, changed)

    def _try_functions(self, relation: Relation, changed: Collection[str]) -> None:
        """Finds the summaries inside the user's functions of an array that the new data changes."""
        fitted, design, found = self._fitted, self._design, self.findings[relation]
        axes = zip(design.axes(relation.target.name), fitted.shape(relation.target.name), strict=True)
        lengths = {length for plate, length in axes if plate in design.upstream[relation] and length > 1}
        for call in found.reductions.parts:
            if not isinstance(call, Call) or not (function := fitted.own_array_function(call.name)):
                continue
            reads = [names_in([argument]) - self._counters for argument in call.arguments]
            for at, argument in enumerate(call.arguments if found.reductions.axes[call] else ()):
                sizes = (design.sizes.get(plate, ()) for plate in found.reductions.axes[argument] if plate)
                if self._lineage.ancestors(reads[at]).union(*sizes).isdisjoint(changed):
                    continue
                if not fitted.constants.issuperset(name for k, read in enumerate(reads) if k != at for name in read):
                    continue  # a function of covariates and parameters is the model itself, as a softmax is
                values = [self._first_row(relation, argument) for argument in call.arguments]
                axis = next((k for k, length in enumerate(values[at].shape) if length in lengths), None)
                usable = axis is not None and tuple(x.ndim for x in values) == function.ranks
                if usable and (own := rescaling(call, function, values, at, axis or 0)):
                    found.rescaled[call] = at, own

    def _parents(self, name: str) -> list[str]:
        return [] if name in self._fitted.random else sorted(self._lineage.parents.get(name, ()))

    def _examine(self, relation: Relation) -> None:
        reductions, design = Reductions(self._fitted, self._design, relation), self._design
        indirect: dict[Expression, Reduction] = {}
        for part in reductions.parts:
            if isinstance(part, Variable) and part.name in self._holders and not reductions.is_counter(part):
                keys = tuple(reductions.keys(part.subscripts or ()))
                indirect[part] = Reduction(part, self._holders[part.name][0], (part,), keys, frozenset(), False)
        found = self.findings[relation] = Findings(reductions, reductions.found, indirect)
        is_summary = self._is_summary if relation in design.upstream else self._repeats_a_summary
        found.summaries.update(part for part, own in found.direct.items() if is_summary(relation, own))
        found.summaries.update(p for p in indirect if isinstance(p, Variable) and self._holders[p.name][1])
        name = relation.target.name
        outer = [own for own in found.all if own.across - set(design.axes(name))]
        if outer and isinstance(relation, Deterministic):
            plates, held = self._holders.get(name, (frozenset(), True))
            plates = plates.union(*(own.across for own in outer)).difference(design.axes(name))
            self._holders[name] = plates, held and all(own.expression in found.summaries for own in outer)

    def _is_summary(self, relation: Relation, reduction: Reduction) -> bool:
        design = self._design
        if reduction.local or reduction.across.isdisjoint(design.upstream[relation]):
            return False
        if relation in self._block or reduction.within.isdisjoint(design.plates):
            return True
        # Within one group, a function of both unknowns and covariates is a normalising constant, as in a softmax.
        read = self._lineage.ancestors(names_in([reduction.expression]), stop=self._fitted.random)
        covariates = {
            name
            for name in read & self._given - design.structural - {*self._fitted.random}
            if not design.coded_by(name)
        }
        return not (read & self._simulated or (covariates and not read <= self._fitted.constants | self._counters))

    @functools.cached_property
    def _counters(self) -> set[str]:
        return {counter for counters in self._design.counters.values() for counter in counters}

    def _repeats_a_summary(self, relation: Relation, reduction: Reduction) -> bool:
        """As the mean does in `intercept <- a - b * mean(x[])`, where the likelihood is centred on the same number."""
        names = names_in(reduction.reads) - self._design.structural - self._counters
        if relation in self._block and names and names <= set(self._fitted.random) - self._given:
            return True  # the new data has no responses for it to summarise
        if relation not in self._block and self._lineage.ancestors(names, self._fitted.random) & self._simulated:
            return False
        if reduction.local or not (candidates := [x for read, x in self._fitted_values if read & names]):
            return False
        values, known = self._value(relation, reduction.expression), np.concatenate(candidates)
        sizes = self.findings[relation].reductions.counts(reduction.across, reduction.keys)
        options = [values, *(values / size for own in sizes for size in self._value(relation, own)[:1])]
        return any(x.size and np.isin(np.float32(x), np.float32(known)).all() for x in options)

    @functools.cached_property
    def _fitted_values(self) -> list[tuple[set[str], np.ndarray]]:
        """For each summary, the variables that it is of and its values. A sum also stands for its mean."""
        found = []
        for relation in self._design.upstream.keys() & self.findings.keys():
            own, name = self.findings[relation], relation.target.name
            parts = [part for part in own.direct if part in own.summaries]
            parts += [relation.target] if self._holders.get(name, ((), False))[1] else []
            across = {plate for reduction in own.all for plate in reduction.across}
            sizes = [1, *(n for size in own.reductions.counts(across, ()) for n in self._value(relation, size)[:1])]
            for part in parts:
                read = self._lineage.ancestors(names_in([part]), self._fitted.random)
                found += [(read, self._value(relation, part) / size) for size in sizes]
        return found

    def _values(self, relation: Relation, expression: Expression) -> Iterator[np.ndarray]:
        """In the fitted model, with arbitrary numbers for the unknowns. The rows are along the last axis."""
        relations = scratch_copy(self._fitted.compiled.relations)
        for _, scope in layout.scoped(within(relation, self._design.relations[relation]), relations, Scope()):
            for _, value in by_shape(scope, lambda rows: Expressions(relations, rows)(expression)):
                node = value.dense().node
                for leaf in sorted(node.leaves - self._stand_ins.keys(), key=hash):
                    x = np.random.default_rng(len(self._stand_ins)).uniform(0.1, 0.9, leaf.size)
                    self._stand_ins[leaf] = np.round(x) + max(leaf.range.lower, 0) if leaf.range.whole else x
                yield Evaluator.on_host(self._stand_ins)(node).reshape(*value.shape, -1)

    def _value(self, relation: Relation, expression: Expression) -> np.ndarray:
        """Enough to tell whether two expressions are the same."""
        try:
            return np.concatenate([np.zeros(0), *(x.ravel() for x in self._values(relation, expression))])
        except ModelError:  # it has no value in the fitted model
            return np.zeros(0)

    def _first_row(self, relation: Relation, expression: Expression) -> np.ndarray:
        try:
            return next(self._values(relation, expression))[..., 0]
        except (ModelError, StopIteration):
            return np.zeros(())

    def of_each(self, names: Collection[str]) -> dict[Plate, Expression]:
        """The plates whose things each have a summary of their own in a relation of `names`, with such a summary."""
        return {
            plate: reduction.expression
            for relation, found in self.findings.items()
            if relation.target.name in names
            for reduction in found.direct.values()
            if reduction.expression in found.summaries
            for plate in reduction.within
        }
