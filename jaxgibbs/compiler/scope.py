"""The rows of a statement's loops, and how faults in them are reported."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from jaxgibbs.errors import DataError, ModelError


@dataclass(frozen=True)
class Scope:
    """One column of counter values for each enclosing loop, and one row for each instance of the statement."""

    counters: Mapping[str, np.ndarray] = field(default_factory=dict)
    count: int = 1

    def subset(self, rows: np.ndarray) -> Scope:
        return Scope({name: column[rows] for name, column in self.counters.items()}, rows.size)

    def when(self, row: int) -> str:
        values = ", ".join(f"{name} = {column[row]}" for name, column in self.counters.items())
        return f" when {values}" if values else ""


class BadDatasets(DataError):
    """Some data sets of a batch are invalid, each for its own reason."""

    def __init__(self, errors: dict[int, ModelError]) -> None:
        self.errors = errors
        first = min(errors)
        super().__init__(f"data set {first + 1}: {errors[first]}")


class UnlikeDatasets(DataError):
    """The data sets of a batch cannot share a graph. Those with the same label may."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels
        super().__init__("the data sets differ in structure")


def require_alike(*patterns: np.ndarray) -> None:
    """Divides the batch unless its data sets agree in some arrays, whose first axis is theirs or has length 1."""
    if varying := [x for x in patterns if (x != x[0]).any()]:
        kinds: dict[bytes, int] = {}
        keys = (b"".join(x.tobytes() for x in own) for own in zip(*varying, strict=True))
        labels = np.array([kinds.setdefault(key, len(kinds)) for key in keys])
        if len(kinds) > 1:
            raise UnlikeDatasets(labels)


def refuse(bad: np.ndarray, explain: Callable[[tuple[int, ...]], ModelError]) -> None:
    """Raises the error for the first bad element, or for the first of each data set if there is a leading axis."""
    if bad.ndim == 1 and bad.any():
        raise explain((int(bad.argmax()),))
    if bad.any():
        raise BadDatasets({int(b): explain((int(b), int(bad[b].argmax()))) for b in np.flatnonzero(bad.any(axis=1))})


def cell_name(name: str, shape: tuple[int, ...], cell: int) -> str:
    return f"{name}[{','.join(str(i + 1) for i in np.unravel_index(cell, shape))}]" if shape else name


def number(value: float) -> str:
    return "NaN" if np.isnan(value) else f"{value:.10g}"


def numbers(values: np.ndarray) -> str:
    shown = ", ".join(map(number, values.ravel()[:9]))
    return shown if values.size == 1 else f"({shown}{', ...' if values.size > 9 else ''})"
