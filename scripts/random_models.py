"""Holds jaxgibbs against a scalar interpreter, its own plain plan and JAGS, on seeded random models.

    python scripts/random_models.py 0 500             # log densities, derived values, plans and starts
    python scripts/random_models.py 0 500 --sample    # posteriors too
    python scripts/random_models.py 17 18 --show      # the text and the plan of one model

Each model depends on its seed alone, so a range can be split, or resumed after Ctrl-C.
The exit status is 1 if any disagrees.
"""

from __future__ import annotations

import argparse
import collections
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import jaxgibbs as jg
from jaxgibbs.backend.compile import CPU_OPTIONS
from jaxgibbs.compiled.batch import split_batch
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.initialize.inits import given_values

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from interpreter import Interpreter
from model_generator import generate

CHAINS, BATCHES, WARMUP, DRAWS = 4, 10, 500, 1500
FALSE_ALARM = 1e-3  # of one comparison of two posteriors, over all their cells
LONGER = 10  # an alarm is a disagreement if it recurs in fresh runs that are thinned by this

Arrays = dict[str, Any]
Sampler = Callable[[int, int], np.ndarray]  # (thinning, seed) -> draws with the axes (chain, draw, cell)


def _against_interpreter(code: str, data: Arrays, state: Arrays, joint: FactorGraph, dataset: int) -> Iterator[str]:
    values: Arrays = {
        name: np.where(np.isnan(data.get(name, np.nan)), x, data.get(name, 0)) for name, x in state.items()
    }
    plain = Interpreter(code, data | values)
    ev = Evaluator.on_host(
        {latent.leaf: values[latent.name].ravel()[latent.cells] for latent in joint.latents}, dataset
    )
    ours, expected = float(sum(ev(factor.checked).sum() for factor in joint.factors)), plain.log_density()
    for latent in joint.latents:  # the graph takes each unknown's own bounds for granted
        if ((ev(latent.leaf) < ev(latent.lower)) | (ev(latent.leaf) > ev(latent.upper))).any():
            ours = -np.inf
    if not np.isclose(-np.inf if np.isnan(ours) else ours, expected, rtol=1e-9, atol=1e-8):
        yield f"the log density is {ours}, and the interpreter gives {expected}"
    for name in {node.name for node in plain.nodes} - set(values):
        if not np.allclose(ev(joint.value(joint.arrays[name])), plain.arrays[name].ravel(), rtol=1e-9, equal_nan=True):
            yield f"{name} differs from the interpreter's"


def density_faults(case: Any, model: jg.Model) -> Iterator[str]:
    """At the state that made the data, at another that the data may rule out, and in a batch with other data."""
    names, (other, own) = case.states[0], case.twin
    for state in case.states:
        yield from _against_interpreter(case.code, case.data, state, model._compiled.keeping(names), 0)
    if batch := {name: np.stack([x, other[name]]) for name, x in case.data.items() if x is not other[name]}:
        joint = split_batch(model._compiled, batch).groups[0].keeping(names)
        yield from (f"in a batch, {fault}" for fault in _against_interpreter(case.code, other, own, joint, 1))


def start_faults(model: jg.Model, seed: int) -> Iterator[str]:
    model.plan()
    _, failures = model._compiled.starter([given_values(model._compiled.joint, {})] * CHAINS, np.arange(1), seed)
    yield from (f"no start: {error.problem}" for error in failures.values())


def _cells(case: Any) -> list[tuple[str, tuple[int, ...]]]:
    return [(name, tuple(cell)) for name, x in case.unknowns.items() for cell in np.argwhere(~np.isnan(x)).tolist()]


def _label(name: str, cell: tuple[int, ...]) -> str:
    return f"{name}[{','.join(str(k + 1) for k in cell)}]"


def our_sampler(case: Any, model: jg.Model) -> Sampler:
    def run(thin: int, seed: int) -> np.ndarray:
        shapes = {name: x.shape for name, x in case.unknowns.items()}
        fit = model.sample(DRAWS, WARMUP, CHAINS, thin, seed, list(shapes), progress=False, check_convergence=False)
        arrays = {name: fit["posterior"][name].values.reshape(CHAINS, DRAWS, *shape) for name, shape in shapes.items()}
        return np.stack([arrays[name][(..., *cell)] for name, cell in _cells(case)], axis=-1)

    return run


def _r_dump(values: dict[str, Any]) -> str:
    lines = []
    for name, value in values.items():
        x = np.array(value, float, ndmin=1)
        text = f"c({', '.join('NA' if np.isnan(v) else repr(v) for v in x.ravel(order='F').tolist())})"
        lines.append(f"`{name}` <- " + (f"structure({text}, .Dim=c{x.shape})" if x.ndim > 1 else text))
    return "\n".join(lines) + "\n"


class JagsFailed(Exception):
    pass


