"""Runs in `stored/1` of models whose text and data the release that wrote them understood otherwise than today's."""

import numpy as np

RUN = {"draws": 20, "warmup": 20, "chains": 2, "seed": 7, "progress": False, "check_convergence": False}

# `a` has the mean of the simulated steps as its posterior mean, with an sd of 0.005. The second data set is invalid.
SIMULATED = """var y[5];
data {
  drift ~ dnorm(0, 1)
  y[1] <- first
  for (t in 2:5) { y[t] ~ dnorm(y[t - 1] + drift, precision) }
}
model {
  for (t in 2:5) { y[t] ~ dnorm(y[t - 1] + a, 10000) }
  a ~ dnorm(0, 0.0001)
}"""
START = {"first": 0, "precision": 1}
STARTS = {"first": np.array([0.0, 100, 200]), "precision": np.array([0.01, -1, 0.1])}
KILLED_AT = 30  # the sweep at which `simulated.checkpoint` ends

RANGE = "model { for (i in 1 : n + k) { y[i] ~ dnorm(a, 1) }  a ~ dnorm(0, 0.01) }"
ROWS = {"n": 3, "k": 2, "y": [50, 50, 0, 0, 0]}

# Team a never plays at home, so the two columns have other codes each on its own than together.
TEAMS = "model { for (i in 1:6) { y[i] ~ dnorm(u[home[i]] - u[away[i]], 1) }  for (j in 1:3) { u[j] ~ dnorm(0, 1) } }"
GAMES = {"y": [1, 2, -1, 0.5, 3, 0], "home": list("cbbcbc"), "away": list("aacbcb")}
