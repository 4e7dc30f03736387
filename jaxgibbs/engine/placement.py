"""Puts arrays on the devices of a run, and compiles programs of which each device runs its own share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgibbs.backend.compile import cast, compiled
from jaxgibbs.engine.sampler import Data

_SPLIT, _WHOLE = PartitionSpec("lanes"), PartitionSpec()
_Tree = TypeVar("_Tree")


class Placement:
    """An array is either whole on every device, or `split` among them along its first axis."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self._first = devices[0]
        self._mesh = Mesh(np.array(devices), ("lanes",)) if len(devices) > 1 else None

    def put(self, arrays: _Tree, split: bool = False) -> _Tree:
        """Those that are on the devices already stay as they are."""
        if self._mesh is None:
            return jax.device_put(arrays, self._first)
        sharding = NamedSharding(self._mesh, _SPLIT if split else _WHOLE)

        def place(x: np.ndarray | jax.Array) -> jax.Array:
            return x if isinstance(x, jax.Array) else jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

        return jax.tree.map(place, arrays)

    def rows(self, batched: Data, first: int, count: int) -> Data:
        """So many data sets' arrays from the `first` on, with the last repeated where they run out."""

        def some(array: np.ndarray) -> np.ndarray:
            own = array[first : first + count]
            return own if len(own) == count else own[np.minimum(np.arange(count), len(own) - 1)]

        return self.put({name: cast(some(array)) for name, array in batched.items()})

    def compile(
        self,
        function: Callable[..., Any],
        *examples: Any,
        split: Collection[int],
        donate: tuple[int, ...] = (),
        while_compiling: Callable[[], None] | None = None,
        one_thread: bool = False,
    ) -> Callable[..., Any]:
        """All results and the arguments at the positions in `split` are split, so no device waits for another."""
        if self._mesh is None:
            return compiled(function, *examples, donate=donate, while_compiling=while_compiling, one_thread=one_thread)
        specs = tuple(_SPLIT if k in split else _WHOLE for k in range(len(examples)))
        mapped = jax.shard_map(function, mesh=self._mesh, in_specs=specs, out_specs=_SPLIT, check_vma=False)
        if self._mesh.is_multi_process:  # every host retunes and keeps the results, so each needs them whole
            mapped = jax.jit(mapped, out_shardings=NamedSharding(self._mesh, _WHOLE))

        def placed(arguments: Sequence[Any]) -> list[Any]:
            return [self.put(x, k in split) for k, x in enumerate(arguments)]

        executable = compiled(mapped, *placed(examples), donate=donate, while_compiling=while_compiling)
        return lambda *arguments: executable(*placed(arguments))
