"""Cutting and joining samples. Iterations and chains are the last two axes, whatever a variable's shape."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

Samples = dict[str, np.ndarray]


def masked(x: np.ndarray) -> np.ndarray:
    """pyjags marks NA with a mask, and gives a plain array where there is none."""
    holes = np.isnan(x)
    return np.ma.masked_array(x, holes) if holes.any() else x


def filled(x: np.ndarray) -> np.ndarray:
    """With NaN in place of a mask."""
    return np.ma.filled(x.astype(float), np.nan) if np.ma.is_masked(x) else np.asarray(x)


def get_chain_length(samples: Mapping[str, np.ndarray]) -> int:
    return _extent(samples.values(), -2, "iterations")


def discard_burn_in_samples(samples: Mapping[str, np.ndarray], burn_in: int) -> Samples:
    return {name: x[..., burn_in:, :] for name, x in samples.items()}


def extract_final_iteration_from_samples_for_initialization(
    samples: Mapping[str, np.ndarray], variable_names: Iterable[str]
) -> list[Samples]:
    """Each chain's last draw, as a model's `init`."""
    last = {name: samples[name][..., -1, :] for name in variable_names}
    chains = range(_extent(last.values(), -1, "chains"))
    return [{name: x[0, k, ...] if x.shape[:-1] == (1,) else x[..., k] for name, x in last.items()} for k in chains]


def merge_consecutive_chains(sequence_of_samples: Sequence[Mapping[str, np.ndarray]]) -> Samples:
    """Runs of the same chains, one after the other."""
    return _joined(sequence_of_samples, -2)


def merge_parallel_chains(sequence_of_samples: Sequence[Mapping[str, np.ndarray]]) -> Samples:
    """Runs of one length, as further chains."""
    return _joined(sequence_of_samples, -1)


def _extent(arrays: Iterable[np.ndarray], axis: int, counted: str) -> int:
    found = sorted({x.shape[axis] for x in arrays})
    if len(found) != 1:
        raise ValueError(f"the variables must have one number of {counted}, but have {found}")
    return found[0]


def _joined(runs: Sequence[Mapping[str, np.ndarray]], axis: int) -> Samples:
    if not runs:
        raise ValueError("there are no samples to merge")
    if odd := {name for run in runs for name in run.keys() ^ runs[0].keys()}:
        raise ValueError(f"only some of the samples hold {', '.join(sorted(odd))}")
    merged = {}
    for name in runs[0]:
        parts = [run[name] for run in runs]
        if len({tuple(np.delete(x.shape, axis)) for x in parts}) > 1:
            raise ValueError(f"the samples of {name} have shapes that do not fit: {[x.shape for x in parts]}")
        merged[name] = (np.ma if any(map(np.ma.is_masked, parts)) else np).concatenate(parts, axis)
    return merged
