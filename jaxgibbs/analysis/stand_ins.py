"""Fits, during warm-up, the normal observations that stand in for the data below random effects.

`noncentering.py` makes coordinates from them. Some sweeps *probe* the likelihood: they take its slope at the effects
and again a small random step away, which gives its curvature. At the end of a window, the mean slope and curvature
become the new stand-ins.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.analysis.spectral import Pencil, Spectrum
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Node
from jaxgibbs.library.records import Array
from jaxgibbs.mcmc import schedule
from jaxgibbs.mcmc.schedule import Clock
from jaxgibbs.numerics.random_stream import RandomStream

FIRST_INFORMATION = 1e4  # enough for the centred form, which is the safe one far from equilibrium
_PROBE = 0.01  # in standard deviations
_LEAST_EIGENVALUE = 1e-4  # of a measured correlation matrix


class StandIns(NamedTuple):
    """The normal observation that stands in for the data below each effect."""

    information: Array
    pull: Array  # the slope of its log density at 0
    correlations: Array = 0.0  # the information matrix of each vector, scaled to a unit diagonal, less that diagonal
    effect: Array = 0.0  # a typical value
    precision: Array = 1.0  # a typical one of the prior
    spectrum: Spectrum | None = None  # of the effects' precision matrix, if that has one unknown scale


class Probes(NamedTuple):
    """Sums over a window of warm-up, for each effect, and then for each pair of effects in a vector."""

    effect: Array
    slope: Array  # of the likelihood
    curvature: Array
    log_precision: Array  # of the prior
    responses: Array  # the fall in one's slope, over the other's step
    steps: Array  # one's step over the other's
    probes: Array


def count_pairs(vectors: Mapping[Latent, np.ndarray]) -> int:
    """The entries of all the vectors' information matrices."""
    return sum(cells.size * cells.shape[1] for cells in vectors.values())


class StandInTuner:
    """Measures the likelihood of some effects, and fits their stand-ins to it."""

    def __init__(
        self,
        places: Mapping[Latent, np.ndarray],  # of each latent's cells among all the effects
        vectors: Mapping[Latent, np.ndarray],  # the same with the axes (row, element), where information is a matrix
        passed_on: Collection[Latent],  # the fields whose data are counted in the stand-ins of residuals
        added: Node,  # to each effect, in the sum that its stand-in observes
        precisions: Node,  # of each effect's prior
        pencil: Pencil | None = None,  # whose spectrum is kept with the stand-ins
    ) -> None:
        self._places, self._vectors, self._passed_on = places, vectors, passed_on
        self._added, self._precisions, self._pencil = added, precisions, pencil
        self._size = sum(at.size for at in places.values())

    def start(self) -> tuple[StandIns, Probes]:
        zeros, pairs = np.zeros(self._size), np.zeros(count_pairs(self._vectors))
        stand_ins = StandIns(zeros + FIRST_INFORMATION, zeros, pairs, zeros, zeros + 1)
        return self._with_spectrum(np, stand_ins), Probes(zeros, zeros, zeros, zeros, pairs, pairs, np.zeros(1))

    def _with_spectrum(self, xp: Any, own: StandIns) -> StandIns:
        return own._replace(spectrum=self._pencil.spectrum(xp, own.information, own.precision)) if self._pencil else own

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

    def probe(self, noise: RandomStream, stand_ins: StandIns, clock: Clock) -> tuple[Array, Array]:
        """Whether to measure the likelihood's curvature in this sweep, and a small step with random signs to do it."""
        signs = jnp.where(noise.uniform((self._size,)) < 0.5, -_PROBE, _PROBE)
        offset = signs / jnp.sqrt(jnp.minimum(stand_ins.information, 1e8) + 1)
        return clock.adapting & clock.within(schedule.SHAPE), self._measured(offset)

    def _ratios(self, tops: Array, bottoms: Array) -> Array:
        """One effect's top over another's bottom, for each pair of effects in each vector."""
        ratios = [tops[:0]]
        for cells in self._vectors.values():
            top, bottom = (x[cells[0, 0] : cells[-1, -1] + 1].reshape(cells.T.shape).T for x in (tops, 1 / bottoms))
            ratios.append((top[:, :, None] * bottom[:, None, :]).ravel())
        return jnp.concatenate(ratios)

    def observe(
        self, ev: Evaluator, effect: Array, slopes: tuple[Array, Array], probe: tuple[Array, Array], sums: Probes
    ) -> Probes:
        """Adds a sweep's measurements to the sums. `slopes` are the likelihood's, before and after the probe's step.

        The signs cancel the other effects' part in the change of each slope (Hutchinson 1989).
        """

        def with_probe() -> Probes:
            slope, fall = self._measured(slopes[0]), self._measured(slopes[0] - slopes[1])
            step, inner = self._measured(probe[1], 1.0), ev.given({})
            pairs = self._ratios(fall, step), self._ratios(step, step)
            typical = jnp.log(inner(self._precisions))
            seen = Probes(effect + inner(self._added), slope, fall / step, typical, *pairs, 1.0)
            usable = jnp.all(jnp.isfinite(seen.curvature))
            return Probes(*(total + jnp.where(usable, x, 0.0) for total, x in zip(sums, seen, strict=True)))

        return jax.lax.cond(probe[0], with_probe, lambda: sums)

    def _by_vector(self, pairs: Array) -> list[Array]:
        """The pairs of each latent of vectors, with the axes (data set, row, element, element)."""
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
        self, xp: Any, stand_ins: StandIns, sums: Probes, climbs: Array, clock: Clock
    ) -> tuple[StandIns, Probes, Array]:
        """New stand-ins from all chains' sums, emptied sums, and roughly by how much each coordinate is magnified.

        `climbs` counts each chain's steep rises.
        """
        probes, old = xp.sum(sums.probes, axis=1), jax.tree.map(lambda x: x[:, 0], stand_ins)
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
        tuned = jax.tree.map(lambda x: x[:, None], self._with_spectrum(xp, tuned))
        return tuned, Probes(*map(xp.zeros_like, sums)), magnified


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
