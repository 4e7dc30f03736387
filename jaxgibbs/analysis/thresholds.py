"""Normal unknowns that matter only by the side of a threshold that they are on, as in `step(u[i])`.

The side is a Bernoulli state whose probability is a normal tail. It is summed out like any other, which integrates the
normal out. Given its side, the normal is then drawn from its truncated law.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxgibbs.analysis.latents import Declined, cell_numbers, leaves_of
from jaxgibbs.analysis.marginalization import Marginalization, Tables
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Apply, Leaf, Node, ordered
from jaxgibbs.library.records import BINARY, Array
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.numerics.special import log1mexp, normal_inverse

_COMPARISONS = ("step", "<", "<=", ">", ">=")
_TRUNCATED_DRAW = 300  # operations


def is_plain_normal(latent: Latent) -> bool:
    """Whether it has an untruncated `dnorm` prior, in every data set."""
    prior = latent.prior
    return (
        prior.law.distribution.name == "dnorm" and not any(latent.bounds) and latent.active is None and not latent.tied
    )


def _crossings(node: Node, cells: dict[Leaf, np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
    """If each element of a node compares at most one cell with data: those cells, and their thresholds."""
    if not isinstance(node, Apply) or node.name not in _COMPARISONS or not node.leaves <= cells.keys():
        return None
    gap = node.children[0] if node.name == "step" else g.apply("-", *node.children)
    parts, rest = linear.split([linear.Part.whole(gap, np.arange(gap.size))], node.leaves, thorough=True)
    leaves = [part.node for part in parts if isinstance(part.node, Leaf)]
    if not parts or len(leaves) < len(parts):
        return None
    rows = np.concatenate([part.target for part in parts])
    slopes = g.concat([g.spread(part.weight, part.target.size) for part in parts])
    where = -g.value_of(g.apply("/", g.take(linear.add_up(rest, gap.size), rows), slopes))
    if np.bincount(rows).max() > 1 or where.ndim > 1 or not np.isfinite(where).all():
        return None
    return np.concatenate([cells[leaf][part.elements] for leaf, part in zip(leaves, parts, strict=True)]), where


def thresholds(normals: Sequence[Latent], terms: Sequence[Node]) -> dict[Leaf, np.ndarray]:
    """The one number with which each cell is compared. Raises `Declined` if its value matters in any other way."""
    if not all(map(is_plain_normal, normals)):
        raise Declined("it is continuous, and its prior is not a whole normal")
    cells, leaves, priors = cell_numbers(normals), leaves_of(normals), {latent.prior.density for latent in normals}
    roots = [term for term in terms if term not in priors]
    roots += [node for latent in normals for value in latent.prior.law.parameters for node in value.nodes]
    found: list[tuple[np.ndarray, np.ndarray]] = []

    def below(node: Node) -> Sequence[Node]:
        if node in leaves:
            raise Declined("more of it matters than its side of a fixed threshold")
        if node.leaves.isdisjoint(leaves):
            return ()
        if crossings := _crossings(node, cells):
            found.append(crossings)
        return () if crossings else node.children

    ordered(roots, below)
    values = np.zeros(sum(leaf.size for leaf in leaves))
    for at, where in found:
        values[at] = where
    if not found or any((values[at] != where).any() for at, where in found):
        raise Declined("it is not compared with one threshold")
    return {leaf: values[at] for leaf, at in cells.items()}


class Sides:
    """`states` are the latents with each normal replaced by its side, which is 1 above the threshold."""

    def __init__(self, latents: Sequence[Latent], terms: Sequence[Node]) -> None:
        normals = [latent for latent in latents if not latent.discrete]
        self.latents, self.threshold = latents, {leaf: g.constant(x) for leaf, x in thresholds(normals, terms).items()}
        self.side = {leaf: Leaf(leaf.name, leaf.size, BINARY) for leaf in self.threshold}
        # Any value on the right side serves the comparisons.
        reach = {leaf: g.apply("+", 1, g.apply("abs", at)) for leaf, at in self.threshold.items()}
        points = {leaf: g.apply("*", reach[leaf], g.apply("-", side, 0.5)) for leaf, side in self.side.items()}
        self._at_sides = g.Substitution({leaf: g.apply("+", self.threshold[leaf], x) for leaf, x in points.items()})
        self.margin: dict[Leaf, Node] = {}  # of the mean above the threshold, in standard deviations
        self.root_precision: dict[Leaf, Node] = {}
        self._priors: dict[Node, Node] = {}
        for latent in normals:
            leaf = latent.leaf
            mean, precision = (self._at_sides(value.flat(leaf.size)) for value in latent.prior.law.parameters)
            self.root_precision[leaf] = root = g.apply("sqrt", precision)
            self.margin[leaf] = margin = g.apply("*", g.apply("-", mean, self.threshold[leaf]), root)
            # The smaller tail is the accurate one, and gives the other cheaply.
            is_low = g.apply("<", margin, 0)
            tail = g.apply("log_phi", g.apply("ifelse", is_low, margin, g.apply("neg", margin)))
            bulk = g.apply("log1m", g.apply("exp", tail))
            self._priors[latent.prior.density] = g.apply("ifelse", g.apply("==", is_low, self.side[leaf]), tail, bulk)
        self.states = [self._state(latent) if latent in normals else latent for latent in latents]

    def _state(self, latent: Latent) -> Latent:
        prior = replace(latent.prior, density=self._priors[latent.prior.density])
        return replace(latent, leaf=self.side[latent.leaf], prior=prior)

    def rewritten(self, terms: Sequence[Node]) -> list[Node]:
        """The terms with each normal integrated over its side."""
        return [self._priors.get(term) or self._at_sides(term) for term in terms]


class SideSum(Marginalization):
    """The integral over thresholded normals, as a sum over their `sides` and any discrete states beside them."""

    verb = "integrated out"

    def __init__(self, sides: Sides, states: Marginalization) -> None:
        self.latents, self.states, self._sides, self.couples_states = (
            sides.latents,
            states,
            sides,
            states.couples_states,
        )
        self.needs = [*states.needs, *sides.threshold.values(), *sides.margin.values(), *sides.root_precision.values()]
        self.words = f"{states.words} for the side of its threshold, then a truncated normal draw"

    def tables(self, terms: Sequence[Node], moving: frozenset[Leaf]) -> Tables:
        return self.states.tables(self._sides.rewritten(terms), moving)

    def candidates(self, ev: Evaluator) -> Evaluator:
        return self.states.candidates(ev)

    def log_marginal(self, ev: Evaluator, tables: Tables) -> Array:
        return self.states.log_marginal(ev, tables)

    def cost(self, tables: Tables) -> float:
        return self.states.cost(tables)

    def draw_cost(self, tables: Tables) -> float:
        return self.states.draw_cost(tables) + _TRUNCATED_DRAW * sum(leaf.size for leaf in self._sides.side)

    def draw(self, ev: Evaluator, tables: Tables, noise: RandomStream) -> dict[Leaf, Array]:
        sides, xp = self._sides, ev.xp
        ev = ev.given({side: ev.as_float(ev(leaf) > ev(sides.threshold[leaf])) for leaf, side in sides.side.items()})
        values = self.states.draw(ev, tables, noise)
        ev = ev.given(values)
        for leaf, side in sides.side.items():
            sign, threshold, info = 2 * values.pop(side) - 1, ev(sides.threshold[leaf]), jnp.finfo(ev.dtype)
            margin = sign * ev(sides.margin[leaf])
            log_p = xp.log(noise.uniform((leaf.size,))) + xp.log_ndtr(margin)
            distance = (margin - normal_inverse(xp, log_p, log1mexp(xp, log_p))) / ev(sides.root_precision[leaf])
            least = 16 * float(info.eps) * jnp.abs(threshold) + float(info.tiny) ** 0.5  # rounding must keep the side
            values[leaf] = jnp.where(jnp.isfinite(distance), threshold + sign * jnp.maximum(distance, least), ev(leaf))
        return values
