"""Decides, cell by cell, which unknowns of a prediction take the fit's draws and which are drawn afresh."""

from __future__ import annotations

import functools
from collections.abc import Collection

import numpy as np

from jaxgibbs.compiler.layout import Array
from jaxgibbs.errors import DataError
from jaxgibbs.language import walk
from jaxgibbs.predict.as_fitted import AS_FITTED
from jaxgibbs.predict.dependencies import Dependencies
from jaxgibbs.predict.model import PredictionModel
from jaxgibbs.predict.new_data import differs
from jaxgibbs.predict.rewriting import Lineage, right_side


class Reuse:
    """An unknown with data below it keeps its draws, unless it belongs to a new case.

    One with no data below it is a draw from its distribution, so it keeps its draws only while that distribution and
    all that it reads are as fitted.
    """

    def __init__(self, model: PredictionModel) -> None:
        self._model, self._fitted, self._arrays = model, model.fitted, model.joint.arrays
        self._unknown = {name: np.zeros(array.size, bool) for name, array in self._arrays.items() if array.statements}
        self._has_evidence = {name: mask.copy() for name, mask in self._unknown.items()}
        for group in model.joint.groups:
            name, cells = group.site.statement.array.name, group.site.cells[:, group.at].ravel()
            self._unknown[name][cells] = group.unknown
            self._has_evidence[name][cells] = group.latent is not None
        self._unknown = {name: mask for name, mask in self._unknown.items() if mask.any()}
        self._cells = {name: self._counterparts(self._arrays[name]) for name in self._unknown}
        self._informed = {name: self._among(name, self._fitted.informed) for name in self._unknown}
        self._uninformed = {
            name: self._among(name, self._fitted.uninformed) & ~self._has_evidence[name] for name in self._unknown
        }
        self._refuse_former_functions()
        self._drop_what_changed()

    def _refuse_former_functions(self) -> None:
        """With `a[J] <- -sum(a[1:(J - 1)])` and one more group, a fitted effect would be drawn from its prior."""
        values = self._fitted.compiled.relations.values
        for statement in (own for own, node in values.items() if node.leaves and own.array.name in self._cells):
            name = statement.array.name
            if (lost := self._unknown[name] & np.isin(self._cells[name], statement.cells)).any():
                label = self._arrays[name].label(int(lost.argmax()))
                problem = f"{label} is computed in the fit, but has a distribution with the new data"
                remedy = "Write this relation for a cell that does not move, such as the first, and sample again."
                raise DataError(problem, statement.relation.span, remedy)

    def _counterparts(self, new: Array) -> np.ndarray:
        """For each cell of a variable, the same cell in the fit, or -1."""
        if new.name.endswith(AS_FITTED):
            return np.arange(new.size)
        old = self._fitted.arrays.get(new.name)
        if old is None or new.name in self._model.simulated or self._model.is_of_new_things(new.name):
            return np.full(new.size, -1)
        cells = self._model.carried_over(new.name, np.arange(old.size).reshape(old.shape), new.shape)
        return np.nan_to_num(cells, nan=-1).astype(int).ravel()

    def _among(self, name: str, masks: dict[str, np.ndarray]) -> np.ndarray:
        mask = np.append(masks.get(name.removesuffix(AS_FITTED), ()), False).astype(bool)
        return self._unknown[name] & mask[np.minimum(self._cells[name], mask.size - 1)]

    def locate(self, array: Array, cells: np.ndarray) -> np.ndarray:
        """For some unknown cells of a variable, the cell of the fit that has the draws of each, or -1."""
        kept = self._informed[array.name] | self._uninformed[array.name]
        return np.where(kept[cells], self._cells[array.name][cells], -1)

    def redraw(self, names: Collection[str]) -> list[str]:
        """Gives up the draws of those of the variables that their distributions can replace, and returns them."""
        dropped = [name for name in names if self._uninformed[name].any()]
        for name in dropped:
            self._uninformed[name][:] = False
        self._drop_what_changed()
        return dropped

    @functools.cached_property
    def _changed_data(self) -> dict[str, np.ndarray]:
        """The cells of the data that have another value than in the fit, or had none."""
        found = {}
        for name, array in self._arrays.items():
            old = self._fitted.data.get(name)
            if array.data is not None and not name.endswith(AS_FITTED):
                before = np.nan if old is None else self._model.carried_over(name, old, array.shape)
                if (cells := differs(array.data, np.ravel(before)) & array.ever_given).any():
                    found[name] = cells
        return found

    @functools.cached_property
    def _lineage(self) -> Lineage:
        relations = (statement.relation for statement in self._model.joint.relations.statements)
        return Lineage(tuple(dict.fromkeys(relations)))

    def _below(self, cells: dict[str, np.ndarray], among: Collection[str]) -> dict[str, np.ndarray]:
        """The cells of some variables that read the given cells, other than through an unknown with data below it."""
        cells = {name: mask for name, mask in cells.items() if mask.any()}
        between = self._lineage.descendants(cells) & self._lineage.ancestors(among)
        if between.isdisjoint(among):
            return {}
        stop = {
            name: self._arrays[name].ever_given | self._informed.get(name, False)
            for name in between & self._arrays.keys()
        }
        reached = Dependencies(self._model.joint.relations, between).descendants(cells, stop)
        return {name: reached[name] for name in between.intersection(among)}

    def _drop_what_changed(self) -> None:
        if not (candidates := [name for name, mask in self._uninformed.items() if mask.any()]):
            return
        changed = {name: mask & ~self._informed[name] & ~self._uninformed[name] for name, mask in self._unknown.items()}
        for name, cells in (*self._changed_data.items(), *self._reshaped()):
            changed[name] = changed.get(name, False) | cells
        for name, cells in self._below(changed, candidates).items():
            self._uninformed[name] &= ~cells

    def _reshaped(self) -> list[tuple[str, np.ndarray]]:
        """The cells that read a whole axis whose length has changed, as `sum(price[])` does of a shorter list."""
        found = []
        for statement in self._model.joint.relations.statements:
            for variable in (v for whole in right_side(statement.relation) for v in walk.variables(whole)):
                old, new = self._fitted.arrays.get(variable.name), self._arrays.get(variable.name)
                lengths = (
                    zip(variable.subscripts or [None] * len(new.extents), old.extents, new.extents, strict=False)
                    if old and new
                    else ()
                )
                if any(subscript is None and a != b for subscript, a, b in lengths):
                    found.append((statement.array.name, np.isin(np.arange(statement.array.size), statement.cells)))
        return found

    def refuse_new_priors(self, used: Collection[str]) -> None:
        """A posterior under one prior says nothing of that under another, so the new data may not change one."""
        model, fitted = self._model, self._fitted
        names = [name for name in used if self._informed[name].any()]
        for source in sorted(self._changed_data.keys() & fitted.data.keys() - set(fitted.random)):
            if source in model.design.structural or model.design.counts_members(source):
                continue
            for name, cells in self._below({source: self._changed_data[source]}, names).items():
                if (cells := cells & self._informed[name]).any():
                    array = self._arrays[name]
                    problem = f"the new {source} changes the distribution of {array.label(int(cells.argmax()))}"
                    problem += ", whose draws were fitted under the old one"
                    remedy = f'Sample again with the new data, or pass cases="same" to keep the fitted {name} as it is.'
                    if not model.design.leading.isdisjoint(model.design.plates_of(name)):
                        remedy += ' With cases="new" it is drawn afresh for new cases.'
                    raise DataError(problem, array.statements[array.source[cells.argmax()]].relation.span, remedy)
