"""The example models that come with the package.

`models/<name>/model.bug` is the example `<name>`. Models that share data share a folder, where
`<folder>/<variant>.bug` is the example `<folder>_<variant>`. The data are the folder's `data.*` files.
A model that calls functions of its own has a script, `fit.py`, which lists them as `FUNCTIONS` and fits it.
"""

from __future__ import annotations

import filecmp
import os
import runpy
from pathlib import Path
from typing import TYPE_CHECKING

from jaxgibbs.backend.importing import quick_imports
from jaxgibbs.errors import ModelError, closest
from jaxgibbs.io.atomic import atomic, make_folder
from jaxgibbs.io.text import FilePath

if TYPE_CHECKING:
    from jaxgibbs.model import Model


def names() -> list[str]:
    """The names of all examples, in alphabetical order."""
    return sorted(_catalogue())


def files(name: str) -> tuple[Path, list[Path]]:
    """An example's model file and its data files."""
    catalogue = _catalogue()
    if not isinstance(name, str) or name not in catalogue:
        raise ModelError(f"there is no example {name!r}", remedy=_suggestion(str(name), sorted(catalogue)))
    model = catalogue[name]
    return model, sorted(model.parent.glob("data.*"))


def script(name: str) -> Path | None:
    """The script that defines an example's own functions and fits it, if it has any."""
    path = files(name)[0].with_name("fit.py")
    return path if path.is_file() else None


def describe(name: str) -> str:
    """One line on what an example is and where its data come from: the first comment of its model."""
    model, _ = files(name)
    return model.read_text(encoding="utf-8").partition("\n")[0].lstrip("#").strip()


def load(name: str) -> Model:
    """An example compiled with its data."""
    model, data = files(name)
    with quick_imports():
        from jaxgibbs.model import Model  # listing the examples must not wait for JAX

    own = script(name)
    return Model.from_file(model, data=[*data], functions=_functions(name, own) if own else None)


def _functions(name: str, path: Path) -> dict[str, object]:
    try:
        return runpy.run_path(str(path))["FUNCTIONS"]
    except ModuleNotFoundError as fault:
        raise ModelError(f"the example {name} needs {fault.name}", remedy='Run pip install "jaxgibbs[ode]".') from fault


def copy(name: str, folder: FilePath) -> tuple[list[Path], list[Path]]:
    """Write an example's model and data into a folder, and return their paths. `stacks` stands for all its models.

    Its script is written too. A file that is there already is left as it is, and nothing is written if it differs.
    """
    models = sorted(path for path in _catalogue().values() if path.parent.name == name) or [files(name)[0]]
    data = sorted(models[0].parent.glob("data.*"))
    target = make_folder(folder)
    sources = [*models, *data, *models[0].parent.glob("fit.py")]
    missing = [source for source in sources if not os.path.lexists(target / source.name)]
    for source in sources:
        there = target / source.name
        if source not in missing and not (there.is_file() and filecmp.cmp(source, there, shallow=False)):
            raise ModelError(f"{there} exists and differs from the example's", remedy="Name another folder.")
    for source in missing:
        with atomic(target / source.name) as temporary:
            temporary.write_bytes(source.read_bytes())
    return [target / path.name for path in models], [target / path.name for path in data]


def _catalogue() -> dict[str, Path]:
    package = Path(__file__).resolve().parent
    bundled = package / "bundled"  # in a wheel; a checkout keeps the models beside the package
    root = bundled if bundled.is_dir() else package.parent / "models"
    return {
        path.parent.name if path.stem == "model" else f"{path.parent.name}_{path.stem}": path
        for path in root.glob("*/*.bug")
    }


def _suggestion(name: str, known: list[str]) -> str:
    # Part of a name, such as "stacks" or "gamma", stands for every example that holds it.
    matches = [other for other in known if len(name) > 2 and name.lower() in other]
    if not matches and (guess := closest(name, known)):
        matches = [guess]
    if matches:
        return f"Did you mean {' or '.join(map(repr, matches))}?"
    return f"The examples are {', '.join(known)}."
