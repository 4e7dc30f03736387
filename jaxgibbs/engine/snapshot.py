"""Where a run ended, in a form that a fit can carry and a later run can continue from."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgibbs.engine import format_1
from jaxgibbs.engine.saved import FORMAT, SavedChains
from jaxgibbs.engine.settings import CHAIN_SETTINGS, Settings
from jaxgibbs.errors import ModelError

_DAMAGED = "the stored state of the chains is damaged, so the run cannot be continued"


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The states of all the chains where a run ended, from which another can go on.

    `metadata` is plain JSON: the run's identity and settings, its `failures`, and how far it got.
    """

    parts: Sequence[SavedChains]
    metadata: dict[str, Any]

    @property
    def sweeps(self) -> int:
        """Those that every chain has done, warm-up included."""
        return self.metadata["sweeps"]

    @functools.cached_property
    def digest(self) -> str:
        """Tells these states from those of any other run."""
        digest = hashlib.sha256()
        for part in self.parts:
            for dtype in sorted(part.packed):
                digest.update(np.ascontiguousarray(part.packed[dtype]).data)
        return digest.hexdigest()

    def settings(self, draws: int, **others: Any) -> Settings:
        """The settings that continue the run for `draws` more draws."""
        return Settings(draws=draws, **{name: self.metadata[name] for name in (*CHAIN_SETTINGS, "burn_in")} | others)

    def untuned(self, sweeps: int = 0) -> Snapshot:
        """The same values, to be tuned afresh. At sweep 0 they are the start of a new run."""
        parts = [dataclasses.replace(part, updates=None) for part in self.parts]
        return Snapshot(parts, self.metadata | {"sweeps": sweeps})

    def to_arrays(self) -> dict[str, np.ndarray]:
        records = [part.to_record() for part in self.parts]
        arrays = {f"{name}_{k}": x for k, (_, own) in enumerate(records) for name, x in own.items()}
        text = json.dumps(self.metadata | {"version": FORMAT, "parts": [facts for facts, _ in records]})
        return arrays | {"metadata": np.frombuffer(text.encode(), np.uint8)}

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray]) -> Snapshot:
        try:
            metadata = json.loads(np.asarray(arrays["metadata"], np.uint8).tobytes())
            if (version := metadata["version"]) > FORMAT:
                problem = f"the stored state of the chains has format {version}, and this jaxgibbs reads up to {FORMAT}"
                raise ModelError(problem, remedy="Upgrade jaxgibbs.")
            if version == 1:
                return Snapshot(*format_1.snapshot(metadata, arrays))._checked()
            parts: list[dict[str, np.ndarray]] = [{} for _ in metadata["parts"]]
            for key in arrays.keys() - {"metadata"}:
                name, _, k = key.rpartition("_")
                parts[int(k)][name] = np.asarray(arrays[key])
            return Snapshot(list(map(SavedChains.from_record, metadata.pop("parts"), parts)), metadata)._checked()
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise error if isinstance(error, ModelError) else ModelError(_DAMAGED) from None

    def _checked(self) -> Snapshot:
        for part in self.parts:
            if {x.shape[:2] for x in part.packed.values()} != {(len(part.numbers), self.metadata["chains"])}:
                raise ModelError(_DAMAGED)
            part.named()
        return self
