"""A program with its data, and all that is derived from the two, each made once and when first needed."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxgibbs.compiler.build import compile_relations, deep_recursion
from jaxgibbs.compiler.joint import Joint, Piece
from jaxgibbs.compiler.relations import Library
from jaxgibbs.engine.sampler import State
from jaxgibbs.errors import ModelError
from jaxgibbs.extensions import extends, traced_digest
from jaxgibbs.io.data import Data
from jaxgibbs.labels import axis_labels
from jaxgibbs.language import walk
from jaxgibbs.language.syntax import Program, Stochastic
from jaxgibbs.planner.plan import Plan, make_plan
from jaxgibbs.planner.sweep import Sweep
from jaxgibbs.program import outputs
from jaxgibbs.program.density import LogDensity
from jaxgibbs.program.inits import given_values
from jaxgibbs.program.outputs import Output
from jaxgibbs.program.starts import Starter

Inits = Sequence[dict[Piece, np.ndarray]]

_lock = threading.RLock()


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Graphs are built by one thread at a time, as the recursion limit belongs to the whole process."""
    with _lock, deep_recursion():
        yield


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
        # In `data`, a copy of a valid data set stands in for each rejected one. `given` has them as they came.
        self.rejected: Mapping[int, ModelError] = {}
        self.given = data
        with building():
            self.relations = compile_relations(program, data.values, batched, library)
            self.joint = Joint(self.relations)
        self._joints: dict[frozenset[str], Joint] = {frozenset(): self.joint}
        self._densities: dict[Joint, LogDensity] = {}
        self._sweeps: dict[tuple[str, ...], SharedSweep] = {}

    def keeping(self, names: Iterable[str]) -> Joint:
        """The joint density that also has the named variables' unknown cells that the sweep leaves out."""
        outside = {group.site.statement.array.name for group in self.joint.groups if group.leaf and not group.piece}
        kept = frozenset(names) & outside
        with building():
            if kept not in self._joints:
                self._joints[kept] = Joint(self.relations, kept)
        return self._joints[kept]

    def log_density(self, names: Iterable[str]) -> LogDensity:
        """As a function of the named variables."""
        joint = self.keeping(names)
        with building():
            if joint not in self._densities:
                self._densities[joint] = LogDensity(joint)
        return self._densities[joint]

    @functools.cached_property
    def plan(self) -> Plan:
        with building():
            return make_plan(self.joint, self.plain)

    @functools.cached_property
    def starter(self) -> Starter:
        with building():
            return Starter(self.joint, self.numbers)

    @functools.cached_property
    def default_names(self) -> list[str]:
        return outputs.default_names(self.joint)

    @functools.cached_property
    def no_inits(self) -> dict[Piece, np.ndarray]:
        return given_values(self.joint, {})

    @functools.cached_property
    def labels(self) -> dict[tuple[str, int], tuple[str, ...]]:
        """The text that names the cells along an axis of a variable, as `make_fit` takes it."""
        return axis_labels(self.program, self.data.levels)

    @functools.cached_property
    def constants(self) -> tuple[dict[str, np.ndarray], frozenset[str]]:
        """The groups `observed_data` and `constant_data` as `make_fit` takes them, and the keys that are batched."""
        used, found, batched = walk.names(self.program), {}, set()
        for name, array in self.joint.arrays.items():
            if array.data is None or name not in used:
                continue
            observed = any(isinstance(statement.relation, Stochastic) for statement in array.statements)
            key = f"{'observed' if observed else 'constant'}_data/{name}"
            values = self.given.values[name] if name in self.batched else array.data
            found[key] = values.reshape(array.data.shape[:-1] + array.shape)
            found[key].flags.writeable = False  # every fit shares it with the model
            if array.data.ndim > 1:
                batched.add(key)
        return found, frozenset(batched)

    @functools.cached_property
    def identity(self) -> str:
        """Changes with the model text or the data."""
        digest = hashlib.sha256(self.program.source.text.encode(errors="replace"))
        for name in sorted(self.given.values.keys() & walk.names(self.program)):
            value = self.given.values[name]
            digest.update(f"{name}{value.shape}".encode(errors="replace"))
            digest.update(np.where(np.isnan(value), np.nan, value).ravel().data)  # NaN has many bit patterns
        return digest.hexdigest()

    def sweep(self, outputs: Mapping[str, Output]) -> SharedSweep:
        """One sampler for each set of outputs, so that a repeated run traces nothing."""
        key, plan, starter = tuple(outputs), self.plan, self.starter
        with building():
            if key not in self._sweeps:
                identity = self.identity
                if extends(self.library):
                    identity += traced_digest([*self.joint.terms, *(output.node for output in outputs.values())])
                self._sweeps[key] = SharedSweep(self.rejected, plan, outputs, starter, self.datasets, identity)
        return self._sweeps[key]

    def monitoring(self, names: Sequence[str]) -> SharedSweep:
        """The sampler that records these variables."""
        if (key := tuple(f"posterior/{name}" for name in names)) in self._sweeps:
            return self._sweeps[key]
        with building():
            wanted = outputs.posterior(self.joint, names)
        return self.sweep(wanted)


class _Call(threading.local):
    inits: Inits = ()
    resuming = False


class SharedSweep(Sweep):
    """A sweep that several threads may run at once, each from its own initial values."""

    def __init__(self, rejected: Mapping[int, ModelError], *arguments: Any) -> None:
        self._call, self._rejected = _Call(), rejected
        super().__init__(*arguments)
        self.kind = super().fingerprint  # leaves out the initial values, on which a chain under way does not depend

    @property
    def inits(self) -> Inits:
        return self._call.inits

    @inits.setter
    def inits(self, inits: Inits) -> None:
        self._call.inits, self._call.resuming = inits, False

    def resume(self, blank: Inits) -> None:
        """The next run of this thread continues a snapshot. It asks for a start only to learn the shape of a state."""
        self._call.inits, self._call.resuming = blank, True

    @property
    def fingerprint(self) -> str:
        return self.kind if self._call.resuming else super().fingerprint

    def start(self, datasets: np.ndarray, chains: int, seed: int) -> tuple[State, dict[int, ModelError]]:
        state, failures = super().start(datasets, chains, seed)
        rejected = {dataset: self._rejected[dataset] for dataset in datasets.tolist() if dataset in self._rejected}
        return state, {} if self._call.resuming else failures | rejected
