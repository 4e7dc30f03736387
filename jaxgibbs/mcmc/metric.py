"""The preconditioner of Hamiltonian Monte Carlo, learned from draws and their gradients.

It is the covariance S (I + U' diag(stretch - 1) U) S, with S diagonal and U orthonormal rows. The estimate is the
geometric mean of the draws' covariance and the inverse of the gradients' covariance. For a normal target that is exact
from any draws at all, even those of a chain that has not yet mixed.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jaxgibbs.mcmc.stretches import Stretch, most_tied

_DENSE = 160  # coordinates up to which every direction has its own stretch
_RANK = 32
_HASTE = 1.3  # of leaders. Their many followers slow them down, and a few quick coordinates hardly shorten the step


class Metric(NamedTuple):
    """A few directions have a factor each. A dense metric has no `basis`, and a matrix in place of those factors."""

    scale: Any
    basis: Any
    widening: Any  # stretch - 1
    narrowing: Any  # stretch^-1/2 - 1

    @staticmethod
    def of(xp: Any, scale: Any, basis: Any, stretch: Any) -> Metric:
        """The arrays may have leading axes."""
        factors = stretch - 1, stretch**-0.5 - 1
        if basis.shape[-2] < basis.shape[-1]:
            return Metric(scale, basis, *factors)
        return Metric(scale, basis[..., :0, :], *(_transposed(xp, basis * own[..., None]) @ basis for own in factors))

    @staticmethod
    def identity(size: int, rank: int = 0) -> Metric:
        rank = rank or _rank(size)
        return Metric.of(np, np.ones(size), np.eye(rank, size), np.ones(rank))

    def _stretched(self, x: Any, excess: Any) -> Any:
        if len(x) == 1:
            return x
        if x.ndim == 1:
            return x + ((excess * (self.basis @ x)) @ self.basis if len(self.basis) else x @ excess)
        if len(self.basis):
            return x + ((excess * (self.basis * x).sum(axis=1))[:, None] * self.basis).sum(axis=0)
        return x + (excess * x[:, None]).sum(axis=0)

    def velocity(self, momentum: Any) -> Any:
        return self.scale * self._stretched(self.scale * momentum, self.widening)

    def momentum(self, normal: Any) -> Any:
        return self._stretched(normal, self.narrowing) / self.scale


def _rank(size: int) -> int:
    return size if size <= _DENSE else _RANK


def is_dense(size: int) -> bool:
    """Whether all the correlations of so many coordinates are learned."""
    return size <= _DENSE


def can_follow(leaders: int, size: int) -> bool:
    """Whether so many coordinates and the directions that follow them fit in place of the searched directions."""
    return size > _DENSE and 0 < 2 * leaders <= _RANK


def _transposed(xp: Any, m: Any) -> Any:
    return xp.swapaxes(m, -1, -2)


def _geometric_mean(xp: Any, draws: Any, slopes: Any, count: Any, frame: Any = None) -> tuple[Any, Any]:
    """The eigenvalues and eigenvectors of C, where C G C = Q for the covariances Q of draws and G of gradients.

    With a `frame`, they are those of the coordinates along its columns.
    """
    if frame is not None:
        draws, slopes = draws @ frame, slopes @ frame
    size, count = draws.shape[-1], xp.maximum(count, 1.0)
    tiny = 100 * np.finfo(draws.dtype).eps

    def covariance(x: Any) -> Any:
        m = _transposed(xp, x) @ x
        level = xp.trace(m, axis1=-2, axis2=-1)[..., None, None] / size
        return m + (level * (tiny + 1e-7 * size / count) + np.finfo(draws.dtype).tiny ** 0.25) * xp.eye(size)

    values, vectors = xp.linalg.eigh(covariance(slopes))
    root = xp.sqrt(xp.maximum(values, tiny * values[..., -1:]))[..., None, :]
    inner, turn = xp.linalg.eigh(_transposed(xp, vectors * root) @ covariance(draws) @ (vectors * root))
    half = (vectors / root) @ turn * xp.maximum(inner, tiny * inner[..., -1:])[..., None, :] ** 0.25
    stretch, basis = xp.linalg.eigh(half @ _transposed(xp, half))
    return xp.clip(stretch, 1e-7, 1e7), _transposed(xp, basis)


def _leading(xp: Any, x: Any, rank: int) -> Any:
    """The directions in which the rows of `x` vary most, as columns."""
    if x.shape[-1] <= x.shape[-2]:
        return xp.linalg.eigh(_transposed(xp, x) @ x)[1][..., -rank:]
    return _transposed(xp, x) @ xp.linalg.eigh(x @ _transposed(xp, x))[1][..., -rank:]


def _along_responses(xp: Any, draws: Any, slopes: Any, responses: Any, count: Any) -> Stretch:
    """In the span of the first few coordinates and of their `responses`, from `count` draws."""
    leaders = xp.broadcast_to(xp.eye(*responses.shape[1:], dtype=draws.dtype), responses.shape)
    frame = xp.linalg.qr(_transposed(xp, xp.concatenate([leaders, responses], axis=1)))[0]
    few, turn = _geometric_mean(xp, draws, slopes, count, frame)
    return Stretch(xp.where(count >= 4 * frame.shape[-1], few, 1.0), turn @ _transposed(xp, frame))


def centred(xp: Any, x: Any, used: Any) -> Any:
    """The `used` slots of a history, less each chain's mean, with the axes (data set, draw, coordinate)."""
    if xp is np and used.any():  # on the host the unused slots can be dropped
        x, used = x[:, :, used], used[used]
    used = used[:, None]
    x = xp.where(used & xp.isfinite(x), x, 0.0)
    x = x - xp.sum(x, axis=2, keepdims=True) / xp.maximum(xp.sum(used), 1).astype(x.dtype)
    return xp.clip(xp.where(used, x, 0.0), -_huge(x), _huge(x)).reshape(len(x), -1, x.shape[-1])


