"""Records which sizes and values differ between the data sets of a batch, for the padding in `ragged.py`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from jaxgibbs.errors import Span
from jaxgibbs.graph.nodes import ordered
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import (
    Call,
    Deterministic,
    Expression,
    Number,
    Program,
    Variable,
)

# For each axis of a value, the data set's own length, or None where all the data sets have the same.
Axes = tuple[Expression | None, ...]


def extents_name(name: str) -> str:
    """The name of the array that has each data set's own extents of a variable. No model can spell it."""
    return f"dim({name})"


class Differences:
    """What differs between the data sets of a batch: the lengths of which axes, and the values of which variables.

    `data` and `batched` gain an array of extents for each variable whose shape differs.
    """

    def __init__(
        self,
        program: Program,
        data: Mapping[str, np.ndarray],
        batched: Collection[str],
        extents: Mapping[str, np.ndarray],
    ) -> None:
        self.data, self.batched = dict(data), set(batched)
        self.shapes = {name: x.shape[name in batched :] for name, x in data.items()}  # once padded
        self.axes: dict[str, Axes] = {}
        self._varying = {name for name in batched if not _is_shared(data[name])}
        span = Span(program.source, 0, 0)
        for name, shape in self.shapes.items():
            self.note_extents(name, extents.get(name, np.array([shape])), span)
        self._vary_with_parents(program)

    def note_extents(self, name: str, extents: np.ndarray, span: Span) -> None:
        """Records a variable's own shape in each data set, given with the axes (data set, axis)."""
        differs, key = (extents != extents[0]).any(axis=0), extents_name(name)
        self.axes[name] = tuple(
            Variable(key, (Number(k + 1, span),), span) if own else None for k, own in enumerate(differs)
        )
        if differs.any():
            self.data[key] = extents.astype(float)
            self.batched.add(key)
            self._varying |= {name, key}

    def _vary_with_parents(self, program: Program) -> None:
        children: dict[str, set[str]] = {}
        for relation, loops in walk.relations(program.model):
            if isinstance(relation, Deterministic):
                for expression in (relation.value, *(loop.values for loop in loops)):
                    for variable in walk.variables(expression):
                        children.setdefault(variable.name, set()).add(relation.target.name)
        self._varying = set(ordered(self._varying, lambda name: children.get(name, ())))

    def varies(self, expression: Expression, counters: Iterable[str]) -> bool:
        """Whether its value may differ between the data sets, inside the loops of some `counters`."""
        return not self._varying.isdisjoint(_value_names(expression).difference(counters))


def _value_names(expression: Expression) -> set[str]:
    """The variables whose values it reads. `length(x)` reads none."""

    def below(part: Expression) -> Sequence[Expression]:
        if isinstance(part, Call) and part.name in ("length", "dim"):
            return [child for argument in part.arguments for child in walk.children(argument)]
        return walk.children(part)

    return {part.name for part in ordered([expression], below) if isinstance(part, Variable)}


def _is_shared(x: np.ndarray) -> bool:
    return np.array_equal(x, np.broadcast_to(x[0], x.shape), equal_nan=True)
