"""A fit imports no more than it needs, and leaves NumPy and the garbage collector as they were."""

import subprocess
import sys

FIRST_USE = """
import gc, sys
thresholds = gc.get_threshold()
import jaxgibbs as jg
assert not {"numpy", "jax"} & sys.modules.keys()
model = jg.examples.load("stacks_f")
model.plan()
unwanted = {"numpy.f2py", "numpy.testing", "scipy.stats", "pandas", "xarray", "arviz", "optax", "matplotlib", "tqdm"}
assert not unwanted & sys.modules.keys(), unwanted & sys.modules.keys()
assert "jax.extend" not in sys.modules  # only lowering needs it, which a cached program skips

sys.modules["jaxgibbs.results.fit"]._old_arviz = lambda: None  # a fit for ArviZ 0.x needs all that it imports
jg.summary(model.sample(draws=20, warmup=0, seed=1, check_convergence=False))
unwanted -= {"pandas", "xarray"}
unwanted |= {"scipy.special", "scipy.linalg", "scipy.sparse.csgraph", "scipy.optimize", "jax.scipy.linalg", "rich"}
unwanted |= {f"jaxgibbs.planner.rules.{name}" for name in ("filtering", "jumps", "mixture", "relaxation", "thinning")}
unwanted |= {f"jaxgibbs.{name}" for name in ("optimize", "predict", "plots", "studies", "clients", "cli")}
assert not unwanted & sys.modules.keys(), unwanted & sys.modules.keys()
assert gc.isenabled() and gc.get_freeze_count() == 0 and gc.get_threshold() == thresholds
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


def test_a_plain_fit_needs_no_slow_library():
    assert subprocess.check_output([sys.executable, "-c", FIRST_USE], text=True) == "finalised\n"
