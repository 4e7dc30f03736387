"""Times studies and uneven batches, in Python and on the command line, at few and at many rows."""

import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer

import jaxgibbs as jg
from jaxgibbs.cli.console import application, run

CODE = """model {
  for (i in 1:N) { y[i] ~ dnorm(a + b * (x[i] - mean(x[])) / sd(x[]), tau) }
  a ~ dnorm(0, 1.0E-4)
  b ~ dnorm(0, 1.0E-4)
  tau ~ dgamma(0.01, 0.01)
}"""
TRUTH = {"a": 1, "b": 0.2, "tau": 1}

app = application()


def table_of(rows: int) -> pd.DataFrame:
    """Its data sets have many different sizes."""
    rng = np.random.default_rng(1)
    x, sets = rng.normal(size=rows), max(round(rows**0.5), 2)
    site = rng.choice(sets, rows, p=np.arange(sets, 2 * sets) / np.arange(sets, 2 * sets).sum())
    return pd.DataFrame({"site": site + 1, "x": x, "y": 1 + 0.2 * x + rng.normal(size=rows)})


def calls(rows: int, replicates: int, folder: Path) -> dict[str, tuple[Callable[[], object], str]]:
    """Each call in Python, with the command that does the same."""
    long = table_of(rows)
    long.to_csv(folder / "long.csv", index=False)
    long[["x", "y"]].to_csv(folder / "one.csv", index=False)
    long[["x"]][:100].to_csv(folder / "new.csv", index=False)
    (folder / "model.bug").write_text(CODE)
    model, fits = jg.Model(CODE, [long[["x", "y"]], {"N": rows}]), []
    one, truth = f"--data one.csv --set N={rows}", " ".join(f"--truth {name}={x}" for name, x in TRUTH.items())
    return {
        "sample": (lambda: fits.append(model.sample(seed=1, progress=False)), f"sample model.bug {one} --out fit.nc"),
        "predict 100 rows": (
            lambda: jg.summary(model.predict(fits[0], {"N": 100, "x": long["x"][:100]}), group="predictions"),
            f"predict model.bug fit.nc {one} --new new.csv",
        ),
        f"sample {long['site'].nunique()} data sets": (
            lambda: jg.summary(model.sample_batch(long, by="site", seed=1, progress=False)),
            "sample model.bug --data long.csv --by site",
        ),
        "optimize those": (
            lambda: model.optimize_batch(long, by="site").table(),
            "optimize model.bug --data long.csv --by site",
        ),
        f"study of {replicates} replicates": (
            lambda: model.study(TRUTH, replicates, progress=False).table(),
            f"study model.bug {one} {truth} --replicates {replicates}",
        ),
    }


@app.command()
def main(
    rows: Annotated[list[int] | None, typer.Option(help="May be repeated. By default 100 and 100,000.")] = None,
    commands: Annotated[bool, typer.Option(help="Time the command line too.")] = True,
) -> None:
    """Print the seconds of each call, with its compilation unless the cache has that. A command runs after its call."""
    warnings.simplefilter("ignore", jg.ConvergenceWarning)
    print(f"{'rows':>7}  {'call':<26}{'Python':>8}{'its CPU':>9}{'command':>9}")
    for count in rows or [100, 100_000]:
        with tempfile.TemporaryDirectory() as folder:
            replicates = int(np.clip(2 * 10**6 // count, 2, 1000))
            for name, (call, line) in calls(count, replicates, Path(folder)).items():
                start, cpu = time.perf_counter(), time.process_time()
                call()
                between, cpu = time.perf_counter(), time.process_time() - cpu
                text = f"{count:>7}  {name:<26}{between - start:>8.1f}{cpu:>9.1f}"
                if commands:
                    done = subprocess.run(
                        [sys.executable, "-m", "jaxgibbs", *line.split()], cwd=folder, capture_output=True
                    )
                    text += f"{time.perf_counter() - between:>9.1f}" if done.stdout else f"  {done.stderr.decode()}"
                print(text, flush=True)


if __name__ == "__main__":
    run(app)
