"""The posterior mode and the maximum of the likelihood, for one data set or for a batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.backend.guard import explaining
from jaxgibbs.backend.target import suited, using
from jaxgibbs.compiled.batch import split_batch
from jaxgibbs.compiled.data_groups import LEVELS, batch_levels, data_groups
from jaxgibbs.compiled.draws import checked_seed
from jaxgibbs.compiled.fixing import holding, read_fixed
from jaxgibbs.compiled.matching import RECORD, record
from jaxgibbs.compiled.model import Compiled, building
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.compiler.unread import unread_in_batch
from jaxgibbs.errors import ForkError, ModelError, warn
from jaxgibbs.initialize.inits import given_values
from jaxgibbs.initialize.starts import Starter
from jaxgibbs.optimize.approximation import Approximation
from jaxgibbs.optimize.ceilings import DOUBLINGS, UNCHANGED
from jaxgibbs.optimize.latent_nodes import Names, Request
from jaxgibbs.optimize.multistart import Multistart, affordable
from jaxgibbs.optimize.objective import DENSE, NUMBERS, NotDifferentiable
from jaxgibbs.optimize.optima import Optima
from jaxgibbs.optimize.problem import Problem
from jaxgibbs.optimize.report import Report
from jaxgibbs.optimize.result import DATASETS, Estimate, merged, only
from jaxgibbs.optimize.table import Table

_MOST_LANES = 512


def optimize(compiled: Compiled, request: Request, fixed: Any, inits: Any, monitor: Names, seed: int) -> Estimate:
    """The mode of the posterior in the model's own parameters ("map"), or the maximum of the likelihood ("mle"), or
    that with the latent nodes integrated out ("marginal")."""
    seed = checked_seed(seed)
    task = _Task(compiled, request, fixed, inits, monitor)
    many, failures = task.solve(seed)
    if failures:
        raise failures[0]
    around = Approximation(task.problem, task.table.unknowns, task.table.ends[0])
    return replace(only(many), _origin=_origin(compiled) | {RECORD: record(compiled)}, _around=around)


def _origin(compiled: Compiled) -> dict[str, Any]:
    return {"model": compiled.program.source.text, "dialect": compiled.program.dialect}


def optimize_batch(
    compiled: Compiled, data: Any, request: Request, fixed: Any, inits: Any, monitor: Names, seed: int
) -> Estimate:
    """As `optimize` for each data set. One whose own call would raise an error is reported as invalid."""
    seed = checked_seed(seed)
    tasks: dict[bytes, _Task] = {}

    def prepare(group: Compiled) -> None:
        tasks[group.numbers.tobytes()] = _Task(group, request, fixed, inits, monitor)

    batch = split_batch(compiled, data, prepare)
    for text in unread_in_batch(compiled.program, compiled.relations, [(g.numbers, g.relations) for g in batch.groups]):
        warn(text)
    parts, failures = [], dict(batch.rejected)
    for group in batch.groups:
        found, failed = tasks.pop(group.numbers.tobytes()).solve(seed)
        parts.append((group.numbers, found))
        failures |= {int(group.numbers[k]): error for k, error in failed.items()}
    whole = merged(parts, failures, batch.size)
    labels, origin = {**whole._labels, DATASETS: batch.labels}, _origin(compiled) | {LEVELS: batch_levels(batch)}
    return replace(whole, _labels=labels, _origin=origin, _data=data_groups(compiled, batch))


def _starts(
    compiled: Compiled, problem: Problem, inits: Any, fixed: Mapping[str, np.ndarray]
) -> list[dict[Latent, np.ndarray]]:
    """The initial values of each start. Fixed values take the place of initial ones."""
    count = affordable(problem)[0] if inits is None else 1
    sets = compiled.arranger.inits(inits, max(len(inits), 1) if isinstance(inits, list | tuple) else count)
    for own in sets:
        for name in own.keys() & fixed.keys():
            if own[name].size == fixed[name].size:
                own[name] = np.where(np.isnan(fixed[name]).reshape(own[name].shape), own[name], np.nan)
    return [given_values(problem.joint, own) for own in sets]


def _group_size(problem: Problem, report: Report, starts: int, datasets: int) -> int:
    """Data sets in one call: as many as the memory budget allows, in groups of equal size."""
    data = sum(x[0].size for x in problem.arguments.batched.values())
    hessian = 12 * problem.size**2 if problem.size <= DENSE else 40 * problem.size
    lanes = min(NUMBERS // (4 * problem.work + report.work + data + hessian), _MOST_LANES)
    groups = -(-datasets // max(lanes // starts, 1))
    return -(-datasets // groups)


class _Task:
    """The optimisation of data sets that share a graph. Making it raises whatever refuses them all."""

    def __init__(self, compiled: Compiled, request: Request, fixed: Any, inits: Any, monitor: Names) -> None:
        self._compiled, self._dispersed = compiled, inits is None
        self._request, self._monitor = request, monitor if isinstance(monitor, str | None) else list(monitor)
        self._held = held = read_fixed(compiled, fixed)
        self._joint = joint = holding(compiled, held).joint
        self._pose(0)
        with building():
            # Each data set gets the starts of its own call.
            self._starter = Starter(joint, np.zeros(compiled.datasets, int), priors=request.kind == "map")
        self._starts = _starts(compiled, self.problem, inits, held)

    def _pose(self, doublings: int) -> None:
        compiled = self._compiled
        with building():
            self.problem = Problem(self._joint, compiled.joint, self._request, compiled.datasets, doublings)
            self._report = Report(self.problem, compiled.joint, self._monitor, self._held)
            self.table = Table(compiled, self.problem, self._report, self._held)

    def solve(self, seed: int) -> tuple[Estimate, dict[int, ModelError]]:
        """The optima, and the errors of the data sets that have none."""
        found, failures = self._solve(seed)
        if not (ceiling := self.problem.ceiling):
            return found, failures
        rising = np.ones(self._compiled.datasets, bool)
        for doublings in range(1, DOUBLINGS + 1):
            try:
                self._pose(doublings)
            except ModelError:  # the sum has grown too long
                break
            before, (found, failures) = found.log_density, self._solve(seed)
            ceiling, rising = self.problem.ceiling or ceiling, np.abs(found.log_density - before) > UNCHANGED
            if not rising.any():
                break
        return found, dict.fromkeys(np.flatnonzero(rising).tolist(), ceiling.refusal()) | failures

    def _solve(self, seed: int) -> tuple[Estimate, dict[int, ModelError]]:
        count, failures = self._compiled.datasets, dict[int, ModelError]()
        size = _group_size(self.problem, self._report, len(self._starts), count)
        table = self.table

        def attempt(found: dict[int, Optima], turn: int) -> dict[int, Optima]:
            """Makes one round of searches, and gives the data sets that call for another."""
            try:
                with explaining():
                    after, unstarted = search(found, turn)
                    last = turn + 1 == search.rounds
                    done = {k: own for k, own in after.items() if last or k in unstarted or own.is_complete()}
                    if done:
                        table.enter(np.array(list(done)), list(done.values()))
            except ForkError:
                raise
            except Exception as error:  # halving finds the data sets that are to blame
                if len(found) > 1 and not isinstance(error, NotDifferentiable):
                    first = _taken(found, len(found) // 2)
                    return attempt(first, turn) | attempt(found, turn)
                failures.update(dict.fromkeys(found, _explained(error)))
                return {}
            failures.update(unstarted)
            return {k: own for k, own in after.items() if k not in done}

        target = suited([self.problem.arguments.load(size * len(self._starts))])
        with using(target), precision_scope("float64"), np.errstate(all="ignore"):
            search = Multistart(self.problem, self._starter, self._starts, self._dispersed, size, seed)
            # Few data sets need the later rounds, so they wait at each until they fill a block.
            waiting: list[dict[int, Optima]] = [{} for _ in range(search.rounds + 1)]
            for stop in range(size, count + size, size):
                waiting[0] = {k: Optima(bool(self.problem.states)) for k in range(stop - size, min(stop, count))}
                for turn in range(search.rounds):
                    while len(waiting[turn]) >= (size if stop < count else 1):
                        waiting[turn + 1] |= attempt(_taken(waiting[turn], size), turn)
        return table.estimate, failures


def _taken(found: dict[int, Optima], count: int) -> dict[int, Optima]:
    """Removes the first few, and gives them."""
    return {k: found.pop(k) for k in list(found)[:count]}


def _explained(error: Exception) -> ModelError:
    if isinstance(error, ModelError):
        return error
    reason = str(error).strip().partition("\n")[0]
    remedy = "Try other inits or another seed, or use sample()."
    explained = ModelError(f"the search for the optimum failed ({type(error).__name__}: {reason})", None, remedy)
    explained.__cause__ = error
    return explained
