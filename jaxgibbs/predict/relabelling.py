"""Finds labels that a density does not tell apart, as those of a mixture's components or of values that are sorted.

Such a posterior has K! copies of each mode, and chains may stay in one or cross between them. Its integral is K! times
that over the region where one variable is in order, into which every draw can be relabelled.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxgibbs.compiler.layout import Array
from jaxgibbs.results.statistics import statistics

_TRIED = 5  # draws
_MOST_LABELS = 20  # more things than this are alike because their data is, and then they share one mode

Draws = Mapping[str, np.ndarray]  # whole variables, with the axes (draw, cell)
Axes = dict[Array, tuple[int, ...]]  # of some variables, those that run over the labels


@dataclass(frozen=True)
class Symmetry:
    """The labels are in order when the `cells` of the variable `key` are."""

    axes: Axes
    key: str
    cells: np.ndarray

    @property
    def log_copies(self) -> float:
        return math.lgamma(self.cells.size + 1)

    def ordered(self, draws: Draws) -> Draws:
        return _permuted(draws, self.axes, np.argsort(draws[self.key][:, self.cells], axis=1))

    def holds(self, key: np.ndarray) -> np.ndarray:
        return np.all(np.diff(key[:, self.cells], axis=1) >= 0, axis=1)


def _permuted(draws: Draws, axes: Axes, orders: np.ndarray) -> Draws:
    found = dict(draws)
    for array, own in axes.items():
        x = draws[array.name].reshape(-1, *array.shape)
        for axis in own:
            shape = [orders.shape[1] if k == axis else 1 for k in range(len(array.shape))]
            x = np.take_along_axis(x, orders.reshape(-1, *shape), axis + 1)
        found[array.name] = x.reshape(len(x), -1)
    return found


def _candidates(arrays: Sequence[Array], size: int) -> Iterator[Axes]:
    """All axes of that length together, then only the first or the last of each variable, then each variable alone."""
    every = {a: axes for a in arrays if (axes := tuple(k for k, n in enumerate(a.shape) if n == size))}
    found = [every, {a: own[:1] for a, own in every.items()}, {a: own[-1:] for a, own in every.items()}]
    found += [{b: own for b, own in every.items() if b is not a} for a in every]
    found += [{a: (axis,)} for a, own in every.items() for axis in own]
    return (axes for k, axes in enumerate(found) if axes and axes not in found[:k])


def symmetries(arrays: Sequence[Array], draws: Draws, log_density: Callable[[Draws], np.ndarray]) -> list[Symmetry]:
    """A swap and a rotation generate all permutations, so those two are tried, on a few draws."""
    count = len(next(iter(draws.values())))
    some = {name: x[np.linspace(0, count - 1, _TRIED).astype(int)] for name, x in draws.items()}
    before, found = log_density(some), list[Symmetry]()
    for size in sorted({n for array in arrays for n in array.shape if 2 <= n <= _MOST_LABELS}):
        moves = np.array([[[1, 0, *range(2, size)]], [[*range(1, size), 0]]])
        for axes in _candidates(arrays, size):
            if any(array in own.axes for own in found for array in axes):
                continue
            if all(np.allclose(log_density(_permuted(some, axes, move)), before, 1e-11, 1e-7) for move in moves):
                found += _keyed(axes, size, draws)
    return found


def _keyed(axes: Axes, size: int, draws: Draws) -> list[Symmetry]:
    """With the key whose sorted values lie farthest apart, or none if all have ties."""
    best, found = 0.0, []
    for array, own in axes.items():
        at = tuple(np.arange(size) if k in own else 0 for k in range(len(array.shape)))
        cells = np.ravel_multi_index(at, array.shape)
        gaps = np.diff(np.sort(draws[array.name][:, cells], axis=1), axis=1)
        if (gaps > 0).all():
            mean, spread = statistics(gaps[None], ("mean", "sd"))
            if (apart := float(np.min(mean / np.maximum(spread, 1e-300)))) > best:
                best, found = apart, [Symmetry(axes, array.name, cells)]
    return found
