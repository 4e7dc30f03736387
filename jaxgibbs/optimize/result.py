"""The result of an optimisation, for one data set or for a batch."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs.compiled.draws import ESTIMATE, checked_seed
from jaxgibbs.engine.settings import whole_number
from jaxgibbs.errors import ModelError
from jaxgibbs.optimize.approximation import Approximation
from jaxgibbs.results.fit import Fit, make_fit

if TYPE_CHECKING:
    import pandas as pd

CONVERGED = ("converged", "singular")
DATASETS = ("", -1)  # where an estimate's labels have those of its data sets
_TITLES = {"map": "Posterior mode", "mle": "Maximum likelihood", "marginal": "Marginal maximum likelihood"}
_SHOWN = 40  # rows that printing shows


@dataclass(frozen=True, eq=False)
class Optimum:
    """A local optimum other than the reported one. The fields are as in `Estimate`."""

    log_density: float
    status: str
    values: dict[str, np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """An optimum, or the point at which the search for one ended. In a batch, each field has a leading data-set axis.

    `status` is "converged", "singular", "boundary", "unbounded", "unidentified", "stalled" or "invalid", and `message`
    explains it. `standard_errors` are NaN where the Hessian gives none. `dropped` names the variables whose priors a
    maximum of the likelihood leaves out, in any data set. `other_optima` is a tuple of the optima at which other starts
    ended, the highest first. `latent` names the variables that are summed or integrated out, and `method` says how:
    "exact", "quadrature" or "laplace". `parameters` counts the numbers that were estimated.
    """

    kind: str
    values: dict[str, np.ndarray]
    standard_errors: dict[str, np.ndarray]
    log_density: Any
    converged: Any
    status: Any
    message: Any
    dropped: tuple[str, ...]
    other_optima: Any
    latent: tuple[str, ...]
    method: Any
    parameters: Any
    _labels: Mapping[tuple[str, int], Sequence[str]]
    _unknowns: dict[str, np.ndarray]  # all that a prediction may need, whatever is monitored
    _origin: Mapping[str, Any] = field(default_factory=dict)  # what a fit records of its model and data
    _around: Approximation | None = None
    _data: tuple[Mapping[str, np.ndarray], Collection[str]] = ({}, ())  # a batch's, and which of them have its axis

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_around": None}

    @property
    def datasets(self) -> Sequence[Any]:
        """The labels of a batch's data sets, or their numbers from 1."""
        return self._labels.get(DATASETS) or range(1, np.size(self.converged) + 1)

    @property
    def log_likelihood(self) -> Any:
        """The maximum, with all its constants."""
        if self.kind == "map":
            raise AttributeError(
                'a posterior mode has log_density. For log_likelihood and aic, use "mle" or "marginal"'
            )
        return self.log_density

    @property
    def aic(self) -> Any:
        return 2 * self.parameters - 2 * self.log_likelihood

    def as_fit(self, draws: int = 1000, seed: int | None = None) -> Fit:
        """A fit whose every draw has this estimate and the effects' modes. Discrete unknowns are drawn given those."""
        draws, seed = whole_number("draws", draws, 1), checked_seed(seed)
        if not np.ndim(self.status) and self.status == "invalid":
            raise ModelError("there is no estimate, as the search had no valid start", None, self.message)
        repeated = {name: np.broadcast_to(x, (draws, *x.shape)) for name, x in self._unknowns.items()}
        return self._fit(repeated | (self._around.states(draws, seed) if self._around else {}))

    def normal_approximation(self, draws: int = 1000, seed: int | None = None) -> Fit:
        """A fit of draws from the normal law of the estimate, on the scales of logs and logits where it is bounded."""
        if self._around is None:
            problem = "the estimate of a batch, or one that was pickled, has no normal approximation"
            raise ModelError(problem, None, "Call optimize() on the one data set.")
        return self._fit(self._around.normal(whole_number("draws", draws, 1), checked_seed(seed)))

    def _fit(self, draws: Mapping[str, np.ndarray]) -> Fit:
        arrays, (constants, batched) = {f"posterior/{name}": x[None] for name, x in draws.items()}, self._data
        return make_fit(
            arrays,
            {**self._origin, ESTIMATE: self.kind},
            batch=bool(np.ndim(self.status)),
            labels=self._labels,
            constants=constants,
            batched=batched,
            datasets=self._labels.get(DATASETS, ()),
        )

    def _nodes(self, name: str, shape: tuple[int, ...]) -> list[str]:
        texts = [self._labels.get((name, axis), ()) for axis in range(len(shape))]
        axes = [text if len(text) == n else map(str, range(1, n + 1)) for text, n in zip(texts, shape, strict=True)]
        return [f"{name}[{','.join(cell)}]" for cell in itertools.product(*axes)] if shape else [name]

    def table(self) -> pd.DataFrame:
        """A row for each cell, such as `beta[1]`. A batch has the index (dataset, node)."""
        import pandas as pd

        lead = np.shape(self.converged)
        count = lead[0] if lead else 1
        nodes = [node for name, x in self.values.items() for node in self._nodes(name, x.shape[len(lead) :])]
        estimates, errors = (
            np.concatenate([np.zeros((count, 0)), *(x.reshape(count, -1) for x in arrays.values())], axis=1)
            for arrays in (self.values, self.standard_errors)
        )
        kept = ~np.isnan(estimates).all(axis=0) | np.isnan(estimates).all()
        index = pd.Index(np.array(nodes, object)[kept], name="node")
        if lead:
            index = pd.MultiIndex.from_product([pd.Index(self.datasets, name="dataset"), index])
        return pd.DataFrame({"estimate": estimates[:, kept].ravel(), "se": errors[:, kept].ravel()}, index)

    def __repr__(self) -> str:
        title, what = _TITLES[self.kind], "density" if self.kind == "map" else "likelihood"
        if np.ndim(self.converged):
            counts = ", ".join(f"{count} {status}" for status, count in Counter(self.status).most_common())
            lines = [f"{title} of {len(self.status)} data sets: {counts}"]
            lines += [f"Data set {self.datasets[k]}: {self.message[k]}" for k in np.flatnonzero(~self.converged)[:3]]
            if self.latent:
                lines.append(
                    f"Latent: {', '.join(self.latent)} ({', '.join(filter(None, dict.fromkeys(self.method)))})."
                )
            if several := [str(self.datasets[k]) for k, others in enumerate(self.other_optima) if others]:
                named = ", ".join(several[:10]) + ", ..." * (len(several) > 10)
                lines.append(f"The starts ended at different optima in {len(several)} of them: {named}")
        else:
            aic = "" if self.kind == "map" else f", AIC {self.aic:.8g}"
            lines = [f"{title}: {self.status}, log {what} {self.log_density:.8g}{aic}", self.message]
        if self.dropped:
            lines.append(f"Left out: the priors of {', '.join(self.dropped)}.")
        return "\n".join([*lines, self.table().to_string(max_rows=_SHOWN, float_format="{:.6g}".format, na_rep="")])


