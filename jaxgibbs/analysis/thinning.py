"""The exact sum over Poisson counts that are seen only through binomial or Poisson observations, as in N-mixtures.

Let N have the mean L, and let n be the least value that its observations allow. As a function of N, their likelihood is
Q^N times a polynomial whose roots are whole numbers below n, where Q is the chance that an animal is never seen. In
falling factorials that polynomial has finitely many coefficients c, none negative, and they depend only on the data. So

    the sum over N  =  (the density at N = n)  *  exp(L Q)  *  sum over m of c[m] (L Q)^m,    with c[0] = 1.

Here n + m is the number of different animals that were seen, and the others are a Poisson count with the mean L Q.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.analysis.cost import operations
from jaxgibbs.analysis.discrete import states
from jaxgibbs.analysis.latents import bounds_of, cell_numbers, leaves_of
from jaxgibbs.analysis.marginalization import Marginalization, Tables
from jaxgibbs.analysis.paths import cells_read
from jaxgibbs.analysis.sightings import Design, Sightings, all_missed, extents, last_repeated_root, table_node
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.linear import Part
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.library.records import Array
from jaxgibbs.numerics import forward, variates
from jaxgibbs.numerics.elementary import exp, log
from jaxgibbs.numerics.random_stream import RandomStream

_TERM, _COUNT, _VARIATE = 14, 60, 300  # operations for a term of a series, for the rest of a count, and for its draw
_BAND = 400  # terms that a further band of series must save, as each is compiled on its own
_NOTHING = -1e4  # a log mean whose powers all vanish, and whose product with 0 is still 0


def _log_coefficients(least: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """With the axes (power, polynomial), from the roots beyond the first 0 to `least` - 1. A root of -1 is none.

    Write (N)k for a falling factorial. Then (N)k (N - j) = (N)k+1 + (k - j) (N)k.
    """
    logs = np.full((len(roots) + 1, least.size), -np.inf)
    logs[0] = 0
    for degree, root in enumerate(roots, 1):
        at = np.flatnonzero(root >= 0)
        old, gap = logs[:degree, at], least[at] - root[at]
        logs[1 : degree + 1, at] = np.logaddexp(
            logs[1 : degree + 1, at] + np.log(gap + np.arange(1, degree + 1)[:, None]), old
        ) - np.log(gap)
    return logs


def _series(sightings: Sequence[Sightings], least: np.ndarray, width: int) -> np.ndarray:
    """The log coefficients, with the axes (data set, power, cell)."""
    sets, size = least.shape
    # How often each number is a root: y of a binomial brings y numbers from those removed on, and y of a Poisson
    # brings 0 y times.
    numbers = np.arange(last_repeated_root(sightings, width - 1) + 1)
    times = np.zeros((sets, size, numbers.size), np.int64)
    for cell, seen, removed, _, is_binomial in sightings:
        by_row, beyond = seen.T[..., None], numbers - removed.T[..., None]
        roots = (beyond >= 0) & (beyond < by_row) if is_binomial else by_row * (numbers == 0)
        np.add.at(times.swapaxes(0, 1), cell, roots)
    keys = np.c_[least.ravel(), np.maximum(times - 1, 0).reshape(-1, numbers.size)]
    keys, which = np.unique(keys, axis=0, return_inverse=True)
    roots = np.full((width - 1, len(keys)), -1)
    for k, own in enumerate(keys[:, 1:]):
        roots[: own.sum(), k] = np.repeat(numbers, own)
    return _log_coefficients(keys[:, 0], roots)[:, which.reshape(sets, size)].swapaxes(0, 1)


def _bands(widths: np.ndarray) -> list[int]:
    """Where to cut some falling widths, so that the series of a band are about as long as its first."""
    savings = (widths[0] - widths) * np.arange(widths.size, 0, -1)
    if savings[cut := int(savings.argmax())] < max(_BAND, widths.sum() / 4):
        return [widths.size]
    return [*_bands(widths[:cut]), *(cut + end for end in _bands(widths[cut:]))]


def _shares(logs: Array, log_mean: Array) -> tuple[Array, Array]:
    """The terms of some series over their largest, and the log of that."""
    table = logs + jnp.arange(len(logs), dtype=logs.dtype)[:, None] * log_mean
    top = jnp.max(table, axis=0)
    return exp(table - top), top


@jax.custom_jvp
def _log_series(logs: Array, log_mean: Array) -> Array:
    terms, top = _shares(logs, log_mean)
    return top + log(jnp.sum(terms, axis=0))


@_log_series.defjvp
def _log_series_slope(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The slope is the mean power. The coefficients are data."""
    terms, top = _shares(*primals)
    total, powers = jnp.sum(terms, axis=0), jnp.arange(len(terms), dtype=terms.dtype)[:, None]
    return top + log(total), tangents[1] * (jnp.sum(powers * terms, axis=0) / total)


