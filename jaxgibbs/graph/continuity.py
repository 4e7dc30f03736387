"""Tells the steps of a log density that are jumps from those whose branches meet, and from walls.

`step(x - k) * (x - k)` has a step and no jump. `branches.py` proves that where it can. Elsewhere the identity is tested
at random points. Each *probe* is a line through the space of the leaves on which some element of a step changes.
Bisection finds the place, and the density is compared on its two sides. The points are the same in every run. A step
that too few probes can judge counts as a jump.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import scipy

from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends
from jaxgibbs.graph.branches import Branches
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Apply, Leaf, Node, Recurrence, Rowwise, dependants, ordered

_EQUALITIES = {"==", "!=", "equals"}
_STEPS = {"<", "<=", ">", ">=", "step", "round", "trunc", "floor", "ceiling", "rank", "order", *_EQUALITIES}
_ROWS, _PROBES, _FEWEST_PROBES = 96, 128, 8
_USUAL_WORK, _MOST_WORK = 4_000_000, 30_000_000  # elements in one evaluation of all the probes
_REDRAWS = 6  # of a line on which the step does not change
_HALVINGS, _COARSE = 40, 28
_NEGLIGIBLE = 1e-3  # a change of a log density, or of a value that a guard replaces
_ROUNDING = 1e-9
_OVERFLOW = 1e8  # a value at which only a guard against overflow changes branch


class Breaks(NamedTuple):
    """The leaves in which a log density jumps between finite values, and those in which it only drops to nothing."""

    jumps: frozenset[Leaf]
    walls: frozenset[Leaf]


def breaks(density: Node, leaves: frozenset[Leaf]) -> Breaks:
    """Of the rows of a log density, in those of some leaves that are continuous. Its slope may jump anywhere."""
    suspects = depends.jumps([density], frozenset(leaf for leaf in leaves if not leaf.range.whole))
    if not suspects:
        return Breaks(suspects, suspects)
    whole, rng = Branches(density), np.random.default_rng(0)
    steps = [step for step in dependants([density], suspects) if depends.jumping(step) & suspects and _is_first(step)]
    proved = dict(itertools.takewhile(lambda pair: pair[1], ((step, _proved(whole, step)) for step in steps)))
    if len(proved) == len(steps):
        walled = (depends.jumping(step) for step, verdict in proved.items() if verdict == "wall")
        return Breaks(frozenset(), suspects & frozenset().union(*walled))
    if density.size > _ROWS:
        ends = [0, density.size - 1]
        density = g.take(density, np.union1d(ends, rng.choice(density.size, _ROWS, replace=False)))
    jumps, walls = set(suspects - depends.jumps([density], suspects)), set[Leaf]()
    # The inside of a recurrence is judged for any values of its heads, and must be continuous in itself.
    inner = [node for node in dependants([density], suspects) if isinstance(node, Recurrence)]
    for root in [density, *(body for node in inner for body in node.children)]:
        branches = Branches(root)
        for step in ordered([root], lambda node: () if isinstance(node, Recurrence) else node.children):
            moved = depends.jumping(step) & suspects
            if moved - jumps and _is_first(step):
                verdict = _proved(branches, step) or _judge(root, step, rng, root is density)
                if verdict != "meets":
                    (walls if verdict == "wall" and root is density else jumps).update(moved)
    return Breaks(frozenset(jumps), frozenset(walls - jumps))


def _proved(branches: Branches, step: Node) -> Literal["meets", "wall"] | None:
    return "meets" if branches.meet(step) else "wall" if branches.is_wall(step) else None


def _name(node: Node) -> str:
    return node.name if isinstance(node, Apply) else node.signature.name if isinstance(node, Rowwise) else ""


def _is_first(step: Node) -> bool:
    """Whether it reads real numbers. A function of whole numbers changes only where a step below it does."""
    return any(child.leaves and not child.range.whole for child in depends.deciders(step))


def _free_nodes(root: Node, step: Node) -> list[Node]:
    """What a probe sets at will: leaves, recurrences, and functions of matrices, which random values would spoil."""
    above = {step}
    for node in ordered([root], lambda node: node.children):
        if above.intersection(node.children):
            above.add(node)

    def is_free(node: Node) -> bool:
        matrices = isinstance(node, Rowwise) and any(len(shape) > 1 for shape in node.signature.shapes)
        return node.is_source or isinstance(node, Recurrence) or (matrices and node not in above)

    free = filter(is_free, ordered([root], lambda node: () if is_free(node) else node.children))
    return sorted({*free, *root.leaves}, key=lambda node: node.id)


def _inside(node: Node, u: np.ndarray) -> np.ndarray:
    """Maps real numbers into the range of a node. Large ones reach far, with no loss of relative precision."""
    lower, upper, u = node.range.lower, node.range.upper, np.clip(u, -16, 16)
    if isinstance(node, Leaf) and node.simplex:
        weights = np.exp(u).reshape(len(u), node.simplex, -1)
        return (weights / weights.sum(axis=1, keepdims=True)).reshape(u.shape)
    if np.isfinite(upper - lower):
        x = lower + (upper - lower) * scipy.special.expit(u)
    else:
        x = lower + np.exp(u) if np.isfinite(lower) else upper - np.exp(u) if np.isfinite(upper) else np.sinh(u)
    return np.round(x) if node.range.whole else x


class _Probes:
    """Random lines, along which only the real nodes below a step move. Arrays have a row for each line."""

    def __init__(self, root: Node, step: Node, count: int, rng: np.random.Generator) -> None:
        nodes, below = ordered([root], lambda node: node.inputs), set(ordered([step], lambda node: node.children))
        self.count = count
        batches = [len(g.value_of(node)) for node in nodes if not node.leaves and g.value_of(node).ndim > 1]
        self._datasets = rng.integers(batches[0], size=count) if batches else slice(None)
        self._still: dict[Node, np.ndarray] = {}
        self._lines: dict[Node, np.ndarray] = {}
        for node in _free_nodes(root, step):
            if node in below and not node.range.whole:
                self._lines[node] = np.empty((2, count, node.size))
            else:
                scale = 1.0 if node.range.whole else 10.0 ** -rng.choice([0, 0, 1, 3], (count, 1))
                self._still[node] = _inside(node, scale * rng.normal(size=(count, node.size)))

    def draw(self, chosen: np.ndarray, rng: np.random.Generator) -> None:
        """New ends for some lines, from near the middle of each range to far out."""
        count = int(chosen.sum())
        for node, ends in self._lines.items():
            scale = 2.0 ** (rng.integers(-1, 2, (count, 1)) + rng.choice([0, 0, 1, 3], (count, 1)))
            ends[:, chosen] = scale * rng.normal(size=(2, count, node.size))

    def at(self, shares: np.ndarray, forced: Mapping[Node, np.ndarray] | None = None) -> Evaluator:
        """The state at some share of the way along each line, with the values of some nodes `forced`."""
        moving = {node: _inside(node, a + shares[:, None] * (b - a)) for node, (a, b) in self._lines.items()}
        values: Mapping = self._still | moving | dict(forced or {})
        return Evaluator.on_host(values, self._datasets)

    def around(self, low: np.ndarray, high: np.ndarray) -> tuple[Evaluator, Evaluator]:
        """States just outside a bracket. An end may be the very point of a tie, where `step(x) + step(-x)` is 2."""
        return self.at(2 * low - high), self.at(2 * high - low)


def _has_written_limit(step: Node) -> bool:
    return any(g.literal_value(child) is not None for child in step.children)


def _judge(root: Node, step: Node, rng: np.random.Generator, is_density: bool) -> Literal["meets", "wall", "jump"]:
    if _name(step) not in _STEPS:
        return "jump"
    size = sum(node.size for node in ordered([root], lambda node: node.inputs))
    count = int(np.clip(_USUAL_WORK // size, 2 * _FEWEST_PROBES, _PROBES))
    if count * size > _MOST_WORK:
        return "jump"
    probes = _Probes(root, step, count, rng)
    lines, low, high = np.arange(probes.count), np.zeros(probes.count), np.ones(probes.count)
    flat = np.ones(probes.count, bool)
    for _ in range(_REDRAWS):
        probes.draw(flat, rng)
        first, last = (np.nan_to_num(probes.at(end)(step)) for end in (low, high))
        flat = (first == last).all(axis=1)
    if flat.all():  # real numbers are almost never equal, and a written limit may be out of reach
        return "meets" if _name(step) in _EQUALITIES or _has_written_limit(step) else "jump"
    elements = ((first != last) * rng.uniform(1, 2, first.shape)).argmax(axis=1)
    changed = np.zeros(first.shape, bool)
    changed[lines, elements] = (first != last)[lines, elements]
    # Branches also seem to meet where something else hides the step, as another step that is 0 does.
    flipped = probes.at(low, {step: np.where(changed, last, first)})
    matters = np.nan_to_num(probes.at(low)(root)) != np.nan_to_num(flipped(root))
    for halving in range(_HALVINGS):
        if halving == _COARSE:
            coarse = probes.around(low, high)
        middle = 0.5 * (low + high)
        same = probes.at(middle)(step)[lines, elements] == first[lines, elements]
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    sides = probes.around(low, high)
    if _is_guard(root, step, sides, changed):
        return "meets"
    read, (a, b) = depends.downstream(root, step, changed), (side(root) for side in sides)
    if (read & matters & (np.isfinite(a) | np.isfinite(b))).any(axis=1).sum() < _FEWEST_PROBES:
        return "jump"
    with np.errstate(all="ignore"):
        gap, slack = np.abs(a - b), (_NEGLIGIBLE if is_density else _ROUNDING) + _ROUNDING * np.abs(a)
        wide_a, wide_b = (side(root) for side in coarse)
        steep = gap < 0.5 * np.abs(wide_a - wide_b)  # it shrinks with the bracket, as no jump does
        # At a wall the density stays level up to the end, where otherwise it may fall steadily to nothing.
        level = np.where(np.isfinite(a), np.abs(a - wide_a), np.abs(b - wide_b)) < 1
    if (read & np.isfinite(gap) & (gap > slack) & ~steep).any():
        return "jump"
    ends = read & (np.isfinite(a) != np.isfinite(b))
    return "wall" if 2 * (ends & level).sum() > ends.sum() else "meets"


def _is_guard(root: Node, step: Node, sides: tuple[Evaluator, Evaluator], changed: np.ndarray) -> bool:
    """Whether a step compares with a written number only to change a formula by very little, or once it is huge.

    Such are `ifelse(p <= 0, 1.0E-10, p)` and `ifelse(x > 50, 1.0E+20, exp(x))`. The log density may jump there, but
    the model was written for a posterior that stays away.
    """
    readers = [node for node in ordered([root], lambda node: node.children) if step in node.children]
    if not readers or not _has_written_limit(step):
        return False
    for reader in readers:
        if _name(reader) != "ifelse" or step in reader.children[1:] or not any(x.leaves for x in reader.children[1:]):
            return False
        at = np.broadcast_to(changed, (len(changed), reader.size))
        a, b = (side(reader)[at] for side in sides)
        with np.errstate(invalid="ignore"):
            if not ((np.abs(a - b) <= _NEGLIGIBLE) | (np.minimum(np.abs(a), np.abs(b)) >= _OVERFLOW)).all():
                return False
    return True
