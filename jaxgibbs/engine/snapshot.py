"""Where a run ended, in a form that a fit can carry and a later run can continue from."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgibbs import errors
from jaxgibbs.engine.settings import Settings
from jaxgibbs.errors import ModelError

VERSION = 1
_DAMAGED = "the stored state of the chains is damaged, so the run cannot be continued"
_CHAIN_SETTINGS = ("seed", "chains", "warmup", "thin", "precision", "batch")


@dataclass(frozen=True, eq=False)
class Snapshot:
    """`arrays` are the packed states, (data set, chain, cell) by dtype. `metadata` is plain JSON."""

    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]

    @property
    def sweeps(self) -> int:
        """Those that every chain has done, warm-up included."""
        return self.metadata["sweeps"]

    def settings(self, draws: int, **others: Any) -> Settings:
        """The settings that continue the run for `draws` more draws."""
        return Settings(draws=draws, **{name: self.metadata[name] for name in _CHAIN_SETTINGS} | others)

    def check(self, wanted: Mapping[str, Any], cells: Mapping[str, int]) -> None:
        """Refuses to continue as a run of another identity, whose states have so many cells of each dtype."""
        if how := difference(self.metadata, wanted):
            raise ModelError(f"this run cannot continue one that was made {how}")
        for dtype, size in cells.items():
            if np.shape(self.arrays.get(dtype, ())) != (wanted["datasets"], wanted["chains"], size):
                raise ModelError(_DAMAGED)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {**self.arrays, "metadata": np.frombuffer(json.dumps(self.metadata).encode(), np.uint8)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Snapshot:
        try:
            metadata = json.loads(np.asarray(arrays["metadata"], np.uint8).tobytes())
            version = metadata["version"]
        except (KeyError, TypeError, ValueError):
            raise ModelError(_DAMAGED) from None
        if version != VERSION:
            raise ModelError(f"the stored state of the chains has format {version}, and this jaxgibbs reads {VERSION}")
        return cls({name: np.asarray(arrays[name]) for name in arrays if name != "metadata"}, metadata)


def identity(fingerprint: str, datasets: int, layout: str, settings: Settings) -> dict[str, Any]:
    """All that must stay the same for a run to continue another."""
    chosen = {name: getattr(settings, name) for name in _CHAIN_SETTINGS}
    return {"version": VERSION, "fingerprint": fingerprint, "datasets": datasets, **chosen, "layout": layout}


def difference(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str | None:
    """How a stored identity departs from the wanted one, as the end of a sentence."""
    for name, value in wanted.items():
        if stored.get(name) == value:
            continue
        if name in ("fingerprint", "datasets"):
            return "with another model, other data, other initial values or other monitors"
        if name in ("version", "layout"):
            return "by another version of jaxgibbs"
        if name == "block":
            return "on other devices"
        if name == "resume":
            return "from another starting point"
        return f"with {name}={stored.get(name)!r}, not {value!r}"
    return None


def failures_to_json(failures: Mapping[int, ModelError]) -> list[list[Any]]:
    return [[int(dataset), type(error).__name__, str(error)] for dataset, error in failures.items()]


def failures_from_json(rows: list[list[Any]]) -> dict[int, ModelError]:
    kinds = {kind.__name__: kind for kind in (errors.DataError, errors.SamplingError)}
    return {dataset: kinds.get(kind, ModelError)(text) for dataset, kind, text in rows}
