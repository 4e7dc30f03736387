"""Moves the chains of a block of data sets forward, on threads or devices."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from jaxgibbs.backend.compile import cast, precision_scope
from jaxgibbs.backend.target import carried
from jaxgibbs.engine import chunk
from jaxgibbs.engine.executable import Executable
from jaxgibbs.engine.sampler import Data, State
from jaxgibbs.engine.saved import Packed
from jaxgibbs.engine.settings import Settings
from jaxgibbs.engine.statistics import STATISTICS, summarise
from jaxgibbs.engine.store import Store
from jaxgibbs.errors import ModelError

_RETUNE_BYTES = 2**21  # of the states that one thread pools at a time

Fault = tuple[int, int, int]  # the sweeps that a lane has done, the lane, and its status


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


class Workers(contextlib.AbstractContextManager):
    """The calling thread and as many more as make up `count`."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(max(1, count - 1), "jaxgibbs")

    def drain(self, queue: deque[Any], do: Callable[[Any], None]) -> None:
        """Calls `do` on each item. It may append more."""
        failed = False

        def work() -> None:
            nonlocal failed
            while not failed:
                try:
                    item = queue.popleft()
                except IndexError:
                    return
                try:
                    do(item)
                except BaseException:
                    failed = True
                    raise

        others = [self._pool.submit(carried(work)) for _ in range(min(self.count, len(queue)) - 1)]
        work()
        for other in others:
            other.result()

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown()


@dataclass(frozen=True)
class Stretch:
    """`count` times `stride` sweeps after the `first`. If `draw` is set, each stride ends in a kept draw."""

    first: int
    stride: int
    count: int = 1
    draw: int | None = None  # where the first of them is stored

    @property
    def stop(self) -> int:
        return self.first + self.stride * self.count


