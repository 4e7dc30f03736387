"""Which elements read which, in each data set of a batch.

The graph of a single data set has no branch that its data rule out: an `ifelse` keeps the side that it takes, a
subscript the cell that it names, and a product with zeros nothing. A batch's graph keeps them all, so they are passed
over here. A mask has the axes (data set, element), and the first has length 1 if the data sets agree.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.graph import depends
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Apply, Leaf, Node, Pick, Recurrence, Take, ordered
from jaxgibbs.graph.rewrites import PRODUCTS, parts_of
from jaxgibbs.numerics.connected import reachable

_ALL = np.ones((1, 1), bool)


def _scattered(mask: np.ndarray, places: np.ndarray, size: int) -> np.ndarray:
    """Marks the place of each marked element. `places` may differ between data sets."""
    mask, places = np.broadcast_arrays(mask, places)
    found = np.zeros((len(mask), size), bool)
    found[np.nonzero(mask)[0], places[mask]] = True
    return found


class _Inside:
    """Follows marks through a recurrence cell by cell, where its links tie every input to every element."""

    def __init__(self, node: Recurrence) -> None:
        self._graph, first = depends.wiring(node, [*node.fixed, *node.inputs])
        self._inputs = {child: first[child] + np.arange(child.size) for child in node.inputs}
        self._cells = np.concatenate([first[head] + np.arange(head.size) for head in node.heads])

    @staticmethod
    def _reached(graph: sparse.csr_array, sources: np.ndarray, mask: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The ends that the marked sources lead to. Data sets with the same marks share one search."""
        search = functools.cache(lambda marks: reachable(graph, sources[np.frombuffer(marks, bool)])[ends])
        return np.stack([search(row.tobytes()) for row in mask])

    def upstream(self, mask: np.ndarray) -> Iterator[tuple[Node, np.ndarray]]:
        for child, elements in self._inputs.items():
            yield child, self._reached(self._graph, self._cells, mask, elements)

    def downstream(self, child: Node, mask: np.ndarray) -> np.ndarray:
        return self._reached(self._graph.T.tocsr(), self._inputs[child], mask, self._cells)


class Reach:
    """The elements under some roots. The leaves in `data` are data too, but their readers are of interest.

    A recurrence is computed whole, so any element of it reads all its inputs. With `by_cell`, an element reads only
    those that its value depends on.
    """

    def __init__(
        self, roots: Iterable[Node], data: Mapping[Leaf, np.ndarray] | None = None, by_cell: bool = False
    ) -> None:
        self._data, self._ev = frozenset(data or ()), Evaluator.on_host(data or {})
        self._nodes = ordered(roots, self._below)
        self._insides: dict[Node, _Inside] = {
            node: _Inside(node) for node in self._nodes if by_cell and isinstance(node, Recurrence)
        }
        self._zero: dict[Node, np.ndarray] = {}  # whether a node is all zeros, by data set
        for node in self._nodes:
            if self._is_data(node):
                self._zero[node] = (self._value(node) == 0).all(axis=1, keepdims=True)
            elif isinstance(node, Take) or parts_of(node, *PRODUCTS):
                self._zero[node] = functools.reduce(np.logical_or, (self._zero.get(x, ~_ALL) for x in node.children))

    @staticmethod
    def _below(node: Node) -> Sequence[Node]:
        return () if not node.leaves else node.inputs if isinstance(node, Recurrence) else node.children

    def _is_data(self, node: Node) -> bool:
        return node.leaves <= self._data

    def _value(self, node: Node) -> np.ndarray:
        return np.atleast_2d(self._ev(node))

    def _open(self, node: Node, child: int) -> np.ndarray:
        """Which of a node's elements read one of its children at all."""
        if parts_of(node, "ifelse") and child and self._is_data(node.children[0]):
            return (self._value(node.children[0]) != 0) == (child == 1)
        if parts_of(node, *PRODUCTS) and not self._is_data(node.children[child]):
            return ~self._zero.get(node.children[1 - child], ~_ALL)
        return _ALL

    def _picked(self, node: Node, child: int) -> np.ndarray | None:
        """The option that each element takes, if data chooses it."""
        if not isinstance(node, Pick) or child or not self._is_data(node.choice):
            return None
        return node.start.array + np.clip(np.nan_to_num(self._value(node.choice)), 0, node.width - 1).astype(int)

    @functools.cached_property
    def switches(self) -> list[np.ndarray]:
        """The choices that data make, each with a row for every data set."""
        found = []
        for node in self._nodes:
            if node.leaves and isinstance(node, Apply | Pick):
                for child in range(len(node.children)):
                    picked, read = self._picked(node, child), self._open(node, child)
                    found += [picked] if picked is not None else [] if read.all() else [read]
        return found

    def upstream(self, marked: Iterable[tuple[Node, np.ndarray]], alone: bool = False) -> dict[Node, np.ndarray]:
        """What the marked elements read, down to leaves and data. A node of which nothing is read is left out.

        With `alone`, it is as if no other element existed, so a factor need only be 0 in these to hide the other.
        """
        masks: dict[Node, np.ndarray] = {}

        def mark(node: Node, mask: np.ndarray) -> None:
            if mask.any():
                masks[node] = masks.get(node, False) | np.broadcast_to(mask, (len(mask), node.size))

        for node, mask in marked:
            mark(node, mask)
        for node in reversed(self._nodes):
            if node not in masks or not self._below(node):
                continue
            own = masks.pop(node)
            if node in self._insides:
                for child, mask in self._insides[node].upstream(own):
                    mark(child, mask)
                continue
            for k, link in enumerate(node.links()):
                mask = own & self._open(node, k)
                if alone and parts_of(node, *PRODUCTS) and self._is_data(other := node.children[1 - k]):
                    mask = mask & (mask & (self._value(other) != 0)).any(axis=1, keepdims=True)
                if (picked := self._picked(node, k)) is not None:
                    mark(link.child, _scattered(mask, picked, link.child.size))
                    continue
                if link.own_group is not None:
                    mask = _scattered(mask, link.own_group, link.groups)
                mark(link.child, mask if link.child_group is None else mask[:, link.child_group])
        return masks

    def downstream(self, marked: Mapping[Leaf, np.ndarray]) -> dict[Node, np.ndarray]:
        """The elements that read the marked cells. A node that reads none of their leaves is left out."""
        masks: dict[Node, np.ndarray] = dict(marked.items())
        for node in self._nodes:
            for k, link in enumerate(node.links() if self._below(node) else ()):
                if (mask := masks.get(link.child)) is None:
                    continue
                if node in self._insides:
                    mask = self._insides[node].downstream(link.child, mask)
                elif (picked := self._picked(node, k)) is not None:
                    mask = np.take_along_axis(mask, picked, axis=1)
                else:
                    mask = mask if link.child_group is None else _scattered(mask, link.child_group, link.groups)
                    mask = mask if link.own_group is None else mask[:, link.own_group]
                masks[node] = masks.get(node, False) | (mask & self._open(node, k))
        return masks
