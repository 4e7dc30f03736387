"""The result of an optimisation, for one data set or for a batch."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs.errors import ModelError

if TYPE_CHECKING:
    import pandas as pd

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

    `status` is "converged", "boundary", "unbounded", "unidentified", "stalled" or "invalid", and `message` explains
    it. `standard_errors` are NaN where the Hessian gives none. `dropped` names the variables whose priors a maximum
    of the likelihood leaves out, in any data set. `other_optima` is a tuple of the optima at which other starts
    ended, the highest first.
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
    _labels: Mapping[tuple[str, int], Sequence[str]]

    def _nodes(self, name: str, shape: tuple[int, ...]) -> list[str]:
        texts = [self._labels.get((name, axis), ()) for axis in range(len(shape))]
        axes = [text if len(text) == n else map(str, range(1, n + 1)) for text, n in zip(texts, shape, strict=True)]
        return [f"{name}[{','.join(cell)}]" for cell in itertools.product(*axes)] if shape else [name]

    def table(self) -> pd.DataFrame:
        """A row for each cell, such as `beta[1]`. A batch has the index (dataset, node), both counted from 1."""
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
            index = pd.MultiIndex.from_product([pd.RangeIndex(1, count + 1, name="dataset"), index])
        return pd.DataFrame({"estimate": estimates[:, kept].ravel(), "se": errors[:, kept].ravel()}, index)

    def __repr__(self) -> str:
        title, what = ("Posterior mode", "density") if self.kind == "map" else ("Maximum likelihood", "likelihood")
        if np.ndim(self.converged):
            counts = ", ".join(f"{count} {status}" for status, count in Counter(self.status).most_common())
            lines = [f"{title} of {len(self.status)} data sets: {counts}"]
            lines += [f"Data set {k + 1}: {self.message[k]}" for k in np.flatnonzero(~self.converged)[:3]]
            if several := [str(k + 1) for k, others in enumerate(self.other_optima) if others]:
                named = ", ".join(several[:10]) + ", ..." * (len(several) > 10)
                lines.append(f"The starts ended at different optima in {len(several)} of them: {named}")
        else:
            lines = [f"{title}: {self.status}, log {what} {self.log_density:.6g}", self.message]
        if self.dropped:
            lines.append(f"Left out: the priors of {', '.join(self.dropped)}.")
        return "\n".join([*lines, self.table().to_string(max_rows=_SHOWN, float_format="{:.6g}".format, na_rep="")])


def only(many: Estimate) -> Estimate:
    """The estimate for a single data set, without the data-set axis."""
    values, errors = ({name: x[0, ...] for name, x in own.items()} for own in (many.values, many.standard_errors))
    ending = {name: getattr(many, name)[0] for name in ("status", "message", "other_optima")}
    ending["converged"] = bool(many.converged[0])
    return replace(many, values=values, standard_errors=errors, log_density=float(many.log_density[0]), **ending)


def merged(parts: Sequence[tuple[np.ndarray, Estimate]], failures: Mapping[int, ModelError], size: int) -> Estimate:
    """One estimate for a batch, from those of its groups, each of which comes with its data sets' positions."""
    log_density, status, message = np.full(size, np.nan), np.empty(size, object), np.empty(size, object)
    others = np.empty(size, object)
    for at, part in parts:
        log_density[at], status[at], message[at] = part.log_density, part.status, part.message
        others[at] = part.other_optima
    for k, error in failures.items():
        status[k], message[k], others[k] = "invalid", str(error), ()
    values = _padded([(at, part.values) for at, part in parts], size)
    errors = _padded([(at, part.standard_errors) for at, part in parts], size)
    for x in (log_density, *values.values(), *errors.values()):
        x[status == "invalid"] = np.nan
    dropped = tuple(dict.fromkeys(name for _, part in parts for name in part.dropped))
    labels = dict(sorted((item for _, part in parts for item in part._labels.items()), key=lambda item: len(item[1])))
    converged = status == "converged"
    return Estimate(parts[0][1].kind, values, errors, log_density, converged, status, message, dropped, others, labels)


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
