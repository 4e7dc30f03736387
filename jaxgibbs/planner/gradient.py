"""The rule for smooth continuous unknowns with no exact update: Hamiltonian Monte Carlo on all of them together."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.fusion import fuse_predictors
from jaxgibbs.graph.grids import total_in_grids
from jaxgibbs.graph.nodes import Node
from jaxgibbs.kernels import hmc, schedule
from jaxgibbs.kernels.noise import Noise
from jaxgibbs.kernels.schedule import Clock
from jaxgibbs.planner import conjugate, gaussian
from jaxgibbs.planner.board import Board, Declined, Move, Tuning, Update, leaves_of, where
from jaxgibbs.planner.collapse import Collapse, Tables
from jaxgibbs.planner.colours import blocks
from jaxgibbs.planner.rescaling import FIRST_INFORMATION, choose_effects
from jaxgibbs.planner.spare import Spare
from jaxgibbs.program.coordinates import dimension
from jaxgibbs.program.tethers import TetheredCoordinates, is_tetherable

NAME = "gradient block"
_FEW = 4  # parameters of priors and precisions, up to which slices are cheaper
_LONG_CHAIN = 100
_SMALL_MATRIX = 5


class Gradient(Update):
    """A position holds the coordinates of the ordinary pieces, and then the whitened ones of the effects."""

    name = "hmc"
    statistics, pools = ("diverging", "n_steps"), schedule.ENDS

    def __init__(self, board: Board, pieces: Sequence[Piece], collapses: Sequence[Collapse]) -> None:
        self.pieces, hidden = pieces, [piece for collapse in collapses for piece in collapse.pieces]
        self.partners = self._collapses = collapses
        bounding = frozenset().union(*(piece.prior.edges for piece in pieces))
        self.tied_by_bounds = [piece for piece in pieces if piece.leaf in bounding]
        self._effects = effects = choose_effects([p for p in pieces if p.leaf not in bounding], leaves_of(hidden))
        ordinary = [piece for piece in pieces if not effects or piece not in effects.pieces]
        self._parts = parts = [TetheredCoordinates(ordinary), *([effects.own] if effects else [])]
        self._values = {leaf: node for part in parts for leaf, node in part.values.items()}
        self._moving = [part.leaf for part in parts] + ([effects.probed] if effects else [])
        own, seen = (
            g.Substitution(self._values),
            g.Substitution(self._values | (effects.seen.values if effects else {})),
        )
        priors = {term for piece in pieces if piece not in ordinary for term in piece.prior.terms}
        every = board.terms([*pieces, *hidden])
        terms = [term for term in every if term not in priors]
        nodes: list[Node] = []
        for collapse in collapses:
            tables = collapse.tables(terms, leaves_of(pieces))
            terms, nodes = tables.rest, nodes + tables.nodes
        terms = [*map(seen, terms), *(own(term) for term in every if term in priors)]
        terms += [chart.log_jacobian for part in parts for chart in part.charts.values()]
        self._roots = fuse_predictors([linear.varying_sum(terms, frozenset(self._moving)), *map(seen, nodes)])
        self._roots[0] = total_in_grids(self._roots[0], frozenset(self._moving))
        self._tables = [Tables(self._roots[2 * k + 1 : 2 * k + 3], []) for k in range(len(collapses))]
        self._system = (
            [root and own(root) for root in (*effects.system.matrix, effects.system.shift)] if effects else []
        )
        self._roots += [root for root in self._system if root]
        self._inverses = [part.inverse for part in parts if part.pieces]
        self._inside = g.all_of(part.inside for part in parts)
        # If no other update changes this density, a trajectory can start from the last one's gradient.
        summed = [piece for collapse in collapses if collapse.is_complete for piece in collapse.pieces]
        self._alone = board.blanket([*pieces, *hidden]) <= leaves_of([*pieces, *summed])
        self.needs = [
            *self._roots,
            *self._inverses,
            self._inside,
            *self._values.values(),
            *(effects.needs if effects else []),
        ]
        self._size = size = sum(part.leaf.size for part in parts)
        self.title = f"Hamiltonian Monte Carlo on {size} coordinate{'s' * (size > 1)}"
        for words, group in (("summed out", hidden), ("rescaled", effects.pieces if effects else [])):
            self.title += f", with {', '.join(dict.fromkeys(piece.name for piece in group))} {words}" * bool(group)

    def initial_tuning(self) -> Tuning:
        last = {name: np.zeros(self._size) for name in ("position", "gradient", "coordinates")}
        flags = {"known": np.zeros((), bool), "diverging": np.zeros((), bool), "n_steps": np.zeros((), np.int32)}
        effects = self._effects.initial_tuning() if self._effects else {}
        scale = np.where(np.arange(self._size) < self._parts[0].leaf.size, 1.0, FIRST_INFORMATION**0.5)
        return (
            hmc.initial_tuning(self._size) | {"scale": scale} | effects | last | flags | {"log_density": np.zeros(())}
        )

    def _log_density(self, ev: Evaluator, position: Any, offset: Any) -> tuple[Any, Any]:
        """Also gives the effects, which their children see moved by the offset."""
        count, effects, value = self._parts[0].leaf.size, self._effects, jnp.zeros((), position.dtype)
        ev, drawn = ev.given({self._parts[0].leaf: position[:count]}), position[count:]
        if effects:
            factors = effects.factors(ev, self._system)
            drawn, value = factors.colour(drawn), -0.5 * factors.log_determinant
            ev = ev.given({effects.leaf: drawn, effects.probed: drawn + offset})
        pairs = zip(self._collapses, self._tables, strict=True)
        return value + ev(self._roots[0])[0] + sum(
            collapse.log_marginal(ev, tables) for collapse, tables in pairs
        ), drawn

    def _placed(self, ev: Evaluator, point: hmc.Point) -> Evaluator:
        coordinates = point.position[: self._parts[0].leaf.size], point.notes[0]
        return ev.given({part.leaf: x for part, x in zip(self._parts, coordinates, strict=False)})

    def step(self, ev: Evaluator, tuning: Tuning, noise: Noise, clock: Clock) -> Move:
        effects, count = self._effects, self._parts[0].leaf.size
        inner = effects.tuned(ev, tuning) if effects else ev
        for collapse, own in zip(self._collapses, tuning["partners"], strict=True):
            inner = collapse.candidates(inner, own)
        inner.hoist(self._roots, self._moving)
        position = here = jnp.concatenate([ev(node) for node in self._inverses])
        probing, offset = effects.probe(noise, tuning, clock) if effects else (False, here[count:])
        if effects:
            factors = effects.factors(inner.given({self._parts[0].leaf: here[:count]}), self._system)
            position = jnp.concatenate([here[:count], factors.whiten(here[count:])])

        def evaluate(position: Any, probes: Any) -> hmc.Point:
            both = jax.value_and_grad(functools.partial(self._log_density, inner), (0, 1), has_aux=True)
            (value, drawn), (gradient, slope) = both(position, jnp.where(probes, offset, 0.0))
            return hmc.Point(position, value, gradient, (drawn, slope))

        # More than the rounding of the transforms means that the user has set the state.
        slack = 1000 * np.finfo(here.dtype).eps * (1 + jnp.abs(here))
        known = self._alone and tuning["known"] & jnp.all(jnp.abs(here - tuning["coordinates"]) <= slack)
        position = jnp.where(known, tuning["position"], position)
        start = hmc.Point(position, tuning["log_density"], tuning["gradient"], (here[count:], here[count:]))
        first_turn = jnp.where(probing, -1, known)
        outcome = hmc.transition(
            noise, evaluate, start, first_turn, lambda end: self._placed(ev, end)(self._inside)[0] != 0, tuning, clock
        )
        point, moved = outcome.point, self._placed(ev, outcome.point)
        values = {own: jnp.where(outcome.accepted, moved(node), ev(own)) for own, node in self._values.items()}
        learned = outcome.tuning | point._asdict() | {"diverging": outcome.diverged, "n_steps": outcome.steps}
        learned |= {"known": jnp.array(True), "coordinates": jnp.concatenate([point.position[:count], point.notes[0]])}
        if effects:
            slopes = outcome.start.notes[1], outcome.probed[1]
            learned |= effects.observe(ev, here[count:], slopes, (probing, offset), tuning)
        return Move(values, jnp.isfinite(point.log_density), learned)

    def stranded(self, tuning: Tuning) -> tuple[np.ndarray, np.ndarray] | None:
        """A gap that no difference in the modes' widths could make up. Only a whole density can be compared."""
        height = tuning["log_density"]
        return (
            (height < height.max(axis=1, keepdims=True) - 30 - self._size, height.argmax(axis=1))
            if self._alone
            else None
        )

    def retune(self, xp: Any, tuning: Tuning, clock: Clock) -> Tuning:
        rescaled: Tuning = {}
        magnified = xp.ones_like(tuning["position"][:, 0])
        if self._effects:
            rescaled, factors = self._effects.retune(xp, tuning, clock)
            magnified = xp.concatenate([magnified[:, : self._parts[0].leaf.size], factors], axis=1)
        return hmc.retune(xp, tuning, clock, magnified) | rescaled | {"known": xp.zeros_like(tuning["known"])}


