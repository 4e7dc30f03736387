#!/usr/bin/env python3
"""Compiles the sampler of each case for an H100, on a machine that need have none, and says what would run there.

It needs JAX's CUDA plugin: pip install "jax[cuda13]". It reads the list of launches that XLA makes of a chunk, the unit
of sweeps that the engine calls. It runs nothing, so it says nothing about speed.

waits     Loops and branches outside a CUDA graph. The host must fetch their condition from the device at every turn.
          A loop with a fixed count does not wait, but it is counted too, as the host then starts each of its kernels.
graphs    CUDA graphs. With 1 and no wait, the host starts a chunk and has no further part in it.
kernels   The kernels, copies and library calls in the program, each counted once.
leapfrog  Those that one leapfrog step launches, in the largest gradient block. A loop inside the step counts for all
          its turns, or for one if the data decide their number, which a "+" marks. A branch counts for its larger side.
sorts     Sorts, which XLA adds to make a scatter repeatable. Each is dozens of kernels in a wide batch.
"""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import benchmark_cases as cases
import jax
import numpy as np
from jax.experimental import topologies

import jaxgibbs as jg
from jaxgibbs.backend.compile import compile_only, precision_scope
from jaxgibbs.backend.target import Target, using
from jaxgibbs.compiled.batch import split_batch
from jaxgibbs.engine.executable import outline
from jaxgibbs.engine.settings import Settings
from jaxgibbs.language import walk

MOST_FOR_HMM = 1000
H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
}"""
_BY_THE_HOST = ("While", "Conditional")
_GROUPS = ("CommandBuffer", "Sequential", *_BY_THE_HOST)


@dataclass
class Launch:
    """One of XLA's thunks. Those that it holds are in one list, or in one for each side of a branch."""

    kind: str
    instruction: str = ""  # its line in the compiled program
    sides: list[list[Launch]] = field(default_factory=lambda: [[]])

    def within(self, graphs_too: bool = True) -> Iterator[Launch]:
        for side in self.sides if graphs_too or self.kind != "CommandBuffer" else ():
            for own in side:
                yield own
                yield from own.within(graphs_too)

    @property
    def turns(self) -> int | None:
        found = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.instruction)
        return int(found[1]) if found else None

    def one_turn(self) -> int:
        if self.kind not in _GROUPS:
            return 1
        return max(sum(own.one_turn() * (own.turns or 1) for own in side) for side in self.sides)


def launches(sequence: str, metadata: str, program: str) -> Launch:
    """From XLA's listing, where depth shows as indentation, and its table of each thunk's instruction."""
    loops = {found[1]: found[0] for found in re.finditer(r"%(\S+) = .* while\(.*", program)}
    names = {int(k): name for name, k in re.findall(r'profile_annotation: "(.*)"\s+thunk_id: (\d+)', metadata)}
    root = Launch("Sequential")
    stack = [(-1, root)]
    for line in re.sub(r"\] ( +\d+: k)", r"]\n\1", sequence).splitlines():
        if not (found := re.match(r"( *)(?:(\d+): k(\w+)|\w*branch\w*:)", line)):
            continue
        while stack[-1][0] >= len(found[1]):
            stack.pop()
        if found[3]:
            own = Launch(found[3], loops[names[int(found[2])]] if found[3] == "While" else "")
            stack[-1][1].sides[-1].append(own)
            stack.append((len(found[1]), own))
        else:
            stack[-1][1].sides.append([])
    return root


def compile_case(name: str, options: argparse.Namespace, device: Any) -> tuple[Launch, str]:
    case = cases.load(name)
    model = jg.Model(case.code, case.data)._compiled
    if options.datasets > 1:
        responses = case.data.keys() & walk.stochastic_names(model.program.model)
        (model,) = split_batch(model, {key: np.stack([case.data[key]] * options.datasets) for key in responses}).groups
    settings = Settings(1, 0, options.chains, 1, 0, precision=options.precision)
    sweep, there = (
        model.monitoring(case.monitor),
        jax.make_mesh((1,), ("device",), (jax.sharding.AxisType.Auto,), devices=[device]),
    )
    whole = jax.NamedSharding(there, jax.P())
    with using(Target("gpu")), precision_scope(options.precision), tempfile.TemporaryDirectory() as folder:
        chunk, examples = outline(sweep, settings, jax.devices("cpu")[0])
        examples = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), examples)
        program = compile_only(chunk, *examples, xla_dump_to=folder).as_text()
        (sequence,), (metadata,) = (Path(folder).glob(f"*.thunk_{own}.txt") for own in ("*_passes", "metadata"))
        if options.keep:
            stem = options.keep / name.replace("/", "_")
            stem.with_suffix(".hlo").write_text(program)
            stem.with_suffix(".launches").write_text(sequence.read_text())
        return launches(sequence.read_text(), metadata.read_text(), program), program


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=[*cases.CORE, *cases.FIELD])
    parser.add_argument("--chains", type=int, default=4, help="for each data set")
    parser.add_argument("--datasets", type=int, default=64, help="each with a copy of the responses")
    parser.add_argument("--precision", default="float64", choices=["float64", "float32"])
    parser.add_argument("--keep", type=Path, help="an existing folder for each program and its launches")
    parser.add_argument("--check", action="store_true", help=f"fail on a wait, or on {MOST_FOR_HMM} for a step of hmm")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    device = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices[0]
    print(f"{'case':26} {'waits':>5} {'graphs':>6} {'kernels':>7} {'leapfrog':>8} {'sorts':>5} {'CPU s':>6}")
    missed = []
    for name in options.cases:
        began = time.process_time()
        chunk, program = compile_case(name, options, device)
        every = list(chunk.within())
        waits = sum(own.kind in _BY_THE_HOST for own in chunk.within(graphs_too=False))
        graphs, kernels = sum(x.kind == "CommandBuffer" for x in every), sum(x.kind not in _GROUPS for x in every)
        steps = [own for own in every if re.search(r'leapfrog\)*/while"', own.instruction)]
        step = max((own.one_turn() for own in steps), default=None)
        is_open = any(own.kind == "While" and not own.turns for loop in steps for own in loop.within())
        sorts = program.count(" sort(")
        row = f"{waits:5} {graphs:6} {kernels:7} {str(step or '') + '+' * is_open:>8} {sorts:5}"
        print(f"{name:26} {row} {time.process_time() - began:6.1f}", flush=True)
        if waits or not graphs or (name == "field/hmm" and (is_open or not step or step >= MOST_FOR_HMM)):
            missed.append(name)
    if options.check:
        print(f"MISSED: {', '.join(missed)}" if missed else "All targets are met.")
    return int(options.check and bool(missed))


if __name__ == "__main__":
    sys.exit(main())
