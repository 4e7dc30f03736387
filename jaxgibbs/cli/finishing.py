"""The steps that follow a run. None that fails may cost the others their turn, since the draws are only in memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from jaxgibbs.cli.console import note
from jaxgibbs.errors import ModelError

INTERRUPTED = 130  # as shells report Ctrl-C


class Steps:
    """Gathers the faults of each step, to report them below the table."""

    def __init__(self, interrupted: bool = False) -> None:
        self.faults: list[str] = []
        self._interrupted = interrupted
        self._closed_pipe: BrokenPipeError | None = None

    @contextmanager
    def step(self, what: str) -> Iterator[None]:
        """`what` completes "cannot ...". Ctrl-C gives up this step alone."""
        try:
            yield
        except KeyboardInterrupt:
            self._interrupted = True
            note(f"Interrupted: did not {what}")
        except BrokenPipeError as fault:
            self._closed_pipe = fault
        except ModelError as fault:
            self.faults.append(str(fault) if fault.problem.startswith("cannot ") else f"cannot {what}: {fault}")
        except MemoryError:
            self.faults.append(f"cannot {what}: out of memory")
        except Exception as fault:  # a library's own fault must not end the command either
            self.faults.append(f"cannot {what}: {type(fault).__name__}: {fault}")

    def finish(self) -> None:
        """Reports the faults, and exits unless every step succeeded."""
        for fault in self.faults:
            note(f"Error: {fault}")
        if self._closed_pipe:
            raise self._closed_pipe  # on which typer exits quietly, as `| head` expects
        if self.faults or self._interrupted:
            raise typer.Exit(1 if self.faults else INTERRUPTED)
