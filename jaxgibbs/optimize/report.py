"""The monitored variables at an optimum, with standard errors by the delta method."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np

from jaxgibbs.analysis.terms import terms_of
from jaxgibbs.compiler import outputs
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.compiler.layout import fill
from jaxgibbs.errors import ModelError
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.optimize import idle
from jaxgibbs.optimize.objective import NUMBERS
from jaxgibbs.optimize.problem import Problem, work_of

_STEP = 1e-3  # of a central difference, in standard errors


def _deviance(joint: FactorGraph, whole: FactorGraph) -> Node:
    """As a run monitors it: censored cases add nothing, and nor do the priors of fixed nodes."""
    terms = [term for term in terms_of(joint, whole.arrays) if term.observed and term.factor.x is not None]
    return g.apply("*", -2, linear.add_up([linear.Part.whole(term.node) for term in terms], 1))


class Report:
    """A cell is NaN if it depends on an unknown that has no estimate. `whole` is the model with no node fixed."""

    def __init__(
        self, problem: Problem, whole: FactorGraph, monitor: str | Iterable[str] | None, fixed: Collection[str]
    ) -> None:
        self._problem, joint = problem, problem.joint
        names = [*outputs.default_names(whole), *fixed] if monitor is None else monitor
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._nodes: dict[str, tuple[Node, np.ndarray]] = {}
        for name in dict.fromkeys([names] if isinstance(names, str) else map(str, names)):
            if name in joint.arrays:
                array = joint.arrays[name]
                node, shape = fill(array, [(joint.statement_value(s), s.cells) for s in array.statements]), array.shape
            else:
                outputs.posterior(joint, [name])  # refuses any other name than this
                node, shape = _deviance(joint, whole), ()
            lacking = idle.lacking(node, problem.used)
            nothing_new = lacking.any() and node.leaves.isdisjoint(problem.cells) and name not in fixed
            if not lacking.all() and not (nothing_new and monitor is None):
                self._nodes[name], self.shapes[name] = (node, lacking), shape
            elif monitor is not None:
                sources = ", ".join(sorted({leaf.name for leaf in node.leaves if leaf not in problem.cells}))
                text = f"{name} has no estimate, as {sources or name} is summed out or is not in the objective"
                raise ModelError(text, None, "Leave it out of monitor, or use sample().")
        self.work = work_of([node for node, _ in self._nodes.values()]) + 1

    def _at(self, q: np.ndarray, datasets: np.ndarray) -> dict[str, np.ndarray]:
        ev = Evaluator.on_host({self._problem.leaf: q}, datasets)
        leaves: dict[Leaf, np.ndarray] = {
            leaf: np.full(leaf.size, np.nan) for node, _ in self._nodes.values() for leaf in node.leaves
        }
        ev = ev.given(leaves | {leaf: ev(node) for leaf, node in self._problem.values.items()})
        return {
            name: np.broadcast_to(
                np.where(lacking[datasets % len(lacking)], np.nan, ev(node)), (*q.shape[:-1], node.size)
            )
            for name, (node, lacking) in self._nodes.items()
        }

    def __call__(
        self, q: np.ndarray, axes: np.ndarray | None, datasets: np.ndarray
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Values and standard errors by lane. With `axes' axes` the covariance, a variance is |axes f'|^2."""
        values = self._at(q, datasets)
        known = np.zeros(len(q), bool) if axes is None else ~np.isnan(axes).any(axis=(1, 2))
        variances = {name: np.where(known[:, None], 0 * x, np.nan) for name, x in values.items()}
        if axes is not None and known.any():
            steps, block = _STEP * np.nan_to_num(axes).swapaxes(0, 1), max(NUMBERS // (len(q) * self.work), 1)
            for k in range(0, len(steps), block):
                up, down = (self._at(q + side * steps[k : k + block], datasets) for side in (1, -1))
                for name in variances:
                    variances[name] += np.sum(np.square((up[name] - down[name]) / (2 * _STEP)), axis=0)
        shapes = {name: (len(q), *shape) for name, shape in self.shapes.items()}
        errors = {name: np.sqrt(np.abs(x)).reshape(shapes[name]) for name, x in variances.items()}
        return {name: x.reshape(shapes[name]) for name, x in values.items()}, errors
