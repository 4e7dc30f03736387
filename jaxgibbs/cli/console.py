"""Results go to stdout. Faults and warnings go to stderr as plain lines."""

from __future__ import annotations

import contextlib
import io
import sys
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

import typer

from jaxgibbs.errors import ModelError

if TYPE_CHECKING:
    import pandas as pd


def application(description: str | None = None) -> typer.Typer:
    """Without rich, which would take `beta[i]` in a help text for markup."""
    return typer.Typer(
        help=description,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


def run(app: typer.Typer, arguments: Sequence[str] | None = None, name: str | None = None) -> None:
    """Runs an application, with a message and an exit status in place of a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may be outside the console's encoding
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(args=arguments, prog_name=name)
        except (ModelError, OSError) as fault:
            fail(str(fault))
        except MemoryError:
            fail("out of memory\nMonitor fewer variables, or keep fewer draws.")


def fail(message: str) -> NoReturn:
    note(f"Error: {message}")
    raise SystemExit(1)


def note(message: str) -> None:
    with contextlib.suppress(OSError):  # a closed pipe or a full log must not end a run
        print(message, file=sys.stderr)


def show(table: pd.DataFrame, csv: bool = False) -> None:
    from jaxgibbs.results.tables import as_text  # which loads NumPy

    if csv:
        print(table.to_csv(na_rep="NA", lineterminator="\n"), end="", flush=True)
    else:
        print(as_text(table), flush=True)


def _show_warning(message: Warning | str, *place: object, **more: object) -> None:
    note(f"Warning: {message}")
