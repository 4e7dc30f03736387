"""The posterior mode and the maximum of the likelihood, for one data set or for a batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxgibbs.compiled import Compiled, building
from jaxgibbs.compiler.joint import Piece
from jaxgibbs.engine.compile import precision_scope
from jaxgibbs.errors import ModelError
from jaxgibbs.estimate.draws import checked_seed
from jaxgibbs.estimate.fixing import holding, read_fixed
from jaxgibbs.estimate.problem import Problem
from jaxgibbs.estimate.report import Report
from jaxgibbs.estimate.result import Estimate, describe
from jaxgibbs.estimate.search import minimise
from jaxgibbs.estimate.smoothing import EXACT
from jaxgibbs.estimate.surface import DENSE, NUMBERS, Surface
from jaxgibbs.estimate.verdict import Verdicts, judge
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.io.data import read_inits
from jaxgibbs.program.inits import given_values

Monitor = str | Iterable[str] | None

_STARTS = 6  # where several optima are the rule: with summed-out states, and with jumps
_MOST_LANES = 512


def optimize(
    compiled: Compiled, kind: str = "map", fixed: Any = None, inits: Any = None, monitor: Monitor = None, seed: int = 0
) -> Estimate:
    """The mode of the posterior in the model's own parameters ("map"), or the maximum of the likelihood ("mle")."""
    failures: dict[int, ModelError] = {}
    many = _estimate(compiled, failures, kind, fixed, inits, monitor, seed)
    if failures:
        raise failures[0]
    return dataclasses.replace(
        many,
        values={name: x[0, ...] for name, x in many.values.items()},
        standard_errors={name: x[0, ...] for name, x in many.standard_errors.items()},
        log_density=float(many.log_density[0]),
        converged=bool(many.converged[0]),
        status=many.status[0],
        message=many.message[0],
    )


def optimize_batch(
    compiled: Compiled,
    failures: Mapping[int, ModelError],
    kind: str = "map",
    fixed: Any = None,
    inits: Any = None,
    monitor: Monitor = None,
    seed: int = 0,
) -> Estimate:
    """As `optimize` for each data set. Those in `failures`, counted from 0, are reported as invalid."""
    return _estimate(compiled, dict(failures), kind, fixed, inits, monitor, seed)


def _starts(problem: Problem, inits: Any, fixed: Mapping[str, np.ndarray]) -> list[dict[Piece, np.ndarray]]:
    """The initial values of each start. Fixed values take the place of initial ones."""
    count = _STARTS if inits is None and (problem.states or problem.jumps) else 1
    sets = read_inits(inits, max(len(inits), 1) if isinstance(inits, list | tuple) else count)
    for own in sets:
        for name in own.keys() & fixed.keys():
            if own[name].size == fixed[name].size:
                own[name] = np.where(np.isnan(fixed[name]).reshape(own[name].shape), own[name], np.nan)
    return [given_values(problem.joint, own) for own in sets]


def _group_size(problem: Problem, report: Report, starts: int, datasets: int) -> int:
    """Data sets in one call: as many as the memory budget allows, in groups of equal size."""
    data = sum(x[0].size for x in problem.arguments.batched.values())
    hessian = 8 * problem.size**2 if problem.size <= DENSE else 40 * problem.size
    lanes = min(NUMBERS // (4 * problem.work + report.work + data + hessian), _MOST_LANES)
    groups = -(-datasets // max(lanes // starts, 1))
    return -(-datasets // groups)


def _search(
    surface: Surface, values: Mapping[Piece, np.ndarray], datasets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Verdicts]:
    """For each lane: the point, its log density, and the verdict on it."""
    problem, lanes = surface.problem, len(datasets)
    leaves = {piece.leaf: x.reshape(lanes, -1) for piece, x in values.items()}
    surface.load(datasets)
    if not problem.size:
        q = np.zeros((lanes, 0))
        loss = surface.value(q, EXACT)
        return q, -loss, Verdicts(np.where(np.isfinite(loss), "optimum", "invalid"), q, np.zeros((lanes, 0, 0)))
    start = Evaluator.on_host(leaves, datasets)(problem.inverse)
    point = minimise(surface, start, problem.smoothing.scales(leaves, datasets))
    return point.q, -surface.value(point.q, EXACT), judge(surface, start, point)


def _best(density: np.ndarray, causes: np.ndarray, starts: int) -> np.ndarray:
    """The lane of each data set's highest start. Ties go to a true optimum, and a spike comes last."""
    merit = density + 1e-6 * np.isin(causes, ["optimum", "kink"])
    merit = np.select([causes == "invalid", causes == "spike"], [-np.inf, -1e300], merit)
    return merit.reshape(-1, starts).argmax(axis=1) + np.arange(0, len(merit), starts)


def _estimate(
    compiled: Compiled, failures: dict[int, ModelError], kind: str, fixed: Any, inits: Any, monitor: Monitor, seed: int
) -> Estimate:
    """Adds to `failures` the data sets that have no valid start."""
    if not isinstance(kind, str) or kind.lower() not in ("map", "mle"):
        remedy = 'Use "map" for the posterior mode, or "mle" for the maximum of the likelihood.'
        raise ModelError(f"unknown kind of estimate {kind!r}", None, remedy)
    kind, seed, count, held = kind.lower(), checked_seed(seed), compiled.datasets, read_fixed(compiled, fixed)
    model = holding(compiled, held)
    with building():
        problem = Problem(model.joint, compiled.joint.arrays, kind)
        report = Report(problem, compiled.joint, monitor, held)
    starts = _starts(problem, inits, held)
    values, errors = ({name: np.full((count, *shape), np.nan) for name, shape in report.shapes.items()} for _ in "ve")
    log_density, words = np.full(count, np.nan), np.empty((2, count), object)
    size = _group_size(problem, report, len(starts), count)
    with precision_scope("float64"), np.errstate(all="ignore"):
        surface = Surface(problem, size * len(starts))
        for first in range(0, count, size):
            group = np.minimum(np.arange(first, first + size), count - 1)  # the last is padded, to keep one shape
            initial, unstarted = model.starter(starts, group, seed)
            failures |= {k: error for k, error in unstarted.items() if k not in failures}
            q, density, verdicts = _search(surface, initial, np.repeat(group, len(starts)))
            best = _best(density, verdicts.cause, len(starts))
            axes = None if verdicts.axes is None else verdicts.axes[best]
            for store, found in zip((values, errors), report(q[best], axes, group), strict=True):
                for name, x in found.items():
                    store[name][group] = x.reshape(size, *report.shapes[name])
            log_density[group] = density[best]
            for k, lane in zip(group.tolist(), best, strict=True):
                words[:, k] = describe(problem, verdicts.cause[lane], verdicts.heading[lane], axes is not None)
    for k, error in failures.items():
        words[:, k] = "invalid", str(error)
    for x in (log_density, *values.values(), *errors.values()):
        x[words[0] == "invalid"] = np.nan
    status, message = words
    return Estimate(
        kind, values, errors, log_density, status == "converged", status, message, problem.dropped, compiled.labels
    )
