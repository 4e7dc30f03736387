"""The search for a marginal maximum, which often lies at an edge: a variance of 0, or a correlation of 1.

In a log or a logit such an edge is a plateau that never ends. The search stops once little is left to gain, holds the
coordinates that are on a plateau, and finishes in the others, which so keep their standard errors.
"""

from __future__ import annotations

import numpy as np

from jaxgibbs.optimize.integral import QUADRATURE
from jaxgibbs.optimize.latent_nodes import MOST_POINTS
from jaxgibbs.optimize.marginal import MarginalObjective
from jaxgibbs.optimize.optima import Conditional, End
from jaxgibbs.optimize.search import Point, minimise, polish
from jaxgibbs.optimize.termination import Terminations, judge

_LEVEL = 1e-6  # a change in the log-likelihood that does not count
_CLEAR = 1e-3  # one that rounding cannot explain
_STRIDE, _STRIDES = 2.0, 25
_RESTARTS = 4


def search_marginal(objective: MarginalObjective, start: np.ndarray) -> list[End]:
    """An end for each lane."""
    edges, live = np.zeros_like(start), np.isfinite(start).all(axis=1)
    point = minimise(objective, start, objective.widths, _LEVEL) if start.size else Point.at(objective, start)
    error = _add_points(objective, point)
    if not start.size:
        causes = np.where(np.isfinite(point.loss), "optimum", "invalid")
        terminations = Terminations(causes, edges, np.zeros((len(start), 0, 0)))
    else:
        for _ in range(_RESTARTS):
            edges, moved = _plateaus(objective, point)
            if not moved.any():
                break
            polish(objective, point, moved, _LEVEL)
            error = _add_points(objective, point)
        objective.hold(edges != 0, point.q)
        point = Point.at(objective, point.q)
        polish(objective, point, live)
        terminations = _judge(objective, start, point)
    heights = -objective.value(point.q)
    ends = []
    for k, q in enumerate(point.q):
        axes = None if terminations.axes is None else terminations.axes[k] * ~objective.held[k]
        effects = Conditional(objective.modes[k], np.sqrt(objective.variances[k]), int(objective.points[k]), error[k])
        cause = "quadrature" if terminations.cause[k] == "optimum" and error[k] > _CLEAR else terminations.cause[k]
        ends.append(End(q, heights[k], cause, terminations.heading[k], axes, effects, edges[k], objective.held[k]))
    return ends


def _add_points(objective: MarginalObjective, point: Point) -> np.ndarray:
    """Doubles the points of a quadrature until the maximum stays as it is, and gives the last change."""
    change = np.zeros(len(point.q))
    live = np.isfinite(point.loss) & (objective.integral.method == QUADRATURE and not objective.integral.points)
    while (live := live & (objective.points < MOST_POINTS)).any():
        before = objective.points
        objective.use_points(np.where(live, 2 * before + 1, before))
        finer = Point.at(objective, point.q)
        change = np.where(live, np.abs(finer.loss - point.loss), change)
        live &= change > _LEVEL + 1e-10 * np.abs(point.loss)
        objective.use_points(np.where(live, objective.points, before))
        point.take(finer, live)
        if point.q.size:
            polish(objective, point, live & (change > _CLEAR), _LEVEL)
    return change


def _plateaus(objective: MarginalObjective, point: Point) -> tuple[np.ndarray, np.ndarray]:
    """For each coordinate, the direction in which it is at an edge, or 0.

    A search can also overshoot onto a plateau. Such lanes are moved back to lower ground, and are given second.
    """
    edges, moved = np.zeros_like(point.q), np.zeros(len(point.q), bool)
    possible = objective.curved | objective.problem.spreads

    def rise(k: int, distance: np.ndarray) -> np.ndarray:
        return objective.value(point.q + distance[:, None] * (np.arange(point.q.shape[1]) == k)) - point.loss

    for k in np.flatnonzero(possible.any(axis=0)).tolist():
        live, inward = possible[:, k] & np.isfinite(point.loss), np.zeros(len(moved))
        for turn in range(1, _STRIDES + 1):
            distance = _STRIDE * turn * live
            up, down = (rise(k, side * distance * (inward != -side)) for side in (1, -1))
            if turn == 1:
                live &= np.minimum(up, down) < _LEVEL
            up, down = (np.where(np.isfinite(x), x, 0.0) for x in (up, down))
            steeper = np.where(np.abs(up) > np.abs(down), 1, -1)
            inward = np.where((inward == 0) & (np.maximum(np.abs(up), np.abs(down)) > _LEVEL), steeper, inward)
            change = np.where(inward > 0, up, down) * live
            edges[:, k] -= inward * (change > _CLEAR)
            if (lower := change < -10 * _LEVEL).any():
                q = point.q.copy()
                q[:, k] += inward * distance * lower
                point.take(Point.at(objective, q), lower)
            moved, live = moved | lower, live & ~lower & (change <= _CLEAR)
            if not live.any():
                break
    return edges, moved


def _judge(objective: MarginalObjective, start: np.ndarray, point: Point) -> Terminations:
    """Beside a variance of 0 its correlations mean nothing. They are held too, so that the rest is identified."""
    while True:
        terminations = judge(objective, np.where(objective.held, point.q, start), point)
        blamed = (terminations.heading != 0) & ~objective.held
        loose = np.isin(terminations.cause, ["ridge", "runaway"]) & objective.held.any(axis=1) & blamed.any(axis=1)
        if not (loose := loose & (objective.problem.spreads | ~blamed).all(axis=1)).any():
            return terminations
        objective.hold(loose[:, None] & blamed & (np.cumsum(blamed, axis=1) == 1), point.q)
        point.take(Point.at(objective, point.q), loose)
        polish(objective, point, loose)
