"""The options that several commands share, and what their text means."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast, get_args

import typer

from jaxgibbs import limits
from jaxgibbs.backend.importing import quick_imports
from jaxgibbs.errors import DataError
from jaxgibbs.io.text import read_text
from jaxgibbs.language import syntax, walk
from jaxgibbs.language.parser import parse

if TYPE_CHECKING:
    from jaxgibbs.model import Model

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9._]*")

DialectName = enum.StrEnum("DialectName", get_args(syntax.Dialect))  # type: ignore[misc]


def file_option(name: str, text: str, metavar: str = "FILE") -> Any:
    return typer.Option(name, help=text, metavar=metavar, show_default=False, readable=False)


ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A model in the BUGS language.", readable=False)]
DataFiles = Annotated[
    list[Path] | None, file_option("--data", "CSV, TSV, xlsx, JSON, R dump, WinBUGS or npz. May be repeated.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="More data, such as N=21 or 'w=c(1,2)'. May be repeated."),
]
Monitor = Annotated[
    list[str] | None,
    typer.Option(metavar="NAMES", help="Variables, such as beta,sigma. By default unknowns and derived quantities."),
]
By = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="A column of --data that names data sets, each with its own fit.")
]
Draws = Annotated[int, typer.Option(help="Draws kept per chain.")]
Warmup = Annotated[int, typer.Option(help="Sweeps before the first draw: adaptation and burn-in.")]
Chains = Annotated[int, typer.Option(help="Chains, each from a start of its own.")]
Progress = Annotated[bool, typer.Option(help="Show a progress bar on a terminal.")]
Plain = Annotated[bool, typer.Option("--plain", help="Use only scalar updates, to compare with the fast ones.")]
Dialect = Annotated[
    DialectName | None, typer.Option(help="Whose model it is. By default JAGS's, or WinBUGS's where only that suits.")
]
DataSeed = Annotated[int | None, typer.Option(help="For ~ in the data block. By default, the same data in every run.")]
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="cpu, gpu, tpu, or one such as gpu:1. By default, as suits the work.")
]
Latent = Annotated[list[str] | None, typer.Option(metavar="NAMES", help="Integrate these out too.")]
Estimated = Annotated[list[str] | None, typer.Option(metavar="NAMES", help="Do not integrate these out.")]
Quadrature = Annotated[int | None, typer.Option(help="Its points; 1 is Laplace. By default, enough.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print the table as CSV, with every digit.")]
Coda = Annotated[Path | None, file_option("--coda", "Write CODA files for R into this folder.", "DIR")]


def dialect_of(option: Dialect) -> syntax.Dialect | None:
    return cast(syntax.Dialect, option.value) if option else None


def load_model(
    path: Path,
    data: Iterable[Path] | None,
    given: Iterable[str] | None,
    dialect: Dialect,
    plain: bool = False,
    seed: int | None = None,
    *,
    by: str | None = None,
    defaults: Callable[[syntax.Program], Mapping[str, Any]] | None = None,
) -> Model:
    """With `by`, it is the model of one data set. `defaults` gives values for the data that the options do not."""
    sources: list[Any] = sources_of(data, given)
    with quick_imports():
        from jaxgibbs.io.data import merge, read_parts
        from jaxgibbs.io.datasets import first_dataset
        from jaxgibbs.model import Model

    if by is not None or defaults:
        program = parse(read_text(path, limits.MODEL_BYTES), path.name, dialect_of(dialect))
        sources = list(read_parts(sources, walk.names(program))) if by is None else first_dataset(program, sources, by)
        known = {name for part in sources for name in merge([part])} if defaults else set()
        sources.append({name: x for name, x in defaults(program).items() if name not in known} if defaults else {})
    return Model.from_file(path, sources, dialect=dialect_of(dialect), plain=plain, seed=seed)


def sources_of(files: Iterable[Path] | None, given: Iterable[str] | None, option: str = "--set") -> list[Any]:
    return [*(files or ()), assignments(given, option)]


def names(lists: Iterable[str] | None) -> list[str] | None:
    """From repeated options that each may hold several."""
    return [name for text in lists or () for name in re.findall(r"(?:[^,\s\[]|\[[^\]]*\]?)+", text)] or None


def assignments(texts: Iterable[str] | None, option: str) -> dict[str, Any]:
    """The values are read as JSON or as R data is read: parsed, never evaluated."""
    values: dict[str, Any] = {}
    for text in texts or ():
        name, _, value = (part.strip() for part in text.partition("="))
        if not _NAME.fullmatch(name) or not value:
            raise DataError(f"{option} {text}: expected a name, = and a value", remedy=f"Write {option} N=21.")
        if name in values:
            raise DataError(f"{option} gives {name} twice", remedy="Remove one of them.")
        values[name] = _value(name, value, option)
    return values


def _value(name: str, text: str, option: str) -> Any:
    from jaxgibbs.io.files import read_json
    from jaxgibbs.io.rtext import read_r_text

    try:
        blocks = read_json(f'{{"x": {text}}}', option) if text[0] == "[" else read_r_text(f"x <- {text}", option)
    except DataError:
        blocks = []
    if [list(block) for block in blocks] != [["x"]]:
        remedy = "Write a number such as 2.5, NA, a range 1:3, a vector c(1,2) or a matrix [[1,2],[3,4]]."
        raise DataError(f"{option} {name}: cannot read the value {text[:60]}", remedy=remedy)
    return blocks[0]["x"]
