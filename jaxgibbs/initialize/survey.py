"""Surveys the whole posterior of a small model before any draw is made: where its modes lie, and what each weighs.

The search starts from chains' starts, which are on the scale of the data, and from draws of the priors. It then scans
each coordinate through the best modes for others. Its random numbers are fixed, so a model and its data fix the result.
"""

from __future__ import annotations

import contextlib

import numpy as np

from jaxgibbs.analysis.landscape import Landscape
from jaxgibbs.analysis.latents import Declined
from jaxgibbs.analysis.priors import has_quantiles, prior_quantile
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Constant, dependants, ordered
from jaxgibbs.graph.postponed import shape_of
from jaxgibbs.initialize.dispersal import is_slow
from jaxgibbs.initialize.starts import Starter
from jaxgibbs.mcmc import mixture, peaks

_MOST_MODES = 31  # that get a component; with the wide one, that is a power of 2
_FROM_PRIORS = 8  # draws for each start
_DRAWS = 60  # for each start, in a round of importance sampling
_SCANNED = 2  # modes
_LADDER = np.outer([-1, 1], 2 ** np.arange(0, 25, 0.25)).reshape(-1, 1)  # a scan's steps, in a mode's widths
_FIRST_WIDTH = 1e-3  # of the spread of the starts
_FAR = 30  # a log or a logit beyond which a draw from a prior is no use as a start


def cost_of_a_start(land: Landscape) -> float:
    """The operations that each start adds to a survey. Raises `Declined` if the host cannot make one."""
    if not land.density.leaves <= {land.coordinates.leaf}:
        raise Declined("other unknowns stay outside the search")
    below = ordered([land.density], lambda node: node.inputs)
    if any(isinstance(node, Constant) and len(shape_of(node)) > 1 for node in below):
        raise Declined("each data set of a batch would need a search of its own")
    if any(map(is_slow, dependants([land.density], land.density.leaves))):
        raise Declined("a recursion or a user's function is too slow to search")
    return land.cost * peaks.evaluations(land.size) * peaks.MOST_STEPS / 2


def _candidates(land: Landscape, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Starts that heed the likelihood alone, and more points whose cells with fixed priors come from those."""
    none = {latent: np.full(latent.leaf.size, np.nan) for latent in land.model.joint.latents}
    started = Starter(land.model.joint, priors=False)([none] * count, np.arange(1), seed=0, central=1)[0]
    values = {latent.leaf: np.tile(started[latent][0], (_FROM_PRIORS, 1)) for latent in land.latents}
    near = Evaluator.on_host(values)(land.coordinates.inverse)
    for latent in filter(has_quantiles, land.latents):
        strata = rng.permuted(np.indices(values[latent.leaf].shape)[0], axis=0)
        values[latent.leaf] = prior_quantile(latent, (strata + rng.uniform(size=strata.shape)) / len(strata))
    wide = Evaluator.on_host(values)(land.coordinates.inverse)
    is_useless = ~np.isfinite(wide) | (land.coordinates.logarithmic & (np.abs(wide) > _FAR))
    return near[:count], np.asarray(np.where(is_useless, near, wide))


def _scan(land: Landscape, modes: peaks.Peaks, pool: np.ndarray, most: int) -> np.ndarray:
    """The highest local maxima along the axes through some modes, at the pool's values and at all distances."""
    found, heights = [], []
    for mode, root in zip(modes.points[:_SCANNED], modes.roots, strict=False):
        values = np.sort(np.concatenate([pool, [-mode], mode + _LADDER * np.linalg.norm(root, axis=1)]), axis=0)
        values = np.where(land.blur > 0, np.round(values), values)
        lines = np.where(np.eye(land.size, dtype=bool), values[:, None], mode)
        line = land(lines)
        padded = np.pad(line, ((1, 1), (0, 0)), constant_values=-np.inf)
        is_top = (line > padded[:-2]) & (line >= padded[2:])
        found.append(lines[is_top])
        heights.append(line[is_top])
    return np.concatenate(found)[np.argsort(-np.concatenate(heights), kind="stable")[:most]]


def _spread(points: np.ndarray) -> np.ndarray:
    deviation = np.median(np.abs(points - np.median(points, axis=0)), axis=0)
    return np.where(deviation > 0, deviation, 1.0)


def _find_modes(land: Landscape, starts: int) -> tuple[peaks.Peaks, np.ndarray]:
    """The separate modes, heaviest first, and the points that were candidates to start from."""
    rng, quarter = np.random.default_rng(0), max(starts // 4, 1)
    near, wide = _candidates(land, quarter, rng)
    pool = np.concatenate([near, wide])
    pool = pool[np.isfinite(pool).all(axis=1)]
    order = np.argsort(-land(wide), kind="stable")
    first = np.concatenate([near, wide[order[:quarter]], wide[order[quarter :: _FROM_PRIORS - 1]]])
    width = _FIRST_WIDTH * np.minimum(_spread(near), _spread(wide))

    def climb(points: np.ndarray, found: peaks.Peaks | None = None) -> peaks.Peaks:
        return peaks.climb(land, points, np.maximum(width, 1e-9 * np.abs(points)), found)

    if not (found := climb(first)).heights.size:
        return found, pool
    found = peaks.separate(land, found, _MOST_MODES)
    found = climb(_scan(land, found, pool, quarter), found)
    return peaks.separate(land, found, _MOST_MODES), pool


def _fit_mixture(land: Landscape, modes: peaks.Peaks, pool: np.ndarray, starts: int) -> mixture.Fitted:
    """A component for each mode, and a last one as wide as the pool, so that a chain can leave from anywhere."""
    centres = np.concatenate([modes.points, np.median(pool, axis=0, keepdims=True)])
    roots = np.concatenate([modes.roots, 2 * np.diag(_spread(pool))[None]])
    weights = np.r_[np.exp(modes.log_masses - modes.log_masses.max()), 0] + 1 / len(centres)
    first = mixture.Mixture.of(weights, centres, roots)
    return mixture.fit(land, first, _DRAWS * starts, np.random.default_rng(0))


def survey(land: Landscape, starts: int) -> tuple[peaks.Peaks, mixture.Fitted]:
    """The modes, and a mixture with a component for each of them in their order. Raises `Declined` if it finds none."""
    with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):  # as when an improper density overflows
        modes, pool = _find_modes(land, starts)
        if modes.heights.size:
            return modes, _fit_mixture(land, modes, pool, starts)
    raise Declined("no mode was found")
