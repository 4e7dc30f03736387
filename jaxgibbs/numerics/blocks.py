"""Works through the data of a large batch a few data sets at a time, so that NumPy's temporaries stay in cache."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

_BLOCK = 2**15  # elements


def row_blocks(table: np.ndarray) -> list[slice]:
    """Of its first axis."""
    step = max(1, _BLOCK * len(table) // max(table.size, 1))
    return [slice(first, min(first + step, len(table))) for first in range(0, len(table), step)]


def indicator(holds: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """1 where an elementwise test of some arrays holds, and else 0. A large result that is all 1 takes no memory."""
    if all(np.size(x) <= 8 * _BLOCK for x in arrays):
        return np.asarray(holds(*arrays), float)
    spread = np.broadcast_arrays(*arrays)
    result = np.empty(spread[0].shape, bool)
    for rows in row_blocks(result):
        result[rows] = holds(*(x[rows] for x in spread))
    return np.broadcast_to(np.ones(result.shape[-1:]), result.shape) if result.all() else result.astype(float)
