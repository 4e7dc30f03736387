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
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.analysis import fields
from jaxgibbs.analysis.confounding import confounded_part, shared_part
from jaxgibbs.analysis.cost import operations
from jaxgibbs.analysis.effect_priors import NearNormal, jointly_normal, near_normal
from jaxgibbs.analysis.fields import Uncentred, is_field
from jaxgibbs.analysis.gaussian import NormalSystem, Quadratic, quadratic
from jaxgibbs.analysis.latents import Declined, by_variable, leaves_of
from jaxgibbs.analysis.neighbours import Shear
from jaxgibbs.analysis.sparse_cholesky import CholeskyFactor, SparseCholesky
from jaxgibbs.analysis.transforms import Coordinates
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.index import Index
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.graph.symbolic import Value
from jaxgibbs.library.records import POSITIVE, Array
from jaxgibbs.mcmc import schedule
from jaxgibbs.mcmc.schedule import Clock
from jaxgibbs.numerics import dense
from jaxgibbs.numerics.elementary import log
from jaxgibbs.numerics.random_stream import RandomStream

FIRST_INFORMATION = 1e4  # enough for the centred form, which is the safe one far from equilibrium
_PROBE = 0.01  # in standard deviations
_WIDEST_VECTOR = 10  # for which a window has enough probes to measure a matrix
_MANY = 160  # effects, above which the preconditioner no longer learns how each moves with the other unknowns
_TYPICAL_MODE = 0.8  # about the geometric mean of the eigenvalues of a planar map's precision, over its diagonal
_NEAR_ZERO = -5.0  # a coordinate at which a logit is about a log
_LEAST_EIGENVALUE = 1e-4  # of a measured correlation matrix


class StandIns(NamedTuple):
    """The normal observation that stands in for the data below each effect."""

    information: Any
    pull: Any  # the slope of its log density at 0
    correlations: Any = 0.0  # the information matrix of each vector, scaled to a unit diagonal, less that diagonal
    effect: Any = 0.0  # a typical value
    precision: Any = 1.0  # a typical one of the prior


class Probes(NamedTuple):
    """Sums over a window of warm-up, for each effect, and then for each pair of effects in a vector."""

    effect: Any
    slope: Any  # of the likelihood
    curvature: Any
    log_precision: Any  # of the prior
    responses: Any  # the fall in one's slope, over the other's step
    steps: Any  # one's step over the other's
    probes: Any


def _width(latent: Latent) -> int:
    """Of the vectors that it has a precision matrix for."""
    return 1 if is_field(latent) else latent.leaf.size // latent.rows


def _last_level(priors: Mapping[Latent, NearNormal]) -> list[Latent]:
    """The independent scalar effects that are in no mean."""
    means = frozenset().union(*(own.mean.leaves for own in priors.values()))
    return [p for p in priors if _width(p) == 1 and not is_field(p) and p.leaf not in means]


def _residuals(priors: Mapping[Latent, NearNormal]) -> list[Latent]:
    """The scalar effects that are in no mean, and have others in theirs."""
    return [latent for latent in _last_level(priors) if priors[latent].mean.leaves & leaves_of(priors)]


def _convolutions(
    priors: Mapping[Latent, NearNormal], others: frozenset[Leaf], terms: Sequence[Node]
) -> dict[Latent, Node]:
    """The effects through whose sums alone data see a field, each with the field and the `others` added to it."""
    found: dict[Latent, Node] = {}
    below = [term for term in terms if not any(term in latent.prior.terms for latent in priors)]
    for field in filter(is_field, priors):
        for latent in (p for p in _last_level(priors) if p not in found and not Coordinates([p]).logarithmic.any()):
            if shared := shared_part(below, latent.leaf, field.leaf):
                found[latent] = g.apply("+", shared, confounded_part(below, latent.leaf, others) or 0)
                break
    return found


def _is_affordable(plan: SparseCholesky, latents: Sequence[Latent], most_work: float) -> bool:
    """A small corner costs about what the priors do. A larger one may cost `most_work` times as much."""
    return plan.dense.size <= dense.SMALL or plan.cost <= most_work * operations(p.prior.density for p in latents)


