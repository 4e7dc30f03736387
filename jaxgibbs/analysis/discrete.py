"""Sums over discrete unknowns that, given the rest, are independent or form chains, with every state of every cell.

The candidate states are leading axes on leaves, so what does not depend on them is computed once, and nothing is looked
up or listed beforehand. `elimination.py` covers every other shape, and these too where units can share their work.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgibbs.analysis.cost import operations
from jaxgibbs.analysis.latents import bounds_of, cell_numbers, leaves_of
from jaxgibbs.analysis.marginalization import Marginalization, Tables
from jaxgibbs.analysis.paths import Paths, cells_read
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index, ranks_within
from jaxgibbs.graph.linear import Part
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.graph.symbolic import Value, opaque
from jaxgibbs.library.records import Array
from jaxgibbs.numerics import forward
from jaxgibbs.numerics.random_stream import RandomStream

_SPELLED_OUT = 4  # states, up to which a sum can be written as nodes, with one copy of the terms for each


def states(latent: Latent) -> float:
    """How many values a cell of a discrete latent can take."""
    return latent.leaf.range.upper - latent.leaf.range.lower + 1


def _log_sum(xp: Any, *weights: Array) -> Array:
    return functools.reduce(xp.logaddexp, [xp.where(weight < np.inf, weight, -np.inf) for weight in weights])


def _joined(parts: Sequence[Part]) -> list[Part]:
    """With one part for each single number, such as a transition that is the same at odd and even steps."""
    alike: dict[Node, list[Part]] = {}
    for part in parts:
        alike.setdefault(part.node, []).append(part)
    joined = []
    for node, own in alike.items():
        if node.size == 1 and not any(part.weight.leaves for part in own):
            weight = g.concat([g.spread(part.weight, part.target.size) for part in own])
            target = np.concatenate([part.target for part in own])
            own = [Part(node, np.zeros_like(target), weight, target)]
        joined += own
    return joined


class DiscreteSum(Marginalization):
    """The sum over all values of cells that have one range and lie along `paths`, and the exact draw of those cells."""

    def __init__(self, latents: Sequence[Latent], paths: Paths) -> None:
        self.latents, self._paths = latents, paths
        values = latents[0].leaf.range
        self.states, self.is_chained = int(min(states(latents[0]), 1e9)), paths.shape[0] > 1
        (self.steps, self.lanes), self.couples_states = paths.shape, self.is_chained
        self._blocks = forward.count_blocks(self.states, self.steps, self.lanes)
        self._order = forward.block_order(self.steps, self._blocks).astype(np.int32)
        self._shape = self.steps + -self.steps % self._blocks, self.lanes  # of a table, in whole blocks
        self._position = Index.of(Paths(self._order[paths.step], paths.lane).position)
        self._now, self._before = Leaf("state", 1, values), Leaf("state before", 1, values)
        self._slots = frozenset([self._now, self._before])
        self.needs = [self._position]
        way = "forward filtering and backward sampling" if self.is_chained else "exact draw"
        self.words = f"{way} among {self.states} {'states' if self.is_chained else 'values'}"

    def _stand_ins(self, parity: int | None) -> g.Substitution:
        """Every cell as the current state, or only those whose step has the given parity."""
        values = {}
        for leaf, cells in cell_numbers(self.latents).items():
            now = np.full(leaf.size, True) if parity is None else self._paths.step[cells] % 2 == parity
            values[leaf] = g.merge([(self._now, np.flatnonzero(now)), (self._before, np.flatnonzero(~now))])
        return g.Substitution(values)

    def _parts(self, terms: Sequence[Node]) -> tuple[list[list[Part]], list[Node]]:
        """The rows that read one cell and those that read two, each at its later cell's position; and the rest."""
        step, position = self._paths.step, self._position.array.astype(int)
        stand_ins = {parity: self._stand_ins(parity) for parity in (None, 0, 1)}
        parts: list[list[Part]] = [[], []]
        rest = []
        for term, (first, last) in zip(terms, cells_read(terms, self.latents), strict=True):
            later = np.where(step[first] > step[last], first, last)
            for kind, rows in g.groups(np.where(first < 0, 3, np.where(first == last, 2, step[later] % 2))).items():
                if kind == 3:
                    rest.append(g.take(term, rows))
                else:
                    # In the table's order, with a cell's second rows after all first ones, sums need no subscripts.
                    rows = rows[np.lexsort((position[later[rows]], ranks_within(later[rows])))]
                    node = stand_ins[None if kind == 2 else kind](g.take(term, rows))
                    parts[kind < 2].append(Part.whole(node, position[later[rows]]))
        return parts, rest

    def whole_tables(self, terms: Sequence[Node]) -> Tables:
        """With every constant."""
        parts, rest = self._parts(terms)
        return Tables([linear.add_up(own, math.prod(self._shape)) for own in parts], rest)

    def tables(self, terms: Sequence[Node], moving: frozenset[Leaf]) -> Tables:
        parts, rest = self._parts(terms)
        nodes = []
        for own in parts:
            varying, fixed = linear.split(own, self._slots)
            nodes.append(linear.add_up(_joined(varying), math.prod(self._shape), moving))
            rest += [g.apply("*", part.weight, g.take(part.node, part.elements)) for part in fixed]
        return Tables(nodes, rest)

    def candidates(self, ev: Evaluator) -> Evaluator:
        """An evaluator in which the cells take all their states at once."""
        values = jnp.arange(self.states, dtype=ev.dtype) + self._now.range.lower
        return ev.given({self._now: values[:, None], self._before: values[:, None, None]})

    def _table(self, ev: Evaluator, tables: Tables) -> Any:
        (steps, lanes), states = self._shape, self.states
        if not self.is_chained:
            return jnp.broadcast_to(ev(tables.nodes[0]), (states, lanes))
        table = jnp.broadcast_to(ev(tables.nodes[0]) + ev(tables.nodes[1]), (states, states, steps * lanes))
        return table.reshape(states, states, steps, lanes)

    def _in_blocks(self, table: Array) -> Array:
        return forward.side_by_side(table, self._blocks, self.steps)

    def log_marginal(self, ev: Evaluator, tables: Tables) -> Any:
        """`ev` comes from `candidates`."""
        table = self._table(ev, tables)
        return forward.sum_out_chains(self._in_blocks(table)) if self.is_chained else forward.sum_out(table)

    def increments(self, ev: Evaluator, tables: Tables) -> Array:
        """For each cell, what it adds to the log marginal of its chain."""
        table = self._table(self.candidates(ev), tables)
        if self.is_chained:
            totals = forward.chain_increments(jnp.moveaxis(table, 2, 0)[self._order])
            totals = jnp.zeros(self._shape, totals.dtype).at[self._order].set(totals)
        else:
            totals = forward.log_sum(table)
        return ev.take(totals.ravel(), self._position)

    def _decoded(self, ev: Evaluator, state: Any) -> Any:
        """Each cell's value when its lane is in the state with this number."""
        return state + self._now.range.lower

    def marginal_terms(self, terms: Sequence[Node]) -> list[Node] | None:
        """The terms with these cells summed out, as nodes, if they are independent and have few states."""
        if self.is_chained or self.states > _SPELLED_OUT:
            return None
        tables = self.tables(terms, frozenset())
        states = [g.Substitution({self._now: g.literal(self._now.range.lower + k)}) for k in range(self.states)]
        return [*tables.rest, opaque("sum out", _log_sum, [Value(state(tables.nodes[0])) for state in states]).node]

    def cost(self, tables: Tables) -> float:
        """The operations of one sum: the tables at every state, and the exponentials of their entries."""
        entries = math.prod(self._paths.shape) * self.states ** (1 + self.is_chained)
        return operations(tables.nodes) + self.states * operations(tables.nodes, self._slots) + 4 * entries

    def draw(self, ev: Evaluator, tables: Tables, noise: RandomStream) -> dict[Leaf, Array]:
        """New values of the cells. A lane in which every weight has rounded to nothing keeps its old ones."""
        table = self._table(self.candidates(ev), tables)
        if self.is_chained:
            chosen, possible = forward.draw_chains(noise, self._in_blocks(table))
        else:
            chosen, possible = forward.draw_states(noise, table)
        x = self._decoded(ev, ev.take(chosen.ravel(), self._position).astype(ev.dtype))
        drawn = ev.take(jnp.broadcast_to(possible, chosen.shape).ravel(), self._position)
        x = jnp.where(drawn, x, jnp.concatenate([ev(latent.leaf) for latent in self.latents]))
        return {leaf: x[at[0] : at[-1] + 1] for leaf, at in cell_numbers(self.latents).items()}


