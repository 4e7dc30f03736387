"""Unbounded counts, and unknowns with a fixed sum."""

import numpy as np

from geweke_models.tools import awkward, choose, flattened, model, planted, wrap
from jaxgibbs.analysis import count_sums, discrete, thinning
from jaxgibbs.graph import algebra
from jaxgibbs.planner.rules import exchange, filtering, regeneration, relaxation, slicing, summing, walking


@awkward.register
def _(own: summing.Blocks, rng):
    return summing.Blocks(rng.integers(5, 20, own.anchor.shape).astype(float))


@awkward.register
def _(own: filtering.Parameters, rng):
    anchor = None if own.anchor is None else rng.integers(0, 12, own.anchor.shape).astype(float)
    return filtering.Parameters(np.int32(2), anchor)


@awkward.register
def _(own: relaxation.Parameters, rng):
    held = (np.arange(own.held.size) == 2).astype(float)
    return relaxation.Parameters(awkward(own.proposal, rng), held, own.on, np.int32(2))


@awkward.register
def _(own: walking.Parameters, rng):
    return walking.Parameters(rng.uniform(0.4, 2, own.stride.shape), np.array(0.8))


@model(
    """rate ~ dgamma(6, 0.3); p ~ dbeta(3, 4)
    for (i in 1:3) { N[i] ~ dnegbin(30 / (30 + rate), 30); for (j in 1:2) { y[i, j] ~ dbin(p, N[i]) } }""",
    ["with N summed out", "within a block", "discrete slice"],
)
def counts(rng, n):
    rate, p = rng.gamma(6, 1 / 0.3, (n, 1)), rng.beta(3, 4, (n, 1))
    total = rng.negative_binomial(30, 30 / (30 + rate), (n, 3))
    return {}, {"rate": rate, "p": p, "N": total}, {"y": rng.binomial(total[..., None], p[..., None], (n, 3, 2))}


@model(
    """s ~ dbeta(6, 4); first ~ dunif(1, 12); more ~ dcat(c(1, 2, 3, 2)); N[1] <- round(first) + more
    for (t in 2:4) { S[t] ~ dbin(s, N[t - 1]); R[t] ~ dpois(2 * s); N[t] <- S[t] + R[t] }
    for (t in 1:4) { y[t] ~ dnorm(30 + N[t], 2) }""",
    ["counts as real numbers"],
)
def population(rng, n):
    s, first, more = rng.beta(6, 4, n), rng.uniform(1, 12, n), choose(rng, np.tile([1, 2, 3, 2], (n, 1)))
    survivors, recruits, total = np.zeros((3, n, 4), int)
    total[:, 0] = np.floor(first + 0.5) + more
    for t in range(1, 4):
        survivors[:, t], recruits[:, t] = rng.binomial(total[:, t - 1], s), rng.poisson(2 * s)
        total[:, t] = survivors[:, t] + recruits[:, t]
    truth = {"s": s, "first": first, "more": more, "S": survivors, "R": recruits}
    return {}, truth, {"y": rng.normal(30 + total, 0.5**0.5)}


@model(
    """for (i in 1:2) {
      a[i] ~ dpois(2); b[i] ~ dbin(0.3, 4); c[i] ~ dpois(0.5 + a[1]); whole[i] ~ dsum(a[i], b[i], c[i])
    }
    g ~ dgamma(2, 1); h ~ dnorm(0, 1); real ~ dsum(g, h)
    k[1:3] ~ dmulti(c(1, 2, 3), 6); y ~ dnorm(k[1] - k[2], 1)""",
    ["exchanges that keep each sum in 2 colours"],
)
def sums(rng, n):
    a, b = rng.poisson(2, (n, 2)), rng.binomial(4, 0.3, (n, 2))
    c, g, h = rng.poisson(0.5 + a[:, :1], (n, 2)), rng.gamma(2, size=n), rng.normal(size=n)
    k = rng.multinomial(6, np.array([1, 2, 3]) / 6, n)
    observed = {"whole": a + b + c, "real": g + h, "y": rng.normal(k[:, 0] - k[:, 1])}
    return {}, {"a": a, "b": b, "c": c, "g": g, "h": h, "k": k}, observed