def _added(effects: Collection[Latent], others: frozenset[Leaf], terms: Sequence[Node]) -> dict[Latent, Node]:
    """The most numerous effects, and what some other unknowns add to each. Two sets would both make up for that."""
    most = max(effects, key=lambda latent: latent.leaf.size)
    if most.leaf.size <= _MANY or is_field(most) or Coordinates([most]).logarithmic.any():
        return {}
    added = confounded_part([term for term in terms if term not in most.prior.terms], most.leaf, others)
    return {most: added} if added else {}


def choose_effects(
    latents: Sequence[Latent], hidden: frozenset[Leaf], most_work: float, terms: Sequence[Node] = ()
) -> Effects | None:
    """Those whose prior has an unknown scale, and the normal unknowns in their means. None may read a `hidden` leaf.

    Each gradient factorises their precision, which may cost `most_work` evaluations of their priors. If it would cost
    more, the residuals are set apart, and failing that the level with the dearest prior stays centred. The `terms` of
    the density show which other latents are added to the effects.
    """
    priors = {p: prior for p in latents if not p.prior.leaves & hidden and (prior := near_normal(p))}
    scaled = jointly_normal({latent: prior for latent, prior in priors.items() if prior.precision.leaves})
    while scaled:
        has_fields = any(map(is_field, scaled))
        sums = _convolutions(scaled, leaves_of(latents) - hidden - leaves_of(scaled), terms) if has_fields else {}
        apart = list(dict.fromkeys([*_residuals(scaled), *sums]))
        # Residuals see a field with its constraint, which effects that are whitened with it do not.
        choices = [[]] if not apart else [apart, []] if has_fields else [[], apart]
        for residuals, is_sparse in itertools.product(choices, (True, False) if has_fields else (True,)):
            means = frozenset().union(*(own.mean.leaves for latent, own in scaled.items() if latent not in residuals))
            # The residuals are placed last, so nothing that is whitened before them may depend on them.
            above = {p for p in priors if p.leaf in means and p.prior.leaves.isdisjoint(leaves_of(residuals))}
            wider = jointly_normal({p: own for p, own in priors.items() if p in scaled or p in above})
            for chosen in (wider, scaled) if scaled.keys() < wider.keys() else (scaled,):
                with contextlib.suppress(Declined):
                    others = leaves_of(latents) - hidden - leaves_of(chosen)
                    added = sums if residuals else _added(chosen, others, terms)
                    effects = Effects(chosen, residuals, added, is_sparse)
                    if _is_affordable(effects.system.cholesky, effects.latents, 0 if chosen is wider else most_work):
                        return effects
        del scaled[max(scaled, key=lambda latent: operations([latent.prior.density]))]
    return None


