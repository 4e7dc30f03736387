"""Effects that have several modes each: hops, and the leaps of each subject.

Their mean has a narrow prior. A wide one would let it change its sign together with all the effects, and no update
crosses between such modes, so the single chains of the calibration would each miss one.
"""

import jax
import jax.numpy as jnp
import numpy as np

from geweke_models.tools import awkward, model, no_jacobian, planted, wrap
from jaxgibbs.mcmc.mixture import Mixture
from jaxgibbs.planner.rules import hops


@awkward.register
def _(own: Mixture, rng):
    if own.weights.ndim == 1:
        return own
    roots = np.tril(rng.uniform(0.3, 1, own.roots.shape))
    parts = rng.uniform(size=roots.shape[:2]), rng.normal(size=roots.shape[:3]), roots
    return jax.tree.map(lambda *units: np.stack(units), *map(Mixture.of, *parts))


@model(
    """m ~ dnorm(0.3, 16); r[1] ~ dlnorm(m, 1); for (t in 2:3) { r[t] ~ dlnorm(log(r[t - 1]) / 3, 1) }
    for (t in 1:3) { y[t] ~ dnorm(log(r[t])^2, 9) }""",
    ["hops between the modes of each cell in 2 colours"],
    alone="hops",
)
def two_roots(rng, n):
    m, x = rng.normal(0.3, 0.25, n), rng.normal(size=(n, 3))
    x[:, 0] += m
    for t in (1, 2):
        x[:, t] += x[:, t - 1] / 3
    return {}, {"m": m, "r": np.exp(x)}, {"y": rng.normal(x * x, 1 / 3)}


@model(
    """m ~ dnorm(0.3, 16); for (i in 1:3) { u[i] ~ dnorm(m, 1) }
    for (i in 1:2) { s[i] ~ dlnorm(m, 1); y[i] ~ dnorm(u[i]^2 + s[i], 1) }  y[3] ~ dnorm(u[3]^2, 1)""",
    ["have been, in 3 independent parts"],
    alone="have been, in 3 independent parts",
    leaping=("u", "s"),
)
def subjects(rng, n):
    """The last subject has one unknown fewer, which leaves a spare cell."""
    m = rng.normal(0.3, 0.25, (n, 1))
    u, s = rng.normal(m, size=(n, 3)), rng.lognormal(m, size=(n, 2))
    return {}, {"m": m, "u": u, "s": s}, {"y": rng.normal(u * u + np.c_[s, np.zeros(n)])}


planted("hop that only strides upwards", "two_roots", "hops", wrap(hops.Hop, "_stride", lambda f, *a: jnp.abs(f(*a))))
planted("leap of a subject without its Jacobian", "subjects", "have been, in 3 independent parts", no_jacobian("s"))
