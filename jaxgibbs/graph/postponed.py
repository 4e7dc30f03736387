"""Sums and differences of a large batch's data that take no memory until something reads them whole.

The planner makes many that it only passes through: the weights of a Bernoulli density go from `y` and `1 - y` to their
negatives, and then to the sum of those. Each would otherwise be as large as the batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import cast

import numpy as np

from jaxgibbs.graph import ranges
from jaxgibbs.graph.nodes import Apply, Constant, Node
from jaxgibbs.library.backend import NUMPY
from jaxgibbs.library.records import Domain
from jaxgibbs.numerics.blocks import LARGE, row_blocks

_MOST_OPERATIONS = 6  # that are done again whenever a property of the values is wanted


def postponed(node: Node) -> Constant | None:
    """A node without leaves as such a constant, or None if it is better computed at once."""
    is_sum = isinstance(node, Apply) and node.name in ("+", "-", "neg")
    if not is_sum or not all(isinstance(child, Constant) for child in node.children):
        return None
    own = _Postponed(cast("Apply", node))
    pays = len(own.shape) == 2 and math.prod(own.shape) > LARGE and own.operations <= _MOST_OPERATIONS
    return own if pays else None


class _Postponed(Constant):
    def __init__(self, formula: Apply) -> None:
        Node.__init__(self, formula.size)
        self.literal, self._function = False, formula.function
        self._terms = cast("tuple[Constant, ...]", formula.children)
        shapes = (x.shape if isinstance(x, _Postponed) else x.value.shape for x in self._terms)
        self.shape: tuple[int, ...] = np.broadcast_shapes(*shapes)
        self.operations: int = 1 + sum(x.operations for x in self._terms if isinstance(x, _Postponed))

    def _rows(self, rows: slice) -> np.ndarray:
        terms = (
            x._rows(rows) if isinstance(x, _Postponed) else np.broadcast_to(x.value, self.shape)[rows]
            for x in self._terms
        )
        with np.errstate(all="ignore"):
            return np.asarray(self._function.compute(NUMPY, *terms), float)

    def _blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        return ((rows, self._rows(rows)) for rows in row_blocks(np.broadcast_to(0, self.shape)))

    @cached_property
    def value(self) -> np.ndarray:  # type: ignore[override]
        if self.range.lower == self.range.upper != 0:  # a 0 may have either sign
            return np.broadcast_to(np.full(self.size, self.range.lower), self.shape)
        whole = np.empty(self.shape)
        for rows, values in self._blocks():
            whole[rows] = values
        return whole

    @cached_property
    def range(self) -> Domain:  # type: ignore[override]
        return ranges.union(ranges.of_values(values) for _, values in self._blocks())

    @cached_property
    def finite(self) -> bool:  # type: ignore[override]
        return math.isfinite(self.range.lower) and math.isfinite(self.range.upper)