@dataclass(frozen=True)
class Roots:
    """The nodes from which the coordinates are made. The `matrix` has three parts, then the shears' shares
    and the residuals' laws.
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
        above, own = self._factor.unwhiten(normal[: self._first]), normal[self._first :]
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
    """`leaf` holds the effects' coordinates as their priors see them, and `probed` as their children do.

    The slope of the log density in `probed` is then that of the likelihood alone. The stand-ins observe each effect
    plus what is `added` to it. Unless `is_sparse`, the cells of a field are whitened one by one.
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
            p: self._places[p].reshape(-1, p.rows).T for p in self.latents if 1 < _width(p) <= _WIDEST_VECTOR
        }
        self._pairs = sum(cells.size * cells.shape[1] for cells in self._vectors.values())
        self._leaves = StandIns(
            Leaf("information", self.size, POSITIVE),
            Leaf("pull", self.size),
            Leaf("correlations", self._pairs),
            Leaf("typical effect", self.size),
            Leaf("typical precision", self.size, POSITIVE),
        )
        self._added = g.concat([(added or {}).get(p) or g.literal(0, at.size) for p, at in self._places.items()])
        # Fields whose data are counted in the stand-ins of residuals.
        self._passed_on = [p for p in above.latents if is_field(p) and p.leaf in self._added.leaves]
        forms = [
            *self._stand_in_forms(above),
            *(self._prior_form(latent, above, is_sparse) for latent in above.latents),
        ]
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
        self.system = Roots(system.cholesky, [*system.matrix, *shares, *self._residual_laws(residuals)], shift)
        self._precisions = g.concat([_diagonal(latent, priors[latent].precision) for latent in self.latents])
        self.needs: list[Node | Index] = [self._precisions, self._added, *system.cholesky.tables]
        self._levels = {latent: _level_precision(forms, above, latent) for latent in above.centred}
        for latent, precision in self._levels.items():
            self.own.set_law(latent, precision)
        self.needs += [*self._levels.values(), *(node for shear in self._shears for node in shear.needs)]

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
        if not self.is_cell_by_cell or others not in precisions.leaves or others.size > _MANY:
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

    def start(self) -> tuple[StandIns, Probes]:
        zeros, pairs = np.zeros(self.size), np.zeros(self._pairs)
        stand_ins = StandIns(zeros + FIRST_INFORMATION, zeros, pairs, zeros, zeros + 1)
        return stand_ins, Probes(zeros, zeros, zeros, zeros, pairs, pairs, np.zeros(1))

    def leaf_values(self, stand_ins: StandIns) -> dict[Leaf, Any]:
        return {leaf: jnp.broadcast_to(x, (leaf.size,)) for leaf, x in zip(self._leaves, stand_ins, strict=True)}

    def factors(self, ev: Evaluator, roots: Sequence[Any]) -> Sheared:
        """`roots` are the system's, in whichever coordinates `ev` knows."""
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

    def _measured(self, x: Array, otherwise: float = 0.0) -> Array:
        """A value for each effect, but for the fields whose data the residuals measure."""
        if not self._passed_on:
            return x
        places = self._places.items()
        return jnp.concatenate(
            [
                jnp.full(at.size, otherwise, x.dtype) if p in self._passed_on else x[at[0] : at[-1] + 1]
                for p, at in places
            ]
        )

    def probe(self, noise: RandomStream, stand_ins: StandIns, clock: Clock) -> tuple[Any, Any]:
        """Whether to measure the likelihood's curvature in this sweep, and a small step with random signs to do it."""
        signs = jnp.where(noise.uniform((self.size,)) < 0.5, -_PROBE, _PROBE)
        offset = signs / jnp.sqrt(jnp.minimum(stand_ins.information, 1e8) + 1)
        return clock.adapting & clock.within(schedule.SHAPE), self._measured(offset)

    def _ratios(self, tops: Array, bottoms: Array) -> Array:
        """For each pair in each vector."""
        ratios = [tops[:0]]
        for cells in self._vectors.values():
            top, bottom = (x[cells[0, 0] : cells[-1, -1] + 1].reshape(cells.T.shape).T for x in (tops, 1 / bottoms))
            ratios.append((top[:, :, None] * bottom[:, None, :]).ravel())
        return jnp.concatenate(ratios)

    def observe(
        self, ev: Evaluator, effect: Any, slopes: tuple[Any, Any], probe: tuple[Any, Any], sums: Probes
    ) -> Probes:
        """The signs cancel the other effects' part in the change of each slope (Hutchinson 1989)."""
        slope, fall, step = (
            self._measured(slopes[0]),
            self._measured(slopes[0] - slopes[1]),
            self._measured(probe[1], 1.0),
        )
        pairs = self._ratios(fall, step), self._ratios(step, step)
        seen = Probes(effect + ev(self._added), slope, fall / step, jnp.log(ev(self._precisions)), *pairs, 1.0)
        usable = probe[0] & jnp.all(jnp.isfinite(seen.curvature))
        return Probes(*(total + jnp.where(usable, x, 0.0) for total, x in zip(sums, seen, strict=True)))

    def _by_vector(self, pairs: Array) -> list[Array]:
        """With the axes (data set, row, element, element)."""
        shapes = [(*cells.shape, cells.shape[1]) for cells in self._vectors.values()]
        ends = np.cumsum([0, *map(np.prod, shapes)])
        return [pairs[:, ends[k] : ends[k + 1]].reshape(-1, *shape) for k, shape in enumerate(shapes)]

    def _with_vectors(self, xp: Any, each: Array, vectors: Sequence[Array]) -> Array:
        """Values for each effect, of which those of vectors are replaced."""
        replaced = dict(zip(self._vectors, vectors, strict=True))
        parts = [
            xp.swapaxes(replaced[p], 1, 2).reshape(len(each), -1) if p in replaced else each[:, at]
            for p, at in self._places.items()
        ]
        return xp.concatenate(parts, axis=1)

    def retune(
        self, xp: Any, stand_ins: StandIns, sums: Probes, climbs: Any, clock: Clock
    ) -> tuple[StandIns, Probes, Any]:
        """Also gives roughly by how much each coordinate is magnified. `climbs` counts each chain's steep rises."""
        probes, old = xp.sum(sums.probes, axis=1), StandIns(*(x[:, 0] for x in stand_ins))
        effect, slope, curvature, typical, responses, steps = (xp.sum(x, axis=1) / probes for x in sums[:-1])
        typical = xp.exp(typical)
        pairs = zip(self._by_vector(responses), self._by_vector(steps), strict=True)
        matrices = [_regression(xp, *pair, probes) for pair in pairs]
        curvature = self._with_vectors(xp, curvature, [xp.diagonal(m, axis1=2, axis2=3) for m in matrices])
        # Far out, curvature and slope would put the centre of the coordinates nowhere near the chains.
        settled = xp.all(climbs < 1, axis=1)[:, None] | ~xp.asarray(clock.within(schedule.EARLY))
        # A late rise gets a nearly centred form in the measured units, as the next window has long trajectories.
        information = xp.clip(curvature, xp.where(settled, 1e-6, 10.0) * typical, 1e12 * typical)
        information = xp.where(~settled & clock.within(schedule.FIRST), 1e4 * (typical + 1), information)
        reach = xp.where(settled, 5 * xp.sqrt(typical + information), 0.0)
        slope = xp.clip(slope, -reach, reach)
        usable = clock.within(schedule.SHAPE) & xp.isfinite(information + slope) & (information > 0)
        whole = [xp.all(usable[:, cells], axis=2, keepdims=True) for cells in self._vectors.values()]
        usable = self._with_vectors(
            xp, usable, [own & usable[:, cells] for own, cells in zip(whole, self._vectors.values(), strict=True)]
        )
        information = xp.where(usable, information, old.information)
        correlations, crossed = [old.correlations[:, :0]], []
        for cells, matrix, fine, before in zip(
            self._vectors.values(), matrices, whole, self._by_vector(old.correlations), strict=True
        ):
            root = xp.sqrt(information[:, cells])
            own = xp.where(fine[..., None], _correlations(xp, matrix / root[..., None] / root[..., None, :]), before)
            correlations.append(own.reshape(len(own), -1))
            crossed.append(root * xp.sum(own * (root * effect[:, cells])[..., None, :], axis=-1))
        pull = information * effect + self._with_vectors(xp, xp.zeros_like(effect), crossed) + slope
        tuned = StandIns(
            information,
            xp.where(usable, pull, old.pull),
            xp.concatenate(correlations, axis=1),
            xp.where(usable, effect, old.effect),
            xp.where(usable, typical, old.precision),
        )
        magnified = xp.where(usable, xp.sqrt((typical + information) / (typical + old.information)), 1.0)
        return StandIns(*(x[:, None] for x in tuned)), Probes(*map(xp.zeros_like, sums)), magnified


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


