"""Sums over, and draws, the states of independent discrete unknowns and of first-order chains.

Everything is in logarithms, so no path is lost to underflow. NaN marks an impossible state, as minus infinity does.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from jaxgibbs.kernels.noise import Noise


def _normalised(table: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The log of the sum over the first axis, and each term's share of it."""
    table = jnp.where(table < jnp.inf, table, -jnp.inf)
    top = jnp.max(table, axis=0)
    terms = jnp.exp(table - jnp.where(top > -jnp.inf, top, 0.0))
    total = jnp.sum(terms, axis=0)
    return top + jnp.log(total), terms * (1 / jnp.maximum(total, 1.0))


def _choose(shares: jax.Array, u: jax.Array) -> jax.Array:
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


def draw_states(noise: Noise, table: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A state for each unknown, and whether it had any that is possible."""
    totals, shares = _normalised(table)
    return _choose(shares, noise.uniform(totals.shape)), jnp.isfinite(totals)


def _filter(table: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each lane's log marginal, the law of its last state, and P(state before | state, all so far) at every step."""

    def step(log_alpha: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _normalised(log_alpha[:, None] + weights)

    log_alpha, backward = lax.scan(step, jnp.zeros_like(table[0, 0]), table)
    return *_normalised(log_alpha), backward


@jax.custom_jvp
def sum_out_chains(table: jax.Array) -> jax.Array:
    """The log marginal of chains, up to a constant, from log weights with the axes (step, state before, state, lane)."""
    return jnp.sum(_filter(table)[0])


@sum_out_chains.defjvp
def _chain_slope(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The slope in a log weight is the posterior probability of its transition."""
    totals, last, backward = _filter(primals[0])

    def step(law: jax.Array, kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.sum(kernel * law, axis=1), law

    laws = lax.scan(step, last, backward, reverse=True)[1]
    return jnp.sum(totals), jnp.sum(backward * laws[:, None] * tangents[0])


def draw_chains(noise: Noise, table: jax.Array) -> tuple[jax.Array, jax.Array]:
    """States with the axes (step, lane), and whether each lane had a possible path."""
    totals, last, backward = _filter(table)
    steps, states, _, lanes = table.shape
    before = _choose(jnp.moveaxis(backward, 1, 0), noise.uniform((steps, 1, lanes)))

    def step(state: jax.Array, options: jax.Array) -> tuple[jax.Array, jax.Array]:
        chosen = jnp.arange(states, dtype=jnp.int32)[:, None] == state
        return jnp.sum(jnp.where(chosen, options, 0), axis=0, dtype=jnp.int32), state

    return lax.scan(step, _choose(last, noise.uniform((lanes,))), before, reverse=True)[1], jnp.isfinite(totals)
