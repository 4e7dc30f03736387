"""pyjags's model, as a thin layer on a session."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxgibbs import limits
from jaxgibbs.clients import seeds
from jaxgibbs.clients.session import Session
from jaxgibbs.errors import ConvergenceWarning, warn
from jaxgibbs.io.text import FilePath, read_text
from jaxgibbs.language import walk
from jaxgibbs.pyjags.arviz import from_pyjags
from jaxgibbs.pyjags.chain_utilities import Samples, filled, masked, merge_consecutive_chains
from jaxgibbs.pyjags.mixing import ESS_LIMIT, RHAT_LIMIT, largest_rhat, least_ess


@dataclass(eq=False)
class SamplingState:
    """All samples so far, and the iterations that they took. `ess` and `rhat` give each variable's worst cell."""

    samples: Samples
    iteration: int

    @functools.cached_property
    def ess(self) -> dict[str, float]:
        return least_ess(self.samples)

    @functools.cached_property
    def rhat(self) -> dict[str, float]:
        return largest_rhat(self.samples)

    @functools.cached_property
    def chain_divergence(self) -> dict[str, np.ndarray] | None:
        """The energy distances between the chains. Scripts expect None without the package `divergence`."""
        try:
            import divergence
        except ImportError:
            return None
        return divergence.chain_divergence(from_pyjags(self.samples))


def check_model(code: str | bytes | None = None, *, file: FilePath | None = None, encoding: str = "utf-8") -> bool:
    """True, or else it raises the text's syntax error."""
    _parsed(code, file, encoding)
    return True


class Model:
    """A compiled model with its chains. `init` is one mapping for all chains or a list with one each; masks mean NA.

    Adaptation, and updates before the first samples, run as one warm-up when samples or parameters are first asked
    for. `threads`, `chains_per_thread` and `refresh_seconds` change nothing.
    """

    def __init__(
        self,
        code: str | bytes | None = None,
        data: Mapping[str, ArrayLike] | None = None,
        init: seeds.Values | Sequence[seeds.Values] | None = None,
        chains: int = 4,
        adapt: int = 1000,
        file: FilePath | None = None,
        encoding: str = "utf-8",
        generate_data: bool = True,
        progress_bar: bool = True,
        refresh_seconds: float | None = None,
        threads: int = 1,
        chains_per_thread: int = 1,
        seed: int | None = None,
    ) -> None:
        session = _parsed(code, file, encoding)
        known = session.variables
        self._session = session if generate_data else _without_data_block(session)
        self.progress_bar, self.threads = progress_bar, threads
        if init is None or isinstance(init, Mapping):
            init = [init or {}] * chains
        if not isinstance(init, Sequence) or len(init) != chains:
            raise ValueError(f"init must be a dictionary, or a list of one for each of the {chains} chains")
        inits = [_arrays(own, [*known, *seeds.ITEMS], "initial values") for own in init]
        if seed is not None and any(item in own for own in inits for item in seeds.ITEMS):
            raise ValueError("give either seed or .RNG items in init, not both")
        given = _arrays({} if data is None else data, known, "data")
        self._session.compile(given, chains, seeds.seed_of(inits, seed))
        self._session.initialize(inits, seed)
        self._session.adapt(adapt or 0)

    def __repr__(self) -> str:
        counts = f"chains={self.chains}, variables={len(self.variables)}, iteration={self.iteration}"
        return f"Model({counts}, adapted={self.is_adapted})"

    @property
    def chains(self) -> int:
        return self._session.chains

    @property
    def iteration(self) -> int:
        return self._session.iteration

    @property
    def is_adapted(self) -> bool:
        return self._session.is_adapted

    @property
    def variables(self) -> list[str]:
        return self._session.variables

    @property
    def data(self) -> Samples:
        """With the results of the data block."""
        return _shown(self._session.data)

    @property
    def parameters(self) -> list[dict[str, Any]]:
        """Each chain's unknowns and `.RNG` items, which another model takes as its `init`."""
        return [_shown(own) for own in self._session.state(internal=True)]

    @property
    def state(self) -> list[dict[str, Any]]:
        """`parameters` together with `data`."""
        data, states = self._session.data, self._session.state(internal=True)
        for own in states:
            for name, x in data.items():
                own[name] = np.where(np.isnan(x), own.get(name, x), x)
        return [_shown(own) for own in states]

    @property
    def samplers(self) -> list[list[str]]:
        """For each update, its name and then its nodes."""
        return [[name, *nodes] for name, nodes in self._session.samplers]

    def adapt(self, iterations: int) -> bool:
        return self._session.adapt(iterations)

    def update(self, iterations: int) -> None:
        from jaxgibbs.engine.console import Bar, listening

        def show(stage: str, share: float) -> None:
            with listening(lambda *position: None):  # the bar would report back to the session
                bar.show(stage, round(share * iterations), iterations)

        with Bar(self.progress_bar) as bar:
            self._session.progress = show
            try:
                self._session.update(iterations)
            finally:
                self._session.progress = None

    def sample(
        self,
        iterations: int,
        vars: Iterable[str] | None = None,
        thin: int = 1,
        monitor_type: str = "trace",
        warn_convergence: bool = False,
    ) -> Samples:
        """Keeps the next iteration and every `thin`th after it. Without `vars` it keeps all variables, data too.

        The types `mean` and `variance` have no iteration axis.
        """
        names = self.variables if vars is None else [vars] if isinstance(vars, str) else vars
        try:
            monitors = {name: self._session.monitor(name, thin, monitor_type) for name in sorted({*names})}
            self.update(iterations)
        finally:
            self._session.monitors.clear()
        samples = {name: masked(np.require(own.values, float, "W")) for name, own in monitors.items()}
        if warn_convergence and monitor_type == "trace":
            _warn_of_poor_mixing(samples)
        return samples

    def sample_more(
        self,
        iterations: int,
        previous_samples: Samples,
        vars: Iterable[str] | None = None,
        thin: int = 1,
        monitor_type: str = "trace",
    ) -> Samples:
        """The earlier samples, followed by further ones. Without `vars` these are of the same variables."""
        if monitor_type != "trace":
            raise ValueError(f"samples of the type {monitor_type} have no iterations to join")
        if not previous_samples:
            return self.sample(iterations, vars, thin)
        further = self.sample(iterations, previous_samples if vars is None else vars, thin)
        return merge_consecutive_chains([previous_samples, further])

    def iter_sample(
        self,
        iterations: int = 100_000,
        chunk_size: int = 1000,
        vars: Sequence[str] | None = None,
        thin: int = 1,
        monitor_type: str = "trace",
    ) -> Iterator[SamplingState]:
        """Yields after each chunk."""
        if chunk_size < 1:
            raise ValueError(f"chunk_size is {chunk_size}, but must be positive")
        samples: Samples = {}
        for done in range(0, iterations, chunk_size):
            count = min(chunk_size, iterations - done)
            samples = self.sample_more(count, samples, vars, thin, monitor_type)
            yield SamplingState(samples, done + count)


