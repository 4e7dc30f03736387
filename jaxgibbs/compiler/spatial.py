"""Compiles spatial priors: binds a CAR prior to its map, and restates predictions of a process as normal laws."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgibbs.compiler import arrays
from jaxgibbs.compiler.expressions import Expressions, blamed_on, check_count
from jaxgibbs.compiler.scope import require_alike
from jaxgibbs.errors import DataError, ModelError
from jaxgibbs.graph import algebra as g
from jaxgibbs.graph.symbolic import SYMBOLIC, Ragged, Value, make, opaque
from jaxgibbs.language.syntax import Call, Stochastic, Variable
from jaxgibbs.library import kriging, matrices, shapes
from jaxgibbs.library.adjacency import BadMap
from jaxgibbs.library.continuous import NORMAL
from jaxgibbs.library.multivariate import NORMAL_BY_COVARIANCE
from jaxgibbs.library.records import Array, Distribution, Shape
from jaxgibbs.numerics import dense

PREDICTIONS = {"spatial.unipred": NORMAL, "spatial.pred": NORMAL_BY_COVARIANCE}
_ROUNDING = 100  # epsilons of the process's variance, which stand for 0 where a point is one of its own


def bind(record: Distribution, parameters: Sequence[Value], call: Call) -> Distribution:
    """Rows and data sets with different maps are compiled apart."""

    def read(k: int) -> np.ndarray:
        value, span = parameters[k], call.arguments[k].span
        if any(node.leaves for node in value.nodes):
            problem = f"{span.text} is unknown, but {call.name} needs it as data"
            raise ModelError(problem, span, "Give it in the data, or compute it from data alone.")
        value = value.expanded() if value.stored > 1 else value
        numbers = np.atleast_2d(g.value_of(value.node))
        require_alike(numbers)
        table = numbers[0].reshape(value.width, -1)
        if (table != table[:, :1]).any():
            raise Ragged(np.unique(table, axis=1, return_inverse=True)[1].ravel())
        return table[:, 0]

    assert record.bind
    try:
        bound = record.bind(record, [value.shape for value in parameters], read)
    except BadMap as error:
        raise DataError(f"in {call.name}, {error}", call.span, error.remedy) from None
    return replace(bound, parameters=bound.parameters[: len(parameters)])


def _process(argument: Any, compile_: Expressions) -> tuple[str, Value, list[Value]]:
    """The distribution, value and parameters of the process that an argument names."""
    if isinstance(argument, Variable) and argument.name not in compile_.scope.counters:
        before, value = len(compile_.reads), compile_(argument)
        cells = [np.ravel(chosen.cells) for _, chosen in compile_.reads[before:]]
        for statement in compile_.names.arrays[argument.name].statements:  # type: ignore[attr-defined]
            relation, count = statement.relation, statement.scope.count
            if cells and isinstance(relation, Stochastic) and relation.distribution.name in kriging.CORRELATIONS:
                rows = statement.cells.reshape(-1, count).T
                owners = np.array([np.array_equal(own, cells[0]) for own in rows])
                if owners.any():
                    own = Expressions(compile_.names, statement.scope.subset(np.flatnonzero(owners)))
                    return relation.distribution.name, value, [own(x).dense() for x in relation.distribution.arguments]
                if np.isin(cells[0], rows).all() and value.stored > 1:
                    raise Ragged(value.rows.table.array if value.rows else np.arange(value.stored))
    problem = f"{argument.span.text} is not the whole of one {' or '.join(kriging.CORRELATIONS)} node"
    raise ModelError(problem, argument.span, "Name the process from which to predict.")


def _whitener(xp: Any, m: Array) -> Array:
    """The inverse of the Cholesky factor."""
    unit = xp.eye(m.shape[-1], dtype=m.dtype)
    return dense.solve_lower(jnp if xp.is_jax else np, matrices.checked_root(xp, m), unit)


def _times_transpose(xp: Any, a: Array, b: Array) -> Array:
    return xp.einsum("...ik,...jk->...ij", a, b)


def _remainder(xp: Any, whole: Array, white: Array) -> Array:
    floor = _ROUNDING * np.finfo(whole.dtype).eps * xp.eye(whole.shape[-1], dtype=whole.dtype)
    return whole - _times_transpose(xp, white, white) + floor


def prediction(relation: Stochastic, compile_: Expressions) -> tuple[tuple[Value, Value], Shape]:
    """The parameters and shape of the normal law of new points given a process, which is factorised once for all."""
    call = relation.distribution
    if relation.bounds:
        raise ModelError(f"{call.name} cannot be bounded", relation.bounds.span, "Leave the bounds out.")
    check_count(call.name, len(call.arguments), 4, 4, call.span, "mean, x, y, process")
    name, seen, (centre, xs, ys, t, *rest) = _process(call.arguments[3], compile_)
    rank = PREDICTIONS[call.name].rank
    with blamed_on(call.name, call.span):
        mean, x, y = (arrays.with_rank(arrays.with_rank(compile_(own), rank), 1).dense() for own in call.arguments[:3])
        (count,), (size,) = (
            shapes.vector(mean.shape, x.shape, y.shape),
            shapes.vector(seen.shape, centre.shape, xs.shape, ys.shape),
        )

    def correlations(a: kriging.Points, b: kriging.Points) -> Value:
        return kriging.CORRELATIONS[name](SYMBOLIC, kriging.distances(SYMBOLIC, a, b), *rest)

    def product(a: Value, b: Value) -> Value:
        return opaque("product", _times_transpose, [a, b], (a.shape[0], b.shape[0]))

    whitener = opaque("whitener", _whitener, [correlations((xs, ys), (xs, ys))], (size, size))
    white = product(correlations((x, y), (xs, ys)), whitener)
    shift = product(white, product((seen - centre)[..., np.arange(size)[None]], whitener))
    covariance = opaque("remainder", _remainder, [correlations((x, y), (x, y)), white], (count, count)) / t
    mean = mean + make(shift.node, (count,), shift.rows)
    return ((mean, covariance), (count,)) if rank else ((arrays.squeezed(mean), 1 / arrays.squeezed(covariance)), ())
