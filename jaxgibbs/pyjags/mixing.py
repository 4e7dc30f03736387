"""Each variable's worst effective sample size and R-hat. Constant and masked cells are not judged."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from jaxgibbs.pyjags.arviz import chains_first

RHAT_LIMIT, ESS_LIMIT = 1.01, 100  # by which pyjags judges convergence


def least_ess(
    samples: Mapping[str, np.ndarray], names: Iterable[str] | None = None, statistic: str = "ess_bulk"
) -> dict[str, float]:
    return _worst(samples, names, statistic, np.fmin)


def largest_rhat(samples: Mapping[str, np.ndarray], names: Iterable[str] | None = None) -> dict[str, float]:
    return _worst(samples, names, "r_hat", np.fmax)


def _worst(
    samples: Mapping[str, np.ndarray], names: Iterable[str] | None, statistic: str, worse: np.ufunc
) -> dict[str, float]:
    from jaxgibbs.results.statistics import statistics

    found = {}
    for name in samples if names is None else names:
        x = chains_first(name, samples[name])
        x = x.reshape(*x.shape[:2], -1).astype(float)
        if (varies := x.max(axis=(0, 1)) > x.min(axis=(0, 1))).any():
            (cells,) = statistics(x[:, :, varies], (statistic,))
            found[name] = float(worse.reduce(cells))
    return found
