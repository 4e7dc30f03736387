"""Finds the directions in which small counts can move, and sorts them into colours that can be tried at once.

One count alone often cannot move: a recruit that is added must also die or survive, and a total that the data fix must
lose what one of its terms gains. So a *direction* adds 1 or -1 to up to three cells. They are found from the sizes of
binomial counts and from the sums that densities read.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import scipy.sparse as sparse

from jaxgibbs.analysis.count_chains import sums_of_cells
from jaxgibbs.analysis.latents import Declined, cell_numbers, leaves_of
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends, linear
from jaxgibbs.graph.linear import Part
from jaxgibbs.graph.nodes import Leaf, Node, Reduce, dependants

_FEW_TERMS = 3  # of a sum in which every two terms trade; in a longer one only neighbours do
_MOST_ENTRIES = 20_000_000  # of the tables of all colours
_TOO_TIED = "too many of its cells share each density"


def _lines(matrix: sparse.csr_array) -> list[list[int]]:
    """The columns of the entries of each row."""
    columns = matrix.indices.tolist()
    return [columns[first:stop] for first, stop in itertools.pairwise(matrix.indptr.tolist())]


def _incidence(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(rows.size, bool), (rows, columns)), shape=shape)


def _survivors(counts: Sequence[Latent], size: int, longest: int) -> Iterator[tuple[int, int]]:
    """Pairs of a cell and a later one of whose upper bound it is a term, as of the size of a binomial."""
    cells = cell_numbers(counts)
    for latent in counts:
        for node in (bound.flat(latent.rows) for bound in latent.bounds[1]):
            if (matrix := sums_of_cells([node], cells, size).get(node)) is not None:
                for later, terms in zip(cells[latent.leaf].tolist(), _lines(matrix), strict=True):
                    yield from ((term, later) for term in terms if len(terms) <= longest)


def _rivals(terms: Sequence[Node], counts: Sequence[Latent], size: int, longest: int) -> Iterator[tuple[int, int]]:
    """Pairs of terms of one sum."""
    for matrix in sums_of_cells(terms, cell_numbers(counts), size).values():
        lengths = np.diff(matrix.indptr)
        for line in {tuple(sorted(own)) for own in _lines(matrix[(lengths > 1) & (lengths <= longest)])}:
            yield from itertools.combinations(line, 2) if len(line) <= _FEW_TERMS else itertools.pairwise(line)


def _directions(terms: Sequence[Node], counts: Sequence[Latent], size: int, longest: int) -> sparse.csr_array:
    """A row for each direction. The single cells come first."""
    survivors, rivals = (
        sorted(set(x)) for x in (_survivors(counts, size, longest), _rivals(terms, counts, size, longest))
    )
    bounded, arrivals = {later for _, later in survivors}, dict[int, list[int]]()
    for one, other in (pair for own in rivals for pair in (own, own[::-1]) if pair[1] not in bounded):
        arrivals.setdefault(one, []).append(other)
    earlier = [
        (cell, later, other) for cell, later in survivors if cell not in bounded for other in arrivals.get(later, ())
    ]
    kinds: list[tuple[Sequence[object], list[int]]] = [
        (range(size), [1]),
        (rivals, [1, -1]),  # a survivor in place of a recruit
        (survivors, [1, 1]),  # one more, which survives the next step
        (earlier, [1, 1, -1]),  # a recruit that arrives a step earlier
    ]
    blocks = []
    for cells, signs in kinds:
        columns, starts = np.array(cells, int).ravel(), len(signs) * np.arange(len(cells) + 1)
        blocks.append(sparse.csr_array((np.resize(signs, columns.size), columns, starts), shape=(len(cells), size)))
    found = sparse.vstack(blocks, format="csr")
    found.sum_duplicates()
    return found


def _reads(
    model: ModelView, terms: Sequence[Node], counts: Sequence[Latent], size: int, longest: int
) -> tuple[list[sparse.csr_array], sparse.csr_array]:
    """What each row reads, of the cells and then the long sums; and the cells that each long sum reads."""
    cells, known = cell_numbers(counts), leaves_of(model.joint.latents)
    units, sums, done, end = dict(cells), list[Node](), dict[Node, Node](), size
    for node in dependants(terms, leaves_of(counts)):
        if isinstance(node, Reduce) and node.width > longest and node.leaves <= known:
            done[node] = leaf = Leaf("long sum", node.size, node.range, finite=False)
            units[leaf], end = end + np.arange(node.size), end + node.size
            sums.append(node)
        elif any(child in done for child in node.children):
            done[node] = g.rebuild(node, [done.get(child, child) for child in node.children])
    try:
        rows, below = depends.reads([done.get(x, x) for x in terms], units, end), depends.reads(sums, cells, size)
    except depends.Entangled:
        raise Declined(_TOO_TIED) from None
    return rows, sparse.vstack([sparse.csr_array((0, size), dtype=bool), *below], "csr")


def _colours(groups: sparse.csr_array, read: sparse.csr_array, changed: sparse.csr_array) -> np.ndarray:
    """First-fit colours, so that no two directions of one share a group, and none changes a sum that another reads."""
    taken, readers, writers, colours = [0] * groups.shape[1], [0] * read.shape[1], [0] * read.shape[1], []
    for own, reads, changes in zip(*map(_lines, (groups, read, changed)), strict=True):
        used = 0
        for masks, places in ((taken, own), (writers, reads), (readers, changes)):
            for place in places:
                used |= masks[place]
        free = ~used & (used + 1)
        for masks, places in ((taken, own), (readers, reads), (writers, changes)):
            for place in places:
                masks[place] |= free
        colours.append(free.bit_length() - 1)
    return np.array(colours)


def _weighted(part: Part) -> Part | None:
    """Without the elements that the data weight by 0, such as the probability of a detection that was not made."""
    if part.weight.leaves or (weights := g.value_of(part.weight)).ndim > 1 or weights.all():
        return part
    if not weights.any():
        return None
    part = part.subset(np.flatnonzero(np.broadcast_to(weights, part.elements.shape)))
    return Part(g.take(part.node, part.elements), np.arange(part.elements.size), part.weight, part.target)


def _grouped(term: Node, reads: sparse.csr_array, moving: frozenset[Leaf]) -> tuple[Node, sparse.csr_array]:
    """The log density of each group of a term's rows, up to a constant, and what each group reads."""
    # Equal sets of cells have equal keys. A collision would only join two groups.
    keys = reads.sorted_indices() @ np.random.default_rng(0).random(reads.shape[1])
    _, firsts, group = np.unique(keys, return_index=True, return_inverse=True)
    group = np.argsort(np.argsort(firsts))[group]
    parts = [own for part in linear.split([Part.whole(term, group)], moving)[0] if (own := _weighted(part))]
    density = linear.add_up(linear.split(parts, moving)[0], firsts.size) if firsts.size < term.size else term
    return density, _incidence(group, np.arange(term.size), (firsts.size, term.size)) @ reads


