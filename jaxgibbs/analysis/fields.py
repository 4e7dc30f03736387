"""Gaussian Markov random fields, such as CAR priors, as sparse quadratic forms, and coordinates for a sum of 0."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.analysis.neighbours import Shear
from jaxgibbs.analysis.transforms import Coordinates
from jaxgibbs.compiler.calls import DistributionCall
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.graph.symbolic import Value, lift
from jaxgibbs.library.supports import INTERVAL, ZERO_SUM


def is_field(latent: Latent) -> bool:
    """Whether it is all the unknown cells of some Markov random fields."""
    return latent.prior.law.distribution.field is not None and bool(latent.shape)


def areas_of(latent: Latent) -> np.ndarray:
    """The area of each element of a field's row. Those that the prior holds at 0 are no unknowns."""
    law = latent.prior.law
    return np.setdiff1d(np.arange(law.shape[0]), law.distribution.zeros)


def on_map(latent: Latent, cells: Node) -> Value:
    """A value for each of a field's unknown cells, with 0 for its other areas."""
    shape, at = latent.prior.law.shape, (areas_of(latent)[:, None] * latent.rows + np.arange(latent.rows)).ravel()
    others = np.setdiff1d(np.arange(shape[0] * latent.rows), at)
    return Value(g.merge([(cells, at), (g.literal(0), others)]), shape)


def dependence_leaves(latent: Latent) -> frozenset[Leaf]:
    """The unknowns in a field's gamma."""
    nodes = _parameters(latent.prior.law)[2].nodes if is_field(latent) else []
    return frozenset().union(*(node.leaves for node in nodes))


def _parameters(law: DistributionCall) -> tuple[Value, Value, Value]:
    """The mean, the precision and the dependence."""
    field, own = law.distribution.field, law.parameters
    assert field
    mean = Value(g.literal(0, field.areas.size), law.shape) if field.mean is None else own[field.mean]
    return mean, own[field.precision], lift(1.0) if field.dependence is None else own[field.dependence]


def contrasts(law: DistributionCall, x: Value, rows: int) -> tuple[Node, Node]:
    """Residuals r and weights p, some of which may be negative, such that the density is exp(-sum(p r^2) / 2)."""
    field, (mean, t, gamma) = law.distribution.field, _parameters(law)
    assert field
    areas, r = field.areas, x if field.mean is None else x - mean
    parts = [(r[..., areas.first] - r[..., areas.second], t * gamma * areas.weights)] if areas.weights.size else []
    if field.dependence is not None:
        parts.append((r, t * field.diagonal - t * gamma * areas.totals()))
    residuals, weights = zip(*parts, strict=True)
    return g.concat([own.flat(rows) for own in residuals]), g.concat([own.flat(rows) for own in weights])


def prior_moments(latent: Latent) -> tuple[Node, Node]:
    """The mean of each cell of a field, and its precision given the others. A flat one gets a small precision."""
    field, (mean, t, _) = latent.prior.law.distribution.field, _parameters(latent.prior.law)
    assert field
    diagonal, at = np.where(field.diagonal > 0, field.diagonal, 1e-3 * field.diagonal.max()), areas_of(latent)
    return mean[..., at].flat(latent.rows), (t * diagonal[at]).flat(latent.rows)


def given_neighbours(latent: Latent, neighbours: Node) -> tuple[Node, Node]:
    """A share s and a level c, such that a cell with the mean m expects s m + c if its neighbours are at some values.

    That takes their means to be its own.
    """
    field, rows = latent.prior.law.distribution.field, latent.rows
    assert field
    gamma, entries = _parameters(latent.prior.law)[2], field.areas.matrix().tocoo()
    scale, at = 1 / np.where(field.diagonal > 0, field.diagonal, 1), areas_of(latent)
    terms = on_map(latent, neighbours)[..., entries.col] * (entries.data * scale[entries.row])
    targets = (entries.row[:, None] * rows + np.arange(rows)).ravel()
    averages = Value(g.segment(terms.flat(rows), targets, scale.size * rows), scale.shape)
    return (1 - gamma * (field.areas.totals() * scale)[at]).flat(rows), (gamma * averages[..., at]).flat(rows)


def shear(latent: Latent, first: int, precisions: Node) -> Shear | None:
    """For a field whose cells are whitened one by one, with these precisions. None if it has negative weights."""
    field, rows, at = latent.prior.law.distribution.field, latent.rows, areas_of(latent)
    assert field
    if not field.areas.weights.size or (field.areas.weights < 0).any():
        return None
    (_, t, gamma), diagonal = _parameters(latent.prior.law), np.where(field.diagonal > 0, field.diagonal, 1)[at]
    weights = sparse.csr_array(sparse.kron(field.areas.matrix()[at][:, at], sparse.eye_array(rows), format="csr"))
    return Shear(first, weights, np.repeat(diagonal, rows), g.apply("/", (t * gamma * diagonal).flat(rows), precisions))


def row_means(cells: Node, rows: int) -> Node:
    return g.apply("*", g.reduce("sum", cells, cells.size // rows), rows / cells.size)


def centred(cells: Node, rows: int) -> Node:
    """Less the mean of each row."""
    return g.apply("-", cells, g.take(row_means(cells, rows), np.arange(cells.size) % rows))


class Pinned:
    """A field that adds up to 0, in terms of its cells' differences from the last one.

    In those the prior is as sparse as before, as it sees no level. Its children read them less their mean.
    """

    def __init__(self, latent: Latent) -> None:
        rows, self.leaf = latent.rows, Leaf(latent.name, latent.leaf.size - latent.rows)
        self.levels = g.concat([self.leaf, g.literal(0, rows)])
        mean = g.apply("*", g.reduce("sum", self.leaf, self.leaf.size // rows), rows / latent.leaf.size)
        self.value = g.apply("-", self.levels, g.take(mean, np.arange(latent.leaf.size) % rows))


class Uncentred(Coordinates):
    """Coordinates in which a field that adds up to 0 has one for each cell, and is those less their mean.

    So each coordinate stays with its area, and `local` gives the values as if there were no constraint. The density
    does not see that mean, so whoever moves the coordinates must give it a law, and draw it from that beforehand.
    """

    def __init__(self, latents: Sequence[Latent]) -> None:
        loose = {p: replace(p, support=INTERVAL) if p.support == ZERO_SUM else p for p in latents}
        super().__init__(list(loose.values()))
        self.latents = tuple(latents)
        self.places = {latent: self.places[own] for latent, own in loose.items()}
        self.transforms = {latent: self.transforms[own] for latent, own in loose.items()}
        self.local, self.centred = self.values, [latent for latent in latents if latent.support == ZERO_SUM]
        for latent in self.centred:
            value, inverse = (centred(cells, latent.rows) for cells in (self.local[latent.leaf], latent.leaf))
            self.transforms[latent] = replace(self.transforms[latent], value=value, inverse=inverse)

    def set_law(self, latent: Latent, precision: Node) -> None:
        """Makes the mean of each row's coordinates normal about 0. The precision may read any unknowns but these."""
        squares = g.apply("*", precision, g.apply("square", row_means(self.local[latent.leaf], latent.rows)))
        density = g.apply("*", 0.5, g.apply("-", g.apply("log", precision), squares))
        self.transforms[latent] = replace(self.transforms[latent], log_jacobian=density)
