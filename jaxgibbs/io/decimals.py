"""Many numbers as decimal text, by array operations alone.

A column of text is a matrix of 4-byte words, a row for each number. Zero bytes fill what a row does not need.
"""

from __future__ import annotations

import functools

import numpy as np

_DIGITS = 15  # significant ones, as R writes; the arithmetic below keeps no more
_GROUP = 10_000  # the digits of one word
_POWERS = 10 ** np.arange(17)


def word(text: str) -> np.ndarray:
    """The column that has these four characters or fewer in every row."""
    return np.array([[text]], "S4").view(np.uint32)


def joined(*columns: np.ndarray) -> bytes:
    """The text of the columns side by side, row after row."""
    shape = np.broadcast_shapes(*(column.shape[:-1] for column in columns))
    words = np.concatenate([np.broadcast_to(column, (*shape, column.shape[-1])) for column in columns], axis=-1)
    return words.tobytes().translate(None, b"\0")


def whole_numbers(n: np.ndarray) -> np.ndarray:
    """The column of integers that are not negative."""
    words = np.empty((*n.shape, (len(str(n.max(initial=0))) + 3) // 4), np.uint32)
    for k in range(1, words.shape[-1] + 1):
        rest = n // _GROUP
        words[..., -k] = _groups("lstrip")[n - rest * _GROUP + _GROUP * (rest == 0)]
        if k == 1:
            words[n == 0, -1] = word("0").item()
        n = rest
    return words


def real_numbers(x: np.ndarray) -> np.ndarray:
    """The column of floats, as in `-12.5`, `3`, `1.25e-7`, `Inf` and `NA`."""
    finite = np.isfinite(x)
    size = np.where(finite, np.abs(x), 0).astype(np.float64, copy=False)
    power = np.floor(np.log10(np.where(size > 0, size, 1))).astype(np.int64)
    exponent = np.where((power < -2) | (power >= _DIGITS), power, 0)
    shift = _DIGITS - 1 - power
    scales = 10.0 ** np.arange(-200, 200)
    first = np.where(np.abs(shift) > 100, shift // 2, 0)  # one factor could overflow
    digits = np.rint(size * scales[first + 200] * scales[shift - first + 200]).astype(np.int64)
    decimals = shift + exponent
    whole, fraction = np.divmod(digits, _POWERS[decimals])
    columns = [np.where(x[..., None] < 0, word("-"), 0), whole_numbers(whole)]
    if not finite.all():
        columns[1][~finite, -1] = np.where(np.isnan(x[~finite]), word("NA").item(), word("Inf").item())
    if fraction.any():
        columns += [np.where(fraction[..., None] > 0, word("."), 0), _decimals(fraction * _POWERS[16 - decimals])]
    if exponent.any():
        shown = exponent[..., None]
        columns += [np.where(shown < 0, word("e-"), word("e+")) * (shown != 0)]
        columns += [whole_numbers(np.abs(exponent)) * (shown != 0)]
    return np.concatenate(columns, axis=-1)


def _decimals(n: np.ndarray) -> np.ndarray:
    """Sixteen digits, without the zeros that end them."""
    words = np.empty((*n.shape, 4), np.uint32)
    for k in range(4):
        unit = _POWERS[12 - 4 * k]
        group = n // unit
        n = n - group * unit
        words[..., k] = _groups("rstrip")[group + _GROUP * (n == 0)]
    return words


@functools.cache
def _groups(strip: str) -> np.ndarray:
    """The words 0000 to 9999, and then the same without their zeros on one side."""
    full = np.array([f"{k:04}" for k in range(_GROUP)], "S4")
    return np.concatenate([full, getattr(np.strings, strip)(full, b"0")]).view(np.uint32)
