"""The rule for discrete unknowns that are independent, or form chains, given the rest.

They are summed out while the continuous unknowns around them move, and then redrawn exactly. An unbounded count is
summed over the block of integers that it is in, and slice sampling takes it from block to block, so nothing is cut off.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.linear import Part
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.kernels import forward
from jaxgibbs.kernels.noise import Noise
from jaxgibbs.kernels.schedule import Clock
from jaxgibbs.planner import enumeration
from jaxgibbs.planner.board import Board, Declined, Move, Tuning, Update, by_variable, leaves_of
from jaxgibbs.planner.paths import Paths, cell_numbers, cells_read, find_paths
from jaxgibbs.planner.slicing import bounds_of

NAME = "summing out"
_BLOCK = 20
_MOST_TRANSITIONS = 20_000_000


@dataclass(frozen=True)
class Tables:
    """Log weights of each cell's state, and of that with the state before. `rest` are the terms that read no cell."""

    nodes: list[Node]
    rest: list[Node]

    def mapped(self, change: Callable[[Node], Node]) -> Tables:
        return Tables([*map(change, self.nodes)], [*map(change, self.rest)])


class Collapse(Update):
    """The candidate states are leading axes on leaves, so what does not depend on them is computed once."""

    def __init__(self, board: Board, pieces: Sequence[Piece], paths: Paths) -> None:
        self.pieces, self._paths, self._position = pieces, paths, Index.of(paths.position)
        values = pieces[0].leaf.range
        self._states = int(min(enumeration.states(pieces[0]), 1e9))
        self._now, self._before = Leaf("state", 1, values), Leaf("state before", 1, values)
        self._slots = frozenset([self._now, self._before])
        self._tables = self.tables(board.terms(pieces), frozenset())
        self._chained = paths.shape[0] > 1
        self.title = f"exact draw among {self._states} values"
        if self._chained:
            self.title = f"forward filtering and backward sampling among {self._states} states"
        self.needs = [*self._tables.nodes, self._position]

    def _stand_ins(self, parity: int | None) -> g.Substitution:
        """Every cell as the current state, or only those whose step has the given parity."""
        values = {}
        for leaf, cells in cell_numbers(self.pieces).items():
            now = np.full(leaf.size, True) if parity is None else self._paths.step[cells] % 2 == parity
            values[leaf] = g.merge([(self._now, np.flatnonzero(now)), (self._before, np.flatnonzero(~now))])
        return g.Substitution(values)

    def tables(self, terms: Sequence[Node], moving: frozenset[Leaf]) -> Tables:
        step, position = self._paths.step, self._paths.position
        stand_ins = {parity: self._stand_ins(parity) for parity in (None, 0, 1)}
        parts: dict[bool, list[Part]] = {False: [], True: []}
        rest = []
        for term, (first, last) in zip(terms, cells_read(terms, self.pieces), strict=True):
            later = np.where(step[first] > step[last], first, last)
            for kind, rows in g.groups(np.where(first < 0, 3, np.where(first == last, 2, step[later] % 2))).items():
                if kind == 3:
                    rest.append(g.take(term, rows))
                else:
                    node = stand_ins[None if kind == 2 else kind](g.take(term, rows))
                    parts[kind < 2].append(Part.whole(node, position[later[rows]]))
        nodes = []
        for own in parts.values():
            varying, fixed = linear.split(own, self._slots)
            nodes.append(linear.add_up(varying, math.prod(self._paths.shape), moving))
            rest += [g.apply("*", part.weight, g.take(part.node, part.elements)) for part in fixed]
        return Tables(nodes, rest)

    def candidates(self, ev: Evaluator, tuning: Tuning) -> Evaluator:
        values = jnp.arange(self._states, dtype=ev.dtype) + self._now.range.lower
        return ev.given({self._now: values[:, None], self._before: values[:, None, None]})

    def _table(self, ev: Evaluator, tables: Tables) -> Any:
        (steps, lanes), states = self._paths.shape, self._states
        if not self._chained:
            return jnp.broadcast_to(ev(tables.nodes[0]), (states, lanes))
        table = jnp.broadcast_to(ev(tables.nodes[0]) + ev(tables.nodes[1]), (states, states, steps * lanes))
        return jnp.moveaxis(table.reshape(states, states, steps, lanes), 2, 0)

    def log_marginal(self, ev: Evaluator, tables: Tables) -> Any:
        """`ev` comes from `candidates`."""
        return (forward.sum_out_chains if self._chained else forward.sum_out)(self._table(ev, tables))

    def _lowest(self, ev: Evaluator, tuning: Tuning) -> Any:
        return self._now.range.lower

    def step(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> Move:
        table = self._table(self.candidates(ev, tuning), self._tables)
        chosen, possible = (forward.draw_chains if self._chained else forward.draw_states)(noise, table)
        x = ev.take(chosen.ravel(), self._position).astype(ev.dtype) + self._lowest(ev, tuning)
        return Move(
            {leaf: x[at[0] : at[-1] + 1] for leaf, at in cell_numbers(self.pieces).items()}, jnp.all(possible), tuning
        )


class CollapseCounts(Collapse):
    """Independent counts. The blocks are laid from an anchor, which warm-up puts so that one block holds most mass."""

    def __init__(self, board: Board, pieces: Sequence[Piece], paths: Paths) -> None:
        self._outside = Leaf("outside", paths.lane.size, finite=False)
        super().__init__(board, pieces, paths)
        self._states, self._fixed = _BLOCK, [g.concat([piece.leaf for piece in pieces]), *bounds_of(pieces)]
        self.title, self.needs = f"exact draw within a block of {_BLOCK} counts", [*self.needs, *self._fixed]

    def _stand_ins(self, parity: int | None) -> g.Substitution:
        self._slots = leaves_of(self.pieces)
        return g.Substitution({})

    def tables(self, terms: Sequence[Node], moving: frozenset[Leaf]) -> Tables:
        tables = super().tables(terms, moving)
        return replace(tables, nodes=[g.apply("+", tables.nodes[0], self._outside), tables.nodes[1]])

    def initial_tuning(self) -> Tuning:
        return {name: np.zeros(self._outside.size) for name in ("anchor", "sum")} | {"count": np.zeros(1)}

    def _lowest(self, ev: Evaluator, tuning: Tuning) -> Any:
        return tuning["anchor"] + _BLOCK * jnp.floor((ev(self._fixed[0]) - tuning["anchor"] + 0.5) / _BLOCK)

    def candidates(self, ev: Evaluator, tuning: Tuning) -> Evaluator:
        values = self._lowest(ev, tuning) + jnp.arange(_BLOCK, dtype=ev.dtype)[:, None]
        inside = jnp.clip(values, *map(ev, self._fixed[1:]))
        given = {leaf: inside[:, at[0] : at[-1] + 1] for leaf, at in cell_numbers(self.pieces).items()}
        return ev.given(given | {self._outside: jnp.where(inside == values, 0.0, -jnp.inf)})

    def step(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> Move:
        learned = {"sum": tuning["sum"] + ev(self._fixed[0]), "count": tuning["count"] + 1}
        return replace(super().step(ev, tuning, noise, clock), tuning=tuning | learned)

    def retune(self, xp: Any, tuning: Tuning, clock: Clock) -> Tuning:
        mean = xp.mean(tuning["sum"] / tuning["count"], axis=1, keepdims=True)
        anchor = xp.maximum(xp.round(mean - 0.4 * _BLOCK), self._now.range.lower)
        return {"anchor": anchor + 0 * tuning["sum"], "sum": 0 * tuning["sum"], "count": 0 * tuning["count"]}


def _paths(board: Board, pieces: list[Piece]) -> Paths:
    finite = enumeration.is_enumerable(board, pieces)
    if finite and len({piece.leaf.range for piece in pieces}) > 1:
        raise Declined("it interacts with discrete unknowns that take other values")
    paths = find_paths(board.terms(pieces), pieces)
    if paths.shape[0] > 1 and (not finite or enumeration.states(pieces[0]) ** 2 * paths.step.size > _MOST_TRANSITIONS):
        raise Declined("it forms a chain with too many values")
    if not finite and all(leaf.range.whole for leaf in board.blanket(pieces)):
        raise Declined("no continuous unknown would gain from it")
    return paths


def rule(board: Board) -> None:
    """Takes the largest variables first. One that shares a density with an earlier set must join that set."""
    sets: list[tuple[list[Piece], Paths]] = []
    variables = by_variable(piece for piece in board.open if piece.discrete)
    for pieces in sorted(variables, key=lambda pieces: -sum(piece.leaf.size for piece in pieces)):
        near = [own for own in sets if board.blanket(pieces) & leaves_of(own[0])]
        joined = [piece for own in near for piece in own[0]] + pieces
        try:
            sets = [own for own in sets if not any(own is other for other in near)] + [(joined, _paths(board, joined))]
        except Declined as reason:
            board.decline(NAME, pieces, reason)
    for pieces, paths in sets:
        if enumeration.is_enumerable(board, pieces):
            board.add(Collapse(board, pieces, paths))
        else:
            board.add(CollapseCounts(board, pieces, paths), claimed=[])
