"""Sorts the ends of one data set's searches into distinct optima, and chooses the one to report."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

_LEVEL = 1e-3  # log densities that differ by less count as equal
_ROUNDING = 1e-6
_PATIENCE = 16  # searches that find only spikes
_UNFINISHED = ("stalled", "fence")


@dataclass(frozen=True, eq=False)
class Conditional:
    """The effects given the parameters, in their coordinates. `error` is the change on doubling the `points`."""

    modes: np.ndarray
    deviations: np.ndarray
    points: int
    error: float


@dataclass(frozen=True, eq=False)
class End:
    """Where one search ended, with the termination on it as in `Terminations`.

    With `effects`, some coordinates may have been `held`, and `edges` says in which direction each is at an edge.
    """

    q: np.ndarray
    log_density: float
    cause: str
    heading: np.ndarray
    axes: np.ndarray | None
    effects: Conditional | None = None
    edges: np.ndarray = field(default_factory=lambda: np.zeros(1))
    held: np.ndarray = field(default_factory=lambda: np.zeros(1, bool))

    def is_apart_from(self, other: End) -> bool:
        """Whether both are peaks, and not the same one. Points on one flat ridge are not apart."""
        if self.axes is None or not self.cause == other.cause == "optimum":
            return False
        far = np.abs(self.q - other.q) > 0.1 * np.linalg.norm(self.axes, axis=0)
        return bool((far & ~self.held & ~other.held).any())

    def mirrors(self, other: End) -> bool:
        """Whether it has the same coordinates but for their order and signs."""
        return np.allclose(np.sort(np.abs(self.q)), np.sort(np.abs(other.q)), rtol=1e-4, atol=1e-6)


@dataclass
class Optima:
    """The ends so far, in the order of their starts. `has_labels` says that the model sums over hidden states."""

    has_labels: bool
    ends: list[End] = field(default_factory=list)

    @property
    def spikes(self) -> list[End]:
        """Where the density has no bound, so that its height means nothing."""
        return [end for end in self.ends if end.cause == "spike"]

    def levels(self) -> list[list[End]]:
        """The other ends, grouped by height from the top. Beside a spike, one that stalled is on its way there."""
        skipped = ("invalid", "spike", "stalled") if self.spikes else ("invalid",)
        found: list[list[End]] = []
        for end in sorted((end for end in self.ends if end.cause not in skipped), key=lambda end: -end.log_density):
            if not found or found[-1][0].log_density - end.log_density > _LEVEL:
                found.append([])
            found[-1].append(end)
        return found

    def is_complete(self) -> bool:
        """After n searches that found w optima, w (w + 1) / (n - w - 2) more are to be expected (Boender and Rinnooy
        Kan 1987). That must be under a half."""
        levels = self.levels()
        w, n = len(levels), sum(map(len, levels))
        return 2 * w * (w + 1) < n - w - 2 if levels else len(self.ends) >= _PATIENCE

    def _first(self, level: list[End]) -> End:
        """Ties go to a finished search and then to the earliest start, so that rounding does not decide."""
        tied = [end for end in level if end.log_density > level[0].log_density - _ROUNDING]
        return min(tied, key=lambda end: (end.cause in _UNFINISHED, self.ends.index(end)))

    def distinct(self) -> tuple[list[End], bool]:
        """The one to report and then the others; and whether it has mirror images, which are not listed."""
        if not (levels := self.levels()):
            return (self.spikes or self.ends)[:1], False
        found, mirrored = [self._first(levels[0])], False
        for end in levels[0]:
            if all(own.is_apart_from(end) for own in found):
                if self.has_labels or any(map(end.mirrors, found)):
                    mirrored = True
                else:
                    found.append(end)
        lower = [self._first(level) for level in levels[1:]]
        return found + [end for end in lower if end.cause not in _UNFINISHED], mirrored
