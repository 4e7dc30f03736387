"""Every distribution and function by name, aliases included."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from jaxgibbs.library import (
    car,
    compositions,
    continuous,
    discrete,
    functions,
    indicators,
    kriging,
    lifetimes,
    mixtures,
    multistate,
    multivariate,
    positive,
    variances,
    wiener,
)
from jaxgibbs.library.derived import derived_functions
from jaxgibbs.library.operators import OPERATORS
from jaxgibbs.library.records import Distribution, Function

__all__ = ["DISTRIBUTIONS", "FUNCTIONS", "derived_functions"]

_Record = TypeVar("_Record", bound=Distribution | Function)


def _by_name(records: Iterable[_Record]) -> dict[str, _Record]:
    return {name: record for record in records for name in (record.name, *record.aliases)}


_RECORDS: tuple[Distribution, ...] = (
    *continuous.RECORDS,
    *positive.RECORDS,
    *lifetimes.RECORDS,
    *variances.RECORDS,
    *mixtures.RECORDS,
    *discrete.RECORDS,
    *compositions.RECORDS,
    *multivariate.RECORDS,
    *indicators.RECORDS,
    *multistate.RECORDS,
    *wiener.RECORDS,
    car.RANDOM_WALK,
    *kriging.RECORDS,
)
_DERIVED: list[Function] = [function for one in _RECORDS for function in derived_functions(one)]

DISTRIBUTIONS: dict[str, Distribution] = _by_name([*_RECORDS, *car.RECORDS])  # a CAR prior needs its map as data
FUNCTIONS: dict[str, Function] = _by_name(
    [
        *_DERIVED,
        *OPERATORS,
        *functions.FUNCTIONS,
        *indicators.FUNCTIONS,
        *multistate.FUNCTIONS,
        *wiener.FUNCTIONS,
        *car.FUNCTIONS,
    ]
)
