"""Hamiltonian Monte Carlo, its transforms and its rescaling."""

from dataclasses import replace

import numpy as np
import scipy.stats
from scipy.special import expit

from geweke_models.tools import RATE, around, awkward, flattened, model, no_jacobian, planted, wishart, wrap
from jaxgibbs.analysis import dependent_bounds, guidance, transforms
from jaxgibbs.analysis.components import Components
from jaxgibbs.analysis.sparse_cholesky import CholeskyFactor
from jaxgibbs.analysis.stand_ins import StandIns
from jaxgibbs.analysis.unit_blocks import Blocks
from jaxgibbs.compiler import factors
from jaxgibbs.graph import algebra as g
from jaxgibbs.mcmc import hmc
from jaxgibbs.mcmc.metric import Metric
from jaxgibbs.planner.rules import gradient, slicing


@awkward.register
def _(own: hmc.Parameters, rng):
    size, *components = own.metric.scale.shape
    basis, shape = np.linalg.qr(rng.normal(size=(*components, size, size)))[0], (*components, size)
    metric = Metric.of(np, rng.uniform(0.4, 0.9, shape), basis, rng.uniform(0.3, 2, shape))
    metric = Metric(*(np.moveaxis(x, 0, -1) for x in metric)) if components else metric
    return own._replace(log_step=np.log(rng.uniform(0.3, 0.5, components) if components else 0.4), metric=metric)


@awkward.register
def _(own: StandIns, rng):
    (information, precision), (pull, effect) = (
        rng.uniform(0.2, 2, (2, own.pull.size)),
        rng.normal(size=(2, own.pull.size)),
    )
    correlations = rng.uniform(-0.3, 0.3, own.correlations.size)
    return StandIns(information, pull, correlations, effect, precision, awkward(own.spectrum, rng))


@awkward.register
def _(own: Blocks, rng):
    forward = [rng.uniform(-0.3, 0.3, x.shape) for x in own.forward]
    backward = [(np.linalg.inv(np.eye(len(x)) + x.T) - np.eye(len(x))).T for x in forward]
    return Blocks(tuple(forward), tuple(backward))


@model(
    """free ~ dlogis(0, 2); above ~ dgamma(2, 2); below ~ dnorm(1, 1) T(, 0.5); between ~ dunif(-1, 2)
    wide ~ dunif(-2, 3); w ~ dnorm(wide, 1)
    q[1:3] ~ ddirch(c(1, 2, 1.5)); P[1:2, 1:2] ~ dscaled.wishart(c(1, 2), 3); walk[1:3] ~ drw1(2, 1:3)
    for (j in 1:3) { y[j] ~ dbern(ilogit(free + above * q[j] + below * between + walk[j])) }
    v[1:2] ~ dmnorm(c(0, 0), P * above)""",
    ["Hamiltonian Monte Carlo on 12 coordinates"],
)
def supports(rng, n):
    free, above, between = rng.logistic(0, 1 / 2, (n, 1)), rng.gamma(2, 1 / 2, (n, 1)), rng.uniform(-1, 2, (n, 1))
    below = scipy.stats.truncnorm(-np.inf, -0.5, 1).rvs((n, 1), random_state=rng)
    q, walk = rng.dirichlet([1, 2, 1.5], n), np.cumsum(rng.normal(0, 2**-0.5, (n, 3)), axis=1)
    walk -= walk.mean(axis=1, keepdims=True)
    # Huang and Wand (2013).
    scales = (2 * 3 * rng.gamma(0.5, np.array([1.0, 4.0]), (n, 2))) ** -0.5
    precision = wishart(rng, np.eye(2), 4, n) * scales[:, :, None] * scales[:, None]
    wide = rng.uniform(-2, 3, n)
    observed = {
        "w": rng.normal(wide),
        "y": rng.binomial(1, expit(free + above * q + below * between + walk)),
        "v": around(rng, np.zeros((n, 1, 2)), precision * above[..., None])[:, 0],
    }
    truth = {"free": free, "above": above, "below": below, "between": between, "q": q, "P": precision, "walk": walk}
    return {}, truth | {"wide": wide}, observed


