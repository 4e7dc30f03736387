"""A fit imports no more than it needs, and leaves NumPy and the garbage collector as they were."""

import subprocess
import sys

FIRST_USE = """
import gc, sys
import jaxgibbs as jg
assert not {"numpy", "jax"} & sys.modules.keys()
jg.Model
unwanted = {"numpy.f2py", "numpy.testing", "scipy.stats", "pandas", "xarray", "arviz", "optax", "matplotlib", "tqdm"}
assert not unwanted & sys.modules.keys(), unwanted & sys.modules.keys()
assert gc.isenabled() and gc.get_freeze_count() == 0
import numpy as np
assert np.testing is sys.modules["numpy.testing"]

class Cycle:
    def __del__(self):
        with open(1, "w", closefd=False) as file:  # `open` is gone by the last search for garbage at exit
            file.write("finalised\\n")

garbage = Cycle()
garbage.cycle = garbage
del garbage
"""


def test_a_model_needs_no_slow_library():
    assert subprocess.check_output([sys.executable, "-c", FIRST_USE], text=True) == "finalised\n"
