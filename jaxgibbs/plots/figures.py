"""Pictures of fits. Each function returns a matplotlib figure: display it, or call its `save(path)`.

`variables` names variables or single nodes, such as `["sigma", "beta[2]"]`. Beyond `most` nodes, a caption says how
many are shown. `fits` is one fit, or a mapping from names to fits that are drawn together.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs.errors import ModelError
from jaxgibbs.plots import panels
from jaxgibbs.plots.panels import COLOURS, TEXT, Picture, short
from jaxgibbs.plots.selection import Names, Selection, select, single
from jaxgibbs.results.fit import Draws, Fit, draws_of

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

__all__ = ["boxes", "correlations", "density", "forest", "means", "pair", "trace"]

Fits = Fit | Mapping[str, Fit]

_POINTS = 2000  # of one trace or one scatter
_QUANTILES = (0.025, 0.25, 0.5, 0.75, 0.975)
_MOST_TICKS = 30
_SLANT: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}


def trace(fit: Fit, variables: Names = None, *, most: int = 12) -> Picture:
    """A row for each node: the chains' densities, and their draws in order."""
    chosen = _varying(fit, variables, most)
    chains, length = next(iter(chosen.nodes.values())).shape
    nodes, notes = [values[: len(COLOURS)] for values in chosen.nodes.values()], list(chosen.notes)
    if chains > len(COLOURS):
        notes.append(f"Showing {len(COLOURS)} of {chains:,} chains.")
    if (step := math.ceil(length / _POINTS)) > 1:
        notes.append(f"The traces show one draw in {step}.")
    figure, axes = panels.grid(len(nodes), 2, 9, 1.15 * len(nodes) + 0.8, width_ratios=(1, 2.5))
    for chain, colour in enumerate(COLOURS[:chains]):
        panels.densities(list(axes[:, 0]), [values[chain] for values in nodes], colour)
    panels.traces(list(axes[:, 1]), [values[:, ::step] for values in nodes], np.arange(1, length + 1, step))
    for (left, right), name in zip(axes, chosen.nodes, strict=True):
        left.set_title(short(name), loc="left", fontsize=10, **TEXT)
        right.margins(x=0)
    axes[-1, 1].set_xlabel("draw", fontsize=9)
    panels.legend(figure, [f"chain {chain + 1}" for chain in range(len(nodes[0]))])
    panels.caption(figure, notes)
    return figure


def density(fits: Fits, variables: Names = None, *, most: int = 16) -> Picture:
    """A panel for each node, with a curve for each fit."""
    names, drawn, notes = _together(fits, variables, most)
    figure, axes = panels.wrapped(len(names), 2.6, 2)
    for colour, nodes in zip(COLOURS, drawn.values(), strict=False):
        own = [(ax, nodes[name]) for ax, name in zip(axes, names, strict=True) if name in nodes]
        panels.densities([ax for ax, _ in own], [values for _, values in own], colour)
    for ax, name in zip(axes, names, strict=True):
        ax.set_title(short(name), fontsize=10, **TEXT)
    return _finished(figure, list(drawn), notes)


def forest(fits: Fits, variables: Names = None, *, most: int = 50) -> Picture:
    """A row for each node, on one scale: the median, and the central 50% and 95% intervals."""
    names, drawn, notes = _together(fits, variables, most)
    figure, axes = panels.grid(1, 1, 7, len(names) * (0.12 + 0.09 * len(drawn)) + 1.2)
    ax = axes[0, 0]
    for k, nodes in enumerate(drawn.values()):
        rows = [row + 0.75 * ((k + 0.5) / len(drawn) - 0.5) for row, name in enumerate(names) if name in nodes]
        if rows:
            ends = np.array([np.quantile(nodes[name], _QUANTILES) for name in names if name in nodes]).T
            ax.hlines(rows, ends[0], ends[4], color=COLOURS[k], linewidth=1)
            ax.hlines(rows, ends[1], ends[3], color=COLOURS[k], linewidth=3)
            ax.plot(ends[2], rows, "o", color=COLOURS[k], markerfacecolor="white", markersize=4)
    if ax.dataLim.x0 < 0 < ax.dataLim.x1:
        ax.axvline(0, color="#bbbbbb", linewidth=0.8, zorder=0)
    ax.set_yticks(range(len(names)), [short(name) for name in names], **TEXT)
    ax.set_ylim(len(names) - 0.4, -0.6)
    return _finished(figure, list(drawn), ["Medians with 50% and 95% intervals.", *notes])


