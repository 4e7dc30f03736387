"""A chain's state as one flat array per dtype, so that a call's cost does not grow with the number of leaves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.engine.sampler import Sampler, State
from jaxgibbs.engine.saved import Packed, Place


class Layout:
    """The places of a sampler's state in the packed arrays. Build it inside the precision scope."""

    def __init__(self, sampler: Sampler) -> None:
        self._tree: Any
        leaves, self._tree = jax.tree.flatten(sampler.blank())
        self.sizes: dict[str, int] = {}
        self.places: list[Place] = []
        for name, leaf in zip(self._leaves(sampler.names), leaves, strict=True):
            dtype = np.dtype(jax.dtypes.canonicalize_dtype(leaf.dtype)).name
            self.places.append(Place(name, dtype, self.sizes.get(dtype, 0), leaf.shape))
            self.sizes[dtype] = self.places[-1].first + leaf.size
        self.bytes = sum(np.dtype(dtype).itemsize * size for dtype, size in self.sizes.items())

    def zeros(self, *lead: int) -> Packed:
        return {dtype: np.zeros((*lead, size), dtype) for dtype, size in self.sizes.items()}

    def unpack(self, packed: Packed) -> State:
        """Views of NumPy arrays, or slices of traced ones, with the same leading axes."""
        return self._tree.unflatten([place.view(packed) for place in self.places])

    def from_named(self, arrays: Mapping[str, np.ndarray]) -> State:
        return self._tree.unflatten([arrays[place.name] for place in self.places])

    def pack(self, states: State) -> Packed:
        """From NumPy states with leading (data set, chain) axes."""
        packed = self.zeros(*np.shape(states["fault"])[:2])
        with np.errstate(all="ignore"):  # a data set without a start may hold anything
            for place, leaf in zip(self.places, self._leaves(states), strict=True):
                place.view(packed)[...] = leaf
        return packed

    def pack_traced(self, state: State) -> Packed:
        """From the state of one chain."""
        parts: dict[str, list[Any]] = {dtype: [] for dtype in self.sizes}
        for place, leaf in zip(self.places, self._leaves(state), strict=True):
            parts[place.dtype].append(leaf.reshape(-1))
        return {dtype: jnp.concatenate(leaves) for dtype, leaves in parts.items()}

    def conform(self, state: State) -> State:
        """The traced state of one chain in the dtypes that it started with, as a loop requires."""
        pairs = zip(self.places, self._leaves(state), strict=True)
        return self._tree.unflatten([jnp.asarray(leaf, place.dtype) for place, leaf in pairs])

    def _leaves(self, state: State) -> list[Any]:
        return self._tree.flatten_up_to(state)