@model(
    """s ~ dbeta(6, 4)
    for (i in 1:2) {
      N[i, 1] ~ dpois(20 * s)
      for (t in 2:3) { S[i, t] ~ dbin(s, N[i, t - 1]); R[i, t] ~ dpois(6 * s); N[i, t] <- S[i, t] + R[i, t] }
      for (t in 1:3) { y[i, t] ~ dnorm(N[i, t] - 60, 0.1) }
    }""",
    ["with N, S, R summed out", "paths that stay below 16", "as many sweeps"],
)
def open_population(rng, n):
    """The data are far below the counts, so the window is the narrowest, and a third of the paths leave it."""
    s = rng.beta(6, 4, (n, 1))
    survivors, recruits, total = np.zeros((3, n, 2, 3), int)
    total[..., 0] = rng.poisson(20 * s, (n, 2))
    for t in (1, 2):
        survivors[..., t], recruits[..., t] = rng.binomial(total[..., t - 1], s), rng.poisson(6 * s, (n, 2))
        total[..., t] = survivors[..., t] + recruits[..., t]
    return {}, {"s": s, "N": total, "S": survivors, "R": recruits}, {"y": rng.normal(total - 60, 10**0.5)}


@model(
    """p ~ dbeta(2, 14)
    for (i in 1:10) { z[i] ~ dbern(0.6); N[i] ~ dpois(14 * z[i]); y[i] ~ dpois(0.1 + p * N[i]) }""",
    ["with N, z summed out", "each flag with its counts"],
)
def zero_inflated(rng, n):
    p, z = rng.beta(2, 14, (n, 1)), rng.binomial(1, 0.6, (n, 10))
    total = rng.poisson(14 * z)
    return {}, {"p": p, "z": z, "N": total}, {"y": rng.poisson(0.1 + p * total)}


@model(
    """for (i in 1:2) {
      for (t in 1:2) { z[i, t] ~ dbern(0.6); J[i, t] ~ dpois(z[i, t] * (2 + A[i, t])) }
      A[i, 1] ~ dpois(2); A[i, 2] ~ dbin(0.6, A[i, 1] + J[i, 1])
      for (t in 1:2) { y[i, t] ~ dpois(0.3 * (1 + J[i, t])); w[i, t] ~ dpois(0.3 * A[i, t]) }
    }""",
    ["fresh counts"],
    alone="fresh counts",
)
def failed_broods(rng, n):
    z, young, adults = rng.binomial(1, 0.6, (n, 2, 2)), np.zeros((n, 2, 2), int), rng.poisson(2, (n, 2, 2))
    young[..., 0] = rng.poisson(z[..., 0] * (2 + adults[..., 0]))
    adults[..., 1] = rng.binomial(adults[..., 0] + young[..., 0], 0.6)
    young[..., 1] = rng.poisson(z[..., 1] * (2 + adults[..., 1]))
    return {}, {"z": z, "J": young, "A": adults}, {"y": rng.poisson(0.3 * (1 + young)), "w": rng.poisson(0.3 * adults)}


@model(
    """p ~ dbeta(2, 4); rate ~ dgamma(8, 2)
    for (i in 1:10) {
      z[i] ~ dbern(0.6); N[i] ~ dpois(rate * z[i]); w[i] ~ dpois(0.5 * p * N[i])
      for (j in 1:2) { y[i, j] ~ dbin(p / j, N[i]) }
    }""",
    ["with N, z summed out", "seen and unseen"],
)
def n_mixture(rng, n):
    p, rate, z = rng.beta(2, 4, (n, 1)), rng.gamma(8, 0.5, (n, 1)), rng.binomial(1, 0.6, (n, 10))
    total = rng.poisson(rate * z)
    seen = {"w": rng.poisson(0.5 * p * total), "y": rng.binomial(total[..., None], p[..., None] / [1, 2])}
    return {}, {"p": p, "rate": rate, "z": z, "N": total}, seen


