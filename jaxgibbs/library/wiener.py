"""The diffusion model of choices and response times, as in the `wiener` module for JAGS.

A Wiener process with drift v starts at a b, between boundaries at 0 and a. The value is the time at which it first
meets one, plus a non-decision time. It is positive for the upper boundary, and negative for the lower.

The series below are for one boundary, in standard units: the boundaries are 1 apart, the time is u = t / a^2, the start
is `near` from this boundary and `far` from the other, and `away` is the drift away from it. Given the boundary, the
time depends only on the size of the drift. Short times take the series of images, and long ones the Fourier series.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from jaxgibbs.library import shapes
from jaxgibbs.library.backend import Backend
from jaxgibbs.library.derived import derived_functions
from jaxgibbs.library.records import NONNEGATIVE, POSITIVE, Array, Condition, Distribution, Domain, Formula, Parameter
from jaxgibbs.library.tails import invert, with_tails
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.numerics.special import LOG_PI, LOG_ROOT_2PI, Tails, constant, floats, from_one_tail, log1mexp

_LONG = 0.5  # the time at which both series, with the terms below, are exact to rounding
_IMAGES = np.arange(-3, 4)  # image k lies at near + 2 k
_DECAY = math.pi**2 / 2  # Fourier term k falls at k^2 times this rate


def _image_sum(xp: Backend, u: Array, near: Array, far: Array) -> Array:
    """The sum of r exp(-(r^2 - near^2) / 2u) over the images r.

    They are taken in pairs c - d and -(c + d), where d is the distance to the closer boundary, lest they cancel.
    """
    is_close = near <= far
    d, first = xp.where(is_close, near, far), xp.where(is_close, 2.0, 1.0)
    one = -xp.expm1(-2 * d / u)
    two = one * (2 - one)
    lost, pairs = xp.where(is_close, two, one), 0.0  # 1 - exp(-2 c d / u)
    for k in range(3):
        c = first + 2 * k
        beyond = 2 * k + xp.where(is_close, 2 * far, 0.0)  # c - d - near
        pairs = pairs + xp.exp(-beyond * (beyond + 2 * near) / (2 * u)) * ((c + d) * lost - 2 * d)
        lost = lost + (1 - lost) * two
    return xp.where(is_close, near - pairs, pairs)


def _fourier_terms(xp: Backend, u: Array, cosine: Array) -> list[Array]:
    """k sin(k pi near) exp(-k^2 pi^2 u / 2) for k from 1 to 3, each divided by the first."""
    fall = xp.exp(-_DECAY * u)
    return [1.0, 4 * cosine * fall**3, 3 * (4 * cosine * cosine - 1) * fall**8]


def _sine_and_cosine(xp: Backend, near: Array, far: Array) -> tuple[Array, Array]:
    return xp.sin(math.pi * xp.where(near <= far, near, far)), xp.cos(math.pi * near)


def _log_passage(xp: Backend, u: Array, near: Array, far: Array, away: Array, sine: Array, cosine: Array) -> Array:
    """The log density of leaving by this boundary at time u."""
    is_short = u < _LONG
    short, long = xp.where(is_short, u, _LONG), xp.where(is_short, _LONG, u)
    images = _image_sum(xp, short, near, far) / (short * xp.sqrt(short))
    series = xp.where(is_short, images, sine * sum(_fourier_terms(xp, long, cosine)))
    early = -LOG_ROOT_2PI - xp.square(near + away * short) / (2 * short)
    late = LOG_PI - away * near - (away * away / 2 + _DECAY) * long
    return xp.log(series) + xp.where(is_short, early, late)


def _log_chance(xp: Backend, near: Array, far: Array, away: Array) -> Array:
    """Of leaving by this boundary at all: exp(-away near) sinh(away far) / sinh(away)."""
    is_slight = xp.abs(away) < 1e-4
    size = xp.where(is_slight, 1.0, xp.abs(away))
    exact = xp.log(xp.expm1(-2 * size * far) / xp.expm1(-2 * size)) - (size + away) * near
    return xp.where(is_slight, xp.log(far) - away * near + away * away * (far * far - 1) / 6, exact)


def _log_signed_total(xp: Backend, logs: list[Array], signs: list[Array]) -> Array:
    """log(sum(signs exp(logs))), over the last axes of all of them."""
    terms = xp.concatenate(logs, axis=-1)
    top = constant(xp, xp.max(terms, axis=-1, keepdims=True))
    total = xp.total(np.concatenate(signs).astype(terms.dtype) * xp.exp(terms - top))
    return top[..., 0] + xp.log(xp.where(total < 0, 0.0, total))


def _time_tails(xp: Backend, u: Array, near: Array, far: Array, speed: Array) -> Tails:
    """The tails of the time, given the boundary. Each image adds or takes away those of an inverse Gaussian law."""
    u, near, far, speed = floats(xp, u, near, far, speed)
    is_short = u < _LONG
    short, long = xp.where(is_short, u, _LONG), xp.where(is_short, _LONG, u)
    sine, cosine = _sine_and_cosine(xp, near, far)
    rates = [speed * speed / 2 + k * k * _DECAY for k in (1, 2, 3)]
    series = sum(term / rate for term, rate in zip(_fourier_terms(xp, long, cosine), rates, strict=True))
    late = xp.log(math.pi * sine * series) - rates[0] * long

    signs, t, m = np.where(_IMAGES < 0, -1, 1), xp.spread(short), xp.spread(speed)
    r = xp.abs(xp.spread(near) + 2 * _IMAGES.astype(u.dtype))
    lead, end = (m * t - r) / xp.sqrt(t), math.sqrt(_LONG)
    scores = xp.stack([lead, -lead, -(m * t + r) / xp.sqrt(t), r / end - m * end, -r / end - m * end])
    arrived, waiting, mirror, waiting_long, mirror_long = xp.log_ndtr(scores) + m * xp.stack([-r, -r, r, -r, r])
    before = _log_signed_total(xp, [arrived, mirror], [signs, signs])
    # What is left at a short time leaves either between it and _LONG, or later.
    parts = [waiting, mirror, waiting_long, mirror_long, xp.spread(late)]
    after = _log_signed_total(xp, parts, [signs, -signs, -signs, signs, np.ones(1)])

    whole = _log_chance(xp, near, far, -speed) - speed * near
    is_early = is_short & (before < after)
    return from_one_tail(xp, xp.where(is_early, before, xp.where(is_short, after, late)) - whole, is_early)


def _typical_time(near: Array, far: Array, speed: Array) -> Array:
    """The mean, exactly so with no drift and with a strong one."""
    return near * (1 + far) / (3 + speed * (1 + far))


def _time_density(xp: Backend, u: Array, near: Array, far: Array, speed: Array) -> Array:
    passage = _log_passage(xp, u, near, far, -speed, *_sine_and_cosine(xp, near, far))
    return passage - _log_chance(xp, near, far, -speed)


# The time given the boundary, which draws invert.
_TIME = with_tails(
    Distribution(
        "decision time",
        (Parameter("near"), Parameter("far"), Parameter("speed")),
        log_density=_time_density,
        draw=None,
        start=lambda xp, *parameters: (_typical_time(*parameters),) * 2,
        values=POSITIVE,
    ),
    _time_tails,
)


def _seen_from(xp: Backend, is_upper: Array, a: Array, b: Array, v: Array) -> tuple[Array, Array, Array]:
    """`near`, `far` and `away` for one of the boundaries."""
    return xp.where(is_upper, 1 - b, b), xp.where(is_upper, b, 1 - b), xp.where(is_upper, -v, v) * a


def _standard_time(xp: Backend, x: Array, a: Array, delay: Array) -> tuple[Array, Array]:
    """u, and whether it is above 0. If it is not, a harmless time stands in."""
    is_possible = xp.abs(x) > delay
    return xp.where(is_possible, (xp.abs(x) - delay) / (a * a), _LONG), is_possible


def _log_density(xp: Backend, x: Array, a: Array, delay: Array, b: Array, v: Array) -> Array:
    u, is_possible = _standard_time(xp, x, a, delay)
    sine, cosine = _sine_and_cosine(xp, b, 1 - b)  # once, where all rows share the bias
    passage = _log_passage(xp, u, *_seen_from(xp, x > 0, a, b, v), sine, xp.where(x > 0, -cosine, cosine))
    return xp.where(is_possible, passage - 2 * xp.log(a), -np.inf)


def _tails(xp: Backend, x: Array, a: Array, delay: Array, b: Array, v: Array) -> Tails:
    """Outward of x lie the later responses at its boundary. Inward lie the earlier ones, and all at the other."""
    u, is_possible = _standard_time(xp, x, a, delay)
    near, far, away = _seen_from(xp, x > 0, a, b, v)
    earlier, later = _time_tails(xp, u, near, far, xp.abs(away))
    here, other = _log_chance(xp, near, far, away), _log_chance(xp, far, near, -away)
    outward = here + xp.where(is_possible, later, 0.0)
    inward = xp.where(is_possible, xp.logaddexp(other, here + earlier), other)
    return from_one_tail(xp, xp.where(outward < inward, outward, inward), (outward < inward) != (x > 0))


def _response(xp: Backend, is_upper: Array, u: Array, a: Array, delay: Array) -> Array:
    """The decision time is never lost in rounding, which would make the value impossible."""
    info = np.finfo(u.dtype)
    return xp.where(is_upper, 1.0, -1.0) * (delay + xp.maximum(u * a * a, delay * float(info.eps) + float(info.tiny)))


def _draw(xp: Backend, noise: RandomStream, a: Array, delay: Array, b: Array, v: Array) -> Array:
    choice, level = xp.log(noise.uniform((2, *a.shape)))
    is_upper = choice < _log_chance(xp, 1 - b, b, -v * a)
    near, far, away = _seen_from(xp, is_upper, a, b, v)
    return _response(xp, is_upper, invert(xp, _TIME, level, log1mexp(xp, level), near, far, xp.abs(away)), a, delay)


def _start(xp: Backend, a: Array, delay: Array, b: Array, v: Array) -> tuple[Array, Array]:
    is_upper = _log_chance(xp, 1 - b, b, -v * a) > math.log(0.5)
    near, far, away = _seen_from(xp, is_upper, a, b, v)
    u = _typical_time(near, far, xp.abs(away))
    return shapes.around(xp, _response(xp, is_upper, u, a, delay), u * a * a)


def _in_units_of_noise(formula: Formula) -> Formula:
    """For a fifth parameter, the standard deviation of the process over a unit of time."""

    def scaled(*arguments: Array) -> Array:
        *lead, a, delay, b, v, deviation = arguments
        return formula(*lead, a / deviation, delay, b, v / deviation)

    return scaled


DELAY = 1  # the place of the non-decision time among the parameters
_PARAMETERS = (
    Parameter("boundary separation", POSITIVE),
    Parameter("non-decision time", NONNEGATIVE),
    Parameter("bias", Domain(0, 1, True, True)),
    Parameter("drift"),
)
# The values lie in two separate stretches. Their inner ends need no check, as the density falls smoothly to 0 there.
_SIGNED = Condition(lambda xp, x, *parameters: x != 0, "a response time, whose sign tells the boundary")

WIENER = with_tails(Distribution("dwiener", _PARAMETERS, _log_density, _draw, _start, value_condition=_SIGNED), _tails)
SCALED_WIENER = with_tails(
    Distribution(
        "dwieners",
        (*_PARAMETERS, Parameter("standard deviation", POSITIVE)),
        log_density=_in_units_of_noise(_log_density),
        draw=_in_units_of_noise(_draw),
        start=_in_units_of_noise(_start),
        value_condition=_SIGNED,
    ),
    _in_units_of_noise(_tails),
)

RECORDS = (WIENER, SCALED_WIENER)
FUNCTIONS = tuple(replace(f, name="dlogwiener") for f in derived_functions(WIENER) if f.name == "logdensity.wiener")
