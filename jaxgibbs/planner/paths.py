"""Names that `estimate` still imports from here. They live in `analysis`."""

from jaxgibbs.analysis.latents import cell_numbers
from jaxgibbs.analysis.paths import Paths, cells_read, find_paths

__all__ = ["Paths", "cell_numbers", "cells_read", "find_paths"]
