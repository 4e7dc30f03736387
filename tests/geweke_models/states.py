"""Finite discrete unknowns, summed out or enumerated."""

import numpy as np

from geweke_models.tools import awkward, choose, model, pick, planted, wrap
from jaxgibbs.analysis import discrete, elimination, nested_sums, partial_evaluation, thresholds
from jaxgibbs.analysis.unseen_units import UnseenUnits
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph import depends
from jaxgibbs.mcmc import metric
from jaxgibbs.numerics import forward
from jaxgibbs.planner.policy import discrete as policy
from jaxgibbs.planner.policy import parents
from jaxgibbs.planner.redraw import Redraw
from jaxgibbs.planner.rules import enumeration, gradient
from jaxgibbs.planner.update import Move


@awkward.register
def _(own: enumeration.Coupling, rng):
    return enumeration.Coupling(np.array(0.5))


@model(
    """psi ~ dbeta(2, 2); p ~ dunif(0, 1); tau ~ dgamma(3, 3)
    for (i in 1:4) {
      z[i] ~ dbern(psi); y[i] ~ dbin(z[i] * p, 2)
      e[i] ~ dnorm(z[i], tau); extra[i] ~ dpois(exp(e[i] / 2))
    }""",
    ["with z summed out", "exact draw among 2 values"],
)
def occupancy(rng, n):
    psi, p, tau = rng.beta(2, 2, (n, 1)), rng.uniform(size=(n, 1)), rng.gamma(3, 1 / 3, (n, 1))
    z = rng.binomial(1, psi, (n, 4))
    e = rng.normal(z, tau**-0.5)
    observed = {"y": rng.binomial(2, z * p), "extra": rng.poisson(np.exp(e / 2))}
    return {}, {"psi": psi, "p": p, "tau": tau, "z": z, "e": e}, observed


@model(
    """for (k in 1:3) { A[k, 1:3] ~ ddirch(W[k, ]); m[k] ~ dnorm(k, 2) }
    for (i in 1:4) {
      z[i, 1] ~ dcat(c(3, 1, 1))
      for (t in 2:last[i]) { z[i, t] ~ dcat(A[z[i, t - 1], ]) }
      for (t in 1:last[i]) { y[i, t] ~ dnorm(m[z[i, t]], 1) }
    }""",
    ["with z summed out", "forward filtering"],
)
def chains(rng, n):
    """Their lengths differ so much that several share a lane."""
    weights, last = np.array([[3.0, 1, 1], [1, 1, 4], [3, 1, 2]]), np.array([5, 1, 2, 3])
    moves, m = np.stack([rng.dirichlet(row, n) for row in weights], 1), rng.normal([1, 2, 3], 2**-0.5, (n, 3))
    z = [choose(rng, np.broadcast_to([3, 1, 1], (n, 4, 3)))]
    while len(z) < 5:
        z.append(choose(rng, pick(moves, z[-1])))
    z = np.stack(z, -1)
    y = np.where(np.arange(5) < last[:, None], rng.normal(pick(m, z)), np.nan)
    return {"W": weights, "last": last}, {"A": moves, "m": m, "z": z}, {"y": y}


@model(
    """p ~ dbeta(2, 2)
    for (i in 1:3) {
      z[i] ~ dbern(p); for (j in 1:2) { w[i, j] ~ dbin(0.3 + 0.4 * z[i], size[i]) }
      y[i] ~ dnorm(w[i, 1] - p * w[i, 2] + z[i], 2)
    }
    for (i in 4:5) { z[i] ~ dbern(p); y[i] ~ dnorm(z[i], 1) }""",
    ["summed out", "variable elimination"],
)
def groups(rng, n):
    """The groups differ in size, and their cells in their number of values."""
    size, p = np.array([1, 2, 1]), rng.beta(2, 2, (n, 1))
    z = rng.binomial(1, p, (n, 5))
    w = rng.binomial(size[:, None], 0.3 + 0.4 * z[:, :3, None], (n, 3, 2))
    y = np.c_[rng.normal(w[..., 0] - p * w[..., 1] + z[:, :3], 2**-0.5), rng.normal(z[:, 3:])]
    return {"size": size}, {"p": p, "z": z, "w": w}, {"y": y}


@model(
    """exists ~ dbeta(3, 2); survive ~ dbeta(2, 2); catch ~ dbeta(3, 2)
    for (i in 1:4) {
      w[i] ~ dbern(exists); z[i, 1] ~ dbern(0.3)
      for (t in 2:6) { z[i, t] ~ dbern(survive * z[i, t - 1] + 0.4 * prod(1 - z[i, 1:(t - 1)])) }
      for (t in 1:6) { y[i, t] ~ dbern(w[i] * z[i, t] * catch) }
    }""",
    ["with z, w summed out", "variable elimination"],
)
def memory(rng, n):
    """A flag above a chain that remembers whether it has ever been entered."""
    exists, survive, catch = rng.beta(3, 2, (n, 1)), rng.beta(2, 2, (n, 1)), rng.beta(3, 2, (n, 1))
    w, z = rng.binomial(1, exists, (n, 4)), [rng.binomial(1, 0.3, (n, 4))]
    while len(z) < 6:
        z.append(rng.binomial(1, survive * z[-1] + 0.4 * (sum(z) == 0)))
    z = np.stack(z, -1)
    truth = {"exists": exists, "survive": survive, "catch": catch, "w": w, "z": z}
    return {}, truth, {"y": rng.binomial(1, (w * catch)[..., None] * z)}


