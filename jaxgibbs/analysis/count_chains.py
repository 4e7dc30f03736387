"""Finds chains of counts whose state is a total, as a population is the sum of its survivors and its recruits.

A *group* is a set of cells that densities read through their sum, or else a single cell. The groups form chains if each
row of a density reads either one total, or one cell and the total before that cell's own. A row may also read a *flag*:
a discrete unknown with few values that stands above whole chains, such as whether a site is suitable.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.analysis.latents import Declined, cell_numbers, leaves_of
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends
from jaxgibbs.graph.nodes import Apply, Concat, Leaf, Node, Reduce, Take, dependants
from jaxgibbs.numerics import connected

_NO_CHAIN = "its counts do not form chains in which each step reads only the total of the step before"


class Rows(NamedTuple):
    """What each row of a term reads, with -1 for none."""

    term: Node
    group: np.ndarray  # the later one, if there are two
    cell: np.ndarray  # of that group, unless the row reads nothing but the group's total
    flag: np.ndarray


@dataclass(frozen=True)
class CountChains:
    """Chains side by side, the longest first. Cells are numbered through the `counts`, and flags likewise."""

    counts: Sequence[Latent]
    flags: Sequence[Latent]
    group: np.ndarray  # of each cell
    slot: np.ndarray  # each cell's place in its group
    step: np.ndarray  # of each group
    chain: np.ndarray  # of each group
    flag: np.ndarray  # above each chain, or -1
    rows: Sequence[Rows]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The most cells of a group, the most steps of a chain, and the number of chains."""
        return int(self.slot.max()) + 1, int(self.step.max()) + 1, self.flag.size


def sums_of_cells(terms: Sequence[Node], cells: dict[Leaf, np.ndarray], count: int) -> dict[Node, sparse.csr_array]:
    """The highest nodes that only select and add cells, each with how often an element counts each cell."""
    leaves, nodes = frozenset(cells), dependants(terms, frozenset(cells))
    known: dict[Node, sparse.csr_array] = {}

    def of(node: Node) -> sparse.csr_array:
        return known[node] if node in known else sparse.csr_array((node.size, count))

    for node in nodes:
        if any(child not in known and child.leaves & leaves for child in node.children):
            continue
        match node:
            case Leaf():
                known[node] = sparse.eye_array(node.size, count, k=int(cells[node][0]), format="csr")
            case Take():
                if np.diff(known[node.source].indptr)[node.index.array].sum() <= 16 * node.size:
                    known[node] = known[node.source][node.index.array]
            case Concat():
                known[node] = sparse.vstack([*map(of, node.children)], format="csr")
            case Apply(name="+" | "stored") if all(x.size == node.size or x not in known for x in node.children):
                first, *others = (known[child] for child in node.children if child in known)
                known[node] = sum(others, first)
            case Reduce(operation="sum"):
                columns = np.arange(node.source.size)
                adding = sparse.csr_array((np.ones(columns.size), (columns % node.size, columns)))
                known[node] = adding @ known[node.source]
    read = {*terms, *(child for node in nodes if node not in known for child in node.children)}
    return {node: matrix for node, matrix in known.items() if node in read}


def _groups(sums: sparse.csr_array) -> np.ndarray:
    """The group of each cell, from all the sums that are read."""
    totals = sums[np.diff(sums.indptr) > 1]
    lengths, firsts = np.diff(totals.indptr), totals.indices[totals.indptr[:-1]]
    pairs = np.repeat(firsts, lengths), totals.indices
    graph = sparse.csr_array((np.ones(totals.nnz), pairs), shape=(sums.shape[1],) * 2)
    group = connected.components(graph)[1]
    if (totals.data != 1).any() or (np.bincount(group)[group[firsts]] != lengths).any():
        raise Declined("its counts are added up in several ways, as in a model with stages")
    return group.astype(int)


def _ends(roots: Sequence[Node], units: dict[Leaf, np.ndarray], count: int, most: int) -> list[np.ndarray]:
    """The first and the last unit that each row reads, or -1. The unit `count` stands for none."""
    try:
        matrices = [matrix[:, :count] for matrix in depends.reads(roots, units, count + 1)]
    except depends.Entangled:
        raise Declined(_NO_CHAIN) from None
    if any(np.diff(matrix.indptr).max() > most for matrix in matrices):
        raise Declined(_NO_CHAIN)
    return [
        np.where(np.diff(m.indptr) > 0, np.r_[m.indices, -1][[m.indptr[:-1], m.indptr[1:] - 1]], -1) for m in matrices
    ]