def _smooth(board: Board) -> list[Piece]:
    """A bound that moves is no edge if the piece that it bounds is among these, and so moves with it."""
    found = [piece for piece in board.open if not piece.discrete and dimension(piece)]
    informed = frozenset().union(*(factor.leaves for factor in board.joint.sampled if factor.observed))
    tetherable = {piece for piece in found if is_tetherable(piece, informed)}
    while True:
        tethered, rough = {piece.prior for piece in found if piece in tetherable}, set()
        for piece in found:
            for factor in board.factors([piece]):
                if piece.leaf in factor.jumps or (piece.leaf in factor.edges and factor not in tethered):
                    board.decline(NAME, [piece], f"{where(factor)} has a jump or a moving bound in it")
                    rough.add(piece)
        if not rough:
            return found
        found = [piece for piece in found if piece not in rough]


def _shapes_data(board: Board, piece: Piece) -> bool:
    """Whether it reaches an observed node, other than as the top-level precision of a normal one."""
    top = piece.prior.leaves <= {piece.leaf}
    for factor in (factor for factor in board.factors([piece]) if factor.observed):
        law = factor.law
        others = [
            value for k, value in enumerate(law.parameters) if k != 1 or not (top and law.distribution.normal_form)
        ]
        if any(piece.leaf in node.leaves for value in others for node in value.nodes) or factor.x is None:
            return True
    return False


