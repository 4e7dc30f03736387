"""JAGS's `.RNG` items among initial values, and the seed that stands for them."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxgibbs.errors import DataError

NAME, SEED, STATE = ".RNG.name", ".RNG.seed", ".RNG.state"
ITEMS = (NAME, SEED, STATE)

Values = Mapping[str, ArrayLike]


def seed_of(inits: Sequence[Values], fallback: int | None = None) -> int:
    """One seed for all chains. The `fallback`, or else a fresh one, enters only if some chain has no seed or state.

    The values enter too: processes that run one chain each from one seed would otherwise share their random numbers.
    """
    digest = hashlib.sha256()
    for chain, own in enumerate(inits):
        for name in sorted(own):
            digest.update(f"{chain} {name} ".encode())
            digest.update(str(own[name]).encode() if name == NAME else _bytes(name, own[name]))
    if not (inits and all(SEED in own or STATE in own for own in inits)):
        digest.update(f"seed {secrets.randbits(64) if fallback is None else fallback}".encode())
    return int.from_bytes(digest.digest()[:6], "little")  # R and MATLAB can hold it as a double


def _bytes(name: str, value: ArrayLike) -> bytes:
    try:
        x = np.asarray(value, float)
    except (TypeError, ValueError):
        raise DataError(f"the initial value of {name} is not numeric", None, "Give numbers, or NA.") from None
    return np.where(np.isnan(x), np.nan, x).tobytes()


def generator_state(seed: int, sweeps: int, chain: int) -> dict[str, ArrayLike]:
    """Items that JAGS accepts. As initial values they give a continued run new random numbers, here or in JAGS."""
    words = np.random.SeedSequence([seed, sweeps, chain]).generate_state(3)
    return {NAME: "base::Wichmann-Hill", STATE: 1.0 + words % 30_000}
