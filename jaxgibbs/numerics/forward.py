"""Sums over, and draws, the states of independent discrete unknowns and of first-order chains.

A chain's table of log weights has the axes (state before, state, step, lane). A pass over the steps vectorises along
the lanes. So a few long chains are cut into *blocks*, which run side by side: the product of each block's matrices
makes one step of a short chain, which gives the law at the ends of every block. On an accelerator
every pass over a long chain is a parallel scan instead.

No path is lost to underflow. NaN marks an impossible state, as minus infinity does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgibbs.backend import target
from jaxgibbs.backend.materialize import stored
from jaxgibbs.numerics import parallel_scan
from jaxgibbs.numerics.elementary import exp, log
from jaxgibbs.numerics.random_stream import RandomStream

_NARROW = 16  # states times lanes, up to which a pass over the steps does not vectorise
_WIDTH, _SHORTEST_BLOCK = 48, 8  # the lanes that blocks should make up, and the steps in one
_MOST_STATES = 6  # for blocks, whose products take the cube of this
# A parallel scan computes states^3 terms a step for each lane. With a few thousand chains, an accelerator does this
# many in the time that it takes to start the kernels of one turn of a loop.
_TERMS_A_TURN = 4096


def _total(x: jax.Array, axis: int = 0) -> jax.Array:
    """A sum over a few states, spelled out so that it fuses and vectorises along the lanes."""
    return functools.reduce(jnp.add, jnp.unstack(x, axis=axis)) if x.shape[axis] <= _MOST_STATES else jnp.sum(x, axis)


def _largest(x: jax.Array) -> jax.Array:
    """Likewise the maximum over the first axis."""
    if len(x) > _MOST_STATES:
        return jnp.max(x, axis=0)
    return functools.reduce(lambda a, b: jnp.where(a > b, a, b), jnp.unstack(x))


def _times(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """A product in each lane, of rows (..., state, lane) and a matrix (state, state, lane)."""
    if len(matrix) > _MOST_STATES:
        return jnp.sum(rows[..., None, :] * matrix, axis=-3)
    return functools.reduce(jnp.add, [rows[..., k, None, :] * line for k, line in enumerate(jnp.unstack(matrix))])


def _normalised(table: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The log of the sum over the first axis, and each term's share of it."""
    table = jnp.where(table < jnp.inf, table, -jnp.inf)
    top = _largest(table)
    terms = exp(table - jnp.where(top > -jnp.inf, top, 0.0))
    total = _total(terms)
    return top + log(total), terms * (1 / jnp.maximum(total, 1.0))


def log_sum(table: jax.Array) -> jax.Array:
    """Over the first axis. An impossible state adds 0 to a derivative of any order."""
    table = jnp.where(table > -jnp.inf, table, -jnp.inf)
    top = lax.stop_gradient(jnp.max(table, axis=0))
    total = jnp.sum(jnp.exp(table - jnp.where(top > -jnp.inf, top, 0.0)), axis=0)
    return top + jnp.log(jnp.where(top > -jnp.inf, total, 1.0))


