"""Places a directed graph in rows, inside nested plates that hold their own nodes and no others.

The steps are Sugiyama's: a row for each node, an order within the rows, then coordinates. The first and the last are
linear programs. Graphviz does the same, but is a program that pip cannot install.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, combinations, pairwise

import numpy as np

from jaxgibbs.errors import ModelError

Plates = tuple[str, ...]
Point = tuple[float, float]

NODE_HEIGHT = 42
MOST_NODES = 300
_MOST_SLOTS = 5000
_ROW_GAP, _GAP, _BEND_GAP, _PADDING, _TITLE = 34, 14, 9, 10, 20
_EFFORT = 120_000  # slots visited in the search for few crossings


@dataclass(frozen=True)
class Route:
    """A link between two nodes, whichever way its arrows point, with a point in every row from one to the other."""

    upper: str
    lower: str
    points: list[Point]


@dataclass(frozen=True)
class Layout:
    centres: dict[str, Point]
    plates: dict[Plates, tuple[float, float, float, float]]  # left, top, right, bottom
    routes: list[Route]
    width: float
    height: float


@dataclass(eq=False)
class _Slot:
    """A node, or with no width the place where a link passes through a row."""

    row: int
    plates: Plates
    width: float = 0
    above: list[_Slot] = field(default_factory=list)
    below: list[_Slot] = field(default_factory=list)


_Rows = list[list[_Slot]]
_Spans = Mapping[Plates, range]


class _Program:
    """Minimises a weighted sum of non-negative variables, given the least distances between them."""

    def __init__(self) -> None:
        self._cost: dict[Hashable, float] = defaultdict(float)
        self._rules: list[tuple[Hashable, Hashable, float]] = []

    def apart(self, low: Hashable, high: Hashable, least: float, pull: float = 0) -> None:
        """`high - low >= least`, at a cost of `pull` for each unit of the difference."""
        self._rules.append((low, high, least))
        self._cost[low] -= pull
        self._cost[high] += pull

    def solve(self) -> dict[Hashable, float]:
        from scipy import optimize, sparse

        if not self._rules:
            return {}
        column = {key: number for number, key in enumerate(self._cost)}
        count = len(self._rules)
        columns = [column[key] for rule in self._rules for key in rule[:2]]
        matrix = sparse.csr_array((np.tile([1.0, -1.0], count), (np.arange(2 * count) // 2, columns)))
        bounds = [-least for *_, least in self._rules]
        # The slight pull towards 0 keeps unconnected parts together.
        x = optimize.linprog(np.array([*self._cost.values()]) + 1e-5, matrix, bounds, method="highs-ds").x
        return dict(zip(column, x.tolist(), strict=True))


def lay_out(
    widths: Mapping[str, float],
    plates: Mapping[str, Plates],
    edges: Sequence[tuple[str, str]],
    title_width: Callable[[str], float],
) -> Layout:
    """`plates` gives the plates round each node, outermost first. The result depends on the arguments alone."""
    _check_size(len(widths), MOST_NODES)
    links = _downward(list(widths), edges)
    row = _rows(plates, links)
    _check_size(sum(row[lower] - row[upper] for upper, lower in links), _MOST_SLOTS)
    inside: dict[Plates, list[int]] = defaultdict(list)
    for name, path in plates.items():
        for plate in _nest(path):
            inside[plate].append(row[name])
    spans = {plate: range(min(rows), max(rows) + 1) for plate, rows in inside.items()}
    nodes = {name: _Slot(row[name], plates[name], width) for name, width in widths.items()}
    chains = [_chain(nodes[upper], nodes[lower], spans) for upper, lower in links]
    slots = [*nodes.values(), *(slot for chain in chains for slot in chain[1:-1])]
    rows, keys = _order(slots)
    x = _columns(rows, keys, spans, title_width)
    runs = [max((abs(x[a] - x[b]) for a in row for b in a.below), default=0) for row in rows]
    y, ends, height = _heights(runs, spans)
    boxes = {plate: (x["left", plate], ends[plate][0], x["right", plate], ends[plate][1]) for plate in spans}
    return Layout(
        {name: (x[slot], y[slot.row]) for name, slot in nodes.items()},
        boxes,
        [Route(*link, [(x[s], y[s.row]) for s in chain]) for link, chain in zip(links, chains, strict=True)],
        x["right", ()],
        height,
    )


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise ModelError("the model's graph is too large to draw", remedy="Save it as DOT and draw it with Graphviz.")


def _nest(path: Plates) -> list[Plates]:
    return [path[:depth] for depth in range(1, len(path) + 1)]


def _downward(names: list[str], edges: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """Each link once, without cycles. A variable is its own ancestor when one time step leads to the next."""
    children: dict[str, list[str]] = {name: [] for name in names}
    for parent, child in edges:
        children[parent].append(child)
    seen: set[str] = set()
    finished: dict[str, int] = {}

    def visit(name: str) -> None:
        if name not in seen:
            seen.add(name)
            for child in children[name]:
                visit(child)
            finished[name] = len(finished)

    has_parent = {child for _, child in edges}
    for name in sorted(names, key=has_parent.__contains__):
        visit(name)
    return list(dict.fromkeys((a, b) if finished[a] > finished[b] else (b, a) for a, b in edges))


def _rows(plates: Mapping[str, Plates], links: Sequence[tuple[str, str]]) -> dict[str, int]:
    """Short links and low plates."""
    program = _Program()
    for upper, lower in links:
        program.apart(upper, lower, 1, pull=1)
    for name, path in plates.items():
        for plate in _nest(path):
            program.apart(("top", plate), name, 0)
            program.apart(name, ("bottom", plate), 0)
    for plate in dict.fromkeys(plate for path in plates.values() for plate in _nest(path)):
        program.apart(("top", plate), ("bottom", plate), 0, pull=0.6)
    solution = program.solve()
    return {name: round(solution.get(name, 0)) for name in plates}


def _chain(upper: _Slot, lower: _Slot, spans: _Spans) -> list[_Slot]:
    """A link runs inside the plates of its ends for as long as they reach."""
    chain = [upper]
    for row in range(upper.row + 1, lower.row):
        shared = [plate for plate in _nest(upper.plates) if plate in _nest(lower.plates)]
        around = [p for p in (*_nest(lower.plates), *_nest(upper.plates)) if row in spans[p] and p not in shared]
        chain.append(_Slot(row, around[0] if around else shared[-1] if shared else ()))
    chain.append(lower)
    for above, below in pairwise(chain):
        above.below.append(below)
        below.above.append(above)
    return chain


def _order(slots: list[_Slot]) -> tuple[_Rows, dict[Plates, float]]:
    """The rows with the fewest crossings from several starts, and keys that sort the plates from left to right."""
    count = max((slot.row for slot in slots), default=0) + 1
    rows: _Rows = [[slot for slot in slots if slot.row == row] for row in range(count)]
    members: dict[Plates, list[_Slot]] = defaultdict(list)
    for slot in slots:
        for plate in _nest(slot.plates):
            members[plate].append(slot)
    chance, best = random.Random(0), None
    for _ in range(max(1, min(40, _EFFORT // (12 * len(slots) + 1)))):
        shift = {plate: chance.random() for plate in members}
        place = {slot: shift.get(slot.plates[:1], chance.random()) + 0.1 * chance.random() for slot in slots}
        for sweep in range(6):
            keys = {plate: sum(place[s] for s in own) / len(own) for plate, own in members.items()}
            for row in rows if sweep % 2 else reversed(rows):
                for slot in row:
                    if near := slot.above if sweep % 2 else slot.below:
                        place[slot] = sum(place[other] for other in near) / len(near)
                row.sort(key=lambda s: [*((keys[p], p) for p in _nest(s.plates)), (place[s], ())])
                place.update({slot: (number + 0.5) / len(row) for number, slot in enumerate(row)})
            if sweep > 1:
                _exchange(rows, place)
                cost = _tangle(rows, place)
                if best is None or cost < best[0]:
                    best = cost, [list(row) for row in rows], keys
    assert best is not None
    return best[1:]


def _crossings(left: Sequence[_Slot], right: Sequence[_Slot], place: Mapping[_Slot, float]) -> int:
    return sum(place[a] > place[b] for a in left for b in right)


def _tangle(rows: _Rows, place: Mapping[_Slot, float]) -> float:
    """Crossings, and as a tie-break how far the links run sideways."""
    crossings = sum(_crossings(a.below, b.below, place) for row in rows for a, b in combinations(row, 2))
    return crossings + 0.5 * sum(abs(place[a] - place[b]) for row in rows for a in row for b in a.below)


def _exchange(rows: _Rows, place: dict[_Slot, float]) -> None:
    """Swap neighbours within a plate where that removes crossings."""
    for row in rows:
        for k in range(len(row) - 1):
            a, b = row[k : k + 2]
            now = _crossings(a.above, b.above, place) + _crossings(a.below, b.below, place)
            if a.plates == b.plates and _crossings(b.above, a.above, place) + _crossings(b.below, a.below, place) < now:
                row[k : k + 2], place[a], place[b] = (b, a), place[b], place[a]


def _columns(
    rows: _Rows, keys: Mapping[Plates, float], spans: _Spans, title_width: Callable[[str], float]
) -> dict[Hashable, float]:
    """The centre of every slot and the sides of every plate, for upright links and narrow plates."""
    program = _Program()
    program.apart(("left", ()), ("right", ()), 0, pull=0.5)
    for plate in spans:
        program.apart(("left", plate), ("right", plate), title_width(plate[-1]), pull=1)
    for number, row in enumerate(rows):
        crossed = [plate for plate, span in spans.items() if number in span]
        fence = list(_fence((), row, crossed, keys))
        for left, right in pairwise(fence):
            halves = [item.width / 2 for item in (left, right) if isinstance(item, _Slot)]
            gap = _BEND_GAP if 0 in halves else _GAP if len(halves) == 2 else _PADDING
            program.apart(left, right, sum(halves) + gap)
        for slot in row:
            for below in slot.below:
                # A variable to the left of both ends turns |a - b| into a linear cost.
                pull = 1 + 2 * (not slot.width and not below.width)
                program.apart((slot, below), slot, 0, pull)
                program.apart((slot, below), below, 0, pull)
    return program.solve()


def _fence(plate: Plates, row: list[_Slot], crossed: list[Plates], keys: Mapping[Plates, float]) -> Iterator[Hashable]:
    """The slots and the sides of plates in one row, from left to right. A plate may have no slot in a row."""
    depth = len(plate)
    waiting = sorted((p for p in crossed if p[:-1] == plate), key=lambda p: (keys[p], p))
    yield "left", plate
    for number, slot in enumerate(row):
        if slot.plates[:depth] != plate:
            continue
        own = slot.plates[: depth + 1]
        while waiting and (own in waiting or (own == plate and _passed(waiting[0], number, row, keys))):
            yield from _fence(waiting.pop(0), row, crossed, keys)
        if own == plate:
            yield slot
    for rest in waiting:
        yield from _fence(rest, row, crossed, keys)
    yield "right", plate


def _passed(plate: Plates, number: int, row: list[_Slot], keys: Mapping[Plates, float]) -> bool:
    """Whether a plate that is empty in this row belongs to the left of a slot."""
    return keys[plate] < (number + 0.5) / len(row) and all(slot.plates[: len(plate)] != plate for slot in row)


def _heights(runs: Sequence[float], spans: _Spans) -> tuple[list[float], dict[Plates, Point], float]:
    """The middle of every row, the top and bottom of every plate, and the whole height.

    `runs` says how far the links below each row go sideways: nearly level ones would be hard to tell apart.
    """
    count = len(runs)

    def stacked(plate: Plates, end: int) -> int:
        inner = (p for p in spans if p[: len(plate)] == plate and spans[p][end] == spans[plate][end])
        return max(map(len, inner)) - len(plate) + 1

    over, under = [0.0] * count, [0.0] * count
    margins = {plate: (_PADDING * stacked(plate, 0), _TITLE * stacked(plate, -1)) for plate in spans}
    for plate, span in spans.items():
        over[span[0]] = max(over[span[0]], margins[plate][0])
        under[span[-1]] = max(under[span[-1]], margins[plate][1])
    gaps = [max(_ROW_GAP, under[row] + over[row + 1] + _GAP, min(runs[row] / 6, 130)) for row in range(count - 1)]
    half = NODE_HEIGHT / 2
    y = list(accumulate((NODE_HEIGHT + gap for gap in gaps), initial=over[0] + half))
    ends = {p: (y[span[0]] - half - margins[p][0], y[span[-1]] + half + margins[p][1]) for p, span in spans.items()}
    return y, ends, y[-1] + half + under[-1]
