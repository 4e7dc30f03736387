"""A model at data that its fit has not seen, and the draws with which to score that data.

It is the model of a prediction that keeps its responses, so summaries stay at their fitted values, and the same rules
say which cases and groups are the fitted ones.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from jaxgibbs.compiled.model import Compiled, building
from jaxgibbs.errors import DataError, warn
from jaxgibbs.io.coding import labels_of
from jaxgibbs.predict.as_fitted import AS_FITTED
from jaxgibbs.predict.cases import Choice, UnclearCases
from jaxgibbs.predict.fitted import FittedModel
from jaxgibbs.predict.steps import draw, forward_from, new_to_the_fit, prediction_model, read_new
from jaxgibbs.results.fit import Fit


class HeldOut:
    """`joint` has the data of `compiled`, overridden by `data`, for a fit that `source` made.

    The variables in `copies` are of the fitted cases. They are there only to be summarised, and are not scored.
    """

    def __init__(self, compiled: Compiled, source: Compiled, data: Any, cases: Choice) -> None:
        own = FittedModel(compiled)
        given = read_new(own, data)
        observed = [name for name in own.random if name in own.data or name in given.values]
        fitted, given = new_to_the_fit(own, source, given, (), observed)
        self._doubt: UnclearCases | None = None
        try:
            self._model = prediction_model(fitted, given, (), observed, cases)
        except UnclearCases as doubt:  # it is moot if what is at stake is summed or integrated out
            self._model, self._doubt = prediction_model(fitted, given, (), observed, "same"), doubt
        self.joint = self._model.joint
        self.copies = {name for name in self.joint.arrays if name.endswith(AS_FITTED)}
        shapes = {name: array.shape for name, array in self.joint.arrays.items()}
        self.labels = labels_of(compiled.program, self._model.labelled(), shapes)

    def draws(self, fit: Fit, names: Collection[str], censored: Collection[str]) -> dict[str, np.ndarray]:
        """With the axes (draw, cell). A cell that the fit lacks, such as a new group's, is drawn from its prior.

        The values of the `censored` variables would have to be drawn given their evidence.
        """
        self._settle_doubt(names)
        if not names:
            return {}
        with building():
            model = self._model.above(names)
        forward = forward_from(model, fit, list(names), "same")
        values, fresh = draw(model, forward, fit, 0, "the log-likelihood"), forward.simulated
        for array in (self.joint.arrays[name] for name in fresh if name in censored and name in names):
            problem = f"other nodes read the censored {array.name}, and the fit has no draws of it for the new cases"
            remedy = "Add those cases to the fitted data with NA for their responses, and sample again."
            raise DataError(problem, array.statements[0].relation.span, remedy)
        return {name: x.reshape(-1, self.joint.arrays[name].size).astype(float) for name, x in values.items()}

    def _settle_doubt(self, read: Collection[str]) -> None:
        """Further observations of subjects who each have an effect are taken to be of the fitted subjects."""
        if self._doubt is None:
            return
        design, random = self._model.design, self._model.fitted.random
        stakes = [stake for stake in self._doubt.stakes if stake.text in read or stake.text not in random]
        effects = [stake for stake in stakes if stake.text in random]
        of_one_observation = any(
            own.cases and {*own.cases, *own.components} <= design.plates_of(stake.text)
            for stake in effects
            for own in design.likelihoods
        )
        if of_one_observation or (stakes and not effects):
            raise self._doubt
        if effects:
            text = f"The rows of the data are taken to be the fitted rows, each with its draws of {effects[0].text}."
            warn(f'{text} Label the rows in both, or pass cases="same" or cases="new".')
