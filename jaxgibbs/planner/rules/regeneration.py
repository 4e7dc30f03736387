"""The rule for flags above counts: a flag takes another value, and the counts below it are drawn from their new laws.

Given its counts a flag can hardly change: it cannot go off above a count that is not 0, nor on above many zeros. Here
the laws of the fresh counts cancel in the Metropolis ratio, which leaves the flag's prior and the data. A flag is in
doubt only where the data say little about its counts, and there such proposals succeed.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sparse
from jax import lax

from jaxgibbs.analysis.cost import operations
from jaxgibbs.analysis.latents import Declined, bounds_of, cell_numbers, leaves_of
from jaxgibbs.analysis.paths import reads, units_of
from jaxgibbs.analysis.priors import law_draw
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.linear import Part
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.library.records import Array
from jaxgibbs.mcmc.schedule import Clock
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.planner.candidate import Candidate, Proposals
from jaxgibbs.planner.update import Move, Tuning, Update

_VARIATE, _TYPICAL_DEPTH = 100, 4  # operations for a fresh count, and generations that a change reaches


def _units(terms: Sequence[Node], latents: Sequence[Latent]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The independent unit, such as a site, of each cell and of each row. A row that reads no cell has -1."""
    try:
        matrices = reads(terms, latents)
    except Declined:
        return np.zeros(sum(p.leaf.size for p in latents), int), [np.zeros(term.size, int) for term in terms]
    unit = units_of(sparse.vstack(matrices, format="csr"))
    return unit, [np.where(np.diff(m.indptr) > 0, unit[np.r_[m.indices, 0][m.indptr[:-1]]], -1) for m in matrices]


