"""The policy for summing discrete unknowns out."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from jaxgibbs.analysis.and_or_graph import Limits
from jaxgibbs.analysis.augmentation import in_use
from jaxgibbs.analysis.cost import operations
from jaxgibbs.analysis.discrete import CountSum, DiscreteSum, states
from jaxgibbs.analysis.idle import IdleCells
from jaxgibbs.analysis.latents import Declined, by_variable, leaves_of
from jaxgibbs.analysis.marginalization import Marginalization
from jaxgibbs.analysis.nested_sums import NestedSum
from jaxgibbs.analysis.paths import reads
from jaxgibbs.analysis.thresholds import SideSum, Thresholds, is_plain_normal
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.ranges import is_binary
from jaxgibbs.planner.candidate import Candidate
from jaxgibbs.planner.policy.fallback import COUPLING_ROWS, MANY_COLOURS, is_enumerable
from jaxgibbs.planner.policy.selection import Selection
from jaxgibbs.planner.rules.conjugate import ConjugateDraw
from jaxgibbs.planner.rules.parents import Collapsing
from jaxgibbs.planner.rules.summing import Summing

MOST_TRANSITIONS = 20_000_000  # in the table of a forward pass, which is held in memory
COUNT_BLOCK = 20  # integers; holds most of a count whose standard deviation is up to 5
# Every gradient pays for an elimination. It may cost this many evaluations of the density with the states held, as
# exact draws seldom gain more than that over single steps; or else so few operations that no one waits for them.
MOST_EVALUATIONS, CHEAP_SUM = 24, 20_000
# Cells that are joined only by a slack constraint, such as that no class is empty, are drawn well without the sum. It
# then gains only what it does in a mixture. Slack means that so many random joint values all have the same weight.
MOST_EVALUATIONS_IF_SLACK, SLACK_PROBES = 4, 64
# Planning one lists its joint values. It gives up at so many for one cell, or once it has computed this many elements:
# some for any model, more for each operation of the density, and no more than fit in memory.
MOST_JOINT_VALUES, LEAST_PLANNING, PLANNING_PER_OPERATION, MOST_PLANNING = 2048, 1e7, 400, 1e8
MOST_UNROLLED = 30  # levels of a recursion through both states and other unknowns; each is compiled on its own
MOST_COPIES = 8  # of the terms, one for each joint value of a cell and the flags above it; each is compiled on its own
# A full table needs no lookups, and its program serves any data of one shape. So an elimination takes its place only if
# the table is dear enough to matter, and costs this many times more.
LEAST_SHARED, SHARING_GAIN = 10_000, 1.5
LEAST_DEFERRED_DRAW = (
    50_000  # operations; a smaller redraw is made in every sweep, as a branch around it has a cost too
)


def _states_of(total: Marginalization | None) -> Marginalization | None:
    return total.states if isinstance(total, SideSum) else total


def _cost(model: ModelView, candidate: Candidate) -> float:
    """Of its sum, and of what it leaves of the terms, which one way of summing computes twice and another once."""
    total = candidate.redraws
    assert total
    tables = total.tables(model.terms(total.latents), frozenset())
    return total.cost(tables) + operations(tables.rest)


def slack_constraints(model: ModelView, latents: Sequence[Latent]) -> list[Node]:
    """A few terms that hardly any joint value breaks, if the cells are independent but for those."""
    terms = model.terms(latents)
    coupling = [term for term in terms if term.size <= COUPLING_ROWS]
    widths = [np.diff(matrix.indptr).max() for matrix in reads(coupling, latents)]
    coupling = [term for term, width in zip(coupling, widths, strict=True) if width > MANY_COLOURS]
    if not coupling or any(not term.leaves <= leaves_of(latents) for term in coupling):
        return []
    if any(np.diff(own.indptr).max() > 1 for own in reads([term for term in terms if term not in coupling], latents)):
        return []
    rng = np.random.default_rng(0)
    probes = {
        p.leaf: p.leaf.range.lower + np.floor(states(p) * rng.random((SLACK_PROBES, 1, p.leaf.size))) for p in latents
    }
    weights = map(Evaluator.on_host(probes), coupling)
    return coupling if all(np.isfinite(own).all() and (own == own[0]).all() for own in weights) else []


def _objection(model: ModelView, candidate: Candidate) -> str | None:
    """Why a sum is not worth its cost."""
    total, latents = _states_of(candidate.redraws), candidate.writes
    if not isinstance(total, DiscreteSum):
        cost, density = _cost(model, candidate), operations(model.terms(latents))
        if cost > max(CHEAP_SUM, MOST_EVALUATIONS * density):
            return "it has too many joint values"
        is_dear = cost > MOST_EVALUATIONS_IF_SLACK * density and total is candidate.redraws
        return "its cells are cheaper to draw than to sum" if is_dear and slack_constraints(model, latents) else None
    few = isinstance(candidate.redraws, SideSum) or is_enumerable(model, latents)
    if isinstance(total, CountSum):
        if few:
            return "it has too few values to be summed in blocks"
        alone = all(leaf.range.whole for leaf in model.blanket(latents))
        return "no continuous unknown would gain from it" if alone else None
    if total.is_chained:
        short = total.states**2 * sum(latent.leaf.size for latent in latents) <= MOST_TRANSITIONS
        return None if short and few else "it forms a chain with too many values"
    return None if few else "it has too many values"


def _may_share(model: ModelView, candidate: Candidate) -> bool:
    """Whether a full table has many units that might share their work.

    A discrete neighbour that is left out needs the full table, with which its own draw sums these states out.
    """
    total, around = _states_of(candidate.redraws), model.blanket(candidate.writes) - leaves_of(candidate.writes)
    if isinstance(total, NestedSum):
        return _cost(model, candidate) >= LEAST_SHARED
    if type(total) is not DiscreteSum or total.lanes <= total.steps or any(leaf.range.whole for leaf in around):
        return False
    return _cost(model, candidate) >= LEAST_SHARED


def _best_sum(model: ModelView, latents: Sequence[Latent]) -> Candidate | str:
    """The cheapest sum over all the latents together, or why there is none."""
    planning = min(LEAST_PLANNING + PLANNING_PER_OPERATION * operations(model.terms(latents)), MOST_PLANNING)
    best, objections = None, []
    rule = Summing(COUNT_BLOCK, MOST_COPIES, Limits(MOST_JOINT_VALUES, planning, MOST_UNROLLED))
    for proposal in rule.propose(model, latents):
        if isinstance(proposal, Declined):
            objections.append(str(proposal))
        elif objection := _objection(model, proposal):
            objections.append(objection)
        else:
            if not best or SHARING_GAIN * _cost(model, proposal) < _cost(model, best):
                best = proposal
            if not _may_share(model, best):
                break
    return best or objections[0]


def _is_summable(model: ModelView, variable: Sequence[Latent]) -> bool:
    """A normal with several thresholds is a change point. Summing over it gains only if it holds unknown parents."""
    if all(is_plain_normal(latent) for latent in variable):
        with contextlib.suppress(Declined):
            found = Thresholds(variable, model.terms(variable))
            return all(found.cells[p.leaf].size == p.leaf.size or p.prior.leaves > {p.leaf} for p in variable)
    return all(latent.discrete for latent in variable)


def _interacting(model: ModelView, variables: Sequence[list[Latent]]) -> list[list[list[Latent]]]:
    """The variables in sets that share no density, each in the given order."""
    sets: list[list[int]] = []
    for k, variable in enumerate(variables):
        around = model.blanket(variable)
        near = [own for own in sets if any(around & leaves_of(variables[j]) for j in own)]
        sets = [*(own for own in sets if own not in near), [*sorted(j for own in near for j in own), k]]
    return [[variables[k] for k in own] for own in sets]


def _largest_first(selection: Selection, variables: Sequence[list[Latent]], objection: str) -> list[Candidate]:
    """Sums over some of the variables, given the objection to all. One beside an earlier sum must join that sum."""
    model, sums, count = selection.model, list[Candidate](), sum(map(len, variables))
    for latents in variables:
        near = [own for own in sums if model.blanket(latents) & leaves_of(own.writes)]
        joined = [latent for own in near for latent in own.writes] + latents
        found = _best_sum(model, joined) if len(joined) < count else objection
        if isinstance(found, str):
            selection.note(Summing.name, latents, found)
        else:
            sums = [*(own for own in sums if own not in near), found]
    return sums


def sum_out(selection: Selection) -> None:
    """Sums variables that interact all together if it can, and else as many of the largest as it can."""
    model, free = selection.model, [latent for latent in selection.free if latent not in selection.apart]
    variables = [own for kind in (True, False) for own in by_variable(p for p in free if p.discrete == kind)]
    # Two sums cannot share a density, so one that an earlier stage took keeps its neighbours out.
    variables = [own for own in variables if _is_summable(model, own) and not selection.marginal.sums_near(own)]
    variables.sort(key=lambda latents: -sum(latent.leaf.size for latent in latents))
    for own in _interacting(model, variables):
        found = _best_sum(model, [latent for variable in own for latent in variable])
        selection.take(_largest_first(selection, own, found) if isinstance(found, str) else [found])
    _spare_unused_counts(selection)


def _spare_unused_counts(selection: Selection) -> None:
    """The counts of augmented units that do not exist follow their prior, and would hold its parameters in place.

    So an exact draw of those leaves them out. Parameters that also meet a summed-out state join the gradient block.
    """
    model = selection.marginal
    for latent in (latent for latent in selection.free if latent.discrete):
        parents = [p for p in selection.free if p.leaf in latent.prior.leaves and not p.discrete]
        parents = [parent for parent in parents if not model.sums_near([parent]) and parent not in selection.apart]
        summed = [p for total in model.sums_near([latent]) for p in total.latents if is_binary(p.leaf.range)]
        for flags in by_variable(summed) if parents else ():
            with contextlib.suppress(Declined):
                idle = IdleCells({latent: in_use(model, latent, flags)})
                selection.take(selection.ask(Collapsing(ConjugateDraw(), idle), parents))
                break
