"""Finds where a step function of a latent value jumps, by undoing the functions between the value and each comparison.

For `step(log(t) - c)` that is where `log(t)` is `c`, so at `exp(c)`. A spare point only cuts a flat stretch in two, so
each rule may give more points than it needs, but never fewer.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgibbs.analysis.latents import Declined
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends
from jaxgibbs.graph.nodes import Apply, Concat, Leaf, Node, Pick, Reduce, Rowwise, Segment, Take
from jaxgibbs.graph.symbolic import Value, elementwise, opaque
from jaxgibbs.library import functions
from jaxgibbs.library.records import BINARY, Array, Function

# lower < value <= upper. The algebra does not know it, so it is never simplified by the range of the value.
BETWEEN = Function(
    "between", lambda xp, x, a, b: xp.where((a < x) & (x <= b), 1.0, 0.0), (0, 0, 0), values=BINARY, continuous=False
)

_FINITE_OR_0 = Function("finite or 0", lambda xp, x: xp.where(xp.isfinite(x), x, 0.0), (0,))
_LIBRARY = {function.name: function for function in functions.FUNCTIONS}
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=", "equals")
_TESTS_AT_0 = ("step", "!", "&&", "||", "penalty")
_ARITHMETIC = ("+", "-", "neg", "*", "product", "/", "square")
_MOST_DEGREE = 8

Level = Value | float


def _call(name: str, *arguments: Level) -> Value:
    return elementwise(_LIBRARY.get(name, name), *arguments)


def _both_signs(x: Value) -> list[Level]:
    return [x, -x]


def _around(y: Value, *steps: float) -> list[Level]:
    return [_call("round", y) + step for step in steps]


# The values of x at which f(x) may pass y, and the ends of the domain of f.
_UNARY: dict[str, Callable[[Value], list[Level]]] = {
    "neg": lambda y: [-y],
    "abs": _both_signs,
    "square": lambda y: _both_signs(_call("sqrt", _call("abs", y))),
    "sqrt": lambda y: [y * y, 0.0],
    "exp": lambda y: [_call("log", y)],
    "log": lambda y: [_call("exp", y), 0.0],
    "log1p": lambda y: [_call("exp", y) - 1, -1.0],
    "log1m": lambda y: [1 - _call("exp", y), 1.0],
    "softplus": lambda y: [y + _call("log1m", _call("exp", -y))],
    "ilogit": lambda y: [_call("logit", y)],
    "logit": lambda y: [_call("ilogit", y), 0.0, 1.0],
    "phi": lambda y: [_call("probit", y)],
    "log_phi": lambda y: [_call("probit", _call("exp", y))],
    "probit": lambda y: [_call("phi", y), 0.0, 1.0],
    "icloglog": lambda y: [_call("cloglog", y)],
    "cloglog": lambda y: [_call("icloglog", y), 0.0, 1.0],
    "sinh": lambda y: [_call("arcsinh", y)],
    "arcsinh": lambda y: [_call("sinh", y)],
    "cosh": lambda y: _both_signs(_call("arccosh", y)),
    "tanh": lambda y: [_call("arctanh", y)],
    "arctanh": lambda y: [_call("tanh", y), -1.0, 1.0],
    "arctan": lambda y: [_call("tan", y)],
    "arcsin": lambda y: [_call("sin", y), -1.0, 1.0],
    "arccos": lambda y: [_call("cos", y), -1.0, 1.0],
    "clip_probability": lambda y: [y],
    "round": lambda y: _around(y, -0.5, 0.5),
    **dict.fromkeys(("floor", "ceiling", "trunc"), lambda y: _around(y, -1, 0, 1)),
}
# The same for the first and for the second argument, given y and the other argument.
_BINARY: dict[str, Sequence[Callable[[Value, Value], list[Level]]]] = {
    "+": [lambda y, other: [y - other]] * 2,
    "-": [lambda y, b: [y + b], lambda y, a: [a - y]],
    **dict.fromkeys(("*", "product"), [lambda y, other: [y / other]] * 2),
    "/": [lambda y, b: [y * b], lambda y, a: [a / y, 0.0]],
    "^": [
        lambda y, b: [*_both_signs(_call("^", _call("abs", y), 1 / b)), 0.0],
        lambda y, a: [_call("log", y) / _call("log", a)],
    ],
}


@dataclass(frozen=True)
class _Search:
    """Elements of a node, the case that each belongs to, and the level whose crossings are sought.

    With no level, the node must itself be a step function, and all of its jumps are sought.
    """

    node: Node
    at: np.ndarray
    cases: np.ndarray
    level: Value | None = None

    def subset(self, kept: np.ndarray) -> _Search:
        return _Search(self.node, self.at[kept], self.cases[kept], self.level and self.level.subset(kept))

    def of(self, child: Node, level: Level | None, at: np.ndarray | None = None) -> _Search:
        """The search in a child, by default at the same elements."""
        level = Value(g.literal(level)) if isinstance(level, float | int) else level
        return _Search(child, self.at % child.size if at is None else at, self.cases, level)

    @property
    def value(self) -> Value:
        return Value(g.take(self.node, self.at))


def breakpoints(node: Node, leaf: Leaf) -> tuple[Node, np.ndarray]:
    """Finite points that include every jump of a node, and the element of the node that each is for.

    Each element may read one cell of the leaf. Raises `Declined` unless it is flat between such points.
    """

    @functools.cache
    def moves(own: Node) -> np.ndarray:
        return np.diff(depends.reads([own], {leaf: np.zeros(leaf.size, int)}, 1)[0].indptr) > 0

    rows = np.arange(node.size)
    pending, points, cases = [_Search(node, rows, rows)], [], []
    while pending:
        search = pending.pop()
        if not (kept := moves(search.node)[search.at]).any():
            continue
        search = search.subset(np.flatnonzero(kept))
        if search.node is not leaf:
            pending += _below(search, moves)
        elif search.level is None:
            raise Declined(f"no formula gives the values of {leaf.name} at which it holds")
        else:
            points.append(elementwise(_FINITE_OR_0, search.level).flat(search.at.size))
            cases.append(search.cases)
    return (g.concat(points), np.concatenate(cases)) if points else (g.literal(0, rows.size), rows)


def _below(search: _Search, moves: Callable[[Node], np.ndarray]) -> list[_Search]:
    node, at, level = search.node, search.at, search.level
    match node:
        case Take():
            return [search.of(node.source, level, node.index.array[at])]
        case Concat():
            parts = g.groups(np.searchsorted(node.offsets, at, side="right") - 1)
            return [search.of(node.children[k], level, at - node.offsets[k]).subset(own) for k, own in parts.items()]
        case Reduce() if node.operation in ("min", "max") or level is None:
            return [search.of(node.source, level, k * node.size + at) for k in range(node.width)]
        case Reduce():
            terms = [search.of(node.source, None, k * node.size + at).value for k in range(node.width)]
            total = functools.reduce(functools.partial(elementwise, "+" if node.operation == "sum" else "*"), terms)
            return [search.of(total.flat(at.size), level, np.arange(at.size))]
        case Segment():
            order = np.argsort(node.index.array, kind="stable")
            first, last = (np.searchsorted(node.index.array[order], at, side) for side in ("left", "right"))
            terms_at = (np.flatnonzero(last - first > k) for k in range((last - first).max()))
            return [search.subset(own).of(node.source, None, order[first[own] + k]) for k, own in enumerate(terms_at)]
        case Pick():
            options = (search.of(node.options, level, node.start.array[at] + k) for k in range(node.width))
            return [search.of(node.choice, None), *options]
        case Rowwise() if node.signature.name == "dinterval":
            (value, cuts), (width,) = node.children, node.signature.shapes[1]
            rows = cuts.size // width
            each = (search.of(cuts, None, k * rows + at % rows).value for k in range(width))
            gaps = (search.of(value, None).value - elementwise(_FINITE_OR_0, cut) for cut in each)
            return [search.of(gap.flat(at.size), 0.0, np.arange(at.size)) for gap in gaps]
        case Apply():
            patterns = sum(moves(child)[at % child.size] << k for k, child in enumerate(node.children[:8]))
            parts = g.groups(np.asarray(patterns))
            return [found for own in parts.values() for found in _arguments(search.subset(own), node, moves)]
    raise Declined("it passes through a function of vectors")


def _arguments(search: _Search, node: Apply, moves: Callable[[Node], np.ndarray]) -> list[_Search]:
    """The same arguments move in all the elements."""
    name, level, children = node.name, search.level, node.children
    moving = [k for k, child in enumerate(children) if moves(child)[search.at % child.size].any()]

    def value(k: int) -> Value:
        return search.of(children[k], None).value

    def passes(a: int, b: int) -> list[_Search]:
        if a in moving and b in moving:
            return [search.of((value(a) - value(b)).flat(search.at.size), 0.0, np.arange(search.at.size))]
        # An infinite level is never crossed, and would put NaN in a gradient.
        return [search.of(children[k], elementwise(_FINITE_OR_0, value(other))) for k, other in ((a, b), (b, a))]

    if node.function is BETWEEN:
        return [*passes(0, 1), *passes(0, 2)]
    if name in _COMPARISONS:
        return passes(0, 1)
    if name in _TESTS_AT_0:
        return [search.of(child, 0.0) for child in children]
    if name == "ifelse":
        return [search.of(children[0], 0.0), *(search.of(child, level) for child in children[1:])]
    if name in ("minimum", "maximum"):
        return [search.of(child, level) for child in children]
    if level is not None and name in _UNARY:
        return [search.of(children[0], x) for x in _UNARY[name](level)]
    if level is not None and name in _BINARY and len(moving) == 1:
        (k,) = moving
        return [search.of(children[k], x) for x in _BINARY[name][k](level, value(1 - k))]
    if level is not None and name in _ARITHMETIC and (found := _rational(search, level, moves)):
        return found
    return [search.of(child, None) for child in children]


Polynomial = list[Value]  # the coefficients, from the constant term up


def _plus(p: Polynomial, q: Polynomial) -> Polynomial:
    return [a + b for a, b in itertools.zip_longest(p, q, fillvalue=Value(g.literal(0)))]


def _times(p: Polynomial, q: Polynomial) -> Polynomial:
    if len(p) + len(q) - 2 > _MOST_DEGREE:
        raise Declined("it is a polynomial of too high a degree")
    zero = Value(g.literal(0))
    return functools.reduce(_plus, ([zero] * k + [a * b for b in q] for k, a in enumerate(p)))


def _rational(search: _Search, level: Value, moves: Callable[[Node], np.ndarray]) -> list[_Search]:
    """If the node is P(u) / Q(u) for a single u, as `t / (1 + t)` is, it passes the level at roots of P - level Q."""
    one, inner = [Value(g.literal(1))], dict[Node, _Search]()

    def ratio(own: _Search) -> tuple[Polynomial, Polynomial]:
        node = own.node
        if not moves(node)[own.at].any():
            return [own.value], one
        if isinstance(node, Take):
            return ratio(own.of(node.source, None, node.index.array[own.at]))
        if not isinstance(node, Apply) or node.name not in _ARITHMETIC:
            inner[own.value.node] = own
            return [Value(g.literal(0)), *one], one
        ratios = [ratio(own.of(child, None)) for child in node.children]
        (p, q), (r, s) = ratios[0], ratios[-1]
        if node.name in ("+", "-"):
            return _plus(_times(p, s), _times(r if node.name == "+" else [-a for a in r], q)), _times(q, s)
        if node.name == "neg":
            return [-a for a in p], q
        return (_times(p, s), _times(q, r)) if node.name == "/" else (_times(p, r), _times(q, s))

    try:
        top, bottom = ratio(search)
    except Declined:
        return []
    (u, *others), polynomials = inner.values(), (_plus(top, [-level * a for a in bottom]), bottom)
    if others or any(len(p) > 3 and any(a.node.leaves for a in p) for p in polynomials):
        return []
    return [u.of(u.node, root, u.at) for p in polynomials for root in _roots(p, search.at.size)]


def _roots(p: Polynomial, count: int) -> list[Value]:
    """The real roots, and something in the place of each complex one. Past a quadratic, `p` must be data."""
    if len(p) <= 2:
        return [-p[0] / a for a in p[1:]]
    if len(p) == 3:
        c, b, a = p
        root = _call("sqrt", _call("abs", b * b - 4 * a * c))
        half = -(b + _call("ifelse", b < 0, -root, root)) / 2  # free of cancellation, and right when a is 0
        return [c / half, half / a]
    table = Value(g.concat([a.flat(count) for a in p[::-1]]), (len(p),))
    roots = opaque("roots", _real_parts, [table], (len(p) - 1,))
    return [roots.rearranged(np.array(k)) for k in range(len(p) - 1)]


def _real_parts(xp: Any, coefficients: Array) -> Array:
    def solve(row: np.ndarray) -> np.ndarray:
        return np.resize(np.roots(row).real if np.isfinite(row).all() else [], row.size - 1)

    return np.apply_along_axis(solve, -1, coefficients)
