#!/usr/bin/env python3
"""Data sets fitted per second, beside JAGS looped in one R process per core and NumPyro's NUTS under vmap.

The models are Stacks F and a logistic regression, with simulated responses. Every sampler runs 2 chains in float64
with the same warm-up. A pilot, which is not timed, sets its draws so that the worst node of the median data set
reaches the ESS asked for; jaxgibbs must then pass the ESS of both peers. Times include compilation from an empty
cache. A peer fits only some of the data sets, and its time without compilation is scaled to all.

It then runs 10,000 and 100,000 Stacks data sets in summary-only mode, for the time and the memory.
jaxgibbs and NumPyro use whatever device JAX has. `benchmark_host.py` gives the host's share beside a GPU.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import resource
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import benchmark_tools as tools
import numpy as np
from benchmark_cases import Case, load
from benchmark_numpyro import Data
from benchmark_tools import CORES

CHAINS = 2
QUIET: dict[str, Any] = {"chains": CHAINS, "seed": 1, "progress": False, "check_convergence": False}
_WIDTH = 16  # data sets under one vmap on a CPU, where all lanes wait for the deepest tree
_TIMES_JAGS = {"stacks_f": 200, "logistic": 100}  # the targets, for 20,000 data sets
_BLOCK = 25  # NumPyro's draws per call


def batch_of(name: str, count: int) -> tuple[Case, Data]:
    """A larger batch begins with the data sets of a smaller one."""
    case, rng = load(name), np.random.default_rng(1)
    if name == "field/logit_glmm":  # the case's own response, with one in twenty changed
        return case, {"readmit": np.abs(case.data["readmit"] - (rng.random((count, len(case.data["readmit"]))) < 0.05))}
    x = case.data["x"]
    if name == "logistic":
        return case, {"y": (rng.logistic(x @ np.linspace(-1, 1, x.shape[1]), size=(count, len(x))) > 0).astype(float)}
    ys = -40 + x @ [0.83, 0.56, -0.12] + 2 * rng.standard_t(4, (count, len(x)))
    return dataclasses.replace(case, monitor=("b0", "b", "sigma")), {"Y": ys}


def _rows(batch: Data, rows: Any) -> Data:
    return {name: x[rows] for name, x in batch.items()}


def typical_ess(datasets: Any) -> float:
    """Of the worst node, in the median of some data sets' (chain, draw, cell) values."""
    return float(np.median([np.nanmin(tools.statistics(draws)["ess"]) for draws in datasets]))


def draws_for(ess: float, pilot: Callable[[int], Any]) -> int:
    """`pilot(draws)` gives some data sets' draws. The ESS of a short run is biased, so there are two rounds."""
    draws = math.ceil(ess)
    for _ in range(2):
        draws = max(_BLOCK, math.ceil(draws * ess / typical_ess(pilot(draws))))
    return draws


def time_jags(name: str, datasets: int, subset: int, warmup: int, ess: float) -> dict[str, Any]:
    case, batch = batch_of(name, subset)

    def loop(module: str, count: int, draws: int) -> tuple[list[np.ndarray], float]:
        def process(core: int) -> list[tuple[np.ndarray, float, float]]:
            own = [case.data | _rows(batch, k) for k in range(core, count, CORES)]
            return tools.run_jags(case, own, module, chains=CHAINS, warmup=warmup, draws=draws, seed=core)

        runs = [run for own in tools.on_cores(process, range(min(CORES, count))) for run in own]
        return [x for x, _, _ in runs], sum(setup + during for _, setup, during in runs) / (count * CORES)

    results: list[dict[str, Any]] = []
    for module in case.modules:
        draws = draws_for(ess, lambda draws: loop(module, min(subset, 8), draws)[0])  # noqa: B023
        kept, each = loop(module, subset, draws)
        setting = f"{module or 'no glm'}, {subset} run"
        results.append({"seconds": each * datasets, "draws": draws, "ess": typical_ess(kept), "setting": setting})
    return min(results, key=lambda result: result["seconds"] * ess / min(result["ess"], ess))


