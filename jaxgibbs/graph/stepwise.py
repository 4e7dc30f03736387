"""Runs a recurrence as one scan over its levels, each of which evaluates only its own elements.

Every subscript is followed beforehand, on the host. A *table* has a row for each level and a column for each *slot*,
and says which element of a node the slot computes. What does not depend on the heads is then laid out by level outside
the loop. The loop carries only the last few levels, and reads them by a slice if the table is the same on every level.

Slots that are not `live` pad the shorter levels. They compute rubbish, so no gradient may pass through them.
"""

from __future__ import annotations

import copy
import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jaxgibbs.graph.index import Index, digest, gather, gather_each
from jaxgibbs.graph.nodes import Apply, Concat, Evaluation, Node, Pick, Recurrence, Reduce, Rowwise, Take, is_drawn
from jaxgibbs.library.records import Array

_LONGEST_WINDOW = 64  # levels; beyond that, writing into one array of all levels is cheaper than shifting
_RECOMPUTED_WINDOW = 4  # levels of history that a gradient may store for each level, in place of all its arithmetic


class _Feed(NamedTuple):
    """Elements of a node that the heads leave fixed, or with no node the table itself. Unless it `varies`, one row."""

    source: Node | None
    table: Index
    varies: bool


@dataclass
class _Level:
    """What one turn of the loop knows."""

    ev: Evaluation
    feeds: dict[_Feed, Array]
    histories: list[Array]
    values: dict[_Step, Array] = field(default_factory=dict)

    def __call__(self, step: _Step) -> Array:
        if step not in self.values:
            self.values[step] = step(self)
        return self.values[step]


_Step = Callable[[_Level], Array]  # gives a value for each slot


@dataclass(frozen=True)
class _Slots:
    """A table of elements. `exposed` says that arithmetic on rubbish lies between these values and the result."""

    table: np.ndarray
    live: np.ndarray
    exposed: bool = False

    def at(self, table: np.ndarray) -> _Slots:
        """With other elements. A slot that is not live repeats its first live one, which keeps tables regular."""
        if not self.live.all():
            first = table[self.live.argmax(axis=0), np.arange(table.shape[1])]
            table = np.where(self.live, table, np.where(self.live.any(axis=0), first, 0))
        return _Slots(table, self.live, self.exposed)

    def columns(self, kept: np.ndarray) -> _Slots:
        return _Slots(self.table[:, kept], self.live[:, kept], self.exposed)

    def across(self, count: int, width: int) -> _Slots:
        """All `width` elements of these rows, of which the node has `count`, as operands of some arithmetic."""
        table = self.table[:, None, :] + np.arange(width)[:, None] * count
        return _Slots(table.reshape(len(table), -1), np.tile(self.live, width), self.exposed or not self.live.all())


