"""Checks that a fit's draws mean to a model what they meant to the one that made them.

A fit records its labels and a digest of each of its data. One from a batch, or from an earlier version, is
compared by the data that it holds.
"""

from __future__ import annotations

import hashlib
import json
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from jaxgibbs.compiled.model import Compiled, canonical_bytes
from jaxgibbs.compiler.uses import ancestry
from jaxgibbs.errors import ModelError, warn
from jaxgibbs.io.data import Data
from jaxgibbs.io.labelled import is_text
from jaxgibbs.io.levels import Levels, listed
from jaxgibbs.language import walk
from jaxgibbs.language.parser import parse
from jaxgibbs.language.syntax import Loop, Program, Relation, Stochastic
from jaxgibbs.results.fit import Fit, group_names, model_name

Purpose = Literal["predict", "log_likelihood", "dic", "report"]

RECORD = "data_record"  # the attribute of a fit that holds `record`
_DATA_GROUPS = ("constant_data", "observed_data", "observed_data_whole")  # a later one overrides
_SAME_MODEL = "Use the model that made the fit. For other data, use its with_data(), which keeps the labels' codes."

_records: weakref.WeakKeyDictionary[Compiled, str] = weakref.WeakKeyDictionary()


def record(compiled: Compiled) -> str:
    """What a fit keeps of the data that it was made with, as JSON."""
    if compiled not in _records:
        data = compiled.data.only(walk.names(compiled.program))
        digests = _digests(data)
        origin = digests if data.origin is None or _is_first(data) else _digests(data.origin)
        _records[compiled] = json.dumps({"digests": digests, "origin": origin, "levels": data.levels})
    return _records[compiled]


def check_fit(compiled: Compiled, fit: Fit, purpose: Purpose) -> None:
    """Raises a ModelError if the draws would be misread. The fit may be of other data: see `as_it_was_fitted`."""
    if "posterior" not in group_names(fit) or "dataset" in fit["posterior"].sizes:
        return  # each call says for itself whether it takes these
    attrs = fit["posterior"].attrs
    if "model" not in attrs:  # draws from elsewhere
        _check_coordinates(compiled, fit)
        return
    theirs = attrs.get("dialect", None if RECORD in attrs else "jags")  # None where the readings agree
    if compiled.program.ambiguous and len({theirs, compiled.program.dialect} - {None}) > 1:
        problem, span = "the fit was made with another reading of this range", compiled.program.ambiguous[0].span
        raise ModelError(problem, span, f'Build the Model with dialect="{theirs}".')
    made = _provenance(compiled, fit)
    for name, levels in made.data.levels.items():
        _check_levels(name, made.levels.get(name), levels, name in made.changed)
    if made.changed:
        _check_other_data(made, purpose)
    else:
        _check_coordinates(compiled, fit)


def as_it_was_fitted(compiled: Compiled, fit: Fit) -> Compiled:
    """The model with the data that made the fit. Its draws mean what they do only in that model."""
    if "model" not in fit["posterior"].attrs or not (made := _provenance(compiled, fit)).changed:
        return compiled
    data = made.data.origin or made.data
    if made.digests is not None and _digests(data.only(made.names)) != made.digests:
        data = _stored_data(fit, made.levels).only(made.digests)
        if lost := [name for name, _ in made.digests.items() - _digests(data).items()]:
            problem = f"the fit was made with other data, and no longer holds its {', '.join(sorted(lost))}"
            raise ModelError(problem, None, "Keep its data groups whole, or use the model that made the fit.")
    data = compiled.data.only(compiled.data.values.keys() - made.names) | data.only(made.names)
    fitted = Compiled(compiled.program, data, compiled.library, seed=compiled.seed)
    _check_coordinates(fitted, fit)
    return fitted


@dataclass(frozen=True)
class _Provenance:
    names: set[str]  # those in the fit's program
    data: Data  # the model's, for those names
    changed: list[str]  # the data that differs between the fit and the model
    related: bool  # whether `with_data` may have led from one to the other
    levels: Mapping[str, Levels]  # the fit's
    digests: Mapping[str, str] | None = None  # the fit's, if it recorded them


