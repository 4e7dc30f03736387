"""Imports that take less time. A small model's whole fit is quicker than loading the libraries that it needs."""

from __future__ import annotations

import gc
import importlib
import sys
import types

from jaxgibbs.backend.waiting import without_collections

# SciPy copies every name of NumPy when it is imported, which would load a Fortran parser, unittest and pytest.
_UNUSED = ("f2py", "testing")
_FROZEN_AT_START = 1000  # Python itself freezes some hundred objects. More are the work of a user, which must stay


class _Deferred(types.ModuleType):
    """Stands for a module until one of its names is wanted."""

    def __getattr__(self, name: str) -> object:
        return getattr(importlib.import_module(self.__name__), name)


def quick_import(name: str) -> types.ModuleType:
    """`importlib.import_module`, for a module that brings in large libraries. NumPy is as it was afterwards."""
    if name in sys.modules:
        return importlib.import_module(name)  # which waits if another thread is still loading it
    with without_collections():
        numpy = vars(importlib.import_module("numpy"))
        deferred = {own: _Deferred(f"numpy.{own}") for own in _UNUSED if own not in numpy}
        numpy.update(deferred)
        try:
            module = importlib.import_module(name)
        finally:
            for own, stand_in in deferred.items():
                if numpy.get(own) is stand_in:
                    del numpy[own]
        if gc.get_freeze_count() <= _FROZEN_AT_START:
            # This moves the new objects to the oldest generation at once, and not by two searches through them.
            gc.freeze()
            gc.unfreeze()
    return module
