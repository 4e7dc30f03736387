"""The diffusion model of response times by a long Fourier series alone: a reference like SciPy's laws."""

from types import SimpleNamespace

import numpy as np
from scipy import optimize

_K = np.arange(1, 301)


def _lower_boundary(t, a, b, v):
    """The density of leaving by it at a time t above 0, and the chance of doing so later."""
    rates = (v * v + (_K * np.pi / a) ** 2) / 2
    terms = np.pi / a**2 * _K * np.sin(_K * np.pi * b) * np.exp(-v * a * b - rates * t[..., None])
    return terms.sum(axis=-1), (terms / rates).sum(axis=-1)


def diffusion(a, delay, b, v):
    upper = b if v == 0 else np.expm1(-2 * v * a * b) / np.expm1(-2 * v * a)  # the gambler's ruin

    def parts(x):
        """The density, and the mass outward of x."""
        x = np.asarray(x, float)
        t = np.abs(x) - delay
        is_late = t > 1e-4 * a * a  # the series needs that, and no mass lies before it
        t = np.where(is_late, t, 1.0)
        density, later = np.where(x > 0, _lower_boundary(t, a, 1 - b, -v), _lower_boundary(t, a, b, v))
        return np.where(is_late, density, 0.0), np.where(is_late, later, np.where(x > 0, upper, 1 - upper))

    def cdf(x):
        return np.where(np.greater(x, 0), 1 - parts(x)[1], parts(x)[1])

    return SimpleNamespace(
        logpdf=lambda x: np.log(parts(x)[0]),
        cdf=cdf,
        sf=lambda x: np.where(np.greater(x, 0), parts(x)[1], 1 - parts(x)[1]),
        ppf=np.vectorize(lambda p: optimize.brentq(lambda x, p=p: cdf(x) - p, -99, 99, xtol=1e-13)),
        support=lambda: (-np.inf, np.inf),
    )
