"""The rule for discrete unknowns that, given the rest, are independent or form chains or small groups.

They are summed out while the continuous unknowns around them move, and then redrawn exactly. An unbounded count is
summed over the block of integers that it is in, and slice sampling takes it from block to block, so nothing is cut off.
"""

from __future__ import annotations

import functools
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
from jaxgibbs.graph.symbolic import Value, opaque
from jaxgibbs.kernels import forward, schedule
from jaxgibbs.kernels.noise import Noise
from jaxgibbs.kernels.schedule import Clock
from jaxgibbs.library.records import Array
from jaxgibbs.planner import enumeration
from jaxgibbs.planner.board import Board, Declined, Move, Tuning, Update, by_variable, leaves_of
from jaxgibbs.planner.paths import Paths, cell_numbers, cells_read, find_groups, find_paths
from jaxgibbs.planner.slicing import bounds_of

NAME = "summing out"
_BLOCK = 20
_SPELLED_OUT = 4
_JOINT_STATES, _JOINT_STATES_OF_MANY, _MOST_JOINT_WORK = 32, 512, 1_000_000
_MOST_TRANSITIONS = 20_000_000


@dataclass(frozen=True)
class Tables:
    """Log weights of each cell's state, and of that with the state before. `rest` are the terms that read no cell."""

    nodes: list[Node]
    rest: list[Node]


def _log_sum(xp: Any, *weights: Array) -> Array:
    return functools.reduce(xp.logaddexp, [xp.where(weight < np.inf, weight, -np.inf) for weight in weights])


