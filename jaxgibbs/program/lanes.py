"""The states of many chains on the host, while their starts are being found."""

from __future__ import annotations

import numpy as np

from jaxgibbs.compiler.joint import Piece
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf
from jaxgibbs.kernels.noise import host_uniform


class Lanes:
    """One lane for each chain of each data set. `inits` are NaN in the cells that are `free` to move."""

    def __init__(
        self, datasets: np.ndarray, chains: np.ndarray, seed: np.uint64, inits: dict[Piece, np.ndarray]
    ) -> None:
        self.datasets, self.count, self.inits = datasets, datasets.size, inits
        self.free = {piece: np.isnan(x) for piece, x in inits.items()}
        self.values: dict[Leaf, np.ndarray] = {}
        self.ev = Evaluator.on_host({}, datasets)
        self._keys, self._calls = [np.full((self.count, 1), seed), datasets[:, None], chains[:, None]], 0

    def set(self, piece: Piece, x: np.ndarray) -> None:
        self.values[piece.leaf] = np.array(np.broadcast_to(x, (self.count, piece.leaf.size)))
        self.ev = self.ev.given({piece.leaf: self.values[piece.leaf]})

    def uniform(self, size: int, stream: int | None = None) -> np.ndarray:
        """A lane's draws do not depend on the other lanes, if a loop whose length does names its `stream`."""
        self._calls += stream is None
        return host_uniform([*self._keys, np.array([self._calls]), np.array([stream or 0]), np.arange(size)])
