"""Simulates the unknowns that no update needs, parents first."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgibbs.compiler.calls import DistributionCall
from jaxgibbs.compiler.factors import Interval, exclusive, intersect, parameter_checks
from jaxgibbs.compiler.layout import Statement
from jaxgibbs.errors import ModelError
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Leaf, Node, Signature
from jaxgibbs.graph.symbolic import Value
from jaxgibbs.library import truncation
from jaxgibbs.library.records import Array
from jaxgibbs.numerics.random_stream import RandomStream


@dataclass(frozen=True)
class Simulation:
    """Rows to draw from a law, within the evidence. In a batch, `data` takes the place of a draw where it is not NA."""

    leaf: Leaf
    statement: Statement
    rows: np.ndarray
    law: DistributionCall
    evidence: Interval
    data: Node | None

    @functools.cached_property
    def draw(self) -> Node:
        """NaN in the rows whose parameters are invalid."""
        law, record, count = self.law, self.law.distribution, self.rows.size
        if record.draw is None:
            problem = (
                f"{self.statement.label(int(self.rows[0]))} has the improper prior {record.name} and no data below it"
            )
            raise ModelError(problem, self.statement.relation.span, "Give it a proper prior.")
        interval = intersect(exclusive(law), self.evidence)
        valid = Value(g.all_of(check.holds for check in parameter_checks(self.statement, law, count)))
        known = Value(self.data or g.literal(np.nan, self.leaf.size // count), law.shape)
        values = [valid, known, *(end or valid for end in interval), *law.parameters]

        def formula(
            xp: Any, noise: RandomStream, valid: Array, known: Array, lower: Array, upper: Array, *rest: Array
        ) -> Array:
            if interval == (None, None):
                x = record.draw(xp, noise, *rest)  # type: ignore[misc]
            else:
                x = truncation.draw_between(xp, noise, record, interval[0] and lower, interval[1] and upper, *rest)
            x = xp.where(valid[(..., *[None] * len(law.shape))] != 0, x, np.nan)
            return x if self.data is None else xp.where(xp.isnan(known), x, known)

        shapes = tuple(value.shape for value in values)
        signature = Signature(record.name, formula, shapes, law.shape, self.leaf.range, random=True)
        return g.rowwise(signature, [value.expanded().node for value in values], count)
