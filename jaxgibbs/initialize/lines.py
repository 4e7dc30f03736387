"""Searches along many lines at once, with no gradient and no notion of scale.

A `Score` takes steps with the axes (candidate, lane, line) and gives their heights: minus infinity where a step is
invalid. The number of evaluations is fixed, so one line's result does not depend on the others.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

Score = Callable[[np.ndarray], np.ndarray]

RATIO, LONGEST = 25.0, 25.0**6
LOG_RATIO, LONGEST_LOG = 0.4, 60.0  # for a log or a logit, which has a scale of its own
_RUNGS = RATIO ** np.arange(-4, 7)
_LOG_RUNGS = LONGEST_LOG * LOG_RATIO ** np.arange(8)[::-1]
_MOST_HILLS = 4  # as many as there are chains by default
ROUNDING = 1e-6  # of a log density
_SHOULDER = 0.05  # of the rise, and of the log density of each row


def ladder(phase: np.ndarray, logarithmic: bool) -> np.ndarray:
    """Steps of every magnitude and both signs, in rising order around 0. `phase`, from 0 to 1, moves the rungs."""
    rungs = (_LOG_RUNGS if logarithmic else _RUNGS)[:, None, None] * (LOG_RATIO if logarithmic else 1 / RATIO) ** phase
    return np.concatenate([-rungs[::-1], np.zeros_like(rungs[:1]), rungs])


def pick(x: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    return np.take_along_axis(x, candidate[None], axis=0)[0]


def _highest(steps: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Ties go to the shortest step."""
    return np.where(heights == heights.max(axis=0), np.abs(steps), np.inf).argmin(axis=0)


def summit(score: Score, steps: np.ndarray, heights: np.ndarray, rows: np.ndarray, zooms: int) -> np.ndarray:
    """The step to the top of each line, refined `zooms` times from a ladder and its heights.

    `rows` counts the terms of a height. Where the line levels out, the step ends at the shoulder: from further
    out nothing would lead back.
    """
    here = heights[len(steps) // 2]
    for _ in range(zooms):
        top = _highest(steps, heights)
        x, y = pick(steps, top), pick(heights, top)
        below = np.where(steps < x, steps, -np.inf).argmax(axis=0)
        above = np.where(steps > x, steps, np.inf).argmin(axis=0)
        a, b = np.minimum(pick(steps, below) - x, 0), np.maximum(pick(steps, above) - x, 0)
        fall_a, fall_b = y - pick(heights, below), y - pick(heights, above)
        vertex = np.nan_to_num(0.5 * (b * b * fall_a - a * a * fall_b) / (b * fall_a - a * fall_b))  # of a parabola
        new = x + np.array([0.5 * a, 0.2 * a, np.clip(vertex, a, b), 0.2 * b, 0.5 * b])
        steps, heights = np.concatenate([steps, new]), np.concatenate([heights, score(new)])
    top = _highest(steps, heights)
    x, y = pick(steps, top), pick(heights, top)
    level = heights >= y - _SHOULDER * np.minimum(y - here, rows)
    shoulder = pick(steps, np.where(level, np.abs(steps), np.inf).argmin(axis=0))
    return np.where(np.abs(shoulder) < 0.5 * np.abs(x), shoulder, x)


def nth_hill(heights: np.ndarray, turn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many local maxima each line has, up to a few of the highest, and the place of the one whose `turn` it is.

    They are counted from the left, so that lines which are much alike take different ones for different turns.
    """
    rises = np.diff(heights, axis=0)
    tops = np.where((rises[:-1] > ROUNDING) & (rises[1:] < -ROUNDING), heights[1:-1], -np.inf)
    is_hill = (tops > -np.inf) & (tops >= np.sort(tops, axis=0)[-_MOST_HILLS])
    count = is_hill.sum(axis=0)
    return count, 1 + (np.cumsum(is_hill, axis=0) > turn % np.maximum(count, 1)).argmax(axis=0)


def furthest(steps: np.ndarray, heights: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """The last of some lengthening steps before the height first falls below a floor, or else the first step."""
    return pick(steps, np.maximum(np.logical_and.accumulate(heights >= floor).sum(axis=0) - 1, 0))
