"""The units of an augmented data set that were never seen, such as species, each with effects of its own.

A unit that exists and was not seen has effects that make it hard to see. So the effects tell how many units exist,
and hold the rate of inclusion in place. Here each such unit gets several *candidates* for its effects: the current ones
and fresh draws from their prior. The rate moves under the mean of their likelihoods, and then each unit picks a
candidate by its weight. That is exact for any number of candidates, and with many the effects are as good as
integrated out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgibbs.analysis.latents import Declined, by_variable, leaves_of
from jaxgibbs.analysis.nested_sums import NestedSum, at_value, either
from jaxgibbs.analysis.paths import reads
from jaxgibbs.analysis.priors import prior_draw
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.factors import Factor
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.fusion import fuse_predictors
from jaxgibbs.graph.index import gather
from jaxgibbs.graph.nodes import Leaf, Node, Segment, Take, ordered
from jaxgibbs.graph.ranges import is_binary
from jaxgibbs.library.records import REAL, Array
from jaxgibbs.numerics import forward
from jaxgibbs.numerics.random_stream import RandomStream


def _parents(latent: Latent) -> frozenset[Leaf]:
    return frozenset().union(*(node.leaves for value in latent.prior.law.values for node in value.nodes))


def _only(root: Node, elements: np.ndarray) -> Node:
    """As `take`, but it also leaves out the terms of the sums that are not selected."""
    root = g.take(root, elements)
    while True:
        narrower: dict[Node, Node] = {}
        for node in ordered([root], lambda node: node.children):
            if isinstance(node, Take) and isinstance(whole := node.source, Segment) and node.size < whole.size:
                kept, where = np.unique(node.index.array, return_inverse=True)
                if (rows := np.flatnonzero(np.isin(whole.index.array, kept))).size:
                    places = np.searchsorted(kept, whole.index.array[rows])
                    narrower[node] = g.take(g.segment(g.take(whole.source, rows), places, kept.size), where)
        replaced = g.Substitution({leaf: leaf for leaf in root.leaves} | cast("dict[Leaf, Node]", narrower))
        if not narrower or replaced(root) is root:
            return root
        root = replaced(root)


def _owners(likelihood: Node, latent: Latent, unseen: np.ndarray) -> np.ndarray | None:
    """For each cell, the place among the `unseen` of the unit that reads it, or -1. None if units share a cell."""
    units, cells = reads([likelihood], [latent])[0].nonzero()
    if np.bincount(cells, minlength=1).max() > 1:
        return None
    places, owners = np.full(likelihood.size, -1), np.full(latent.leaf.size, -1)
    places[unseen] = np.arange(unseen.size)
    owners[cells] = places[units]
    return owners if owners.max() >= 0 else None


class UnseenUnits:
    """The `states` are flags, one for each unit, and any that hang on them. They are summed out in `most_copies`.

    `rates` are the unknowns in the prior of the flags, and `latents` the effects. Raises `Declined` unless the effects
    of an unseen unit matter only to its own data, and only if it exists.
    """

    def __init__(self, model: ModelView, states: Sequence[Latent], candidates: int, most_copies: int) -> None:
        self._flags = flags = sorted(by_variable(states), key=lambda own: -sum(p.leaf.size for p in own))[-1]
        hidden, above = leaves_of(states), frozenset().union(*map(_parents, flags))
        self.rates = [latent for latent in model.joint.latents if latent.leaf in above]
        if not all(is_binary(p.leaf.range) and p.prior.mask is None for p in flags) or above & hidden or not above:
            raise Declined("its states do not hang on flags with an unknown rate")
        if any(flag.prior.edges for flag in flags):
            raise Declined("its flags are bounded")
        near = model.blanket(states) - above
        draws = {p: prior_draw(p) for p in model.joint.latents if p.leaf in near and p.leaf.range == REAL}
        draws = {p: draw for p, draw in draws.items() if draw and p.leaf.size > 1 and p.active is None}
        if not draws:
            raise Declined("its units have no effects")
        terms = [term for term in model.terms(states) if not any(term in flag.prior.terms for flag in flags)]
        (absent, present), rest = NestedSum(states, terms, most_copies).top_weights()
        if absent.leaves:
            raise Declined("the data of a unit that does not exist depend on unknowns")
        unseen = np.flatnonzero((np.atleast_2d(g.value_of(absent)) > -np.inf).any(axis=0))
        self._owners = {p: own for p in draws if (own := _owners(present, p, unseen)) is not None}
        self.latents = ordered(
            self._owners, lambda own: [p for p in self._owners if p.leaf in _parents(own) - {own.leaf}]
        )
        self._check(model, hidden, rest)

        self._count, self._draws = candidates, {p: cast("Node", draws[p]) for p in self.latents}
        (self._likelihood,) = fuse_predictors([_only(present, unseen)])
        self._mean, self._each = Leaf("mean likelihood", unseen.size), Leaf("likelihoods", candidates * unseen.size)
        self._values = {p: Leaf(f"candidates for {p.name}", candidates * p.leaf.size) for p in self.latents}
        prior = g.concat([flag.prior.density for flag in flags])
        off, on = (at_value([prior], leaves_of(flags), value)[0] for value in (0, 1))
        off, seen = g.apply("+", off, absent), np.setdiff1d(np.arange(prior.size), unseen)
        marginal = either(g.take(off, unseen), g.apply("+", g.take(on, unseen), self._mean))
        self._marginal = g.merge([(marginal, unseen), *([(g.take(on, seen), seen)] if seen.size else [])])
        every = np.tile(unseen, candidates)
        self._weights = either(g.take(off, every), g.apply("+", g.take(on, every), self._each))
        self._units = {p: g.constant(owners) for p, owners in self._owners.items()}
        self.needs = [self._likelihood, self._weights, *self._draws.values(), *self._units.values()]
        self.words = f"{', '.join(dict.fromkeys(p.name for p in self.latents))} of the unseen units nearly"

    def _check(self, model: ModelView, hidden: frozenset[Leaf], rest: Sequence[Node]) -> None:
        """The `rest` of the terms of the states belong to no unit."""
        if not self.latents:
            raise Declined("its unseen units have no effects of their own")
        effects, priors = leaves_of(self.latents), {latent.prior for latent in (*self.latents, *self._flags)}
        beside = [factor for factor in model.factors(self.rates) if factor not in {p.prior for p in self._flags}]
        if any(factor.leaves & (hidden | effects) for factor in beside):
            raise Declined("its rate is read by more than the flags")
        if any(_parents(p) & (hidden | leaves_of(self.latents[k:])) for k, p in enumerate(self.latents)):
            raise Declined("the effects of a unit cannot be drawn one after another")
        owners = np.concatenate([self._owners[latent] for latent in self.latents])
        outside = [x for own in model.factors(self.latents) if own not in priors for x in own.terms]
        outside = [*rest, *(term for term in outside if term.leaves.isdisjoint(hidden))]
        if any((owners[own.indices] >= 0).any() for own in reads(outside, self.latents)):
            raise Declined("the effects of an unseen unit are read elsewhere")
        for rows in reads([latent.prior.checked for latent in self.latents], self.latents):
            first = np.repeat(rows.indptr[:-1], np.diff(rows.indptr))
            if (owners[rows.indices] != owners[rows.indices[first]]).any():
                raise Declined("the effects of different units depend on each other")

    def priors(self) -> dict[Factor, Factor]:
        """Those of the flags, summed over their values with the mean likelihood of each unit's candidates."""
        ends = np.cumsum([flag.leaf.size for flag in self._flags])
        rows = np.split(np.arange(ends[-1]), ends[:-1])
        pairs = zip(self._flags, rows, strict=True)
        return {flag.prior: replace(flag.prior, density=g.take(self._marginal, own)) for flag, own in pairs}

    def prepared(self, ev: Evaluator, noise: RandomStream) -> Evaluator:
        """With the candidates, of which the first is the current one, and their log likelihoods."""
        stream, outer = noise.split(), ev.given({})
        outer.hoist([self._likelihood], leaves_of(self.latents))

        def candidate(number: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
            inner, own = outer.given({}), stream.at(number)
            for latent, draw in self._draws.items():
                inner.stream = own.split()
                is_fresh = (number > 0) & (inner(self._units[latent]) >= 0)
                inner = inner.given({latent.leaf: jnp.where(is_fresh, inner(draw), inner(latent.leaf))})
            return inner(self._likelihood), [inner(latent.leaf) for latent in self.latents]

        each, values = lax.map(candidate, jnp.arange(self._count, dtype=np.int32))
        each = jnp.where(each < np.inf, each, -np.inf)
        found = {self._values[latent]: x.ravel() for latent, x in zip(self.latents, values, strict=True)}
        mean = jax.nn.logsumexp(each, axis=0) - math.log(self._count)
        return ev.given(found | {self._mean: mean, self._each: each.ravel()})

    def redraw(self, ev: Evaluator, noise: RandomStream) -> dict[Leaf, Array]:
        """The effects, with each unseen unit's from one of its candidates."""
        chosen, possible = forward.draw_states(noise, ev(self._weights).reshape(self._count, -1))
        chosen, values = jnp.where(possible, chosen, 0).astype(np.int32), {}
        for latent, table in self._values.items():
            # The other cells are the same in every candidate.
            own = gather(ev.xp, chosen, jnp.maximum(ev(self._units[latent]), 0).astype(np.int32))
            values[latent.leaf] = gather(ev.xp, ev(table), own * own.size + lax.iota(np.int32, own.size))
        return values
