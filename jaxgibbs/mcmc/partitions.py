"""Moves of a mixture's labels with the weights and the empty components integrated out: swaps, splits and merges.

A split allocates a component's members to two, in random batches of growing size, each by the estimates from those
before it. A merge is judged by the probability that the same steps would have found the present allocation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgibbs.numerics.elementary import log, softplus
from jaxgibbs.numerics.forward import draw_states
from jaxgibbs.numerics.random_stream import RandomStream

GROWTH = 1.6  # of the number of members allocated, from one batch to the next
_SURE = 30.0  # the largest log odds of an allocation

Parameters = Any  # a tree of arrays whose first axis is that of the components


class Partition(NamedTuple):
    """An assignment of a mixture's rows to its components, with those components' sizes and parameters."""

    labels: jax.Array  # from 0, or -1 for a row that is left out
    counts: jax.Array
    parameters: Parameters  # those of an empty component mean nothing


class Mixture(NamedTuple):
    """What the moves need of a model. A membership has the axes (component, label)."""

    log_marginal: Callable[[jax.Array], jax.Array]  # of the labels, from their counts
    log_expected: Callable[[jax.Array], jax.Array]  # of the weights, given those
    log_likelihood: Callable[[Parameters], jax.Array]  # with the axes (component, label)
    start: Parameters  # for three components
    refined: Callable[[Parameters, jax.Array], Parameters]  # better estimates, given a membership
    # From estimates, a membership, present values and which to draw: values, and their log prior over their proposal.
    proposed: Callable[[RandomStream, Parameters, jax.Array, Parameters, jax.Array], tuple[Parameters, jax.Array]]


def _index(u: jax.Array, count: int) -> jax.Array:
    return jnp.minimum(jnp.floor(u * count).astype(jnp.int32), count - 1)


def _two(u: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Two different numbers below `count`."""
    first = _index(u[0], count)
    return first, (first + 1 + _index(u[1], count - 1)) % count


