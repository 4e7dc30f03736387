"""Finds the effects whose likelihood has several hills, as the two signs of `u` in `y ~ dnorm(u^2, tau)`.

Chains often start on the same hill, and then agree on a wrong answer. So the likelihood of a sample of the cells is
scanned before any draw is made.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxgibbs.analysis.colouring import Colouring
from jaxgibbs.analysis.cost import operations
from jaxgibbs.analysis.latents import leaves_of
from jaxgibbs.analysis.plateaus import ORDINARY, ordinary
from jaxgibbs.analysis.transforms import Coordinates
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.convexity import are_concave
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf, Node, Recurrence, Rowwise, dependants

_STEPS = 2 ** np.arange(-12, 20, 1 / 3)
_LINE = np.r_[-_STEPS[::-1], 0, _STEPS]  # the coordinates that are scanned
_CELLS, _DATASETS = 16, 4  # that are scanned, of each colour and of a batch
_MOST_WORK = 30_000  # operations for one point of all the lines of a colour
_LIKE = 0.7  # the least rise of a hill above its valley, as a share of the best one's; a floor makes lower bumps
_NUDGES = (1e-12, 2e-12, 3e-12)  # relative steps, over which only rounding changes a density
_SURE, _LEAST_RISE = 1000, 1e-10  # a change counts if it is that many times the rounding, and at least this large


def _gap(heights: np.ndarray, rounding: np.ndarray) -> float | None:
    """Between the two hills of like height that are nearest to 0 on a line, if it has any."""
    rises = np.diff(heights)
    at = np.flatnonzero(np.abs(rises) > _LEAST_RISE + _SURE * (rounding[1:] + rounding[:-1]))
    tops = at[1:][(rises[at[:-1]] > 0) & (rises[at[1:]] < 0)]
    for first, second in sorted(itertools.pairwise(tops), key=lambda pair: np.abs(_LINE[list(pair)]).sum()):
        valley = np.nanmin(heights[first:second])
        if min(heights[first], heights[second]) - valley > _LIKE * (heights[tops].max() - valley):
            return float(_LINE[second] - _LINE[first])
    return None


def _some(items: np.ndarray) -> np.ndarray:
    return items[:: -(-items.size // _CELLS)]


def _bars_a_scan(node: Node) -> bool:
    """A recursion is slow on the host. The hills under a `sort` only give the same values in another order."""
    return isinstance(node, Recurrence) or (isinstance(node, Rowwise) and node.signature.name == "sort")


class Scan:
    """Lines through the likelihood of some latents, each along the unconstrained coordinate of one cell.

    There are none if it is proved concave, or if its cells need more than `most_colours`.
    """

    def __init__(self, model: ModelView, latents: Sequence[Latent], most_colours: int) -> None:
        priors, moving, near = {latent.prior for latent in latents}, leaves_of(latents), model.blanket(latents)
        factors = [factor for factor in model.factors(latents) if factor not in priors]
        terms, self._probe = [term for factor in factors for term in factor.terms], Leaf("probe", 1)
        self._others = [p for p in model.joint.latents if p.leaf in near and p.leaf not in moving]
        self._densities, self._parameters = list[Node](), list[Node]()
        if are_concave(terms, moving) or any(map(_bars_a_scan, dependants(terms, moving))):
            return
        coordinates = Coordinates(latents)
        self._leaf, free = coordinates.leaf, g.Substitution(coordinates.values)
        colouring = Colouring([*map(free, terms)], {self._leaf: np.arange(self._leaf.size)})
        if colouring.count > most_colours:
            return
        nodes = [value.node for factor in factors for value in factor.law.parameters if value.node.leaves & moving]
        nodes = [free(g.take(node, _some(np.arange(node.size)))) for node in nodes]
        for cells in g.groups(np.broadcast_to(g.value_of(colouring.colours), self._leaf.size).astype(int)).values():
            lines = self._along(_some(cells))(g.take(colouring.density, _some(cells)))
            for step in (1, 4, _CELLS):
                if self._is_cheap(density := g.take(lines, np.arange(0, lines.size, step))):
                    self._densities.append(density)
                    self._parameters += filter(self._is_cheap, map(self._along(cells), nodes))
                    break

    @property
    def has_lines(self) -> bool:
        return bool(self._densities)

    def _is_cheap(self, node: Node) -> bool:
        return operations([node], [self._probe]) <= _MOST_WORK

    def _along(self, cells: np.ndarray) -> g.Substitution:
        """With the probe as the coordinate of some cells."""
        is_probed = np.isin(np.arange(self._leaf.size), cells).astype(int)
        return g.Substitution({self._leaf: g.take(g.concat([g.literal(ORDINARY), self._probe]), is_probed)})

    def _evaluator(self, values: Mapping[Latent, np.ndarray]) -> Evaluator:
        held = {p.leaf: values[p] if p in values else ordinary(p) for p in self._others}
        return Evaluator.on_host(held, slice(_DATASETS))

    def _lines(self, ev: Evaluator, node: Node, nudge: float = 0) -> np.ndarray:
        """With the axes (line, point), and NaN where there is no finite value."""
        heights = ev.given({self._probe: (1 + nudge) * _LINE[:, None, None]}).keep_only(node).reshape(_LINE.size, -1)
        return np.where(np.isfinite(heights), heights, np.nan).T

    @np.errstate(all="ignore")
    def turns(self) -> bool:
        """Whether a parameter of some law rises and falls. Then two values of a cell may fit the data equally well."""
        ev = self._evaluator({})
        for lines in (self._lines(ev, node) for node in self._parameters if self._probe in node.leaves):
            rises, least = np.diff(lines), _LEAST_RISE * (1 + np.abs(lines[:, 1:]))
            if ((rises > least).any(axis=1) & (rises < -least).any(axis=1)).any():
                return True
        return False

    @np.errstate(all="ignore")
    def gaps(self, values: Mapping[Latent, np.ndarray]) -> list[float]:
        """The distances between hills of like height, with the other latents at some values, or else ordinary ones."""
        ev, found = self._evaluator(values), list[float]()
        for density in (own for own in self._densities if self._probe in own.leaves):
            heights = self._lines(ev, density)
            if any(_gap(line, np.zeros_like(line)) for line in heights):
                rounding = np.max([np.abs(self._lines(ev, density, nudge) - heights) for nudge in _NUDGES], axis=0)
                found += filter(None, map(_gap, heights, rounding))
        return found
