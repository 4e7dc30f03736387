"""An update: one step of the sweep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import jax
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

_Parameters = TypeVar("_Parameters", covariant=True)
_Cache = TypeVar("_Cache", covariant=True)
_Diagnostics = TypeVar("_Diagnostics", covariant=True)
_Adaptation = TypeVar("_Adaptation", covariant=True)


class Tuning(NamedTuple, Generic[_Parameters, _Cache, _Diagnostics, _Adaptation]):
    """What an update keeps for one chain between sweeps. Each part is a named tuple of arrays, or None."""

    parameters: _Parameters  # steer the move; the sweep holds them fixed once warm-up ends
    cache: _Cache  # spares the next move some work
    diagnostics: _Diagnostics  # describe the latest move; a fit records them
    adaptation: _Adaptation  # what warm-up has seen; it steers nothing afterwards, and is then no longer stored


UNTUNED: Tuning = Tuning(None, None, None, None)


@dataclass(frozen=True)
class Move:
    """New values. If not `valid`, the update met a state with no density and the run stops."""

    values: dict[Leaf, Array]
    valid: bool | jax.Array = True
    tuning: Tuning | None = None  # None if it is unchanged


class Update:
    """A Markov kernel that leaves the posterior invariant. It writes `latents` and may integrate others out."""

    name: str  # keys its stored parameters, so it never changes
    version = 1  # rises whenever those parameters change their meaning
    title: str  # what it does to its latents, in a printed plan
    method = ""  # what its kind of update is, for a reader who knows JAGS
    is_exact = False  # draws from the conditional itself, so that no reason for lacking a faster update is shown
    crosses_modes = False  # chains without it may agree and all be wrong, so warm-up never trades it for plain updates
    is_uneven = False  # its loops are much longer in some chains than in others, so they are best run singly
    draws_tails = False  # its values may lie closer to an edge than floats can, so no other update may move them
    latents: Sequence[Latent]
    needs: Sequence[Node | Index]  # every node and table that `step` evaluates
    partners: Sequence[Update] = ()  # set by the scheduler: they redraw what this one sums out
    pools: Sequence[int] = ()  # the ends of the windows at which `retune` is needed, from `schedule.ENDS`
    failure = "met a state that has no density"

    @property
    def cost(self) -> float:
        """The operations of one sweep, with a typical number of turns for each loop."""
        return operations(self.needs)

    def measured_cost(self, diagnostics: Mapping[str, float]) -> float:
        """The cost, given the means of its diagnostics in a run."""
        return self.cost

    def stranded(self, tuning: Tuning) -> tuple[np.ndarray, np.ndarray] | None:
        """Which chains sit in a mode of no weight, and the chain of each data set that they should restart from."""
        return None

    def initial_tuning(self) -> Tuning:
        return UNTUNED

    def from_inits(self, tuning: Tuning) -> Tuning:
        """Its initial tuning where the user has given initial values of its latents."""
        return tuning

    def publish(self, parameters: Any, clock: Clock) -> dict[Leaf, Array]:
        """The values of leaves that stand for its parameters, in its own nodes or in those of other updates."""
        return {}

    def step(self, ev: Evaluator, tuning: Tuning, noise: RandomStream, clock: Clock) -> Move:
        raise NotImplementedError

    def retune(self, xp: Any, tuning: Tuning, clock: Clock) -> Tuning:
        """At the end of a window of warm-up. Every array has the leading axes (data set, chain)."""
        return tuning


def all_finite(values: Mapping[Leaf, Array]) -> jax.Array:
    return jnp.all(jnp.isfinite(jnp.concatenate(list(values.values()))))


def like(new: Any, old: Any) -> Any:
    """A tree of arrays in the dtypes of another, as the branches of a condition and the turns of a loop need."""
    return jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), new, old)
