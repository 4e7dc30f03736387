"""The factors of the joint density: a law's log density over some rows, and the checks that go with it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import numpy as np

from jaxgibbs.compiler.calls import DistributionCall, arguments_of
from jaxgibbs.compiler.layout import Statement
from jaxgibbs.compiler.scope import numbers, refuse
from jaxgibbs.errors import DataError, ModelError
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends, ranges
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.nodes import Leaf, Node
from jaxgibbs.graph.symbolic import SYMBOLIC, Value, elementwise, lift, opaque, reduced
from jaxgibbs.language.syntax import Stochastic
from jaxgibbs.library import truncation
from jaxgibbs.library.backend import JAX, NUMPY
from jaxgibbs.library.records import BINARY, Array, Condition, Distribution, Domain, Formula, Shape, weakly_cached

Interval = tuple[Value | None, Value | None]  # lower < x <= upper


@dataclass(frozen=True)
class Check:
    """A condition on each row. `text` explains a failure, with a `{}` for each subject's value.

    A *parameter* check rules out invalid parents. A *bound* is an edge of the support that other nodes set. A *kept*
    check holds by the way that an unknown is updated.
    """

    holds: Node
    kind: Literal["parameter", "bound", "kept"]
    text: str
    subjects: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Factor:
    """The log density of some rows of a `~` statement, whose values are `x`.

    `mask` is 0 in the data sets of a batch that lack the row. With an `interval`, `x` is integrated over it. If it also
    gives idle unknowns a law (see `masking.py`), `unfilled` is the factor without that law.
    """

    statement: Statement
    rows: np.ndarray
    law: DistributionCall
    x: Value | None
    observed: bool
    density: Node
    checks: tuple[Check, ...]
    mask: Node | None = None
    interval: Interval | None = None
    unfilled: Factor | None = None

    @functools.cached_property
    def validity_terms(self) -> list[Node]:
        """0 where the checks that updates must watch hold, and minus infinity elsewhere."""
        return [g.apply("penalty", check.holds) for check in self.checks if check.kind != "kept"]

    @property
    def terms(self) -> list[Node]:
        return [self.density, *self.validity_terms]

    @functools.cached_property
    def checked(self) -> Node:
        """The log density of each row, with every check."""
        return g.add_all([self.density, *(g.apply("penalty", check.holds) for check in self.checks)])

    @functools.cached_property
    def leaves(self) -> frozenset[Leaf]:
        return frozenset().union(*(term.leaves for term in self.terms))

    @functools.cached_property
    def jumps(self) -> frozenset[Leaf]:
        """The leaves in which the density is not continuous with a gradient, inside its support."""
        record, parameters = self.law.distribution, self.law.parameters
        rigid = set(record.rigid if self.interval is None else ())
        if self.interval is not None or self.law.truncated:
            rigid |= set(record.rigid_cdf)
        nodes = [node for k in rigid for node in parameters[k].nodes if self.density.leaves]
        return depends.jumps([self.density], self.leaves).union(*(node.leaves for node in nodes))

    @functools.cached_property
    def edges(self) -> frozenset[Leaf]:
        """The leaves that move an edge of the support, or that meet one which moves."""
        return frozenset().union(*(check.holds.leaves for check in self.checks if check.kind == "bound"))

    def _on_edge(self, ev: Evaluator, row: int) -> bool:
        values = self.law.distribution.values
        if self.x is None or self.x.shape or values.whole or self.x.node.leaves:
            return False
        return float(ev(self.x.flat(self.rows.size))[row]) in {values.lower, values.upper} - {-math.inf, math.inf}

    def explain(self, ev: Evaluator, row: int, kind: type[ModelError], occasion: str = "") -> ModelError:
        """Why a row has no density, given an evaluator of one state of one data set."""
        count, law = self.rows.size, self.law

        def shown(value: Value) -> str:
            node = value.flat(count)
            if ev.knows_draws_of(node):
                return numbers(ev(node)[row::count])
            return f"an unknown from {node.range.lower:g} to {node.range.upper:g}"

        label = self.statement.label(int(self.rows[row]))
        for check in self.checks:
            if not ev(check.holds)[row]:
                problem = check.text.format(*map(shown, check.subjects), node=label)
                break
        else:
            call = f"{law.distribution.name}({', '.join(map(shown, law.parameters))})"
            value = f"{label} = {shown(self.x)}" if self.x else f"the censoring interval of {label}"
            density = ev(self.density)[row]
            problem = f"{value} {'has infinite density' if density > 0 else 'is impossible'} under {call}"
            if np.isnan(density):
                problem = f"{label} has invalid parameters: {call}"
                problem += ". Its matrix must be symmetric and positive definite" * any(
                    len(p.shape) > 1 for p in law.values
                )
        remedy = "Correct the data, or choose a distribution that allows it."
        if self._on_edge(ev, row):
            remedy = (
                "The value is on an edge of the support. Move it inside, or model that edge with a part of its own."
            )
        elif occasion:
            remedy = "Check the initial values, the data and the priors of its parents."
        return kind(problem + occasion, self.statement.relation.span, remedy)


def _every(holds: Value, count: int) -> Node:
    return g.spread(reduced("min", holds).flat(count), count)


def _within(x: Value, domain: Domain) -> Value:
    holds = lift(1.0)
    if domain.lower > -math.inf or not x.node.leaves:
        holds &= x > domain.lower if domain.open_lower or domain.lower == -math.inf else x >= domain.lower
    if domain.upper < math.inf or not x.node.leaves:
        holds &= x < domain.upper if domain.open_upper or domain.upper == math.inf else x <= domain.upper
    return holds & elementwise("is_whole", x) if domain.whole else holds


@functools.lru_cache(256)
def _arguments_read(condition: Condition, shapes: tuple[Shape, ...]) -> list[bool]:
    example = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        program = jax.make_jaxpr(functools.partial(condition.holds, JAX))(*example).jaxpr
    return [any(variable is used for step in program.eqns for used in step.invars) for variable in program.invars]


def _condition(condition: Condition, values: Sequence[Value]) -> tuple[Value, tuple[Value, ...]]:
    """Whether it holds, and the values that it reads. It is cut off from the others."""
    read = [True] * len(values)
    if any(node.leaves for value in values for node in value.nodes):
        read = _arguments_read(condition, tuple(value.shape for value in values))
    given = [v if used else Value(g.literal(1, v.width), v.shape) for v, used in zip(values, read, strict=True)]
    subjects = tuple(v for v, used in zip(values, read, strict=True) if used)
    return opaque("condition", condition.holds, given, values=BINARY, continuous=False), subjects


def _escaped(text: str) -> str:
    return " ".join(text.split()).replace("{", "{{").replace("}", "}}")


def parameter_checks(statement: Statement, law: DistributionCall, count: int) -> Iterator[Check]:
    record, relation = law.distribution, statement.relation
    assert isinstance(relation, Stochastic)
    arguments = arguments_of(relation.distribution, record)
    for parameter, value, syntax in zip(record.parameters, law.parameters, arguments, strict=False):
        need = (
            f"{'each element ' * (parameter.rank > 0)}must be {'a number' if parameter.infinite else parameter.domain}"
        )
        text = f"the {parameter.name} of {{node}}, {_escaped(syntax.span.text)}, is {{}}, but {need}"
        if not parameter.infinite:
            yield Check(_every(_within(value, parameter.tolerated), count), "parameter", text, (value,))
        elif not value.node.leaves:
            yield Check(_every(elementwise("==", value, value), count), "parameter", text, (value,))
    for condition in record.conditions:
        holds, subjects = _condition(condition, law.parameters)
        text = f"{record.name} needs {condition.text}, but for {{node}} it has {' and '.join(['{}'] * len(subjects))}"
        yield Check(_every(holds, count), "parameter", text, subjects)
    if law.lower and law.upper:
        text = "the bounds of {node} are {} and {}, but the lower must not pass the upper"
        yield Check(_every(law.lower <= law.upper, count), "parameter", text, (law.lower, law.upper))


def _formula(xp: Any, record: Distribution, side: int, *parameters: Array) -> Array:
    return record.bounds(xp, *parameters)[side]  # type: ignore[misc]


def support_bounds(law: DistributionCall) -> tuple[list[Value], list[Value]]:
    """The inclusive lower and upper bounds that the parameters and `T(,)` put on a value."""
    record = law.distribution
    ends: Sequence[Any] = (None, None)
    if record.bounds is not None and record.symbolic:
        ends = record.bounds(SYMBOLIC, *law.parameters)
    elif record.bounds is not None:
        ends = [_opaque_bound(record, side, law.parameters) for side in (0, 1)]
    lower, upper = ([lift(b) for b in pair if b is not None] for pair in zip(ends, (law.lower, law.upper), strict=True))
    return lower, upper


@weakly_cached
def _bound_condition(record: Distribution, side: int) -> Condition:
    return Condition(lambda xp, *parameters: _formula(xp, record, side, *parameters), "")


def _opaque_bound(record: Distribution, side: int, parameters: Sequence[Value]) -> Value | float | None:
    example = _formula(NUMPY, record, side, *(np.ones(value.shape) for value in parameters))
    if example is None or isinstance(example, int):
        return example
    bound = _bound_condition(record, side)
    read = _arguments_read(bound, tuple(value.shape for value in parameters))
    given = [v if used else Value(g.literal(1, v.width), v.shape) for v, used in zip(parameters, read, strict=True)]
    return opaque("bound", bound.holds, given, values=record.values)


def _support_checks(law: DistributionCall, x: Value, count: int, extra: Interval) -> Iterator[Check]:
    record, latent = law.distribution, bool(x.node.leaves)
    if not latent:
        need = f"{'each element of ' * (record.rank > 0)}a value of {record.name} must be {record.values}"
        yield Check(_every(_within(x, record.values), count), "bound", f"{{node}} is {{}}, but {need}", (x,))
    lower, upper = support_bounds(law)
    tests = [(x >= b, b, "at least") for b in lower] + [(x <= b, b, "at most") for b in upper]
    tests += [(x > extra[0], extra[0], "above")] if extra[0] else []
    tests += [(x <= extra[1], extra[1], "at most")] if extra[1] else []
    for holds, bound, words in tests:
        kept = latent and not record.values.whole and not bound.node.leaves
        text = f"{{node}} is {{}}, but here it must be {words} {{}}"
        yield Check(_every(holds, count), "kept" if kept else "bound", text, (x, bound))
    if record.value_condition is not None:
        holds, subjects = _condition(record.value_condition, [x, *law.parameters])
        text = f"{{node}} is {{}}, but {record.name} needs {record.value_condition.text}"
        text += "".join(" ({})" for _ in subjects[1:])
        fixed = latent and not (record.values.whole and any(value.node.leaves for value in subjects[1:]))
        yield Check(_every(holds, count), "kept" if fixed else "parameter", text, subjects)


def exclusive(law: DistributionCall) -> Interval:
    """The law's own bounds as an interval that leaves out its lower end."""
    if law.lower and law.distribution.values.whole:
        return elementwise("ceiling", law.lower) - 1, law.upper
    return law.lower, law.upper


