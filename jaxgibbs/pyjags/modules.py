"""JAGS's modules. jaxgibbs has everything built in, so these calls only keep the list that scripts print."""

from __future__ import annotations

import importlib.metadata
import platform

from jaxgibbs import __version__
from jaxgibbs.clients.modules import JAGS_VERSION, LOADED_AT_START, STANDARD
from jaxgibbs.errors import warn

_loaded = dict.fromkeys(LOADED_AT_START)
_folder: str | None = None


def version() -> tuple[int, ...]:
    """The version of JAGS whose behaviour is followed."""
    return JAGS_VERSION


def version_info() -> dict[str, str]:
    ours = {"pyjags": f"jaxgibbs {__version__}", "jags": ".".join(map(str, JAGS_VERSION))}
    others = {name: importlib.metadata.version(name) for name in ("numpy", "arviz", "h5py", "jax")}
    return ours | others | {"python": platform.python_version()}


def list_modules() -> list[str]:
    return list(_loaded)


def load_module(name: str, modules_dir: str | None = None) -> None:
    if name in STANDARD:
        _loaded[name] = None
    else:
        warn(f"jaxgibbs has no module {name}. A model that needs it will be refused.")


def unload_module(name: str) -> None:
    _loaded.pop(name, None)


def get_modules_dir() -> str | None:
    return _folder


def set_modules_dir(directory: str) -> None:
    global _folder
    _folder = directory
