"""Finds random effects whose prior mean the data cannot see, or cannot tell from another unknown.

That is so in `u[i] - mean(u[])`, in `u[i] - u[j]`, and in `a + u[i]` where both `a` and the mean of `u` are unknown.
The effects then wander with their mean, and only their distances from it are worth whitening.

Trials at one point decide. The answer only guides a change of coordinates, which is exact either way.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxgibbs.analysis.effect_priors import NearNormal
from jaxgibbs.analysis.fields import is_field
from jaxgibbs.analysis.latents import leaves_of
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf, Node

_STEP = 0.3  # of a mean in a trial, and the size of the values that it starts from
_ROUNDING = 1e-6  # in a log density
_VAGUE = 0.25  # the change in a fixed prior that still counts as none: its standard deviation is then about 1 or more
_MOST_PARTNERS = 6  # each costs two evaluations of the density

Shifts = dict[Leaf, np.ndarray]


def _compensations(partners: Mapping[Latent, NearNormal], shift: float) -> Iterator[Shifts]:
    """Moves that might make up for a shift: none, that of other effects with their mean, or that of an intercept."""
    yield {}
    likeliest = sorted(partners, key=lambda latent: not partners[latent].mean.leaves)
    for latent in likeliest[:_MOST_PARTNERS]:
        above = partners[latent].mean.leaves
        cells = {leaf: (np.arange(leaf.size) == 0) | bool(above) for leaf in (latent.leaf, *above)}
        yield from ({leaf: sign * shift * at for leaf, at in cells.items()} for sign in (-1, 1))


def _is_redundant(effects: Leaf, mean: Node, partners: Mapping[Latent, NearNormal], terms: Sequence[Node]) -> bool:
    if any(leaf.range.whole for leaf in mean.leaves):
        return False
    generator = np.random.default_rng(0)

    def ordinary(leaf: Leaf) -> np.ndarray:
        shares = generator.uniform(0.5, 1, leaf.size)
        # States must differ, or a coefficient of theirs would pass for an intercept.
        values = np.where(shares < 0.9, 1.0, 0.0) if leaf.range.whole else _STEP * shares
        return np.clip(values, leaf.range.lower, leaf.range.upper)

    values = {
        leaf: ordinary(leaf) for leaf in sorted(frozenset().union(*(t.leaves for t in terms)), key=lambda x: x.id)
    }
    here = Evaluator.on_host(values, 0)

    def moved(shifts: Shifts) -> Evaluator:
        return Evaluator.on_host(values | {leaf: values[leaf] + shift for leaf, shift in shifts.items()}, 0)

    def is_seen(shifts: Shifts, by: Sequence[Node]) -> bool:
        there = moved(shifts)
        changes = ((term, np.abs(there(term) - here(term))) for term in by if not term.leaves.isdisjoint(shifts))
        return any(np.nansum(x) > _VAGUE if len(term.leaves) == 1 else (x > _ROUNDING).any() for term, x in changes)

    own = {leaf: np.full(leaf.size, _STEP) for leaf in mean.leaves}
    own[effects] = moved(own)(mean) - here(mean)
    below = [term for term in terms if effects in term.leaves and not mean.leaves <= term.leaves]
    is_unseen = any(not is_seen(other | own, terms) for other in _compensations(partners, own[effects].mean()))
    return is_unseen and bool(np.isfinite(own[effects]).all()) and is_seen({effects: ordinary(effects)}, below)


def redundant_means(
    effects: Mapping[Latent, NearNormal], priors: Mapping[Latent, NearNormal], terms: Sequence[Node]
) -> dict[Latent, Node]:
    """Those of some effects whose mean is redundant in the terms, each with minus that mean.

    `priors` has the latents that might stand in for it. A mean that is itself among the effects is never redundant.
    """
    read = frozenset().union(*(term.leaves for term in terms))
    unbounded = {
        p: own for p, own in priors.items() if p.leaf.range.lower < 0 and not is_field(p) and p.prior.leaves <= read
    }
    found = {}
    for latent, own in unbounded.items():
        if latent in effects and own.mean.leaves and own.mean.leaves.isdisjoint(leaves_of(effects)):
            near = frozenset().union(*(term.leaves for term in terms if latent.leaf in term.leaves))
            near -= latent.prior.leaves
            partners = {
                p: other
                for p, other in unbounded.items()
                if p.leaf in near and (other.mean.leaves or not other.precision.leaves)
            }
            with np.errstate(all="ignore"):
                if _is_redundant(latent.leaf, own.mean, partners, terms):
                    found[latent] = g.spread(g.apply("neg", own.mean), latent.leaf.size)
    return found
