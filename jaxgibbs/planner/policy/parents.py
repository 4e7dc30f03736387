"""The policy for the parameters of priors under which few cells meet data."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import numpy as np

from jaxgibbs.analysis.edges import on_edge
from jaxgibbs.analysis.latents import Declined, leaves_of
from jaxgibbs.analysis.priors import has_quantiles, prior_draw, prior_quantile
from jaxgibbs.analysis.restated import Integral
from jaxgibbs.analysis.switches import is_plain_real
from jaxgibbs.analysis.unseen_units import UnseenUnits
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.planner.policy.discrete import MOST_COPIES
from jaxgibbs.planner.policy.fallback import blocks
from jaxgibbs.planner.policy.selection import Selection
from jaxgibbs.planner.rules.conjugate import ConjugateDraw
from jaxgibbs.planner.rules.parents import Collapsing, ProposingFromPrior
from jaxgibbs.planner.rules.slicing import Slicing
from jaxgibbs.planner.scheduler import reads

NEGLIGIBLE = 1e-4  # a share of a prior that slices may miss, as it lies below the smallest float
# For the effects of each unseen unit. The rate of inclusion is slow if a good share of the units are hard to see, and
# then one of so many draws nearly always is.
CANDIDATES = 8
MOST_CANDIDATE_WORK = 0.5  # as a share of the cost of the rate's other update


def _underflows(latent: Latent) -> bool:
    """With one component or no coefficient in use, the posterior is the prior, and has its tail at 0 too."""
    if latent.leaf.size > 1 or latent.leaf.range.lower != 0 or not (has_quantiles(latent) and prior_draw(latent)):
        return False
    return bool(on_edge(np, prior_quantile(latent, NEGLIGIBLE), np.inf).all())


def update_parents(selection: Selection, integral: Integral) -> None:
    """How much is known of them changes with the number of cells in use, so they get updates with no step size."""
    model, below = selection.model, integral.latents
    leaves = frozenset().union(*(latent.prior.leaves for latent in below))
    parents = [p for p in selection.free if p.leaf in leaves and p not in below and is_plain_real(model, p)]
    selection.take(selection.ask(Collapsing(ConjugateDraw(), integral), parents))
    parents = [latent for latent in parents if latent in selection.open]
    vague = list(filter(_underflows, parents))
    selection.take(selection.ask(Collapsing(ProposingFromPrior(), integral), vague))
    for block in blocks(model, parents):
        selection.take(selection.ask(Collapsing(Slicing(), integral), block, model.with_tails_of(vague)))


def free_inclusion_rates(selection: Selection) -> None:
    """The effects of unseen units hold the rate of inclusion in place, even with the flags summed out.

    So it also gets slices with those effects nearly integrated out. These come before any redraw, and so may not read
    what another sum has left stale.
    """
    model, summed = selection.model, leaves_of(p for total in selection.marginal.sums for p in total.latents)
    for total in selection.marginal.sums:
        users = [own for own in selection.chosen if total in own.marginalizes]
        if not users or not total.is_complete or not all(latent.discrete for latent in total.latents):
            continue
        with contextlib.suppress(Declined):
            units = UnseenUnits(model, total.latents, CANDIDATES, MOST_COPIES)
            is_fast = all(latent.name not in selection.plain for latent in (*units.rates, *units.latents))
            if is_fast and all(is_plain_real(model, latent) for latent in units.rates):
                for own in selection.ask(Collapsing(Slicing(), units, CANDIDATES), units.rates):
                    own = replace(own, marginalizes=[total], assists=own.writes)
                    if summed.isdisjoint(reads(own)) and own.cost <= MOST_CANDIDATE_WORK * users[0].cost:
                        selection.take([own])
