"""The steps that a prediction and a held-out score share: from new data to a model, and from that to its draws."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxgibbs.compiled.draws import ESTIMATE, extent, read_draws
from jaxgibbs.compiled.model import Compiled, building
from jaxgibbs.errors import DataError, ModelError, closest, warn
from jaxgibbs.io.coding import read_further
from jaxgibbs.io.data import Data
from jaxgibbs.language import walk
from jaxgibbs.predict.as_fitted import AS_FITTED
from jaxgibbs.predict.cases import Choice, UnclearCases
from jaxgibbs.predict.fitted import FittedModel
from jaxgibbs.predict.forward import Forward
from jaxgibbs.predict.model import PredictionModel
from jaxgibbs.predict.reuse import Reuse
from jaxgibbs.results.fit import Fit, draws_of


def read_new(fitted: FittedModel, source: Any) -> Data:
    """What the model uses of the new data, in the fitted codes."""
    used = walk.names(fitted.program)
    given = read_further(fitted.program, fitted.compiled.data, source, set_aside=fitted.responses)
    if unused := [name for name in given.values if name not in used]:
        twins = "".join(
            f" The model has {near}." for name in unused if (near := closest(name, used - set(given.values)))
        )
        warn(f"The model does not use the new data {', '.join(unused)}.{twins}")
    return given.only(used)


def new_to_the_fit(
    own: FittedModel, source: Compiled, given: Data, aside: Collection[str], names: Sequence[str]
) -> tuple[FittedModel, Data]:
    """The model that made the fit, and the data to lay over it. That includes the data of `own`, if it is another."""
    if source is own.compiled:
        return own, given
    base = own.compiled.data.only(walk.names(own.program))
    if given.values:
        prediction_model(own, given, aside, names, "same")  # refuses what `given` leaves stale
        base = base.only(base.values.keys() - set(aside))
    return FittedModel(source), base | given


def prediction_model(
    fitted: FittedModel, given: Data, aside: Collection[str], names: Sequence[str], cases: Choice
) -> PredictionModel:
    try:
        with building():
            return PredictionModel(fitted, given, aside, names, cases)
    except ModelError as error:
        if not given.values or isinstance(error, UnclearCases) or "new data" in (error.remedy or ""):
            raise
        note = f"The new data gives {', '.join(given.values)}; all else, loop bounds included, is as it was fitted."
        raise DataError(error.problem, error.span, f"{error.remedy or ''} {note}".strip()) from None


def _forward(model: PredictionModel, names: Sequence[str], held: Collection[str], cases: Choice) -> Forward:
    """With the draws of the `held` variables wherever they apply. An unknown with no data can do without them."""
    reuse, redrawn = Reuse(model), list[str]()
    while True:
        forward = Forward(model.joint, names, reuse.locate)
        used = list(dict.fromkeys(array.name for array, _ in forward.known.values()))
        if not (dropped := reuse.redraw([name for name in used if name not in held and not name.endswith(AS_FITTED)])):
            break
        redrawn += dropped
    if cases != "same":
        reuse.refuse_new_priors(used)
    below = model.fitted.lineage.descendants
    if unpaired := [name for name in redrawn if not below([name]).isdisjoint(held)]:
        text = (
            f"The fit has no draws of {', '.join(unpaired)}, so fresh ones are used, which do not pair with the fit's."
        )
        warn(f"{text} To compare draw by draw, sample with {', '.join(unpaired)} in monitor.")
    return forward


def forward_from(model: PredictionModel, fit: Fit, names: Sequence[str], cases: Choice) -> Forward:
    """How some variables follow from the draws of the fit."""
    is_optimum = ESTIMATE in fit["posterior"].attrs  # which has no value in the cells with no data below them
    held = [x.name for x in draws_of(fit, group="posterior") if not (is_optimum and np.isnan(x.values[0, 0]).any())]
    with building():
        return _forward(model, names, held, cases)


def draw(
    model: PredictionModel, forward: Forward, fit: Fit, seed: int, purpose: str, dataset: int = 0
) -> dict[str, np.ndarray]:
    """The variables in each draw of the fit."""
    sources = {array.name: array.name.removesuffix(AS_FITTED) for array, _ in forward.known.values()}
    stored = read_draws(fit, [model.fitted.arrays[name] for name in sources.values()], purpose)
    return forward.run({name: stored[own] for name, own in sources.items()}, extent(fit), seed, dataset)
