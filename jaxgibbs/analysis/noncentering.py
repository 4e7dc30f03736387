"""Interweaves the centred and the non-centred form of random effects, for the gradient block.

Warm-up stands a normal observation, with information i and pull h, in for the data below each effect. Their priors and
these make the effects jointly normal given the other unknowns, and the coordinates are those that whiten that law. For
an effect with prior mean m and precision t this is u = (t m + h) / (t + i) + z / sqrt(t + i): non-centred with no data,
centred with much, and close to standard normal whatever t is, so that no funnel remains. For a short vector of effects
the information is a matrix.

An effect for each row, whose mean adds up crossed effects, would make that law dear to factorise. Such *residuals* are
whitened by the formula above, after the effects in their means. Those see each residual as an observation h / i with
the precision t i / (t + i), in groups that are cheap to factorise, each with the other groups at their typical values.

Where data see only the sum of many effects and a few other unknowns, as in `avg + dev[i]`, the stand-ins observe that
sum. The effects then follow those unknowns, which could otherwise hardly move.

A Markov field has its sparse prior in that law where this is cheap to factorise, as along a chain. On a map each cell
has its prior given typical values of its neighbours, which costs no factorisation and still changes the volume with t
about as the posterior does. If data see only its sum with independent effects, as in a convolution (BYM) prior, those
are residuals whose stand-ins observe the sum.

`effect_choice.py` decides which latents get these coordinates, and `stand_ins.py` fits the stand-ins.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.analysis import fields
from jaxgibbs.analysis.effect_priors import NearNormal
from jaxgibbs.analysis.fields import Uncentred, is_field
from jaxgibbs.analysis.gaussian import NormalSystem, Quadratic, quadratic
from jaxgibbs.analysis.latents import Declined, by_variable, leaves_of
from jaxgibbs.analysis.neighbours import Shear
from jaxgibbs.analysis.sparse_cholesky import CholeskyFactor, SparseCholesky
from jaxgibbs.analysis.spectral import SpectralFactor, Spectrum, find_pencil
from jaxgibbs.analysis.stand_ins import StandIns, StandInTuner, count_pairs
from jaxgibbs.analysis.transforms import Coordinates
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.graph.symbolic import Value
from jaxgibbs.library.records import POSITIVE, Array
from jaxgibbs.numerics import dense
from jaxgibbs.numerics.elementary import log
from jaxgibbs.numerics.random_stream import RandomStream

_WIDEST_VECTOR = 10  # for which a window has enough probes to measure a matrix
MANY_EFFECTS = 160  # effects, above which the preconditioner no longer learns how each moves with the other unknowns
_TYPICAL_MODE = 0.8  # about the geometric mean of the eigenvalues of a planar map's precision, over its diagonal
_NEAR_ZERO = -5.0  # a coordinate at which a logit is about a log


def vector_width(latent: Latent) -> int:
    """The length of the vectors for which its prior has a precision matrix. 1 for scalars and for a field."""
    return 1 if is_field(latent) else latent.leaf.size // latent.rows


@dataclass(frozen=True)
class Roots:
    """The nodes from which the coordinates are made. The `matrix` has three parts, then the shears' shares
    and the residuals' laws. Where a spectrum takes the place of the Cholesky factor, it has only the scale.
    """

    cholesky: SparseCholesky
    matrix: list[Node | None]
    shift: Node


class WithResiduals:
    """As a `CholeskyFactor`, for effects of which the last are independent given the others."""

    def __init__(self, factor: CholeskyFactor, ev: Evaluator, leaf: Leaf, precision: Node, shift: Node) -> None:
        self._factor, self._ev, self._leaf, self._shift = factor, ev, leaf, shift
        self._root, self._first = jax.lax.rsqrt(ev(precision)), leaf.size - precision.size
        self.log_determinant = factor.log_determinant + jnp.sum(log(ev(precision)))

    def _expected(self, x: Array) -> Array:
        return self._ev.given({self._leaf: x})(self._shift) * self._root

    def unwhiten(self, normal: Array) -> Array:
        above, own = jnp.split(normal, [self._first])
        above = self._factor.unwhiten(above)
        expected = self._expected(jnp.concatenate([above, jnp.zeros_like(own)]))
        return jnp.concatenate([above, (expected + own) * self._root])

    def whiten(self, x: Array) -> Array:
        own = x[self._first :] / self._root - self._expected(x)
        return jnp.concatenate([self._factor.whiten(x[: self._first]), own])


class Sheared:
    """As a `CholeskyFactor`, after the shears of fields, each of which comes with the value of its `share`."""

    def __init__(self, factor: CholeskyFactor | WithResiduals, ev: Evaluator, shears: Mapping[Shear, Array]) -> None:
        self._factor, self._ev, self._shears, self.log_determinant = factor, ev, shears, factor.log_determinant

    def unwhiten(self, normal: Array) -> Array:
        for shear, share in self._shears.items():
            normal = shear.apply(self._ev, share, normal)
        return self._factor.unwhiten(normal)

    def whiten(self, x: Array) -> Array:
        normal = self._factor.whiten(x)
        for shear, share in self._shears.items():
            normal = shear.undo(self._ev, share, normal)
        return normal


class Effects:
    """Some random effects, and the map between them and their whitened coordinates.

    `leaf` holds the effects' coordinates as their priors see them, and `probed` as their children do. The slope of the
    log density in `probed` is then that of the likelihood alone. The stand-ins observe each effect plus what is `added`
    to it. Unless `is_sparse`, the cells of a field are whitened one by one.
    """

    def __init__(
        self,
        priors: Mapping[Latent, NearNormal],
        residuals: Sequence[Latent] = (),
        added: Mapping[Latent, Node] | None = None,
        is_sparse: bool = True,
    ) -> None:
        self.is_cell_by_cell = not is_sparse
        above = Uncentred([latent for latent in priors if latent not in residuals])
        self.latents, self.leaves, self._priors = [*above.latents, *residuals], leaves_of(priors), priors
        self.own, self.seen = Uncentred(self.latents), Uncentred(self.latents)
        self.leaf, self.probed, self.size = self.own.leaf, self.seen.leaf, self.own.leaf.size
        # For each latent of vectors, its cells with the axes (row, element).
        # JAX remembers the width that it first gave an int64 array, and a kernel serves both precisions.
        self._places = {latent: at.astype(np.int32) for latent, at in self.own.places.items()}
        self._vectors = {
            p: self._places[p].reshape(-1, p.rows).T for p in self.latents if 1 < vector_width(p) <= _WIDEST_VECTOR
        }
        self._leaves = StandIns(
            Leaf("information", self.size, POSITIVE),
            Leaf("pull", self.size),
            Leaf("correlations", count_pairs(self._vectors)),
            Leaf("typical effect", self.size),
            Leaf("typical precision", self.size, POSITIVE),
        )
        self._added = g.concat([(added or {}).get(p) or g.literal(0, at.size) for p, at in self._places.items()])
        forms = self._stand_in_forms(above)
        forms += (prior_forms := [self._prior_form(latent, above, is_sparse) for latent in above.latents])
        for latent in residuals:
            forms += self._seen_from_above(latent, above, forms)
        system = NormalSystem(forms, [above.leaf])
        shift = g.apply("+", system.shift, g.take(self._leaves.pull, np.arange(above.leaf.size)))
        self._shears = [
            shear
            for p, at in above.places.items()
            if is_field(p) and not is_sparse and (shear := fields.shear(p, int(at[0]), _cell_precisions(forms, at)))
        ]
        shares = [shear.share for shear in self._shears]
        self._precisions = g.concat([_diagonal(latent, priors[latent].precision) for latent in self.latents])
        pencil = find_pencil(prior_forms, self._precisions, system.cholesky) if is_sparse and not residuals else None
        matrix = [*system.matrix, *shares, *self._residual_laws(residuals)]
        self.system = Roots(system.cholesky, [pencil.scale] if pencil else matrix, shift)
        self.needs: list[Node | Index] = [self._precisions, self._added, *([] if pencil else system.cholesky.tables)]
        if pencil:
            sizes = zip(Spectrum._fields, [self.size**2] * 3 + [self.size] * 2, strict=True)
            self._leaves = self._leaves._replace(spectrum=Spectrum._make(Leaf(*own) for own in sizes))
        self._levels = {latent: _level_precision(forms, above, latent) for latent in above.centred}
        for latent, precision in self._levels.items():
            self.own.set_law(latent, precision)
        self.needs += [*self._levels.values(), *(node for shear in self._shears for node in shear.needs)]
        passed_on = [p for p in above.latents if is_field(p) and p.leaf in self._added.leaves]
        self.tuner = StandInTuner(self._places, self._vectors, passed_on, self._added, self._precisions, pencil)

    def _prior_form(self, latent: Latent, above: Uncentred, is_sparse: bool) -> Quadratic:
        placed, cells = g.Substitution(above.local), g.take(above.leaf, above.places[latent])
        mean, precision = placed(self._priors[latent].mean), self._priors[latent].precision
        if not is_field(latent):
            return quadratic(g.apply("-", cells, mean), precision, latent.rows, above.leaf.leaves)
        if is_sparse:
            law = latent.prior.law.mapped(placed)
            residual, precision = fields.contrasts(law, fields.on_map(latent, cells), latent.rows)
        else:
            share, level = fields.given_neighbours(latent, g.take(self._leaves.effect, above.places[latent]))
            # The neighbours shrink with a small standard deviation, or their distance in its units would have no bound.
            rows = np.arange(cells.size) % latent.rows
            ratio = g.apply("/", g.take(precision, rows), g.take(self._leaves.precision, above.places[latent][rows]))
            level = g.apply("*", level, g.apply("sqrt", g.apply("/", 2, g.apply("+", 1, ratio))))
            residual = g.apply("-", cells, g.apply("+", g.apply("*", share, mean), level))
            precision = g.apply("*", _TYPICAL_MODE, precision)
        return quadratic(residual, precision, residual.size, above.leaf.leaves)

    def _stand_in_forms(self, above: Coordinates) -> list[Quadratic]:
        """Their pull is added to the shift apart, as a singular information matrix has no centre."""
        information, forms, first = self._leaves.information, [], 0

        def observed(at: np.ndarray) -> Node:
            return g.apply("+", g.take(above.leaf, at), g.take(self._added, at))

        if scalars := [at for latent, at in above.places.items() if latent not in self._vectors]:
            at = np.concatenate(scalars)
            forms.append(quadratic(observed(at), g.take(information, at), at.size, above.leaf.leaves))
        for latent, cells in self._vectors.items():
            (rows, width), root = cells.shape, g.apply("sqrt", information)
            a, b, row = np.indices((width, width, rows))
            stored = first + (row * width + np.maximum(a, b)) * width + np.minimum(a, b)
            unit = g.apply("ifelse", g.constant(a == b), 1, g.take(self._leaves.correlations, stored))
            matrix = g.apply("*", unit, g.apply("*", g.take(root, cells[row, a]), g.take(root, cells[row, b])))
            forms.append(quadratic(observed(above.places[latent]), matrix, rows, above.leaf.leaves))
            first += stored.size
        return forms

    def _seen_from_above(self, latent: Latent, above: Uncentred, others: list[Quadratic]) -> list[Quadratic]:
        """Some residuals as observations of each group of the effects in their means."""
        own, mean = self._leaves, g.apply("+", self._priors[latent].mean, g.take(self._added, self._places[latent]))
        i, h, t = (g.take(leaf, self.own.places[latent]) for leaf in (own.information, own.pull, own.precision))
        if any(is_field(p) and p.leaf in mean.leaves for p in above.latents):  # the two variances trade off
            t = self._priors[latent].precision
        observed, precision = g.apply("/", h, i), g.apply("/", g.apply("*", t, i), g.apply("+", t, i))

        def form(group: Sequence[Latent]) -> Quadratic:
            cells = [(g.take(above.leaf if p in group else own.effect, at), at) for p, at in above.places.items()]
            residual = g.Substitution({above.leaf: g.merge(cells)})(g.Substitution(above.local)(mean))
            return quadratic(g.apply("-", residual, observed), precision, latent.rows, above.leaf.leaves)

        def is_cheap(group: Sequence[Latent]) -> bool:
            with contextlib.suppress(Declined):
                plan = NormalSystem([*others, form(group)], [above.leaf]).cholesky
                return plan.dense.size <= dense.SMALL and plan.sizes[0] <= latent.rows
            return False

        groups: list[list[Latent]] = [[]]
        for parents in by_variable(p for p in above.latents if p.leaf in mean.leaves):
            if not groups[0] or is_cheap(groups[0] + parents):
                groups[0] += parents
            else:
                groups.append(parents)
        return [form(group) for group in groups]

    def _residual_laws(self, residuals: Sequence[Latent]) -> list[Node]:
        """t + i and t m + h, less i times what is added."""
        if not residuals:
            return []
        at = np.concatenate([self.own.places[latent] for latent in residuals])
        t, m = (g.concat([getattr(self._priors[p], part) for p in residuals]) for part in ("precision", "mean"))
        i, h, added = (g.take(node, at) for node in (self._leaves.information, self._leaves.pull, self._added))
        return [g.apply("+", t, i), g.apply("+", g.apply("product", t, m), g.apply("-", h, g.apply("*", i, added)))]

    def scale_powers(self, placed: g.Substitution, others: Leaf) -> np.ndarray | None:
        """For each of the `others`, the slope in it of the log standard deviation of the effects that it scales most.

        None but on a large map. These only guide a change of coordinates, which is exact whatever they are.
        A field's scale gets 0: its cells are only roughly whitened, which ties it down however small it is.
        """
        precisions = placed(self._precisions)
        if not self.is_cell_by_cell or others not in precisions.leaves or others.size > MANY_EFFECTS:
            return None

        def logs(x: np.ndarray) -> np.ndarray:
            values = {leaf: np.ones(leaf.size) for leaf in precisions.leaves} | {others: x}
            return -0.5 * np.log(Evaluator.on_host(values, 0)(precisions)).ravel()

        in_fields = np.concatenate([at for latent, at in self._places.items() if is_field(latent)])
        low = np.full(others.size, _NEAR_ZERO)
        with np.errstate(all="ignore"):
            base = logs(low)
            slopes = (np.nan_to_num(logs(low + step) - base).clip(-1, 1).round(1) for step in np.eye(others.size))
            powers = np.array([0.0 if own[in_fields].any() else own[np.abs(own).argmax()] for own in slopes])
        return powers if powers.any() else None

    def leaf_values(self, stand_ins: StandIns) -> dict[Leaf, Any]:
        pairs = zip(jax.tree.leaves(self._leaves), jax.tree.leaves(stand_ins), strict=True)
        return {leaf: jnp.broadcast_to(x, (leaf.size,)) for leaf, x in pairs}

    def factors(self, ev: Evaluator, roots: Sequence[Any]) -> Sheared | SpectralFactor:
        """`roots` are the system's, in whichever coordinates `ev` knows."""
        if self._leaves.spectrum:
            return SpectralFactor(Spectrum._make(map(ev, self._leaves.spectrum)), *map(ev, roots))
        factor = CholeskyFactor(self.system.cholesky, ev, [root and ev(root) for root in roots[:3]], ev(roots[-1]))
        shares, laws = dict(zip(self._shears, map(ev, roots[3:]), strict=False)), roots[3 + len(self._shears) : -1]
        return Sheared(WithResiduals(factor, ev, self.leaf, *laws) if laws else factor, ev, shares)

    def with_levels(self, ev: Evaluator, x: Array, noise: RandomStream) -> Array:
        """Coordinates that end in the effects', with a fresh mean for those of each field that adds up to 0."""
        for latent, precision in self._levels.items():
            first, size = len(x) - self.size + int(self._places[latent][0]), latent.leaf.size
            levels = jnp.tile(noise.normal((latent.rows,)) * jax.lax.rsqrt(ev(precision)), size // latent.rows)
            x = jnp.concatenate([x[:first], x[first : first + size] + levels, x[first + size :]])
        return x

    def without_levels(self, x: Array) -> Array:
        """Undoes `with_levels`."""
        for latent in self._levels:
            first, size = len(x) - self.size + int(self._places[latent][0]), latent.leaf.size
            cells = x[first : first + size].reshape(-1, latent.rows)
            x = jnp.concatenate([x[:first], (cells - cells.mean(axis=0)).ravel(), x[first + size :]])
        return x


def _cell_precisions(forms: Sequence[Quadratic], cells: np.ndarray) -> Node:
    """Those which the forms of scalar residuals give to some adjacent cells, each given all others."""
    parts = []
    for form in (form for form in forms if form.precision.size == form.residual.size):
        for part in form.slopes:
            if (own := np.flatnonzero(np.isin(part.elements, cells))).size:
                weight = part.weight if part.weight.size == 1 else g.take(part.weight, own)
                terms = g.apply("*", g.apply("square", weight), g.take(form.precision, part.target[own]))
                parts.append(linear.Part.whole(terms, part.elements[own] - cells[0]))
    return linear.add_up(parts, cells.size)


def _level_precision(forms: Sequence[Quadratic], above: Coordinates, latent: Latent) -> Node:
    """That which the forms give to a shift of one row of a field, so that the shift is as wide as other coordinates."""
    ones, terms = g.constant(np.isin(np.arange(above.leaf.size), above.places[latent])), []
    for form in forms:
        shift = linear.add_up([replace(part, node=ones) for part in form.slopes], form.residual.size)
        if shift.leaves or g.value_of(shift).any():
            terms.append(replace(form, residual=shift).log_density)
    moving = frozenset().union(*(term.leaves for term in terms))
    parts = linear.split(map(linear.Part.whole, terms), moving)
    return g.apply("*", linear.add_up([*parts[0], *parts[1]], 1), -2 / latent.rows)


def _diagonal(latent: Latent, precision: Node) -> Node:
    if is_field(latent):
        return precision
    length = vector_width(latent)
    return Value(precision, (length, length)).rearranged(np.arange(length) * (length + 1)).node
