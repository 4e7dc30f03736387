"""Some posteriors of the benchmarks, written for PyMC as `benchmark_numpyro` has them, and nutpie's NUTS on them.

Each model's function returns the monitored values. Numba compiles the density, so no gradient calls Python.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
from benchmark_numpyro import RISKS, TRAITS, Data, columns
from threadpoolctl import threadpool_limits

Adaptation = Literal["diag", "low_rank"]
ADAPTATIONS: dict[str, Adaptation] = {"diagonal": "diag", "low rank": "low_rank"}
_LOOK_MS = 10  # between two looks at the chains' progress


def _stacks(errors: int, ridge: int, data: Data) -> dict[str, Any]:
    centre, spread = data["x"].mean(0), data["x"].std(0, ddof=1)
    phi = pm.Gamma("phi", 0.01, 0.01) if ridge else 1e-5
    beta0, beta = pm.Normal("beta0", 0, 1e5**0.5), pm.Normal("beta", 0, phi**-0.5, shape=3)
    tau = pm.Gamma("tau", 1e-3, 1e-3)
    mu = beta0 + pt.dot((data["x"] - centre) / spread, beta)
    laws = [
        (pm.Normal, {"sigma": tau**-0.5}, tau**-0.5),
        (pm.Laplace, {"b": 1 / tau}, 2**0.5 / tau),
        (pm.StudentT, {"nu": 4, "sigma": tau**-0.5}, (2 / tau) ** 0.5),
    ]
    law, parameters, sigma = laws[errors]
    law("Y", mu=mu, **parameters, observed=data["Y"])
    b, outlier = beta / spread, abs(mu - data["Y"]) / sigma >= 2.5
    return {"b0": beta0 - (b * centre).sum(), "b": b, "sigma": sigma, "outlier": outlier, "phi": phi}


def _alligators(data: Data) -> dict[str, Any]:
    def effect(name: str, *shape: int) -> Any:
        free = pm.Normal(name, 0, 1e5**0.5, shape=[n - 1 for n in shape])
        return pt.zeros(shape)[(slice(1, None),) * len(shape)].set(free)

    lakes, sizes, foods = data["X"].shape
    alpha, beta, gamma = effect("alpha", foods), effect("beta", lakes, foods), effect("gamma", sizes, foods)
    log_p = pt.special.log_softmax(alpha + beta[:, None] + gamma, axis=-1)
    pm.Potential("X", (log_p * data["X"]).sum())
    misfit = -2 * (log_p - np.log(np.maximum(data["X"], 1) / data["n"][..., None])) * data["X"]
    centred = {"b": beta - beta.mean(0), "g": gamma - gamma.mean(0)}
    return {"alpha": alpha, "beta": beta, "gamma": gamma, **centred, "G2": misfit.sum()}


def _logistic_terms(name: str, eta: Any, y: np.ndarray) -> None:
    """One softplus for each response, where `pm.Bernoulli` computes two."""
    pm.Potential(name, -pt.softplus(eta * (1 - 2 * y)).sum())


def _glmm(data: Data) -> dict[str, Any]:
    b0, b = pm.Normal("b0", 0, 1e3**0.5), pm.Normal("b", 0, 1e3**0.5, shape=5)
    sd = pm.Uniform("sd", 0, 10)
    u = pm.Normal("u", 0, sd, shape=int(data["n.clinic"]))
    eta = b0 + pt.dot(columns(data, RISKS), b) + u[data["clinic"].astype(int) - 1]
    _logistic_terms("readmit", eta, data["readmit"])
    return {"b0": b0, "b": b, "sd.clinic": sd, "odds.ratio": pt.exp(b)}


def _mixed(data: Data) -> dict[str, Any]:
    b0, b = pm.Normal("b0", 0, 1e3), pm.Normal("b", 0, 1e3, shape=5)
    sd = {f"sd.{name}": pm.Uniform(f"sd.{name}", 0, 100) for name in ("subject", "item", "resid")}
    mu = b0 + pt.dot(columns(data, TRAITS), b)
    for name in ("subject", "item"):
        mu += pm.Normal(name, 0, sd[f"sd.{name}"], shape=int(data[f"n.{name}"]))[data[name].astype(int) - 1]
    pm.Normal("score", mu, sd["sd.resid"], observed=data["score"])
    return {"b0": b0, "b": b, **sd, "icc.subject": sd["sd.subject"] ** 2 / sum(x**2 for x in sd.values())}


def _irt(data: Data) -> dict[str, Any]:
    (persons, items), (person, item) = data["answer"].shape, np.nonzero(~np.isnan(data["answer"]))
    ability, mu = pm.Normal("ability", 0, 1, shape=persons), pm.Normal("mu", 0, 10**0.5)
    sd = pm.HalfStudentT("sd", 3, 1)
    slope = pm.TruncatedNormal("slope", 1, 1, lower=0, shape=items)
    difficulty = pm.Normal("difficulty", mu, sd, shape=items)
    _logistic_terms("answer", slope[item] * (ability[person] - difficulty[item]), data["answer"][person, item])
    return {"slope": slope, "difficulty": difficulty, "mu.diff": mu, "sd.diff": sd}


def _robust(data: Data) -> dict[str, Any]:
    b0, b = pm.Normal("b0", 0, 10), pm.Normal("b", 0, 10, shape=data["X"].shape[1:])
    sigma, nu = pm.Uniform("sigma", 0, 10), 1 + pm.Exponential("excess", 1 / 29)
    pm.StudentT("y", nu, mu=b0 + pt.dot(data["X"], b), sigma=sigma, observed=data["y"])
    return {"b0": b0, "b": b, "sigma": sigma, "nu": nu}


def _smooth_curve(data: Data) -> dict[str, Any]:
    limits = {"height": (0, 5), "reach": (0.1, 5), "noise": (0.01, 3)}
    level, own = pm.Normal("level", 0, 10), {name: pm.Uniform(name, *ends) for name, ends in limits.items()}
    squares = np.square(data["day"][:, None] - data["day"])
    smooth = own["height"] ** 2 * pt.exp(-0.5 / own["reach"] ** 2 * squares)
    pm.MvNormal("assay", level, smooth + own["noise"] ** 2 * np.eye(len(squares)), observed=data["assay"])
    return {"level": level, **own}


def _rating_floor(data: Data) -> dict[str, Any]:
    readers, _, ratings = data["tally"].shape
    own = {f"{name}.sd": pm.Uniform(f"{name}.sd", 0, top) for name, top in (("gap", 3), ("spread", 2), ("bias", 3))}
    own |= {"gap.mean": pm.Normal("gap.mean", 1, 2), "spread.mean": pm.Normal("spread.mean", 0, 1)}
    # Sorted independent normals are normals that are held in order.
    order = {"transform": pm.distributions.transforms.ordered, "initval": np.linspace(-1, 1, ratings - 1)}
    base, u = pm.Normal("base", 0, 2, shape=ratings - 1, **order), pm.Normal("u", shape=3 * readers)
    (reader, diseased), tally = np.divmod(np.arange(2 * readers), 2), data["tally"].reshape(-1, ratings)
    bias, gap, spread = (u[k * readers + reader] for k in range(3))
    centre = own["bias.sd"] * bias + (own["gap.mean"] + own["gap.sd"] * gap) * diseased
    width = pt.exp((own["spread.mean"] + own["spread.sd"] * spread) * diseased)
    below = 0.5 * pt.erfc((centre[:, None] - base) / (2**0.5 * width[:, None]))
    differences = np.eye(ratings) - np.eye(ratings, k=1)  # the last row is for a final 1
    mass = pt.maximum(pt.dot(below, differences[:-1]) + differences[-1], 1e-6)
    pm.Potential("tally", (pt.log(mass) * tally).sum() - (pt.log(mass.sum(axis=1)) * tally.sum(axis=1)).sum())
    return {"base": base, **own}


MODELS: dict[str, Callable[[Data], dict[str, Any]]] = {
    **{f"stacks_{letter}": functools.partial(_stacks, k % 3, k // 3) for k, letter in enumerate("abcdef")},
    "alligators": _alligators,
    "field/logit_glmm": _glmm,
    "field/linear_mixed": _mixed,
    "field/irt_2pl": _irt,
    "field/robust_regression": _robust,
    "hard/smooth_curve": _smooth_curve,
    "hard/rating_floor": _rating_floor,
}


def compiled(name: str, data: Data, monitor: Sequence[str]) -> Any:
    """The model as nutpie samples it. It keeps the monitored cells side by side, as `kept`."""
    with pm.Model(check_bounds=False) as model:
        values = MODELS[name](data)
        pm.Deterministic("kept", pt.concatenate([values[own].ravel().astype("float64") for own in monitor]))
    return nutpie.compile_pymc_model(model, backend="numba", var_names=["kept"], freeze_model=True)


def sample(
    model: Any, adaptation: Adaptation, chains: int, warmup: int, least: int, most: int, seconds: float
) -> list[tuple[np.ndarray, float]]:
    """Each chain's kept draws, and the seconds that they took, on a core of its own.

    The chains stop once each has `least` draws and has drawn for so many `seconds`, or has `most` draws.
    """
    looks: list[list[tuple[float, int]]] = [[] for _ in range(chains)]  # the time and the kept draws, after warm-up
    enough = threading.Event()

    def look(progress: list[Any]) -> None:
        for own, chain in zip(looks, progress, strict=True):
            if 0 < (count := chain.finished_draws - warmup) < most:
                own.append((time.perf_counter(), count))
        if all(own and own[-1][1] >= least and own[-1][0] - own[0][0] >= seconds for own in looks):
            enough.set()

    sizes = {"tune": warmup, "draws": most, "chains": chains, "cores": chains, "save_warmup": False}
    watching = {"blocking": False, "progress_bar": False, "progress_callback": look, "progress_rate": _LOOK_MS}
    with threadpool_limits(1, "blas"):  # its threads would take the other chains' cores
        sampler = nutpie.sample(model, adaptation=adaptation, seed=1, **sizes, **watching)
        trace = None
        while trace is None:
            with contextlib.suppress(TimeoutError):
                trace = sampler.abort() if enough.is_set() else sampler.wait(timeout=0.05)
    found = []
    for draws, own in zip(trace["posterior"]["kept"].values, looks, strict=True):
        draws = draws[~np.isnan(draws).all(axis=1)]  # the shorter chains are padded
        (began, first), (ended, last) = own[0], own[-1]
        found.append((draws, (ended - began) * len(draws) / (last - first)))
    return found
