"""Moves the chains of a block of data sets forward, on threads or devices."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxgibbs.backend.compile import cast, precision_scope
from jaxgibbs.engine import chunk
from jaxgibbs.engine.executable import Executable
from jaxgibbs.engine.settings import Settings
from jaxgibbs.engine.store import Store
from jaxgibbs.errors import ModelError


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

        others = [self._pool.submit(work) for _ in range(min(self.count, len(queue)) - 1)]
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


class Block:
    """The rows `first:stop`, all at one sweep. States and draws are written straight into the store."""

    def __init__(self, store: Store, executable: Executable, settings: Settings, first: int, stop: int) -> None:
        self._sampler, self._layout, self.executable, self.settings = store.sampler, store.layout, executable, settings
        self._first, self._failures = first, store.failures
        self._words = chunk.seed_words(settings.seed, settings.stream)
        self._data = executable.data(store.sampler, first)
        self._states, draws = store.views(first, stop)
        lanes = (stop - first) * settings.chains
        self._lane_states = {dtype: cells.reshape(lanes, cells.shape[2]) for dtype, cells in self._states.items()}
        self._draws = {name: array.reshape(lanes, *array.shape[2:]) for name, array in draws.items()}
        slots, chains = np.divmod(np.arange(lanes), settings.chains)
        self._table = np.stack([store.sampler.numbers[first + slots], chains, slots, np.ones_like(slots)], 1).astype(
            np.int32
        )
        self._healthy = np.array([row not in self._failures for row in range(first, stop)])
        self.lanes = np.flatnonzero(self._healthy[slots])  # those that still move

    def advance(self, stretch: Stretch, workers: Workers) -> None:
        geometry = self.executable.geometry
        size = geometry.width
        if geometry.threaded:
            size = max(1, min(size, -(-len(self.lanes) // workers.count), geometry.rows // stretch.count))
        queue = deque((self.lanes[at : at + size], 0) for at in range(0, len(self.lanes), size))
        faults: list[tuple[int, int, int]] = []

        def call(item: tuple[np.ndarray, int]) -> None:
            lanes, done = item
            count = min(stretch.count - done, geometry.rows // size)
            with precision_scope(self.settings.precision):
                outcomes = self._call(lanes, stretch, done, count)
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
        # The earliest fault of a data set is the one to report, as it does not depend on where chunks end.
        for done, lane, status in sorted(faults):
            self._fail(lane, done, status)

    def retune(self, number: int) -> None:
        if not len(self.lanes):
            return
        healthy = slice(None) if self._healthy.all() else self._healthy
        states = self._layout.unpack({dtype: cells[healthy] for dtype, cells in self._states.items()})
        tuned = self._layout.pack(self._sampler.retune(np, states, number, self.settings.warmup))
        for dtype, cells in tuned.items():
            self._states[dtype][healthy] = cells

    def _call(self, lanes: np.ndarray, stretch: Stretch, done: int, count: int) -> np.ndarray:
        geometry, active = self.executable.geometry, len(lanes)
        pitch = count if geometry.threaded else geometry.rows // geometry.width
        first = stretch.first + done * stretch.stride
        keeping = chunk.DROPPED if stretch.draw is None else chunk.PILOT if self.settings.pilot else chunk.KEPT
        order = chunk.Order(*self._words, self.settings.warmup, first, stretch.stride, count, keeping, pitch)
        padded = np.full(geometry.width, lanes[0])  # a real state, on which no rejection loop runs to its bound
        padded[:active] = lanes
        table = self._table[padded]
        table[active:, chunk.ACTIVE] = 0
        packed = {dtype: cells[padded] for dtype, cells in self._lane_states.items()}
        where = slice(lanes[0], lanes[-1] + 1) if lanes[-1] - lanes[0] < active else lanes

        def take(name: str, flat: np.ndarray) -> None:
            kept, at = self._draws[name], (stretch.draw or 0) + done
            cells = kept.shape[2]
            kept[where, at : at + count] = flat[: active * pitch * cells].reshape(active, pitch, cells)[:, :count]

        packed, outcomes = self.executable(order, table, packed, self._data, take)
        for dtype, cells in packed.items():
            self._lane_states[dtype][where] = cells[:active]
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
