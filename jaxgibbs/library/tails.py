"""Distribution functions and quantiles, from one formula for both tails."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgibbs.library.records import Array, Distribution, Formula
from jaxgibbs.numerics.special import Tails, constant, floats, iterate, log1mexp

_MOST_STEPS = 300


@dataclass(frozen=True, eq=False)
class _Tail:
    """`log_cdf` (side 0) or `log_survival` (side 1) at any x, from a formula that holds inside the support."""

    distribution: Distribution
    formula: Formula
    side: int

    def both(self, xp: Any, x: Array, *parameters: Array) -> Tails:
        x, *rest = floats(xp, x, *parameters)
        lower, upper = ends(xp, self.distribution, *rest)
        if self.distribution.values.whole:
            x = xp.floor(x + 1e-7)
        below, above = x < lower if self.distribution.values.whole else x <= lower, x >= upper
        # Outside, the formula runs at a harmless point, so that it puts no NaN into gradients.
        harmless = self.distribution.start(xp, *rest)[0]
        if self.distribution.values.whole:  # at the centre of a law of large counts, its series is longest
            harmless = xp.where(xp.isfinite(lower), xp.minimum(harmless, lower + 1), harmless)
        inside = xp.where(below | above, constant(xp, harmless), x)
        log_p, log_q = self.formula(xp, inside, *rest)
        return (
            xp.where(below, -np.inf, xp.where(above, 0.0, log_p)),
            xp.where(below, 0.0, xp.where(above, -np.inf, log_q)),
        )

    def __call__(self, xp: Any, x: Array, *parameters: Array) -> Array:
        return self.both(xp, x, *parameters)[self.side]


@dataclass(frozen=True, eq=False)
class _Quantile:
    distribution: Distribution
    inverse: Formula | None

    def __call__(self, xp: Any, p: Array, *parameters: Array) -> Array:
        p, *rest = floats(xp, p, *parameters)
        inner = xp.where((p > 0) & (p < 1), p, 0.5)
        log_p, log_q = xp.log(inner), xp.log1p(-inner)
        if self.inverse is not None:
            x = self.inverse(xp, log_p, log_q, *rest)
        else:
            x = _search(xp, self.distribution, log_p - log_q, *rest)
            if xp.is_jax and not self.distribution.values.whole:
                # F(x) = p gives dx = (dp - dF) / f: a Newton step of length 0 carries that derivative.
                odds, log_slope = _log_odds(xp, self.distribution, x, *rest)
                step = (log_p - log_q - odds) * constant(xp, xp.exp(-log_slope))
                x = x + xp.where(xp.isfinite(step), step - constant(xp, step), 0.0)
        lower, upper = ends(xp, self.distribution, *rest)
        return xp.where(p == 0, lower, xp.where(p == 1, upper, xp.where((p > 0) & (p < 1), x, np.nan)))


def with_tails(distribution: Distribution, tails: Formula, inverse: Formula | None = None) -> Distribution:
    """The record, whose parameters must be scalars, with `log_cdf`, `log_survival` and `quantile` filled in.

    `tails(xp, x, *parameters)` gives (log P(X <= x), log P(X > x)) inside the support. `inverse(xp, log_p, log_q,
    *parameters)` undoes it; without one, quantiles are found numerically.
    """
    record = replace(distribution, log_cdf=_Tail(distribution, tails, 0), log_survival=_Tail(distribution, tails, 1))
    return replace(record, quantile=_Quantile(record, inverse))


def ends(xp: Any, distribution: Distribution, *parameters: Array) -> tuple[Array, Array]:
    """The ends of the support, which may be infinite."""
    lower, upper = distribution.bounds(xp, *parameters) if distribution.bounds else (None, None)
    return distribution.values.lower if lower is None else lower, distribution.values.upper if upper is None else upper


def both_tails(xp: Any, distribution: Distribution, x: Array, *parameters: Array) -> Tails:
    """(log P(X <= x), log P(X > x)) for any record that has a `log_cdf`."""
    log_cdf, log_survival = distribution.log_cdf, distribution.log_survival
    if log_cdf is None:
        raise ValueError(f"{distribution.name} has no distribution function")
    if isinstance(log_cdf, _Tail):
        return log_cdf.both(xp, x, *parameters)
    infinite = xp.isinf(x)
    finite = xp.where(infinite, constant(xp, distribution.start(xp, *parameters)[0]), x)
    log_p = log_cdf(xp, finite, *parameters)
    log_q = log_survival(xp, finite, *parameters) if log_survival else log1mexp(xp, log_p)
    return (
        xp.where(infinite, xp.where(x > 0, 0.0, -np.inf), log_p),
        xp.where(infinite, xp.where(x > 0, -np.inf, 0.0), log_q),
    )


def invert(xp: Any, distribution: Distribution, log_p: Array, log_q: Array, *parameters: Array) -> Array:
    """The smallest x with P(X <= x) >= p, given the logs of p and of 1 - p."""
    quantile = distribution.quantile
    if isinstance(quantile, _Quantile) and quantile.inverse is not None:
        return quantile.inverse(xp, log_p, log_q, *parameters)
    return _search(xp, distribution, log_p - log_q, *parameters)


def _log_odds(xp: Any, distribution: Distribution, x: Array, *parameters: Array) -> tuple[Array, Array]:
    """log(F / (1 - F)), which resolves both tails, and the log of its slope."""
    log_p, log_q = both_tails(xp, distribution, x, *parameters)
    return log_p - log_q, distribution.log_density(xp, x, *parameters) - log_p - log_q


def _search(xp: Any, distribution: Distribution, target: Array, *parameters: Array) -> Array:
    """The point whose log odds reach the target."""
    target, parameters = constant(xp, (target, parameters))
    arrays = floats(xp, target, *ends(xp, distribution, *parameters), *distribution.start(xp, *parameters))
    method = _bisect_whole if distribution.values.whole else _newton
    return method(xp, lambda x: _log_odds(xp, distribution, x, *parameters), *arrays)


def _bisect_whole(
    xp: Any, log_odds: Formula, target: Array, lower: Array, upper: Array, centre: Array, spread: Array
) -> Array:
    """Keeps F(low) < p <= F(high), stepping out from the centre while an end is infinite."""
    target = target - 64 * float(np.finfo(target.dtype).eps) * (1 + xp.abs(target))  # so that q(F(k)) = k

    def middle(low: Array, high: Array) -> Array:
        up = xp.maximum(low, centre) + xp.ceil(spread) + 1 + xp.maximum(low - centre, 0.0)
        down = xp.minimum(high, centre) - xp.ceil(spread) - 1 - xp.maximum(centre - high, 0.0)
        return xp.floor(xp.where(high == np.inf, up, xp.where(low == -np.inf, down, low + (high - low) / 2)))

    def unfinished(state: Tails) -> Array:
        return (state[0] < middle(*state)) & (middle(*state) < state[1])

    def body(_: Array, state: Tails) -> Tails:
        x, going = middle(*state), unfinished(state)
        miss = log_odds(x)[0] - target
        high = xp.where(miss < 0, state[1], xp.where(miss >= 0, x, np.nan))
        return xp.where(going & (miss < 0), x, state[0]), xp.where(going, high, state[1])

    return iterate(xp, _MOST_STEPS, unfinished, body, (lower - 1, upper))[1]


def _newton(
    xp: Any, log_odds: Formula, target: Array, lower: Array, upper: Array, centre: Array, spread: Array
) -> Array:
    """Newton's method on an unbounded scale u, with a bisection whenever it leaves its bracket or stalls."""
    info = np.finfo(target.dtype)
    eps, reach = float(info.eps), -math.log(info.tiny) - 1
    floor, ceiling = xp.isfinite(lower), xp.isfinite(upper)

    def place(u: Array) -> tuple[Array, Array]:
        """x and dx/du."""
        grown, shrunk = xp.exp(u), xp.exp(-u)
        part = (upper - lower) / (1 + shrunk)
        cases = [floor & ceiling, floor, ceiling]
        x = xp.select(cases, [lower + part, lower + grown, upper - shrunk], centre + spread * xp.sinh(u))
        return x, xp.select(cases, [part / (1 + grown), grown, shrunk], spread * xp.cosh(u))

    def body(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        going, u, low, high, last, before = state
        x, stretch = place(u)
        odds, log_slope = log_odds(x)
        miss = odds - target
        low, high = xp.where(miss < 0, u, low), xp.where(miss < 0, high, u)
        step = -miss * xp.exp(-log_slope - xp.log(stretch))
        close = xp.abs(miss) <= 0.1 * math.sqrt(eps)  # one more step then reaches full precision
        trusted = (low <= u + step) & (u + step <= high) & (close | (xp.abs(step) < before / 2)) & (step != 0)
        new = xp.where(trusted, u + step, xp.where(close, u, xp.clip((low + high) / 2, u - 2 * last, u + 2 * last)))
        new = xp.where(xp.isnan(miss), np.nan, new)
        still = going & ~close & (high - low > 2 * eps * (1 + xp.abs(u))) & ~xp.isnan(miss)
        return still, xp.where(going, new, u), low, high, xp.abs(new - u), last

    u = xp.where(floor, xp.log(centre - lower), 0.0) - xp.where(ceiling, xp.log(upper - centre), 0.0)
    wide = xp.full_like(u, reach)
    first = (xp.ones(u.shape, bool), xp.clip(u, -reach, reach), -wide, wide, wide, wide)
    return place(iterate(xp, _MOST_STEPS, lambda state: state[0], body, first)[1])[0]
