"""Finds the few cells that belong to one unit, such as a species' intercept and slopes, and decorrelates them.

Data tie those cells together whatever their priors are, and differently in each unit. A preconditioner of low rank
cannot follow hundreds of units. So each gets a small matrix of its own, which warm-up learns. The change of coordinates
is linear, and so is exact whatever the matrices are.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse as sparse

from jaxgibbs.analysis.latents import Declined, by_variable, cell_numbers
from jaxgibbs.analysis.paths import reads, units_of
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.hashing import classes, hash_sums, hashed
from jaxgibbs.graph.index import Index, ranks_within
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.library.records import Array
from jaxgibbs.mcmc import metric

_WIDEST, _FEWEST = 16, 8  # cells of a unit, and units of a kind
_LOOKUP = 4  # operations


class Blocks(NamedTuple):
    """For each kind of unit, its matrices and their inverses, less the identity, with the axes (cell, cell, unit)."""

    forward: tuple[Array, ...]
    backward: tuple[Array, ...]


def _links(terms: Sequence[Node], latents: Sequence[Latent], hidden: Sequence[Latent]) -> sparse.csr_array:
    """The distinct sets of cells that one row reads, where rows that share a `hidden` cell count as one."""
    rows, size = sparse.vstack(reads(terms, [*latents, *hidden]), format="csr"), sum(p.leaf.size for p in latents)
    if hidden:
        joined = units_of(sparse.csr_array(rows[:, size:].T))
        merging = np.ones(joined.size, bool), (joined, np.arange(joined.size))
        rows = sparse.csr_array(sparse.csr_array(merging) @ rows[:, :size])
    row = np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))
    return rows[classes(hash_sums(hashed(rows.indices), row, rows.shape[0]))[0]]


def _kinds(links: sparse.csr_array, variables: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Joins variables, given by their cells, while their units stay small. Crossed effects so make several kinds."""

    def sizes(cells: np.ndarray) -> np.ndarray:
        return np.bincount(units_of(links[:, cells]))

    kinds: list[tuple[np.ndarray, int]] = []  # the cells of each, and its number of units
    for cells in variables:
        if (own := sizes(cells)).max() > _WIDEST:
            continue
        for k, (others, count) in enumerate(kinds):
            joined = sizes(both := np.union1d(others, cells))
            if joined.max() <= _WIDEST and joined.size < count + own.size:
                kinds[k] = both, joined.size
                break
        else:
            kinds.append((cells, own.size))
    return [cells for cells, _ in kinds]


def find_units(
    places: Mapping[Latent, np.ndarray], hidden: Sequence[Latent], terms: Sequence[Node]
) -> list[np.ndarray]:
    """For each kind of unit, the `places` of its cells, with the axes (cell, unit) and padded with -1."""
    variables = by_variable(p for p, at in places.items() if not p.shape and at.size == p.leaf.size)
    variables = [own for own in variables if sum(latent.leaf.size for latent in own) >= _FEWEST]
    latents = [latent for own in variables for latent in own]
    priors, numbers = {term for latent in places for term in latent.prior.terms}, cell_numbers(latents)
    if not latents or not (terms := [term for term in terms if term not in priors]):
        return []
    try:
        links = _links(terms, latents, hidden)
    except Declined:
        return []
    columns = [np.concatenate([numbers[latent.leaf] for latent in own]) for own in variables]
    place, tables = np.concatenate([places[latent] for latent in latents]), []
    for cells in _kinds(links, sorted(columns, key=len, reverse=True)):
        unit = units_of(links[:, cells])
        shared = np.bincount(unit)[unit] > 1
        cells, (firsts, unit) = place[cells[shared]], classes(unit[shared])
        if firsts.size >= _FEWEST:
            tables.append(np.full((np.bincount(unit).max(), firsts.size), -1))
            tables[-1][ranks_within(unit, cells), unit] = cells
    return tables