@model(
    """m ~ dnorm(0, 1); s ~ dunif(0.2, 2); v[1] ~ dnorm(0, 1)
    for (j in 1:3) { u[j] ~ dt(m, pow(s, -2), 5); y[j] ~ dbin(ilogit(u[j] + v[j + 1]), 4) }
    for (j in 2:4) { v[j] ~ dnorm(0.5 * v[j - 1] + u[1], 2 / s) }""",
    ["with v, u, m rescaled"],
)
def rescaled(rng, n):
    m, s, v = rng.normal(size=(n, 1)), rng.uniform(0.2, 2, (n, 1)), rng.normal(size=(n, 4))
    u = m + s * rng.standard_t(5, (n, 3))
    for j in range(1, 4):
        v[:, j] = 0.5 * v[:, j - 1] + u[:, 0] + v[:, j] * (s[:, 0] / 2) ** 0.5
    return {}, {"m": m, "s": s, "u": u, "v": v}, {"y": rng.binomial(4, expit(u + v[:, 1:]))}


@model(
    """k ~ dgamma(4, 1); m ~ dnorm(0, 2); P[1:2, 1:2] ~ dwish(R, 5)
    for (i in 1:2) {
      r[i] ~ dgamma(k, 2); p[i] ~ dbeta(k, 1 + k); s[i] ~ dlnorm(m, k); v[i, 1:2] ~ dmnorm(c(m, 0), P)
      y[i] ~ dbin(p[i] * ilogit(r[i] * v[i, 1] + s[i] * v[i, 2]), 5)
    }""",
    ["with r, p, s, v, m rescaled"],
)
def rescaled_families(rng, n):
    k, m, precision = rng.gamma(4, size=(n, 1)), rng.normal(0, 2**-0.5, (n, 1)), wishart(rng, RATE, 5, n)
    r, p, s = rng.gamma(k, 1 / 2, (n, 2)), rng.beta(k, 1 + k, (n, 2)), rng.lognormal(m, k**-0.5, (n, 2))
    v = around(rng, m[..., None] * np.array([[1, 0], [1, 0]]), precision)
    y = rng.binomial(5, p * expit(r * v[..., 0] + s * v[..., 1]))
    return {"R": RATE}, {"k": k, "m": m, "P": precision, "r": r, "p": p, "s": s, "v": v}, {"y": y}


@model(
    "for (i in 1:3) { m[i] ~ dgamma(2, 0.5); a[i] ~ dnorm(0, 1); y[i] ~ dpois(m[i] * exp(a[i])) }",
    ["Hamiltonian", "slice"],
    plain=["m"],
)
def shared(rng, n):
    """Another update changes the density between trajectories."""
    m, a = rng.gamma(2, 2, (n, 3)), rng.normal(size=(n, 3))
    return {}, {"m": m, "a": a}, {"y": rng.poisson(m * np.exp(a))}


@model(
    """cut[1] ~ dnorm(0, 1); top ~ dgamma(4, 2); low ~ dunif(0, top); mid ~ dunif(low, top)
    under ~ dnorm(0, 1) T(, mid)
    for (k in 2:4) { cut[k] ~ dnorm(0, 0.5) T(cut[k - 1],) }
    for (k in 1:4) { y[k] ~ dnorm(cut[k] + mid - under, 1) }  w ~ dnorm(top + low, 1)""",
    ["Hamiltonian Monte Carlo on 8 coordinates"],
)
def tethered(rng, n):
    normal, cut, top = scipy.stats.norm(0, 2**0.5), rng.normal(size=(n, 4)), rng.gamma(4, 1 / 2, (n, 1))
    for k in (1, 2, 3):
        cut[:, k] = normal.isf(rng.uniform(size=n) * normal.sf(cut[:, k - 1]))
    low = rng.uniform(0, top)
    mid = rng.uniform(low, top)
    under = scipy.stats.norm.ppf(rng.uniform(size=(n, 1)) * scipy.stats.norm.cdf(mid))
    observed = {"y": rng.normal(cut + mid - under), "w": rng.normal(top + low)}
    return {}, {"cut": cut, "top": top, "low": low, "mid": mid, "under": under}, observed


@model(
    """shape ~ dunif(0.5, 3); rate ~ dgamma(3, 3); m ~ dnorm(0, 1)
    for (i in 1:4) { t[i] ~ dweib(shape, rate); late[i] ~ dinterval(t[i], limit[i]) }
    for (i in 1:2) { cut[i] ~ dnorm(m, rate) T(0, ) }""",
    ["Hamiltonian Monte Carlo on 3 coordinates"],
)
def censored(rng, n):
    """Which times are censored differs between the data sets."""
    limit, m = np.array([0.5, 1, 1, 2]), rng.normal(size=(n, 1))
    shape, rate = rng.uniform(0.5, 3, (n, 1)), rng.gamma(3, 1 / 3, (n, 1))
    t = (rng.exponential(size=(n, 4)) / rate) ** (1 / shape)
    cut = scipy.stats.truncnorm(-m * rate**0.5, np.inf, m, rate**-0.5).rvs((n, 2), random_state=rng)
    observed = {"t": np.where(t > limit, np.nan, t), "late": t > limit, "cut": cut}
    return {"limit": limit}, {"shape": shape, "rate": rate, "m": m}, observed


