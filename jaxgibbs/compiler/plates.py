"""Plates: the sets of things, such as patients or clinics, that a model's axes and loops run over.

In `y[i] ~ dnorm(u[clinic[i]], 1)`, the axes of `y` and `clinic` are one plate. The axis of `u` is another, and the
values of `clinic` are its *codes*. Only the way in which the model uses its arrays joins them. Equal sizes never do,
and nor does one loop around two relations that share no array.

    plates = find_plates(program)
    plates.of_axis("y", 0) is plates.of_axis("clinic", 0)
    plates.of_values("clinic") is plates.of_axis("u", 0)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Call, Chain, Deterministic, Expression, Loop, Number, Program, Relation, Variable
from jaxgibbs.library.functions import FUNCTIONS
from jaxgibbs.library.operators import OPERATORS

Axis = tuple[str, int]  # a variable, and the position of a subscript counted from 0

_ELEMENTWISE = {name for f in (*OPERATORS, *FUNCTIONS) if not any(f.ranks) for name in (f.name, *f.aliases)} | {"rank"}
EQUALITIES = frozenset({"equals", "==", "!="})
# Every axis of the arguments of these, and of the node that they describe, runs over the same components.
_COMPONENTWISE = frozenset(
    {"inprod", "inverse", "logdet", "interp.lin", "dnormmix", "dpick", "drw1", "dsample", "dmulti", "dmultinom"}
    | {"ddirch", "ddirich", "dmnorm", "dmnorm.vcov", "dmt", "dwish", "dscaled.wishart"}
)


@dataclass(eq=False)
class Plate:
    """One set of things. Compare plates with `is`."""

    axes: list[Axis] = field(default_factory=list)  # that have a cell for each thing
    codes: list[str] = field(default_factory=list)  # variables whose values each pick one thing
    loops: list[Loop] = field(default_factory=list)  # whose counters run over the things, or over some of them
    size: int | None = None  # the cells that the model has room for, where numbers or plain data state that


@dataclass(frozen=True, eq=False)
class Plates:
    """The plates of a program's data and model blocks."""

    _by_member: dict[Hashable, Plate]
    _by_loop: dict[Loop, list[Plate]]
    read_whole: frozenset[Axis]  # read by something other than a counter or a code, as in `b[1]` or `b[]`
    ranks: Mapping[str, int]  # each array's number of axes, where it is known

    def of_axis(self, name: str, position: int) -> Plate:
        """An axis that the model ties to no other is a plate of its own."""
        return self._by_member.setdefault((name, position), Plate([(name, position)]))

    def of_values(self, name: str) -> Plate | None:
        """The plate whose things a variable's values pick, if all of them pick from one."""
        return self._by_member.get(_Values(name))

    def of_counter(self, relation: Relation, loop: Loop) -> Plate | None:
        """What the counter of a loop runs over in one relation within it."""
        return self._by_member.get(_Counter(relation, loop))

    def of_loop(self, loop: Loop) -> Sequence[Plate]:
        """What a loop runs over. That is several plates if, say, it gives priors to unrelated arrays."""
        return self._by_loop.get(loop, ())


def find_plates(
    program: Program,
    data: Mapping[str, np.ndarray] | None = None,
    levels: Mapping[str, Collection[str]] | None = None,
    labels: Mapping[Axis, Collection[str]] | None = None,
) -> Plates:
    """The plates of a program, which needs no data.

    One data set's `data` adds each plate's `size`, and the axes of arrays that the model never subscripts. `levels`
    holds the labels of the variables that are text, and `labels` those of axes. They keep apart plates that
    only share a prior.
    """
    return _Finder(program, data or {}, levels or {}).plates(labels or {})


def order_matters(array: np.ndarray, axis: int) -> bool:
    """Whether reordering an axis changes an array. It does not change a constant or a multiple of the identity."""
    if array.ndim == 2 and array.shape[0] == array.shape[1] > 1:
        return not np.array_equal(array, np.where(np.eye(len(array), dtype=bool), array[0, 0], array[0, 1]))
    return not np.array_equal(array, np.roll(array, 1, axis), equal_nan=True)


@dataclass(frozen=True)
class _Values:
    """The values of a variable. `at` holds its literal subscripts, as `x[i, 1]` and `x[i, 2]` may be unrelated."""

    name: str
    at: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class _Counter:
    relation: Relation
    loop: Loop


@dataclass(frozen=True)
class _Meaning:
    """What the value of an expression picks, and what its axes run over, each with the text of its first subscript."""

    picks: Hashable | None = None
    axes: tuple[tuple[Hashable, str], ...] = ()


