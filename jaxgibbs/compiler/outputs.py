"""What a run records for each kept draw, and why a recorded value is not a number."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxgibbs.compiler.cycles import names_read
from jaxgibbs.compiler.factors import Factor, parameter_checks
from jaxgibbs.compiler.forward import Simulation
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.compiler.layout import Array, Statement
from jaxgibbs.errors import ModelError, SamplingError, closest, warn
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import linear, ties
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Node, ordered
from jaxgibbs.graph.symbolic import Value
from jaxgibbs.language.syntax import Deterministic
from jaxgibbs.library.records import Shape

DEFAULT_BYTES = 2**30  # of draws, when the user does not say what to monitor


@dataclass(frozen=True)
class Output:
    """A flat node and its shape. `defined` is 0 in holes, which alone may be NaN."""

    node: Node
    shape: Shape
    defined: Node


def variable_output(joint: FactorGraph, array: Array) -> Output:
    return Output(joint.value(array), array.shape, joint.defined(array))


def deviance(joint: FactorGraph) -> Output:
    """As in JAGS, censored cases add nothing."""
    parts = [linear.Part.whole(f.density) for f in joint.factors if f.observed and f.x is not None]
    return Output(g.apply("*", -2, linear.add_up(parts, 1)), (), g.literal(1))


def default_names(joint: FactorGraph) -> list[str]:
    """The unknowns and the derived quantities: all that varies, except arrays that are steps towards a density."""

    def parents(name: str) -> set[str]:
        statements = joint.arrays[name].statements if name in joint.arrays else []
        return {n for s in statements if isinstance(s.relation, Deterministic) for n in names_read(s.relation)}

    steps = set(ordered({name for factor in joint.factors for name in names_read(factor.statement.relation)}, parents))
    gaps = [(group.site.statement.array, group.site.cells[:, group.at].ravel()) for group in joint.groups if group.leaf]
    # A response whose only gaps are padding is no unknown.
    unknown = {a.name for a, cells in gaps if a.absent is None or not (a.given(cells) | a.absent[:, cells]).all()}
    values = joint.relations.values
    names = [
        array.name
        for array in dict.fromkeys(statement.array for statement in joint.relations.statements)
        if array.name in unknown
        or (
            any(values[s].leaves for s in array.statements if s in values)
            and (array.size == 1 or array.name not in steps)
        )
    ]
    return names or [array.name for array in joint.arrays.values() if array.statements]


def within_budget(joint: FactorGraph, names: Sequence[str], draws: int) -> list[str]:
    """Leaves out the largest arrays until the draws fit the default budget, and says which."""
    kept, dropped = sorted(names, key=lambda name: joint.arrays[name].size), []
    while 8 * draws * sum(joint.arrays[name].size for name in kept) > DEFAULT_BYTES and len(kept) > 1:
        if joint.arrays[kept[-1]].size <= 10:
            break
        dropped.append(kept.pop())
    if dropped:
        text = f"The draws of {', '.join(dropped)} are not kept, as all would pass {DEFAULT_BYTES / 2**30:g} GiB."
        warn(f"{text} Name them in monitor to keep them.")
    return [name for name in names if name in kept]


def posterior(joint: FactorGraph, names: Iterable[str]) -> dict[str, Output]:
    outputs = {}
    for name in names:
        if name in joint.arrays:
            outputs[f"posterior/{name}"] = variable_output(joint, joint.arrays[name])
        elif name == "deviance":
            outputs[f"posterior/{name}"] = deviance(joint)
        else:
            near = closest(name.partition("[")[0], [*joint.arrays, "deviance"])
            remedy = f"Did you mean {near}?" if near else f"The model has {', '.join(default_names(joint))}."
            raise ModelError(f"cannot monitor {name}, which is not a variable of the model", None, remedy)
    # A copy or a maximum of a node agrees exactly with that node's own draws.
    nodes = ties.together([output.node for output in outputs.values()])
    return {key: replace(output, node=node) for (key, output), node in zip(outputs.items(), nodes, strict=True)}


def explain_invalid(joint: FactorGraph, ev: Evaluator) -> ModelError:
    """Names the first node that is not a number although its parents are. `ev` holds the draws of the faulty report."""
    candidates: list[tuple[Node, Simulation | Statement]] = [(joint.simulated(s.leaf), s) for s in joint.simulations]
    candidates += [(joint.simulated(joint.statement_value(s)), s) for s in joint.relations.values]
    found: list[tuple[int, int, int, Simulation | Statement]] = []
    for node, owner in candidates:
        if ev.knows_draws_of(node) and (bad := np.isnan(np.asarray(ev(node)))).any():
            found.append((len(ordered([node], lambda n: n.children)), len(found), int(bad.argmax()), owner))
    if not found:
        return SamplingError("a monitored value is not a number", None, "Check the parameters of the observed nodes.")
    _, _, element, owner = min(found)
    if isinstance(owner, Simulation):
        law, count = owner.law.mapped(joint.simulated), owner.rows.size
        checks = tuple(parameter_checks(owner.statement, law, count))
        factor = Factor(
            owner.statement, owner.rows, law, Value(g.literal(math.nan)), False, g.literal(math.nan, count), checks
        )
        return factor.explain(ev, element % count, SamplingError, ", when it was to be simulated")
    problem = f"{owner.array.label(int(owner.cells[element]))} is not a number in one of the draws"
    remedy = (
        "Look for 0 / 0, or a log, root or power of a negative number. Guard it with ifelse(), or do not monitor it."
    )
    return SamplingError(problem, owner.relation.span, remedy)
