"""Decides what a fit may see of a simulated replicate: the responses, less what is missing or censored."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from jaxgibbs.compiler.calls import is_indicator
from jaxgibbs.compiler.expressions import Expressions
from jaxgibbs.compiler.layout import Statement
from jaxgibbs.compiler.unread import modelled_cells
from jaxgibbs.errors import ModelError, warn
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Call, Number, Stochastic
from jaxgibbs.predict.fitted import FittedModel
from jaxgibbs.predict.rewriting import names_in
from jaxgibbs.studies.design import Design

# The value that a zeros or ones trick observes.
_TRICKS = {"dpois": 0, "dexp": 0, "dgamma": 0, "dloglik": 0, "dbern": 1, "dbin": 1}
_OBSERVE = "give observe=, a function from a simulated replicate to its data"


def _relations(model: FittedModel) -> list[Stochastic]:
    return [own for own, _ in walk.relations(model.compiled.program.model) if isinstance(own, Stochastic)]


def _has_data(model: FittedModel, name: str) -> bool:
    return not np.isnan(model.observations(name)).all()


def observed_names(model: FittedModel, fixed: Collection[str], responses: Sequence[str] | None) -> list[str]:
    """Those that the model has data for, or else its last nodes. The `responses` take the place of either."""
    relations = _relations(model)
    random = list(dict.fromkeys(own.target.name for own in relations))
    if responses is not None:
        if wrong := [name for name in responses if name not in random]:
            raise ModelError(
                f"{wrong[0]} has no distribution, so it is no response", None, f"Choose among {', '.join(random)}."
            )
        return [
            *responses,
            *(n for n in random if n not in responses and _has_data(model, n) and not model.is_revealed_state(n)),
        ]
    if names := [name for name in random if _has_data(model, name) and not model.is_revealed_state(name)]:
        return names
    names = [name for name in model.lineage.last(random) if name not in fixed and name in model.arrays]
    laws = {
        own.target.name: "".join(own.distribution.span.text.split()) for own in relations if own.target.name in names
    }
    remedy = 'Name the observed ones, as in responses=["y"].'
    if not names or len(set(laws.values())) < len(laws):
        problem = f"the model has no data that says which of {', '.join(names or random)} are observed"
        raise ModelError(problem, None, remedy)
    if len(names) > 1:
        warn(f"The model has no responses yet, so {', '.join(names)} are all taken to be observed. {remedy}")
    return names


def held_values(
    model: FittedModel, observed: Collection[str], responses: Collection[str], fixed: Collection[str]
) -> dict[str, np.ndarray]:
    """The data that stays as it is although it has a distribution, with NaN in the other cells.

    That is a parameter which the data sets, or a complete covariate whose own parameters have no true values.
    """
    held: dict[str, np.ndarray] = {}
    for name in (name for name in observed if name not in responses and name not in model.indicators):
        if _has_data(model, name):
            above = model.lineage.ancestors([name]).intersection(model.random).difference([name], held)
            complete = not np.isnan(model.observations(name)).any()
            if not above or (complete and fixed and above.isdisjoint(fixed)):
                held[name] = np.where(modelled_cells(model.arrays[name]), model.data[name].ravel(), np.nan)
    return held


class Observer:
    """Hides in the replicates of a design what its template hides. `names` are the variables that fits get."""

    def __init__(self, design: Design, names: Sequence[str]) -> None:
        self._fitted, template = design.fitted, design.template
        library = template.compiled.library.distributions
        self._censored: list[tuple[str, Stochastic, np.ndarray]] = []
        for relation in _relations(template):
            name, call = relation.target.name, relation.distribution
            if name in names and is_indicator(relation, library):
                if call.name == "dinterval":
                    self._censored += self._censoring(template, relation)
            elif name in names:
                _check_response(template, relation)
        self.names = list(dict.fromkeys([*names, *(name for name, _, _ in self._censored)]))

    def __call__(self, drawn: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """From arrays with a leading axis of replicates."""
        seen = {}
        for name in self.names:
            array = self._fitted.arrays[name]
            kept = np.ones(array.size, bool)
            for statement in array.statements:
                is_random = statement.relation.target in [own.target for own in _relations(self._fitted)]
                kept[statement.cells] = is_random and (
                    array.ever_given[statement.cells] | (not _has_data(self._fitted, name))
                )
            seen[name] = np.where(kept, drawn[name].reshape(-1, array.size), np.nan)
        for name, relation, categories in self._censored:
            for statement, cells in _censored_cells(self._fitted, name, relation):
                visible = np.isin(seen[relation.target.name][:, statement.cells], categories)
                seen[name][:, cells] = np.where(visible, drawn[name].reshape(len(visible), -1)[:, cells], np.nan)
        return {name: x.reshape(drawn[name].shape) for name, x in seen.items()}

    @staticmethod
    def _censoring(template: FittedModel, relation: Stochastic) -> Iterator[tuple[str, Stochastic, np.ndarray]]:
        """The variable that an indicator censors, and the indicator's values at which that is seen."""
        indicator, (value, cuts) = relation.target.name, relation.distribution.arguments
        direct = names_in([value]).intersection(template.random)
        above = template.lineage.ancestors(names_in([value]), stop=template.random).intersection(template.random)
        if hidden := [name for name in sorted(above - direct) if _has_data(template, name)]:
            problem = f"{indicator} censors {hidden[0]} through other nodes, so a study cannot tell when that is seen"
            raise ModelError(problem, relation.span, f"Write it within dinterval, or {_OBSERVE}.")
        for name in sorted(direct):
            if _has_data(template, indicator):
                if _has_data(template, name):
                    given, values = template.arrays[name].ever_given, template.data[indicator].ravel()
                    parts = _censored_cells(template, name, relation)
                    yield name, relation, np.concatenate([values[own.cells[given[cells]]] for own, cells in parts])
            elif len(direct) == 1 and _is_one_limit(template, relation):
                text = f"The model has no responses yet, so {name} is taken to be seen where {indicator} is 0, and "
                warn(f"{text}censored beyond {cuts.span.text}. For another scheme, {_OBSERVE}.")
                yield name, relation, np.zeros(1)
            else:
                text = f"The model has no responses yet, so only {indicator} is taken to be seen, and never {name}."
                warn(f"{text} For another scheme, {_OBSERVE}.")