class Regenerate(Update):
    """In each unit one flag gets a random value, and every count whose law changes by that is drawn from its new law.

    The move back finds the same laws changed. Half of the proposals keep the variables that do not read a flag
    themselves, so that a flag of one year need not redraw all the later years.
    """

    name = "regeneration"
    title = "proposals of a flag with fresh counts below it"
    crosses_modes = True
    method = "A proposal of a flag draws the counts below it from their priors, and is accepted as the data allow."

    def __init__(self, model: ModelView, flags: Sequence[Latent], draws: dict[Latent, Node], most_rounds: int) -> None:
        self.latents, self._flags, self._draws = [*flags, *draws], flags, draws
        self._laws = {p: [value.flat(p.rows) for value in p.prior.law.values] for p in draws}
        self._indirect = [p for p in draws if p.prior.leaves.isdisjoint(leaves_of(flags))]
        terms, moving = model.terms(self.latents), leaves_of(self.latents)
        unit, owners = _units(terms, self.latents)
        self._count, size = int(unit.max()) + 1, sum(p.leaf.size for p in flags)

        def by_unit(chosen: Collection[Node]) -> Node:
            parts = [Part.whole(term, own) for term, own in zip(terms, owners, strict=True) if term in chosen]
            parts = [part.subset(np.flatnonzero(part.target >= 0)) for part in parts]
            return linear.add_up(linear.split(parts, moving)[0], self._count)

        self._judged = by_unit(set(terms) - {p.prior.density for p in draws})
        self._kept = by_unit({p.prior.density for p in self._indirect})
        places, numbers = np.empty(size, int), np.bincount(unit[:size], minlength=self._count)
        for cells in g.groups(unit[:size]).values():
            places[cells] = np.arange(cells.size)
        self._place, self._numbers = g.constant(places), g.constant(numbers)
        self._rounds = min(int(numbers.max()), most_rounds)
        self._unit, self._cells = Index.of(unit), g.concat([p.leaf for p in self.latents])
        self._bounds, laws = bounds_of(self.latents), [node for own in self._laws.values() for node in own]
        tables = self._place, self._numbers, self._unit, *self._bounds
        self.needs = [self._judged, self._kept, self._cells, *draws.values(), *laws, *tables]

    @property
    def cost(self) -> float:
        drawing = operations(self._draws.values()) + _VARIATE * self._cells.size
        return self._rounds * (2 * operations([self._judged, self._kept]) + _TYPICAL_DEPTH * drawing)

    def _values(self, x: Array) -> dict[Leaf, Array]:
        return {leaf: x[at[0] : at[-1] + 1] for leaf, at in cell_numbers(self.latents).items()}

    def _regenerated(self, ev: Evaluator, flags: Array, deep: Array, noise: RandomStream) -> tuple[Array, Array]:
        """All cells, and which of them are out of bounds.

        Each turn draws with the same random numbers, so it settles one more generation, until nothing changes.
        """
        old, (lower, upper) = ev(self._cells), map(ev, self._bounds)
        laws = {p: [ev(node) for node in own] for p, own in self._laws.items()}

        def turn(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            number, _, x, _ = state
            there, parts = ev.given(self._values(x)), [flags]
            there.stream = noise.at(0)
            for latent, draw in self._draws.items():
                pairs = zip(self._laws[latent], laws[latent], strict=True)
                differs = jnp.concatenate([there(node) != before for node, before in pairs]).reshape(-1, latent.rows)
                redrawn = jnp.any(differs, axis=0) & (deep | (latent not in self._indirect))
                parts.append(jnp.where(redrawn, there(draw), ev(latent.leaf)))
            new = jnp.concatenate(parts)
            inside = (new >= lower) & (new <= upper) & (new < jnp.inf)
            new = jnp.where(inside, new, old)
            return number + 1, jnp.any(new != x), new, ~inside

        first = jnp.int32(0), jnp.array(True), old.at[: flags.size].set(flags), jnp.zeros(old.shape, bool)
        return lax.while_loop(lambda state: state[1] & (state[0] <= old.size), turn, first)[2:]

    def _round(self, ev: Evaluator, noise: RandomStream) -> Array:
        old, size, deep = ev(self._cells), self._place.size, noise.uniform() < 0.5
        chosen = ev.take(jnp.floor(noise.uniform((self._count,)) * ev(self._numbers)), self._unit)[:size]
        lower, upper = (ev(end)[:size] for end in self._bounds)
        proposed = jnp.minimum(lower + jnp.floor(noise.uniform((size,)) * (upper - lower + 1)), upper)
        flags = jnp.where(chosen == ev(self._place), proposed, old[:size])
        new, outside = self._regenerated(ev, flags, deep, noise.split())
        there = ev.given(self._values(new))
        gain = there(self._judged) - ev(self._judged) + jnp.where(deep, 0.0, there(self._kept) - ev(self._kept))
        possible = (ev.segment(ev.as_float(outside), self._unit, self._count) == 0) & (gain < jnp.inf)
        return jnp.where(ev.take(possible & (-noise.exponential((self._count,)) < gain), self._unit), new, old)

    def step(self, ev: Evaluator, tuning: Tuning, noise: RandomStream, clock: Clock) -> Move:
        stream = noise.split()

        def again(k: Array, x: Array) -> Array:
            return self._round(ev.given(self._values(x)), stream.at(k))

        return Move(self._values(lax.fori_loop(0, self._rounds, again, ev(self._cells))))


@dataclass(frozen=True)
class Regeneration:
    """Proposes that move for some `flags`, with those of the free counts that descend from them."""

    flags: Sequence[Latent]
    most_rounds: int  # in a sweep, where a unit has several flags
    name = "proposal with fresh counts"

    def propose(self, model: ModelView, free: Sequence[Latent]) -> Proposals:
        draws: dict[Latent, Node] = {}
        waiting, above = {p: draw for p in free if (draw := law_draw(p))}, leaves_of(self.flags)
        while below := [p for p in waiting if p.prior.leaves & above]:
            draws |= {p: waiting.pop(p) for p in below}
            above |= leaves_of(below)
        if draws:
            build = functools.partial(Regenerate, model, self.flags, draws, self.most_rounds)
            yield Candidate([*self.flags, *draws], build, assists=[*self.flags, *draws])
