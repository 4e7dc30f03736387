"""Finds the local maxima of a density in a few dimensions, on the host, from many starts at once.

Each start climbs by Newton's method, with differences taken about a standard deviation apart. So it needs no gradient
and no notion of scale, and it sees through kinks and small steps.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxgibbs.mcmc.mixture import LogDensity

MOST_STEPS = 30
_LENGTHS = 4.0 ** np.arange(-2, 4)  # tried, in Newton steps
_CURVATURES = (1 / 64, 1e6)  # in the last step's units, which limits how fast those change
_SETTLED = 0.02  # a rise of the log density
_DIP = 0.1  # of the log density on the way between two points, which makes them two peaks
_APART = 2.0  # standard deviations, within which two points are one peak
_WAY = np.r_[0.02, np.linspace(0.05, 0.95, 10), 0.98][:, None]


class Peaks(NamedTuple):
    """Points with their log densities. The columns of a root are the axes of the normal approximation there."""

    points: np.ndarray
    heights: np.ndarray
    roots: np.ndarray

    def at(self, chosen: np.ndarray | list[int]) -> Peaks:
        return Peaks(*(own[chosen] for own in self))

    def joined(self, other: Peaks) -> Peaks:
        return Peaks(*map(np.concatenate, zip(self, other, strict=True)))

    @property
    def log_masses(self) -> np.ndarray:
        """Laplace's estimates."""
        return np.asarray(self.heights + np.linalg.slogdet(self.roots)[1])


def evaluations(size: int) -> int:
    """Of the density, in one step from one start."""
    return size * (size + 1) + _LENGTHS.size


def _step(log_density: LogDensity, now: Peaks) -> tuple[Peaks, np.ndarray]:
    """Also gives the points that have settled."""
    count, size = now.points.shape
    eye, (first, second) = np.eye(size), np.triu_indices(size, 1)
    ways = np.concatenate([eye, eye[first] + eye[second]]) @ now.roots.swapaxes(1, 2)
    probes = now.points[:, None] + np.stack([ways, -ways])
    heights = log_density(probes)
    rises = heights - now.heights[:, None]
    # Beyond a wall the density is taken to fall as it changes on the other side, so the peak keeps its width.
    rises = np.where(np.isfinite(rises), rises, -np.maximum(np.nan_to_num(np.abs(rises[::-1]), posinf=8.0), 0.5))
    rises = np.clip(rises, -1e100, 1e100)
    slopes, bends = (rises[0] - rises[1])[:, :size] / 2, -rises.sum(axis=0)
    curvature = eye * bends[:, :size, None]
    curvature[:, second, first] = (bends[:, size:] - bends[:, first] - bends[:, second]) / 2
    values, vectors = np.linalg.eigh(curvature)
    # Directions are compared only once every probe is near, since a far one says nothing about the others.
    is_far = bends[:, :size].max(axis=1) > 100
    values[is_far], vectors[is_far] = bends[is_far, :size], eye
    sizes = np.maximum(np.abs(values), _CURVATURES[0])
    newton = now.roots @ vectors @ ((slopes[:, None] @ vectors)[:, 0] / sizes)[..., None]
    tried = now.points[:, None] + _LENGTHS[:, None] * newton.swapaxes(1, 2)
    points = np.concatenate([now.points[:, None], tried, *probes], axis=1)
    heights = np.concatenate([now.heights[:, None], log_density(tried), *heights], axis=1)
    best = np.arange(count), heights.argmax(axis=1)
    roots = now.roots @ vectors / np.sqrt(np.minimum(sizes, _CURVATURES[1]))[:, None]
    settled = (heights[best] - now.heights < _SETTLED) & (np.abs(np.log(sizes)) < 2).all(axis=1)
    return Peaks(points[best], heights[best], roots), settled


def _distances(points: np.ndarray, peaks: Peaks) -> np.ndarray:
    """With the axes (peak, point), in each peak's standard deviations."""
    whiteners = np.linalg.inv(peaks.roots).swapaxes(1, 2)
    return np.asarray(np.linalg.norm((points - peaks.points[:, None]) @ whiteners, axis=-1))


def owners(peaks: Peaks, centres: np.ndarray) -> np.ndarray:
    """For a point that set out from each peak, the one whose approximation is highest there: that or an earlier one."""
    heights = peaks.heights[:, None] - 0.5 * _distances(centres, peaks) ** 2
    return np.asarray(np.where(np.tri(len(centres), dtype=bool).T, heights, -np.inf).argmax(axis=0))


def climb(log_density: LogDensity, starts: np.ndarray, widths: np.ndarray, found: Peaks | None = None) -> Peaks:
    """The peaks above some starts, after those `found` before. `widths` are each start's first differences.

    A start is given up when it comes to a known peak, or if it is still rising at the end, as in a funnel.
    """
    now = Peaks(starts, log_density(starts), widths[:, None] * np.eye(starts.shape[1]))
    now, found = now.at(np.isfinite(now.heights)), now.at([]) if found is None else found
    for turn in range(1, MOST_STEPS + 1):
        if not now.heights.size:
            break
        before, (now, settled) = now.heights, _step(log_density, now)
        settled |= (turn == MOST_STEPS) & (now.heights - before < _SETTLED)
        going = np.isfinite(now.log_masses) & (np.linalg.cond(now.roots / _spans(now.roots)) < 1e12)
        for k in np.flatnonzero(settled & going).tolist():
            if not _is_known(now.at([k]), found)[0]:
                found = found.joined(now.at([k]))
        now = now.at(going & ~settled & ~_is_known(now, found))
    return found


def _spans(roots: np.ndarray) -> np.ndarray:
    return np.maximum(np.abs(roots).max(axis=2, keepdims=True), np.finfo(float).tiny)


def _is_known(now: Peaks, found: Peaks) -> np.ndarray:
    """A higher point near a wide peak may be on a narrow one."""
    is_lower = now.heights < found.heights[:, None] + 0.5
    return np.asarray(((_distances(now.points, found) < 1) & is_lower).any(axis=0))


def separate(log_density: LogDensity, peaks: Peaks, most: int) -> Peaks:
    """The heaviest of the peaks that a dip parts from every higher one."""
    peaks = peaks.at(np.argsort(-peaks.heights, kind="stable"))
    kept = [0]
    for k in range(1, peaks.heights.size):
        higher = peaks.at(kept)
        ways = log_density(peaks.points[k] + _WAY * (higher.points - peaks.points[k])[:, None])
        is_parted = ways.min(axis=1) < peaks.heights[k] - _DIP
        if (is_parted & (_distances(peaks.points[[k]], higher)[:, 0] > _APART)).all():
            kept.append(k)
    peaks = peaks.at(kept)
    return peaks.at(np.argsort(-peaks.log_masses, kind="stable")[:most])