def summaries(draws: dict[str, np.ndarray], workers: Workers) -> dict[str, np.ndarray]:
    """(data set, statistic, cell) by name, computed on all threads."""
    tables = {name: np.empty((len(a), len(STATISTICS), a.shape[3])) for name, a in draws.items()}
    queue: deque[tuple[str, slice]] = deque()
    for name, array in draws.items():
        step = -(-len(array) // (2 * workers.count))
        queue.extend((name, slice(at, at + step)) for at in range(0, len(array), step))

    def fill(item: tuple[str, slice]) -> None:
        name, rows = item
        tables[name][rows] = summarise(draws[name][rows])

    workers.drain(queue, fill)
    return tables


class Block:
    """The rows `first:stop`, all at one sweep. States and draws are written straight into the store.

    They go on from the store's states, or else begin with `fresh` ones. `data` are theirs, if already on the device.
    """

    def __init__(
        self,
        store: Store,
        executable: Executable,
        settings: Settings,
        first: int,
        stop: int,
        fresh: State | None = None,
        data: Data | None = None,
    ) -> None:
        self._sampler, self._layout, self.executable, self.settings = store.sampler, store.layout, executable, settings
        self._store, self._first, self._stop, self._failures = store, first, stop, store.failures
        self._words = chunk.seed_words(settings.seed, settings.stream)
        self._data = executable.data(store.sampler, first) if data is None else data
        self._table = chunk.lane_table(store.sampler.numbers[first:stop], settings.chains)
        self._healthy = ~np.isin(np.arange(first, stop), list(self._failures))
        self.lanes = np.flatnonzero(self._healthy[self._table[:, chunk.SLOT]])  # those that still move
        self._begin(fresh)

    def _begin(self, fresh: State | None) -> None:
        if fresh is not None:
            self._store.put(self._first, self._stop, self._layout.pack(fresh))

    def _by_lane(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: array.reshape(len(self._table), *array.shape[2:]) for name, array in arrays.items()}

    @functools.cached_property
    def _states(self) -> Packed:
        return self._store.states(self._first, self._stop)

    @functools.cached_property
    def _lane_states(self) -> Packed:
        return self._by_lane(self._states)

    @functools.cached_property
    def _draws(self) -> dict[str, np.ndarray]:
        return self._by_lane(self._store.draws_of(self._first, self._stop))

    def meanwhile(self, chore: Callable[[], Any]) -> None:
        """Offers work that the host could do while it waits for a device. Here it never waits."""

    @property
    def can_settle(self) -> bool:
        """Whether the host has room for what `settle` would bring."""
        return True

    def settle(self, draws: bool = True) -> None:
        """Brings the store's states, and perhaps its draws, up to date. Here they always are."""

    def summaries(self, workers: Workers) -> dict[str, np.ndarray]:
        return summaries(self._store.draws_of(self._first, self._stop), workers)

    def advance(self, stretch: Stretch, workers: Workers) -> None:
        # The earliest fault of a data set is the one to report, as it does not depend on where chunks end.
        for done, lane, status in sorted(self._move(stretch, workers)):
            self._fail(lane, done, status)

    def _move(self, stretch: Stretch, workers: Workers) -> list[Fault]:
        geometry, share = self.executable.geometry, -(-len(self.lanes) // workers.count)
        size = geometry.width
        if geometry.simd:
            size = min(size, -(-share // geometry.simd) * geometry.simd)
        elif geometry.threaded:
            size = max(1, min(size, share, geometry.rows // stretch.count))
        most = geometry.pitch if geometry.vmap else geometry.rows // size
        queue = deque((self.lanes[at : at + size], 0) for at in range(0, len(self.lanes), size))
        faults: list[Fault] = []
        states, draws = self._lane_states, {} if stretch.draw is None else self._draws  # before the threads ask

        def call(item: tuple[np.ndarray, int]) -> None:
            lanes, done = item
            count = min(stretch.count - done, most)
            with precision_scope(self.settings.precision):
                outcomes = self._call(lanes, stretch, done, count, states, draws)
            if outcomes[:, 1].any():
                bad = outcomes[:, 1] != chunk.FINE
                faults.extend(zip(outcomes[bad, 0].tolist(), lanes[bad].tolist(), outcomes[bad, 1], strict=True))
                lanes = lanes[~bad]
            if done + count < stretch.count and len(lanes):
                queue.append((lanes, done + count))  # taking turns keeps every thread busy to the end

        if geometry.threaded:
            workers.drain(queue, call)
        while queue:
            call(queue.popleft())
        return faults

    def retune(self, number: int, workers: Workers) -> None:
        healthy, states = np.flatnonzero(self._healthy), self._states
        step = max(1, _RETUNE_BYTES // (self.settings.chains * self._layout.bytes))

        def pool(rows: np.ndarray) -> None:
            own = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else rows
            before = self._layout.unpack({dtype: cells[own] for dtype, cells in states.items()})
            for dtype, cells in self._layout.pack(
                self._sampler.retune(np, before, number, self.settings.warmup)
            ).items():
                states[dtype][own] = cells

        # BLAS threads would spin on the cores that the chains need, and their number could change the rounding.
        with _thread_pools().limit(limits=1, user_api="blas"):
            workers.drain(deque(healthy[at : at + step] for at in range(0, len(healthy), step)), pool)

    def _order(self, stretch: Stretch, done: int, count: int, pitch: int) -> chunk.Order:
        first = stretch.first + done * stretch.stride
        keeping = chunk.DROPPED if stretch.draw is None else chunk.PILOT if self.settings.pilot else chunk.KEPT
        return chunk.Order(*self._words, self.settings.warmup, first, stretch.stride, count, keeping, pitch)

    def _call(
        self, lanes: np.ndarray, stretch: Stretch, done: int, count: int, states: Packed, draws: dict[str, np.ndarray]
    ) -> np.ndarray:
        geometry, active = self.executable.geometry, len(lanes)
        order = self._order(stretch, done, count, count if geometry.threaded else geometry.pitch)
        padded = np.full(geometry.width, lanes[0])  # a real state, on which no rejection loop runs to its bound
        padded[:active] = lanes
        table = self._table[padded]
        table[active:, chunk.ACTIVE] = 0
        where = slice(lanes[0], lanes[-1] + 1) if lanes[-1] - lanes[0] < active else lanes
        packed = {dtype: cells[where if active == geometry.width else padded] for dtype, cells in states.items()}

        def take(name: str, new: np.ndarray) -> None:
            at = (stretch.draw or 0) + done
            draws[name][where, at : at + count] = new[:active, :count]

        packed, outcomes = self.executable(order, table, packed, self._data, take)
        if stretch.first >= self.settings.warmup:
            packed = self._layout.without_adaptation(packed)
        for dtype, cells in packed.items():
            states[dtype][where, : cells.shape[1]] = cells[:active]
        return outcomes[:active]

    def _fail(self, lane: int, done: int, status: int) -> None:
        slot, chain = divmod(lane, self.settings.chains)
        if self._healthy[slot]:
            error = self._diagnose(lane, self._first + slot, chain, done, status)
            if not self.settings.batch:
                raise error
            self._failures[self._first + slot] = error
            self._healthy[slot] = False
            self.lanes = self.lanes[self.lanes // self.settings.chains != slot]

    def _diagnose(self, lane: int, row: int, chain: int, done: int, status: int) -> ModelError:
        sampler = self._sampler
        state = self._layout.unpack({dtype: cells[lane].copy() for dtype, cells in self._lane_states.items()})
        if status == chunk.STATE_FAULT:
            return sampler.diagnose(state, row)
        data = jax.tree.map(cast, {**sampler.shared, **{name: x[row] for name, x in sampler.batched.items()}})
        number = int(sampler.numbers[row])
        noise = chunk.noise_of(np.array(self._words, np.uint32), number, chain, chunk.REPORT_STREAM).at(done - 1)
        return sampler.diagnose_report(state, data, noise, row)
