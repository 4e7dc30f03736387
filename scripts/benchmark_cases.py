"""The models of the benchmarks, each as BUGS text with data and as the same posterior for NumPyro."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxgibbs import examples

Data = dict[str, np.ndarray]

CORE = (*(f"stacks_{letter}" for letter in "abcdef"), "alligators")
LARGE = ("logit_glmm", "linear_mixed", "irt_2pl", "robust_regression")


@dataclass(frozen=True)
class Case:
    """`modules` and `dense` list the settings of JAGS and of NumPyro that are worth trying."""

    code: str
    data: Data
    monitor: tuple[str, ...]
    numpyro: Callable[[Data], dict[str, Any]]  # returns the monitored values
    modules: tuple[str, ...] = ("glm", "")
    dense: tuple[bool, ...] = (True, False)


def load(name: str, folder: Path | None = None) -> Case:
    """A large case takes its data from `<folder>/<name>/data.json` if a folder is given, and is else simulated."""
    if name in LARGE:
        code, simulate, *rest = _LARGE[name]
        data = _read(folder / name / "data.json") if folder else simulate(np.random.default_rng(1))
        return Case(code, {key: np.asarray(x, float) for key, x in data.items()}, *rest)
    model, (data_file,) = examples.files(name)
    code, data = model.read_text(), _read(data_file)
    if name == "alligators":
        return Case(code, data, ("alpha", "beta", "gamma", "b", "g", "G2"), _alligators, modules=("",))
    if name == "logistic":
        return Case(code, data, ("beta",), _logistic)
    if name == "occupancy":
        return Case(code, data, ("alpha", "beta", "p"), _occupancy)
    if name == "hidden_markov":
        return Case(code, data, ("stay", "rate"), _hidden_markov)
    ridge, errors = divmod("abcdef".index(name[-1]), 3)
    monitor = ("b0", "b", "sigma", "outlier", *["phi"] * ridge)
    return Case(code, data, monitor, functools.partial(_stacks, errors, ridge))


def _read(path: Path) -> Data:
    return {name: np.array(x, float) for name, x in json.loads(path.read_text()).items()}


def _draw(name: str, family: str, *parameters: Any, shape: tuple[int, ...] = (), seen: Any = None) -> Any:
    """NumPyro is imported here, so that a process that times jaxgibbs never loads it."""
    import numpyro

    law = getattr(numpyro.distributions, family)(*parameters)
    return numpyro.sample(name, law.expand(shape) if shape else law, obs=seen)


def _stacks(errors: int, ridge: int, data: Data) -> dict[str, Any]:
    centre, spread = data["x"].mean(0), data["x"].std(0, ddof=1)
    phi = _draw("phi", "Gamma", 0.01, 0.01) if ridge else 1e-5
    beta0, beta = _draw("beta0", "Normal", 0, 1e5**0.5), _draw("beta", "Normal", 0, phi**-0.5, shape=(3,))
    tau = _draw("tau", "Gamma", 1e-3, 1e-3)
    mu = beta0 + ((data["x"] - centre) / spread) @ beta
    laws: list[tuple[Any, ...]] = [
        ("Normal", mu, tau**-0.5, tau**-0.5),
        ("Laplace", mu, 1 / tau, 2**0.5 / tau),
        ("StudentT", 4, mu, tau**-0.5, (2 / tau) ** 0.5),
    ]
    *law, sigma = laws[errors]
    _draw("Y", *law, seen=data["Y"])
    outlier = abs(data["Y"] - mu) / sigma >= 2.5
    return {"b0": beta0 - (beta / spread) @ centre, "b": beta / spread, "sigma": sigma, "outlier": outlier, "phi": phi}


def _alligators(data: Data) -> dict[str, Any]:
    import jax
    import jax.numpy as jnp
    import numpyro

    lakes, sizes, foods = data["X"].shape
    alpha, beta, gamma = (
        jnp.pad(_draw(name, "Normal", 0, 1e5**0.5, shape=tuple(n - 1 for n in shape)), (1, 0))
        for name, shape in (("alpha", (foods,)), ("beta", (lakes, foods)), ("gamma", (sizes, foods)))
    )
    log_p = jax.nn.log_softmax(alpha + beta[:, None] + gamma)
    numpyro.factor("X", (data["X"] * log_p).sum())
    misfit = 2 * data["X"] * (jnp.log(jnp.maximum(data["X"], 1) / data["n"][..., None]) - log_p)
    centred = {"b": beta - beta.mean(0), "g": gamma - gamma.mean(0)}
    return {"alpha": alpha, "beta": beta, "gamma": gamma, **centred, "G2": misfit.sum()}


def _logistic(data: Data) -> dict[str, Any]:
    beta = _draw("beta", "Normal", 0, 100, shape=data["x"].shape[1:])
    _draw("y", "BernoulliLogits", data["x"] @ beta, seen=data["y"])
    return {"beta": beta}


def _occupancy(data: Data) -> dict[str, Any]:
    import jax
    import jax.numpy as jnp
    import numpyro

    alpha, beta = (_draw(name, "Normal", 0, 0.4**-0.5) for name in ("alpha", "beta"))
    p, seen, eta = _draw("p", "Beta", 1, 1), data["y"].sum(axis=1), alpha + beta * data["forest"]
    present = jax.nn.log_sigmoid(eta) + seen * jnp.log(p) + (data["visits"] - seen) * jnp.log1p(-p)
    numpyro.factor("y", jnp.where(seen > 0, present, jnp.logaddexp(present, jax.nn.log_sigmoid(-eta))).sum())
    return {"alpha": alpha, "beta": beta, "p": p}


def _hidden_markov(data: Data) -> dict[str, Any]:
    import jax
    import jax.numpy as jnp
    import numpyro

    stay, quiet = _draw("stay", "Beta", 2, 1, shape=(2,)), _draw("quiet", "Gamma", 1, 0.2)
    rate = jnp.stack([quiet, quiet + _draw("extra", "Gamma", 2, 0.2)])
    move, emitted = (
        jnp.log(jnp.where(np.eye(2), stay[:, None], 1 - stay[:, None])),
        data["y"][:, None] * jnp.log(rate) - rate,
    )

    def forward(before: Any, now: Any) -> Any:
        return jax.nn.logsumexp(before[:, None] + move, axis=0) + now, None

    numpyro.factor("y", jax.nn.logsumexp(jax.lax.scan(forward, emitted[0], emitted[1:])[0]))
    return {"stay": stay, "rate": rate}


def _columns(data: Data, names: tuple[str, ...]) -> np.ndarray:
    return np.column_stack([data[name] for name in names])


_RISKS = ("age", "bmi", "deprivation", "male", "smoker")
_GLMM = """model {
  for (i in 1:n) {
    readmit[i] ~ dbern(risk[i])
    logit(risk[i]) <- b0 + b[1] * age[i] + b[2] * bmi[i] + b[3] * deprivation[i] +
                      b[4] * male[i] + b[5] * smoker[i] + u[clinic[i]]
  }
  for (j in 1:n.clinic) { u[j] ~ dnorm(0, tau.clinic) }
  b0 ~ dnorm(0, 0.001)
  for (k in 1:5) {
    b[k] ~ dnorm(0, 0.001)
    odds.ratio[k] <- exp(b[k])
  }
  sd.clinic ~ dunif(0, 10)
  tau.clinic <- 1 / (sd.clinic * sd.clinic)
}"""


def glmm_data(rng: np.random.Generator, n: int = 10_000, clinics: int = 100) -> dict[str, Any]:
    x = np.column_stack([rng.normal(size=(n, 3)), rng.random((n, 2)) < [0.5, 0.25]])
    clinic = rng.integers(clinics, size=n)
    eta = -1 + x @ [0.5, 0.3, 0.2, -0.2, 0.6] + rng.normal(0, 0.6, clinics)[clinic]
    sizes = {"n": n, "n.clinic": clinics}
    return sizes | dict(zip(_RISKS, x.T, strict=True)) | {"clinic": clinic + 1, "readmit": rng.logistic(eta) > 0}


def _glmm(data: Data) -> dict[str, Any]:
    import jax.numpy as jnp

    b0, b = _draw("b0", "Normal", 0, 1e3**0.5), _draw("b", "Normal", 0, 1e3**0.5, shape=(5,))
    sd = _draw("sd", "Uniform", 0, 10)
    u = _draw("u", "Normal", 0, sd, shape=(int(data["n.clinic"]),))
    eta = b0 + _columns(data, _RISKS) @ b + u[data["clinic"].astype(int) - 1]
    _draw("readmit", "BernoulliLogits", eta, seen=data["readmit"])
    return {"b0": b0, "b": b, "sd.clinic": sd, "odds.ratio": jnp.exp(b)}


_TRAITS = ("freq", "len", "trial", "primed", "noisy")
_MIXED = """model {
  for (i in 1:n) {
    mu[i] <- b0 + b[1] * freq[i] + b[2] * len[i] + b[3] * trial[i] + b[4] * primed[i] +
             b[5] * noisy[i] + u[subject[i]] + w[item[i]]
    score[i] ~ dnorm(mu[i], tau.resid)
  }
  for (j in 1:n.subject) { u[j] ~ dnorm(0, tau.subject) }
  for (j in 1:n.item) { w[j] ~ dnorm(0, tau.item) }
  b0 ~ dnorm(0, 1.0E-6)
  for (k in 1:5) { b[k] ~ dnorm(0, 1.0E-6) }
  sd.subject ~ dunif(0, 100)
  sd.item ~ dunif(0, 100)
  sd.resid ~ dunif(0, 100)
  tau.subject <- pow(sd.subject, -2)
  tau.item <- pow(sd.item, -2)
  tau.resid <- pow(sd.resid, -2)
  icc.subject <- sd.subject^2 / (sd.subject^2 + sd.item^2 + sd.resid^2)
}"""


def _mixed_data(rng: np.random.Generator) -> dict[str, Any]:
    n, subjects, items = 20_000, 200, 50
    x = np.column_stack([rng.normal(size=(n, 3)), rng.random((n, 2)) < 0.5])
    subject, item = rng.integers(subjects, size=n), rng.integers(items, size=n)
    mu = 5 + x @ [-0.4, 0.3, -0.1, -0.5, 0.2] + rng.normal(0, 0.8, subjects)[subject] + rng.normal(0, 0.5, items)[item]
    groups = {"n": n, "n.subject": subjects, "n.item": items, "subject": subject + 1, "item": item + 1}
    return groups | dict(zip(_TRAITS, x.T, strict=True)) | {"score": rng.normal(mu)}


def _mixed(data: Data) -> dict[str, Any]:
    b0, b = _draw("b0", "Normal", 0, 1e3), _draw("b", "Normal", 0, 1e3, shape=(5,))
    sd = {f"sd.{name}": _draw(f"sd.{name}", "Uniform", 0, 100) for name in ("subject", "item", "resid")}
    mu = b0 + _columns(data, _TRAITS) @ b
    for name in ("subject", "item"):
        mu += _draw(name, "Normal", 0, sd[f"sd.{name}"], shape=(int(data[f"n.{name}"]),))[data[name].astype(int) - 1]
    _draw("score", "Normal", mu, sd["sd.resid"], seen=data["score"])
    return {"b0": b0, "b": b, **sd, "icc.subject": sd["sd.subject"] ** 2 / sum(x**2 for x in sd.values())}


_IRT = """model {
  for (p in 1:n.person) {
    ability[p] ~ dnorm(0, 1)
    for (j in 1:n.item) {
      logit(prob[p, j]) <- slope[j] * (ability[p] - difficulty[j])
      answer[p, j] ~ dbern(prob[p, j])
    }
  }
  for (j in 1:n.item) {
    slope[j] ~ dnorm(1, 1) T(0,)
    difficulty[j] ~ dnorm(mu.diff, tau.diff)
  }
  mu.diff ~ dnorm(0, 0.1)
  sd.diff ~ dt(0, 1, 3) T(0,)
  tau.diff <- pow(sd.diff, -2)
}"""


def _irt_data(rng: np.random.Generator) -> dict[str, Any]:
    persons, items = 500, 20
    eta = rng.lognormal(0.1, 0.3, items) * (rng.normal(size=(persons, 1)) - rng.normal(size=items))
    answer = np.where(rng.random(eta.shape) < 0.05, np.nan, rng.logistic(eta) > 0)
    return {"n.person": persons, "n.item": items, "answer": answer}


def _irt(data: Data) -> dict[str, Any]:
    import numpyro
    from numpyro import distributions as laws

    persons, items = data["answer"].shape
    ability, mu = _draw("ability", "Normal", 0, 1, shape=(persons, 1)), _draw("mu", "Normal", 0, 10**0.5)
    sd = _draw("sd", "FoldedDistribution", laws.StudentT(3))
    slope = _draw("slope", "LeftTruncatedDistribution", laws.Normal(1, 1), 0.0, shape=(items,))
    difficulty = _draw("difficulty", "Normal", mu, sd, shape=(items,))
    with numpyro.handlers.mask(mask=~np.isnan(data["answer"])):
        _draw("answer", "BernoulliLogits", slope * (ability - difficulty), seen=np.nan_to_num(data["answer"]))
    return {"slope": slope, "difficulty": difficulty, "mu.diff": mu, "sd.diff": sd}


_ROBUST = """model {
  for (i in 1:n) {
    mu[i] <- b0 + inprod(X[i, ], b[])
    y[i] ~ dt(mu[i], 1 / sigma^2, nu)
  }
  b0 ~ dnorm(0, 0.01)
  for (k in 1:K) { b[k] ~ dnorm(0, 0.01) }
  sigma ~ dunif(0, 10)
  nu.excess ~ dexp(1 / 29)
  nu <- nu.excess + 1
}"""


def _robust_data(rng: np.random.Generator) -> dict[str, Any]:
    n, columns = 1500, 10
    x = 0.8 * rng.normal(size=(n, columns)) + 0.6 * rng.normal(size=(n, 1))
    return {"n": n, "K": columns, "X": x, "y": 1 + x @ rng.normal(0, 0.5, columns) + rng.standard_t(4, n)}


def _robust(data: Data) -> dict[str, Any]:
    b0, b = _draw("b0", "Normal", 0, 10), _draw("b", "Normal", 0, 10, shape=data["X"].shape[1:])
    sigma, nu = _draw("sigma", "Uniform", 0, 10), 1 + _draw("excess", "Exponential", 1 / 29)
    _draw("y", "StudentT", nu, b0 + data["X"] @ b, sigma, seen=data["y"])
    return {"b0": b0, "b": b, "sigma": sigma, "nu": nu}


# A short warm-up cannot learn a dense mass matrix over hundreds of effects, so those cases try only a diagonal one.
_LARGE: dict[str, tuple[Any, ...]] = {
    "logit_glmm": (_GLMM, glmm_data, ("b0", "b", "sd.clinic", "odds.ratio"), _glmm, ("glm",), (False,)),
    "linear_mixed": (
        _MIXED,
        _mixed_data,
        ("b0", "b", "sd.subject", "sd.item", "sd.resid", "icc.subject"),
        _mixed,
        ("glm",),
        (False,),
    ),
    "irt_2pl": (_IRT, _irt_data, ("slope", "difficulty", "mu.diff", "sd.diff"), _irt, ("",), (False,)),
    "robust_regression": (_ROBUST, _robust_data, ("b0", "b", "sigma", "nu"), _robust, ("",)),
}
