"""Draws the variables of a model forwards, given stored values for some of its unknowns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxgibbs.compiled.draws import DrawMap, Source
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.compiler.layout import Array, fill
from jaxgibbs.compiler.unfolding import unfold
from jaxgibbs.errors import DataError, ModelError, warn
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import recursion
from jaxgibbs.graph.evaluate import Arguments, Evaluator
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.optimize.problem import work_of
from jaxgibbs.results.observed import as_counts


def drawing(nodes: Sequence[Node]) -> DrawMap:
    """The values of nodes that hold random draws, with fresh noise for each draw of a fit."""

    def draw(ev: Evaluator, number: jax.Array, words: jax.Array) -> list[jax.Array]:
        ev.stream = RandomStream.from_words(words).at(number)
        return [ev(node) for node in nodes]

    return DrawMap(draw, Arguments(nodes), work_of(list(nodes)) + sum(node.size for node in nodes))


class Forward:
    """Some variables in terms of fresh draws and of the leaves in `known`.

    `locate` gives, for cells of a variable, the stored cells that hold their values, or -1 for those to be drawn.
    """

    def __init__(
        self, joint: FactorGraph, names: Sequence[str], locate: Callable[[Array, np.ndarray], np.ndarray]
    ) -> None:
        known = {p.leaf: (p.statement.array, locate(p.statement.array, p.cells)) for p in joint.latents}
        definitions: dict[Leaf, Node] = {}
        for own in joint.simulations:
            statement = own.statement
            cells = locate(statement.array, statement.cells.reshape(statement.width, -1)[:, own.rows].ravel())
            stored = (cells >= 0).reshape(statement.width, -1)
            if (partly := stored.any(axis=0) & ~stored.all(axis=0)).any():
                problem = f"only a part of {statement.label(int(own.rows[partly.argmax()]))} has values"
                raise DataError(problem, statement.relation.span, "A vector node keeps its size, and is given whole.")
            if stored.all():
                known[own.leaf] = statement.array, cells
            elif stored.any():
                leaf = Leaf(own.leaf.name, cells.size, finite=False)
                known[leaf], definitions[own.leaf] = (statement.array, cells), replace(own, data=leaf).draw
            else:
                definitions[own.leaf] = own.draw
        self.simulated = list(dict.fromkeys(leaf.name for leaf in definitions))
        draws, heads = unfold(list(definitions.values()), frozenset(definitions))
        drawn = g.Substitution(recursion.resolve(dict(zip(definitions, draws, strict=True)) | heads))
        if lacking := [name for name in names if name not in joint.arrays]:
            raise ModelError(f"with these data, no relation defines {lacking[0]}", None, "Check the loop bounds.")
        self._relations, self.names, self.locate = joint.relations, names, locate
        self._arrays = [joint.arrays[name] for name in names]
        self._nodes = [
            drawn(fill(a, [(joint.statement_value(s), s.cells) for s in a.statements])) for a in self._arrays
        ]
        read = frozenset().union(*(node.leaves for node in self._nodes))
        self.known = {leaf: where for leaf, where in known.items() if leaf in read}
        for latent in joint.latents:
            if latent.leaf in read and (absent := known[latent.leaf][1] < 0).any():
                label = latent.statement.array.label(int(latent.cells[absent.argmax()]))
                problem = f"{label} is not in the fit, and cannot be simulated because the new data has nodes below it"
                remedy = "Leave those nodes out, or add the new cases to the fitted data and sample again."
                raise DataError(problem, latent.statement.relation.span, remedy)

    @functools.cached_property
    def _program(self) -> DrawMap:
        return drawing(self._nodes)

    def run(
        self, stored: Mapping[str, np.ndarray], lead: tuple[int, int], seed: int, dataset: int = 0
    ) -> dict[str, np.ndarray]:
        sources: dict[Leaf, Source] = {leaf: (stored[a.name], cells) for leaf, (a, cells) in self.known.items()}
        results = self._program(sources, lead[0] * lead[1], seed, dataset)
        for array, x in zip(self._arrays, results, strict=True):
            _warn_of_invalid(array, x)
        shaped = {a.name: x.reshape(*lead, *a.shape) for a, x in zip(self._arrays, results, strict=True)}
        return {name: as_counts(self._relations, name, x) for name, x in shaped.items()}


def _warn_of_invalid(array: Array, x: np.ndarray) -> None:
    cells = np.concatenate([np.zeros(0, int), *(statement.cells for statement in array.statements)])
    if count := int(np.isnan(x)[:, cells].any(axis=1).sum()):
        text = f"{array.name} is NaN in {count} of {len(x)} draws, in which the values above it are invalid or extreme."
        warn(f"{text} Very vague priors do that: tighten them, or fix those nodes.")