def time_numpyro(name: str, datasets: int, subset: int, warmup: int, ess: float, dense: bool) -> dict[str, Any]:
    import jax

    jax.config.update("jax_enable_x64", True)
    on_cpu = jax.default_backend() == "cpu"
    width = min(_WIDTH, subset) if on_cpu else datasets
    groups = CORES * math.ceil(subset / (width * CORES)) if on_cpu else 1
    case, batch = batch_of(name, groups * width)
    nuts = tools.Nuts(case, dense, warmup, _BLOCK, mapped=True)

    def arguments(group: int) -> tuple[Any, Data]:
        rows = np.repeat(group * width + np.arange(width), CHAINS)
        return jax.random.split(jax.random.PRNGKey(group), len(rows)), jax.device_put(_rows(batch, rows))

    def fit(group: int, draws: int) -> np.ndarray:
        keys, data = arguments(group)
        state, blocks = nuts.warmed(keys, data), []
        for _ in range(math.ceil(draws / _BLOCK)):
            state, values = nuts.advance(state, data)
            blocks.append(np.asarray(values))
        return np.concatenate(blocks, axis=1).reshape(width, CHAINS, -1, values.shape[-1])

    began = time.perf_counter()
    nuts.compile(*arguments(0))
    compiling = time.perf_counter() - began
    draws = draws_for(ess, lambda draws: fit(0, draws)[:32, :, :draws])
    began = time.perf_counter()
    kept = np.concatenate(tools.on_cores(lambda group: fit(group, draws), range(groups)))
    seconds = compiling + (time.perf_counter() - began) * datasets / len(kept)
    setting = f"{'dense' if dense else 'diagonal'}, {len(kept)} run"
    return {"seconds": seconds, "draws": kept.shape[2], "ess": typical_ess(kept[:100]), "setting": setting}


def _by_dataset(case: Case, fit: Any, count: int) -> np.ndarray:
    arrays = (fit["posterior"][name].values[:, :, :count] for name in case.monitor)
    return np.moveaxis(tools.side_by_side(arrays, 3), 2, 0)


def pilot_jaxgibbs(name: str, datasets: int, warmup: int, ess: float) -> dict[str, Any]:
    """The draws that reach the ESS, and how far some members of a batch are from their single fits."""
    import jaxgibbs as jg

    case, batch = batch_of(name, min(datasets, 100))
    model = jg.Model(case.code, case.data)
    run: dict[str, Any] = {"warmup": warmup, "monitor": case.monitor, **QUIET}

    def pilot(draws: int) -> np.ndarray:
        return _by_dataset(case, model.sample_batch(batch, draws, **run), 100)

    draws, apart = draws_for(ess, pilot), 0.0
    members = pilot(4 * draws)[:3]
    run["seed"] = 2
    for k, member in enumerate(members):
        fit = model.with_data(_rows(batch, k)).sample(4 * draws, **run)
        single = tools.side_by_side((fit["posterior"][name].values for name in case.monitor), 2)
        apart = max(apart, tools.distance(tools.statistics(member), tools.statistics(single)))
    return {"draws": draws, "apart": apart}


def time_jaxgibbs(name: str, datasets: int, warmup: int, draws: int, summary_only: bool = False) -> dict[str, Any]:
    import jax

    from jaxgibbs import Model, failures
    from jaxgibbs.engine.block import Block

    advance, sweeping = Block.advance, []

    def timed(*arguments: Any) -> None:
        began = time.perf_counter()
        advance(*arguments)
        sweeping.append(time.perf_counter() - began)

    case, batch = batch_of(name, datasets)
    device = jax.devices()[0].device_kind
    began = time.perf_counter()
    model = Model(case.code, case.data)
    with mock.patch.object(Block, "advance", timed):
        fit = model.sample_batch(batch, draws, warmup, monitor=case.monitor, summary_only=summary_only, **QUIET)
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    ess = math.nan if summary_only else typical_ess(_by_dataset(case, fit, 100))
    found = {"seconds": seconds, "draws": draws, "ess": ess, "setting": device, "outside": seconds - sum(sweeping)}
    return found | {"gigabytes": peak / 1e9, "failed": len(failures(fit))}


_WORKERS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (time_numpyro, pilot_jaxgibbs, time_jaxgibbs)}