def _provenance(compiled: Compiled, fit: Fit) -> _Provenance:
    attrs = fit["posterior"].attrs
    names = set(walk.names(_checked_program(compiled.program, attrs["model"])))
    data = compiled.data.only(names)
    if RECORD in attrs:
        return _recorded(names, data, json.loads(attrs[RECORD]))
    return _inferred(names, data, _stored_data(fit, {}).values)


def _digests(data: Data) -> dict[str, str]:
    def digest(x: np.ndarray) -> str:
        # NaN and zero each have several bit patterns.
        return hashlib.sha256(canonical_bytes(x + 0.0)).hexdigest()[:16]

    return {name: digest(x) for name, x in data.values.items()}


def _is_first(data: Data) -> bool:
    """Whether the data is what a Model was built with, and not what `with_data` made of that."""
    return data.origin is None or all(x is data.origin.values.get(name) for name, x in data.values.items())


def _recorded(names: set[str], data: Data, found: Mapping[str, Any]) -> _Provenance:
    own, theirs = _digests(data), found["digests"]
    changed = [name for name in own | theirs if own.get(name) != theirs.get(name)]
    levels = {name: tuple(labels) for name, labels in found["levels"].items()}
    return _Provenance(names, data, changed, not _is_first(data) or own == found["origin"], levels, theirs)


def _stored_data(fit: Fit, levels: Mapping[str, Levels]) -> Data:
    groups = [fit[group] for group in _DATA_GROUPS if group in group_names(fit)]
    held = {model_name(x): x for group in groups for x in group.data_vars.values()}
    indexes = {(name, k): x.get_index(axis) for name, x in held.items() for k, axis in enumerate(x.dims)}
    labelled = {axis: index for axis, index in indexes.items() if is_text(index)}
    return Data({name: np.asarray(x.values, float) for name, x in held.items()}, dict(levels), labelled)


def _inferred(names: set[str], data: Data, stored: Mapping[str, np.ndarray]) -> _Provenance:
    """For a fit with no record, which may have coded text or ordered labelled data in other ways than the model.

    It did not if it holds the very numbers that the model has, or had before `with_data`.
    """

    def differing(source: Data) -> list[str]:
        held = [name for name in source.values if name in stored or name in source.levels]
        return [name for name in held if _differ(stored.get(name), source.values[name])]

    first = data.origin or data
    if (changed := differing(data)) and differing(first):
        remedy = "Use the data that made it, or sample again. "
        remedy += "It is of a batch, or from an earlier version that may have coded or aligned labels otherwise."
        raise ModelError(f"the fit holds other data for {', '.join(changed)}", None, remedy)
    return _Provenance(names, data, changed, True, first.levels if changed else data.levels)


def _differ(old: np.ndarray | None, new: np.ndarray) -> bool:
    """A fit rounds its counts."""
    return old is None or old.size != new.size or not np.allclose(old.ravel(), new.ravel(), 0, 1e-8, equal_nan=True)


def _checked_program(program: Program, text: str) -> Program:
    """The fit's program. The model may differ from it in layout, and in what no density of the fit depends on."""
    if text == program.source.text:
        return program
    theirs = parse(text, "the fit's model", program.dialect, program.user)
    own = {_spelling(relation, loops) for relation, loops in walk.relations(program.data + program.model)}
    upstream = _upstream(theirs)
    for relation, loops in walk.relations(theirs.data + theirs.model):
        if relation.target.name in upstream and _spelling(relation, loops) not in own:
            raise ModelError("the fit was made with another model, which has this relation", relation.span, _SAME_MODEL)
    return theirs


def _spelling(relation: Relation, loops: tuple[Loop, ...]) -> str:
    texts = [*(f"{loop.counter} in {loop.values.span.text};" for loop in loops), relation.span.text]
    return "".join(word for text in texts for line in text.split("\n") for word in line.partition("#")[0].split())


def _random(program: Program) -> set[str]:
    return {r.target.name for r, _ in walk.relations(program.model) if isinstance(r, Stochastic)}


def _upstream(program: Program) -> set[str]:
    """The variables that have a density, and all that those depend on."""
    return ancestry(program)(_random(program))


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
    updated = {latent.name for latent in compiled.joint.latents}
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
        warn(f"T{problem[1:]}: {text}.")
