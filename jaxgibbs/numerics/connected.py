"""Which vertices of a graph are connected, on the host. Each stored entry of a sparse matrix is an edge.

Importing SciPy's graph routines takes longer than planning a small model, so only large or deep graphs go to them.
"""

from __future__ import annotations

import numpy as np
import scipy.sparse as sparse

_FEW_EDGES, _FEW_LEVELS = 100_000, 16  # each level takes a pass over the edges


def components(graph: sparse.sparray) -> tuple[int, np.ndarray]:
    """Of an undirected graph: how many there are, and that of each vertex, in the order of their first vertices."""
    edges = graph.tocoo()
    first, second, root = edges.row, edges.col, np.arange(graph.shape[0])
    while (apart := first != second).any():
        # Each tree joins its lowest neighbour. Within two rounds every tree has merged, so their number halves.
        first, second = first[apart], second[apart]
        np.minimum.at(root, np.maximum(first, second), np.minimum(first, second).astype(root.dtype))
        while ((above := root[root]) != root).any():
            root = above
        first, second = root[first], root[second]
    is_root = root == np.arange(root.size)
    return int(is_root.sum()), (np.cumsum(is_root) - 1)[root]


def on_cycles(graph: sparse.sparray) -> np.ndarray:
    """Each vertex's strong component if it is on a directed cycle, and else -1."""
    count = graph.shape[0]
    if graph.nnz <= _FEW_EDGES:
        edges = graph.tocoo()
        tails, heads = edges.row, edges.col
        for _ in range(_FEW_LEVELS):  # an edge of a cycle has one before it and one after it
            kept = (np.bincount(heads, minlength=count)[tails] > 0) & (np.bincount(tails, minlength=count)[heads] > 0)
            if not kept.any():
                return np.full(count, -1)
            tails, heads = tails[kept], heads[kept]
    labels = sparse.csgraph.connected_components(graph, connection="strong")[1]
    return np.where((np.bincount(labels)[labels] > 1) | (graph.diagonal() != 0), labels, -1)


def reachable(graph: sparse.csr_array, sources: np.ndarray) -> np.ndarray:
    """Whether each vertex is a source, or the end of a directed path from one."""
    count = graph.shape[0]
    found = np.zeros(count, bool)
    found[sources] = True
    if graph.nnz <= _FEW_EDGES:
        tails = np.repeat(np.arange(count), np.diff(graph.indptr))
        for _ in range(_FEW_LEVELS):
            if found[heads := graph.indices[found[tails]]].all():
                return found
            found[heads] = True
    indices, starts = np.append(graph.indices, sources), np.r_[graph.indptr, graph.nnz + sources.size]
    rooted = sparse.csr_array((np.ones(indices.size), indices, starts), shape=(count + 1, count + 1))
    found[sparse.csgraph.breadth_first_order(rooted, count, return_predecessors=False)[1:]] = True
    return found
