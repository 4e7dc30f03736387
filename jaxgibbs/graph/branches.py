"""Proves by algebra that the branches of a step meet, or that one of them has no density.

An elementwise formula is written as a polynomial in *symbols*: the nodes that it reads, and the calls of any function
but `+`, `-` and `*`. Equal polynomials are equal in every row. Unequal ones prove nothing.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Apply, Node, ordered

_ORDERINGS = {"step": 1, ">": 1, ">=": 1, "<": -1, "<=": -1}  # the sign of the gap at which each holds
_LONGEST = 1000  # the `_length` of a product, beyond which it stays a symbol
_HOST = Evaluator.on_host({})

Polynomial = frozenset[tuple[tuple[int, ...], float]]  # terms, as the sorted numbers of their symbols and a coefficient


def _collected(terms: Sequence[tuple[tuple[int, ...], float]]) -> Polynomial:
    total: dict[tuple[int, ...], float] = defaultdict(float)
    for symbols, coefficient in sorted(terms):
        total[symbols] += coefficient
    return frozenset(term for term in total.items() if term[1])


def _number(value: float) -> Polynomial:
    return _collected([((), value)])


def _value(x: Polynomial) -> float | None:
    return None if any(symbols for symbols, _ in x) else sum(coefficient for _, coefficient in x)


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collected([(tuple(sorted(s + t)), c * d) for s, c in a for t, d in b])


def _less(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collected([*a, *_times(b, _number(-1))])


def _length(x: Polynomial) -> int:
    return sum(1 + len(symbols) for symbols, _ in x)


def _is_finite(x: Polynomial) -> bool:
    return all(math.isfinite(coefficient) for _, coefficient in x)


class Branches:
    """The algebra of the steps below one root."""

    def __init__(self, root: Node) -> None:
        self._root, self._nodes = root, ordered([root], lambda node: node.children)
        self._symbols: dict[Hashable, int] = {}
        self._solved: dict[int, Polynomial] = {}
        self._plain: dict[Node, Polynomial] = {}
        for node in self._nodes:
            self._plain[node] = self._form(node, self._plain)

    def _symbol(self, key: Hashable) -> Polynomial:
        number = self._symbols.setdefault(key, len(self._symbols))
        return self._solved.get(number, frozenset([((number,), 1.0)]))

    def _form(self, node: Node, known: dict[Node, Polynomial]) -> Polynomial:
        """From the forms of its children."""
        if not node.leaves and node.range.lower == node.range.upper:
            return _number(node.range.lower)
        if g.single(node) is not node:
            return known[g.single(node)]
        if not isinstance(node, Apply):
            return self._symbol(node)
        forms = [known[child] for child in node.children]
        a, b, values = forms[0], forms[-1], list(map(_value, forms))
        if None not in values:
            with np.errstate(all="ignore"):
                return _number(node.compute(_HOST, *np.array(values, float)[:, None]).item())
        match node.name:
            case "+":
                return _collected([*a, *b])
            case "-" | "neg":
                return _less(a if len(forms) == 2 else _number(0), b)
            case "*" | "product" | "square" if _length(a) * _length(b) <= _LONGEST:
                return _times(a, b)
            case "/" if values[1] != 0:
                return _times(a, self._symbol(("reciprocal", b)) if values[1] is None else _number(1 / values[1]))
            case "^" if (power := values[1] or 0) in range(1, 5) and _length(a) ** power <= _LONGEST:
                return functools.reduce(_times, [a] * int(power))
            case "ifelse" if values[0] is not None:
                return forms[1 if values[0] else 2]
            case "&&" if 0 in values:
                return _number(0)
            case "stored":
                return a
        return self._symbol((node.function, *forms))

    def _gap(self, node: Node) -> Polynomial | None:
        """What is positive where a comparison holds."""
        if not isinstance(node, Apply) or node.name not in _ORDERINGS:
            return None
        a, b = (*(self._plain[child] for child in node.children), _number(0))[:2]
        return _times(_less(a, b), _number(_ORDERINGS[node.name]))

    def _sides(self, gap: Polynomial) -> tuple[Polynomial, Polynomial] | None:
        """The root where the gap is negative, and where it is positive. None if the two cannot be followed so far."""
        sides: tuple[dict[Node, Polynomial], dict[Node, Polynomial]] = {}, {}
        holds, differing = {gap: 1, _times(gap, _number(-1)): 0}, set[Node]()
        for node in self._nodes:
            is_elementwise = isinstance(node, Apply) or g.single(node) is not node
            if not is_elementwise and differing.intersection(node.children):
                return None
            own = self._gap(node)
            for side, known in enumerate(sides):
                known[node] = _number(holds[own] == side) if own in holds else self._form(node, known)
            if sides[0][node] != sides[1][node]:
                differing.add(node)
        return sides[0][self._root], sides[1][self._root]

    def meet(self, step: Node) -> bool:
        """Whether the root is the same on both sides where the gap is 0. That equation is solved for one symbol."""
        gap = self._gap(step) or frozenset()
        terms = sorted(gap)
        for symbols, coefficient in terms:
            if len(symbols) == 1 and sum(symbols[0] in own for own, _ in terms) == 1:
                self._solved = {symbols[0]: _times(gap - {(symbols, coefficient)}, _number(-1 / coefficient))}
                sides, self._solved = self._sides(gap), {}
                return sides is not None and sides[0] == sides[1] and _is_finite(sides[0])
        return False

    def is_wall(self, step: Node) -> bool:
        """Whether the root, a log density, is minus infinity in every row on one side.

        A tiny floor in its place is no wall: a trajectory that crossed it would lose its gradient, and diverge.
        """
        sides = self._sides(gap) if (gap := self._gap(step)) else None
        return any(((), -math.inf) in side for side in sides or ())
