"""BUGS text to tokens, one at a time, so that the first fault in the text is the one reported."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from jaxgibbs.errors import ModelSyntaxError, Source, Span

_TOKEN = re.compile(
    r"""
    (?P<blank>[\s\ufeff\u200b\x1a]+ | \#[^\n]* | /\*.*?\*/)
  | (?P<name>[A-Za-z][A-Za-z0-9._]*)
  | (?P<number>(?:[0-9]+(?:\.[0-9]*)? | \.[0-9]+)(?:[eE][-+]?[0-9]+)?)(?P<suffix>[A-Za-z._][A-Za-z0-9._]*)?
  | (?P<symbol><- | <= | >= | == | != | && | \|\| | \*\* | %[*/_]?% | /(?![*/]) | [-+*^:<>=!~,;()\[\]{}])
  | (?P<stray>/[*/] | %[A-Za-z]{1,8}% | .)
    """,
    re.VERBOSE | re.DOTALL,
)

_NO_TEXT = "A model holds no text in quotes. Remove them; labels go in the data."
_NOT_UTF8 = "Save the file as plain text in UTF-8."
_REMEDIES = {
    "&": "Write && for 'and'.",
    "|": "Write || for 'or'.",
    "%": "The operators are %*% (matrix product), %% (remainder) and %/% (whole division).",
    "//": "Comments start with #; whole division is %/%.",
    "$": "Give each variable of a list or a data frame its own name in the data.",
    "?": "Write ifelse(condition, a, b).",
    ".": "A name starts with a letter.",
    "_": "A name starts with a letter.",
    "\x00": _NOT_UTF8,
    "\ufffd": _NOT_UTF8,
    **dict.fromkeys("\"'`\u2018\u2019\u201c\u201d", _NO_TEXT),
}
# What word processors and PDF files put in place of the keyboard's characters.
_LOOKALIKES = {
    **dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\u2014", "-"),
    **dict.fromkeys("\u223c\u02dc\uff5e", "~"),
    **dict.fromkeys("\u00d7\u2217\u00b7", "*"),
    "\u2190": "<-",
    "\u2264": "<=",
    "\u2265": ">=",
    "\u2260": "!=",
    "\u02c6": "^",
    "\u00b2": "^2",
}


class Token(NamedTuple):
    """`kind` is "name", "number", "end", or the symbol itself."""

    kind: str
    text: str
    start: int
    stop: int


def tokens(source: Source, start: int = 0, is_r: bool = False) -> Iterator[Token]:
    """The tokens of a text from `start`, then "end" for ever. R also has `&`, `|` and whole numbers such as `2L`."""
    stop = start
    for match in _TOKEN.finditer(source.text, start):
        kind, text = match.lastgroup or "", match.group()
        if kind == "blank":
            continue
        start, stop = match.span()
        if is_r and text in ("&", "|"):
            kind, text = "symbol", 2 * text
        if is_r and match["suffix"] == "L":
            kind, text = "number", match["number"]
        if kind == "stray":
            raise _stray(Span(source, start, stop))
        if kind == "suffix":
            raise _bad_number(match["number"], match["suffix"], Span(source, start, stop))
        yield Token(text if kind == "symbol" else kind, text, start, stop)
    while True:
        yield Token("end", "", stop, stop)


def _stray(span: Span) -> ModelSyntaxError:
    text = span.text
    if text == "/*":
        return ModelSyntaxError("this comment is never closed", span, "End it with */.")
    if text.isascii() and text.isprintable():
        remedy = _REMEDIES.get(text) or _REMEDIES.get(text[0], "Remove it, or put it in a comment after #.")
        return ModelSyntaxError(f"unexpected '{text}'", span, remedy)
    if text in _LOOKALIKES:
        remedy = f"Type {_LOOKALIKES[text]} in its place; text pasted from a document often has such characters."
    else:
        remedy = _REMEDIES.get(text, "Outside comments, a model has only the letters A to Z, digits and operators.")
    described = f"U+{ord(text):04X} {unicodedata.name(text, '').lower()}".strip()
    shown = f"'{text}' " if text.isprintable() else ""
    return ModelSyntaxError(f"unexpected character {shown}({described})", span, remedy)


def _bad_number(number: str, suffix: str, span: Span) -> ModelSyntaxError:
    if suffix == "L":
        remedy = f"Write {number}: whole numbers need no L."
    else:
        remedy = "Numbers look like 2, 0.5 or 1.0E-3. A name starts with a letter, and a product needs its *."
    return ModelSyntaxError(f"'{span.text[:40]}' is not a number", span, remedy)
