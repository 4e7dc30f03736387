"""Figures that pyplot does not know, and ArviZ's curves on their axes.

pyplot would choose a backend for the user's process and keep every figure alive, so ArviZ is always handed axes.
"""

from __future__ import annotations

import importlib
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from jaxgibbs.errors import ModelError
from jaxgibbs.io.atomic import atomic
from jaxgibbs.io.text import FilePath
from jaxgibbs.results.tables import printable

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#56b4e9", "#cc79a7", "#555555", "#b8a900")
TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # a label with two $ is not a formula

_LONGEST = 40  # characters of a label
_MOST_BARS = 40


class Picture(Figure):
    """A matplotlib figure that displays in a notebook whether or not pyplot is in use."""

    def png(self, dpi: float = 110) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=dpi)
        return buffer.getvalue()

    def save(self, path: FilePath, dpi: float = 150) -> None:
        """As `savefig`, in the format of the suffix, but the file appears complete or not at all."""
        if Path(path).suffix.lower()[1:] not in self.canvas.get_supported_filetypes():
            raise ModelError(f"cannot write {path}: not an image format", remedy="End the name in .png, .svg or .pdf.")
        with atomic(path) as temporary:
            self.savefig(temporary, dpi=dpi)

    def _repr_png_(self) -> bytes:
        return self.png()


def grid(rows: int, columns: int, width: float, height: float, **options: Any) -> tuple[Picture, np.ndarray]:
    """A figure of the given inches, and its axes by row and column."""
    figure = Picture(figsize=(width, height), layout=ConstrainedLayoutEngine(h_pad=0.07, w_pad=0.07))
    axes = figure.subplots(rows, columns, squeeze=False, **options)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=8)
    return figure, axes


def wrapped(count: int, width: float, height: float, **options: Any) -> tuple[Picture, list[Axes]]:
    """`count` panels of the given inches, in rows of equal length and at most four."""
    rows = math.ceil(count / 4)
    columns = math.ceil(count / rows)
    figure, axes = grid(rows, columns, max(5, width * columns + 0.4), height * rows + 0.6, **options)
    for ax in axes.flat[count:]:
        ax.remove()
    return figure, list(axes.flat[:count])


def short(label: object) -> str:
    text = printable(label)
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 13]}...{text[-10:]}"


def caption(figure: Figure, notes: Sequence[str]) -> None:
    if notes:
        lines = textwrap.fill(" ".join(dict.fromkeys(notes)), int(15 * figure.get_figwidth()))
        figure.supxlabel(lines, fontsize=8, color="#555555", **TEXT)


def legend(figure: Figure, names: Sequence[object]) -> None:
    """Names for the first colours, above the panels."""
    handles = [Line2D([], [], color=colour, linewidth=2) for colour in COLOURS[: len(names)]]
    across = max(1, int(figure.get_figwidth() / (0.7 + 0.075 * max(len(short(name)) for name in names))))
    columns = math.ceil(len(names) / math.ceil(len(names) / across))
    # matplotlib drops labels that start with an underscore, so the texts are set afterwards.
    box = figure.legend(handles, ["-"] * len(names), loc="outside upper center", ncols=columns, frameon=False)
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set(text=short(name), fontsize=9, **TEXT)


def densities(axes: Sequence[Axes], nodes: Sequence[np.ndarray], colour: str) -> None:
    """Each node's distribution on its axes: ArviZ's density estimate, or a stem for each value if there are few."""
    smooth = []
    for ax, values in zip(axes, nodes, strict=True):
        if not _stems(ax, values, colour):
            smooth.append((ax, _body(ax, values.astype(np.float64).ravel())))
    with _arviz() as az:
        if _is_old(az):
            for ax, values in smooth:
                line = {"color": colour, "linewidth": 1.3}
                az.plot_kde(values, ax=ax, plot_kwargs=line, backend="matplotlib", show=False)
        elif smooth:
            off = ("credible_interval", "point_estimate", "point_estimate_text", "title", "remove_axis")
            visuals = {"dist": {"color": colour, "linewidth": 1.3}, **dict.fromkeys(off, False)}
            az.plot_dist(**_collection(az, smooth), kind="kde", visuals=visuals)
    for ax in axes:
        ax.tick_params(labelsize=8)
        ax.set_yticks([])
        ax.spines["left"].set_visible(False)
        ax.set_ylim(0, 1.05 * ax.dataLim.y1)


def _body(ax: Axes, values: np.ndarray) -> np.ndarray:
    """Without the tails, if they would squeeze the rest into a spike."""
    low, high = np.quantile(values, [0.01, 0.99])
    if not 0 < 10 * (high - low) < np.ptp(values):
        return values
    if not ax.texts:
        ax.text(1, 1, "central 98%", ha="right", va="top", fontsize=7, color="#555555", transform=ax.transAxes)
    return values[(low <= values) & (values <= high)]


def _stems(ax: Axes, values: np.ndarray, colour: str) -> bool:
    levels, counts = np.unique(values, return_counts=True)
    whole = bool((levels == np.round(levels)).all())
    if len(levels) > (_MOST_BARS if whole else 5):
        return False
    ax.vlines(levels, 0, counts / values.size, color=colour, alpha=0.5)
    ax.plot(levels, counts / values.size, "o", color=colour, markersize=4)
    if whole:
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    return True


def traces(axes: Sequence[Axes], nodes: Sequence[np.ndarray], draws: np.ndarray) -> None:
    """A line for each chain. ArviZ 0.x draws a trace only together with a density of its own style."""
    line: dict[str, Any] = {"linewidth": 0.5, "alpha": 0.75}
    with _arviz() as az:
        for chain, colour in enumerate(COLOURS[: len(nodes[0])]):
            own = [(ax, values[chain]) for ax, values in zip(axes, nodes, strict=True)]
            if _is_old(az):
                for ax, values in own:
                    ax.plot(draws, values, color=colour, **line)
            else:
                off = dict.fromkeys(("divergence", "title", "xlabel", "ticklabels"), False)
                az.plot_trace(**_collection(az, own, draws), visuals={"trace": {"color": colour, **line}, **off})


def _is_old(az: Any) -> bool:
    return bool(az.__version__.startswith("0."))


@contextmanager
def _arviz() -> Iterator[Any]:
    """ArviZ, without its notices on versions and bandwidths, which the user can do nothing about."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield importlib.import_module("arviz")


def _collection(az: Any, panels: Sequence[tuple[Axes, np.ndarray]], draws: np.ndarray | None = None) -> dict[str, Any]:
    """The arguments that make ArviZ 1.x draw each vector on its axes."""
    import xarray as xr

    draws = np.arange(len(panels[0][1])) if draws is None else draws
    data = xr.Dataset({f"n{k}": ("draw", x) for k, (_, x) in enumerate(panels)}, {"draw": draws})
    plots = xr.Dataset({f"n{k}": np.array(ax, object) for k, (ax, _) in enumerate(panels)})
    canvas = xr.DataTree.from_dict({"/": xr.Dataset({"figure": np.array(panels[0][0].figure, object)}), "plot": plots})
    return {
        "dt": xr.DataTree.from_dict({"posterior": data}),
        "plot_collection": az.PlotCollection(data, canvas, backend="matplotlib"),
        "sample_dims": ["draw"],
    }
