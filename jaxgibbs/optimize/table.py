"""Gathers the results of data sets that share a graph, as their searches end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from jaxgibbs.optimize.messages import describe, describe_rivals
from jaxgibbs.optimize.optima import End, Optima
from jaxgibbs.optimize.problem import Problem
from jaxgibbs.optimize.report import Report
from jaxgibbs.optimize.result import Estimate, Optimum


class Table:
    """A row for each of `count` data sets, which is NaN until it is entered."""

    def __init__(
        self, kind: str, problem: Problem, report: Report, count: int, labels: Mapping[tuple[str, int], Sequence[str]]
    ) -> None:
        self._problem, self._report = problem, report
        values, errors = ({name: np.full((count, *s), np.nan) for name, s in report.shapes.items()} for _ in range(2))
        status, message, others = np.empty((3, count), object)
        heights, converged = np.full(count, np.nan), np.zeros(count, bool)
        self.estimate = Estimate(
            kind, values, errors, heights, converged, status, message, problem.dropped, others, labels
        )

    def enter(self, datasets: np.ndarray, found: Sequence[Optima]) -> None:
        whole, best = self.estimate, []
        for k, optima in zip(datasets.tolist(), found, strict=True):
            ends, mirrored = optima.distinct()
            best.append(ends[0])
            whole.status[k], message = describe(self._problem, ends[0], k)
            whole.message[k] = message + describe_rivals(self._problem, ends, mirrored, optima.spikes)
            whole.converged[k], whole.log_density[k] = whole.status[k] == "converged", ends[0].log_density
            whole.other_optima[k] = self._others(ends[1:], k)
        axes = None if best[0].axes is None else np.array([end.axes for end in best])
        reported = self._report(np.array([end.q for end in best]), axes, datasets)
        for store, arrays in zip((whole.values, whole.standard_errors), reported, strict=True):
            for name, x in arrays.items():
                store[name][datasets] = x

    def _others(self, ends: Sequence[End], dataset: int) -> tuple[Optimum, ...]:
        if not ends:
            return ()
        values, _ = self._report(np.array([end.q for end in ends]), None, np.full(len(ends), dataset))
        return tuple(
            Optimum(
                float(end.log_density),
                describe(self._problem, end, dataset)[0],
                {name: np.array(x[k]) for name, x in values.items()},
            )
            for k, end in enumerate(ends)
        )
