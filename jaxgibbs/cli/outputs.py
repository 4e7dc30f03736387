"""Refusing an output path before the work that would fill it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from jaxgibbs.errors import ModelError
from jaxgibbs.io.atomic import check_folder, check_writable

# Typing `--out data.csv` for `--data data.csv` must not cost the data.
_INPUT_SUFFIXES = (".bug", ".bugs", ".jags", ".csv", ".tsv", ".xlsx", ".xlsm", ".json", ".r", ".txt", ".npz", ".dat")


def check_outputs(files: Mapping[str, Path | None], inputs: Iterable[Path], coda: Path | None = None) -> None:
    """`files` are by their option. Each must be writable, and be neither an input nor another output."""
    taken = {path: "is an input" for path in inputs}
    if coda:
        check_folder(coda)
        for path in _real(coda).glob("CODA*.txt"):
            _check_free(path, "--coda", taken)
            check_writable(path)
        taken[coda] = "is the folder of --coda"
    for option, file in files.items():
        if file is None:
            continue
        _check_free(file, option, taken)
        if file.suffix.lower() in _INPUT_SUFFIXES:
            raise ModelError(f"{option} does not write {file.suffix} files", remedy=f"See --help for what {option} is.")
        check_writable(file)
        taken[file] = f"is the file of {option}"


def _check_free(path: Path, option: str, taken: Mapping[Path, str]) -> None:
    mine = _real(path)
    for other, why in taken.items():
        theirs = _real(other)
        if mine == theirs or (os.path.exists(mine) and os.path.exists(theirs) and mine.samefile(theirs)):
            raise ModelError(f"{option} would overwrite {path}, which {why}", remedy="Choose another name.")


def _real(path: Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
