"""Finds the expressions that read across a plate, such as `mean(x[])`, `ones %*% x` or the last of a running total."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from jaxgibbs.compiler.expressions import Expressions
from jaxgibbs.compiler.plates import Plate
from jaxgibbs.compiler.scope import Scope
from jaxgibbs.errors import ModelError
from jaxgibbs.graph.nodes import Leaf, ordered
from jaxgibbs.graph.symbolic import Value
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Call, Chain, Expression, Relation, Variable
from jaxgibbs.predict.design import Design
from jaxgibbs.predict.fitted import FittedModel
from jaxgibbs.predict.rewriting import is_range, measures, names_in, right_side

Axes = tuple[Plate | None, ...]


@dataclass(frozen=True)
class Key:
    """What makes an expression differ between the rows of its loops: a counter `j`, or a code such as `clinic[i]`."""

    expression: Variable
    plate: Plate | None

    @property
    def text(self) -> str:
        return "".join(self.expression.span.text.split())


@dataclass(frozen=True)
class Reduction:
    """An expression that reads cells along the plates `across`, and has no axis there itself.

    `reads` are its references along those plates. Its `keys` say which part it is of, as `j` does in `mean(x[, j])`,
    and `within` has their plates. It is `local` if it belongs to one case: a case's own history or neighbours, as in
    `sum(x[1:t])`, or its own row of a design matrix, as in `inprod(Z[i, ], u[])`.
    """

    expression: Expression
    across: frozenset[Plate]
    reads: tuple[Variable, ...]
    keys: tuple[Key, ...]
    within: frozenset[Plate]
    local: bool


class Reductions:
    """`found` has those of one relation that are across any plate of the design."""

    def __init__(self, fitted: FittedModel, design: Design, relation: Relation) -> None:
        self._fitted, self._design, self._relation = fitted, design, relation
        self._counters = design.counters[relation]
        self.parts = ordered(right_side(relation), walk.children)
        self.axes: dict[Expression, Axes] = {}
        self.found: dict[Expression, Reduction] = {}
        for part in self.parts:
            self.axes[part], lost = self._axes(part)
            if across := design.plates.intersection(lost):
                self.found[part] = self._reduction(part, frozenset(across))

    def is_counter(self, expression: Expression) -> bool:
        return isinstance(expression, Variable) and expression.subscripts is None and expression.name in self._counters

    def keys(self, expressions: Iterable[Expression | None]) -> list[Key]:
        def plate_of(part: Expression) -> Plate | None:
            if isinstance(part, Variable) and not self.axes[part] and names_in([part]) & self._counters.keys():
                return self._counters[part.name] if self.is_counter(part) else self._design.coded_by(part.name)
            return None

        parts = ordered(filter(None, expressions), lambda part: () if plate_of(part) else walk.children(part))
        return [Key(p, plate_of(p)) for p in parts if isinstance(p, Variable) and (plate_of(p) or self.is_counter(p))]

    def _axes(self, expression: Expression) -> tuple[Axes, Sequence[Plate | None]]:
        """The plates of the axes of a value, and the plates that it reads across."""
        operands = [self.axes[child] for child in walk.children(expression)]
        if isinstance(expression, Variable):
            return ((), ()) if self.is_counter(expression) else self._of_reference(expression)
        if is_range(expression):
            ends = names_in(walk.children(expression)[1:])
            return (next((plate for plate, sizes in self._design.sizes.items() if sizes & ends), None),), ()
        if isinstance(expression, Chain):
            axes, lost = operands[0], list[Plate | None]()
            for (symbol, _), right in zip(expression.rest, operands[1:], strict=True):
                if symbol == "%*%" and axes and right:
                    axes, lost = axes[:-1] + right[1:], [*lost, axes[-1], right[0]]
                else:
                    axes = self._widest([axes, right])
            return axes, lost
        if isinstance(expression, Call) and any(operands):
            if measures(expression) or self._gives_a_scalar(expression, operands):
                return (), [plate for axes in operands for plate in axes]
            return self._widest(operands)[:: -1 if expression.name == "t" else 1], ()
        if isinstance(expression, Call) and expression.name == "rep":
            count = names_in(expression.arguments[1:])
            return (next((plate for plate, sizes in self._design.sizes.items() if sizes & count), None),), ()
        return (), ()

    def _widest(self, operands: Sequence[Axes]) -> Axes:
        return max(operands, key=lambda axes: (len(axes), len(self._design.plates.intersection(axes))))

    def _gives_a_scalar(self, call: Call, operands: Sequence[Axes]) -> bool:
        """The compiler is asked, so that a user's function counts as any other does."""
        values = [Value(Leaf("argument", 2 ** len(axes)), (2,) * len(axes)) for axes in operands]
        try:
            return not Expressions(self._fitted.compiled.relations, Scope()).call(call.name, values, call.span).shape
        except ModelError:
            return False

    def _of_reference(self, variable: Variable) -> tuple[Axes, list[Plate]]:
        axes: Axes = ()
        picked = []
        for plate, subscript in self._design.subscripts(variable):
            if subscript is None or is_range(subscript):
                axes += (plate,)
            elif self.axes[subscript]:
                axes += self.axes[subscript]
            elif self._picks(variable, plate, subscript):
                picked.append(plate)
        return axes, picked

    def _picks(self, variable: Variable, plate: Plate, subscript: Expression) -> bool:
        """Whether one fixed case stands for all, as in `x[i] - x[1]` or at the end of a running total."""
        design, fitted = self._design, self._fitted
        if plate not in design.plates or variable.name in fitted.random:
            return False
        if not names_in([subscript]) - self._counters.keys() <= fitted.constants:
            return False
        rows = (design.cases - design.groups) | {plate}
        if any(key.plate in rows for key in self.keys(variable.subscripts or ())):
            return False
        # `mu[1] <- b * x[1]` is the first case's own relation.
        target = design.subscripts(self._relation.target)
        if any(own is plate and not (at is None or names_in([at]) & self._counters.keys()) for own, at in target):
            return False
        return plate in design.cases or variable.name not in fitted.compiled.data.values

    def _reduction(self, expression: Expression, across: frozenset[Plate]) -> Reduction:
        design = self._design
        below = ordered([expression], lambda e: () if e is not expression and e in self.found else walk.children(e))
        reads = [
            part
            for part in below
            if isinstance(part, Variable) and (part is expression or across.intersection(self.axes[part]))
        ]
        keys = self.keys(subscript for variable in reads for subscript in variable.subscripts or ())
        within = {plate for plate in (*(key.plate for key in keys), *self.axes[expression]) if plate}
        of_groups = across.isdisjoint(design.cases) and across <= design.groups
        local = bool(within & across) or (of_groups and bool(within & design.cases))
        keys += [key for key in self.keys([expression]) if key.plate in design.groups - across]
        within.update(key.plate for key in keys if key.plate)
        return Reduction(expression, across, tuple(reads), tuple(keys), frozenset(within), local)

    def _scalars(self, parts: Iterable[Expression]) -> list[Variable]:
        return [p for p in parts if isinstance(p, Variable) and not self.axes[p] and not self.is_counter(p)]

    def sizes(self, plates: Collection[Plate]) -> set[Expression]:
        """The references to the number of things on some plates."""
        names = {name for plate in plates for name in self._design.sizes.get(plate, ())}
        return {part for part in self._scalars(self.parts) if part.name in names and not self.keys([part])}

    def counts(self, plates: Collection[Plate], keys: Iterable[Key]) -> set[Expression]:
        """The divisors that count the terms of a sum across some plates, or of its part with the given keys."""
        design, fitted, texts = self._design, self._fitted, {key.text for key in keys}
        chains = (part for part in self.parts if isinstance(part, Chain))
        divisors = ordered((e for chain in chains for symbol, e in chain.rest if symbol == "/"), walk.children)
        totals = [design.last_observed[plate] for plate in plates if plate in design.last_observed]
        found = self.sizes(plates).intersection(divisors)
        for part in self._scalars(divisors) if plates else ():
            if own := {key.text for key in self.keys(walk.children(part))}:
                counts = own <= texts and (part.name in design.structural or design.counts_members(part.name))
            else:
                counts = (
                    part.name in fitted.constants
                    and not part.subscripts
                    and fitted.constant(part.name).item() in totals
                )
            if counts:
                found.add(part)
        return found
