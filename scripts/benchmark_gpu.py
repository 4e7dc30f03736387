#!/usr/bin/env python3
"""Checks jaxgibbs's answers on this machine's best device, then times it there beside the host's CPU and NumPyro.

First comes the target: 100,000 Stacks F data sets in 30 s, with 2 chains and summaries only, and 10 times NumPyro's
speed. The worst node of the median data set must reach an ESS of 400, with draws that an untimed pilot sets. NumPyro's
sampling time is scaled to that ESS. With --check, missing the target is a failure, and so is having no GPU.

Then four models with simulated data run as a batch (2 chains a data set) and as one large fit (4 chains), with 200
sweeps of warm-up and 200 draws. NumPyro runs NUTS in float64 under vmap, with the discrete states summed out by hand.
The rate is the ESS of the worst monitored node, in the median data set, times the data sets, per second. Times include
compilation from an empty cache. A run that passes its share of --minutes is stopped. A CPU gets a 50th of the sizes.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import benchmark_cases as cases
import benchmark_tools as tools
import numpy as np
from benchmark_cases import Case
from benchmark_numpyro import Data
from scipy import special, stats

SWEEPS, BLOCK = 200, 25
QUIET: dict[str, Any] = {"seed": 1, "thin": 1, "progress": False, "check_convergence": False}
# The data sets of a batch, the rows of each, and the rows of the large fit.
SIZES = {
    "stacks_f": (10_000, 21, 20_000),
    "logit_glmm": (500, 500, 20_000),
    "occupancy": (2_000, 200, 20_000),
    "hidden_markov": (500, 200, 500),
}
SMALLER_ON_A_CPU = 50
DATASETS, ESS, SECONDS, TIMES_NUMPYRO = 100_000, 400, 30, 10  # the target
JUDGED = 50  # data sets whose ESS stands for that of all


def simulated(name: str, datasets: int, rows: int) -> tuple[Case, Data]:
    """The model with the first data set, and the responses of all."""
    rng, case, shape = (
        np.random.default_rng(1),
        cases.load("field/logit_glmm" if name == "logit_glmm" else name),
        (datasets, rows),
    )
    shared: dict[str, Any]
    if name == "stacks_f":
        x = case.data["x"][np.arange(rows) % 21]
        shared, batch = {"N": rows, "x": x}, {"Y": -40 + x @ [0.83, 0.56, -0.12] + 2 * rng.standard_t(4, shape)}
        case = dataclasses.replace(case, monitor=("b0", "b", "sigma"))
    elif name == "logit_glmm":
        shared = cases.glmm_data(rng, rows, max(rows // 200, 25))
        effects = rng.normal(0, 0.6, (datasets, shared["n.clinic"]))[:, shared["clinic"] - 1]
        batch = {"readmit": rng.logistic(-1 + 0.5 * shared["age"] + 0.6 * shared["smoker"] + effects) > 0}
    elif name == "occupancy":
        shared = {"sites": rows, "forest": rng.normal(size=rows)}
        present = rng.logistic(0.3 + shared["forest"], size=shape) > 0
        batch = {"y": present[..., None] & (rng.random((*shape, 4)) < 0.4)}
    else:
        busy = np.cumsum(rng.random(shape) < 0.1, axis=1) % 2
        shared, batch = {"N": rows}, {"y": rng.poisson(2 + 6 * busy)}
    batch = {key: np.asarray(x, float) for key, x in batch.items()}
    first = {key: np.asarray(x, float) for key, x in shared.items()} | {key: x[0] for key, x in batch.items()}
    return dataclasses.replace(case, data=case.data | first), batch


def _runs(name: str, scale: int) -> Iterator[tuple[str, int, Case, Data]]:
    datasets, rows, large = SIZES[name]
    yield f"{datasets // scale:,} x {rows:,} rows", 2, *simulated(name, datasets // scale, rows)
    yield f"1 x {large // scale:,} rows", 4, *simulated(name, 1, large // scale)


def _typical_ess(draws: np.ndarray) -> float:
    """`draws` have the axes (data set, chain, draw, cell)."""
    return float(np.median([np.nanmin(tools.statistics(own)["ess"]) for own in draws[:JUDGED]]))


def _row(name: str, size: str, sampler: str, seconds: float, draws: np.ndarray, datasets: int) -> None:
    ess = _typical_ess(draws)
    print(f"{name:14} {size:20} {sampler:22} {seconds:8.1f} {ess:6.0f} {ess * datasets / seconds:11,.1f}", flush=True)


def time_jaxgibbs(name: str, scale: int, precisions: list[Any]) -> None:
    import jax

    import jaxgibbs as jg

    platform = jax.devices()[0].platform
    for size, chains, case, batch in _runs(name, scale):
        datasets = len(next(iter(batch.values())))
        for precision in precisions:
            run = {"draws": SWEEPS, "warmup": SWEEPS, "chains": chains, "monitor": case.monitor, "precision": precision}
            run["device"] = platform  # or a fit that is too small for it would stay on the CPU
            began = time.perf_counter()
            model = jg.Model(case.code, case.data)
            try:
                fit = model.sample_batch(batch, **run, **QUIET) if datasets > 1 else model.sample(**run, **QUIET)
            except jg.ModelError as error:
                print(
                    f"{name:14} {size:20} {f'jaxgibbs {platform} {precision}':22} refused: {error.problem}", flush=True
                )
                continue
            seconds = time.perf_counter() - began
            arrays = (fit["posterior"][node].values.reshape(chains, SWEEPS, datasets, -1) for node in case.monitor)
            draws = np.moveaxis(tools.side_by_side((x[:, :, :JUDGED] for x in arrays), 3), 2, 0)
            _row(name, size, f"jaxgibbs {platform} {precision}", seconds, draws, datasets)


def _numpyro(case: Case, batch: Data, chains: int) -> tuple[float, float, np.ndarray]:
    """The seconds until warm-up ends, those of sampling, and the draws of the data sets that are judged."""
    import jax

    jax.config.update("jax_enable_x64", True)
    datasets, began = len(next(iter(batch.values()))), time.perf_counter()
    nuts = tools.Nuts(case, False, SWEEPS, BLOCK, mapped=True)
    keys = jax.random.split(jax.random.PRNGKey(1), datasets * chains)
    data = jax.device_put({key: x.repeat(chains, axis=0) for key, x in batch.items()})
    state, blocks = nuts.warmed(keys, data), []
    warmed = time.perf_counter()
    for _ in range(SWEEPS // BLOCK):
        state, values = nuts.advance(state, data)
        blocks.append(np.asarray(values[: JUDGED * chains]))
    draws = np.concatenate(blocks, axis=1).reshape(min(datasets, JUDGED), chains, SWEEPS, -1)
    return warmed - began, time.perf_counter() - warmed, draws


def time_numpyro(name: str, scale: int) -> None:
    import jax

    for size, chains, case, batch in _runs(name, scale):
        warming, sampling, draws = _numpyro(case, batch, chains)
        sampler = f"NumPyro {jax.devices()[0].platform} float64"
        _row(name, size, sampler, warming + sampling, draws, len(next(iter(batch.values()))))


def stacks_jaxgibbs(datasets: int, draws: int, device: str) -> dict[str, float]:
    import jaxgibbs as jg

    case, batch = simulated("stacks_f", datasets, 21)
    run = {"monitor": case.monitor, "summary_only": True, "device": device, **QUIET}
    began = time.perf_counter()
    fit = jg.Model(case.code, case.data).sample_batch(batch, draws, SWEEPS, 2, **run)
    seconds = time.perf_counter() - began
    ess = tools.side_by_side(
        (x.sel(statistic="ess_bulk").values for x in fit["posterior_summary"].data_vars.values()), 1
    )
    return {"seconds": seconds, "ess": float(np.median(np.nan_to_num(ess).min(axis=1)))}  # a failed data set has none


def stacks_numpyro(datasets: int) -> float:
    warming, sampling, draws = _numpyro(*simulated("stacks_f", datasets, 21), 2)
    return warming + sampling * ESS / _typical_ess(draws)


def measure_target(platform: str, datasets: int, most: float) -> dict[str, bool]:
    """Neither sampler gets more than `most` seconds."""
    pilot = _answer(stacks_jaxgibbs, JUDGED, ESS, "cpu")
    draws = math.ceil(1.1 * ESS * ESS / pilot["ess"])
    ours = _answer(stacks_jaxgibbs, datasets, draws, platform, timeout=most) or {"seconds": math.inf, "ess": 0}
    theirs = _answer(stacks_numpyro, datasets, timeout=most)
    seconds, reached = ours["seconds"], ours["ess"] >= ESS
    times = f"{theirs / seconds:.1f} times" if theirs else f"stopped after {most:.0f} s"
    return {
        f"{datasets:,} Stacks F data sets at ESS {ESS} in {SECONDS} s: {seconds:.1f} s, ESS {ours['ess']:.0f}": (
            reached and seconds <= SECONDS
        ),
        f"{TIMES_NUMPYRO} times NumPyro: {times}": reached and (theirs or most) >= TIMES_NUMPYRO * seconds,
    }


def check_answers(device: str, datasets: int = 200) -> None:
    """A Gaussian block, a conjugate draw and a gradient block with summed-out states, each with a known posterior."""
    import jaxgibbs as jg

    code = """model {
      for (i in 1:10) { y[i] ~ dnorm(m, 1)  count[i] ~ dpois(rate)  z[i] ~ dbern(p)  seen[i] ~ dbin(0.5 * z[i], 2) }
      m ~ dnorm(0, 1)  rate ~ dgamma(2, 1)  a ~ dlogis(0, 1)  p <- ilogit(a)
    }"""
    rng, shape, grid = np.random.default_rng(1), (datasets, 10), (np.arange(2000) + 0.5) / 2000
    batch = {"y": rng.normal(size=shape), "count": rng.poisson(3, shape), "seen": rng.binomial(2, 0.3, shape)}
    found = (batch["seen"] > 0).sum(axis=1, keepdims=True)
    weights = special.softmax(stats.binom.logpmf(found, 10, 0.75 * grid), axis=1)
    exact = {"m": batch["y"].sum(axis=1) / 11, "rate": (2 + batch["count"].sum(axis=1)) / 11, "p": weights @ grid}
    model = jg.Model(code, {key: x[0] for key, x in batch.items()})
    for precision in ("float64", "float32"):
        run: dict[str, Any] = {"draws": 500, "warmup": 300, "monitor": list(exact), "precision": precision, **QUIET}
        first, second = (model.sample_batch(batch, device=device, **run)["posterior"] for _ in range(2))
        own = [tools.statistics(first[name].values.astype(float)) for name in exact]
        z = np.array(
            [(x["mean"] - mean) * np.sqrt(x["ess"]) / x["sd"] for x, mean in zip(own, exact.values(), strict=True)]
        )
        bias, same = np.abs(z.mean(axis=1)).max() * np.sqrt(datasets), first.equals(second)
        text = f"{z.size} means are within {np.abs(z).max():.1f} standard errors, and their bias within {bias:.1f}"
        print(f"{precision}: {text}; a second run gives {'the same' if same else 'OTHER'} draws", flush=True)
        if not (np.abs(z).max() < 5.5 and bias < 4.5 and same):
            sys.exit("The answers are wrong.")


def describe_device() -> tuple[str, str]:
    import jax

    return jax.devices()[0].platform, jax.devices()[0].device_kind


_TASKS = time_jaxgibbs, time_numpyro, stacks_jaxgibbs, stacks_numpyro, check_answers, describe_device
_WORKERS: dict[str, Any] = {task.__name__: task for task in _TASKS}


def _fresh(task: Any, *arguments: Any, cpu: bool = False, **options: Any) -> subprocess.CompletedProcess[bytes]:
    """Each task has the device to itself, and no compilation cache."""
    environment = os.environ | {"JAXGIBBS_CACHE_DIR": "", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, __file__, "--worker", json.dumps([task.__name__, *arguments])]
    return subprocess.run(command, env=environment | ({"JAX_PLATFORMS": "cpu"} if cpu else {}), check=False, **options)


def _answer(task: Any, *arguments: Any, timeout: float | None = None) -> Any:
    """What the task returns, or None if it was stopped."""
    try:
        done = _fresh(task, *arguments, stdout=subprocess.PIPE, timeout=timeout)
    except subprocess.TimeoutExpired:
        return None
    done.check_returncode()
    return json.loads(done.stdout.splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="*", default=list(SIZES), choices=list(SIZES))
    parser.add_argument("--minutes", type=float, default=7.5, help="for the whole benchmark")
    parser.add_argument("--check", action="store_true", help="fail unless a GPU meets the target")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        if (found := _WORKERS[options.worker[0]](*options.worker[1:])) is not None:
            print(json.dumps(found))
        return 0

    deadline = time.monotonic() + 60 * options.minutes
    platform, kind = _answer(describe_device)
    print(f"{kind}; {tools.machine()}", flush=True)
    if _fresh(check_answers, platform).returncode:
        return 1
    scale = SMALLER_ON_A_CPU if platform == "cpu" else 1
    targets = measure_target(platform, DATASETS // scale, (deadline - time.monotonic()) / 3)
    if platform == "gpu":
        failed = bool(tools.verdict(targets, options.check))
    else:
        print(*targets, "The target is for a GPU, so it is NOT MEASURED.", sep="\n")
        failed = options.check
    tasks: list[tuple[Any, ...]] = [
        (False, time_jaxgibbs, name, scale, ["float64", "float32"]) for name in options.models
    ]
    tasks += [(True, time_jaxgibbs, name, scale, ["float64"]) for name in options.models if platform != "cpu"]
    tasks += [(False, time_numpyro, name, scale) for name in options.models]
    print(f"{'model':14} {'size':20} {'sampler':22} {'seconds':>8} {'ESS':>6} {'ESS/s':>11}", flush=True)
    for k, (cpu, task, name, *arguments) in enumerate(tasks):
        share = (deadline - time.monotonic()) / max(1, 0.6 * (len(tasks) - k))  # most need less than an equal share
        try:
            failed |= bool(_fresh(task, name, *arguments, cpu=cpu, timeout=share).returncode)
        except subprocess.TimeoutExpired:
            print(
                f"{name:14} the rest of {task.__name__.removeprefix('time_')} was stopped after {share:.0f} s",
                flush=True,
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
