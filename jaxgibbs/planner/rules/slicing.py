"""The fallback rule: slice sampling, one coordinate at a time, which needs nothing but the density."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgibbs.analysis.colouring import Colouring
from jaxgibbs.analysis.cost import operations
from jaxgibbs.analysis.latents import bounds_of
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.kernels import hmc
from jaxgibbs.kernels.noise import Noise
from jaxgibbs.kernels.schedule import Clock
from jaxgibbs.kernels.slice import PROBES, learn_width, slice_move
from jaxgibbs.planner.candidate import Candidate, Proposals
from jaxgibbs.planner.update import Move, Tuning, Update
from jaxgibbs.program.coordinates import Coordinates, dimension

Trouble = Callable[[Tuning, Clock], Any]


class Slice(Update):
    """Slice sampling of each coordinate given the others, one colour at a time."""

    name = "slice"
    method = "Slice sampling moves one cell at a time, as in JAGS, and is slow where unknowns are strongly correlated."

    def __init__(self, model: ModelView, pieces: Sequence[Piece]) -> None:
        self.pieces, self._whole = pieces, pieces[0].discrete
        self._coordinates = coordinates = Coordinates(pieces)
        self._inverse, self._bounds = coordinates.inverse, bounds_of(pieces) if self._whole else ()
        edges = [g.apply("penalty", chart.inside) for chart in coordinates.charts.values()]
        off_edge = [model.off_edge(piece) for piece in pieces]
        self._movable = g.concat(
            [own if own.leaves else g.literal(1, dimension(p)) for p, own in zip(pieces, off_edge, strict=True)]
        )
        tails = [g.apply("penalty", own) for own in off_edge if own.leaves]
        terms = [*coordinates.terms([*model.terms(pieces), *tails]), *edges]
        self._colouring = Colouring(terms, {coordinates.leaf: np.arange(coordinates.leaf.size)})
        self.title = f"{'discrete ' * self._whole}slice sampling{self._colouring.words}"
        self.needs = [*self._colouring.needs, self._inverse, *self._bounds, *coordinates.values.values()]
        self.needs += [self._movable] if tails else []

    @property
    def cost(self) -> float:
        probe = operations([self._colouring.density], [self._coordinates.leaf]) + 20 * self._coordinates.leaf.size
        return operations(self.needs) + self._colouring.count * PROBES * probe

    def initial_tuning(self) -> Tuning:
        return {"width": np.full(self._coordinates.leaf.size, 4.0 if self._whole else 1.0)}

    def step(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> Move:
        leaf, density, start = self._coordinates.leaf, self._colouring.density, ev(self._inverse)
        bounds = [ev(bound) for bound in self._bounds]
        ev.hoist([density], [leaf])
        movable = ev(self._movable) != 0 if self._movable.leaves else None

        def log_density(q: Any) -> Any:
            inside = jnp.clip(q, *bounds) if bounds else q
            return jnp.where(inside == q, ev.given({leaf: inside})(density), -jnp.inf)

        def move(noise: Noise, active: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
            (q, valid), active = state, active if movable is None else active & movable
            shift, fine = slice_move(noise, lambda shift: log_density(q + shift), tuning["width"], active, self._whole)
            return q + shift, valid & fine

        q, valid = self._colouring.each(ev, noise, move, (start, jnp.array(True)))
        width = learn_width(tuning["width"], q - start, clock.number, clock.warmup, 2.0 if self._whole else 1e-30)
        moved = ev.given({leaf: q})
        return Move({own: moved(node) for own, node in self._coordinates.values.items()}, valid, {"width": width})


class StandbySlice(Slice):
    """Slices for unknowns of a gradient block, made only `when` that block's tuning shows that it needs help."""

    name = "standby_slice"

    def __init__(self, model: ModelView, pieces: Sequence[Piece], block: Update, when: Trouble) -> None:
        super().__init__(model, pieces)
        self._when = when
        self.watched, self.title = block, f"{self.title}, if the gradient block struggles"

    @property
    def cost(self) -> float:
        return 0.0

    def step(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> Move:
        def moved() -> tuple[Any, ...]:
            move = Slice.step(self, ev.given({}), tuning, noise, clock)
            return [move.values[piece.leaf] for piece in self.pieces], move.valid, move.tuning["width"]

        still = [ev(piece.leaf) for piece in self.pieces], jnp.array(True), tuning["width"]
        values, valid, width = lax.cond(self._when(tuning["watched"], clock), moved, lambda: still)
        return Move({piece.leaf: x for piece, x in zip(self.pieces, values, strict=True)}, valid, {"width": width})


@dataclass(frozen=True)
class Slicing:
    """Proposes one update of all the free pieces, which are all discrete or all continuous."""

    standby_for: Candidate | None = None  # a gradient block, which the update then only helps out
    when: Trouble = hmc.struggles
    name = "slice sampling"

    def propose(self, model: ModelView, free: Sequence[Piece]) -> Proposals:
        if block := self.standby_for:
            yield Candidate(free, lambda: StandbySlice(model, free, block.update, self.when), assists=free)
        else:
            yield Candidate(free, functools.partial(Slice, model, free))