def pair(fit: Fit, variables: Names = None, *, most: int = 6) -> Picture:
    """Each pair of nodes: their draws below the diagonal, and their correlation above it."""
    chosen = _varying(fit, variables, most)
    names, count = list(chosen.nodes), len(chosen.nodes)
    correlation = _correlations(chosen).to_numpy()
    nodes = [values.ravel() for values in chosen.nodes.values()]
    step = math.ceil(nodes[0].size / _POINTS)
    figure, axes = panels.grid(count, count, 1.4 * count + 1.2, 1.4 * count + 1, sharex="col")
    panels.densities(list(axes.diagonal()), nodes, COLOURS[0])
    for (row, column), ax in np.ndenumerate(axes):
        if row > column:
            ax.plot(nodes[column][::step], nodes[row][::step], ".", color=COLOURS[0], markersize=2, alpha=0.25)
            ax.tick_params(labelleft=column == 0)
        elif row < column:
            r = correlation[row, column]
            look = {"fontsize": 9 + 9 * abs(np.nan_to_num(r)), "color": COLOURS[3 if r < 0 else 0]}
            text = f"{round(r, 2) + 0:.2f}" if np.isfinite(r) else ""
            ax.text(0.5, 0.5, text, ha="center", va="center", transform=ax.transAxes, **look)
            ax.set_axis_off()
    for k, name in enumerate(names):
        axes[-1, k].set_xlabel(short(name), fontsize=9, **TEXT)
        axes[k, 0].set_ylabel(short(name), fontsize=9, **TEXT)
    figure.align_labels()
    panels.caption(figure, ["The numbers are posterior correlations.", *chosen.notes])
    return figure


def correlations(fit: Fit, variables: Names = None) -> pd.DataFrame:
    """The posterior correlations of the nodes that vary, as a table."""
    most = 2000
    chosen = _varying(fit, variables, most + 1)
    if len(chosen.nodes) > most:
        raise ModelError(f"the fit has more than {most:,} nodes to correlate", remedy="Name fewer variables.")
    return _correlations(chosen)


def boxes(
    fit: Fit, variable: str, *, labels: Sequence[Sequence[str] | None] = (), along: int = 1, most: int = 12
) -> Picture:
    """An array with a box for each value of subscript number `along`, and a panel for each value of the others.

    `labels` has a list of names, or None, for each subscript. Boxes span 50% of the posterior and whiskers 95%.
    """
    draws = _array(fit, variable)
    if along not in range(1, len(draws.shape) + 1):
        raise ModelError(f"along must be from 1 to {len(draws.shape)}, the subscripts of {variable}, not {along!r}")
    others = _axis_labels(draws, labels)
    ticks = others.pop(along - 1)
    cells = np.moveaxis(np.arange(math.prod(draws.shape)).reshape(draws.shape), along - 1, -1).reshape(-1, len(ticks))
    values = draws.values[:, :, 0]
    low, high = values.min(axis=(0, 1)), values.max(axis=(0, 1))
    finite = np.isfinite(low) & np.isfinite(high)
    # A reference level, which is 0 throughout, needs no panel.
    rows = np.flatnonzero((finite & (low < high))[cells].any(axis=1))
    if not len(rows) or most < 1:
        raise ModelError(f"there is nothing to draw: no node of {variable} varies")
    notes = ["Boxes span 50% of the posterior and whiskers 95%."]
    shown = cells[rows[:most], : 2 * _MOST_TICKS]
    if shown.size < cells[rows].size:
        notes.append(f"Showing {shown.size:,} of {cells[rows].size:,} nodes.")
    ticks = ticks[: shown.shape[1]]
    figure, axes = panels.wrapped(len(shown), min(max(2.4, 0.2 * len(ticks)), 9), 2.9, sharey=True)
    for ax, row, own in zip(axes, rows, shown, strict=False):
        places = np.flatnonzero(finite[own])
        ends = np.quantile(values[:, :, own[places]], _QUANTILES, axis=(0, 1)).T
        ax.bxp(
            [dict(zip(("whislo", "q1", "med", "q3", "whishi"), box, strict=True)) for box in ends],
            places.tolist(),
            widths=0.55,
            showfliers=False,
            patch_artist=True,
            boxprops={"facecolor": "#cfe3f3", "edgecolor": COLOURS[0]},
            medianprops={"color": COLOURS[0], "linewidth": 1.6},
        )
        if low[finite].min() < 0 < high[finite].max():
            ax.axhline(0, color="#bbbbbb", linewidth=0.8, zorder=0)
        _label_ticks(ax, ticks)
        index = np.unravel_index(row, [len(axis) for axis in others]) if others else ()
        subscripts = [axis[i] for axis, i in zip(others, index, strict=True)]
        subscripts.insert(along - 1, "")
        ax.set_title(short(f"{variable}[{','.join(subscripts)}]" if others else variable), fontsize=10, **TEXT)
    panels.caption(figure, notes)
    return figure


