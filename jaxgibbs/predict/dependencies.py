"""Which cells read which. The array graph cannot say that of data, which it folds into constants."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Collection, Mapping

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.compiler import subscripts
from jaxgibbs.compiler.expressions import Expressions, by_shape
from jaxgibbs.compiler.layout import Statement
from jaxgibbs.compiler.relations import Relations
from jaxgibbs.compiler.scope import Scope
from jaxgibbs.language.syntax import Variable
from jaxgibbs.numerics.connected import reachable
from jaxgibbs.predict.rewriting import right_side, value_reads

Cells = Mapping[str, np.ndarray]  # a flat mask for each of some variables


def scratch_copy(relations: Relations) -> Relations:
    """For compiling expressions again, which would add to the original's list of random subscripts."""
    scratch = copy.copy(relations)
    scratch.choices = []
    return scratch


class Dependencies:
    """A graph of the cells of the `names` variables.

    Edges run from a cell to each selection that has it, on to the rows that make the selection, and on to the cells
    that those rows define. So a sum that every row reads costs one edge for each term and one for each row.
    """

    def __init__(self, relations: Relations, names: Collection[str]) -> None:
        self._relations = scratch_copy(relations)
        self._arrays = {name: array for name, array in relations.arrays.items() if name in names}
        self._count = 0
        self._cells = {name: self._vertices(array.size) for name, array in self._arrays.items()}
        self._edges = [(np.zeros(0, int), np.zeros(0, int))]
        for name, array in self._arrays.items():
            for statement in array.statements:
                rows = self._vertices(statement.scope.count)
                self._edges.append((np.tile(rows, statement.width), self._cells[name][statement.cells]))
                self._add_reads(statement, rows)
        self._tails, self._heads = (np.concatenate(side) for side in zip(*self._edges, strict=True))

    def _vertices(self, count: int) -> np.ndarray:
        self._count += count
        return np.arange(self._count - count, self._count)

    def _add_reads(self, statement: Statement, rows: np.ndarray) -> None:
        for variable in value_reads(right_side(statement.relation)):
            if variable.name not in self._arrays or (
                not variable.subscripts and variable.name in statement.scope.counters
            ):
                continue
            for at, chosen in by_shape(statement.scope, functools.partial(self._select, variable)):
                stored = chosen.cells.size // math.prod(chosen.shape)
                options = chosen.rows.width if chosen.rows else 1  # among which a random subscript chooses
                selections = self._vertices(stored // options)
                of_cell = selections[np.arange(chosen.cells.size) % stored // options]
                of_row = selections[chosen.rows.table.array if chosen.rows else 0 * at]
                self._edges += [(self._cells[variable.name][chosen.cells], of_cell), (of_row, rows[at])]

    def _select(self, variable: Variable, scope: Scope) -> subscripts.Selection:
        extents = self._relations.extents(variable)
        positions = Expressions(self._relations, scope).subscripts(variable, extents)
        return subscripts.select(variable, extents, positions, scope)

    def _marked(self, cells: Cells) -> np.ndarray:
        marked = np.zeros(self._count, bool)
        for name in cells.keys() & self._cells.keys():
            marked[self._cells[name]] = cells[name]
        return marked

    def _search(self, tails: np.ndarray, heads: np.ndarray, start: np.ndarray) -> dict[str, np.ndarray]:
        graph = sparse.csr_array((np.ones(tails.size, bool), (tails, heads)), shape=(self._count, self._count))
        found = reachable(graph, np.flatnonzero(start))
        return {name: found[vertices] for name, vertices in self._cells.items()}

    def ancestors(self, cells: Cells) -> dict[str, np.ndarray]:
        """Some cells, and all that they read, directly or not."""
        return self._search(self._heads, self._tails, self._marked(cells))

    def descendants(self, cells: Cells, stop: Cells) -> dict[str, np.ndarray]:
        """Some cells, and all that read them. The search reaches the cells in `stop`, but goes no further."""
        start = self._marked(cells)
        passes = (start | ~self._marked(stop))[self._tails]
        return self._search(self._tails[passes], self._heads[passes], start)
