"""Shape rules and starting values that several records share."""

from __future__ import annotations

from typing import Any

from jaxgibbs.library.records import Array, Shape


def scalar(*shapes: Shape) -> Shape:
    return ()


def vector(*shapes: Shape) -> Shape:
    """The common shape of the vectors among the arguments."""
    lengths = [shape[0] for shape in shapes if len(shape) == 1]
    if len(set(lengths)) > 1:
        raise ValueError(f"its vectors must have one length, not {' and '.join(map(str, lengths))}")
    return (lengths[0] if lengths else 1,)


def scalar_of_vectors(*shapes: Shape) -> Shape:
    vector(*shapes)
    return ()


def square(matrix: Shape, *others: Shape) -> Shape:
    if len(matrix) != 2 or matrix[0] != matrix[1]:
        raise ValueError(f"its matrix must be square, not {' x '.join(map(str, matrix)) or 'a scalar'}")
    return matrix


def mean_and_matrix(mean: Shape, matrix: Shape, *others: Shape) -> Shape:
    if square(matrix)[:1] != mean:
        raise ValueError(f"its mean has length {mean[0] if mean else 1}, but its matrix is {matrix[0]} x {matrix[1]}")
    return mean


def around(xp: Any, centre: Array, spread: Array) -> tuple[Array, Array]:
    """The result of a `start`, with the centre spread over the axes of both."""
    centre, spread = xp.broadcast_arrays(centre, spread)
    return centre, spread


def increasing(xp: Any, v: Array) -> Array:
    return xp.all(v[..., 1:] > v[..., :-1], axis=-1)
