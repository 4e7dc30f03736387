"""Order statistics and normal scores of many series at once, from one sort. Arrays have the axes (series, draw).

A draw's normal score is the normal quantile of its rank, and equal draws share the mean of their ranks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import jax


class Ranking(NamedTuple):
    at: Callable[[np.ndarray], np.ndarray]  # each series' draws of some ranks, counted from 0
    scores: np.ndarray


def rank(series: np.ndarray) -> Ranking:
    """Of float64 series without NaN in NumPy, or of any floating-point series in JAX."""
    if not isinstance(series, np.ndarray):
        return _on_device(series)
    return _by_counting(series) or _by_sorting(series)


@functools.lru_cache(maxsize=4)
def _score_table(size: int) -> np.ndarray:
    """Blom's scores by twice the rank from 0, which is whole for a tie too. They are symmetric about 0."""
    shares = (np.arange(size - 1) / 2 + 1 - 3 / 8) / (size + 1 / 4)
    lower = np.fromiter(map(NormalDist().inv_cdf, shares.tolist()), float, size - 1)
    return np.concatenate([lower, [0], -lower[::-1]])


def _by_counting(series: np.ndarray) -> Ranking | None:
    """Discrete draws need no sort. None unless each series takes whole steps from its least draw, and few of them."""
    count, size = series.shape
    if ((series[:, -1] - series[:, 0]) % 1 != 0).any():
        return None
    least = series.min(axis=1, keepdims=True)
    steps = series - least
    if not (most := steps.max()) < size:
        return None
    codes, width = steps.astype(np.intp), int(most) + 1
    if (np.add(codes, least, out=steps) != series).any():
        return None
    codes += width * np.arange(count)[:, None]
    counts = np.bincount(codes.ravel(), minlength=count * width).reshape(count, width)
    ends = counts.cumsum(axis=1)
    scores = _score_table(size).take(2 * ends - counts - 1, mode="clip").take(codes, out=steps, mode="wrap")
    return Ranking(lambda ranks: least + (ends[:, None] <= ranks[:, None]).sum(axis=2), scores)


def _by_sorting(series: np.ndarray) -> Ranking:
    """NumPy sorts integers three times as fast as it finds an order, so each draw's last bits give way to its position.

    Draws that agree in all their other bits end up side by side, and only those are compared in full.
    """
    size, flat = series.shape[1], series.ravel()
    table, low = _score_table(size), (1 << (flat.size - 1).bit_length()) - 1
    bits, spare = flat.view(np.int64), np.arange(flat.size)
    keys = bits & (np.iinfo(np.int64).max - low)
    if bits.min() < 0:  # sign and magnitude become two's complement, in which -0.0 is 0
        keys *= np.sign(bits)
    keys |= spare
    keys.reshape(series.shape).sort()
    close = np.empty(flat.size + 1, bool)  # to the draw before
    np.less_equal(np.bitwise_xor(keys[1:], keys[:-1], out=spare[1:]).view(np.uint64), low, out=close[1:-1])
    close[::size] = False
    order, scores = np.bitwise_and(keys, low, out=keys), spare.view(np.float64)
    scores[order.reshape(series.shape)] = table[::2].copy()
    if (places := np.flatnonzero(close[:-1] | close[1:])).size:
        begins, values = ~close[places], flat[order[places]]
        if (falls := (values[1:] < values[:-1]) & ~begins[1:]).any():
            runs = np.cumsum(begins)
            mixed = np.flatnonzero((np.bincount(runs[1:], falls) > 0)[runs])
            mended = mixed[np.lexsort((values[mixed], runs[mixed]))]
            order[places[mixed]], values[mixed] = order[places[mended]], values[mended]
        begins[1:] |= values[1:] != values[:-1]
        first = np.flatnonzero(begins)
        lengths = np.append(first[1:], places.size) - first
        scores[order[places]] = table[2 * (places[first] % size) + lengths - 1].repeat(lengths)
    return Ranking(lambda ranks: flat[order.reshape(series.shape)[:, ranks]], scores.reshape(series.shape))


def _on_device(series: jax.Array) -> Ranking:
    import jax
    import jax.numpy as jnp

    count, size = series.shape
    places = jax.lax.broadcasted_iota(jnp.int32, series.shape, 1)
    ordered, order = jax.lax.sort_key_val(series, places, is_stable=False)
    differs = ordered[:, 1:] != ordered[:, :-1]
    first = jax.lax.cummax(places * jnp.pad(differs, ((0, 0), (1, 0))), axis=1)
    last = jax.lax.cummin(jnp.where(jnp.pad(differs, ((0, 0), (0, 1))), places, size - 1), axis=1, reverse=True)
    in_order = jnp.asarray(_score_table(size), series.dtype)[first + last]
    scores = jnp.zeros_like(series).at[jnp.arange(count)[:, None], order].set(in_order, unique_indices=True)
    return Ranking(lambda ranks: ordered[:, ranks], scores)  # type: ignore[arg-type, return-value]
