"""The states of many chains on the host, while their starts are being found."""

from __future__ import annotations

import numpy as np

from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf
from jaxgibbs.kernels.noise import host_uniform
from jaxgibbs.program.coordinates import Coordinates


class Lanes:
    """One lane for each chain of each data set. `inits` are NaN in the cells that are `free` to move.

    `datasets` pick each lane's data from the graph. Its random numbers follow `numbers`, `chains` and `seed` alone.
    """

    def __init__(
        self,
        datasets: np.ndarray,
        numbers: np.ndarray,
        chains: np.ndarray,
        seed: np.uint64,
        inits: dict[Piece, np.ndarray],
    ) -> None:
        self.datasets, self.count, self.inits = datasets, datasets.size, inits
        self.free = {piece: np.isnan(x) for piece, x in inits.items()}
        self.values: dict[Leaf, np.ndarray] = {}
        self.ev = Evaluator.on_host({}, datasets)
        self._keys, self._calls = [np.full((self.count, 1), seed), numbers[:, None], chains[:, None]], 0

    def set(self, piece: Piece, x: np.ndarray) -> None:
        self.values[piece.leaf] = np.array(np.broadcast_to(x, (self.count, piece.leaf.size)))
        self.ev = self.ev.given({piece.leaf: self.values[piece.leaf]})

    def keep(self, chosen: np.ndarray, before: dict[Leaf, np.ndarray]) -> None:
        """Takes all but the chosen lanes back to earlier values."""
        for piece in self.inits:
            if self.values[piece.leaf] is not before[piece.leaf]:
                self.set(piece, np.where(chosen[:, None], self.values[piece.leaf], before[piece.leaf]))

    def moved(self, piece: Piece, coordinates: Coordinates, q: np.ndarray) -> np.ndarray:
        """The piece at some coordinates. Initial values stay, and so does what would round to an edge."""
        x, free = self.ev.given({coordinates.leaf: q})(coordinates.values[piece.leaf]), self.free[piece]
        if piece.space == "interval" and not piece.discrete:
            free = free & (x > self.ev(piece.lower)) & (x < self.ev(piece.upper))
        return np.where(free, x, self.values[piece.leaf])

    def uniform(self, size: int, stream: tuple[int, ...] = ()) -> np.ndarray:
        """A lane's draws do not depend on the other lanes, if a loop whose length does names its `stream`."""
        self._calls += not stream
        return self.keyed(np.arange(size), (self._calls, *stream))

    def keyed(self, keys: np.ndarray, stream: tuple[int, ...]) -> np.ndarray:
        """A uniform draw for each lane and key, which is the same whenever it is asked for."""
        return host_uniform([*self._keys, *(np.array([k]) for k in stream), keys])
