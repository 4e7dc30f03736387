"""A run that can be paused, steered and sampled again with other monitors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgibbs.backend.compile import Precision, default_precision, precision_scope
from jaxgibbs.backend.guard import guarded
from jaxgibbs.backend.target import using
from jaxgibbs.compiled.model import Compiled, building
from jaxgibbs.engine.packing import Layout
from jaxgibbs.engine.run import Result, Settings, Snapshot, fresh_seed
from jaxgibbs.engine.saved import SavedChains
from jaxgibbs.engine.settings import whole_number
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.planner.stored_values import stored_values, value_names
from jaxgibbs.planner.trials import DEFAULT_DRAWS
from jaxgibbs.results.fit import Fit
from jaxgibbs.sampling.finishing import finish
from jaxgibbs.sampling.job import Job, Names, initial_values, monitored_names
from jaxgibbs.sampling.runs import given_inits, recorded_names
from jaxgibbs.sampling.warm_up import as_stored, is_choosing, resume_warm_up, warm_and_sample

_WARMUP = 1000  # as in `Model.sample`


class Chains:
    """Markov chains that keep their state between calls. `Model.chains` makes them, for one thread at a time.

    `source` gives the compiled model. It can be pickled, which that cannot. Warm-up judges a plan by `monitor`.
    """

    def __init__(
        self,
        source: Callable[[], Compiled],
        chains: int,
        seed: int | None,
        inits: Any,
        progress: bool,
        precision: Precision | None,
        monitor: Names = None,
    ) -> None:
        seed = fresh_seed() if seed is None else seed
        model = source()
        self._source, self._model, self._adapted = source, model, False
        self._settings = Settings(0, 0, chains, 1, seed, progress, precision)
        self._inits = given_inits(model, inits, self._settings.chains)  # each new tuning asks which were given
        names = monitored_names([model], monitor, DEFAULT_DRAWS * self._settings.chains)
        target = Job(model, names, None).target(self._settings.chains)
        self._device: str | None = target.name
        self._job = Job(model, names, self._inits, device=self._device)
        with using(target):
            self._settings = dataclasses.replace(self._settings, precision=precision or default_precision())
            self._snapshot = self._started()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy goes on with the same draws as these chains."""
        own = {"source": self._source, "adapted": self._adapted, "settings": self._settings, "names": self._job.names}
        return own | {"inits": self._inits, "device": self._device, "snapshot": self._snapshot.to_arrays()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._source, self._adapted, self._settings = state["source"], state["adapted"], state["settings"]
        self._model, self._snapshot = self._source(), Snapshot.from_arrays(state["snapshot"])
        self._inits, self._device = state["inits"], state.get("device")
        self._job = as_stored(
            Job(self._model, state["names"], self._inits, device=self._device), self._snapshot.metadata
        )

    def __repr__(self) -> str:
        return f"<{self._settings.chains} chains at sweep {self.sweeps:,}>"

    @property
    def seed(self) -> int:
        return self._settings.seed

    @property
    def sweeps(self) -> int:
        """Those that each chain has done, adaptation included."""
        return self._snapshot.sweeps

    @guarded
    def adapt(self, sweeps: int = _WARMUP) -> None:
        """Tunes the updates and keeps no draws. `adapt(0)` runs on with no tuning at all.

        A further call tunes afresh from the present values, for as many sweeps as all calls have asked for.
        """
        sweeps, done = whole_number("sweeps", sweeps, 0), self.sweeps
        self._adapted, self._settings = True, dataclasses.replace(self._settings, warmup=self._settings.warmup + sweeps)
        if sweeps and done:
            self._snapshot = self._snapshot.untuned(done)
            self._keep(self._job.run(dataclasses.replace(self._settings, burn_in=done + sweeps), self._snapshot))
        elif sweeps:
            self._job, _, result = warm_and_sample(self._job, self._settings, 1, self._snapshot)
            self._keep(result)

    @guarded
    def update(self, sweeps: int) -> None:
        """Moves on and keeps no draws. Chains that have not adapted do that first, for the default 1,000 sweeps."""
        sweeps = whole_number("sweeps", sweeps, 0)
        burn_in = self._after_warm_up() + sweeps
        self._keep(self._job.run(dataclasses.replace(self._settings, burn_in=burn_in), self._snapshot))

    @guarded
    def sample(
        self,
        draws: int = 1000,
        monitor: Names = None,
        thin: int = 1,
        *,
        check_convergence: bool = True,
        log_likelihood: bool = False,
    ) -> Fit:
        """The next draws, as a fit of their own. Chains that have not adapted do that first."""
        asked = dataclasses.replace(self._settings, draws=whole_number("draws", draws, 1), thin=thin)
        settings, result = self._draw(recorded_names(self._model, monitor, asked, log_likelihood), asked)
        return finish(self._job, settings, result, check_convergence, log_likelihood)

    @guarded
    def state(self) -> list[dict[str, np.ndarray]]:
        """Each chain's unknowns, with NaN in all other cells: initial values for jaxgibbs or for JAGS.

        Those that the sweep leaves out, such as missing and censored responses, are drawn given the rest.
        """
        joint, chains = self._model.joint, self._settings.chains
        values = stored_values(joint, self._snapshot.parts[0], np.arange(1))
        with building():
            nodes = [joint.simulated(own.leaf) for own in joint.simulations]

        def simulate(leaves: list[Any], chain: Any) -> list[Any]:
            ev = Evaluator.traced({latent.leaf: x for latent, x in zip(values, leaves, strict=True)})
            words = np.random.SeedSequence([self.seed, self.sweeps]).generate_state(2)
            ev.stream = RandomStream.from_words(words).at(chain)
            return [ev(node) for node in nodes]

        parts = [(latent.statement.array, latent.cells, x[0]) for latent, x in values.items()]
        if nodes:
            with using(self._job.target(chains)), precision_scope("float64"):
                drawn = jax.jit(jax.vmap(simulate))([x[0] for x in values.values()], np.arange(chains, dtype=np.int32))
            for own, x in zip(joint.simulations, drawn, strict=True):
                cells = own.statement.cells.reshape(own.statement.width, -1)[:, own.rows].ravel()
                parts.append((own.statement.array, cells, np.asarray(x)))
        whole = {array: np.full((chains, array.size), np.nan) for array, _, _ in parts}
        for array, cells, x in parts:
            whole[array][:, cells] = x
        return [{array.name: x[chain].reshape(array.shape) for array, x in whole.items()} for chain in range(chains)]

    @guarded
    def set_state(self, values: Any) -> None:
        """Moves the chains to values that are given as `inits` are. Other cells, and the tuning, stay as they are."""
        joint, part = self._model.joint, self._snapshot.parts[0]
        given = initial_values(self._model, given_inits(self._model, values, self._settings.chains)) or []
        now = stored_values(joint, part, np.arange(1))
        wanted = [{p: np.where(np.isnan(x), now[p][0, k], x) for p, x in own.items()} for k, own in enumerate(given)]
        if wanted:
            _, failures = self._model.starter(wanted, np.arange(1), self.seed)
            if failures:
                raise failures[0]
            part = dataclasses.replace(part, packed={dtype: x.copy() for dtype, x in part.packed.items()})
            named = part.named()
            for latent, name in value_names(joint.latents).items():
                named[name][0] = [own[latent] for own in wanted]
            self._snapshot = Snapshot([part], self._snapshot.metadata)

    def _draw(self, names: list[str], asked: Settings) -> tuple[Settings, Result]:
        job = Job(self._model, names, self._inits, device=self._device)
        burn_in = self._after_warm_up()
        settings = dataclasses.replace(asked, warmup=self._settings.warmup, burn_in=burn_in)
        self._job = as_stored(job, self._snapshot.metadata)
        result = self._job.run(settings, self._snapshot)
        self._snapshot = result.snapshot or self._snapshot
        return settings, result

    def _started(self) -> Snapshot:
        sweep, settings = self._job.samplers[0], self._settings
        states, failures = sweep.start(np.arange(1), settings.chains, settings.seed, self._job.inits[0])
        if failures:
            raise failures[0]
        with precision_scope(settings.precision):
            layout = Layout(sweep)
        part = SavedChains(sweep.numbers, layout.pack(states), layout.places, sweep.cells, sweep.updates)
        return Snapshot([part], {"sweeps": 0, "chains": settings.chains, "failures": []})

    def _after_warm_up(self) -> int:
        """The sweep from which the next call counts."""
        if not self._adapted:
            self.adapt()
        elif is_choosing(self._snapshot):
            self._job, _, result = resume_warm_up(self._job, self._settings, self._snapshot)
            self._keep(result)
        return max(self.sweeps, self._settings.warmup)

    def _keep(self, result: Result) -> None:
        self._snapshot = result.snapshot or self._snapshot
        if result.stopped == "interrupted":
            raise KeyboardInterrupt  # the chains keep what they have done
