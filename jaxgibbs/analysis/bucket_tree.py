"""The order in which discrete cells are summed out, as a forest in which children go before their parents.

A cell's *separator* is the set of its ancestors on which the sum over its subtree depends. All the cells that one row
of a density reads lie on one path from a root, and the row belongs to the *bucket* of the deepest.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.analysis.latents import Declined
from jaxgibbs.analysis.paths import reads, units_of
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph.nodes import Node

_WIDEST = 128  # cells of a separator; ordering a clique takes the cube of its size


class BucketTree(NamedTuple):
    """The order of elimination, with an entry for each cell. A root has the parent -1, and a unit is one tree.

    A cell and those of its separator all have different slots, so a row with a value for each slot assigns them all.
    """

    unit: np.ndarray
    parent: np.ndarray
    depth: np.ndarray
    slot: np.ndarray
    separator: np.ndarray  # (cell, slot)
    joint_values: np.ndarray  # of the cell and its separator, as floats


def _least_degree(neighbours: list[set[int]]) -> tuple[np.ndarray, np.ndarray]:
    """One unit's parents, depths and slots, and its pairs of a cell and a member of its separator.

    The cell with the fewest neighbours goes first, and the last among equals.
    """
    queue = [(len(own), -cell) for cell, own in enumerate(neighbours)]
    heapq.heapify(queue)
    turn: dict[int, int] = {}
    while queue:
        degree, cell = heapq.heappop(queue)
        if (cell := -cell) in turn or degree != len(neighbours[cell]):
            continue
        if degree > _WIDEST:
            raise Declined("too many of its cells interact")
        turn[cell] = len(turn)
        for other in neighbours[cell]:
            neighbours[other] |= neighbours[cell]
            neighbours[other] -= {other, cell}
            heapq.heappush(queue, (len(neighbours[other]), -other))
    parent, depth, slot = [-1] * len(turn), [0] * len(turn), [0] * len(turn)
    pairs: list[tuple[int, int]] = []
    for cell in reversed(turn):
        if taken := {slot[other] for other in neighbours[cell]}:
            parent[cell] = min(neighbours[cell], key=turn.__getitem__)
            depth[cell], slot[cell] = depth[parent[cell]] + 1, min(set(range(len(taken) + 1)) - taken)
            pairs += [(cell, other) for other in neighbours[cell]]
    return np.array([parent, depth, slot]), np.array(pairs).T


def _ancestral_order(latents: Sequence[Latent], priors: Sequence[Node]) -> list[np.ndarray]:
    """Sort keys that put a flag before what it governs, and a state before those that remember it."""
    pairs = zip(reads(priors, latents), latents, strict=True)
    parents = [np.resize(np.diff(own.indptr), latent.leaf.size) for own, latent in pairs]
    sizes = [np.full(latent.leaf.size, latent.statement.array.size) for latent in latents]
    return [np.concatenate(key) for key in ([latent.cells for latent in latents], sizes, parents)]


def bucket_tree(
    rows: sparse.csr_array, latents: Sequence[Latent], priors: Sequence[Node], values: np.ndarray
) -> BucketTree:
    """From the cells that each row reads, the latents' prior densities, and how many values each cell has.

    Units of one shape are ordered once.
    """
    if (longest := np.diff(rows.indptr).max()) > _WIDEST:
        raise Declined(f"one density depends on {longest} of its cells")
    unit = units_of(rows)
    order = np.lexsort([*_ancestral_order(latents, priors), unit])
    graph = sparse.csr_array(rows[:, order].T @ rows[:, order])
    graph.sort_indices()
    ends, found = np.r_[0, np.cumsum(np.bincount(unit))], np.zeros((3, unit.size), int)
    found[0] = -1
    shapes: dict[tuple[bytes, bytes], tuple[np.ndarray, np.ndarray]] = {}
    pairs = [np.zeros((2, 0), int)]
    for k in np.flatnonzero(np.diff(ends) > 1):
        cells, starts = order[ends[k] : ends[k + 1]], graph.indptr[ends[k] : ends[k + 1] + 1]
        near, starts = graph.indices[starts[0] : starts[-1]] - ends[k], starts - starts[0]
        if (key := (starts.tobytes(), near.tobytes())) not in shapes:
            lists = np.split(near, starts[1:-1])
            shapes[key] = _least_degree([set(own.tolist()) - {cell} for cell, own in enumerate(lists)])
        (parent, depth, slot), own_pairs = shapes[key]
        found[:, cells] = np.where(parent < 0, -1, cells[parent]), depth, slot
        pairs.append(cells[own_pairs])
    separator = np.zeros((unit.size, found[2].max() + 1), bool)
    owners, members = np.concatenate(pairs, axis=1)
    separator[owners, found[2, members]] = True
    bits = np.log2(values) + np.bincount(owners, np.log2(values[members]), unit.size)
    return BucketTree(unit, found[0], found[1], found[2], separator, np.exp2(np.minimum(bits, 64)))
