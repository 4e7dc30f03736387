"""Index tables, and gathering and summing through them on the last axis."""

from __future__ import annotations

import hashlib
import weakref
from functools import cached_property, partial
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgibbs.backend import target
from jaxgibbs.library.backend import Backend
from jaxgibbs.library.records import Array
from jaxgibbs.numerics import group_sums

_IN_BOUNDS = lax.GatherScatterMode.PROMISE_IN_BOUNDS
_known: weakref.WeakValueDictionary[bytes, Index] = weakref.WeakValueDictionary()


def digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).data).digest()


class Index:
    """A table of 0-based positions, checked on the host. Equal tables are one object."""

    def __init__(self, array: np.ndarray, key: bytes) -> None:
        self.array, self.key, self.size = array, key, array.size

    @staticmethod
    def of(positions: Any) -> Index:
        if isinstance(positions, Index):
            return positions
        array = np.ascontiguousarray(positions, dtype=np.int32).ravel()
        key = digest(array)
        return _known.setdefault(key, Index(array, key))

    @cached_property
    def stride(self) -> int | None:
        """The step of a table that is a slice, 0 for one that repeats a single position."""
        step = int(self.array[1] - self.array[0]) if self.size > 1 else 1
        return step if self.size and step >= 0 and (np.diff(self.array) == step).all() else None

    @cached_property
    def grid(self) -> tuple[int, int, int] | None:
        """For a table that is `tile(repeat(first + arange(count), inner), outer)`: outer, count and inner."""
        if self.stride is not None or not self.size:
            return None
        first, count = self.array[0], int(self.array[-1] - self.array[0]) + 1
        inner = int(np.argmax(self.array != first))
        if count < 2 or self.size % (count * inner):
            return None
        table = self.array.reshape(-1, count, inner)
        return (len(table), count, inner) if (table == first + np.arange(count)[:, None]).all() else None

    @property
    def is_stored(self) -> bool:
        return self.stride is None

    def is_identity(self, size: int) -> bool:
        return self.size == size and self.stride == 1 and self.array[0] == 0


def distinct(positions: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct positions, all below `size`, and where each given one is among them."""
    if size > 8 * positions.size:
        order = np.argsort(positions, kind="stable")  # linear in the sorted runs that tables mostly are
        ranked, places = positions[order], np.empty_like(order)
        begins = np.r_[True, ranked[1:] != ranked[:-1]][: ranked.size]
        places[order] = np.cumsum(begins) - 1
        return ranked[begins], places
    seen = np.zeros(size, bool)
    seen[positions] = True
    return np.flatnonzero(seen), (np.cumsum(seen) - 1)[positions]


def elements_of(rows: np.ndarray, count: int, width: int) -> np.ndarray:
    """The elements of some of `count` rows. Element `e` of row `r` is always at `e * count + r`."""
    return (np.arange(width)[:, None] * count + rows).ravel()


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `arange(start, start + length)`."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def ranks_within(groups: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """For each position, how many of its group come before it: in the order of any keys, and then as they stand."""
    order, ranks = np.lexsort((*keys, groups)), np.empty(groups.size, np.int64)
    ranks[order] = np.arange(groups.size) - np.searchsorted(groups[order], groups[order])
    return ranks


def gather(xp: Backend, x: Array, positions: Array, known: Index | None = None) -> Array:
    """Elements of the last axis. If the host has the positions, as `known`, an accelerator's gradient is cheaper."""
    if not xp.is_jax:
        return np.take(x, positions, axis=-1)
    if not target.for_cpu():
        if group_sums.is_short(np.size(positions), x.shape[-1]):
            return group_sums.with_masked_gradient(_gather, x, jnp.ravel(positions))
        if known:
            return group_sums.with_listed_gradient(_gather, x, positions, known.array)
    return _gather(x, positions)


def _gather(x: Array, positions: Array) -> Array:
    last = x.ndim - 1
    numbers = lax.GatherDimensionNumbers(tuple(range(last)), (last,), (last,))
    return lax.gather(x, jnp.reshape(positions, (-1, 1)), numbers, (*x.shape[:-1], 1), mode=_IN_BOUNDS)


def scatter_add(xp: Backend, into: Array, positions: Array, x: Array, known: Index | None = None) -> Array:
    """Adds each element of `x` at its position. `known` is as in `gather`."""
    if not xp.is_jax:
        into = np.array(into)
        np.add.at(into, cast("Any", (..., positions)), x)
        return into
    if not target.for_cpu():
        groups = into.shape[-1]
        if group_sums.is_short(np.size(positions), groups):
            return into + group_sums.masked_sums(x, jnp.ravel(positions), groups)
        if known:

            def from_zero(x: Array, positions: Array) -> Array:
                return _scatter_add(jnp.zeros((*x.shape[:-1], groups), x.dtype), positions, x)

            return into + group_sums.listed_sums(from_zero, x, positions, known.array, groups)
    return _scatter_add(into, positions, x)


def _scatter_add(into: Array, positions: Array, x: Array) -> Array:
    last = x.ndim - 1
    numbers = lax.ScatterDimensionNumbers(tuple(range(last)), (last,), (last,))
    return lax.scatter_add(into, jnp.reshape(positions, (-1, 1)), x, numbers, mode=_IN_BOUNDS)


def gather_each(xp: Backend, x: Array, positions: Array) -> Array:
    """As `gather`, with positions that have leading axes of their own."""
    if positions.ndim == 1:
        return gather(xp, x, positions)
    if x.ndim == 1:
        return gather(xp, x, positions.ravel()).reshape(positions.shape)
    lead = np.broadcast_shapes(x.shape[:-1], positions.shape[:-1])
    x, positions = (xp.broadcast_to(a, lead + a.shape[-1:]) for a in (x, positions))
    if xp.is_jax and not target.for_cpu() and group_sums.is_short(positions.shape[-1], x.shape[-1]):
        return group_sums.with_masked_gradient(partial(jnp.take_along_axis, axis=-1), x, positions)
    return xp.take_along_axis(x, positions, axis=-1)
