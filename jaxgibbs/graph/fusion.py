"""Turns a spelled-out linear predictor into one matrix product, whose gradient is one more and not a sum per term."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.nodes import Node, Reduce, Segment, ordered
from jaxgibbs.graph.products import LEAST_CELLS, LineSums, Tabulation, as_matrix_products, sums_lines, work_with_lookups
from jaxgibbs.graph.rewrites import PRODUCTS, parts_of

_LEAST_ROWS = 100


def _summands(node: Node) -> list[tuple[Node, Node]]:
    """A sum as nodes with constant, finite coefficients."""
    found, pending = [], [(node, g.literal(1))]
    while pending:
        node, weight = pending.pop()
        factors = sorted(parts_of(node, *PRODUCTS), key=lambda x: bool(x.leaves))
        if node.size > 1 and (terms := parts_of(node, "+", "-", "neg")):
            last = weight if parts_of(node, "+") else g.apply("neg", weight)
            pending += [(terms[-1], last), *((term, weight) for term in terms[:-1])]
        elif node.size > 1 and factors and not factors[0].leaves and factors[0].finite:
            pending.append((factors[1], g.apply("*", weight, factors[0])))
        else:
            found.append((node, weight))
    return found


def _fused(node: Node) -> Node:
    terms = _summands(node)
    scalars = [(x, weight) for x, weight in terms if x.size == 1 and x.leaves and x.finite]
    if sum(g.single(weight).size > 1 for _, weight in scalars) < 2:
        return node
    matrix = g.concat([g.spread(weight, node.size) for _, weight in scalars])
    vector = g.take(g.concat([x for x, _ in scalars]), np.arange(matrix.size) // node.size)
    others = [g.apply("*", weight, x) for x, weight in terms if (x, weight) not in scalars]
    return g.add_all([g.reduce("sum", g.apply("product", matrix, vector), len(scalars)), *others])


def _rewritten(roots: list[Node], rule: Callable[[Node, Node], Node]) -> list[Node]:
    """The rule is given each node, children first, and its copy with the new children."""
    done: dict[Node, Node] = {}
    for node in ordered(roots, lambda node: node.children):
        children = [done[child] for child in node.children]
        done[node] = rule(node, node if children == list(node.children) else g.rebuild(node, children))
    return [done[root] for root in roots]


def _with_products(roots: list[Node]) -> list[Node]:
    nodes = ordered(roots, lambda node: node.children)
    sums = {node for node in nodes if parts_of(node, "+", "-") and node.size >= _LEAST_ROWS}
    inner_products = {node for node in nodes if isinstance(node, Reduce) and node.size >= LEAST_CELLS}
    read = {*roots, *(child for node in nodes if node not in sums for child in node.children)}
    outermost = (sums | inner_products) & read

    def rule(node: Node, new: Node) -> Node:
        if isinstance(new, Segment) and sums_lines(new):
            return LineSums(new.source, new.size)
        if node not in outermost:
            return new
        return (new.size >= LEAST_CELLS and as_matrix_products(_summands(new))) or _fused(new)

    return _rewritten(roots, rule)


def fuse_predictors(roots: list[Node]) -> list[Node]:
    """Equal nodes that are quicker to evaluate and to differentiate, and can no longer be analysed."""
    tabulate = Tabulation()
    tabulated = _rewritten(roots, lambda _, node: tabulate(node))
    ways = [_with_products(list(way)) for way in dict.fromkeys([tuple(roots), tuple(tabulated)])]
    return min(ways, key=work_with_lookups)
