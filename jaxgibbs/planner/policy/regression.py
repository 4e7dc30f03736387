"""The policy for variable selection in normal regressions."""

from __future__ import annotations

import contextlib
import math

import numpy as np

from jaxgibbs.analysis.discrete import states
from jaxgibbs.analysis.latents import Declined, leaves_of
from jaxgibbs.analysis.regression import SwitchedRegression
from jaxgibbs.analysis.switches import Units
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.planner.policy.parents import update_parents
from jaxgibbs.planner.policy.selection import Selection
from jaxgibbs.planner.rules.jumps import Budget, Jumps
from jaxgibbs.planner.rules.selecting import Selecting

MOST_COEFFICIENTS = 1000  # their cross-products are dense, and each that is in the predictor costs a pass over them
MOST_DESIGN = 40_000_000  # coefficients times rows; the design is held as a dense matrix
FEW_UNSWITCHED = 30  # cells such as an intercept that join, or as many as are switched; more would dominate the cost
# Exact draws seldom gain more than this factor over one jump of each switch, which works on its own cells alone.
# So they lose where a few switches sit in a long vector of effects, unless they are too cheap for anyone to wait.
MOST_ROUNDS_OF_JUMPS, CHEAP_SELECTION = 5, 500_000


def _neighbours(selection: Selection, units: Units) -> list[Latent]:
    """The other unknowns that are normal, and reach only the data of the switched coefficients. Smallest first."""
    model, priors = selection.model, {latent.prior for latent in units.reals}
    data = set(model.factors(units.reals)) - priors
    near = frozenset().union(*(factor.leaves for factor in data)) - leaves_of(units.reals)
    found = [p for p in selection.free if p.leaf in near and not p.shape and model.is_normal([p])]
    return sorted((p for p in found if set(model.factors([p])) - {p.prior} <= data), key=lambda p: p.leaf.size)


def _regression(selection: Selection, units: Units, neighbours: list[Latent]) -> SwitchedRegression:
    """An intercept, or a covariate without a switch, must make up for each flip. So they are integrated out too."""
    size, joining = units.cells.shape[1], list[Latent]()
    rows = sum(factor.rows.size for factor in selection.model.factors(units.reals))
    if size > MOST_COEFFICIENTS or size * rows > MOST_DESIGN:
        raise Declined("the regression is too large")
    room = max(size, FEW_UNSWITCHED)
    for latent in neighbours:
        room -= latent.leaf.size
        joining += [latent] if room >= 0 else []
    with contextlib.suppress(Declined):
        if joining:
            return SwitchedRegression(selection.model, units.switches, [*units.reals, *joining])
    return SwitchedRegression(selection.model, units.switches, units.reals)


def _round_of_jumps(selection: Selection, units: Units) -> float:
    """The operations of one jump of each switch."""
    rule = Jumps(units, np.zeros(0, int), Budget(math.inf, math.inf, seldom=0, fewest_turns=0, most_turns=1))
    return sum(own.cost for own in selection.ask(rule, units.reals))


def select_variables(selection: Selection, units: Units) -> bool:
    """Whether some switches could be given draws with their coefficients integrated out, at a cost that beats jumps."""
    if any(states(latent) != 2 for latent in units.switches) or not set(units.reals) <= set(selection.free):
        return False
    neighbours = _neighbours(selection, units)
    try:
        regression = _regression(selection, units, neighbours)
    except Declined as reason:
        selection.note(Selecting.name, units.switches, reason)
        return False
    # Beside random effects, the unswitched coefficients also belong in the Gaussian block with those.
    joined = [latent for latent in neighbours if latent in regression.coefficients]
    complete = joined == neighbours and all(latent.prior.leaves <= {latent.leaf} for latent in joined)
    (draws,) = selection.ask(Selecting(regression, () if complete else joined), units.switches)
    if draws.cost > CHEAP_SELECTION and draws.cost > MOST_ROUNDS_OF_JUMPS * _round_of_jumps(selection, units):
        selection.note(Selecting.name, units.switches, "jumps cost far less among so many coefficients")
        return False
    selection.take([draws])
    update_parents(selection, regression.idle)
    return True
