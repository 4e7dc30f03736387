"""Times the calls that score and compare models, on small and large data, each size in a fresh process.

    python scripts/benchmark_scores.py [--rows 100 100000] [--models normal logit] [--check]

The compilation cache starts empty. Cross-validation has a process of its own, so it is as cold as the fit that it is
held against. The log-likelihood and the replicates of the fitted rows are of as many draws as fill 400 MB at most.
The batch has 1,000 data sets, or as many as make 100,000 rows but at least 2.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from benchmark_tools import in_fresh_process, verdict

import jaxgibbs as jg

PRIORS = "a ~ dnorm(0, 0.01); for (j in 1:3) { b[j] ~ dnorm(0, 0.01) }"
MODELS = {
    "normal": f"for (i in 1:N) {{ y[i] ~ dnorm(a + inprod(x[i, ], b), tau) }}; tau ~ dgamma(1, 1); {PRIORS}",
    "logit": f"for (i in 1:N) {{ y[i] ~ dbern(ilogit(a + inprod(x[i, ], b))) }}; {PRIORS}",
}
FOLDS, FIT = "kfold(10)", "sample"


def responses(name: str, x: np.ndarray, sets: tuple[int, ...] = ()) -> np.ndarray:
    latent = x @ [1.0, -0.5, 0.0] + np.random.default_rng(2).logistic(size=(*sets, len(x)))
    return latent if name == "normal" else 1.0 * (latent > 0)


def work(name: str, rows: int, folds: bool, folder: str) -> dict[str, tuple[float, float]]:
    """The wall and CPU seconds of each call."""
    x, times = np.random.default_rng(1).normal(size=(rows, 3)), {}
    code, data = f"model {{ {MODELS[name]} }}", {"N": rows, "x": x, "y": responses(name, x)}

    def timed(label: str, call: Callable[[], Any]) -> Any:
        wall, cpu = time.perf_counter(), time.process_time()
        result = call()
        times[label] = time.perf_counter() - wall, time.process_time() - cpu
        return result

    if folds:
        assert timed(FOLDS, lambda: jg.Model(code, data).kfold(10, progress=False)).converged
        return times
    fit = timed(FIT, lambda: jg.Model(code, data).sample(seed=1, progress=False))
    model, some = jg.Model(code, data), fit.isel(draw=slice(max(1, 5 * 10**7 // (4 * rows))))
    timed("log_likelihood", lambda: model.log_likelihood(some))
    timed("log_likelihood, held out", lambda: model.log_likelihood(some, data | {"x": x[::-1]}))
    timed("predict", lambda: model.predict(some))
    timed("log_prior", lambda: model.log_prior(fit))
    timed("dic", lambda: model.dic(fit))
    timed("marginal_likelihood", lambda: model.marginal_likelihood(fit))
    timed("report", lambda: model.report(fit, Path(folder, "report.html")))
    timed("sample(fixed=), 100 draws", lambda: model.sample(25, 25, fixed={"a": 0}, progress=False))
    batch = {"y": responses(name, x, (min(1000, max(2, 10**5 // rows)),))}
    many = timed("sample_batch, 200 draws", lambda: model.sample_batch(batch, 50, 50, progress=False))
    for call in (model.predict, model.log_likelihood, model.dic):
        timed(f"{call.__name__} of the batch", lambda call=call: call(many))  # type: ignore[misc]
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 100_000])
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=["normal"])
    parser.add_argument("--check", action="store_true", help="fail if a target is missed")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        warnings.simplefilter("ignore", jg.ConvergenceWarning)  # of the short runs
        print(json.dumps(work(**json.loads(options.worker))))
        return 0
    targets = {}
    for name in options.models:
        for rows in options.rows:
            times: dict[str, tuple[float, float]] = {}
            for folds in (False, True):
                with tempfile.TemporaryDirectory() as folder:
                    job = {"name": name, "rows": rows, "folds": folds, "folder": folder}
                    times |= in_fresh_process(__file__, job, JAXGIBBS_CACHE_DIR=folder)
            print(f"{f'{name}, {rows:,} rows':32}  wall s   CPU s")
            print(*(f"  {label:30}{wall:8.2f}{cpu:8.2f}" for label, (wall, cpu) in times.items()), sep="\n", flush=True)
            ratio = times[FOLDS][0] / times[FIT][0]
            targets[f"{name}, {rows:,} rows: ten folds take {ratio:.1f} times one cold fit, and may take 4"] = (
                ratio <= 4
            )
    return verdict(targets, options.check)


if __name__ == "__main__":
    sys.exit(main())
