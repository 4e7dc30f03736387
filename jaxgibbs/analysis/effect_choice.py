"""Chooses the random effects that a gradient block whitens, and which form in `noncentering.py` it can afford."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Mapping, Sequence

from jaxgibbs.analysis.confounding import confounded_part, shared_part
from jaxgibbs.analysis.cost import operations
from jaxgibbs.analysis.effect_priors import NearNormal, jointly_normal, near_normal
from jaxgibbs.analysis.fields import is_field
from jaxgibbs.analysis.latents import Declined, leaves_of
from jaxgibbs.analysis.noncentering import MANY_EFFECTS, Effects, vector_width
from jaxgibbs.analysis.redundancy import redundant_means
from jaxgibbs.analysis.sparse_cholesky import SparseCholesky
from jaxgibbs.analysis.transforms import Coordinates
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.numerics import dense


def _last_level(priors: Mapping[Latent, NearNormal]) -> list[Latent]:
    """The independent scalar effects that are in no mean."""
    means = frozenset().union(*(own.mean.leaves for own in priors.values()))
    return [p for p in priors if vector_width(p) == 1 and not is_field(p) and p.leaf not in means]


def _residuals(priors: Mapping[Latent, NearNormal]) -> list[Latent]:
    """The scalar effects that are in no mean, and have others in theirs."""
    return [latent for latent in _last_level(priors) if priors[latent].mean.leaves & leaves_of(priors)]


def _convolutions(
    priors: Mapping[Latent, NearNormal], others: frozenset[Leaf], terms: Sequence[Node]
) -> dict[Latent, Node]:
    """The effects through whose sums alone data see a field, each with the field and the `others` added to it."""
    found: dict[Latent, Node] = {}
    below = [term for term in terms if not any(term in latent.prior.terms for latent in priors)]
    for field in filter(is_field, priors):
        for latent in (p for p in _last_level(priors) if p not in found and not Coordinates([p]).logarithmic.any()):
            if shared := shared_part(below, latent.leaf, field.leaf):
                found[latent] = g.apply("+", shared, confounded_part(below, latent.leaf, others) or 0)
                break
    return found


def _is_affordable(plan: SparseCholesky, latents: Sequence[Latent], most_work: float) -> bool:
    """A small corner costs about what the priors do. A larger one may cost `most_work` times as much."""
    return plan.dense.size <= dense.SMALL or plan.cost <= most_work * operations(p.prior.density for p in latents)


def _added(effects: Collection[Latent], others: frozenset[Leaf], terms: Sequence[Node]) -> dict[Latent, Node]:
    """The most numerous effects, and what some other unknowns add to each. Two sets would both make up for that."""
    most = max(effects, key=lambda latent: latent.leaf.size)
    if most.leaf.size <= MANY_EFFECTS or is_field(most) or Coordinates([most]).logarithmic.any():
        return {}
    added = confounded_part([term for term in terms if term not in most.prior.terms], most.leaf, others)
    return {most: added} if added else {}


def choose_effects(
    latents: Sequence[Latent], hidden: frozenset[Leaf], most_work: float, terms: Sequence[Node] = ()
) -> Effects | None:
    """The latents to whiten: those whose prior has an unknown scale, and the normal unknowns in their means.

    None may read a `hidden` leaf. Each gradient factorises their precision, which may cost `most_work` evaluations of
    their priors. If it would cost more, the residuals are set apart, and failing that the level with the dearest prior
    stays centred. The `terms` of the density show which other latents are added to the effects.
    """
    priors = {p: prior for p in latents if not p.prior.leaves & hidden and (prior := near_normal(p))}
    scaled = jointly_normal({latent: prior for latent, prior in priors.items() if prior.precision.leaves})
    while scaled:
        has_fields = any(map(is_field, scaled))
        sums = _convolutions(scaled, leaves_of(latents) - hidden - leaves_of(scaled), terms) if has_fields else {}
        redundant = redundant_means(scaled, priors, terms)
        apart = list(dict.fromkeys([*_residuals(scaled), *sums]))
        # Residuals see a field with its constraint, which effects that are whitened with it do not.
        choices = [[]] if not apart else [apart, []] if has_fields else [[], apart]
        for residuals, is_sparse in itertools.product(choices, (True, False) if has_fields else (True,)):
            means = frozenset().union(*(own.mean.leaves for latent, own in scaled.items() if latent not in residuals))
            means = means.difference(*(node.leaves for node in redundant.values()))
            # The residuals are placed last, so nothing that is whitened before them may depend on them.
            above = {p for p in priors if p.leaf in means and p.prior.leaves.isdisjoint(leaves_of(residuals))}
            wider = jointly_normal({p: own for p, own in priors.items() if p in scaled or p in above})
            for chosen in (wider, scaled) if scaled.keys() < wider.keys() else (scaled,):
                with contextlib.suppress(Declined):
                    others = leaves_of(latents) - hidden - leaves_of(chosen)
                    added = sums if residuals else _added(chosen, others, terms)
                    effects = Effects(chosen, residuals, added | redundant, is_sparse)
                    if _is_affordable(effects.system.cholesky, effects.latents, 0 if chosen is wider else most_work):
                        return effects
        del scaled[max(scaled, key=lambda latent: operations([latent.prior.density]))]
    return None
