"""Finds starting points that are valid, moderate and different in every chain, on the host.

Each unknown begins at the centre of its prior. A local search repairs what then contradicts the data, and each piece is
scattered as far as the density allows.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence

import numpy as np

from jaxgibbs.compiler.factors import Factor, support_bounds
from jaxgibbs.compiler.joint import Joint, Piece, Sum
from jaxgibbs.errors import ModelError, SamplingError
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Leaf, Node, ordered
from jaxgibbs.graph.symbolic import opaque
from jaxgibbs.library.records import Distribution, Formula
from jaxgibbs.program.coordinates import Coordinates, dimension
from jaxgibbs.program.lanes import Lanes
from jaxgibbs.program.repair import Repair

_SHRINKING = (1.0, 0.1, 1e-2, 1e-4, 1e-7, 1e-10)


@functools.cache
def _start_formula(record: Distribution, part: int) -> Formula:
    return lambda xp, *parameters: record.start(xp, *parameters)[part]


def _prior_guess(piece: Piece) -> tuple[Node, Node, list[Node], list[Node]]:
    """The prior's centre and spread, and its bounds."""
    factor, law = piece.prior, piece.prior.law
    count = factor.rows.size
    cells = piece.statement.cells.reshape(piece.statement.width, -1)[:, factor.rows].ravel()
    own = np.flatnonzero(np.isin(cells, piece.cells))
    if not law.parameters:
        return g.literal(0, own.size), g.literal(1, own.size), [piece.lower], [piece.upper]
    guesses = [opaque("start", _start_formula(law.distribution, k), law.parameters, law.shape) for k in (0, 1)]
    centre, spread = (g.take(guess.flat(count), own) for guess in guesses)
    lower, upper = ([g.take(b.node, own % count) for b in bounds] for bounds in support_bounds(law))
    return centre, spread, [piece.lower, *lower], [piece.upper, *upper]


def _inside(x: np.ndarray, spread: np.ndarray, lower: np.ndarray, upper: np.ndarray, piece: Piece) -> np.ndarray:
    if piece.discrete:
        return np.clip(np.round(x), np.ceil(lower), np.floor(upper))
    step = np.fmin(np.fmin(0.7 * spread, 1.0), 0.5 * (upper - lower))
    low, high = lower + np.fmax(step, 1e-8 * np.abs(lower)), upper - np.fmax(step, 1e-8 * np.abs(upper))
    return x if piece.space != "interval" else np.where(x <= lower, low, np.where(x >= upper, high, x))


class Starter:
    def __init__(self, joint: Joint) -> None:
        self.joint = joint
        self._guesses = {piece: _prior_guess(piece) for piece in joint.pieces}
        owners = {piece.leaf: piece for piece in joint.pieces}
        parents = {
            piece: [owners[leaf] for leaf in sorted(piece.prior.checked.leaves, key=hash)] for piece in joint.pieces
        }
        self._order = ordered(joint.pieces, parents.__getitem__)
        self._passes = 1
        for k, piece in enumerate(self._order):
            centre, _, lower, upper = self._guesses[piece]
            if any(later.leaf in node.leaves for node in (centre, *lower, *upper) for later in self._order[k:]):
                self._passes = 3
        movable = [piece for piece in joint.pieces if not piece.tied and piece.space != "fixed_sum"]
        self._coordinates = {piece: Coordinates([piece]) for piece in movable if dimension(piece)}
        self._factors = [factor for factor in joint.factors if factor.checked.leaves]
        self._repair = Repair(self._factors, self._coordinates)

    def __call__(
        self, given: Sequence[dict[Piece, np.ndarray]], datasets: np.ndarray, seed: int
    ) -> tuple[dict[Piece, np.ndarray], dict[int, ModelError]]:
        """Values with the axes (data set, chain, cell), from each chain's initial values; and any failures."""
        chains = len(given)
        word = np.frombuffer(hashlib.sha256(str(seed).encode()).digest()[:8], np.uint64)[0]
        inits = {piece: np.tile([own[piece] for own in given], (len(datasets), 1)) for piece in self.joint.pieces}
        lanes = Lanes(np.repeat(datasets, chains), np.tile(np.arange(chains), len(datasets)), word, inits)
        with np.errstate(all="ignore"):
            self._centre(lanes)
            for total in self.joint.sums:
                _meet_total(lanes, total)
            failures = {}
            for lane, (factor, row, values) in self._repair(lanes).items():
                failures.setdefault(int(lanes.datasets[lane]), _no_start(factor, row, values, lanes, lane))
            for piece in self._order:
                if piece in self._coordinates:
                    (self._scatter_whole if piece.discrete else self._scatter)(lanes, piece)
        return {p: lanes.values[p.leaf].reshape(len(datasets), chains, -1) for p in self.joint.pieces}, failures

    def _centre(self, lanes: Lanes) -> None:
        for piece in self._order:
            neutral = _inside(np.zeros(piece.leaf.size), np.ones(1), *map(lanes.ev, (piece.lower, piece.upper)), piece)
            lanes.set(piece, np.where(lanes.free[piece], neutral, lanes.inits[piece]))
        for piece in self._order * self._passes:
            centre, spread, lowers, uppers = self._guesses[piece]
            x, width, ev = lanes.ev(centre), lanes.ev(spread), lanes.ev
            x = np.where(lanes.free[piece], np.where(np.isfinite(x), x, lanes.values[piece.leaf]), lanes.inits[piece])
            lower, upper = functools.reduce(np.fmax, map(ev, lowers)), functools.reduce(np.fmin, map(ev, uppers))
            x = np.where(lanes.free[piece] & (lower <= upper), _inside(x, width, lower, upper, piece), x)
            # An initial value on an edge of its support moves just inside.
            width = np.where(lanes.free[piece], width, 1e-8)
            lanes.set(piece, _inside(x, width, ev(piece.lower), ev(piece.upper), piece))

    def _touching(self, piece: Piece) -> list[Node]:
        return [factor.checked for factor in self._factors if piece.leaf in factor.checked.leaves]

    def _scatter(self, lanes: Lanes, piece: Piece) -> None:
        """By up to 1 in each coordinate, or by less where that would cost far more density than the centre lacks."""
        coordinates, terms, ev = self._coordinates[piece], self._touching(piece), lanes.ev
        reach = np.fmin(ev(self._guesses[piece][1]), 1.0) if coordinates.inverse is piece.leaf else 1.0
        jitter = (2 * lanes.uniform(coordinates.leaf.size) - 1) * reach
        here, best = ev(coordinates.inverse), lanes.values[piece.leaf]
        before = sum((ev(term).sum(axis=-1) for term in terms), np.zeros(len(best)))
        pending = lanes.free[piece].any(axis=-1) & np.isfinite(before)
        for shrink in _SHRINKING:
            if not pending.any():
                break
            x = ev.given({coordinates.leaf: here + shrink * jitter})(coordinates.values[piece.leaf])
            x = np.where(lanes.free[piece], x, best)
            moved = ev.given({piece.leaf: x})
            after = sum((moved(term).sum(axis=-1) for term in terms), np.zeros(len(best)))
            good = pending & np.isfinite(after) & (after > before - 2 * np.abs(before) - 50)
            best, pending = np.where(good[:, None], x, best), pending & ~good
        lanes.set(piece, best)

    def _scatter_whole(self, lanes: Lanes, piece: Piece) -> None:
        """Steps at random, and takes back the steps that any impossible row reads."""
        ev, terms, old = lanes.ev, self._touching(piece), lanes.values[piece.leaf]
        step = np.floor(3 * lanes.uniform(piece.leaf.size)) - 1
        x = np.clip(old + step * lanes.free[piece], ev(piece.lower), ev(piece.upper))
        for _ in range(8):
            moved = ev.given({piece.leaf: x})
            bad = [(term, ~np.isfinite(moved(term))) for term in terms]
            blamed = depends.upstream(bad, frozenset([piece.leaf])).get(piece.leaf, np.zeros(x.shape, bool))
            if not blamed.any():
                break
            x = np.where(blamed, old, x)
        lanes.set(piece, np.where(blamed.any(axis=-1, keepdims=True), old, x))


