"""Sums finite discrete unknowns out of a density, with every constant and one total for each independent unit.

A unit is a set of cells that no row joins to any other cell: a site, a label, an animal's history. Chains take the
forward algorithm, and any other small unit is enumerated. The candidate states are leading axes on the leaves.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sparse
from jax import lax
from scipy.sparse.csgraph import connected_components

from jaxgibbs.analysis.latents import Declined, leaves_of
from jaxgibbs.analysis.paths import Paths, cell_numbers, cells_read, find_paths
from jaxgibbs.analysis.terms import Term
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Node

_MOST_WORK = 30_000_000  # candidates times rows


def _log_sum(table: Any) -> Any:
    """Over the first axis. NaN is an impossible state, and an impossible state adds 0 to every derivative."""
    table = jnp.where(table > -jnp.inf, table, -jnp.inf)
    top = lax.stop_gradient(jnp.max(table, axis=0))
    total = jnp.sum(jnp.exp(table - jnp.where(top > -jnp.inf, top, 0.0)), axis=0)
    return top + jnp.log(jnp.where(top > -jnp.inf, total, 1.0))


class Summed:
    """`inside` are the rows that read the latents, each in the unit that `units` gives; `outside` are the others.

    Raises `Declined` if the sum is infinite or too long.
    """

    def __init__(self, latents: Sequence[Latent], terms: Sequence[Term]) -> None:
        self.latents, self._cells = list(latents), cell_numbers(latents)
        lowest = np.concatenate([np.full(p.leaf.size, p.leaf.range.lower) for p in latents])
        states = np.concatenate([np.full(p.leaf.size, p.leaf.range.upper) for p in latents]) - lowest + 1
        if not np.isfinite(states).all():
            raise Declined("it has infinitely many values")
        self._lowest, self._states = g.constant(lowest), g.constant(states)
        label = self._find_units(terms, states.size)
        self._label, self._paths, self.candidates = Index.of(label), None, math.inf
        logs = np.bincount(label, np.log(states))
        if np.bincount(label).max() > 2:
            with contextlib.suppress(Declined):
                self._paths = find_paths([term.node for term in self.inside], latents)
        if self._paths:
            self.candidates = int(states.max()) ** 2
        elif logs.max() < math.log(_MOST_WORK):
            self.candidates = round(math.exp(logs.max()))
        rows = sum(term.node.size for term in self.inside)
        if self.candidates * rows > max(_MOST_WORK, 16 * rows):
            cells = np.bincount(label).max()
            raise Declined("it has too many values" + f" jointly, where {cells} cells interact" * int(cells > 1))
        self._tables = self._lay_chains(self._paths) if self._paths else self._lay_counter(label, states, logs)

    def _find_units(self, terms: Sequence[Term], count: int) -> np.ndarray:
        try:
            matrices = depends.reads([term.node for term in terms], self._cells, count)
        except depends.Entangled:
            raise Declined("its densities each depend on many of its cells") from None
        self.inside: list[Term] = []
        self.outside: list[Term] = []
        firsts, edges = [], []
        for term, matrix in zip(terms, matrices, strict=True):
            counts = np.diff(matrix.indptr)
            if not counts.all():
                self.outside.append(term.subset(np.flatnonzero(counts == 0)))
            if counts.any():
                self.inside.append(term.subset(np.flatnonzero(counts)))
                firsts.append(matrix.indices[matrix.indptr[:-1][counts > 0]])
                edges.append([np.repeat(firsts[-1], counts[counts > 0]), matrix.indices])
        tails, heads = np.concatenate(edges, axis=1)
        graph = sparse.csr_array((np.ones(tails.size, bool), (tails, heads)), shape=(count, count))
        self.size, label = connected_components(graph, directed=False)
        self.units = [label[first] for first in firsts]
        return label

    def _gathered(self, targets: Sequence[np.ndarray], size: int) -> Node:
        return g.add_all([g.segment(t.node, at, size) for t, at in zip(self.inside, targets, strict=True)])

    def _lay_counter(self, label: np.ndarray, states: np.ndarray, logs: np.ndarray) -> list[Node | Index]:
        """A unit's cells are the digits of one counter, and each has the place value of those before it."""
        order, places = np.argsort(label, kind="stable"), np.empty(label.size)
        before = np.cumsum(np.log(states[order])) - np.log(states[order])
        places[order] = np.round(np.exp(before - before[np.searchsorted(label[order], label[order])]))
        self.table = self._gathered(self.units, self.size)
        self._places, self._totals = g.constant(places), g.constant(np.round(np.exp(logs)))
        return [self._places, self._totals]

    def _lay_chains(self, paths: Paths) -> list[Node | Index]:
        """Each row goes to the position of the later cell that it reads."""
        pairs = cells_read([term.node for term in self.inside], self.latents)
        later = [np.where(paths.step[a] > paths.step[b], a, b) for a, b in pairs]
        self.table = self._gathered([paths.position[cells] for cells in later], math.prod(paths.shape))
        self._odd, self._position = g.constant(paths.step % 2), Index.of(paths.position)
        return [self._odd, self._position, self._label]

    @property
    def chained(self) -> bool:
        return self._paths is not None

    @property
    def needs(self) -> list[Node | Index]:
        return [self.table, self._lowest, self._states, *self._tables]

    def _weights(self, ev: Evaluator, states: Any) -> Any:
        values = ev(self._lowest) + jnp.minimum(states, ev(self._states) - 1)
        table = ev.given({leaf: values[..., at[0] : at[-1] + 1] for leaf, at in self._cells.items()})(self.table)
        return jnp.broadcast_to(table, (*values.shape[:-1], self.table.size))

    def log_marginals(self, ev: Evaluator) -> Any:
        """Of each unit."""
        if self._paths:
            return self._forward(ev, *self._paths.shape)
        counter = jnp.arange(self.candidates, dtype=ev.dtype)[:, None]
        table = self._weights(ev, jnp.floor((counter + 0.5) / ev(self._places)) % ev(self._states))
        return _log_sum(jnp.where(counter < ev(self._totals), table, -jnp.inf))

    def _forward(self, ev: Evaluator, steps: int, lanes: int) -> Any:
        """Cells at odd steps take their state from one axis, and those at even steps from the other."""
        count = math.isqrt(int(self.candidates))
        state = jnp.arange(count, dtype=ev.dtype)
        table = self._weights(ev, jnp.where(ev(self._odd) != 0, state[:, None], state[:, None, None]))
        table = jnp.moveaxis(table.reshape(count, count, steps, lanes), 2, 0)
        table = jnp.where(jnp.arange(steps)[:, None, None, None] % 2 == 1, table, jnp.swapaxes(table, 1, 2))
        lacking = ev.segment(count - ev(self._states), self._position, steps * lanes).reshape(steps, 1, 1, lanes)
        table = jnp.where(state[:, None] < count - lacking, table, -jnp.inf)

        def advance(law: Any, weights: Any) -> tuple[Any, Any]:
            # The law is kept normalised, so the chains that share a lane each get their own total.
            law = _log_sum(law[:, None] + weights)
            total = _log_sum(law)
            return jnp.where(total > -jnp.inf, law - total, -math.log(count)), total

        totals = lax.scan(advance, jnp.full((count, lanes), -math.log(count), ev.dtype), table)[1]
        return ev.segment(ev.take(totals.ravel(), self._position), self._label, self.size)


def interacting(latents: Sequence[Latent], terms: Sequence[Term]) -> list[list[Latent]]:
    """The latents in sets, so that no term reads two sets."""
    sets = [[latent] for latent in latents]
    for term in terms:
        if near := [own for own in sets if term.node.leaves & leaves_of(own)]:
            sets = [own for own in sets if own not in near] + [[latent for own in near for latent in own]]
    return sets
