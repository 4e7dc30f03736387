"""Makes nodes in a normal form.

Constants are folded. A selection is pushed down to the leaves, so that no element is computed unless it is used, and a
repetition is pulled up, so that none is computed twice.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from jaxgibbs.graph import ranges
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.guards import with_guards
from jaxgibbs.graph.index import Index, digest, distinct, elements_of
from jaxgibbs.graph.nodes import (
    Apply,
    Concat,
    Constant,
    Head,
    Leaf,
    Node,
    Pick,
    Recurrence,
    Reduce,
    Rowwise,
    Segment,
    Signature,
    Take,
    ordered,
)
from jaxgibbs.graph.postponed import Postponed, holds_throughout, postponed, selected
from jaxgibbs.library.operators import BY_NAME
from jaxgibbs.library.records import Function

_made: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()


class Rules(NamedTuple):
    """The identities of the normal form. They build nodes with this module, so the package hands them to it."""

    simplify: Callable[[Function, list[Node]], Node | None]
    simplify_sum: Callable[[Node, int], Node | None]
    shortcut: Callable[[str, Node, int], Node | None]
    reordered_once: Callable[[Node, Index], Node | None]
    only_chooses: Callable[[Node], bool]
    operands: Callable[..., list[Node]]
    show_ties: Collection[str]


rules = cast("Rules", None)  # until the package has been imported


def _once(key: tuple[Any, ...], make: Callable[[], Node]) -> Node:
    node = _made.get(key)
    if node is None:
        node = _made[key] = make()
    return node


def _ids(nodes: Iterable[Node]) -> tuple[int, ...]:
    return tuple(node.id for node in nodes)


def value_of(node: Node) -> np.ndarray:
    """Of a node without leaves."""
    return Evaluator.on_host({})(node)


def _folded(node: Node) -> Node:
    if node.leaves:
        return node
    if later := postponed(node):
        return later
    value = value_of(node)
    if node.size == 1 and all(literal_value(child) is not None for child in node.children):
        return literal(value.item())
    return Constant(value)


def literal(value: float, size: int = 1) -> Node:
    number = _once(("literal", float(value).hex()), lambda: Constant(np.array([value], float), literal=True))
    return spread(number, size)


def constant(values: Any) -> Node:
    """A table of numbers that follows from the model's structure."""
    array = np.asarray(values, float).ravel()
    return _once(("constant", digest(array)), lambda: Constant(array))


def single(node: Node) -> Node:
    """The one element that a node repeats, or else the node."""
    return node.source if isinstance(node, Take) and node.source.size == 1 else node


def literal_value(node: Node) -> float | None:
    node = single(node)
    return float(node.value[0]) if isinstance(node, Constant) and node.literal else None


def spread(node: Node, size: int) -> Node:
    return node if node.size == size else select(node, Index.of(np.zeros(size, np.int32)))


def select(node: Node, index: Index) -> Node:
    """A selection that is not pushed down."""
    if index.is_identity(node.size):
        return node
    return _once(("select", node.id, index.key), lambda: Take(node, index, rules.reordered_once(node, index)))


def take(node: Node, positions: Any) -> Node:
    index = Index.of(positions)
    if single(node).size == 1:
        return spread(single(node), index.size)
    if index.is_identity(node.size):
        return node
    return _once(("take", node.id, index.key), lambda: _noting_origin(_take(node, index), node, index))


def _noting_origin(part: Node, whole: Node, index: Index) -> Node:
    """Remembers what a pushed-down selection stands for. Origins grow larger or older, so they form no cycle."""
    computed = all(isinstance(node, Apply | Reduce | Rowwise) for node in (part, whole))
    if computed and part.origin is None and (part.size, whole.id) < (whole.size, part.id):
        part.origin = None if rules.only_chooses(whole) else (whole, index)
    return part


