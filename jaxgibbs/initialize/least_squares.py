"""Starts a nonlinear regression near a rough least-squares fit, with its random effects at their means.

Under vague priors a growth or dose-response curve is flat nearly everywhere, so no gradient leads to the data. The
search is differential evolution (Storn and Price 1997), which each chain makes on its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from jaxgibbs.analysis.transforms import Coordinates
from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Apply, Leaf, Node, Recurrence, Rowwise, dependants
from jaxgibbs.graph.rewrites import PRODUCTS
from jaxgibbs.graph.symbolic import SYMBOLIC
from jaxgibbs.initialize.lanes import Lanes
from jaxgibbs.initialize.prior_location import PriorLocations
from jaxgibbs.library.operators import BY_NAME
from jaxgibbs.library.registry import FUNCTIONS

_MOST_ROWS, _MOST_CELLS = 20_000, 12
_MEMBERS, _GENERATIONS = 32, 40
_AT_ONCE = 120_000  # residuals: so few stay in the cache
_STRAIGHT = {"+", "-", "neg", *PRODUCTS}


def _normal_form(factor: Factor) -> tuple[Node, Node] | None:
    """The residuals and their precisions."""
    form = factor.law.distribution.normal_form
    if form is None or factor.x is None:
        return None
    residual, precision = form(SYMBOLIC, factor.x, *factor.law.parameters)
    return residual.flat(factor.rows.size), precision.flat(factor.rows.size)


def _is_curve(residual: Node) -> bool:
    """Of built-in elementwise functions alone. A long recursion or a user's solver may be slow at wild values."""
    nodes = dependants([residual], residual.leaves)
    calls = [node for node in nodes if isinstance(node, Apply)]
    if any(isinstance(node, Rowwise | Recurrence) for node in nodes) or any(x.range.whole for x in residual.leaves):
        return False
    built_in = all(call.function in (FUNCTIONS.get(call.name), BY_NAME.get(call.name)) for call in calls)
    return built_in and any(call.size > 1 and not _is_straight(call) for call in calls)


def _is_straight(call: Apply) -> bool:
    """A division by data, as in a standardised covariate, is only another product."""
    return call.name in _STRAIGHT or (call.name == "/" and not call.children[1].leaves)


def _profile(ev: Evaluator, factor: Factor, residual: Node, precision: Node) -> np.ndarray:
    """The normal log-likelihood. Precisions that are unknown get the best common factor."""
    counted, weights = ev(g.spread(factor.mask or g.literal(1), residual.size)), ev(precision)
    misfit = ev.keep_only(residual)
    squares = np.einsum("...i,...i,...i->...", counted * weights, misfit, misfit)
    if not precision.leaves:
        return -0.5 * squares
    return 0.5 * np.sum(counted * np.log(weights), axis=-1) - 0.5 * counted.sum(axis=-1) * np.log(squares)


def _evolve(score: Callable[[np.ndarray], np.ndarray], lanes: Lanes, size: int) -> np.ndarray:
    """The best shift of the coordinates in each lane. `score` takes the axes (member, lane, coordinate)."""

    def uniform(count: int, *stream: int) -> np.ndarray:
        return lanes.uniform(_MEMBERS * count, (5, *stream)).reshape(-1, _MEMBERS, count).swapaxes(0, 1)

    # A coordinate may be a log, or in the data's own units.
    u = uniform(3 * size, 0).reshape(_MEMBERS, -1, 3, size)
    members = (2 * u[:, :, 0] - 1) * np.where(u[:, :, 1] < 0.7, 8, 10 ** (6 * u[:, :, 2] - 3))
    scores = score(members)
    for generation in range(1, _GENERATIONS + 1):
        u = uniform(size + 4, generation)
        places = (_MEMBERS * u[..., :3] * [0.5, 1, 1]).astype(int)
        ranked = np.take_along_axis(members, np.argsort(-scores, axis=0)[..., None], axis=0)
        good, a, b = (np.take_along_axis(ranked, places[..., k, None], axis=0) for k in range(3))
        trials = np.where(u[..., 4:] < 0.8, good + (0.3 + 0.6 * u[..., 3:4]) * (a - b), members)
        better = (new := score(trials)) > scores
        members, scores = np.where(better[..., None], trials, members), np.where(better, new, scores)
    return members[scores.argmax(axis=0), np.arange(lanes.count)]


class LeastSquares:
    """`latents` are searched. The `effects` between them and the data follow their priors' centres."""

    def __init__(self, factors: Sequence[Factor], centres: PriorLocations) -> None:
        seen = [f for f in factors if f.observed and not f.law.shape and f.rows.size <= _MOST_ROWS]
        self._curves = {f: form for f in seen if (form := _normal_form(f)) and _is_curve(form[0])}
        self._centres, self._rows = centres, sum(factor.rows.size for factor in self._curves)
        needed: frozenset[Leaf] = frozenset().union(*(residual.leaves for residual, _ in self._curves.values()))
        self.latents: list[Latent] = []
        self._effects: list[Latent] = []
        for latent in reversed(centres.order):
            if latent.leaf in needed and latent.support.elementwise and not (latent.discrete or latent.tied):
                parents = (_normal_form(latent.prior) or [latent.prior.checked])[0].leaves - {latent.leaf}
                (self._effects if parents else self.latents).insert(0, latent)
                needed |= parents
        cells = sum(latent.leaf.size for latent in self.latents)
        if cells > min(_MOST_CELLS, self._rows / 3) or needed & {latent.leaf for latent in centres.recursive}:
            self.latents = []

    def __call__(self, lanes: Lanes) -> None:
        """Moves the lanes in which that fits far better. The caller must check that they are still valid."""
        coordinates = Coordinates(self.latents)
        here = lanes.ev(coordinates.inverse)
        free = np.concatenate([lanes.free[latent] for latent in self.latents], axis=-1)
        slopes = g.concat(
            [g.spread(own.log_jacobian, latent.leaf.size) for latent, own in coordinates.transforms.items()]
        )

        def placed(shift: np.ndarray) -> Evaluator:
            ev = lanes.ev.given({coordinates.leaf: here + shift * free})
            ev = ev.given({latent.leaf: ev(own.value) for latent, own in coordinates.transforms.items()})
            for latent in self._effects:
                ev = ev.given(
                    {latent.leaf: np.where(lanes.free[latent], self._centres.centre(ev, latent), lanes.inits[latent])}
                )
            return ev

        def score(shifts: np.ndarray) -> np.ndarray:
            """The last term keeps a coordinate from drifting where the data say nothing."""
            found = []
            for shift in np.array_split(shifts, min(-(-shifts[..., 0].size * self._rows // _AT_ONCE), len(shifts))):
                ev = placed(shift)
                found.append(self._fit(ev) + (ev(slopes) - np.log1p(np.abs(shift))).sum(axis=-1))
            scores = np.concatenate(found)
            return np.where(np.isfinite(scores), scores, -np.inf)

        best = placed(_evolve(score, lanes, here.shape[-1]))
        better = (self._fit(best) > self._fit(lanes.ev) + here.shape[-1])[:, None]
        for latent in (*self.latents, *self._effects):
            lanes.set(latent, np.where(better & lanes.free[latent], best(latent.leaf), lanes.values[latent.leaf]))

    def _fit(self, ev: Evaluator) -> np.ndarray:
        priors = sum((ev(latent.prior.checked).sum(axis=-1) for latent in self.latents), np.zeros(()))
        return priors + sum(_profile(ev, factor, *form) for factor, form in self._curves.items())
