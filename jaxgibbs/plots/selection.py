"""The nodes of a fit that a picture shows, when there may be far too many."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxgibbs.errors import ModelError, closest
from jaxgibbs.results.fit import Draws, Fit, draws_of
from jaxgibbs.results.observed import observed_cells

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Selection:
    """Draws with the axes (chain, draw) by node, and sentences on what is left out."""

    nodes: dict[str, np.ndarray]
    notes: list[str]


def single(fit: Fit, variables: Names = None) -> list[Draws]:
    """The variables of a fit to one data set."""
    found = list(draws_of(fit, variables))
    if any(draws.datasets is not None for draws in found):
        raise ModelError("a picture shows one data set, not a batch", remedy="Pass fit.sel(dataset=1).")
    if any(0 in draws.values.shape[:2] for draws in found):
        raise ModelError("the fit has no draws")
    return found


def select(fit: Fit, variables: Names, most: int, *, constants: bool = False, broken: bool = False) -> Selection:
    """At most `most` nodes. A name is a variable or one node, such as `beta[2]`. Holes are never selected.

    Nor are observed cells, unless they are named. Small variables come before large ones when not all fit, since they
    tend to be the parameters of interest.
    """
    if not isinstance(most, int | np.integer) or most < 1:
        raise ModelError(f"most must be a whole number of at least 1, not {most!r}")
    names = [variables] if isinstance(variables, str) else variables
    asked = [(draws, None) for draws in single(fit)] if names is None else [_find(fit, str(name)) for name in names]
    usable, notes, infinite = [], [], []
    for draws, cell in asked:
        cells = np.arange(draws.values.shape[3]) if cell is None else np.array([cell])
        values = draws.values[:, :, 0] if cell is None else draws.values[:, :, 0, cells]
        low, high = values.min(axis=(0, 1)), values.max(axis=(0, 1))
        finite = np.isfinite(low) & np.isfinite(high)
        odd = ~finite & ~np.isnan(np.fmax.reduce(values, axis=(0, 1)))
        infinite += [] if broken else [draws.node(c) for c in cells[odd][:4]]
        steady = cell is not None or (constants and ~observed_cells(fit, draws)[0])
        usable.append(cells[(finite & ((low < high) | steady)) | (odd & broken)])
    room = most
    shown = list(usable)
    for k in sorted(range(len(usable)), key=lambda k: len(usable[k])):
        shown[k] = usable[k][:room]
        room -= len(shown[k])
    nodes = {d.node(c): d.values[:, :, 0, c] for (d, _), cells in zip(asked, shown, strict=True) for c in cells}
    if (total := sum(map(len, usable))) > most:
        notes.append(f"Showing {len(nodes)} of {total:,} nodes.")
    if infinite:
        rest = " and others" * (len(infinite) > 3)
        notes.append(f"Left out for infinite or undefined draws: {', '.join(infinite[:3])}{rest}.")
    return Selection(nodes, notes)


def _find(fit: Fit, name: str) -> tuple[Draws, int | None]:
    variable, bracket, _ = name.partition("[")
    (draws,) = single(fit, variable.strip())
    if not bracket:
        return draws, None
    cells = range(draws.values.shape[3])
    # A label may hold a comma and a space itself, so the exact spelling is tried first.
    for spelling in (name, name.replace(", ", ",")):
        if (cell := next((c for c in cells if draws.node(c) == spelling), None)) is not None:
            return draws, cell
    near = closest(name, map(draws.node, cells[:1000]))
    raise ModelError(f"the fit has no node {name}", remedy=near and f"Did you mean {near}?")
