"""Whitens random effects that have one unknown scale, with no factorisation in each gradient.

Their precision matrix is then Q(t) = B + t A, where A is fixed and B changes only with the stand-ins. At a typical t0,
let W' Q(t0) W = I and t0 W' A W = E diag(s) E'. The columns of V = W E diagonalise Q(t) for every t, to the entries
d = 1 - s + s t / t0. So effects with the shift h are V (V' h / d + E' z / sqrt(d)) for standard normal z: a few
products with stored matrices, where a sparse Cholesky factor and its gradient may take hundreds of short operations.

The turn by E' leaves W z at t0. Each coordinate so stays with its effect when warm-up finds other eigenvectors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.analysis.gaussian import Quadratic
from jaxgibbs.analysis.sparse_cholesky import SparseCholesky
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.nodes import Node
from jaxgibbs.library.records import Array
from jaxgibbs.numerics.elementary import log

MOST_CELLS = 128  # above which the matrices leave a core's cache, and weigh on each chain's state
_START = 400  # the operations that it costs to start one short loop
# The loops of a gradient: here, and in a Cholesky factor for each round with edges, and each dense or clique column.
_LOOPS, _ROUND_LOOPS, _COLUMN_LOOPS = 25, 50, 16


class Spectrum(NamedTuple):
    """The decomposition of Q(t), with its matrices flattened."""

    vectors: Array  # V
    inverse: Array  # of V
    turn: Array  # E
    fixed: Array  # 1 - s
    scaled: Array  # s / t0


@dataclass(frozen=True)
class Pencil:
    """The precision matrix `fixed` + t `scaled` of some effects' priors, where t is the `scale`."""

    scale: Node
    fixed: np.ndarray
    scaled: np.ndarray
    multiples: np.ndarray  # of t in each effect's own precision

    def spectrum(self, xp: ModuleType, information: Array, precisions: Array) -> Spectrum:
        """For stand-ins with this information, and typical `precisions` of the priors. Both may have leading axes."""
        cell, dtype = int(self.multiples.argmax()), information.dtype
        typical, least = precisions[..., cell, None] / float(self.multiples[cell]), 10 * np.finfo(dtype).eps
        scaled = typical[..., None] * xp.asarray(self.scaled, dtype)
        whole = xp.asarray(self.fixed, dtype) + scaled + information[..., None] * xp.eye(len(self.fixed), dtype=dtype)
        units = xp.sqrt(xp.diagonal(whole, axis1=-2, axis2=-1))[..., None]
        values, axes = xp.linalg.eigh(xp.nan_to_num(whole / units / units.mT))
        roots = xp.sqrt(xp.maximum(values, least))[..., None, :]
        root, inverse = (axes / roots) @ axes.mT / units, (axes * roots) @ axes.mT * units.mT
        shares, turn = xp.linalg.eigh(xp.nan_to_num(root.mT @ scaled @ root))
        flat = (x.reshape(*information.shape[:-1], -1) for x in (root @ turn, turn.mT @ inverse, turn))
        return Spectrum._make([*flat, xp.maximum(1 - shares, least), xp.maximum(shares, 0.0) / typical])


class SpectralFactor:
    """As a `CholeskyFactor`. The maps are each other's inverses, with this Jacobian, whatever Q really is."""

    def __init__(self, spectrum: Spectrum, scale: Array, shift: Array) -> None:
        self._vectors, self._inverse, self._turn = (x.reshape(shift.size, shift.size) for x in spectrum[:3])
        diagonal = spectrum.fixed + scale * spectrum.scaled
        self._root, self._shift = jax.lax.rsqrt(diagonal), shift @ self._vectors
        self.log_determinant = jnp.sum(log(diagonal))  # up to a constant

    def unwhiten(self, normal: Array) -> Array:
        return self._vectors @ ((self._shift * self._root + normal @ self._turn) * self._root)

    def whiten(self, x: Array) -> Array:
        return self._turn @ ((self._inverse @ x) / self._root - self._shift * self._root)


def _pays(plan: SparseCholesky) -> bool:
    """Whether four products with dense matrices cost less than a Cholesky factor with its gradient."""
    size, columns = plan.order.size, plan.dense.size + sum(width for width, _ in plan.cliques)
    loops = _ROUND_LOOPS * sum(bool(step.edges.size) for step in plan.rounds) + _COLUMN_LOOPS * columns
    return size <= MOST_CELLS and 4 * size**2 + _START * _LOOPS < plan.cost + _START * loops


def _is_known(node: Node) -> bool:
    """Whether data fix it, to the same finite values in every data set."""
    return not node.leaves and node.finite and g.value_of(node).ndim == 1


def _entries(parts: Sequence[linear.Part], shape: tuple[int, int]) -> np.ndarray:
    matrix = np.zeros(shape)
    for part in parts:
        np.add.at(matrix, (part.target, part.elements), g.value_of(part.weight))
    return matrix


def find_pencil(priors: Sequence[Quadratic], precisions: Node, plan: SparseCholesky) -> Pencil | None:
    """Of the forms of scalar effects' priors, if they have one unknown scale and a spectrum is cheaper than the `plan`.

    `precisions` has each effect's own.
    """
    slopes = [part for form in priors for part in form.slopes]
    if not _pays(plan) or any(form.precision.size != form.residual.size for form in priors):
        return None
    every = g.concat([precisions, *(form.precision for form in priors)])
    moving, others = linear.split([linear.Part.whole(every, np.arange(every.size))], every.leaves, thorough=True)
    scales, rest = {part.node for part in moving}, linear.add_up(others, every.size)
    if len(scales) != 1 or not all(map(_is_known, [rest, *(part.weight for part in (*slopes, *moving))])):
        return None
    (scale,), size = scales, precisions.size
    if scale.size != 1 or scale.range.lower < 0:
        return None
    fixed, scaled = g.value_of(rest), _entries(moving, (every.size, 1))[:, 0]
    if (fixed < 0).any() or (scaled < 0).any() or not scaled[:size].any():
        return None
    design = np.concatenate([_entries(form.slopes, (form.residual.size, size)) for form in priors])
    return Pencil(scale, (design.T * fixed[size:]) @ design, (design.T * scaled[size:]) @ design, scaled[:size])
