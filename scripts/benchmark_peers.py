#!/usr/bin/env python3
"""Effective samples per second, and the wait for a first fit, beside JAGS, NumPyro and nutpie.

Rate: the ESS of the worst monitored node, in location or in spread, over the seconds of a run on all cores.
jaxgibbs gets the better of 4 and 32 chains, is timed on a whole repeated sample() call with its warm-up, and counts
only if it mixes and agrees with its reference. JAGS (with or without its glm module), NumPyro's NUTS (with a dense or a
diagonal mass matrix) and nutpie's NUTS (on a PyMC model compiled by Numba, with a diagonal or a low-rank one) get one
chain on each core and their better setting, and are timed on the kept draws alone.
Where JAGS mixes too slowly for a short run to show it, its ESS per iteration is that of the long reference run.
All use float64.

Wait: seconds from starting Python to 4 chains of 1,000 warm-up sweeps and 1,000 draws, with an empty and then a
filled compilation cache. For JAGS it is the time to compile, warm up and reach the ESS of that jaxgibbs fit.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterable
from statistics import geometric_mean
from typing import Any, NamedTuple

import benchmark_tools as tools
import numpy as np
from benchmark_cases import CORE, FIELD, HARD, Case, load
from benchmark_numpyro import MODELS
from benchmark_tools import CORES

MOST_DRAWS = 400_000  # over all chains; bounds the cost of computing ESS
GROUPS = {"core": CORE, "field": FIELD, "hard": HARD}
GROUPS["nuts"] = tuple(name for name in (*CORE, *FIELD, *HARD) if name in MODELS)
NUTS = "the faster NUTS"  # of NumPyro's and nutpie's
# Ratios of rates: their geometric mean, and the least.
GOALS = {("core", "JAGS"): (50, 10), ("field", "JAGS"): (400, 20), ("hard", "JAGS"): (100, 10)}
GOALS |= {(group, NUTS): (5, 5) for group in ("core", "field", "hard")}
LEAST_ESS = 150  # under which a run's ESS is mostly noise
AGREES = 6.0  # standard errors between two samplers' means, at the worst of many nodes


class Cells(NamedTuple):
    """Of the monitored cells, side by side."""

    counted: np.ndarray  # those whose ESS counts
    reference: dict[str, np.ndarray]  # the statistics of the long run, or NaN


class Run(NamedTuple):
    rate: float
    setting: str
    statistics: dict[str, np.ndarray]  # of the cells that count
    off: float  # standard errors from the reference's means, at the worst cell; 0 without one
    setup: float = 0.0

    @property
    def ess(self) -> float:
        # A rare event that a short run never saw does not count against it.
        return float(np.nanmin(self.statistics["ess"]))


def _cells(case: Case, fit: Any, draws: np.ndarray) -> Cells:
    # Constants do not count, nor do nodes with tails so heavy that their mean is mostly noise.
    square = np.square(draws - draws.mean(axis=(0, 1)))
    variance = square.mean(axis=(0, 1))
    counted = (variance > 1e-18) & (np.square(square).mean(axis=(0, 1)) <= 50 * variance**2)
    shapes = {name: fit["posterior"][name].shape[2:] for name in case.monitor}
    cells = [(name, cell) for name, shape in shapes.items() for cell in np.ndindex(shape)]
    reference = {key: np.full(len(cells), np.nan) for key in ("mean", "sd", "ess")}
    for node, expected in case.reference.get("nodes", {}).items():
        if expected["sd"] and not expected.get("heavy_tail"):
            name, _, subscripts = node.rstrip("]").partition("[")
            at = cells.index((name, tuple(int(k) - 1 for k in subscripts.split(",") if k)))
            reference["mean"][at], reference["sd"][at] = expected["mean"], expected["sd"]
            reference["ess"][at] = (expected["sd"] / expected["mcse"]) ** 2
    return Cells(counted, reference)


def _run(draws: np.ndarray, cells: Cells, seconds: float, setting: str, setup: float = 0.0) -> Run:
    known = ~np.isnan(cells.reference["mean"])
    used = cells.counted | known
    found, off = tools.statistics(draws[:, :, used]), 0.0
    if known.any():  # a cell that never moved has no ESS, and is held to the reference all the same
        expected = {key: x[used] for key, x in cells.reference.items()}
        off = tools.distance(found | {"ess": np.nan_to_num(found["ess"], nan=1)}, expected)
    run = Run(0.0, setting, {key: x[cells.counted[used]] for key, x in found.items()}, off, setup)
    return run._replace(rate=run.ess / seconds)


def _side_by_side(chains: list[tuple[np.ndarray, float]]) -> tuple[np.ndarray, float]:
    """Chains of several lengths, each with its seconds, cut to the shortest."""
    length = min(len(x) for x, _ in chains)
    return np.stack([x[:length] for x, _ in chains]), max(seconds * length / len(x) for x, seconds in chains)


def run_jaxgibbs(case: Case, seconds: float, least: int) -> tuple[Run, Cells, float]:
    """The best run, the cells, and the ESS of a default fit."""
    import jaxgibbs as jg

    model = jg.Model(case.code, case.data)

    def timed(**settings: Any) -> tuple[np.ndarray, float, Any]:
        began = time.perf_counter()
        fit = model.sample(monitor=case.monitor, inits=case.inits, progress=False, check_convergence=False, **settings)
        spent = time.perf_counter() - began
        return tools.side_by_side((fit["posterior"][name].values for name in case.monitor), 2), spent, fit

    default, runs, cells = timed(seed=1)[0], [], None
    for chains in (4, 32):
        pilot = min(timed(chains=chains, thin=1, seed=3)[1] for _ in ("compiles", "runs"))
        count = int(np.clip(2000 * seconds / pilot, 8 * least, MOST_DRAWS // chains))
        draws, spent, fit = timed(chains=chains, draws=count, thin=1, seed=3)
        cells = cells or _cells(case, fit, draws)
        run = _run(draws, cells, spent, f"{chains} chains")
        mixed = np.nanmax(run.statistics["r_hat"]) <= 1.02 and run.ess >= 400
        runs.append(run if mixed and run.off <= AGREES else run._replace(rate=0.0, setting="not counted"))
        if pilot > seconds / 8:
            break  # a large model gains nothing from more chains on a CPU
    assert cells is not None
    return max(runs, key=lambda run: run.rate), cells, _run(default, cells, 1, "").ess


def run_jags(case: Case, cells: Cells, seconds: float, least: int, module: str) -> Run:
    job = {"chains": 1, "warmup": least, "draws": least, "most": MOST_DRAWS // CORES, "seconds": seconds}
    runs = tools.on_cores(lambda seed: tools.run_jags(case, [case.data], module, seed=seed, **job)[0], range(CORES))
    draws, spent = _side_by_side([(x[0], during) for x, _, during in runs])
    run = _run(draws, cells, spent, module or "no glm", max(setup for _, setup, _ in runs))
    long = case.reference.get("run", {})
    if "least_ess" in long and run.ess < LEAST_ESS:
        ess_per_sweep = long["least_ess"] / (long["chains"] * long["draws"] * long["thin"])
        return run._replace(rate=ess_per_sweep * draws.shape[0] * draws.shape[1] / spent)
    return run


def _warmup(least: int, small: bool) -> int:
    """Of both kinds of NUTS."""
    return max(1000, least) if small else least


def run_numpyro(case: Case, cells: Cells, seconds: float, least: int, dense: bool, small: bool) -> Run:
    import jax

    nuts = tools.Nuts(case, dense, _warmup(least, small), block=least if small else least // 10)
    nuts.compile(jax.random.PRNGKey(0), {})
    states = tools.on_cores(lambda seed: nuts.warmed(jax.random.PRNGKey(seed), {}), range(CORES))

    def chain(state: Any) -> tuple[np.ndarray, float]:
        began, count, blocks = time.perf_counter(), 0, []
        while count < least or (time.perf_counter() - began < seconds and count < MOST_DRAWS // CORES):
            state, values = nuts.advance(state, {})
            blocks.append(np.asarray(values))
            count += len(values)
        return np.concatenate(blocks), time.perf_counter() - began

    draws, spent = _side_by_side(tools.on_cores(chain, states))
    return _run(draws, cells, spent, "dense" if dense else "diagonal")


def run_nutpie(name: str, case: Case, cells: Cells, seconds: float, least: int, small: bool) -> list[Run]:
    """One run for each kind of mass matrix."""
    import benchmark_nutpie as peer

    model, runs = peer.compiled(name, case.data, case.monitor), []
    for setting, adaptation in peer.ADAPTATIONS.items():
        chains = peer.sample(model, adaptation, CORES, _warmup(least, small), least, MOST_DRAWS // CORES, seconds)
        draws, spent = _side_by_side(chains)
        runs.append(_run(draws, cells, spent, setting))
    return runs


def first_fit(library: str, name: str, dense: bool) -> None:
    """What a user's script does. It runs in a fresh process."""
    case = load(name)
    if library == "jaxgibbs":
        import jaxgibbs as jg

        jg.Model(case.code, case.data).sample(monitor=case.monitor, inits=case.inits, seed=1, progress=False)
        return
    import jax
    import numpyro

    numpyro.set_host_device_count(4)
    numpyro.enable_x64()
    jax.config.update("jax_compilation_cache_dir", os.environ["JAXGIBBS_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

    def model() -> None:
        assert case.numpyro is not None
        values = case.numpyro(case.data)
        for name in case.monitor:
            numpyro.deterministic(f"kept {name}", values[name])

    kernel = numpyro.infer.NUTS(model, dense_mass=dense)
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=1000, num_samples=1000, num_chains=4, progress_bar=False)
    mcmc.run(jax.random.PRNGKey(1))
    jax.block_until_ready(mcmc.get_samples())


def waits(library: str, name: str, dense: bool = False) -> list[float]:
    job, seconds = {"library": library, "name": name, "dense": dense}, []
    with tempfile.TemporaryDirectory() as cache:
        for _ in ("cold", "cached"):
            began = time.perf_counter()
            tools.in_fresh_process(__file__, job, JAXGIBBS_CACHE_DIR=cache)
            seconds.append(time.perf_counter() - began)
    return seconds


def _row(name: str, library: str, run: Run, ours: Run, wait: list[float]) -> None:
    ratio, apart = f"{ours.rate / run.rate:.1f}x" if run.rate else "", tools.distance(ours.statistics, run.statistics)
    versus = f"{'':9} {'':6}" if run is ours else f"{ratio:>9} {apart:6.1f}"
    figures = f"{run.rate:12,.1f} {run.ess:8,.0f} {versus} {f'{run.off:.1f}' if run.off else '':>6}"
    seconds = " ".join(f"{x:8.1f}" for x in wait)
    print(f"{name:24} {library:9} {run.setting:12} {figures} {seconds}".rstrip(), flush=True)


def race(name: str, options: argparse.Namespace) -> dict[str, float]:
    """Prints the rows of a case, and returns how many times better jaxgibbs is than each peer."""
    small, least = name in CORE, options.least
    case, seconds = load(name), options.seconds or (1.5 if small else 10)
    wait = [] if options.no_waits else waits("jaxgibbs", name)
    ours, cells, default_ess = run_jaxgibbs(case, seconds, least)
    _row(name, "jaxgibbs", ours, ours, wait)
    found = {}
    if tools.has_jags() and not options.no_jags:
        runs = [run_jags(case, cells, seconds, least, module) for module in case.modules]
        jags = max(runs, key=lambda run: run.rate)
        _row("", "JAGS", jags, ours, [jags.setup + default_ess / jags.rate] if wait else [])
        found["JAGS"] = ours.rate / jags.rate
    best = []
    if case.numpyro and not options.no_numpyro:
        runs = [run_numpyro(case, cells, seconds, least, dense, small) for dense in case.dense]
        best.append(nuts := max(runs, key=lambda run: run.rate))
        # NumPyro needs minutes for a first fit of a large case.
        theirs = waits("numpyro", name, nuts.setting == "dense") if wait and small else []
        _row("", "NumPyro", nuts, ours, theirs)
        found |= {"sooner": theirs[0] / wait[0]} if theirs else {}
    if case.numpyro and not options.no_nutpie:
        best.append(nuts := max(run_nutpie(name, case, cells, seconds, least, small), key=lambda run: run.rate))
        _row("", "nutpie", nuts, ours, [])
    if best:
        fastest = max(best, key=lambda run: run.rate)
        apart = max(max(run.off, tools.distance(ours.statistics, run.statistics)) for run in best)
        found |= {NUTS: ours.rate / fastest.rate, "apart": apart, "ess": fastest.ess}
    return found


def targets(results: dict[str, dict[str, float]]) -> dict[str, bool]:
    def column(names: Iterable[str], key: str) -> list[float]:
        return [results[name][key] for name in names if key in results.get(name, ())]

    met = {}
    for (group, peer), (mean, least) in GOALS.items():
        if ratios := column(GROUPS[group], peer):
            average = geometric_mean(ratios) if min(ratios) else 0
            text = f"{group}: {average:.1f}x the rate of {peer} in the geometric mean (target {mean}x)"
            met[f"{text}, at least {min(ratios):.1f}x (target {least}x)"] = average >= mean and min(ratios) >= least
    if sooner := column(CORE, "sooner"):
        met[f"core: the cold wait is at most {1 / min(sooner):.2f} of NumPyro's (target 1)"] = min(sooner) >= 1
    if apart := max(column(results, "apart"), default=0):
        text = f"the means of NUTS are within {apart:.1f} standard errors of jaxgibbs's and the reference's"
        met[f"{text} (target {AGREES:g})"] = apart <= AGREES
    if ess := column(results, "ess"):
        met[f"the rates of {NUTS} rest on an ESS of {min(ess):,.0f} or more (target {LEAST_ESS})"] = (
            min(ess) >= LEAST_ESS
        )
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names_help = "core (the default), field, hard, nuts (all that NumPyro and nutpie have), or cases such as field/cjs"
    parser.add_argument("names", nargs="*", help=names_help)
    parser.add_argument("--seconds", type=float, help="rough length of each timed run (core: 1.5, others: 10)")
    parser.add_argument("--least", type=int, default=500, help="the peers' warm-up, and their least draws per chain")
    parser.add_argument("--no-jags", action="store_true", help="leave out JAGS")
    parser.add_argument("--no-numpyro", action="store_true", help="leave out NumPyro")
    parser.add_argument("--no-nutpie", action="store_true", help="leave out nutpie")
    parser.add_argument("--no-waits", action="store_true", help="leave out the waits for a first fit")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        first_fit(**options.worker)
        print("null")
        return 0
    names = [name for given in options.names or ["core"] for name in GROUPS.get(given, (given,))]
    if unknown := set(names) - {*CORE, *FIELD, *HARD}:
        parser.error(f"there is no case {min(unknown)}")

    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    jax.config.update("jax_enable_x64", True)
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("nutpie", "pymc") if not options.no_nutpie]
    print(", ".join([tools.machine(), *versions]))
    if not options.no_jags and not tools.has_jags():
        print("JAGS is left out: it needs R with rjags (apt-get install jags r-cran-rjags).")
    print("ratio: jaxgibbs's rate over the peer's.")
    print("apart, off: the largest difference of means from jaxgibbs's and from the reference's, in standard errors.")
    figures = f"{'ESS/s':>12} {'ESS':>8} {'ratio':>9} {'apart':>6} {'off':>6} {'cold s':>8} {'cached s':>8}"
    print(f"{'':34} {'setting':12} {figures}")
    return tools.verdict(targets({name: race(name, options) for name in names}), options.check)


if __name__ == "__main__":
    sys.exit(main())
