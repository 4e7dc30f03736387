"""What the terminal prints. Clients follow it as it is written, so nothing waits in a buffer."""

from __future__ import annotations

import contextlib
import sys

FINISHED = "Deleting model"  # runjags waits for these words, after a failure too
_STARS = 50


def say(text: str, end: str = "\n") -> None:
    with contextlib.suppress(OSError):  # a closed pipe or a full log must not end a run
        print(text, end=end, flush=True)


def complain(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


class Stars:
    """A progress bar that only appends, as a log file needs. It has a line for warm-up and one for sampling."""

    def __init__(self) -> None:
        self._stage: str | None = None
        self._drawn = 0

    def __call__(self, stage: str, share: float) -> None:
        if stage != self._stage:
            self.close()
            self._stage, self._drawn = stage, 0
            say(f"{stage:<9}", end="")
        more = max(0, round(_STARS * share) - self._drawn)
        say("*" * more, end="")
        self._drawn += more

    def close(self) -> None:
        if self._stage:
            say(f" {100 * self._drawn // _STARS}%")
        self._stage = None