def _take(node: Node, index: Index) -> Node:
    positions = index.array
    if isinstance(node, Take):
        return take(node.source, node.index.array[positions])
    if isinstance(node, Postponed) and index.size and index.stride != 0:
        return apply(node.function, *(take(x, index) if x.size > 1 else x for x in node.terms), size=index.size)
    if isinstance(node, Constant) and index.stride != 0:
        return selected(node, positions)
    used, where = distinct(positions, node.size)
    if used.size < positions.size:
        inner = take(node, used)
        return spread(single(inner), index.size) if single(inner).size == 1 else select(inner, Index.of(where))
    match node:
        case Apply(name="stored"):  # a function that needs it stores the selection again
            return take(node.children[0], index)
        case Apply():
            return apply(node.function, *(take(x, index) if x.size > 1 else x for x in node.children), size=index.size)
        case Concat():
            part = np.searchsorted(node.offsets, positions, side="right") - 1
            places = groups(part)
            return merge([(take(node.children[k], positions[at] - node.offsets[k]), at) for k, at in places.items()])
        case Reduce():
            return reduce(node.operation, take(node.source, elements_of(positions, node.size, node.width)), node.width)
        case Pick():
            return pick(node.options, node.width, node.start.array[positions] // node.width, take(node.choice, index))
        case Rowwise() if not node.signature.random:
            rows, where = distinct(positions % node.rows, node.rows)
            if rows.size < node.rows:
                widths = [math.prod(shape) for shape in node.signature.shapes]
                pairs = zip(node.children, widths, strict=True)
                parts = [x if x.size == w else take(x, elements_of(rows, node.rows, w)) for x, w in pairs]
                return take(rowwise(node.signature, parts, rows.size), positions // node.rows * rows.size + where)
    return select(node, index)


def groups(labels: np.ndarray) -> dict[int, np.ndarray]:
    """The positions of each distinct label."""
    if labels.size and labels.min() == labels.max():
        return {int(labels[0]): np.arange(labels.size)}
    order = np.argsort(labels, kind="stable")
    names, starts = np.unique(labels[order], return_index=True)
    return dict(zip(names.tolist(), np.split(order, starts[1:]), strict=False))


def concat(parts: Sequence[Node]) -> Node:
    if len({single(part) for part in parts}) == 1 and single(parts[0]).size == 1:
        return spread(single(parts[0]), sum(part.size for part in parts))
    return parts[0] if len(parts) == 1 else _once(("concat", _ids(parts)), lambda: _folded(Concat(tuple(parts))))


def merge(parts: Sequence[tuple[Node, np.ndarray]]) -> Node:
    """Puts each part at its positions, which between them cover the result once."""
    parts = [(spread(node, positions.size), positions) for node, positions in parts if positions.size]
    whole = concat([node for node, _ in parts])
    order = np.empty(whole.size, np.int32)
    order[np.concatenate([positions for _, positions in parts])] = np.arange(whole.size)
    return select(whole, Index.of(order)) if isinstance(whole, Concat) else take(whole, order)


def apply(function: Function | str, *arguments: Node | float, size: int = 1) -> Node:
    record = BY_NAME[function] if isinstance(function, str) else function
    nodes = [x if isinstance(x, Node) else literal(x) for x in arguments]
    size = max(size, *(node.size for node in nodes))
    nodes = [single(node) for node in nodes]
    return spread(single(_once(("apply", record, _ids(nodes)), lambda: _apply(record, nodes))), size)


def _apply(function: Function, nodes: list[Node]) -> Node:
    size = max(node.size for node in nodes)
    if not any(node.leaves for node in nodes):
        if function is BY_NAME["*"] and 1 in (factors := list(map(literal_value, nodes))):
            return nodes[1 - factors.index(1)]  # a batch's data may be too large to copy lightly
        if BY_NAME.get(function.name) is function and holds_throughout(function.name, nodes):
            return literal(1, size)
        if function.name == "/" and (value_of(nodes[1]) == 0).any():
            nodes = [nodes[0], Constant(np.where(value_of(nodes[1]) == 0, np.nan, value_of(nodes[1])))]
        return _folded(Apply(function, tuple(nodes)))
    wide = [node for node in nodes if node.size > 1]
    first = wide[0] if wide else None
    repeats = isinstance(first, Take) and first.source.size < first.size
    if repeats and all(isinstance(node, Take) and node.tables == wide[0].tables for node in wide):
        inner = apply(function, *(node.children[0] if node.size > 1 else node for node in nodes))
        return take(inner, wide[0].tables[0])
    if BY_NAME.get(function.name) is function and not is_steered(function, nodes):
        if (simpler := rules.simplify(function, nodes)) is not None:
            return spread(simpler, size)
        nodes = rules.operands(function.name, *nodes) if function.name in rules.show_ties else nodes
    return as_written(function, nodes)


def is_steered(function: Function, nodes: Sequence[Node]) -> bool:
    """Whether this is an `ifelse` in a recursion, of which data take now one branch and now the other.

    Elsewhere such a choice computes only the branches taken. Here it is left whole, for `recursion.py` to decide.
    """
    if function.name != "ifelse" or nodes[0].leaves:
        return False
    if not any(isinstance(leaf, Head) for node in nodes for leaf in node.leaves):
        return False
    taken = value_of(nodes[0]) != 0
    return taken.ndim == 1 and bool(taken.any()) and not taken.all()


def as_written(function: Function, nodes: Sequence[Node]) -> Node:
    """A call that is not simplified."""
    return _once(("call", function, _ids(nodes)), lambda: with_guards(Apply(function, tuple(nodes))))


def add_all(terms: Sequence[Node], size: int = 1) -> Node:
    """Sums pairwise, so that a long sum is a shallow graph."""
    if len(terms) <= 1:
        return spread(terms[0], max(size, terms[0].size)) if terms else literal(0, size)
    half = (len(terms) + 1) // 2
    return apply("+", add_all(terms[:half]), add_all(terms[half:]), size=size)


def reduce(operation: str, node: Node, width: int) -> Node:
    if width == 1:
        return node
    return _once((operation, node.id, width), lambda: _reduce(operation, node, width))


def _reduce(operation: str, node: Node, width: int) -> Node:
    rows = node.size // width
    if single(node).size == 1:
        power = {"sum": "*", "prod": "^"}.get(operation)
        return spread(apply(power, single(node), width) if power else single(node), rows)
    if width == 2 and operation != "sum":
        function = {"prod": "*", "min": "minimum", "max": "maximum"}[operation]
        return apply(function, take(node, np.arange(rows)), take(node, rows + np.arange(rows)))
    simpler = rules.simplify_sum(node, width) if operation == "sum" else None
    return simpler or _folded(Reduce(operation, node, width, rules.shortcut(operation, node, width)))


def segment(node: Node, positions: Any, size: int) -> Node:
    """Adds each element of a node to the given position of `size` zeros."""
    index = Index.of(positions)
    if index.is_identity(size):
        return spread(node, size)
    if single(node).size == 1 and index.size > 1:
        counts = np.bincount(index.array, minlength=size)
        return apply("*", single(node), constant(counts[:1] if np.ptp(counts) == 0 else counts), size=size)
    if index.size % size == 0 and np.array_equal(index.array, np.arange(index.size) % size):
        return reduce("sum", node, index.size // size)
    return _once(("segment", node.id, index.key, size), lambda: _folded(Segment(node, index, size)))


def pick(options: Node, width: int, lists: np.ndarray, choice: Node) -> Node:
    """For each element, item `choice` (from 0) of its list. The options hold list after list of `width` items."""
    size = max(lists.size, choice.size)
    used, lists = distinct(np.broadcast_to(lists, size), options.size // width)
    options, choice = take(options, (used[:, None] * width + np.arange(width)).ravel()), single(choice)
    if not choice.leaves and value_of(choice).ndim == 1 and np.isin(value_of(choice), np.arange(width)).all():
        return take(options, lists * width + value_of(choice).astype(np.int64))
    if choice.size == 1 and used.size < size:
        return take(pick(options, width, np.arange(used.size), choice), lists)
    start = Index.of(lists * width)
    key = "pick", options.id, width, start.key, choice.id
    return _once(key, lambda: _folded(with_guards(Pick(options, width, start, choice))))


def rowwise(signature: Signature, arguments: Sequence[Node], rows: int) -> Node:
    if signature.random:
        return Rowwise(signature, tuple(arguments), rows)
    return _once((signature, _ids(arguments), rows), lambda: _folded(Rowwise(signature, tuple(arguments), rows)))


def recurrence(heads: tuple[Leaf, ...], bodies: Sequence[Node], schedules: tuple[Index, ...], levels: int) -> Node:
    node = with_guards(Recurrence(heads, tuple(bodies), schedules, levels))
    return node if node.leaves else Constant(value_of(node))


def rebuild(node: Node, children: list[Node]) -> Node:
    match node:
        case Take():
            return take(children[0], node.index)
        case Concat():
            return concat(children)
        case Apply():
            return children[0] if node.name == "stored" else apply(node.function, *children)
        case Reduce():
            return reduce(node.operation, children[0], node.width)
        case Segment():
            return segment(children[0], node.index, node.size)
        case Pick():
            return pick(children[0], node.width, node.start.array // node.width, children[1])
        case Rowwise():
            return rowwise(node.signature, children, node.rows)
        case Recurrence():
            return recurrence(node.heads, children, node.schedules, node.levels)
    raise TypeError(type(node).__name__)


class Substitution:
    """Replaces leaves by nodes of the same size, and simplifies again."""

    def __init__(self, replacements: Mapping[Leaf, Node]) -> None:
        self._leaves = frozenset(replacements)
        self._done: dict[Node, Node] = {leaf: spread(node, leaf.size) for leaf, node in replacements.items()}

    def __call__(self, root: Node) -> Node:
        done = self._done

        def pending(nodes: Iterable[Node]) -> list[Node]:
            return [node for node in nodes if node not in done and not node.leaves.isdisjoint(self._leaves)]

        for node in ordered(pending([root]), lambda node: pending(node.children)):
            done[node] = rebuild(node, [done.get(child, child) for child in node.children])
        return done.get(root, root)


def all_of(conditions: Iterable[Node]) -> Node:
    return functools.reduce(lambda a, b: apply("&&", a, b), conditions, literal(1))


def is_true(node: Node) -> bool:
    """Whether a condition is proved to hold everywhere."""
    return ranges.positive(node.range)
