"""Rounds off the kinks of a density: every abs, max and min of a continuous unknown, wherever it stands."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Apply, Leaf, Node, Reduce, ordered
from jaxgibbs.library.records import Array, Function

EXACT = 1e-100  # a width that changes no value, and still leaves no 0 / 0


def _maximum(xp: Any, a: Array, b: Array, width: Array) -> Array:
    """(a + b + sqrt((a - b)^2 + width^2)) / 2, as the larger plus a bump so that nothing cancels."""
    first = a >= b
    gap = xp.where(xp.isfinite(a - b), xp.where(first, a - b, b - a), 1e50)
    return xp.where(first | xp.isnan(a), a, b) + 0.5 * width * (width / (xp.sqrt(gap * gap + width * width) + gap))


_MAXIMUM = Function("smooth maximum", _maximum, (0, 0, 0))
_MINIMUM = Function("smooth minimum", lambda xp, a, b, width: -_maximum(xp, -a, -b, width), (0, 0, 0))
_SMOOTH = {"abs": _MAXIMUM, "maximum": _MAXIMUM, "max": _MAXIMUM, "minimum": _MINIMUM, "min": _MINIMUM}


def _moves(node: Node) -> bool:
    """Conditions and checks stay exact, as does what only discrete unknowns change."""
    stepwise = node.range.whole or (isinstance(node, Apply) and not node.function.continuous)
    return not stepwise and any(not leaf.range.whole for leaf in node.leaves)


def _smooth_form(node: Node) -> Function | None:
    return _SMOOTH.get(node.name if isinstance(node, Apply) else node.operation if isinstance(node, Reduce) else "")


def _rounded(node: Node, function: Function, children: list[Node], width: Node) -> Node:
    if not isinstance(node, Reduce):
        a = children[0]
        return g.apply(function, a, children[1] if len(children) > 1 else g.apply("neg", a), width)
    (rest,) = children
    while rest.size > node.size:  # halve the elements of each row
        half = rest.size // node.size // 2 * node.size
        pairs = g.apply(function, g.take(rest, np.arange(half)), g.take(rest, half + np.arange(half)), width)
        rest = g.concat([pairs, g.take(rest, np.arange(2 * half, rest.size))]) if rest.size > 2 * half else pairs
    return rest


class Smoothing:
    """Maps each of some roots to its smooth form. The leaf `widths` says how far each of the `kinks` is rounded."""

    def __init__(self, roots: Iterable[Node]) -> None:
        nodes = ordered(filter(_moves, roots), lambda node: filter(_moves, node.children))
        self.kinks = [node for node in nodes if _smooth_form(node)]
        self.widths = Leaf("widths", max(len(self.kinks), 1))
        self._done: dict[Node, Node] = {}
        for node in nodes:
            children = [self(child) for child in node.children]
            if function := _smooth_form(node):
                self._done[node] = _rounded(node, function, children, g.take(self.widths, [self.kinks.index(node)]))
            elif any(child in self._done for child in node.children):
                self._done[node] = g.rebuild(node, children)

    def __call__(self, root: Node) -> Node:
        return self._done.get(root, root)

    def scales(self, values: Mapping[Leaf, np.ndarray], datasets: Sequence[int] | np.ndarray) -> np.ndarray:
        """For each lane and kink, the typical distance from it; 1 inside a recurrence, or where that is 0."""
        ev, scales = Evaluator.on_host(values, datasets), np.ones((len(datasets), self.widths.size))
        for k, node in enumerate(self.kinks):
            if node.leaves <= values.keys():
                first, *second = map(ev, node.children)
                if isinstance(node, Reduce):
                    second = [np.tile(ev(node), node.width)]
                scales[:, k] = np.abs(first - sum(second)).mean(axis=-1)
        return np.where((scales > 0) & (scales < np.inf), scales, 1.0)
