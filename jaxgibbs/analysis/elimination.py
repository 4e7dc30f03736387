"""Variable elimination: the sum over finite discrete cells on an AND/OR graph, and their exact draw.

The nodes of a level are summed together, from the leaves up. A draw then goes down from the roots. Like levels are
padded to one shape and run as a loop, so that a long chain compiles as quickly as a short one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sparse
from jax import lax

from jaxgibbs.analysis.and_or_graph import AndOrGraph, Limits
from jaxgibbs.analysis.contraction import IMPOSSIBLE, LOOKUP, Lookups, edge_weights
from jaxgibbs.analysis.cost import operations
from jaxgibbs.analysis.latents import cell_numbers, leaves_of
from jaxgibbs.analysis.marginalization import Marginalization, Tables
from jaxgibbs.backend.materialize import stored
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index, gather, ranks_within
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.library.records import Array
from jaxgibbs.numerics import forward
from jaxgibbs.numerics.elementary import exp, log, softplus
from jaxgibbs.numerics.random_stream import RandomStream

_EXPONENTIAL = 4  # operations
_SPARE = 256  # entries of padding that a level may always have


def _log_sum(table: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Over the first axis; and the terms, with the largest scaled to 1."""
    table = stored(table)  # a loop that also made its lookups would not vectorise
    top = lax.stop_gradient(jnp.max(table, axis=0))
    terms = exp(table - top)
    if len(table) == 2:
        gap = table[1] - table[0]
        return jnp.where(gap > 0, table[1], table[0]) + softplus(jnp.where(gap > 0, -gap, gap)), terms
    return top + log(jnp.sum(terms, axis=0)), terms


def _padded(x: jax.Array, size: int) -> jax.Array:
    return x if x.size == size else jnp.concatenate([x, jnp.zeros(size - x.size, x.dtype)])


class _Layout:
    """Where each cell, and each possible edge of a node, stands in its level."""

    def __init__(self, graph: AndOrGraph) -> None:
        self.graph, count = graph, graph.edge_cell.size
        self.edges = edges = np.flatnonzero(graph.possible & graph.represents[graph.edge_context])
        self.level, self.branch = graph.level[graph.edge_cell[edges]], ranks_within(graph.edge_context[edges])
        self.place = ranks_within(graph.level)
        links = (np.ones(graph.link_edge.size), (graph.link_edge, graph.node[graph.link_context]))
        self.children = sparse.csr_array(links, shape=(count, max(graph.nodes.max(), 1)))
        self.sizes = np.ones((graph.nodes.size, 4), int)  # branches, nodes, lookups of an edge, cells
        self.sizes[:, 1], self.sizes[:, 3] = np.maximum(graph.nodes, 1), np.bincount(graph.level)
        np.maximum.at(self.sizes[:, 0], self.level, self.branch + 1)
        np.maximum.at(self.sizes[:, 2], self.level, np.diff(self.children.indptr)[edges])

    def joint_levels(self) -> int:
        """How many of the lowest levels form a tree that shares nothing, so that one sum over its paths is cheaper."""
        graph, fan = self.graph, np.bincount(self.graph.link_edge, minlength=self.graph.edge_cell.size)
        level, lowest_root = 0, graph.level[graph.tree.parent < 0].min()
        while level < lowest_root and (fan[self.edges[self.level == level + 1]] == 1).all():
            if self.sizes[level + 1, :2].prod() > 1.25 * self.sizes[level, 1] or self.sizes[level, 1] < _SPARE:
                break
            level += 1
        return level

    def runs(self, alone: int) -> list[range]:
        """Runs of levels that padding at most doubles. The lowest levels are each `alone`."""

        def work(sizes: np.ndarray) -> np.ndarray:
            return np.array([sizes[:3].prod(), sizes[3]])

        starts, widest, total = [0], self.sizes[0], work(self.sizes[0])
        for level, own in enumerate(self.sizes[1:], 1):
            widest, total, count = np.maximum(widest, own), total + work(own), level + 1 - starts[-1]
            if level <= alone + (alone > 0) or (count * (work(widest) - _SPARE) > 2 * total).any():
                starts, widest, total = [*starts, level], own, work(own)
        runs = [range(a, b) for a, b in zip(starts, [*starts[1:], len(self.sizes)], strict=True)]
        return [part for run in runs for part in ([run] if len(run) > 2 else [range(k, k + 1) for k in run])]


class _Descent(NamedTuple):
    """The tables of a draw, with the axes (level, cell), and for `value` (level, branch, node)."""

    parent: Index  # its place in the level above, counted from 1; 0 for a root
    first_link: Index
    contexts: Index
    value: Index


