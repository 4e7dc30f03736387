"""Small models that between them use every rule, each with a simulator written in NumPy alone."""

import numpy as np
import scipy.stats
from scipy.special import expit

MODELS = {}


def model(code, updates, plain=()):
    """`updates` are words that the plan must have, each in the title of one update."""

    def register(simulate):
        MODELS[simulate.__name__] = f"model {{ {code} }}", simulate, updates, plain
        return simulate

    return register


def choose(rng, weights):
    """A category from 1, by the weights on the last axis."""
    sums = np.cumsum(weights, axis=-1)
    return 1 + np.sum(sums < rng.uniform(size=(*sums.shape[:-1], 1)) * sums[..., -1:], axis=-1)


def pick(table, labels):
    """Each lane's entries of its own table."""
    return table[np.arange(len(table)).reshape(-1, *[1] * (labels.ndim - 1)), labels - 1]


def wishart(rng, rate, freedom, lanes):
    return scipy.stats.wishart(freedom, np.linalg.inv(rate)).rvs(lanes, random_state=rng)


def around(rng, mean, precision):
    """Multivariate normal draws with the axes (lane, row, element), given one precision matrix a lane."""
    root = np.linalg.cholesky(np.linalg.inv(precision))
    return mean + np.einsum("lij,lrj->lri", root, rng.normal(size=mean.shape))


RATE = np.array([[2.0, 0.7], [0.7, 1.0]])


@model(
    """for (j in 1:3) { b[j] ~ dnorm(0.5, 2) }
    tau ~ dgamma(3, 2)
    for (i in 1:5) { y[i] ~ dnorm(inprod(b, x[i, ]) - 1, tau * w[i]) }
    p ~ dbeta(2, 1.5)
    for (i in 1:2) { k[i] ~ dbin(p, 3) }
    q[1:3] ~ ddirch(c(0.5, 1, 2))
    for (i in 1:2) { label[i] ~ dcat(q) }
    counts[1:3] ~ dmulti(q, 2)""",
    ["one normal draw of 3 cells", "exact gamma", "exact beta", "exact Dirichlet"],
)
def conjugate(rng, n):
    x, w = rng.normal(size=(5, 3)) + 1, rng.uniform(0.3, 3, 5)
    b, tau = rng.normal(0.5, 2**-0.5, (n, 3)), rng.gamma(3, 1 / 2, (n, 1))
    p, q = rng.beta(2, 1.5, (n, 1)), rng.dirichlet([0.5, 1, 2], n)
    observed = {
        "y": rng.normal(b @ x.T - 1, (tau * w) ** -0.5),
        "k": rng.binomial(3, p, (n, 2)),
        "label": choose(rng, np.stack([q, q], 1)),
        "counts": rng.multinomial(2, q),
    }
    return {"x": x, "w": w}, {"b": b, "tau": tau, "p": p, "q": q}, observed


@model(
    """a ~ dnorm(0, 1); b ~ dnorm(0, 1); sd.u ~ dunif(0.1, 2); tau ~ dgamma(3, 2)
    for (j in 1:16) { u[j] ~ dnorm(a, pow(sd.u, -2)) }
    for (i in 1:20) { y[i] ~ dnorm(u[g[i]] + b * x[i], tau) }""",
    ["eliminated in 1 round, moved with sd.u, tau by their marginal density"],
)
def effects(rng, n):
    g, x = np.arange(20) % 16 + 1, rng.normal(size=20)
    a, b = rng.normal(size=(2, n, 1))
    sd, tau = rng.uniform(0.1, 2, (n, 1)), rng.gamma(3, 1 / 2, (n, 1))
    u = rng.normal(a, sd, (n, 16))
    y = rng.normal(u[:, g - 1] + b * x, tau**-0.5)
    return {"g": g, "x": x}, {"a": a, "b": b, "sd.u": sd, "tau": tau, "u": u}, {"y": y}


