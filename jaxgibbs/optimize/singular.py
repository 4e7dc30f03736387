"""The search for a marginal maximum, which often lies at an edge: a variance of 0, or a correlation of 1.

In a log or a logit such an edge is a plateau that never ends. A slight pull towards the start stops the search where
little is left to gain. It then holds the coordinates that are on a plateau, and finishes in the others, which so keep
their standard errors.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from jaxgibbs.optimize.integral import QUADRATURE
from jaxgibbs.optimize.latent_nodes import MOST_POINTS
from jaxgibbs.optimize.marginal import MarginalObjective
from jaxgibbs.optimize.optima import Conditional, End
from jaxgibbs.optimize.search import Point, advance, approach, polish
from jaxgibbs.optimize.termination import Terminations, judge

# Decrements at which to look for edges. Near one a covariance matrix is so ill-conditioned that its gradient is noise.
_ROUGH, _LEVEL = 1e-3, 1e-6
_FLAT = 1e-7  # a change in the log-likelihood that does not count
_FADED = 1e-5  # the gain of a step towards an edge, beyond which rounding may hide the next
_STRIDE, _STRIDES = 2.0, 25
_ROUNDS = 10
_REIN = 5.0


def search_marginal(objective: MarginalObjective, start: np.ndarray) -> list[End]:
    """An end for each lane."""
    if start.size:
        point = _near(objective, start)
        error, edges = _add_points(objective, point), _settle(objective, point)
        terminations = _judge(objective, start, point)
        _go_to_edges(objective, point, edges, terminations)
    else:
        point, edges = Point.at(objective, start), np.zeros_like(start)
        error, causes = _add_points(objective, point), np.where(np.isfinite(point.loss), "optimum", "invalid")
        terminations = Terminations(causes, edges, np.zeros((len(start), 0, 0)))
    heights, ends = -objective.value(point.q), []
    for k, q in enumerate(point.q):
        axes = None if terminations.axes is None else terminations.axes[k] * ~objective.held[k]
        effects = Conditional(objective.modes[k], np.sqrt(objective.variances[k]), int(objective.points[k]), error[k])
        cause = "quadrature" if terminations.cause[k] == "optimum" and error[k] > _ROUGH else terminations.cause[k]
        ends.append(End(q, heights[k], cause, terminations.heading[k], axes, effects, edges[k], objective.held[k]))
    return ends


def _scales(objective: MarginalObjective) -> np.ndarray:
    """The coordinates that can have a plateau: logs, logits, and a user's own log of a spread."""
    problem = objective.problem
    return objective.curved | (problem.spreads & problem.scalars)


def _near(objective: MarginalObjective, start: np.ndarray) -> Point:
    """The optimum under the pull. L-BFGS is reined in, as it can run along a plateau until only rounding is left."""
    objective.anchor, objective.pull = start, _ROUGH * _scales(objective)
    approach(objective, point := Point.at(objective, start))
    reach = np.where(_scales(objective), _REIN, np.inf)
    point = Point.at(objective, np.clip(point.q, start - reach, start + reach))
    polish(objective, point, np.isfinite(point.loss), _ROUGH / 100)
    objective.pull = np.zeros_like(start)
    return Point.at(objective, point.q)


def _settle(objective: MarginalObjective, point: Point) -> np.ndarray:
    """Holds the coordinates that are at an edge, and finishes in the others. Gives the direction of each edge, or 0."""
    live, moved, edges = np.isfinite(point.loss), np.zeros(len(point.q), bool), np.zeros_like(point.q)
    settled = np.zeros_like(live)
    for turn in range(_ROUNDS):
        rough = moved | (turn == 0)
        polish(objective, point, live & moved, _ROUGH)
        polish(objective, point, live & ~rough & ~settled, _LEVEL)
        polish(objective, point, live & settled)  # an edge that other coordinates must follow may only show now
        _hold(objective, point, np.zeros_like(objective.held))
        found, moved = _plateaus(objective, point, live)
        changed, edges = (found != edges).any(axis=1), np.where(live[:, None], found, edges)
        _hold(objective, point, edges != 0)
        quiet = ~(rough | moved | changed)
        live, settled = live & ~(quiet & settled), quiet
        if not live.any():
            break
    polish(objective, point, live)
    return edges


