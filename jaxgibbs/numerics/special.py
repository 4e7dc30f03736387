"""Special functions in logarithms, for a NumPy or JAX backend `xp`.

"Tails" are the pair (log P(X <= x), log P(X > x)). The smaller is computed and the larger follows from it, so neither
underflows or cancels. Under JAX all of them have gradients in every argument.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

Tails = tuple[Any, Any]

LOG_2 = math.log(2)
LOG_PI = math.log(math.pi)
LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
_MOST_TERMS = 200_000  # near its mean, the gamma series needs about 9 sqrt(shape)
_LONGEST_SUPPORT = 10_000_000


def floats(xp: Any, *values: Any) -> list[Any]:
    """The values as arrays of one shape and one floating type."""
    dtype = xp.result_type(*values, 1.0)
    return list(xp.broadcast_arrays(*(xp.asarray(value, dtype) for value in values)))


def constant(xp: Any, value: Any) -> Any:
    """The value, hidden from differentiation."""
    return lax.stop_gradient(value) if xp.is_jax else value


def clamp(xp: Any, x: Any, lower: Any, upper: Any = np.inf) -> Any:
    """`clip` that keeps NaN. In JAX 0.10, a maximum that XLA fuses with a large reduction drops it."""
    return xp.where(x < lower, lower, xp.where(x > upper, upper, x))


def iterate(xp: Any, limit: int, unfinished: Callable[[Any], Any], body: Callable[[Any, Any], Any], state: Any) -> Any:
    """`state = body(i, state)` for i = 1, 2, ... `limit`, while any element is unfinished."""
    if xp.is_jax:
        return lax.while_loop(
            lambda carry: (carry[0] <= limit) & xp.any(unfinished(carry[1])),
            lambda carry: (carry[0] + 1, body(*carry)),
            (1.0, state),
        )[1]
    for i in range(1, limit + 1):
        if not xp.any(unfinished(state)):
            break
        state = body(float(i), state)
    return state


def _with_forward_slopes(plain: Callable[..., Any]) -> Callable[..., Any]:
    """An elementwise function whose slopes, of every order, are found in forward mode."""
    function = jax.custom_jvp(lambda *values: plain(*values))

    def rule(values: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def with_slopes(*values: Any) -> Any:
            def along(direction: Any) -> Any:
                steps = tuple(jnp.full_like(value, direction == i) for i, value in enumerate(values))
                return jax.jvp(plain, values, steps)

            return jax.vmap(along, out_axes=(None, 0))(np.array(moving))

        result, slopes = _with_forward_slopes(with_slopes)(*values)
        return result, jax.tree.map(lambda s: sum(s[j] * tangents[i] for j, i in enumerate(moving)), slopes)

    function.defjvp(rule, symbolic_zeros=True)
    return function


def forward_mode(formula: Callable[..., Any]) -> Callable[..., Any]:
    """Gives an elementwise `formula(xp, *values)` reverse-mode gradients, though it loops until it converges."""

    @functools.cache
    def traced(xp: Any) -> Callable[..., Any]:
        return _with_forward_slopes(jax.jit(functools.partial(formula, xp)))

    def apply(xp: Any, *values: Any) -> Any:
        arrays = floats(xp, *values)
        return traced(xp)(*arrays) if xp.is_jax else formula(xp, *arrays)

    return functools.wraps(formula)(apply)


def log1mexp(xp: Any, x: Any) -> Any:
    """log(1 - exp(x)), and -inf from 0 up."""
    far = x < -LOG_2
    return xp.where(far, xp.log1p(-xp.exp(xp.where(far, x, -1.0))), xp.log(-xp.expm1(xp.where(x > 0, 0.0, x))))


def log_beta(xp: Any, a: Any, b: Any) -> Any:
    return xp.lgamma(a) + xp.lgamma(b) - xp.lgamma(a + b)


def log_total(xp: Any, terms: Any) -> Any:
    """log(sum(exp(terms))) on the last axis, with a gradient of 0 if every term is -inf."""
    top = constant(xp, xp.max(terms, axis=-1))
    top = xp.where(xp.isfinite(top), top, 0.0)
    return top + xp.log(xp.total(xp.exp(terms - top[..., None])))


def from_one_tail(xp: Any, tail: Any, is_lower: Any) -> Tails:
    other = log1mexp(xp, tail)
    return xp.where(is_lower, tail, other), xp.where(is_lower, other, tail)


def log_between(xp: Any, lower: Tails, upper: Tails) -> Any:
    """The log mass between two points: F(u) - F(l) or S(l) - S(u), whichever has the smaller terms."""
    right = lower[1] < upper[0]
    large, small = xp.where(right, lower[1], upper[0]), xp.where(right, upper[1], lower[0])
    return large + log1mexp(xp, small - xp.where(large == -np.inf, 0.0, large))


def normal_tails(xp: Any, z: Any) -> Tails:
    options = {"series_order": 6} if xp.is_jax else {}
    return from_one_tail(xp, xp.special.log_ndtr(xp.where(z < 0, z, -z), **options), z < 0)


def logistic_tails(xp: Any, z: Any) -> Tails:
    return -xp.softplus(-z), -xp.softplus(z)


def normal_inverse(xp: Any, log_p: Any, log_q: Any) -> Any:
    """The standard normal value with these tails."""
    left = log_p < log_q
    tail = xp.where(left, log_p, log_q)
    edge = 0.85 * math.log(np.finfo(tail.dtype).tiny)
    far = tail < edge
    # Where exp(tail) underflows, iterate z^2 = -2 tail - log(2 pi z^2) + 2 log(1 - 1/z^2 + 3/z^4 - 15/z^6).
    square = first = -2 * xp.where(far & (tail > -np.inf), tail, edge) - 2 * LOG_ROOT_2PI
    for _ in range(4):
        r = 1 / square
        square = first + xp.log(r * xp.square(1 - r * (1 - 3 * r * (1 - 5 * r))))
    z = xp.where(far, -xp.sqrt(square), xp.special.ndtri(xp.exp(xp.where(far, -1.0, tail))))
    z = xp.where(tail == -np.inf, -np.inf, z)
    return xp.where(left, z, -z)


def _series(xp: Any, first: Any, advance: Callable[[Any, Any], tuple[Any, Any, Any]]) -> Any:
    """Sums terms from `first`, given `advance(n, memory) -> (memory, ratio, gap)`; NaN if they do not converge.

    Term n is `ratio * gap` times the one before. A gap of 0 ends the series but not its derivative, so convergence is
    judged with gaps of at least 1. A continued fraction 1/(b0 + a1/(b1 + ...)) is such a series, with memory
    d[n] = 1/(b[n] + a[n] d[n-1]) and term ratios -a[n] d[n] d[n-1] (Steed's method).
    """
    eps = float(np.finfo(first.dtype).eps)

    def unfinished(state: Any) -> Any:
        return state[3] > eps * xp.abs(state[0])

    def body(n: Any, state: Any) -> Any:
        total, term, memory, envelope = state
        memory, ratio, gap = advance(n, memory)
        term = term * ratio * gap
        new = total + term, term, memory, envelope * xp.abs(ratio) * xp.maximum(xp.abs(gap), 1.0)
        going = unfinished(state)
        return tuple(xp.where(going, a, b) for a, b in zip(new, state, strict=True))

    state = iterate(xp, _MOST_TERMS, unfinished, body, (first, first, first, xp.abs(first)))
    return xp.where(unfinished(state), np.nan, state[0])


@forward_mode
def gamma_tails(xp: Any, a: Any, log_x: Any) -> Tails:
    """Of the unit-rate gamma distribution: a power series below a + 1, and Legendre's continued fraction above."""
    zero, huge = log_x == -np.inf, log_x > 0.9 * math.log(np.finfo(a.dtype).max)
    log_x = xp.where(zero | huge, 0.0, log_x)
    x = xp.exp(log_x)
    left = x < a + 1
    excess = xp.where(left, 2.0, x + 1 - a)

    def advance(n: Any, d: Any) -> tuple[Any, Any, Any]:
        gap = xp.where(left, 1.0, n - a)
        new = 1 / (excess + 2 * n - xp.where(left, 0.0, n * gap * d))
        return new, xp.where(left, x / (a + n), n * d * new), gap

    tail = a * log_x - x - xp.lgamma(a) + xp.log(_series(xp, 1 / xp.where(left, a, excess), advance))
    return from_one_tail(xp, xp.where(zero | huge, -np.inf, tail), (left | zero) & ~huge)


@forward_mode
def beta_tails(xp: Any, a: Any, b: Any, logit: Any) -> Tails:
    """Of the beta distribution at log(x / (1 - x)), by the continued fraction of DiDonato and Morris (1992)."""
    left = logit < xp.log((a + 1) / (b + 1))
    edge = xp.isinf(logit)
    a, b, logit = xp.where(left, a, b), xp.where(left, b, a), xp.where(left, logit, -logit)
    log_x, log_y = logistic_tails(xp, xp.where(edge, -xp.log(b + 1) - 1, logit))
    x, y = xp.exp(log_x), xp.exp(log_y)
    shift = a * y - b * x + 1

    def advance(n: Any, d: Any) -> tuple[Any, Any, Any]:
        share = x / (a + (2 * n - 1))
        above = (a + (n - 1)) * share * (a + b + (n - 1)) * share * n
        below = n + n * (b - n) * share + (a + n) / (a + 2 * n + 1) * (shift + n * (1 + y))
        new = 1 / (below + above * (b - n) * d)
        return new, -above * d * new, b - n

    tail = a * log_x + b * log_y - log_beta(xp, a, b) + xp.log(_series(xp, (a + 1) / (a * shift), advance))
    return from_one_tail(xp, xp.where(edge, -np.inf, tail), left)


def summed_weights(xp: Any, x: Any, first: Any, last: Any, log_ratio: Callable[[Any], Any]) -> tuple[Any, Any, Any]:
    """log P(X = x) and the tails, on the whole numbers `first` to `last`, from `log_ratio(j)` = log(p[j] / p[j-1])."""
    nothing = xp.full_like(x, -0.25 * float(np.finfo(x.dtype).max))  # finite, for the derivative of logaddexp

    def body(_: Any, state: Any) -> Any:
        j, weight, at, low, high = state
        going, j = j < last, j + 1
        weight = xp.where(going, weight + log_ratio(j), weight)
        low = xp.where(going & (j <= x), xp.logaddexp(low, weight), low)
        high = xp.where(going & (j > x), xp.logaddexp(high, weight), high)
        return j, weight, xp.where(j == x, weight, at), low, high

    zero = xp.zeros_like(x)
    last = xp.where(last - first <= _LONGEST_SUPPORT, last, np.nan)
    _, _, at, low, high = iterate(xp, _LONGEST_SUPPORT, lambda s: s[0] < last, body, (first, zero, zero, zero, nothing))
    total = xp.where(xp.isnan(last), np.nan, xp.logaddexp(low, high))
    return at - total, low - total, high - total
