"""Unconstrained coordinates for the unknowns, as nodes, so that a transform fuses with the densities that use it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import ranges
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Constant, Leaf, Node
from jaxgibbs.graph.symbolic import Value, opaque
from jaxgibbs.library.records import REAL, Array
from jaxgibbs.library.supports import INTERVAL, POSITIVE_DEFINITE, SIMPLEX, ZERO_SUM

_EDGES = 40  # a wide interval is this many times the length over which its transform bends


@dataclass(frozen=True)
class Transform:
    """The map between a latent's values and unconstrained coordinates.

    `value` and `log_jacobian` (up to a constant) are in terms of the coordinates, and `inverse` of the leaf. `inside`
    fails where the value has rounded to an edge of its support, from which it could not come back. `logarithmic` marks
    the coordinates that are logs or logits, with a leading data-set axis if they differ in a batch. `log_constant` is
    the constant that `log_jacobian` lacks, for one data set.
    """

    value: Node
    log_jacobian: Node
    inverse: Node
    inside: Node
    logarithmic: np.ndarray | bool = False
    log_constant: float = 0.0


def structural_zeros(latent: Latent) -> np.ndarray:
    """The elements of a simplex whose weight is 0 whatever the unknowns are."""
    weights = latent.prior.law.parameters[0].flat(latent.rows)
    unknown = {leaf: np.full(leaf.size, np.nan) for leaf in weights.leaves}
    return np.asarray(np.atleast_2d(Evaluator.on_host(unknown)(weights) == 0).all(axis=0))


def dimension(latent: Latent) -> int:
    """The number of its unconstrained coordinates."""
    impossible = int(structural_zeros(latent).sum()) if latent.support == SIMPLEX else 0
    return latent.rows * latent.support.dimension(latent.shape) - impossible


def _log_gap(high: Node, low: Node) -> Node:
    gap = g.apply("maximum", g.apply("-", high, low), g.apply("*", 1e-16, g.apply("abs", high)))
    if high.leaves and low.leaves:  # initial values may tie at 0
        gap = g.apply("ifelse", gap, gap, 1e-30)
    return g.apply("log", gap)


def _wide(q: Node, x: Node, lower: Node, upper: Node) -> tuple[Node, Node, Node]:
    """Linear except near the ends, so that a coefficient with a vague uniform prior keeps its ridges straight."""
    unit = g.apply("/", g.apply("-", upper, lower), _EDGES)
    above, below = g.apply("/", g.apply("-", q, lower), unit), g.apply("/", g.apply("-", upper, q), unit)
    bends = [g.apply("softplus", g.apply("neg", gap)) for gap in (above, below)]
    value = g.apply("+", q, g.apply("product", unit, g.apply("-", *bends)))
    gaps = g.apply("-", lower, x), g.apply("-", x, upper)
    back = [g.apply("log1m", g.apply("exp", g.apply("minimum", g.apply("/", gap, unit), -1e-16))) for gap in gaps]
    return value, g.apply("neg", g.apply("+", *bends)), g.apply("+", x, g.apply("product", unit, g.apply("-", *back)))


def _is_wide(kind: int, lower: Node, upper: Node) -> bool:
    return kind == 3 and lower.range.upper <= -2 and upper.range.lower >= 2


def _between(kind: int, q: Node, x: Node, lower: Node, upper: Node) -> tuple[Node, Node, Node]:
    """The value, log slope and inverse with no bound (kind 0), a lower one (1), an upper one (2) or both (3)."""
    if _is_wide(kind, lower, upper):
        return _wide(q, x, lower, upper)
    if kind == 3:
        share = g.apply("ilogit", q)
        value = g.apply("+", lower, g.apply("*", g.apply("-", upper, lower), share))
        slope = g.apply("+", g.apply("log", share), g.apply("log1m", share))
        if lower.leaves or upper.leaves:
            slope = g.apply("+", slope, g.apply("log", g.apply("-", upper, lower)))
        return value, slope, g.apply("-", _log_gap(x, lower), _log_gap(upper, x))
    if kind == 2:
        return g.apply("-", upper, g.apply("exp", q)), q, _log_gap(upper, x)
    return (g.apply("+", lower, g.apply("exp", q)), q, _log_gap(x, lower)) if kind else (q, g.literal(0), x)


def _by_dataset(kinds: np.ndarray, q: Node, x: Node, lower: Node, upper: Node) -> tuple[Node, ...]:
    """For cells whose kind differs within a batch. Each transform gets harmless arguments where it is not used."""
    chosen: tuple[Node, ...] = (g.literal(0),) * 3
    for kind in np.unique(kinds).tolist():
        used = Constant((kinds == kind).astype(float))
        safe = [g.apply("ifelse", used, node, other) for node, other in ((q, 0), (x, 0), (lower, -1), (upper, 1))]
        chosen = tuple(g.apply("ifelse", used, *pair) for pair in zip(_between(kind, *safe), chosen, strict=True))
    return chosen


def _interval(latent: Latent, free: Node) -> Transform:
    ends = [
        np.full(end.size, True) if end.leaves else np.isfinite(g.value_of(end)) for end in (latent.lower, latent.upper)
    ]
    kinds = np.atleast_2d(ends[0] + 2 * ends[1])
    parts, logarithmic, constant = [], kinds > 0, 0.0
    for kind, at in g.groups(np.where((kinds == kinds[0]).all(axis=0), kinds[0], -1)).items():
        own = [g.take(node, at) for node in (free, latent.leaf, latent.lower, latent.upper)]
        parts.append((_by_dataset(kinds[:, at], *own) if kind < 0 else _between(kind, *own), at))
        logarithmic[:, at] &= not _is_wide(kind, *own[2:])
        if kind == 3 and logarithmic[0, at[0]] and not (own[2].leaves or own[3].leaves):
            with np.errstate(all="ignore"):  # a width of 0 is refused elsewhere
                constant += float(np.log(np.atleast_2d(g.value_of(own[3]) - g.value_of(own[2]))[0]).sum())
    value, slope, inverse = (g.merge([(nodes[k], at) for nodes, at in parts]) for k in range(3))
    gaps = g.apply("minimum", g.apply("-", value, latent.lower), g.apply("-", latent.upper, value))
    inside = g.apply("!=", g.apply("maximum", gaps, 0), 0) if kinds.any() else g.literal(1)
    return Transform(value, slope, inverse, inside, logarithmic, constant)


def _simplex(latent: Latent, free: Node) -> Transform:
    """Log ratios to each row's last possible element."""
    rows, width = latent.rows, math.prod(latent.shape)
    possible = ~structural_zeros(latent)
    last = (width - 1 - possible.reshape(width, rows)[::-1].argmax(axis=0)) * rows + np.arange(rows)
    others = np.setdiff1d(np.flatnonzero(possible), last)
    weights = g.merge([(g.apply("exp", free), others), (g.literal(1), last), (g.literal(0), np.flatnonzero(~possible))])
    value = g.apply("/", weights, g.take(g.reduce("sum", weights, width), np.arange(weights.size) % rows))
    logs, used = g.apply("log", latent.leaf), g.take(value, np.flatnonzero(possible))
    inverse = g.apply("-", g.take(logs, others), g.take(logs, last[others % rows]))
    return Transform(value, g.apply("log", used), inverse, g.apply("!=", used, 0), True)


