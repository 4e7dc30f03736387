"""Keeps a user's function or distribution apart from a built-in of the same name.

The compiler and the analyses know many built-ins by name. So the user's `exp` goes by the name `your exp`, which no
model can spell, both in the library and in the syntax tree. Links, operators and the package's formulas keep `exp`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from jaxgibbs.compiler.arrays import ARRAY_FUNCTIONS
from jaxgibbs.compiler.relations import Library
from jaxgibbs.language.syntax import YOURS, UserNames
from jaxgibbs.library.records import Distribution, Function
from jaxgibbs.library.registry import DISTRIBUTIONS, FUNCTIONS, derived_functions

_BUILT_IN_FUNCTIONS = frozenset([*FUNCTIONS, *ARRAY_FUNCTIONS, "length", "dim"])
_BUILT_IN_DISTRIBUTIONS = frozenset([*DISTRIBUTIONS, "dsum"])


def _derived(law: Distribution, name: str) -> dict[str, Function]:
    functions = derived_functions(dataclasses.replace(law, name=name, aliases=()))
    return {spelling: own for own in functions for spelling in (own.name, *own.aliases)}


def extended_library(functions: Mapping[str, Function], distributions: Mapping[str, Distribution]) -> Library:
    """The built-in records, with the user's and the functions that go with the user's distributions."""
    laws: dict[str, Distribution] = {}
    added: dict[str, Function] = {}
    for name, law in distributions.items():
        replaces = name in _BUILT_IN_DISTRIBUTIONS
        laws[YOURS * replaces + name] = dataclasses.replace(law, name=YOURS * replaces + name, aliases=())
        # A new drobit must not take over probit, nor a new dlogwiener leave its density function to another.
        derived = _derived(law, name).items()
        added |= {own: f for own, f in derived if replaces or own == name or own not in _BUILT_IN_FUNCTIONS}
    added = {YOURS * (name in _BUILT_IN_FUNCTIONS) + name: own for name, own in (added | dict(functions)).items()}
    # The algebra knows its own operations by name, and must not take a user's function for one.
    added = {name: dataclasses.replace(own, name=f"{name}()") for name, own in added.items()}
    return Library(FUNCTIONS | added, DISTRIBUTIONS | laws)


def user_names(library: Library) -> UserNames:
    """What the parser must know of the user's records."""
    functions, laws = (
        {name.removeprefix(YOURS): name for name in all_names if name not in built_in}
        for all_names, built_in in ((library.functions, FUNCTIONS), (library.distributions, DISTRIBUTIONS))
    )
    derived = {own: name for name in laws.keys() & DISTRIBUTIONS.keys() for own in _derived(DISTRIBUTIONS[name], name)}
    return UserNames(functions, laws, {own: name for own, name in derived.items() if own not in functions})
