"""Finds how observations see some Poisson counts, for the exact sum of `thinning.py`, whose notation this shares.

A binomial size may be N less the animals that were removed before, which shifts its roots. And an observation may read
a *subset* of N, such as the animals that are present on one day, if the subset's own series has a single term. Where
each animal is in it with the chance a, that is one more binomial observation of N, with the chance a (1 - Q) for the
subset's Q.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxgibbs.analysis.latents import Declined, cell_numbers, leaves_of, where
from jaxgibbs.analysis.paths import cells_read
from jaxgibbs.analysis.priors import prior_draw
from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.linear import Part
from jaxgibbs.graph.nodes import Constant, Leaf, Node
from jaxgibbs.graph.rewrites import parts_of
from jaxgibbs.library.discrete import BINOMIAL, POISSON
from jaxgibbs.library.records import Function

_EXPM1 = Function("expm1", lambda xp, x: xp.expm1(x), (0,))


class Sightings(NamedTuple):
    """The rows of one statement that observes counts."""

    cell: np.ndarray  # the count that each reads
    seen: np.ndarray  # (data set, row)
    removed: np.ndarray  # (data set, row): the animals of the count that were no longer there to be seen
    log_missed: Node  # the log of the chance that one animal adds nothing to the observation
    is_binomial: bool

    def of_first(self, cells: int) -> Sightings:
        """The rows that read one of so many first cells."""
        at = np.flatnonzero(self.cell < cells)
        return Sightings(
            self.cell[at], self.seen[:, at], self.removed[:, at], g.take(self.log_missed, at), self.is_binomial
        )


class Subset(NamedTuple):
    """Binomial counts whose sizes are other counts."""

    latent: Latent
    size: Node
    seen: Node  # the least value of each
    chance: Node  # that an animal which was not seen is in the subset
    prior: Node  # what takes the place of its prior in the sum, up to a constant


class Design(NamedTuple):
    """Some Poisson counts, their subsets with the outer ones first, and all that is seen of those counts."""

    counts: list[Latent]
    subsets: list[Subset]
    sightings: list[Sightings]


def _table(node: Node) -> np.ndarray:
    """Whole numbers that follow from the data, with the axes (data set, row)."""
    return np.atleast_2d(np.round(g.value_of(node)).astype(np.int64))


def _multiples(node: Node, cells: dict[Leaf, np.ndarray]) -> tuple[np.ndarray, Node, Node] | None:
    """The cell of which each element is a multiple, the factors, and what is added."""
    parts, rest = linear.split([Part.whole(node, np.arange(node.size))], frozenset(cells), thorough=True)
    cell, chosen = np.full(node.size, -1), [linear.selection(part) for part in parts]
    if any(leaf not in cells for leaf, _ in chosen) or sum(part.target.size for part in parts) != node.size:
        return None
    for part, (leaf, elements) in zip(parts, chosen, strict=True):
        assert isinstance(leaf, Leaf)
        cell[part.target] = cells[leaf][elements]
    if cell.min() < 0:
        return None
    return cell, g.merge([(part.weight, part.target) for part in parts]), linear.add_up(rest, node.size)


def _not_independent(factor: Factor) -> Declined:
    return Declined(f"{where(factor)} does not see each animal independently")


def _sizes(factor: Factor, size: Node, counts: Sequence[Latent]) -> tuple[np.ndarray, Node]:
    """The count that each binomial size reads, and the known number that it takes away."""
    if (multiples := _multiples(size, cell_numbers(counts))) is None:
        raise _not_independent(factor)
    cell, multiple, added = multiples
    if g.literal_value(multiple) != 1 or added.leaves or not added.range.whole or added.range.upper > 0:
        raise _not_independent(factor)
    return cell, g.spread(g.apply("neg", added), size.size)


def _log_missed(chance: Node) -> Node:
    if parts_of(g.single(log_missed := g.apply("log1m", chance)), "log1m"):
        return g.apply("log1p", g.apply("neg", chance))  # a huge mean multiplies it where the chance is tiny
    return log_missed


def _sightings(factor: Factor, counts: Sequence[Latent]) -> Sightings:
    law, rows = factor.law, factor.rows.size
    if law.distribution not in (BINOMIAL, POISSON) or law.lower or law.upper or not factor.x or factor.x.node.leaves:
        raise _not_independent(factor)
    *chance, size = (value.flat(rows) for value in law.parameters)
    if any(own.leaves & leaves_of(counts) for own in chance):
        raise _not_independent(factor)
    # Where a count is itself observed, its rows are ordinary densities.
    read = np.flatnonzero(cells_read([size], counts, 1)[0][0] >= 0)
    if not read.size:
        raise _not_independent(factor)
    *chance, size, x, mask = (
        g.take(node, read) for node in (*chance, size, factor.x.flat(rows), g.spread(factor.mask or g.literal(1), rows))
    )
    if chance:
        (cell, removed), log_missed = _sizes(factor, size, counts), _log_missed(*chance)
    elif (multiples := _multiples(size, cell_numbers(counts))) and g.literal_value(multiples[2]) == 0:
        cell, removed, log_missed = multiples[0], multiples[2], g.apply("neg", multiples[1])
    else:
        raise _not_independent(factor)
    x, removed, log_missed = (g.apply("*", mask, node, size=read.size) for node in (x, removed, log_missed))
    return Sightings(cell, _table(x), _table(removed), log_missed, bool(chance))


def all_missed(sightings: Sequence[Sightings], size: int) -> Node:
    """log Q of each count."""
    return linear.add_up([Part.whole(own.log_missed, own.cell) for own in sightings], size)


def _subset(latent: Latent, counts: Sequence[Latent], sightings: Sequence[Sightings]) -> tuple[Subset, Sightings]:
    """From all the sightings of a binomial count. The second result is what they show of its size."""
    cells, total = cell_numbers(counts)[latent.leaf], sum(own.leaf.size for own in counts)
    least, degrees = (own[:, cells] for own in extents(sightings, total))
    if degrees.any():
        raise Declined("a binomial count is observed repeatedly")
    chance, size = (value.flat(latent.rows) for value in latent.prior.law.parameters)
    if chance.leaves & leaves_of(counts):
        raise _not_independent(latent.prior)
    cell, removed = _sizes(latent.prior, size, counts)
    seen, inner = table_node(least), g.take(all_missed(sightings, total), cells)
    log_missed = g.apply("log1p", g.apply("*", chance, g.apply(_EXPM1, inner)))
    # The product makes 0 of 0 / 0, which arises where no animal can be missed.
    hidden = g.apply("*", chance, g.apply("exp", inner))
    hidden = g.apply("*", hidden, g.apply("/", 1, g.apply("+", hidden, g.apply("-", 1, chance))))
    prior = g.apply("+", g.apply("*", seen, g.apply("log", chance)), g.apply("*", g.apply("-", size, seen), log_missed))
    return Subset(latent, size, seen, hidden, prior), Sightings(cell, least, _table(removed), log_missed, True)


def find_design(factors: Sequence[Factor], latents: Sequence[Latent]) -> Design:
    """From all the factors that read some counts. Raises `Declined` unless they are as this module describes."""
    for latent in latents:
        law = latent.prior.law
        if law.distribution not in (POISSON, BINOMIAL) or law.lower or law.upper or not prior_draw(latent):
            raise Declined("it is not a Poisson count")
        if law.distribution is POISSON and law.parameters[0].flat(latent.rows).leaves & leaves_of(latents):
            raise Declined("its mean reads a count")
    counts = [latent for latent in latents if latent.prior.law.distribution is POISSON]
    left, priors = [latent for latent in latents if latent not in counts], {latent.prior for latent in latents}
    if not counts:
        raise Declined("it is not a Poisson count")
    every, subsets = [*counts, *left], list[Subset]()
    sightings = [_sightings(factor, every) for factor in factors if factor not in priors]
    while left:
        sizes = frozenset().union(*(p.prior.law.parameters[1].flat(p.rows).leaves for p in left))
        if not (innermost := next((latent for latent in left if latent.leaf not in sizes), None)):
            raise Declined("its counts form a chain")
        subset, shown = _subset(innermost, every, sightings)
        left.remove(innermost)
        subsets.insert(0, subset)
        sightings.append(shown)
    size = sum(latent.leaf.size for latent in counts)
    return Design(counts, subsets, [own.of_first(size) for own in sightings if own.cell.min() < size])


def _sets(sightings: Sequence[Sightings]) -> int:
    return max((len(table) for own in sightings for table in (own.seen, own.removed)), default=1)


def extents(sightings: Sequence[Sightings], size: int) -> tuple[np.ndarray, np.ndarray]:
    """The least value of each count, and the degree of its series. Both have the axes (data set, cell).

    Every number below the least value must be a root. So the animals that were removed must have been seen.
    """
    least, total = np.zeros((2, _sets(sightings), size), np.int64)
    for own in sightings:
        np.add.at(total.T, own.cell, own.seen.T)
    reached = -1
    while reached < (reached := least.sum()):
        for cell, seen, removed, _, is_binomial in sightings:
            ends = removed + seen if is_binomial else np.minimum(seen, 1)
            np.maximum.at(least.T, cell, (ends * (removed <= least[:, cell])).T)
    if any((own.removed > least[:, own.cell]).any() for own in sightings):
        raise Declined("animals were removed that no observation counts")
    return least, total - least


def last_repeated_root(sightings: Sequence[Sightings], degree: int) -> int:
    """A bound on it. Beyond all removals a root repeats only if those before it do, and each adds to the degree."""
    return degree + max(int(own.removed.max()) for own in sightings) if degree else 0


def table_node(table: np.ndarray) -> Node:
    """From a table whose first axis is that of the data sets."""
    flat = table.reshape(len(table), -1).astype(float)
    return Constant(flat if len(flat) > 1 else flat[0])