def swap_labels(
    noise: RandomStream, log_marginal: Callable[[jax.Array], jax.Array], old: Partition, tries: int
) -> Partition:
    """Each try offers the label of a random member's component another's place. Only the counts decide."""
    count, u = len(old.counts), noise.uniform((tries + 1, 3))
    places = jnp.arange(count, dtype=jnp.int32)

    def attempt(k: jax.Array, state: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Try 0 finds the height where the labels are. Near places are offered most, as far ones seldom fit."""
        sources, counts, height = state
        first = jnp.argmax(sources == old.labels[_index(u[k, 0], len(old.labels))]).astype(jnp.int32)
        step = 2 * u[k, 1] - 1
        second = first + (jnp.sign(step) * jnp.floor(count ** (step * step))).astype(jnp.int32)
        second = jnp.where((k > 0) & (second >= 0) & (second < count), second, first)
        order = jnp.where(places == first, second, jnp.where(places == second, first, places))
        new = sources[order], counts[order], log_marginal(counts[order])
        taken = jnp.log(u[k, 2]) < new[2] - height
        return jax.tree.map(lambda a, b: jnp.where(taken, a, b), new, state)

    first = places, old.counts, jnp.full((), -np.inf, old.counts.dtype)
    sources, counts, _ = lax.fori_loop(np.int32(0), np.int32(tries + 1), attempt, first)
    targets = jnp.sum(jnp.where(sources == places[:, None], places, 0), axis=1, dtype=jnp.int32)
    parameters = jax.tree.map(lambda x: x[sources], old.parameters)
    return Partition(jnp.where(old.labels < 0, -1, targets[old.labels]), counts, parameters)


def _allocate(
    noise: RandomStream, mixture: Mixture, members: jax.Array, anchors: jax.Array, sides: jax.Array, draws: jax.Array
) -> tuple[jax.Array, jax.Array, Parameters, jax.Array]:
    """Which members go to the second part, and the log probability of that. Unless it `draws` them, they are `sides`.

    Also estimates for the two parts and for their union, and the membership that those come from.
    """
    u = noise.uniform((2, len(members)))
    whole = members.astype(u.dtype)
    size, thresholds = jnp.sum(whole), log(u[1] / (1 - u[1]))
    turns = jnp.where(anchors, -1.0, jnp.where(members, size * u[0], np.inf))

    def membership(sides: jax.Array, done: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A part of few members has no spread to estimate, so it borrows a little of all of them."""
        parts = jnp.stack([(turns < done) & ~sides, (turns < done) & sides, members]).astype(u.dtype)
        counts = jnp.sum(parts, axis=1)
        borrowed = jnp.where(done < size, 2 / counts, counts**-3) / size
        return parts + borrowed[:, None] * whole, counts

    def batch(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, done, sides, odds, estimates = state
        weights, counts = membership(sides, done)
        estimates = mixture.refined(estimates, weights)
        heights = mixture.log_likelihood(jax.tree.map(lambda x: x[:2], estimates))
        new = heights[1] - heights[0] + jnp.log(counts[1] / counts[0])
        new, following = jnp.where(jnp.isnan(new), 0.0, jnp.clip(new, -_SURE, _SURE)), GROWTH * (done + 2) - 2
        now = (turns >= done) & (turns < following)
        return done, following, jnp.where(now & draws, thresholds < new, sides), jnp.where(now, new, odds), estimates

    zero = jnp.zeros((), u.dtype)
    first = zero, zero, sides, jnp.zeros_like(whole), mixture.start
    done, _, sides, odds, estimates = lax.while_loop(lambda state: state[0] < size, batch, first)
    log_probability = -jnp.sum(jnp.where(members & ~anchors, softplus(jnp.where(sides, -odds, odds)), 0.0))
    return sides, log_probability, estimates, membership(sides, done)[0]


def split_or_merge(noise: RandomStream, mixture: Mixture, old: Partition) -> Partition:
    """Takes two labels at random. If they share a component it may split between them, and else theirs may merge."""
    labels, counts, u = old.labels, old.counts, noise.uniform((3,))
    every, places = jnp.arange(len(labels)), jnp.arange(len(counts))
    first, second = _two(u, len(labels))
    kept, other = labels[first], labels[second]
    splits, members = kept == other, (labels == kept) | (labels == other)
    merged = jnp.where(places == kept, jnp.sum(members), jnp.where(places == other, 0, counts))
    vacancies = jnp.where(merged == 0, mixture.log_expected(merged), -np.inf)
    vacant, has_room = draw_states(noise, vacancies[:, None])
    other = jnp.where(splits, vacant[0], other)

    sides = jnp.where(splits, every == second, labels == other)
    anchors = (every == first) | (every == second)
    sides, log_allocation, estimates, membership = _allocate(noise, mixture, members, anchors, sides, splits)
    present = jax.tree.map(lambda x: x[jnp.stack([kept, other, kept])], old.parameters)
    draws = jnp.stack([splits, splits, ~splits])
    values, log_ratios = mixture.proposed(noise, estimates, membership, present, draws)

    heights, moved = mixture.log_likelihood(values), jnp.sum(members & sides)
    parted = merged + moved * ((places == other).astype(counts.dtype) - (places == kept))
    log_priors = mixture.log_marginal(jnp.stack([parted, merged]))
    gain = jnp.sum(jnp.where(members, jnp.where(sides, heights[1], heights[0]) - heights[2], 0.0))
    gain += log_priors[0] - log_priors[1] + log_ratios[0] + log_ratios[1] - log_ratios[2]
    gain -= log_allocation + jax.nn.log_softmax(vacancies)[other]
    possible = has_room[0] & (jnp.minimum(labels[first], labels[second]) >= 0) & jnp.isfinite(gain)
    taken = possible & (jnp.log(u[2]) < jnp.where(splits, gain, -gain))

    def placed(all_: jax.Array, new: jax.Array) -> jax.Array:
        own = jnp.where((places == other)[:, None], new[1], all_)
        return jnp.where((places == kept)[:, None], jnp.where(splits, new[0], new[2]), own)

    new = Partition(
        jnp.where(members, jnp.where(sides & splits, other, kept), labels),
        jnp.where(splits, parted, merged),
        jax.tree.map(placed, old.parameters, values),
    )
    return Partition(*jax.tree.map(lambda a, b: jnp.where(taken, a, b), new, old))
