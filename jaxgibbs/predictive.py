"""Draws from the posterior predictive, at the fitted data or at new data, and from the prior predictive."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgibbs.compiled import Compiled, building
from jaxgibbs.compiler.joint import Joint
from jaxgibbs.compiler.layout import Array, fill
from jaxgibbs.compiler.unfolding import unfold
from jaxgibbs.errors import DataError, ModelError, ModelWarning, closest
from jaxgibbs.estimate.draws import Source, checked_seed, extent, map_draws, read_draws, with_groups
from jaxgibbs.estimate.fixing import holding, read_fixed
from jaxgibbs.estimate.problem import work_of
from jaxgibbs.estimate.scenario import Fitted, Scenario
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import recursion
from jaxgibbs.graph.evaluate import Arguments, Evaluator
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.io.data import Data, read_data
from jaxgibbs.kernels.noise import Noise
from jaxgibbs.language import walk
from jaxgibbs.program import outputs
from jaxgibbs.results.fit import Fit, group_names, make_fit

Monitor = str | Iterable[str] | None


class _Forward:
    """Some variables in terms of fresh draws and of the leaves in `known`.

    `locate` gives, for cells of a variable, the stored cells that hold their values, or -1 for those to be drawn.
    """

    def __init__(self, joint: Joint, names: Sequence[str], locate: Callable[[Array, np.ndarray], np.ndarray]) -> None:
        known = {p.leaf: (p.statement.array, locate(p.statement.array, p.cells)) for p in joint.pieces}
        definitions: dict[Leaf, Node] = {}
        for own in joint.simulations:
            statement = own.statement
            cells = locate(statement.array, statement.cells.reshape(statement.width, -1)[:, own.rows].ravel())
            stored = (cells >= 0).reshape(statement.width, -1)
            if (partly := stored.any(axis=0) & ~stored.all(axis=0)).any():
                problem = f"only a part of {statement.label(int(own.rows[partly.argmax()]))} has values"
                raise DataError(problem, statement.relation.span, "A vector node keeps its size, and is given whole.")
            if stored.all():
                known[own.leaf] = statement.array, cells
            elif stored.any():
                leaf = Leaf(own.leaf.name, cells.size, finite=False)
                known[leaf], definitions[own.leaf] = (statement.array, cells), replace(own, data=leaf).draw
            else:
                definitions[own.leaf] = own.draw
        self.simulated = ", ".join(dict.fromkeys(leaf.name for leaf in definitions))
        draws, heads = unfold(list(definitions.values()), frozenset(definitions))
        drawn = g.Substitution(recursion.resolve(dict(zip(definitions, draws, strict=True)) | heads))
        if lacking := [name for name in names if name not in joint.arrays]:
            raise ModelError(f"with these data, no relation defines {lacking[0]}", None, "Check the loop bounds.")
        self._arrays = [joint.arrays[name] for name in names]
        self._nodes = [
            drawn(fill(a, [(joint.statement_value(s), s.cells) for s in a.statements])) for a in self._arrays
        ]
        read = frozenset().union(*(node.leaves for node in self._nodes))
        self.known = {leaf: where for leaf, where in known.items() if leaf in read}
        for piece in joint.pieces:
            if piece.leaf in read and (absent := known[piece.leaf][1] < 0).any():
                label = piece.statement.array.label(int(piece.cells[absent.argmax()]))
                problem = f"{label} is not in the fit, and cannot be simulated because the new data has nodes below it"
                remedy = "Leave those nodes out, or add the new cases to the fitted data and sample again."
                raise DataError(problem, piece.statement.relation.span, remedy)

    def run(self, stored: Mapping[str, np.ndarray], lead: tuple[int, int], seed: int) -> dict[str, np.ndarray]:
        def draw(ev: Evaluator, number: Any, words: Any) -> list[Any]:
            ev.stream = Noise.from_words(words).at(number)
            return [ev(node) for node in self._nodes]

        sources: dict[Leaf, Source] = {leaf: (stored[a.name], cells) for leaf, (a, cells) in self.known.items()}
        work = work_of(self._nodes) + sum(node.size for node in self._nodes)
        results = map_draws(draw, Arguments(self._nodes), work, sources, lead[0] * lead[1], seed)
        for array, x in zip(self._arrays, results, strict=True):
            _warn_of_invalid(array, x)
        return {a.name: x.reshape(*lead, *a.shape) for a, x in zip(self._arrays, results, strict=True)}


def _warn_of_invalid(array: Array, x: np.ndarray) -> None:
    cells = np.concatenate([np.zeros(0, int), *(statement.cells for statement in array.statements)])
    if count := int(np.isnan(x)[:, cells].any(axis=1).sum()):
        text = f"{array.name} is NaN in {count} of {len(x)} draws, in which the values above it are invalid or extreme."
        warnings.warn(f"{text} Very vague priors do that: tighten them, or fix those nodes.", ModelWarning, 5)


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


def _new_data(compiled: Compiled, data: Any) -> tuple[dict[str, np.ndarray], DataError | None]:
    """The arrays that the model uses. New labels get the next codes; the error is for a model with no room."""
    used, levels, unfitted = walk.names(compiled.program), compiled.data.levels, None
    try:
        given = read_data(data, levels, needed=used)
    except DataError as error:
        own: Data = read_data(data, needed=used)
        wider = {name: tuple(dict.fromkeys(labels + own.levels.get(name, ()))) for name, labels in levels.items()}
        given, unfitted = read_data(own, wider), error
    if unused := [name for name in given.values if name not in used]:
        twins = "".join(
            f" The model has {near}." for name in unused if (near := closest(name, used - set(given.values)))
        )
        warnings.warn(f"The model does not use the new data {', '.join(unused)}.{twins}", ModelWarning, 4)
    return {name: x for name, x in given.values.items() if name in used}, unfitted


def _targets(fitted: Fitted, given: Mapping[str, np.ndarray], monitor: Monitor) -> tuple[list[str], set[str]]:
    """The variables to record, and those whose data is set aside. Where the new data has gaps, the rest of it stays."""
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
    observed = [name for name in observed if name in fitted.responses or fitted.is_constant(name)]
    aside = {*observed, *(name for name in fitted.responses if name in names or name not in complete)}
    return names, aside.difference(gapped)


def predict(compiled: Compiled, fit: Fit, data: Any = None, monitor: Monitor = None, seed: int | None = None) -> Fit:
    """The fit with a `posterior_predictive` group, or with `predictions` if `data` overrides any fitted data."""
    lead, seed, fitted = extent(fit), checked_seed(seed), Fitted(compiled)
    given, unfitted = _new_data(compiled, data)
    names, aside = _targets(fitted, given, monitor)
    with building():
        try:
            scenario = Scenario(fitted, given, aside, names)
        except ModelError as error:
            if unfitted:
                remedy = f"{unfitted.remedy} For a new group, also raise the number of groups."
                raise DataError(unfitted.problem, None, remedy) from error
            if not given or "new data" in (error.remedy or ""):
                raise
            note = f"The new data gives {', '.join(given)}; all else, loop bounds included, is as it was fitted."
            raise DataError(error.problem, error.span, f"{error.remedy or ''} {note}".strip()) from None
        forward = _Forward(scenario.joint, names, scenario.fitted_cells)
    stored = read_draws(fit, [fitted.arrays[array.name] for array, _ in forward.known.values()], "the prediction")
    group = "predictions" if given else "posterior_predictive"
    arrays = {f"{group}/{name}": x for name, x in forward.run(stored, lead, seed).items()}
    constants = {f"predictions_constant_data/{name}": x for name, x in given.items()}
    if not given and "observed_data" not in group_names(fit):
        constants = _observed(fitted)
    return with_groups(
        fit,
        make_fit(arrays, {"seed": seed, "simulated": forward.simulated}, labels=compiled.labels, constants=constants),
    )


def _observed(fitted: Fitted) -> dict[str, np.ndarray]:
    return {f"observed_data/{name}": fitted.data[name] for name in fitted.responses if name in fitted.data}


def simulate(
    compiled: Compiled, draws: int = 1000, monitor: Monitor = None, seed: int | None = None, fixed: Any = None
) -> Fit:
    """One chain of draws from the priors and the likelihood, in the groups `prior` and `prior_predictive`.

    Observed values play no part. A node in `fixed` takes that value, and the nodes above it keep their priors.
    """
    if isinstance(draws, bool) or not isinstance(draws, numbers.Integral) or draws < 1:
        raise ModelError(f"draws must be a whole number, 1 or more, but is {draws!r}", None, "Try draws=1000.")
    seed, fitted, held = checked_seed(seed), Fitted(compiled), read_fixed(compiled, fixed)
    holding(compiled, {name: x for name, x in held.items() if name not in fitted.data})  # checks the values
    responses = [*fitted.responses, *fitted.indicators, *filter(fitted.is_constant, fitted.random)]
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
        forward = _Forward(Scenario(fitted, {}, fitted.random, names).joint, names, locate)
    stored = {name: np.broadcast_to(x, (draws, x.size)) for name, x in held.items()}
    results = forward.run(stored, (1, int(draws)), seed)
    arrays = {f"{'prior_predictive' if name in responses else 'prior'}/{name}": x for name, x in results.items()}
    return make_fit(
        arrays,
        {"model": compiled.program.source.text, "seed": seed},
        labels=compiled.labels,
        constants=_observed(fitted),
    )
