"""Where a model treats a variable's values as more than names, which the codes of text are not."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from jaxgibbs.compiler.plates import EQUALITIES, Axis
from jaxgibbs.errors import Span
from jaxgibbs.graph.nodes import ordered
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import (
    Call,
    Chain,
    Deterministic,
    Expression,
    Number,
    Program,
    Relation,
    Stochastic,
    Variable,
)

_INEQUALITIES = frozenset({"<", "<=", ">", ">=", "step"})
_SIZES = frozenset({"length", "dim", ":"})
_COPIES = frozenset({"c", "t", "rep"})


class Kind(enum.Enum):
    """What a model does with a variable's values, which decides whether they may be the codes of text."""

    CODE = enum.auto()  # in a subscript, a loop bound or an equality, or drawn by dcat
    SHOWN = enum.auto()  # only copied to a node that nothing reads
    LITERAL = enum.auto()  # tested for being a certain number
    ORDER = enum.auto()  # in an inequality, or an ordinal response
    AMOUNT = enum.auto()  # in arithmetic
    SUCCESSES = enum.auto()  # drawn by dbern or dbin, for which 0 has a meaning


@dataclass(frozen=True)
class Use:
    kind: Kind
    span: Span
    literal: float | None = None


_RESPONSES = {
    "dcat": Kind.CODE,
    **dict.fromkeys(("dordered.logit", "dordered.probit"), Kind.ORDER),
    **dict.fromkeys(("dbern", "dbin", "dbinom"), Kind.SUCCESSES),
}


def find_uses(program: Program) -> dict[str, list[Use]]:
    """The first use of each kind of each variable. A use of a computed node passes to what it is computed from.

    Arithmetic that only builds a subscript, as in `u[(a[i] - 1) * K + b[i]]`, treats codes as codes.
    """
    definitions: dict[str, list[tuple[Deterministic, frozenset[str]]]] = defaultdict(list)
    pending: list[tuple[Expression, Use, frozenset[str]]] = []
    read: set[str] = set()
    for relation, loops in walk.relations(program.data + program.model):
        counters, target = frozenset(loop.counter for loop in loops), relation.target
        roots = [(e, Kind.CODE) for e in (*walk.children(target), *(loop.values for loop in loops))]
        if isinstance(relation, Deterministic):
            definitions[target.name].append((relation, counters))
            read.update(variable.name for variable in walk.variables(relation.value) if variable.name != target.name)
        else:
            bounds = (relation.bounds.lower, relation.bounds.upper) if relation.bounds else ()
            roots += [(e, Kind.AMOUNT) for e in (*relation.distribution.arguments, *bounds) if e]
            roots.append((target, _RESPONSES.get(relation.distribution.name, Kind.AMOUNT)))
        read.update(variable.name for root, _ in roots for variable in walk.variables(root))
        pending += [(root, Use(kind, root.span), counters) for root, kind in roots]
    for name in definitions.keys() - read:
        span = definitions[name][0][0].span
        pending.append((Variable(name, None, span), Use(Kind.SHOWN, span), frozenset()))
    found: dict[str, dict[object, Use]] = defaultdict(dict)
    pending.reverse()
    while pending:
        expression, use, counters = pending.pop()
        pending += [(operand, own, counters) for operand, own in _operands(expression, use)]
        if not isinstance(expression, Variable) or (expression.name in counters and not expression.subscripts):
            continue
        if (use.kind, use.literal) not in found[expression.name]:
            found[expression.name][use.kind, use.literal] = use
            for relation, own in definitions.get(expression.name, ()):
                pending.append((relation.value, _computed(use, relation.span) if relation.link else use, own))
    return {name: list(uses.values()) for name, uses in found.items()}


def ancestry(program: Program) -> Callable[[Iterable[str]], set[str]]:
    """A function that gives some variables together with all that their values or distributions depend on."""
    parents: dict[str, set[str]] = defaultdict(set)
    for relation, _ in walk.relations(program.data + program.model):
        parents[relation.target.name].update(variable.name for variable in _reads(relation))
    return lambda names: set(ordered(names, lambda name: parents.get(name, ())))


def find_series(program: Program) -> dict[Axis, Span]:
    """The axes whose order matters to a density, each with a place in the model that shows it.

    Along them a cell follows from earlier ones, as in a random walk, or neighbours are subtracted, as cumulative
    probabilities are. A running total that is read only at its end is no such axis.
    """
    relations = list(walk.relations(program.data + program.model))
    above = ancestry(program)
    random = {relation.target.name for relation, _ in relations if isinstance(relation, Stochastic)}
    upstream, by_cell, series = above(random), set(random), dict[Axis, Span]()
    for relation, loops in (own for own in relations if own[0].target.name in upstream):
        counters, target = {loop.counter for loop in loops}, relation.target
        if isinstance(relation, Stochastic) and relation.distribution.name == "drw1":
            series[target.name, len(target.subscripts or (None,)) - 1] = relation.span
        moving = [
            (variable, k, at)
            for variable in (target, *_reads(relation))
            for k, at in enumerate(variable.subscripts or ())
            if at and any(own.name in counters for own in walk.variables(at))
        ]
        by_cell.update(variable.name for variable, _, _ in moving if variable.name != target.name)
        plain = {(variable.name, k): at.name for variable, k, at in moving if isinstance(at, Variable)}
        for variable, k, at in moving:
            if isinstance(at, Chain) and at.rest[0][0] in "+-":
                recurs = variable is not target and target.name in above([variable.name])
                if recurs or plain.get((variable.name, k)) in counters:
                    series.setdefault((variable.name, k), variable.span)
            elif isinstance(at, Call) and at.name == ":":  # as in `s[t] <- sum(e[1:t])`
                ends = {end.span.text for end in at.arguments}
                series |= {axis: variable.span for axis, t in plain.items() if axis[0] == target.name and t in ends}
    return {axis: span for axis, span in series.items() if axis[0] in by_cell}


def _reads(relation: Relation) -> list[Variable]:
    return list(walk.variables(relation.value if isinstance(relation, Deterministic) else relation.distribution))


def _operands(expression: Expression, use: Use) -> list[tuple[Expression, Use]]:
    """How each operand is used, if the expression's value is used so."""
    operands, span = walk.children(expression), expression.span
    name = expression.name if isinstance(expression, Call) else ""
    if isinstance(expression, Variable) or name in _SIZES or (name in ("max", "min") and len(operands) == 1):
        use = Use(Kind.CODE, span)
    elif name in EQUALITIES:
        literal = next((operand.value for operand in operands if isinstance(operand, Number)), None)
        use = Use(Kind.CODE if literal is None else Kind.LITERAL, span, literal)
    elif name in _INEQUALITIES:
        use = Use(Kind.ORDER, span)
    elif name == "ifelse" and operands:
        return [(operands[0], Use(Kind.AMOUNT, span)), *((operand, use) for operand in operands[1:])]
    elif isinstance(expression, Call | Chain) and name not in _COPIES:
        use = _computed(use, span)
    return [(operand, use) for operand in operands]


def _computed(use: Use, span: Span) -> Use:
    """The use of the operands of arithmetic."""
    if use.kind in (Kind.CODE, Kind.LITERAL):
        return Use(Kind.CODE, span)
    return use if use.kind is Kind.ORDER else Use(Kind.AMOUNT, span)