def _regression(xp: Any, responses: Array, steps: Array, probes: Array) -> Array:
    """The curvature H of each vector, from the mean responses H S to steps with the mean ratios S.

    With few probes S may be singular, and the diagonal of the responses serves.
    """
    unit = xp.eye(steps.shape[-1], dtype=steps.dtype)
    enough = (probes >= 3 * len(unit) + 10)[..., None, None] & xp.all(xp.isfinite(steps), axis=(2, 3), keepdims=True)
    steps, responses = xp.where(enough, steps + 1e-6 * unit, unit), xp.where(enough, responses, responses * unit)
    matrix = xp.linalg.solve(xp.swapaxes(steps, 2, 3), xp.swapaxes(responses, 2, 3))
    return 0.5 * (matrix + xp.swapaxes(matrix, 2, 3))


def _correlations(xp: Any, matrix: Array) -> Array:
    """The entries off the diagonal, shrunk until they are positive definite with a unit diagonal."""
    others = xp.where(xp.isfinite(matrix), matrix, 0.0) * (1 - xp.eye(matrix.shape[-1], dtype=matrix.dtype))
    least = xp.linalg.eigvalsh(others)[..., :1, None]
    return others / xp.maximum(-least / (1 - _LEAST_EIGENVALUE), 1.0)


def _diagonal(latent: Latent, precision: Node) -> Node:
    if is_field(latent):
        return precision
    length = _width(latent)
    return Value(precision, (length, length)).rearranged(np.arange(length) * (length + 1)).node
