"""From a compiled model and the user's settings to a fit."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

import jaxgibbs
from jaxgibbs.compiled import Compiled
from jaxgibbs.compiler.build import deep_recursion
from jaxgibbs.engine.run import Settings, run
from jaxgibbs.io.data import read_inits
from jaxgibbs.program import outputs
from jaxgibbs.program.inits import given_values
from jaxgibbs.results.fit import Fit, make_fit


def monitored_names(compiled: Compiled, monitor: str | Iterable[str] | None, draws: int = 1) -> list[str]:
    if monitor is None:
        return outputs.within_budget(compiled.joint, outputs.default_names(compiled.joint), draws)
    return list(dict.fromkeys([monitor] if isinstance(monitor, str) else map(str, monitor)))


def _import_results() -> None:
    importlib.import_module("xarray")


def sample(compiled: Compiled, settings: Settings, monitor: str | Iterable[str] | None, inits: Any) -> Fit:
    joint, names = compiled.joint, monitored_names(compiled, monitor, settings.draws * settings.chains)
    with deep_recursion():
        sweep = compiled.sweep(outputs.posterior(joint, names))
    sweep.inits = [given_values(joint, own) for own in read_inits(inits, settings.chains)]
    result = run(sweep, settings, while_compiling=_import_results)
    arrays = {name: x[:, :, 0] for name, x in result.arrays.items()}
    if "sample_stats/diverging" in arrays:
        arrays["sample_stats/diverging"] = arrays["sample_stats/diverging"] != 0
    attrs = {
        "model": compiled.program.source.text,
        "seed": settings.seed,
        "warmup": settings.warmup,
        "thin": settings.thin,
        "inference_library": "jaxgibbs",
        "inference_library_version": jaxgibbs.__version__,
        "jax_version": jax.__version__,
        "numpy_version": np.__version__,
    }
    return make_fit(arrays, attrs)
