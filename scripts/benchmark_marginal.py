"""Holds the marginal MLE against lme4's, and times it beside lme4 at 100 and at 100,000 rows. It needs R with lme4.

Times are CPU seconds in a fresh process with an empty cache, so they include compilation. Python's include importing
jaxgibbs and building the model, and the command's are of the whole process. lme4's are of the fit alone, with its
default tolerances. `--figures` prints lme4's figures as the tests store them.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from mixed_models import MODELS, SMALL

LARGE = 100_000


def worker(job: dict[str, str | int]) -> dict[str, float]:
    mixed = MODELS[str(job["name"])]
    data, began = mixed.data(mixed.simulate(int(job["rows"]))), time.process_time()
    import jaxgibbs as jg

    model = jg.Model(mixed.code, data)
    best, fitted = model.optimize("marginal"), time.process_time()
    model.predict(best, {name: x[:100] if np.ndim(x) else x for name, x in data.items() if name != "y"} | {"N": 100})
    return {"fit": fitted - began, "predict": time.process_time() - fitted, "log_likelihood": best.log_likelihood}


def command(name: str, rows: int, folder: Path) -> float:
    mixed, table = MODELS[name], MODELS[name].simulate(rows)
    (folder / "model.bug").write_text(mixed.code)
    table.to_csv(folder / "data.csv", index=False)
    sizes = [f"--set={key}={x}" for key, x in mixed.data(table).items() if not np.ndim(x)]
    words = ["optimize", f"{folder}/model.bug", "--data", f"{folder}/data.csv", *sizes, "--kind", "marginal"]
    before, environment = os.times(), os.environ | {"JAXGIBBS_CACHE_DIR": str(folder / "command")}
    subprocess.run([sys.executable, "-m", "jaxgibbs", *words], env=environment, check=True, capture_output=True)
    return sum(os.times()[2:4]) - sum(before[2:4])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    parser.add_argument("--figures", action="store_true")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(worker(json.loads(options.worker))))
        return 0
    figures = {name: mixed.in_lme4(mixed.simulate(SMALL)) for name, mixed in MODELS.items()}
    if options.figures:
        print(json.dumps({name: {k: x for k, x in own.items() if k != "seconds"} for name, own in figures.items()}))
        return 0
    from benchmark_tools import in_fresh_process, verdict

    import jaxgibbs as jg

    targets = {}
    for name, mixed in MODELS.items():
        best, theirs = jg.Model(mixed.code, mixed.data(mixed.simulate(SMALL))).optimize("marginal"), figures[name]
        ours = {"b": best.values["b"], "spread": best.values["spread"], "log_likelihood": best.log_likelihood}
        gap = max(np.abs(x - np.array(theirs[key])).max() for key, x in ours.items())
        targets[f"{name} ({best.method}) equals lme4 to 1e-4: {gap:.1e}"] = gap < 1e-4
    print(f"{'model':12}{'rows':>8}{'Python':>9}{'predict':>9}{'command':>9}{'lme4':>9}  log-likelihood less lme4's")
    for name, mixed in MODELS.items():
        for rows in (100, LARGE):
            with tempfile.TemporaryDirectory() as folder:
                found = in_fresh_process(__file__, {"name": name, "rows": rows}, JAXGIBBS_CACHE_DIR=f"{folder}/python")
                whole = command(name, rows, Path(folder))
            theirs = mixed.in_lme4(mixed.simulate(rows), tight=False)
            times = "".join(f"{x:9.1f}" for x in (found["fit"], found["predict"], whole, theirs["seconds"]))
            print(f"{name:12}{rows:8}{times}  {found['log_likelihood'] - theirs['log_likelihood']:.1e}", flush=True)
            if rows == LARGE and mixed.points:
                ratio = theirs["seconds"] / found["fit"]
                targets[f"{name} is twice as fast as glmer on {rows} rows: {ratio:.1f} times"] = ratio >= 2
    return verdict(targets, options.check)


if __name__ == "__main__":
    sys.exit(main())
