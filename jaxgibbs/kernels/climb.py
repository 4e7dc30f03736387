"""The first sweeps of warm-up: an ascent that needs no scale, after Rprop (Riedmiller and Braun 1993).

Far from equilibrium a trajectory gathers speed that throws it just as far beyond. Here each coordinate follows the
sign of its slope, with a stride that grows until that sign turns.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp

STEPS, SWEEPS = 30, 8
_GROWTH, _SHRINKAGE = 1.5, 0.5


class Strides(NamedTuple):
    size: Any
    width: Any  # the standard deviation that the last turn of the slope suggests; 0 before the first


def adjusted(strides: Strides, before: Any, after: Any, rise: Any) -> Strides:
    """After a step from a point with gradient `before`. A step that did not rise is taken back by the caller."""
    turned, sound = before * after < 0, jnp.isfinite(rise)
    blameless = jnp.where(rise >= 0, _GROWTH, jnp.where(jnp.any(turned), 1.0, _SHRINKAGE))
    factor = jnp.where(sound, jnp.where(turned, _SHRINKAGE, jnp.where(before == 0, 1.0, blameless)), _SHRINKAGE**2)
    width = jnp.where(turned & (rise > -10), jnp.sqrt(strides.size / jnp.abs(before - after)), strides.width)
    return Strides(strides.size * factor.astype(width.dtype), width)