class Collapse(Update):
    """The candidate states are leading axes on leaves, so what does not depend on them is computed once."""

    name = "collapse"
    is_complete = True  # sums over all states, so that the sum does not depend on the current ones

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

    def _cells_read(self, terms: Sequence[Node]) -> list[np.ndarray]:
        return cells_read(terms, self.pieces)

    def tables(self, terms: Sequence[Node], moving: frozenset[Leaf]) -> Tables:
        step, position = self._paths.step, self._paths.position
        stand_ins = {parity: self._stand_ins(parity) for parity in (None, 0, 1)}
        parts: dict[bool, list[Part]] = {False: [], True: []}
        rest = []
        for term, (first, last) in zip(terms, self._cells_read(terms), strict=True):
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

    def _decoded(self, ev: Evaluator, tuning: Tuning, state: Any) -> Any:
        """Each cell's value when its lane is in the state with this number."""
        return state + self._now.range.lower

    def marginal_terms(self, terms: Sequence[Node]) -> list[Node] | None:
        """The terms with these cells summed out, as nodes, if they are independent and have few states."""
        if self._chained or self._states > _SPELLED_OUT:
            return None
        tables = self.tables(terms, frozenset())
        states = [g.Substitution({self._now: g.literal(self._now.range.lower + k)}) for k in range(self._states)]
        return [*tables.rest, opaque("sum out", _log_sum, [Value(state(tables.nodes[0])) for state in states]).node]

    def step(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> Move:
        table = self._table(self.candidates(ev, tuning), self._tables)
        chosen, possible = (forward.draw_chains if self._chained else forward.draw_states)(noise, table)
        x = self._decoded(ev, tuning, ev.take(chosen.ravel(), self._position).astype(ev.dtype))
        return Move(
            {leaf: x[at[0] : at[-1] + 1] for leaf, at in cell_numbers(self.pieces).items()}, jnp.all(possible), tuning
        )


class _Coded(Collapse):
    """Independent lanes in which a state's number is not simply the value of a cell. Some numbers may be unused."""

    def __init__(self, board: Board, pieces: Sequence[Piece], lanes: np.ndarray) -> None:
        paths = Paths(np.zeros_like(lanes), lanes)
        self._outside = Leaf("outside", paths.shape[1], finite=False)
        super().__init__(board, pieces, paths)
        self._bounds = bounds_of(pieces)
        self.needs = [*self.needs, *self._bounds]

    def _stand_ins(self, parity: int | None) -> g.Substitution:
        self._slots = leaves_of(self.pieces)
        return g.Substitution({})

    def _cells_read(self, terms: Sequence[Node]) -> list[np.ndarray]:
        return [table[[0, 0]] for table in cells_read(terms, self.pieces, math.inf)]

    def tables(self, terms: Sequence[Node], moving: frozenset[Leaf]) -> Tables:
        tables = super().tables(terms, moving)
        return replace(tables, nodes=[g.apply("+", tables.nodes[0], self._outside), tables.nodes[1]])

    def marginal_terms(self, terms: Sequence[Node]) -> None:
        return None

    def candidates(self, ev: Evaluator, tuning: Tuning) -> Evaluator:
        values = self._decoded(ev, tuning, jnp.arange(self._states, dtype=ev.dtype)[:, None])
        inside = jnp.clip(values, *map(ev, self._bounds))
        given = {leaf: inside[:, at[0] : at[-1] + 1] for leaf, at in cell_numbers(self.pieces).items()}
        unused = ev.segment((inside != values).astype(ev.dtype), self._position, self._outside.size)
        return ev.given(given | {self._outside: jnp.where(unused > 0, -jnp.inf, 0.0)})


class CollapseGroups(_Coded):
    """Small groups, such as an animal's whole history. The cells of a group are the digits of its state."""

    def __init__(self, board: Board, pieces: Sequence[Piece], groups: np.ndarray) -> None:
        super().__init__(board, pieces, groups)
        radix, order = _radices(pieces), np.argsort(groups, kind="stable")
        logs = np.cumsum(np.log(radix[order])) - np.log(radix[order])
        unit = np.empty(radix.size)
        unit[order] = np.round(np.exp(logs - logs[np.searchsorted(groups[order], groups[order])]))
        self._states = int((unit * radix).max())
        # The leading digit does not wrap round, so that a smaller group's spare numbers fall outside its bounds.
        radix[order[np.cumsum(np.bincount(groups)) - 1]] = self._states
        self._digits = g.constant(unit), g.constant(radix)
        self.title, self.needs = f"exact draw among {self._states} joint values", [*self.needs, *self._digits]

    def _decoded(self, ev: Evaluator, tuning: Tuning, state: Any) -> Any:
        unit, radix = map(ev, self._digits)
        quotient = jnp.floor((state + 0.5) / unit)
        return ev(self._bounds[0]) + quotient - radix * jnp.floor((quotient + 0.5) / radix)


class CollapseCounts(_Coded):
    """Independent counts. The blocks are laid from an anchor, which warm-up puts so that one block holds most mass."""

    is_complete, pools = False, schedule.ENDS

    def __init__(self, board: Board, pieces: Sequence[Piece], lanes: np.ndarray) -> None:
        super().__init__(board, pieces, lanes)
        self._states, self._counts = _BLOCK, g.concat([piece.leaf for piece in pieces])
        self.title, self.needs = f"exact draw within a block of {_BLOCK} counts", [*self.needs, self._counts]

    def initial_tuning(self) -> Tuning:
        return {name: np.zeros(self._outside.size) for name in ("anchor", "sum")} | {"count": np.zeros(1)}

    def _decoded(self, ev: Evaluator, tuning: Tuning, state: Any) -> Any:
        return state + tuning["anchor"] + _BLOCK * jnp.floor((ev(self._counts) - tuning["anchor"] + 0.5) / _BLOCK)

    def step(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> Move:
        learned = {"sum": tuning["sum"] + ev(self._counts), "count": tuning["count"] + 1}
        return replace(super().step(ev, tuning, noise, clock), tuning=tuning | learned)

    def retune(self, xp: Any, tuning: Tuning, clock: Clock) -> Tuning:
        mean = xp.mean(tuning["sum"] / tuning["count"], axis=1, keepdims=True)
        anchor = xp.maximum(xp.round(mean - 0.4 * _BLOCK), self._now.range.lower)
        return {"anchor": anchor + 0 * tuning["sum"], "sum": 0 * tuning["sum"], "count": 0 * tuning["count"]}


def _radices(pieces: Sequence[Piece]) -> np.ndarray:
    return np.concatenate([np.full(piece.leaf.size, enumeration.states(piece)) for piece in pieces])


def _in_chains(board: Board, pieces: list[Piece]) -> Callable[[], Collapse]:
    paths = find_paths(board.terms(pieces), pieces)
    if enumeration.is_enumerable(board, pieces):
        if len({piece.leaf.range for piece in pieces}) > 1:
            raise Declined("it interacts with discrete unknowns that take other values")
        if paths.shape[0] == 1 or enumeration.states(pieces[0]) ** 2 * paths.step.size <= _MOST_TRANSITIONS:
            return functools.partial(Collapse, board, pieces, paths)
    if paths.shape[0] > 1:
        raise Declined("it forms a chain with too many values")
    if all(leaf.range.whole for leaf in board.blanket(pieces)):
        raise Declined("no continuous unknown would gain from it")
    return functools.partial(CollapseCounts, board, pieces, paths.lane)


def _way(board: Board, pieces: list[Piece]) -> Callable[[], Collapse]:
    """What makes the update, once the set of pieces is final."""
    try:
        return _in_chains(board, pieces)
    except Declined:
        terms = board.terms(pieces)
        groups = find_groups(terms, pieces)
        most = _JOINT_STATES_OF_MANY if groups.max() >= 10 else _JOINT_STATES
        most = min(most, max(4, _MOST_JOINT_WORK // sum(term.size for term in terms)))
        if np.bincount(groups, np.log(_radices(pieces))).max() > math.log(most + 0.5):
            raise
        return functools.partial(CollapseGroups, board, pieces, groups)


def rule(board: Board) -> None:
    """Takes the largest variables first. One that shares a density with an earlier set must join that set."""
    sets: dict[tuple[Piece, ...], Callable[[], Collapse]] = {}
    variables = by_variable(piece for piece in board.open if piece.discrete)
    for pieces in sorted(variables, key=lambda pieces: -sum(piece.leaf.size for piece in pieces)):
        near = [own for own in sets if board.blanket(pieces) & leaves_of(own)]
        joined = [piece for own in near for piece in own] + pieces
        try:
            sets = {own: way for own, way in sets.items() if own not in near} | {tuple(joined): _way(board, joined)}
        except Declined as reason:
            board.decline(NAME, pieces, reason)
    for way in sets.values():
        update = way()
        board.add(update, claimed=None if update.is_complete else [])