@model(
    """drift ~ dnorm(0, 4); x[1] ~ dnorm(0, 1)
    for (t in 2:18) { x[t] ~ dnorm(phi[t] * x[t - 1] + drift, 3) }
    for (t in 1:9) { y[t] ~ dnorm(x[2 * t], 1) }""",
    ["rounds"],
)
def banded(rng, n):
    phi, drift, x = rng.uniform(-1.2, 1.2, 18), rng.normal(0, 0.5, n), rng.normal(size=(n, 18))
    for t in range(1, 18):
        x[:, t] = phi[t] * x[:, t - 1] + drift + x[:, t] / 3**0.5
    return {"phi": phi}, {"drift": drift, "x": x}, {"y": rng.normal(x[:, 1::2])}


@model(
    """m[1:2] ~ dmnorm(c(1, -1), R); P[1:2, 1:2] ~ dwish(R, 4)
    for (i in 1:3) { y[i, 1:2] ~ dmnorm(m * x[i], P) }""",
    ["one normal draw of 2 cells", "exact Wishart"],
)
def multivariate(rng, n):
    x, precision = np.array([1.0, -0.5, 2.0]), wishart(rng, RATE, 4, n)
    m = rng.multivariate_normal([1, -1], np.linalg.inv(RATE), n)
    y = around(rng, m[:, None] * x[:, None], precision)
    return {"R": RATE, "x": x}, {"m": m, "P": precision}, {"y": y}


@model(
    """a ~ dt(0, 2, 3); b ~ ddexp(0.5, 1.5); tau ~ dgamma(3, 2); u ~ dnorm(b, tau)
    for (i in 1:3) { y[i] ~ dt(a + b * x[i], 2, 2); w[i] ~ ddexp(u - a * x[i], 2) }""",
    ["through a scale mixture, moved with tau"],
)
def mixtures(rng, n):
    x, a, b = np.array([1.0, -0.5, 2.0]), rng.standard_t(3, (n, 1)) / 2**0.5, rng.laplace(0.5, 1 / 1.5, (n, 1))
    tau = rng.gamma(3, 1 / 2, (n, 1))
    u = rng.normal(b, tau**-0.5)
    observed = {"y": a + b * x + rng.standard_t(2, (n, 3)) / 2**0.5, "w": rng.laplace(u - a * x, 1 / 2)}
    return {"x": x}, {"a": a, "b": b, "tau": tau, "u": u}, observed


@model(
    """free ~ dlogis(0, 2); above ~ dgamma(2, 2); below ~ dnorm(1, 1) T(, 0.5); between ~ dunif(-1, 2)
    wide ~ dunif(-2, 3); w ~ dnorm(wide, 1)
    q[1:3] ~ ddirch(c(1, 2, 1.5)); P[1:2, 1:2] ~ dscaled.wishart(c(1, 2), 3); walk[1:3] ~ drw1(2, 1:3)
    for (j in 1:3) { y[j] ~ dbern(ilogit(free + above * q[j] + below * between + walk[j])) }
    v[1:2] ~ dmnorm(c(0, 0), P * above)""",
    ["Hamiltonian Monte Carlo on 12 coordinates"],
)
def transforms(rng, n):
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
    """rate ~ dgamma(6, 0.3); p ~ dbeta(3, 4)
    for (i in 1:3) { N[i] ~ dpois(rate); for (j in 1:2) { y[i, j] ~ dbin(p, N[i]) } }""",
    ["with N summed out", "within a block", "discrete slice"],
)
def counts(rng, n):
    rate, p = rng.gamma(6, 1 / 0.3, (n, 1)), rng.beta(3, 4, (n, 1))
    total = rng.poisson(rate, (n, 3))
    return {}, {"rate": rate, "p": p, "N": total}, {"y": rng.binomial(total[..., None], p[..., None], (n, 3, 2))}


@model(
    """s ~ dbeta(6, 4); first ~ dunif(1, 12); N[1] <- round(first)
    for (t in 2:4) { S[t] ~ dbin(s, N[t - 1]); R[t] ~ dpois(2 * s); N[t] <- S[t] + R[t] }
    for (t in 1:4) { y[t] ~ dnorm(30 + N[t], 2) }""",
    ["counts as real numbers"],
)
def population(rng, n):
    s, first = rng.beta(6, 4, n), rng.uniform(1, 12, n)
    survivors, recruits, total = np.zeros((3, n, 4), int)
    total[:, 0] = np.floor(first + 0.5)
    for t in range(1, 4):
        survivors[:, t], recruits[:, t] = rng.binomial(total[:, t - 1], s), rng.poisson(2 * s)
        total[:, t] = survivors[:, t] + recruits[:, t]
    return {}, {"s": s, "first": first, "S": survivors, "R": recruits}, {"y": rng.normal(30 + total, 0.5**0.5)}


