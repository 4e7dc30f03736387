"""The kinds of node. Each is a flat array of `size` floats; evaluation may put leading axes before it.

Nodes are made by the functions of `algebra.py`, which simplify them and make equal nodes one object.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Protocol, TypeGuard, TypeVar

import numpy as np

from jaxgibbs.backend import padding
from jaxgibbs.graph import ranges, slopes
from jaxgibbs.graph.index import Index, gather_each
from jaxgibbs.library.backend import Backend
from jaxgibbs.library.records import REAL, Array, Domain, Formula, Function, Shape
from jaxgibbs.numerics.random_stream import RandomStream

_T = TypeVar("_T")
_serial = itertools.count()
OVERHEAD = 8  # operations to start an array operation, however short the array
# Functions whose slopes are finite for any arguments.
_FINITE_SLOPES = {"+", "-", "neg", "*", "ifelse", "log", "log1m", "abs", "minimum", "maximum", "stored"}


@dataclass(frozen=True)
class Link:
    """How a node's elements depend on a child's: each on the child's elements in the same group.

    A missing table makes every element its own group.
    """

    child: Node
    groups: int
    child_group: np.ndarray | None = None
    own_group: np.ndarray | None = None


def _one_group(size: int) -> np.ndarray:
    return np.zeros(size, np.int32)


class Evaluation(Protocol):
    """What a node needs to compute itself. `evaluate.Evaluator` supplies it."""

    xp: Backend
    dtype: Any
    stream: RandomStream | None

    def as_float(self, x: Array) -> Array: ...
    def constant(self, node: Constant) -> Array: ...
    def noise(self) -> RandomStream: ...
    def recur(self, node: Recurrence, fixed: dict[Node, Array]) -> Array: ...
    def segment(self, x: Array, index: Index, size: int) -> Array: ...
    def table(self, index: Index) -> Array: ...
    def take(self, x: Array, index: Index) -> Array: ...


class Node:
    """An expression whose value is a flat array of `size` floats. Its attributes say what is proved of it."""

    children: tuple[Node, ...] = ()
    tables: tuple[Index, ...] = ()
    range: Domain = REAL  # contains every valid value
    finite = False  # proved never to be infinite or NaN, unless it overflows
    compounds = False  # it reads a loop, whose many levels may overflow or underflow at ordinary values of the leaves
    is_source = False  # a leaf or a random draw, which its inputs do not determine
    regular = True  # proved to have finite values and slopes, even allowing for overflow, as has all below it
    reads_infinity = False  # some data below it is infinite, such as the log of a dose of 0
    guarded = False  # a reader may discard elements that are not finite, so its slopes must be: see `guards.py`
    guarded_below = False  # and so must those of all below it
    origin: tuple[Node, Index] | None = None  # a selection that it computes on its own: see `ties.py`

    def __init__(self, size: int, *children: Node) -> None:
        self.size, self.children, self.id = size, children, next(_serial)
        self.leaves: frozenset[Leaf] = frozenset().union(*(child.leaves for child in children))
        if children:
            self.regular = all(child.regular for child in children)
            self.compounds = any(child.compounds for child in children)
            self.reads_infinity = self.guarded = any(child.reads_infinity for child in children)

    def __hash__(self) -> int:
        return self.id

    @property
    def stays_finite(self) -> bool:
        """Whether it is finite in floating point too, at any values that a chain is likely to visit."""
        return self.finite and not self.compounds

    @property
    def inputs(self) -> tuple[Node, ...]:
        """The nodes whose values `compute` takes."""
        return self.children

    @property
    def footprint(self) -> int:
        """How many elements `compute` makes."""
        return self.size

    @property
    def work(self) -> int:
        """How many operations `compute` takes."""
        return self.footprint

    def compute(self, ev: Evaluation, *inputs: Array) -> Array:
        raise NotImplementedError

    def needs_guard(self, ev: Evaluation) -> bool:
        return self.guarded and not self.regular and ev.xp.is_jax

    def links(self) -> list[Link]:
        return []

    def _elementwise(self, child: Node) -> Link:
        return Link(child, child.size, own_group=None if child.size == self.size else _one_group(self.size))


class Constant(Node):
    """Data, or a function of data alone, with a leading axis in a batch. Only a literal is baked into programs."""

    def __init__(self, value: np.ndarray, literal: bool = False) -> None:
        super().__init__(value.shape[-1])
        self.value, self.literal = value, literal

    @cached_property
    def range(self) -> Domain:  # type: ignore[override]
        return ranges.of_values(self.value)

    @cached_property
    def finite(self) -> bool:  # type: ignore[override]
        return bool(np.isfinite(self.value).all())

    @property
    def regular(self) -> bool:  # type: ignore[override]
        return self.finite

    @cached_property
    def reads_infinity(self) -> bool:  # type: ignore[override]
        return not self.finite and bool(np.isinf(self.value).any())

    @cached_property
    def has_zero(self) -> bool:
        return bool((self.value == 0).any())

    def compute(self, ev: Evaluation, *inputs: Array) -> Array:
        return ev.constant(self)


class Leaf(Node):
    """A value that the evaluator is given. With `simplex`, each row of that many elements sums to 1."""

    def __init__(self, name: str, size: int, values: Domain = REAL, simplex: int = 0, finite: bool = True) -> None:
        super().__init__(size)
        self.name, self.range, self.simplex, self.finite = name, values, simplex, finite
        self.leaves, self.is_source = frozenset([self]), True
        self.regular = finite

    def compute(self, ev: Evaluation, *inputs: Array) -> Array:
        raise KeyError(f"no value for {self.name}")


class Head(Leaf):
    """Stands for the value of a recursive definition, inside that definition."""


class Take(Node):
    """Some elements of the source. A `shortcut` is an equal node that costs less."""

    def __init__(self, source: Node, index: Index, shortcut: Node | None = None) -> None:
        super().__init__(index.size, source)
        self.source, self.index, self.tables, self.shortcut = source, index, (index,), shortcut
        self.range, self.finite = source.range, source.finite

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.shortcut or self.source,)

    @property
    def work(self) -> int:
        return 0 if self.shortcut else self.size

    def compute(self, ev: Evaluation, *inputs: Array) -> Array:
        return inputs[0] if self.shortcut else ev.take(inputs[0], self.index)

    def links(self) -> list[Link]:
        return [Link(self.source, self.source.size, own_group=self.index.array)]


class Concat(Node):
    """Its children's elements, end to end."""

    def __init__(self, parts: tuple[Node, ...]) -> None:
        self.offsets = np.cumsum([0] + [part.size for part in parts])
        super().__init__(int(self.offsets[-1]), *parts)
        self.range, self.finite = ranges.union(part.range for part in parts), all(part.finite for part in parts)

    def compute(self, ev: Evaluation, *inputs: Array) -> Array:
        lead = np.broadcast_shapes(*(x.shape[:-1] for x in inputs))
        alike = [x if x.shape[:-1] == lead else ev.xp.broadcast_to(x, lead + x.shape[-1:]) for x in inputs]
        if ev.xp.is_jax:
            total = math.prod(lead) * self.size
            pairs = zip(self.children, alike, strict=True)
            alike = [padding.fill(x, total) if _is_zero_literal(part) else x for part, x in pairs]
        return ev.xp.concatenate(alike, axis=-1)

    def links(self) -> list[Link]:
        pairs = zip(self.children, self.offsets, strict=False)
        return [Link(part, self.size, child_group=offset + np.arange(part.size)) for part, offset in pairs]


