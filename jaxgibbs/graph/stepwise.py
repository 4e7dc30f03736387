"""Runs a recurrence: a loop over levels, each of which evaluates only its own elements."""

from __future__ import annotations

import copy
import math

import numpy as np
from jax import lax

from jaxgibbs.graph.index import gather, gather_each
from jaxgibbs.graph.nodes import Apply, Concat, Evaluation, Node, Pick, Recurrence, Reduce, Rowwise, Take
from jaxgibbs.library.records import Array


class _Level:
    """Evaluates nodes at positions that are known only at run time.

    Padding positions are not `live`. They may read values not yet computed, so no gradient passes through them.
    """

    def __init__(self, ev: Evaluation, stored: dict[Node, Array]) -> None:
        self.ev, self.xp, self.stored = ev, ev.xp, stored
        self._known: dict[tuple[int, int], tuple[Array, Array]] = {}

    def at(self, node: Node, positions: Array, live: Array) -> Array:
        key = node.id, id(positions)
        if key not in self._known:
            self._known[key] = positions, self._compute(node, positions, live)
        return self._known[key][1]

    def across(self, node: Node, rows: Array, live: Array, count: int, width: int) -> Array:
        """All `width` elements of some of the node's `count` rows."""
        positions = (self.xp.arange(width, dtype=np.int32)[:, None] * count + rows).ravel()
        return self.at(node, positions, self.xp.tile(live, width))

    def rows(self, node: Rowwise, rows: Array, live: Array) -> Array:
        inputs = []
        for child, shape in zip(node.children, node.signature.shapes, strict=True):
            count = child.size // math.prod(shape)
            inputs.append(self.across(child, rows % count, live, count, math.prod(shape)))
        return node.call(self.ev, inputs, rows.size)

    def _compute(self, node: Node, positions: Array, live: Array) -> Array:
        ev, xp, count = self.ev, self.xp, positions.size
        own = xp.arange(count, dtype=np.int32)
        if node in self.stored:
            x = gather(xp, self.stored[node], positions % node.size)
            return xp.where(live, x, lax.stop_gradient(x)) if xp.is_jax else x
        if node.size == 1:
            positions = xp.zeros_like(positions)
        match node:
            case Apply():
                return node.compute(ev, *(self.at(child, positions, live) for child in node.children))
            case Take():
                return self.at(node.source, gather(xp, ev.table(node.index), positions), live)
            case Concat():
                value = 0.0
                for part, offset in zip(node.children, node.offsets.tolist(), strict=False):
                    inside = (positions >= offset) & (positions < offset + part.size)
                    read = self.at(part, xp.clip(positions - offset, 0, part.size - 1), live & inside)
                    value = xp.where(inside, read, value)
                return value
            case Reduce():
                terms = self.across(node.source, positions, live, node.size, node.width)
                return node.call(ev, [terms], count)
            case Pick():
                start = gather(xp, ev.table(node.start), positions)
                options = self.across(node.options, start, live, 1, node.width)
                choice = self.at(node.choice, positions, live)
                return node.choose(ev, choice, lambda k: gather_each(xp, options, k * count + own))
            case Rowwise():
                return gather(xp, self.rows(node, positions % node.rows, live), positions // node.rows * count + own)
        raise TypeError(f"{type(node).__name__} cannot be part of a recurrence")


def run_levels(ev: Evaluation, node: Recurrence, fixed: dict[Node, Array]) -> Array:
    xp = ev.xp
    lead = np.broadcast_shapes(*(x.shape[:-1] for x in fixed.values()))
    schedules = [ev.table(schedule).reshape(node.levels, -1) for schedule in node.schedules]
    stream = ev.stream and ev.stream.split()

    def advance(level: Array, buffers: list[Array]) -> list[Array]:
        inner = copy.copy(ev)
        inner.stream = stream and stream.at(level)
        reader = _Level(inner, fixed | dict(zip(node.heads, buffers, strict=True)))
        written = []
        for body, schedule, buffer in zip(node.children, schedules, buffers, strict=True):
            live, positions = schedule[level] >= 0, xp.maximum(schedule[level], 0)
            if isinstance(body, Rowwise) and body.signature.random:
                value = reader.rows(body, positions, live)
                positions = (xp.arange(body.width, dtype=np.int32)[:, None] * body.rows + positions).ravel()
                live = xp.tile(live, body.width)
            else:
                value = reader.at(body, positions, live)
            written.append((buffer, xp.where(live, positions, body.size), value))
        return [_store(ev, *write) for write in written]

    # The spare last cell takes what padding writes.
    buffers = [xp.zeros((*lead, head.size + 1), ev.dtype) for head in node.heads]
    return xp.concatenate([buffer[..., :-1] for buffer in xp.loop(node.levels, advance, buffers)], axis=-1)


def _store(ev: Evaluation, buffer: Array, positions: Array, value: Array) -> Array:
    if ev.xp.is_jax:
        return buffer.at[..., positions].add(value, mode="promise_in_bounds")
    buffer[..., positions] = value
    return buffer
