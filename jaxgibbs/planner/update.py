"""An update: one step of the sweep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgibbs.analysis.cost import operations
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.library.records import Array
from jaxgibbs.mcmc.schedule import Clock
from jaxgibbs.numerics.random_stream import RandomStream

Tuning = dict[str, Any]


@dataclass(frozen=True)
class Move:
    """New values. If not `valid`, the update met a state with no density and the run stops."""

    values: dict[Leaf, Array]
    valid: Any = True
    tuning: Tuning = field(default_factory=dict)


class Update:
    """A Markov kernel that leaves the posterior invariant. It writes `latents` and may integrate others out."""

    name: str  # keys its stored parameters, so it never changes
    version = 1  # rises whenever those parameters change their meaning
    title: str  # what it does to its latents, in a printed plan
    method = ""  # what its kind of update is, for a reader who knows JAGS
    is_exact = False  # draws from the conditional itself, so that no reason for lacking a faster update is shown
    latents: Sequence[Latent]
    needs: Sequence[Node | Index]  # every node and table that `step` evaluates
    partners: Sequence[Update] = ()  # set by the scheduler: redraw what this one sums out; `step` sees their tuning
    watched: Update | None = None  # one whose tuning `step` sees under this name
    statistics: Sequence[str] = ()  # the entries of its tuning that a fit records
    pools: Sequence[int] = ()  # the ends of the windows at which `retune` is needed, from `schedule.ENDS`
    failure = "met a state that has no density"

    @property
    def cost(self) -> float:
        """The operations of one sweep, with a typical number of turns for each loop."""
        return operations(self.needs)

    def measured_cost(self, statistics: Mapping[str, float]) -> float:
        """The cost, given the means of its `statistics` in a run."""
        return self.cost

    def stranded(self, tuning: Tuning) -> tuple[np.ndarray, np.ndarray] | None:
        """Which chains sit in a mode of no weight, and the chain of each data set that they should restart from."""
        return None

    def initial_tuning(self) -> Tuning:
        return {}

    def step(self, ev: Evaluator, tuning: Tuning, noise: RandomStream, clock: Clock) -> Move:
        raise NotImplementedError

    def retune(self, xp: Any, tuning: Tuning, clock: Clock) -> Tuning:
        """At the end of a window of warm-up. Every array has the leading axes (data set, chain)."""
        return tuning


def all_finite(values: dict[Leaf, Any]) -> Any:
    return jnp.all(jnp.isfinite(jnp.concatenate(list(values.values()))))
