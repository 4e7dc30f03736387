"""A sampler's compiled chunk with its data on the devices, kept for as long as the sampler lives."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgibbs.backend.compile import Precision, cast, compiled, devices, precision_scope
from jaxgibbs.engine import chunk
from jaxgibbs.engine.geometry import Geometry, for_devices
from jaxgibbs.engine.packing import Layout
from jaxgibbs.engine.sampler import Data, Sampler
from jaxgibbs.engine.saved import Packed
from jaxgibbs.engine.settings import Settings

_SPLIT, _WHOLE = PartitionSpec("lanes"), PartitionSpec()
_memos: dict[int, dict[Any, Any]] = {}


def memo(sampler: Sampler) -> dict[Any, Any]:
    """What earlier runs of this sampler have built. Keyed by identity, as a sampler need not be hashable."""
    if id(sampler) not in _memos:
        weakref.finalize(sampler, _memos.pop, id(sampler), None)
    return _memos.setdefault(id(sampler), {})


class Executable:
    """Build and call it inside the precision scope. It must not refer to the sampler, which would then never die."""

    def __init__(
        self, sampler: Sampler, layout: Layout, geometry: Geometry, while_compiling: Callable[[], None] | None
    ) -> None:
        self.geometry = geometry
        self.pace: dict[int, float] = {}  # seconds per sweep of a lane, by thinning; 0 stands for warm-up
        self._mesh = Mesh(np.array(geometry.devices), ("lanes",)) if len(geometry.devices) > 1 else None
        self._shared = self._place({name: cast(array) for name, array in sampler.shared.items()}, _WHOLE)
        self._first_block = self._place(_block_data(sampler, geometry, 0), _WHOLE)
        self._regions, self._length = chunk.regions(sampler.shapes, geometry.rows // len(geometry.devices))
        self._spent: deque[Any] = deque()
        function = _function(sampler, layout, geometry)
        if self._mesh is not None:
            function = _sharded(function, self._mesh)
        arguments = self._arguments(*_example(layout, geometry), self._first_block)
        self._executable = compiled(function, *arguments, self._blank(), donate=(5,), while_compiling=while_compiling)

    def data(self, sampler: Sampler, first: int) -> Data:
        """The batched data of the block that begins with this data set."""
        return self._place(_block_data(sampler, self.geometry, first), _WHOLE) if first else self._first_block

    def __call__(
        self,
        order: chunk.Order,
        table: np.ndarray,
        packed: Packed,
        batched: Data,
        take: Callable[[str, np.ndarray], None],
    ) -> tuple[Packed, np.ndarray]:
        """Returns the states and outcomes. `take` gets each result's flat draws, which it must copy and let go."""
        try:
            spent = self._spent.pop()
        except IndexError:
            spent = self._blank()
        arguments = self._arguments(np.array(order, np.uint32), table, packed, batched)
        packed, outcomes, draws = self._executable(*arguments, spent)
        outcomes = np.asarray(outcomes)
        if order.keeping:
            by_device = np.asarray(draws).reshape(len(self.geometry.devices), self._length)
            for name, region in self._regions.items():
                take(name, by_device[:, region].reshape(-1))
            del by_device  # a view would bar the next call from consuming the buffer
        if spent is not None:
            self._spent.append(draws)
        return {dtype: np.asarray(cells) for dtype, cells in packed.items()}, outcomes

    def _blank(self) -> Any:
        """On a CPU the buffers of draws go round, as the page faults of a fresh one cost as much as a short call."""
        if not self.geometry.threaded:
            return None
        return jax.device_put(cast(np.zeros(self._length)), self.geometry.devices[0], may_alias=False)

    def _arguments(self, order: np.ndarray, table: np.ndarray, packed: Packed, batched: Data) -> tuple[Any, ...]:
        if self._mesh is not None:
            order, (table, packed) = self._place(order, _WHOLE), self._place((table, packed), _SPLIT)
        return order, table, packed, self._shared, batched

    def _place(self, arrays: Any, spec: PartitionSpec) -> Any:
        if self._mesh is None:
            return jax.device_put(arrays, self.geometry.devices[0])
        sharding = NamedSharding(self._mesh, spec)
        return jax.tree.map(lambda a: jax.make_array_from_callback(a.shape, sharding, a.__getitem__), arrays)


def _function(sampler: Sampler, layout: Layout, geometry: Geometry) -> chunk.Chunk:
    """The chunk of one device."""
    if geometry.vmap:
        return chunk.vmapped(sampler, layout, geometry.rows // geometry.width)
    return chunk.looped(sampler, layout, geometry.rows // len(geometry.devices))


def _sharded(function: chunk.Chunk, mesh: Mesh) -> chunk.Chunk:
    """Each device runs its own loops, so none waits for another within a chunk."""
    specs = (_WHOLE, _SPLIT, _SPLIT, _WHOLE, _WHOLE, None)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=_SPLIT, check_vma=False)
    # Every host retunes and keeps the results, so each needs them whole.
    return jax.jit(mapped, out_shardings=NamedSharding(mesh, _WHOLE)) if mesh.is_multi_process else mapped


def _block_data(sampler: Sampler, geometry: Geometry, first: int) -> Data:
    rows = np.minimum(first + np.arange(geometry.slots), sampler.datasets - 1)
    return {name: cast(array[rows]) for name, array in sampler.batched.items()}


def _example(layout: Layout, geometry: Geometry) -> tuple[np.ndarray, np.ndarray, Packed]:
    order = np.zeros(len(chunk.Order._fields), np.uint32)
    return order, np.zeros((geometry.width, 4), np.int32), layout.zeros(geometry.width)


def lower_for(sampler: Sampler, platform: str, chains: int = 4, precision: Precision | None = None) -> Any:
    """The `jax.export.Exported` chunk that one "cuda" or "tpu" device would run. It needs no such device."""
    precision = precision or ("float32" if platform == "tpu" else "float64")
    settings = Settings(draws=1, warmup=0, chains=chains, thin=1, seed=0, precision=precision)
    with precision_scope(precision):
        layout = Layout(sampler)
        geometry, _ = for_devices(sampler, layout, settings, devices()[:1], vmap=True)
        shared = {name: cast(array) for name, array in sampler.shared.items()}
        export = jax.export.export(jax.jit(_function(sampler, layout, geometry)), platforms=[platform])
        return export(*_example(layout, geometry), shared, _block_data(sampler, geometry, 0), None)
