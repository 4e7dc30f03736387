"""Imports that take less time. A small model's whole fit is quicker than loading the libraries that it needs."""

from __future__ import annotations

import contextlib
import gc
import importlib
import sys
import types
from collections.abc import Iterator

from jaxgibbs.backend.waiting import without_collections

# SciPy copies every name of NumPy when it is imported, which would load a Fortran parser, unittest and pytest.
_UNUSED = ("f2py", "testing")
_FROZEN_AT_START = 1000  # Python itself freezes some hundred objects. More are the work of a user, which must stay


class _Deferred(types.ModuleType):
    """Stands for a module until one of its names is wanted."""

    def __getattr__(self, name: str) -> object:
        return getattr(importlib.import_module(self.__name__), name)


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    """A scope for importing large libraries. NumPy is as it was afterwards."""
    before = len(sys.modules)
    with without_collections():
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