def intersect(a: Interval, b: Interval) -> Interval:
    lower = elementwise("maximum", a[0], b[0]) if a[0] and b[0] else a[0] or b[0]
    return lower, elementwise("minimum", a[1], b[1]) if a[1] and b[1] else a[1] or b[1]


def with_ends(call: Callable[..., Array], has_lower: bool, has_upper: bool) -> Formula:
    """A formula of the ends that exist and then the parameters, from one that takes None for the others."""

    def formula(*arguments: Any, lead: int = 1) -> Array:
        rest = list(arguments[lead:])
        lower, upper = (rest.pop(0) if has else None for has in (has_lower, has_upper))
        return call(*arguments[:lead], lower, upper, *rest)

    return formula


@weakly_cached
def _mass_formula(record: Distribution, has_lower: bool, has_upper: bool) -> Formula:
    return with_ends(lambda xp, *rest: truncation.log_mass(xp, record, *rest), has_lower, has_upper)


def _log_mass(law: DistributionCall, interval: Interval) -> Value:
    ends = [end for end in interval if end]
    if not ends:
        return lift(0.0)
    formula = _mass_formula(law.distribution, interval[0] is not None, interval[1] is not None)
    return opaque("log_mass", formula, [*ends, *law.parameters])


def masked(checks: Iterable[Check], mask: Node) -> list[Check]:
    """The checks, made to hold where the mask is 0."""
    return [replace(check, holds=g.apply("maximum", g.apply("!", mask), check.holds)) for check in checks]


