"""Simulation-based calibration (Talts et al. 2018) of whole runs: starts, warm-up and sampling.

    python scripts/calibrate.py                                  # the built-in models, then a planted error
    python scripts/calibrate.py --only chains counts             # some of them
    python scripts/calibrate.py model.bug --data data.json       # any model with proper priors

Each replicate draws the unknowns and the observations from the model, and fits those observations. If the sampler is
right, the rank of each true value among its posterior draws is uniform. The data give the covariates, the sizes and
which cells are observed. The exit status is 1 if a model fails, or if the planted error passes.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

import jaxgibbs as jg
from jaxgibbs.compiled.batch import split_batch
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.io.data import read_data
from jaxgibbs.numerics import variates

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from geweke_models import MODELS

DEGREE = 4  # of the polynomials in the test of uniformity
# Ranks are uniform only among independent draws. Fits are repeated with more thinning until neighbours are nearly so.
CORRELATED, MORE_THINNING, MOST_THIN = 0.1, 4, 1000
BINS, PANELS = 16, 12


@dataclass(frozen=True)
class Ranks:
    """Each quantity's ranks, spread over (0, 1), in the replicates that ran."""

    shares: dict[str, np.ndarray]
    failed: int
    thin: int

    def p_values(self) -> dict[str, float]:
        """Neyman's smooth test, which sees a shift, a wrong spread, a skew and wrong tails. The smallest is first."""
        found = {}
        for name, u in self.shares.items():
            sums = np.polynomial.legendre.legvander(2 * u - 1, DEGREE).sum(axis=0)[1:]
            found[name] = float(stats.chi2.sf(sums**2 @ (2 * np.arange(1, DEGREE + 1) + 1) / u.size, DEGREE))
        return dict(sorted(found.items(), key=lambda item: item[1]))


def log_likelihood(joint: FactorGraph, values: Mapping[str, np.ndarray]) -> np.ndarray:
    """Ranks of the unknowns alone would pass a sampler that ignores the data (Modrak et al. 2023)."""
    ev = Evaluator.on_host({latent.leaf: values[latent.name][..., latent.cells] for latent in joint.latents})
    lead = next(iter(values.values())).shape[:-1]
    return sum((ev(factor.density).sum(axis=-1) for factor in joint.sampled if factor.observed), np.zeros(lead))


