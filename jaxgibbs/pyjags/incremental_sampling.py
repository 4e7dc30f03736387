"""Sampling until a criterion holds. A criterion takes the samples so far, and whether to print its figures."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxgibbs.errors import ConvergenceWarning, warn
from jaxgibbs.pyjags.chain_utilities import Samples
from jaxgibbs.pyjags.mixing import largest_rhat, least_ess
from jaxgibbs.pyjags.model import Model


@dataclass
class EffectiveSampleSizeCriterion:
    minimum_ess: float
    variable_names: Sequence[str] | None = None

    def __call__(self, samples: Samples, verbose: bool = False) -> bool:
        ess = np.min([*least_ess(samples, self.variable_names).values()] or math.nan)
        if verbose:
            print(f"minimum ess = {ess}")
        return bool(ess >= self.minimum_ess)


@dataclass
class RHatDeviationCriterion:
    maximum_rhat_deviation: float
    variable_names: Sequence[str] | None = None

    def __call__(self, samples: Samples, verbose: bool = False) -> bool:
        deviation = np.max([abs(rhat - 1) for rhat in largest_rhat(samples, self.variable_names).values()] or math.nan)
        if verbose:
            print(f"maximum rhat deviation = {deviation}")
        return bool(deviation <= self.maximum_rhat_deviation)


@dataclass
class EffectiveSampleSizeAndRHatCriterion:
    minimum_ess: float
    maximum_rhat_deviation: float
    variable_names: Sequence[str] | None = None

    def __call__(self, samples: Samples, verbose: bool = False) -> bool:
        is_long = EffectiveSampleSizeCriterion(self.minimum_ess, self.variable_names)(samples, verbose)
        return RHatDeviationCriterion(self.maximum_rhat_deviation, self.variable_names)(samples, verbose) and is_long


def sample_until(
    model: Model,
    criterion: Callable[[Samples, bool], bool],
    previous_samples: Samples | None = None,
    chunk_size: int = 5000,
    max_iterations: int = 250_000,
    vars: Sequence[str] | None = None,
    thin: int = 1,
    monitor_type: str = "trace",
    verbose: bool = False,
    iteration_function: Callable[[Samples, bool, int], None] | None = None,
) -> Samples:
    """After each chunk, `iteration_function` gets the samples, the criterion's verdict and the iterations so far."""
    if not 0 < chunk_size <= max_iterations:
        raise ValueError(f"chunk_size is {chunk_size}, but must be from 1 to max_iterations ({max_iterations})")
    samples, done = previous_samples or {}, 0
    is_met = bool(samples) and criterion(samples, verbose)
    while not is_met and done < max_iterations:
        count = min(chunk_size, max_iterations - done)
        samples, done = model.sample_more(count, samples, vars, thin, monitor_type), done + count
        is_met = criterion(samples, verbose)
        if iteration_function:
            iteration_function(samples, is_met, done)
    if not is_met:
        warn(f"The criterion is not met after {done:,} iterations, which is max_iterations.", ConvergenceWarning)
    return samples
