"""Installs the R package, with a record of the Python that it is to start."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from jaxgibbs.errors import ModelError

SOURCE = Path(__file__).parent / "package"

# Where install.packages would put it: the first library if that is writable, and else the user's own.
_LIBRARY = """
own <- path.expand(strsplit(Sys.getenv('R_LIBS_USER'), .Platform$path.sep, fixed = TRUE)[[1]][1]);
cat('', if (file.access(.libPaths()[1], 2) == 0) .libPaths()[1] else own, sep = intToUtf8(10))
""".replace("\n", " ").strip()


def install(library: Path | None = None) -> Path:
    """Gives the library, which is created if it is missing."""
    program = shutil.which("R")
    if program is None:
        raise ModelError("R is not on the PATH", None, "Install R, or add the folder of its programs to the PATH.")
    if library is None:
        library = Path(_output(program, "--no-echo", "--no-restore", "-e", _LIBRARY).splitlines()[-1])
    library = library.expanduser().absolute()
    library.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        package = shutil.copytree(SOURCE, Path(folder) / "jaxgibbs")
        (package / "inst" / "python").write_text(f"{sys.executable}\n", encoding="utf-8")
        _output(program, "CMD", "INSTALL", "--no-byte-compile", f"--library={library}", str(package))
    return library


def _output(*command: str) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        remedy = "With --library, name a folder that you can write to."
        raise ModelError(f"R could not install the package:\n{done.stderr.strip()}", None, remedy)
    return done.stdout
