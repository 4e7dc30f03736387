"""The `jaxgibbs` command."""

from __future__ import annotations

from collections.abc import Sequence

from jaxgibbs.cli.commands import app
from jaxgibbs.cli.console import run

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command line and exits: 0 on success, 1 for a fault in the input, 2 for a misused option."""
    run(app, arguments, "jaxgibbs")