class ThinnedSum(Marginalization):
    """Sums over all values of the counts, and of some flags of which each density and each count reads one at most.

    For each value of the flags the tables hold the log weights of the flags, and L, log L and log Q of each count.
    """

    def __init__(self, design: Design, flags: Sequence[Latent]) -> None:
        counts, self._subsets, sightings = design
        self._counts, self._flags = counts, flags
        self.latents = [*counts, *flags, *(own.latent for own in self._subsets)]
        self.words = f"exact draw of {'each flag, and of ' * bool(flags)}the numbers seen and unseen"
        self.couples_states, self._size = bool(flags), sum(latent.leaf.size for latent in counts)
        least, degrees = extents(sightings, self._size)
        self._least, widths = table_node(least), degrees.max(axis=0) + 1
        order = np.argsort(-widths, kind="stable")
        self._order, self._back = Index.of(order), Index.of(np.argsort(order))
        series, self._ends = _series(sightings, least, int(widths.max())), _bands(widths[order])
        self._logs = [table_node(series[:, : widths[own[0]], own]) for own in np.split(order, self._ends[:-1])]

        means = [latent.prior.law.parameters[0].flat(latent.rows) for latent in counts]
        at_least = {leaf: g.take(self._least, at) for leaf, at in cell_numbers(counts).items()}
        self._at_least = g.Substitution(at_least | {own.latent.leaf: own.seen for own in self._subsets})
        # A prior's -L is left out here. With L Q it makes L (Q - 1), which does not cancel when L is huge.
        self._priors = {
            p.prior.density: g.apply("*", at_least[p.leaf], g.apply("log", mean))
            for p, mean in zip(counts, means, strict=True)
        }
        self._priors |= {own.latent.prior.density: self._at_least(own.prior) for own in self._subsets}
        log_missed = all_missed(sightings, self._size)
        self._rates = g.concat(means), g.concat([g.apply("log", mean) for mean in means]), log_missed

        self._lowest, self._places = flags[0].leaf.range.lower if flags else 0, sum(p.leaf.size for p in flags) + 1
        self._values = [
            g.Substitution(dict.fromkeys(leaves_of(flags), g.literal(self._lowest + k)))
            for k in range(int(states(flags[0])) if flags else 1)
        ]
        self._flag_of_count = Index.of(self._flag_of(g.apply("+", self._rates[0], log_missed)) % self._places)
        self.needs = [self._least, *self._logs, self._order, self._back, self._flag_of_count]
        self.needs += [node for own in self._subsets for node in (own.size, own.seen, own.chance)]

    def _flag_of(self, node: Node) -> np.ndarray:
        """The flag that each element reads, or -1."""
        return cells_read([node], self._flags, 1)[0][0] if self._flags else np.full(node.size, -1)

    def tables(self, terms: Sequence[Node], moving: frozenset[Leaf]) -> Tables:
        rest, flagged = list[Node](), list[Part]()
        for term in (self._priors.get(term) or self._at_least(term) for term in terms):
            if term.leaves.isdisjoint(leaves_of(self._flags)):
                rest.append(term)
                continue
            flag = self._flag_of(term)
            for is_flagged, rows in g.groups(flag >= 0).items():
                flagged += [Part.whole(g.take(term, rows), flag[rows])] * is_flagged
                rest += [g.take(term, rows)] * (not is_flagged)
        if self._flags:  # their range is wider than the bounds of some cells
            cells, (lower, upper) = g.concat([latent.leaf for latent in self._flags]), bounds_of(self._flags)
            allowed = g.apply("&&", g.apply(">=", cells, lower), g.apply("<=", cells, upper))
            flagged.append(Part.whole(g.apply("penalty", allowed), np.arange(cells.size)))
        weights = linear.add_up(flagged, self._places, moving)
        return Tables([value(node) for value in self._values for node in (weights, *self._rates)], rest)

    @staticmethod
    def _by_value(tables: Tables) -> list[list[Node]]:
        return [tables.nodes[first : first + 4] for first in range(0, len(tables.nodes), 4)]

    def _banded(self, ev: Evaluator, log_mean: Array) -> list[tuple[Array, Array]]:
        """The log coefficients of each band, and its part of some log means."""
        ordered = ev.take(jnp.where(log_mean > _NOTHING, log_mean, _NOTHING), self._order)
        parts = jnp.split(ordered, self._ends[:-1])
        return [(ev(logs).reshape(-1, part.size), part) for logs, part in zip(self._logs, parts, strict=True)]

    def _log_weights(self, ev: Evaluator, tables: Tables) -> Array:
        """With the axes (value, flag). The last flag stands for the counts that have none."""
        weights = []
        for weight, mean, log_mean, log_missed in self._by_value(tables):
            if g.literal_value(mean) == 0:
                weights.append(ev(weight))
                continue
            series = jnp.concatenate([_log_series(*own) for own in self._banded(ev, ev(log_mean) + ev(log_missed))])
            unseen = ev(mean) * jnp.expm1(ev(log_missed))
            if self._flags:
                weights.append(
                    ev(weight) + ev.segment(unseen + ev.take(series, self._back), self._flag_of_count, self._places)
                )
            else:
                weights.append(jnp.sum(unseen + series, keepdims=True))
        return jnp.stack(weights)

    def log_marginal(self, ev: Evaluator, tables: Tables) -> Array:
        weights = self._log_weights(ev, tables)
        return forward.sum_out(weights) if self._flags else weights[0, 0]

    def cost(self, tables: Tables) -> float:
        series = _TERM * sum(logs.size for logs in self._logs) + _COUNT * self._size
        return operations(tables.nodes) + series * sum(g.literal_value(own[1]) != 0 for own in self._by_value(tables))

    def draw_cost(self, tables: Tables) -> float:
        cells = self._size + sum(own.latent.leaf.size for own in self._subsets)
        return (1 + bool(self._flags)) * self.cost(tables) + _VARIATE * cells

    def draw(self, ev: Evaluator, tables: Tables, noise: RandomStream) -> dict[Leaf, Array]:
        """A flag whose weights have all rounded to nothing keeps its value, and so do the counts below it."""
        log_mean, *others = (ev(own[2]) + ev(own[3]) for own in self._by_value(tables))
        flags, possible = jnp.zeros(self._places, np.int32), jnp.ones(self._places, bool)
        if self._flags:
            flags, possible = forward.draw_states(noise, self._log_weights(ev, tables))
        for value, other in enumerate(others, 1):
            log_mean = jnp.where(ev.take(flags, self._flag_of_count) == value, other, log_mean)
        more = [forward.choose(_shares(*own)[0], noise.uniform(own[1].shape)) for own in self._banded(ev, log_mean)]
        counts = ev(self._least) + ev.take(jnp.concatenate(more), self._back) + variates.poisson(noise, exp(log_mean))
        new = jnp.concatenate([counts, ev.as_float(flags[:-1]) + self._lowest])
        drawn = jnp.concatenate([ev.take(possible, self._flag_of_count) & jnp.isfinite(counts), possible[:-1]])
        places = {leaf: slice(at[0], at[-1] + 1) for leaf, at in cell_numbers([*self._counts, *self._flags]).items()}
        values = {leaf: jnp.where(drawn[at], new[at], ev(leaf)) for leaf, at in places.items()}
        for latent, size, seen, chance, _ in self._subsets:
            now = ev.given(dict(values))
            inside = now(seen) + variates.binomial(noise, now(size) - now(seen), jnp.minimum(now(chance), 1))
            values[latent.leaf] = jnp.where(jnp.isfinite(inside), inside, ev(latent.leaf))
        return values