@model(
    """exists ~ dbeta(3, 2); level ~ dnorm(0, 1); p ~ dbeta(3, 2)
    for (k in 1:4) {
      w[k] ~ dbern(exists)
      for (i in 1:3) { z[k, i] ~ dbern(w[k] * ilogit(level + i - 2)); y[k, i] ~ dbin(z[k, i] * p, 2) }
    }""",
    ["with z, w summed out", "after the flags above it"],
)
def community(rng, n):
    exists, level, p = rng.beta(3, 2, (n, 1)), rng.normal(size=(n, 1)), rng.beta(3, 2, (n, 1))
    w = rng.binomial(1, exists, (n, 4))
    z = rng.binomial(1, w[..., None] / (1 + np.exp(-level - np.arange(-1, 2)))[:, None])
    return {}, {"exists": exists, "level": level, "p": p, "w": w, "z": z}, {"y": rng.binomial(2, z * p[..., None])}


@model(
    """exists ~ dbeta(3, 2); m ~ dnorm(0, 2)
    for (k in 1:8) {
      w[k] ~ dbern(exists); a[k] ~ dnorm(m, 0.25); b[k] ~ dnorm(a[k] / 2, 1)
      for (i in 1:2) { z[k, i] ~ dbern(w[k] * ilogit(a[k])); y[k, i] ~ dbin(z[k, i] * ilogit(b[k]), 3) }
    }""",
    ["with a matrix for each of 8 units", "with a, b of the unseen units nearly integrated out"],
    patches=(
        (parents, "MOST_CANDIDATE_WORK", np.inf),
        (gradient, "_MOST_FOR_BLOCKS", np.inf),
        (metric, "is_dense", lambda size: False),
    ),
)
def unseen_species(rng, n):
    exists, m = rng.beta(3, 2, (n, 1)), rng.normal(0, 2**-0.5, (n, 1))
    w, a = rng.binomial(1, exists, (n, 8)), rng.normal(m, 2, (n, 8))
    b, z = rng.normal(a / 2), rng.binomial(1, (w / (1 + np.exp(-a)))[..., None], (n, 8, 2))
    truth = {"exists": exists, "m": m, "w": w, "a": a, "b": b, "z": z}
    return {}, truth, {"y": rng.binomial(3, z / (1 + np.exp(-b))[..., None])}


@model(
    """m ~ dnorm(0, 1); tau ~ dgamma(4, 4); p ~ dbeta(3, 2)
    for (i in 1:4) {
      u[i, 1] ~ dnorm(m, tau); u[i, 2] ~ dnorm(m + 2 * (u[i, 1] > cut[i]) - 1, 1)
      for (t in 1:2) { y[i, t] ~ dbin(p * (u[i, t] > cut[i]), 2) }
    }""",
    ["with u integrated out", "truncated normal"],
)
def thresholded(rng, n):
    """The sides of the thresholds form chains."""
    m, tau, p, cut = rng.normal(size=(n, 1)), rng.gamma(4, 1 / 4, (n, 1)), rng.beta(3, 2, (n, 1)), np.arange(4) / 2 - 1
    first = rng.normal(m, tau**-0.5, (n, 4))
    u = np.stack([first, rng.normal(m + 2 * (first > cut) - 1)], -1)
    return {"cut": cut}, {"m": m, "tau": tau, "p": p, "u": u}, {"y": rng.binomial(2, p[..., None] * (u > cut[:, None]))}


@model(
    """m ~ dnorm(0, 1); p ~ dbeta(3, 2)
    for (i in 1:4) {
      arrives[i] ~ dnorm(m, 1)
      for (t in 1:3) { y[i, t] ~ dbern(0.05 + 0.9 * p * step(date[i, t] - arrives[i])) }
    }""",
    ["with arrives integrated out", "truncated normal"],
)
def dates(rng, n):
    """Each normal has several thresholds, in no order, and some are equal."""
    m, p = rng.normal(size=(n, 1)), rng.beta(3, 2, (n, 1))
    date, arrives = np.array([[-1, 0, 1], [0.5, -0.5, 2], [0, 0, 0], [1, -2, 1]]), rng.normal(m, 1, (n, 4))
    y = rng.binomial(1, 0.05 + 0.9 * p[..., None] * (date >= arrives[..., None]))
    return {"date": date}, {"m": m, "p": p, "arrives": arrives}, {"y": y}


