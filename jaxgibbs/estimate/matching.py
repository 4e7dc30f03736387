"""Checks that a fit's draws mean to a model what they meant to the one that made them.

A fit records its labels and a digest of each of its data. One from a batch, or from an earlier version, is
compared by the data that it holds.
"""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from jaxgibbs.compiled import Compiled
from jaxgibbs.compiler.plates import Plate, Plates
from jaxgibbs.errors import ModelError, ModelWarning
from jaxgibbs.io.coding import plates_of
from jaxgibbs.io.data import Data
from jaxgibbs.io.levels import Levels, listed
from jaxgibbs.language import walk
from jaxgibbs.language.parser import parse
from jaxgibbs.language.syntax import Call, Deterministic, Expression, Loop, Program, Relation, Stochastic, Variable
from jaxgibbs.results.fit import Fit, group_names

Purpose = Literal["predict", "log_likelihood", "dic", "report"]

RECORD = "data_record"  # the attribute of a fit that holds `record`
_DATA_GROUPS = ("constant_data", "observed_data", "observed_data_whole")  # a later one overrides
_SUMMARIES = frozenset({"mean", "sd", "sum", "prod", "min", "max", "sort", "rank", "inprod"})
_SAME_MODEL = "Use the model that made the fit. For other data, use its with_data(), which keeps the labels' codes."


def record(compiled: Compiled) -> str:
    """What a fit keeps of the data that it was made with, as JSON."""
    data = compiled.data.only(walk.names(compiled.program))
    digests = _digests(data)
    origin = digests if data.origin is None or _is_first(data) else _digests(data.origin)
    return json.dumps({"digests": digests, "origin": origin, "levels": data.levels})


def check_fit(
    compiled: Compiled, fit: Fit, purpose: Purpose, needs: Callable[[Compiled], Collection[str]] | None = None
) -> None:
    """Raises a ModelError if the draws would be misread. `needs` names the unknowns that are read, if not all are.

    The fit may be of other data where `with_data` relates the two, and the draws still describe the model's things.
    """
    if "posterior" not in group_names(fit) or "dataset" in fit["posterior"].sizes:
        return  # each call says for itself whether it takes these
    attrs, data = fit["posterior"].attrs, compiled.data.only(walk.names(compiled.program))
    if "model" not in attrs:  # draws from elsewhere
        _check_coordinates(compiled, fit)
        return
    theirs = attrs.get("dialect", None if RECORD in attrs else "jags")  # None where the readings agree
    if compiled.program.ambiguous and len({theirs, compiled.program.dialect} - {None}) > 1:
        problem, span = "the fit was made with another reading of this range", compiled.program.ambiguous[0].span
        raise ModelError(problem, span, f'Build the Model with dialect="{theirs}".')
    names = walk.names(_checked_program(compiled.program, attrs["model"]))
    stored, data = _stored_data(fit), data.only(names)
    made = _recorded(data, json.loads(attrs[RECORD])) if RECORD in attrs else _inferred(data, stored)
    for name, levels in data.levels.items():
        _check_levels(name, made.levels.get(name), levels, name in made.changed)
    if made.changed:
        _check_other_data(made, purpose)
        change = _Change(compiled, made.changed, stored)
        change.check_summaries()
        change.check_cases(fit, needs)
    _check_coordinates(compiled, fit)


@dataclass(frozen=True)
class _Provenance:
    changed: list[str]  # the data that differs between the fit and the model
    related: bool  # whether `with_data` may have led from one to the other
    levels: Mapping[str, Levels]  # the fit's


def _digests(data: Data) -> dict[str, str]:
    def digest(x: np.ndarray) -> str:
        # NaN and zero each have several bit patterns.
        return hashlib.sha256(np.where(np.isnan(x), np.nan, x + 0.0).ravel().data).hexdigest()[:16]

    return {name: digest(x) for name, x in data.values.items()}


def _is_first(data: Data) -> bool:
    """Whether the data is what a Model was built with, and not what `with_data` made of that."""
    return data.origin is None or all(x is data.origin.values.get(name) for name, x in data.values.items())


def _recorded(data: Data, found: Mapping[str, Any]) -> _Provenance:
    own, theirs = _digests(data), found["digests"]
    changed = [name for name in own | theirs if own.get(name) != theirs.get(name)]
    levels = {name: tuple(labels) for name, labels in found["levels"].items()}
    return _Provenance(changed, not _is_first(data) or own == found["origin"], levels)


def _stored_data(fit: Fit) -> dict[str, np.ndarray]:
    groups = [fit[group] for group in _DATA_GROUPS if group in group_names(fit)]
    return {x.attrs.get("model_name", name): x.values for group in groups for name, x in group.data_vars.items()}


