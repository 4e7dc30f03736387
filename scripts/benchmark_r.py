#!/usr/bin/env python3
"""The R package beside JAGS. It needs R, rjags and jagsUI, and installs the package in a temporary library.

Wait: seconds from starting R to the printed summary of one jagsUI script for the occupancy model, with and without the
line that switches it. Each side's n.iter grows until coda's least ESS is 1,000, and only that last run is timed.
jaxgibbs is timed with an empty and then a filled compilation cache, and JAGS with its chains in turn and in parallel.

Transfer: seconds for coda.samples to bring 10 million draws that cost almost nothing to make, beside writeBin and
readBin of as many numbers. Each is the median of five.
"""

from __future__ import annotations

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import benchmark_tools as tools
from benchmark_cases import load

from jaxgibbs.clients.r.install import install

ESS, CHAINS, BURN_IN, FIRST_DRAWS = 1000, 4, 500, 300

_FIT = """
{switch}
read <- function(path) {{ values <- new.env(); sys.source(path, values); as.list(values) }}
set.seed(1)
fit <- jagsUI::jags(read("data.R"), function() read("inits.R"), readLines("monitor"), "model.bug", n.chains = {chains},
                    n.burnin = {burn_in}, n.iter = {burn_in} + {draws}, parallel = {parallel}, n.cores = {cores})
print(fit)
printed <- as.numeric(Sys.time())
cat("\\n", format(printed, digits = 15), min(coda::effectiveSize(fit$samples)))
"""

_TRANSFER = """
code <- "model {{ y ~ dnorm(mu, 1); mu ~ dnorm(0, 1); for (i in 1:{cells}) {{ x[i] <- mu + i }} }}"
model <- jaxgibbs::jags.model(textConnection(code), list(y = 1), n.chains = 4, quiet = TRUE)
seconds <- function(task) median(replicate(5, system.time(task())[["elapsed"]]))
x <- runif(1e7)
cat(seconds(function() jaxgibbs::coda.samples(model, "x", 1e7 / 4 / {cells})),
    seconds(function() {{ path <- tempfile(); writeBin(x, path); readBin(path, "double", 1e7); unlink(path) }}))
"""


def run_r(code: str, folder: Path, cache: str) -> list[float]:
    """The numbers on the last line that it prints."""
    (folder / "script.R").write_text(code)
    libraries = os.pathsep.join(filter(None, [str(folder / "library"), os.environ.get("R_LIBS")]))
    environment = os.environ | {"R_LIBS": libraries, "JAXGIBBS_CACHE_DIR": str(folder / cache)}
    done = subprocess.run(["Rscript", "script.R"], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return [float(word) for word in done.stdout.splitlines()[-1].split()]


def wait(folder: Path, label: str, draws: int, *, parallel: bool = False, cache: str = "") -> tuple[float, int]:
    """The seconds of the first run that reaches the ESS, and its draws. A try gets a new cache unless one is named."""
    switch = "jaxgibbs::use_jaxgibbs()" if label.startswith("jaxgibbs") else ""
    settings = {"chains": CHAINS, "burn_in": BURN_IN, "cores": min(tools.CORES, CHAINS), "switch": switch}
    while True:
        code, began = _FIT.format(draws=draws, parallel=str(parallel).upper(), **settings), time.time()
        printed, ess = run_r(code, folder, cache or f"cache {draws}")
        print(f"{label}: n.iter {BURN_IN + draws:,}, least ESS {ess:,.0f}, {printed - began:.1f} s", flush=True)
        if ess >= ESS:
            return printed - began, draws
        draws = math.ceil(1.1 * draws * ESS / ess)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--without-jags", action="store_true", help="time only jaxgibbs")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    options, case, targets = parser.parse_args(), load("field/occupancy"), {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        install(folder / "library")
        for cells in (5, 1000):
            ours, file = run_r(_TRANSFER.format(cells=cells), folder, "transfer")
            print(f"10 million draws of {cells:,} nodes: {ours:.2f} s, and {file:.2f} s as a binary file", flush=True)
            targets[f"draws of {cells:,} nodes cost at most twice the file"] = ours <= 2 * file
        files = {"model.bug": case.code, "monitor": "\n".join([*case.monitor, ""])}
        for path, text in (
            files | {"data.R": tools.r_dump(case.data), "inits.R": tools.r_dump(case.inits or {})}
        ).items():
            (folder / path).write_text(text)
        first, draws = wait(folder, "jaxgibbs, first run", FIRST_DRAWS)
        again = wait(folder, "jaxgibbs, repeated", draws, cache=f"cache {draws}")[0]
        if not options.without_jags:
            parallel, draws = wait(folder, "JAGS, parallel", FIRST_DRAWS, parallel=True)
            serial = wait(folder, "JAGS", draws)[0]
            for label, theirs in (("JAGS", serial), ("parallel JAGS", parallel)):
                print(
                    f"{theirs / first:.1f} times sooner than {label} at first, {theirs / again:.1f} times when repeated"
                )
            targets["the same script is 10 times sooner on its first run"] = serial >= 10 * first
    return tools.verdict(targets, options.check)


if __name__ == "__main__":
    sys.exit(main())
