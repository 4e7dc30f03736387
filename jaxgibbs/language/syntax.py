"""The syntax tree of a BUGS model. Every node keeps its place in the source."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from jaxgibbs.errors import Source, Span

Dialect = Literal["jags", "winbugs", "nimble"]

YOURS = "your "  # before a name of the user's that is also a built-in's. No model can spell it


@dataclass(frozen=True, eq=False)
class UserNames:
    """The user's functions and distributions, each with its name in the library. No dialect restates their calls.

    The `orphans` are the functions of a replaced distribution that the user's lacks, each with that distribution.
    """

    functions: Mapping[str, str] = field(default_factory=dict)
    distributions: Mapping[str, str] = field(default_factory=dict)
    orphans: Mapping[str, str] = field(default_factory=dict)


NO_NAMES = UserNames()


@dataclass(frozen=True, eq=False)
class Number:
    value: float
    span: Span


@dataclass(frozen=True, eq=False)
class Variable:
    """`x` has no subscripts (None); in `x[, j]` the blank subscript is None."""

    name: str
    subscripts: tuple[Expression | None, ...] | None
    span: Span


@dataclass(frozen=True, eq=False)
class Call:
    """A function, or an operator by its symbol: `neg`, `!`, `^` (also for `**`), `:`, `==` and the like.

    In NIMBLE, arguments may have `names`, and `[` takes a value and its subscripts, where a blank is a call of "".
    """

    name: str
    arguments: tuple[Expression, ...]
    span: Span
    names: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Chain:
    """Left-associative operators of one precedence, kept flat so that a long sum is not a deep tree.

    The operators are `+ -`, `* /`, `%*% %% %/%`, `&&` or `||`.
    """

    first: Expression
    rest: tuple[tuple[str, Expression], ...]
    span: Span


@dataclass(frozen=True, eq=False)
class AmbiguousRange(Chain):
    """A range with arithmetic beside it, such as `1 : n + k`, in a program whose dialect is not settled.

    As a chain it is JAGS's reading, `(1:n) + k`, and `inner` is the place of that `1:n`. `winbugs` is `1:(n + k)`.
    """

    inner: Span
    winbugs: Call


Expression = Number | Variable | Call | Chain


@dataclass(frozen=True, eq=False)
class Bounds:
    """`T(lower, upper)`, `C(lower, upper)` or JAGS's `I(lower, upper)`; a blank bound is None."""

    kind: str
    lower: Expression | None
    upper: Expression | None
    span: Span


@dataclass(frozen=True, eq=False)
class Stochastic:
    """`target ~ distribution bounds`, and the dialect whose rules it is held to."""

    target: Variable
    distribution: Call
    bounds: Bounds | None
    span: Span
    dialect: Dialect | None = None


@dataclass(frozen=True, eq=False)
class Deterministic:
    """`target <- value`, or `link(target) <- value`."""

    target: Variable
    link: str | None
    value: Expression
    span: Span


@dataclass(frozen=True, eq=False)
class Loop:
    counter: str
    values: Expression
    body: tuple[Relation | Loop, ...]
    span: Span


Relation = Stochastic | Deterministic


@dataclass(frozen=True, eq=False)
class Program:
    """A whole file. In a declaration the subscripts are the extents.

    `ambiguous` has the ranges that the dialects read differently, and `dialect` is the one in which they were read.
    `departs` says that something else in the text has another meaning than JAGS would give it.
    """

    declarations: tuple[Variable, ...]
    data: tuple[Relation | Loop, ...]
    model: tuple[Relation | Loop, ...]
    source: Source
    dialect: Dialect | None = None
    ambiguous: tuple[AmbiguousRange, ...] = ()
    departs: bool = False
    user: UserNames = NO_NAMES

    @property
    def reading(self) -> str:
        """What fixes the meaning besides the text: the dialect if it departs from JAGS's reading, and else nothing."""
        return self.dialect if (self.ambiguous or self.departs) and self.dialect and self.dialect != "jags" else ""
