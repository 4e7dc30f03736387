"""Monitors as JAGS's CODA and table files. Those that pool the chains count as chain 0."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np

from jaxgibbs.io.atomic import atomic
from jaxgibbs.io.decimals import joined, real_numbers, whole_numbers, word

if TYPE_CHECKING:
    from jaxgibbs.clients.monitors import Monitor

_BLOCK = 2**14  # lines formatted at once, which then stay in the processor's cache


def write_monitors(monitors: Sequence[Monitor], chains: int, stem: str) -> None:
    """No file is replaced until all are written."""
    files: dict[str, Iterable[bytes]] = {}
    for pooled, numbers in ((True, [0]), (False, range(1, chains + 1))):
        kept = [_Nodes(own) for own in monitors if own.pooled == pooled]
        if traces := [own for own in kept if own.is_trace]:
            files["index0" if pooled else "index"] = _index(traces)
            files |= {f"chain{k}": _chain(traces, k) for k in numbers}
        if tables := [own for own in kept if not own.is_trace]:
            files |= {f"table{k}": _table(tables, k) for k in numbers}
    with ExitStack() as stack:
        for name, blocks in files.items():
            with stack.enter_context(atomic(f"{stem}{name}.txt")).open("wb") as file:
                file.writelines(blocks)


class _Nodes:
    """A monitor's cells, first subscript fastest and without its holes."""

    def __init__(self, monitor: Monitor) -> None:
        self.is_trace, self.iterations, self._pooled = monitor.type == "trace", monitor.iterations, monitor.pooled
        self._values, axes = monitor.values, len(monitor.shape)
        holes = np.isnan(self._values).all(axis=tuple(range(axes, self._values.ndim))).ravel(order="F")
        is_known = not monitor.pooled and monitor.count > (monitor.type == "variance")  # else NA marks no hole
        cells = np.flatnonzero(~(holes & is_known))
        self.names = [monitor.nodes[cell] for cell in cells.tolist()]
        self._at = np.unravel_index(cells, monitor.shape, order="F")

    def values(self, chain: int, nodes: slice, draws: slice | None = None) -> np.ndarray:
        own = self._values if self._pooled else self._values[..., chain - 1]
        return (own[..., draws] if draws else own)[tuple(at[nodes] for at in self._at)]


def _index(traces: Sequence[_Nodes]) -> Iterator[bytes]:
    done = 0
    for own in traces:
        for name in own.names:
            yield f"{name} {done + 1} {done + len(own.iterations)}\n".encode()
            done += len(own.iterations)


def _chain(traces: Sequence[_Nodes], chain: int) -> Iterator[bytes]:
    for own in traces:
        span = own.iterations
        iterations = whole_numbers(np.arange(span.start, span.stop, span.step))
        step = max(1, _BLOCK // max(1, len(span)))
        for node in range(0, len(own.names), step):
            for draws in (slice(first, first + _BLOCK) for first in range(0, len(span), _BLOCK)):
                values = real_numbers(own.values(chain, slice(node, node + step), draws))
                yield joined(iterations[draws], word("  "), values, word("\n"))


def _table(tables: Sequence[_Nodes], chain: int) -> Iterator[bytes]:
    for own in tables:
        values = joined(real_numbers(own.values(chain, slice(None))), word("\n")).decode().split()
        yield "".join(f"{name} {value}\n" for name, value in zip(own.names, values, strict=True)).encode()
