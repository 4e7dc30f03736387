"""Monitors of parts of a variable, such as `b[1:3]`, `A[2,]` or `u[George]`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxgibbs.compiler.layout import Array
from jaxgibbs.compiler.outputs import Output
from jaxgibbs.errors import ModelError, closest
from jaxgibbs.graph import algebra as g

Positions = tuple[np.ndarray, ...]  # along each axis, from 0 and increasing
Labels = Mapping[tuple[str, int], Sequence[str]]

_PART = re.compile(r"([^\[\]]+)\[(.*)\]\s*")
_RANGE = re.compile(r"(\d{1,9})(?:\s*:\s*(\d{1,9}))?")


def variable_of(monitor: str) -> str:
    return part[1].strip() if (part := _PART.fullmatch(monitor)) else monitor


def partial_variables(monitors: Iterable[str], arrays: Mapping[str, Array], labels: Labels) -> dict[str, Positions]:
    """Those that are not wanted whole. Several parts of one are joined into the smallest grid that holds them all."""
    found: dict[str, Positions] = {}
    for monitor in monitors:
        if (array := arrays.get(variable_of(monitor))) is not None:
            own = _positions(monitor, array, labels)
            found[array.name] = tuple(map(np.union1d, own, found.get(array.name, own)))
    return {name: own for name, own in found.items() if tuple(map(len, own)) != arrays[name].extents}


def _subscripts(text: str, array: Array, labels: Labels) -> list[str]:
    """Split at the commas, except at those within a label, as in `u[Smith, J.]`."""
    parts, found = text.split(","), list[str]()
    while parts:
        own, spare = labels.get((array.name, len(found)), ()), len(found) + len(parts) - len(array.extents)
        count = next((n for n in range(spare + 1, 1, -1) if ",".join(parts[:n]).strip() in own), 1)
        found.append(",".join(parts[:count]))
        del parts[:count]
    return found


def _positions(monitor: str, array: Array, labels: Labels) -> Positions:
    part = _PART.fullmatch(monitor)
    subscripts = _subscripts(part[2], array, labels) if part and part[2].strip() else [""] * len(array.extents)
    if len(subscripts) != len(array.extents):
        problem = f"cannot monitor {monitor}, as {array.name} takes {len(array.extents)} subscript"
        raise ModelError(problem + "s" * (len(array.extents) > 1), None, "A blank one takes the whole axis.")
    found = []
    for axis, (text, extent) in enumerate(zip(map(str.strip, subscripts), array.extents, strict=True)):
        own, span = list(labels.get((array.name, axis), ())), _RANGE.fullmatch(text)
        first, last = (int(span[1]), int(span[2] or span[1])) if span else (0, 0) if text else (1, extent)
        if text in own:  # as results name it
            first = last = own.index(text) + 1
        if not 1 <= first <= last <= extent:
            near = closest(text, own)
            remedy = f"Did you mean {near}?" if near else f"Give a number or a range within 1:{extent}."
            raise ModelError(f"cannot monitor {monitor}, as {array.name} has no cells at {text}", None, remedy)
        found.append(np.arange(first - 1, last))
    return tuple(found)


def parts_within(name: str, positions: Positions, extents: Sequence[int]) -> list[str]:
    """Monitors for as much of a grid as a smaller array has, which may be nothing."""
    inside = [at[at < extent] + 1 for at, extent in zip(positions, extents, strict=True)]
    if not all(map(len, inside)):
        return []
    corner, monitors = [f"{at[0]}:{at[0]}" for at in inside], []
    for axis, at in enumerate(inside):
        for run in np.split(at, np.flatnonzero(np.diff(at) > 1) + 1):
            monitors.append(f"{name}[{','.join([*corner[:axis], f'{run[0]}:{run[-1]}', *corner[axis + 1 :]])}]")
    return monitors


def part_of(output: Output, positions: Positions) -> Output:
    cells = np.ravel_multi_index(np.ix_(*positions), output.shape).ravel()
    return Output(g.take(output.node, cells), tuple(map(len, positions)), g.take(output.defined, cells))


def coordinates(partial: Mapping[str, Positions], labels: Labels) -> dict[tuple[str, int], list[str] | list[int]]:
    """The labels, or else the subscripts, of the cells that are kept."""
    found: dict[tuple[str, int], list[str] | list[int]] = {}
    for name, positions in partial.items():
        for axis, at in enumerate(positions):
            own = labels.get((name, axis))
            found[name, axis] = [own[k] for k in at] if own else (at + 1).tolist()
    return found
