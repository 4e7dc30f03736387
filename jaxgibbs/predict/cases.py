"""Decides whether new data is about the fitted cases or about new ones, and asks where it could be either."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from jaxgibbs.compiler.plates import Plate
from jaxgibbs.errors import DataError, ModelError, Span
from jaxgibbs.predict.dependencies import Dependencies
from jaxgibbs.predict.design import Design
from jaxgibbs.predict.fitted import FittedModel
from jaxgibbs.predict.new_data import NewData, differs, overlap
from jaxgibbs.predict.rewriting import Lineage, extent_of, names_in

Choice = Literal["same", "new"] | None


class UnclearCases(DataError):
    """New data that could be about the fitted cases or about new ones, where the answers differ."""

    stakes: Sequence[Stake] = ()


@dataclass(frozen=True)
class Stake:
    """Something that the fit knows of each thing on some plates, such as a random effect, and a prediction needs."""

    text: str
    plates: Collection[Plate]
    span: Span


def check_choice(cases: object) -> None:
    if not (cases is None or (isinstance(cases, str) and cases in ("same", "new"))):
        raise ModelError(f"cases cannot be {cases!r}", None, 'Give "same" or "new", or leave it out.')


class _Reading(enum.Enum):
    SAME = enum.auto()
    NEW = enum.auto()
    EITHER = enum.auto()


class Cases:
    """What the new data says of the things on each plate. The data of the `ignored` variables says nothing."""

    def __init__(self, fitted: FittedModel, design: Design, data: NewData, ignored: Collection[str]) -> None:
        self._fitted, self._design, self._data = fitted, design, data
        self._names = sorted((data.given.keys() & fitted.data.keys()).difference(ignored))
        self._changes: dict[Plate, dict[str, np.ndarray]] = defaultdict(dict)
        for name, cells in self._read_by_densities(self._changed_cells()).items():
            for axis, plate in self._described(name) if cells.any() else ():
                by_case = np.moveaxis(cells, axis, 0).reshape(cells.shape[axis], -1)
                self._changes[plate][name] = np.asarray(by_case.any(axis=1))

    def _changed_cells(self) -> dict[str, np.ndarray]:
        """An observation that is only filled in or blanked out is of the same case."""
        found: dict[str, np.ndarray] = {}
        for name in self._names:
            old, new = self._fitted.data[name], self._data.given[name]
            if old.ndim == new.ndim and self._described(name):
                both, cells = overlap(old.shape, new.shape), np.zeros(old.shape, bool)
                gaps = np.isnan(new[both] + old[both]) & (name in self._fitted.random)
                cells[both] = differs(new[both], old[both]) & ~gaps
                found |= {name: cells} if cells.any() else {}
        return found

    def _read_by_densities(self, changed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if not changed:
            return {}
        fitted, block = self._fitted, Lineage(self._fitted.program.data, shapes=False)
        below = Lineage(fitted.program.model, shapes=False).descendants(block.descendants(changed))
        read = Dependencies(fitted.compiled.relations, below).ancestors(fitted.observed)
        design, found = self._design, {}
        shaping = names_in(
            part for relation in design.upstream for part in extent_of(relation, design.relations[relation])
        )
        for name, cells in changed.items():
            made = block.descendants([name])
            whole = made & shaping or any(read[other].any() for other in made & read.keys() - {name})
            found[name] = cells if whole else cells & read[name].reshape(cells.shape)
        return found

    def _described(self, name: str) -> list[tuple[int, Plate]]:
        """The axes whose things a variable describes. `x[i, t]` describes the subjects, and not the times."""
        design, axes = self._design, list(enumerate(self._design.axes(name)))
        groups = set() if name in design.structural or design.counts_members(name) else design.groups
        ranked = (design.leading - (design.groups - groups), design.cases - (design.groups - groups), groups)
        return next(filter(None, ([(k, plate) for k, plate in axes if plate in own] for own in ranked)), [])

    def _has_fewer(self, plate: Plate) -> bool:
        return self._data.after.get(plate, np.inf) < self._design.last_observed.get(plate, 0)

    def _reading(self, plate: Plate) -> _Reading:
        design = self._design
        if plate in design.groups and not self._fitted.compiled.data.levels.keys().isdisjoint(plate.codes):
            return _Reading.SAME  # their labels say which they are
        if plate in self._data.matches:
            return _Reading.SAME if (self._data.matches[plate] >= 0).any() else _Reading.NEW
        if plate not in self._changes:
            responses = (name for name in self._names if name in self._fitted.responses)
            repeated = any(plate in design.axes(name) for name in responses)  # their observations are the fitted ones
            is_prefix = self._has_fewer(plate) and plate in design.leading - design.groups
            return _Reading.EITHER if is_prefix and not repeated else _Reading.SAME
        if plate in design.cases and (
            self._has_fewer(plate) or (plate in self._data.grown and self._unrecognisable(plate))
        ):
            return _Reading.NEW
        return _Reading.EITHER

    def _unrecognisable(self, plate: Plate) -> bool:
        """Whether a longer list of cases does not begin with the fitted ones, by the data that tells cases apart."""
        changes, telling = self._changes[plate], []
        for name in self._names:
            for axis in (axis for axis, own in self._described(name) if own is plate):
                old, new = self._fitted.data[name], self._data.given[name]
                if old.ndim == new.ndim and _varies(old, axis) and _varies(new[overlap(old.shape, new.shape)], axis):
                    telling.append(name)
        if not telling or not changes.keys() >= set(telling):
            return False
        last = min(self._design.last_observed[plate], *(changes[name].size for name in telling))
        return bool(np.any([changes[name][:last] for name in telling], axis=0).all())

    def new_plates(self, choice: Choice, stakes: Sequence[Stake]) -> set[Plate]:
        """The plates whose things are all new. Only a plate on which something is at stake can be in doubt."""
        design = self._design
        readings = {plate: self._reading(plate) for plate in design.cases | design.groups}
        new = {plate for plate, reading in readings.items() if reading is _Reading.NEW}
        doubts: dict[Plate, list[Stake]] = {}
        for stake in (stake for stake in stakes if new.isdisjoint(stake.plates)):
            for plate in (plate for plate in stake.plates if readings.get(plate) is _Reading.EITHER):
                doubts.setdefault(plate, []).append(stake)
        if choice is None:
            if doubts:
                question = self._question(*min(doubts.items(), key=lambda doubt: doubt[0].axes))
                question.stakes = [stake for own in doubts.values() for stake in own]
                raise question
            return new
        if doubts:  # new subjects are seen at the fitted times, unless only the times are in doubt
            foremost = {p for own in design.likelihoods for p in [q for q in own.cases if q in doubts][:1]}
            return new | foremost | (doubts.keys() - design.cases) if choice == "new" else new
        if choice == "same":
            return new.intersection(self._data.matches)
        direct = [own for own in design.likelihoods if own.relation.target.name not in self._fitted.indicators]
        first = {own.cases[0] for own in direct or design.likelihoods if own.cases}
        touched = {
            plate for plate in design.leading if readings[plate] is not _Reading.SAME or plate in self._data.grown
        }
        return new | (touched or first - design.groups or first)

    def _question(self, plate: Plate, stakes: list[Stake]) -> UnclearCases:
        things = "cases" if plate in self._design.cases else "groups"
        if plate in self._changes:
            problem = f"the new {', '.join(self._changes[plate])} could be for the fitted {things} or for new ones"
        else:
            problem = (
                f"the new data could be for the first {self._data.after[plate]} of the fitted cases or for new ones"
            )
        listed = ", ".join(stake.text for stake in stakes)
        remedy = (
            f'Pass cases="same" to keep what the fit knows of each one\'s {listed}, or cases="new" for {things} that'
            " the fit has not seen."
        )
        return UnclearCases(f"{problem}, and the answers differ", stakes[0].span, remedy)


def _varies(x: np.ndarray, axis: int) -> bool:
    return bool(differs(x, np.take(x, [0], axis)).any())
