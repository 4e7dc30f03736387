"""How lanes are grouped. Sizes follow from the model, the settings and the devices, never from a clock or a thread."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Any

from jaxgibbs.engine.packing import Layout
from jaxgibbs.engine.sampler import Sampler
from jaxgibbs.engine.settings import Settings
from jaxgibbs.errors import ModelError

# On a CPU, a call's states and draws stay in cache, yet the 0.1 ms that a call costs is small beside its sweeps.
_CALL_STATE_BYTES = 2**16
_BATCH_STATE_BYTES = 2**19  # a batch has lanes to fill a wider call, and short windows of warm-up
_CALL_DRAW_BYTES = 2**21
_MOST_LANES = 64
_MOST_SLOTS = 256
_BLOCK_BYTES = 2**26
_BLOCK_WORK = 2 * 10**7  # so that one sweep of a block is over before Ctrl-C feels slow

_DEVICE_BYTES = 2**30  # where a device does not say
_DEVICE_DRAW_BYTES = 2**26
_DEVICE_BLOCK_BYTES = 2**29
_DEVICE_LANES = 2**16  # enough to fill any device
_DEVICE_PITCH = 256


@dataclass(frozen=True)
class Geometry:
    """The static sizes of a compiled chunk."""

    devices: tuple[Any, ...]
    vmap: bool
    width: int  # lanes per call, over all devices
    rows: int  # draws per call, over all lanes
    slots: int  # data sets whose data are on the device at once

    @property
    def threaded(self) -> bool:
        """Whether calls run side by side on threads and share out their rows freely."""
        return not self.vmap and len(self.devices) == 1


def draw_bytes(sampler: Sampler, settings: Settings) -> int:
    """Of one kept draw of one chain."""
    return sum(math.prod(shape) for shape in sampler.shapes.values()) * settings.itemsize


def choose(sampler: Sampler, layout: Layout, settings: Settings, devices: list[Any]) -> tuple[Geometry, int]:
    """The geometry, and the number of data sets in a block: those that are started and sampled together."""
    style = os.environ.get("JAXGIBBS_LANES") or ("loop" if devices[0].platform == "cpu" else "vmap")
    if style not in ("loop", "vmap"):
        raise ModelError(f"JAXGIBBS_LANES must be 'loop' or 'vmap', not {style!r}")
    if style == "loop" and len(devices) == 1:
        return _for_threads(sampler, layout, settings, devices[0])
    return for_devices(sampler, layout, settings, devices, style == "vmap")


def _for_threads(sampler: Sampler, layout: Layout, settings: Settings, device: Any) -> tuple[Geometry, int]:
    rows = _fitting(_CALL_DRAW_BYTES, draw_bytes(sampler, settings), 2**14)
    width = _fitting(
        _CALL_STATE_BYTES if sampler.datasets == 1 else _BATCH_STATE_BYTES, layout.bytes, min(rows, _MOST_LANES)
    )
    slots = 1 if sampler.datasets == 1 else _fitting(_BLOCK_BYTES, _data_bytes(sampler), _MOST_SLOTS)
    lanes = max(_MOST_LANES, _BLOCK_WORK // max(sampler.work, 1))
    block = min(
        _fitting(lanes, settings.chains, slots), _fitting(_BLOCK_BYTES, _held(sampler, layout, settings), slots)
    )
    return Geometry((device,), False, width, rows, slots), min(block, sampler.datasets)


def for_devices(
    sampler: Sampler, layout: Layout, settings: Settings, devices: list[Any], vmap: bool
) -> tuple[Geometry, int]:
    row = draw_bytes(sampler, settings)
    lane = 4 * layout.bytes + 2 * _data_bytes(sampler) + 2 * row + 16 * sampler.work
    room = len(devices) * _fitting(_device_memory(devices) // 2, lane, _DEVICE_LANES if vmap else _MOST_SLOTS)
    most = _fitting(_DEVICE_BLOCK_BYTES, _held(sampler, layout, settings), max(1, room // settings.chains))
    block = _even_share(sampler.datasets, most)
    each = -(-_even_share(block * settings.chains, room) // len(devices))
    pitch = _fitting(_DEVICE_DRAW_BYTES, each * row, _DEVICE_PITCH)
    return Geometry(tuple(devices), vmap, each * len(devices), each * len(devices) * pitch, block), block


def _held(sampler: Sampler, layout: Layout, settings: Settings) -> int:
    """The bytes that each data set of the current block adds to the results."""
    draws = settings.draws * draw_bytes(sampler, settings) if settings.summary_only else 0
    return settings.chains * (3 * layout.bytes + draws)


def _data_bytes(sampler: Sampler) -> int:
    return sum(array.nbytes for array in sampler.batched.values()) // sampler.datasets


def _device_memory(devices: list[Any]) -> int:
    local = next(device for device in devices if device.process_index == device.client.process_index())
    return (local.memory_stats() or {}).get("bytes_limit", _DEVICE_BYTES)


def _fitting(room: int, size: int, most: int) -> int:
    return max(1, min(room // max(size, 1), most))


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal groups, so that the last is not mostly padding."""
    return -(-total // -(-total // most))
