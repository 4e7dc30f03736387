"""CAR priors, in a gradient block and in a normal one. Area 3 is an island."""

import numpy as np

from geweke_models.tools import awkward, model, planted, wrap
from jaxgibbs.analysis.neighbours import Shear
from jaxgibbs.analysis.noncentering import Effects
from jaxgibbs.mcmc.warps import Warp

MAP = "c(2, 4, 1, 4, 1, 2, 5, 4), c(1, 2, 1, 1, 2, 1, 3, 3), c(2, 2, 0, 3, 1)"
WEIGHTS = np.array([[0, 1, 0, 2, 0], [1, 0, 0, 1, 0], [0, 0, 0, 0, 0], [2, 1, 0, 0, 3], [0, 0, 0, 3, 0]], float)


RING = sum(np.roll(np.eye(40), k, axis=1) for k in (1, -1, 7, -7, 16, -16))  # too tangled to factorise


@awkward.register
def _(own: Warp, rng):
    size = own.power.size
    return Warp(rng.choice([-0.5, 1.0], size), rng.uniform(-1, 0, size), rng.uniform(0.4, 1, size))


def intrinsic(rng, weights, precision):
    values, vectors = np.linalg.eigh(np.diag(weights.sum(axis=1)) - weights)
    root = vectors[:, values > 1e-9] / np.sqrt(values[values > 1e-9])
    return rng.normal(size=(len(precision), root.shape[1])) @ root.T / np.sqrt(precision)


@model(
    f"""a ~ dnorm(0, 2); t ~ dgamma(4, 6); s ~ dunif(0.3, 1); b[1:5] ~ car.normal({MAP}, t)
    for (j in 1:5) {{ h[j] ~ dnorm(0, pow(s, -2)); y[j] ~ dbin(ilogit(a + b[j] + h[j]), 5) }}""",
    ["with b, h rescaled"],
)
def convolution(rng, n):
    a, t, s = rng.normal(0, 2**-0.5, (n, 1)), rng.gamma(4, 1 / 6, (n, 1)), rng.uniform(0.3, 1, (n, 1))
    b, h = intrinsic(rng, WEIGHTS, t) * (np.arange(5) != 2), s * rng.normal(size=(n, 5))
    return {}, {"a": a, "t": t, "s": s, "b": b, "h": h}, {"y": rng.binomial(5, 1 / (1 + np.exp(-a - b - h)))}


@model(
    f"""t ~ dgamma(4, 6); b[1:40] ~ car.normal(c{tuple((RING.nonzero()[1] + 1).tolist())}, rep(1, 240), rep(6, 40), t)
    s ~ dgamma(6, 9); for (j in 1:40) {{ h[j] ~ dnorm(0, pow(s, -2)); y[j] ~ dbin(ilogit(b[j] + h[j]), 5) }}""",
    ["with b, h rescaled"],
)
def tangled_map(rng, n):
    t, s = rng.gamma(4, 1 / 6, (n, 1)), rng.gamma(6, 1 / 9, (n, 1))
    b, h = intrinsic(rng, RING, t), s * rng.normal(size=(n, 40))
    return {}, {"t": t, "s": s, "b": b, "h": h}, {"y": rng.binomial(5, 1 / (1 + np.exp(-b - h)))}


@model(
    """a ~ dnorm(0, 2); t ~ dgamma(4, 2); w[1:16] ~ drw1(t, 1:16)
    for (j in 1:16) { y[j] ~ dnorm(a + w[j], 1) }""",
    ["with their sums as constraints"],
)
def centred_walk(rng, n):
    a, t = rng.normal(0, 2**-0.5, (n, 1)), rng.gamma(4, 1 / 2, (n, 1))
    w = intrinsic(rng, np.eye(16, k=1) + np.eye(16, k=-1), t)
    return {}, {"a": a, "t": t, "w": w}, {"y": rng.normal(a + w)}


planted(
    "a field's level is drawn too widely",
    "convolution",
    "Hamiltonian",
    wrap(Effects, "with_levels", lambda original, own, ev, x, noise: x + 4 * (original(own, ev, x, noise) - x)),
)
planted(
    "a warp's Jacobian is wrong",
    "tangled_map",
    "Hamiltonian",
    wrap(Warp, "forward", lambda original, own, xp, y: (original(own, xp, y)[0], -4 * original(own, xp, y)[1])),
)
planted("a shear is not undone", "tangled_map", "Hamiltonian", wrap(Shear, "undo", lambda _, own, ev, share, x: x))
