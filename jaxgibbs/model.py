"""The public face of a model."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxgibbs import limits, sampling
from jaxgibbs.compiled import Compiled
from jaxgibbs.compiler.build import deep_recursion
from jaxgibbs.compiler.relations import Library
from jaxgibbs.engine.run import Settings, fresh_seed
from jaxgibbs.errors import ModelError, ModelWarning, closest
from jaxgibbs.io.data import read_data
from jaxgibbs.io.text import read_text
from jaxgibbs.kernel import Kernel
from jaxgibbs.language import walk
from jaxgibbs.language.parser import parse
from jaxgibbs.library.registry import DISTRIBUTIONS, FUNCTIONS
from jaxgibbs.planner.plan import Plan
from jaxgibbs.program.density import LogDensity
from jaxgibbs.results import convergence
from jaxgibbs.results.fit import Fit


class Model:
    """A BUGS or JAGS model with its data, checked and compiled.

    `data` is a mapping, a DataFrame, a path, or a list of them. `plain` names the variables that must get the plain
    scalar updates, or is True for all. `name` is what messages call the text.
    """

    def __init__(
        self, code: str, data: Any = None, *, plain: bool | str | Iterable[str] = False, name: str | None = None
    ) -> None:
        if not isinstance(code, str):
            raise ModelError(
                f"the model must be text, not {type(code).__name__}", None, "Use Model.from_file for a path."
            )
        program = parse(code, name)
        used = walk.names(program)
        given = read_data(data, needed=used)
        unknown = {relation.target.name for relation, _ in walk.relations(program.model)}
        held = unknown if plain is True else {plain} if isinstance(plain, str) else set(plain or ())
        for wrong in sorted(held - unknown):
            near = closest(wrong, unknown)
            raise ModelError(
                f"plain names {wrong}, which the model does not define", None, near and f"Did you mean {near}?"
            )
        self._compiled = Compiled(program, given, Library(FUNCTIONS, DISTRIBUTIONS), held)
        self._densities: dict[frozenset[str], LogDensity] = {}
        if unused := [name for name in given.values if name not in used]:
            twins = [f" The model has {near}." for name in unused if (near := closest(name, used - set(given.values)))]
            warnings.warn(f"The model does not use the data {', '.join(unused)}.{''.join(twins)}", ModelWarning, 2)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], data: Any = None, **options: Any) -> Model:
        return cls(read_text(path, limits.MODEL_BYTES), data, **{"name": Path(path).name} | options)

    def plan(self) -> Plan:
        """Each unknown's update, and why faster ones did not apply. Print it."""
        return self._compiled.plan

    def sample(
        self,
        draws: int = 1000,
        warmup: int = 1000,
        chains: int = 4,
        thin: int = 1,
        seed: int | None = None,
        monitor: str | Iterable[str] | None = None,
        inits: Any = None,
        progress: bool = True,
        check_convergence: bool = True,
        log_likelihood: bool = False,
    ) -> Fit:
        """Draws from the posterior, as ArviZ data."""
        settings = Settings(draws, warmup, chains, thin, fresh_seed() if seed is None else seed, progress)
        if log_likelihood:
            from jaxgibbs.comparison import needed_names

            monitor = [*sampling.monitored_names(self._compiled, monitor, draws * chains), *needed_names(self._compiled)]
        fit = sampling.sample(self._compiled, settings, monitor, inits)
        if log_likelihood:
            fit = self.log_likelihood(fit)
        if check_convergence:
            convergence.check(fit)
        return fit

    def optimize(
        self, kind: str = "map", fixed: Any = None, inits: Any = None, monitor: Any = None, seed: int = 0
    ) -> Any:
        from jaxgibbs.estimate.optimize import optimize

        return optimize(self._compiled, kind, fixed, inits, monitor, seed)

    def optimize_batch(
        self, data: Any, kind: str = "map", fixed: Any = None, inits: Any = None, monitor: Any = None, seed: int = 0
    ) -> Any:
        from jaxgibbs.batch import compile_batch
        from jaxgibbs.estimate.optimize import optimize_batch

        batched, failures = compile_batch(self._compiled, data)
        return optimize_batch(batched, failures, kind, fixed, inits, monitor, seed)

    def predict(self, fit: Fit, data: Any = None, monitor: Any = None, seed: int | None = None) -> Any:
        from jaxgibbs.predictive import predict

        return predict(self._compiled, fit, data, monitor, seed)

    def simulate(self, draws: int = 1000, monitor: Any = None, seed: int | None = None, fixed: Any = None) -> Any:
        from jaxgibbs.predictive import simulate

        return simulate(self._compiled, draws, monitor, seed, fixed)

    def log_likelihood(self, fit: Fit) -> Any:
        from jaxgibbs.comparison import add_log_likelihood

        return add_log_likelihood(self._compiled, fit)

    def dic(self, fit: Fit) -> Any:
        from jaxgibbs.comparison import dic

        return dic(self._compiled, fit)

    def graph(self) -> Any:
        from jaxgibbs.results.diagram import model_graph

        return model_graph(self._compiled)

    def report(self, fit: Fit, path: str | os.PathLike[str]) -> Any:
        from jaxgibbs.results.report import write_report

        return write_report(self._compiled, fit, path)

    @property
    def code(self) -> str:
        return self._compiled.program.source.text

    def log_density(self, values: Mapping[str, Any]) -> Any:
        """The joint log density of the data and of whole arrays of unknowns. It is pure JAX, in the caller's precision.

        Observed cells of the arrays are ignored. A variable with no observed descendant, or a censored one, counts if it
        is given, and is integrated out if it is not.
        """
        names = frozenset(values)
        if names not in self._densities:
            with deep_recursion():
                self._densities[names] = LogDensity(self._compiled.keeping(names))
        return self._densities[names](values)

    def kernel(self, warmup: int = 1000, inits: Any = None, monitor: str | Iterable[str] | None = None) -> Kernel:
        """Pure `init(key)`, `step(key, state)` and `monitor(key, state)`."""
        with deep_recursion():
            return Kernel(self._compiled, warmup, inits, sampling.monitored_names(self._compiled, monitor))