def _fresh(task: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """Each task has the device to itself, and no compilation cache."""
    job = {"task": task.__name__, "arguments": arguments}
    return tools.in_fresh_process(__file__, job, JAXGIBBS_CACHE_DIR="", JAX_ENABLE_COMPILATION_CACHE="false")


def race(name: str, options: argparse.Namespace) -> dict[str, bool]:
    count, warmup, ess, peers = options.datasets, options.warmup, options.ess, {}
    if tools.has_jags() and not options.no_jags:
        peers["JAGS"] = time_jags(name, count, min(options.jags_datasets, count), warmup, ess)
    subset = min(options.numpyro_datasets, count)
    runs = [_fresh(time_numpyro, name, count, subset, warmup, ess, dense) for dense in (True, False)]
    peers["NumPyro"] = min(runs, key=lambda run: run["seconds"])
    pilot = _fresh(pilot_jaxgibbs, name, count, warmup, 1.1 * max(peer["ess"] for peer in peers.values()))
    ours = _fresh(time_jaxgibbs, name, count, warmup, pilot["draws"])
    for library, run in {"jaxgibbs": ours, **peers}.items():
        figures = f"{run['draws']:7,} {run['ess']:7.0f} {run['seconds']:9.1f} {count / run['seconds']:9.1f}"
        print(f"{name:9} {library:9} {run['setting']:22} {figures}", flush=True)
    print(f"{name:9} jaxgibbs spent {ours['outside']:.1f} s outside its sweeps, compilation included")
    met = {}
    for library, run in peers.items():
        ratio = run["seconds"] / ours["seconds"]
        goal = _TIMES_JAGS[name] if library == "JAGS" else 3 if ours["setting"] == "cpu" else 5
        text = f"{name}: {ratio:.1f}x {library} (target {goal}x), with {ours['ess'] / run['ess']:.2f} of its ESS"
        met[f"{text} (target 1)"] = ratio >= goal and ours["ess"] >= run["ess"]
    text = f"{name}: {ours['failed']} failed; members are within {pilot['apart']:.1f} standard errors of single fits"
    return met | {f"{text} (target 5)": pilot["apart"] <= 5 and not ours["failed"]}


def scaling(most: int) -> dict[str, bool]:
    runs = []
    for count in (most // 10, most):
        runs.append(run := _fresh(time_jaxgibbs, "stacks_f", count, 100, 200, True))
        figures = f"{run['seconds']:.1f} s ({run['outside']:.1f} outside the sweeps), {run['gigabytes']:.2f} GB"
        figures += f", {run['failed']} failed"
        print(f"{count:,} Stacks data sets, summary only, {CHAINS} x (100 + 200) sweeps: {figures}", flush=True)
    ratio, peak = runs[1]["seconds"] / runs[0]["seconds"], runs[1]["gigabytes"]
    met = {f"ten times the data sets take {ratio:.1f} times as long (target 12)": ratio <= 12}
    if runs[1]["setting"] == "cpu":  # an accelerator's libraries alone can pass the target
        met[f"{most:,} data sets need {peak:.2f} GB (target 2)"] = peak < 2
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="*", default=["stacks_f", "logistic"], choices=["stacks_f", "logistic"])
    parser.add_argument("--datasets", type=int, default=20_000)
    parser.add_argument("--ess", type=float, default=400)
    parser.add_argument("--warmup", type=int, default=200)
    parser.add_argument("--jags-datasets", type=int, default=24, help="those that JAGS really fits")
    parser.add_argument("--numpyro-datasets", type=int, default=128, help="those that NumPyro really fits on a CPU")
    parser.add_argument("--most", type=int, default=100_000, help="data sets of the summary-only run; 0 leaves it out")
    parser.add_argument("--no-jags", action="store_true", help="leave out JAGS")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(_WORKERS[options.worker["task"]](*options.worker["arguments"])))
        return 0

    print(f"{options.datasets:,} data sets; {tools.machine()}")
    if not options.no_jags and not tools.has_jags():
        print("JAGS is left out: it needs R with rjags (apt-get install jags r-cran-rjags).")
    print(f"{'':19} {'setting':22} {'draws':>7} {'ESS':>7} {'seconds':>9} {'sets/s':>9}")
    met: dict[str, bool] = {}
    for name in options.models:
        met |= race(name, options)
    return tools.verdict(met | (scaling(options.most) if options.most else {}), options.check)


if __name__ == "__main__":
    sys.exit(main())
