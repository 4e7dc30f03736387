"""NIMBLE's priors for a variance and for a covariance matrix."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from jaxgibbs.library.multivariate import WISHART
from jaxgibbs.library.positive import log_start, representable
from jaxgibbs.library.records import POSITIVE, Array, Distribution, Parameter
from jaxgibbs.library.tails import with_tails
from jaxgibbs.numerics import variates
from jaxgibbs.numerics.special import gamma_tails

INVERSE_GAMMA = with_tails(
    Distribution(
        "dinvgamma",
        (Parameter("shape", POSITIVE), Parameter("scale", POSITIVE)),
        log_density=lambda xp, x, a, s: a * xp.log(s) - xp.lgamma(a) - (a + 1.0) * xp.log(x) - s / x,
        draw=lambda xp, noise, a, s: representable(xp, s / variates.gamma(noise, a)),
        start=lambda xp, a, s: log_start(xp, xp.log(s / a), 1 / xp.sqrt(a)),
        values=POSITIVE,
        symbolic=True,
    ),
    lambda xp, x, a, s: gamma_tails(xp, a, xp.log(s) - xp.log(x))[::-1],
)


def _inverse_wishart_density(xp: Any, x: Array, s: Array, k: Array) -> Array:
    """That of the inverse, times the Jacobian of inversion."""
    return WISHART.log_density(xp, xp.inverse(x), s, k) - (xp.length(s) + 1.0) * xp.logdet(x)


def _inverse_wishart_start(xp: Any, s: Array, k: Array) -> tuple[Array, Array]:
    k = xp.asarray(k)[..., None, None]
    sds = xp.sqrt(xp.diagonal(s, axis1=-2, axis2=-1))
    return s / k, sds[..., :, None] * sds[..., None, :] / k**1.5


INVERSE_WISHART = replace(
    WISHART,
    name="dinvwish",
    parameters=(Parameter("scale matrix", rank=2), WISHART.parameters[1]),
    log_density=_inverse_wishart_density,
    draw=lambda xp, noise, s, k: xp.inverse(variates.wishart(noise, s, k)),
    start=_inverse_wishart_start,
    symbolic=False,
)

RECORDS = (INVERSE_GAMMA, INVERSE_WISHART)
