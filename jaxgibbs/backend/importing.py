"""Imports that take less time. A small model's whole fit is quicker than loading the libraries that it needs."""

from __future__ import annotations

import contextlib
import gc
import importlib
import sys
import types
from collections.abc import Iterator

# SciPy copies every name of NumPy when it is imported, which would load a Fortran parser, unittest and pytest.
_UNUSED = ("f2py", "testing")
_FROZEN_AT_START = 1000  # Python itself freezes some hundred objects. More are the work of a user, which must stay
_NEVER = 2**30  # as a threshold of the garbage collector


class _Deferred(types.ModuleType):
    """Stands for a module until one of its names is wanted."""

    def __getattr__(self, name: str) -> object:
        return getattr(importlib.import_module(self.__name__), name)


@contextlib.contextmanager
def _young_collections_only() -> Iterator[None]:
    """What an import makes lasts, so searching old objects for garbage is in vain.

    A search of the newest is quick, and drops the tuples of constants from all later ones, of which exit has several.
    """
    young, *older = gc.get_threshold()
    if is_first := older[0] != _NEVER:  # or else an enclosing scope, or another thread's, puts them back
        gc.set_threshold(young, _NEVER, _NEVER)
    try:
        yield
    finally:
        if is_first:
            gc.set_threshold(gc.get_threshold()[0], *older)


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    """A scope for importing large libraries. NumPy and the garbage collector are as they were afterwards."""
    before = len(sys.modules)
    with _young_collections_only():
        numpy = vars(importlib.import_module("numpy"))
        deferred = {name: _Deferred(f"numpy.{name}") for name in _UNUSED if name not in numpy}
        numpy.update(deferred)
        try:
            yield
        finally:
            for name, stand_in in deferred.items():
                if numpy.get(name) is stand_in:
                    numpy.pop(name, None)
        if len(sys.modules) > before and gc.get_freeze_count() <= _FROZEN_AT_START:
            # This moves the new objects to the oldest generation at once, and not by two searches through them.
            gc.freeze()
            gc.unfreeze()
