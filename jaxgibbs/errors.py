"""The exceptions and warnings that users see, and the source positions that they quote."""

from __future__ import annotations

import difflib
import inspect
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field

_QUOTED = 100  # characters of a long line that a message shows


@dataclass(frozen=True)
class Source:
    """A text and the name by which messages call it."""

    text: str = field(repr=False)
    name: str | None = None


@dataclass(frozen=True)
class Span:
    """The characters `start:stop` of a source."""

    source: Source = field(repr=False, compare=False)
    start: int
    stop: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.stop]

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def place(self) -> str:
        return f"{self.source.name}, line {self.line}" if self.source.name else f"line {self.line}"

    def quote(self) -> str:
        """The span's first line with carets under it."""
        text = self.source.text
        first = max(text.rfind("\n", 0, self.start) + 1, self.start - _QUOTED // 2)
        shown = text[first : first + _QUOTED].split("\n")[0].rstrip()
        shown = "".join(c if c.isprintable() else " " for c in shown)
        column = self.start - first
        width = max(1, min(self.stop - self.start, len(shown) - column))
        return f"    {shown}\n    {' ' * column}{'^' * width}"


class ModelError(Exception):
    """A fault in a model, its data, its initial values or the settings of a run."""

    def __init__(self, problem: str, span: Span | None = None, remedy: str | None = None) -> None:
        self.problem, self.span, self.remedy = problem, span, remedy
        lines = [f"{span.place}: {problem}", span.quote()] if span else [problem]
        super().__init__("\n".join([*lines, remedy] if remedy else lines))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.problem, self.span, self.remedy)


class ModelSyntaxError(ModelError):
    """The model text is not in the BUGS language."""


class DataError(ModelError):
    """Data or initial values cannot be read, or do not fit the model."""


class SamplingError(ModelError):
    """No valid start exists, or a value turned invalid during a run."""


class ForkError(ModelError):
    """JAX cannot run in this process, because it was forked."""


class ModelWarning(UserWarning):
    """Something in the input was ignored or left out."""


class ConvergenceWarning(UserWarning):
    """The draws may not represent the posterior."""


def closest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` most likely misspells."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.7)
    return by_lower[matches[0]] if matches else None


def warn(text: str, category: type[Warning] = ModelWarning) -> None:
    """A warning that points at the user's call, however deep in the package it arises."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("jaxgibbs.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, category, stacklevel=level)