def _parsed(code: str | bytes | None, file: FilePath | None, encoding: str) -> Session:
    if file:
        return Session(read_text(file, limits.MODEL_BYTES), os.fspath(file))
    if not code:
        raise ValueError("give the model's text as code, or its path as file")
    return Session(code.decode(encoding, "replace") if isinstance(code, bytes) else code)


def _without_data_block(session: Session) -> Session:
    """Its relations become blanks, so that messages keep their line numbers."""
    source = session.program.source
    characters = list(source.text)
    for relation, _ in walk.relations(session.program.data):
        characters[relation.span.start : relation.span.stop] = re.sub(r"\S", " ", relation.span.text)
    return Session("".join(characters), source.name)


def _arrays(values: Mapping[str, Any], known: Sequence[str], what: str) -> dict[str, ArrayLike]:
    """As in pyjags, cells pair off by position, whatever labels they have, and empty arrays are left out."""
    given = {name: x for name, x in values.items() if x is not None and np.size(x)}
    if unused := sorted(given.keys() - {*known}):
        raise ValueError(f"Unused {what} for variables: {', '.join(unused)}")
    return {name: x if isinstance(x, str | list | tuple) else filled(x) for name, x in given.items()}


def _shown(values: Mapping[str, ArrayLike]) -> dict[str, Any]:
    return {name: x if isinstance(x, str) else masked(np.array(x, float, ndmin=1)) for name, x in values.items()}


def _warn_of_poor_mixing(samples: Samples) -> None:
    if names := [name for name, rhat in largest_rhat(samples).items() if rhat > RHAT_LIMIT]:
        warn(f"R-hat > {RHAT_LIMIT} for {', '.join(names)}. Run longer.", ConvergenceWarning)
    if names := [name for name, ess in least_ess(samples).items() if ess < ESS_LIMIT]:
        warn(f"ESS < {ESS_LIMIT} for {', '.join(names)}. Run longer.", ConvergenceWarning)
