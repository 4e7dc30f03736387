"""The policy for leaps between the modes of continuous unknowns."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from jaxgibbs.analysis.hills import Scan
from jaxgibbs.analysis.landscape import Landscape
from jaxgibbs.analysis.latents import Declined, by_variable, leaves_of
from jaxgibbs.analysis.restated import with_factors
from jaxgibbs.analysis.smoothness import differentiable, has_walls
from jaxgibbs.analysis.switches import Units
from jaxgibbs.analysis.transforms import dimension
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph.convexity import are_concave
from jaxgibbs.initialize.starts import Starter
from jaxgibbs.initialize.survey import cost_of_a_start, survey
from jaxgibbs.mcmc.mixture import Fitted
from jaxgibbs.mcmc.peaks import Peaks, owners
from jaxgibbs.planner.candidate import Candidate
from jaxgibbs.planner.policy.discrete import slack_constraints, sum_out
from jaxgibbs.planner.policy.fallback import is_enumerable
from jaxgibbs.planner.policy.selection import Selection
from jaxgibbs.planner.rules.gradient import GradientBlock
from jaxgibbs.planner.rules.hops import Hops
from jaxgibbs.planner.rules.leaps import ConstrainedLeaps, LearnedLeaps, SurveyedLeaps, UnitLeaps

MOST_COORDINATES = 10  # beyond which a fitted mixture seldom proposes well, and a few dozen starts cover little
SURVEY = 1e8  # operations on the host, which take a small part of the time of a compilation
FEWEST_STARTS, MOST_STARTS = 16, 64
REAL_MASS = 1e-3  # of a mode; the default draws would visit a lighter one a few times at most
MIRRORED = 0.05  # log densities of modes that differ by less are equal, to the accuracy of the search
STRAY = 0.003  # of the mass, far from all modes; a t posterior with 3 degrees of freedom has less there
TOUCHED = 0.005  # of the mixture's draws; its tails alone put fewer beyond a wall that the posterior does not touch
GOOD_FIT = 0.3  # effective draws for each proposal, at which a leap gives a nearly independent draw
FEW_TO_SLICE = 2  # coordinates that slices serve about as well as a gradient does, however poor the mixture
TRIES = 7  # proposals in a leap, which cost what one slice does
SELDOM = 1 / 64  # of the sweeps, once warm-up has brought every chain to the only mode that has mass
MOST_HOPPING_COLOURS = 12  # each takes two climbs; cells that share so many densities are no separate subjects' effects


def leap(selection: Selection) -> None:
    """A small model is surveyed before any draw is made. In another, leaps wait until warm-up finds chains apart."""
    first = len(selection.chosen)
    _surveyed_leaps(selection)
    if not selection.chosen:
        _constrained_leaps(selection)
    if len(selection.chosen) > first:
        return
    top = [p for p in selection.free if 0 < dimension(p) <= MOST_COORDINATES and p.prior.leaves <= {p.leaf}]
    for latents in [top] if sum(map(dimension, top)) <= MOST_COORDINATES else [[latent] for latent in top]:
        selection.passed_over += selection.ask(LearnedLeaps(TRIES), latents)


def _is_effect(latent: Latent) -> bool:
    """Whether it is beyond the leaps of the parameters, which take a few cells with fixed priors."""
    return bool(latent.prior.leaves - {latent.leaf}) or dimension(latent) > MOST_COORDINATES


def hop(selection: Selection) -> None:
    """Effects start near their prior's centre, and so on the same hill in every chain. No check would see another.

    The hills hardly depend on the scales, so other unknowns are first held at ordinary values. But an intercept may put
    the data beyond the turn of a curve. A start is on their scale, and is worth its search only then.
    """
    model = selection.model

    @functools.cache
    def start() -> dict[Latent, np.ndarray]:
        none = {latent: np.full(latent.leaf.size, np.nan) for latent in model.joint.latents}
        return {latent: x[0, 0] for latent, x in Starter(model.joint)([none], np.arange(1), seed=0)[0].items()}

    reals = [p for p in model.joint.latents if p.name not in selection.plain and not p.discrete]
    reals = [p for p in reals if p.support.elementwise and not p.tied and not model.off_edge(p).leaves]
    for variable in by_variable(p for p in reals if not p.lower.leaves | p.upper.leaves):
        if not any(map(_is_effect, variable)) or model.is_normal(variable):
            continue
        smooth = differentiable(model, variable)[0]
        if not smooth or not (scan := Scan(model, smooth, MOST_HOPPING_COLOURS)).has_lines:
            continue
        if gaps := scan.gaps({}) or (scan.gaps(start()) if scan.turns() else []):
            selection.take(selection.ask(Hops(np.array(gaps), SELDOM), smooth))


def unit_leaps(selection: Selection, names: Collection[str]) -> Iterator[Candidate]:
    """Leaps of each subject's effects, among some variables. With nonlinear means, one subject often has two modes.

    The effects are those that data read, and that no other leap moves. Normal ones have one mode.
    """
    model = selection.model
    read = frozenset().union(*(factor.leaves for factor in model.joint.sampled if factor.observed))
    effects = [p for p in model.joint.latents if p.name in names and p.leaf in read and p.rows > 1 and _is_effect(p)]
    if effects and not model.is_normal(effects):
        yield from selection.ask(UnitLeaps(TRIES, MOST_COORDINATES), effects)


def _surveyed_leaps(selection: Selection) -> None:
    """Adds leaps if there are several modes, or a wall that the posterior touches.

    No one step size suits unlike modes, a wall, or a plateau and its peak. So slices then replace the gradient block,
    provided that leaps make up for their slowness along correlations.
    """
    model, latents = selection.marginal, selection.free
    size, reals = sum(map(dimension, latents)), [latent for latent in latents if not latent.discrete]
    if not reals or size > MOST_COORDINATES or _is_hierarchical(reals):
        return
    if size <= FEW_TO_SLICE and not model.sums and any(model.off_edge(latent).leaves for latent in reals):
        _without_gradient(selection, reals, "no one step size suits both a plateau and its peak")
    if not has_walls(model, reals) and are_concave([factor.checked for factor in model.joint.sampled]):
        return
    try:
        land = Landscape(model, latents)
        if (starts := min(int(SURVEY / cost_of_a_start(land)), MOST_STARTS)) < FEWEST_STARTS:
            return
        modes, fitted = survey(land, starts)
    except Declined:
        return
    if trouble := _trouble(land, modes, fitted):
        if fitted.efficiency > GOOD_FIT or size <= FEW_TO_SLICE:
            _without_gradient(selection, reals, f"the posterior {trouble}")
    elif not land.rivals(modes.points):
        return
    rate = 1 if trouble or land.blur.any() else SELDOM  # they also help discrete unknowns to change
    mirrors = np.flatnonzero(np.abs(modes.heights - modes.heights[0]) < MIRRORED)
    selection.take(selection.ask(SurveyedLeaps(land, fitted.mixture, mirrors, TRIES, rate), latents, model))
    selection.jumping = [(units, effort * _needs_jumps(model, units)) for units, effort in selection.jumping]


def _needs_jumps(model: ModelView, units: Units) -> bool:
    """Beside leaps. Those reach no edge, and only some values of a discrete switch. Else the fewest jumps do."""
    return any(latent.discrete or model.off_edge(latent).leaves for latent in (*units.switches, *units.reals))


def _constrained_leaps(selection: Selection) -> None:
    """Labels that a slack constraint has kept from being summed out, as when no component may be empty.

    Given them, the parameters leave a tail in which the components overlap only by a long random walk. So the model is
    surveyed without the constraint.
    """
    model, labels = selection.model, [latent for latent in selection.free if latent.discrete]
    size = sum(dimension(latent) for latent in selection.free if not latent.discrete)
    if not (labels and 0 < size <= MOST_COORDINATES and all(is_enumerable(model, [latent]) for latent in labels)):
        return
    slack = slack_constraints(model, labels)
    factors = [factor for factor in model.factors(labels) if any(term in slack for term in factor.terms)]
    if not factors or not all(factor.observed and factor.leaves <= leaves_of(labels) for factor in factors):
        return
    relaxed = copy.copy(selection)  # it shares the reasons, and what is kept out of the gradient block
    relaxed.model = with_factors(model, [own for own in model.joint.sampled if own not in factors], model.joint.latents)
    relaxed.chosen = []
    sum_out(relaxed)
    if redraws := list(relaxed.chosen):
        _surveyed_leaps(relaxed)
    for found in relaxed.chosen[len(redraws) :]:
        rule = ConstrainedLeaps(found, redraws, [term for factor in factors for term in factor.terms])
        selection.take(selection.ask(rule, [latent for own in (found, *redraws) for latent in own.writes]))
        _without_gradient(selection, found.writes, "its scale changes as the labels do")


def _trouble(land: Landscape, modes: Peaks, fitted: Fitted) -> str:
    """What local moves would miss or mix slowly in. The values of discrete unknowns are left to their own updates."""
    # The component of a mode that has no mass may drift onto another, and take a share of that one's.
    masses = np.bincount(owners(modes, fitted.mixture.centres[:-1]), fitted.masses[:-1], modes.heights.size)
    if land.rivals(modes.points[masses > REAL_MASS]):
        return "has several modes"
    if land.blur.any():
        return ""
    if fitted.invalid > TOUCHED:  # the gradient block follows a mere bound, and the width of a peak there is no guide
        return "touches a wall" if has_walls(land.model, land.latents) else ""
    return "has mass far from its peak" if fitted.stray > STRAY else ""


def _is_hierarchical(reals: Sequence[Latent]) -> bool:
    """Then the peaks of the joint density lie in the neck of a funnel, and say little about its mass."""
    parameters = (node for latent in reals for value in latent.prior.law.parameters for node in value.nodes)
    return any(node.leaves & leaves_of(reals) for node in parameters)


def _without_gradient(selection: Selection, reals: Sequence[Latent], reason: str) -> None:
    selection.apart.update(reals)
    selection.note(GradientBlock.name, reals, reason)
