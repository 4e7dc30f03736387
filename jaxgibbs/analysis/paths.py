"""Finds which discrete cells interact. If they do so only in chains, it lays the chains out side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.analysis.latents import Declined, cell_numbers
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import depends
from jaxgibbs.graph.nodes import Node


def reads(terms: Sequence[Node], latents: Sequence[Latent]) -> list[sparse.csr_array]:
    """For each term, the cells that each row reads."""
    try:
        return depends.reads(terms, cell_numbers(latents), sum(latent.leaf.size for latent in latents))
    except depends.Entangled:
        raise Declined("one density depends on many of its cells") from None


def cells_read(terms: Sequence[Node], latents: Sequence[Latent], most: float = 2) -> list[np.ndarray]:
    """For each term, the first and the last cell that each row reads, or -1."""
    tables = []
    for matrix in reads(terms, latents):
        counts, cells = np.diff(matrix.indptr), np.r_[matrix.indices, -1]
        if counts.max() > most:
            raise Declined(f"one density depends on {counts.max()} of its cells")
        tables.append(np.where(counts > 0, cells[[matrix.indptr[:-1], matrix.indptr[1:] - 1]], -1))
    return tables


def units_of(rows: sparse.csr_array) -> np.ndarray:
    """For each cell, the number of its *unit*: the set of cells that the rows join it to, directly or not."""
    from scipy.sparse.csgraph import connected_components

    graph = sparse.block_array([[None, rows.T], [rows, None]], format="csr")
    return np.unique(connected_components(graph, directed=False)[1][: rows.shape[1]], return_inverse=True)[1]


@dataclass(frozen=True)
class Paths:
    """Chains of discrete cells laid side by side: each cell's step and lane. A lane holds whole chains end to end."""

    step: np.ndarray
    lane: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.step.max()) + 1, int(self.lane.max()) + 1

    @property
    def position(self) -> np.ndarray:
        return self.step * self.shape[1] + self.lane


def find_paths(terms: Sequence[Node], latents: Sequence[Latent]) -> Paths:
    from scipy.sparse.csgraph import breadth_first_order, connected_components

    count = sum(latent.leaf.size for latent in latents)
    pairs = np.concatenate([np.zeros((2, 0), int), *(t[:, t[0] != t[1]] for t in cells_read(terms, latents))], axis=1)
    if not pairs.size:
        return Paths(np.zeros(count, int), np.arange(count))
    graph = sparse.csr_array((np.ones(pairs.size, bool), (pairs.ravel(), pairs[::-1].ravel())), shape=(count, count))
    chains, labels = connected_components(graph, directed=False)
    degree = np.diff(graph.indptr)
    if degree.max() > 2 or graph.nnz != 2 * (count - chains):
        raise Declined("its cells interact in a tree or a loop, and not in a chain")
    ends = np.flatnonzero(degree < 2)
    heads = ends[np.unique(labels[ends], return_index=True)[1]]
    indices, starts = np.append(graph.indices, heads), np.r_[graph.indptr, graph.nnz + chains]
    rooted = sparse.csr_array((np.ones(indices.size), indices, starts), shape=(count + 1, count + 1))
    order = breadth_first_order(rooted, count, return_predecessors=False)[1:]
    order = order[np.argsort(labels[order], kind="stable")]
    lengths = np.bincount(labels)
    lanes = np.arange(chains)
    if chains * lengths.max() > 1.5 * count:
        lanes = np.unique((np.cumsum(lengths) - lengths) // (3 * lengths.max()), return_inverse=True)[1]
    lane, step = lanes[labels], np.empty(count, int)
    step[order] = np.arange(count) - np.searchsorted(lane[order], lane[order])
    return Paths(step, lane)