# On small arrays, NumPy takes longer over this than over the arithmetic.
_broadcast_shapes = lru_cache(maxsize=1024)(np.broadcast_shapes)


class Apply(Node):
    """An elementwise function. An argument of size 1 spreads."""

    def __init__(self, function: Function, arguments: tuple[Node, ...]) -> None:
        super().__init__(max(argument.size for argument in arguments), *arguments)
        self.function, self.name = function, function.name
        domains = [argument.range for argument in arguments]
        self.range = ranges.of_call(function, domains)
        if function.link and not arguments[0].finite:  # an inverse link reaches its ends, as in a power of 0
            self.range = replace(self.range, open_lower=False, open_upper=False)
        self.finite = all(argument.finite for argument in arguments) and ranges.keeps_finite(function, domains)
        self.regular = self.regular and self.finite and ranges.keeps_slopes(function, domains)

    def compute(self, ev: Evaluation, *inputs: Array) -> Array:
        if self.needs_guard(ev) and self.function.continuous and self.name not in _FINITE_SLOPES:
            return slopes.elementwise(partial(self._value, ev), *map(ev.as_float, inputs))
        return self._value(ev, *inputs)

    def _value(self, ev: Evaluation, *inputs: Array) -> Array:
        value = self.function.compute(ev.xp, *inputs)
        shape = _broadcast_shapes(*[x.shape for x in inputs])
        return ev.as_float(value if np.shape(value) == shape else ev.xp.broadcast_to(value, shape))

    def links(self) -> list[Link]:
        return [self._elementwise(child) for child in self.children]