def correlation_roots(xp: Any, draws: Any, slopes: Any, count: Any) -> tuple[Any, Any]:
    """A matrix that gives a few uncorrelated coordinates the correlations of the estimate, and its inverse.

    Both are less the identity, and leave the coordinates their units. One that has not moved is left alone. The draws
    and slopes are centred, and their last axes are (draw, coordinate).
    """
    size = draws.shape[-1]
    unit = xp.eye(size, dtype=draws.dtype)
    spread_q, spread_g = (xp.sqrt(xp.sum(x * x, axis=-2, keepdims=True)) for x in (draws, slopes))
    moved = (spread_q > 0) & (spread_g > 0) & (count >= 4 * size)
    scale = xp.sqrt(xp.where(moved, spread_q, 1.0) / xp.where(moved, spread_g, 1.0))
    level = xp.sqrt(xp.max(xp.where(moved, spread_q * spread_g, 0.0), axis=-1, keepdims=True))
    q, g = (xp.where(moved, x / xp.where(level > 0, level, 1.0), 0.0) for x in (draws / scale, slopes * scale))
    stretch, basis = _geometric_mean(xp, q, g, count)
    covariance = _transposed(xp, basis * stretch[..., None]) @ basis
    deviation = xp.sqrt(xp.sum(covariance * unit, axis=-2, keepdims=True))
    pairs = xp.where(moved & _transposed(xp, moved), 1 - unit, 0.0)
    kept = xp.maximum(count, 1.0) / (xp.maximum(count, 1.0) + size)  # of correlations that few draws show
    values, vectors = xp.linalg.eigh(unit + kept * pairs * covariance / deviation / _transposed(xp, deviation))
    ratios = _transposed(xp, scale * deviation) / (scale * deviation) * xp.where(moved & _transposed(xp, moved), 1, 0)
    root, inverse = (vectors * values[..., None, :] ** power @ _transposed(xp, vectors) for power in (0.5, -0.5))
    return ratios * (root - unit), ratios * (inverse - unit)


def learn(xp: Any, old: Metric, draws: Any, slopes: Any, age: Any, recent: Any, responses: Any = None) -> Metric:
    """From histories with the axes (data set, chain, slot, coordinate), of which the `recent` youngest slots count.

    Given `responses`, the covariances of the first few coordinates with all, it stretches only in the span of those.
    """
    datasets, chains, _, size = draws.shape
    q, g = centred(xp, draws, age < recent), centred(xp, slopes, age < recent)
    spread_q, spread_g = (xp.sqrt(xp.sum(x * x, axis=1)) for x in (q, g))
    moved = (spread_q > 0) & (spread_g > 0)
    # Far out on a slope the gradient hardly varies, which would suggest any scale at all.
    scale = xp.where(moved, xp.minimum(xp.sqrt(spread_q / xp.where(moved, spread_g, 1.0)), 30 * old.scale), old.scale)
    count, s = chains * (recent - 1.0), scale[:, None]
    if size == 1:
        return old._replace(scale=scale)
    if responses is not None:
        stretch, basis = _along_responses(xp, q / s, g * s, responses / s, count)
        scale = xp.where(moved & (xp.arange(size) < responses.shape[1]), _HASTE * scale, scale)
        return Metric.of(xp, scale, basis, xp.where(xp.all(moved, axis=-1, keepdims=True), stretch, 1.0))
    stretch = xp.ones((datasets, _rank(size)), draws.dtype)
    basis = xp.broadcast_to(xp.eye(_rank(size), size, dtype=draws.dtype), (*stretch.shape, size))
    full = (size <= _DENSE) & (count >= 1.5 * size + 10)
    tied = Stretch(stretch, basis)
    if size > _DENSE and (xp is not np or count >= 2 * _RANK):
        # Among many coordinates, noise hides a ridge of a few from the search for directions. So those go first.
        rows = most_tied(xp, q / s, g * s, _RANK)
        few, turn = _geometric_mean(xp, q / s, g * s, count, _transposed(xp, rows))
        tied = Stretch(xp.where(count >= 2 * _RANK, few, 1.0), turn @ rows)

    def whitened(used: Any) -> tuple[Any, Any]:
        return tied.applied(xp, centred(xp, draws, used) / s, -0.5), tied.applied(
            xp, centred(xp, slopes, used) * s, 0.5
        )

    if size > _RANK and (xp is not np or (not full and count >= 4 * _RANK)):
        # Directions come from one half of the history and their stretch from the other, or noise would pass for both.
        older, newer = (age >= recent // 2) & (age < recent), age < recent // 2
        found = [_leading(xp, x, _RANK // 2) for x in whitened(older)]
        frame = xp.linalg.qr(xp.concatenate(found, axis=-1))[0]
        few, turn = _geometric_mean(xp, *whitened(newer), count / 2, frame)
        stretch = xp.concatenate([xp.where(count >= 4 * _RANK, few, 1.0), stretch[:, _RANK:]], axis=1)
        basis = xp.concatenate([turn @ _transposed(xp, frame), basis[:, _RANK:]], axis=1)
    if size > _DENSE:
        stretch, basis = tied.around(xp, Stretch(stretch, basis))
    elif xp is not np or full:
        every, turn = _geometric_mean(xp, q / s, g * s, count)
        stretch, basis = xp.where(full, every, stretch), xp.where(full, turn, basis)
    return Metric.of(xp, scale, basis, xp.where(xp.all(moved, axis=-1, keepdims=True), stretch, 1.0))


def _huge(x: Any) -> float:
    return float(np.finfo(x.dtype).max) ** 0.1
