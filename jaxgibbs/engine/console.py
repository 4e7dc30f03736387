"""The user's view of a run: the progress bar and Ctrl-C."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from jaxgibbs.backend import waiting

Listener = Callable[[str, int, int], None]  # takes the stage of a run, the sweeps done and their total
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Runs in this scope report their progress to a caller that draws a bar of its own."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class Bar(contextlib.AbstractContextManager):
    """Counts sweeps on stderr. Silent unless that is a terminal or a notebook."""

    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted and _is_watched()
        self._bar: Any = None
        self._listening = waiting.listening(self._say_compiling)

    def __enter__(self) -> Bar:
        self._listening.__enter__()
        return self

    def _say_compiling(self) -> None:
        if self._wanted:
            (print if self._bar is None else self._bar.write)("Compiling the sampler...", file=sys.stderr)

    def show(self, label: str, done: int, total: int) -> None:
        if listener := _listener.get():
            listener(label, done, total)
        if not self._wanted:
            return
        if self._bar is None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # a notebook without widgets gets the text bar, and no complaint
                from tqdm.auto import tqdm
            self._bar = tqdm(desc=label, initial=done, total=total, unit=" sweeps", unit_scale=True, file=sys.stderr)
        self._bar.total = total
        self._bar.set_description(label, refresh=False)
        self._bar.update(done - self._bar.n)

    def __exit__(self, *exception: object) -> None:
        self._listening.__exit__(None, None, None)
        if self._bar is not None:
            self._bar.close()


def _is_watched() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())


class Interrupt(contextlib.AbstractContextManager):
    """Holds the first Ctrl-C back until the chains stand at one sweep again. A second one raises as usual."""

    def __init__(self) -> None:
        self.requested = False
        on_main = threading.current_thread() is threading.main_thread()
        self._ours = on_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def __enter__(self) -> Interrupt:
        if self._ours:
            signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _handle(self, *signal_and_frame: object) -> None:
        if self.requested:
            raise KeyboardInterrupt
        self.requested = True
