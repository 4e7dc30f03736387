"""Divides a likelihood's points into folds, and makes the data sets that each lack one fold."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgibbs.analysis.terms import Term
from jaxgibbs.compiled.model import Compiled, building
from jaxgibbs.errors import DataError, ModelError, closest, warn
from jaxgibbs.io.data import Data
from jaxgibbs.predict.dependencies import Dependencies
from jaxgibbs.predict.fitted import FittedModel
from jaxgibbs.predict.points import Points, points_of
from jaxgibbs.predict.rewriting import Lineage


class Folds:
    """`at` are the points that are scored. Each has a `fold` and a `group`, counted from 0, and `names` are the folds'.

    `folds` is a count, or gives each case's fold, or names data that does. `by` does the same for the groups that stay
    together. Without it each case is a group.
    """

    def __init__(
        self, compiled: Compiled, folds: Any, by: Any, responses: str | Iterable[str] | None, seed: int
    ) -> None:
        self._compiled, self._fitted, self.points = compiled, FittedModel(compiled), points_of(compiled)
        self.at = _scored(self.points, self._fitted, responses)
        self.heads = self.points.heads.subset(self.at)
        by = folds if by is None and isinstance(folds, str) else by
        self.group = self._cases() if by is None else self._codes(by, "by")[0]
        groups = int(self.group.max()) + 1
        if isinstance(folds, numbers.Real):
            if not float(folds).is_integer() or not 2 <= float(folds) <= groups:
                problem = f"folds must be a whole number from 2 to the number of {'cases' if by is None else 'groups'}"
                raise ModelError(f"{problem}, {groups:,}, but is {folds!r}", None, "Or give the fold of each case.")
            count = int(float(folds))
            self.fold = np.random.default_rng(seed).permutation(groups)[self.group] % count
            self.names = np.arange(1, count + 1)
        else:
            self.fold, self.names = self._codes(folds, "folds")
            if self.names.size < 2:
                raise ModelError("all cases are in one fold, which leaves none to fit", None, "Use two folds or more.")
            if by is not None and np.unique(self.group * self.names.size + self.fold).size > groups:
                raise ModelError("a group of by is in several folds", None, "Give all its cases the same fold.")

    def _cases(self) -> np.ndarray:
        """Responses of one shape are of the same cases, cell for cell."""
        shapes = [shape for _, shape in self.heads.variables]
        kinds = np.array([shapes.index(shape) for shape in shapes])[self.heads.which]
        return np.unique(kinds * (self.heads.cells.max() + 1) + self.heads.cells, return_inverse=True)[1]

    def _codes(self, given: Any, argument: str) -> tuple[np.ndarray, np.ndarray]:
        """For each scored point the number of its value, and the distinct values."""
        import pandas as pd

        if isinstance(given, str):
            data = self._fitted.data
            if given not in data:
                near = closest(given, data)
                remedy = f"Did you mean {near}?" if near else "Pass the column itself."
                raise ModelError(f"{argument} names {given}, which is not data of the model", None, remedy)
            values, levels = data[given], self._compiled.data.levels.get(given)
            if levels and not np.isnan(values).any():
                values = np.array(levels, object)[values.astype(int) - 1]
        else:
            values = np.asarray(given)
        own = np.empty(self.at.size, values.dtype)
        for k in np.unique(self.heads.which).tolist():
            (name, shape), at = self.heads.variables[k], self.heads.which == k
            laid_out, rows = values, self._compiled.labels.get((name, 0))
            if isinstance(given, pd.Series) and rows and len(rows) == len(given) and set(rows) == set(given.index):
                laid_out = given.loc[list(rows)].to_numpy()
            if values.ndim and shape[: values.ndim] == values.shape:
                own[at] = laid_out[np.unravel_index(self.heads.cells[at], shape)[: values.ndim]]
            elif values.shape == own.shape:
                own[at] = values[at]
            else:
                problem = f"{argument} has the shape {values.shape}, but {name} has {shape}"
                raise DataError(problem, None, f"Give one value for each cell of {name}, or for each of its rows.")
        codes, distinct = pd.factorize(own, sort=True)
        if (codes < 0).any():
            raise DataError(f"{argument} is NA for {self.heads.label(int(codes.argmin()))}", None, "Give it a value.")
        return codes, np.asarray(distinct)

    def training(self) -> tuple[Compiled, dict[str, np.ndarray]]:
        """A model, and the batch for it in which data set k has NA for all the evidence of fold k."""
        compiled, arrays = self._compiled, self._compiled.joint.arrays
        fold = np.zeros(self.points.size, int)  # from 1, with 0 for a point that is never held out
        fold[self.at] = self.fold + 1
        held = {name: np.zeros(arrays[name].size, int) for name in self._fitted.random}
        in_a_point = {name: np.zeros(arrays[name].size, bool) for name in held}
        for member, at in self.points.members:
            _refuse_bounds(member, fold[at])
            for term in filter(None, (member, member.witness)):
                held[term.name][term.cells], in_a_point[term.name][term.cells] = fold[at], True
        self._follow(held, in_a_point)
        batch, numbers = {}, np.arange(1, self.names.size + 1)[:, None]
        for name, cells in held.items():
            if cells.any() and (data := arrays[name].data) is not None:
                batch[name] = np.where(cells == numbers, np.nan, data).reshape(-1, *arrays[name].shape)
        if compiled.program.data or compiled.data.levels or compiled.data.indexes:
            # What the data block made is data now, so that it can be held out.
            program, plain = replace(compiled.program, data=()), Data(compiled.data.values | self._fitted.data)
            compiled = Compiled(program, plain, compiled.library, compiled.plain)
        return compiled, batch

    def _follow(self, held: dict[str, np.ndarray], in_a_point: Mapping[str, np.ndarray]) -> None:
        """An observed cell that is in no point, as the indicator of an uncensored time, goes with what it reads."""
        fitted, lineage = self._fitted, Lineage(self._compiled.program.model, shapes=False)
        sources = {name: cells.copy() for name, cells in held.items() if cells.any()}
        below = lineage.descendants(sources)
        readers = [name for name in held if name in fitted.data and not below.isdisjoint(lineage.parents[name])]
        if not readers:
            return
        with building():
            graph = Dependencies(self._compiled.relations, below & lineage.ancestors(readers))
        stop, across = {name: np.ones(cells.size, bool) for name, cells in held.items()}, []
        for fold in range(1, self.names.size + 1):
            reached = graph.descendants({name: cells == fold for name, cells in sources.items()}, stop)
            for name in readers:
                array = fitted.arrays[name]
                held[name][reached[name] & array.ever_given & ~in_a_point[name]] = fold
                if (other := reached[name] & in_a_point[name] & (held[name] != fold)).any():
                    across.append(array.label(int(other.argmax())))
        if across:
            text = f"{across[0]} reads a response that is held out without it. Each point is scored given the observed "
            warn(f"{text}values that it reads, so the scores are not forecasts.")


def without_revealed_states(compiled: Compiled, responses: str | Iterable[str] | None) -> Compiled:
    """The model without the known states that would give a held-out response away, as z = 1 does an occupied site.

    As the responses imply them, the posterior is the same. A state that is named in `responses` is an observation.
    """
    fitted, named = FittedModel(compiled), [responses] if isinstance(responses, str) else list(responses or ())
    if not (states := [name for name in fitted.random if name not in named and fitted.is_revealed_state(name)]):
        return compiled
    warn(f"The known cells of {', '.join(states)} are taken to follow from the responses, so no fold has them.")
    values = compiled.data.values | fitted.data | {name: fitted.plain_data(name) for name in states}
    program = replace(compiled.program, data=())
    return Compiled(program, replace(compiled.data, values=values), compiled.library, compiled.plain)


def _scored(points: Points, fitted: FittedModel, responses: str | Iterable[str] | None) -> np.ndarray:
    """The points of the responses. An observed covariate with a distribution stays in every fold, unless named."""
    names = [responses] if isinstance(responses, str) else list(responses or fitted.responses)
    terms = [(term, at) for member, at in points.members for term in filter(None, (member, member.witness))]
    observed = list(dict.fromkeys(term.name for term, _ in terms))
    if responses is not None and (wrong := [name for name in names if name not in observed]):
        problem = f"responses names {wrong[0]}, which is not an observed variable"
        raise ModelError(problem, None, f"The model observes {', '.join(observed)}.")
    chosen = [at for term, at in terms if term.name in names]
    return np.unique(np.concatenate(chosen)) if chosen else np.arange(points.size)


def _refuse_bounds(term: Term, fold: np.ndarray) -> None:
    if term.factor.law.censored and fold.any():
        statement = term.factor.statement
        problem = f"{statement.label(int(term.rows[(fold > 0).argmax()]))} cannot be held out"
        remedy = "Write the censoring with dinterval, whose indicator can be held out with it."
        raise ModelError(f"{problem}, as its censoring bounds would still be evidence", statement.relation.span, remedy)
