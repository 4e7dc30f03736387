"""JAGS's monitors. Each keeps something of the iterations `first`, `first + thin` and so on."""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np
from scipy.special import logsumexp

from jaxgibbs.clients.chains import Recorded
from jaxgibbs.clients.observed import ObservedNodes
from jaxgibbs.compiled.model import Compiled
from jaxgibbs.compiler.layout import Array
from jaxgibbs.compiler.monitors import partial_variables, variable_of
from jaxgibbs.errors import ModelError, closest

TYPES = ("trace", "mean", "variance")
_OF_OBSERVED_NODES = {"deviance": ("mean",), "pD": ("trace", "mean"), "popt": ("mean",), "WAIC": ("mean",)}


class Monitor:
    """`values` has the axes of `shape`, then the iterations of a trace, then the chains unless they are `pooled`."""

    shape: tuple[int, ...]  # a scalar has (1,), and a part of a variable drops its extents of 1
    needs: list[str]  # what the chains must record for it
    pooled = False

    def __init__(self, name: str, type: str, first: int, thin: int) -> None:
        self.name, self.type, self.first, self.thin, self.count = name, type, first, thin, 0

    @property
    def due(self) -> int:
        """The next iteration that it keeps."""
        return self.first + self.count * self.thin

    @property
    def iterations(self) -> range:
        return range(self.first, self.due, self.thin)

    @property
    def nodes(self) -> list[str]:
        """The names of the cells of `shape`, with the first subscript fastest."""
        raise NotImplementedError

    @property
    def values(self) -> np.ndarray:
        """NaN in the holes of an array."""
        raise NotImplementedError

    def record(self, draws: Recorded) -> None:
        raise NotImplementedError


class _OfVariable(Monitor):
    def __init__(self, name: str, type: str, first: int, thin: int, model: Compiled, chains: int) -> None:
        super().__init__(name, type, first, thin)
        self._array = array = model.joint.arrays.get(variable_of(name)) or Array(name, ())
        whole = tuple(np.arange(extent) for extent in array.extents)
        self._positions = partial_variables([name], {array.name: array}, {}).get(array.name, whole)
        lengths = tuple(map(len, self._positions))
        self.shape = lengths if name == array.name else tuple(n for n in lengths if n > 1) or (1,)
        self.needs, self._lead = [name], (chains, math.prod(lengths))

    @functools.cached_property
    def nodes(self) -> list[str]:
        if self._array.size == 1:
            return [self.name]
        axes = [[str(k) for k in (at + 1).tolist()] for at in reversed(self._positions)]
        return [f"{self._array.name}[{','.join(reversed(cell))}]" for cell in itertools.product(*axes)]


class Trace(_OfVariable):
    @functools.cached_property
    def _parts(self) -> list[np.ndarray]:
        return []

    def record(self, draws: Recorded) -> None:
        self._parts.append(np.ascontiguousarray(draws.part(self._array.name, self._positions)))
        self.count += self._parts[-1].shape[1]

    @property
    def values(self) -> np.ndarray:
        if len(self._parts) != 1:
            self._parts[:] = [np.concatenate([np.empty((self._lead[0], 0, self._lead[1])), *self._parts], axis=1)]
        return np.moveaxis(self._parts[0].reshape(self._lead[0], self.count, *self.shape), (0, 1), (-1, -2))


class _Moments:
    """Each chain's running mean and variance, of draws with the axes (chain, draw, cell). They are NaN if too few."""

    def __init__(self) -> None:
        self.count = 0
        self._mean: np.ndarray | float = 0.0
        self._squares: np.ndarray | float = 0.0  # about the mean

    def add(self, x: np.ndarray) -> None:
        before, added = self.count, x.shape[1]
        self.count += added
        with np.errstate(invalid="ignore"):
            shift = x.mean(axis=1, dtype=float) - self._mean
            self._squares += added * x.var(axis=1, dtype=float) + shift**2 * before * added / self.count
            self._mean += shift * added / self.count

    @property
    def mean(self) -> np.ndarray | float:
        return self._mean if self.count else np.nan

    @property
    def variance(self) -> np.ndarray | float:
        return self._squares / (self.count - 1) if self.count > 1 else np.nan


