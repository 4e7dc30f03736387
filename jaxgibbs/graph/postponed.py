"""Sums, differences and selections of a large batch's data that take little memory until something reads them whole.

The planner makes many that it only passes through: the weights of a Bernoulli density go from `y` and `1 - y` to their
negatives, and then to the sum of those. Each would otherwise be as large as the batch. Those of counts need
never be held at all, as a sampler can compute them from the counts with no rounding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import cast

import numpy as np

from jaxgibbs.graph import ranges
from jaxgibbs.graph.nodes import Apply, Constant, Node
from jaxgibbs.library.backend import NUMPY
from jaxgibbs.library.records import REAL, Domain
from jaxgibbs.numerics.blocks import LARGE, row_blocks, take_columns

_MOST_OPERATIONS = 6  # that are done again whenever a property of the values is wanted
_EXACT = Domain(-(2.0**24), 2.0**24, whole=True)  # the whole numbers that float32 holds
_BYTE = Domain(-128, 127, whole=True)


def postponed(node: Node) -> Constant | None:
    """A node without leaves as such a constant, or None if it is better computed at once."""
    is_sum = isinstance(node, Apply) and node.name in ("+", "-", "neg")
    if not is_sum or not all(isinstance(child, Constant) for child in node.children):
        return None
    own = Postponed(cast("Apply", node))
    return own if _is_large(own) and own.operations <= _MOST_OPERATIONS else None


def selected(data: Constant, positions: np.ndarray) -> Constant:
    """Some cells of each data set."""
    if not len(positions):
        return Constant(np.zeros((*shape_of(data)[:-1], 0)))
    if isinstance(data, SmallCounts):
        return SmallCounts(take_columns(data.cells, positions))
    table = data.value
    many = table.ndim == 2 and table.strides[0] and len(table) * len(positions) > LARGE
    if not (many and ranges.within(data.range, _BYTE)):
        return Constant(take_columns(table, positions))
    cells = np.empty((len(table), len(positions)), np.int8)
    for rows in row_blocks(cells):
        cells[rows] = take_columns(table[rows], positions)
    return SmallCounts(cells)


def holds_throughout(test: str, operands: Sequence[Node]) -> bool:
    """Whether the ranges of a large batch's data show that all pass a test, so that none need be read again."""
    if not any(isinstance(x, Constant) and _is_large(x) for x in operands):
        return False
    if test == "is_whole":
        return ranges.within(operands[0].range, _EXACT)
    is_order = test in ("<", "<=", ">", ">=") and all(isinstance(x, Constant) for x in operands)
    if not is_order or any(x.range == REAL for x in operands):  # they may hold NaN
        return False
    return bool(ranges.decide(test, operands[0].range, operands[1].range))


def shape_of(data: Constant) -> tuple[int, ...]:
    """Of its value, which this does not compute."""
    return data.shape if isinstance(data, Postponed) else held(data).shape


def held(data: Constant) -> np.ndarray:
    """Its numbers, in the type that holds them."""
    return data.cells if isinstance(data, SmallCounts) else data.value


def _is_large(data: Constant) -> bool:
    return len(shape := shape_of(data)) == 2 and math.prod(shape) > LARGE


class SmallCounts(Constant):
    """Data whose `cells` are held, and go to a device, as one byte each."""

    def __init__(self, cells: np.ndarray) -> None:
        Node.__init__(self, cells.shape[-1])
        self.cells, self.literal, self.finite, self.has_zero = cells, False, True, not cells.all()
        self.range = Domain(float(cells.min()), float(cells.max()), whole=True)

    @cached_property
    def value(self) -> np.ndarray:  # type: ignore[override]
        return self.cells.astype(float)


class Postponed(Constant):
    """The `function` of its `terms`."""

    def __init__(self, formula: Apply) -> None:
        Node.__init__(self, formula.size)
        self.literal, self.function = False, formula.function
        self.terms = cast("tuple[Constant, ...]", formula.children)
        self.shape: tuple[int, ...] = np.broadcast_shapes(*map(shape_of, self.terms))
        self.operations: int = 1 + sum(x.operations for x in self.terms if isinstance(x, Postponed))
        self._sources: set[Constant] = set()  # the data below it, less the literals
        for x in self.terms:
            self._sources |= x._sources if isinstance(x, Postponed) else set() if x.literal else {x}
        self._of_counts: bool = all(
            ranges.within(x.range, _EXACT) and (not isinstance(x, Postponed) or x._of_counts) for x in self.terms
        )

    @cached_property
    def is_exact(self) -> bool:
        """Whether its terms give the same values in any precision. One number throughout is cheaper as it is."""
        return self._of_counts and ranges.within(self.range, _EXACT) and not self._is_one_number

    @property
    def _is_one_number(self) -> bool:
        return self.range.lower == self.range.upper != 0  # a 0 may have either sign

    def _from(self, read: Callable[[Constant], np.ndarray]) -> np.ndarray:
        terms = (x._from(read) if isinstance(x, Postponed) else x.value if x.literal else read(x) for x in self.terms)
        with np.errstate(all="ignore"):
            return np.asarray(self.function.compute(NUMPY, *terms), float)

    def _blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        def block(rows: slice) -> np.ndarray:
            return self._from(lambda x: np.asarray(np.broadcast_to(held(x), self.shape)[rows], float))

        return ((rows, block(rows)) for rows in row_blocks(np.broadcast_to(0, self.shape)))

    @cached_property
    def value(self) -> np.ndarray:  # type: ignore[override]
        if self._is_one_number:
            return np.broadcast_to(np.full(self.size, self.range.lower), self.shape)
        whole = np.empty(self.shape)
        for rows, values in self._blocks():
            whole[rows] = values
        return whole

    @cached_property
    def range(self) -> Domain:  # type: ignore[override]
        if self._of_counts and len(self._sources) == 1:  # it is a + b y, which is extreme where y is
            return ranges.of_values(self._from(lambda y: np.array([y.range.lower, y.range.upper])))
        return ranges.union(ranges.of_values(values) for _, values in self._blocks())

    @cached_property
    def finite(self) -> bool:  # type: ignore[override]
        return math.isfinite(self.range.lower) and math.isfinite(self.range.upper)

    @cached_property
    def has_zero(self) -> bool:  # type: ignore[override]
        return not ranges.nonzero(self.range) and any((values == 0).any() for _, values in self._blocks())
