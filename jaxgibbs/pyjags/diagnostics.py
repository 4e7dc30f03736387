"""Comparisons of whole distributions, for the results of `from_pyjags`. They need `pip install divergence`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs.pyjags.mixing import RHAT_LIMIT, largest_rhat, least_ess

if TYPE_CHECKING:
    from jaxgibbs.results.fit import Fit

_FORWARDED = (
    "bayesian_surprise",
    "information_gain",
    "model_divergence",
    "prior_sensitivity",
    "uncertainty_decomposition",
)


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in _FORWARDED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import divergence

    return getattr(divergence, name)


def chain_two_sample_test(idata: Fit, **options: Any) -> dict[str, Any]:
    """Permutation tests between each pair of chains, by default on the energy distance."""
    import divergence

    return divergence.chain_two_sample_test(idata, **{"method": "energy", "low_memory": True} | options)


def convergence_report(
    idata: Fit, *, var_names: list[str] | None = None, chain_method: str = "energy"
) -> dict[str, Any]:
    """Each variable's worst R-hat and effective sample sizes, and the distances between its chains."""
    import divergence

    posterior = idata["posterior"]
    names = posterior.data_vars if var_names is None else var_names
    samples = {str(name): np.moveaxis(posterior[name].values, (0, 1), (-1, -2)) for name in names}
    rhat = largest_rhat(samples)
    distances = divergence.chain_divergence(idata, var_names=var_names, method=chain_method)
    worst = float(np.max([*rhat.values()] or np.nan))
    return {
        "rhat": rhat,
        "ess_bulk": least_ess(samples),
        "ess_tail": least_ess(samples, statistic="ess_tail"),
        "chain_divergence": distances,
        "max_rhat": worst,
        "max_chain_divergence": float(max((np.max(x) for x in distances.values()), default=0)),
        "converged": worst < RHAT_LIMIT,
    }
