"""Everything that a run has produced so far for one sampler's data sets, on the host."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from jaxgibbs.engine.packing import Layout
from jaxgibbs.engine.sampler import Failures, Sampler
from jaxgibbs.engine.saved import Packed, Place, Record, SavedChains, failures_from_json, failures_to_json, prefixed
from jaxgibbs.engine.settings import Settings
from jaxgibbs.engine.statistics import STATISTICS
from jaxgibbs.errors import ModelError

UNSTARTED = -1
OF_THE_PLAN = "sample_stats/"  # results that another plan may lack, and that then count as 0


@dataclass(frozen=True, eq=False)
class Progress:
    """What some data sets have reached. Once a summary-only run has finished them, only their `summary` is left."""

    numbers: np.ndarray
    sweeps: int
    target: int  # the draws per chain at which the run aimed
    failures: Failures  # by number
    chains: SavedChains | None
    first_draw: int = 0
    draws: Mapping[str, np.ndarray] = field(default_factory=dict)  # from the first one on
    summary: Mapping[str, np.ndarray] = field(default_factory=dict)

    def to_record(self) -> Record:
        chains, arrays = self.chains.to_record() if self.chains else (None, {"numbers": self.numbers})
        arrays |= {f"draws:{name}": x for name, x in self.draws.items()}
        arrays |= {f"summary:{name}": x for name, x in self.summary.items()}
        facts = {"sweeps": self.sweeps, "target": self.target, "first_draw": self.first_draw, "chains": chains}
        return facts | {"failures": failures_to_json(self.failures)}, arrays

    @staticmethod
    def from_record(record: Record) -> Progress:
        facts, arrays = record
        chains = facts["chains"] and SavedChains.from_record(facts["chains"], arrays)
        draws, summary = prefixed(arrays, "draws:"), prefixed(arrays, "summary:")
        numbers, failures = np.asarray(arrays["numbers"]), failures_from_json(facts["failures"])
        return Progress(
            numbers, facts["sweeps"], facts["target"], failures, chains, facts["first_draw"], draws, summary
        )


@dataclass(eq=False)
class _Held:
    """The states (data set, chain, cell) and draws (data set, chain, draw, cell) of the rows `first:stop`."""

    first: int
    stop: int
    states: Packed
    draws: dict[str, np.ndarray]


def _shapes(places: Iterable[Place]) -> dict[str, tuple[int, ...]]:
    return {place.name: place.shape for place in places}


class Store:
    """It holds all rows at once, except in summary-only mode, where it holds only the unfinished blocks."""

    def __init__(self, sampler: Sampler, layout: Layout, settings: Settings) -> None:
        self.sampler, self.layout, self._settings = sampler, layout, settings
        self.shapes = dict(sampler.shapes)
        self.target = settings.draws
        self.sweeps = np.full(sampler.datasets, UNSTARTED)
        self.tuned = np.ones(sampler.datasets, bool)  # false where the values came from another plan
        self.failures: Failures = {}  # by row
        self.summary: dict[str, np.ndarray] = {}  # (data set, statistic, cell)
        self._held: list[_Held] = []
        for name in self.shapes if settings.summary_only else ():
            self.summary[name] = self._no_summary(name)
        if not settings.summary_only:
            self.draws_of(0, sampler.datasets)

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """Of all rows."""
        return self._held[0].draws

    @property
    def last_sweep(self) -> int:
        return self._settings.unkept + self.target * self._settings.thin

    def drawn(self, sweeps: int) -> int:
        """The draws of this run that a chain has kept after so many sweeps."""
        return max(0, sweeps - self._settings.unkept) // self._settings.thin

    def states(self, first: int, stop: int) -> Packed:
        """Of these rows."""
        held, rows = self._holding(first, stop)
        return {dtype: cells[rows] for dtype, cells in held.states.items()}

    def draws_of(self, first: int, stop: int) -> dict[str, np.ndarray]:
        """In summary-only mode they take no room until they are asked for, as they may stay on a device."""
        held, rows = self._holding(first, stop)
        held.draws |= {
            name: self._no_draws(held.stop - held.first, name) for name in self.shapes if name not in held.draws
        }
        return {name: array[rows] for name, array in held.draws.items()}

    def _holding(self, first: int, stop: int) -> tuple[_Held, slice]:
        held = next((own for own in self._held if own.first <= first < stop <= own.stop), None)
        if held is None:
            self._held.append(held := _Held(first, stop, self.layout.zeros(stop - first, self._settings.chains), {}))
        return held, slice(first - held.first, stop - held.first)

    def copy(self, first: int, stop: int) -> Packed:
        """The states of these rows, for `put` to bring back."""
        return {dtype: cells.copy() for dtype, cells in self.states(first, stop).items()}

    def put(self, first: int, stop: int, packed: Packed) -> None:
        for dtype, cells in self.states(first, stop).items():
            cells[...] = packed[dtype]

    def summarise(self, first: int, stop: int, tables: Mapping[str, np.ndarray]) -> None:
        """Keeps the statistics of finished rows in place of their draws."""
        for name, table in self.summary.items():
            table[first:stop] = tables.get(name, 0)
            table[[row for row in range(first, stop) if row in self.failures]] = np.nan
        self._held = [own for own in self._held if (self.sweeps[own.first : own.stop] < self.last_sweep).any()]

    def grow(self, target: int) -> None:
        """Makes room for more draws, one result at a time so that few are held twice."""
        kept, self.target = self.target, target
        for name, old in self.draws.items():
            self.draws[name] = np.zeros((*old.shape[:2], target, old.shape[3]), old.dtype)
            self.draws[name][:, :, :kept] = old

    def blocks(self, most: int | None = None) -> Iterator[tuple[int, int]]:
        """Ranges of rows that stand at one sweep, are tuned alike and are held together."""
        changes = np.flatnonzero((np.diff(self.sweeps) != 0) | np.diff(self.tuned)) + 1
        edges = {0, *changes.tolist(), *(end for own in self._held for end in (own.first, own.stop)), len(self.sweeps)}
        for begin, end in itertools.pairwise(sorted(edges)):
            for first in range(begin, end, most or end):
                yield first, min(first + (most or end), end)

    def saved(self, first: int, stop: int) -> SavedChains:
        sampler, states, places = self.sampler, self.states(first, stop), self.layout.places
        if self.sweeps[first] >= self._settings.warmup:
            states, places = self.layout.without_adaptation(states), self.layout.lasting
        updates = sampler.updates if self.tuned[first] else None
        return SavedChains(sampler.numbers[first:stop], states, places, sampler.cells, updates)

    def progress(self, first: int, stop: int, since: int) -> Progress:
        """What a block has added since it stood at sweep `since`."""
        numbers, sweeps, draw = self.sampler.numbers, int(self.sweeps[first]), self.drawn(since)
        failures = {int(numbers[row]): self.failures[row] for row in range(first, stop) if row in self.failures}
        if self._settings.summary_only and sweeps == self.last_sweep:
            summary = {name: table[first:stop] for name, table in self.summary.items()}
            return Progress(numbers[first:stop], sweeps, self.target, failures, None, summary=summary)
        draws = {name: x[:, :, draw : self.drawn(sweeps)] for name, x in self.draws_of(first, stop).items()}
        return Progress(numbers[first:stop], sweeps, self.target, failures, self.saved(first, stop), draw, draws)

    def restore(self, progress: Progress) -> None:
        """Takes those of its data sets that are this sampler's, however they were grouped and planned before."""
        if progress.target > self.target:
            self.grow(progress.target)
        numbers = self.sampler.numbers
        rows = np.minimum(np.searchsorted(numbers, progress.numbers), len(numbers) - 1)
        mine = np.flatnonzero(numbers[rows] == progress.numbers)
        if not mine.size:
            return
        self._match(progress.draws or progress.summary)
        for at in np.split(mine, np.flatnonzero(np.diff(rows[mine]) > 1) + 1):
            first, stop = int(rows[at[0]]), int(rows[at[-1]]) + 1
            own = slice(at[0], at[-1] + 1) if at[-1] - at[0] < at.size else at
            self.sweeps[first:stop] = progress.sweeps
            failed = (row for row in range(first, stop) if numbers[row] in progress.failures)
            self.failures |= {row: progress.failures[numbers[row]] for row in failed}
            if progress.chains is None:
                self.summarise(first, stop, {name: table[own] for name, table in progress.summary.items()})
                continue
            self._restore_states(first, stop, progress.chains.select(own))
            draws = self.draws_of(first, stop)
            for name, x in progress.draws.items():
                draws[name][:, :, progress.first_draw : self.drawn(progress.sweeps)] = x[own]

    def _restore_states(self, first: int, stop: int, saved: SavedChains) -> None:
        sampler, layout = self.sampler, self.layout
        same = (
            saved.updates == sampler.updates
            and _shapes(saved.places) in (_shapes(layout.places), _shapes(layout.lasting))
            and all(np.array_equal(cells, saved.cells[name]) for name, cells in sampler.cells.items())
        )
        self.tuned[first:stop] = same
        if same:
            packed = saved.packed if saved.places == layout.places else layout.pack(layout.from_named(saved.named()))
            return self.put(first, stop, packed)
        healthy = np.flatnonzero([row not in self.failures for row in range(first, stop)])
        if healthy.size:
            packed = layout.pack(sampler.adopt(saved.select(healthy), first + healthy))
            for dtype, cells in self.states(first, stop).items():
                cells[healthy] = packed[dtype]

    def _match(self, results: Mapping[str, np.ndarray]) -> None:
        """Refuses stored results of other variables or sizes, and makes room for those of an earlier plan."""
        stored = {name: x.shape[-1] for name, x in results.items()}
        wanted = {name: math.prod(shape) for name, shape in self.shapes.items()}
        for name in sorted(stored.keys() | wanted.keys()) if results else ():
            if not name.startswith(OF_THE_PLAN):
                if stored.get(name) != wanted.get(name):
                    counts = f"{stored.get(name, 'no')} cells of {name.split('/')[-1]}, not {wanted.get(name, 'none')}"
                    raise ModelError(f"with another model or other monitors: it has {counts}")
            elif name not in wanted:
                self.shapes[name] = ()
                for held in self._held:
                    held.draws[name] = self._no_draws(held.stop - held.first, name)
                if self._settings.summary_only:
                    self.summary[name] = self._no_summary(name)

    def _no_summary(self, name: str) -> np.ndarray:
        shape = (self.sampler.datasets, len(STATISTICS), math.prod(self.shapes[name]))
        return np.full(shape, np.nan, self._settings.precision)

    def _no_draws(self, rows: int, name: str) -> np.ndarray:
        """Zeros are needed only where some draws may never be made, as for a data set that fails.

        Otherwise no page is touched here, so that the threads that fill them also pay for them.
        """
        shape = (rows, self._settings.chains, self.target, math.prod(self.shapes[name]))
        has_gaps = self._settings.batch or name.startswith(OF_THE_PLAN)
        return (np.zeros if has_gaps else np.empty)(shape, self._settings.precision)
