"""Local search for a state that the data allows, such as `z = 1` where a species was seen.

Cells that an impossible row reads try ever further values, and keep those that leave less weight on impossible rows.
A row gains weight while it stays impossible, which pushes a conflict along a chain until it is resolved.
Conditions on many cells at once, such as increasing thresholds, are met by moving whole pieces.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.joint import Piece, Sum
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends
from jaxgibbs.graph.nodes import Leaf, Node, Recurrence, dependants
from jaxgibbs.program.coordinates import Coordinates
from jaxgibbs.program.lanes import Lanes
from jaxgibbs.program.totals import Terms

_MOST_ROUNDS, _MOST_IDLE = 300, 16  # rounds in all, and in a row with nothing changed
_LEAPS = 36
_MOST_TRIALS, _MOST_WORK = 10_000, 6e7  # evaluations, and elements evaluated in each lane
_OVERHEAD = 200  # the cost of any node, in elements

Blocked = tuple[Factor, int, dict[Leaf, np.ndarray]]


def _steps(piece: Piece, turn: int) -> Iterator[float]:
    span = piece.leaf.range.upper - piece.leaf.range.lower
    if piece.discrete:
        sizes = [*range(1, 9), *(int(1.5**k) for k in range(6, 52))] if span > 32 else range(1, int(span) + 1)
    else:
        sizes = [2.0 ** (k + turn * 0.618 % 1) for k in range(-4, int(np.clip(np.log2(span) + 1, 4, 32)))]  # type: ignore[assignment]
    return (sign * size for size in sizes if size <= span or not piece.discrete for sign in (1, -1))


def ramp(piece: Piece) -> np.ndarray:
    """Rises from -1 to 1 in the order of the cells."""
    return (2 * np.argsort(np.argsort(piece.cells)) + 1) / piece.cells.size - 1


class Repair:
    def __init__(
        self,
        factors: Sequence[Factor],
        coordinates: Mapping[Piece, Coordinates],
        sums: Sequence[Sum],
        counts: Sequence[Piece],
    ) -> None:
        """`counts` are the pieces whose rows each have a fixed sum."""
        self._factors, self._coordinates = factors, coordinates
        cells = [np.arange(piece.leaf.size) for piece in counts]
        self._sums = [Terms(total.terms) for total in sums]
        self._sums += [Terms([(piece, own, own % piece.rows)]) for piece, own in zip(counts, cells, strict=True)]
        self._structure: dict[Piece, tuple[list[int], sparse.csr_array | None, np.ndarray]] = {}

    def _neighbourhood(self, piece: Piece) -> tuple[list[int], sparse.csr_array | None, np.ndarray]:
        """The factors that read a piece, the coordinates that each of their rows reads, and colours for those."""
        if piece not in self._structure:
            leaf, values = self._coordinates[piece].leaf, g.Substitution(self._coordinates[piece].values)
            own = self._reading([piece])
            try:
                terms = [values(self._factors[k].checked) for k in own]
                matrix = sparse.vstack(depends.reads(terms, {leaf: np.arange(leaf.size)}, leaf.size), format="csr")
                self._structure[piece] = own, matrix.astype(float), depends.colour(matrix)
            except depends.Entangled:
                self._structure[piece] = own, None, np.arange(leaf.size)
        return self._structure[piece]

    def __call__(self, lanes: Lanes) -> dict[int, Blocked]:
        """Repairs the lanes in place. For each that resists, gives the row that blocks it and a state that shows it."""
        first, weights = dict(lanes.values), [np.ones((lanes.count, factor.rows.size)) for factor in self._factors]
        self._trials = self._work = 0
        bad = at_first = [~np.isfinite(lanes.ev(factor.checked)) for factor in self._factors]
        idle = np.zeros((lanes.count, 1))
        for turn in range(_MOST_ROUNDS):
            broken = [factor.checked.leaves for factor, rows in zip(self._factors, bad, strict=True) if rows.any()]
            if not broken or self._spent or idle.min() >= _MOST_IDLE:
                break
            weights = [w + rows * 2.0 ** np.minimum(idle, _MOST_IDLE) for w, rows in zip(weights, bad, strict=True)]
            before = dict(lanes.values)
            self._round(lanes, broken, weights, turn)
            changed = [(x != before[leaf]).any(axis=-1) for leaf, x in lanes.values.items() if x is not before[leaf]]
            idle = (idle + 1) * ~np.any([np.zeros(lanes.count), *changed], axis=0)[:, None]
            bad = [~np.isfinite(lanes.ev(factor.checked)) for factor in self._factors]
        blocked = {}
        for lane in np.flatnonzero(sum((rows.any(axis=-1) for rows in bad), np.zeros(lanes.count))).tolist():
            blame = [weight[lane] * rows[lane] for weight, rows in zip(weights, bad, strict=True)]
            k = int(np.argmax([own.max() for own in blame]))
            row = int(blame[k].argmax())
            state = first if at_first[k][lane, row] else lanes.values
            blocked[lane] = self._factors[k], row, {leaf: x[lane] for leaf, x in state.items()}
        return blocked

    def _round(self, lanes: Lanes, broken: list[frozenset[Leaf]], weights: list[np.ndarray], turn: int) -> None:
        # Latent states are the usual cause, so they get the first turns, and most of the later ones.
        due = [leaves for leaves in broken if turn % 4 == 3 or not any(leaf.range.whole for leaf in leaves)]
        read = frozenset().union(*due, (leaf for leaves in broken for leaf in leaves if leaf.range.whole))
        pieces = sorted((p for p in self._coordinates if p.leaf in read), key=lambda piece: not piece.discrete)
        for terms in (terms for terms in self._sums if any(piece.leaf in read for piece in terms.pieces)):
            own = self._reading(terms.pieces)
            densities, weight = [self._factors[k].checked for k in own], np.hstack([weights[k] for k in own])
            with contextlib.suppress(depends.Entangled):
                terms.transfer(lanes, densities, weight, turn)
            self._charge(own, 80)
        if smooth := [piece for piece in pieces if not piece.discrete and piece.space == "interval"]:
            self._leap(lanes, smooth, weights, turn)
        for piece in pieces:
            self._improve(lanes, piece, weights, turn)

    def _reading(self, pieces: Sequence[Piece]) -> list[int]:
        leaves = {piece.leaf for piece in pieces}
        return [k for k, factor in enumerate(self._factors) if not leaves.isdisjoint(factor.checked.leaves)]

    def _leap(self, lanes: Lanes, pieces: list[Piece], weights: list[np.ndarray], turn: int) -> None:
        """Moves all the pieces at once: the cells of each in rising or falling order, all alike, or at random."""
        own = self._reading(pieces)

        def score(values: dict[Leaf, np.ndarray]) -> np.ndarray:
            ev = lanes.ev.given(values)
            self._charge(own)
            return np.hstack([~np.isfinite(ev(self._factors[k].checked)) * weights[k] for k in own]).sum(axis=-1)

        chosen = {piece.leaf: lanes.values[piece.leaf] for piece in pieces}
        best, ramps = score(chosen), [ramp(piece) for piece in pieces]
        for attempt in range(_LEAPS):
            if not best.any() or self._spent:
                break
            values = {}
            for k, (piece, rise) in enumerate(zip(pieces, ramps, strict=True)):
                noise = 2 * lanes.uniform(rise.size + 1, (3, turn, attempt, k)) - 1
                pattern = (rise, -rise, -1.0, 1.0, noise[:, :1] + rise * noise[:, 1:2], noise[:, 1:])[attempt % 6]
                here = lanes.ev(self._coordinates[piece].inverse)
                values[piece.leaf] = lanes.moved(
                    piece, self._coordinates[piece], here + pattern * 1.6 ** (attempt // 6)
                )
            # A leap is kept only if it mends most of what is wrong, as single cells may do with less.
            better = (scores := score(values)) < best / 2
            best = np.where(better, scores, best)
            chosen = {leaf: np.where(better[:, None], x, chosen[leaf]) for leaf, x in values.items()}
        for piece in pieces:
            lanes.set(piece, chosen[piece.leaf])

    @functools.cached_property
    def _costs(self) -> list[int]:
        def cost(node: Node) -> int:
            if isinstance(node, Recurrence):
                return _OVERHEAD * node.levels * len(dependants(node.children, frozenset(node.heads)))
            return _OVERHEAD

        return [f.rows.size + sum(map(cost, dependants([f.checked], f.checked.leaves))) for f in self._factors]

    def _charge(self, factors: list[int], trials: int = 1) -> None:
        self._trials += trials
        self._work += trials * sum(self._costs[k] for k in factors)

    @property
    def _spent(self) -> bool:
        return self._trials > _MOST_TRIALS or (self._work > _MOST_WORK and self._trials > 200)

    def _improve(self, lanes: Lanes, piece: Piece, weights: list[np.ndarray], turn: int) -> None:
        own, matrix, colours = self._neighbourhood(piece)
        coordinates, weight = self._coordinates[piece], np.concatenate([weights[k] for k in own], axis=-1)
        free = lanes.free[piece] if piece.space == "interval" else lanes.free[piece].all(axis=-1, keepdims=True)
        lower, upper = lanes.ev(piece.lower), lanes.ev(piece.upper)

        def value(q: np.ndarray) -> np.ndarray:
            x = lanes.ev.given({coordinates.leaf: q})(coordinates.values[piece.leaf])
            return np.where(free, x, lanes.values[piece.leaf])

        def score(x: np.ndarray) -> np.ndarray:
            ev = lanes.ev.given({piece.leaf: x})
            rows = np.concatenate([~np.isfinite(ev(self._factors[k].checked)) for k in own], axis=-1) * weight
            self._charge(own)
            scores = rows.sum(axis=-1, keepdims=True) + 0 * colours if matrix is None else rows @ matrix
            if piece.space != "interval":
                return scores
            return np.where(
                (x >= lower) & (x <= upper) if piece.discrete else (x > lower) & (x < upper), scores, np.inf
            )

        best = score(lanes.values[piece.leaf])
        for colour in np.unique(colours[((best > 0) & free).any(axis=0)]):
            if self._spent:
                break
            here = chosen = lanes.ev(coordinates.inverse)
            moving = (best > 0) & free & (colours == colour)
            for step in _steps(piece, turn):
                if not (moving & (best > 0)).any() or self._spent:
                    break
                scores = score(value(here + step * moving))
                better = moving & (scores < best)
                chosen, best = np.where(better, here + step, chosen), np.where(better, scores, best)
            if (changed := (chosen != here).any(axis=-1, keepdims=True)).any():
                lanes.set(piece, np.where(changed, value(chosen), lanes.values[piece.leaf]))
                best = score(lanes.values[piece.leaf])