class _Loop:
    """The steps that compute each body's slots, and the feeds and the histories that those read."""

    def __init__(self, node: Recurrence) -> None:
        self.levels, self.feeds = node.levels, dict[_Feed, None]()
        self._heads, self._fixed = {head: k for k, head in enumerate(node.heads)}, set(node.inputs)
        self._steps: dict[tuple[int, bytes, bytes, bool], _Step] = {}
        self._reads: list[tuple[int, _Slots]] = []
        self.tables: list[Index] = []
        self.widths: list[int] = []
        self._places: list[np.ndarray] = []  # of each cell of a head, counting slots level by level
        given = [schedule.array.reshape(node.levels, -1).astype(np.int64) for schedule in node.schedules]
        slots = [_Slots(table, table >= 0).at(table) for table in given]
        for body, own in zip(node.children, slots, strict=True):
            cells = own.across(body.rows, body.width) if is_drawn(body) else own
            self.widths.append(cells.table.shape[1])
            self._places.append(np.empty(body.size, np.int64))
            self._places[-1][cells.table[cells.live]] = np.flatnonzero(cells.live)
        self.bodies = [
            self._rows(body, own) if is_drawn(body) else self._step(body, own)
            for body, own in zip(node.children, slots, strict=True)
        ]
        self.results = [self._noted(places) for places in self._places]
        self.windows = [1] * len(slots)  # how many levels each history holds
        for k, read in self._reads:
            lags = np.arange(self.levels)[:, None] - read.table // self.widths[k]
            self.windows[k] = max(self.windows[k], int(lags[read.live].max(initial=1)))
        self.windows = [self.levels if window > _LONGEST_WINDOW else window for window in self.windows]
        self._readers = [self._reader(k, read) for k, read in self._reads]
        del self._steps, self._reads, self._places

    def _noted(self, table: np.ndarray) -> Index:
        self.tables.append(Index.of(table))
        return self.tables[-1]

    def _feed(self, source: Node | None, table: np.ndarray) -> _Step:
        varies = not (table == table[0]).all()
        feed = _Feed(source, self._noted(table if varies else table[0]), varies)
        self.feeds[feed] = None
        return lambda level: level.feeds[feed]

    def _mask(self, mask: np.ndarray) -> _Step:
        flags = self._feed(None, mask[:, :1] if (mask == mask[:, :1]).all() else mask)
        return lambda level: flags(level) > 0

    def _chosen(self, step: _Step, table: np.ndarray) -> _Step:
        """Some slots of another step."""
        if (table == table[0]).all():
            index = self._noted(table[0])
            return lambda level: level.ev.take(level(step), index)
        positions = self._feed(None, table)
        return lambda level: gather(level.ev.xp, level(step), positions(level))

    def _reader(self, k: int, read: _Slots) -> _Step:
        if self.windows[k] < self.levels:
            read = read.at(read.table - (np.arange(self.levels)[:, None] - self.windows[k]) * self.widths[k])
        return self._chosen(lambda level: level.histories[k], read.table)

    def _shielded(self, step: _Step, slots: _Slots) -> _Step:
        if not slots.exposed or slots.live.all():
            return step
        live = self._mask(slots.live)

        def shielded(level: _Level) -> Array:
            x, xp = step(level), level.ev.xp
            return xp.where(live(level), x, lax.stop_gradient(x)) if xp.is_jax else x

        return shielded

    def _step(self, node: Node, slots: _Slots) -> _Step:
        slots = slots.at(slots.table % node.size)
        key = node.id, digest(slots.table), digest(slots.live), slots.exposed
        if key not in self._steps:
            self._steps[key] = self._new_step(node, slots)
        return self._steps[key]

    def _new_step(self, node: Node, slots: _Slots) -> _Step:
        if node in self._fixed:
            feed = self._feed(node, slots.table)
            return self._shielded(feed, slots) if node.leaves else feed
        if node in self._heads:
            k, number = self._heads[node], len(self._reads)
            self._reads.append((k, slots.at(self._places[k][slots.table])))
            return self._shielded(lambda level: self._readers[number](level), slots)
        match node:
            case Take():
                return self._step(node.source, slots.at(node.index.array[slots.table].astype(np.int64)))
            case Concat():
                return self._parts(node, slots)
            case Rowwise():
                rows, where = _distinct(slots.at(slots.table % node.rows))
                table = slots.table // node.rows * rows.table.shape[1] + where
                return self._chosen(self._rows(node, rows), table)
        own, where = _distinct(slots)
        if own.table.size < slots.table.size:
            return self._chosen(self._step(node, own), where[None])
        return self._arithmetic(node, slots)

    def _arithmetic(self, node: Node, slots: _Slots) -> _Step:
        count = slots.table.shape[1]
        match node:
            case Apply():
                arguments = [self._step(child, slots.across(0, 1)) for child in node.children]
                return lambda level: node.compute(level.ev, *map(level, arguments))
            case Reduce():
                terms = self._step(node.source, slots.across(node.size, node.width))
                return lambda level: node.call(level.ev, [level(terms)], count)
            case Pick():
                choice = self._step(node.choice, slots)
                options = self._step(node.options, slots.at(node.start.array[slots.table]).across(1, node.width))

                def picked(level: _Level) -> Array:
                    xp, among = level.ev.xp, level(options)
                    own = xp.arange(count, dtype=np.int32)
                    return node.choose(level.ev, level(choice), lambda k: gather_each(xp, among, k * count + own))

                return picked
        raise TypeError(f"{type(node).__name__} cannot be part of a recurrence")

    def _rows(self, node: Rowwise, rows: _Slots) -> _Step:
        arguments = []
        for child, shape in zip(node.children, node.signature.shapes, strict=True):
            count = child.size // math.prod(shape)
            arguments.append(self._step(child, rows.at(rows.table % count).across(count, math.prod(shape))))
        return lambda level: node.call(level.ev, [*map(level, arguments)], rows.table.shape[1])

    def _parts(self, node: Concat, slots: _Slots) -> _Step:
        """A slot that reads different parts on different levels, as the first and the later ones do, computes each."""
        which = np.searchsorted(node.offsets, slots.table, side="right") - 1
        parts = [
            (node.children[k], _Slots(slots.table - node.offsets[k], slots.live & (which == k), slots.exposed))
            for k in np.unique(which[slots.live])
        ]
        if len(parts) == 1:
            return self._step(*parts[0])
        if (which == which[0]).all():
            columns = [np.flatnonzero(own.live.any(axis=0)) for _, own in parts]
            steps = [self._step(part, own.columns(kept)) for (part, own), kept in zip(parts, columns, strict=True)]
            order = np.zeros((1, which.shape[1]), int)
            order[0, np.concatenate(columns)] = np.arange(sum(map(len, columns)))
            return self._chosen(lambda level: _joined(level.ev, [*map(level, steps)]), order)
        last, others = self._step(*parts[-1]), [(self._mask(own.live), self._step(x, own)) for x, own in parts[:-1]]
        return lambda level: functools.reduce(
            lambda rest, other: level.ev.xp.where(other[0](level), level(other[1]), rest), others, level(last)
        )


