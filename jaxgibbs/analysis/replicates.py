"""Sufficient statistics for normal effects that are integrated out.

The effects of one subject and the rows that read them form a component. Components are *replicates* if they differ
only in numbers that enter their residuals linearly: responses, and covariates of fixed effects. The log marginal
density is quadratic in those p numbers, so p + 1 made-up subjects with the same mean and covariance can stand for all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
import scipy.sparse as sparse

from jaxgibbs.analysis.gaussian import Quadratic, quadratic
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.index import elements_of, ranks_within
from jaxgibbs.graph.linear import Part
from jaxgibbs.graph.nodes import Apply, Concat, Constant, Leaf, Node, Reduce, Take, ordered
from jaxgibbs.numerics import connected
from jaxgibbs.numerics.random_stream import host_uniform

_MOST_CLASSES = 4  # each is compiled apart
_LEAST_GAIN = 3  # subjects for each made-up one


@dataclass(frozen=True)
class Sample:
    """Some components, with their effects in `leaf`, whose log marginal density counts `repeats` times."""

    forms: list[Quadratic]
    leaf: Leaf
    repeats: float


def _hash(*keys: np.ndarray | int) -> np.ndarray:
    return (host_uniform([np.atleast_1d(key) for key in keys]) * 2.0**52).astype(np.uint64)


class _Labels:
    """A hash of the expression of each element of a node. Elements with one label have one value in every state."""

    def __init__(self) -> None:
        self._known: dict[Node, np.ndarray] = {}

    def __call__(self, root: Node) -> np.ndarray:
        known = self._known
        for node in ordered([root], lambda node: () if node in known else node.children):
            if node not in known:
                known[node] = self._label(node, [known[child] for child in node.children])
        return known[root]

    def _label(self, node: Node, below: list[np.ndarray]) -> np.ndarray:
        serial = len(self._known)  # unlike a node's id, it is the same in every run
        match node:
            case Constant():
                return _hash(np.ascontiguousarray(node.value, float).view(np.uint64))
            case Take():
                return below[0][node.index.array]
            case Concat():
                return np.concatenate(below)
            case Apply():
                return _hash(serial, *below)
            case Reduce():
                return _hash(serial, *below[0].reshape(node.width, -1))
        return _hash(serial, np.arange(node.size))


class _Components:
    """Numbers the rows of all forms consecutively. A *slot* of an offset is a number times an element of `_pool`."""

    def __init__(self, forms: Sequence[Quadratic], leaves: Sequence[Leaf]) -> None:
        self._forms, label = forms, _Labels()
        self._firsts = np.cumsum([0] + [form.rows for form in forms])
        ends = np.cumsum([0] + [leaf.size for leaf in leaves])
        self._cells = {leaf: np.arange(ends[k], ends[k + 1]) for k, leaf in enumerate(leaves)}
        rows, starts = int(self._firsts[-1]), dict[Node, int](zip(leaves, ends, strict=False))
        slopes = [
            (first + part.target % form.rows, starts[part.node] + part.elements, part.target // form.rows, part.weight)
            for form, first in zip(forms, self._firsts, strict=False)
            for part in form.slopes
        ]
        row, cell = (np.concatenate([own[k] for own in slopes]) for k in (0, 1))
        links = sparse.coo_array((np.ones(row.size, bool), (row, rows + cell)), shape=(rows + ends[-1],) * 2)
        self.count, component = connected.components(links)
        self._of_row, self._of_cell = component[:rows], component[rows:]

        kinds, place = np.zeros(rows, np.uint64), ranks_within(self._of_cell)
        for at, cells, element, weight in slopes:
            np.add.at(kinds, at, _hash(element, place[cells], label(weight)))
        for k, form in enumerate(forms):
            entries = label(form.precision).reshape(-1, form.rows)
            kinds[self._firsts[k] : self._firsts[k + 1]] += _hash(k, np.arange(len(entries))[:, None], entries).sum(0)
        self._find_slots()
        meanings = _hash(self._element, label(self._pool)[self._position])
        np.add.at(kinds, self._row, meanings)
        self.kinds = np.zeros(self.count, np.uint64)
        np.add.at(self.kinds, self._of_row, _hash(kinds))
        self._of_slot = self._of_row[self._row]
        self._order = np.lexsort((meanings, ranks_within(self._of_row, kinds)[self._row], self._of_slot))

    def _find_slots(self) -> None:
        nodes, slots, size = [], [], 0
        for form, first in zip(self._forms, self._firsts, strict=False):
            each, offset = np.arange(form.offset.size), form.offset
            parts, fixed = linear.split([Part.whole(offset, each)], offset.leaves, thorough=True)
            for part in (*parts, Part(g.literal(1), 0 * each, linear.add_up(fixed, each.size), each)):
                element, row = np.divmod(part.target, form.rows)
                slots.append((first + row, element, size + part.elements, g.value_of(g.spread(part.weight, row.size))))
                nodes.append(part.node)
                size += part.node.size
        self._pool = g.concat(nodes)
        self._row, self._element, self._position, self._number = map(np.concatenate, zip(*slots, strict=True))

    def summarised(self, members: np.ndarray) -> Sample | None:
        """The first few of a class of replicates, with their numbers changed so that they stand for all."""
        slots = self._order[members[self._of_slot[self._order]]].reshape(int(members.sum()), -1)
        slots = slots[:, np.ptp(self._number[slots], axis=0) > 0]
        numbers, (count, varying) = self._number[slots], slots.shape
        if count < _LEAST_GAIN * (varying + 1):
            return None
        mean, repeats = numbers.mean(axis=0), count / (varying + 1)
        made_up = mean + scipy.linalg.helmert(varying + 1).T @ np.linalg.qr(numbers - mean, "r") / repeats**0.5
        change = np.zeros(self._number.size)
        change[slots[: varying + 1]] = made_up - numbers[: varying + 1]
        return self.sample(members & (np.cumsum(members) <= varying + 1), repeats, change)

    def sample(self, members: np.ndarray, repeats: float, change: np.ndarray) -> Sample:
        """Some components, with a change in each slot's number."""
        kept = members[self._of_cell]
        leaf, forms = Leaf("effects", max(int(kept.sum()), 1)), []
        place = np.maximum(np.cumsum(kept) - 1, 0)
        placed = g.Substitution({own: g.take(leaf, place[cells]) for own, cells in self._cells.items()})
        for form, first, end in zip(self._forms, self._firsts, self._firsts[1:], strict=False):
            if not (rows := np.flatnonzero(members[self._of_row[first:end]])).size:
                continue
            residual, precision = (
                g.take(x, elements_of(rows, form.rows, x.size // form.rows)) for x in (form.residual, form.precision)
            )
            if (at := np.flatnonzero((change != 0) & (self._row >= first) & (self._row < end))).size:
                target = self._element[at] * rows.size + np.searchsorted(rows, self._row[at] - first)
                moved = Part(self._pool, self._position[at], Constant(change[at]), target)
                residual = g.apply("+", residual, moved.total(residual.size))
            forms.append(quadratic(placed(residual), precision, rows.size, leaf.leaves))
        return Sample(forms, leaf, repeats)

    def the_rest(self, members: np.ndarray) -> Sample:
        return self.sample(members, 1.0, np.zeros(self._number.size))

    @property
    def have_effects(self) -> np.ndarray:
        return np.bincount(self._of_cell, minlength=self.count) > 0


def summarise(forms: Sequence[Quadratic], leaves: Sequence[Leaf]) -> list[Sample]:
    """Samples whose log marginal densities add up to that of the forms. None if that would not halve the components.

    The data sets of a batch have replicates of their own, so a batch is not summarised.
    """
    nodes = ordered([x for form in forms for x in (form.residual, form.precision)], lambda node: node.children)
    if any(isinstance(node, Constant) and node.value.ndim > 1 for node in nodes):
        return []
    components = _Components(forms, leaves)
    kinds, counts = np.unique(components.kinds[components.have_effects], return_counts=True)
    samples, left = [], np.ones(components.count, bool)
    for kind in kinds[np.argsort(-counts, kind="stable")[:_MOST_CLASSES]]:
        if sample := components.summarised(members := components.kinds == kind):
            samples.append(sample)
            left &= ~members
    if 2 * left.sum() > left.size:
        return []
    return [*samples, components.the_rest(left)] if left.any() else samples