@model(
    """p ~ dbeta(2, 2)
    for (i in 1:3) {
      z[i] ~ dbern(p); for (j in 1:2) { w[i, j] ~ dbin(0.3 + 0.4 * z[i], size[i]) }
      y[i] ~ dnorm(w[i, 1] - p * w[i, 2] + z[i], 2)
    }
    for (i in 4:5) { z[i] ~ dbern(p); y[i] ~ dnorm(z[i], 1) }""",
    ["summed out", "joint values"],
)
def groups(rng, n):
    """The groups differ in size, and their cells in their number of values."""
    size, p = np.array([1, 2, 1]), rng.beta(2, 2, (n, 1))
    z = rng.binomial(1, p, (n, 5))
    w = rng.binomial(size[:, None], 0.3 + 0.4 * z[:, :3, None], (n, 3, 2))
    y = np.c_[rng.normal(w[..., 0] - p * w[..., 1] + z[:, :3], 2**-0.5), rng.normal(z[:, 3:])]
    return {"size": size}, {"p": p, "z": z, "w": w}, {"y": y}


@model(
    """p ~ dbeta(3, 2); present ~ dcat(c(1, 1, 1))
    for (i in 1:10) { z[i] ~ dbern(present / 4); y[i] ~ dbern(z[i] * p) }""",
    ["Hamiltonian Monte Carlo on 1 coordinate, with z summed out", "3 values, with z summed out"],
)
def nested(rng, n):
    """Two updates sum out the same states."""
    p, present = rng.beta(3, 2, (n, 1)), rng.integers(1, 4, (n, 1))
    z = rng.binomial(1, present / 4, (n, 10))
    return {}, {"p": p, "present": present, "z": z}, {"y": rng.binomial(1, z * p)}


@model(
    "for (i in 1:10) { z[i] ~ dbern(0.4); y[i] ~ dnorm(z[i], 1) }; total ~ dnorm(sum(z), 0.5)",
    ["accepted by the densities that couple them"],
)
def coupled(rng, n):
    z = rng.binomial(1, 0.4, (n, 10))
    return {}, {"z": z}, {"y": rng.normal(z), "total": rng.normal(z.sum(axis=1), 2**0.5)}


@model(
    """for (i in 1:6) { z[i] ~ dbin(0.4, size[i]) }
    for (i in 1:4) { y[i] ~ dnorm(z[i] + z[i + 1] - z[i + 2], 2) }""",
    ["exact draw among 4 values in 3 colours"],
)
def coloured(rng, n):
    size = np.array([1, 3, 2, 2, 1, 3])
    z = rng.binomial(size, 0.4, (n, 6))
    return {"size": size}, {"z": z}, {"y": rng.normal(z[:, :4] + z[:, 1:5] - z[:, 2:], 2**-0.5)}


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
    """top ~ dgamma(4, 2); x[1] ~ dnorm(0, 1); q[1:3] ~ ddirch(c(1, 2, 1.5)); low ~ dnorm(0, 1) T(, top)
    for (i in 2:4) { x[i] ~ dnorm(x[i - 1], 2) }
    for (i in 1:3) { y[i] ~ dnorm(step(x[i + 1]) + q[i] + low, 4); u[i] ~ dunif(0, top) }
    N[1] ~ dpois(3)
    for (t in 2:3) { N[t] ~ dpois(1 + N[t - 1]); seen[t - 1] ~ dbin(0.5, N[t]) }""",
    ["slice sampling in 2 colours", "discrete slice"],
    plain=["top", "x", "q", "low", "N"],
)
def sliced(rng, n):
    top, q = rng.gamma(4, 1 / 2, (n, 1)), rng.dirichlet([1, 2, 1.5], n)
    x = np.cumsum(rng.normal(0, [1, *[2**-0.5] * 3], (n, 4)), axis=1)
    low = scipy.stats.norm.ppf(rng.uniform(size=(n, 1)) * scipy.stats.norm.cdf(top))
    total = rng.poisson(3, (n, 3))
    for t in (1, 2):
        total[:, t] = rng.poisson(1 + total[:, t - 1])
    observed = {
        "y": rng.normal((x[:, 1:] >= 0) + q + low, 0.5),
        "u": rng.uniform(0, top, (n, 3)),
        "seen": rng.binomial(total[:, 1:], 0.5),
    }
    return {}, {"top": top, "x": x, "q": q, "low": low, "N": total}, observed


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
    """a ~ dnorm(0, 1); s ~ dunif(0.5, 3)
    for (j in 1:2) { z[j] ~ dbern(0.4); b[j] ~ dt(0.5, pow(s, -2), 4) }
    for (i in 1:4) { y[i] ~ dbin(ilogit(a + inprod(z * b, x[i, ])), 6) }""",
    ["jumps of z"],
)
def selection(rng, n):
    x, a, s = rng.normal(size=(4, 2)) + 0.5, rng.normal(size=(n, 1)), rng.uniform(0.5, 3, (n, 1))
    z, b = rng.binomial(1, 0.4, (n, 2)), 0.5 + s * rng.standard_t(4, (n, 2))
    return {"x": x}, {"a": a, "s": s, "z": z, "b": b}, {"y": rng.binomial(6, expit(a + (z * b) @ x.T))}


