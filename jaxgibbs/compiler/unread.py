"""Finds observations that a model never reads, as when a loop bound is below the number of rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxgibbs.compiler import layout
from jaxgibbs.compiler.layout import Array
from jaxgibbs.compiler.relations import Relations
from jaxgibbs.compiler.scope import Scope
from jaxgibbs.errors import ModelError
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Call, Deterministic, Expression, Loop, Program, Relation, Stochastic, Variable

_RUNS = 5  # of consecutive rows, that a warning lists
_POSITION = "[position]"  # a counter that no model can name


@dataclass(frozen=True)
class _Mention:
    """A variable as it is written in a relation, and the loops around that."""

    variable: Variable
    relation: Relation
    loops: tuple[Loop, ...]


def modelled_cells(array: Array) -> np.ndarray:
    """Which cells stand before a `~`."""
    found = np.zeros(array.size, bool)
    for statement in array.statements:
        found[statement.cells] = isinstance(statement.relation, Stochastic)
    return found


def unread_rows(program: Program, relations: Relations) -> list[str]:
    """A warning for each observed variable that has rows of data which nothing reads.

    Models skip cells on purpose, such as those up to an animal's first capture. So a row counts only if no loop comes
    to it, and an axis of occasions only at its far end.
    """
    return list(_unread_by_variable(program, relations).values())


def unread_in_batch(program: Program, model: Relations, groups: Sequence[tuple[np.ndarray, Relations]]) -> list[str]:
    """The same for the groups of a batch, each with its data sets' positions: one warning for each variable.

    What holds for the `model`'s own data too has been said when that was built.
    """
    said = _unread_by_variable(program, model)
    found: dict[str, list[str]] = {}
    for numbers, relations in groups:
        for name, text in _unread_by_variable(program, relations).items():
            if text != said.get(name):
                found.setdefault(name, []).append(
                    text if len(groups) == 1 else f"In the group of data set {numbers[0] + 1}, {text}"
                )
    return [texts[0] + " Other data sets have unread rows too." * (len(texts) > 1) for texts in found.values()]


def _unread_by_variable(program: Program, relations: Relations) -> dict[str, str]:
    made = {relation.target.name for relation, _ in walk.relations(program.data)}
    texts = {}
    for name, read in relations.cells_read.items():
        array = relations.arrays[name]
        used = (modelled_cells(array) | read).reshape(array.extents)
        if name in made or not (array.ever_given & ~used.ravel()).any():
            continue
        mentions = list(_mentions(program, name))
        for axis in range(used.ndim):
            if (rows := _unread_along(axis, array, used, mentions, relations)).size:
                texts[name] = _warning(array, axis, rows, mentions[0])
                break
    return texts


def _mentions(program: Program, name: str) -> Iterator[_Mention]:
    """Where the variable stands before a `~`, and then where the data block reads its values."""
    for relation, loops in walk.relations(program.model):
        if isinstance(relation, Stochastic) and relation.target.name == name:
            yield _Mention(relation.target, relation, loops)
    for relation, loops in walk.relations(program.data):
        pending: list[Expression] = [relation.value if isinstance(relation, Deterministic) else relation.distribution]
        while pending:
            node = pending.pop()
            if isinstance(node, Variable) and node.name == name:
                yield _Mention(node, relation, loops)
            if not (isinstance(node, Call) and node.name in ("length", "dim")):
                pending += walk.children(node)


def _unread_along(
    axis: int, array: Array, used: np.ndarray, mentions: list[_Mention], relations: Relations
) -> np.ndarray:
    """The positions along an axis, from 0, that hold data and that the model does not come to."""
    given, reached = _any_along(array.ever_given.reshape(used.shape), axis), _any_along(used, axis)
    if not (given & ~reached).any():
        return np.zeros(0, int)
    ragged, of_cases = False, axis == 0
    for mention in mentions:
        subscripts = mention.variable.subscripts or ()
        if len(subscripts) != used.ndim or (subscript := subscripts[axis]) is None:
            return np.zeros(0, int)
        loops = _loops_of(subscript, mention.loops)
        ragged |= _is_ragged(subscript, loops)
        # In `y[t, i]` with the loop over t inside that over i, the rows are occasions.
        of_cases &= not any(0 < len(_loops_of(other, mention.loops)) < len(loops) for other in subscripts if other)
        if _is_triangular(mention.loops):  # of pairs, where one end of each axis appears only on the other
            for other in np.flatnonzero(np.equal(used.shape, reached.size)).tolist():
                reached |= _any_along(used, other)
        try:
            reached |= np.isin(np.arange(1, reached.size + 1), _positions(subscript, loops, mention, relations))
        except ModelError:  # it has no value where an inner loop is empty, so the model picks its rows itself
            return np.zeros(0, int)
    unread = np.flatnonzero(given & ~reached)
    beyond = unread[unread > np.flatnonzero(reached).max(initial=-1)]
    if of_cases:
        return beyond if ragged else unread
    return beyond[:0] if ragged else beyond


def _any_along(cells: np.ndarray, axis: int) -> np.ndarray:
    return np.asarray(cells.any(axis=tuple(k for k in range(cells.ndim) if k != axis)))


def _is_ragged(subscript: Expression, loops: tuple[Loop, ...]) -> bool:
    """Whether each case has its own first or last position, as in `for (t in first[i]:T)` or `y[i, first[i]:T]`."""
    ranges = [loop.values for loop in loops if loop.counter in _names(subscript)]
    if isinstance(subscript, Call) and subscript.name == ":":
        ranges.append(subscript)
    return any(_loops_of(values, loops) for values in ranges)


def _is_triangular(loops: tuple[Loop, ...]) -> bool:
    """Whether a bound is computed from a counter itself, as in `(i + 1):N`, and not from data that it selects."""
    counters, pending = {loop.counter for loop in loops}, [loop.values for loop in loops]
    while pending:
        if not isinstance(node := pending.pop(), Variable):
            pending += walk.children(node)
        elif node.name in counters:
            return True
    return False


def _names(expression: Expression) -> set[str]:
    return {variable.name for variable in walk.variables(expression)}


def _loops_of(expression: Expression, loops: tuple[Loop, ...]) -> tuple[Loop, ...]:
    """The loops, from the outermost to the last whose counter the expression uses."""
    names = _names(expression)
    return loops[: max((k + 1 for k, loop in enumerate(loops) if loop.counter in names), default=0)]


def _positions(subscript: Expression, loops: tuple[Loop, ...], mention: _Mention, relations: Relations) -> np.ndarray:
    """Every value of a subscript over these loops, whether or not the loops inside them run."""
    nest = Loop(_POSITION, subscript, (mention.relation,), subscript.span)
    for loop in reversed(loops):
        nest = replace(loop, body=(nest,))
    found = [scope.counters[_POSITION] for _, scope in layout.scoped([nest], relations, Scope())]
    return np.concatenate([np.zeros(0, int), *found])


def _warning(array: Array, axis: int, rows: np.ndarray, mention: _Mention) -> str:
    runs = np.split(rows + 1, np.flatnonzero(np.diff(rows) > 1) + 1)
    spans = [f"{run[0]}:{run[-1]}" if run.size > 1 else f"{run[0]}" for run in runs[:_RUNS]]
    before, after = "," * axis, "," * (len(array.extents) - axis - 1)
    listed = ", ".join(f"{array.name}[{before}{span}{after}]" for span in spans) + ", ..." * (len(runs) > _RUNS)
    kind = "rows" if axis == 0 else "columns" if axis == 1 else f"positions of subscript {axis + 1}"
    return (
        f"{mention.variable.span.place}: the model never reads {listed}, so the data in {rows.size:,} of the "
        f"{array.extents[axis]:,} {kind} of {array.name} is ignored. Check the loop bounds. "
        "To leave observations out on purpose, make them NA or remove them."
    )
