"""Runs a sampler from its start, a snapshot or a checkpoint to its results."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from jaxgibbs.engine import geometry, hosts
from jaxgibbs.engine.block import Block, Stretch, Workers
from jaxgibbs.engine.checkpoint import Checkpoint, stored_seed
from jaxgibbs.engine.compile import default_precision, devices, precision_scope
from jaxgibbs.engine.console import Bar, Interrupt
from jaxgibbs.engine.hosts import fresh_seed
from jaxgibbs.engine.machine import cores
from jaxgibbs.engine.packing import Layout
from jaxgibbs.engine.program import Program, lower_for, memo
from jaxgibbs.engine.sampler import Sampler, State
from jaxgibbs.engine.settings import MOST_SWEEPS, Settings, check_sweeps
from jaxgibbs.engine.snapshot import Snapshot, failures_from_json, failures_to_json, identity
from jaxgibbs.engine.statistics import LEAST_DRAWS, STATISTICS, summarise
from jaxgibbs.engine.store import UNSTARTED, Store, check_memory
from jaxgibbs.errors import ModelError, SamplingError

__all__ = ["Result", "Settings", "Snapshot", "fresh_seed", "lower_for", "run", "stored_seed"]

Stopped = Literal["complete", "interrupted", "ess_reached", "cap_reached"]

STEP_SECONDS = 0.3  # between two looks at the bar, Ctrl-C and the checkpoint
_R_HAT = 1.01


@dataclass(frozen=True, eq=False)
class Result:
    """An interrupted run has the draws that all chains reached, which may be none.

    A batch that is interrupted while its data sets stand at different sweeps lists the unfinished ones as failures.
    """

    arrays: dict[str, np.ndarray]  # (chain, draw, data set, *shape); empty in summary-only mode
    summary: dict[str, dict[str, np.ndarray]]  # by name and statistic, (data set, *shape); only in summary-only mode
    failures: dict[int, ModelError]  # by data set; their results are NaN
    stopped: Stopped
    snapshot: Snapshot | None  # None in summary-only mode, and for such a batch
    draws: int  # per chain


def run(
    sampler: Sampler,
    settings: Settings,
    resume: Snapshot | None = None,
    while_compiling: Callable[[], None] | None = None,
) -> Result:
    """With `resume`, the result holds the `settings.draws` draws that follow those of the run that left it."""
    if settings.precision is None:
        precision = default_precision() if resume is None else resume.metadata["precision"]
        settings = dataclasses.replace(settings, precision=precision)
    check_memory(sampler, settings, settings.max_draws or settings.draws)
    with precision_scope(settings.precision), contextlib.ExitStack() as stack:
        return _Run(sampler, settings, resume, while_compiling, stack).finish()


class _Run:
    def __init__(
        self,
        sampler: Sampler,
        settings: Settings,
        resume: Snapshot | None,
        while_compiling: Callable[[], None] | None,
        stack: contextlib.ExitStack,
    ) -> None:
        self._sampler, self._settings, self._resume = sampler, settings, resume
        self._windows = tuple(sampler.windows(settings.warmup))
        self._workers = stack.enter_context(Workers(cores()))
        self._first_start: State | None = None
        self._layout = self._find_layout()
        check_memory(sampler, settings, settings.draws, self._layout.bytes)
        self._identity = identity(sampler.fingerprint, sampler.datasets, self._layout.signature, settings)
        if resume is not None:
            resume.check(self._identity, self._layout.sizes)
        self._origin = 0 if resume is None else resume.sweeps
        self._store = Store(sampler, self._layout, settings, self._origin)
        check_sweeps(self._store.last_sweep)
        sizes, self._block_size = geometry.choose(sampler, self._layout, settings, devices())
        self._checkpoint = self._open_checkpoint(stack)

        built, key = memo(sampler), (settings.precision, sizes)
        if key not in built:
            built[key] = Program(sampler, self._layout, sizes, while_compiling)
        self._program: Program = built[key]
        self._bar = stack.enter_context(Bar(settings.progress and hosts.is_first()))
        self._interrupt = stack.enter_context(Interrupt())
        self._interrupted = False

    def finish(self) -> Result:
        store, settings = self._store, self._settings
        while True:
            self._done = int(np.maximum(store.sweeps - self._origin, 0).sum())
            for first, stop in list(store.blocks(self._block_size)):
                if store.sweeps[first] < store.last_sweep and not self._interrupted:
                    self._sample(first, stop)
            if (store.sweeps < store.last_sweep).any():
                return self._result("interrupted")
            if settings.until_ess is None:
                return self._result("complete")
            wanted = self._draws_wanted(settings.until_ess)
            if wanted == store.target:
                return self._result("ess_reached")
            wanted = min(wanted, settings.cap, store.drawn(MOST_SWEEPS))
            if wanted == store.target or not self._fits(wanted):
                return self._result("cap_reached")
            store.grow(wanted)

    def _find_layout(self) -> Layout:
        """Only a start shows the shape of a state. That of a single data set is then used, and fails at once."""
        built, key = memo(self._sampler), ("layout", self._settings.precision)
        if key not in built:
            settings = self._settings
            states, failures = self._sampler.start(np.arange(1), settings.chains, settings.seed)
            if failures and not settings.batch:
                raise failures[0]
            if self._sampler.datasets == 1 and not failures:
                self._first_start = states
            built[key] = Layout(states)
        return built[key]

    def _open_checkpoint(self, stack: contextlib.ExitStack) -> Checkpoint | None:
        settings = self._settings
        facts = {name: getattr(settings, name) for name in ("draws", "until_ess", "max_draws", "summary_only")}
        facts = self._identity | facts | {"resume": self._origin}
        if settings.summary_only:
            facts["block"] = self._block_size  # an unfinished block is stored whole
        # This also waits for the first process to finish writing the checkpoint of an earlier call.
        if not hosts.agree((facts, self._block_size, settings.checkpoint is None)):
            problem = "the processes of this distributed run differ in their model, data, settings or devices"
            raise ModelError(problem, remedy="Make the same call in each.")
        if settings.checkpoint is None:
            return None
        checkpoint = stack.enter_context(Checkpoint(settings.checkpoint, facts, self._store, self._block_size))
        if not hosts.agree(self._store.sweeps.tobytes()):
            problem = f"the processes of this distributed run do not see the same checkpoint {settings.checkpoint}"
            raise ModelError(problem, remedy="Keep it on a file system that all of them share.")
        return checkpoint

    def _begin(self, first: int, stop: int) -> None:
        settings, store = self._settings, self._store
        if self._resume is not None:
            packed = {dtype: self._resume.arrays[dtype][first:stop] for dtype in self._layout.sizes}
            rows = [row for row in self._resume.metadata["failures"] if first <= row[0] < stop]
            failures = failures_from_json(rows)
        elif self._first_start is not None:
            packed, failures = self._layout.pack(self._first_start), {}
        else:
            states, failures = self._sampler.start(np.arange(first, stop), settings.chains, settings.seed)
            if failures and not settings.batch:
                raise failures[min(failures)]
            packed = self._layout.pack(states)
        store.failures.update({int(dataset): error for dataset, error in failures.items()})
        for dtype, cells in store.views(first, stop)[0].items():
            cells[...] = packed[dtype]
        store.sweeps[first:stop] = self._origin

    def _sample(self, first: int, stop: int) -> None:
        """Takes a block to the last sweep, or as far as it gets before Ctrl-C."""
        store, settings = self._store, self._settings
        fresh = store.sweeps[first] == UNSTARTED
        if fresh:
            self._begin(first, stop)
        block = Block(self._sampler, self._layout, self._program, settings, store, first, stop)
        if fresh and self._resume is None and 0 in self._windows:
            block.retune(0)
        at = int(store.sweeps[first])
        while at < store.last_sweep and not self._interrupted:
            reached = self._step(block, at) if len(block.lanes) else store.last_sweep
            if reached in self._windows:
                block.retune(reached)
            self._done += (reached - at) * (stop - first)
            store.sweeps[first:stop] = at = reached
            if settings.summary_only and at == store.last_sweep:
                self._summarise(first, stop)
            if self._checkpoint is not None:
                self._checkpoint.save(first, stop, force=at == store.last_sweep or self._interrupted)
            label = "warm-up" if at < settings.warmup and self._sampler.datasets == 1 else "sampling"
            self._bar.show(label, self._done, (store.last_sweep - self._origin) * self._sampler.datasets)

    def _step(self, block: Block, at: int) -> int:
        """Advances for about `STEP_SECONDS`. The clock decides where steps end, which no draw depends on."""
        program, phase = self._program, self._settings.thin if at >= self._settings.warmup else 0
        if phase not in program.pace:
            row = geometry.draw_bytes(self._sampler, self._settings) if phase else 0
            program.pace[phase] = max(1e-4, 1e-7 * (self._sampler.work + row), 4 * program.pace.get(0, 0))
        together = self._workers.count if program.geometry.threaded else program.geometry.width
        turns = -(-len(block.lanes) // together)
        stretch = self._stretch(at, max(1, int(STEP_SECONDS / (program.pace[phase] * turns))))
        began = time.perf_counter()
        block.advance(stretch, self._workers)
        seconds, interrupted = hosts.largest(time.perf_counter() - began, self._interrupt.requested)
        self._interrupted = bool(interrupted)
        pace = max(seconds, 1e-6) / ((stretch.stop - at) * turns)
        # A short step is mostly overhead, and says only that sweeps are no slower than this.
        program.pace[phase] = pace if seconds > STEP_SECONDS / 10 else min(pace, program.pace[phase])
        return stretch.stop

    def _stretch(self, at: int, most: int) -> Stretch:
        warmup, thin = self._settings.warmup, self._settings.thin
        if at < warmup:
            return Stretch(at, min(most, next((end for end in self._windows if end > at), warmup) - at))
        to_draw, drawn = thin - (at - warmup) % thin, self._store.drawn(at)
        if most < to_draw:
            return Stretch(at, most)
        count = min(most // thin, self._store.target - drawn) if to_draw == thin else 1
        return Stretch(at, to_draw, count, drawn)

    def _summaries(self, draws: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """(data set, statistic, cell) by name, computed on all threads."""
        tables = {name: np.empty((len(a), len(STATISTICS), a.shape[3])) for name, a in draws.items()}
        queue: deque[tuple[str, slice]] = deque()
        for name, array in draws.items():
            step = -(-len(array) // (2 * self._workers.count))
            queue.extend((name, slice(at, at + step)) for at in range(0, len(array), step))

        def fill(item: tuple[str, slice]) -> None:
            name, rows = item
            tables[name][rows] = summarise(draws[name][rows])

        self._workers.drain(queue, fill)
        return tables

    def _summarise(self, first: int, stop: int) -> None:
        for name, table in self._summaries(self._store.views(first, stop)[1]).items():
            table[[dataset in self._store.failures for dataset in range(first, stop)]] = np.nan
            self._store.summary[name][first:stop] = table

    def _draws_wanted(self, target: float) -> int:
        """The present number of draws if they suffice, else a guess at a number that does."""
        store = self._store
        healthy = np.ones(self._sampler.datasets, bool)
        healthy[list(store.failures)] = False
        ess, r_hat = math.inf, 1.0
        for table in self._summaries({n: a for n, a in store.draws.items() if n.startswith("posterior/")}).values():
            ess = np.fmin.reduce(table[healthy, STATISTICS.index("ess_bulk")], None, initial=ess)
            r_hat = np.fmax.reduce(table[healthy, STATISTICS.index("r_hat")], None, initial=r_hat)
        ess = min(ess, store.target * self._settings.chains) if math.isinf(ess) else ess
        if ess >= target and r_hat <= _R_HAT and store.target >= LEAST_DRAWS:
            return store.target
        return math.ceil(store.target * min(max(1.1 * target / ess, 1.25 if r_hat <= _R_HAT else 1.5), 4))

    def _fits(self, draws: int) -> bool:
        refused = False
        try:
            check_memory(self._sampler, self._settings, draws)
        except ModelError:
            refused = True
        return not hosts.largest(refused)[0]

    def _result(self, stopped: Stopped) -> Result:
        store, shapes = self._store, self._sampler.shapes
        sweeps = int(store.sweeps.max())
        level = bool((store.sweeps == sweeps).all()) and not self._settings.summary_only
        # Once `until_ess` extends a batch, every data set has at least the draws of the round before.
        draws = store.drawn(int(store.sweeps.min()) if store.target > self._settings.draws else sweeps)
        needed = store.target if self._settings.summary_only else draws
        unfinished = SamplingError("the run was interrupted before this data set was finished")
        failures = store.failures.copy()
        if not level:
            for first, stop in store.blocks(len(store.sweeps)):
                if store.drawn(int(store.sweeps[first])) < max(needed, 1):
                    failures = dict.fromkeys(range(first, stop), unfinished) | failures
        failures = dict(sorted(failures.items()))
        if self._settings.summary_only:
            summary = {
                name: {s: table[:, i].reshape(len(table), *shapes[name]) for i, s in enumerate(STATISTICS)}
                for name, table in store.summary.items()
            }
            return Result({}, summary, failures, stopped, None, store.target)
        arrays = {}
        for name, array in store.draws.items():
            if failures:
                array[list(failures), :, :draws] = np.nan
            arrays[name] = np.moveaxis(array.reshape(*array.shape[:3], *shapes[name])[:, :, :draws], 0, 2)
        metadata = self._identity | {"sweeps": sweeps, "failures": failures_to_json(failures)}
        return Result(arrays, {}, failures, stopped, Snapshot(store.states, metadata) if level else None, draws)
