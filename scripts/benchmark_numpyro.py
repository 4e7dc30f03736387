"""Some posteriors of the benchmarks, written for NumPyro. Each function returns the monitored values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

Data = dict[str, np.ndarray]
RISKS = ("age", "bmi", "deprivation", "male", "smoker")
TRAITS = ("freq", "len", "trial", "primed", "noisy")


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


def columns(data: Data, names: tuple[str, ...]) -> np.ndarray:
    return np.column_stack([data[name] for name in names])


def _glmm(data: Data) -> dict[str, Any]:
    import jax.numpy as jnp

    b0, b = _draw("b0", "Normal", 0, 1e3**0.5), _draw("b", "Normal", 0, 1e3**0.5, shape=(5,))
    sd = _draw("sd", "Uniform", 0, 10)
    u = _draw("u", "Normal", 0, sd, shape=(int(data["n.clinic"]),))
    eta = b0 + columns(data, RISKS) @ b + u[data["clinic"].astype(int) - 1]
    _draw("readmit", "BernoulliLogits", eta, seen=data["readmit"])
    return {"b0": b0, "b": b, "sd.clinic": sd, "odds.ratio": jnp.exp(b)}


def _mixed(data: Data) -> dict[str, Any]:
    b0, b = _draw("b0", "Normal", 0, 1e3), _draw("b", "Normal", 0, 1e3, shape=(5,))
    sd = {f"sd.{name}": _draw(f"sd.{name}", "Uniform", 0, 100) for name in ("subject", "item", "resid")}
    mu = b0 + columns(data, TRAITS) @ b
    for name in ("subject", "item"):
        mu += _draw(name, "Normal", 0, sd[f"sd.{name}"], shape=(int(data[f"n.{name}"]),))[data[name].astype(int) - 1]
    _draw("score", "Normal", mu, sd["sd.resid"], seen=data["score"])
    return {"b0": b0, "b": b, **sd, "icc.subject": sd["sd.subject"] ** 2 / sum(x**2 for x in sd.values())}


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


def _robust(data: Data) -> dict[str, Any]:
    b0, b = _draw("b0", "Normal", 0, 10), _draw("b", "Normal", 0, 10, shape=data["X"].shape[1:])
    sigma, nu = _draw("sigma", "Uniform", 0, 10), 1 + _draw("excess", "Exponential", 1 / 29)
    _draw("y", "StudentT", nu, b0 + data["X"] @ b, sigma, seen=data["y"])
    return {"b0": b0, "b": b, "sigma": sigma, "nu": nu}


def _smooth_curve(data: Data) -> dict[str, Any]:
    import jax.numpy as jnp

    limits = {"height": (0, 5), "reach": (0.1, 5), "noise": (0.01, 3)}
    level, own = _draw("level", "Normal", 0, 10), {name: _draw(name, "Uniform", *ends) for name, ends in limits.items()}
    gaps = data["day"][:, None] - data["day"]
    covariance = own["height"] ** 2 * jnp.exp(-0.5 * (gaps / own["reach"]) ** 2) + own["noise"] ** 2 * np.eye(len(gaps))
    _draw("assay", "MultivariateNormal", jnp.full(len(gaps), level), covariance, seen=data["assay"])
    return {"level": level, **own}


def _rating_floor(data: Data) -> dict[str, Any]:
    import jax
    import jax.numpy as jnp
    import numpyro

    readers, _, ratings = data["tally"].shape
    own = {
        f"{name}.sd": _draw(f"{name}.sd", "Uniform", 0, top) for name, top in (("gap", 3), ("spread", 2), ("bias", 3))
    }
    own |= {"gap.mean": _draw("gap.mean", "Normal", 1, 2), "spread.mean": _draw("spread.mean", "Normal", 0, 1)}
    base, u = (
        jnp.sort(_draw("loose", "Normal", 0, 2, shape=(ratings - 1,))),
        _draw("u", "Normal", shape=(3, readers, 1)),
    )
    centre = own["bias.sd"] * u[0] + np.arange(2) * (own["gap.mean"] + own["gap.sd"] * u[1])
    width = jnp.exp(np.arange(2) * (own["spread.mean"] + own["spread.sd"] * u[2]))
    below = jax.scipy.special.ndtr((base - centre[..., None]) / width[..., None])
    mass = jnp.maximum(jnp.diff(below, prepend=0.0, append=1.0), 1e-6)
    numpyro.factor("tally", (data["tally"] * jnp.log(mass / mass.sum(axis=-1, keepdims=True))).sum())
    return {"base": base, **own}


MODELS: dict[str, Callable[[Data], dict[str, Any]]] = {
    **{f"stacks_{letter}": functools.partial(_stacks, k % 3, k // 3) for k, letter in enumerate("abcdef")},
    "alligators": _alligators,
    "logistic": _logistic,
    "occupancy": _occupancy,
    "hidden_markov": _hidden_markov,
    "field/logit_glmm": _glmm,
    "field/linear_mixed": _mixed,
    "field/irt_2pl": _irt,
    "field/robust_regression": _robust,
    "hard/smooth_curve": _smooth_curve,
    "hard/rating_floor": _rating_floor,
}
# A short warm-up cannot learn a dense mass matrix over hundreds of effects, so these try only a diagonal one.
DIAGONAL = ("field/logit_glmm", "field/linear_mixed", "field/irt_2pl")
