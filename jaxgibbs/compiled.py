"""A program with its data, and all that is derived from the two, each made once and when first needed."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from jaxgibbs.compiler.build import compile_relations, deep_recursion
from jaxgibbs.compiler.joint import Joint
from jaxgibbs.compiler.relations import Library
from jaxgibbs.io.data import Data
from jaxgibbs.language.syntax import Program
from jaxgibbs.planner.plan import Plan, make_plan
from jaxgibbs.planner.sweep import Sweep
from jaxgibbs.program.outputs import Output
from jaxgibbs.program.starts import Starter


class Compiled:
    """The `batched` data have a leading data-set axis. The variables in `plain` get only the scalar updates."""

    def __init__(
        self, program: Program, data: Data, library: Library, plain: Collection[str] = (), batched: Collection[str] = ()
    ) -> None:
        self.program, self.data, self.library, self.plain, self.batched = program, data, library, plain, batched
        self.datasets = max((len(data.values[name]) for name in batched), default=1)
        with deep_recursion():
            self.relations = compile_relations(program, data.values, batched, library)
            self.joint = Joint(self.relations)
        self._joints: dict[frozenset[str], Joint] = {frozenset(): self.joint}
        self._sweeps: dict[Any, Sweep] = {}

    def keeping(self, names: Iterable[str]) -> Joint:
        """The joint density that also has the named variables' unknown cells that the sweep leaves out."""
        outside = {group.site.statement.array.name for group in self.joint.groups if group.leaf and not group.piece}
        kept = frozenset(names) & outside
        if kept not in self._joints:
            with deep_recursion():
                self._joints[kept] = Joint(self.relations, kept)
        return self._joints[kept]

    @functools.cached_property
    def plan(self) -> Plan:
        with deep_recursion():
            return make_plan(self.joint, self.plain)

    @functools.cached_property
    def starter(self) -> Starter:
        with deep_recursion():
            return Starter(self.joint)

    @functools.cached_property
    def identity(self) -> str:
        """Changes with the model text or the data."""
        digest = hashlib.sha256(self.program.source.text.encode(errors="replace"))
        for name, value in sorted(self.data.values.items()):
            digest.update(f"{name}{value.shape}".encode(errors="replace"))
            digest.update(np.ascontiguousarray(value))
        return digest.hexdigest()

    def sweep(self, outputs: Mapping[str, Output]) -> Sweep:
        """One sampler for each set of outputs, so that a repeated run traces nothing."""
        key = tuple(outputs)
        if key not in self._sweeps:
            self._sweeps[key] = Sweep(self.plan, outputs, self.starter, self.datasets, self.identity)
        return self._sweeps[key]
