"""Sums over states with few values that are independent given the flags above them, such as sites below a species.

The terms are written out once for each value, and simplified. What a value rules out or switches off then costs
nothing, and what the values have in common is computed once. The rows keep their places, so tables stay regular.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgibbs.analysis.cost import operations
from jaxgibbs.analysis.discrete import states
from jaxgibbs.analysis.latents import Declined, by_variable, cell_numbers, leaves_of
from jaxgibbs.analysis.marginalization import Marginalization, Tables
from jaxgibbs.analysis.paths import cells_read
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.fusion import fuse_predictors
from jaxgibbs.graph.nodes import Apply, Constant, Leaf, Node, dependants
from jaxgibbs.graph.products import work_with_lookups
from jaxgibbs.graph.rewrites import parts_of
from jaxgibbs.library.records import Array, Function
from jaxgibbs.numerics import forward
from jaxgibbs.numerics.random_stream import RandomStream

_DRAW = 8  # operations for each value of a cell


def _log_add(xp: Any, a: Array, b: Array) -> Array:
    """log(exp(a) + exp(b)). NaN marks an impossible state, as minus infinity does."""
    a, b = (xp.where(x < np.inf, x, -np.inf) for x in (a, b))
    high, low = xp.where(a > b, a, b), xp.where(a > b, b, a)
    return high + xp.softplus(xp.where(high > -np.inf, low - high, -np.inf))


_LOG_ADD = Function("sum out", lambda *given: _log_add(*given), (0, 0))


def _is_impossible(weight: Node) -> bool:
    return not weight.leaves and weight.range.upper == -np.inf


def _uniform(node: Node) -> Node:
    """A table of equal numbers as a literal, which the algebra can simplify with."""
    is_uniform = isinstance(node, Constant) and node.range.lower == node.range.upper
    return g.literal(node.range.lower, node.size) if is_uniform else node


def either(a: Node, b: Node) -> Node:
    """The log of the sum of two weights, from their logs."""
    possible = [x for x in (a, b) if not _is_impossible(x)] or [a]
    return g.apply(_LOG_ADD, a, b) if len(possible) == 2 else g.spread(possible[0], max(a.size, b.size))


def _rebuilt(node: Node, children: list[Node]) -> Node:
    """Knows that minus infinity absorbs a sum."""
    if isinstance(node, Apply) and node.function is _LOG_ADD:
        return either(*children)
    added = children if parts_of(node, "+") else children[:1] if parts_of(node, "-") else []
    return g.literal(-np.inf, node.size) if any(map(_is_impossible, added)) else _uniform(g.rebuild(node, children))


def at_value(roots: Sequence[Node], leaves: frozenset[Leaf], value: float) -> list[Node]:
    """The roots with every cell of some leaves at one value."""
    done: dict[Node, Node] = {leaf: g.literal(value, leaf.size) for leaf in leaves}
    for node in dependants(roots, leaves):
        if node not in done:
            done[node] = _rebuilt(node, [done.get(child, child) for child in node.children])
    return [done.get(root, root) for root in roots]


def _total(parts: Sequence[linear.Part], size: int) -> Node:
    """With like terms collected, so that a Bernoulli row is `y * eta - softplus(eta)`."""
    varying, fixed = linear.split(parts, frozenset().union(*(part.node.leaves for part in parts)))
    if _is_impossible(constant := _uniform(linear.add_up(fixed, size))):
        return constant
    varying = [dataclasses.replace(part, weight=_uniform(part.weight)) for part in varying]
    return g.apply("+", constant, linear.add_up(varying, size))


class _Layer:
    """Cells of which no row reads two. `weights` has the log weight of each cell, for each value in turn."""

    def __init__(self, latents: Sequence[Latent], terms: Sequence[Node]) -> None:
        if len({latent.leaf.range for latent in latents}) > 1:
            raise Declined("its cells have different values")
        self.latents, self.lowest, leaves = latents, latents[0].leaf.range.lower, leaves_of(latents)
        self.size, rest, inside, cells = sum(leaf.size for leaf in leaves), list[Node](), list[Node](), []
        for term, (cell, _) in zip(terms, cells_read(terms, latents, most=1), strict=True):
            for is_read, rows in g.groups(cell >= 0).items():
                (inside if is_read else rest).append(g.take(term, rows))
                cells += [cell[rows]] * is_read
        self.rest = at_value(rest, leaves, self.lowest)  # they may be selected from a node that reads the cells
        values = self.lowest + np.arange(int(states(latents[0])))
        self.weights = [
            _total(list(map(linear.Part.whole, at_value(inside, leaves, value), cells)), self.size) for value in values
        ]
        self.marginal = functools.reduce(either, self.weights)


class NestedSum(Marginalization):
    """The sum over one variable after another, the largest first, in at most `most_copies` of the terms.

    Raises `Declined` unless the cells of each are independent once those before it have been summed out.
    """

    def __init__(self, latents: Sequence[Latent], terms: Sequence[Node], most_copies: int) -> None:
        variables = sorted(by_variable(latents), key=lambda own: -sum(latent.leaf.size for latent in own))
        if math.prod(max(map(states, own)) for own in variables) > most_copies:
            raise Declined("it has too many joint values")
        self.latents, self._layers, leaves = latents, list[_Layer](), leaves_of(latents)
        self._terms = set(left := [term for term in terms if term.leaves & leaves])
        for variable in variables:
            self._layers.append(layer := _Layer(variable, left))
            left = [*layer.rest, layer.marginal]
        self._marginals = left
        self.needs = self._weights = fuse_predictors([weight for layer in self._layers for weight in layer.weights])
        self.couples_states = len(variables) > 1
        self.words = f"exact draw among {len(self._layers[0].weights)} values"
        self.words += ", after the flags above it" * self.couples_states

    def top_weights(self) -> tuple[list[Node], list[Node]]:
        """For each value of the last variable, its cells' log weights with the others summed out; and all the rest."""
        return self._layers[-1].weights, self._layers[-1].rest

    def tables(self, terms: Sequence[Node], moving: frozenset[Leaf]) -> Tables:
        """The terms that read its latents must be those from which it was made."""
        leaves = leaves_of(self.latents)
        assert self._terms >= {term for term in terms if term.leaves & leaves}
        return Tables(self._marginals[-1:], [*(x for x in terms if x.leaves.isdisjoint(leaves)), *self._marginals[:-1]])

    def log_marginal(self, ev: Evaluator, tables: Tables) -> Array:
        return jnp.sum(ev(tables.nodes[0]))

    def marginal_terms(self, terms: Sequence[Node]) -> list[Node] | None:
        """A sum over flags would join all the rows below each, which no update of single cells could afford."""
        if self.couples_states:
            return None
        layer = _Layer(self.latents, terms)
        return [*layer.rest, layer.marginal]

    @functools.cached_property
    def _cost(self) -> float:
        return work_with_lookups(fuse_predictors(self._marginals[-1:])) + 4 * sum(x.size for x in self._layers)

    def cost(self, tables: Tables) -> float:
        return self._cost

    def draw_cost(self, tables: Tables) -> float:
        return operations(self.needs) + _DRAW * sum(len(layer.weights) * layer.size for layer in self._layers)

    def draw(self, ev: Evaluator, tables: Tables, noise: RandomStream) -> dict[Leaf, Array]:
        """From the top down. A cell whose weights have all rounded to nothing keeps its value."""
        values: dict[Leaf, Array] = {}
        weights = self._weights
        for layer in reversed(self._layers):
            weights, own = weights[: -len(layer.weights)], weights[-len(layer.weights) :]
            chosen, possible = forward.draw_states(noise, jnp.stack([ev(weight) for weight in own]))
            old = jnp.concatenate([ev(latent.leaf) for latent in layer.latents])
            x = jnp.where(possible, layer.lowest + chosen.astype(ev.dtype), old)
            new = {leaf: x[at[0] : at[-1] + 1] for leaf, at in cell_numbers(layer.latents).items()}
            ev, values = ev.given(new), values | new
        return values
