"""Samples in HDF5 files, with a data set for each variable."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from jaxgibbs.io.atomic import atomic
from jaxgibbs.io.text import FilePath
from jaxgibbs.pyjags.chain_utilities import Samples, filled, masked


def save_samples_dictionary_to_file(
    filename: FilePath, samples: Mapping[str, np.ndarray], compression: bool = True
) -> None:
    """Masked cells are stored as NaN. An earlier file is replaced only by a complete one."""
    import h5py

    with atomic(filename) as temporary, h5py.File(temporary, "w") as file:
        for name, x in samples.items():
            file.create_dataset(name, data=filled(x), compression="gzip" if compression and np.ndim(x) else None)


def load_samples_dictionary_from_file(filename: FilePath) -> Samples:
    import h5py

    with h5py.File(filename, "r") as file:
        return {name: masked(stored[...]) for name, stored in file.items()}
