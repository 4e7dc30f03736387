"""Draws from the normal approximation at an optimum, which give predictions the uncertainty of the estimate."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.errors import ModelError
from jaxgibbs.optimize.marginal import MarginalObjective
from jaxgibbs.optimize.optima import End
from jaxgibbs.optimize.problem import Problem
from jaxgibbs.optimize.report import Report


def normal_draws(problem: Problem, unknowns: Report, end: End) -> Callable[[int, int], dict[str, np.ndarray]] | None:
    """A function of the count and the seed, or None if the end has no standard errors."""
    return None if end.axes is None or np.isnan(end.axes).any() else functools.partial(_draw, problem, unknowns, end)


def _draw(problem: Problem, unknowns: Report, end: End, count: int, seed: int) -> dict[str, np.ndarray]:
    """The parameters come in mirrored pairs, so their mean is the estimate. The effects are drawn given each."""
    rng, effects = np.random.default_rng(seed), None
    half = rng.standard_normal(((count + 1) // 2, problem.size)) @ end.axes
    q = end.q + np.concatenate([half, -half])[:count]
    with precision_scope("float64"), np.errstate(all="ignore"):
        if end.effects:
            objective, size = MarginalObjective(problem, 1), end.effects.modes.size
            objective.begin(end.effects.modes[None])
            effects = np.concatenate([objective.draw_effects(own[None], rng.standard_normal((1, size))) for own in q])
            if np.isnan(effects).any():
                problem_text = "the normal approximation reaches parameters at which the effects have no mode"
                raise ModelError(problem_text, None, "The data say too little for it. Use sample().")
        return unknowns.shaped(unknowns.at(q, effects, np.zeros(count, int)))
