"""When, during warm-up, updates pool what their chains have learned."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# In thousandths of the warm-up. Each stage keeps fixed what the later ones tune against.
ENDS = (20, 35, 60, 100, 170, 300, 500, 700, 800, 900, 1000)
FIRST, EARLY, SHAPE, METRIC = 100, 170, 300, 700
_SHORTEST = 8


def window_ends(warmup: int, parts: Iterable[int]) -> tuple[int, ...]:
    ends = [0]
    for end in (warmup * part // 1000 for part in parts):
        if end - ends[-1] >= _SHORTEST and (end == warmup or warmup - end >= _SHORTEST):
            ends.append(end)
    return tuple(ends[1:])


@dataclass(frozen=True)
class Clock:
    """The number of completed sweeps, and of those that are warm-up. Both may be traced."""

    number: Any
    warmup: Any

    @property
    def adapting(self) -> Any:
        return self.number < self.warmup

    def within(self, thousandths: int) -> Any:
        return self.number <= self.warmup // 1000 * thousandths + self.warmup % 1000 * thousandths // 1000
