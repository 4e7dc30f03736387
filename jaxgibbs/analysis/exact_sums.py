"""Sums finite discrete unknowns out of a density, with every constant and one total for each independent unit.

A unit is a set of cells that no row joins to any other cell: a site, a label, an animal's history.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sparse

from jaxgibbs.analysis.and_or_graph import Limits
from jaxgibbs.analysis.cost import operations
from jaxgibbs.analysis.discrete import DiscreteSum, states
from jaxgibbs.analysis.elimination import Elimination
from jaxgibbs.analysis.latents import Declined, cell_numbers, leaves_of
from jaxgibbs.analysis.marginalization import Tables
from jaxgibbs.analysis.paths import find_paths, reads, units_of
from jaxgibbs.analysis.terms import Term
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.library.records import Array
from jaxgibbs.numerics import forward
from jaxgibbs.numerics.random_stream import RandomStream

_MOST_WORK = 30_000_000  # candidates times rows
_LIMITS = Limits(edges=2**20, work=2 * _MOST_WORK, levels=1000)
_SHORT_TRY = Limits(edges=2**12, work=_MOST_WORK / 4, levels=30)  # where counting through the joint values would do


class _Counter:
    """Runs through all joint values of each unit, with its cells as the digits of one counter.

    It asks nothing of the terms' form, and so takes the dense units in which elimination finds nothing to merge.
    """

    def __init__(self, latents: Sequence[Latent], values: np.ndarray, unit: np.ndarray) -> None:
        order, places = np.argsort(unit, kind="stable"), np.empty(unit.size)
        before = np.cumsum(np.log(values[order])) - np.log(values[order])
        places[order] = np.round(np.exp(before - before[np.searchsorted(unit[order], unit[order])]))
        totals = np.ones(unit.max() + 1)
        np.multiply.at(totals, unit, values)
        lowest = np.concatenate([np.full(latent.leaf.size, latent.leaf.range.lower) for latent in latents])
        self._cells, self.count, self._unit = cell_numbers(latents), int(totals.max()), Index.of(unit)
        self.needs = [g.constant(x) for x in (places, values, lowest, totals)]

    def _digits(self, ev: Evaluator, counter: Array) -> dict[Leaf, Array]:
        places, values, lowest = map(ev, self.needs[:3])
        x = lowest + (counter // places.astype(jnp.int32) % values.astype(jnp.int32)).astype(ev.dtype)
        return {leaf: x[..., at[0] : at[-1] + 1] for leaf, at in self._cells.items()}

    def _log_weights(self, ev: Evaluator, table: Node) -> Array:
        counter = jnp.arange(self.count, dtype=jnp.int32)[:, None]
        return jnp.where(counter < ev(self.needs[3]), ev.given(self._digits(ev, counter))(table), -jnp.inf)

    def log_sums(self, ev: Evaluator, table: Node) -> Array:
        """Of a table with one log weight for each unit."""
        return forward.log_sum(self._log_weights(ev, table))

    def draw(self, ev: Evaluator, tables: Tables, noise: RandomStream) -> dict[Leaf, Array]:
        chosen, _ = forward.draw_states(noise, self._log_weights(ev, tables.nodes[0]))
        return self._digits(ev, ev.take(chosen, self._unit))


class Summed:
    """The sum of some terms of a density over all values of some discrete latents, with a total for each unit.

    `inside` are the rows that read the latents, each in the unit that `units` gives; `outside` are the others. The sum
    costs about as much as evaluating `table` at each of its `candidates`. Raises `Declined` if the sum is infinite or
    too long, or if it is a single unit, other than a chain, and is not wanted `as_one`.
    """

    needs: list[Node | Index]
    _drawn_by: tuple[DiscreteSum | Elimination | _Counter, Tables]

    def __init__(self, latents: Sequence[Latent], terms: Sequence[Term], as_one: bool = True) -> None:
        self.latents = list(latents)
        if not math.isfinite(max(map(states, latents))):
            raise Declined("it has infinitely many values")
        label = self._find_units(terms)
        nodes, cells, paths = [term.node for term in self.inside], np.bincount(label).max(), None
        with contextlib.suppress(Declined):
            paths = find_paths(nodes, latents)
        if self.size == 1 and not as_one and not (paths and cells > 2):
            raise Declined("it would leave one point")
        too_many = Declined("it has too many values" + f" jointly, where {cells} cells interact" * int(cells > 1))
        rows = sum(node.size for node in nodes)
        most = max(_MOST_WORK / rows, 16)  # candidates
        self._parts: Callable[[Evaluator], Array]
        if paths and len({latent.leaf.range for latent in latents}) == 1:
            total = DiscreteSum(latents, paths)
            self.candidates: float = total.states ** (1 + total.is_chained)
            if self.candidates > most:
                raise too_many
            tables = total.whole_tables(nodes)
            self.table, self.needs = g.concat(tables.nodes), [*tables.nodes, *total.needs]
            self._parts, self._drawn_by = functools.partial(total.increments, tables=tables), (total, tables)
        else:
            values = np.concatenate([np.full(latent.leaf.size, states(latent)) for latent in latents])
            can_count = np.bincount(label, np.log(values)).max() <= math.log(most + 0.5)
            try:
                graph = Elimination(latents, nodes, _SHORT_TRY if can_count else _LIMITS)
            except Declined:
                if not can_count:
                    raise too_many from None
                counter = _Counter(latents, values, label)
                self.table = g.add_all([g.segment(*own, self.size) for own in zip(nodes, self.units, strict=True)])
                self.needs, self.candidates = [self.table, *counter.needs], counter.count
                self._drawn_by = counter, Tables([self.table], [])
                self._parts, label = functools.partial(counter.log_sums, table=self.table), np.arange(self.size)
            else:
                self.table, self.needs, self._parts = graph.atoms, [graph.atoms, *graph.needs], graph.log_marginals
                self._drawn_by = graph, Tables([graph.atoms], [])
                self.candidates = 1 + graph.cost(self._drawn_by[1]) / max(operations([graph.atoms]), 1)
                label = label[np.unique(graph.unit, return_index=True)[1]]
        self._unit_of_part = Index.of(label)
        self.needs.append(self._unit_of_part)

    def _find_units(self, terms: Sequence[Term]) -> np.ndarray:
        matrices = reads([term.node for term in terms], self.latents)
        label = units_of(sparse.vstack(matrices, format="csr"))
        self.size = int(label.max()) + 1
        self.inside: list[Term] = []
        self.outside: list[Term] = []
        self.units: list[np.ndarray] = []
        for term, matrix in zip(terms, matrices, strict=True):
            counts = np.diff(matrix.indptr)
            if not counts.all():
                self.outside.append(term.subset(np.flatnonzero(counts == 0)))
            if counts.any():
                self.inside.append(term.subset(np.flatnonzero(counts)))
                self.units.append(label[matrix.indices[matrix.indptr[:-1][counts > 0]]])
        return label

    def log_marginals(self, ev: Evaluator) -> Array:
        """Of each unit."""
        return ev.segment(self._parts(ev), self._unit_of_part, self.size)

    def draw(self, ev: Evaluator, noise: RandomStream) -> dict[Leaf, Array]:
        """The latents, from their law given all else. A unit with no possible state may keep the values in `ev`."""
        method, tables = self._drawn_by
        return method.draw(ev, tables, noise)


def interacting(latents: Sequence[Latent], terms: Sequence[Term]) -> list[list[Latent]]:
    """The latents in sets, so that no term reads two sets."""
    sets = [[latent] for latent in latents]
    for term in terms:
        if near := [own for own in sets if term.node.leaves & leaves_of(own)]:
            sets = [own for own in sets if own not in near] + [[latent for own in near for latent in own]]
    return sets
