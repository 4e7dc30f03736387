"""Unknowns that bound each other, as in `a ~ dunif(0, b)` with `b ~ dunif(a, 1)`.

WinBUGS takes each such relation as the node's prior given the others. The joint prior with those conditionals is the
product of the unbounded densities, on the region where all the bounds hold. There is no division by a mass.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.compiler.calls import DistributionCall
from jaxgibbs.compiler.cycles import on_cycles
from jaxgibbs.compiler.layout import Statement
from jaxgibbs.errors import ModelError
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.graph.symbolic import Value
from jaxgibbs.language.syntax import Stochastic
from jaxgibbs.library.continuous import FLAT, UNIFORM

Laws = dict[Statement, list[tuple[np.ndarray, DistributionCall]]]


def _as_bounded(law: DistributionCall) -> DistributionCall:
    if law.distribution is UNIFORM and not (law.lower or law.upper):
        return DistributionCall(FLAT, (), (), law.parameters[0], law.parameters[1])
    return law


def _moves(value: Value | None) -> bool:
    return value is not None and any(node.leaves for node in value.nodes)


def with_mutual_bounds(laws: Laws, leaves: Mapping[Statement, Leaf]) -> Laws:
    """The laws, with the rows that bound each other set apart and marked."""
    ends: list[tuple[Statement, np.ndarray, Node]] = []
    for statement, parts in laws.items():
        for rows, law in parts:
            law = _as_bounded(law)
            ends += [(statement, rows, end.flat(rows.size)) for end in (law.lower, law.upper) if end and _moves(end)]
    bounded = {leaves[statement]: statement for statement, _, _ in ends}
    if all(node.leaves.isdisjoint(bounded) for _, _, node in ends):
        return laws
    # Only what is on a cycle is listed cell by cell, as a bound may read very many cells.
    graph, first = depends.element_graph([(leaves[own], rows, node) for own, rows, node in ends])
    tails, heads = graph.nonzero()
    circular = on_cycles(tails, heads, graph.shape[0]) >= 0
    tied = {bounded[leaf]: own for leaf, at in first.items() if (own := circular[at : at + leaf.size]).any()}
    if not tied:
        return laws
    _check_mutual(tied, ends, leaves)
    return laws | {own: [x for rows, law in laws[own] for x in _split(own, rows, law, tied[own])] for own in tied}


def _split(
    statement: Statement, rows: np.ndarray, law: DistributionCall, tied: np.ndarray
) -> list[tuple[np.ndarray, DistributionCall]]:
    def part(at: np.ndarray) -> DistributionCall:
        return law.changed(lambda value: value.subset(at))

    inside, outside = np.flatnonzero(tied[rows]), np.flatnonzero(~tied[rows])
    parts = [(rows[outside], part(outside))] if outside.size else []
    if inside.size:
        own = _as_bounded(part(inside))
        assert isinstance(statement.relation, Stochastic)
        if not own.censored and any(map(_moves, own.parameters)):
            problem = f"{statement.label(int(rows[inside[0]]))} is truncated by nodes that it bounds in turn, "
            remedy = "Draw the values without bounds and sort() them, or bound each by the one before it only."
            raise ModelError(problem + "and its parameters are unknown", statement.relation.span, remedy)
        parts.append((rows[inside], replace(own, censored=False, mutual=True)))
    return parts


def _check_mutual(
    tied: Mapping[Statement, np.ndarray],
    ends: list[tuple[Statement, np.ndarray, Node]],
    leaves: Mapping[Statement, Leaf],
) -> None:
    """A bound that only one of two nodes states leaves their conditionals with no joint distribution."""
    cells = [(statement, int(row)) for statement, own in tied.items() for row in np.flatnonzero(own)]
    count, start = len(cells), 0
    units = {leaf: np.full(leaf.size, count) for leaf in leaves.values()}  # one last unit for all other unknowns
    for statement, own in tied.items():
        units[leaves[statement]][own] = start + np.arange(own.sum())
        start += int(own.sum())
    pairs = []
    for statement, rows, node in ends:
        if statement in tied and (at := np.flatnonzero(tied[statement][rows])).size:
            readers, read = depends.reads([g.take(node, at)], units, count + 1)[0].nonzero()
            pairs.append((units[leaves[statement]][rows[at[readers]]], read))
    tails, heads = (np.concatenate(side) for side in zip(*pairs, strict=True))
    reading = sparse.csr_array((np.ones(tails.size, bool), (tails, heads)), shape=(count + 1, count + 1))
    one_way = np.r_[(reading > reading.T).nonzero()[0], np.flatnonzero(reading.diagonal())]
    if one_way.size:
        statement, row = cells[one_way[0]]
        problem = f"there is a directed cycle through the bounds of {statement.label(row)}"
        remedy = "Nodes may bound each other only in pairs: every unknown in its bounds must have it in theirs."
        raise ModelError(problem, statement.relation.span, remedy)