def _reads(terms: Sequence[Node], counts: Sequence[Latent]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The groups, and the two things that each row reads: cells, and totals, which are numbered after the cells."""
    cells, count = cell_numbers(counts), sum(latent.leaf.size for latent in counts)
    sums = sums_of_cells(terms, cells, count)
    group = _groups(sparse.vstack([*sums.values()], format="csr"))
    alone, nothing = np.bincount(group)[group] == 1, count + int(group.max()) + 1
    done: dict[Node, Node] = {}
    units: dict[Leaf, np.ndarray] = {}
    for node, matrix in sums.items():
        lengths, first = np.diff(matrix.indptr), np.r_[matrix.indices, 0][matrix.indptr[:-1]]
        done[node] = leaf = Leaf("sum", node.size, node.range)
        units[leaf] = np.where(
            lengths == 0, nothing, np.where((lengths > 1) | alone[first], count + group[first], first)
        )
    for node in dependants(terms, leaves_of(counts)):
        if node not in done and any(child in done for child in node.children):
            done[node] = g.rebuild(node, [done.get(child, child) for child in node.children])
    return group, _ends([done.get(term, term) for term in terms], units, nothing, 2)


def _one_each(owners: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """The one value that each owner has, or -1."""
    table = np.full(size, -1)
    table[owners] = values
    if (table[owners] != values).any():
        raise Declined(_NO_CHAIN)
    return table


def _lay_out(before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The step and chain of each group, from the group before it."""
    later, heads = np.flatnonzero(before >= 0), np.flatnonzero(before < 0)
    after, (step, chain) = _one_each(before[later], later, before.size), np.full((2, before.size), -1)
    groups, chains, number = heads, np.arange(heads.size), 0
    while groups.size:
        step[groups], chain[groups] = number, chains
        going_on = after[groups] >= 0
        groups, chains, number = after[groups[going_on]], chains[going_on], number + 1
    if (step < 0).any():
        raise Declined(_NO_CHAIN)
    return step, np.argsort(np.argsort(-np.bincount(chain), kind="stable"))[chain]


def find_chains(terms: Sequence[Node], counts: Sequence[Latent], flags: Sequence[Latent] = ()) -> CountChains:
    """From all the terms that read the counts or the flags. Raises `Declined` if they form no chains."""
    if any(p.shape or p.tied or p.prior.observed or p.leaf.range.lower < 0 for p in (*counts, *flags)):
        raise Declined("it is not a single count")
    if len({latent.leaf.range for latent in flags}) > 1:
        raise Declined("the states above it take different values")
    group, reads = _reads([*terms, *(latent.prior.density for latent in counts)], counts)
    cells, groups = group.size, int(group.max()) + 1
    group_of = np.r_[group, np.arange(groups), -1]
    # A cell's prior reads the total before its own.
    priors = group_of[np.concatenate(reads[len(terms) :], axis=1)]
    earlier = (priors >= 0) & (priors != group)
    before = _one_each(np.broadcast_to(group, priors.shape)[earlier], priors[earlier], groups)
    step, chain = _lay_out(before)

    order = np.argsort(group, kind="stable")
    firsts, slot = np.searchsorted(group[order], np.arange(groups)), np.empty(cells, int)
    slot[order] = np.arange(cells) - firsts[group[order]]
    cell_of = np.r_[np.arange(cells), np.where(np.bincount(group) == 1, order[firsts], -1), -1]
    marks = _ends(terms, cell_numbers(flags), sum(p.leaf.size for p in flags), 1) if flags else None
    rows = []
    for k, (term, ends) in enumerate(zip(terms, reads, strict=False)):
        late, early = np.where(step[group_of[ends[0]]] > step[group_of[ends[1]]], ends, ends[::-1])
        two = late != early
        if (two & ((early < cells) | (cell_of[late] < 0) | (before[group_of[late]] != group_of[early]))).any():
            raise Declined(_NO_CHAIN)
        cell = np.where(two | (late < cells), cell_of[late], -1)
        rows.append(Rows(term, group_of[late], cell, marks[k][0] if marks else np.full(term.size, -1)))
    below, above = (np.concatenate(x) for x in zip(*((own.group, own.flag) for own in rows), strict=True))
    both = (below >= 0) & (above >= 0)
    flag = _one_each(chain[below[both]], above[both], int(chain.max()) + 1)
    return CountChains(counts, flags, group, slot, step, chain, flag, rows)
