"""The posterior mode and the maximum of the likelihood, for one data set or for a batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxgibbs.batch import split_batch
from jaxgibbs.compiled import Compiled, building
from jaxgibbs.compiler.joint import Piece
from jaxgibbs.compiler.scope import BadDatasets
from jaxgibbs.engine.compile import precision_scope
from jaxgibbs.errors import ModelError
from jaxgibbs.estimate.draws import checked_seed
from jaxgibbs.estimate.fixing import holding, read_fixed
from jaxgibbs.estimate.problem import Problem
from jaxgibbs.estimate.report import Report
from jaxgibbs.estimate.result import Estimate, describe, merged, only
from jaxgibbs.estimate.search import minimise
from jaxgibbs.estimate.smoothing import EXACT
from jaxgibbs.estimate.surface import DENSE, NUMBERS, Surface
from jaxgibbs.estimate.verdict import Verdicts, judge
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.io.data import Data, read_inits
from jaxgibbs.program.inits import given_values
from jaxgibbs.program.starts import Starter

Monitor = str | Iterable[str] | None

_STARTS = 6  # where several optima are the rule: with summed-out states, and with jumps
_MOST_LANES = 512


def optimize(
    compiled: Compiled, kind: str = "map", fixed: Any = None, inits: Any = None, monitor: Monitor = None, seed: int = 0
) -> Estimate:
    """The mode of the posterior in the model's own parameters ("map"), or the maximum of the likelihood ("mle")."""
    many, failures = _estimate(compiled, _checked_kind(kind), fixed, inits, monitor, checked_seed(seed))
    if failures:
        raise failures[0]
    return only(many)


def optimize_batch(
    compiled: Compiled,
    data: Any,
    kind: str = "map",
    fixed: Any = None,
    inits: Any = None,
    monitor: Monitor = None,
    seed: int = 0,
) -> Estimate:
    """As `optimize` for each data set. One whose own call would raise an error is reported as invalid."""
    kind, seed, batch = _checked_kind(kind), checked_seed(seed), split_batch(compiled, data)
    parts, failures, groups = [], dict(batch.rejected), list(batch.groups)
    refusals: list[ModelError] = []
    while groups:
        group = groups.pop(0)
        try:
            found, failed = _estimate(group, kind, fixed, inits, monitor, seed)
            parts.append((group.numbers, found))
        except BadDatasets as bad:  # the fixed values do not suit these
            failed = bad.errors
            if len(failed) < group.datasets:
                groups.append(_without(group, failed))
        except ModelError as error:
            failed = dict.fromkeys(range(group.datasets), error)
            refusals.append(error)
        failures |= {int(group.numbers[k]): error for k, error in failed.items()}
    if not parts:  # the fault is in the call
        raise refusals[0] if refusals else BadDatasets(failures)
    return merged(parts, failures, batch.size)


def _checked_kind(kind: str) -> str:
    if not isinstance(kind, str) or kind.lower() not in ("map", "mle"):
        remedy = 'Use "map" for the posterior mode, or "mle" for the maximum of the likelihood.'
        raise ModelError(f"unknown kind of estimate {kind!r}", None, remedy)
    return kind.lower()


def _without(group: Compiled, rows: Iterable[int]) -> Compiled:
    kept, values = np.setdiff1d(np.arange(group.datasets), list(rows)), group.data.values
    data = Data(values | {name: values[name][kept] for name in group.batched}, group.data.levels)
    return Compiled(group.program, data, group.library, group.plain, group.batched, group.numbers[kept], group.seed)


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
    compiled: Compiled, kind: str, fixed: Any, inits: Any, monitor: Monitor, seed: int
) -> tuple[Estimate, dict[int, ModelError]]:
    """The optima of data sets that share a graph, and the errors of those that have none."""
    count, held = compiled.datasets, read_fixed(compiled, fixed)
    model = holding(compiled, held)
    with building():
        problem = Problem(model.joint, compiled.joint.arrays, kind)
        report = Report(problem, compiled.joint, monitor, held)
        starter = Starter(model.joint, np.zeros(count, int))  # each data set gets the starts of its own call
    starts, failures = _starts(problem, inits, held), dict[int, ModelError]()
    values, errors = ({name: np.full((count, *shape), np.nan) for name, shape in report.shapes.items()} for _ in "ve")
    log_density, words = np.full(count, np.nan), np.empty((2, count), object)
    size = _group_size(problem, report, len(starts), count)

    def solve(group: np.ndarray) -> None:
        initial, unstarted = starter(starts, group, seed)
        failures.update(unstarted)
        q, density, verdicts = _search(surface, initial, np.repeat(group, len(starts)))
        best = _best(density, verdicts.cause, len(starts))
        axes = None if verdicts.axes is None else verdicts.axes[best]
        for store, found in zip((values, errors), report(q[best], axes, group), strict=True):
            for name, x in found.items():
                store[name][group] = x.reshape(size, *report.shapes[name])
        log_density[group] = density[best]
        for k, lane in zip(group.tolist(), best, strict=True):
            words[:, k] = describe(problem, verdicts.cause[lane], verdicts.heading[lane], axes is not None)

    with precision_scope("float64"), np.errstate(all="ignore"):
        surface = Surface(problem, size * len(starts))
        pending = np.array_split(np.arange(count), -(-count // size))
        while pending:
            group = pending.pop()
            try:
                solve(np.resize(group, size))  # repeats keep one shape
            except Exception as error:  # halving finds the data sets that are to blame
                if len(group) > 1:
                    pending += np.array_split(group, 2)
                else:
                    failures[int(group[0])] = _explained(error)
    status, message = words
    converged = status == "converged"
    return Estimate(
        kind, values, errors, log_density, converged, status, message, problem.dropped, compiled.labels
    ), failures


def _explained(error: Exception) -> ModelError:
    if isinstance(error, ModelError):
        return error
    reason = str(error).strip().partition("\n")[0]
    remedy = "Check that any function of your own has two derivatives in JAX, or use sample()."
    explained = ModelError(f"the search for the optimum failed ({type(error).__name__}: {reason})", None, remedy)
    explained.__cause__ = error
    return explained