class _Finder:
    """Infers plates as a type checker infers types: each use links some members, and linked members are one plate.

    A subscript, a copy or a comparison links *directly*. A shared counter or vector operation links *indirectly*.
    """

    def __init__(self, program: Program, data: Mapping[str, np.ndarray], levels: Mapping[str, Collection[str]]) -> None:
        self._data, self._levels = data, levels
        self._direct: list[Sequence[Hashable]] = []
        self._indirect: list[Sequence[Hashable]] = []
        self._counted: dict[_Counter, list[Hashable]] = defaultdict(list)
        self._columns: dict[str, dict[_Values, None]] = defaultdict(dict)
        self._ends: dict[Hashable, list[Expression | None]] = defaultdict(list)
        self._read_whole: set[Axis] = set()
        relations = list(walk.relations(program.data + program.model))
        self._ranks = {name: x.ndim for name, x in data.items()}
        for variable in (*program.declarations, *(v for relation, _ in relations for v in _variables(relation))):
            if variable.subscripts:
                self._ranks[variable.name] = len(variable.subscripts)
        for variable in program.declarations:
            for position, end in enumerate(variable.subscripts or ()):
                self._ends[variable.name, position].append(end)
        # A single number is a size, as in `u[J]` and `v[J]`, unless it is a label, a category or a copy of a code.
        self._scalar_codes = {*levels, *(r.target.name for r, _ in relations if _defines_code(r))}
        self._varying = {r.target.name for r, _ in relations if not _is_filler(r, self._ranks)}
        # The number of axes of `mu <- X %*% b` is learnt from its right side, which later relations may define.
        unsized = [(r, loops) for r, loops in relations if r.target.name not in self._ranks]
        while unsized:
            for relation, loops in unsized:
                self._read(relation, loops)
            left = [(r, loops) for r, loops in unsized if r.target.name not in self._ranks]
            unsized = left if len(left) < len(unsized) else []
        for relation, loops in relations:
            self._read(relation, loops)

    def _read(self, relation: Relation, loops: tuple[Loop, ...]) -> None:
        self._relation, self._loops = relation, dict[str, Loop]()
        for loop in loops:
            ends = _ends_of(loop.values)
            for end in ends:
                self._meaning(end)
            if not ends:
                self._link(self._direct, _Counter(relation, loop), self._meaning(loop.values).picks)
            self._loops[loop.counter] = loop
        if isinstance(relation, Deterministic):
            value = self._meaning(relation.value)
            if value.axes:
                self._ranks.setdefault(relation.target.name, len(value.axes))
            target = self._variable(relation.target)
            self._broadcast([target, value])
            self._link(self._direct, target.picks, None if relation.link else value.picks)
            return
        name, arguments = relation.distribution.name, [self._meaning(a) for a in relation.distribution.arguments]
        if name in _COMPONENTWISE and name not in ("dnormmix", "dpick") and arguments and arguments[0].axes:
            self._ranks.setdefault(relation.target.name, 2 if "wish" in name else 1)
        target = self._variable(relation.target)
        for bound in (relation.bounds.lower, relation.bounds.upper) if relation.bounds else ():
            if bound:
                self._meaning(bound)
        if name in _COMPONENTWISE:
            self._match(axis for meaning in (target, *arguments) for axis in meaning.axes)
        elif name == "dcat" and arguments and len(arguments[0].axes) == 1 and arguments[0].axes[0][1] == "1":
            self._link(self._direct, target.picks, arguments[0].axes[0][0])

    def _meaning(self, expression: Expression) -> _Meaning:
        if isinstance(expression, Variable):
            return self._variable(expression)
        if isinstance(expression, Call):
            return self._call(expression.name, [self._meaning(argument) for argument in expression.arguments])
        if isinstance(expression, Chain):
            result = self._meaning(expression.first)
            for operator, operand in expression.rest:
                result = self._call(operator, [result, self._meaning(operand)])
            return result
        return _Meaning()

    def _call(self, name: str, arguments: Sequence[_Meaning]) -> _Meaning:
        axes, picks = [axis for a in arguments for axis in a.axes], None
        if name in EQUALITIES:
            self._link(self._direct, *(a.picks for a in arguments))
        elif name == "ifelse" or (name in ("c", "max", "min") and len(arguments) > 1):
            choices = [a.picks for a in arguments[name == "ifelse" :] if a.picks]
            self._link(self._direct, *choices)
            picks = choices[0] if choices else None
        if name in _ELEMENTWISE:
            return _Meaning(picks, self._broadcast(arguments))
        if name in _COMPONENTWISE:
            self._match(axes)
            return _Meaning(None, tuple(axes) if name == "inverse" else ())
        if name == "t" and len(arguments) == 1:
            return _Meaning(arguments[0].picks, arguments[0].axes[::-1])
        if name == "%*%" and all(a.axes for a in arguments):
            left, right = (a.axes for a in arguments)
            self._match([left[-1], right[0]])
            return _Meaning(None, left[:-1] + right[1:])
        if name == "order" and len(axes) == 1 and axes[0][1] == "1":
            picks = axes[0][0]
        return _Meaning(picks, ((object(), "1"),) if name in ("c", "rep", "sort", "order", ":") else ())

    def _variable(self, variable: Variable) -> _Meaning:
        name, defined = variable.name, variable is self._relation.target
        if variable.subscripts is None and name in self._loops:
            return _Meaning(_Counter(self._relation, self._loops[name]))
        subscripts = variable.subscripts or (None,) * self._ranks.get(name, 0)
        axes: list[tuple[Hashable, str]] = []
        for position, subscript in enumerate(subscripts):
            axis, inner = (name, position), self._meaning(subscript) if subscript else _Meaning()
            end = subscript
            if subscript is None:
                axes.append((axis, "1"))
            elif ends := _ends_of(subscript):
                first, end = ends
                axes.append((axis, "".join(first.span.text.split())))
            else:
                axes += inner.axes
            if isinstance(inner.picks, _Counter):
                self._counted[inner.picks].append(axis)
                end = (inner.picks.loop.values, *_ends_of(inner.picks.loop.values))[-1]
            elif inner.picks:
                self._link(self._direct, axis, inner.picks)
            elif not defined:
                self._read_whole.add(axis)
            if defined and (end or variable.subscripts is None):
                self._ends[axis].append(end)
        if not subscripts and name not in self._scalar_codes:
            return _Meaning()
        at = tuple((k, s.value) for k, s in enumerate(subscripts) if isinstance(s, Number))
        self._columns[name][_Values(name, at)] = None
        return _Meaning(_Values(name, at), tuple(axes))

    def _broadcast(self, operands: Sequence[_Meaning]) -> tuple[tuple[Hashable, str], ...]:
        rank = max((len(operand.axes) for operand in operands), default=0)
        paired = list(zip(*(operand.axes for operand in operands if len(operand.axes) == rank), strict=True))
        for axes in paired:
            self._match(axes)
        return tuple(min(axes, key=lambda axis: axis[1] != "1") for axes in paired)

    def _match(self, axes: Iterable[tuple[Hashable, str]]) -> None:
        """Axes whose cells are paired off are one plate if they start at the same cell: `x[2:n] - x[1:m]` does not."""
        by_start = defaultdict(list)
        for axis, start in axes:
            by_start[start].append(axis)
        for same in by_start.values():
            self._link(self._indirect, *same)

    @staticmethod
    def _link(links: list[Sequence[Hashable]], *members: Hashable | None) -> None:
        if len(present := [member for member in members if member is not None]) > 1:
            links.append(present)

    def plates(self, labels: Mapping[Axis, Collection[str]]) -> Plates:
        for name, columns in self._columns.items():
            positions = {tuple(k for k, _ in column.at) for column in columns}
            if name in self._levels or len(columns) == 1 or len(positions) > 1:
                self._direct.append([_Values(name), *columns])
        classes = _Classes()
        for member in [*self._ends, *((name, k) for name, rank in self._ranks.items() for k in range(rank))]:
            classes.of(member)
        for name, levels in self._levels.items():
            classes.of(_Values(name)).levels = set(levels)
        for link in self._direct:
            classes.join(link)
        for axis, names in labels.items():
            classes.of(axis).labels.update(names)
        # An array such as `zero[]` or `alpha[]` may serve several priors, so it joins last, and never unlike labels.
        fillers = self._fillers() - labels.keys() if labels or self._levels else set()
        links = [*([counter, *axes] for counter, axes in self._counted.items()), *self._indirect]
        for link in links:
            linked = list(dict.fromkeys(classes.of(member) for member in link if member not in fillers))
            if linked and not self._have_no_room(linked):
                classes.join(own.members[0] for own in linked)
        for link in links:
            first = next((member for member in link if member not in fillers), link[0])
            for member in (member for member in link if member in fillers):
                a, b = classes.of(first), classes.of(member)
                if a is not b and (not a.known or not b.known or a.known == b.known):
                    classes.join([first, member])
        by_member: dict[Hashable, Plate] = {}
        by_loop: dict[Loop, list[Plate]] = defaultdict(list)
        for own in classes.all():
            axes = [member for member in own.members if isinstance(member, tuple)]
            if axes or own.levels:
                codes = dict.fromkeys(member.name for member in own.members if isinstance(member, _Values))
                loops = dict.fromkeys(member.loop for member in own.members if isinstance(member, _Counter))
                plate = Plate(sorted(axes), sorted(codes), list(loops), self._size(own.members))
                by_member |= dict.fromkeys(own.members, plate)
                for loop in loops:
                    by_loop[loop].append(plate)
        return Plates(by_member, dict(by_loop), frozenset(self._read_whole), self._ranks)

    def _fillers(self) -> set[Hashable]:
        """The axes along which an array is the same throughout."""
        found: set[Hashable] = set()
        for name in self._ranks.keys() - self._varying - self._levels.keys():
            x, rank = self._data.get(name), self._ranks[name]
            if x is None or (x.ndim == rank and not any(order_matters(x, k) for k in range(rank))):
                found.update((name, k) for k in range(rank))
        return found

    def _have_no_room(self, linked: Sequence[_Class]) -> bool:
        """Sets of levels with none in common, and too many for the cells, are of different things."""
        labelled = [own.levels for own in linked if own.levels]
        if len(labelled) < 2 or len(set().union(*labelled)) < sum(map(len, labelled)):
            return False
        return (self._size([member for own in linked for member in own.members]) or 0) < sum(map(len, labelled))

    def _size(self, members: Sequence[Hashable]) -> int | None:
        """The furthest cell that a relation defines, or else the longest data."""
        ends = [self._number(end) for member in members for end in self._ends.get(member, ())]
        if ends:
            return None if None in ends else max(end or 0 for end in ends)
        axes = [member for member in members if isinstance(member, tuple) and member[0] in self._data]
        return max((self._data[name].shape[k] for name, k in axes if k < self._data[name].ndim), default=None)

    def _number(self, expression: Expression | None) -> int | None:
        value = np.nan
        if isinstance(expression, Number):
            value = expression.value
        elif isinstance(expression, Variable) and expression.subscripts is None and expression.name not in self._levels:
            given = self._data.get(expression.name, np.zeros(0))
            value = given.item() if given.size == 1 else np.nan
        return int(value) if np.isfinite(value) else None


