"""The monitored variables at an optimum, with standard errors by the delta method."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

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
from jaxgibbs.optimize.hessian import Rows
from jaxgibbs.optimize.objective import NUMBERS
from jaxgibbs.optimize.optima import End
from jaxgibbs.optimize.problem import Problem, work_of

_STEP = 1e-3  # of a central difference, in standard errors


def _deviance(joint: FactorGraph, whole: FactorGraph) -> Node:
    """As a run monitors it: censored cases add nothing, and nor do the priors of fixed nodes."""
    terms = [term for term in terms_of(joint, whole.arrays) if term.observed and term.factor.x is not None]
    return g.apply("*", -2, linear.add_up([linear.Part.whole(term.node) for term in terms], 1))


class Report:
    """A cell is NaN if it depends on an unknown that has no estimate. `whole` is the model with no node fixed.

    Effects are at their conditional modes. The standard error of one is its conditional standard deviation.
    """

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

    def at(self, q: np.ndarray, effects: np.ndarray | None, datasets: np.ndarray) -> dict[str, np.ndarray]:
        """Flat values, from the coordinates of the parameters and of any effects."""
        problem = self._problem
        known, values = {problem.leaf: q}, problem.values
        if problem.integral and effects is not None:
            known[problem.integral.effects.leaf], values = effects, values | problem.integral.effects.values
        ev = Evaluator.on_host(known, datasets)
        leaves: dict[Leaf, np.ndarray] = {
            leaf: np.full(leaf.size, np.nan) for node, _ in self._nodes.values() for leaf in node.leaves
        }
        ev = ev.given(leaves | {leaf: ev(node) for leaf, node in values.items()})
        return {
            name: np.broadcast_to(
                np.where(lacking[datasets % len(lacking)], np.nan, ev(node)), (*q.shape[:-1], node.size)
            )
            for name, (node, lacking) in self._nodes.items()
        }

    def shaped(self, flat: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: x.reshape(x.shape[:-1] + self.shapes[name]) for name, x in flat.items()}

    def values(self, ends: Sequence[End], datasets: np.ndarray, to_edges: bool = True) -> dict[str, np.ndarray]:
        """By lane. Without `to_edges`, a variance of 0 keeps the tiny value at which the search left it."""
        return self.shaped(self.at(self._point(ends, datasets, to_edges), _modes(ends), datasets))

    def _point(self, ends: Sequence[End], datasets: np.ndarray, to_edges: bool = True) -> np.ndarray:
        q, problem = np.array([end.q for end in ends]), self._problem
        edges = np.array([end.edges for end in ends]) * problem.logarithmic[datasets % len(problem.logarithmic)]
        return np.where((edges != 0) & problem.scalars & to_edges, np.copysign(np.inf, edges), q)

    def errors(self, ends: Sequence[End], datasets: np.ndarray) -> dict[str, np.ndarray]:
        """Standard errors by lane. With `axes' axes` the covariance, a variance is |axes f'|^2."""
        q, modes = self._point(ends, datasets), _modes(ends)
        axes = None if ends[0].axes is None else np.array([end.axes for end in ends])
        known = np.zeros(len(q), bool) if axes is None else ~np.isnan(axes).any(axis=(1, 2))
        variances = {name: np.where(known[:, None], 0 * x, np.nan) for name, x in self.at(q, modes, datasets).items()}
        if axes is not None and known.any():
            steps, block = _STEP * np.nan_to_num(axes).swapaxes(0, 1), max(NUMBERS // (len(q) * self.work), 1)
            for k in range(0, len(steps), block):
                up, down = (self.at(q + side * steps[k : k + block], modes, datasets) for side in (1, -1))
                for name in variances:
                    variances[name] += np.sum(np.square((up[name] - down[name]) / (2 * _STEP)), axis=0)
        if modes is not None:
            step = _STEP * np.array([end.effects.deviations for end in ends if end.effects])
            up, down = (self.at(q, modes + side * step, datasets) for side in (1, -1))
            at_edges = self.at(np.where([end.held for end in ends], np.nan, q), modes, datasets)
            for name, x in variances.items():
                effects, parameters = self._reads(self._nodes[name][0])
                conditional = np.where((effects == 1) & ~parameters, (up[name] - down[name]) / (2 * _STEP), np.nan)
                variances[name] = np.where(effects > 0, conditional**2, x + 0 * at_edges[name])
        return self.shaped({name: np.sqrt(np.abs(x)) for name, x in variances.items()})

    def _reads(self, node: Node) -> tuple[np.ndarray, np.ndarray]:
        """For each element, how many of the effects' coordinates it reads, and whether it reads a parameter."""
        assert self._problem.integral
        effects = self._problem.integral.effects
        parameters = idle.lacking(node, {leaf: np.ones((1, leaf.size), bool) for leaf in effects.values})[0]
        reads = Rows.of_node(effects.placed(node), [effects.leaf]).reads
        return np.full(node.size, effects.leaf.size) if reads is None else np.diff(reads.indptr), parameters


def _modes(ends: Sequence[End]) -> np.ndarray | None:
    return np.array([end.effects.modes for end in ends if end.effects]) if ends[0].effects else None
