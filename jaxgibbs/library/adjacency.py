"""Maps: which areas are neighbours, read from the vectors `adj` and `num`, and checked."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.numerics import connected

MOST_CONNECTED = 6000  # areas in one component of a proper CAR prior, whose eigenvalues take cubic time
_ROUNDED = 2e-3  # the relative gap between two mirrored weights that were each printed with three digits
_SHOWN = 5


class BadMap(Exception):
    """What is wrong with the arguments of a spatial prior. The compiler says where."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem)
        self.remedy = remedy


@dataclass(frozen=True, eq=False)
class Map:
    """Each pair of neighbours once, counted from 0, with its weight, which is never 0."""

    size: int
    first: np.ndarray
    second: np.ndarray
    weights: np.ndarray

    @staticmethod
    def chain(size: int) -> Map:
        return Map(size, np.arange(size - 1), np.arange(1, size), np.ones(size - 1))

    def matrix(self) -> sparse.csr_array:
        """The symmetric matrix W of the weights."""
        upper = sparse.csr_array((self.weights, (self.first, self.second)), shape=(self.size, self.size))
        return upper + upper.T

    def totals(self) -> np.ndarray:
        """The sum of each area's weights."""
        return self.matrix() @ np.ones(self.size)

    def islands(self) -> np.ndarray:
        """The areas without neighbours."""
        return np.flatnonzero(np.bincount(np.r_[self.first, self.second], minlength=self.size) == 0)

    def components(self) -> np.ndarray:
        """For each area, the number of the connected part that it is in."""
        return connected.components(self.matrix())[1]


def _refuse(bad: np.ndarray, cases: list[str], problem: str, remedy: str) -> None:
    if bad.size:
        more = f"; and {bad.size - len(cases)} more" * (bad.size > len(cases))
        raise BadMap(f"{problem}: {'; '.join(cases)}{more}", remedy)


def owners(adj: np.ndarray, num: np.ndarray) -> np.ndarray:
    """The area, from 0, in whose list each element of `adj` stands."""
    bad = np.flatnonzero(~(num >= 0) | (num != np.round(num)))
    cases = [f"area {k + 1} has {num[k]:g}" for k in bad[:_SHOWN]]
    _refuse(bad, cases, "the numbers of neighbours must be counts", "Check the order of the arguments.")
    if num.sum() != adj.size:
        problem = f"the numbers of neighbours add up to {num.sum():.0f}, but the list of neighbours has {adj.size}"
        raise BadMap(problem, "List the neighbours of each area in turn, with nothing for an island.")
    return np.repeat(np.arange(num.size), num.astype(int))


def read_map(adj: np.ndarray, num: np.ndarray, weights: np.ndarray, what: str = "the weights") -> Map:
    """`adj` lists the `num[i]` neighbours of each area i in turn, and `weights` has a number for each."""
    size, area = num.size, owners(adj, num)
    if weights.size not in (1, adj.size):
        problem = f"{what} have length {weights.size}, but the list of neighbours has {adj.size}"
        raise BadMap(problem, "Give one weight for each element of that list.")
    bad = np.flatnonzero(~np.isin(adj, np.arange(1, size + 1)))
    cases = [f"area {area[k] + 1} lists {adj[k]:g}" for k in bad[:_SHOWN]]
    _refuse(bad, cases, f"a neighbour must be one of the areas 1 to {size}", "Number the areas from 1.")
    other, weights = adj.astype(np.int64) - 1, np.broadcast_to(weights, adj.shape)

    def listing(at: np.ndarray) -> list[str]:
        return [f"area {area[k] + 1} lists {other[k] + 1}" for k in at[:_SHOWN]]

    bad = np.flatnonzero(area == other)
    _refuse(bad, listing(bad), "an area cannot be its own neighbour", "Take it out of its own list.")
    keys, mirrored = area * size + other, other * size + area
    order = np.argsort(keys, kind="stable")
    bad = order[1:][np.diff(keys[order]) == 0]
    _refuse(bad, listing(bad), "a neighbour is listed twice", "List it once, with a larger weight if you want one.")
    mirror = order[np.minimum(np.searchsorted(keys[order], mirrored), keys.size - 1)]
    bad = np.flatnonzero(keys[mirror] != mirrored)
    cases = [
        f"{case}, but {other[k] + 1} does not list {area[k] + 1}" for k, case in zip(bad, listing(bad), strict=False)
    ]
    _refuse(bad, cases, "the adjacency is not symmetric", "List each pair of neighbours under both areas.")
    once, back = area < other, weights[mirror]
    with np.errstate(invalid="ignore"):
        bad = np.flatnonzero(once & ~(np.abs(weights - back) <= _ROUNDED * np.fmin(np.abs(weights), np.abs(back))))
    cases = [f"areas {area[k] + 1} and {other[k] + 1} have {weights[k]:g} and {back[k]:g}" for k in bad[:_SHOWN]]
    _refuse(bad, cases, f"{what} must be finite and symmetric", "Give each pair of neighbours one value.")
    once &= weights != 0
    return Map(size, area[once], other[once], 0.5 * (weights + back)[once])


def read_proper_map(c: np.ndarray, adj: np.ndarray, num: np.ndarray, m: np.ndarray) -> Map:
    """The map with the weights C[i, j] / M[i]."""
    if c.size != adj.size or m.size != num.size:
        problem = f"C has length {c.size} and M {m.size}, for {adj.size} listed neighbours and {num.size} areas"
        raise BadMap(problem, "Give one C for each listed neighbour, and one M for each area.")
    bad = np.flatnonzero(~((m > 0) & np.isfinite(m)))
    cases = [f"area {k + 1} has {m[k]:g}" for k in bad[:_SHOWN]]
    _refuse(bad, cases, "the conditional variances M must be positive and finite", "Give an island an M too.")
    return read_map(adj, num, c / m[owners(adj, num)], "the ratios C[i, j] / M[i]")


def standardised(areas: Map, m: np.ndarray) -> sparse.csr_array:
    """M^1/2 W M^1/2, which is symmetric and has the eigenvalues of C."""
    root = sparse.diags_array(np.sqrt(m))
    return sparse.csr_array(root @ areas.matrix() @ root)


def eigenvalues(areas: Map, m: np.ndarray) -> np.ndarray:
    """Of C, in increasing order."""
    matrix = standardised(areas, m)
    return _eigenvalues(*(x.astype(float).tobytes() for x in (matrix.data, matrix.indices, matrix.indptr)))


@functools.lru_cache(4)  # the prior and both bounds of its gamma ask for the same ones
def _eigenvalues(*parts: bytes) -> np.ndarray:
    data, columns, starts = map(np.frombuffer, parts)
    matrix = sparse.csr_array((data, columns.astype(int), starts.astype(int)), shape=(starts.size - 1,) * 2)
    labels = connected.components(matrix)[1]
    sizes = np.bincount(labels)
    if sizes.max() > MOST_CONNECTED:
        problem = f"{sizes.max()} areas are connected, and a proper CAR prior takes at most {MOST_CONNECTED}"
        raise BadMap(problem, "Use car.normal, which has no such limit.")
    members = np.split(np.argsort(labels, kind="stable"), np.cumsum(sizes)[:-1])
    found = [np.linalg.eigvalsh(matrix[at][:, at].toarray()) if at.size > 1 else np.zeros(1) for at in members]
    values = np.sort(np.concatenate(found))
    return np.where(np.abs(np.abs(values) - 1) < 1e-12, np.sign(values), values)  # as when the rows of C add up to 1