@model(
    """for (i in 1:12) {
      z[i] ~ dcat(c(3, 1, 2)); r[i] ~ dgamma(shape[z[i]], rate[z[i]]); p[i] ~ dunif(0.1, 6.3)
      y[i] ~ dpois(r[i] + equals(z[i], 2) * p[i])
    }""",
    ["jumps of z", "with z summed out"],
)
def mixture_priors(rng, n):
    """The units jump side by side."""
    shape, rate, z = np.array([30, 1.5, 4]), np.array([10, 0.2, 4]), choose(rng, np.broadcast_to([3, 1, 2], (n, 12, 3)))
    r, p = rng.gamma(shape[z - 1], 1 / rate[z - 1]), rng.uniform(0.1, 6.3, (n, 12))
    return {"shape": shape, "rate": rate}, {"z": z, "r": r, "p": p}, {"y": rng.poisson(r + (z == 2) * p)}


@model(
    """k ~ dcat(w); cut ~ dnorm(10, 0.04); a ~ dgamma(2, 1); b ~ dgamma(3, 1); c ~ dnorm(a, 1) T(0, )
    for (i in 1:20) { y[i] ~ dpois(ifelse(i <= k, a, b) + step(i - cut) * c) }""",
    ["jumps of k, cut"],
)
def change_points(rng, n):
    w, i = np.arange(1.0, 21), np.arange(1, 21)
    k, cut = choose(rng, np.broadcast_to(w, (n, 1, 20))), rng.normal(10, 5, (n, 1))
    a, b = rng.gamma(2, size=(n, 1)), rng.gamma(3, size=(n, 1))
    c = scipy.stats.truncnorm(-a, np.inf, a).rvs(random_state=rng)
    y = rng.poisson(np.where(i <= k, a, b) + (i >= cut) * c)
    return {"w": w}, {"k": k, "cut": cut, "a": a, "b": b, "c": c}, {"y": y}


@model("k ~ dgamma(0.1, 0.02); y ~ dpois(3 + k)", ["between the prior and the peak"])
def plateau(rng, n):
    k = rng.gamma(0.1, 50, n)
    return {}, {"k": k}, {"y": rng.poisson(3 + k)}


@model(
    "a ~ dnorm(0.5, 1); b ~ dnorm(0.5, 1); y[1] ~ dpois(a + b); y[2] ~ dpois(a - b / 2)",
    ["Hamiltonian", "if the gradient block struggles"],
)
def walls(rng, n):
    """A state with a negative mean has no density, so the prior is cut off there."""
    a, b = rng.normal(0.5, 1, (2, 5 * n))
    a, b = (x[(a + b > 0) & (a > b / 2)][:n] for x in (a, b))
    return {}, {"a": a, "b": b}, {"y": rng.poisson(np.c_[a + b, a - b / 2])}