def only(many: Estimate) -> Estimate:
    """The estimate for a single data set, without the data-set axis."""
    own = {name: getattr(many, name)[0] for name in ("status", "message", "other_optima", "method")}
    own |= {name: getattr(many, name)[0].item() for name in ("converged", "log_density", "parameters")}
    for arrays in ("values", "standard_errors", "_unknowns"):
        own[arrays] = {name: x[0, ...] for name, x in getattr(many, arrays).items()}
    return replace(many, **own)


def merged(parts: Sequence[tuple[np.ndarray, Estimate]], failures: Mapping[int, ModelError], size: int) -> Estimate:
    """One estimate for a batch, from those of its groups, each of which comes with its data sets' positions."""
    log_density, status, message = np.full(size, np.nan), np.empty(size, object), np.empty(size, object)
    others, method, counts = np.empty(size, object), np.full(size, "", object), np.zeros(size, int)
    for at, part in parts:
        log_density[at], status[at], message[at] = part.log_density, part.status, part.message
        others[at], method[at], counts[at] = part.other_optima, part.method, part.parameters
    for k, error in failures.items():
        status[k], message[k], others[k] = "invalid", str(error), ()
    values = _padded([(at, part.values) for at, part in parts], size)
    errors = _padded([(at, part.standard_errors) for at, part in parts], size)
    unknowns = _padded([(at, part._unknowns) for at, part in parts], size)
    for x in (log_density, *values.values(), *errors.values(), *unknowns.values()):
        x[status == "invalid"] = np.nan
    dropped = tuple(dict.fromkeys(name for _, part in parts for name in part.dropped))
    labels = dict(sorted((item for _, part in parts for item in part._labels.items()), key=lambda item: len(item[1])))
    latent = tuple(dict.fromkeys(name for _, part in parts for name in part.latent))
    ending = log_density, np.isin(status, CONVERGED), status, message
    return Estimate(
        parts[0][1].kind, values, errors, *ending, dropped, others, latent, method, counts, labels, unknowns
    )


def _padded(parts: Sequence[tuple[np.ndarray, Mapping[str, np.ndarray]]], size: int) -> dict[str, np.ndarray]:
    """Each variable at the largest extent that any group has, with NaN in the cells that a data set lacks."""
    found = {}
    for name in dict.fromkeys(name for _, arrays in parts for name in arrays):
        own = [(at, arrays[name]) for at, arrays in parts if name in arrays]
        shape = [max(extents) for extents in itertools.zip_longest(*(x.shape[1:] for _, x in own), fillvalue=1)]
        found[name] = np.full((size, *shape), np.nan)
        for at, x in own:
            whole = x.reshape(x.shape + (1,) * (len(shape) + 1 - x.ndim))
            corner: list[slice] = list(map(slice, whole.shape[1:]))
            found[name][(slice(None), *corner)][at] = whole
    return found