class Directions:
    """The directions of some counts by colour, and the log density of each *group* of rows that read the same cells.

    A sum of over `longest` terms, such as a mean over sites, would give each of them a colour. So a direction owns only
    the groups that read it otherwise. `narrow` has the groups of the factors that read no long sum, and `wide`
    has the others.

    The tables have a row for each colour: the `sign` and `slot` of each cell, and the `owner` of each group. A slot
    numbers the directions of one colour, and the last of the `slots` stands for none.
    """

    def __init__(self, model: ModelView, counts: Sequence[Latent], longest: int) -> None:
        moving, size = leaves_of(counts), sum(latent.leaf.size for latent in counts)
        terms = [g.add_all([x for x in own.terms if x.leaves & moving], own.rows.size) for own in model.factors(counts)]
        rows, sums = _reads(model, terms, counts, size, longest)
        grouped = [_grouped(term, own, moving) for term, own in zip(terms, rows, strict=True)]
        self.narrow, self.wide = (
            [node for node, own in grouped if bool(own[:, size:].nnz) == is_wide] for is_wide in (False, True)
        )
        reads = sparse.vstack([own for _, own in sorted(grouped, key=lambda x: bool(x[1][:, size:].nnz))], format="csr")

        directions = _directions(terms, counts, size, longest)
        if reads[:, :size].sum(axis=0)[directions.indices].sum() > _MOST_ENTRIES:
            raise Declined(_TOO_TIED)
        owned, changed = ((directions != 0) @ own.T.tocsr() for own in (reads[:, :size], sums))
        read = owned @ reads[:, size:]
        # One that reads a sum which it changes needs a colour to itself, which only a single cell is worth.
        kept = np.flatnonzero((read.multiply(changed).sum(axis=1) == 0) | (np.arange(owned.shape[0]) < size))
        directions, owned, colour = directions[kept], owned[kept], _colours(owned[kept], read[kept], changed[kept])
        self.colours, self.slots = int(colour.max()) + 1, int(np.bincount(colour).max()) + 1
        if self.colours * (size + reads.shape[0]) > _MOST_ENTRIES:
            raise Declined(_TOO_TIED)
        slot = np.empty(colour.size, int)
        for members in g.groups(colour).values():
            slot[members] = np.arange(members.size)
        self.sign = np.zeros((self.colours, size))
        self.slot, self.owner = (np.full((self.colours, width), self.slots - 1) for width in (size, reads.shape[0]))
        (moves, cells), signs = directions.tocoo().coords, directions.data
        self.sign[colour[moves], cells], self.slot[colour[moves], cells] = signs, slot[moves]
        moves, groups = owned.nonzero()
        self.owner[colour[moves], groups] = slot[moves]
