"""The bundled disease map on large simulated maps: against NumPyro, and as the map grows.

    python scripts/benchmark_spatial.py [--areas 3000] [--only ours numpyro large] [--check]

Rates are the least ESS among the four parameters and the risks of 50 areas, for each CPU second after warm-up.
"""

from __future__ import annotations

import argparse
import time
import warnings
from typing import Any

import jax
import numpy as np
import scipy.sparse as sparse
from benchmark_tools import distance, machine, on_cores, side_by_side, statistics, verdict
from scipy.sparse.linalg import splu
from scipy.spatial import Delaunay

import jaxgibbs as jg
from jaxgibbs import examples

PARAMETERS = ("alpha", "beta", "sd.spatial", "sd.local")
RISKS, CHAINS, BLOCK = 50, 2, 50


def simulate(areas: int, seed: int = 1) -> dict[str, Any]:
    """Random points with their Delaunay neighbours, about ten cases in each, and a covariate that is partly smooth."""
    rng = np.random.default_rng(seed)
    points = rng.uniform(size=(areas, 2))
    starts, adj = Delaunay(points).vertex_neighbor_vertices
    num = np.diff(starts)
    first, second = sparse.triu(sparse.csr_array((np.ones(adj.size), adj, starts))).nonzero()
    differences = sparse.eye_array(areas, format="csr")[first] - sparse.eye_array(areas, format="csr")[second]
    side = differences.T @ rng.normal(size=first.size)
    spatial = np.append(splu((differences.T @ differences).tocsc()[:-1, :-1]).solve(side[:-1]), 0)
    x, expected = 0.7 * rng.normal(size=areas) + np.sin(6 * points[:, 0]), rng.gamma(4, 2.5, areas)
    risk = np.exp(0.2 * x + 0.5 * (spatial - spatial.mean()) + 0.15 * rng.normal(size=areas))
    return {"N": areas, "adj": adj + 1, "num": num, "x": x, "expected": expected, "cases": rng.poisson(expected * risk)}


def ours(data: dict[str, Any], warmup: int, draws: int) -> tuple[np.ndarray, float]:
    """(chain, draw, cell) values, and the CPU seconds that they took."""
    began, monitor = time.process_time(), [*PARAMETERS, f"risk[1:{RISKS}]"]
    chains = jg.Model.from_file(examples.files("disease_map")[0], data=data).chains(CHAINS, seed=1)
    chains.adapt(warmup)
    chains.sample(4, monitor=monitor)  # compiles
    warm = time.process_time()
    fit = chains.sample(draws, monitor=monitor)
    seconds, steps = time.process_time() - warm, float(fit["sample_stats"]["n_steps"].mean())
    print(
        f"jaxgibbs on {data['N']} areas: {warm - began:.0f} s to plan, compile and warm up; {steps:.0f} steps a sweep"
    )
    return side_by_side([fit["posterior"][name].values for name in (*PARAMETERS, "risk")], 2), seconds


def nuts(data: dict[str, Any], warmup: int, draws: int) -> tuple[np.ndarray, float]:
    """The usual sparse form: non-centred effects, squared differences of neighbours, and an exact sum of 0."""
    import numpyro
    from numpyro import distributions as laws

    jnp, owner, other = jax.numpy, np.repeat(np.arange(data["N"]), data["num"]), data["adj"] - 1
    first, second = owner[owner < other], other[owner < other]

    def model() -> None:
        alpha, beta = (numpyro.sample(name, laws.Normal(0, 10)) for name in PARAMETERS[:2])
        scales = [numpyro.sample(name, laws.HalfNormal(1)) for name in PARAMETERS[2:]]
        smooth = numpyro.sample("smooth", laws.ImproperUniform(laws.constraints.zero_sum(1), (), (data["N"],)))
        numpyro.factor("neighbours", -0.5 * jnp.sum((smooth[first] - smooth[second]) ** 2))
        local = numpyro.sample("local", laws.Normal(0, 1).expand((data["N"],)))
        risk = jnp.exp(alpha + beta * data["x"] + scales[0] * smooth + scales[1] * local)
        numpyro.sample("cases", laws.Poisson(data["expected"] * risk), obs=data["cases"])
        numpyro.deterministic("kept", jnp.concatenate([jnp.stack([alpha, beta, *scales]), risk[:RISKS]]))

    kernel = numpyro.infer.NUTS(model)

    def step(state: Any, _: None) -> tuple[Any, Any]:
        state = kernel.sample(state, (), {})
        return state, kernel.postprocess_fn((), {})(state.z)["kept"]

    def run(state: Any, sweeps: int) -> tuple[Any, np.ndarray]:
        blocks = []
        with jax.enable_x64(True):
            for _ in range(sweeps // BLOCK):
                state, values = advance(state)
                blocks.append(np.asarray(values))
        return state, np.concatenate(blocks)

    with jax.enable_x64(True):
        start = jax.jit(lambda key: kernel.init(key, warmup, None, (), {}))
        states = [start(key) for key in jax.random.split(jax.random.PRNGKey(1), CHAINS)]
        advance = jax.jit(lambda state: jax.lax.scan(step, state, length=BLOCK)).lower(states[0]).compile()
    states = on_cores(lambda state: run(state, warmup)[0], states)
    warm = time.process_time()
    return np.stack(on_cores(lambda state: run(state, draws)[1], states)), time.process_time() - warm


def report(name: str, values: np.ndarray, seconds: float) -> dict[str, Any]:
    found: dict[str, Any] = statistics(values)
    found["rate"], found["sweep"] = found["ess"].min() / seconds, seconds / (len(values) * values.shape[1])
    print(f"{name}: {1e3 * found['sweep']:.2f} ms a sweep, {found['rate']:.2f} ESS/s, R-hat {found['r_hat'].max():.3f}")
    for k, parameter in enumerate(PARAMETERS):
        print(
            f"  {parameter:11} {found['mean'][k]:7.4f} (sd {found['sd'][k]:.4f}), ESS {found['ess'][k]:.0f}", flush=True
        )
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--areas", type=int, default=3000, help="the large map has ten times as many")
    parser.add_argument("--only", nargs="+", choices=["ours", "numpyro", "large"], default=["ours", "numpyro", "large"])
    parser.add_argument("--check", action="store_true", help="fail if a target is missed")
    args = parser.parse_args()
    warnings.simplefilter("ignore", jg.ConvergenceWarning)  # R-hat and ESS are printed
    print(machine())
    runs = {
        "ours": lambda: ours(simulate(args.areas), 1000, 4000),
        "numpyro": lambda: nuts(simulate(args.areas), 1000, 5000),
        "large": lambda: ours(simulate(10 * args.areas), 1000, 400),
    }
    found, targets = {name: report(name, *runs[name]()) for name in args.only}, {}
    if found.keys() >= {"ours", "numpyro"}:
        ratio, gap = found["ours"]["rate"] / found["numpyro"]["rate"], distance(found["ours"], found["numpyro"])
        targets[f"50 times NumPyro's ESS per second: {ratio:.0f}"] = ratio >= 50
        targets[f"means within 5 standard errors of NumPyro's: {gap:.1f}"] = gap <= 5
    if found.keys() >= {"ours", "large"}:
        growth = found["large"]["sweep"] / found["ours"]["sweep"]
        targets[f"a sweep on ten times the areas costs at most 35 times as much: {growth:.1f}"] = growth <= 35
    return verdict(targets, args.check)


if __name__ == "__main__":
    raise SystemExit(main())
