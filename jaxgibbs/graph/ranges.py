"""Interval arithmetic: proves signs, supports and finiteness, so that checks can be dropped and logs split."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from jaxgibbs.library.records import BINARY, REAL, Domain, Function
from jaxgibbs.numerics.blocks import row_blocks

_End = tuple[float, bool]  # a value, and whether it is excluded
_ALWAYS_FINITE = {"+", "-", "*", "product", "neg", "square", "abs", "softplus", "minimum", "maximum"}
_ALWAYS_FINITE |= {"ifelse", "stored"}
_SMOOTH_WHERE_FINITE = {"/", "log", "log1m", "log1p", "lgamma", "loggam", "ilogit", "phi", "log_phi", "log_icloglog"}
_LARGEST_EXPONENT = 88  # whose exp is finite in float32


def of_values(values: np.ndarray) -> Domain:
    if not values.size:
        return REAL
    table, lowest, highest, whole = np.atleast_1d(values), math.inf, -math.inf, True
    for rows in row_blocks(table):
        block = table[rows]
        if math.isnan(least := float(block.min())):
            return REAL
        lowest, highest = min(lowest, least), max(highest, float(block.max()))
        whole = whole and bool((block == np.round(block)).all())
    return Domain(lowest, highest, whole=whole)


def _ends(d: Domain) -> tuple[_End, _End]:
    return (d.lower, d.open_lower), (d.upper, d.open_upper)


def _span(ends: Iterable[_End], whole: bool) -> Domain:
    ends = list(ends)
    low, high = min(ends), max(ends, key=lambda end: (end[0], not end[1]))
    return Domain(low[0], high[0], low[1], high[1], whole)


def union(domains: Iterable[Domain]) -> Domain:
    domains = list(domains)
    return _span((end for d in domains for end in _ends(d)), all(d.whole for d in domains))


def positive(d: Domain) -> bool:
    return d.lower > 0 or (d.lower == 0 and d.open_lower)


def nonzero(d: Domain) -> bool:
    return positive(d) or positive(negate(d))


def within(d: Domain, outer: Domain) -> bool:
    return union([d, outer]) == outer


def is_binary(d: Domain) -> bool:
    return within(d, BINARY)


def negate(d: Domain) -> Domain:
    return Domain(-d.upper, -d.lower, d.open_upper, d.open_lower, d.whole)


def add(a: Domain, b: Domain) -> Domain:
    lower, upper = a.lower + b.lower, a.upper + b.upper
    if math.isnan(lower) or math.isnan(upper):
        return REAL
    return Domain(lower, upper, a.open_lower or b.open_lower, a.open_upper or b.open_upper, a.whole and b.whole)


def _times(a: _End, b: _End) -> _End:
    if (0, False) in (a, b):
        return 0.0, False
    return (0.0 if 0 in (a[0], b[0]) else a[0] * b[0]), a[1] or b[1]


def multiply(a: Domain, b: Domain) -> Domain:
    return _span((_times(x, y) for x in _ends(a) for y in _ends(b)), a.whole and b.whole)


def _reciprocal(d: Domain) -> Domain:
    if positive(negate(d)):
        return negate(_reciprocal(negate(d)))
    if d.lower < 0 or d.upper == 0:
        return REAL
    return Domain(1 / d.upper, 1 / d.lower if d.lower else math.inf, d.open_upper or d.upper == math.inf, d.open_lower)


def _absolute(d: Domain) -> Domain:
    if d.lower >= 0:
        return d
    if d.upper <= 0:
        return negate(d)
    return _span([(0.0, False), _ends(d)[1], _ends(negate(d))[1]], d.whole)


def _increasing(d: Domain, function: np.ufunc) -> Domain:
    with np.errstate(all="ignore"):
        lower, upper = float(function(d.lower)), float(function(d.upper))
    return Domain(lower, upper, d.open_lower or d.lower == -math.inf, d.open_upper)


def of_call(function: Function, domains: list[Domain]) -> Domain:
    a, b = domains[0], domains[-1]
    match function.name:
        case "+":
            return add(a, b)
        case "-":
            return add(a, negate(b))
        case "stored":
            return a
        case "neg":
            return negate(a)
        case "*" | "product":
            return multiply(a, b)
        case "/":
            return multiply(a, _reciprocal(b))
        case "abs":
            return _absolute(a)
        case "square":
            return multiply(_absolute(a), _absolute(a))
        case "exp":
            return _increasing(a, np.exp)
        case "sqrt" if a.lower >= 0:
            return _increasing(a, np.sqrt)
        case "log" if a.lower >= 0:
            return _increasing(a, np.log)
        case "^" if a.lower >= 0:
            return Domain(0, open_lower=positive(a))
        case "ifelse":
            return union(domains[1:])
        case "minimum":
            return _span([min(_ends(a)[0], _ends(b)[0]), (min(a.upper, b.upper), False)], a.whole and b.whole)
        case "maximum":
            return _span([(max(a.lower, b.lower), False), (max(a.upper, b.upper), False)], a.whole and b.whole)
        case "round" | "trunc" | "floor" | "ceiling":
            return Domain(float(np.floor(a.lower)), float(np.ceil(a.upper)), whole=True)
    return function.values


def keeps_finite(function: Function, domains: list[Domain]) -> bool:
    """Whether finite arguments in these domains give a finite result."""
    a = domains[0]
    match function.name:
        case "/":
            return nonzero(domains[1])
        case "log" | "lgamma" | "loggam":
            return positive(a)
        case "log1m":
            return positive(add(Domain(1, 1), negate(a)))
        case "log1p" | "sqrt":
            return a.lower >= 0
        case "log_phi" | "log_icloglog" | "exp":
            return True
    return function.name in _ALWAYS_FINITE or math.isfinite(function.values.upper - function.values.lower)


def keeps_slopes(function: Function, domains: list[Domain]) -> bool:
    """Whether a function that keeps finite also has finite slopes in these domains, and cannot overflow."""
    a = domains[0]
    match function.name:
        case "exp" | "icloglog":
            return a.upper < _LARGEST_EXPONENT
        case "sqrt":
            return positive(a)
    return function.name in _ALWAYS_FINITE | _SMOOTH_WHERE_FINITE or not function.continuous


def decide(comparison: str, a: Domain, b: Domain) -> bool | None:
    """The outcome of `<`, `<=`, `>` or `>=`, if it is the same for all values."""
    gap = add(a, negate(b)) if comparison[0] == ">" else add(b, negate(a))
    if comparison.endswith("="):
        return True if gap.lower >= 0 else False if positive(negate(gap)) else None
    return True if positive(gap) else False if gap.upper <= 0 else None


def of_reduction(operation: str, d: Domain, width: int) -> Domain:
    if operation == "sum":
        return multiply(d, Domain(width, width, whole=True))
    if operation != "prod":
        return d
    if d.lower < 0:
        return Domain(whole=d.whole)
    return Domain(0, 1 if d.upper <= 1 else math.inf, positive(d), whole=d.whole)
