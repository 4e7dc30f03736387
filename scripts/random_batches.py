"""Holds each data set of a batch against its own fit, on seeded random models with random gaps, dropout and zeros.

    python scripts/random_batches.py 0 500                       # unknowns and log densities
    python scripts/random_batches.py 0 80 gradient optimum posterior

Each batch depends on its seed alone. The exit status is 1 if any disagrees.
"""

from __future__ import annotations

import argparse
import collections
import sys
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxgibbs as jg
from jaxgibbs.backend.compile import CPU_OPTIONS
from jaxgibbs.compiled.batch import split_batch
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.graph.evaluate import Arguments, Evaluator
from jaxgibbs.graph.nodes import Leaf

sys.path.insert(0, str(Path(__file__).parent))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from model_generator import generate_batch
from quick_compilation import QUICK
from random_models import CHAINS, DRAWS, LONGER, WARMUP, discrepancies

Arrays = dict[str, Any]
CHECKS = ("gradient", "optimum", "posterior")


def stacked(datasets: list[Arrays]) -> Arrays:
    """The arrays that differ between the data sets. One that a data set lacks is all NA there."""
    examples = {name: np.asarray(x, float) for data in datasets for name, x in data.items()}
    whole = {name: np.array([data.get(name, x * np.nan) for data in datasets]) for name, x in examples.items()}
    return {name: x for name, x in whole.items() if (x != x[0]).any()}


def _active(joint: FactorGraph, row: int) -> dict[Leaf, np.ndarray]:
    return {p.leaf: np.ones(p.leaf.size, bool) if p.active is None else p.active[row] for p in joint.latents}


def _by_cell(joint: FactorGraph, row: int, values: dict[Leaf, Any]) -> dict[str, float]:
    active = _active(joint, row)
    return {
        latent.statement.array.label(int(latent.cells[k])): float(values[latent.leaf][k])
        for latent in joint.latents
        for k in np.flatnonzero(active[latent.leaf])
    }


def _placed(joint: FactorGraph, state: Arrays) -> dict[Leaf, np.ndarray]:
    return {latent.leaf: np.nan_to_num(state[latent.name].ravel()[latent.cells], nan=1.0) for latent in joint.latents}


def _density(joint: FactorGraph, row: int, state: Arrays) -> float:
    ev = Evaluator.on_host(_placed(joint, state), row)
    whole = sum(ev(factor.checked).sum() for factor in joint.factors)
    return float(sum(ev((f.unfilled or f).checked).sum() for f in joint.factors) if np.isfinite(whole) else whole)


def _gradient(joint: FactorGraph, row: int, state: Arrays) -> dict[str, float]:
    """Of all that samplers see, the laws of idle unknowns included."""
    values, arguments = _placed(joint, state), Arguments(joint.terms)
    reals = [leaf for leaf in values if not leaf.range.whole]

    def total(xs: list[jax.Array]) -> jax.Array:
        data = jax.device_put(arguments.shared | {name: x[row] for name, x in arguments.batched.items()})
        ev = Evaluator.traced(values | dict(zip(reals, xs, strict=True)), arguments, data)
        return sum((ev(term).sum() for term in joint.terms), jax.numpy.zeros(()))

    with jax.enable_x64(True):
        slopes = jax.jit(jax.grad(total), compiler_options=QUICK)([values[leaf] for leaf in reals])
    found = {leaf: 0 * x for leaf, x in values.items()} | dict(zip(reals, map(np.asarray, slopes), strict=True))
    return _by_cell(joint, row, found) | {"all finite": float(all(np.isfinite(x).all() for x in found.values()))}


def _differences(what: str, ours: dict[str, Any], own: dict[str, Any], tolerance: float) -> Iterator[str]:
    if ours.keys() != own.keys():
        yield f"the {what} differs in having {sorted(ours.keys() ^ own.keys())}"
    for key in sorted(ours.keys() & own.keys()):
        if not np.allclose(ours[key], own[key], rtol=tolerance, atol=tolerance, equal_nan=True):
            yield f"the {what} has {key} = {ours[key]}, and alone {own[key]}"


