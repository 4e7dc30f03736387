"""The operators, and the functions that densities are written in. The compiler's algebra knows these by name."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from jaxgibbs.library.backend import NUMPY
from jaxgibbs.library.records import BINARY, NONNEGATIVE, PROBABILITY, REAL, Array, Domain, Formula, Function
from jaxgibbs.numerics.blocks import indicator

_WHOLE = Domain(whole=True)


def _elementwise(name: str, count: int, compute: Formula, values: Domain = REAL, **rest: Any) -> Function:
    return Function(name, compute, (0,) * count, values=values, **rest)


def _test(name: str, count: int, holds: Formula) -> Function:
    def formula(xp: Any, *arguments: Array) -> Array:
        if xp is NUMPY:
            return indicator(lambda *own: holds(xp, *own), *arguments)
        return xp.where(holds(xp, *arguments), 1.0, 0.0)

    return _elementwise(name, count, formula, BINARY, continuous=False)


def _comparison(name: str, compare: Formula) -> Function:
    return _test(name, 2, lambda xp, a, b: compare(a, b))


def _rounding(name: str, compute: Formula) -> Function:
    return _elementwise(name, 1, compute, _WHOLE, continuous=False)


def _power(xp: Any, a: Array, b: Array) -> Array:
    return xp.power(a, b)


def _ilogit(xp: Any, x: Array) -> Array:
    return xp.logistic(x)


def _loggam(xp: Any, x: Array) -> Array:
    return xp.where(x > 0, xp.lgamma(x), np.nan)


def _log_icloglog(xp: Any, x: Array) -> Array:
    return xp.where(x < -30, x, xp.log(-xp.expm1(-xp.exp(xp.clip(x, -30, 6)))))


OPERATORS = (
    _elementwise("+", 2, lambda xp, a, b: a + b),
    _elementwise("-", 2, lambda xp, a, b: a - b),
    _elementwise("*", 2, lambda xp, a, b: xp.times(a, b)),
    _elementwise("/", 2, lambda xp, a, b: a / b),
    _elementwise("neg", 1, lambda xp, a: -a),
    _elementwise("^", 2, _power, aliases=("pow",)),
    _elementwise("%%", 2, lambda xp, a, b: xp.mod(a, b), continuous=False),
    _elementwise("%/%", 2, lambda xp, a, b: xp.floor(a / b), _WHOLE, continuous=False),
    _comparison("<", operator.lt),
    _comparison("<=", operator.le),
    _comparison(">", operator.gt),
    _comparison(">=", operator.ge),
    _comparison("==", operator.eq),
    _comparison("!=", operator.ne),
    _test("&&", 2, lambda xp, a, b: (a != 0) & (b != 0)),
    _test("||", 2, lambda xp, a, b: (a != 0) | (b != 0)),
    _test("!", 1, lambda xp, a: a == 0),
    _test("step", 1, lambda xp, a: a >= 0),
    _test("equals", 2, lambda xp, a, b: xp.abs(a - b) < 16 * np.finfo(float).eps),
    _elementwise("ifelse", 3, lambda xp, c, a, b: xp.where(c != 0, a, b)),
    _elementwise("abs", 1, lambda xp, a: xp.abs(a), NONNEGATIVE),
    _elementwise("exp", 1, lambda xp, a: xp.exp(a), Domain(0, open_lower=True), link="log"),
    _elementwise("log", 1, lambda xp, a: xp.log(a)),
    _elementwise("sqrt", 1, lambda xp, a: xp.sqrt(a), NONNEGATIVE),
    _elementwise("loggam", 1, _loggam),
    _elementwise("logfact", 1, lambda xp, a: _loggam(xp, a + 1)),
    _elementwise("logit", 1, lambda xp, p: xp.log(p) - xp.log1m(p)),
    _elementwise("ilogit", 1, _ilogit, Domain(0, 1, True, True), link="logit"),
    _elementwise("phi", 1, lambda xp, x: xp.special.ndtr(x), Domain(0, 1, True, True), link="probit"),
    _elementwise("icloglog", 1, lambda xp, x: -xp.expm1(-xp.exp(x)), Domain(0, 1, True, True), link="cloglog"),
    _rounding("round", lambda xp, a: xp.floor(a + 0.5)),
    _rounding("trunc", lambda xp, a: xp.trunc(a)),
    _rounding("floor", lambda xp, a: xp.floor(a)),
    _rounding("ceiling", lambda xp, a: xp.ceil(a)),
)

# Not part of the language: densities and the compiler's rewrites use them.
INTERNAL = (
    _elementwise("product", 2, lambda xp, a, b: a * b),  # of factors known to be finite
    _elementwise("stored", 1, lambda xp, a: xp.stored(a)),
    _elementwise("square", 1, lambda xp, a: a * a, NONNEGATIVE),
    _elementwise("log1m", 1, lambda xp, a: xp.log1m(a)),
    _elementwise("log1p", 1, lambda xp, a: xp.log1p(a)),
    _elementwise("lgamma", 1, lambda xp, a: xp.lgamma(a)),
    _elementwise("softplus", 1, lambda xp, a: xp.softplus(a), NONNEGATIVE),
    # Of x and softplus(x), which a likelihood needs anyway.
    _elementwise("log_ilogit", 2, lambda xp, a, soft: xp.where(a == math.inf, 0.0, a - soft), Domain(upper=0)),
    _elementwise("log_phi", 1, lambda xp, a: xp.log_ndtr(a), Domain(upper=0)),
    _elementwise("log_icloglog", 1, _log_icloglog, Domain(upper=0)),
    _elementwise("minimum", 2, lambda xp, a, b: xp.minimum(a, b)),
    _elementwise("maximum", 2, lambda xp, a, b: xp.maximum(a, b)),
    _elementwise("clip_probability", 1, lambda xp, a: xp.clip(a, 0.0, 1.0), PROBABILITY),
    _elementwise("penalty", 1, lambda xp, holds: xp.where(holds != 0, 0.0, -math.inf), continuous=False),
    _test("is_whole", 1, lambda xp, a: xp.abs(a - xp.round(a)) <= 1e-8 * xp.maximum(1.0, 1e-6 * xp.abs(a))),
)

BY_NAME = {function.name: function for function in OPERATORS + INTERNAL}