def _inferred(data: Data, stored: Mapping[str, np.ndarray]) -> _Provenance:
    """For a fit with no record, which may have coded text or ordered labelled data in other ways than the model.

    It did not if it holds the very numbers that the model has, or had before `with_data`.
    """

    def differing(source: Data) -> list[str]:
        held = [name for name in source.values if name in stored or name in source.levels]
        return [name for name in held if _differ(stored.get(name), source.values[name], True)]

    first = data.origin or data
    if (changed := differing(data)) and differing(first):
        remedy = "Use the data that made it, or sample again. "
        remedy += "It is of a batch, or from an earlier version that may have coded or aligned labels otherwise."
        raise ModelError(f"the fit holds other data for {', '.join(changed)}", None, remedy)
    return _Provenance(changed, True, first.levels if changed else data.levels)


def _differ(old: np.ndarray | None, new: np.ndarray | None, in_gaps: bool) -> bool:
    """Whether two arrays differ in a value or, with `in_gaps`, in which cells are NA. A fit rounds its counts."""
    if old is None or new is None:
        return in_gaps
    if old.size != new.size:
        return True
    old, new = old.ravel(), new.ravel()
    same = np.isclose(old, new, rtol=0, atol=1e-8, equal_nan=True)
    return not (same if in_gaps else same | np.isnan(old) | np.isnan(new)).all()


def _checked_program(program: Program, text: str) -> Program:
    """The fit's program. The model may differ from it in layout, and in what no density of the fit depends on."""
    if text == program.source.text:
        return program
    theirs = parse(text, "the fit's model")
    own = {_spelling(relation, loops) for relation, loops in walk.relations(program.data + program.model)}
    upstream = _upstream(theirs)
    for relation, loops in walk.relations(theirs.data + theirs.model):
        if relation.target.name in upstream and _spelling(relation, loops) not in own:
            raise ModelError("the fit was made with another model, which has this relation", relation.span, _SAME_MODEL)
    return theirs


def _spelling(relation: Relation, loops: tuple[Loop, ...]) -> str:
    texts = [*(f"{loop.counter} in {loop.values.span.text};" for loop in loops), relation.span.text]
    return "".join(word for text in texts for line in text.split("\n") for word in line.partition("#")[0].split())


def _right_side(relation: Relation) -> Expression:
    return relation.value if isinstance(relation, Deterministic) else relation.distribution


def _parents(program: Program) -> dict[str, set[str]]:
    parents: dict[str, set[str]] = {}
    for relation, _ in walk.relations(program.data + program.model):
        parents.setdefault(relation.target.name, set()).update(v.name for v in walk.variables(_right_side(relation)))
    return parents


def _ancestors(parents: Mapping[str, set[str]], names: Collection[str]) -> set[str]:
    found, pending = set(names), list(names)
    while pending:
        new = parents.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found


def _random(program: Program) -> set[str]:
    return {r.target.name for r, _ in walk.relations(program.model) if isinstance(r, Stochastic)}


def _upstream(program: Program) -> set[str]:
    """The variables that have a density, and all that those depend on."""
    return _ancestors(_parents(program), _random(program))


def _check_levels(name: str, theirs: Levels | None, own: Levels, changed: bool) -> None:
    """Either may have further labels, which are new groups to the other."""
    if theirs is None:
        if changed:
            raise ModelError(f"{name} is text in the model, but was numbers in the fit", None, _SAME_MODEL)
        return
    for code, (a, b) in enumerate(zip(theirs, own, strict=False), 1):
        if a != b:
            raise ModelError(f"code {code} of {name} is '{a}' in the fit, but '{b}' in the model", None, _SAME_MODEL)


def _coordinates(fit: Fit, name: str, position: int) -> tuple[Any, ...]:
    index = fit["posterior"].indexes.get(f"{name}_dim_{position}")
    return () if index is None else tuple(index.tolist())


def _check_coordinates(compiled: Compiled, fit: Fit) -> None:
    """Finds labels that differ, and cells that a user's selection has put in another order."""
    updated = {piece.name for piece in compiled.joint.pieces}
    for name in sorted(_random(compiled.program) & compiled.joint.arrays.keys()):
        array = compiled.joint.arrays[name]
        for position, size in enumerate(array.shape if array.data is None or name in updated else ()):
            theirs, own = _coordinates(fit, name, position), compiled.labels.get((name, position), ())
            if len(theirs) != size:
                continue  # an error where the draws are needed
            if isinstance(theirs[0], str):
                # A spare cell goes by its number, until a new label takes it.
                agree = all(a == b or str(k) in (a, b) for k, (a, b) in enumerate(zip(theirs, own, strict=False), 1))
            else:
                agree = theirs == tuple(sorted(set(theirs)))
            if not agree:
                problem = f"the cells of {name} are {listed(theirs)} in the fit, but"
                remedy = "Use the model that made the fit, and select only chains and draws from the fit."
                raise ModelError(f"{problem} {listed(own or range(1, size + 1))} in the model", None, remedy)