@model(
    """m ~ dnorm(0, 1)
    for (i in 1:3) { z[i] ~ dnorm(m, 1); side[i] ~ dinterval(z[i], 0); w[i] ~ dnorm(z[i], 1) }""",
    ["Hamiltonian Monte Carlo"],
)
def censored_parents(rng, n):
    """A censored node with another child stays in the sweep, with a bound on one side or the other."""
    m = rng.normal(size=(n, 1))
    z = rng.normal(m, size=(n, 3))
    return {}, {"m": m, "z": z}, {"side": z > 0, "w": rng.normal(z)}


@model(
    """a ~ dnorm(0, 1); b ~ dnorm(0, 1); c ~ dnorm(0, 2); tau ~ dgamma(2, 2) T(0.5, ); p ~ dbeta(2, 2) T(, 0.7)
    y[1] ~ dnorm(a + a * b, tau); y[2] ~ dnorm(c, exp(c)); y[3] ~ dnorm(b, 1) T(-1, ); k ~ dbin(p, 3)
    r ~ dgamma(3, 2); n[1] ~ dpois(r); n[2] ~ dpois(r + 1)""",
    ["Hamiltonian Monte Carlo"],
)
def near_misses(rng, n):
    (a, b), c, r = rng.normal(size=(2, n)), rng.normal(0, 2**-0.5, n), rng.gamma(3, 1 / 2, n)
    gamma, beta = scipy.stats.gamma(2, scale=1 / 2), scipy.stats.beta(2, 2)
    tau, p = gamma.ppf(rng.uniform(gamma.cdf(0.5), 1, n)), beta.ppf(rng.uniform(0, beta.cdf(0.7), n))
    above = scipy.stats.truncnorm(-1 - b, np.inf, b).rvs(random_state=rng)
    observed = {
        "y": np.c_[rng.normal(a + a * b, tau**-0.5), rng.normal(c, np.exp(-c / 2)), above],
        "k": rng.binomial(3, p),
        "n": rng.poisson(np.c_[r, r + 1]),
    }
    return {}, {"a": a, "b": b, "c": c, "tau": tau, "p": p, "r": r}, observed


@model(
    "a ~ dnorm(0.5, 1); b ~ dnorm(0.5, 1); y[1] ~ dpois(a + b); y[2] ~ dpois(a - b / 2)",
    ["Hamiltonian", "if the gradient block struggles"],
)
def walls(rng, n):
    """A state with a negative mean has no density, so the prior is cut off there."""
    a, b = rng.normal(0.5, 1, (2, 5 * n))
    a, b = (x[(a + b > 0) & (a > b / 2)][:n] for x in (a, b))
    return {}, {"a": a, "b": b}, {"y": rng.poisson(np.c_[a + b, a - b / 2])}


@model(
    """for (i in 1:2) { a[i] ~ dnorm(0, 1); b[i] ~ dgamma(3, 3); c[i] ~ dlogis(0, 2)
      y[i] ~ dpois(b[i] * exp(a[i])); k[i] ~ dbin(ilogit(c[i] + a[i]), 4) }
    for (j in 1:4) { d[j] ~ dnorm(0, 1); w[j] ~ dbin(ilogit(2 * d[j]), 3) }""",
    ["in 4 independent parts"],
)
def independent_parts(rng, n):
    """Three cells of d share a column, and the last has two spare cells beside it."""
    a, b, c, d = (
        rng.normal(size=(n, 2)),
        rng.gamma(3, 1 / 3, (n, 2)),
        rng.logistic(0, 0.5, (n, 2)),
        rng.normal(size=(n, 4)),
    )
    observed = {"y": rng.poisson(b * np.exp(a)), "k": rng.binomial(4, expit(c + a)), "w": rng.binomial(3, expit(2 * d))}
    return {}, {"a": a, "b": b, "c": c, "d": d}, observed


