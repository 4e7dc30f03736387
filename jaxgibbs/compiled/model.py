"""A program with its data, and all that is derived from the two, each made once and when first needed."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from jaxgibbs.compiled.density import LogDensity
from jaxgibbs.compiler import outputs
from jaxgibbs.compiler.build import compile_joint, deep_recursion
from jaxgibbs.compiler.extensions import extends, traced_digest
from jaxgibbs.compiler.joint import FactorGraph
from jaxgibbs.compiler.monitors import part_of, partial_variables, variable_of
from jaxgibbs.compiler.ragged import PaddedProgram
from jaxgibbs.compiler.relations import Library
from jaxgibbs.initialize.starts import Starter
from jaxgibbs.io.data import Data
from jaxgibbs.io.unknowns import Arranger
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Program
from jaxgibbs.planner.plan import Plan, make_plan
from jaxgibbs.planner.sweep import Sweep
from jaxgibbs.planner.trials import DEFAULT, Variant, with_runners_up

_lock = threading.RLock()


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Graphs are built by one thread at a time, as the recursion limit belongs to the whole process."""
    with _lock, deep_recursion():
        yield


def canonical_bytes(values: np.ndarray) -> memoryview:
    """What a digest reads of an array. NaN has many bit patterns, so it gets one of them."""
    missing = np.isnan(values)
    return (np.where(missing, np.nan, values) if missing.any() else np.asarray(values, float)).ravel().data


class Compiled:
    """A program with one data set, or with several that share one graph.

    The `batched` data have a leading data-set axis, and `numbers` are those data sets' positions in their batch, from
    0. The variables in `plain` get only the scalar updates. `seed` is for `~` in the data block.
    """

    def __init__(
        self,
        program: Program,
        data: Data,
        library: Library,
        plain: Collection[str] = (),
        batched: Collection[str] = (),
        numbers: np.ndarray | None = None,
        seed: int | None = None,
    ) -> None:
        self.program, self.data, self.library, self.plain, self.batched = program, data, library, plain, batched
        self.datasets = max((len(data.values[name]) for name in batched), default=1)
        self.numbers, self.seed = np.arange(self.datasets) if numbers is None else numbers, seed
        values = data.values
        if isinstance(program, PaddedProgram):
            values, batched = program.without_absent(values, batched)
        with building():
            self.joint = compile_joint(program, values, batched, library, self.numbers, seed)
        self.relations = self.joint.relations
        if isinstance(program, PaddedProgram):
            program.mark_absent(self.relations)
        self._joints: dict[frozenset[str], FactorGraph] = {frozenset(): self.joint}
        self._densities: dict[FactorGraph, LogDensity] = {}
        self._sweeps: dict[tuple[tuple[str, ...], Variant], Sweep] = {}
        self._plans: dict[Variant, Plan] = {}
        self._digests: dict[Sweep, str] = {}

    def keeping(self, names: Iterable[str]) -> FactorGraph:
        """The joint density that also has the named variables' unknown cells that the sweep leaves out."""
        outside = {group.site.statement.array.name for group in self.joint.groups if group.leaf and not group.latent}
        kept = frozenset(names) & outside
        with building():
            if kept not in self._joints:
                self._joints[kept] = FactorGraph(self.relations, kept)
        return self._joints[kept]

    def log_density(self, names: Iterable[str]) -> LogDensity:
        """As a function of the named variables."""
        joint = self.keeping(names)
        with building():
            if joint not in self._densities:
                self._densities[joint] = LogDensity(joint)
        return self._densities[joint]

    def planned(self, variant: Variant = DEFAULT) -> Plan:
        with building():
            if variant not in self._plans:
                plain = {*self.plain, *variant.plain}
                plan = self.planned(Variant(variant.plain)) if variant.also else make_plan(self.joint, plain)
                self._plans[variant] = with_runners_up(plan, variant.also)
        return self._plans[variant]

    @property
    def plan(self) -> Plan:
        return self.planned()

    @functools.cached_property
    def starter(self) -> Starter:
        with building():
            return Starter(self.joint, self.numbers)

    @functools.cached_property
    def default_names(self) -> list[str]:
        return outputs.default_names(self.joint)

    @functools.cached_property
    def arranger(self) -> Arranger:
        shapes = {name: array.shape for name, array in self.joint.arrays.items()}
        return Arranger(self.program, self.data, shapes, self.batched)

    @property
    def labels(self) -> dict[tuple[str, int], tuple[str, ...]]:
        """The text that names the cells along an axis of a variable, as `make_fit` takes it."""
        return self.arranger.labels

    @functools.cached_property
    def identity(self) -> str:
        return self.identity_with(self.data)

    def identity_with(self, data: Data) -> str:
        """Changes with the text, its reading or the data. Stored fits hold it, so it must never change otherwise."""
        digest = hashlib.sha256((self.program.source.text + self.program.reading).encode(errors="replace"))
        for name in sorted(data.values.keys() & walk.names(self.program)):
            value = data.values[name]
            digest.update(f"{name}{value.shape}".encode(errors="replace"))
            digest.update(canonical_bytes(value))
        if self.seed is not None and walk.stochastic_names(self.program.data):
            digest.update(f"seed {self.seed}".encode())
        return digest.hexdigest()

    def monitoring(self, names: Sequence[str], variant: Variant = DEFAULT) -> Sweep:
        """The sampler that records these variables, or parts. It is kept, so that a repeated run traces nothing."""
        key, plan, starter = (tuple(names), variant), self.planned(variant), self.starter
        with building():
            if key not in self._sweeps:
                wanted = outputs.posterior(self.joint, dict.fromkeys(map(variable_of, names)))
                for name, positions in partial_variables(names, self.joint.arrays, self.labels).items():
                    wanted[f"posterior/{name}"] = part_of(wanted[f"posterior/{name}"], positions)
                self._sweeps[key] = Sweep(plan, wanted, starter, self.numbers)
        return self._sweeps[key]

    def user_code(self, sweep: Sweep) -> str | None:
        """A digest of what the user's functions and distributions compute in a sweep, if there are any."""
        with building():
            if extends(self.library) and sweep not in self._digests:
                self._digests[sweep] = traced_digest([*self.joint.terms, *(x.node for x in sweep.outputs.values())])
        return self._digests.get(sweep)
