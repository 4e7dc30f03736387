"""Fits a logistic mixed model of 500,000 rows and 20,000 groups until its top-level parameters have an ESS of 400.

Exits non-zero if that takes 4 GB of memory or more, or if the ESS is not reached.
"""

from __future__ import annotations

import argparse
import resource
import sys
import time

import numpy as np

import jaxgibbs as jg

CODE = """model {
  for (i in 1:n) {
    logit(p[i]) <- b0 + inprod(x[i, ], b) + u[group[i]]
    y[i] ~ dbern(p[i])
  }
  for (j in 1:groups) { u[j] ~ dnorm(0, pow(sd.group, -2)) }
  b0 ~ dnorm(0, 0.001)
  for (k in 1:5) { b[k] ~ dnorm(0, 0.001) }
  sd.group ~ dunif(0, 10)
}"""
TARGET_ESS, MOST_GB = 400, 4


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--groups", type=int, default=20_000)
    args = parser.parse_args()

    rng = np.random.default_rng(1)
    x, group = rng.normal(size=(args.rows, 5)), rng.integers(args.groups, size=args.rows)
    predictor = -1 + x @ [0.5, -0.3, 0.2, 0.0, 0.8] + rng.normal(0, 0.7, args.groups)[group]
    y = rng.random(args.rows) < 1 / (1 + np.exp(-predictor))

    start = time.perf_counter()
    model = jg.Model(CODE, {"n": args.rows, "groups": args.groups, "x": x, "group": group + 1, "y": y})
    fit = model.sample(draws=300, warmup=500, until_ess=TARGET_ESS, monitor=["b0", "b", "sd.group"], seed=1)
    seconds, table = time.perf_counter() - start, jg.summary(fit)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    ess = table["ess_bulk"].min()
    print(table.round(3))
    print(f"least ESS {ess:.0f} from 4 x {fit.attrs['draws']} draws in {seconds:.0f} s, peak memory {gigabytes:.2f} GB")
    return int(ess < TARGET_ESS or gigabytes >= MOST_GB)


if __name__ == "__main__":
    sys.exit(main())
