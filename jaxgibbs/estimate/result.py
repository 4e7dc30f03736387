"""The result of an optimisation, and the words for how it ended."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs.estimate.problem import Problem

if TYPE_CHECKING:
    import pandas as pd

_SHOWN = 40  # rows that printing shows


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """An optimum, or the point at which the search for one ended. In a batch, each field has a leading data-set axis.

    `status` is "converged", "boundary", "unbounded", "unidentified", "stalled" or "invalid", and `message` explains
    it. `standard_errors` are NaN where the Hessian gives none. `dropped` names the variables whose priors a maximum
    of the likelihood leaves out, and is the same for all data sets.
    """

    kind: str
    values: dict[str, np.ndarray]
    standard_errors: dict[str, np.ndarray]
    log_density: Any
    converged: Any
    status: Any
    message: Any
    dropped: tuple[str, ...]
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
        else:
            lines = [f"{title}: {self.status}, log {what} {self.log_density:.6g}", self.message]
        if self.dropped:
            lines.append(f"Left out: the priors of {', '.join(self.dropped)}.")
        return "\n".join([*lines, self.table().to_string(max_rows=_SHOWN, float_format="{:.6g}".format, na_rep="")])


def _listed(labels: list[str]) -> str:
    labels = list(dict.fromkeys(labels))
    if len(labels) > 6:
        return f"{', '.join(labels[:5])} and {len(labels) - 5} more"
    return " and ".join(filter(None, [", ".join(labels[:-1]), *labels[-1:]])) or "the unknowns"


def describe(problem: Problem, cause: str, heading: np.ndarray, has_errors: bool) -> tuple[str, str]:
    """The status and the message."""
    jumps = f" The density may jump in {_listed(problem.jumps)}, where gradients see nothing: try other inits."
    jumps *= bool(problem.jumps)
    if cause == "kink":
        return "converged", f"The optimum is on a kink, so there is no Hessian and no standard error.{jumps}"
    if cause == "optimum":
        limit = " There are too many unknowns for standard errors." * (not has_errors)
        return "converged", f"The density falls in every direction from this point.{limit}{jumps}"
    if cause == "invalid":
        return "invalid", "The density or its gradient is not finite at the start. Give other inits."
    blamed = np.flatnonzero(heading).tolist()
    names = _listed([problem.label(k) for k in blamed[:1000]])
    if cause == "ridge":
        text = f"Other values of {names} fit equally well, so this optimum is one of many."
        return (
            "unidentified",
            f"{text} Drop a redundant term, fix one of them, or use priors that tell them apart.{jumps}",
        )
    if cause == "fence":
        return "boundary", f"The search in {names} ended against a bound that other nodes or the data set."
    if cause == "stalled":
        return (
            "stalled",
            f"The search stopped while {names} could still improve. Try other inits or another seed.{jumps}",
        )
    if cause == "spike":
        text = f"The density grows without limit at an extreme of {names}, as when a variance collapses to 0."
        return "boundary", f"{text} Hold it with fixed=, give it a prior that vanishes there, or use sample()."
    down, up = problem.ends()
    if edge := [problem.label(k) for k in blamed if (up if heading[k] > 0 else down)[k]]:
        return "boundary", f"The density is greatest at the edge of the range of {_listed(edge)}."
    if (down | up)[blamed].all():
        text = f"The density keeps rising with {names}, as when a variance collapses to 0."
        return "boundary", f"{text} Hold it with fixed=, or use sample()."
    text = f"The density keeps rising as {names} run{'s' * (len(blamed) == 1)} to infinity"
    return "unbounded", f"{text}, as when covariates separate the outcomes. A proper prior gives a finite mode."