class Reduce(Node):
    """The sum, prod, min or max of each row's `width` elements. A `shortcut` is an equal node that costs less."""

    def __init__(self, operation: str, source: Node, width: int, shortcut: Node | None = None) -> None:
        super().__init__(source.size // width, source)
        self.operation, self.source, self.width, self.shortcut = operation, source, width, shortcut
        self.range, self.finite = ranges.of_reduction(operation, source.range, width), source.finite

    @cached_property
    def inputs(self) -> tuple[Node, ...]:  # type: ignore[override]
        """The shortcut; or a matrix and a vector, if this is their product; or the terms."""
        terms = self.source
        if self.shortcut:
            return (self.shortcut,)
        if self.operation == "sum" and isinstance(terms, Apply) and terms.name == "product" and self.size > 8:
            for matrix, vector in (terms.children, terms.children[::-1]):
                spread = isinstance(vector, Take) and vector.source.size == self.width and matrix.size == terms.size
                if spread and np.array_equal(vector.tables[0].array, np.arange(terms.size) // self.size):
                    return matrix, vector.children[0]
        return (terms,)

    @property
    def work(self) -> int:
        return self.size + 2 * (self.source.size + OVERHEAD) * (len(self.inputs) == 2)

    def compute(self, ev: Evaluation, *inputs: Array) -> Array:
        return inputs[0] if self.shortcut else self.call(ev, inputs, self.size)

    def call(self, ev: Evaluation, inputs: Sequence[Array], rows: int) -> Array:
        def value(terms: Array, *vector: Array) -> Array:
            table = terms.reshape(*terms.shape[:-1], self.width, rows)
            if vector:
                return ev.xp.einsum("...k,...kn->...n", *vector, table)
            return getattr(ev.xp, self.operation)(table, axis=-2)

        if self.operation in ("min", "max") and self.source.leaves and not self.source.range.whole:
            inputs = [ev.xp.stored(inputs[0])]  # the slope goes to the terms that equal the result
        if self.needs_guard(ev) and (self.operation != "sum" or len(inputs) == 2):
            return slopes.rowwise(value, rows, inputs, (rows, 1))
        return value(*inputs)

    def links(self) -> list[Link]:
        return [Link(self.source, self.size, child_group=np.arange(self.source.size) % self.size)]


class Segment(Node):
    """Adds each element of the source to the position that the table gives it."""

    def __init__(self, source: Node, index: Index, size: int) -> None:
        super().__init__(size, source)
        self.source, self.index, self.tables, self.finite = source, index, (index,), source.finite
        counts = np.bincount(index.array, minlength=size)
        self.range = ranges.multiply(source.range, Domain(int(counts.min()), int(counts.max()), whole=True))

    def compute(self, ev: Evaluation, *inputs: Array) -> Array:
        return ev.segment(inputs[0], self.index, self.size)

    def links(self) -> list[Link]:
        return [Link(self.source, self.size, child_group=self.index.array)]


class Pick(Node):
    """Element `i` is `options[start[i] + choice[i]]`, and NaN unless the choice is one of 0 to `width - 1`."""

    def __init__(self, options: Node, width: int, start: Index, choice: Node) -> None:
        super().__init__(start.size, options, choice)
        self.options, self.width, self.start, self.choice, self.tables = options, width, start, choice, (start,)
        self.sure = ranges.within(choice.range, Domain(0, width - 1, whole=True))
        self.range, self.finite = options.range, options.finite and self.sure
        self.regular = options.regular and self.sure

    def choose(self, ev: Evaluation, choice: Array, read: Callable[[Array], Array]) -> Array:
        xp = ev.xp
        if self.sure and xp.is_jax:
            return read(choice.astype(np.int32))
        valid = (choice >= 0) & (choice < self.width) & (choice == xp.floor(choice))
        return xp.where(valid, read(xp.where(valid, choice, 0).astype(np.int32)), np.nan)

    def compute(self, ev: Evaluation, *inputs: Array) -> Array:
        options, choice = inputs
        return self.choose(ev, choice, lambda k: gather_each(ev.xp, options, ev.table(self.start) + k))

    def links(self) -> list[Link]:
        lists = np.arange(self.options.size) // self.width
        options = Link(self.options, self.options.size // self.width, lists, self.start.array // self.width)
        return [options, self._elementwise(self.choice)]


@dataclass(frozen=True)
class Signature:
    """A function of whole vectors and matrices. A random one takes the noise after the backend."""

    name: str
    compute: Formula
    shapes: tuple[Shape, ...]
    shape: Shape
    values: Domain = REAL
    continuous: bool = True
    random: bool = False
    work: int = 0  # operations for each row, beyond writing its result
    guards_itself: bool = False  # the finite elements of a row keep their slopes, whatever its other elements are


class Rowwise(Node):
    """A function applied to each row. An argument with one row spreads."""

    def __init__(self, signature: Signature, arguments: tuple[Node, ...], rows: int) -> None:
        self.width = math.prod(signature.shape)
        super().__init__(self.width * rows, *arguments)
        self.signature, self.rows, self.range = signature, rows, signature.values
        self.regular = False
        if signature.random:
            self.leaves, self.is_source = self.leaves | {CHANCE}, True

    @property
    def work(self) -> int:
        return self.size + self.rows * self.signature.work

    def call(self, ev: Evaluation, inputs: Sequence[Array], rows: int) -> Array:
        signature = self.signature
        if self.needs_guard(ev) and signature.continuous and not (signature.random or signature.guards_itself):
            counts = [x.shape[-1] // math.prod(shape) for x, shape in zip(inputs, signature.shapes, strict=True)]
            return slopes.rowwise(partial(self._value, ev, rows), rows, inputs, counts)
        return self._value(ev, rows, *inputs)

    def _value(self, ev: Evaluation, rows: int, *flat: Array) -> Array:
        xp, signature = ev.xp, self.signature
        lead = np.broadcast_shapes(*(x.shape[:-1] for x in flat))
        arguments: list[Any] = []
        for x, shape in zip(flat, signature.shapes, strict=True):
            x = xp.swapaxes(x.reshape(*x.shape[:-1], math.prod(shape), -1), -1, -2)
            x = x.reshape(x.shape[:-1] + shape)
            arguments.append(xp.broadcast_to(x, (*lead, rows, *shape)) if signature.random else x)
        if signature.random:
            arguments.insert(0, ev.noise())
        value = xp.broadcast_to(ev.as_float(signature.compute(xp, *arguments)), (*lead, rows, *signature.shape))
        return xp.swapaxes(value.reshape(*lead, rows, self.width), -1, -2).reshape(*lead, -1)

    def compute(self, ev: Evaluation, *inputs: Array) -> Array:
        return self.call(ev, inputs, self.rows)

    def links(self) -> list[Link]:
        counts = [child.size // math.prod(s) for child, s in zip(self.children, self.signature.shapes, strict=True)]
        pairs = zip(self.children, counts, strict=True)
        return [Link(child, n, np.arange(child.size) % n, np.arange(self.size) % n) for child, n in pairs]


def is_drawn(node: Node) -> TypeGuard[Rowwise]:
    return isinstance(node, Rowwise) and node.signature.random


class Recurrence(Node):
    """The concatenated bodies, where each head stands for its own body's value, computed level by level.

    Row `l` of a body's schedule holds its elements of level `l`, or its rows if it is random, padded with -1.
    """

    def __init__(self, heads: tuple[Leaf, ...], bodies: tuple[Node, ...], schedules: tuple[Index, ...], levels: int):
        super().__init__(sum(body.size for body in bodies), *bodies)
        self.heads, self.schedules, self.levels = heads, schedules, levels
        self.leaves -= set(heads)
        self.is_source = any(body.is_source for body in bodies)
        self.range = ranges.union(body.range for body in bodies)
        self.finite = all(node.finite for node in (*heads, *bodies))

    @cached_property
    def fixed(self) -> dict[Node, Node]:
        """What the bodies read besides the heads, each with its input: itself, or the node that it only repeats."""

        def unrepeated(node: Node) -> Node:
            repeats = isinstance(node, Take) and np.bincount(node.index.array, minlength=node.source.size).all()
            return node.children[0] if repeats else node

        return {node: unrepeated(node) for node in frontier(self.children, frozenset(self.heads), structural=True)}

    @cached_property
    def inputs(self) -> tuple[Node, ...]:  # type: ignore[override]
        return tuple(dict.fromkeys(self.fixed.values()))

    @cached_property
    def _inside(self) -> list[Node]:
        return dependants(self.children, frozenset(self.heads))

    @property
    def footprint(self) -> int:
        return self.size + sum(node.footprint for node in self._inside)

    @property
    def work(self) -> int:
        """The arithmetic of the bodies is started once on every level. Their subscripts are followed beforehand."""
        steps = [node for node in self._inside if not isinstance(node, Leaf | Take | Concat)]
        return self.size + sum(node.work + OVERHEAD * self.levels for node in steps)

    def compute(self, ev: Evaluation, *inputs: Array) -> Array:
        return ev.recur(self, dict(zip(self.inputs, inputs, strict=True)))

    def links(self) -> list[Link]:
        return [Link(child, 1, _one_group(child.size), _one_group(self.size)) for child in self.inputs]


# Every random node depends on this leaf, so that it is never mistaken for a constant.
CHANCE = Leaf("chance", 1)


def ordered(roots: Iterable[_T], below: Callable[[_T], Iterable[_T]]) -> list[_T]:
    """The roots and all that `below` reaches from them, each after what is below it unless they form a cycle."""
    done: list[_T] = []
    seen: set[_T] = set()
    path: list[_T] = []
    unvisited = [iter(list(roots))]  # the other roots, and then what is left below each node of the path
    while unvisited:
        for node in unvisited[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                unvisited.append(iter(list(below(node))))
                break
        else:
            unvisited.pop()
            if path:
                done.append(path.pop())
    return done


def _is_zero_literal(node: Node) -> bool:
    data = node.source if isinstance(node, Take) else node
    return isinstance(data, Constant) and data.literal and data.has_zero


def dependants(roots: Iterable[Node], leaves: frozenset[Leaf]) -> list[Node]:
    """The nodes between the roots and some leaves, children first."""

    def depending(nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if not node.leaves.isdisjoint(leaves)]

    return ordered(depending(roots), lambda node: depending(node.children))


def frontier(roots: Iterable[Node], moving: frozenset[Leaf], structural: bool = False) -> list[Node]:
    """The highest nodes under the roots that stay fixed while some leaves move."""

    def below(node: Node) -> Iterable[Node]:
        return () if node.leaves.isdisjoint(moving) else node.children if structural else node.inputs

    return [node for node in ordered(roots, below) if node.leaves.isdisjoint(moving)]
