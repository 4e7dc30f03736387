"""Simulated mixed models, each in BUGS and as lme4 writes it."""

from __future__ import annotations

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

SMALL = 600  # rows of the data sets whose figures the tests store

LINEAR = """model {
  for (i in 1:N) { y[i] ~ dnorm(b[1] + u[g[i], 1] + (b[2] + u[g[i], 2]) * x[i], tau) }
  for (j in 1:G) { u[j, 1:2] ~ dmnorm(zero[], Omega[, ]) }
  for (k in 1:2) { b[k] ~ dnorm(0, 1.0E-6); zero[k] <- 0; for (l in 1:2) { R[k, l] <- equals(k, l) } }
  Omega[1:2, 1:2] ~ dwish(R[, ], 3)
  Sigma[1:2, 1:2] <- inverse(Omega[, ])
  tau ~ dgamma(0.001, 0.001)
  spread[1] <- sqrt(Sigma[1, 1]); spread[2] <- sqrt(Sigma[2, 2])
  spread[3] <- Sigma[1, 2] / (spread[1] * spread[2]); spread[4] <- 1 / sqrt(tau)
}"""
CROSSED = """model {
  for (i in 1:N) { logit(p[i]) <- b[1] + b[2] * x[i] + u[g[i]] + v[h[i]]; y[i] ~ dbern(p[i]) }
  for (j in 1:G) { u[j] ~ dnorm(0, 1 / spread[1]^2) }
  for (j in 1:H) { v[j] ~ dnorm(0, 1 / spread[2]^2) }
  for (k in 1:2) { b[k] ~ dnorm(0, 0.01); spread[k] ~ dunif(0, 10) }
}"""
GROUPED = """model {
  for (i in 1:N) { logit(p[i]) <- u[g[i]] + b[2] * x[i]; y[i] ~ dbern(p[i]) }
  for (j in 1:G) { u[j] ~ dnorm(b[1], tau) }
  for (k in 1:2) { b[k] ~ dnorm(0, 0.01) }
  tau ~ dgamma(0.001, 0.001)
  spread <- 1 / sqrt(tau)
}"""

_TIGHT = 'optimizer = "bobyqa", optCtrl = list(rhoend = 1e-9)'
_R = """suppressMessages(library(lme4)); d <- read.csv("{path}")
seconds <- sum(system.time(fit <- {call})[1:2])
show <- function(x) paste0("[", paste(sprintf("%.8g", x), collapse = ", "), "]")
effects <- ranef(fit, condVar = TRUE)$g
cat(sprintf('{{"b": %s, "se": %s, "spread": %s, "modes": %s, "deviations": %s, "log_likelihood": %.6f, "aic": %.6f,
"seconds": %f}}', show(fixef(fit)), show(sqrt(diag(as.matrix(vcov(fit))))), show(as.data.frame(VarCorr(fit))$sdcor),
show(effects[1:3, 1]), show(sqrt(attr(effects, "postVar")[1, 1, 1:3])), logLik(fit), AIC(fit), seconds))"""


@dataclass(frozen=True)
class Mixed:
    """`b` are the coefficients, and `spread` the standard deviations and correlations in lme4's order."""

    code: str
    formula: str
    points: int | None = None  # for glmer; None is lmer

    def simulate(self, rows: int, seed: int = 1) -> pd.DataFrame:
        """With a generator whose stream NumPy has frozen."""
        rng = np.random.RandomState(seed)
        groups, others = max(rows // (10 if rows < 10_000 else 50), 2), max(round(rows**0.4), 2)
        g, h, x = np.arange(rows) % groups, rng.permutation(rows) % others, rng.normal(size=rows).round(4)
        u, v = rng.normal(size=(2, groups)), 0.6 * rng.normal(size=others)
        line = -0.4 + 0.7 * x + u[0, g] + v[h] * ("| h" in self.formula)
        if self.points is None:
            y = (line + (0.3 * u[0, g] + 0.5 * u[1, g]) * x + 0.8 * rng.normal(size=rows)).round(4)
        else:
            y = 1 * (rng.uniform(size=rows) < special.expit(line))
        table = pd.DataFrame({"y": y, "x": x, "g": g + 1, "h": h + 1})
        return table if "| h" in self.formula else table.drop(columns="h")

    def data(self, table: pd.DataFrame) -> dict[str, Any]:
        sizes = {name.upper(): table[name].max() for name in "gh" if name in table}
        return {**{name: table[name].to_numpy() for name in table}, "N": len(table), **sizes}

    def in_lme4(self, table: pd.DataFrame, tight: bool = True) -> dict[str, Any]:
        """Its figures, and the CPU seconds of the fit alone."""
        if self.points is None:
            call = f"lmer({self.formula}, d, REML = FALSE" + f", control = lmerControl({_TIGHT})" * tight
        else:
            call = f"glmer({self.formula}, d, binomial, nAGQ = {self.points}"
            call += f", control = glmerControl({_TIGHT}, tolPwrss = 1e-13)" * tight
        with tempfile.TemporaryDirectory() as folder:
            table.to_csv(path := Path(folder, "data.csv"), index=False)
            script = _R.format(path=path.as_posix(), call=call + ")")
            done = subprocess.run(["Rscript", "-"], input=script, capture_output=True, text=True, check=True)
        return json.loads(done.stdout)


MODELS = {
    "linear": Mixed(LINEAR, "y ~ x + (x | g)"),
    "crossed": Mixed(CROSSED, "y ~ x + (1 | g) + (1 | h)", 1),
    "quadrature": Mixed(GROUPED, "y ~ x + (1 | g)", 25),
}
