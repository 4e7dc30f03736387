"""Sums within groups on an accelerator, with no scatter. The gradient of every subscript is such a sum.

A scatter adds atomically, in an order that differs between runs, and XLA makes it repeatable by sorting all lanes'
positions each time. Here a group's terms are picked by a mask if there are few terms or groups, and otherwise gathered
through a table that the host has sorted once. Neither multiplies by 0, so NaN stays in its own group.

Positions and values lie along the last axis.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

_FEW = 64  # terms or groups, up to which comparing each with each costs about as much as a density does
_MOST_PADDING = 4  # a table's entries for each term

Subscripted = Callable[[jax.Array, jax.Array], jax.Array]  # of values and positions, and linear in the values


def is_short(terms: int, groups: int) -> bool:
    """Whether to use masks, which need not know the positions in advance."""
    return min(terms, groups) <= _FEW


def _members(positions: jax.Array, groups: int) -> jax.Array:
    return positions[..., None] == jnp.arange(groups, dtype=positions.dtype)


def masked_sums(x: jax.Array, positions: jax.Array, groups: int) -> jax.Array:
    return jnp.sum(jnp.where(_members(positions, groups), x[..., None], 0), axis=-2, dtype=x.dtype)


def with_masked_gradient(gather: Subscripted, x: jax.Array, positions: jax.Array) -> jax.Array:
    """`gather(x, positions)`."""

    def picked(dx: jax.Array, positions: jax.Array) -> jax.Array:
        return jnp.sum(jnp.where(_members(positions, dx.shape[-1]), dx[..., None, :], 0), axis=-1)

    return _with_slope(gather, picked, x, positions)


def listed_sums(scatter: Subscripted, x: jax.Array, positions: jax.Array, known: np.ndarray, groups: int) -> jax.Array:
    """As `scatter(x, positions)`, where the host has the positions as `known`. The gradient is a plain gather."""
    return _with_slope(lambda x, _: _sum_by_tables(x, known, groups), scatter, x, positions)


def with_listed_gradient(gather: Subscripted, x: jax.Array, positions: jax.Array, known: np.ndarray) -> jax.Array:
    """`gather(x, positions)`, where the host has the positions as `known`."""

    def spread(dx: jax.Array, _: jax.Array) -> jax.Array:
        terms = jax.ShapeDtypeStruct((*dx.shape[:-1], known.size), dx.dtype)
        return jax.linear_transpose(lambda own: _sum_by_tables(own, known, dx.shape[-1]), terms)(dx)[0]

    return _with_slope(gather, spread, x, positions)


def _with_slope(function: Subscripted, same: Subscripted, x: jax.Array, positions: jax.Array) -> jax.Array:
    """The value comes from one form of a linear map, and derivatives from another, whose transpose is the better."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return function(x, positions)
    either = jax.custom_jvp(function)
    either.defjvp(lambda primals, tangents: (either(*primals), same(tangents[0], primals[1])))
    return either(x, positions)


def _sum_by_tables(x: jax.Array, positions: np.ndarray, groups: int) -> jax.Array:
    """A table lists each group's terms in a row. Groups of very different sizes get different tables."""
    counts, order = np.bincount(positions, minlength=groups), np.argsort(positions, kind="stable")
    is_even = groups * counts.max() <= _MOST_PADDING * (positions.size + groups)
    kinds = np.zeros(groups) if is_even else np.log(np.maximum(counts, 1)) // np.log(_MOST_PADDING)
    firsts, sums = np.cumsum(counts) - counts, []
    for kind in np.unique(kinds):
        own = np.flatnonzero(kinds == kind)[:, None]
        ranks = np.arange(max(counts[own].max(), 1))
        beyond = positions.size + np.arange(own.size * ranks.size).reshape(own.size, -1)  # read as 0
        table = np.where(ranks < counts[own], order.take(firsts[own] + ranks, mode="clip"), beyond)
        sums.append(jnp.sum(_distinct(x, table), axis=-1, dtype=x.dtype))
    if len(sums) == 1:
        return sums[0]
    return _distinct(jnp.concatenate(sums, axis=-1), np.argsort(np.argsort(kinds, kind="stable")))


def _distinct(x: jax.Array, table: np.ndarray) -> jax.Array:
    return x.at[..., table.astype(np.int32)].get(
        mode="fill", fill_value=0, unique_indices=True, wrap_negative_indices=False
    )
