"""The statistics of draws, for many cells and data sets at once, in NumPy or under `jax.jit`.

R-hat and ESS are the rank-normalised ones of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021). The tests hold
them to the values of ArviZ, which loops over cells and takes longer to import than a small model takes to sample.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np

from jaxgibbs.results.ranks import Ranking, rank
from jaxgibbs.results.variances import Variances, dot, namespace

QUANTILES = {"q2.5": 0.025, "q25": 0.25, "median": 0.5, "q75": 0.75, "q97.5": 0.975}
DIAGNOSTICS = ("mcse", "ess_bulk", "ess_tail", "r_hat")
LEAST_DRAWS = 4  # per chain, for the diagnostics

_TAILS = (0.05, 0.95)
_PIECE = 2**18  # values at a time on the host: enough to hide Python's share, and few enough to stay in cache

_Part = tuple[np.ndarray, np.ndarray]  # draws (data set, cell, chain, draw), and their table (data set, cell, name)


def statistics(draws: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """(..., chain, draw, cell) -> (..., name, cell). The names are "mean", "sd", `QUANTILES` and `DIAGNOSTICS`.

    A cell with a NaN draw has NaN throughout, and a constant one has NaN for the diagnostics. R-hat compares the
    halves of chains, so one chain has it too. NumPy's draws are computed in float64, and JAX's in their own precision.
    """
    *lead, chains, length, cells = draws.shape
    sets = draws.reshape(math.prod(lead), chains, length, cells)
    if isinstance(sets, np.ndarray):
        table = statistics_of_each([sets], names)[0]
    else:
        series = sets.transpose(0, 3, 1, 2).reshape(-1, chains, length)
        table = _Series(series).table(names).reshape(len(sets), cells, len(names))
    return table.swapaxes(1, 2).reshape(*lead, len(names), cells)


def statistics_of_each(arrays: Sequence[np.ndarray], names: Sequence[str], threads: int = 1) -> list[np.ndarray]:
    """(data set, chain, draw, cell) -> (data set, cell, name), for NumPy arrays with equally many chains and draws."""
    tables = [np.empty((len(x), x.shape[3], len(names))) for x in arrays]
    pieces = list(_pieces([(x.transpose(0, 3, 1, 2), table) for x, table in zip(arrays, tables, strict=True)]))
    # Once it has freed a block of this size, glibc keeps the pieces' memory. Fresh pages would double their cost.
    np.empty(12 * _PIECE)
    if min(threads, len(pieces) // 4) > 1:
        with ThreadPoolExecutor(min(threads, len(pieces) // 4)) as pool:
            list(pool.map(lambda piece: _fill(piece, names), pieces))
    else:
        for piece in pieces:
            _fill(piece, names)
    return tables


def _pieces(parts: Sequence[_Part]) -> Iterator[list[_Part]]:
    """Cuts up large arrays and joins small ones."""
    piece: list[_Part] = []
    size = 0
    for draws, table in (part for part in parts if part[1].size):
        sets, cells, chains, length = draws.shape
        most = max(1, _PIECE // (chains * length))
        rows, columns = max(1, most // cells), math.ceil(cells / math.ceil(cells / most))
        for at in (
            np.s_[i : i + rows, j : j + columns] for i in range(0, sets, rows) for j in range(0, cells, columns)
        ):
            if piece and size + draws[at].size > _PIECE:
                yield piece
                piece, size = [], 0
            piece.append((draws[at], table[at]))
            size += draws[at].size
    if piece:
        yield piece


def _fill(piece: Sequence[_Part], names: Sequence[str]) -> None:
    ends = np.cumsum([0, *(math.prod(table.shape[:2]) for _, table in piece)])
    values, rows = np.empty((ends[-1], *piece[0][0].shape[2:])), np.empty((ends[-1], len(names)))
    for (draws, _), start, stop in zip(piece, ends, ends[1:], strict=False):
        values[start:stop].reshape(draws.shape)[...] = draws
    with np.errstate(all="ignore"):
        series = _Series(values)
        if not (varies := series.varies).all():  # one draw stands for a constant, or for a cell with a NaN
            rows[~varies] = _Series(series.least[~varies, None, None]).table(names)
        whole = (values[:, :, -1] % 1 == 0).all(axis=1)  # discrete cells go apart, as they are ranked without a sort
        for kind in (varies & whole, varies & ~whole):
            if kind.any():
                rows[kind] = (series if kind.all() else _Series(values[kind])).table(names)
    for (_, table), start, stop in zip(piece, ends, ends[1:], strict=False):
        table[...] = rows[start:stop].reshape(table.shape)


class _Series:
    """Draws with the axes (series, chain, draw). What several statistics share is computed once, if any needs it."""

    def __init__(self, values: np.ndarray) -> None:
        self.xp, self.values, self.pooled = namespace(values), values, values.reshape(len(values), -1)
        self.least, self.greatest = self.pooled.min(axis=1), self.pooled.max(axis=1)
        if self.xp is not np:  # XLA's minimum may pass over a NaN
            self.least = self.xp.where(self.xp.isnan(self.pooled).any(axis=1), np.nan, self.least)
        self.varies = self.least < self.greatest

    def table(self, names: Sequence[str]) -> np.ndarray:
        """With the axes (series, name)."""
        xp, columns = self.xp, {}
        if wanted := [name for name in names if name in QUANTILES]:
            columns = dict(zip(wanted, self.quantiles([QUANTILES[name] for name in wanted]).T, strict=True))
        for name in (name for name in names if name not in QUANTILES):
            if name in DIAGNOSTICS and self.values.shape[2] < LEAST_DRAWS:
                columns[name] = xp.full_like(self.least, np.nan)
            else:
                constant = self.least if name == "mean" else 0 if name == "sd" else np.nan
                columns[name] = xp.where(self.varies, getattr(self, name), constant)
        return xp.where(xp.isnan(self.least)[:, None], np.nan, xp.stack([columns[name] for name in names], axis=1))

    def quantiles(self, shares: Sequence[float]) -> np.ndarray:
        """Linear between order statistics, with the axes (series, share)."""
        xp, last = self.xp, self.pooled.shape[1] - 1
        below, fraction = np.divmod(np.multiply(shares, last), 1)
        places = np.concatenate([below, below + (fraction > 0)]).astype(int)
        ends = self._whole_ranking.at(places)
        low, high = ends[:, : len(shares)], ends[:, len(shares) :]
        return xp.where(xp.isinf(low), low, low + fraction.astype(low.dtype) * (high - low))

    @cached_property
    def mean(self) -> np.ndarray:
        return self.pooled.sum(axis=1) / self.pooled.shape[1]

    @cached_property
    def sd(self) -> np.ndarray:
        deviations, unit = self._standardised
        return unit * (dot(deviations, deviations) / max(1, deviations.shape[1] - 1)) ** 0.5

    @property
    def mcse(self) -> np.ndarray:
        """The Monte Carlo standard error of the mean."""
        return self.sd / Variances.of(self._halves(self._standardised[0])).ess() ** 0.5

    @property
    def ess_bulk(self) -> np.ndarray:
        return self._scores.ess()

    @property
    def ess_tail(self) -> np.ndarray:
        below = ((self._split <= cut[:, None, None]).astype(self.values.dtype) for cut in self.quantiles(_TAILS).T)
        return self.xp.minimum(*(Variances.of(indicator).ess() for indicator in below))

    @property
    def r_hat(self) -> np.ndarray:
        """The worse of location and spread, where spread is the distance from the median."""
        xp, flat = self.xp, self._split.reshape(len(self.values), -1)
        middle = flat.shape[1] // 2
        median = self._ranking.at(np.array([middle - 1, middle])).sum(axis=1) / 2
        folded = rank(xp.abs(flat - xp.where(xp.isfinite(median), median, 0)[:, None]))
        return xp.fmax(self._scores.r_hat(), Variances.of(folded.scores.reshape(self._split.shape)).r_hat())

    @cached_property
    def _standardised(self) -> tuple[np.ndarray, np.ndarray]:
        """Deviations from the mean in a unit that keeps their squares from overflow and underflow, and that unit."""
        unit = self.xp.maximum(self.greatest - self.mean, self.mean - self.least)
        deviations = self.pooled - self.mean[:, None]
        deviations /= unit[:, None]
        return deviations, unit

    def _halves(self, x: np.ndarray) -> np.ndarray:
        """Each half of a chain as a chain of its own. The middle draw of an odd number is left out."""
        count, chains, length = self.values.shape
        x, half = x.reshape(self.values.shape), length // 2
        if length % 2:
            x = self.xp.concatenate([x[:, :, :half], x[:, :, half + 1 :]], axis=2)
        return x.reshape(count, 2 * chains, half)

    @cached_property
    def _split(self) -> np.ndarray:
        return self._halves(self.values)

    @cached_property
    def _ranking(self) -> Ranking:
        return rank(self._split.reshape(len(self.values), -1))

    @cached_property
    def _whole_ranking(self) -> Ranking:
        """Of all draws, which the halves hold unless the chains are of odd length."""
        return rank(self.pooled) if self.values.shape[2] % 2 else self._ranking

    @cached_property
    def _scores(self) -> Variances:
        return Variances.of(self._ranking.scores.reshape(self._split.shape))
