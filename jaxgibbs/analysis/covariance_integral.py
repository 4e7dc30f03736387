"""A latent Gaussian process under normal noise, integrated out by its covariance matrix, which is never inverted.

The process x has the mean m and the covariance C. If each observation reads one cell, the data are worth one
observation c of each cell with the precision r^2, which is 0 for a cell that none reads. With B = I + r C r and z = r
(c - m), the integral over x is the likelihood at c times exp(-z' inverse(B) z / 2) / sqrt(det B). No eigenvalue of B is
below 1, so it factorises safely (Rasmussen and Williams 2006, section 3.4).

The block's other unknowns b, such as the coefficients of a trend, enter c and m linearly. So that integral is normal in
them, and they are integrated out after x. A *design* is the matrix whose product with (b, 1) gives such a vector.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgibbs.analysis.gaussian import NormalConditional, Quadratic, cells_by_leaf
from jaxgibbs.analysis.latents import Declined
from jaxgibbs.analysis.marginalization import Marginalization, Tables
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.graph.symbolic import SYMBOLIC, covariance_behind
from jaxgibbs.library import matrices
from jaxgibbs.library.backend import JAX
from jaxgibbs.library.records import Array
from jaxgibbs.numerics import dense
from jaxgibbs.numerics.random_stream import RandomStream


class _Process(NamedTuple):
    """The process, and what stands for its data. The first axis runs over the rows of its statement."""

    covariance: Array  # C
    prior_root: Array  # its Cholesky factor, which is NaN if it is no covariance matrix
    mean: Array  # the design of m
    centre: Array  # the design of c
    weight: Array  # r
    matrix: Array  # B
    root: Array  # its Cholesky factor
    within: Array  # of (b, 1), in the sum of squares that is left at x = c

    def solved(self, columns: Array) -> Array:
        """inverse(B) times some columns."""
        return dense.solve_lower(jnp, self.root, dense.solve_lower(jnp, self.root, columns), transpose=True)

    def coefficients(self, normal: Array) -> tuple[Array, Array]:
        """The draw of (b, 1) that standard normal draws stand for, and the log determinant of the precision of b."""
        one = jnp.ones(1, normal.dtype)
        if not normal.size:
            return one, jnp.zeros((), normal.dtype)
        z = self.weight[..., None] * (self.centre - self.mean)
        a = lax.stop_gradient(self.solved(z))
        # z' inverse(B) z, in a form that is stationary in a, so that its slope need not pass through the factorisation.
        across = jnp.einsum("rip,riq->pq", a, z - 0.5 * self.matrix @ a)
        whole = self.within + across + across.T
        root = dense.cholesky(jnp, whole[:-1, :-1])
        white = normal[:, None] - dense.solve_lower(jnp, root, whole[:-1, -1:])
        drawn = dense.solve_lower(jnp, root, white, transpose=True)[:, 0]
        return jnp.concatenate([lax.stop_gradient(drawn), one]), 2 * jnp.sum(jnp.log(dense.diagonal(jnp, root)))


def _covariance(latent: Latent) -> Node:
    prior = latent.prior
    assert prior.law.distribution.normal_form and prior.x
    precision = prior.law.distribution.normal_form(SYMBOLIC, prior.x, *prior.law.parameters)[1]
    covariance = covariance_behind(precision) if precision.shape else None
    is_plain = not prior.mask and prior.x.flat(latent.rows) is latent.leaf
    if not covariance or not is_plain or any(latent.leaf in node.leaves for node in prior.law.parameters[0].nodes):
        raise Declined("its prior is not written with an unknown covariance matrix")
    return covariance.flat(latent.rows)


def _design(form: Quadratic, leaves: Sequence[Leaf]) -> Node:
    """Of a form's residual at x = 0, column after column."""
    size, columns = form.residual.size, []
    for leaf in leaves:
        parts = (part for part in form.slopes if part.node is leaf)
        placed = [
            g.segment(g.spread(p.weight, p.target.size), p.elements * size + p.target, leaf.size * size) for p in parts
        ]
        columns.append(g.add_all(placed, leaf.size * size))
    return g.concat([*columns, form.offset])


def _readings(form: Quadratic, leaf: Leaf) -> tuple[Index, Node] | None:
    """The cell of the process that each row of a form reads, and its coefficient; None if no row reads any."""
    if not (parts := [part for part in form.slopes if part.node is leaf]):
        return None
    cells = np.zeros(form.residual.size, int)
    for part in parts:
        cells[part.target] = part.elements
    if form.residual.size > form.rows or any((cells[part.target] != part.elements).any() for part in parts):
        raise Declined("an observation reads several of its cells")
    slopes = [g.segment(g.spread(part.weight, part.target.size), part.target, form.rows) for part in parts]
    return Index.of(cells), g.add_all(slopes)


