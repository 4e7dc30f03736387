"""Works through the data of a large batch a few data sets at a time, so that NumPy's temporaries stay in cache."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

_BLOCK = 2**15  # elements
LARGE = 8 * _BLOCK  # arrays of more are worth dividing


def row_blocks(table: np.ndarray) -> list[slice]:
    """Of its first axis."""
    step = max(1, _BLOCK * len(table) // max(table.size, 1))
    return [slice(first, min(first + step, len(table))) for first in range(0, len(table), step)]


def indicator(holds: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """1 where an elementwise test of some arrays holds, and else 0. A large result that is all 1 takes no memory."""
    if all(np.size(x) <= LARGE for x in arrays):
        return np.asarray(holds(*arrays), float)
    spread = np.broadcast_arrays(*arrays)
    result = np.empty(spread[0].shape, bool)
    for rows in row_blocks(result):
        result[rows] = holds(*(x[rows] for x in spread))
    return np.broadcast_to(np.ones(result.shape[-1:]), result.shape) if result.all() else result.astype(float)


def take_columns(table: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Along the last axis. Rows that share their memory still do."""
    if table.ndim == 2 and table.size and not table.strides[0]:
        return np.broadcast_to(table[0, positions], (len(table), len(positions)))
    return np.take(table, positions, axis=-1)
