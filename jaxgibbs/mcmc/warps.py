"""Coordinates in which the standard deviation of some effects has no long tail towards 0.

Data can hardly tell a small standard deviation s from a smaller one. So log s has a tail that is many times wider than
its peak, and trajectories that suit the peak cross it by a slow random walk. In s itself the tail is short, but ends at
a wall. The warped coordinate v, with s proportional to softplus(v), is linear in s at the peak and in log s near 0.
Far above the peak it is linear in log s again, so that it makes no tail heavy.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

_LEAST_WIDTH = 0.2  # a narrower bend would be a wall to trajectories
_MOST_WIDTH = 0.4  # above which the tail is not much wider than the peak, and a warp does more harm than good
_TOP = 2.0  # times the typical s, above which the coordinate is linear in log s
_FAR = -30.0  # below which softplus(v) is exp(v)


def _log_softplus(xp: ModuleType, v: Any) -> Any:
    return xp.where(v < _FAR, v, xp.log(xp.logaddexp(xp.maximum(v, _FAR), 0.0)))


def _inverse(xp: ModuleType, log: Any) -> Any:
    """Of `_log_softplus`."""
    value = xp.exp(xp.maximum(log, _FAR))
    return xp.where(log < _FAR, log, value + xp.log(-xp.expm1(-value)))


class Warp(NamedTuple):
    """For coordinates x, each with an s proportional to exp(power * x). A power of 0 leaves one as it is.

    At the centre, a warped coordinate has the value and the units of x. So what warm-up has learned still holds.
    """

    power: Any
    centre: Any
    width: Any  # the s at which the tail bends, over that at the centre

    @staticmethod
    def none(size: int) -> Warp:
        return Warp(np.zeros(size), np.zeros(size), np.ones(size))

    @staticmethod
    def fitted(xp: ModuleType, power: Any, mean: Any, deviation: Any) -> Warp:
        """To the mean and standard deviation of draws of x. The bend is about one standard deviation of s from 0."""
        width = xp.maximum(xp.abs(power) * deviation, _LEAST_WIDTH)
        usable = xp.isfinite(mean) & (width <= _MOST_WIDTH)
        return Warp(xp.where(usable, power, 0.0), xp.where(usable, mean, 0.0), xp.where(usable, width, 1.0))

    def _parts(self, xp: ModuleType) -> tuple[Any, Any, Any, Any]:
        """A power that is not 0, v at the centre, its slope in log s there, and its slope in log s at the top."""
        slopes = (-s / xp.expm1(-s) for s in (1 / self.width, _TOP / self.width))
        return xp.where(self.power == 0, 1.0, self.power), _inverse(xp, -xp.log(self.width)), *slopes

    def forward(self, xp: ModuleType, warped: Any) -> tuple[Any, Any]:
        """x, and the log of its slope in the warped coordinate."""
        power, middle, slope, top_slope = self._parts(xp)
        v, top = middle + slope * power * (warped - self.centre), _inverse(xp, xp.log(_TOP / self.width))
        below = xp.minimum(v, top)
        log = _log_softplus(xp, below)
        x = self.centre + (log + xp.log(self.width) + (v - below) / top_slope) / power
        log_slope = xp.log(slope) - xp.logaddexp(-below, 0.0) - log
        return xp.where(self.power == 0, warped, x), xp.where(self.power == 0, 0.0, log_slope)

    def backward(self, xp: ModuleType, x: Any) -> Any:
        """The warped coordinates."""
        power, middle, slope, top_slope = self._parts(xp)
        log = power * (x - self.centre)
        below = xp.minimum(log, float(np.log(_TOP)))
        v = _inverse(xp, below - xp.log(self.width)) + (log - below) * top_slope
        return xp.where(self.power == 0, x, self.centre + (v - middle) / (slope * power))
