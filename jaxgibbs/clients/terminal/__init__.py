"""`jaxgibbs-jags`, a program that obeys JAGS's command files."""

from __future__ import annotations

import argparse
import io
import sys
import traceback
import warnings
from collections.abc import Sequence

from jaxgibbs.clients.modules import JAGS_VERSION
from jaxgibbs.clients.terminal.output import FINISHED, complain, say
from jaxgibbs.errors import ConvergenceWarning, ModelWarning


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit status: 0, or 1 after an error, or 130 after Ctrl-C."""
    parser = argparse.ArgumentParser("jaxgibbs-jags", description="Runs JAGS commands on jaxgibbs.")
    parser.add_argument("file", nargs="?", help="a command file; without one, commands come from standard input")
    path = parser.parse_args(arguments).file
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):  # a file's name may be outside the console's encoding
            stream.reconfigure(errors="surrogateescape" if stream is sys.stdin else "backslashreplace")
    say(f"Welcome to jaxgibbs, {'.'.join(map(str, JAGS_VERSION))} command set")  # runjags reads the fourth word
    with warnings.catch_warnings(action="ignore"):  # other libraries' warnings may hold words that clients fail on
        for category in (ModelWarning, ConvergenceWarning):
            warnings.simplefilter("always", category)
        warnings.showwarning = lambda message, *place, **more: complain(f"Warning: {message}")
        try:
            from jaxgibbs.clients.terminal.interpreter import Interpreter

            status = Interpreter().obey(path)
        except KeyboardInterrupt:
            complain("\nInterrupted")
            status = 130
        except Exception:
            complain(f"Error: jaxgibbs failed:\n{traceback.format_exc()}")
            status = 1
    if status:
        say(FINISHED)
    return status
