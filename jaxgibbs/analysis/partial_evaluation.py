"""Partial evaluation: what the elements of a node become once some discrete cells have values.

Each element gets a *fingerprint*: its value if that is then known, and otherwise a 64-bit hash of the expression that
is left. Elements with one fingerprint are the same function of the other unknowns, so one evaluation serves them all.
Hashes differ between processes, so nothing may depend on their order.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from jaxgibbs.analysis.latents import Declined
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import ranges, recursion
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.graph.hashing import hash_columns, hash_sums, hashed
from jaxgibbs.graph.index import distinct, elements_of
from jaxgibbs.graph.nodes import Apply, Concat, Leaf, Node, Pick, Recurrence, Reduce, Rowwise, Take, dependants, ordered

_T = TypeVar("_T")
_TRANSPARENT = (Take, Concat, Apply, Reduce, Pick, Rowwise)
_LONGEST_MEMORY = 128  # levels; the rows that read one take the square of that to list
_HOST = Evaluator.on_host({})


class Fingerprints(NamedTuple):
    """A code for each element of a partly evaluated node, by which equal elements are found.

    `code` holds the bits of the value where that is `known`, and a hash elsewhere.
    """

    code: np.ndarray
    known: np.ndarray

    @staticmethod
    def of(values: np.ndarray) -> Fingerprints:
        bits = np.where(np.isnan(values), np.nan, np.asarray(values, float) + 0.0).view(np.uint64)
        return Fingerprints(bits, np.ones(bits.shape, bool))

    @staticmethod
    def unknown(code: np.ndarray) -> Fingerprints:
        return Fingerprints(code, np.zeros(code.shape, bool))

    @staticmethod
    def joined(parts: Sequence[Fingerprints]) -> Fingerprints:
        return Fingerprints(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def value(self) -> np.ndarray:
        """NaN where it is not known."""
        return np.where(self.known, self.code.view(float), np.nan)

    @property
    def impossible(self) -> np.ndarray:
        """As a log density."""
        return self.known & ~np.isfinite(self.code.view(float))

    def at(self, positions: np.ndarray) -> Fingerprints:
        return Fingerprints(self.code[positions], self.known[positions])

    def unless(self, condition: np.ndarray, other: Fingerprints | float) -> Fingerprints:
        if not condition.any():
            return self
        other = other if isinstance(other, Fingerprints) else Fingerprints.of(np.array([other]))
        return Fingerprints(np.where(condition, other.code, self.code), np.where(condition, other.known, self.known))


# The values of some cells, each in one numbered case. A cell that its case leaves open has a hash that names it.
Assignment = Callable[[np.ndarray, np.ndarray], Fingerprints]


class Request(NamedTuple):
    """Some elements of a node, each in one case."""

    node: Node
    elements: np.ndarray
    cases: np.ndarray


class _Step(NamedTuple):
    """What a request needs of the node's children, and a table that says how to put their answers together."""

    below: list[Request]
    layout: np.ndarray | None = None


def _applied(node: Apply, inputs: Sequence[Fingerprints]) -> Fingerprints:
    values, known = [x.value for x in inputs], np.logical_and.reduce([x.known for x in inputs])
    if known.all():
        return Fingerprints.of(node.compute(_HOST, *values))
    result = Fingerprints.unknown(hashed(id(node.function), *(x.code for x in inputs)))
    for side in (0, 1) if len(inputs) == 2 else ():
        value, other, span = values[side], inputs[1 - side], node.children[1 - side].range
        match node.name:
            case "*" | "product":
                result = result.unless(value == 1, other).unless(value == 0, 0)
            case "+":
                result = result.unless(value == 0, other).unless(value == -np.inf, -np.inf)
            case "-":
                result = result.unless(value == 0, other) if side else result.unless(value == -np.inf, -np.inf)
            case "/" if side == 0 and ranges.nonzero(span):
                result = result.unless(value == 0, 0)
            case "&&":
                result = result.unless(value == 0, 0)
            case "||":
                result = result.unless(np.abs(value) > 0, 1)
            case "minimum" | "maximum":
                result = result.unless(
                    value <= span.lower if node.name == "minimum" else value >= span.upper, inputs[side]
                )
    if node.name == "ifelse":
        result = result.unless(inputs[0].known, inputs[1].unless(values[0] == 0, inputs[2]))
    if known.any():
        result.code[known] = Fingerprints.of(node.compute(_HOST, *(x[known] for x in values))).code
        result.known[known] = True
    return result


def _reduced(node: Reduce, terms: Fingerprints) -> Fingerprints:
    """The known terms are folded into one, so that histories with the same partial sum agree."""
    code, known = (x.reshape(node.width, -1) for x in terms)
    neutral = {"sum": 0.0, "prod": 1.0, "min": np.inf, "max": -np.inf}[node.operation]
    folded = getattr(np, node.operation)(np.where(known, code.view(float), neutral), axis=0)
    settled, span = np.asarray(known.all(axis=0)), node.source.range
    if node.operation == "prod":
        settled |= (folded == 0) & node.source.finite
    elif node.operation != "sum":
        settled |= folded <= span.lower if node.operation == "min" else folded >= span.upper
    value, (places, rows) = Fingerprints.of(folded), np.nonzero(~known & ~settled)
    rest = hash_sums(hashed(code[places, rows]), rows, folded.size)
    return Fingerprints.unknown(hashed(hash(node.operation) % 2**63, value.code, rest)).unless(settled, value)


