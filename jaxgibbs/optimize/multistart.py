"""Searches from dispersed starts, in rounds until another optimum is unlikely.

A search follows from the model, the seed and its own data alone, so a batch repeats the single calls.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxgibbs.compiler.latent import Latent
from jaxgibbs.errors import ModelError
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.initialize.starts import Starter
from jaxgibbs.optimize.marginal import MarginalObjective
from jaxgibbs.optimize.objective import DENSE, Objective
from jaxgibbs.optimize.optima import End, Optima
from jaxgibbs.optimize.problem import Problem
from jaxgibbs.optimize.search import minimise
from jaxgibbs.optimize.singular import search_marginal
from jaxgibbs.optimize.smoothing import EXACT
from jaxgibbs.optimize.termination import judge

_STARTS, _LEAST_STARTS, _ROUNDS = 8, 3, 5
_BUDGET = 3e7  # numbers in one Newton step from all the starts of all rounds
_HOPS, _HOPPERS = 100, 8  # random steps for each coordinate, and the most coordinates that they are counted for
_HOP_BUDGET = 3e6  # numbers in all the random steps of one start


def affordable(problem: Problem) -> tuple[int, int]:
    """The starts in a round, and the most rounds."""
    if problem.unimodal or not problem.size:
        return 1, 1
    step = min(problem.size, DENSE) * (problem.work + problem.size**2)
    searches = int(_BUDGET // step)
    if problem.integral:  # each evaluation is a search of its own
        return _LEAST_STARTS, 1
    return int(np.clip(searches, _LEAST_STARTS, _STARTS)), int(np.clip(searches // _STARTS, 1, _ROUNDS))


class Multistart:
    """Searches up to `size` data sets at a time. `inits` has initial values for each start, unless `dispersed`.

    Use it inside one `precision_scope`.
    """

    def __init__(
        self,
        problem: Problem,
        starter: Starter,
        inits: Sequence[dict[Latent, np.ndarray]],
        dispersed: bool,
        size: int,
        seed: int,
    ) -> None:
        self._problem, self._starter, self._inits, self._seed = problem, starter, inits, seed
        self._dispersed = dispersed
        self._objective = (MarginalObjective if problem.integral else Objective)(problem, size * len(inits))
        self.rounds = affordable(problem)[1] if dispersed else 1

    def __call__(self, found: Mapping[int, Optima], turn: int) -> tuple[dict[int, Optima], dict[int, ModelError]]:
        """The optima of some data sets after one more round, and the errors of those with no start."""
        count, datasets = len(self._inits), np.array(list(found))
        central = count if not self._dispersed else int(turn == 0)
        values, failures = self._starter(self._inits, datasets, self._seed + (turn << 64), central)
        start, scales = self._coordinates(values, rows := np.repeat(datasets, count))
        lanes = np.arange(len(self._objective.widths))
        source = lanes % len(rows)  # spare lanes repeat the others, so that one shape serves
        self._objective.load(rows[source])
        start = start[source]
        if isinstance(self._objective, MarginalObjective):
            ev = Evaluator.on_host({latent.leaf: x.reshape(len(rows), -1) for latent, x in values.items()}, rows)
            self._objective.begin(ev(self._objective.integral.effects.inverse)[source])
        if turn:
            best = np.array([own.distinct()[0][0].q for own in found.values()]).repeat(count, axis=0)
            start = self._hop(start.reshape(len(lanes) // count, count, -1), best[source][::count], turn)
        ends = self._search(start, scales[source], lanes < len(rows))
        after = {
            dataset: replace(own, ends=own.ends + ends[k * count : (k + 1) * count])
            for k, (dataset, own) in enumerate(found.items())
        }
        return after, {} if turn else failures

    def _coordinates(self, values: Mapping[Latent, np.ndarray], rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates of each lane's start, and its distances from the kinks."""
        problem, leaves = self._problem, {latent.leaf: x.reshape(len(rows), -1) for latent, x in values.items()}
        start = Evaluator.on_host(leaves, rows)(problem.inverse) if problem.size else np.zeros((len(rows), 0))
        return start, problem.smoothing.scales(leaves, rows)

    def _search(self, start: np.ndarray, scales: np.ndarray, live: np.ndarray) -> list[End]:
        objective = self._objective
        if isinstance(objective, MarginalObjective):
            return search_marginal(objective, np.where(live[:, None], start, np.nan))
        if not start.size:
            heights = -objective.value(start, EXACT)
            causes = np.where(np.isfinite(heights), "optimum", "invalid")
            return [End(q, h, cause, q, np.zeros((0, 0))) for q, h, cause in zip(start, heights, causes, strict=True)]
        point = minimise(objective, np.where(live[:, None], start, np.nan), scales)
        heights, terminations = -objective.value(point.q, EXACT), judge(objective, start, point)
        axes = [None] * len(start) if terminations.axes is None else terminations.axes
        return [End(*end) for end in zip(point.q, heights, terminations.cause, terminations.heading, axes, strict=True)]

    def _hop(self, fresh: np.ndarray, best: np.ndarray, turn: int) -> np.ndarray:
        """Better starts by random steps in one coordinate at a time, which reach narrow peaks and cross jumps.

        `fresh` are new starts with the axes (data set, start, coordinate). Half give way to the `best` optimum so far.
        """
        objective, (_, count, size) = self._objective, fresh.shape
        middle = np.median(fresh, axis=1).repeat(count, axis=0)
        spread = np.median(np.abs(fresh - middle[::count, None]), axis=1).repeat(count, axis=0)
        q = np.where((np.arange(count) % 2 == 0)[:, None], best[:, None], fresh).reshape(-1, size)
        chances = np.array([1 / latent.leaf.size for latent, _ in self._problem.owners])  # the same for each variable
        rng, lanes, loss = np.random.default_rng([self._seed, turn]), np.arange(len(q)), objective.value(q, EXACT)
        for _ in range(min(_HOPS * min(size, _HOPPERS), int(_HOP_BUDGET // self._problem.work))):
            at = np.tile(rng.choice(size, count, p=chances / chances.sum()), len(fresh))
            kind, u = np.tile(rng.random((2, count)), len(fresh))
            here, curved = q[lanes, at], objective.curved[lanes, at]
            anywhere = np.where(curved, np.log(u / (1 - u)), (2 * u - 1) * 10 ** (20 * kind - 2))
            among_starts = middle[lanes, at] + 2 * spread[lanes, at] * np.tan(np.pi * (u - 0.5))
            nearby = here + np.where(curved, 1.0, np.abs(here)) * (4 * u - 2)
            trial = q.copy()
            trial[lanes, at] = np.select([kind < 0.3, kind < 0.7], [anywhere, among_starts], nearby)
            after = objective.value(trial, EXACT)
            better = (after < loss - 1e-3) & np.isfinite(after) & ~(curved & (np.abs(trial[lanes, at] - here) > 10))
            q, loss = np.where(better[:, None], trial, q), np.where(better, after, loss)
        return q