@model(
    """for (s in 1:2) { first[s] ~ dunif(1, 3); sd[s] ~ dunif(0.05, 0.3); blur[s] ~ dunif(0.1, 1); N[s, 1] <- first[s]
      for (t in 2:16) { e[s, t - 1] ~ dnorm(1, pow(sd[s], -2))
        N[s, t] <- 3 * N[s, t - 1] / (1 + abs(N[s, t - 1])) * e[s, t - 1] }
      for (j in 1:12) { y[s, j] ~ dnorm(N[s, when[j]], pow(blur[s], -2)) } }""",
    ["in 2 independent parts, with e, first guided"],
)
def guided_recursion(rng, n):
    """Some steps are observed twice, and some not at all."""
    first, sd, blur = (rng.uniform(*ends, (n, 2, 1)) for ends in ((1, 3), (0.05, 0.3), (0.1, 1)))
    e, states, when = rng.normal(1, sd, (n, 2, 15)), [first[..., 0]], np.array([1, 2, 2, 3, 5, 6, 7, 9, 12, 12, 14, 16])
    for t in range(15):
        states.append(3 * states[-1] / (1 + np.abs(states[-1])) * e[..., t])
    y = rng.normal(np.stack(states, axis=-1)[..., when - 1], blur)
    return {"when": when}, {"first": first, "sd": sd, "blur": blur, "e": e}, {"y": y}


@model(
    """m ~ dnorm(0, 4); s ~ dunif(0.1, 0.5); sd ~ dunif(0.1, 1); x[1] ~ dlnorm(0, 4)
    for (t in 2:5) { r[t - 1] ~ dnorm(m, pow(s, -2)); x[t] ~ dlnorm(r[t - 1] + 1 / (1 + x[t - 1]), pow(sd, -2)) }
    for (t in 1:5) { y[t] ~ dpois(3 * x[t]) }""",
    ["rescaled, with x guided"],
)
def guided_chain(rng, n):
    """The guide reads effects that are themselves rescaled."""
    m, s, sd = rng.normal(0, 0.5, (n, 1)), rng.uniform(0.1, 0.5, (n, 1)), rng.uniform(0.1, 1, n)
    r, x = rng.normal(m, s, (n, 4)), rng.lognormal(0, 0.5, (n, 5))
    for t in range(1, 5):
        x[:, t] = rng.lognormal(r[:, t - 1] + 1 / (1 + x[:, t - 1]), sd)
    return {}, {"m": m, "s": s, "sd": sd, "r": r, "x": x}, {"y": rng.poisson(3 * x)}


def _unscaled_steps(place, self, coordinates):
    terms = place(self, coordinates)
    for latent in self.latents:
        coordinates.transforms[latent] = replace(coordinates.transforms[latent], log_jacobian=g.literal(0))
    return terms


def _shifted_totals(total, self, *arguments):
    """The gradient is still right, but each part is judged by another's density."""
    return g.take(total(self, *arguments), np.roll(np.arange(self.count), 1))


def _fixed_width(between, kind, q, x, lower, upper):
    value, _, inverse = between(kind, q, x, lower, upper)
    return value, between(kind, q, x, g.literal(0), g.literal(1))[1], inverse


def _flat_transform(transform, latent, free):
    own = transform(latent, free)
    return replace(own, log_jacobian=g.literal(0)) if latent.name == "cut" else own


def _no_rescaling_jacobian(init, self, *arguments):
    init(self, *arguments)
    self.log_determinant *= 0


def _always_alone(init, self, *arguments):
    init(self, *arguments)
    self._alone = True


for name in ("above", "below", "between", "wide", "q", "P"):
    planted(f"Jacobian of {name}", "supports", "Hamiltonian", no_jacobian(name))
planted("Jacobian without the moving width", "tethered", "Hamiltonian", wrap(transforms, "_between", _fixed_width))
planted(
    "Jacobian of a chain of bounds", "tethered", "Hamiltonian", wrap(dependent_bounds, "transform", _flat_transform)
)
planted(
    "guided steps without their Jacobian", "guided_chain", "Hamiltonian", wrap(guidance.Guide, "place", _unscaled_steps)
)
planted(
    "a guided recursion without its Jacobian",
    "guided_recursion",
    "Hamiltonian",
    wrap(guidance.Guide, "place", _unscaled_steps),
)
planted("densities of the wrong parts", "independent_parts", "Hamiltonian", wrap(Components, "total", _shifted_totals))
planted("momentum too small", "shared", "Hamiltonian", wrap(Metric, "momentum", lambda f, *a: 0.7 * f(*a)))
planted(
    "rescaling without its Jacobian",
    "rescaled",
    "Hamiltonian",
    wrap(CholeskyFactor, "__init__", _no_rescaling_jacobian),
)
planted("gradient kept after the density changed", "shared", None, wrap(gradient.Gradient, "__init__", _always_alone))
planted("slice of a flattened density", "shared", "slice", wrap(slicing, "slice_move", flattened))
planted("censored and truncated mass", "censored", "Hamiltonian", wrap(factors, "_log_mass", lambda f, *a: 0.7 * f(*a)))
