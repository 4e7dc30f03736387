"""Checks the user's initial values and hands them to the latents."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgibbs.compiler import masking
from jaxgibbs.compiler.calls import Implied
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.compiler.layout import Array
from jaxgibbs.compiler.scope import number
from jaxgibbs.errors import DataError, closest, warn
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.symbolic import describe
from jaxgibbs.language.syntax import Deterministic


def flat_values(array: Array, value: Any, what: str) -> Any:
    if [n for n in value.shape if n > 1] != [n for n in array.shape if n > 1] or not value.size:
        span = array.statements[0].relation.span if array.statements else None
        problem = f"the {what} for {array.name} is {describe(value.shape)}, but {array.name} is {describe(array.shape)}"
        raise DataError(problem, span, "Give the whole array, with NA in the cells that you leave open.")
    return value.ravel()


def _check_settable(array: Array, flat: np.ndarray) -> None:
    for statement in array.statements:
        own = flat[statement.cells]
        if isinstance(statement.relation, Implied):
            continue
        if isinstance(statement.relation, Deterministic):
            clash, why = ~np.isnan(own), "computed with <-"
        else:
            data = own if array.data is None else np.atleast_2d(array.data)[0, statement.cells]
            clash, why = ~np.isnan(own) & array.always_given[statement.cells] & (own != data), "observed"
        if clash.any():
            label = array.label(int(statement.cells[clash.argmax()]))
            problem = f"{label} has the initial value {number(own[clash.argmax()])}, but it is {why}"
            raise DataError(problem, statement.relation.span, "Make that initial value NA, or leave it out.")


def check_support(latent: Latent, x: np.ndarray, what: str) -> None:
    lower, upper = (np.atleast_2d(g.value_of(end)) for end in (latent.lower, latent.upper))
    lower, upper = lower.min(axis=0), upper.max(axis=0)
    bad = (x < lower) | (x > upper) | np.isinf(x) | (latent.discrete & (np.abs(x - np.round(x)) > 1e-8))
    if bad.any():
        at, kind = int(bad.argmax()), "a whole number" if latent.discrete else "a number"
        label = latent.statement.array.label(int(latent.cells[at]))
        problem = f"the {what} of {label} is {number(x[at])}, but it must be {kind} from {lower[at]:g} to {upper[at]:g}"
        raise DataError(problem, latent.statement.relation.span, f"Change that {what}, or leave it out.")


def given_values(joint: FactorGraph, inits: Mapping[str, np.ndarray]) -> dict[Latent, np.ndarray]:
    """Each latent's initial values, NaN where there is none."""
    flat = {}
    for name, value in inits.items():
        if name in joint.arrays and joint.arrays[name].statements:
            flat[name] = flat_values(joint.arrays[name], value, "initial value")
            if joint.relations.dialect != "nimble":  # which overwrites them with data and computed values
                _check_settable(joint.arrays[name], flat[name])
        else:
            near = closest(name, [latent.name for latent in joint.latents])
            hint = f" Did you mean {near}?" if near else ""
            warn(f"The initial value of {name} is not used: it is not an unknown.{hint}")
    given = {}
    for latent in joint.latents:
        x = flat[latent.name][latent.cells] if latent.name in flat else np.full(latent.cells.size, np.nan)
        check_support(latent, x, "initial value")
        if not latent.support.elementwise:  # a constrained vector is given whole or not at all
            x = np.where(np.tile(np.isnan(x).reshape(-1, latent.rows).any(axis=0), x.size // latent.rows), np.nan, x)
        given[latent] = np.round(x) if latent.discrete else x
    return given if joint.relations.dialect in (None, "jags") else _without_impossible_states(joint, given)


def _without_impossible_states(joint: FactorGraph, given: dict[Latent, np.ndarray]) -> dict[Latent, np.ndarray]:
    """WinBUGS and NIMBLE start from discrete values of probability 0, and leave them at the first update."""
    states = frozenset(latent.leaf for latent, x in given.items() if latent.discrete and not np.isnan(x).all())
    unset = {latent.leaf: np.isnan(x) for latent, x in given.items()}
    values = {p.leaf: np.where(unset[p.leaf], masking.inside(p.leaf.range), x) for p, x in given.items()}
    ev, impossible = Evaluator.on_host(values, 0), []
    for node in (factor.checked for factor in joint.factors if factor.checked.leaves & states):
        with np.errstate(all="ignore"):
            rows = ~(ev(node) > -np.inf)
        for leaf in node.leaves:
            rows &= ~depends.downstream(node, leaf, unset[leaf][None])[0]
        impossible.append((node, rows))
    blamed = depends.upstream(impossible, states)
    dropped = {latent: blamed[latent.leaf] for latent in given if latent.leaf in blamed and blamed[latent.leaf].any()}
    if dropped:
        names = ", ".join(dict.fromkeys(latent.name for latent in dropped))
        warn(f"Some initial values of {names} have probability 0, and are replaced by values that are possible.")
    return given | {latent: np.where(cells, np.nan, given[latent]) for latent, cells in dropped.items()}