def _from_root(xp: Any, q: Array) -> Array:
    size = math.isqrt(2 * q.shape[-1])
    row, column = np.indices((size, size))
    entries = q[..., row * (row + 1) // 2 + np.minimum(column, row)]
    root = xp.where(row == column, xp.exp(xp.where(row == column, entries, 0.0)), xp.where(row > column, entries, 0.0))
    return xp.sum(root[..., :, None, :] * root[..., None, :, :], axis=-1)


def _to_root(xp: Any, x: Array) -> Array:
    row, column = np.tril_indices(x.shape[-1])
    entries = xp.cholesky(x)[..., row, column]
    return xp.where(row == column, xp.log(xp.abs(entries)), entries)


def _positive_definite(latent: Latent, free: Node) -> Transform:
    """The Cholesky factor, with logs on its diagonal."""
    size, width = latent.shape[0], free.size // latent.rows
    row, column = np.tril_indices(size)
    powers = g.constant(np.repeat(np.where(row == column, size + 1 - row, 0), latent.rows))
    value = opaque("from_root", _from_root, [Value(free, (width,))], latent.shape).node
    inverse = opaque("to_root", _to_root, [Value(latent.leaf, latent.shape)], (width,)).node
    logarithmic, constant = np.repeat(row == column, latent.rows), latent.rows * size * math.log(2)
    return Transform(value, g.apply("*", powers, free), inverse, g.literal(1), logarithmic, constant)


def _zero_sum(latent: Latent, free: Node) -> Transform:
    """An orthonormal basis, by a reflection that leaves each coordinate close to its own element.

    The density is of the n - 1 differences, whose Jacobian in such a basis is the root of n.
    """
    rows, size, row = latent.rows, latent.shape[0], np.arange(free.size) % latent.rows
    if size == 1:
        return Transform(g.literal(0, rows), g.literal(0), g.take(latent.leaf, row), g.literal(1))
    last, share = g.apply("*", g.reduce("sum", free, size - 1), -(size**-0.5)), 1 / (size**0.5 + 1)
    value = g.concat([g.apply("+", free, g.take(g.apply("*", last, share), row)), last])
    x = g.apply(
        "-", latent.leaf, g.take(g.apply("/", g.reduce("sum", latent.leaf, size), size), np.arange(rows * size) % rows)
    )
    inverse = g.apply("-", g.take(x, np.arange(free.size)), g.apply("*", g.take(x, free.size + row), share))
    return Transform(value, g.literal(0), inverse, g.literal(1), log_constant=0.5 * rows * math.log(size))


_TRANSFORMS = {INTERVAL: _interval, SIMPLEX: _simplex, POSITIVE_DEFINITE: _positive_definite, ZERO_SUM: _zero_sum}


def transform(latent: Latent, free: Node) -> Transform:
    """The map from the coordinates `free` to a latent's values, which its support selects."""
    if latent.discrete or latent.tied:
        return Transform(free, g.literal(0), latent.leaf, g.literal(1))
    return _TRANSFORMS[latent.support](latent, free)


class Coordinates:
    """One vector of coordinates for some latents. Discrete unknowns are their own coordinates."""

    def __init__(self, latents: Sequence[Latent]) -> None:
        self.latents = tuple(latents)
        ends = np.cumsum([0] + [dimension(latent) for latent in latents])
        whole = bool(latents) and all(latent.discrete for latent in latents)
        self.leaf = Leaf("coordinates", int(ends[-1]), ranges.union(p.leaf.range for p in latents) if whole else REAL)
        self.places = {latent: np.arange(ends[k], ends[k + 1]) for k, latent in enumerate(latents)}
        self.transforms = {latent: transform(latent, g.take(self.leaf, at)) for latent, at in self.places.items()}

    @property
    def values(self) -> dict[Leaf, Node]:
        return {latent.leaf: own.value for latent, own in self.transforms.items()}

    @property
    def inverse(self) -> Node:
        return g.concat([own.inverse for own in self.transforms.values()])

    @property
    def inside(self) -> Node:
        return g.all_of(g.reduce("min", own.inside, own.inside.size) for own in self.transforms.values())

    @property
    def logarithmic(self) -> np.ndarray:
        """With the axes (data set, coordinate), of which the first has length 1 unless the data sets differ."""
        flags = [np.atleast_2d(own.logarithmic) for own in self.transforms.values()]
        found = np.zeros((max(map(len, flags), default=1), self.leaf.size), bool)
        for at, own in zip(self.places.values(), flags, strict=True):
            found[:, at] = own
        return found

    def terms(self, terms: Sequence[Node]) -> list[Node]:
        """Log-density terms in these coordinates, Jacobians included."""
        return [*map(g.Substitution(self.values), terms), *(own.log_jacobian for own in self.transforms.values())]