class _Stage:
    """A run of levels. Its tables of edges have the axes (level, branch, node)."""

    def __init__(self, layout: _Layout, levels: range) -> None:
        graph, low = layout.graph, levels.start
        branches, nodes, _, self.width = map(int, layout.sizes[low : levels.stop].max(axis=0))
        self.shape = (len(levels), branches, nodes)
        own, edges = (layout.level >= low) & (layout.level < levels.stop), np.full(self.shape, -1)
        chosen = layout.edges[own]
        edges[layout.level[own] - low, layout.branch[own], graph.node[graph.edge_context[chosen]]] = chosen
        self.weights = edge_weights(graph, edges.ravel())
        self.children = Lookups(layout.children, edges.reshape(len(levels), -1)) if levels.stop > 1 else None
        self.cells = np.flatnonzero((graph.level >= low) & (graph.level < levels.stop))
        self.places = (graph.level[self.cells] - low) * self.width + layout.place[self.cells]
        parent = graph.tree.parent[self.cells]
        columns = np.zeros((3, len(levels) * self.width), int)
        columns[1] = graph.link_edge.size  # padding passes for the first root
        columns[:, self.places] = (
            np.where(parent < 0, 0, layout.place[parent] + 1),
            np.where(parent < 0, graph.link_edge.size + graph.tree.unit[self.cells], graph.first_link[self.cells]),
            graph.contexts[self.cells],
        )
        values = np.where(edges < 0, 0, graph.edge_value[edges])
        self._descent = _Descent(Index.of(columns[0]), Index.of(columns[1]), Index.of(columns[2]), Index.of(values))
        self.needs = [*self.weights.needs, *(self.children.needs if self.children else ()), *self._descent]
        self.cost = self.weights.cost + (self.children.cost if self.children else 0)
        self.cost += _EXPONENTIAL * (edges.size + len(levels) * nodes)

    def table(self, ev: Evaluator, atoms: jax.Array, below: jax.Array) -> jax.Array:
        """Of a single level. Leading axes of the nodes `below`, which are yet to be summed over, join its branches."""
        table = self.weights(ev, atoms) + (self.children(ev, below) if self.children else 0.0)
        return table.reshape(-1, self.shape[2])

    def ascend(self, ev: Evaluator, atoms: jax.Array, below: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The log sum of each node, with the axes (level, node), and the relative weights of its edges."""
        (levels, _, nodes), children = self.shape, self.children
        if levels == 1 or children is None:
            sums, terms = _log_sum(self.table(ev, atoms, below))
            return sums[None], terms[None]

        def step(below: jax.Array, own: tuple[jax.Array, ...]) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            sums, terms = _log_sum((own[0] + children.of_level(ev, below, *own[1:])).reshape(-1, nodes))
            return _padded(sums, below.size), (sums, terms)

        tables = self.weights(ev, atoms).reshape(levels, -1), *children.by_level(ev)
        return lax.scan(step, _padded(below, max(below.size, nodes)), tables)[1]

    def descend(
        self, ev: Evaluator, noise: RandomStream, terms: jax.Array, above: jax.Array, links: Sequence[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """Given the edge that each cell of the level above took: those of the lowest level, and all value numbers."""
        levels, _, nodes = self.shape

        def step(above: jax.Array, own: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
            parent, first_link, contexts, values, terms, uniform = own
            link = first_link + gather(ev.xp, above, parent)
            node, context = (gather(ev.xp, table, link) for table in links)
            node = jnp.minimum(node, nodes - 1)  # for padding
            value = gather(ev.xp, values, forward.choose(gather(ev.xp, terms, node), uniform) * nodes + node)
            edges = jnp.concatenate([jnp.zeros(1, value.dtype), value * contexts + context])
            return edges if levels == 1 else _padded(edges, above.size), value

        tables = [ev.table(index).reshape(levels, -1) for index in self._descent]
        tables += [terms, noise.uniform((levels, self.width))]
        if levels == 1:
            return step(above, [table[0] for table in tables])
        return lax.scan(step, _padded(above, max(above.size, self.width + 1)), tables, reverse=True)


class Elimination(Marginalization):
    """The sum of some terms over all values of the latents, with every constant. Past its limits it declines."""

    def __init__(self, latents: Sequence[Latent], terms: Sequence[Node], limits: Limits) -> None:
        graph = AndOrGraph(latents, terms, limits)
        self.latents, self.atoms, self._unread, layout = latents, graph.atoms, graph.unread, _Layout(graph)
        self._terms, self.unit = set(terms), graph.tree.unit
        self._joint = layout.joint_levels()
        runs = layout.runs(self._joint)
        self._stages = stages = [_Stage(layout, run) for run in runs]
        # Each unit's root has one link, after those of the other cells.
        roots = np.flatnonzero(graph.tree.parent < 0)
        roots = roots[np.argsort(graph.tree.unit[roots])]
        contexts = np.r_[graph.link_context, graph.first_context[roots]]
        numbers = contexts - graph.first_context[graph.context_cell[contexts]]
        self._links = Index.of(graph.node[contexts]), Index.of(numbers)
        sizes = [
            stage.shape[2] * (level >= self._joint) for stage, run in zip(stages, runs, strict=True) for level in run
        ]
        totals = (np.cumsum(sizes) - sizes)[graph.level[roots]] + graph.node[graph.first_context[roots]]
        different, counts = np.unique(totals, return_counts=True)
        self._roots, self._different, self._counts = Index.of(totals), Index.of(different), g.constant(counts)
        places, start = np.empty(graph.level.size, int), 0
        for stage in stages:
            places[stage.cells], start = start + stage.places, start + stage.shape[0] * stage.width
        self._places, self._unit, self._lowest = Index.of(places), Index.of(graph.tree.unit), g.constant(graph.lowest)
        self.needs = [need for stage in stages for need in stage.needs]
        self.needs += [*self._links, self._roots, self._different, self._counts, self._places, self._unit, self._lowest]
        self.couples_states = graph.nodes.size > 1
        self.words = f"exact draw by variable elimination, through {graph.nodes.sum():,} partial sums"

    def tables(self, terms: Sequence[Node], moving: frozenset[Leaf]) -> Tables:
        """The terms that read its latents must be those from which it was made."""
        leaves = leaves_of(self.latents)
        rest = [term for term in terms if term.leaves.isdisjoint(leaves)]
        assert self._terms >= set(terms) - set(rest)
        rest += [self._unread[term] for term in terms if term.leaves & leaves and term in self._unread]
        return Tables([self.atoms], rest)

    def _ascend(self, ev: Evaluator, atoms: jax.Array, joint: int) -> tuple[jax.Array, list[jax.Array]]:
        """The log sums of the nodes from level `self._joint` up, and each stage's relative weights from `joint` up."""
        atoms = jnp.where((atoms > IMPOSSIBLE) & (atoms < jnp.inf), atoms, IMPOSSIBLE)
        below, sums, weights = jnp.zeros(1, atoms.dtype), list[jax.Array](), list[jax.Array]()
        for stage in self._stages[:joint]:
            below = stage.table(ev, atoms, below)
        for stage in self._stages[joint:]:
            own, terms = stage.ascend(ev, atoms, below)
            below, sums, weights = own[-1], [*sums, own.ravel()], [*weights, terms]
        return jnp.concatenate(sums[self._joint - joint :]), weights

    def _totals(self, ev: Evaluator, atoms: Node, roots: Index) -> jax.Array:
        totals = ev.take(self._ascend(ev, ev(atoms), self._joint)[0], roots)
        return jnp.where(totals > IMPOSSIBLE / 2, totals, -jnp.inf)

    def log_marginals(self, ev: Evaluator) -> jax.Array:
        """Of each unit. `unit` gives that of each cell."""
        return self._totals(ev, self.atoms, self._roots)

    def log_marginal(self, ev: Evaluator, tables: Tables) -> Array:
        return jnp.sum(ev(self._counts) * self._totals(ev, tables.nodes[0], self._different))

    def cost(self, tables: Tables) -> float:
        return operations(tables.nodes) + sum(stage.cost for stage in self._stages)

    def draw_cost(self, tables: Tables) -> float:
        lookups = sum(stage.shape[0] * stage.width * (stage.shape[1] + 6) for stage in self._stages)
        return self.cost(tables) + LOOKUP * lookups

    def draw(self, ev: Evaluator, tables: Tables, noise: RandomStream) -> dict[Leaf, Array]:
        """New values of the cells. A unit in which every weight has rounded to nothing keeps its old ones."""
        sums, weights = self._ascend(ev, ev(tables.nodes[0]), 0)
        above, links, numbers = jnp.zeros(1, jnp.int32), [ev.table(index) for index in self._links], list[jax.Array]()
        for stage, terms in zip(self._stages[::-1], weights[::-1], strict=True):
            above, own = stage.descend(ev, noise, terms, above, links)
            numbers.insert(0, own.ravel())
        x = ev(self._lowest) + ev.take(jnp.concatenate(numbers), self._places).astype(ev.dtype)
        drawn = ev.take(ev.take(sums, self._roots), self._unit) > IMPOSSIBLE / 2
        x = jnp.where(drawn, x, jnp.concatenate([ev(latent.leaf) for latent in self.latents]))
        return {leaf: x[at[0] : at[-1] + 1] for leaf, at in cell_numbers(self.latents).items()}
