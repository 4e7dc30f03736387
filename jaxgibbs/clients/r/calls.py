"""Answers the R package's requests.

R holds all that a model is: its text, data and saved session. This side keeps only compiled models, which it may lose.
"""

from __future__ import annotations

import copy
import re
import traceback
import uuid
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jaxgibbs
from jaxgibbs.clients import seeds
from jaxgibbs.clients.r import results
from jaxgibbs.clients.r.serialization import Object, strings
from jaxgibbs.clients.session import Progress, Session
from jaxgibbs.errors import (
    ConvergenceWarning,
    DataError,
    ModelError,
    ModelSyntaxError,
    ModelWarning,
    SamplingError,
    warn,
)
from jaxgibbs.language import walk
from jaxgibbs.language.parser import parse

if TYPE_CHECKING:
    from jaxgibbs.clients.monitors import Monitor

Request = Mapping[str, Any]  # as `serialization.read` gives it, so that a string is a list of one

_KEPT = 4  # compiled models
_KINDS = {ModelSyntaxError: "syntax", DataError: "data", SamplingError: "sampling"}


class Calls:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._compiled: dict[str, Session] = {}  # the latest in use is last

    def answer(self, request: Request) -> dict[str, object]:
        """A `value` with the model's new state, or an `error`, or `lost` if R must send the model's definition."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            for category in (ModelWarning, ConvergenceWarning):
                warnings.simplefilter("always", category)
            try:
                reply = self._reply(request)
            except ModelError as fault:
                reply = {"error": _described(fault)}
            except Exception as fault:  # R prints only the start of a long message, so the cause goes first
                message = f"jaxgibbs failed with {fault!r}\n{traceback.format_exc()}"
                reply = {"error": {"kind": "internal", "message": message}}
        kinds = {str(own.message): "convergence" if own.category is ConvergenceWarning else "model" for own in caught}
        return reply | {"warnings": [{"kind": kind, "message": text} for text, kind in kinds.items()]}

    def _reply(self, request: Request) -> dict[str, object]:
        if request["version"] != [jaxgibbs.__version__]:
            problem = f"the R package has version {request['version'][0]}, but jaxgibbs has {jaxgibbs.__version__}"
            raise ModelError(problem, None, "Run `jaxgibbs install-r` again, and restart R.")
        (call,) = request["call"]
        if call == "variables":
            return {"value": strings(self._parsed(request["definition"]).variables)}
        if call == "start":
            return self._start(request)
        (key,) = request["key"]
        if key not in self._compiled and "definition" not in request:
            return {"lost": True}
        if key not in self._compiled:
            with warnings.catch_warnings(action="ignore"):  # the user has seen them
                self._compile(key, request["definition"], int(request["definition"]["seed"]))
        self._compiled[key] = self._compiled.pop(key)
        session = copy.copy(self._compiled[key])
        session.restore(request["saved"])
        value = _CALLS[call](session, request)
        return {"value": value, **_saved(session)}

    def _parsed(self, definition: Request) -> Session:
        return Session("\n".join(definition["code"]), (definition["name"] or [None])[0], self._progress)

    def _compile(self, key: str, definition: Request, seed: int) -> None:
        session = self._parsed(definition)
        session.compile(dict(definition["data"]), definition["chains"], seed)
        self._compiled = dict([*self._compiled.items(), (key, session)][-_KEPT:])

    def _start(self, request: Request) -> dict[str, object]:
        inits = [{name: x[0] if name == seeds.NAME else x for name, x in dict(own).items()} for own in request["inits"]]
        key, seed = uuid.uuid4().hex, seeds.seed_of(inits, int(request["seed"]))
        self._compile(key, request["definition"], seed)
        session = copy.copy(self._compiled[key])
        session.initialize(inits, seed)
        session.adapt(request["iterations"])
        computed = {relation.target.name for relation, _ in walk.relations(session.program.data)}
        made = {name: x for name, x in session.data.items() if name in computed}
        return {"value": {"key": key, "seed": float(seed), "made": made}, **_saved(session)}


def _saved(session: Session) -> dict[str, object]:
    return {"saved": session.save(), "iteration": float(session.iteration)}


def _run(session: Session, request: Request) -> list[Monitor]:
    """Sets the monitors and runs to the last iteration that they keep. As in rjags, a bad one is only a warning."""
    thin, refused = int(request["thin"]), []
    for name, kind in dict.fromkeys(zip(request["names"], request["types"], strict=True)):
        try:
            session.monitor(name, thin, kind, first=session.iteration + thin)
        except ModelError as fault:
            refused.append(fault)
    if refused and not session.monitors:
        raise refused[0]
    for own in refused:
        warn(str(own))
    session.update(int(request["iterations"]) // thin * thin)
    return list(session.monitors.values())


def _samplers(session: Session, request: Request) -> object:
    samplers = session.samplers
    return Object([strings(nodes) for _, nodes in samplers], {"names": strings([name for name, _ in samplers])})


_CALLS = {
    "adapt": lambda session, request: session.adapt(request["iterations"]),
    "update": lambda session, request: session.update(request["iterations"]),
    "arrays": lambda session, request: results.arrays(_run(session, request)),
    "coda": lambda session, request: results.mcmc_list(_run(session, request), session.chains, bool(request["na.rm"])),
    "dic": lambda session, request: results.dic(request["names"][1], *_run(session, request)),
    "state": lambda session, request: session.state(internal=True),
    "samplers": _samplers,
}


def _described(fault: ModelError) -> dict[str, object]:
    """The fields of R's condition."""
    fields = {"kind": _KINDS.get(type(fault), "model"), "message": str(fault), "remedy": fault.remedy}
    return fields | {"line": fault.span and fault.span.line, "node": _node(fault)}


def _node(fault: ModelError) -> str | None:
    """The variable that the faulty relation defines, with the subscripts that the message gives it."""
    if fault.span is None or isinstance(fault, ModelSyntaxError):
        return None
    program = parse(fault.span.source.text, None, "jags")
    for relation, _ in walk.relations(program.data + program.model):
        if relation.span.start <= fault.span.start < relation.span.stop:
            cell = re.search(rf"(?<![\w.]){re.escape(relation.target.name)}\[[\d,:]+\]", fault.problem)
            return cell[0] if cell else relation.target.name
    return None
