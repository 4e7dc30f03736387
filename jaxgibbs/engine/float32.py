"""A few sweeps on the side, from which a sampler judges whether float32 can hold its posterior."""

from __future__ import annotations

import dataclasses
from typing import Protocol, runtime_checkable

import numpy as np

from jaxgibbs.engine.block import Block, Stretch, Workers
from jaxgibbs.engine.executable import Executable
from jaxgibbs.engine.sampler import Failures, State
from jaxgibbs.engine.settings import Settings
from jaxgibbs.engine.store import Store

_SWEEPS = 24
_SETTLED = 100  # sweeps of warm-up, after which the chains tell of the posterior


@runtime_checkable
class Judge(Protocol):
    """A sampler that can tell whether float32 is precise enough for its posterior."""

    def float32_faults(self, values: State, rows: np.ndarray) -> Failures:
        """`values` are those of states, with the leading axes (sweep, data set, chain)."""


def is_due(store: Store, settings: Settings, at: int) -> bool:
    """When warm-up ends, before any draw is kept. If warm-up is too short for that, after the last draw."""
    due = at == settings.warmup if settings.warmup >= _SETTLED else at == store.last_sweep and at >= _SETTLED
    return settings.precision == "float32" and due and isinstance(store.sampler, Judge)


def judge_float32(
    store: Store, executable: Executable, settings: Settings, first: int, stop: int, workers: Workers
) -> list[str]:
    """Call it when it `is_due` for the rows `first:stop`. It leaves their chains as they were, and returns warnings.

    A data set of a batch fails. A single run is refused, unless it has its draws already.
    """
    assert isinstance(store.sampler, Judge)
    values, rows = _traced(store, executable, settings, first, stop, workers)
    faults = store.sampler.float32_faults(values, rows) if len(rows) else {}
    if settings.batch:
        store.failures.update(faults)
    elif faults and settings.warmup >= _SETTLED:
        raise faults[first]
    return [] if settings.batch else [f"THE DRAWS MAY BE WRONG. {fault}" for fault in faults.values()]


def _traced(
    store: Store, executable: Executable, settings: Settings, first: int, stop: int, workers: Workers
) -> tuple[State, np.ndarray]:
    """The values after each further sweep, of the rows that meet no fault, and those rows."""
    states, at, failed = store.states(first, stop), int(store.sweeps[first]), set(store.failures)
    before = {dtype: cells.copy() for dtype, cells in states.items()}
    block, trace = Block(store, executable, dataclasses.replace(settings, batch=True), first, stop), []
    for sweep in range(at, at + _SWEEPS):
        if len(block.lanes):
            block.advance(Stretch(sweep, 1), workers)
        trace.append({key: x.copy() for key, x in store.layout.unpack(states)["values"].items()})
    rows = np.array([row for row in range(first, stop) if row not in store.failures], int)
    store.put(first, stop, before)
    for row in set(store.failures) - failed:  # the run reports these itself, if it gets so far
        del store.failures[row]
    return {key: np.stack([own[key][rows - first] for own in trace]) for key in trace[0]}, rows
