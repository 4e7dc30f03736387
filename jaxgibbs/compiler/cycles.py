"""Finds directed cycles through observed nodes, which the graph cannot show because it holds them as constants."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.compiler.layout import Array, Statement
from jaxgibbs.compiler.subscripts import Selection
from jaxgibbs.errors import ModelError
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Deterministic, Relation, Stochastic
from jaxgibbs.numerics import connected


def cycle_error(cells: Sequence[tuple[Statement, int]]) -> ModelError:
    names = ", ".join(dict.fromkeys(statement.label(cell % statement.scope.count) for statement, cell in cells[:8]))
    remedy = "A node cannot be among its own ancestors. Check the subscripts, such as t for t - 1."
    if any(statement.array.ever_given[statement.cells[cell]] for statement, cell in cells):
        remedy += " To set a prior from the data, compute its parameters in a data { } block."
        remedy += ' With dialect="winbugs", observed values are constants wherever they are read.'
    return ModelError(f"there is a directed cycle through {names}", cells[0][0].relation.span, remedy)


def names_read(relation: Relation) -> Iterator[str]:
    if isinstance(relation, Deterministic):
        expressions = [relation.value]
    else:
        ends = (relation.bounds.lower, relation.bounds.upper) if relation.bounds else ()
        expressions = [relation.distribution, *filter(None, ends)]
    return (variable.name for expression in expressions for variable in walk.variables(expression))


def on_cycles(tails: np.ndarray, heads: np.ndarray, count: int) -> np.ndarray:
    """Each vertex's strong component if it is on a cycle, and else -1."""
    return connected.on_cycles(sparse.csr_array((np.ones(tails.size, bool), (tails, heads)), shape=(count, count)))


class ObservedCycles:
    """Lists what each row reads, but only among variables whose names form a circle with an observed one."""

    def __init__(self, relations: Iterable[Relation], arrays: Mapping[str, Array]) -> None:
        relations = list(relations)
        number = {name: k for k, name in enumerate(dict.fromkeys(relation.target.name for relation in relations))}
        observed = [number[r.target.name] for r in relations if isinstance(r, Stochastic) and r.target.name in arrays]
        edges = [(number[r.target.name], number[name]) for r in relations for name in names_read(r) if name in number]
        self._circle: dict[str, int] = {}
        if observed and edges:
            tails, heads = np.transpose(edges)
            labels = on_cycles(tails, heads, len(number))
            watched = set(labels[observed].tolist()) - {-1}
            self._circle = {name: int(labels[k]) for name, k in number.items() if labels[k] in watched}
        self._reads: list[tuple[Statement, np.ndarray, str, Selection]] = []

    def note(self, statement: Statement, rows: np.ndarray, reads: Iterable[tuple[str, Selection]]) -> None:
        if (circle := self._circle.get(statement.array.name)) is not None:
            self._reads += [(statement, rows, name, own) for name, own in reads if self._circle.get(name) == circle]

    def check(self, arrays: Mapping[str, Array]) -> None:
        """Edges run from a cell to the row that defines it, on to each selection that it makes, and on to cells."""
        if not self._reads:
            return
        first: dict[str | Statement, int] = {}
        edges, count = [], 0
        for array in (arrays[name] for name in self._circle if name in arrays):
            first[array.name], count = count, count + array.size
            for own in array.statements:
                edges.append((first[array.name] + own.cells, count + np.arange(own.cells.size) % own.scope.count))
                first[own], count = count, count + own.scope.count
        for statement, rows, name, chosen in self._reads:
            stored = chosen.cells.size // int(np.prod(chosen.shape))
            edges.append((first[statement] + rows, count + (chosen.rows.table.array if chosen.rows else 0 * rows)))
            edges.append((count + np.arange(chosen.cells.size) % stored, first[name] + chosen.cells))
            count += stored
        tails, heads = (np.concatenate(side) for side in zip(*edges, strict=True))
        labels = on_cycles(tails, heads, count)
        if (cyclic := labels >= 0).any():
            inside = labels == labels[cyclic.argmax()]
            starts = [(own, start) for own, start in first.items() if isinstance(own, Statement)]
            found = [(own, np.flatnonzero(inside[start : start + own.scope.count])) for own, start in starts]
            raise cycle_error([(own, int(row)) for own, rows in found for row in rows[:3]])