def rank(truth: np.ndarray, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Exactly uniform on (0, 1) if the true value is exchangeable with the draws, whatever their ties."""
    tied = np.isclose(draws, truth, rtol=1e-14, atol=0)
    below = np.sum((draws < truth) & ~tied, axis=0)
    return (below + (tied.sum(axis=0) + 1) * rng.uniform(size=truth.shape)) / (len(draws) + 1)


def autocorrelation(draws: np.ndarray) -> float:
    """At lag 1, of the ranks of (draw, replicate) values, over all replicates. Independent draws give 0."""
    centred = stats.rankdata(draws, axis=0) - (len(draws) + 1) / 2
    variance = np.sum(centred**2)
    return float(np.sum(centred[1:] * centred[:-1]) / variance + 1 / len(draws)) if variance else 0.0


def calibrate(
    model: jg.Model, data: Any, options: argparse.Namespace, while_fitting: Any = contextlib.nullcontext
) -> Ranks:
    given, count = read_data(data).values, options.replicates
    arrays = {group.site.statement.array.name: group.site.statement.array for group in model.plan().joint.groups}
    simulated = model.simulate(count, monitor=list(arrays), seed=options.seed)
    groups = [simulated[name] for name in ("prior", "prior_predictive") if hasattr(simulated, name)]
    truth = {name: np.asarray(x).reshape(count, -1) for group in groups for name, x in group.data_vars.items()}
    # The model has no density where its parameters are invalid, so such draws are none of its replicates.
    valid = np.all([np.isfinite(truth[name][:, arrays[name].always_given]).all(axis=1) for name in arrays], axis=0)
    truth, count = {name: x[valid] for name, x in truth.items()}, int(valid.sum())
    batch = {
        name: np.where(arrays[name].always_given, truth[name], np.nan).reshape(count, *arrays[name].shape)
        for name in arrays.keys() & given.keys()
    }
    unknown = {name: np.isfinite(truth[name]).any(axis=0) & ~array.always_given for name, array in arrays.items()}
    names = [name for name, cells in unknown.items() if cells.any()]
    joint, thin = split_batch(model._compiled, batch).groups[0].joint, options.thin
    settings = {"draws": options.draws, "warmup": options.warmup, "seed": options.seed + 1, "chains": 1}
    while True:
        with while_fitting():
            fit = model.sample_batch(
                batch, thin=thin, monitor=names, progress=False, check_convergence=False, **settings
            )
        draws = {name: np.asarray(fit["posterior"][name]).reshape(options.draws, count, -1) for name in names}
        pairs = {
            arrays[name].label(int(cell)): (truth[name][:, cell], draws[name][..., cell])
            for name in names
            for cell in np.flatnonzero(unknown[name])
        }
        pairs["log likelihood"] = log_likelihood(joint, truth), log_likelihood(joint, draws)
        ran = ~np.isin(np.arange(1, count + 1), list(jg.failures(fit)))
        correlated = any(autocorrelation(own[:, ran]) > CORRELATED for _, own in pairs.values())
        if not correlated or thin * MORE_THINNING > MOST_THIN:
            break
        thin *= MORE_THINNING
    rng = np.random.default_rng(options.seed)
    return Ranks({name: rank(x[ran], own[:, ran], rng) for name, (x, own) in pairs.items()}, int(np.sum(~ran)), thin)


def plot(ranks: Ranks, title: str, path: Path) -> None:
    """Histograms of the least uniform ranks, over the band that holds 99% of a uniform one's bars."""
    worst = list(ranks.p_values().items())[:PANELS]
    rows = -(-len(worst) // 4)
    figure = Figure(figsize=(12, 0.5 + 2.2 * rows), layout="constrained")
    figure.suptitle(f"{title}: the {len(worst)} least uniform of {len(ranks.shares)} ranks")
    for k, (name, p) in enumerate(worst, 1):
        axes, u = figure.add_subplot(rows, 4, k), ranks.shares[name]
        axes.axhspan(*stats.binom.interval(0.99, u.size, 1 / BINS), color="0.88")
        axes.hist(u, BINS, range=(0, 1), alpha=0.75, edgecolor="white")
        axes.set(title=f"{name} (p = {p:.2g})", xlim=(0, 1), xlabel="rank of the true value", ylabel="replicates")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def report(name: str, ranks: Ranks, level: float, folder: Path) -> bool:
    """Whether the model passes, at a false-alarm rate that is shared among its quantities (Bonferroni)."""
    worst, p = next(iter(ranks.p_values().items()))
    adjusted = min(1.0, p * len(ranks.shares))
    passed = adjusted > level and not ranks.failed
    words = f"{len(ranks.shares):3} quantities, thin {ranks.thin}, {ranks.failed} failed fits"
    print(f"{name:18} {'pass' if passed else 'FAIL'} {words}, adjusted p {adjusted:.2g} ({worst})", flush=True)
    plot(ranks, name, folder / f"{name}.png")
    return passed


def built_in(name: str) -> tuple[jg.Model, dict[str, Any]]:
    case = MODELS[name]
    fixed, _, observed = case.simulate(np.random.default_rng(0), 2)
    data = fixed | {key: x[0] for key, x in observed.items()}
    return jg.Model(case.code, data, plain=case.plain), data


@contextlib.contextmanager
def planted_error() -> Iterator[None]:
    """Adds a half to the shape of each conjugate gamma draw, as one observation counted twice would."""
    draw = variates.gamma
    with mock.patch.object(variates, "gamma", lambda noise, shape, **rest: draw(noise, shape + 0.5, **rest)):
        yield


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path, help="a model file; without one, the built-in models")
    parser.add_argument("--data", nargs="+", type=Path, default=[])
    parser.add_argument("--only", nargs="+", choices=list(MODELS), metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--draws", type=int, default=31, help="kept in each replicate")
    parser.add_argument("--thin", type=int, default=10, help="to begin with; it rises while the draws are correlated")
    parser.add_argument("--warmup", type=int, default=200)
    parser.add_argument("--false-alarm", type=float, default=0.01, help="the chance that a right sampler fails the run")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--plots", type=Path, default=Path("calibration"), help="the folder for the rank plots")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    if options.model:
        cases: dict[str, tuple[jg.Model, Any]] = {
            options.model.stem: (jg.Model.from_file(options.model, options.data), options.data)
        }
    else:
        cases = {name: built_in(name) for name in options.only or MODELS}
    level = options.false_alarm / len(cases)
    passed = []
    for name, case in cases.items():
        with contextlib.nullcontext() if options.model else MODELS[name].planning():
            passed.append(report(name, calibrate(*case, options), level, options.plots))
    caught = True
    if not options.model and not options.only:
        ranks = calibrate(*built_in("conjugate"), options, planted_error)
        caught = not report("planted_error", ranks, level, options.plots)
        print(f"The planted error was {'caught' if caught else 'MISSED'}.")
    print(
        f"{sum(passed)} of {len(passed)} models pass, with {options.replicates} replicates each, at a false-alarm rate "
        f"of {options.false_alarm:g} for the run (adjusted p above {level:.2g}). Plots are in {options.plots}."
    )
    return 0 if all(passed) and caught else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except jg.ModelError as error:
        sys.exit(str(error))
