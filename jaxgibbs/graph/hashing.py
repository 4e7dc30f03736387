"""64-bit hashes of many rows of integers at once, and the classes of equal ones."""

from __future__ import annotations

import numpy as np

from jaxgibbs.numerics.blocks import row_blocks

_ODD = np.uint64(0x9E3779B97F4A7C15)


def hashed(*parts: np.ndarray | int) -> np.ndarray:
    """A hash of each position of some integer arrays, with the mixing function of SplitMix64.

    The parts may themselves be hashes, or sums of them. So the hash so far is scaled before the next part is added:
    a plain sum would make `hashed(a, hashed(b))` equal to `hashed(b, hashed(a))`.
    """
    code = np.ones(1, np.uint64)
    for part in parts:
        code = code * _ODD + np.asarray(part).astype(np.uint64, copy=False)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            code ^= code >> np.uint64(shift)
            code *= np.uint64(factor)
        code ^= code >> np.uint64(31)
    return code


def hash_sums(codes: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """A hash of the multiset of hashes in each group."""
    sums = np.zeros(count, np.uint64)
    np.add.at(sums, groups, codes)
    return sums


def classes(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct code first occurs, in that order, and the class of every position."""
    return first_of_each(np.unique(codes, return_inverse=True)[1])


def first_of_each(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `classes`, for labels that run from 0 with no gaps."""
    first = np.full(labels.max(initial=-1) + 1, labels.size)
    np.minimum.at(first, labels, np.arange(labels.size))
    order, numbers = np.argsort(first), np.empty_like(first)
    numbers[order] = np.arange(order.size)
    return first[order], numbers[labels]


def hash_columns(table: np.ndarray) -> np.ndarray:
    """A hash of each column, in which the order of its entries counts."""
    blocks = (hashed(np.arange(rows.start, rows.stop)[:, None], table[rows]).sum(axis=0) for rows in row_blocks(table))
    return sum(blocks, np.zeros(table.shape[1], np.uint64))