def _is_one_limit(model: FittedModel, relation: Stochastic) -> bool:
    """Whether each case has one cut point, which is data. A literal one is more often the threshold of a probit."""
    cuts = relation.distribution.arguments[1]
    if isinstance(cuts, Number) or (isinstance(cuts, Call) and cuts.name == "c"):
        return False
    values = [Expressions(model.compiled.relations, own.scope)(cuts) for own in _statements(model, relation)]
    return all(value.width == 1 and not value.node.leaves for value in values)


def _statements(model: FittedModel, relation: Stochastic) -> list[Statement]:
    statements = model.arrays[relation.target.name].statements
    return [own for own in statements if own.relation.target is relation.target]


def _censored_cells(model: FittedModel, name: str, relation: Stochastic) -> Iterator[tuple[Statement, np.ndarray]]:
    """Each statement of an indicator, with the cell of the variable that each of its rows reads."""
    variable = next(own for own in walk.variables(relation.distribution.arguments[0]) if own.name == name)
    for statement in _statements(model, relation):
        compile_ = Expressions(model.compiled.relations, statement.scope)
        if compile_(variable).shape or not compile_.reads:
            raise ModelError(
                f"a study cannot tell which cell of {name} is censored here", variable.span, f"So {_OBSERVE}."
            )
        chosen = compile_.reads[-1][1]
        cells = chosen.cells[chosen.rows.table.array] if chosen.rows else chosen.cells
        yield statement, np.broadcast_to(cells, statement.scope.count)


def _check_response(template: FittedModel, relation: Stochastic) -> None:
    name, statements = (
        relation.target.name,
        _statements(template, relation) if relation.target.name in template.arrays else [],
    )
    if any(law.censored for own in statements for _, law in template.compiled.relations.laws[own]):
        problem = (
            f"{name} is censored by I(,) or C(,), whose bounds do not say when its other cases would have been censored"
        )
        raise ModelError(problem, relation.span, f"Write the censoring with dinterval, or {_OBSERVE}.")
    x = template.observations(name)
    if x.size and (x == _TRICKS.get(relation.distribution.name, np.nan)).all():
        problem = f"{name} is {x[0]:g} throughout, as in a zeros or ones trick, which has no response to simulate"
        remedy = "Write the likelihood as a distribution. If those values only stand in for data, make them NA."
        raise ModelError(problem, relation.span, remedy)
