"""The runs whose fits and checkpoints lie in `stored/`, as each release wrote them."""

import numpy as np

QUIET = {"progress": False, "check_convergence": False}

# A Gaussian block, a conjugate draw, a gradient block and summed-out states. `z` is not monitored.
CODE = """model {
  for (i in 1:6) {
    y[i] ~ dnorm(a + b * x[i], tau)
    z[i] ~ dbern(psi)
    seen[i] ~ dpois(z[i] * exp(rate))
  }
  a ~ dnorm(0, 0.01)  b ~ dnorm(0, 0.01)  tau ~ dgamma(3, 1)
  psi ~ dbeta(2, 2)  rate ~ dnorm(0, 1)
  at.mean <- a + b * mean(x[])
}"""
DATA = {"x": [1, 2, 3, 4, 5, 6], "y": [11.2, 9.1, np.nan, 5.2, 2.8, 1.1], "seen": [0, 3, 5, 0, 2, 4]}
MONITOR = ["a", "b", "tau", "psi", "rate", "at.mean", "y"]
RUN = {"draws": 40, "warmup": 100, "chains": 2, "thin": 2, "seed": 7, "monitor": MONITOR, **QUIET}

# The second data set is invalid, and the third has other cells missing.
BATCH = {
    "y": [DATA["y"], DATA["y"], [np.nan, 29.0, 27.2, 24.9, 23.1, 20.8]],
    "seen": [DATA["seen"], [0, -1, 0, 0, 0, 0], [1, 1, 0, 0, 0, 2]],
}

# By the name of the file: the sweep at which the run was killed, and its settings. `extended` continues `finished`.
KILLED = {
    "in_warm_up": (50, {}),
    "at_a_draw": (140, {}),
    "between_draws": (141, {}),
    "float32": (140, {"precision": "float32"}),
    "batch": (140, {}),
    "summary_only": (140, {"summary_only": True}),
    "extended": (200, {}),
}
