"""Finds starting points that are valid, moderate and different in every chain, on the host.

Each unknown begins at the centre of its prior. A local search repairs what then contradicts the data and draws in
what is extreme, and each piece is scattered as far as the density allows.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence

import numpy as np

from jaxgibbs.compiler.cycles import names_read
from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.joint import Joint, Piece
from jaxgibbs.errors import ModelError, SamplingError
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf, Node, ordered
from jaxgibbs.graph.symbolic import opaque
from jaxgibbs.language.syntax import Deterministic
from jaxgibbs.library.records import Distribution, Formula
from jaxgibbs.program.coordinates import Coordinates, dimension
from jaxgibbs.program.lanes import Lanes
from jaxgibbs.program.repair import Repair, ramp
from jaxgibbs.program.taming import tame
from jaxgibbs.program.totals import meet_total

_SHRINKING = (1.0, 0.1, 1e-2, 1e-4, 1e-7, 1e-10)
_MOST_CELL_PASSES = 2_000_000  # spent on bounds that pass along a chain, as in T(cut[k - 1],)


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
    lower, upper = ([g.take(b.flat(count), own % count) for b in bounds] for bounds in piece.bounds)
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
        place = {piece.leaf: k for k, piece in enumerate(self._order)}
        self._passes, self._chained = 1, []
        for k, piece in enumerate(self._order):
            centre, _, lower, upper = self._guesses[piece]
            if any(place[leaf] >= k for node in (centre, *lower, *upper) for leaf in node.leaves):
                self._passes = 3
            if not piece.discrete and any(place[leaf] >= k for node in (*lower, *upper) for leaf in node.leaves):
                self._chained.append(piece)
        movable = [piece for piece in joint.pieces if not piece.tied and piece.space != "fixed_sum"]
        self._coordinates = {piece: Coordinates([piece]) for piece in movable if dimension(piece)}
        self._factors = [factor for factor in joint.factors if factor.checked.leaves]
        self._readers: dict[Leaf, list[Factor]] = {piece.leaf: [] for piece in joint.pieces}
        for factor in self._factors:
            for leaf in factor.checked.leaves:
                self._readers[leaf].append(factor)
        counts = [piece for piece in joint.pieces if piece.space == "fixed_sum"]
        self._repair = Repair(self._factors, self._coordinates, joint.sums, counts)

    def __call__(
        self, given: Sequence[dict[Piece, np.ndarray]], datasets: np.ndarray, seed: int
    ) -> tuple[dict[Piece, np.ndarray], dict[int, ModelError]]:
        """Values with the axes (data set, chain, cell), from each chain's initial values; and any failures."""
        chains = len(given)
        word = np.frombuffer(hashlib.sha256(str(seed).encode()).digest()[:8], np.uint64)[0]
        inits = {piece: np.tile([own[piece] for own in given], (len(datasets), 1)) for piece in self.joint.pieces}
        lanes = Lanes(np.repeat(datasets, chains), np.tile(np.arange(chains), len(datasets)), word, inits)
        with np.errstate(all="ignore"):
            self._centre(lanes, 0.0)
            self._break_ties(lanes)
            for total in self.joint.sums:
                meet_total(lanes, total)
            failures: dict[int, ModelError] = {}
            for lane, (factor, row, values) in self._repair(lanes).items():
                if (dataset := int(lanes.datasets[lane])) not in failures:
                    error = _no_start(factor, row, values, lanes, lane)
                    failures[dataset] = self._naming_infinities(error, factor, dataset)
            tame(lanes, self._factors, self._coordinates)
            for piece in (piece for piece in self._order if piece in self._coordinates):
                if piece.discrete:
                    self._scatter_whole(lanes, piece)
                elif (stuck := self._scatter(lanes, piece)).any():
                    failures = self._singular(lanes, piece, stuck) | failures
        return {p: lanes.values[p.leaf].reshape(len(datasets), chains, -1) for p in self.joint.pieces}, failures

    def _break_ties(self, lanes: Lanes) -> None:
        """Thresholds with one prior would all be equal, so a lane takes rising centres if they do better."""
        smooth = [f.checked for f in self._factors if not any(leaf.range.whole for leaf in f.checked.leaves)]

        def faults() -> np.ndarray:
            return sum(((~np.isfinite(lanes.ev(term))).sum(axis=-1) for term in smooth), np.zeros(lanes.count))

        if (before := faults()).any():
            level = dict(lanes.values)
            self._centre(lanes, 1.0)
            better = (faults() < before)[:, None]
            for piece in self._order:
                lanes.set(piece, np.where(better, lanes.values[piece.leaf], level[piece.leaf]))

    def _centre(self, lanes: Lanes, tilt: float) -> None:
        for piece in self._order:
            lower, upper = lanes.ev(piece.lower), lanes.ev(piece.upper)
            neutral = _inside(np.zeros(piece.leaf.size), np.ones(1), lower, upper, piece)
            lanes.set(piece, np.where(lanes.free[piece], neutral, lanes.inits[piece]))
        for piece in self._order * self._passes:
            self._place(lanes, piece, tilt)
        cells = sum(piece.leaf.size for piece in self._chained)
        for _ in range(min(cells, _MOST_CELL_PASSES // max(cells, 1))):
            if not sum(self._place(lanes, piece, tilt) for piece in self._chained):
                break

    def _place(self, lanes: Lanes, piece: Piece, tilt: float) -> bool:
        """At the centre of its prior, given the rest as it stands. Says whether that moved it."""
        centre, spread, lowers, uppers = self._guesses[piece]
        x, width, ev, old = lanes.ev(centre), lanes.ev(spread), lanes.ev, lanes.values[piece.leaf]
        if tilt and piece.space == "interval" and not piece.discrete:
            x = x + tilt * ramp(piece) * np.fmin(width, 1.0)
        x = np.where(lanes.free[piece], np.where(np.isfinite(x), x, old), lanes.inits[piece])
        lower, upper = functools.reduce(np.fmax, map(ev, lowers)), functools.reduce(np.fmin, map(ev, uppers))
        x = np.where(lanes.free[piece] & (lower <= upper), _inside(x, width, lower, upper, piece), x)
        # An initial value on an edge of its support moves just inside.
        width = np.where(lanes.free[piece], width, 1e-8)
        lanes.set(piece, _inside(x, width, ev(piece.lower), ev(piece.upper), piece))
        return bool((lanes.values[piece.leaf] != old).any())

    def _touching(self, piece: Piece) -> list[Node]:
        return [factor.checked for factor in self._readers[piece.leaf]]

    def _singular(self, lanes: Lanes, piece: Piece, stuck: np.ndarray) -> dict[int, ModelError]:
        """Finds the rows that have a density only at this very point, such as 0 under dgamma with a shape of 1."""
        found, coordinates = {}, self._coordinates[piece]
        here = lanes.ev(coordinates.inverse)
        sides = [{piece.leaf: lanes.moved(piece, coordinates, here + shift)} for shift in (-1e-9, 1e-9)]
        for factor in self._readers[piece.leaf]:
            below, above = (lanes.ev.given(side)(factor.checked) for side in sides)
            isolated = ~np.isfinite(below) & ~np.isfinite(above) & stuck[:, None]
            for lane in np.flatnonzero(isolated.any(axis=-1)):
                dataset, row = int(lanes.datasets[lane]), int(isolated[lane].argmax())
                values = lanes.values | sides[int(above[lane, row] == np.inf)]
                ev = Evaluator.on_host({leaf: x[lane] for leaf, x in values.items()}, dataset)
                found[dataset] = self._naming_infinities(factor.explain(ev, row, SamplingError), factor, dataset)
        return found

    def _naming_infinities(self, error: ModelError, factor: Factor, dataset: int) -> ModelError:
        arrays = self.joint.arrays

        def parents(name: str) -> list[str]:
            relations = [statement.relation for statement in arrays[name].statements]
            return [n for own in relations if isinstance(own, Deterministic) for n in names_read(own) if n in arrays]

        for name in ordered([name for name in names_read(factor.statement.relation) if name in arrays], parents):
            if (data := arrays[name].data) is not None and np.isinf(
                own := data[dataset] if data.ndim > 1 else data
            ).any():
                remedy = f"{arrays[name].label(int(np.isinf(own).argmax()))} is infinite in the data. {error.remedy}"
                return SamplingError(error.problem, error.span, remedy)
        return error

    def _scatter(self, lanes: Lanes, piece: Piece) -> np.ndarray:
        """By up to 1 in each coordinate, or by less where that would cost far more density than the centre lacks.

        Gives the lanes in which no move is possible.
        """
        coordinates, terms, ev = self._coordinates[piece], self._touching(piece), lanes.ev
        reach = np.fmin(ev(self._guesses[piece][1]), 1.0) if coordinates.inverse is piece.leaf else 1.0
        jitter = (2 * lanes.uniform(coordinates.leaf.size) - 1) * reach
        here, best = ev(coordinates.inverse), lanes.values[piece.leaf]
        before = sum((ev(term).sum(axis=-1) for term in terms), np.zeros(len(best)))
        pending = lanes.free[piece].any(axis=-1) & np.isfinite(before)
        for shrink in _SHRINKING:
            if not pending.any():
                break
            x = lanes.moved(piece, coordinates, here + shrink * jitter)
            moved = ev.given({piece.leaf: x})
            after = sum((moved(term).sum(axis=-1) for term in terms), np.zeros(len(best)))
            good = pending & np.isfinite(after) & (after > before - 2 * np.abs(before) - 50)
            best, pending = np.where(good[:, None], x, best), pending & ~good
        lanes.set(piece, best)
        return pending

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
