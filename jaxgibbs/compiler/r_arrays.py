"""The array operations that NIMBLE adds: subscripts on any value, outer products, `diag`, `matrix`, stick breaking."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from jaxgibbs import limits
from jaxgibbs.compiler import subscripts
from jaxgibbs.compiler.scope import Scope
from jaxgibbs.errors import Span
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.symbolic import Value, describe, make
from jaxgibbs.language.syntax import Variable

# Values drop their axes of length 1, but to R's `%*%` it matters whether a vector is one row or one column of a matrix.
Form = Literal["row", "column"] | None


def _is_one(position: Value | None) -> bool:
    return position is not None and subscripts.is_structural(position) and bool((g.value_of(position.node) == 1).all())


def part(value: Value, given: Sequence[Value | None], span: Span, scope: Scope) -> Value:
    """The value at some subscripts, of which blank ones are None. Those for its dropped axes of length 1 are spare."""
    value, given = value.dense(), list(given)
    while len(given) > len(value.shape):
        spare = [k for k, own in enumerate(given) if _is_one(own)] or [k for k, own in enumerate(given) if not own]
        if not spare:
            break
        del given[spare[-1]]
    if len(given) != len(value.shape):
        raise ValueError(f"the subscripts do not fit a value of shape {describe(value.shape)}")
    if not given:
        return value
    positions = [own or Value(g.constant(np.arange(1, n + 1)), (n,)) for own, n in zip(given, value.shape, strict=True)]
    chosen = subscripts.select(Variable("the value", (None,) * len(given), span), value.shape, positions, scope)
    if value.rows is None and value.stored == 1:
        return make(g.take(value.node, chosen.cells), chosen.shape, chosen.rows, chosen.filled)
    if chosen.random:
        raise ValueError("a value that changes with the loop needs a name before it takes an unknown subscript")
    count = scope.count
    cells = g.value_of(make(g.constant(chosen.cells), chosen.shape, chosen.rows, chosen.filled).flat(count)).astype(int)
    return Value(g.take(value.flat(count), cells * count + np.arange(cells.size) % count), chosen.shape)


def _grid(rows: int, columns: int, value: Value) -> np.ndarray:
    if rows * columns * value.stored > limits.CELLS:
        raise ValueError(f"its result would pass the limit of {limits.CELLS:,} cells")
    return np.indices((rows, columns))


def _mask(cells: np.ndarray) -> Value:
    return Value(g.constant(cells.ravel().astype(float)), cells.shape)


def outer_product(a: Value, b: Value) -> Value:
    i, j = _grid(a.dense().width, b.dense().width, max(a, b, key=lambda own: own.stored))
    return a.rearranged(i) * b.rearranged(j)


def is_outer(left: Form, right: Form) -> bool:
    """Whether R's `%*%` of two vectors is their outer product. A plain vector takes the form that fits the other."""
    if left and left == right:
        raise ValueError(f"both are {left}s")
    return left == "column" or right == "row"


def product_form(a: Value, b: Value, left: Form) -> Form:
    """Of `a %*% b`, if that has one axis."""
    if len(a.shape) == 1 and not b.shape:
        return left or "column"
    return "column" if len(a.shape) == 2 else "row"


def _size(value: Value) -> int:
    sizes = np.unique(g.value_of(value.node)) if subscripts.is_structural(value) and not value.shape else np.zeros(0)
    if len(sizes) != 1 or sizes[0] < 1 or sizes[0] % 1:
        raise ValueError("a size must be one whole number above 0, which follows from the data")
    return int(sizes[0])


def _diagonal(value: Value) -> Value:
    """The identity matrix of a size, the matrix with a vector on its diagonal, or the diagonal of a matrix."""
    shape = value.dense().shape
    if len(shape) > 2:
        raise ValueError("it needs a size, a vector or a matrix")
    if len(shape) == 2:
        return value.rearranged(np.arange(min(shape)) * (shape[1] + 1))
    size = shape[0] if shape else _size(value)
    i, j = _grid(size, size, value)
    return _mask(i == j) * value.rearranged(i) if shape else _mask(i == j)


def _matrix(value: Value, rows: Value, columns: Value) -> Value:
    """Filled by column, from one value or from as many as it has cells."""
    i, j = _grid(_size(rows), _size(columns), value)
    if value.dense().width not in (1, i.size):
        raise ValueError(f"it has {value.width} values for {i.size} cells")
    by_column = np.arange(value.width).reshape(value.shape).ravel(order="F")
    return value.rearranged(by_column[(i + j * len(i)) % value.width])


def _stick_breaking(shares: Value) -> Value:
    """Weight k is share k of what the shares before it leave, and the last weight is the rest."""
    size = shares.dense().width
    j, k = _grid(size, size + 1, shares)
    own = shares.rearranged(j)
    terms = _mask(j == k) * own + _mask(j < k) * (1 - own) + _mask(j > k)
    return make(g.reduce("prod", terms.node, size), (size + 1,), terms.rows)


# Each with its least and greatest number of arguments.
R_FUNCTIONS: dict[str, tuple[Callable[..., Value], int, float]] = {
    "diag": (_diagonal, 1, 1),
    "matrix": (_matrix, 3, 3),
    "stick_breaking": (_stick_breaking, 1, 1),
}
