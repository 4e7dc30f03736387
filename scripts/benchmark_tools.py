"""What the benchmarks share: running JAGS and NumPyro, and measuring ESS. Nothing here needs ArviZ."""

from __future__ import annotations

import functools
import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from benchmark_cases import Case
from benchmark_numpyro import Data

from jaxgibbs.engine.statistics import STATISTICS, summarise

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

# Fits each data set in turn. With `seconds`, it takes as many draws as fill that time, from `draws` up to `most`.
_JAGS = """
suppressMessages(library(rjags))
job <- read.jagsdata("job.R")
monitor <- readLines("monitor")
for (module in setdiff(readLines("module"), "")) load.module(module, quiet = TRUE)
given <- if (file.exists("inits.R")) read.jagsdata("inits.R") else list()
now <- function() as.numeric(Sys.time())
out <- file("draws", "wb")
for (k in seq_len(job$datasets)) {
  data <- read.jagsdata(paste0(k, ".R"))
  inits <- lapply(seq_len(job$chains), function(chain)
    c(given, list(.RNG.name = "base::Mersenne-Twister", .RNG.seed = (job$seed * 10000 + k) * 100 + chain)))
  began <- now()
  model <- suppressWarnings(jags.model("model.bug", data, inits, n.chains = job$chains, n.adapt = 0, quiet = TRUE))
  half <- max(job$warmup %/% 2, 1)
  update(model, half, progress.bar = "none")
  invisible(adapt(model, 0, end.adaptation = TRUE))
  adapted <- now()
  update(model, half, progress.bar = "none")
  warm <- now()
  draws <- max(job$draws, min(job$most, floor(job$seconds * half / (warm - adapted))))
  kept <- jags.samples(model, monitor, draws, progress.bar = "none")
  writeBin(c(warm - began, now() - warm, draws), out)
  for (name in monitor) {
    axes <- length(dim(kept[[name]]))
    writeBin(length(kept[[name]]) / (draws * job$chains), out)
    writeBin(as.double(aperm(unclass(kept[[name]]), c((axes - 2):1, axes - 1, axes))), out)
  }
}
close(out)
"""


def machine() -> str:
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "numpyro")]
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.machine()
    return f"{CORES} cores of {processor}; Python {platform.python_version()}, {', '.join(versions)}"


def on_cores(task: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(task, items))


def in_fresh_process(script: str, job: Mapping[str, Any], **environment: str) -> Any:
    """Runs `script --worker JOB`, and returns the JSON that it prints last."""
    command = [sys.executable, script, "--worker", json.dumps(job)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=os.environ | environment)
    return json.loads(done.stdout.splitlines()[-1])


def verdict(targets: Mapping[str, bool], check: bool) -> int:
    """Prints the targets, and returns the exit status."""
    for text, met in targets.items():
        print(f"{'met   ' if met else 'MISSED'} {text}")
    return int(check and not all(targets.values()))


def side_by_side(arrays: Iterable[Any], lead: int) -> np.ndarray:
    """The cells of all arrays along one last axis, after `lead` axes."""
    return np.concatenate([np.asarray(x, float).reshape(*x.shape[:lead], -1) for x in arrays], axis=-1)


def statistics(draws: np.ndarray) -> dict[str, np.ndarray]:
    """Of (chain, draw, cell) values. `ess` and `r_hat` are the worse of location and spread, and NaN for a constant.

    Bulk ESS alone would reward a chain that swings across the mean and never explores the tails.
    """
    spread = np.abs(draws - np.median(draws, axis=(0, 1)))
    views = on_cores(lambda x: dict(zip(STATISTICS, summarise(x[None])[0], strict=True)), (draws, spread))
    ess = np.minimum(np.fmin(views[0]["ess_bulk"], views[1]["ess_bulk"]), draws.shape[0] * draws.shape[1])
    return {"mean": views[0]["mean"], "sd": views[0]["sd"], "ess": ess, "r_hat": views[0]["r_hat"]}


