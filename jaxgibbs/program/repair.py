"""Local search for a state that the data allows, such as `z = 1` where a species was seen.

Cells that an impossible row reads try ever further values, and keep those that leave less weight on impossible rows.
A row gains weight while it stays impossible, which pushes a conflict along a chain until it is resolved.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends
from jaxgibbs.graph.nodes import Leaf
from jaxgibbs.program.coordinates import Coordinates
from jaxgibbs.program.lanes import Lanes

_MOST_ROUNDS = 300
_MOST_TRIALS, _MOST_WORK = 20_000, 5e7  # evaluations, and rows evaluated in each lane

Blocked = tuple[Factor, int, dict[Leaf, np.ndarray]]


def _steps(piece: Piece, turn: int) -> Iterator[float]:
    span = piece.leaf.range.upper - piece.leaf.range.lower
    if piece.discrete:
        sizes = [*range(1, 9), *(int(1.5**k) for k in range(6, 52))] if span > 32 else range(1, int(span) + 1)
    else:
        sizes = [2.0 ** (k + turn * 0.618 % 1) for k in range(-4, 32 if span == np.inf else 4)]  # type: ignore[assignment]
    return (sign * size for size in sizes if size <= span or not piece.discrete for sign in (1, -1))


class Repair:
    def __init__(self, factors: Sequence[Factor], coordinates: Mapping[Piece, Coordinates]) -> None:
        self._factors, self._coordinates = factors, coordinates
        self._structure: dict[Piece, tuple[list[int], sparse.csr_array | None, np.ndarray]] = {}

    def _neighbourhood(self, piece: Piece) -> tuple[list[int], sparse.csr_array | None, np.ndarray]:
        """The factors that read a piece, the coordinates that each of their rows reads, and colours for those."""
        if piece not in self._structure:
            leaf, values = self._coordinates[piece].leaf, g.Substitution(self._coordinates[piece].values)
            own = [k for k, factor in enumerate(self._factors) if piece.leaf in factor.checked.leaves]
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
        for turn in range(_MOST_ROUNDS):
            broken = [factor for factor, rows in zip(self._factors, bad, strict=True) if rows.any()]
            if not broken or self._spent:
                break
            weights = [weight + rows for weight, rows in zip(weights, bad, strict=True)]
            for piece in sorted(self._coordinates, key=lambda piece: not piece.discrete):
                # Latent states are the usual cause, so they get the first turns, and most of the later ones.
                patient = not piece.discrete and turn % 4 != 3
                reads = [f.checked.leaves for f in broken if piece.leaf in f.checked.leaves]
                if any(not (patient and any(leaf.range.whole for leaf in leaves)) for leaves in reads):
                    self._improve(lanes, piece, weights, turn)
            bad = [~np.isfinite(lanes.ev(factor.checked)) for factor in self._factors]
        blocked = {}
        for lane in np.flatnonzero(sum((rows.any(axis=-1) for rows in bad), np.zeros(lanes.count))).tolist():
            blame = [weight[lane] * rows[lane] for weight, rows in zip(weights, bad, strict=True)]
            k = int(np.argmax([own.max() for own in blame]))
            row = int(blame[k].argmax())
            state = first if at_first[k][lane, row] else lanes.values
            blocked[lane] = self._factors[k], row, {leaf: x[lane] for leaf, x in state.items()}
        return blocked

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
            self._trials, self._work = self._trials + 1, self._work + rows.shape[-1]
            scores = rows.sum(axis=-1, keepdims=True) + 0 * colours if matrix is None else rows @ matrix
            if piece.space != "interval":
                return scores
            return np.where(
                (x >= lower) & (x <= upper) if piece.discrete else (x > lower) & (x < upper), scores, np.inf
            )

        best = score(lanes.values[piece.leaf])
        for colour in np.unique(colours[((best > 0) & free).any(axis=0)]):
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