@model(
    """exists ~ dbeta(2, 2); rate ~ dgamma(4, 2)
    for (i in 1:4) { w[i] ~ dbern(exists); size[i] ~ dpois(rate); y[i] ~ dpois(w[i] * (0.2 + size[i])) }""",
    ["exact gamma draw, with the unused cells of size integrated out"],
)
def augmented(rng, n):
    exists, rate = rng.beta(2, 2, (n, 1)), rng.gamma(4, 1 / 2, (n, 1))
    w, size = rng.binomial(1, exists, (n, 4)), rng.poisson(rate, (n, 4))
    return {}, {"exists": exists, "rate": rate, "w": w, "size": size}, {"y": rng.poisson(w * (0.2 + size))}


@model(
    """p ~ dbeta(3, 2); present ~ dcat(c(1, 1, 1))
    for (i in 1:10) { z[i] ~ dbern(present / 4); y[i] ~ dbern(z[i] * p) }""",
    ["Hamiltonian Monte Carlo on 1 coordinate, with z summed out", "3 values, with z summed out"],
    plain=("present",),
)
def nested(rng, n):
    """Two updates sum out the same states."""
    p, present = rng.beta(3, 2, (n, 1)), rng.integers(1, 4, (n, 1))
    z = rng.binomial(1, present / 4, (n, 10))
    return {}, {"p": p, "present": present, "z": z}, {"y": rng.binomial(1, z * p)}


@model(
    "for (i in 1:10) { z[i] ~ dbern(0.4); y[i] ~ dnorm(z[i], 1) }; total ~ dnorm(sum(z), 0.5)",
    ["accepted by the densities that couple them"],
    plain=("z",),
)
def coupled(rng, n):
    z = rng.binomial(1, 0.4, (n, 10))
    return {}, {"z": z}, {"y": rng.normal(z), "total": rng.normal(z.sum(axis=1), 2**0.5)}


@model(
    """for (i in 1:6) { z[i] ~ dbin(0.4, size[i]) }
    for (i in 1:4) { y[i] ~ dnorm(z[i] + z[i + 1] - z[i + 2], 2) }""",
    ["exact draw among 4 values in 3 colours"],
    plain=("z",),
)
def coloured(rng, n):
    size = np.array([1, 3, 2, 2, 1, 3])
    z = rng.binomial(size, 0.4, (n, 6))
    return {"size": size}, {"z": z}, {"y": rng.normal(z[:, :4] + z[:, 1:5] - z[:, 2:], 2**-0.5)}


def _blind_pick(redraw, units, ev, noise):
    return redraw(units, ev.given({units._each: 0 * ev(units._each)}), noise)


def _stale_states(step, self, ev, tuning, *_):
    return Move({}, True, tuning)


def _no_coupling(init, self, *arguments):
    init(self, *arguments)
    self._coupling = g.literal(0)


planted("summed-out states not redrawn", "occupancy", "Hamiltonian", wrap(Redraw, "step", _stale_states))
planted("sum over states", "occupancy", "Hamiltonian", wrap(forward, "sum_out", lambda f, table: f(0.8 * table)))
planted("sum over paths", "chains", "Hamiltonian", wrap(forward, "sum_out_chains", lambda f, table: f(0.7 * table)))
planted("draw of states", "occupancy", "among 2", wrap(forward, "draw_states", lambda f, noise, t: f(noise, 0.5 * t)))
planted("draw of paths", "chains", "filtering", wrap(forward, "draw_chains", lambda f, noise, t: f(noise, 0.5 * t)))
planted("partial sums", "groups", "Hamiltonian", wrap(elimination, "_log_sum", lambda f, table: f(0.6 * table)))
planted("nested sums", "community", "Hamiltonian", wrap(nested_sums, "_log_add", lambda f, xp, a, b: f(xp, a - 1, b)))
planted("candidates picked blindly", "unseen_species", "unseen", wrap(UnseenUnits, "redraw", _blind_pick))
planted("unlike data shared", "memory", "Hamiltonian", wrap(partial_evaluation, "hash_columns", lambda f, t: f(0 * t)))
planted("normal tail", "thresholded", "truncated", wrap(thresholds, "normal_inverse", lambda f, *a: 0.7 * f(*a)))
planted("interval mass", "dates", "truncated", wrap(thresholds, "_log_mass", lambda f, a, b: f(a, g.apply("+", b, 9))))
planted("counts in use redrawn", "augmented", "gamma", wrap(policy, "in_use", lambda f, *a: g.apply("-", 1, f(*a))))
planted("enumeration on a wrong sum", "nested", "3 values", wrap(discrete, "_log_sum", lambda f, *a: 0.5 * f(*a)))
planted("coupling ignored", "coupled", "couple", wrap(enumeration.LooselyCoupled, "__init__", _no_coupling))
planted("neighbours of one colour", "coloured", "colours", wrap(depends, "colour", lambda f, matrix: f(matrix) // 2))
