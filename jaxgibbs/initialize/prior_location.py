"""Puts each unknown at the centre of its prior, parents first, and within the bounds that its neighbours set."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from jaxgibbs.compiler.factors import support_bounds
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.compiler.roles import direct_reads
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf, Node, ordered
from jaxgibbs.graph.symbolic import opaque
from jaxgibbs.initialize.lanes import Lanes
from jaxgibbs.library.records import Distribution, Formula, weakly_cached

# Passes, and cells placed, along a chain in which each cell bounds the next, as in T(cut[k - 1],).
_MOST_PASSES, _MOST_CELLS = 300, 1_000_000

Tilt = Callable[[Latent], np.ndarray | float]  # moves a continuous centre, in units of the prior's spread or of 1


@weakly_cached
def _start_formula(record: Distribution, part: int) -> Formula:
    return lambda xp, *parameters: record.start(xp, *parameters)[part]


def _prior_guess(latent: Latent) -> tuple[Node, Node, list[Node], list[Node]]:
    """The prior's centre and spread, and its bounds."""
    factor, law = latent.prior, latent.prior.law
    count = factor.rows.size
    cells = latent.statement.cells.reshape(latent.statement.width, -1)[:, factor.rows].ravel()
    own = np.flatnonzero(np.isin(cells, latent.cells))
    lower, upper = (
        [g.take(b.flat(count), own if b.shape else own % count) for b in bounds] for bounds in latent.bounds
    )
    centre, spread = g.literal(0, own.size), g.literal(1, own.size)
    if law.parameters:
        guesses = [opaque("start", _start_formula(law.distribution, k), law.parameters, law.shape) for k in (0, 1)]
        centre, spread = (g.take(guess.flat(count), own) for guess in guesses)
    return centre, spread, [latent.lower, *lower], [latent.upper, *upper]


def _floors(joint: FactorGraph) -> dict[Leaf, list[tuple[np.ndarray, Node]]]:
    """Cells that are the upper bound of an observed count, as the size of a binomial is, and those counts."""
    found: dict[Leaf, list[tuple[np.ndarray, Node]]] = {}
    for factor in joint.sampled:
        x, count = factor.x, factor.rows.size
        if x and not (x.node.leaves or x.shape) and factor.law.distribution.values.whole:
            seen = g.apply("*", x.flat(count), factor.mask or 1)
            for bound in support_bounds(factor.law)[1]:
                for leaf, cells, rows in direct_reads(bound.flat(count)):
                    found.setdefault(leaf, []).append((cells, g.take(seen, rows)))
    return found


def _inside(x: np.ndarray, spread: np.ndarray, lower: np.ndarray, upper: np.ndarray, latent: Latent) -> np.ndarray:
    if latent.discrete:
        return np.clip(np.round(x), np.ceil(lower), np.floor(upper))
    step = np.fmin(np.fmin(0.7 * spread, 1.0), 0.5 * (upper - lower))
    low, high = lower + np.fmax(step, 1e-8 * np.abs(lower)), upper - np.fmax(step, 1e-8 * np.abs(upper))
    return np.where(x <= lower, low, np.where(x >= upper, high, x)) if latent.support.elementwise else x


class PriorLocations:
    def __init__(self, joint: FactorGraph) -> None:
        self._guesses, self._floors = {latent: _prior_guess(latent) for latent in joint.latents}, _floors(joint)
        owners = {latent.leaf: latent for latent in joint.latents}
        self.order = ordered(joint.latents, lambda p: [owners[x] for x in sorted(p.prior.checked.leaves, key=hash)])
        place = {latent.leaf: k for k, latent in enumerate(self.order)}

        def looks_ahead(latent: Latent, nodes: list[Node]) -> bool:
            return any(place[leaf] >= place[latent.leaf] for node in nodes for leaf in node.leaves)

        self.recursive = [p for p, (c, _, low, high) in self._guesses.items() if looks_ahead(p, [c, *low, *high])]
        self._chained = [
            p for p, (*_, low, high) in self._guesses.items() if not p.discrete and looks_ahead(p, low + high)
        ]

    def spread(self, latent: Latent) -> Node:
        return self._guesses[latent][1]

    def centre(self, ev: Evaluator, latent: Latent) -> np.ndarray:
        """Of a continuous latent, within its bounds."""
        return _inside(*self._guess(ev, latent), latent)

    def _guess(self, ev: Evaluator, latent: Latent) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The prior's centre and spread, and the tightest bounds."""
        centre, spread, lowers, uppers = self._guesses[latent]
        lower, upper = functools.reduce(np.fmax, map(ev, lowers)), functools.reduce(np.fmin, map(ev, uppers))
        return ev(centre), ev(spread), lower, upper

    def __call__(self, lanes: Lanes, tilt: Tilt = lambda latent: 0.0, thorough: bool = False) -> None:
        """Unless `thorough`, a chain runs only a few steps from its prior, along which it might explode or die out."""
        for latent in self.order:
            lower, upper = lanes.ev(latent.lower), lanes.ev(latent.upper)
            neutral = _inside(np.zeros(latent.leaf.size), np.ones(1), lower, upper, latent)
            lanes.set(latent, np.where(lanes.free[latent], neutral, lanes.inits[latent]))
        for latent in self.order * (3 if self.recursive else 1):
            self._place(lanes, latent, tilt)
        repeated = self.order if thorough else self._chained
        for _ in range(min(_MOST_PASSES, _MOST_CELLS // sum((latent.leaf.size for latent in repeated), 1))):
            if not sum(self._place(lanes, latent, tilt) for latent in repeated):
                break

    def _place(self, lanes: Lanes, latent: Latent, tilt: Tilt) -> bool:
        """Given the rest as it stands. Says whether that moved it."""
        ev, old, free = lanes.ev, lanes.values[latent.leaf], lanes.free[latent]
        x, width, lower, upper = self._guess(ev, latent)
        if latent.support.elementwise and not latent.discrete:
            x = x + tilt(latent) * np.fmin(width, 1.0)
        x = np.where(np.isfinite(x), x, old)
        if latent.support.elementwise:
            for cells, least in self._floors.get(latent.leaf, ()):
                np.maximum.at(x.T, cells, np.broadcast_to(ev(least), (len(x), cells.size)).T)
        x = np.where(free, np.where(lower <= upper, _inside(x, width, lower, upper, latent), x), lanes.inits[latent])
        # An initial value on an edge of its support moves just inside.
        lanes.set(latent, _inside(x, np.where(free, width, 1e-8), ev(latent.lower), ev(latent.upper), latent))
        return bool((lanes.values[latent.leaf] != old).any())
