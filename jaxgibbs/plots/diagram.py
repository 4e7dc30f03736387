"""The model's graph: a node per variable, an arrow per dependency and a plate per loop."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from jaxgibbs.errors import ModelError
from jaxgibbs.io.atomic import write_text
from jaxgibbs.io.text import FilePath
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Call, Expression, Loop, Number, Relation, Stochastic, Variable
from jaxgibbs.plots.drawing import Kind, Node, to_dot, to_svg

if TYPE_CHECKING:
    from jaxgibbs.compiled.model import Compiled
    from jaxgibbs.compiler.layout import Array

_LONGEST = 32  # characters of a label


@dataclass(frozen=True, repr=False)
class Diagram:
    """Displays in a notebook, and prints as DOT. Edges are (parent, child) by name."""

    nodes: dict[str, Node]
    edges: tuple[tuple[str, str], ...]

    @functools.cached_property
    def dot(self) -> str:
        return to_dot(self.nodes, self.edges)

    @functools.cached_property
    def svg(self) -> str:
        return to_svg(self.nodes, self.edges)

    def save(self, path: FilePath) -> None:
        """Write SVG or DOT, as the suffix says."""
        write_text(path, getattr(self, format_of(path)))

    def _repr_svg_(self) -> str:
        return self.svg

    def __str__(self) -> str:
        return self.dot

    def __repr__(self) -> str:
        return f"<Diagram of {len(self.nodes)} variables: see .svg, .dot and .save(path)>"


def format_of(path: FilePath) -> str:
    formats = {".svg": "svg", ".dot": "dot", ".gv": "dot"}
    if (suffix := Path(path).suffix.lower()) not in formats:
        raise ModelError(f"cannot write {path}: a graph is saved as SVG or DOT", remedy="End the name in .svg or .dot.")
    return formats[suffix]


def model_graph(compiled: Compiled) -> Diagram:
    """Data that only set the size of a loop or a range are left out."""
    arrays = compiled.relations.arrays
    loops = {relation.target.span: around for relation, around in walk.relations(compiled.program.model)}
    defined = {name: array for name, array in arrays.items() if array.statements}
    running = {statement.relation.target.span for array in defined.values() for statement in array.statements}
    nodes: dict[str, Node] = {}
    edges: dict[tuple[str, str], None] = {}
    for relation, around in walk.relations(compiled.program.model):
        if relation.target.span not in running:
            continue
        child, counters = relation.target.name, {loop.counter for loop in around}
        if child not in nodes:
            main = _main_relation(defined[child])
            nodes[child] = _defined_node(defined[child], main, loops[main.target.span])
        for variable in _parents(relation, defined):
            if variable.name not in arrays or (variable.name in counters and variable.subscripts is None):
                continue
            edges[variable.name, child] = None
            if variable.name not in defined:
                node = _data_node(variable, around)
                if variable.name not in nodes or len(node.plates) > len(nodes[variable.name].plates):
                    nodes[variable.name] = node
    return Diagram(nodes, tuple(edges))


def _main_relation(array: Array) -> Relation:
    """Corner constraints and first states are the exceptions, so the largest stochastic statement speaks for all."""
    return max(array.statements, key=lambda s: (isinstance(s.relation, Stochastic), s.cells.size)).relation


def _defined_node(array: Array, main: Relation, loops: tuple[Loop, ...]) -> Node:
    seen = [array.ever_given[s.cells] for s in array.statements if isinstance(s.relation, Stochastic)]
    kind: Kind = "deterministic"
    if seen:
        kind = "partly observed" if any(cells.any() for cells in seen) else "unknown"
        kind = "observed" if all(cells.all() for cells in seen) else kind
    law = main.distribution.name if isinstance(main, Stochastic) else ""
    definition = "\n".join(dict.fromkeys(_squeezed(s.relation.span.text) for s in array.statements))
    return Node(_label(main.target), kind, law, tuple(map(_plate, loops)), definition)


def _data_node(variable: Variable, loops: tuple[Loop, ...]) -> Node:
    used = {inner.name for inner in walk.variables(variable)}
    return Node(_label(variable), "data", "", tuple(_plate(loop) for loop in loops if loop.counter in used), "data")


def _parents(relation: Relation, defined: Container[str]) -> Iterator[Variable]:
    roots: list[Expression | None]
    if isinstance(relation, Stochastic):
        roots = [relation.distribution, *((relation.bounds.lower, relation.bounds.upper) if relation.bounds else ())]
    else:
        roots = [relation.value]
    pending = [(root, False) for root in reversed(roots) if root]
    while pending:
        expression, in_range = pending.pop()
        if isinstance(expression, Call):
            if expression.name in ("length", "dim"):
                continue
            in_range |= expression.name == ":"
        if isinstance(expression, Variable) and (not in_range or expression.name in defined):
            yield expression
        pending += [(child, in_range) for child in reversed(walk.children(expression))]


def _plate(loop: Loop) -> str:
    """Loops that read the same, inside the same loops, share a plate."""
    return f"{loop.counter} in {_squeezed(loop.values.span.text, '')}"


def _label(variable: Variable) -> str:
    """The node stands for the whole array, so a subscript that picks one cell by its number is left blank."""
    if not variable.subscripts:
        return variable.name
    parts = ["" if not part or isinstance(part, Number) else part.span.text for part in variable.subscripts]
    text = f"{variable.name}[{','.join(_squeezed(part, '') for part in parts)}]"
    return text if len(text) <= _LONGEST else f"{variable.name}[...]"


def _squeezed(text: str, space: str = " ") -> str:
    """Model text on one line, without its comments."""
    return space.join(word for line in text.split("\n") for word in line.partition("#")[0].split())
