"""The wait before a first answer: shortening it, and saying what it is for."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator

from jaxgibbs.backend.memo import Memo

PATIENCE = 1.5  # seconds


class _Listener(threading.local, Memo):
    tell: Callable[[], None] | None = None


_listener = _Listener()


@contextlib.contextmanager
def listening(tell: Callable[[], None]) -> Iterator[None]:
    """`tell` is called, on another thread, whenever a compilation on this one has taken a while."""
    before, _listener.tell = _listener.tell, tell
    try:
        yield
    finally:
        _listener.tell = before


@contextlib.contextmanager
def for_compiler() -> Iterator[None]:
    """Tells the listener of this thread if the scope lasts long."""
    timer = threading.Timer(PATIENCE, _listener.tell or (lambda: None))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Tracing makes many lasting objects, and each search for garbage would go through all of JAX's."""
    if was_on := gc.isenabled():  # or else another thread may turn it on meanwhile, and it would stay off for good
        gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
