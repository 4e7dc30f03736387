"""A graph with plates, written as DOT or drawn as SVG."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from itertools import pairwise
from typing import Literal

from jaxgibbs.plots.layers import NODE_HEIGHT, Plates, Point, Route, lay_out

Kind = Literal["unknown", "partly observed", "observed", "deterministic", "data"]
Edges = Sequence[tuple[str, str]]

_INK, _FAINT = "#26323f", "#66727f"
_FILL: dict[Kind, str] = {
    "unknown": "#ffffff",
    "partly observed": "#dcebf8",
    "observed": "#94bfe6",
    "deterministic": "#fff6dd",
    "data": "#e4e7ea",
}
_BOX_HEIGHT: dict[Kind, int] = {"deterministic": 28, "data": 22}  # the other kinds are ellipses
_LETTER = 0.61  # the width of a monospaced letter, per unit of font size: no font has to be measured
_LOOP = 22  # room beside a node for an arrow to itself
_ARROW = 7
_MARGIN = 12


@dataclass(frozen=True)
class Node:
    label: str
    kind: Kind
    distribution: str
    plates: Plates  # outermost first
    definition: str


def to_dot(nodes: Mapping[str, Node], edges: Edges) -> str:
    members: dict[Plates, list[str]] = defaultdict(list)
    for name, node in nodes.items():
        members[node.plates].append(name)
    plates = list(dict.fromkeys(path[:depth] for path in members for depth in range(1, len(path) + 1)))

    def cluster(path: Plates) -> Iterator[str]:
        for name in members[path]:
            node = nodes[name]
            label = _quoted(f"{node.label}\n{node.distribution}".strip())
            shape = "box" if node.kind in _BOX_HEIGHT else "ellipse"
            style = {"deterministic": "filled,rounded,dashed"}.get(node.kind, "filled")
            look = f'shape={shape}, style="{style}", fillcolor="{_FILL[node.kind]}", class="{node.kind}"'
            yield f"{_quoted(name)} [label={label}, {look}];"
        for number, plate in enumerate(plates):
            if plate[:-1] == path:
                yield f"subgraph cluster_{number} {{"
                yield f"  label={_quoted(plate[-1])}; labelloc=b; labeljust=r; style=rounded;"
                yield from (f"  {line}" for line in cluster(plate))
                yield "}"

    lines = [*cluster(()), *(f"{_quoted(parent)} -> {_quoted(child)};" for parent, child in edges)]
    return "digraph model {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def to_svg(nodes: Mapping[str, Node], edges: Edges) -> str:
    """It has no ids or style sheets, which would clash between the pictures on one page."""
    looped = {parent for parent, child in edges if parent == child}
    layout = lay_out(
        {name: _size(node)[0] + 2 * _LOOP * (name in looped) for name, node in nodes.items()},
        {name: node.plates for name, node in nodes.items()},
        [edge for edge in edges if edge[0] != edge[1]],
        lambda title: 11 * _LETTER * len(title) + 16,
    )
    parts = [
        f'<rect class="plate" x="{left:.1f}" y="{top:.1f}" width="{right - left:.1f}" height="{bottom - top:.1f}" '
        f'rx="7" fill="{_INK}" fill-opacity="0.035" stroke="#a3adb8"/>'
        for left, top, right, bottom in layout.plates.values()
    ]
    parts += _arrows(layout.routes, nodes, set(edges))
    parts += [_loop(nodes[name], layout.centres[name]) for name in nodes if name in looped]
    for path, (_, _, right, bottom) in layout.plates.items():
        halo = f'text-anchor="end" fill="{_FAINT}" stroke="#f7f8f8" stroke-width="4" paint-order="stroke"'
        parts.append(_text(path[-1], right - 7, bottom - 6, 11, halo))
    parts += [_node(node, layout.centres[name]) for name, node in nodes.items()]
    x, y = 0.0, layout.height + 24
    for kind in (kind for kind in _FILL if any(node.kind == kind for node in nodes.values())):
        parts += [_shape(kind, (x + 11, y), 22, 14), _text(kind, x + 28, y + 4, 11, f'fill="{_FAINT}"')]
        x += 44 + 11 * _LETTER * len(kind)
    width, height = math.ceil(max(layout.width, x) + 2 * _MARGIN), math.ceil(y + 8 + 2 * _MARGIN)
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'role="img" aria-label="The graph of the model" font-family="Menlo, Consolas, DejaVu Sans Mono, monospace">'
        f'<rect width="{width}" height="{height}" fill="#fff"/><g transform="translate({_MARGIN} {_MARGIN})">'
    )
    return "\n".join([opening, *parts, "</g></svg>\n"])


def _size(node: Node) -> tuple[float, float]:
    if node.kind in _BOX_HEIGHT:
        return 13 * _LETTER * len(node.label) + 16, _BOX_HEIGHT[node.kind]
    return 1.15 * _LETTER * max(13 * len(node.label), 11 * len(node.distribution)) + 20, NODE_HEIGHT


def _text(text: str, x: float, y: float, size: int, look: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}" {look}>{escape(text)}</text>'


def _shape(kind: Kind, centre: Point, width: float, height: float) -> str:
    (x, y), look = centre, f'fill="{_FILL[kind]}" stroke="{"none" if kind == "data" else _INK}"'
    if kind not in _BOX_HEIGHT:
        return f'<ellipse cx="{x:.1f}" cy="{y:.1f}" rx="{width / 2:.1f}" ry="{height / 2:.1f}" {look}/>'
    if kind == "deterministic":
        look += ' rx="5" stroke-dasharray="4 2"'
    return f'<rect x="{x - width / 2:.1f}" y="{y - height / 2:.1f}" width="{width:.1f}" height="{height}" {look}/>'


def _node(node: Node, centre: Point) -> str:
    x, y = centre
    texts = _text(node.label, x, y + (0 if node.distribution else 4.5), 13, f'fill="{_INK}"')
    if node.distribution:
        texts += _text(node.distribution, x, y + 13, 10, 'fill="#46535f"')
    shape = _shape(node.kind, centre, *_size(node))
    return f'<g class="{node.kind}" text-anchor="middle"><title>{escape(node.definition)}</title>{shape}{texts}</g>'


def _arrows(routes: Sequence[Route], nodes: Mapping[str, Node], edges: set[tuple[str, str]]) -> Iterator[str]:
    starts = _ports([(route.upper, route.points[0], route.points[1]) for route in routes], nodes, 1)
    ends = _ports([(route.lower, route.points[-1], route.points[-2]) for route in routes], nodes, -1)
    half = NODE_HEIGHT / 2
    for route, start, end in zip(routes, starts, ends, strict=True):
        up, down = (route.lower, route.upper) in edges, (route.upper, route.lower) in edges
        points = [(start[0], route.points[0][1]), *route.points[1:-1], (end[0], route.points[-1][1])]
        # Arrows bend only between the rows, where there is no node to cross.
        path = f"M{start[0]:.1f},{start[1] + _ARROW * up:.1f}"
        for step, ((x0, y0), (x1, y1)) in enumerate(pairwise(points), 2):
            top = y0 + half + _ARROW * (up and step == 2)
            bottom = y1 - half - _ARROW * (down and step == len(points))
            middle = (top + bottom) / 2
            path += f"V{top:.1f}C{x0:.1f},{middle:.1f} {x1:.1f},{middle:.1f} {x1:.1f},{bottom:.1f}"
        yield f'<path d="{path}V{end[1] - _ARROW * down:.1f}" fill="none" stroke="{_FAINT}"/>'
        if down:
            yield _head(end, 0, 1)
        if up:
            yield _head(start, 0, -1)


def _ports(ends: Sequence[tuple[str, Point, Point]], nodes: Mapping[str, Node], side: int) -> list[Point]:
    """Where each arrow meets its node's outline: spread out, in the order in which the arrows arrive."""
    meeting: dict[str, list[int]] = defaultdict(list)
    for number in sorted(range(len(ends)), key=lambda number: ends[number][2]):
        meeting[ends[number][0]].append(number)
    ports = []
    for number, (name, (x, y), _) in enumerate(ends):
        (width, height), count = _size(nodes[name]), len(meeting[name])
        shift = (meeting[name].index(number) - (count - 1) / 2) * min(12, 0.8 * width / count)
        bulge = 1 if nodes[name].kind in _BOX_HEIGHT else math.sqrt(1 - (2 * shift / width) ** 2)
        ports.append((x + shift, y + side * bulge * height / 2))
    return ports


def _loop(node: Node, centre: Point) -> str:
    x, y = centre[0] + _size(node)[0] / 2, centre[1]
    path = f"M{x - 2:.1f},{y - 8:.1f}c{_LOOP + 4},-8 {_LOOP + 4},14 {_ARROW + 2},14"
    return f'<path d="{path}" fill="none" stroke="{_FAINT}"/>{_head((x, y + 6), -1, 0)}'


def _head(tip: Point, dx: int, dy: int) -> str:
    back = f"l{-_ARROW * dx + 3.5 * dy},{-_ARROW * dy + 3.5 * dx}l{-7 * dy},{-7 * dx}"
    return f'<path class="arrow" d="M{tip[0]:.1f},{tip[1]:.1f}{back}z" fill="{_FAINT}"/>'
