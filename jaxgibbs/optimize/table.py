"""Gathers the results of data sets that share a graph, as their searches end."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from jaxgibbs.compiled.model import Compiled
from jaxgibbs.optimize.integral import EXACT
from jaxgibbs.optimize.messages import describe, describe_integral, describe_rivals
from jaxgibbs.optimize.optima import End, Optima
from jaxgibbs.optimize.problem import Problem
from jaxgibbs.optimize.report import Report
from jaxgibbs.optimize.result import CONVERGED, Estimate, Optimum


class Table:
    """A row for each data set, which is NaN until it is entered. `ends` has the ends that were entered last."""

    def __init__(self, compiled: Compiled, problem: Problem, report: Report, fixed: Collection[str]) -> None:
        self._problem, self._report, self.ends, count = problem, report, dict[int, End](), compiled.datasets
        names = [*(latent.name for latent in (*problem.latents, *problem.effects)), *fixed]
        self.unknowns = Report(problem, compiled.joint, names, fixed)

        def blank(report: Report) -> dict[str, np.ndarray]:
            return {name: np.full((count, *shape), np.nan) for name, shape in report.shapes.items()}

        status, message, others = np.empty((3, count), object)
        self.estimate = Estimate(
            kind=problem.kind,
            values=blank(report),
            standard_errors=blank(report),
            log_density=np.full(count, np.nan),
            converged=np.zeros(count, bool),
            status=status,
            message=message,
            dropped=problem.dropped,
            other_optima=others,
            latent=tuple(dict.fromkeys(latent.name for latent in (*problem.effects, *problem.states))),
            method=np.full(count, problem.integral.method if problem.integral else EXACT, object),
            parameters=np.broadcast_to(problem.counts, count),
            _labels=compiled.labels,
            _unknowns=blank(self.unknowns),
        )

    def enter(self, datasets: np.ndarray, found: Sequence[Optima]) -> None:
        whole, problem, best = self.estimate, self._problem, []
        for k, optima in zip(datasets.tolist(), found, strict=True):
            ends, mirrored = optima.distinct()
            best.append(ends[0])
            whole.status[k], message = describe(problem, ends[0], k)
            message += describe_integral(problem, ends[0])
            whole.message[k] = message + describe_rivals(problem, ends, mirrored, optima.spikes)
            whole.converged[k], whole.log_density[k] = whole.status[k] in CONVERGED, ends[0].log_density
            whole.other_optima[k] = self._others(ends[1:], k)
        self.ends = dict(zip(datasets.tolist(), best, strict=True))
        for store, arrays in (
            (whole.values, self._report.values(best, datasets)),
            (whole.standard_errors, self._report.errors(best, datasets)),
            (whole._unknowns, self.unknowns.values(best, datasets, to_edges=False)),
        ):
            for name, x in arrays.items():
                store[name][datasets] = x

    def _others(self, ends: Sequence[End], dataset: int) -> tuple[Optimum, ...]:
        if not ends:
            return ()
        values = self._report.values(ends, np.full(len(ends), dataset))
        return tuple(
            Optimum(
                float(end.log_density),
                describe(self._problem, end, dataset)[0],
                {name: np.array(x[k]) for name, x in values.items()},
            )
            for k, end in enumerate(ends)
        )