def _hold(objective: MarginalObjective, point: Point, held: np.ndarray) -> None:
    point.q, changed = np.where(objective.held, objective.anchor, point.q), (held != objective.held).any(axis=1)
    objective.held, objective.anchor = held, point.q
    if changed.any():
        point.take(Point.at(objective, point.q), changed)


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
            polish(objective, point, live & (change > _ROUGH), _ROUGH)
    return change


def _moved(point: Point, k: int, distance: np.ndarray) -> np.ndarray:
    return point.q + distance[:, None] * (np.arange(point.q.shape[1]) == k)


def _walk(
    objective: MarginalObjective, point: Point, k: int, first: np.ndarray, least: float
) -> tuple[Point, np.ndarray]:
    """Unit steps along a coordinate after a first one, while the gains grow or pass the `least`.

    Also says in which lanes the loss then rose.
    """
    reached, step, live, rose = replace(point), first, first != 0, np.zeros(len(first), bool)
    gain = np.where(np.abs(first) > 1, 0.0, least)
    for _ in range(2 * _STRIDES):
        if not live.any():
            break
        trial = Point.at(objective, _moved(reached, k, step * live))
        change = trial.loss - reached.loss
        rose |= live & (change > _FADED) & np.isfinite(change)
        reached.take(trial, live & (change < 0))
        live, step, gain = live & (change < -np.minimum(gain, least)), np.sign(first), -change
    return reached, rose


def _plateaus(objective: MarginalObjective, point: Point, lanes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each coordinate, the direction in which it is at an edge, or 0.

    A search can also overshoot onto a plateau. Such lanes are moved back to lower ground, and are given second.
    """
    edges, moved = np.zeros_like(point.q), np.zeros_like(lanes)
    possible = _scales(objective) & lanes[:, None]
    for k in np.flatnonzero(possible.any(axis=0)).tolist():
        # The nearest step that changes the loss points inwards.
        live, flat, (inward, change, opposite) = possible[:, k], _FLAT + 10 * point.noise, np.zeros((3, len(lanes)))
        for turn in range(1, _STRIDES + 1):
            sides = [objective.value(_moved(point, k, side * _STRIDE * turn * live)) - point.loss for side in (1, -1)]
            up, down = np.nan_to_num(sides, posinf=float(turn == 1))
            found, upwards = live & (np.maximum(np.abs(up), np.abs(down)) > flat), np.abs(up) > np.abs(down)
            inward = np.where(found, np.where(upwards, 1, -1) * _STRIDE * turn, inward)
            change, opposite = np.where(found, np.where(upwards, [up, down], [down, up]), [change, opposite])
            if not (live := live & ~found).any():
                break
        falling = (change > 0) & (opposite <= _FADED)
        first = np.select([change < 0, falling], [inward, -np.sign(inward)])
        reached, rose = _walk(objective, point, k, first, _FADED)
        lower = (change < 0) | (point.loss - reached.loss > 10 * _ROUGH)
        edges[:, k] = -np.sign(inward) * (falling & ~rose & ~lower)
        point.take(reached, lower)
        moved |= lower
    return edges, moved


def _go_to_edges(objective: MarginalObjective, point: Point, edges: np.ndarray, terminations: Terminations) -> None:
    """Takes what little was left to gain there. The other coordinates follow, by the Hessian that they had."""
    if not (live := edges.any(axis=1) & (terminations.cause == "optimum")).any():
        return
    held = objective.held
    _hold(objective, point, np.zeros_like(held))
    for k in np.flatnonzero(edges.any(axis=0)).tolist():
        point.take(_walk(objective, point, k, edges[:, k] * live, _FLAT)[0], live)
    _hold(objective, point, held)
    if (axes := terminations.axes) is not None:
        advance(objective, point, -np.einsum("lkj,lki,li->lj", axes, axes, point.gradient), live)


def _judge(objective: MarginalObjective, start: np.ndarray, point: Point) -> Terminations:
    """Beside a variance of 0 its correlations mean nothing. They are held too, so that the rest is identified."""
    while True:
        terminations = judge(objective, np.where(objective.held, point.q, start), point)
        blamed = (terminations.heading != 0) & ~objective.held & objective.problem.spreads
        loose = np.isin(terminations.cause, ["ridge", "runaway"]) & objective.held.any(axis=1) & blamed.any(axis=1)
        if not loose.any():
            return terminations
        _hold(objective, point, objective.held | (loose[:, None] & blamed & (np.cumsum(blamed, axis=1) == 1)))
        polish(objective, point, loose)