@dataclass(eq=False)
class _Class:
    members: list[Hashable]
    levels: set[str] = field(default_factory=set)  # of its codes
    labels: set[str] = field(default_factory=set)  # of its axes

    @property
    def known(self) -> set[str]:
        return self.levels | self.labels


class _Classes:
    """Disjoint sets. The smaller joins the larger, so that a member moves a logarithmic number of times."""

    def __init__(self) -> None:
        self._of: dict[Hashable, _Class] = {}

    def of(self, member: Hashable) -> _Class:
        return self._of.get(member) or self._of.setdefault(member, _Class([member]))

    def all(self) -> list[_Class]:
        return list(dict.fromkeys(self._of.values()))

    def join(self, members: Iterable[Hashable]) -> None:
        largest, *others = sorted(dict.fromkeys(map(self.of, members)), key=lambda own: -len(own.members))
        for other in others:
            largest.members += other.members
            largest.levels |= other.levels
            largest.labels |= other.labels
            self._of |= dict.fromkeys(other.members, largest)


def _ends_of(expression: Expression) -> tuple[Expression, ...]:
    """The first and last of a range such as `1:N`, or nothing for another expression."""
    return expression.arguments if isinstance(expression, Call) and expression.name == ":" else ()


def _defines_code(relation: Relation) -> bool:
    if isinstance(relation, Deterministic):
        value = relation.value
        return bool(value.subscripts) if isinstance(value, Variable) else getattr(value, "name", "") == "ifelse"
    return relation.distribution.name == "dcat"


def _is_filler(relation: Relation, arrays: Collection[str]) -> bool:
    """As `zero[k] <- 0` is: it reads no array."""
    return isinstance(relation, Deterministic) and not any(v.name in arrays for v in walk.variables(relation.value))


def _variables(relation: Relation) -> list[Variable]:
    right = relation.value if isinstance(relation, Deterministic) else relation.distribution
    return [*walk.variables(relation.target), *walk.variables(right)]
