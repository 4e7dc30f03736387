"""A model that is driven as JAGS is: compile, initialize, adapt, set monitors and update.

JAX is first imported by `compile`, as some clients start a process only to check a model's syntax.
"""

from __future__ import annotations

import contextlib
import io
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxgibbs.backend.importing import quick_imports
from jaxgibbs.clients import seeds
from jaxgibbs.clients.seeds import Values
from jaxgibbs.errors import ConvergenceWarning, DataError, ModelError, closest, warn
from jaxgibbs.language import walk
from jaxgibbs.language.parser import parse
from jaxgibbs.language.syntax import Deterministic, Loop, Program, Relation, Variable

if TYPE_CHECKING:
    from jaxgibbs.clients.chains import SessionChains
    from jaxgibbs.clients.monitors import Monitor
    from jaxgibbs.compiled.model import Compiled

Progress = Callable[[str, float], None]  # takes "warm-up" or "sampling", and the share of that which is done

# The least warm-up, for each chain and for all together: chains pool what they learn, so a single one needs longer.
WARM_UP, POOLED_WARM_UP = 1000, 2000
_HELD = 2**23  # values drawn at once, unless the monitors keep them all anyway


class Session:
    """One model in the JAGS dialect, with its chains and monitors. An iteration is one sweep.

    Warm-up is deferred. Adaptation and unmonitored updates only add to the sweeps that are owed, and the first request
    for draws or for the state runs them all as one warm-up, lengthened if they are few. `iteration` counts only what
    was asked for. After Ctrl-C the session stands at the iteration that it reached.
    """

    def __init__(self, code: str, name: str | None = None, progress: Progress | None = None) -> None:
        self.program, self.progress = parse(code, name, "jags"), progress
        self.iteration, self.chains = 0, 0
        self.monitors: dict[tuple[str, str], Monitor] = {}  # by name and type, in the order in which they were set
        self._owed = 0
        self._compiled: Compiled | None = None
        self._started: SessionChains | None = None

    @property
    def variables(self) -> list[str]:
        """The names that the text uses, without its loop counters."""
        program = self.program
        declared = {own.name for variable in program.declarations for own in walk.variables(variable)}
        return sorted(declared | self._free_names(program.data + program.model))

    def _free_names(self, body: Iterable[Relation | Loop]) -> set[str]:
        found: set[str] = set()
        for item in body:
            if isinstance(item, Loop):
                found |= self._free_names(item.body) - {item.counter}
                found |= {variable.name for variable in walk.variables(item.values)}
            else:
                found |= walk.names(Program((), (), (item,), self.program.source))
        return found

    def compile(self, data: object, chains: int = 1, seed: int | None = None) -> None:
        """`data` is what `Model` takes. `seed` is for `~` in a data block, and by default a fresh one."""
        with quick_imports():
            from jaxgibbs.engine.settings import whole_number
            from jaxgibbs.model import Model

        source, chains = self.program.source, whole_number("the number of chains", chains, 1)
        seed = seeds.seed_of([]) if seed is None else seed
        self._compiled = Model(source.text, data, dialect="jags", name=source.name, seed=seed)._compiled
        self._started, self.chains, self.iteration, self._owed, self.monitors = None, chains, 0, 0, {}

    def initialize(self, inits: Sequence[Values] | None = None, seed: int | None = None) -> None:
        """Finds the starts. `inits` has a mapping for each chain, with NaN for open cells, and may hold `.RNG` items.

        `seed` is used unless every chain has a seed or a state of its own. By default it is a fresh one.
        """
        from jaxgibbs.clients.chains import SessionChains

        inits = [{}] * self.chains if inits is None else inits
        self._started = SessionChains(self._model, self._of_unknowns(inits), seeds.seed_of(inits, seed))
        self.iteration, self._owed = 0, 0

    def set_state(self, values: Sequence[Values]) -> None:
        """Moves the chains, after any warm-up that is owed. `values` are as `inits`, but `.RNG` items do nothing."""
        given = self._of_unknowns(values)
        if self.is_adapted:
            self._warm_up([])
        self._chains.set_state(given)

    def _of_unknowns(self, inits: Sequence[Values]) -> list[Values]:
        if len(inits) != self.chains:
            problem = f"there are initial values for {len(inits)} chains, but the model has {self.chains}"
            raise DataError(problem, None, "Give one set for each chain.")
        defined = [name for name, array in self._model.joint.arrays.items() if array.statements]
        for name in sorted({name for own in inits for name in own} - {*defined, *seeds.ITEMS}):
            hint = f" Did you mean {near}?" if (near := closest(name, defined)) else ""
            warn(f"The initial value of {name} is not used: it is not an unknown.{hint}")
        return [
            {name: self._without_aliases(name, own) for name in defined if np.size(own.get(name, ()))} for own in inits
        ]

    def _without_aliases(self, name: str, given: Values) -> ArrayLike:
        """To JAGS, `b <- a[1]` is a second name for one node, and the states that it writes hold both."""
        array, x = self._model.joint.arrays[name], given[name]
        for statement in array.statements:
            own = statement.relation
            source = own.value if isinstance(own, Deterministic) and not own.link else None
            if isinstance(source, Variable) and source.name in given and np.size(x) == array.size:
                x = np.array(x, float, order="C")
                x.flat[statement.cells] = np.nan
        return x

    @property
    def _model(self) -> Compiled:
        if self._compiled is None:
            raise ModelError("the model has not been compiled", None, "Compile it first.")
        return self._compiled

    @property
    def _chains(self) -> SessionChains:
        if self._started is None:
            raise ModelError("the model has not been initialized", None, "Compile and initialize it first.")
        return self._started

    @property
    def is_adapted(self) -> bool:
        """False only while nothing is owed and nothing has run. Draws always come from adapted chains."""
        return self._chains.is_adapted or self._owed > 0

    def adapt(self, iterations: int) -> bool:
        """Adds to the warm-up, and does nothing once that has run. Gives `is_adapted`."""
        iterations = _count("the number of iterations", iterations, 0)
        if not self._chains.is_adapted:
            self._owed, self.iteration = self._owed + iterations, self.iteration + iterations
            for monitor in self.monitors.values():
                monitor.first += iterations
        return self.is_adapted

    def monitor(self, name: str, thin: int = 1, type: str = "trace", first: int | None = None) -> Monitor:
        """Starts to keep a variable, a part such as `b[2:3]`, `deviance` or a penalty, or raises a ModelError.

        It keeps the iterations `first`, `first + thin` and so on. By default the first is the next one.
        """
        from jaxgibbs.clients.monitors import make_monitor

        name, thin = "".join(name.split()), _count("thin", thin, 1)
        first = self.iteration + 1 if first is None else _count("the first iteration", first, self.iteration + 1)
        if (name, type) in self.monitors:
            raise ModelError(f"{name} has a monitor of type {type} already")
        self.monitors[name, type] = make_monitor(name, type, first, thin, self._model, self.chains)
        return self.monitors[name, type]

    def clear_monitor(self, name: str, type: str = "trace") -> None:
        if self.monitors.pop(("".join(name.split()), type), None) is None:
            raise ModelError(f"{name} has no monitor of type {type}")

    def update(self, iterations: int) -> None:
        """Moves on, and lets the monitors keep what is due. A ConvergenceWarning reports gross faults of the draws."""
        iterations = _count("the number of iterations", iterations, 0)
        if not (self.monitors or self._chains.is_adapted):
            self.adapt(iterations)
            return
        if not iterations:
            return
        names = sorted({name for monitor in self.monitors.values() for name in monitor.needs})
        self._warm_up(names)
        span, faults = range(self.iteration, self.iteration + iterations), dict[str, str]()
        while self.iteration < span.stop:
            faults |= self._advance(names, span)
        if faults:
            warn("The draws may not represent the posterior: " + "\nAlso, ".join(faults.values()), ConvergenceWarning)

    def _warm_up(self, names: list[str]) -> None:
        if self.progress and not self._chains.is_adapted:
            self.progress("warm-up", 0)  # compiling comes first
        with self._reporting("warm-up", 0, 1):
            self._chains.warm_up(max(self._owed, WARM_UP, POOLED_WARM_UP // self.chains), names)

    def _advance(self, names: list[str], span: range) -> dict[str, str]:
        """One run of evenly spaced draws, or the sweeps after the last draw. Gives the faults that it found."""
        from jaxgibbs.clients import checks

        chains, start, monitors = self._chains, self.iteration, list(self.monitors.values())
        left, before = span.stop - start, chains.sweeps
        thin = min((monitor.due - start for monitor in monitors), default=left + 1)
        stride = math.gcd(*(n for monitor in monitors for n in (monitor.thin, monitor.due - start - thin)))
        if stride and not thin % stride:  # every draw that is due lies on this grid, so one run serves them all
            thin = stride
        count = left // thin and min(left // thin, self._most_draws(names, thin) if thin == stride else 1)
        try:
            with self._reporting("sampling", (start - span.start) / len(span), (count * thin or left) / len(span)):
                if not count:
                    chains.update(left)
                    return {}
                draws, settings, result = chains.draw(count, names, thin)
        finally:
            self.iteration += chains.sweeps - before
        for monitor in monitors:
            first, off = divmod(monitor.due - start - thin, thin)
            if not off and first < result.draws:
                monitor.record(draws.every(slice(first, None, max(1, monitor.thin // thin))))
        if result.stopped == "interrupted":
            raise KeyboardInterrupt
        if count < checks.LEAST_DRAWS:
            return {}
        return dict(checks.faults(chains.as_fit(settings, result), whole=2 * count * thin >= len(span)))

    def _most_draws(self, names: list[str], thin: int) -> int:
        if all(own.type == "trace" and own.thin == thin and not own.pooled for own in self.monitors.values()):
            return 2**31
        arrays, variables = self._model.joint.arrays, {name.partition("[")[0] for name in names}
        return max(1, _HELD // (self.chains * sum(arrays[name].size if name in arrays else 1 for name in variables)))

    def _reporting(self, stage: str, begun: float, share: float) -> contextlib.AbstractContextManager[None]:
        from jaxgibbs.engine.console import listening

        def report(label: str, done: int, total: int) -> None:
            if self.progress:
                self.progress(stage, begun + share * done / max(total, 1))

        return listening(report)

    def state(self, internal: bool = False) -> list[dict[str, ArrayLike]]:
        """Each chain's unknowns, with NaN in other cells, and if `internal` its `.RNG` items. JAGS takes them as inits.

        With nothing owed and nothing run, they are the starts.
        """
        chains = self._chains
        if self.is_adapted:
            self._warm_up([])
        return [
            {**dict(sorted(own.items())), **(seeds.generator_state(chains.seed, chains.sweeps, k) if internal else {})}
            for k, own in enumerate(chains.state())
        ]

    @property
    def data(self) -> dict[str, np.ndarray]:
        """The data that the model uses, with the results of its data block."""
        arrays = self._model.joint.arrays
        given = {name: arrays[name] for name in self.variables if name in arrays}
        return {name: array.data.reshape(array.shape) for name, array in given.items() if array.data is not None}

    @property
    def samplers(self) -> list[tuple[str, list[str]]]:
        """Each update's name and the nodes that it moves. Warm-up may still choose others."""
        return [
            (f"jaxgibbs::{update.name}", [p.statement.label(int(row)) for p in update.latents for row in p.prior.rows])
            for update in self._chains.plan.updates
        ]

    def save(self) -> bytes:
        """The chains and the counts of iterations, without the monitors."""
        file, counts = io.BytesIO(), np.array([self.iteration, self._owed, self.chains])
        np.savez(file, counts=counts, **self._chains.to_arrays())  # type: ignore[arg-type]
        return file.getvalue()

    def restore(self, saved: bytes) -> None:
        """Goes on exactly where `save` was called, in a session that was compiled from the same text, data and seed."""
        from jaxgibbs.clients.chains import SessionChains

        arrays = dict(np.load(io.BytesIO(saved), allow_pickle=False))
        self.iteration, self._owed, self.chains = arrays["counts"].tolist()
        self._started, self.monitors = SessionChains.from_arrays(self._model, arrays), {}


def _count(name: str, value: float, least: int) -> int:
    from jaxgibbs.engine.settings import whole_number

    return whole_number(name, value, least)