class CountSum(DiscreteSum):
    """Independent counts, each summed over the block of integers that it is in. Blocks are laid from an anchor."""

    is_complete = False

    def __init__(self, latents: Sequence[Latent], lanes: np.ndarray, block: int) -> None:
        super().__init__(latents, Paths(np.zeros_like(lanes), lanes))
        self._outside, self._bounds = Leaf("outside", self.lanes, finite=False), bounds_of(latents)
        self.states, self.counts = block, g.concat([latent.leaf for latent in latents])
        self.anchor = Leaf("anchor", self.counts.size)  # where the blocks of each count are laid from
        self.needs = [*self.needs, *self._bounds, self.counts]
        self.words = f"exact draw within a block of {block} counts"

    def _stand_ins(self, parity: int | None) -> g.Substitution:
        self._slots = leaves_of(self.latents)
        return g.Substitution({})

    def tables(self, terms: Sequence[Node], moving: frozenset[Leaf]) -> Tables:
        tables = super().tables(terms, moving)
        return replace(tables, nodes=[g.apply("+", tables.nodes[0], self._outside), tables.nodes[1]])

    def marginal_terms(self, terms: Sequence[Node]) -> None:
        return None

    def candidates(self, ev: Evaluator) -> Evaluator:
        values = self._decoded(ev, jnp.arange(self.states, dtype=ev.dtype)[:, None])
        inside = jnp.clip(values, *map(ev, self._bounds))
        given = {leaf: inside[:, at[0] : at[-1] + 1] for leaf, at in cell_numbers(self.latents).items()}
        unused = ev.segment((inside != values).astype(ev.dtype), self._position, self._outside.size)
        return ev.given(given | {self._outside: jnp.where(unused > 0, -jnp.inf, 0.0)})

    def _decoded(self, ev: Evaluator, state: Any) -> Any:
        anchor = ev(self.anchor)
        return state + anchor + self.states * jnp.floor((ev(self.counts) - anchor + 0.5) / self.states)
