"""Compiles the right-hand side of a `~` relation: the distribution, its parameters and its bounds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgibbs.compiler import arrays, spatial
from jaxgibbs.compiler.expressions import Expressions, blamed_on, check_count
from jaxgibbs.errors import ModelError, closest
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.symbolic import Value, elementwise
from jaxgibbs.language.nimble_calls import matched
from jaxgibbs.language.syntax import Call, Deterministic, Expression, Stochastic
from jaxgibbs.language.unsupported import OWN_CODE, unsupported
from jaxgibbs.library.continuous import FLAT, UNIFORM
from jaxgibbs.library.discrete import BINOMIAL, POISSON
from jaxgibbs.library.records import BINARY, NONNEGATIVE, REAL, Array, Distribution, Parameter, Shape
from jaxgibbs.library.supports import FIXED_SUM, INDICATOR


def _sum_density(xp: Any, x: Array, total: Array) -> Array:
    return xp.total(xp.penalty(xp.abs(x - total) <= 1e-8 * (1.0 + xp.abs(x))))


# `dsum` and `sum`, with the terms already added up.
TOTAL = Distribution(
    "dsum", (Parameter("sum"),), _sum_density, None, lambda xp, total: (total, 0.0), support=INDICATOR, symbolic=True
)

# `dloglik`, which multiplies the joint density by the exponential of its parameter. Its own value is a dummy.
LIKELIHOOD = Distribution(
    "dloglik",
    (Parameter("log likelihood", infinite=True),),
    lambda xp, x, term: 0.0 * x + term,
    None,
    lambda xp, term: (xp.zeros_like(term), xp.ones_like(term)),
    symbolic=True,
)
# `dconstraint`. As NIMBLE computes it, a 1 requires the condition and a 0 requires nothing.
CONSTRAINT = Distribution(
    "dconstraint",
    (Parameter("condition", BINARY),),
    lambda xp, x, holds: xp.times(x, xp.log(holds)),
    lambda xp, noise, holds: holds,
    lambda xp, holds: (holds, xp.zeros_like(holds)),
    values=BINARY,
    symbolic=True,
)
# WinBUGS lets an observed count be a fraction, as after a continuity correction. The likelihood keeps its formula.
FRACTIONAL = {
    record: replace(record, name=f"{record.name} of a fraction", values=NONNEGATIVE, parameters=parameters)
    for record, parameters in [
        (POISSON, POISSON.parameters),
        (BINOMIAL, (BINOMIAL.parameters[0], Parameter("size", NONNEGATIVE))),
    ]
}
_DEVICES = {"sum": TOTAL} | {own.name: own for own in (TOTAL, LIKELIHOOD, CONSTRAINT, *FRACTIONAL.values())}
_DEVICES |= spatial.PREDICTIONS


@dataclass(frozen=True)
class DistributionCall:
    """A distribution applied to arguments. Bounds are inclusive; `censored` ones are evidence and not truncation.

    `mutual` ones are nodes that this one bounds in turn (see `mutual_bounds.py`).
    """

    distribution: Distribution
    parameters: tuple[Value, ...]
    shape: Shape
    lower: Value | None = None
    upper: Value | None = None
    censored: bool = False
    mutual: bool = False

    @property
    def truncated(self) -> bool:
        """Whether the density is divided by the mass between the bounds."""
        bounded = self.lower is not None or self.upper is not None
        return bounded and not (self.censored or self.mutual) and self.distribution.log_cdf is not None

    @property
    def values(self) -> list[Value]:
        return [*self.parameters, *(bound for bound in (self.lower, self.upper) if bound)]

    def changed(self, change: Callable[[Value], Value]) -> DistributionCall:
        lower, upper = (bound and change(bound) for bound in (self.lower, self.upper))
        return replace(self, parameters=tuple(map(change, self.parameters)), lower=lower, upper=upper)

    def mapped(self, change: Callable[[Node], Node]) -> DistributionCall:
        return self.changed(lambda value: value.mapped(change))


def distribution_of(call: Call, known: Mapping[str, Distribution]) -> Distribution:
    if call.name in known:
        return known[call.name]
    if call.name in _DEVICES:
        return _DEVICES[call.name]
    if error := unsupported(call.name, call.span):
        raise error
    near = closest(call.name, known)
    remedy = f"Did you mean {near}?" if near else "docs/distributions.md lists the distributions."
    raise ModelError(f"unknown distribution {call.name}", call.span, f"{remedy} {OWN_CODE}")


def is_indicator(relation: Stochastic, known: Mapping[str, Distribution]) -> bool:
    return distribution_of(relation.distribution, known).support == INDICATOR


class Implied(Deterministic):
    """An indicator that is not observed, and so is only a function of its parents."""


def implied_value(relation: Stochastic) -> Implied:
    return Implied(relation.target, None, relation.distribution, relation.span)


def _snapped(value: Value) -> Value:
    """Data that rounding error has moved off a whole number goes back to it."""
    if value.node.leaves or value.node.range.whole:
        return value
    return elementwise("ifelse", elementwise("is_whole", value), elementwise("round", value), value)


def arguments_of(call: Call, record: Distribution) -> tuple[Expression, ...]:
    """In the order of the parameters. Only those of a user's distribution can still have names."""
    if not call.names:
        return call.arguments
    names = [parameter.name for parameter in record.parameters]
    found = matched(call, names)
    return tuple(found[name] for name in names if name in found)


