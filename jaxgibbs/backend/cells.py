"""Stand-ins for traced arrays made of single numbers, so that one operation can fetch or place many."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

LEAST = 8  # cells, below which they are handled one by one


@dataclass(frozen=True, eq=False)
class Cell:
    """One element of an array, in row-major order, as an array of size 1. A NumPy source is a constant."""

    source: Any
    index: int
    shape: tuple[int, ...]

    @property
    def array(self) -> jax.Array:
        if isinstance(self.source, np.ndarray):
            return lax.full(self.shape, self.source.flat[self.index], self.source.dtype)
        own = self.source if self.source.size == 1 else self.source.reshape(-1)[self.index : self.index + 1]
        return own.reshape(self.shape)


def constant(value: Any) -> Any:
    """The number in a cell that is known while tracing, or else None."""
    return value.source.flat[value.index] if isinstance(value, Cell) and isinstance(value.source, np.ndarray) else None


def gathered(cells: Sequence[Cell]) -> jax.Array:
    """The vector of some cells of one dtype, by one selection from the stretches of their sources."""
    known = [constant(cell) for cell in cells]
    numbers = np.array([number for number in known if number is not None], cells[0].source.dtype)
    if len(numbers) == len(cells) and numbers.tobytes() == numbers[:1].tobytes() * len(cells):
        return lax.full(numbers.shape, numbers[0], numbers.dtype)
    count, sources = itertools.count(), dict[int, tuple[Any, list[tuple[int, int]]]]()
    for place, (cell, number) in enumerate(zip(cells, known, strict=True)):
        source, index = (cell.source, cell.index) if number is None else (numbers, next(count))
        sources.setdefault(id(source), (source, []))[1].append((place, index))
    stretches, order, length = [], np.empty(len(cells), np.int32), 0
    for source, pairs in sources.values():
        places, indexes = np.array(pairs).T
        stretches.append(jnp.ravel(source)[indexes.min() : indexes.max() + 1])
        order[places] = length + indexes - indexes.min()
        length += len(stretches[-1])
    pool = jnp.concatenate(stretches)
    if length == 1:
        return jnp.broadcast_to(pool, order.shape)
    step = int(order[1] - order[0]) if len(order) > 1 else 1
    if step > 0 and (np.diff(order) == step).all():
        return lax.slice(pool, (int(order[0]),), (int(order[-1]) + 1,), (step,))
    return pool.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)


@dataclass(frozen=True, eq=False)
class Joined:
    """A concatenation of cells and vectors."""

    parts: tuple[Cell | jax.Array, ...]

    @functools.cached_property
    def array(self) -> jax.Array:
        vectors: list[jax.Array] = []
        for are_cells, run in itertools.groupby(self.parts, lambda part: isinstance(part, Cell)):
            parts: list[Any] = list(run)
            vectors += [gathered(parts)] if are_cells and len(parts) >= LEAST else map(array_of, parts)
        return jnp.concatenate(vectors)


@dataclass(frozen=True, eq=False)
class Spikes:
    """A sum of vectors, most of which are 0 but for one cell, as are the slopes of what reads one cell."""

    size: int
    cells: tuple[tuple[int, Cell], ...]  # with their positions
    vectors: tuple[jax.Array, ...] = ()

    @functools.cached_property
    def array(self) -> jax.Array:
        positions, cells = zip(*sorted(self.cells, key=lambda pair: pair[0]), strict=True)
        values = gathered(cells)
        if (np.diff(positions) == 1).all():
            total = lax.pad(values, np.zeros((), values.dtype), [(positions[0], self.size - 1 - positions[-1], 0)])
        else:
            total = jnp.zeros(self.size, values.dtype).at[np.array(positions, np.int32)].add(values)
        return functools.reduce(lax.add, self.vectors, total)


@dataclass(frozen=True, eq=False)
class Written:
    """A vector after some cells have been written to it in turn, at traced positions of one dtype."""

    vector: jax.Array
    writes: tuple[tuple[Cell, Cell], ...]  # the position and the value

    @functools.cached_property
    def array(self) -> jax.Array:
        def write(vector: jax.Array, position: jax.Array, value: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice(vector, value.reshape(1), (position,), allow_negative_indices=False)

        if len(self.writes) < LEAST:
            return functools.reduce(lambda vector, own: write(vector, *map(array_of, own)), self.writes, self.vector)
        columns = [gathered(column) for column in zip(*self.writes, strict=True)]
        return lax.scan(lambda vector, own: (write(vector, *own), None), self.vector, columns)[0]


Value = Any  # a traced array or one of these stand-ins; every array of size 1 with a NumPy dtype is a `Cell`


def array_of(value: Value) -> jax.Array:
    return value.array if isinstance(value, Cell | Joined | Spikes | Written) else value


def value_of(array: Any) -> Value:
    if array.size != 1 or not isinstance(array.dtype, np.dtype):
        return array
    return Cell(np.asarray(array) if isinstance(array, np.ndarray | np.generic) else array, 0, array.shape)