def _meet_total(lanes: Lanes, total: Sum) -> None:
    """Shares out what each observed sum lacks among its terms, within their bounds."""
    size, whole = total.totals.size, total.terms[0][0].discrete
    owner = np.concatenate([rows for _, _, rows in total.terms])

    def joined(values: Sequence[np.ndarray]) -> np.ndarray:
        parts = [x[..., cells] for x, (_, cells, _) in zip(values, total.terms, strict=True)]
        return np.concatenate([np.broadcast_to(x, (lanes.count, x.shape[-1])) for x in parts], axis=-1)

    def sums(x: np.ndarray) -> np.ndarray:
        return lanes.ev.segment(x, Index.of(owner), size)[:, owner]

    pieces = [piece for piece, _, _ in total.terms]
    x, free = joined([lanes.values[p.leaf] for p in pieces]), joined([lanes.free[p] for p in pieces])
    lower, upper = joined([lanes.ev(p.lower) for p in pieces]), joined([lanes.ev(p.upper) for p in pieces])
    wanted = lanes.ev(total.totals)[..., owner]
    for turn in range(200):
        lack = wanted - sums(x)
        if (np.abs(lack) <= 1e-12 * (1 + np.abs(wanted))).all():
            break
        room = np.where(lack > 0, upper - x, x - lower) * (1.0 if whole else 0.9)
        share = lanes.uniform(owner.size, 1000 + turn) * (room > 0) * (free | (turn >= 100))
        step = np.abs(lack) * share / np.maximum(sums(share), 1e-300)
        if whole:
            top = np.zeros((lanes.count, size))
            np.maximum.at(top, (slice(None), owner), share)
            step = np.floor(step) + (share > 0) * (share == top[:, owner]) * (np.abs(lack) - sums(np.floor(step)))
        x = x + np.sign(lack) * np.minimum(step, room)
    for piece, cells, _ in total.terms:
        values = lanes.values[piece.leaf].copy()
        values[:, cells], x = x[:, : cells.size], x[:, cells.size :]
        lanes.set(piece, values)


def _no_start(factor: Factor, row: int, values: dict[Leaf, np.ndarray], lanes: Lanes, lane: int) -> ModelError:
    ev = Evaluator.on_host(values, int(lanes.datasets[lane]))
    mask = np.arange(factor.rows.size) == row
    read = depends.upstream([(factor.checked, mask)], factor.checked.leaves)
    named = [
        f"{piece.statement.array.label(int(piece.cells[cell]))} = {lanes.inits[piece][lane, cell]:g}"
        for piece in lanes.inits
        if piece.leaf in read
        for cell in np.flatnonzero(read[piece.leaf] & ~lanes.free[piece][lane])[:3]
    ]
    occasion = (
        f", given the initial values {', '.join(named[:6])}" if named else ", and no start was found that mends it"
    )
    return factor.explain(ev, row, SamplingError, occasion)