class CovarianceIntegral(Marginalization):
    """Integrates out a normal block above the data, most of which is a vector with an unknown covariance matrix."""

    verb = "integrated out"

    def __init__(self, law: NormalConditional) -> None:
        self.latents, process = law.latents, max(law.latents, key=lambda latent: latent.leaf.size)
        self._leaf, self._rows, self._width = process.leaf, process.rows, math.prod(process.shape)
        self._others, priors = [leaf for leaf in law.leaves if leaf is not self._leaf], {p.prior for p in law.latents}
        self._count = law.size - self._leaf.size
        if any(own.weights or own.totals or not (own.factor.observed or own.factor in priors) for own in law.factors):
            raise Declined("it is not right above normal data")
        if any(latent.prior.law.distribution.field for latent in law.latents):
            raise Declined("its prior is not written with an unknown covariance matrix")
        if self._count > self._width:
            raise Declined("it is not mostly one process")
        (prior,) = (own.form for own in law.factors if own.factor is process.prior)
        self._nodes = [_covariance(process), _design(prior, self._others)]
        others = [own for own in law.factors if own.factor is not process.prior]
        self._densities = [own.factor.density for own in others]
        self._forms: list[tuple[int, Index | None]] = []  # the rows of each, and the cells of x that they read
        for own in others:
            readings = _readings(own.form, self._leaf)
            self._forms.append((own.form.rows, readings and readings[0]))
            self._nodes += [_design(own.form, self._others), own.form.precision, *(readings[1:] if readings else ())]
        self.needs = [cells for _, cells in self._forms if cells]
        self.words = f"one normal draw of {law.size} cells, by their covariance matrix"

    def tables(self, terms: Sequence[Node], moving: frozenset[Leaf]) -> Tables:
        leaves = frozenset([self._leaf, *self._others])
        density = linear.varying_sum(self._densities, moving | leaves)
        return Tables([*self._nodes, density], [term for term in terms if term.leaves.isdisjoint(leaves)])

    def candidates(self, ev: Evaluator) -> Evaluator:
        return ev.given({latent.leaf: jnp.zeros(latent.leaf.size, ev.dtype) for latent in self.latents})

    def _by_row(self, x: Array) -> Array:
        """Columns of cells of x, with the axes (row, element, column)."""
        return x.reshape(-1, self._width, self._rows).T

    def _process(self, ev: Evaluator, tables: Tables) -> _Process:
        values, columns, size = map(ev, tables.nodes), self._count + 1, self._leaf.size
        covariance = next(values).reshape(-1, self._rows).T.reshape(self._rows, self._width, self._width)
        mean = -self._by_row(next(values))
        information, pull = jnp.zeros(size, ev.dtype), jnp.zeros((columns, size), ev.dtype)
        within = jnp.zeros((columns, columns), ev.dtype)
        for rows, cells in self._forms:
            design, precision = next(values).reshape(columns, -1, rows), next(values)
            weighted = jnp.sum(design[:, :, None] * precision.reshape(design.shape[1], -1, rows), axis=1)
            within += dense.product(jnp, weighted.reshape(columns, -1), design.reshape(columns, -1).T)
            if cells:
                slope = next(values)
                information += ev.segment(precision * slope * slope, cells, size)
                pull -= ev.segment(weighted[:, 0] * slope, cells, size)
        is_read = information != 0
        information = jnp.where(is_read, information, 1.0)
        within -= dense.product(jnp, pull / information, pull.T)
        centre = self._by_row(pull / information)
        weight = self._by_row(jnp.where(is_read, jnp.sqrt(information), 0.0))[..., 0]
        matrix = weight[:, :, None] * covariance * weight[:, None, :] + jnp.eye(self._width, dtype=ev.dtype)
        prior_root, root = matrices.checked_root(JAX, lax.stop_gradient(covariance)), dense.cholesky(jnp, matrix)
        return _Process(covariance, prior_root, mean, centre, weight, matrix, lax.stop_gradient(root), within)

    def _values(self, x: Array, b: Array) -> dict[Leaf, Array]:
        return {self._leaf: x.T.ravel()} | cells_by_leaf(self._others, b)

    def log_marginal(self, ev: Evaluator, tables: Tables) -> Array:
        """The integrand is stationary in b at its mean, so the gradient need not go back through the solve for that."""
        own = self._process(ev, tables)
        b, log_determinant = own.coefficients(jnp.zeros(self._count, ev.dtype))
        centre, mean = JAX.total(own.centre * b), JAX.total(own.mean * b)
        quadratic = matrices.inverse_quadratic(JAX, own.matrix, own.root, own.weight * (centre - mean))
        log_determinant += jnp.sum(matrices.log_determinant(JAX, own.matrix, own.root))
        value = ev.given(self._values(centre, b))(tables.nodes[-1])[0] - 0.5 * (jnp.sum(quadratic) + log_determinant)
        return jnp.where(jnp.isfinite(own.prior_root[:, -1, -1]).all(), value, jnp.nan)

    def cost(self, tables: Tables) -> float:
        columns, width = self._count + 1, self._width
        each = 2 * matrices.work("cholesky", ((width, width),)) + columns * width**2
        return self._rows * each + columns**2 * sum(rows for rows, _ in self._forms)

    def draw(self, ev: Evaluator, tables: Tables, noise: RandomStream) -> dict[Leaf, Array]:
        """Given b, x is a draw from its prior plus the kriged gap between the data and that draw's simulated data."""
        own, normal = self._process(ev, tables), noise.normal((2, self._rows, self._width))
        b, _ = own.coefficients(noise.normal((self._count,)) if self._count else normal[0, 0, :0])
        x = JAX.total(own.mean * b) + JAX.total(own.prior_root * normal[0, :, None, :])
        gap = own.solved((own.weight * (JAX.total(own.centre * b) - x) - normal[1])[..., None])[..., 0]
        return self._values(x + JAX.total(own.covariance * (own.weight * gap)[:, None, :]), b)