class UnitBlocks:
    """The change of coordinates for some tables from `find_units`. Its matrices are leaves."""

    def __init__(self, tables: Sequence[np.ndarray]) -> None:
        self._tables = tables
        self.needs = [Index.of(np.maximum(table, 0)) for table in tables]
        self._leaves = Blocks(*(tuple(Leaf(name, len(x) * x.size) for x in tables) for name in Blocks._fields))
        self.count = sum(table.shape[1] for table in tables)
        self.cells = sum(int((table >= 0).sum()) for table in tables)
        self.cost = sum(table.size * (len(table) + 2 * _LOOKUP) for table in tables)

    def start(self) -> Blocks:
        zeros = tuple(np.zeros((len(table), *table.shape)) for table in self._tables)
        return Blocks(zeros, zeros)

    def leaf_values(self, blocks: Blocks) -> dict[Leaf, Array]:
        pairs = zip((*self._leaves.forward, *self._leaves.backward), (*blocks.forward, *blocks.backward), strict=True)
        return {leaf: x.reshape(-1) for leaf, x in pairs}

    def _times(self, ev: Evaluator, leaves: Sequence[Leaf], x: jax.Array) -> jax.Array:
        for table, index, leaf in zip(self._tables, self.needs, leaves, strict=True):
            change = (ev(leaf).reshape(-1, *table.shape) * ev.take(x, index).reshape(table.shape)).sum(axis=1)
            x = x + ev.segment(change.ravel(), index, x.size)
        return x

    def correlated(self, ev: Evaluator, position: jax.Array) -> jax.Array:
        """The coordinates at a position of the sampler."""
        return self._times(ev, self._leaves.forward, position)

    def decorrelated(self, ev: Evaluator, coordinates: jax.Array) -> jax.Array:
        return self._times(ev, self._leaves.backward, coordinates)

    def _moved(self, xp: ModuleType, x: Array, matrices: Sequence[Array], is_slope: bool) -> Array:
        """A history, with the axes (data set, chain, slot, coordinate), times the matrices or their transposes."""
        for table, matrix in zip(self._tables, matrices, strict=True):
            own = xp.transpose(matrix[:, 0], (0, 3, 1, 2) if is_slope else (0, 3, 2, 1))
            change = xp.transpose(_by_unit(xp, x.reshape(len(x), -1, x.shape[-1]), table) @ own, (0, 2, 3, 1))
            source = np.full(x.shape[-1], -1)
            source[table[table >= 0]] = np.flatnonzero(table >= 0)
            x = x + xp.where(source >= 0, change.reshape(*x.shape[:-1], -1)[..., source], 0.0)
        return x

    def retune(
        self, xp: ModuleType, old: Blocks, draws: Array, slopes: Array, used: Array, magnified: Array, is_due: Array
    ) -> tuple[Blocks, Array, Array]:
        """New matrices from the `used` slots of a history, and that history in the new coordinates.

        The coordinates below these matrices are about to be `magnified` by a factor each.
        """
        draws = self._moved(xp, draws, old.forward, False) * magnified
        slopes = self._moved(xp, slopes, old.backward, True) / magnified
        q, g = (metric.centred(xp, x, used) for x in (draws, slopes))
        count = draws.shape[1] * (xp.sum(used) - 1).astype(draws.dtype)
        roots = [
            metric.correlation_roots(xp, _by_unit(xp, q, own), _by_unit(xp, g, own), count) for own in self._tables
        ]
        learned = Blocks(
            *(tuple(xp.transpose(x, (0, 2, 3, 1))[:, None] for x in own) for own in zip(*roots, strict=True))
        )
        new = jax.tree.map(lambda a, b: xp.where(is_due, a, b), learned, old)
        return new, self._moved(xp, draws, new.backward, False), self._moved(xp, slopes, new.forward, True)


def _by_unit(xp: ModuleType, x: Array, table: np.ndarray) -> Array:
    """From the axes (data set, draw, coordinate) to (data set, unit, draw, cell), with 0 as padding."""
    return xp.swapaxes(xp.where(table.T >= 0, x[..., table.T], 0.0), 1, 2)
