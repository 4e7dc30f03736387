"""Samples as ArviZ's data, in the type that the installed ArviZ takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs import __version__
from jaxgibbs.pyjags.chain_utilities import filled

if TYPE_CHECKING:
    from jaxgibbs.results.fit import Fit

Arrays = Mapping[str, np.ndarray]
LogLikelihood = str | Sequence[str] | Mapping[str, str]  # the monitored names, or those by observed variable


def chains_first(name: str, x: np.ndarray) -> np.ndarray:
    """With the axes (chain, draw, *variable's), and none for a scalar."""
    if np.ndim(x) < 2:
        raise ValueError(f"{name} needs an iteration and a chain axis, but has the shape {np.shape(x)}")
    x = np.moveaxis(filled(x), (-1, -2), (0, 1))
    return x[:, :, 0] if x.shape[2:] == (1,) else x


def from_pyjags(
    posterior: Arrays | None = None,
    *,
    prior: Arrays | None = None,
    log_likelihood: LogLikelihood | None = None,
    observed_data: Arrays | None = None,
    constant_data: Arrays | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    save_warmup: bool | None = None,
    warmup_iterations: int = 0,
) -> Fit:
    """Cells count from 0. The first `warmup_iterations` draws are dropped, or with `save_warmup` set apart."""
    from arviz_base import from_dict

    from jaxgibbs.results.fit import from_tree

    if not isinstance(log_likelihood, Mapping):
        names = [log_likelihood] if isinstance(log_likelihood, str) else log_likelihood or ()
        log_likelihood = {name: name for name in names}
    draws = {name: chains_first(name, x) for name, x in (posterior or {}).items()}
    sampled = {
        "posterior": {name: x for name, x in draws.items() if name not in log_likelihood.values()},
        "log_likelihood": {observed: draws[name] for observed, name in log_likelihood.items()},
    }
    groups = {group: {name: x[:, warmup_iterations:] for name, x in own.items()} for group, own in sampled.items()}
    if save_warmup and warmup_iterations:
        groups |= {f"warmup_{g}": {name: x[:, :warmup_iterations] for name, x in sampled[g].items()} for g in sampled}
    groups["prior"] = {name: chains_first(name, x) for name, x in (prior or {}).items()}
    for group, given in (("observed_data", observed_data), ("constant_data", constant_data)):
        groups[group] = {name: filled(x) for name, x in (given or {}).items()}
    groups = {group: own for group, own in groups.items() if own}
    tree = from_dict(groups, sample_dims=["chain", "draw"], save_warmup=True, coords=coords, dims=dims)
    tree.attrs |= {"inference_library": "jaxgibbs", "inference_library_version": __version__}
    return from_tree(tree)


def summary(samples: Arrays, var_names: list[str] | None = None, **options: Any) -> Any:
    """`arviz.summary` of the samples."""
    import arviz

    return arviz.summary(from_pyjags(samples), var_names=var_names, **options)


def loo(posterior: Arrays, *, log_likelihood: LogLikelihood, **options: Any) -> Any:
    """`arviz.loo`, from pointwise log densities that the model defines and that were monitored."""
    import arviz

    return arviz.loo(from_pyjags(posterior, log_likelihood=log_likelihood), **options)


def compare(model_dict: Mapping[str, Arrays], *, log_likelihood: LogLikelihood, **options: Any) -> Any:
    """`arviz.compare` of several models' samples."""
    import arviz

    fits = {name: from_pyjags(samples, log_likelihood=log_likelihood) for name, samples in model_dict.items()}
    return arviz.compare(fits, **options)
