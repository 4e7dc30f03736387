"""Draws from the posterior predictive, at the fitted data or at new data, and from the prior predictive."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxgibbs.compiled.draws import checked_seed, extent, with_groups
from jaxgibbs.compiled.fixing import holding, read_fixed
from jaxgibbs.compiled.matching import as_it_was_fitted
from jaxgibbs.compiled.model import Compiled, building
from jaxgibbs.compiler import outputs
from jaxgibbs.compiler.labels import Labels
from jaxgibbs.compiler.layout import Array
from jaxgibbs.compiler.plates import Axis
from jaxgibbs.errors import ModelError, closest
from jaxgibbs.io.coding import labels_of
from jaxgibbs.io.data import Data
from jaxgibbs.language import walk
from jaxgibbs.predict.cases import Choice, check_choice
from jaxgibbs.predict.fitted import FittedModel
from jaxgibbs.predict.forward import Forward
from jaxgibbs.predict.model import PredictionModel
from jaxgibbs.predict.rewriting import Lineage
from jaxgibbs.predict.scores import align_predictive
from jaxgibbs.predict.steps import draw, forward_from, new_to_the_fit, prediction_model, read_new
from jaxgibbs.results.fit import Fit, as_tree, from_tree, group_names, make_fit
from jaxgibbs.results.observed import OBSERVED, WHOLE, as_counts

Monitor = str | Iterable[str] | None
PURPOSE = "the prediction"


def _monitored(compiled: Compiled, monitor: str | Iterable[str]) -> list[str]:
    names = list(dict.fromkeys([monitor] if isinstance(monitor, str) else map(str, monitor)))
    defined = list(dict.fromkeys(relation.target.name for relation, _ in walk.relations(compiled.program.model)))
    for name in names:
        if name not in defined:
            near = closest(name.partition("[")[0], defined)
            remedy = f"Did you mean {near}?" if near else f"The model defines {', '.join(defined)}."
            raise ModelError(f"cannot simulate {name}, which the model does not define", None, remedy)
    if not names:
        raise ModelError("monitor is empty", None, "Name a variable, or leave monitor out.")
    return names


def _targets(
    fitted: FittedModel, given: Mapping[str, np.ndarray], monitor: Monitor, cases: Choice
) -> tuple[list[str], set[str]]:
    """The variables to record, and those whose data is set aside. Where the new data has gaps, the rest of it stays.

    A response that is not asked for stays as it was observed if the new data, such as a price, has no bearing on it.
    """
    complete = [name for name in fitted.random if name in given and not np.isnan(given[name]).any()]
    gapped = [name for name in given if name not in complete and not np.isnan(given[name]).all()]
    if monitor is None:
        names = [name for name in fitted.responses if name not in complete] or fitted.responses
    else:
        names = _monitored(fitted.compiled, monitor)
    if not names:
        raise ModelError("the model has no node with a distribution to predict", None, "Name variables in monitor.")
    observed = [name for name in names if name in fitted.random and name in fitted.data]
    # A latent variable with a few known cells is not a response, even when it is monitored.
    observed = [name for name in observed if name in fitted.responses or name in fitted.constants]
    aside = {*observed, *(name for name in fitted.responses if name in names or name not in complete)}
    if given and cases != "new":
        aside &= Lineage(fitted.program.data + fitted.program.model).descendants([*given, *aside.intersection(names)])
    # In a model with no data, the last nodes are inputs like the others, and keep their draws.
    return names, {name for name in aside.difference(gapped) if name in given or fitted.observed[name].any()}


class Prediction:
    """What is to be drawn from a fit that `source` made. `given` is the new data."""

    def __init__(
        self, own: FittedModel, source: Compiled, fit: Fit, data: Any, monitor: Monitor, cases: Choice
    ) -> None:
        self._own, self.given = own, read_new(own, data)
        names, aside = _targets(own, self.given.values, monitor, cases)
        aside.update(own.indicators)
        self.model = prediction_model(*new_to_the_fit(own, source, self.given, aside, names), aside, names, cases)
        self.forward = forward_from(self.model, fit, names, cases)
        self.group = "predictions" if self.given.values else "posterior_predictive"

    def draws(self, fit: Fit, seed: int) -> dict[str, np.ndarray]:
        """With the axes (chain, draw, *shape)."""
        return draw(self.model, self.forward, fit, seed, PURPOSE)

    def labels(self, draws: Mapping[str, np.ndarray]) -> dict[Axis, Labels]:
        compiled = self._own.compiled
        return _labels(compiled, self.model.labelled() if self.given.values else compiled.data, draws)


def predict(
    compiled: Compiled,
    fit: Fit,
    data: Any = None,
    monitor: Monitor = None,
    seed: int | None = None,
    cases: Choice = None,
) -> Fit:
    """The fit with a `posterior_predictive` group, or with `predictions` if `data` overrides any fitted data."""
    check_choice(cases)
    extent(fit)
    seed, own, source = checked_seed(seed), FittedModel(compiled), as_it_was_fitted(compiled, fit)
    made = Prediction(own, source, fit, data, monitor, cases)
    draws = made.draws(fit, seed)
    attrs: dict[str, str | int] = {"seed": seed, "simulated": ", ".join(made.forward.simulated)}
    arrays = {f"{made.group}/{name}": x for name, x in draws.items()}
    if made.given.values:
        constants = {f"predictions_constant_data/{name}": x for name, x in made.given.values.items()}
        return with_groups(fit, make_fit(arrays, attrs, labels=made.labels(draws), constants=constants))
    if source is not compiled:  # replicates go with the data that they replicate
        fit = from_tree(as_tree(fit).drop_nodes([OBSERVED, OBSERVED + WHOLE], errors="ignore"))
    constants = {} if OBSERVED in group_names(fit) else _observed(own)
    addition = make_fit(arrays, attrs, labels=made.labels(draws), constants=constants)
    return align_predictive(compiled, with_groups(fit, addition))


def _labels(compiled: Compiled, data: Data, draws: Mapping[str, np.ndarray]) -> dict[Axis, Labels]:
    shapes = {name: x.shape for name, x in data.values.items()} | {name: x.shape[2:] for name, x in draws.items()}
    return labels_of(compiled.program, data, shapes)


def _observed(fitted: FittedModel) -> dict[str, np.ndarray]:
    relations, names = fitted.compiled.relations, filter(fitted.data.__contains__, fitted.responses)
    return {f"observed_data/{name}": as_counts(relations, name, fitted.data[name]) for name in names}


def simulate(
    compiled: Compiled, draws: int = 1000, monitor: Monitor = None, seed: int | None = None, fixed: Any = None
) -> Fit:
    """One chain of draws from the priors and the likelihood, in the groups `prior` and `prior_predictive`.

    Observed values play no part. A node in `fixed` takes that value, and the nodes above it keep their priors.
    """
    if isinstance(draws, bool) or not isinstance(draws, numbers.Integral) or draws < 1:
        raise ModelError(f"draws must be a whole number, 1 or more, but is {draws!r}", None, "Try draws=1000.")
    seed, fitted, held = checked_seed(seed), FittedModel(compiled), read_fixed(compiled, fixed)
    holding(compiled, {name: x for name, x in held.items() if name not in fitted.data})  # checks the values
    responses = [*fitted.responses, *fitted.indicators, *(name for name in fitted.random if name in fitted.constants)]
    if monitor is None:
        names = list(dict.fromkeys([*outputs.default_names(compiled.joint), *responses]))
        names = outputs.within_budget(compiled.joint, names, draws)
    else:
        names = _monitored(compiled, monitor)

    def locate(array: Array, cells: np.ndarray) -> np.ndarray:
        if array.name not in held:
            return np.full(cells.size, -1)
        return np.where(np.isnan(held[array.name][cells]), -1, cells)

    with building():
        forward = Forward(PredictionModel(fitted, Data(), fitted.random, names).joint, names, locate)
    stored = {name: np.broadcast_to(x, (draws, x.size)) for name, x in held.items()}
    results = forward.run(stored, (1, int(draws)), seed)
    arrays = {f"{'prior_predictive' if name in responses else 'prior'}/{name}": x for name, x in results.items()}
    return make_fit(
        arrays,
        {"model": compiled.program.source.text, "seed": seed},
        labels=_labels(compiled, compiled.data, results),
        constants=_observed(fitted),
    )