def distance(one: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    """The largest difference between the means of two sets of statistics, in standard errors."""
    error = np.sqrt(sum(np.square(own["sd"]) / own["ess"] for own in (one, other)))
    return float(np.nanmax(np.abs(np.subtract(one["mean"], other["mean"])) / error))


@functools.cache
def has_jags() -> bool:
    command = ["Rscript", "-e", "library(rjags)"]
    return bool(shutil.which("Rscript")) and not subprocess.run(command, capture_output=True, check=False).returncode


def r_dump(values: Mapping[str, Any]) -> str:
    lines = []
    for name, value in values.items():
        array = np.asarray(value, float)
        cells = ",\n".join("NA" if np.isnan(x) else repr(x) for x in array.ravel(order="F").tolist())
        text = f"structure(c({cells}), .Dim = c{array.shape})" if array.ndim > 1 else f"c({cells})"
        lines.append(f'"{name}" <- {text}\n')
    return "".join(lines)


def run_jags(case: Case, datasets: list[Data], module: str, **job: float) -> list[tuple[np.ndarray, float, float]]:
    """One R process. For each data set: (chain, draw, cell) values, and the seconds before and during the draws."""
    with tempfile.TemporaryDirectory() as folder:
        files = {"run.R": _JAGS, "model.bug": case.code, "monitor": "\n".join(case.monitor), "module": module}
        files["job.R"] = r_dump({"datasets": len(datasets), "seconds": 0, "most": 0} | job)
        files |= {f"{k}.R": r_dump(data) for k, data in enumerate(datasets, 1)}
        files |= {"inits.R": r_dump(case.inits)} if case.inits else {}
        for name, text in files.items():
            Path(folder, name).write_text(text + "\n")
        subprocess.run(["Rscript", "run.R"], cwd=folder, check=True)
        rest = np.fromfile(Path(folder, "draws"))
    results = []
    for _ in datasets:
        (setup, seconds, draws), rest, arrays = rest[:3], rest[3:], []
        for _ in case.monitor:
            stop = 1 + int(job["chains"] * draws * rest[0])
            arrays.append(rest[1:stop].reshape(int(job["chains"]), int(draws), -1))
            rest = rest[stop:]
        results.append((side_by_side(arrays, 2), float(setup), float(seconds)))
    return results


class Nuts:
    """NumPyro's NUTS in float64 as two compiled functions, so that any length of run compiles once.

    Its own driver compiles again for each run. `varying` data override the case's. With `mapped`, keys, states and
    those data have a leading axis. Make and use it where JAX has 64 bits on.
    """

    def __init__(self, case: Case, dense: bool, warmup: int, block: int, mapped: bool = False) -> None:
        import jax
        import numpyro

        def model(varying: Data) -> None:
            assert case.numpyro is not None
            values = case.numpyro(case.data | varying)
            numpyro.deterministic("kept", jax.numpy.concatenate([1.0 * values[name].ravel() for name in case.monitor]))

        kernel = numpyro.infer.NUTS(model, dense_mass=dense)

        def start(key: Any, varying: Data) -> Any:
            return kernel.init(key, warmup, None, (varying,), {})

        def advance(state: Any, varying: Data) -> Any:
            def step(state: Any, _: None) -> Any:
                state = kernel.sample(state, (varying,), {})
                return state, state.z

            state, path = jax.lax.scan(step, state, length=block)
            return state, jax.vmap(lambda z: kernel.postprocess_fn((varying,), {})(z)["kept"])(path)

        self.advance: Any
        self._start, self.advance = (jax.jit(jax.vmap(f) if mapped else f) for f in (start, advance))
        self._blocks = -(-warmup // block)

    def start(self, key: Any, varying: Data) -> Any:
        import jax

        # Weak types would make the second block compile again.
        return jax.tree.map(lambda x: x.astype(x.dtype), self._start(key, varying))

    def compile(self, key: Any, varying: Data) -> None:
        """Before threads share the kernel, which changes while it is traced."""
        state = self.start(key, varying)
        self.advance = self.advance.lower(state, varying).compile()

    def warmed(self, key: Any, varying: Data) -> Any:
        state = self.start(key, varying)
        for _ in range(self._blocks):
            state, values = self.advance(state, varying)
            values.block_until_ready()
        return state
