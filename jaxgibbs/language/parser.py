"""BUGS text to a syntax tree, in the grammar of its dialect."""

from __future__ import annotations

import re
from typing import get_args

from jaxgibbs import limits
from jaxgibbs.errors import ModelError, ModelSyntaxError, Source
from jaxgibbs.language.nimble import NimbleParser, code_blocks
from jaxgibbs.language.statements import StatementParser
from jaxgibbs.language.syntax import NO_NAMES, Dialect, Program, UserNames
from jaxgibbs.language.winbugs import WinbugsParser

_FILE_NAME = re.compile(r"[^{}~<\n]{1,300}\.(bugs?|jags?|txt|model|r)", re.IGNORECASE)


def parse(text: str, name: str | None = None, dialect: Dialect | None = None, user: UserNames = NO_NAMES) -> Program:
    """The syntax tree of a model. `name` is what messages call the text, such as its file's name."""
    if not isinstance(text, str):
        raise ModelSyntaxError(
            f"a model is text, not {type(text).__name__}", remedy="To read a file, call Model.from_file(path)."
        )
    if dialect is not None and (not isinstance(dialect, str) or dialect not in get_args(Dialect)):
        known = " or ".join(f'"{known}"' for known in get_args(Dialect))
        raise ModelError(f"dialect cannot be {dialect!r}", remedy=f"Give {known}, or leave it out.")
    if len(text) > limits.MODEL_BYTES:
        raise ModelSyntaxError(
            f"{name or 'the model'} is longer than the limit of {limits.MODEL_BYTES // 2**20} MiB",
            remedy="Write repeated relations as loops, and move numbers into the data.",
        )
    if name is None and _FILE_NAME.fullmatch(text):
        raise ModelSyntaxError(f"'{text}' is a file's name, not a model", remedy="Call Model.from_file(path).")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    source = Source(text, name)
    if dialect == "nimble" or (dialect is None and code_blocks(text)):
        return NimbleParser(source, user).program()
    return (WinbugsParser(source, user) if dialect == "winbugs" else StatementParser(source, dialect, user)).program()