def _distinct(slots: _Slots) -> tuple[_Slots, np.ndarray]:
    """The columns that differ, in their order, and which of those each column is."""
    seen: dict[bytes, int] = {}
    where = np.array([seen.setdefault(own.tobytes(), len(seen)) for own in np.where(slots.live, slots.table, -1).T])
    return slots.columns(np.unique(where, return_index=True)[1]), where


def _joined(ev: Evaluation, parts: list[Array]) -> Array:
    lead = np.broadcast_shapes(*(x.shape[:-1] for x in parts))
    return ev.xp.concatenate([ev.xp.broadcast_to(x, lead + x.shape[-1:]) for x in parts], axis=-1)


_loops: weakref.WeakKeyDictionary[Recurrence, _Loop] = weakref.WeakKeyDictionary()


def _loop_of(node: Recurrence) -> _Loop:
    if node not in _loops:
        _loops[node] = _Loop(node)
    return _loops[node]


def tables_of(node: Recurrence) -> list[Index]:
    return _loop_of(node).tables


def run_levels(ev: Evaluation, node: Recurrence, fixed: dict[Node, Array]) -> Array:
    xp, loop, levels = ev.xp, _loop_of(node), node.levels
    lead = np.broadcast_shapes(*(x.shape[:-1] for x in fixed.values()))
    stream = ev.stream and ev.stream.split()
    fed = {
        feed: ev.take(fixed[feed.source], feed.table) if feed.source else ev.table(feed.table) for feed in loop.feeds
    }
    varying = [feed for feed in fed if feed.varies]

    def advance(histories: list[Array], given: list[Array]) -> tuple[list[Array], list[Array]]:
        number, inner = given[0], copy.copy(ev)
        inner.stream = stream and stream.at(number)
        level = _Level(inner, fed | dict(zip(varying, given[1:], strict=True)), histories)
        values = [xp.broadcast_to(level(body), (*lead, n)) for body, n in zip(loop.bodies, loop.widths, strict=True)]
        pairs = zip(histories, values, strict=True)
        return [_remember(ev, history, value, number, levels) for history, value in pairs], values

    by_level = [xp.moveaxis(fed[feed].reshape(*fed[feed].shape[:-1], levels, -1), -2, 0) for feed in varying]
    empty = [xp.zeros((*lead, window * n), ev.dtype) for window, n in zip(loop.windows, loop.widths, strict=True)]
    # Computing a level again for its gradient costs far less than writing each of its masks and products to an array.
    is_recomputed = xp.is_jax and max(loop.windows) <= _RECOMPUTED_WINDOW
    turn = jax.checkpoint(advance, prevent_cse=False) if is_recomputed else advance
    stacks = xp.scan(turn, empty, [xp.arange(levels, dtype=np.int32), *by_level])
    pairs = zip(stacks, loop.results, strict=True)
    return _joined(ev, [ev.take(xp.moveaxis(stack, 0, -2).reshape(*lead, -1), places) for stack, places in pairs])


def _remember(ev: Evaluation, history: Array, value: Array, number: Array, levels: int) -> Array:
    """A history of all levels is written in place. A shorter one drops its oldest level."""
    width = value.shape[-1]
    if history.shape[-1] == width:
        return value
    if history.shape[-1] < levels * width:
        return ev.xp.concatenate([ev.take(history, Index.of(np.arange(width, history.shape[-1]))), value], axis=-1)
    if ev.xp.is_jax:
        return lax.dynamic_update_slice_in_dim(history, value, number * width, axis=-1)
    history[..., number * width : (number + 1) * width] = value
    return history
