"""Checks that ten times the rows costs at most 12 times the time and memory to build, and no more JAX operations.

    python scripts/benchmark_scale.py [--rows 100000] [--repeats 3]

Each size is built and planned in a fresh process. Time is the least CPU time of the repeats. Memory is the peak that
tracemalloc sees, which includes NumPy's arrays. The exit status is 1 on a miss.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import sys
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxgibbs as jg

GROWTH, ALLOWED = 10, 12
Case = tuple[str, dict[str, Any]]


def mixed_model(rows: int, rng: np.random.Generator) -> Case:
    code = """model {
      for (i in 1:N) { y[i] ~ dnorm(a + b * x[i] + u[g[i]], tau) }
      for (j in 1:J) { u[j] ~ dnorm(0, 1 / s^2) }
      a ~ dnorm(0, 1e-4)  b ~ dnorm(0, 1e-4)  tau ~ dgamma(0.01, 0.01)  s ~ dunif(0, 10)
    }"""
    groups, (x, y) = rows // 100, rng.normal(size=(2, rows))
    return code, {"N": rows, "J": groups, "x": x, "y": y, "g": rng.integers(1, groups + 1, rows)}


def markov_chain(rows: int, rng: np.random.Generator) -> Case:
    code = """model {
      z[1] ~ dcat(one)
      for (t in 2:N) { z[t] ~ dcat(P[z[t - 1],]) }
      for (t in 1:N) { y[t] ~ dnorm(m[z[t]], 1) }
      for (k in 1:2) { P[k, 1:2] ~ ddirch(one)  m[k] ~ dnorm(k, 1) }
    }"""
    return code, {"N": rows, "one": np.ones(2), "y": rng.normal(size=rows)}


def mixture(rows: int, rng: np.random.Generator) -> Case:
    code = """model {
      for (i in 1:N) { z[i] ~ dcat(w)  y[i] ~ dnorm(m[z[i]], tau[z[i]]) }
      for (k in 1:3) { m[k] ~ dnorm(k, 1)  tau[k] ~ dgamma(2, 2) }
      w ~ ddirch(c(1, 1, 1))
    }"""
    return code, {"N": rows, "y": rng.normal(size=rows)}


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    density_operations: int
    sweep_operations: int


def _operations(program: Any) -> int:
    """Those inside loops, branches and calls included."""
    program, total = getattr(program, "jaxpr", program), 0
    for step in program.eqns:
        inner = jax.tree.leaves(list(step.params.values()))
        total += 1 + sum(_operations(own) for own in inner if hasattr(getattr(own, "jaxpr", own), "eqns"))
    return total


def operation_counts(model: jg.Model) -> tuple[int, int]:
    """Of the log density and of one sweep. They are traced, and never compiled."""
    with jax.enable_x64(True):
        kernel, key = model.kernel(), jax.ShapeDtypeStruct((2,), np.uint32)
        state = jax.eval_shape(kernel.init, key)
        density, sweep = jax.make_jaxpr(model.log_density)(state.values), jax.make_jaxpr(kernel.step)(key, state)
    return _operations(density), _operations(sweep)


def measure(make: Callable[[int, np.random.Generator], Case], rows: int, repeats: int) -> Cost:
    jg.Model(*make(1000, np.random.default_rng(0))).plan()  # imports what is imported late
    case, times = make(rows, np.random.default_rng(1)), []
    for _ in range(repeats):
        start = time.process_time()
        jg.Model(*case).plan()
        times.append(time.process_time() - start)
        gc.collect()  # or the next build would find its tables made
    tracemalloc.start()
    model = jg.Model(*case)
    model.plan()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return Cost(min(times), peak / 2**20, *operation_counts(model))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000, help="of the smaller size")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(f"{'model':14}{'rows':>11}{'seconds':>9}{'MiB':>8}{'density ops':>13}{'sweep ops':>11}")
    missed = False
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for make in (mixed_model, markov_chain, mixture):
            costs = []
            for rows in (options.rows, GROWTH * options.rows):
                costs.append(pool.submit(measure, make, rows, options.repeats).result())
                print("{:14}{:11,}{:9.2f}{:8.0f}{:13}{:11}".format(make.__name__, rows, *costs[-1]), flush=True)
            small, large = costs
            slower, larger = large.seconds / small.seconds, large.megabytes / small.megabytes
            met = max(slower, larger) <= ALLOWED and small[2:] == large[2:]
            print(f"{'':14}{'ratio':>11}{slower:9.1f}{larger:8.1f}{'met' if met else 'MISSED':>24}")
            missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
