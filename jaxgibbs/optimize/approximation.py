"""Draws of the unknowns at an optimum or around it, from which predictions are made as from a fit."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import numpy as np

from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.backend.target import suited, using
from jaxgibbs.compiled.draws import map_draws
from jaxgibbs.errors import ModelError
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.optimize.marginal import MarginalObjective
from jaxgibbs.optimize.optima import End
from jaxgibbs.optimize.problem import Problem
from jaxgibbs.optimize.report import Report
from jaxgibbs.optimize.smoothing import EXACT


@dataclass(frozen=True)
class Approximation:
    """Of one data set whose search had this `end`. Its methods give whole variables, with the draws first."""

    problem: Problem
    unknowns: Report
    end: End

    def states(self, count: int, seed: int) -> dict[str, np.ndarray]:
        """The discrete unknowns, from their law given the data and the optimum."""
        q, effects = self.end.q, self.end.effects
        modes = np.broadcast_to(effects.modes, (count, effects.modes.size)) if effects else None
        return self._states(np.broadcast_to(q, (count, q.size)), modes, np.random.default_rng(seed))

    def normal(self, count: int, seed: int) -> dict[str, np.ndarray]:
        """The parameters come in mirrored pairs, so their mean is the estimate. Latent nodes are drawn given each."""
        rng, end = np.random.default_rng(seed), self.end
        if end.axes is None or np.isnan(end.axes).any():
            raise ModelError("an estimate without standard errors has no normal approximation", None, "Use sample().")
        half = rng.standard_normal(((count + 1) // 2, end.q.size)) @ end.axes
        q = end.q + np.concatenate([half, -half])[:count]
        effects = self._effects(q, end.effects.modes, rng) if end.effects else None
        return self.unknowns.shaped(self.unknowns.at(q, effects, np.zeros(count, int))) | self._states(q, effects, rng)

    def _effects(self, q: np.ndarray, modes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        with using(suited([self.problem.arguments.load(1)])), precision_scope("float64"), np.errstate(all="ignore"):
            objective = MarginalObjective(self.problem, 1)
            objective.begin(modes[None])
            found = np.concatenate([objective.draw_effects(own[None], rng.normal(size=(1, modes.size))) for own in q])
        if np.isnan(found).any():
            problem = "the normal approximation reaches parameters at which the effects have no mode"
            raise ModelError(problem, None, "The data say too little for it. Use sample().")
        return found

    def _states(self, q: np.ndarray, effects: np.ndarray | None, rng: np.random.Generator) -> dict[str, np.ndarray]:
        problem, count, found = self.problem, len(q), dict[str, np.ndarray]()
        if not (latents := [latent for own in problem.sums for latent in own.latents]):
            return found

        def draw(ev: Evaluator, number: jax.Array, words: jax.Array) -> list[jax.Array]:
            noise = RandomStream.from_words(words).at(number)
            ev = ev.given({leaf: ev(node) for leaf, node in problem.values.items()})
            ev = ev.given({latent.leaf: jax.numpy.full(latent.leaf.size, np.nan) for latent in latents})
            drawn = {leaf: x for own in problem.sums for leaf, x in own.draw(ev, noise.split()).items()}
            return [drawn[latent.leaf] for latent in latents]

        given = {problem.leaf: q, problem.smoothing.widths: np.full((count, problem.smoothing.widths.size), EXACT)}
        if problem.integral and effects is not None:
            given[problem.integral.effects.leaf] = effects
        sources = {leaf: (x, np.arange(leaf.size)) for leaf, x in given.items()}
        results = map_draws(draw, problem.arguments, problem.work, sources, count, int(rng.integers(2**62)))
        for latent, x in zip(latents, results, strict=True):
            whole = found.setdefault(latent.name, np.full((count, *latent.statement.array.shape), np.nan))
            whole.reshape(count, -1)[:, latent.cells] = x
        return found
