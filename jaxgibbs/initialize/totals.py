"""Starts for unknowns with a fixed sum: the terms of an observed `dsum`, and latent `dmulti` counts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.compiler.joint import Sum
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import depends
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.initialize.lanes import Lanes

_TRANSFERS = 40  # tried in one round of the repair


class Terms:
    """The terms of some sums side by side, each with the number of the sum that it is in."""

    def __init__(self, terms: Sequence[tuple[Latent, np.ndarray, np.ndarray]]) -> None:
        self._terms, self.latents = terms, [latent for latent, _, _ in terms]
        self.owner = np.concatenate([rows for _, _, rows in terms])
        self.count, self.whole = int(self.owner.max()) + 1, self.latents[0].discrete

    def state(self, lanes: Lanes) -> list[np.ndarray]:
        """The values, which of them are free to move, and their lower and upper bounds."""
        parts = [
            [x[..., cells] for x in (lanes.values[p.leaf], lanes.free[p], lanes.ev(p.lower), lanes.ev(p.upper))]
            for p, cells, _ in self._terms
        ]
        alike = [[np.broadcast_to(x, (lanes.count, x.shape[-1])) for x in own] for own in parts]
        return [np.concatenate(columns, axis=-1) for columns in zip(*alike, strict=True)]

    def placed(self, lanes: Lanes, x: np.ndarray) -> dict[Leaf, np.ndarray]:
        values = {latent.leaf: lanes.values[latent.leaf].copy() for latent in self.latents}
        for latent, cells, _ in self._terms:
            values[latent.leaf][:, cells], x = x[:, : cells.size], x[:, cells.size :]
        return values

    def store(self, lanes: Lanes, x: np.ndarray) -> None:
        values = self.placed(lanes, x)
        for latent in self.latents:
            lanes.set(latent, values[latent.leaf])

    def sums(self, lanes: Lanes, x: np.ndarray) -> np.ndarray:
        """For each term, the sum over its own group."""
        return lanes.ev.segment(x, Index.of(self.owner), self.count)[:, self.owner]

    def largest(self, x: np.ndarray) -> np.ndarray:
        """Marks each group's largest positive value."""
        top = np.zeros((len(x), self.count))
        np.maximum.at(top.T, self.owner, x.T)
        return (x > 0) & (x == top[:, self.owner])

    def transfer(self, lanes: Lanes, densities: Sequence[Node], weight: np.ndarray, turn: int) -> None:
        """Moves amounts between random pairs in the sums that an impossible row reads, unless that does harm."""
        units = {latent.leaf: np.full(latent.leaf.size, self.count) for latent in self.latents}
        for latent, cells, rows in self._terms:
            units[latent.leaf][cells] = rows
        matrix = sparse.vstack(depends.reads(densities, units, self.count + 1), format="csr").astype(float)

        def score(x: np.ndarray) -> np.ndarray:
            ev = lanes.ev.given(self.placed(lanes, x))
            bad = np.concatenate([~np.isfinite(ev(density)) for density in densities], axis=-1)
            return ((bad * weight) @ matrix)[:, self.owner]

        x, free, lower, upper = self.state(lanes)
        best = score(x)
        for attempt in range(_TRANSFERS):
            if not (moving := free & (best > 0)).any():
                break
            u, v, size = np.split(lanes.uniform(3 * self.owner.size, (2, turn, attempt)), 3, axis=-1)
            giver = self.largest(u * moving * (x > lower))
            taker = self.largest(v * moving * (x < upper) * ~giver)
            rooms = [self.sums(lanes, np.where(own, gap, 0)) for own, gap in ((giver, x - lower), (taker, upper - x))]
            room = np.fmin(np.fmin(*rooms), 1 + 2 * self.sums(lanes, np.abs(x)))
            amount = room * self.sums(lanes, giver * size)
            amount = np.fmin(np.ceil(1.3 * amount), room) if self.whole else amount
            tried = x + amount * taker - amount * giver
            x = np.where(score(tried) <= best, tried, x)
            best = score(x)
        self.store(lanes, x)


def meet_total(lanes: Lanes, total: Sum) -> None:
    """Shares out what each observed sum lacks among its terms, within their bounds. Initial values give way last."""
    terms = Terms(total.terms)
    x, free, lower, upper = terms.state(lanes)
    wanted = lanes.ev(total.totals)[..., terms.owner]
    for turn in range(200):
        lack = wanted - terms.sums(lanes, x)
        lack = np.where(np.abs(lack) <= 1e-12 * (1 + np.abs(wanted)), 0, lack)
        if not lack.any():
            break
        room = np.where(lack > 0, upper - x, x - lower) * (1.0 if terms.whole else 0.9)
        share = lanes.uniform(terms.owner.size, (1, turn, 0)) * (room > 0) * (free | (turn >= 100))
        step = np.abs(lack) * share / np.maximum(terms.sums(lanes, share), 1e-300)
        if terms.whole:
            step = np.floor(step) + terms.largest(share) * (np.abs(lack) - terms.sums(lanes, np.floor(step)))
        x = x + np.sign(lack) * np.minimum(step, room)
    terms.store(lanes, x)