@model(
    """for (i in 1:25) {
      S[i, 1] ~ dpois(1); R[i, 1] ~ dpois(1)
      for (t in 2:3) { S[i, t] ~ dbin(0.7, N[i, t - 1]); R[i, t] ~ dpois(exp(3 - 2 * mean(N[, t - 1]))) }
      for (t in 1:3) { N[i, t] <- S[i, t] + R[i, t]; for (j in 1:2) { y[i, t, j] ~ dbern(1 - 0.7^N[i, t]) } }
    }""",
    ["random steps"],
    alone="random steps",
)
def coupled_sites(rng, n):
    survivors, recruits = rng.poisson(1, (2, n, 25, 3))
    for t in (1, 2):
        before = survivors[..., t - 1] + recruits[..., t - 1]
        survivors[..., t] = rng.binomial(before, 0.7)
        recruits[..., t] = rng.poisson(np.exp(3 - 2 * before.mean(axis=1, keepdims=True)), (n, 25))
    seen = rng.binomial(1, 1 - 0.7 ** (survivors + recruits)[..., None], (n, 25, 3, 2))
    return {}, {"S": survivors, "R": recruits}, {"y": seen}


def _kept_for_free(init, self, *arguments):
    """The densities of counts that are not drawn afresh do not cancel."""
    init(self, *arguments)
    self._kept = algebra.literal(0)


def _always_inside(init, self, *arguments):
    """A window that takes no note of the paths outside it cuts the posterior off."""
    init(self, *arguments)
    self.totals = algebra.apply("minimum", self.totals, self.width - 1)
    self.needs.append(self.totals)


def _centred_block(decoded, self, ev, state):
    """A block that follows the count is the tempting mistake: the move back has another block."""
    return state + ev(self.counts) - 3


def _flattened_exact(init, self, *arguments):
    init(self, *arguments)
    self._exact = algebra.apply("*", 0.5, self._exact)
    self.needs = [*self.needs, self._exact]


planted("block that follows its count", "counts", "Hamiltonian", wrap(discrete.CountSum, "_decoded", _centred_block))
planted(
    "rounded proposal judged by a flattened density",
    "population",
    "real numbers",
    wrap(relaxation.Relaxed, "__init__", _flattened_exact),
)
planted(
    "noise that leans the wrong way",
    "population",
    "real numbers",
    wrap(relaxation._Noise, "draw", lambda draw, self, u: -draw(self, u)),
)
planted("discrete slice of a flattened density", "counts", "discrete slice", wrap(slicing, "slice_move", flattened))
planted("exchange on a flattened density", "sums", "colours", wrap(exchange, "slice_move", flattened))
planted("truncating window", "open_population", "Hamiltonian", wrap(count_sums.ChainSum, "__init__", _always_inside))
planted(
    "flagged block that follows its count",
    "zero_inflated",
    "Hamiltonian",
    wrap(count_sums.ChainSum, "origin", lambda origin, self, ev: ev(self.totals) - 1),
)
planted(
    "kept counts left out of the ratio",
    "failed_broods",
    "fresh counts",
    wrap(regeneration.Regenerate, "__init__", _kept_for_free),
)
planted(
    "series without its repeated sightings",
    "n_mixture",
    "Hamiltonian",
    wrap(thinning, "_log_coefficients", lambda logs, least, roots: logs(least, np.full_like(roots, -1))),
)
planted(
    "long sums that never object",
    "coupled_sites",
    "random steps",
    wrap(walking.Walk, "_confirmed", lambda confirmed, *arguments: confirmed(*arguments[:-1], -np.inf)),
)
