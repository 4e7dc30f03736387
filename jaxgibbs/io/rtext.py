"""R's dump() and dput() text, and WinBUGS lists and tables. The text is parsed, never evaluated."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgibbs import limits
from jaxgibbs.errors import DataError, Source, Span
from jaxgibbs.io.arrays import MAX_AXES, reshape
from jaxgibbs.io.cells import NUMBER, Coded, interpret
from jaxgibbs.io.labelled import Labelled, bare, with_names, with_row_names

_BLANK = re.compile(r"[\s\x1a]*(?:#[^\n]*)?")
# R writes doubles exactly in base 16, as in 0x1.8p+1, under control = "exact" or "hexNumeric".
_HEX = r"0[xX][0-9a-fA-F]+(?:\.[0-9a-fA-F]*)?(?:[pP][-+]?[0-9]+)?"
_TOKEN = re.compile(
    rf"""(?P<number>(?:{_HEX}|{NUMBER.removeprefix("[-+]?")})L?)(?![\w.])
       | (?P<name>[\w.]+)
       | (?P<text>"[^"\\]*(?:\\.[^"\\]*)*" | '[^'\\]*(?:\\.[^'\\]*)*' | `[^`]*`)
       | (?P<symbol><- | .)
       | (?P<end>\Z)""",
    re.VERBOSE | re.DOTALL,
)
# Long vectors are read some thousands of numbers at a time, not token by token.
_RUN = re.compile(rf"(?:\s*(?:{NUMBER}L?|-?{_HEX}L?|NA)\s*,){{2,4096}}")
_ESCAPE = re.compile(r"\\(?:u\{?([0-9a-fA-F]{4})\}?|(.))", re.DOTALL)
_HEADING = re.compile(r"\s*([A-Za-z][\w.]*) *\[ *((?:, *[0-9]{1,9} *)*)\]")
_END = re.compile(r"\bEND\b")
_CONSTANTS = {
    **dict.fromkeys(("NA", "NA_real_", "NA_integer_", "NA_character_", "NaN"), math.nan),
    **{"Inf": math.inf, "TRUE": 1.0, "T": 1.0, "FALSE": 0.0, "F": 0.0},
}
_CASTS = ("as.integer", "as.numeric", "as.double")
_EMPTY = ("numeric", "integer", "double", "logical", "character")
_FORMS = "A file holds name <- value statements, list(name = value, ...), or a WinBUGS table."


@dataclass
class _List:
    items: list[tuple[str | None, Any]]


def read_r_text(text: str, name: str) -> list[dict[str, Any]]:
    """The blocks of a file: each list, each table, and all assignments together."""
    return _Reader(Source(text, name)).blocks()


def _number(word: str) -> float:
    try:
        return float.fromhex(word) if "x" in word.lower() else float(word)
    except OverflowError:  # as R reads it, and as `float` reads 1e999
        return -math.inf if word.startswith("-") else math.inf


class _Reader:
    """Values are float arrays, object arrays (text), Coded (factors), Labelled, _List, or None (NULL)."""

    def __init__(self, source: Source) -> None:
        self.source, self.text = source, source.text
        self.kind = self.word = ""
        self.start = self.stop = self.depth = 0
        self.generated = 0  # cells that ranges have made: a few bytes can ask for any number
        self.layout = "dump"  # or "list" within a bare list(...), or "assigned list"
        self.seek(0)

    def seek(self, position: int) -> None:
        while (blank := _BLANK.match(self.text, position)) and blank.end() > position:
            position = blank.end()
        match = _TOKEN.match(self.text, position)
        assert match is not None and match.lastgroup is not None  # any character is a symbol
        self.word, (self.start, self.stop) = match.group(), match.span()
        self.kind = self.word if match.lastgroup == "symbol" else match.lastgroup

    def accept(self, kind: str) -> bool:
        if self.kind != kind:
            return False
        self.seek(self.stop)
        return True

    def following(self) -> str:
        here = self.start
        self.seek(self.stop)
        kind = self.kind
        self.seek(here)
        return kind

    def error(self, problem: str, remedy: str | None = None, at: int | None = None) -> DataError:
        start, stop = (self.start, self.stop) if at is None else (at, at + 1)
        return DataError(problem, Span(self.source, start, stop), remedy)

    def unexpected(self, wanted: str, remedy: str) -> DataError:
        found = "the end of the file" if self.kind == "end" else f"'{self.word[:40]}'"
        if not self.word.isascii():
            remedy = "Save the file as UTF-8, with the keyboard's plain quotes and minus signs."
        return self.error(f"expected {wanted} but found {found}", remedy)

    def blocks(self) -> list[dict[str, Any]]:
        assigned: dict[str, Any] = {}
        blocks = []
        while self.kind != "end":
            if self.accept(";"):
                continue
            if self.kind not in ("name", "text"):
                raise self.unexpected("a name", _FORMS)
            start, following = self.start, self.following()
            if following == "[":
                blocks.append(self.table())
            elif following == "(":
                self.layout = "list"
                blocks += self.unpack(self.value(), start)
            else:
                name = self.name()
                if not (self.accept("<-") or self.accept("=")):
                    raise self.unexpected(f"'<-' after {name[:40]}", _FORMS)
                self.layout = "assigned list" if self.word == "list" else "dump"
                value = self.value()
                if isinstance(value, _List):
                    blocks += self.unpack(value, start)
                elif value is not None:
                    assigned[name] = value  # as in R and JAGS, the last assignment counts
        return [assigned, *blocks] if assigned else blocks

    def unpack(self, value: Any, at: int) -> list[dict[str, Any]]:
        if not isinstance(value, _List):
            raise self.error("this value has no name", _FORMS, at)
        block: dict[str, Any] = {}
        inner = []
        for name, item in value.items:
            if isinstance(item, _List):
                inner += self.unpack(item, at)
            elif not name:
                raise self.error("an item of this list has no name", "Write list(name = value, ...).", at)
            elif name in block:
                raise self.error(f"this list gives {name} twice", "Remove one of them.", at)
            elif item is not None:
                block[name] = item
        return [block, *inner] if block or not inner else inner

    def name(self) -> str:
        word = self.word
        if self.kind == "text":
            word = _ESCAPE.sub(lambda m: chr(int(m[1], 16)) if m[1] else " " if m[2] in "nt" else m[2], word[1:-1])
        self.seek(self.stop)
        return word

    def value(self) -> Any:
        start = self.start
        if self.kind == "text":
            return np.array(self.name(), dtype=object)
        if self.kind == "name" and self.word not in _CONSTANTS:
            if self.following() == "(":
                return self.call()
            if self.word == "NULL":
                self.accept("name")
                return None
        first = self.number()
        if not self.accept(":"):
            return np.array(first)
        last = self.number()
        if not math.isfinite(last - first):
            raise self.error("a range needs finite ends", at=start)
        count = math.floor(abs(last - first) + 1e-10) + 1
        self.generated += count
        if self.generated > limits.CELLS:
            raise self.error(f"ranges make more cells than the limit of {limits.CELLS:,}", at=start)
        return np.arange(count, dtype=np.float64) * (1 if last >= first else -1) + first

    def number(self) -> float:
        sign = -1.0 if self.accept("-") else 1.0
        self.accept("+")
        if self.kind != "number" and self.word not in _CONSTANTS:
            raise self.unexpected("a number", "Write NA for a missing value. The file is not run, so it holds no code.")
        value = _number(self.word.removesuffix("L")) if self.kind == "number" else _CONSTANTS[self.word]
        self.seek(self.stop)
        return sign * value

    def call(self) -> Any:
        start, function = self.start, self.word
        if function not in ("c", "list", "structure", *_CASTS, *_EMPTY):
            remedy = "The file is parsed, never run. Compute the values in R, and write them with dump()."
            raise self.error(f"{function[:40]}() cannot be used in a data file", remedy)
        self.depth += 1
        if self.depth > limits.NESTING:
            raise self.error(f"values are nested beyond the limit of {limits.NESTING} levels")
        self.accept("name")
        arguments = self.arguments(function)
        self.depth -= 1
        if function == "list":
            return _List(arguments)
        if function == "structure":
            return self.structure(arguments, start)
        parts = [bare(part) for _, part in arguments if part is not None]
        if not all(isinstance(part, np.ndarray) for part in parts):
            raise self.error(f"{function}() must hold plain values, not lists or factors", at=start)
        if sum(part.size for part in parts) > limits.CELLS:
            raise self.error(f"this vector has more cells than the limit of {limits.CELLS:,}", at=start)
        vector = np.concatenate([part.ravel(order="F") for part in parts]) if parts else np.empty(0)
        if function == "c":
            return with_names(vector, [[name for name, _ in arguments]])
        if vector.dtype == object or (function in _EMPTY and vector.tolist() not in ([], [0])):
            raise self.error(f"this use of {function}() is not data", "Write the values out with c(...).", start)
        if function in _EMPTY:
            return np.empty(0)
        vector = np.trunc(vector) if function == "as.integer" else vector
        return vector.reshape(()) if vector.size == 1 else vector

    def arguments(self, function: str) -> list[tuple[str | None, Any]]:
        opening = self.start
        self.accept("(")
        arguments: list[tuple[str | None, Any]] = []
        while not self.accept(")"):
            if function == "c" and (run := _RUN.match(self.text, self.start)):
                words = run.group().replace("NA", "nan").replace("L", "").replace(",", " ").split()
                read = _number if "x" in run.group().lower() else float
                arguments.append((None, np.fromiter(map(read, words), np.float64, len(words))))
                self.seek(run.end())
                continue
            name = None
            if function == "structure" and self.word == "." and self.following() == "name":
                self.accept("name")  # a line break has parted `.Dim`, which WinBUGS allows
                name = "." + self.name()
                self.accept("=")
            elif self.kind in ("name", "text") and self.following() == "=":
                name = self.name()
                self.accept("=")
            arguments.append((name, self.value()))
            if self.kind == "end":
                raise self.error("this '(' is never closed", "Is the file cut short?", opening)
            if self.kind != ")" and not self.accept(","):
                raise self.unexpected("',' or ')'", "Values are plain numbers with commas between them.")
        return arguments

    def structure(self, arguments: list[tuple[str | None, Any]], at: int) -> Any:
        given = {name: bare(item) for name, item in arguments}
        names = given.get("names", given.get(".Names"))
        value = given.get(".Data", given.get(None))
        if isinstance(value, _List):
            if isinstance(names, np.ndarray) and names.size == len(value.items):
                value = _List([(str(name), item) for name, (_, item) in zip(names.flat, value.items, strict=True)])
            return _List([(name, with_row_names(item, given.get("row.names"))) for name, item in value.items])
        if not isinstance(value, np.ndarray):
            raise self.error("structure() has no values", "Write structure(c(...), .Dim = c(rows, columns)).", at)
        labels = given.get("levels", given.get(".Label"))
        size = value.size
        if isinstance(labels, np.ndarray):
            if value.dtype == object or not (np.isin(value, np.arange(labels.size) + 1) | np.isnan(value)).all():
                raise self.error(f"the codes of this factor are not all in 1:{labels.size}", at=at)
            value = Coded(value, tuple(str(label) for label in labels.flat))
        extents = given.get("dim", given.get(".Dim"))
        if extents is None:
            if any((name or "").lower().strip(".") == "dim" for name in given) or len(given) < len(arguments):
                raise self.error("the dimensions of this structure() are not named", "Write .Dim = c(...).", at)
            return with_names(Labelled(value, getattr(arguments[0][1], "indexes", {})), [names])
        shape = self.shape(extents, size, at)
        # WinBUGS fills by row and R by column; only WinBUGS spells `.Data =` in a list.
        by_row = ".Data" in given and self.layout != "dump" and sum(n > 1 for n in shape) > 1
        if by_row and self.layout == "assigned list":
            remedy = "For WinBUGS's order (by row), remove the 'name <-' before list. For R's, remove '.Data ='."
            raise self.error("this array could be filled by row or by column", remedy, at)
        dimnames = getattr(given.get("dimnames", given.get(".Dimnames")), "items", ())
        return with_names(reshape(value, shape, "C" if by_row else "F"), [item for _, item in dimnames])

    def shape(self, extents: Any, size: int, at: int) -> tuple[int, ...]:
        numeric = isinstance(extents, np.ndarray) and extents.dtype != object and 0 < extents.size <= MAX_AXES
        if not numeric or not all(0 <= n <= limits.CELLS and n == int(n) for n in extents.flat):
            raise self.error("the dimensions must be whole numbers", "Write .Dim = c(rows, columns).", at)
        shape = tuple(int(n) for n in extents.flat)
        if math.prod(shape) != size or math.prod(n or 1 for n in shape) > limits.CELLS:
            problem = f"dimensions {' x '.join(map(str, shape))} do not fit the {size} values given"
            raise self.error(problem, "Write NA for each missing value.", at)
        return shape

    def table(self) -> dict[str, Any]:
        """A WinBUGS table. Its columns keep their headings, such as `x[,2]`, until all sources are merged."""
        start = position = self.start
        headings: list[str] = []
        while heading := _HEADING.match(self.text, position):
            headings.append(f"{heading[1]}[{heading[2].replace(' ', '')}]")
            position = heading.end()
        if not headings or len(set(headings)) < len(headings):
            raise self.error("this is not the heading of a table", "Headings read x[] Y[,1] Y[,2], each once.", start)
        line = self.text.rfind("\n", 0, position) + 1
        cells: list[str] = []
        starts: list[int] = []  # where the line of each row starts
        uneven = None
        ended = False
        while position < len(self.text) and not ended:
            stop = self.text.find("\n", position) + 1 or len(self.text)
            content = self.text[position:stop].partition("#")[0]
            if end := _END.search(content):
                content, stop, ended = content[: end.start()], position + end.end(), True
            cells += content.split()
            starts += [line] * (-(-len(cells) // len(headings)) - len(starts))
            # A wide row may run over several lines, but the next row then starts on a new one.
            if len(cells) % len(headings) and uneven is None:
                uneven = line
            if 0 < len(cells) % len(headings) < len(content.split()):
                break
            position = line = stop
        if len(cells) % len(headings):
            raise self.error(f"this row does not have {len(headings)} values", "Write NA for a missing value.", uneven)
        self.seek(position)

        def column(index: int) -> Any:
            def place(row: int) -> str:
                return f"{Span(self.source, starts[row], starts[row]).place}: {headings[index]}"

            return interpret(cells[index :: len(headings)], place)

        return {heading: column(index) for index, heading in enumerate(headings)}