def means(fits: Fits, variable: str) -> Picture:
    """The posterior mean of a vector against its subscript. For an indicator, that is a probability."""
    vectors = {name: _array(fit, variable) for name, fit in _named(fits).items()}
    if any(len(draws.shape) > 1 for draws in vectors.values()):
        raise ModelError(f"{variable} is not a vector", remedy="Draw an array with boxes().")
    ticks = list(dict.fromkeys(label for draws in vectors.values() for label in _axis_labels(draws, ())[0]))
    place = {label: number for number, label in enumerate(ticks)}
    figure, axes = panels.grid(1, 1, 9, 3.6)
    ax = axes[0, 0]
    for k, draws in enumerate(vectors.values()):
        x = np.array([place[label] for label in _axis_labels(draws, ())[0]]) + 0.7 * ((k + 0.5) / len(vectors) - 0.5)
        with np.errstate(invalid="ignore"):
            y = draws.values[:, :, 0].mean(axis=(0, 1))
        ax.plot(x, y, "o", color=COLOURS[k], markersize=3.5 if len(ticks) < 200 else 1)
        if len(ticks) < 200:
            ax.vlines(x, 0, y, color=COLOURS[k], linewidth=1.2)
    _label_ticks(ax, ticks)
    ax.set_ylabel(f"posterior mean of {short(variable)}", fontsize=9, **TEXT)
    return _finished(figure, list(vectors), [])


def _varying(fit: Fit, variables: Names, most: int) -> Selection:
    chosen = select(fit, variables, most)
    if not chosen.nodes:
        raise ModelError("there is nothing to draw: no node varies", remedy=" ".join(chosen.notes) or None)
    return chosen


def _named(fits: Fits) -> dict[str, Fit]:
    """A fit is a mapping too, of its groups."""
    if not isinstance(fits, Mapping) or hasattr(fits, "attrs"):
        return {"": fits}
    if not 0 < len(fits) <= len(COLOURS):
        raise ModelError(f"a figure shows from 1 to {len(COLOURS)} fits, not {len(fits)}")
    return {str(name): fit for name, fit in fits.items()}


def _together(fits: Fits, variables: Names, most: int) -> tuple[list[str], dict[str, dict[str, np.ndarray]], list[str]]:
    """The nodes to show, each fit's draws of those that it has, and the notes."""
    named = _named(fits)
    asked = [variables] if isinstance(variables, str) else variables
    held = {title: {draws.name for draws in draws_of(fit)} for title, fit in named.items()}
    anywhere = set().union(*held.values())
    chosen = {}
    for title, fit in named.items():
        # A name that no fit has stays in, to be refused with advice.
        own = asked and [name for name in asked if name.partition("[")[0] not in anywhere - held[title]]
        chosen[title] = select(fit, own, most)
    names = list(dict.fromkeys(name for selection in chosen.values() for name in selection.nodes))
    notes = [note for selection in chosen.values() for note in selection.notes]
    if not names:
        raise ModelError("there is nothing to draw: no node varies", remedy=" ".join(notes) or None)
    if len(names) > most:
        notes = [f"Showing the first {most} nodes."]
    return names[:most], {title: selection.nodes for title, selection in chosen.items()}, notes


def _finished(figure: Picture, titles: list[str], notes: Sequence[str]) -> Picture:
    if titles != [""]:
        panels.legend(figure, titles)
    panels.caption(figure, notes)
    return figure


def _correlations(chosen: Selection) -> pd.DataFrame:
    import pandas as pd

    with np.errstate(all="ignore"):
        # Rescaled, since the squares of very small or very large draws leave the range of floats.
        rows = [values.ravel().astype(np.float64) / np.abs(values).max() for values in chosen.nodes.values()]
        matrix = np.atleast_2d(np.corrcoef(rows))
    return pd.DataFrame(matrix, index=list(chosen.nodes), columns=list(chosen.nodes))


def _array(fit: Fit, variable: str) -> Draws:
    (draws,) = single(fit, str(variable))
    if not draws.shape:
        raise ModelError(f"{variable} has no subscripts", remedy="Draw a scalar with density() or forest().")
    return draws


def _axis_labels(draws: Draws, labels: Sequence[Sequence[str] | None]) -> list[list[str]]:
    given = list(labels) or [None] * len(draws.shape)
    if len(given) != len(draws.shape) or any(
        own is not None and (isinstance(own, str) or len(own) != size)
        for own, size in zip(given, draws.shape, strict=True)
    ):
        sizes = ", ".join(map(str, draws.shape))
        raise ModelError(f"labels must hold a list of names, or None, for each subscript of {draws.name}[{sizes}]")
    return [list(map(str, axis if own is None else own)) for own, axis in zip(given, draws.coordinates, strict=True)]


def _label_ticks(ax: Axes, labels: Sequence[str]) -> None:
    places = range(0, len(labels), math.ceil(len(labels) / _MOST_TICKS))
    slant = _SLANT if max(map(len, labels)) > 3 else {}
    ax.set_xticks(places, [short(labels[place]) for place in places], **slant, **TEXT)
    ax.set_xlim(-0.6, len(labels) - 0.4)
