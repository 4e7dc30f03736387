"""What a run is asked to do."""

from __future__ import annotations

import math
import numbers
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxgibbs.backend.compile import Precision
from jaxgibbs.errors import ModelError

MOST_SWEEPS = 2**31 - 2  # sweeps are counted in int32
CHAIN_SETTINGS = ("seed", "chains", "warmup", "thin", "precision", "batch")  # those that a longer run keeps
_DEFAULT_CAP = 100  # times `draws`


@dataclass(frozen=True)
class Settings:
    """The lengths and options of a run.

    `draws` are kept per chain, one in `thin` sweeps. With `until_ess` they are the least that are kept. The first
    `warmup` sweeps adapt. Draws are counted from there, or from `burn_in` sweeps if that is later.
    """

    draws: int
    warmup: int
    chains: int
    thin: int
    seed: int
    progress: bool = True
    precision: Precision | None = None
    checkpoint: Path | None = None
    until_ess: float | None = None
    max_draws: int | None = None
    summary_only: bool = False
    batch: bool = False
    burn_in: int = 0
    pilot: bool = False  # the draws are the last sweeps of warm-up, and may be invalid
    stream: int = 0  # sets the random numbers of a further warm-up apart from those of the first

    def __post_init__(self) -> None:
        for name, least in (("draws", 0), ("warmup", 0), ("chains", 1), ("thin", 1), ("seed", 0)):
            self._set(name, whole_number(name, getattr(self, name), least))
        for name in ("progress", "summary_only", "batch"):
            self._set(name, bool(getattr(self, name)))
        if self.precision not in (None, "float64", "float32"):
            raise ModelError(f"precision must be 'float64' or 'float32', not {self.precision!r}")
        if self.checkpoint is not None:
            if not isinstance(self.checkpoint, str | os.PathLike):
                raise ModelError(f"checkpoint must be the path of a file, not {self.checkpoint!r}")
            self._set("checkpoint", Path(self.checkpoint).expanduser())
        self._check_target()
        check_sweeps(self.unkept + (self.max_draws or self.draws) * self.thin)

    @property
    def unkept(self) -> int:
        """The sweeps before the first one that can be kept."""
        return self.warmup - self.draws * self.thin if self.pilot else max(self.warmup, self.burn_in)

    @property
    def itemsize(self) -> int:
        return 4 if self.precision == "float32" else 8

    @property
    def cap(self) -> int:
        """The most draws per chain that the run may keep."""
        if self.until_ess is None:
            return self.draws
        return self.max_draws or min(_DEFAULT_CAP * self.draws, (MOST_SWEEPS - self.unkept) // self.thin)

    def _check_target(self) -> None:
        target: Any = self.until_ess
        if target is None:
            if self.max_draws is not None:
                raise ModelError("max_draws is the cap of until_ess, which is not set", remedy="Set draws instead.")
            return
        if isinstance(target, bool) or not isinstance(target, numbers.Real) or not 0 < float(target) < math.inf:
            raise ModelError(f"until_ess must be a positive number, not {target!r}")
        self._set("until_ess", float(target))
        if self.summary_only:
            raise ModelError("until_ess needs the draws, which summary_only drops", remedy="Use one of the two.")
        if self.max_draws is not None:
            self._set("max_draws", whole_number("max_draws", self.max_draws, self.draws))

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


def check_sweeps(sweeps: int) -> None:
    if sweeps > MOST_SWEEPS:
        raise ModelError(
            f"warmup + draws * thin is {sweeps:,} sweeps per chain, and the most is {MOST_SWEEPS:,}",
            remedy="Ask for fewer draws or less thinning, and use more chains.",
        )


def whole_number(name: str, value: Any, least: int) -> int:
    """Takes 1e4 too, as R users write it."""
    whole = isinstance(value, int | np.integer) or (
        isinstance(value, float | np.floating) and float(value).is_integer()
    )
    if isinstance(value, bool) or not whole or value < least:
        raise ModelError(f"{name} must be a whole number of at least {least:,}, not {value!r}")
    return int(value)