def _optimum_faults(model: jg.Model, batch: Arrays, k: int, single: jg.Model, kind: str) -> Iterator[str]:
    def outcome(estimate: Any, at: Any) -> Arrays:
        values = {name: x[at] for name, x in estimate.values.items() if not np.isnan(x[at]).all()}
        return values | {"log density": np.asarray(estimate.log_density)[at]}

    try:
        own = single.optimize(kind)
    except jg.ModelError:
        return
    if own.status == "converged":
        ours = model.optimize_batch(batch, kind, monitor=list(own.values))
        if ours.status[k] != own.status:
            yield f"the {kind} is {ours.status[k]}: {ours.message[k]}"
        else:
            yield from _differences(kind, outcome(ours, k), outcome(own, ...), 1e-3)


def _posterior_faults(model: jg.Model, batch: Arrays, k: int, single: jg.Model, state: Arrays) -> Iterator[str]:
    """Over every stochastic cell. An alarm counts if it recurs in longer runs."""
    for thin in (1, LONGER):
        run: Arrays = {"thin": thin, "seed": thin, "monitor": list(state), "progress": False}
        run["check_convergence"] = False
        many, one = model.sample_batch(batch, DRAWS, WARMUP, CHAINS, **run), single.sample(DRAWS, WARMUP, CHAINS, **run)
        pair = [many["posterior"][name].values[:, :, k] for name in state], [one["posterior"][n].values for n in state]
        ours, own = (np.concatenate([x.reshape(CHAINS, DRAWS, -1) for x in arrays], axis=-1) for arrays in pair)
        known = ~np.isnan(own[0, 0])
        if (ratio := discrepancies(ours[..., known], own[..., known]).max()) <= 1:
            return
    yield f"the posterior differs by {ratio:.1f} times the limit"


def compare(code: str, members: list[tuple[Arrays, Arrays]], checks: Collection[str] = ()) -> Iterator[str]:
    """`members` has each data set and a state of its model. The `checks` compile, and are made on the last of them."""
    datasets = [data for data, _ in members]
    model, batch = jg.Model(code, datasets[0]), stacked(datasets)
    split = split_batch(model._compiled, batch)
    places = {int(k): (group.joint, row) for group in split.groups for row, k in enumerate(group.numbers)}
    for k, (data, state) in enumerate(members):
        try:
            single = jg.Model(code, data)
        except jg.ModelError as error:
            yield from [f"data set {k + 1} is accepted, although {error.problem}"] * (k in places)
            continue
        if k not in places:
            yield f"data set {k + 1} is rejected: {split.rejected[k].problem}"
            continue
        both = places[k], (single._compiled.joint, 0)
        ours, own = (_by_cell(*at, _placed(at[0], state)) | {"log density": _density(*at, state)} for at in both)
        found = list(_differences("state", ours, own, 1e-9))
        for check in checks if k == len(members) - 1 else ():
            if check == "gradient":
                found += _differences(check, _gradient(*both[0], state), _gradient(*both[1], state), 1e-7)
            elif check == "optimum":
                found += [fault for kind in ("map", "mle") for fault in _optimum_faults(model, batch, k, single, kind)]
            else:
                found += _posterior_faults(model, batch, k, single, state)
        yield from (f"in data set {k + 1}, {fault}" for fault in found)


def faults(seed: int, checks: Collection[str] = ()) -> Iterator[str]:
    code, members = generate_batch(seed)
    shapes = [{name: x.shape for name, x in state.items()} for _, state in members]
    yield from compare(code, [own for own, shape in zip(members, shapes, strict=True) if shape == shapes[0]], checks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int, help="one past the last seed")
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(CHECKS)}")
    options = parser.parse_args()
    if unknown := set(options.checks) - set(CHECKS):
        parser.error(f"unknown check {min(unknown)}")
    CPU_OPTIONS.update(QUICK)
    warnings.simplefilter("ignore", jg.ModelWarning)
    counts = collections.Counter({"batches": 0, "disagreements": 0})
    for seed in range(options.first, options.stop):
        try:
            found = list(faults(seed, options.checks))
        except Exception as error:
            found = [f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"]
        counts.update(batches=1, disagreements=bool(found))
        if found:
            print(f"seed {seed}: {'; '.join(found)}", flush=True)
    print(", ".join(f"{n} {what}" for what, n in counts.items()))
    return int(counts["disagreements"] > 0)


if __name__ == "__main__":
    sys.exit(main())
