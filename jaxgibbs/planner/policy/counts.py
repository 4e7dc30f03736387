"""The policy for counts that are tied to each other: by a sum, or in a chain.

Most models have no such counts, so each rule for them is imported where it is first asked.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxgibbs.analysis.discrete import states
from jaxgibbs.analysis.latents import by_variable, leaves_of
from jaxgibbs.analysis.switches import can_switch, find_switched, is_plain_real
from jaxgibbs.analysis.transforms import dimension
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Leaf
from jaxgibbs.library.backend import NUMPY
from jaxgibbs.library.discrete import BERNOULLI, CATEGORICAL
from jaxgibbs.library.supports import FIXED_SUM
from jaxgibbs.mcmc.hmc_adaptation import ALONG_RIDGES
from jaxgibbs.planner.candidate import Candidate
from jaxgibbs.planner.policy.continuous import MOST_FACTORISATION
from jaxgibbs.planner.policy.fallback import FEW_VALUES, blocks, is_enumerable
from jaxgibbs.planner.policy.modes import MOST_JUMPING_CELLS, MOST_SWITCHES
from jaxgibbs.planner.policy.selection import Selection
from jaxgibbs.planner.rules.exchange import Exchanges
from jaxgibbs.planner.rules.gradient import GradientBlock
from jaxgibbs.planner.rules.slicing import OccasionalSlicing, Slicing

if TYPE_CHECKING:
    from jaxgibbs.analysis.count_sums import ChainSum

LARGE_COUNT = 30  # an observation of this size suggests counts so large that rounding them hardly changes the density
TINY_COUNT = 2  # counts that are never seen above it have a curvature of about 1 or more, as those near 0 do
LEAST_RELAXED_SUCCESS = 0.03  # below which a trajectory on relaxed counts gains less than it costs
# Rounding a count whose log density has curvature h adds about h^2 / 50 to the variance of the log acceptance ratio.
MOST_ROUGHNESS = 100.0  # the sum of h^2 over the counts that move, at which half of the proposals still succeed
# Where some counts must be held and the middle one has this curvature, a spread of 2, random steps do as well for less.
MOST_MIDDLE_CURVATURE = 0.25
STEPS_BESIDE_RELAXED = 0.15  # of its cost, however well it does: it fails in a tail where counts are 0
LONGEST_LOCAL_SUM = 24  # terms; one of more changes little with a few of them, and would need a colour for each
LONGEST_RELAXED_PERIOD = 30  # sweeps between rounds of slices, which reach the states that the smooth model lacks
MOST_EXCHANGES = 30  # pairs of cells of one sum in a sweep; each pair evaluates the density of the whole sum
# A window holds this many times the largest count in the data, and a few more: enough if a third of animals are seen.
WINDOW_FACTOR, WINDOW_MARGIN, LEAST_WINDOW = 2.5, 4, 16
WIDEST_WINDOW = 400  # no filter this wide is cheap enough, and its tables of data would be slow to make
# A closed-form sum has a term for each sighting beyond a count's largest observation. Where there are more than this
# on average, the counts are large and cheaper to relax. The other two bound the time and memory of planning.
MOST_MEAN_DEGREE, MOST_DEGREE, MOST_SERIES_ENTRIES = 100, 1000, 2e7
FLAGGED_BLOCK = 20  # integers; holds most of a count whose standard deviation is up to 5
MOST_TERMS = 8  # of a total; each is a convolution of its own to compile
MOST_FLAG_VALUES = 8  # each costs a pass of the filter
MOST_FLAG_ROUNDS = 8  # proposals in a sweep for the flags of one site, each of which redraws all the site's counts
LEAST_FLAGS = 10  # fewer may be switches of the parameters, which are better kept than summed out
# Operations for each count in one filtered density. A sweep then costs 20 of single steps, which need hundreds a draw.
MOST_FILTER_WORK = 40_000
MOST_FILTER_WORK_IN_ALL = 2e9  # it bounds the tables that are held in memory
SLICES_PER_EDGE = 4  # rounds for each sweep that finds a count at the end of its window, as few rounds take it across
LONGEST_PERIOD = 50  # sweeps between rounds of slices that warm-up saw no need for; they then add little to the cost


def exchange(selection: Selection) -> None:
    """Cells that are held to a sum have no other way to move."""
    selection.take(selection.ask(Exchanges(MOST_EXCHANGES), selection.open))
    selection.note("faster update", set(selection.open) - set(selection.free), "the plain one was asked for")


def _is_single(latent: Latent) -> bool:
    """Whether its cells can move without keeping a sum."""
    return latent.support != FIXED_SUM and not latent.tied and dimension(latent) > 0


def _is_category(latent: Latent) -> bool:
    law = latent.prior.law
    return law.distribution is BERNOULLI or any(value.shape for value in law.parameters)


def _linked_counts(model: ModelView, latents: Sequence[Latent]) -> Iterator[list[Latent]]:
    """The sets of counts that share densities, and of which some have too many values to enumerate."""
    others = {latent.leaf: latent for latent in latents if latent.discrete and not _is_category(latent)}
    order = {latent: k for k, latent in enumerate(latents)}
    while others:
        linked = [others.pop(next(iter(others)))]
        for latent in linked:
            linked += [others.pop(leaf) for leaf in model.blanket([latent]) if leaf in others]
        if not is_enumerable(model, linked):
            yield sorted(linked, key=order.__getitem__)


def _first_counts(selection: Selection, counts: Sequence[Latent]) -> list[Latent]:
    """Categories beside some counts that may be counts too: their prior is fixed, and has no gap that stops a slice."""
    near, found = selection.model.blanket(counts), []
    for latent in selection.free:
        law = latent.prior.law
        if latent.leaf in near and law.distribution is CATEGORICAL and latent.prior.leaves == {latent.leaf}:
            weights = g.value_of(law.parameters[0].flat(latent.rows))
            possible = weights.reshape(-1, law.parameters[0].width, latent.rows) > 0
            if np.diff(possible, axis=1, prepend=False, append=False).sum(axis=1).max() <= 2:
                found.append(latent)
    return [latent for latent in found if latent not in selection.apart and not latent.tied]


def _largest_seen(model: ModelView, counts: Sequence[Latent]) -> float:
    seen = [factor.x.node for factor in model.factors(counts) if factor.observed and factor.x]
    return max((node.range.upper for node in seen if not node.leaves), default=0.0)


def _largest(model: ModelView, counts: Sequence[Latent]) -> float:
    """The scale of some counts, from what is observed below them and from the sizes and priors that the data fix."""
    sizes = [_largest_seen(model, counts)]
    for latent in (latent for latent in counts if not _is_category(latent)):
        law, upper = latent.prior.law, latent.leaf.range.upper
        if not any(node.leaves for value in law.parameters for node in value.nodes):
            values = (g.value_of(value.flat(latent.rows)) for value in law.parameters)
            sizes.append(float(np.max(law.distribution.start(NUMPY, *values)[0])))
        elif upper < math.inf:
            sizes.append(upper / WINDOW_FACTOR)
    return max(sizes)


def _window(model: ModelView, counts: Sequence[Latent]) -> int:
    wanted = min(WINDOW_FACTOR * _largest(model, counts) + WINDOW_MARGIN, WIDEST_WINDOW + 1)
    return max(4 * math.ceil(wanted / 4), LEAST_WINDOW)


def _objection(model: ModelView, total: ChainSum) -> str | None:
    """Why a filter is not worth its cost."""
    counts, flags = total.chains.counts, total.chains.flags
    if total.in_blocks:
        above = any(latent.prior.leaves & leaves_of(flags) for latent in counts)
        counted = any(factor.observed and factor.edges & leaves_of(counts) for factor in model.factors(counts))
        return None if flags and (above or counted) else ""
    most = min(MOST_FILTER_WORK * total.chains.group.size, MOST_FILTER_WORK_IN_ALL)
    if total.width > WIDEST_WINDOW or total.cost(total.tables([], frozenset())) > most:
        return "its counts may be too large"
    return None


def _keep_neighbours_apart(selection: Selection, taken: Candidate, rule: str) -> None:
    """Two sums cannot share a density. The reason why an earlier try of the same rule failed no longer holds."""
    near = selection.model.blanket(taken.writes)
    selection.apart.update(p for p in selection.open if p.discrete and p.leaf in near)
    for latent in taken.writes:
        selection.reasons[latent].pop(rule, None)


def _closed_form(selection: Selection, counts: Sequence[Latent], flags: Sequence[Latent]) -> bool:
    """Takes the sum over all values of these unknowns, if they are as in an N-mixture. Most counts are not."""
    from jaxgibbs.planner.rules.filtering import Filtering
    from jaxgibbs.planner.rules.thinning import Thinning

    rule = Thinning(flags, MOST_MEAN_DEGREE, MOST_DEGREE, MOST_SERIES_ENTRIES)
    for candidate in rule.propose(selection.model, counts):
        if isinstance(candidate, Candidate):
            selection.take([candidate])
            _keep_neighbours_apart(selection, candidate, Filtering.name)
            return True
    return False


def _filter(selection: Selection, counts: Sequence[Latent], flags: Sequence[Latent]) -> bool:
    """Takes the sum over these unknowns, if there is one that is worth its cost."""
    from jaxgibbs.analysis.count_sums import ChainSum
    from jaxgibbs.planner.rules.filtering import Filtering

    model = selection.model
    rule = Filtering(flags, _window(model, counts), FLAGGED_BLOCK, MOST_TERMS, SLICES_PER_EDGE, LONGEST_PERIOD)
    for candidate in selection.ask(rule, counts):
        assert isinstance(candidate.redraws, ChainSum)
        if (objection := _objection(model, candidate.redraws)) is None:
            selection.take([candidate])
            selection.take(selection.ask(OccasionalSlicing(rule.slices_are_due, 1 / LONGEST_PERIOD), counts))
            selection.passed_over += _relaxed(selection, counts)[0]  # for counts that turn out to be large
            _keep_neighbours_apart(selection, candidate, rule.name)
            return True
        selection.note(rule.name, counts if objection else [], objection)
    return False


def _are_switches(selection: Selection, flags: Sequence[Latent]) -> bool:
    """Whether some flags are few, and decide whether continuous unknowns meet data. A variable counts as a whole."""
    model, names = selection.model, {latent.name for latent in flags}
    if not flags or sum(p.leaf.size for p in model.joint.latents if p.name in names) >= LEAST_FLAGS:
        return False
    if not all(can_switch(model, latent) for latent in flags):
        return True
    reals = [latent for latent in selection.free if is_plain_real(model, latent)]
    return bool(find_switched(model, flags, reals, MOST_SWITCHES, MOST_JUMPING_CELLS, alone=True))


def filter_counts(selection: Selection) -> None:
    """Rates mix slowly given the counts that they govern, so those are summed out wherever that is affordable.

    A category beside them may be a first count with a flat prior, or a flag, or neither.
    """
    model = selection.model
    for counts in list(_linked_counts(model, selection.free)):
        if selection.apart.intersection(counts):
            continue
        near = model.blanket(counts)
        beside = [p for p in selection.free if p.discrete and p.leaf in near and _is_category(p)]
        beside = [latent for latent in beside if latent not in selection.apart]
        flags = [p for p in beside if p.leaf.range.upper - p.leaf.range.lower < MOST_FLAG_VALUES]
        flags = [] if _are_switches(selection, flags) else flags
        every = (*_first_counts(selection, counts), *counts)
        ways = [tuple(p for p in every if p not in flags), tuple(flags)], [every, ()], [tuple(counts), ()]
        any(_closed_form(selection, *way) or _filter(selection, *way) for way in dict.fromkeys(map(tuple, ways)))


def _trajectory(model: ModelView, latents: Sequence[Latent]) -> Candidate:
    """One Hamiltonian trajectory with one acceptance, which is reversible."""
    (block,) = GradientBlock(MOST_FACTORISATION, lengthening=ALONG_RIDGES).propose(model, latents)
    assert isinstance(block, Candidate) and not block.marginalizes
    return block


def _relaxed(selection: Selection, counts: Sequence[Latent]) -> tuple[list[Candidate], Leaf]:
    """The relaxed move of these counts, if there is one, and its signal for slices.

    The rates beside the counts go along. So do the parameters of their priors, by which year effects are non-centred.
    """
    from jaxgibbs.planner.rules.relaxation import RelaxedCounts

    model = selection.model
    others = {
        p.leaf: p for p in model.joint.latents if not p.discrete and _is_single(p) and p.name not in selection.plain
    }
    reals = [others.pop(leaf) for leaf in model.blanket(counts) if leaf in others]
    for latent in reals:
        reals += [others.pop(leaf) for leaf in latent.prior.leaves if leaf in others]
    rule = RelaxedCounts(
        _trajectory, MOST_ROUGHNESS, MOST_MIDDLE_CURVATURE, LEAST_RELAXED_SUCCESS, LONGEST_RELAXED_PERIOD
    )
    along = set(reals)
    return [*selection.ask(rule, [*counts, *(p for p in model.joint.latents if p in along)])], rule.slices_are_due


def _slice_rates(selection: Selection, relaxed: Candidate) -> None:
    """Given the counts, a rate's scale changes as the relaxed move carries it along, so no one step size suits it.

    So rates with fixed priors and no other neighbours are kept out of the gradient block, if their slices are cheap.
    """
    model, rates = selection.model, [latent for latent in relaxed.writes if not latent.discrete]
    if any(p.prior.leaves - {p.leaf} for p in rates) or model.blanket(rates) - leaves_of(relaxed.writes):
        return
    if sum(own.cost for group in blocks(model, rates) for own in selection.ask(Slicing(), group)) <= relaxed.cost:
        selection.apart.update(rates)
        selection.note(GradientBlock.name, rates, "it follows its gradient together with the counts")


def _move_chains(selection: Selection, counts: Sequence[Latent]) -> None:
    """A relaxed move with random steps in its aid, or those alone for many counts that the data show to be tiny."""
    from jaxgibbs.planner.rules.walking import Walking

    relaxed, steps_are_due = _relaxed(selection, counts)
    is_rough = sum(p.leaf.size for p in counts) > MOST_ROUGHNESS and _largest(selection.model, counts) <= TINY_COUNT
    if is_rough and all(map(_is_single, counts)) and (steps := [*selection.ask(Walking(LONGEST_LOCAL_SUM), counts)]):
        selection.take(steps)
        selection.passed_over += relaxed
        return
    moved, share = [p for own in relaxed for p in own.writes if p.discrete], 2 / LONGEST_RELAXED_PERIOD
    budget = STEPS_BESIDE_RELAXED * sum(own.cost for own in relaxed)
    steps = [*selection.ask(Walking(LONGEST_LOCAL_SUM, steps_are_due, budget), moved)]
    selection.take([*relaxed, *(steps or selection.ask(OccasionalSlicing(steps_are_due, share), moved))])
    for own in relaxed:
        _slice_rates(selection, own)


def relax_chains(selection: Selection) -> None:
    """Summing out one count of a chain gains little given the others, so chains that no filter took are relaxed."""
    model = selection.model
    for counts in list(_linked_counts(model, selection.free)):
        parents = {p: frozenset().union(*(x.leaves for v in p.prior.law.parameters for x in v.nodes)) for p in counts}
        is_recursive = any(latent.leaf in own for latent, own in parents.items())
        is_linked = any(own & leaves_of(counts) for own in parents.values())
        if is_recursive or (is_linked and _largest(model, counts) >= LARGE_COUNT):
            _move_chains(selection, [*_first_counts(selection, counts), *counts])


def relax_counts(selection: Selection) -> None:
    """Other large counts are tied to their rates, so that neither single steps nor blocks move them far."""
    model = selection.model
    counts = [p for p in selection.free if p.discrete and _is_single(p) and not is_enumerable(model, [p])]
    if counts and _largest_seen(model, counts) >= LARGE_COUNT and any(not x.range.whole for x in model.blanket(counts)):
        selection.take(_relaxed(selection, counts)[0])


def free_flags(selection: Selection) -> None:
    """Counts hold the flag above them still, unseen by R-hat, unless both are summed over all their values."""
    model = selection.model
    single = [p for p in model.joint.latents if p.discrete and _is_single(p) and p.name not in selection.plain]
    flags = [p for p in single if states(p) <= (FEW_VALUES if _is_category(p) else 2)]
    counts = [p for p in single if p not in flags and not _is_category(p)]
    sums = [set(total.latents) for total in selection.marginal.sums if total.is_complete]
    for variable in by_variable(flags):
        below = {p for p in counts if p.prior.leaves & leaves_of(variable)}
        if below and not any(own >= below.union(variable) for own in sums):
            from jaxgibbs.planner.rules.regeneration import Regeneration

            selection.take(selection.ask(Regeneration(variable, MOST_FLAG_ROUNDS), counts))
