"""Normal unknowns that matter only by the sides of some thresholds that they are on, as in `step(date[j] - u[i])`.

Each side is a binary state, and those of one normal form a chain whose weights are the masses between its thresholds.
They are summed out like any other states, which integrates the normal out. Given its sides, the normal is then drawn
from its truncated law.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np

from jaxgibbs.analysis.latents import Declined, cell_numbers, leaves_of
from jaxgibbs.analysis.marginalization import Marginalization, Tables
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index, gather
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


class _Crossings(NamedTuple):
    """The elements of a comparison that read a cell, those cells, and the values at which the elements change."""

    elements: np.ndarray
    cells: np.ndarray
    values: np.ndarray


def _crossings(node: Node, cells: dict[Leaf, np.ndarray]) -> _Crossings | None:
    """If each element of a node compares at most one cell with data."""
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
    read = np.concatenate([cells[leaf][part.elements] for leaf, part in zip(leaves, parts, strict=True)])
    return _Crossings(rows, read, where + 0.0)


def _parameters(normal: Latent) -> list[Node]:
    return [value.flat(normal.leaf.size) for value in normal.prior.law.parameters]


class Thresholds:
    """The numbers with which each cell is compared, in increasing order and cell after cell.

    For each leaf, `values` has those numbers and `cells` the cell of each. A cell that nothing compares has a 0. Raises
    `Declined` if the value of a cell matters in any other way.
    """

    def __init__(self, normals: Sequence[Latent], terms: Sequence[Node]) -> None:
        if not all(map(is_plain_normal, normals)):
            raise Declined("it is continuous, and its prior is not a whole normal")
        numbers, leaves, priors = cell_numbers(normals), leaves_of(normals), {p.prior.density for p in normals}
        roots = [*(term for term in terms if term not in priors), *(node for p in normals for node in _parameters(p))]
        self.comparisons: dict[Node, _Crossings] = {}

        def below(node: Node) -> Sequence[Node]:
            if node in leaves:
                raise Declined("more of it matters than its side of fixed thresholds")
            if node.leaves.isdisjoint(leaves):
                return ()
            if crossings := _crossings(node, numbers):
                self.comparisons[node] = crossings
            return () if crossings else node.children

        ordered(roots, below)
        if not self.comparisons:
            raise Declined("it is not compared with a threshold")
        _, cells, values = map(np.concatenate, zip(*self.comparisons.values(), strict=True))
        unread = np.setdiff1d(np.arange(sum(leaf.size for leaf in leaves)), cells)
        # Complex numbers sort by their real parts first.
        self._pairs = np.unique(np.r_[cells + 1j * values, unread])
        own = {leaf: np.isin(self._pairs.real, at) for leaf, at in numbers.items()}
        self.values = {leaf: self._pairs.imag[at] for leaf, at in own.items()}
        self.cells = {leaf: self._pairs.real[at].astype(int) - numbers[leaf][0] for leaf, at in own.items()}

    def replaced(self, sides: Node) -> dict[Node, Node]:
        """Each comparison as a function of the sides, which are 1 above their thresholds."""
        far = 1 + 2 * np.abs(self._pairs.imag).max()
        above_all, found = g.Substitution({leaf: g.literal(far) for leaf in self.values}), {}
        for node, (elements, cells, values) in self.comparisons.items():
            side, above = g.take(sides, np.searchsorted(self._pairs, cells + 1j * values)), above_all(node)
            changing = g.apply("ifelse", g.take(above, elements), side, g.apply("-", 1, side))
            others = np.setdiff1d(np.arange(node.size), elements)
            found[node] = g.merge([(changing, elements), *([(g.take(above, others), others)] if others.size else [])])
        return found


def _log_mass(lower: Node, upper: Node) -> Node:
    """Of a standard normal between two points, which are mirrored if need be to lie in the accurate lower tail."""
    ends = (upper, lower), (lower, upper)
    larger, smaller = (g.apply("log_phi", g.apply("minimum", a, g.apply("neg", b))) for a, b in ends)
    return g.apply("+", larger, g.apply("log1m", g.apply("exp", g.apply("-", smaller, larger))))


class _Normal:
    """One latent and its `side` of each threshold. Between the thresholds of a cell lie its *intervals*."""

    def __init__(self, latent: Latent, thresholds: Thresholds) -> None:
        self.latent, cells, values = latent, thresholds.cells[latent.leaf], thresholds.values[latent.leaf]
        self.side, self._cells, self._values = (
            Leaf(latent.name, cells.size, BINARY),
            Index.of(cells),
            g.constant(values),
        )
        self._has_several, self._first = cells.size > latent.leaf.size, np.diff(cells, prepend=-1) > 0
        self._starts = g.constant(np.flatnonzero(self._first))
        self._counts = g.constant(np.bincount(cells))

    def state(self, at_sides: g.Substitution) -> Latent:
        """The sides as a latent, whose prior has a row for each."""
        self._mean, precision = map(at_sides, _parameters(self.latent))
        self._root = g.apply("sqrt", precision)
        mean, root = (g.take(node, self._cells) for node in (self._mean, self._root))
        margin = g.apply("*", g.apply("-", mean, self._values), root)
        prior = replace(self.latent.prior, density=self._chained(margin) if self._has_several else self._alone(margin))
        return replace(self.latent, leaf=self.side, cells=self.latent.cells[self._cells.array], prior=prior)

    def _alone(self, margin: Node) -> Node:
        """The smaller tail is the accurate one, and gives the other cheaply."""
        is_low = g.apply("<", margin, 0)
        tail = g.apply("log_phi", g.apply("ifelse", is_low, margin, g.apply("neg", margin)))
        return g.apply("ifelse", g.apply("==", is_low, self.side), tail, g.apply("log1m", g.apply("exp", tail)))

    def _chained(self, margin: Node) -> Node:
        """The mass of an interval stands at the threshold above it, and that of the highest at the one below."""
        first, later = np.flatnonzero(self._first), np.flatnonzero(~self._first)
        lowest = g.apply("log_phi", g.apply("neg", g.take(margin, first)))
        below = g.merge([(lowest, first), (_log_mass(g.take(margin, later), g.take(margin, later - 1)), later)])
        last = np.r_[first[1:], margin.size] - 1
        above = g.merge([(g.apply("log_phi", g.take(margin, last)), last), (g.literal(0), later - 1)])
        is_reached = g.merge([(g.literal(1), first), (g.take(self.side, later - 1), later)])
        stays_below = g.apply("penalty", g.apply("-", 1, self.side))
        return g.apply("ifelse", is_reached, g.apply("ifelse", self.side, above, below), stays_below)

    @property
    def needs(self) -> list[Node | Index]:
        return [self._mean, self._root, self._values, self._cells, self._starts, self._counts]

    def sides(self, ev: Evaluator) -> Array:
        return ev.as_float(ev.take(ev(self.latent.leaf), self._cells) > ev(self._values))

    def draw(self, ev: Evaluator, noise: RandomStream) -> Array:
        """From the law in the interval that the sides give. It is mirrored if need be, so as to use the lower tail."""
        xp, leaf, info, mean, root = ev.xp, self.latent.leaf, jnp.finfo(ev.dtype), ev(self._mean), ev(self._root)
        u, near, sign = noise.uniform((leaf.size,)), ev(self._values), 2 * ev(self.side) - 1
        width: Array = np.inf
        if self._has_several:
            passed = ev.segment(ev(self.side), self._cells, leaf.size)
            next_one = ev(self._starts).astype(np.int32) + passed.astype(np.int32)
            lower = jnp.where(passed > 0, gather(xp, near, jnp.maximum(next_one - 1, 0)), -np.inf)
            upper = jnp.where(passed < ev(self._counts), gather(xp, near, jnp.minimum(next_one, near.size - 1)), np.inf)
            sign, width = jnp.where(lower + upper > 2 * mean, 1.0, -1.0), upper - lower
            near = jnp.where(sign > 0, lower, upper)
        margin = sign * (mean - near) * root
        log_near = xp.log_ndtr(margin)
        if self._has_several:
            u = u + (1 - u) * xp.exp(xp.log_ndtr(margin - width * root) - log_near)
        log_p = xp.log(u) + log_near
        distance = (margin - normal_inverse(xp, log_p, log1mexp(xp, log_p))) / root
        least = 16 * float(info.eps) * jnp.abs(near) + float(info.tiny) ** 0.5  # rounding must keep the sides
        inside = jnp.minimum(jnp.maximum(distance, least), width * (1 - 16 * float(info.eps)) - least)
        return jnp.where(jnp.isfinite(distance), near + sign * inside, ev(leaf))


class Sides:
    """Makes discrete states of normal unknowns: each says between which thresholds a normal lies.

    `states` are the latents with each normal replaced by its sides.
    """

    def __init__(self, latents: Sequence[Latent], terms: Sequence[Node]) -> None:
        reals = [latent for latent in latents if not latent.discrete]
        thresholds = Thresholds(reals, terms)
        self.latents, self.normals = latents, [_Normal(latent, thresholds) for latent in reals]
        comparisons = thresholds.replaced(g.concat([normal.side for normal in self.normals]))
        # It stops at the comparisons, and so never reaches a leaf.
        self._at_sides = g.Substitution({p.leaf: p.leaf for p in reals} | cast("dict[Leaf, Node]", comparisons))
        states = {normal.latent: normal.state(self._at_sides) for normal in self.normals}
        self._priors = {latent.prior.density: state.prior.density for latent, state in states.items()}
        self.states = [states.get(latent, latent) for latent in latents]

    def rewritten(self, terms: Sequence[Node]) -> list[Node]:
        """The terms with each normal integrated over its interval."""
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
        self.needs = [*states.needs, *(need for normal in sides.normals for need in normal.needs)]
        self.words = f"{states.words} for its side of each threshold, then a truncated normal draw"

    def tables(self, terms: Sequence[Node], moving: frozenset[Leaf]) -> Tables:
        return self.states.tables(self._sides.rewritten(terms), moving)

    def candidates(self, ev: Evaluator) -> Evaluator:
        return self.states.candidates(ev)

    def log_marginal(self, ev: Evaluator, tables: Tables) -> Array:
        return self.states.log_marginal(ev, tables)

    def cost(self, tables: Tables) -> float:
        return self.states.cost(tables)

    def draw_cost(self, tables: Tables) -> float:
        return self.states.draw_cost(tables) + _TRUNCATED_DRAW * sum(
            own.latent.leaf.size for own in self._sides.normals
        )

    def draw(self, ev: Evaluator, tables: Tables, noise: RandomStream) -> dict[Leaf, Array]:
        ev = ev.given({normal.side: normal.sides(ev) for normal in self._sides.normals})
        values = self.states.draw(ev, tables, noise)
        ev = ev.given(values)
        for normal in self._sides.normals:
            del values[normal.side]
            values[normal.latent.leaf] = normal.draw(ev, noise)
        return values
