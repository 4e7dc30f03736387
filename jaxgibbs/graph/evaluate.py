"""Evaluates nodes with NumPy or JAX, keeping what has been computed."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgibbs.backend import padding
from jaxgibbs.backend.forks import refuse_fork
from jaxgibbs.backend.target import Load
from jaxgibbs.graph import lowering
from jaxgibbs.graph.index import Index, gather, scatter_add
from jaxgibbs.graph.nodes import Constant, Leaf, Node, Recurrence, frontier, ordered
from jaxgibbs.graph.postponed import Postponed, SmallCounts, held
from jaxgibbs.graph.stepwise import run_levels, tables_of
from jaxgibbs.library.backend import JAX, NUMPY, Backend
from jaxgibbs.library.records import Array
from jaxgibbs.numerics.random_stream import RandomStream


class Arguments:
    """Names the data and tables under some nodes, so that a compiled function takes them as arguments."""

    def __init__(self, needs: Iterable[Node | Index]) -> None:
        needs = list(needs)
        self.names: dict[Constant | Index, str] = {}
        self.shared: dict[str, np.ndarray] = {}
        self.batched: dict[str, np.ndarray] = {}
        self.work = self.operations = 0  # array elements, and the operations that compute them one after another
        roots = [need for need in needs if isinstance(need, Node)]
        for node in ordered(roots, lambda node: node.inputs):
            self.work += node.footprint
            self.operations += node.levels * len(node.children) if isinstance(node, Recurrence) else 1
            if isinstance(node, Constant):
                self._add_data(node)
            needs += tables_of(node) if isinstance(node, Recurrence) else node.tables
        for need in needs:
            if isinstance(need, Index) and need.is_stored:
                self._add(need, need.array)

    def load(self, lanes: int) -> Load:
        return Load(lanes, self.work, self.operations)

    def _add_data(self, node: Constant) -> None:
        if isinstance(node, Postponed) and node.is_exact:
            for term in node.terms:
                self._add_data(term)
        elif not node.literal:
            self._add(node, held(node))

    def _add(self, owner: Constant | Index, array: np.ndarray) -> None:
        name = self.names.setdefault(owner, f"{len(self.names):05}")
        if array.ndim > 1 and len(array) > 1 and not array.strides[0]:  # all data sets have the one row
            array = array[0]
        (self.batched if array.ndim > 1 else self.shared)[name] = array


class Evaluator:
    """Values of nodes, given those of the leaves."""

    def __init__(self, xp: Backend, values: Mapping[Leaf, Array]) -> None:
        self.xp = xp
        self.dtype = jnp.result_type(float) if xp.is_jax else np.dtype(float)
        self.stream: RandomStream | None = None
        self._known: dict[Node, Array] = dict(values.items())
        self._names: Mapping[Constant | Index, str] = {}
        self._data: Mapping[str, Array] = {}
        self._datasets: Any = slice(None)

    @staticmethod
    def on_host(values: Mapping[Leaf, Array], datasets: Any = slice(None)) -> Evaluator:
        """In a batch, `datasets` selects from the leading axis of the data."""
        ev = Evaluator(NUMPY, values)
        ev._datasets = datasets
        return ev

    @staticmethod
    def traced(
        values: Mapping[Leaf, Array], arguments: Arguments | None = None, data: Mapping[str, Array] | None = None
    ) -> Evaluator:
        """Data that is not among the arguments becomes a constant of the program."""
        refuse_fork()
        ev = Evaluator(JAX, values)
        if arguments is not None and data is not None:
            ev._names, ev._data = arguments.names, data
        return ev

    def __call__(self, root: Node) -> Array:
        known = self._known
        if root not in known:
            with np.errstate(all="ignore"):
                for node in ordered([root], lambda node: () if node in known else node.inputs):
                    if node not in known:
                        known[node] = self._computed(node)
        return known[root]

    def _computed(self, node: Node) -> Array:
        inputs = [self._known[x] for x in node.inputs]
        return lowering.compute(node, self, *inputs) if self.xp.is_jax else node.compute(self, *inputs)

    def keep_only(self, root: Node) -> Array:
        """As a call, but it drops each new value below the root after its last use.

        On the host, large arrays then reuse memory that is in the cache, which about halves the time.
        """
        known = self._known
        pending = [x for x in ordered([root], lambda node: () if node in known else node.inputs) if x not in known]
        last = {x: node for node in pending for x in node.inputs if x not in known}
        with np.errstate(all="ignore"):
            for node in pending:
                known[node] = self._computed(node)
                for x in node.inputs:
                    if last.get(x) is node and not x.is_source:
                        known.pop(x, None)
        return known[root]

    def given(self, values: Mapping[Leaf, Array]) -> Evaluator:
        """A new evaluator with some leaves changed. It adds nothing to this one, so it is safe inside a loop."""
        other = copy.copy(self)
        changed = frozenset(values)
        other._known = self._known.copy()  # which hashes no node again
        for node in [node for node in self._known if not node.leaves.isdisjoint(changed)]:
            del other._known[node]
        other._known.update(values.items())
        return other

    def hoist(self, roots: Iterable[Node], moving: Iterable[Leaf]) -> None:
        """Computes, ahead of a loop, all that the roots need and that the moving leaves leave unchanged."""
        for node in frontier(roots, frozenset(moving)):
            self(node)

    def knows_draws_of(self, root: Node) -> bool:
        """Whether a node can be evaluated with no new leaf or random draw."""
        pending = ordered([root], lambda node: () if node in self._known else node.inputs)
        return not any(node not in self._known and node.is_source for node in pending)

    def noise(self) -> RandomStream:
        assert self.stream is not None
        return self.stream.split()

    def as_float(self, x: Array) -> Array:
        return x if getattr(x, "dtype", None) == self.dtype else self.xp.asarray(x, dtype=self.dtype)

    def constant(self, node: Constant) -> Array:
        if node in self._names:
            given = jnp.asarray(self._data[self._names[node]])
            return self.as_float(given) if isinstance(node, SmallCounts) else given
        if isinstance(node, Postponed) and node.is_exact:
            return node.function.compute(self.xp, *map(self.constant, node.terms))
        if isinstance(node, SmallCounts):
            return self.as_float(node.cells[self._datasets])
        value = node.value[self._datasets] if node.value.ndim > 1 else node.value
        if self.xp.is_jax and node.literal:
            return lax.full((1,), value[0], self.dtype)
        # A copy, because JAX remembers the precision with which it first met an array.
        return jnp.asarray(value.astype(self.dtype)) if self.xp.is_jax else value

    def table(self, index: Index) -> Array:
        if index in self._names:
            return jnp.asarray(self._data[self._names[index]])
        if self.xp.is_jax and index.stride is not None:
            return lax.iota(np.int32, index.size) * np.int32(index.stride) + index.array[0]
        return self.xp.asarray(index.array)

    def take(self, x: Array, index: Index) -> Array:
        if self.xp.is_jax and index.grid:
            # The gradient of a broadcast is a sum, which vectorises where a scatter does not.
            part, lead = padding.window(x, int(index.array[0]), int(index.array[-1]) + 1), x.shape[:-1]
            repeated = lax.broadcast_in_dim(part, lead + index.grid, (*range(len(lead)), x.ndim))
            return (lowering.apart(self.xp, repeated) if lead else repeated).reshape(*lead, -1)
        if index.stride is None:
            return gather(self.xp, x, self.table(index), index)
        first, stop, step = int(index.array[0]), int(index.array[-1]) + 1, max(index.stride, 1)
        part = padding.window(x, first, stop, step) if self.xp.is_jax else x[..., first:stop:step]
        return part if index.stride else self.xp.broadcast_to(part, (*x.shape[:-1], index.size))

    def segment(self, x: Array, index: Index, size: int) -> Array:
        xp = self.xp
        if index.stride is None or not xp.is_jax:
            return scatter_add(
                xp,
                xp.zeros((*x.shape[:-1], size), x.dtype),
                self.table(index),
                x if x.ndim == 1 else lowering.apart(xp, x),
                index,
            )
        x = x if index.stride else xp.sum(x, axis=-1, keepdims=True)
        around = (int(index.array[0]), size - 1 - int(index.array[-1]), max(index.stride - 1, 0))
        return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [around])

    def recur(self, node: Recurrence, fixed: dict[Node, Array]) -> Array:
        return run_levels(self, node, fixed)
