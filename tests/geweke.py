"""Geweke's joint-distribution test, with independent replicates in place of one long chain.

If (theta, y) is a draw from the model, theta is an exact draw from the posterior given y. A correct sweep therefore
leaves the law of (theta, y) as it is, whatever its tuning and however slowly it mixes.
"""

from dataclasses import dataclass, replace

import jax
import numpy as np
import scipy.stats
from geweke_models.tools import awkward
from quick_compilation import QUICK

from jaxgibbs.backend import lapack
from jaxgibbs.backend.compile import _lower, precision_scope
from jaxgibbs.compiled.model import Compiled
from jaxgibbs.compiler.relations import Library
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.io.data import Data
from jaxgibbs.language.parser import parse
from jaxgibbs.library.registry import DISTRIBUTIONS, FUNCTIONS
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.planner.sweep import Sweep

LANES, SWEEPS = 4000, 4
FALSE_ALARM = 1e-5


@dataclass(frozen=True)
class Outcome:
    """`z` is the largest standardised change of any statistic, which a correct sweep keeps below `limit`."""

    z: float
    limit: float
    worst: str
    moved: dict  # for each latent that was updated, the share of lanes in which it changed
    faults: int


class Experiment:
    """`simulate(rng, lanes)` gives the fixed data, and each lane's true unknowns and observations."""

    def __init__(self, code, simulate, plain=()):
        self.rng = np.random.default_rng(1)
        fixed, self.truth, self.observed = (
            {name: np.asarray(x, float) for name, x in part.items()} for part in simulate(self.rng, LANES)
        )
        data, library = Data(fixed | self.observed), Library(FUNCTIONS, DISTRIBUTIONS)
        self.compiled = Compiled(parse(code, None), data, library, plain, list(self.observed))
        self.plan = self.compiled.plan

    def run(self, only=None, tune=awkward):
        """Runs the sweep, or `only` the updates with that in their title, with the parameters that `tune` gives."""
        plan = self.plan
        if only:
            chosen = [update for update in plan.updates if only in update.title]
            plan = replace(plan, updates=tuple(u for update in chosen for u in (update, *update.partners)))
        assert plan.updates, self.plan
        sweep = Sweep(plan, {}, None, np.arange(LANES))
        before = {
            latent.leaf: self.truth[latent.name].reshape(LANES, -1)[:, latent.cells] for latent in plan.joint.latents
        }
        tuning = {
            key: own._replace(parameters=tune(own.parameters, np.random.default_rng(3)))
            for key, own in sweep.blank()["tuning"].items()
        }

        def lane(values, data, words):
            stream, state = RandomStream.from_words(words), {"values": values, "tuning": tuning, "fault": np.int32(0)}
            first = np.int32(13)  # so that a sweep of HMC's small steps is among them

            def step(k, state):
                return sweep.sweep(state, sweep.shared | data, stream.at(k), first + k, np.int32(0))

            state = jax.lax.fori_loop(np.int32(0), np.int32(SWEEPS), step, state)
            return state["values"], state["fault"]

        words = np.random.default_rng(2).integers(2**32, size=(LANES, 2), dtype=np.uint32)
        with precision_scope("float64"):
            inputs = sweep.keyed(before), sweep.batched, words
            lowered = _lower(jax.jit(jax.vmap(lane)).trace(*inputs), lapack.rules())
            program = lowered.compile(QUICK)
            values, faults = jax.device_get(program(*inputs))
        after = sweep.values({"values": values})
        moved = {
            latent.label: float(np.mean(np.any(np.abs(after[latent.leaf] - before[latent.leaf]) > 1e-9, axis=1)))
            for update in plan.updates
            for latent in update.latents
        }
        return Outcome(*largest_change(self._columns(before), self._columns(after)), moved, int(np.sum(faults != 0)))

    def _columns(self, values):
        """Unknowns, observations, and the log density of each factor, which is sensitive to how they go together."""
        joint, ev = self.plan.joint, Evaluator.on_host(values)
        blocks = {latent.label: values[latent.leaf] for latent in joint.latents}
        blocks |= {name: x.reshape(LANES, -1) for name, x in self.observed.items()}
        for k, factor in enumerate(joint.sampled):
            density = np.broadcast_to(ev(factor.checked), (LANES, factor.rows.size))
            blocks[f"log density {k} of {factor.statement.array.name}"] = density.sum(axis=1, keepdims=True)
        return {f"{name} #{j + 1}": x[:, j] for name, x in blocks.items() for j in range(min(x.shape[1], 8))}


def largest_change(before, after):
    """Over the products of two of: 1, each column's rank, and its square. Also the limit, and the statistic's name."""
    pooled = np.array([np.r_[before[name], after[name]] for name in before]).T
    # Ties must survive the rounding in a transform and its inverse.
    with np.errstate(over="ignore"):
        ranks = scipy.stats.rankdata(np.nan_to_num(pooled).astype(np.float32), axis=0) / len(pooled) - 0.5
    columns = np.c_[np.ones(len(pooled)), ranks, ranks**2 - np.mean(ranks**2, axis=0)]
    names = ["1", *before, *(f"({name})^2" for name in before)]
    a, b = np.split(columns, 2)
    squares = (a * a).T @ (a * a) + (b * b).T @ (b * b) - 2 * (a * b).T @ (a * b)
    z = np.abs(b.T @ b - a.T @ a) / np.sqrt(np.maximum(squares, 1e-6))
    i, j = np.unravel_index(z.argmax(), z.shape)
    limit = scipy.stats.norm.isf(FALSE_ALARM / (len(names) * (len(names) + 1)))
    return float(z.max()), float(limit), f"{names[i]} * {names[j]}"
