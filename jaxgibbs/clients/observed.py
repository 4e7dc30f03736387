"""The observed nodes of a model, with what JAGS's `dic` module computes for each."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from jaxgibbs.clients.chains import Recorded
from jaxgibbs.clients.divergences import between_chains
from jaxgibbs.compiled.model import Compiled, building
from jaxgibbs.compiler.factors import Factor, support_bounds
from jaxgibbs.errors import ModelError
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Node
from jaxgibbs.library.supports import FIXED_SUM, INDICATOR
from jaxgibbs.optimize.problem import work_of

_NUMBERS = 2**22  # computed at once


class ObservedNodes:
    """They stand in the order of the text, and those of one relation in that of its loops, as in JAGS.

    With `divergences`, a model for which J is undefined is refused.
    """

    def __init__(self, model: Compiled, divergences: bool) -> None:
        factors = [factor for factor in model.joint.factors if factor.observed]
        self._factors = [factor for factor in factors if factor.x is not None]
        with building():
            for factor in factors if divergences else ():
                _require_fixed_support(factor)
            self._values: list[list[Node]] = [
                [value.flat(factor.rows.size) for value in factor.law.values if divergences] for factor in self._factors
            ]
        if not self._factors:
            raise ModelError("the model has no observed node", None, "Put the responses in the data.")
        roots = [*(factor.density for factor in self._factors), *(node for own in self._values for node in own)]
        leaves = frozenset().union(*(root.leaves for root in roots))
        self._latents, self._work = [p for p in model.joint.latents if p.leaf in leaves], work_of(roots)
        self.variables = list(dict.fromkeys(latent.name for latent in self._latents)) or ["deviance"]
        nodes = [(factor.statement, int(row)) for factor in self._factors for row in factor.rows]
        places = [(s.relation.span.start, *(at[row] for at in s.scope.counters.values())) for s, row in nodes]
        self._order = np.array(sorted(range(len(nodes)), key=places.__getitem__))
        self.names = [nodes[k][0].label(nodes[k][1]) for k in self._order]

    def blocks(self, draws: Recorded) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """For some draws at a time, the log densities (chain, draw, node) and J (pair of chains, draw, node)."""
        chains, count = draws.arrays[self.variables[0]].shape[:2]
        step = max(1, _NUMBERS // (max(self._work, len(self.names)) * chains**2))
        for first in range(0, count, step):
            yield self._block(draws.every(slice(first, first + step)), (*draws.seed, first))

    def _block(self, draws: Recorded, seed: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray | None]:
        lead = draws.arrays[self.variables[0]].shape[:2]
        flat = {name: draws.arrays[name].reshape(math.prod(lead), -1) for name in self.variables}
        ev = Evaluator.on_host({p.leaf: flat[p.name][:, p.cells].astype(float) for p in self._latents})

        def by_row(node: Node, rows: int, shape: tuple[int, ...] = ()) -> np.ndarray:
            x = np.broadcast_to(ev(node), (math.prod(lead), rows * math.prod(shape)))
            return np.moveaxis(x.reshape(*lead, *shape, rows), -1, 2)

        densities = np.concatenate([by_row(factor.density, factor.rows.size) for factor in self._factors], axis=2)
        if not any(self._values):
            return densities[..., self._order], None
        parts = []
        for k, (factor, nodes) in enumerate(zip(self._factors, self._values, strict=True)):
            rows, law = factor.rows.size, factor.law
            if any(node.leaves for node in nodes):
                values = [by_row(node, rows, value.shape) for node, value in zip(nodes, law.values, strict=True)]
                parts.append(between_chains(law, values, (*seed, k)))
            else:
                parts.append(np.zeros((math.comb(lead[0], 2), lead[1], rows)))
        return densities[..., self._order], np.concatenate(parts, axis=2)[..., self._order]


def _require_fixed_support(factor: Factor) -> None:
    """Between distributions with different supports the divergence is infinite."""
    law, record = factor.law, factor.law.distribution
    ends = [end for side in support_bounds(law) for end in side]
    ends += [value for value in law.parameters if record.support == FIXED_SUM and not value.shape]
    if factor.x is None or record.support == INDICATOR or any(node.leaves for end in ends for node in end.nodes):
        label = factor.statement.label(int(factor.rows[0]))
        problem = f"pD and popt are undefined, as {label} is censored or its support depends on unknowns"
        raise ModelError(problem, factor.statement.relation.span, "Monitor deviance, and use half its variance (pV).")