def _called(node: Rowwise, inputs: Sequence[Fingerprints], layout: np.ndarray) -> Fingerprints:
    tables = [x.code.reshape(math.prod(shape), -1) for x, shape in zip(inputs, node.signature.shapes, strict=True)]
    rows = max(table.shape[1] for table in tables)
    if all(x.known.all() for x in inputs):
        return Fingerprints.of(node.call(_HOST, [x.value for x in inputs], rows)[layout])
    code = hashed(id(node.signature), *map(hash_columns, tables))
    return Fingerprints.unknown(hashed(code[layout % rows], layout // rows))


def _fingerprints(node: Node, step: _Step, inputs: Sequence[Fingerprints]) -> Fingerprints:
    match node, step.layout:
        case Apply(), _:
            return _applied(node, inputs)
        case Reduce(), _:
            return _reduced(node, inputs[0])
        case Concat(), np.ndarray() as places:
            return Fingerprints.joined(inputs).at(places)
        case Rowwise(), np.ndarray() as places:
            return _called(node, inputs, places)
        case Pick(), np.ndarray() as invalid:
            return inputs[0].unless(invalid, np.nan)
        case Pick(), None:
            return Fingerprints.unknown(hashed(hash_columns(inputs[0].code.reshape(-1, node.width).T), inputs[1].code))
    return inputs[0]


def _numbers(values: np.ndarray) -> Node:
    return g.literal(values[0], values.size) if (values == values[0]).all() else g.constant(values)


def _rebuilt(node: Node, step: _Step, inputs: Sequence[Node]) -> Node:
    match node, step.layout:
        case Apply() | Reduce(), _:
            return g.rebuild(node, list(inputs))
        case Concat(), np.ndarray() as places:
            return g.take(g.concat(inputs), places)
        case Rowwise(), np.ndarray() as places:
            rows = max(x.size // math.prod(shape) for x, shape in zip(inputs, node.signature.shapes, strict=True))
            return g.take(g.rowwise(node.signature, inputs, rows), places)
        case Pick(), np.ndarray() as invalid:
            return g.apply("ifelse", _numbers(invalid), np.nan, inputs[0])
        case Pick(), None:
            return g.pick(inputs[0], node.width, np.arange(inputs[1].size), inputs[1])
    return inputs[0]


class PartialEvaluator:
    """Answers requests, given the number of each cell of the discrete leaves. It declines after `budget` elements."""

    def __init__(self, cells: Mapping[Leaf, np.ndarray], budget: float) -> None:
        self._cells, self._leaves, self._budget = cells, frozenset(cells), budget
        self._stateless: dict[Node, Fingerprints] = {}

    def spend(self, elements: float) -> None:
        self._budget -= elements
        if self._budget < 0:
            raise Declined("its table of joint values is too large")

    def unrolled(self, roots: Sequence[Node], most_levels: int) -> list[Node]:
        """The roots with their recursions in the states unrolled, so that it shows which cells each element reads.

        One in the states alone folds away to constants. Any other stays in the program, and may have `most_levels`.
        """
        done: dict[Node, Node] = {}
        for node in dependants(roots, self._leaves):
            children = [done.get(child, child) for child in node.children]
            if isinstance(node, Recurrence):
                if node.levels > (_LONGEST_MEMORY if node.leaves <= self._leaves else most_levels):
                    raise Declined("it enters a long recursion")
                self.spend(node.levels * node.size)
                done[node] = recursion.unrolled(node, children)
            elif children != list(node.children):
                done[node] = g.rebuild(node, children)
        return [done.get(root, root) for root in roots]

    def fingerprints(self, requests: Sequence[Request], assignment: Assignment) -> list[Fingerprints]:
        with np.errstate(all="ignore"):
            return self._walk(requests, assignment, self._whole, lambda x: x, _fingerprints, Fingerprints.at)

    def nodes(self, requests: Sequence[Request], assignment: Assignment) -> list[Node]:
        """The requested elements as nodes that read no state. No cell that they read may be left open."""
        return self._walk(requests, assignment, lambda x: x, lambda x: _numbers(x.value), _rebuilt, g.take)

    def _walk(
        self,
        requests: Sequence[Request],
        assignment: Assignment,
        stateless: Callable[[Node], _T],
        of_cells: Callable[[Fingerprints], _T],
        combine: Callable[[Node, _Step, Sequence[_T]], _T],
        select: Callable[[_T, np.ndarray], _T],
    ) -> list[_T]:
        """Passes the requests down, pooling those of each node, and then the answers up."""
        asked: dict[Node, dict[tuple[int, int], Request]] = defaultdict(dict)
        places: dict[tuple[Node, int, int], np.ndarray] = {}
        answers: dict[Node, _T] = {}
        steps: list[tuple[Node, _Step]] = []

        def ask(requests: Sequence[Request]) -> None:
            for request in requests:
                asked[request.node][id(request.elements), id(request.cases)] = request

        def answer(request: Request) -> _T:
            if request.node.leaves.isdisjoint(self._leaves):
                return select(stateless(request.node), request.elements)
            at = places.get((request.node, id(request.elements), id(request.cases)))
            return answers[request.node] if at is None else select(answers[request.node], at)

        ask(requests)
        for node in reversed(dependants([request.node for request in requests], self._leaves)):
            if not (own := list(asked[node].values())):
                continue
            pooled = own[0]
            if len(own) > 1 or isinstance(node, Reduce):
                keys = np.concatenate([x.cases.astype(np.int64) * node.size + x.elements for x in own])
                keys, where = distinct(keys, int(keys.max()) + 1)
                parts = np.split(where, np.cumsum([x.elements.size for x in own[:-1]], dtype=int))
                places.update({(node, *key): part for key, part in zip(asked[node], parts, strict=True)})
                pooled = Request(node, keys % node.size, keys // node.size)
            if isinstance(node, Leaf):
                answers[node] = of_cells(assignment(self._cells[node][pooled.elements], pooled.cases))
            else:
                steps.append((node, self._step(pooled, assignment, self.spend)))
                ask(steps[-1][1].below)
        for node, step in reversed(steps):
            answers[node] = combine(node, step, [answer(request) for request in step.below])
        return [answer(request) for request in requests]

    def _step(self, request: Request, assignment: Assignment, spend: Callable[[float], None]) -> _Step:
        node, elements, cases = request
        spend(elements.size * (node.width if isinstance(node, Reduce) else 1))

        def alongside(child: Node) -> Request:
            return Request(child, elements if child.size == node.size else np.zeros_like(elements), cases)

        match node:
            case Take():
                return _Step([Request(node.source, node.index.array[elements], cases)])
            case Apply():
                return _Step([alongside(child) for child in node.children])
            case Reduce():
                terms = elements_of(elements, node.size, node.width)
                return _Step([Request(node.source, terms, np.tile(cases, node.width))])
            case Concat():
                parts = g.groups(np.searchsorted(node.offsets, elements, side="right") - 1)
                places = np.empty(elements.size, int)
                places[np.concatenate(list(parts.values()))] = np.arange(elements.size)
                below = [
                    Request(node.children[k], elements[at] - node.offsets[k], cases[at]) for k, at in parts.items()
                ]
                return _Step(below, places)
            case Pick():
                start, (choice,) = node.start.array[elements], self.fingerprints([alongside(node.choice)], assignment)
                if choice.known.all():
                    valid = np.isin(choice.value, np.arange(node.width))
                    chosen = start + np.where(valid, choice.value, 0).astype(int)
                    return _Step([Request(node.options, chosen, cases)], ~valid)
                spend(elements.size * node.width)
                options = (start[:, None] + np.arange(node.width)).ravel()
                return _Step([Request(node.options, options, np.repeat(cases, node.width)), alongside(node.choice)])
            case Rowwise():
                keys = cases.astype(np.int64) * node.rows + elements % node.rows
                keys, where = distinct(keys, int(keys.max()) + 1)
                below = []
                for child, shape in zip(node.children, node.signature.shapes, strict=True):
                    width = math.prod(shape)
                    own = keys[:1] if child.size == width and child.leaves.isdisjoint(self._leaves) else keys
                    spend(own.size * width)
                    count = child.size // width
                    below.append(
                        Request(child, elements_of(own % count, count, width), np.tile(own // node.rows, width))
                    )
                return _Step(below, elements // node.rows * keys.size + where)
        raise Declined("it enters a sum that cannot be taken apart")

    def _whole(self, root: Node) -> Fingerprints:
        """Of a node that reads no state. In a batch, data is known only where all the data sets agree."""
        done = self._stateless

        def is_open(node: Node) -> bool:
            return node not in done and bool(node.leaves) and isinstance(node, _TRANSPARENT)

        for node in ordered([root], lambda node: node.children if is_open(node) else ()):
            if is_open(node):
                every = Request(node, np.arange(node.size), np.zeros(node.size, int))
                # It has no cell to look up, and costs no more than the node itself.
                step = self._step(every, lambda cells, _: Fingerprints.of(cells), lambda _: None)
                done[node] = _fingerprints(node, step, [done[x.node].at(x.elements) for x in step.below])
            elif node not in done and node.leaves:
                done[node] = Fingerprints.unknown(hashed(node.id, np.arange(node.size)))
            elif node not in done:
                bits = Fingerprints.of(np.atleast_2d(g.value_of(node))).code
                done[node] = Fingerprints(bits[0], np.ones(node.size, bool))
                if (differs := (bits != bits[0]).any(axis=0)).any():
                    done[node] = done[node].unless(differs, Fingerprints.unknown(hash_columns(bits)))
        return done[root]
