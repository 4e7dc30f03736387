"""`Chains` as a session drives them: raw draws, a warm-up for given monitors, and a state that is plain arrays."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence

import numpy as np

from jaxgibbs.backend.guard import guarded
from jaxgibbs.clients.seeds import Values
from jaxgibbs.compiled.model import Compiled
from jaxgibbs.compiler.monitors import Positions, partial_variables
from jaxgibbs.engine.run import Result, Settings
from jaxgibbs.engine.saved import prefixed
from jaxgibbs.errors import warn
from jaxgibbs.planner.plan import Plan
from jaxgibbs.results.fit import Fit
from jaxgibbs.sampling.chains import Chains
from jaxgibbs.sampling.finishing import finish
from jaxgibbs.sampling.job import Job

_WATCHED = 1000  # cells of the largest unknown that warm-up looks at when nothing is monitored


@dataclasses.dataclass(frozen=True)
class Recorded:
    """Some draws. Each variable has the axes (chain, draw, *extents), cut down to its `partial` positions if any."""

    arrays: Mapping[str, np.ndarray]
    partial: Mapping[str, Positions]
    seed: tuple[int, int]  # sets these draws apart from all others

    def every(self, kept: slice) -> Recorded:
        return dataclasses.replace(self, arrays={name: x[:, kept] for name, x in self.arrays.items()})

    def part(self, name: str, positions: Positions) -> np.ndarray:
        """With the axes (chain, draw, cell), in row-major order."""
        x = self.arrays[name]
        if tuple(map(len, positions)) != (x.shape[2:] or (1,)):
            held = self.partial.get(name)
            grid = np.ix_(*(map(np.searchsorted, held, positions) if held else positions))
            x = x[:, :, *grid]  # type: ignore[arg-type]
        return x.reshape(*x.shape[:2], -1)


def _unknowns(model: Compiled) -> list[str]:
    sizes = {latent.name: latent.statement.array.size for latent in model.joint.latents}
    return [name for name, size in sizes.items() if size <= max(_WATCHED, min(sizes.values()))] or ["deviance"]


class SessionChains(Chains):
    @guarded
    def __init__(self, model: Compiled, inits: Sequence[Values], seed: int) -> None:
        super().__init__(lambda: model, len(inits), seed, list(inits), False, None, _unknowns(model))

    @property
    def is_adapted(self) -> bool:
        return self._adapted

    @property
    def plan(self) -> Plan:
        return self._job.samplers[0].plan

    @guarded
    def warm_up(self, sweeps: int, monitor: list[str]) -> None:
        """Adapts under the monitors that will be sampled, so that one compilation serves both. It does so only once.

        A later call finishes a warm-up that was interrupted.
        """
        if not self._adapted:
            self._job = Job(self._model, monitor or self._job.names, self._inits, device=self._device)
            self.adapt(sweeps)
        elif self._after_warm_up() > self.sweeps:
            self.update(0)

    @guarded
    def draw(self, draws: int, monitor: list[str], thin: int) -> tuple[Recorded, Settings, Result]:
        """After Ctrl-C there are fewer draws, and the result says so."""
        settings, result = self._draw(monitor, dataclasses.replace(self._settings, draws=draws, thin=thin))
        for notice in result.notices:
            warn(notice)
        arrays = {name: x[:, :, 0] for name, x in prefixed(result.arrays, "posterior/").items()}
        partial = partial_variables(monitor, self._model.joint.arrays, self._model.labels)
        return Recorded(arrays, partial, (self.seed, self.sweeps)), settings, result

    def as_fit(self, settings: Settings, result: Result) -> Fit:
        """The latest draws, with a note of the unknowns that never moved."""
        return finish(self._job, settings, dataclasses.replace(result, notices=()), check=False)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Unlike a pickle, these can be read by later versions."""
        state = self.__getstate__()
        settings, inits, snapshot = (state.pop(name) for name in ("settings", "inits", "snapshot"))
        del state["source"]
        state["settings"] = {name: getattr(settings, name) for name in ("warmup", "chains", "seed", "precision")}
        arrays = {"facts": np.array(json.dumps(state))}
        arrays |= {f"inits/{k}/{name}": x for k, own in enumerate(inits or ()) for name, x in own.items()}
        return arrays | {f"snapshot/{name}": x for name, x in snapshot.items()}

    @classmethod
    def from_arrays(cls, model: Compiled, arrays: Mapping[str, np.ndarray]) -> SessionChains:
        self, state = cls.__new__(cls), json.loads(str(arrays["facts"]))
        state["settings"] = settings = Settings(draws=0, thin=1, progress=False, **state["settings"])
        state["inits"] = [prefixed(arrays, f"inits/{k}/") for k in range(settings.chains)]
        self.__setstate__(state | {"source": lambda: model, "snapshot": prefixed(arrays, "snapshot/")})
        return self