def _bound(value: Value, shape: Shape) -> Value:
    """Of a vector, it has an element for each."""
    value = arrays.with_rank(value, len(shape)).dense()
    if shape and value.width not in (1, *shape):
        raise ValueError(f"a bound has {value.width} elements, but the node has {shape[0]}")
    return value.rearranged(np.arange(shape[0]) % value.width) if shape else value


def _any_unknown(values: list[Value]) -> bool:
    return any(node.leaves for value in values for node in value.nodes)


def compile_law(relation: Stochastic, record: Distribution, compile_: Expressions) -> DistributionCall:
    call, bounds = relation.distribution, relation.bounds
    # Censoring needs no distribution function, so it also applies to each element of a real vector.
    each = bounds and bounds.kind == "C" and record.rank == 1 and record.support.elementwise and record.values == REAL
    if bounds and record.log_cdf is None and record is not FLAT and not each:
        remedy = "Put the bounds in its parameters, or observe a dinterval node below it."
        raise ModelError(f"{call.name} cannot be bounded with {bounds.kind}(,)", bounds.span, remedy)
    if record is TOTAL:
        total = compile_(call).dense()
        return DistributionCall(record, (total,), total.shape)
    if spatial.PREDICTIONS.get(call.name) is record:
        return DistributionCall(record, *spatial.prediction(relation, compile_))
    wanted, most = ", ".join(parameter.name for parameter in record.parameters), len(record.parameters)
    check_count(call.name, len(call.arguments), most - record.optional, most, call.span, wanted)
    parameters = []
    for argument, parameter in zip(arguments_of(call, record), record.parameters, strict=False):
        # A size that is the sum of the observed counts, as WinBUGS allows, only conditions on it and is no cycle.
        read = compile_.aside if record.support == FIXED_SUM and not parameter.rank else compile_
        with blamed_on(call.name, argument.span):
            value = arrays.with_rank(read(argument), parameter.rank).dense()
        parameters.append(_snapped(value) if parameter.domain.whole else value)
    record = spatial.bind(record, parameters, call) if record.bind else record
    with blamed_on(call.name, call.span):
        shape = record.shape(*(value.shape for value in parameters)) if record.shape else ()
    if bounds is None:
        return DistributionCall(record, tuple(parameters), shape)
    with blamed_on(f"{bounds.kind}(,)", bounds.span):
        lower, upper = (_bound(compile_(end), shape) if end else None for end in (bounds.lower, bounds.upper))
    ends = [end for end in (lower, upper) if end]
    if record is FLAT:
        proper = len(ends) == 2 and all(end.node.finite for end in ends) and not _any_unknown(ends)
        return DistributionCall(UNIFORM, tuple(ends), ()) if proper else DistributionCall(FLAT, (), (), lower, upper)
    # JAGS reads I(,) as truncation and refuses it under unknown parameters, where WinBUGS means censoring.
    # If nothing is unknown, the two differ by a constant.
    censored = bool(each) or (bounds.kind != "T" and _any_unknown(parameters + ends * (bounds.kind == "C")))
    return DistributionCall(record, tuple(parameters), shape, lower, upper, censored)