def make_factor(
    statement: Statement,
    rows: np.ndarray,
    law: DistributionCall,
    x: Value | None,
    *,
    observed: bool,
    evidence: Interval = (None, None),
    mask: Node | None = None,
    absorbed: bool = False,
) -> Factor:
    """The factor of `x`, or without one that of the evidence alone. An `absorbed` indicator is evidence elsewhere."""
    record, count = law.distribution, rows.size
    checks = list(parameter_checks(statement, law, count))
    interval = None
    if x is None:
        interval = intersect(exclusive(law), evidence)
        density = _log_mass(law, interval)
    else:
        checks += _support_checks(law, x, count, evidence)
        x = elementwise("round", x) if record.values.whole and not x.node.range.whole else x
        if absorbed:
            density = lift(0.0)
        elif record.symbolic:
            density = lift(record.log_density(SYMBOLIC, x, *law.parameters))
        else:
            density = opaque(record.name, record.log_density, [x, *law.parameters])
    if law.truncated and not absorbed:
        density -= _log_mass(law, exclusive(law))
    node = density.flat(count)
    if mask is not None:
        node = g.apply("*", mask, node)
        checks = masked(checks, mask)
    unproved = tuple(check for check in checks if not ranges.positive(check.holds.range))
    factor = Factor(statement, rows, law, x, observed, node, unproved, mask, interval)
    verify_constant(factor)
    return factor


def verify_constant(factor: Factor) -> None:
    """Refuses what is wrong whatever values the unknowns take."""

    def explain(at: tuple[int, ...]) -> ModelError:
        known = tuple(check for check in factor.checks if not check.holds.leaves)
        fixed = Factor(factor.statement, factor.rows, factor.law, factor.x, True, factor.density, known)
        return fixed.explain(Evaluator.on_host({}, at[0] if len(at) > 1 else 0), at[-1], DataError)

    for check in factor.checks:
        if not check.holds.leaves:
            refuse(g.value_of(check.holds) == 0, explain)
    if not factor.density.leaves:
        refuse(~(g.value_of(factor.density) > -math.inf), explain)
