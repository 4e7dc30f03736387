"""The nodes of a fit in one row, and which of them a warning names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from jaxgibbs.results.fit import SUMMARY, Draws, Fit, draws_of, group_names, statistics_of

NAMED = 5  # nodes or data sets that a sentence names


class Nodes:
    """All cells of all variables, numbered end to end. Arrays over them have the axes (data set, node)."""

    def __init__(self, variables: Sequence[Draws], typical: int = -1) -> None:
        """`typical` is the draw, or the statistic, that shows whether a variable is discrete."""
        self.variables, self._typical = variables, typical
        self.starts = np.cumsum([0, *(draws.values.shape[3] for draws in variables)])

    @staticmethod
    def of(fit: Fit) -> Nodes:
        """With the draws of the posterior, or the statistics that were kept in their place."""
        if SUMMARY in group_names(fit):
            return Nodes(list(statistics_of(fit)), fit[SUMMARY]["statistic"].values.tolist().index("q2.5"))
        return Nodes(list(draws_of(fit)))

    def locate(self, node: int) -> tuple[Draws, int]:
        k = int(np.searchsorted(self.starts, node, side="right")) - 1
        return self.variables[k], node - int(self.starts[k])

    def values(self, dataset: int, node: int) -> np.ndarray:
        draws, cell = self.locate(node)
        return draws.values[:, :, dataset, cell]

    @functools.cached_property
    def _is_state(self) -> np.ndarray:
        """Whether a node is in an array of whole numbers, such as a mixture's labels.

        A quantile may fall between two whole numbers, so it is enough that nearly all are whole.
        """
        with np.errstate(invalid="ignore"):
            fractions = [draws.values[:, self._typical] % 1.0 for draws in self.variables]
        whole = [x.shape[2] > 1 and np.count_nonzero(x == 0) > 9 * np.count_nonzero(x > 0) for x in fractions]
        return np.repeat(whole, np.diff(self.starts))

    def foremost(self, bad: np.ndarray, badness: np.ndarray, most: int) -> list[tuple[int, int]]:
        """The first bad nodes in the order of a user's interest, each after its data set.

        Parameters come before discrete states, which are many and often the worst. Within either kind the variables
        take turns, each with its worst cells first. In a batch each data set has only its first node.
        """
        if self.variables[0].datasets is None:
            nodes = np.flatnonzero(bad[0])
            rows, owners = np.zeros_like(nodes), np.searchsorted(self.starts, nodes, side="right")
            nodes = nodes[np.lexsort((-badness[0, nodes].astype(float), owners))]
            turns = np.arange(nodes.size) - np.searchsorted(owners, owners)
        else:
            rows = np.flatnonzero(bad.any(axis=1))
            parameters = bad[rows] & ~self._is_state
            first = np.where(parameters.any(axis=1, keepdims=True), parameters, bad[rows])
            nodes, turns = np.where(first, badness[rows], -np.inf).argmax(axis=1), np.zeros_like(rows)
        order = np.lexsort((-badness[rows, nodes].astype(float), turns, self._is_state[nodes]))[:most]
        return list(zip(rows[order].tolist(), nodes[order].tolist(), strict=True))

    def describe(self, bad: np.ndarray, badness: np.ndarray, note: Callable[[int, int], str]) -> str:
        """The foremost bad nodes in words, each with its `note`."""
        datasets, named = self.variables[0].datasets, []
        count = int(bad.sum() if datasets is None else bad.any(axis=1).sum())
        for row, node in self.foremost(bad, badness, NAMED):
            draws, cell = self.locate(node)
            named.append(
                draws.node(cell) + note(row, node) + ("" if datasets is None else f" in data set {datasets[row]}")
            )
        rest = "other nodes" if datasets is None else f"nodes in {count - NAMED} more of the {len(datasets)} data sets"
        return ", ".join(named) + (f" and {rest}" if count > NAMED else "")
