"""A chain's state as one flat array per dtype, so that a call's cost does not grow with the number of leaves."""

from __future__ import annotations

import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.engine.sampler import State

Packed = dict[str, Any]  # by dtype name, with the cells on the last axis


class Layout:
    """Where each leaf of a state lies in the packed arrays. Build it inside the precision scope."""

    def __init__(self, states: State) -> None:
        """`states` has leading (data set, chain) axes."""
        self._tree: Any
        leaves, self._tree = jax.tree.flatten(states)
        self.sizes: dict[str, int] = {}
        self._places: list[tuple[str, slice, tuple[int, ...]]] = []
        for leaf in leaves:
            dtype, shape = np.dtype(jax.dtypes.canonicalize_dtype(leaf.dtype)).name, leaf.shape[2:]
            first = self.sizes.get(dtype, 0)
            self.sizes[dtype] = first + math.prod(shape)
            self._places.append((dtype, slice(first, self.sizes[dtype]), shape))
        self.bytes = sum(np.dtype(dtype).itemsize * size for dtype, size in self.sizes.items())
        self.signature = hashlib.sha256(repr(self._places).encode()).hexdigest()[:16]

    def zeros(self, *lead: int) -> Packed:
        return {dtype: np.zeros((*lead, size), dtype) for dtype, size in self.sizes.items()}

    def unpack(self, packed: Packed) -> State:
        """Views of NumPy arrays, or slices of traced ones, with the same leading axes."""
        lead = next(iter(packed.values())).shape[:-1]
        return self._tree.unflatten([packed[d][..., cells].reshape(lead + shape) for d, cells, shape in self._places])

    def pack(self, states: State) -> Packed:
        """From NumPy states with leading (data set, chain) axes."""
        packed = self.zeros(*np.shape(states["fault"])[:2])
        with np.errstate(all="ignore"):  # a data set without a start may hold anything
            for view, leaf in zip(self._leaves(self.unpack(packed)), self._leaves(states), strict=True):
                view[...] = leaf
        return packed

    def pack_traced(self, state: State) -> Packed:
        """From the state of one chain."""
        parts: dict[str, list[Any]] = {dtype: [] for dtype in self.sizes}
        for (dtype, _, _), leaf in zip(self._places, self._leaves(state), strict=True):
            parts[dtype].append(leaf.reshape(-1))
        return {dtype: jnp.concatenate(leaves) for dtype, leaves in parts.items()}

    def conform(self, state: State) -> State:
        """The traced state of one chain in the dtypes that it started with, as a loop requires."""
        pairs = zip(self._places, self._leaves(state), strict=True)
        return self._tree.unflatten([jnp.asarray(leaf, dtype) for (dtype, _, _), leaf in pairs])

    def _leaves(self, state: State) -> list[Any]:
        return self._tree.flatten_up_to(state)