def _is_scale_of_effects(board: Board, piece: Piece) -> bool:
    return piece.shape[0] <= _SMALL_MATRIX and not any(factor.observed for factor in board.factors([piece]))


def _exact(board: Board, pieces: Sequence[Piece]) -> tuple[set[Piece], set[Piece]]:
    """The pieces that have an exact update, and those of them which it serves better than a gradient would."""
    exact = set(gaussian.candidates(board))
    better = {
        p for p in exact if p.leaf.size > _LONG_CHAIN and any(p.leaf in v.node.leaves for v in p.prior.law.values)
    }
    for piece in pieces:
        with contextlib.suppress(Declined):
            own = conjugate.conditional(board, piece)
            exact.add(piece)
            if own.may_underflow or own.is_wide or (own.family == "Wishart" and not _is_scale_of_effects(board, piece)):
                better.add(piece)
    return exact, better


def rule(board: Board) -> None:
    """A parameter of the data's law is often tied to its neighbours, so they join the block even if they are exact."""
    smooth = _smooth(board)
    exact, better = _exact(board, smooth)
    collapses = [update for update in board.updates if isinstance(update, Collapse)]
    around = board.blanket(piece for collapse in collapses for piece in collapse.pieces)
    hard = [piece for piece in smooth if piece not in exact]
    chosen = [p for p in smooth if p not in better and (p.leaf in around or (p in hard and _shapes_data(board, p)))]
    while joining := [p for p in smooth if p not in chosen and p not in better and p.leaf in board.blanket(chosen)]:
        chosen += joining
    rest = [piece for piece in hard if piece not in chosen]
    if sum(map(dimension, rest)) > _FEW:
        chosen += rest
    else:
        board.decline(NAME, rest, "a slice is cheaper for so few parameters of priors and precisions")
    if chosen:
        near = [collapse for collapse in collapses if board.blanket(collapse.pieces) & leaves_of(chosen)]
        board.add(block := Gradient(board, [piece for piece in smooth if piece in chosen], near))
        for pieces in blocks(board, block.tied_by_bounds):
            board.add(Spare(board, pieces, block))