class Moment(_OfVariable):
    """Each chain's mean, or its variance with the divisor n - 1."""

    @functools.cached_property
    def _moments(self) -> _Moments:
        return _Moments()

    def record(self, draws: Recorded) -> None:
        self._moments.add(draws.part(self._array.name, self._positions))
        self.count = self._moments.count

    @property
    def values(self) -> np.ndarray:
        found = np.full(self._lead, self._moments.mean if self.type == "mean" else self._moments.variance)
        return np.moveaxis(found.reshape(-1, *self.shape), 0, -1)


class _OfObserved(Monitor):
    pooled = True

    def __init__(self, name: str, type: str, first: int, thin: int, observed: ObservedNodes) -> None:
        super().__init__(name, type, first, thin)
        self._observed, self.needs = observed, observed.variables
        self.shape = (len(self.nodes),)

    @property
    def nodes(self) -> list[str]:
        return self._observed.names


class NodeMeans(_OfObserved):
    """For each observed node, its mean deviance or one of Plummer's penalties.

    With J the divergence between the node's distributions in two chains, pD is the mean of J / 2. popt is the mean of
    J as if the node were left out, which is with weights of one over its two densities.
    """

    _mean: np.ndarray | float = 0.0
    _log_weight: np.ndarray | float = -math.inf  # of all that the mean holds

    def record(self, draws: Recorded) -> None:
        for densities, divergences in self._observed.blocks(draws):
            x = -2 * densities if divergences is None else divergences / (2 if self.name == "pD" else 1)
            logs = np.zeros((*x.shape[:2], 1))
            if self.name == "popt":
                logs = -densities[np.array(np.triu_indices(len(densities), 1))].sum(axis=0)
            total = np.logaddexp(self._log_weight, logsumexp(logs, axis=(0, 1)))
            with np.errstate(invalid="ignore"):
                self._mean = self._mean * np.exp(self._log_weight - total) + (np.exp(logs - total) * x).sum((0, 1))
            self._log_weight, self.count = total, self.count + x.shape[1]

    @property
    def values(self) -> np.ndarray:
        return np.full(self.shape, self._mean if self.count else np.nan)


class WaicPenalty(_OfObserved):
    """For each observed node, the variance of its log density within a chain, averaged over the chains."""

    @functools.cached_property
    def _moments(self) -> _Moments:
        return _Moments()

    def record(self, draws: Recorded) -> None:
        for densities, _ in self._observed.blocks(draws):
            self._moments.add(densities)
        self.count = self._moments.count

    @property
    def values(self) -> np.ndarray:
        return np.full(self.shape, np.atleast_2d(self._moments.variance).mean(axis=0))


class PenaltyTrace(_OfObserved):
    """pD at each iteration, summed over the observed nodes."""

    @functools.cached_property
    def _totals(self) -> list[float]:
        return []

    @property
    def nodes(self) -> list[str]:
        return [self.name]

    def record(self, draws: Recorded) -> None:
        for _, divergences in self._observed.blocks(draws):
            assert divergences is not None
            self._totals.extend(divergences.sum(axis=2).mean(axis=0) / 2)
        self.count = len(self._totals)

    @property
    def values(self) -> np.ndarray:
        return np.array([self._totals])


def make_monitor(name: str, type: str, first: int, thin: int, model: Compiled, chains: int) -> Monitor:
    """The model's own variables go before `deviance` and the penalties."""
    if type not in TYPES:
        raise ModelError(f"cannot monitor {name} with the type {type}", None, f"The types are {', '.join(TYPES)}.")
    arrays = model.joint.arrays
    if variable_of(name) in arrays or (name == "deviance" and type != "mean"):
        return (Trace if type == "trace" else Moment)(name, type, first, thin, model, chains)
    if name not in _OF_OBSERVED_NODES:
        near = closest(variable_of(name), [*arrays, *_OF_OBSERVED_NODES])
        problem = f"cannot monitor {name}, which is not a variable of the model"
        raise ModelError(problem, None, near and f"Did you mean {near}?")
    if type not in _OF_OBSERVED_NODES[name]:
        raise ModelError(f"cannot monitor {name} with the type {type}", None, "Use the type mean.")
    compares_chains = name in ("pD", "popt")
    if compares_chains and chains < 2:
        raise ModelError(f"cannot monitor {name}, which compares chains", None, "Run two or more chains.")
    observed = ObservedNodes(model, divergences=compares_chains)
    kind = PenaltyTrace if type == "trace" else WaicPenalty if name == "WAIC" else NodeMeans
    return kind(name, type, first, thin, observed)