def jags_sampler(case: Any) -> Sampler:
    def run(thin: int, seed: int) -> np.ndarray:
        chains = range(1, CHAINS + 1)
        script = ["model in model.bug", "data in data.R", f"compile, nchains({CHAINS})"]
        script += [f"parameters in inits{k}.R, chain({k})" for k in chains] + ["initialize", f"update {2 * WARMUP}"]
        script += [f"monitor {name}, thin({thin})" for name in case.unknowns] + [f"update {DRAWS * thin}", "coda *"]
        files = {"model.bug": case.code, "data.R": _r_dump(case.data), "script": "\n".join([*script, "exit\n"])}
        for k in chains:
            generator = f'`.RNG.name` <- "base::Mersenne-Twister"\n`.RNG.seed` <- {seed * CHAINS + k}\n'
            files[f"inits{k}.R"] = _r_dump(case.unknowns) + generator
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for file, text in files.items():
                (folder / file).write_text(text)
            done = subprocess.run(["jags", "script"], cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode or not (folder / "CODAindex.txt").exists():
                raise JagsFailed(" ".join(done.stderr.split()))
            labels = (folder / "CODAindex.txt").read_text().split()[::3]
            draws = np.array([np.loadtxt(folder / f"CODAchain{k}.txt", usecols=1).reshape(-1, DRAWS).T for k in chains])
        return draws[..., [labels.index(name if name in labels else _label(name, cell)) for name, cell in _cells(case)]]

    return run


def discrepancies(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each cell, the larger t statistic of its pooled rank and of that rank's square, over the critical value.

    Errors come from batch means, and are at least those of independent draws. The level is Bonferroni's.
    """
    both = np.stack([a, b]).astype(np.float32)  # so that a cell which a sum fixes is constant
    ranks = stats.rankdata(both.reshape(-1, a.shape[-1]), axis=0).reshape(both.shape) / both[..., 0].size - 0.5
    features = np.stack([ranks, ranks**2], axis=-1)
    means = features.reshape(2, CHAINS * BATCHES, -1, *features.shape[-2:]).mean(axis=2)
    variance = np.maximum(means.var(axis=1, ddof=1) / (CHAINS * BATCHES), features.var(axis=(0, 1, 2)) / a[..., 0].size)
    t = np.abs(means[0].mean(axis=0) - means[1].mean(axis=0)) / np.sqrt(variance.sum(axis=0) + 1e-20)
    return t.max(axis=-1) / stats.t.isf(FALSE_ALARM / (2 * t.size), CHAINS * BATCHES - 1)


def posterior_faults(case: Any, model: jg.Model, seed: int, plain: bool, counts: collections.Counter) -> Iterator[str]:
    """Against JAGS where it runs the model; against the plain plan where it does not, or if `plain`."""
    ours = our_sampler(case, model)
    draws = ours(1, seed)

    def against(name: str, other: Sampler) -> Iterator[str]:
        alarm = discrepancies(draws, other(1, seed + 1)).max() > 1
        counts[f"posteriors held against {name}"] += 1
        if alarm:
            counts["first alarms"] += 1
            a, b = ours(LONGER, seed + 2), other(LONGER, seed + 3)
            if (ratios := discrepancies(a, b)).max() > 1:
                k = int(ratios.argmax())
                x, y = (f"{own[..., k].mean():.4g} (sd {own[..., k].std():.3g})" for own in (a, b))
                yield f"{_label(*_cells(case)[k])} is {x}, and {y} under {name}: {ratios[k]:.1f} times the limit"

    try:
        if shutil.which("jags") is None:
            raise JagsFailed
        yield from against("JAGS", jags_sampler(case))
    except JagsFailed:
        plain = True
    if plain:
        yield from against("the plain plan", our_sampler(case, jg.Model(case.code, case.data, plain=True)))


def faults(seed: int, counts: collections.Counter, sample: bool = False, plain: bool = False) -> Iterator[str]:
    case = generate(seed)
    model = jg.Model(case.code, case.data)
    yield from density_faults(case, model)
    yield from start_faults(model, seed)
    if sample:
        yield from posterior_faults(case, model, seed, plain, counts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int, help="one past the last seed")
    parser.add_argument("--sample", action="store_true", help="compare posteriors too")
    parser.add_argument("--plain-every", type=int, default=10, help="also run the plain plan of one model in this many")
    parser.add_argument("--show", action="store_true", help="print each model and its plan")
    options = parser.parse_args()
    # Compiling costs more than running here.
    CPU_OPTIONS.update(xla_backend_optimization_level=0, xla_cpu_use_fusion_emitters=False)
    warnings.simplefilter("ignore", jg.ModelWarning)
    counts = collections.Counter({"models": 0, "disagreements": 0})
    for seed in range(options.first, options.stop):
        if options.show:
            case = generate(seed)
            print(case.code, jg.Model(case.code, case.data).plan(), sep="")
        try:
            found = list(faults(seed, counts, options.sample, seed % options.plain_every == 0))
        except KeyboardInterrupt:
            break
        except Exception as error:
            found = [f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"]
        counts.update(models=1, disagreements=bool(found))
        if found:
            print(f"seed {seed}: {'; '.join(found)}", flush=True)
    last = options.first + counts["models"] - 1
    print(f"seeds {options.first} to {last}: {', '.join(f'{n} {what}' for what, n in counts.items())}")
    return int(counts["disagreements"] > 0)


if __name__ == "__main__":
    sys.exit(main())
