"""A model's data sets, monitors and initial values, as the job that the engine runs."""

from __future__ import annotations

import copy
import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxgibbs.backend.programs import source_digest
from jaxgibbs.backend.target import Target, suited, using
from jaxgibbs.compiled.batch import Batch
from jaxgibbs.compiled.model import Compiled, canonical_bytes
from jaxgibbs.compiler import outputs
from jaxgibbs.compiler.layout import Array
from jaxgibbs.compiler.monitors import Positions, coordinates, partial_variables, parts_within, variable_of
from jaxgibbs.engine.run import Result, Settings, Snapshot, run
from jaxgibbs.errors import ModelError
from jaxgibbs.graph.evaluate import Arguments
from jaxgibbs.initialize.inits import given_values
from jaxgibbs.planner.sweep import Inits, Sweep
from jaxgibbs.planner.trials import DEFAULT, Variant
from jaxgibbs.results.fit import make_fit

Names = str | Iterable[str] | None
GivenInits = Sequence[Mapping[str, np.ndarray]] | None  # for each chain, by variable


def monitored_names(groups: Sequence[Compiled], monitor: Names, draws: int = 1) -> list[str]:
    """By default, as many variables as the budget has room for at so many draws."""
    if monitor is None:
        largest = max(groups, key=lambda group: sum(group.joint.arrays[name].size for name in group.default_names))
        names = list(dict.fromkeys(name for group in groups for name in group.default_names))
        known = [name for name in names if name in largest.joint.arrays]
        dropped = set(known) - set(outputs.within_budget(largest.joint, known, draws))
        return [name for name in names if name not in dropped]
    names = [monitor] if isinstance(monitor, str) else list(monitor) if isinstance(monitor, Iterable) else []
    if not names:
        raise ModelError(f"monitor cannot be {monitor!r}", None, "Give a list of names, or None for the default.")
    return list(dict.fromkeys(map(str, names)))


def initial_values(group: Compiled, inits: GivenInits) -> Inits | None:
    """Chains often share one set, which is checked once."""
    if inits is None:
        return None
    keys = [(_digest([own]), *(own[name].shape for name in sorted(own))) for own in inits]
    checked = {key: given_values(group.joint, own) for key, own in dict(zip(keys, inits, strict=True)).items()}
    return [checked[key] for key in keys]


class Job:
    """The sweeps that record `names`: one for the model, or one for each group of a batch.

    `device` names where its chains have run so far.
    """

    def __init__(
        self,
        model: Compiled,
        names: Sequence[str],
        inits: GivenInits,
        batch: Batch | None = None,
        device: str | None = None,
    ) -> None:
        self.model, self.names, self.batch, self._device = model, list(names), batch, device
        self.groups = [model] if batch is None else batch.groups
        self.datasets, self.rejected = (1, {}) if batch is None else (batch.size, batch.rejected)
        self.samplers = self._sweeps(DEFAULT)
        self.inits = [initial_values(group, inits) for group in self.groups]
        code = self.groups[0].user_code(self.samplers[0])
        self.identity: dict[str, Any] = {
            "model": model.identity if batch is None else batch_identity(model, batch),
            "user_code": code and {"software": f"{jax.__version__} {source_digest()}", "digest": code},
            "monitor": self.names,
            "inits": _digest(inits or ()),
        }

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys(map(variable_of, self.names)))

    @functools.cached_property
    def labels(self) -> dict[tuple[str, int], Sequence[Any]]:
        """Of the axes of the draws."""
        labels = self.groups[0].labels
        return {**labels, **coordinates(partial_variables(self.names, self._largest, labels), labels)}

    @functools.cached_property
    def _largest(self) -> dict[str, Array]:
        """The monitored variables, at the extents to which a batch pads them."""
        found = {}
        for name in self.variables:
            if own := [group.joint.arrays[name] for group in self.groups if name in group.joint.arrays]:
                extents = tuple(map(max, zip(*(array.extents for array in own), strict=False)))
                found[name] = own[0] if own[0].extents == extents else Array(name, extents)
        return found

    def under(self, variant: Variant, record: Mapping[str, Any]) -> Job:
        """The same job under another plan. What it stores also holds the `record`."""
        other = copy.copy(self)
        other.samplers, other.identity = self._sweeps(variant), {**self.identity, **record}
        return other

    def run(self, settings: Settings, resume: Snapshot | None = None, stage: Mapping[str, Any] | None = None) -> Result:
        with using(self.target(settings.chains)):
            return run(self, settings, resume, _load_results, stage)

    def target(self, chains: int) -> Target:
        """Where it runs. Only the default plan counts, so neither monitors nor warm-up's trials move the chains."""
        loads = (
            Arguments(need for update in group.plan.updates for need in update.needs).load(group.datasets * chains)
            for group in self.groups
        )
        return suited(loads, self._device)

    def _sweeps(self, variant: Variant) -> list[Sweep]:
        partial = partial_variables(self.names, self._largest, self.groups[0].labels)
        return [group.monitoring(self._names_in(group, partial), variant) for group in self.groups]

    def _names_in(self, group: Compiled, partial: Mapping[str, Positions]) -> list[str]:
        """A group leaves out the variables and cells that only other groups have."""
        names = []
        for monitor in self.names:
            name = variable_of(monitor)
            array, largest = group.joint.arrays.get(name), self._largest.get(name)
            if largest is None or (array is not None and array.extents == largest.extents):
                names.append(monitor)
            elif array is not None:
                names += parts_within(name, partial[name], array.extents) if name in partial else [name]
        return list(dict.fromkeys(names))


def batch_identity(model: Compiled, batch: Batch) -> str:
    """`extend` takes a batch's arrays from its fit, which holds counts as integers, so -0 must count as 0."""
    own = {name: batch.given.values[name] for name in batch.batched}
    values = batch.given.values | {name: x + 0.0 for name, x in own.items() if np.signbit(x).any()}
    return model.identity_with(dataclasses.replace(batch.given, values=values))


def _load_results() -> None:
    """Imports all that a fit needs, while the other thread waits for XLA."""
    make_fit({"posterior/x": np.zeros((1, 1))}, {})


def _digest(inits: Sequence[Mapping[str, np.ndarray]]) -> str:
    digest = hashlib.sha256()
    for chain, own in enumerate(inits):
        for name in sorted(own):
            digest.update(f"{chain} {name}".encode(errors="replace"))
            digest.update(canonical_bytes(own[name]))
    return digest.hexdigest()
