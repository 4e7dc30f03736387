"""What the engine needs from a sampler. It knows nothing else about the model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from jaxgibbs.errors import ModelError
from jaxgibbs.kernels.noise import Noise

State = dict[str, Any]  # a pytree of arrays; "fault" is an integer that stays nonzero once a value has turned invalid
Data = Mapping[str, Any]


class Sampler(Protocol):
    """A Markov chain on one or more data sets. The traced methods see one chain of one data set."""

    datasets: int
    work: int  # rough count of array elements that one sweep of one chain touches
    shared: Mapping[str, np.ndarray]  # float64 values and int32 tables of all data sets
    batched: Mapping[str, np.ndarray]  # those with a leading data-set axis; `data` below is the union of the two
    shapes: Mapping[str, tuple[int, ...]]  # of the results of `report`
    fingerprint: str  # changes with the model, data, initial values, plan or monitors

    def start(self, datasets: np.ndarray, chains: int, seed: int) -> tuple[State, dict[int, ModelError]]:
        """NumPy states with leading (data set, chain) axes, and why any data set has no start."""

    def sweep(self, state: State, data: Data, noise: Noise, number: Any, warmup: Any) -> State:
        """Traced. `number` counts sweeps from 0; it and `warmup` are int32 scalars that all chains share."""

    def windows(self, warmup: int) -> tuple[int, ...]:
        """The increasing numbers of completed sweeps, at most `warmup`, at which to call `retune`."""

    def retune(self, xp: Any, state: State, number: Any, warmup: int) -> State:
        """Pools adaptation over each data set's chains, on the host: `xp` is NumPy and the axes are as in `start`."""

    def report(self, state: State, data: Data, noise: Noise) -> dict[str, Any]:
        """Traced. One kept draw, named "group/variable". The result "fault" is nonzero if one of them is invalid."""

    def diagnose(self, state: State, dataset: int) -> ModelError:
        """Explains the fault in one chain's NumPy state."""

    def diagnose_report(self, state: State, data: Data, noise: Noise, dataset: int) -> ModelError:
        """Explains the fault of the call of `report` that had these arguments."""
