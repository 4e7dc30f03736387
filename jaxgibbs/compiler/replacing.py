"""Keeps a user's function or distribution apart from a built-in of the same name.

The compiler and the analyses know many built-ins by name. So the user's `exp` goes by the name `your exp`, which no
model can spell, both in the library and in the syntax tree. Links, operators and the package's formulas keep `exp`.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxgibbs.compiler.arrays import ARRAY_FUNCTIONS
from jaxgibbs.compiler.relations import Library
from jaxgibbs.errors import ModelError, Source, Span
from jaxgibbs.language.syntax import Call, Deterministic, Program, Stochastic
from jaxgibbs.library.records import Distribution, Function
from jaxgibbs.library.registry import DISTRIBUTIONS, FUNCTIONS, derived_functions

_YOURS = "your "
_CALLED = re.compile(r"[\s(]*([A-Za-z][\w.]*)")
_BUILT_IN_FUNCTIONS = frozenset([*FUNCTIONS, *ARRAY_FUNCTIONS, "length", "dim"])
_BUILT_IN_DISTRIBUTIONS = frozenset([*DISTRIBUTIONS, "dsum"])


def _derived(law: Distribution, name: str) -> dict[str, Function]:
    return {own.name: own for own in derived_functions(dataclasses.replace(law, name=name, aliases=()))}


def extended_library(functions: Mapping[str, Function], distributions: Mapping[str, Distribution]) -> Library:
    """The built-in records, with the user's and the functions that go with the user's distributions."""
    laws: dict[str, Distribution] = {}
    added: dict[str, Function] = {}
    for name, law in distributions.items():
        replaces = name in _BUILT_IN_DISTRIBUTIONS
        laws[_YOURS * replaces + name] = dataclasses.replace(law, name=_YOURS * replaces + name, aliases=())
        # A new drobit must not take over probit, nor a new dlogwiener leave its density function to another.
        derived = _derived(law, name).items()
        added |= {own: f for own, f in derived if replaces or own == name or own not in _BUILT_IN_FUNCTIONS}
    added = {_YOURS * (name in _BUILT_IN_FUNCTIONS) + name: own for name, own in (added | dict(functions)).items()}
    # The algebra knows its own operations by name, and must not take a user's function for one.
    added = {name: dataclasses.replace(own, name=f"{name}()") for name, own in added.items()}
    return Library(FUNCTIONS | added, DISTRIBUTIONS | laws)


def with_replacements(program: Program, library: Library) -> Program:
    """The program, in which each call of a replaced built-in is a call of the user's record."""
    functions, laws = (
        {name.removeprefix(_YOURS) for name in names if name.startswith(_YOURS)}
        for names in (library.functions, library.distributions)
    )
    if not functions and not laws:
        return program
    orphans = {own: name for name in laws & DISTRIBUTIONS.keys() for own in _derived(DISTRIBUTIONS[name], name)}
    done: dict[int, Any] = {}

    def name_of(call: Call, is_law: bool) -> str:
        written = _CALLED.match(call.span.text)
        if not written or not call.name[0].isalpha():  # an operator, as `neg` is for a minus sign
            return call.name
        if written[1] != call.name:  # the parser has restated a built-in of some dialect in terms of others
            if written[1] in (laws if is_law else functions):
                problem = f"this dialect has its own reading of {written[1]} with these arguments"
                raise ModelError(problem, call.span, "Give yours another name.")
            return call.name
        if call.name in (laws if is_law else functions):
            return _YOURS + call.name
        if not is_law and call.name in orphans:
            problem = f"{call.name} belongs to the built-in {orphans[call.name]}, which you have replaced"
            raise ModelError(problem, call.span, f"Give your distribution a log_cdf, or pass {call.name} in functions.")
        return call.name

    def rewritten(node: Any, is_law: bool = False) -> Any:
        if type(node) is tuple:
            return tuple(map(rewritten, node))
        if isinstance(node, Span | Source) or not dataclasses.is_dataclass(type(node)):
            return node
        if isinstance(node, Deterministic) and node.link in functions:
            problem = f"your {node.link} cannot be a link, as its inverse is not known"
            raise ModelError(problem, node.span, "Apply the inverse on the right-hand side.")
        if id(node) not in done:
            law = node.distribution if isinstance(node, Stochastic) else None
            parts = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
            parts = {name: rewritten(part, part is law) for name, part in parts.items()}
            if isinstance(node, Call):
                parts["name"] = name_of(node, is_law)
            done[id(node)] = dataclasses.replace(node, **parts)
        return done[id(node)]

    return rewritten(program)
