"""BUGS and JAGS models, unchanged, compiled to JAX. Names are imported on first use, so that importing is instant."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from jaxgibbs.backend.importing import quick_imports
from jaxgibbs.errors import ConvergenceWarning, DataError, ModelError, ModelSyntaxError, ModelWarning, SamplingError

if TYPE_CHECKING:
    from jaxgibbs import closed_form, examples, plots
    from jaxgibbs.compiler.extensions import distribution, function
    from jaxgibbs.io.coda import write_coda
    from jaxgibbs.io.fits import load, save
    from jaxgibbs.library.records import Distribution, Function
    from jaxgibbs.model import Model
    from jaxgibbs.predict.comparison import compare
    from jaxgibbs.results.fit import failures
    from jaxgibbs.results.summary import summary

__version__ = "0.2.0"

_HOMES = {
    "Distribution": "library.records",
    "Function": "library.records",
    "Model": "model",
    "compare": "predict.comparison",
    "distribution": "compiler.extensions",
    "failures": "results.fit",
    "function": "compiler.extensions",
    "load": "io.fits",
    "save": "io.fits",
    "summary": "results.summary",
    "write_coda": "io.coda",
}
_MODULES = ("closed_form", "examples", "plots")

__all__ = [
    "ConvergenceWarning",
    "DataError",
    "Distribution",
    "Function",
    "Model",
    "ModelError",
    "ModelSyntaxError",
    "ModelWarning",
    "SamplingError",
    "closed_form",
    "compare",
    "distribution",
    "examples",
    "failures",
    "function",
    "load",
    "plots",
    "save",
    "summary",
    "write_coda",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES and name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with quick_imports():
        module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return __all__
