"""Chooses between JAGS's and WinBUGS's reading of a program when the user names no dialect."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from jaxgibbs.compiler.calls import FRACTIONAL
from jaxgibbs.compiler.relations import Relations
from jaxgibbs.compiler.transformed import ComputedObservation, with_data_block
from jaxgibbs.compiler.unread import modelled_cells
from jaxgibbs.errors import ModelError
from jaxgibbs.language import walk
from jaxgibbs.language.parser import parse
from jaxgibbs.language.ranges import SAY_WHICH, both_readings
from jaxgibbs.language.syntax import Dialect, Program, Stochastic


class _Built(Protocol):
    relations: Relations


_B = TypeVar("_B", bound=_Built)


@dataclass(frozen=True)
class _Trial(Generic[_B]):
    """A reading that builds. Its warnings are held back, as they concern the user only if it is chosen."""

    built: _B
    held: list[warnings.WarningMessage]

    def chosen(self) -> _B:
        for warning in self.held:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        return self.built


def choose_reading(program: Program, build: Callable[[Program], _B]) -> tuple[_B, list[str]]:
    """What `build` makes of the program in the right dialect, and the warnings that the choice calls for.

    The program that was built has that dialect. It has none if the readings agree on this data, so that nothing is
    settled before there is a reason.
    """
    if program.dialect == "winbugs":
        return _transforming_data(build, program), []
    if program.dialect:
        return build(program), []
    try:
        built, doubts = _by_ranges(program, build)
    except ComputedObservation as clash:
        assert isinstance(clash.observed, Stochastic)
        if not any(walk.variables(clash.observed.distribution)):  # such an observation says nothing, so it is a slip
            raise
        doubt = f"{clash.observed.span.place}: {clash.label} has both <- and ~, which JAGS refuses. The model is read "
        doubt += 'as in WinBUGS, where the computed value is observed. If you mean that, give dialect="winbugs".'
        return _transforming_data(build, _read_as(program, "winbugs")), [doubt]
    bounds = (own.bounds for own, _ in walk.relations(program.model) if isinstance(own, Stochastic))
    has_intervals = any(own and own.kind == "I" for own in bounds)
    if program.ambiguous:
        doubts += _fractional_counts(built.relations)
    return built, doubts + (_truncating_intervals(built.relations) if has_intervals else [])


def _read_as(program: Program, dialect: Dialect) -> Program:
    return parse(program.source.text, program.source.name, dialect, program.user)


def _transforming_data(build: Callable[[Program], _B], program: Program) -> _B:
    while True:
        try:
            return build(program)
        except ComputedObservation as clash:
            program = with_data_block(program, clash)


def _fractional_counts(relations: Relations) -> list[str]:
    """They may be a slip, if only the ranges spoke for WinBUGS."""
    return [
        f"{statement.relation.span.place}: {statement.label(0)} is not a whole number, which only WinBUGS allows. "
        'If you mean that, give dialect="winbugs".'
        for statement, laws in relations.laws.items()
        if laws[0][1].distribution in FRACTIONAL.values()
    ]


def _truncating_intervals(relations: Relations) -> list[str]:
    """A warning for each I(,) that was read as truncation at unknown bounds, where the dialects differ."""
    spans = {
        relation.bounds.span: None
        for statement, laws in relations.laws.items()
        if isinstance(relation := statement.relation, Stochastic) and relation.bounds and relation.bounds.kind == "I"
        if any(law.truncated and any(node.leaves for x in law.values for node in x.nodes) for _, law in laws)
    }
    return [
        f"{span.place}: JAGS divides the density by the mass within {span.text}, and WinBUGS does not. JAGS's reading "
        "is taken. Write T(,) for that, or C(,) for WinBUGS's, or give the dialect."
        for span in spans
    ]


def _by_ranges(program: Program, build: Callable[[Program], _B]) -> tuple[_B, list[str]]:
    if not program.ambiguous:
        return build(program), []
    difference = _attempt(build, program)  # an `AmbiguousRange` compiles only if its readings agree
    if isinstance(difference, _Trial):
        return difference.chosen(), []
    jags, winbugs = _attempt(build, _read_as(program, "jags")), _attempt(build, _read_as(program, "winbugs"))
    if isinstance(jags, ModelError):
        if isinstance(winbugs, ModelError):
            raise _neither(program, jags, winbugs)
        return winbugs.chosen(), []
    if isinstance(winbugs, ModelError):
        return jags.chosen(), []
    if gained := _left_out(jags.built.relations, winbugs.built.relations):
        trial, reason = winbugs, f"WinBUGS's reading is taken, as JAGS's leaves out observations such as {gained}."
    else:
        trial, reason = jags, "JAGS's reading is taken."
    assert difference.span is not None
    if others := sorted({both.span.line for both in program.ambiguous} - {difference.span.line}):
        listed = ", ".join(map(str, others[:10])) + ", ..." * (len(others) > 10)
        reason += f" It also applies on line{'s' * (len(others) > 1)} {listed}."
    return trial.chosen(), [f"{difference.span.place}: {difference.problem}. {reason} {SAY_WHICH}"]


def _attempt(build: Callable[[Program], _B], program: Program) -> _Trial[_B] | ModelError:
    with warnings.catch_warnings(record=True) as held:
        warnings.simplefilter("always")
        try:
            return _Trial(build(program), held)
        except ModelError as fault:
            return fault


def _neither(program: Program, jags: ModelError, winbugs: ModelError) -> ModelError:
    """Both faults, since the one in the reading that the user did not mean would mislead alone."""
    if isinstance(winbugs, ComputedObservation) or str(jags) == str(winbugs):
        return winbugs
    example = program.ambiguous[0]
    tight, loose = both_readings(example)
    note = f"That is with JAGS's reading of ranges, such as {tight} on line {example.span.line}. "
    note += f"WinBUGS's reading, {loose}, fails too:\n{winbugs}"
    kind = ModelError if isinstance(jags, ComputedObservation) else type(jags)
    return kind(jags.problem, jags.span, f"{jags.remedy}\n{note}" if jags.remedy else note)


def _left_out(narrow: Relations, wide: Relations) -> str | None:
    """An observed cell that one reading models, or else reads, and the other does not."""
    for reads_count in (False, True):
        for name in wide.cells_read:
            array, (used, shared) = wide.arrays[name], (_used(own, name, reads_count) for own in (wide, narrow))
            if shared.ndim == used.ndim:  # an array from the data block may differ in its extents
                common = tuple(slice(min(extents)) for extents in zip(used.shape, shared.shape, strict=True))
                used[common] &= ~shared[common]
            if used.any():
                return array.label(int(used.argmax()))
    return None


def _used(relations: Relations, name: str, reads_count: bool) -> np.ndarray:
    if name not in relations.cells_read:
        return np.zeros(0, bool)
    array = relations.arrays[name]
    used = modelled_cells(array) | (relations.cells_read[name] & reads_count)
    return (used & array.ever_given).reshape(array.extents)
