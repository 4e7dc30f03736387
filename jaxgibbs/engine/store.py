"""Everything that a run has produced so far, on the host."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxgibbs.engine import machine
from jaxgibbs.engine.geometry import draw_bytes
from jaxgibbs.engine.packing import Layout, Packed
from jaxgibbs.engine.sampler import Sampler
from jaxgibbs.engine.settings import Settings
from jaxgibbs.engine.snapshot import failures_from_json, failures_to_json
from jaxgibbs.engine.statistics import STATISTICS
from jaxgibbs.errors import ModelError

UNSTARTED = -1
Record = tuple[dict[str, Any], dict[str, np.ndarray]]  # JSON and arrays

_SURELY_FREE = 2**26  # below this, asking the system takes longer than it is worth


def check_memory(sampler: Sampler, settings: Settings, draws: int, state_bytes: int = 0) -> None:
    """Refuses a run whose results cannot fit."""
    row = draw_bytes(sampler, settings)
    size = settings.chains * (draws * row + state_bytes)
    size = size + sampler.datasets * len(STATISTICS) * row if settings.summary_only else size * sampler.datasets
    if size < _SURELY_FREE or size < (free := machine.free_memory()):
        return
    cells = {name: math.prod(shape) for name, shape in sampler.shapes.items()}
    counts = f"{settings.chains:,} chains x {draws:,} draws x {sum(cells.values()):,} values"
    remedies = ["keep fewer draws (raise thin to run as long)", "run fewer chains"]
    if cells:
        largest = max(cells, key=cells.__getitem__)
        remedies.append(f"monitor less (the largest is {largest.split('/')[-1]}, with {cells[largest]:,} values)")
    if sampler.datasets > 1 and not settings.summary_only:
        counts = f"{sampler.datasets:,} data sets x {counts}"
        remedies.append("set summary_only=True")
    raise ModelError(
        f"the results need {machine.size_text(size)} of memory ({counts}), and {machine.size_text(free)} is free",
        remedy=f"To make them fit, {', '.join(remedies[:-1])} or {remedies[-1]}.",
    )


class Store:
    """States are (data set, chain, cell) and draws (data set, chain, draw, cell).

    In summary-only mode both are held for the current block alone, which begins at data set `_base`.
    """

    def __init__(self, sampler: Sampler, layout: Layout, settings: Settings, origin: int) -> None:
        """`origin` is the sweep at which this run takes over from an earlier one."""
        self._layout, self._settings = layout, settings
        self._cells = {name: math.prod(shape) for name, shape in sampler.shapes.items()}
        self._earlier = max(0, origin - settings.warmup) // settings.thin
        self.target = settings.draws
        self.sweeps = np.full(sampler.datasets, UNSTARTED)
        self.failures: dict[int, ModelError] = {}
        self.summary: dict[str, np.ndarray] = {}  # (data set, statistic, cell)
        if settings.summary_only:
            for name, cells in self._cells.items():
                self.summary[name] = np.full((sampler.datasets, len(STATISTICS), cells), np.nan, settings.precision)
        self._hold(0, 0 if settings.summary_only else sampler.datasets)

    @property
    def last_sweep(self) -> int:
        return self._settings.warmup + (self._earlier + self.target) * self._settings.thin

    def drawn(self, sweeps: int) -> int:
        """The draws of this run that a chain has kept after so many sweeps."""
        return max(0, max(0, sweeps - self._settings.warmup) // self._settings.thin - self._earlier)

    def views(self, first: int, stop: int) -> tuple[Packed, dict[str, np.ndarray]]:
        """The states and draws of these data sets."""
        if not self._base <= first < stop <= self._end:
            self._hold(first, stop)
        rows = slice(first - self._base, stop - self._base)
        return {d: cells[rows] for d, cells in self.states.items()}, {n: a[rows] for n, a in self.draws.items()}

    def grow(self, target: int) -> None:
        """Makes room for more draws, one result at a time so that few are held twice."""
        kept, self.target = self.target, target
        for name, old in self.draws.items():
            self.draws[name] = np.empty((*old.shape[:2], target, old.shape[3]), old.dtype)
            self.draws[name][:, :, :kept] = old

    def blocks(self, most: int) -> Iterator[tuple[int, int]]:
        """Ranges of data sets that stand at one sweep."""
        edges = [0, *(np.flatnonzero(np.diff(self.sweeps)) + 1).tolist(), len(self.sweeps)]
        for begin, end in itertools.pairwise(edges):
            for first in range(begin, end, most):
                yield first, min(first + most, end)

    def record(self, first: int, stop: int, since: int) -> Record:
        """What a block has added since it stood at sweep `since`."""
        sweeps, draw = int(self.sweeps[first]), self.drawn(since)
        failures = failures_to_json({d: self.failures[d] for d in range(first, stop) if d in self.failures})
        facts = {"first": first, "stop": stop, "sweeps": sweeps, "draw": draw, "target": self.target}
        if self._summarised(sweeps):
            arrays = {f"summary:{name}": array[first:stop] for name, array in self.summary.items()}
        else:
            states, draws = self.views(first, stop)
            arrays = {f"state:{dtype}": cells for dtype, cells in states.items()}
            arrays |= {f"draws:{name}": array[:, :, draw : self.drawn(sweeps)] for name, array in draws.items()}
        return facts | {"failures": failures}, arrays

    def restore(self, record: Record) -> None:
        facts, arrays = record
        first, stop, sweeps = facts["first"], facts["stop"], facts["sweeps"]
        if facts["target"] > self.target:
            self.grow(facts["target"])
        self.sweeps[first:stop] = sweeps
        self.failures.update(failures_from_json(facts["failures"]))
        if self._summarised(sweeps):
            for name, array in self.summary.items():
                array[first:stop] = arrays[f"summary:{name}"]
            return
        states, draws = self.views(first, stop)
        for dtype, cells in states.items():
            cells[...] = arrays[f"state:{dtype}"]
        for name, array in draws.items():
            array[:, :, facts["draw"] : self.drawn(sweeps)] = arrays[f"draws:{name}"]

    def _summarised(self, sweeps: int) -> bool:
        return self._settings.summary_only and sweeps == self.last_sweep

    def _hold(self, first: int, stop: int) -> None:
        self._base, self._end = first, stop
        lead = (stop - first, self._settings.chains)
        self.states = self._layout.zeros(*lead)
        # Left untouched, so that the threads that fill the pages also pay for them.
        self.draws = {n: np.empty((*lead, self.target, c), self._settings.precision) for n, c in self._cells.items()}