def chain_increments(table: jax.Array) -> jax.Array:
    """What each step adds to its chain's log marginal, from a table with the axes (step, state before, state, lane)."""
    uniform = -math.log(table.shape[1])

    def advance(law: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        # The law is kept normalised, so the chains that share a lane each get their own total.
        law = log_sum(law[:, None] + weights)
        total = log_sum(law)
        return jnp.where(total > -jnp.inf, law - total, uniform), total

    return lax.scan(advance, jnp.full(table.shape[2:], uniform, table.dtype), table)[1]


def choose(shares: jax.Array, u: jax.Array) -> jax.Array:
    """Inverts the distribution on the first axis. A share of 0 is never chosen, whatever the rounding."""
    if len(shares) <= 16:
        sums = [shares[0]]
        for share in shares[1:]:
            sums.append(sums[-1] + share)
        return sum((partial <= u * sums[-1]).astype(jnp.int32) for partial in sums[:-1]) + jnp.zeros(u.shape, jnp.int32)
    partials = lax.scan(lambda total, share: (total + share,) * 2, jnp.zeros_like(shares[0]), shares)[1]
    return jnp.sum(partials[:-1] <= u * partials[-1], axis=0, dtype=jnp.int32)


@jax.custom_jvp
def sum_out(table: jax.Array) -> jax.Array:
    """The log marginal of independent unknowns, from log weights with the axes (state, unknown)."""
    return jnp.sum(_normalised(table)[0])


@sum_out.defjvp
def _sum_out_slope(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    totals, shares = _normalised(primals[0])
    return jnp.sum(totals), jnp.sum(shares * tangents[0])


def draw_states(noise: RandomStream, table: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A state for each unknown, and whether it had any that is possible."""
    totals, shares = _normalised(table)
    return choose(shares, noise.uniform(totals.shape)), jnp.isfinite(totals)


def count_blocks(states: int, steps: int, lanes: int) -> int:
    """Into how many blocks to cut each lane."""
    blocks = min(_WIDTH // lanes, steps // _SHORTEST_BLOCK)
    return blocks if states <= _MOST_STATES and blocks >= 4 else 1


def block_order(steps: int, blocks: int) -> np.ndarray:
    """The place of each step in a table that lists the first steps of all blocks, then their second ones, and so on."""
    lengths = steps // blocks + (np.arange(blocks) < steps % blocks)
    return np.concatenate([np.arange(length) * blocks + block for block, length in enumerate(lengths)])


def side_by_side(table: jax.Array, blocks: int, steps: int) -> jax.Array:
    """A table whose steps are in `block_order`, with the axes (state before, state, step, block, lane).

    Its places beyond the `steps` end the shorter blocks, and keep the state.
    """
    states, _, places, lanes = table.shape
    table = table.reshape(states, states, -1)
    if steps < places:
        stay = jnp.where(jnp.eye(states, dtype=bool), 0.0, -jnp.inf).astype(table.dtype)[..., None]
        table = jnp.where(jnp.arange(places * lanes, dtype=jnp.int32) < steps * lanes, table, stay)
    # Fused with a change of shape, the table would be computed one entry at a time.
    return stored(table).reshape(states, states, -1, blocks, lanes)


def _over_steps(step: Callable[..., Any], carry: Any, xs: Any, reverse: bool = False) -> tuple[Any, Any]:
    """`lax.scan` along the last axis but one, so that no table is transposed."""
    count = jax.tree.leaves(xs)[0].shape[-2]

    def read(k: Any) -> Any:
        return jax.tree.map(
            lambda x: lax.dynamic_index_in_dim(x, k, x.ndim - 2, False, allow_negative_indices=False), xs
        )

    def advance(k: jax.Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        k = count - 1 - k if reverse else k
        new, ys = step(state[0], read(k))
        put = functools.partial(lax.dynamic_update_index_in_dim, index=k, allow_negative_indices=False)
        return new, jax.tree.map(lambda every, y: put(every, y[..., None, :], axis=y.ndim - 1), state[1], ys)

    step = jax.jit(step)  # so that it is traced once
    shapes = jax.eval_shape(lambda: step(carry, read(0))[1])
    blank = jax.tree.map(lambda y: jnp.zeros((*y.shape[:-1], count, y.shape[-1]), y.dtype), shapes)
    return lax.fori_loop(np.int32(0), np.int32(count), advance, (carry, blank))


class _Filtered(NamedTuple):
    totals: jax.Array  # each lane's log marginal
    last: jax.Array  # the law of its last state
    kernels: list[jax.Array]  # P(state before | state, all so far): over the blocks if there are any, then every step


def _filter_in_logs(table: jax.Array, blocks: int) -> _Filtered:
    def multiply(product: jax.Array, weights: jax.Array) -> tuple[jax.Array, None]:
        return log_sum(jnp.moveaxis(product[:, :, None] + weights, 1, 0)), None

    def step(log_alpha: jax.Array, weights: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array | None]]:
        new, kernel = _normalised(log_alpha[:, None] + weights)
        return new, (kernel, log_alpha if blocks > 1 else None)

    states, lanes = len(table), table.shape[3] // blocks
    if blocks == 1:
        log_alpha, (kernel, _) = _over_steps(step, jnp.zeros((states, lanes), table.dtype), table)
        return _Filtered(*_normalised(log_alpha), [kernel])
    table = jnp.where(table < jnp.inf, table, -jnp.inf)
    products = _over_steps(multiply, table[:, :, 0], table[:, :, 1:])[0].reshape(states, states, blocks, lanes)
    log_alpha, (coarse, entering) = _over_steps(step, jnp.zeros((states, lanes), table.dtype), products)
    return _Filtered(*_normalised(log_alpha), [coarse, _over_steps(step, entering.reshape(states, -1), table)[1][0]])


def _filter_in_ratios(table: jax.Array, blocks: int) -> _Filtered:
    """Takes every exp and log outside the passes. A factor so small that a product might underflow becomes NaN."""
    states, lanes, floor = len(table), table.shape[3] // blocks, 0.45 * math.log(np.finfo(table.dtype).tiny)

    def scaled(x: jax.Array, total: jax.Array) -> jax.Array:
        x = x * (1 / total)
        return jnp.where((x > 0) & (x < math.exp(floor)), np.nan, x)

    def multiply(product: jax.Array, weights: jax.Array) -> tuple[jax.Array, None]:
        product = _times(product, weights)
        return scaled(product, _total(_total(product))), None

    def step(alpha: jax.Array, weights: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        sums = _times(alpha, weights)
        return scaled(sums, _total(sums)), (alpha, sums)

    def kernel(weights: jax.Array, alphas: jax.Array, sums: jax.Array) -> jax.Array:
        return alphas[:, None] * weights * (1 / jnp.where(sums > 0, sums, 1.0))

    table = jnp.where(table < jnp.inf, table, -jnp.inf)
    top = _largest(_largest(table))
    weights = exp(jnp.where((table < top + floor) & (table > -jnp.inf), np.nan, table - top))
    start, kernels = jnp.ones((states, lanes), table.dtype), []
    if blocks > 1:
        unit = jnp.broadcast_to(jnp.eye(states, dtype=table.dtype)[..., None], weights[:, :, 0].shape)
        products = _over_steps(multiply, unit, weights)[0].reshape(states, states, blocks, lanes)
        coarse_last, (entering, sums) = _over_steps(step, start, products)
        start, kernels = entering.reshape(states, -1), [kernel(products, entering, sums)]
    last, (alphas, sums) = _over_steps(step, start, weights)
    last = coarse_last if blocks > 1 else last
    totals = jnp.sum(jnp.sum(top + log(_total(sums)), axis=0).reshape(blocks, lanes), axis=0) + 0 * _total(last)
    return _Filtered(totals, last, [*kernels, kernel(weights, alphas, sums)])


def _in_parallel(table: jax.Array, blocks: int) -> bool:
    states, _, steps, width = table.shape
    pays = steps * blocks >= _SHORTEST_BLOCK and states**3 * (width // blocks) <= _TERMS_A_TURN
    return pays and not target.for_cpu()


def _end_to_end(x: jax.Array, blocks: int) -> jax.Array:
    """From blocks side by side to the axes (..., step, lane)."""
    *lead, steps, _ = x.shape
    return jnp.swapaxes(x.reshape(*lead, steps, blocks, -1), -3, -2).reshape(*lead, steps * blocks, -1)


def _in_blocks(x: jax.Array, blocks: int) -> jax.Array:
    """The reverse of `_end_to_end`."""
    *lead, _, lanes = x.shape
    return jnp.swapaxes(x.reshape(*lead, blocks, -1, lanes), -3, -2).reshape(*lead, -1, blocks * lanes)


def _backwards(
    join: parallel_scan.Binary, apply: parallel_scan.Binary, last: jax.Array, steps: jax.Array, blocks: int
) -> jax.Array:
    """What holds after each step, from what holds after the last. The blocks are side by side."""
    found = parallel_scan.states(join, apply, last[..., None, :], jnp.flip(_end_to_end(steps, blocks), -2))
    return _in_blocks(jnp.flip(found[..., :-1, :], -2), blocks)


def _filter_in_parallel(table: jax.Array, blocks: int) -> _Filtered:
    """The scan keeps no scale, so that its logs stay small. What each step adds to the total is found afterwards."""

    def sum_in_logs(terms: jax.Array) -> jax.Array:
        top = lax.stop_gradient(_largest(terms))
        total = _total(jnp.exp(terms - jnp.where(top > -jnp.inf, top, 0.0)))
        return top + jnp.log(jnp.where(top > -jnp.inf, total, 1.0))

    def levelled(x: jax.Array) -> jax.Array:
        top = lax.stop_gradient(_largest(x.reshape(-1, *x.shape[-2:])))
        return x - jnp.where(top > -jnp.inf, top, 0.0)

    def join(first: jax.Array, second: jax.Array) -> jax.Array:
        return levelled(sum_in_logs(jnp.swapaxes(first, 0, 1)[:, :, None] + second[:, None]))

    def apply(log_alpha: jax.Array, weights: jax.Array) -> jax.Array:
        return levelled(sum_in_logs(log_alpha[:, None] + weights))

    table = _end_to_end(jnp.where(table < jnp.inf, table, -jnp.inf), blocks)
    start = jnp.zeros((len(table), 1, table.shape[3]), table.dtype)
    entering = parallel_scan.states(join, apply, start, table)[:, :-1]
    leaving, kernel = _normalised(entering[:, None] + table)
    after, laws = _normalised(leaving)
    gains = jnp.where(after > -jnp.inf, after - sum_in_logs(entering), -jnp.inf)
    return _Filtered(jnp.sum(gains, axis=0) + math.log(len(table)), laws[:, -1], [_in_blocks(kernel, blocks)])


def _filter(table: jax.Array, blocks: int) -> _Filtered:
    """Of a table whose blocks are side by side. Logs are always safe, but a long pass would wait on each in turn."""
    if _in_parallel(table, blocks):
        return _filter_in_parallel(table, blocks)
    if blocks == 1 and len(table) * table.shape[3] > _NARROW:
        return _filter_in_logs(table, blocks)
    quick = _filter_in_ratios(table, blocks)

    def in_logs(state: tuple[Any, _Filtered]) -> tuple[Any, _Filtered]:
        return False, _filter_in_logs(jnp.where(state[0], table, 0.0), blocks)

    # Under vmap a cond would always take both branches, and a loop runs only when some chain needs it.
    return lax.while_loop(lambda state: state[0], in_logs, (~jnp.all(jnp.isfinite(quick.totals)), quick))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sum_over_paths(table: jax.Array, blocks: int) -> jax.Array:
    return jnp.sum(_filter(table, blocks).totals)


@_sum_over_paths.defjvp
def _chain_slope(blocks: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The slope in a log weight is the posterior probability of its transition."""
    totals, laws, kernels = _filter(primals[0], blocks)
    if _in_parallel(primals[0], blocks):
        laws = _backwards(_two_back, _one_back, laws, kernels[0], blocks)
    else:
        for kernel in kernels:
            last = laws.reshape(len(laws), -1)
            laws = _over_steps(lambda law, own: (_times(law, jnp.swapaxes(own, 0, 1)), law), last, kernel, True)[1]
    return jnp.sum(totals), jnp.sum(kernels[-1] * laws * tangents[0])


def _one_back(law: jax.Array, kernel: jax.Array) -> jax.Array:
    return _total(kernel * law, axis=1)


def _two_back(later: jax.Array, earlier: jax.Array) -> jax.Array:
    return _total(earlier[:, :, None] * later, axis=1)


def sum_out_chains(table: jax.Array) -> jax.Array:
    """The log marginal of chains, up to a constant, from a table that is `side_by_side`."""
    return _sum_over_paths(table.reshape(*table.shape[:3], -1), table.shape[3])


def draw_chains(noise: RandomStream, table: jax.Array) -> tuple[jax.Array, jax.Array]:
    """States with the axes (place in `block_order`, lane), and whether each lane had a possible path."""
    states, _, steps, blocks, lanes = table.shape
    table = table.reshape(states, states, steps, -1)
    totals, last, (*_, kernel) = _filter(table, blocks)
    numbers = jnp.arange(states, dtype=jnp.int32)

    def chosen(options: jax.Array, state: jax.Array) -> jax.Array:
        """The option, on the first axis, of each state."""
        return _total(jnp.where(numbers.reshape(-1, *[1] * state.ndim) == state, options, 0)).astype(jnp.int32)

    def step(state: jax.Array, options: jax.Array) -> tuple[jax.Array, jax.Array]:
        return chosen(options[:, None] if state.ndim > 1 else options, state), state

    # One uniform number at each step gives the state before, whichever state comes after.
    before, end = choose(kernel, noise.uniform(kernel.shape[2:])), choose(last, noise.uniform((lanes,)))
    if _in_parallel(table, blocks):
        paths = _backwards(lambda a, b: chosen(b[:, None], a), lambda state, b: chosen(b, state), end, before, blocks)
        return paths.reshape(-1, lanes), jnp.isfinite(totals)
    if blocks == 1:
        return _over_steps(step, end, before, reverse=True)[1], jnp.isfinite(totals)
    # Each block is followed back from all the states in which it may end, and the next block then says which.
    entering, paths = _over_steps(step, jnp.broadcast_to(numbers[:, None], before[:, 0].shape), before, reverse=True)
    ends = _over_steps(step, end, entering.reshape(states, blocks, lanes), reverse=True)[1]
    return chosen(paths, ends.reshape(1, -1)).reshape(-1, lanes), jnp.isfinite(totals)
