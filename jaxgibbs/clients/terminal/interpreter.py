"""What each of JAGS's commands does. The words that clients look for in the output are JAGS's own."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from jaxgibbs import limits
from jaxgibbs.clients import modules, seeds
from jaxgibbs.clients.session import Session
from jaxgibbs.clients.terminal.coda import write_monitors
from jaxgibbs.clients.terminal.commands import Command, Reader
from jaxgibbs.clients.terminal.dumps import dump, dump_monitors, read_dump
from jaxgibbs.clients.terminal.output import FINISHED, Stars, complain, say
from jaxgibbs.errors import ModelError, closest, warn
from jaxgibbs.io.atomic import write_text
from jaxgibbs.io.text import read_text

# An error in one of these leaves the model as it was, so the commands after it still run.
_SURVIVED = ("coda", "data to", "parameters to", "samplers to", "monitors to", "system")


class _Exit(Exception):
    """No further command runs."""


class _Abandon(Exception):
    """An error ends the command files that are running."""


class Interpreter:
    """The method for a command is named by its words, and takes its argument and options as text."""

    def __init__(self) -> None:
        self._loaded: Session | None = None
        self._data: dict[str, ArrayLike] = {}
        self._inits: list[dict[str, ArrayLike]] = []  # for each chain of a compiled model
        self._is_initialized = False
        self._state: list[dict[str, ArrayLike]] = []  # shared by a row of `parameters to` commands
        self._seed: int | None = None
        self._modules = list(modules.LOADED_AT_START)
        self._has_unwritten_draws = False
        self._is_prompting = self._is_interactive = False
        self._depth = self._status = 0

    def obey(self, path: str | None) -> int:
        """Runs a file, or else standard input, and gives the exit status. Only at a keyboard is no error fatal."""
        self._is_prompting = path is None
        self._is_interactive = path is None and sys.stdin.isatty()
        try:
            if path is None:
                self._obey(_prompted(), "standard input")
            else:
                self._run(path)
        except ModelError as fault:
            self._report(str(fault))
        except _Abandon:
            self._rescue()
        except _Exit:
            pass
        return 0 if self._is_interactive else self._status

    def _obey(self, lines: Iterable[str], source: str) -> None:
        reader = Reader()
        for number, line in enumerate(lines, 1):
            command = None
            try:
                if command := reader.command(line):
                    self._do(command)
                continue
            except _Abandon:
                if not self._is_interactive:
                    raise
                continue
            except (ModelError, OSError) as fault:
                problem = str(fault)
            except MemoryError:
                problem = "out of memory\nMonitor fewer variables, or thin them."
            except KeyboardInterrupt:
                if not self._is_interactive:
                    raise
                problem = "interrupted"
            self._report(problem if self._is_interactive else f"{problem}\n({source}, line {number})")
            if not (self._is_interactive or (command and command.words in _SURVIVED)):
                raise _Abandon
            if command and command.words == "coda" and not self._is_interactive:
                self._rescue()

    def _do(self, command: Command) -> None:
        if command.words != "parameters to":
            self._state = []
        getattr(self, "_" + command.words.replace(" ", "_"))(command.argument, **command.options)

    def _report(self, problem: str) -> None:
        self._status = 1
        complain(f"Error: {problem}")

    def _rescue(self) -> None:
        """Draws that a script can no longer write go to a new folder."""
        if self._has_unwritten_draws and self._loaded and self._loaded.monitors:
            try:
                folder = tempfile.mkdtemp(prefix="jaxgibbs-draws-")
                self._coda("*", os.path.join(folder, "CODA"))
                complain(f"The draws so far are in {folder}")
            except (ModelError, OSError) as fault:
                self._report(str(fault))

    @property
    def _session(self) -> Session:
        if self._loaded is None:
            raise ModelError("there is no model", None, "Read one with: model in FILE")
        return self._loaded

    def _chosen(self, chain: str | None) -> range:
        """The positions of one chain, or of all."""
        if not (count := self._session.chains and len(self._inits)):
            raise ModelError("the model has not been compiled", None, "Put compile before this command.")
        if chain is not None and not 1 <= int(chain) <= count:
            raise ModelError(f"there is no chain {chain}, as the model has {count}", None, "Compile with nchains(N).")
        return range(count) if chain is None else range(int(chain) - 1, int(chain))

    def _model_in(self, path: str) -> None:
        self._replace(Session(read_text(path, limits.MODEL_BYTES), path))

    def _model_clear(self, _: str) -> None:
        self._replace(None)
        say(FINISHED)

    def _replace(self, session: Session | None) -> None:
        self._loaded, self._inits, self._is_initialized, self._has_unwritten_draws = session, [], False, False

    def _data_in(self, path: str) -> None:
        say(f"Reading data file {path}")
        read = read_dump(path)
        if replaced := sorted((read.keys() & self._data.keys()) - {*seeds.ITEMS}):
            warn(f"Replacing {', '.join(replaced)}")
        self._data |= read

    def _data_to(self, path: str) -> None:
        write_text(path, dump({**self._data, **self._session.data}))

    def _data_clear(self, _: str) -> None:
        say("Clearing data table")
        self._data = {}

    def _compile(self, _: str, nchains: str = "1") -> None:
        session = self._session
        say("Compiling model graph")
        generator = {name: x for name, x in self._data.items() if name in seeds.ITEMS}  # for ~ in a data block
        session.compile(self._data, int(nchains), seeds.seed_of([generator], self._seed))
        self._replace(session)
        self._inits = [{} for _ in range(session.chains)]

    def _parameters_in(self, path: str, chain: str | None = None) -> None:
        chosen = self._chosen(chain)
        say(f"Reading parameter file {path}")
        read = read_dump(path)
        if self._is_initialized:
            self._session.set_state([read if k in chosen else {} for k in range(self._session.chains)])
            return
        for k in chosen:
            self._inits[k] = _overlaid(self._inits[k], read)

    def _parameters_to(self, path: str, chain: str = "1") -> None:
        (k,) = self._chosen(chain)
        self._state = self._state or (self._session.state(internal=True) if self._is_initialized else self._inits)
        write_text(path, dump(self._state[k]))

    def _initialize(self, _: str) -> None:
        if self._is_initialized:
            warn("The model is initialized already.")
            return
        self._chosen(None)
        say("Initializing model")
        self._session.initialize(self._inits, self._seed)
        self._is_initialized = True

    def _samplers_to(self, path: str) -> None:
        samplers = enumerate(self._session.samplers, 1)
        write_text(path, "".join(f"{k}\t{name}\t{node}\n" for k, (name, nodes) in samplers for node in nodes))

    def _adapt(self, count: str, by: str | None = None) -> None:
        session = self._session
        before = session.iteration
        session.adapt(int(count))
        if session.iteration < before + int(count):
            say("Adaptation skipped: model is not in adaptive mode.")
        else:
            say(f"Adapting {count}\nAdaptation successful")  # however few were asked for, warm-up is long enough

    def _forceadapt(self, count: str, by: str | None = None) -> None:
        session = self._session
        stop = session.iteration + int(count)
        self._adapt(count)
        if session.iteration < stop:
            self._update(count, by)

    def _update(self, count: str, by: str | None = None) -> None:
        session, stars = self._session, Stars()
        if not int(count) and self._status and not self._is_interactive:
            return  # runjags takes "Updating 0" to mean that all the files are there
        say(f"Updating {count}")
        session.progress, before = stars if by or self._is_prompting else None, session.iteration
        try:
            session.update(int(count))
        finally:
            self._has_unwritten_draws |= bool(session.monitors) and session.iteration > before
            session.progress = None
            stars.close()

    def _monitor(self, name: str, thin: str = "1", type: str = "trace") -> None:
        self._chosen(None)
        try:
            self._session.monitor(name, int(thin), type)
        except ModelError as fault:
            complain(f"Failed to set {type} monitor for {name}\n{fault}")

    def _monitor_clear(self, name: str, type: str = "trace") -> None:
        try:
            self._session.clear_monitor(name, type)
        except ModelError as fault:
            complain(f"Failed to clear {type} monitor for {name}\n{fault}")

    def _monitors_to(self, path: str, type: str = "trace") -> None:
        if monitors := [own for own in self._session.monitors.values() if own.type == type]:
            write_text(path, dump_monitors(type, monitors))
        else:
            warn(f"There are no monitors of type {type}")

    def _coda(self, name: str, stem: str = "CODA") -> None:
        session, name = self._session, "".join(name.split())
        if monitors := [own for own in session.monitors.values() if name in ("*", own.name)]:
            write_monitors(monitors, session.chains, stem)
            self._has_unwritten_draws &= len(monitors) < len(session.monitors)
        elif name == "*":
            warn("There are no monitors")
        else:
            near = closest(name, [own.name for own in session.monitors.values()])
            warn(f"{name} has no monitor." + (f" Did you mean {near}?" if near else ""))

    def _load(self, name: str) -> None:
        say(f"Loading module: {name}: {'ok' if name in modules.STANDARD else 'file not found'}")
        if name in modules.STANDARD and name not in self._modules:
            self._modules.append(name)

    def _unload(self, name: str) -> None:
        say(f"Unloading module: {name}")
        self._modules = [own for own in self._modules if own != name]

    def _list_modules(self, _: str) -> None:
        say("\n  ".join(["Modules:", *self._modules]))

    def _list_factories(self, _: str, type: str = "sampler") -> None:
        say("Name  Status")

    def _set_factory(self, setting: str, type: str = "sampler") -> None:
        """jaxgibbs has no factories: it chooses its updates from the graph."""

    def _set_seed(self, seed: str) -> None:
        self._seed = int(seed)

    def _cd(self, path: str) -> None:
        try:
            os.chdir(os.path.expanduser(path))
        except (OSError, ValueError) as fault:
            raise ModelError(f"cannot go to the folder {path}: {getattr(fault, 'strerror', fault)}") from None

    def _pwd(self, _: str) -> None:
        say(os.getcwd())

    def _dir(self, _: str) -> None:
        say("\n".join(sorted(os.listdir())))

    def _run(self, path: str) -> None:
        if self._depth >= limits.NESTING:
            raise ModelError(f"command files run each other beyond the limit of {limits.NESTING} levels")
        lines = read_text(path, limits.MODEL_BYTES).split("\n")
        was_interactive, self._is_interactive = self._is_interactive, False
        self._depth += 1
        try:
            self._obey(lines, path)
        finally:
            self._depth, self._is_interactive = self._depth - 1, was_interactive

    def _system(self, text: str) -> None:
        raise ModelError("system is refused: a command file runs no other program", None, "Run it from your shell.")

    def _exit(self, _: str) -> None:
        raise _Exit


def _prompted() -> Iterator[str]:
    while True:
        say(". ", end="")
        if not (line := sys.stdin.readline()):
            return
        yield line


def _overlaid(earlier: dict[str, ArrayLike], later: dict[str, ArrayLike]) -> dict[str, ArrayLike]:
    """Files of initial values add up, cell by cell."""
    merged = earlier | later
    for name in (earlier.keys() & later.keys()) - {*seeds.ITEMS}:
        if np.shape(earlier[name]) == np.shape(later[name]):
            merged[name] = np.where(np.isnan(later[name]), earlier[name], later[name])
    return merged
