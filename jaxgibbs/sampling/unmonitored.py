"""Finds the unknowns that never move among those of which a fit has no draws.

A copy of the chains runs on, in the program that is already compiled, and its state is looked at every few sweeps.
It stops once every cell has moved or is rightly constant, which in a sound fit takes a few looks.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxgibbs.compiled.model import Compiled
from jaxgibbs.compiler.latent import Latent
from jaxgibbs.engine.result import Result
from jaxgibbs.engine.settings import Settings
from jaxgibbs.engine.snapshot import Snapshot
from jaxgibbs.planner.stored_values import Values, value_names
from jaxgibbs.results.fit import Draws
from jaxgibbs.results.frozen import STATES, Cells, frozen_cells
from jaxgibbs.results.statistics import LEAST_DRAWS
from jaxgibbs.sampling.job import Job

_STATES_SEEN = 256  # over all chains, before a cell counts as frozen
_LEAST_LOOKS = 16  # however many chains there are
_SHARE = 0.25  # of the sweeps that the fit's draws took, over which the looks are spread
# Of a continuous cell's size. One that a constraint holds still creeps in its last digits, which is no movement.
_ROUNDING = {"float64": 1e-13, "float32": 4e-6}


def last_values(group: Compiled, snapshot: Snapshot | None) -> Values:
    """The values of a group's latents at which its chains stand. There are none without a snapshot."""
    parts = [p.named() for p in snapshot.parts if p.numbers[0] in group.numbers] if snapshot else []
    names = value_names(group.joint.latents) if parts else {}
    return {latent: np.concatenate([part[name] for part in parts]) for latent, name in names.items()}


def frozen_unmonitored(job: Job, settings: Settings, result: Result, last: Sequence[Values]) -> list[Draws]:
    """The variables that have such cells, each with one draw that marks them. `last` are the values of each group."""
    if result.snapshot is None or result.stopped == "interrupted" or result.draws < LEAST_DRAWS:
        return []
    shapes = {key.removeprefix("posterior/"): x.shape[3:] for key, x in result.arrays.items()}
    looks = min(max(_STATES_SEEN // settings.chains, _LEAST_LOOKS), result.draws * settings.thin)
    watches = [
        _Watch(group, values, hidden, looks * settings.chains)
        for group, values in zip(job.groups, last, strict=True)
        if (hidden := [latent for latent in values if shapes.get(latent.name) != latent.statement.array.shape])
    ]
    gap = max(1, int(_SHARE * result.draws * settings.thin / looks))
    step = dataclasses.replace(
        settings, draws=1, thin=gap, progress=False, checkpoint=None, until_ess=None, max_draws=None
    )
    for _ in range(looks):
        if not watches:
            break
        assert result.snapshot is not None
        result = job.run(dataclasses.replace(step, burn_in=result.snapshot.sweeps), result.snapshot)
        if result.stopped == "interrupted":
            raise KeyboardInterrupt
        watches = [watch for watch in watches if watch.has_suspects(result)]
    datasets = np.arange(1, job.datasets + 1) if settings.batch else None
    return [marks for watch in watches for marks in watch.marks(datasets)]


class _Watch:
    """The unmonitored cells of one group that have not moved in any chain, and those of them that should have."""

    def __init__(self, group: Compiled, first: Values, hidden: Sequence[Latent], draws: int) -> None:
        self._group, self._first, self._draws = group, first, draws
        self._still = {latent: np.ones_like(first[latent][:, 0], bool) for latent in hidden}
        self._suspects: Cells = {}

    def has_suspects(self, result: Result) -> bool:
        """After a look at the states in which a result ends."""
        values = last_values(self._group, result.snapshot)
        healthy = ~np.isin(self._group.numbers, list(result.failures))[:, None]
        for latent, still in self._still.items():
            first = self._first[latent]
            slack = 0 if latent.discrete else _ROUNDING[first.dtype.name] * np.abs(first).max(axis=1)
            with np.errstate(invalid="ignore"):
                still &= healthy & (np.abs(values[latent] - first).max(axis=1) <= slack)
        self._keep(self._suspects)
        if not self._suspects and any(still.any() for still in self._still.values()):
            states = {latent: x.swapaxes(0, 1)[:STATES].astype(float) for latent, x in values.items()}
            self._keep(frozen_cells(self._group.joint, self._still, states, self._draws))
        return bool(self._suspects)

    def _keep(self, cells: Cells) -> None:
        left = {latent: cells[latent] & still for latent, still in self._still.items() if latent in cells}
        self._suspects = {latent: mask for latent, mask in left.items() if mask.any()}

    def marks(self, datasets: np.ndarray | None) -> list[Draws]:
        found, labels = [], self._group.labels
        for latent, mask in self._suspects.items():
            array = latent.statement.array
            marked = np.zeros((1 if datasets is None else len(datasets), array.size), bool)
            marked[np.ix_(self._group.numbers, latent.cells)] = mask
            axes = (np.array(labels.get((array.name, k), range(1, n + 1))) for k, n in enumerate(array.shape))
            found.append(Draws(array.name, marked[None, None], array.shape, tuple(axes), datasets))
        return found
