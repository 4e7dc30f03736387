"""Fits on disk: NetCDF files that ArviZ opens too."""

from __future__ import annotations

import io
import os
from pathlib import Path

import numpy as np

from jaxgibbs.errors import ModelError
from jaxgibbs.io.atomic import atomic
from jaxgibbs.io.text import FilePath, unreadable
from jaxgibbs.results.fit import Fit, as_tree, from_tree

FORMAT_VERSION = 2
_VERSION_KEY = "jaxgibbs_format"


def save(fit: Fit, path: FilePath) -> None:
    """Write a fit with all its groups and attributes. The file appears complete or not at all."""
    tree = as_tree(fit).copy()
    tree.attrs = {**tree.attrs, _VERSION_KEY: FORMAT_VERSION}
    with atomic(path) as temporary:
        try:
            # HDF5 crashes the process after a write that fails, so it writes to memory and Python writes the file.
            np.empty(tree.nbytes, np.uint8)  # raises here if that memory is not to be had
            image = io.BytesIO()
            tree.to_netcdf(image, engine="h5netcdf")
            temporary.write_bytes(image.getvalue())  # no copy; a memoryview held by a traceback can crash CPython
        except MemoryError:
            remedy = "Saving needs as much free memory as the fit takes. Save some variables or draws at a time."
            raise ModelError(f"cannot write {path}: out of memory", remedy=remedy) from None
        except (TypeError, ValueError) as fault:
            remedy = "NetCDF holds arrays of numbers or text, and attributes that are numbers or text."
            raise ModelError(f"cannot write {path}: {fault}", remedy=remedy) from None


def load(path: FilePath) -> Fit:
    """Read a fit into memory, and close its file."""
    import xarray as xr

    try:
        file = Path(os.path.expanduser(path))
        file.open("rb").close()
    except (OSError, ValueError) as fault:
        raise unreadable(path, fault) from None
    remedy = "A fit is a NetCDF file written by save() or by ArviZ."
    try:
        with xr.open_datatree(file, engine="h5netcdf") as tree:
            version = tree.attrs.pop(_VERSION_KEY, FORMAT_VERSION)  # ArviZ's own files have none
            if version > FORMAT_VERSION:
                problem = f"{path} has format version {version}, and this jaxgibbs reads up to {FORMAT_VERSION}"
                raise ModelError(problem, remedy="Upgrade jaxgibbs.")
            tree.load()
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as fault:
        raise ModelError(f"{path} is damaged or is not a fit: {fault}", remedy=remedy) from None
    if not tree.children:
        raise ModelError(f"{path} holds no groups of draws", remedy=remedy)
    for node in tree.subtree:
        # Numbers come back as NumPy scalars, which json and random seeds do not take.
        node.attrs = {key: v.item() if getattr(v, "shape", None) == () else v for key, v in node.attrs.items()}
    return from_tree(tree)