def _check_other_data(made: _Provenance, purpose: Purpose) -> None:
    problem = f"the fit was made with other data for {', '.join(made.changed)}"
    if purpose == "report":
        raise ModelError(problem, None, "A report describes one run. Use the model that made the fit.")
    if not made.related and purpose != "log_likelihood":
        raise ModelError(problem, None, _SAME_MODEL)
    if purpose == "dic" or not made.related:
        text = "DIC's penalty holds only for the fitted data" if purpose == "dic" else "these are held-out scores"
        warnings.warn(f"T{problem[1:]}: {text}.", ModelWarning, 4)


class _Change:
    """A model whose `changed` data is not the fit's, which is `stored`."""

    def __init__(self, compiled: Compiled, changed: Collection[str], stored: Mapping[str, np.ndarray]) -> None:
        self._compiled, self._changed, self._stored = compiled, set(changed), stored
        self._plates: Plates = plates_of(compiled.program, compiled.data)
        self._random = _random(compiled.program)
        arrays = compiled.joint.arrays
        # The components of one vector node, as in `y[1:K] ~ dmulti(p[], n)`, are not cases.
        targets = [r.target for r, _ in walk.relations(compiled.program.model) if isinstance(r, Stochastic)]
        by_row = {own.name for own in targets if own.subscripts and not _is_whole(own.subscripts[0])}
        self._observed = [a for name, a in arrays.items() if name in by_row and a.data is not None and a.shape]
        self._cases = {plate for a in self._observed if not (plate := self._plates.of_axis(a.name, 0)).codes}

    def check_summaries(self) -> None:
        """Coefficients fitted about `mean(x[])` mean nothing about the mean of another x."""
        program, arrays = self._compiled.program, self._compiled.joint.arrays
        parents = _parents(program)
        unknown = {name for name in self._random if name in arrays and arrays[name].data is None}
        upstream = _ancestors(parents, self._random)
        for relation, _ in walk.relations(program.data + program.model):
            for call in _summaries(_right_side(relation)) if relation.target.name in upstream else ():
                across = [variable.name for variable in walk.variables(call) if self._spans_cases(variable)]
                above = _ancestors(parents, across)
                if above & self._changed and not above & unknown:
                    raise ModelError(
                        f"the draws rest on this summary of the fitted {across[0]}, which the model's data changes",
                        call.span,
                        "Compute it beforehand and give it as data, so that it stays the same. To predict, pass the "
                        "new data to predict() of the model that made the fit.",
                    )

    def _spans_cases(self, variable: Variable) -> bool:
        subscripts = variable.subscripts or (None,) * self._plates.ranks.get(variable.name, 0)
        whole = [k for k, own in enumerate(subscripts) if _is_whole(own)]
        return any(self._plates.of_axis(variable.name, k) in self._cases for k in whole)

    def check_cases(self, fit: Fit, needs: Callable[[Compiled], Collection[str]] | None) -> None:
        """An unknown with a cell for each case describes the fitted cases only."""
        other = {plate for plate in self._cases if self._has_other_cases(plate) and not self._is_labelled(plate, fit)}
        pieces = [piece for piece in self._compiled.joint.pieces if other & self._axes(piece.name)]
        needed = needs(self._compiled) if needs and pieces else None
        for piece in pieces:
            if needed is not None and piece.name not in needed:
                continue
            span, name = piece.statement.relation.span, piece.name
            if any(self._axes(a.name) <= self._axes(name) for a in self._observed if a.name in self._changed):
                problem = f"{name} has a cell for each case, and the fit's draws are for other cases than the model's"
                remedy = "To score new cases, fit with their responses as NA. To predict them, pass them to predict(). "
                raise ModelError(problem, span, f"{remedy}If they are the fitted cases, label the rows in both.")
            text = f"The rows of the model's data are taken to be the fitted rows, each with its draws of {name}."
            warnings.warn(f"{text} Label the rows in both, so that this can be checked.", ModelWarning, 4)
            return

    def _is_labelled(self, plate: Plate, fit: Fit) -> bool:
        """In both, so that `_check_coordinates` can tell whether the cases are the same."""
        firsts = [_coordinates(fit, *axis)[:1] for axis in plate.axes if axis in self._compiled.labels]
        return any(isinstance(label, str) for first in firsts for label in first)

    def _axes(self, name: str) -> set[Plate]:
        return {self._plates.of_axis(name, k) for k in range(len(self._compiled.joint.arrays[name].shape))}

    def _has_other_cases(self, plate: Plate) -> bool:
        """Data that only fills in or blanks out cells is of the same cases."""
        names, values = self._changed & {name for name, _ in plate.axes}, self._compiled.data.values
        return any(_differ(self._stored.get(name), values.get(name), False) for name in names)


def _is_whole(subscript: Expression | None) -> bool:
    return subscript is None or (isinstance(subscript, Call) and subscript.name == ":")


def _summaries(expression: Expression) -> Iterator[Call]:
    """Those in subscripts, such as `1:max(g)`, are sizes."""
    if isinstance(expression, Call) and expression.name in _SUMMARIES:
        yield expression
    for child in () if isinstance(expression, Variable) else walk.children(expression):
        yield from _summaries(child)
