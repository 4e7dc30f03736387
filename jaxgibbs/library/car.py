"""Conditional autoregressive (CAR) priors on a map, and the random walk, which is one on a chain.

The map decides the support, the sparsity and the power of the precision. So each call is *bound* to its map when the
model is compiled, and the record that results describes that map alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import scipy.sparse as sparse

from jaxgibbs.errors import ModelError
from jaxgibbs.library import adjacency, shapes
from jaxgibbs.library.adjacency import BadMap, Map
from jaxgibbs.library.records import (
    POSITIVE,
    Array,
    Binder,
    Condition,
    Distribution,
    Domain,
    Formula,
    Function,
    MarkovField,
    Parameter,
    Reader,
    Shape,
)
from jaxgibbs.library.supports import INTERVAL, ZERO_SUM
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.numerics.special import LOG_ROOT_2PI

_ADJ, _WEIGHTS = Parameter("list of neighbours", rank=1), Parameter("weights", rank=1)
_NUM, _PRECISION = Parameter("numbers of neighbours", rank=1), Parameter("precision", POSITIVE)
_MEAN, _C, _M = Parameter("mean", rank=1), Parameter("weights C", rank=1), Parameter("variances M", rank=1)
_GAMMA = Parameter("dependence gamma")
_INTRINSIC = (_ADJ, _WEIGHTS, _NUM, _PRECISION)
_PROPER = (_MEAN, _C, _ADJ, _NUM, _M, _PRECISION, _GAMMA)


def _weighted(values: Array, weights: np.ndarray) -> Array:
    return values if (weights == 1).all() else values * weights


def _differences(areas: Map, x: Array) -> Array:
    return x[..., areas.first] - x[..., areas.second]


def _roughness(xp: Any, areas: Map, x: Array) -> Array:
    """The weighted sum of the squared differences between neighbours."""
    return xp.total(_weighted(xp.square(_differences(areas, x)), areas.weights))


def _laplacian(areas: Map) -> sparse.csr_array:
    return sparse.csr_array(sparse.diags_array(areas.totals()) - areas.matrix())


def _pivots(matrix: sparse.csr_array) -> np.ndarray:
    """Of a symmetric elimination. They multiply to the determinant, and are positive if the matrix is definite."""
    from scipy.sparse.linalg import splu

    return splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}).U.diagonal()


def _checked(areas: Map) -> Map:
    if not areas.weights.size:
        raise BadMap("no area has a neighbour", "Use dnorm for independent effects.")
    if (areas.weights < 0).any():
        ridge = 1e-9 * np.abs(areas.weights).max() * sparse.eye_array(areas.size)
        if not (_pivots(_laplacian(areas) + ridge) > 0).all():
            problem = "its negative weights outweigh the others, so that the density grows without bound"
            raise BadMap(problem, "Check the weights, above all those at the two ends of a second-order walk.")
    return areas


def _centred_draw(xp: Any, noise: RandomStream, areas: Map, inside: np.ndarray, t: Array) -> Array:
    """Noise on the pairs gives a vector with the covariance Q, which conjugate gradients divide by Q."""
    lead, weights = t.shape, xp.asarray(areas.weights, t.dtype)

    def gathered(flows: Array) -> Array:
        zeros = xp.zeros((*lead, areas.size), t.dtype)
        return zeros.at[..., areas.first].add(flows).at[..., areas.second].add(-flows)

    def times(x: Array) -> Array:  # Q, made regular where it is 0: on constants, and at islands
        level = xp.mean(x, axis=-1, keepdims=True, where=inside)
        return gathered(weights * _differences(areas, x)) + xp.mean(weights) * xp.where(inside, level, x)

    side = gathered(xp.sqrt(weights) * noise.normal((*lead, weights.size)))
    eps = float(np.finfo(t.dtype).eps)
    x = jax.scipy.sparse.linalg.cg(times, side, tol=10 * eps, maxiter=100 * areas.size)[0]
    is_solved = xp.max(xp.abs(times(x) - side)) <= eps**0.5 * xp.max(xp.abs(side) + xp.max(weights) * xp.abs(x))
    return xp.where(is_solved, x, np.nan) / xp.spread(xp.sqrt(t))


def _intrinsic(record: Distribution, areas: Map, rank: float, is_centred: bool, zeros: np.ndarray) -> Distribution:
    """`rank` is twice the power of the precision. A proper law is that of the differences from one area."""
    inside = ~np.isin(np.arange(areas.size), zeros)
    is_connected = np.unique(areas.components()[inside]).size == 1
    is_proper = is_centred and is_connected and rank == inside.sum() - 1 and (areas.weights > 0).all()
    constant, others = -LOG_ROOT_2PI * rank, np.flatnonzero(inside)[:-1]
    if is_proper:
        constant += 0.5 * float(np.log(_pivots(_laplacian(areas)[others][:, others])).sum())

    def log_density(xp: Any, x: Array, *parameters: Array) -> Array:
        return 0.5 * rank * xp.log(parameters[3]) - 0.5 * parameters[3] * _roughness(xp, areas, x) + constant

    return replace(
        record,
        log_density=log_density,
        draw=(lambda xp, noise, *own: _centred_draw(xp, noise, areas, inside, own[3])) if is_proper else None,
        support=ZERO_SUM if is_centred else INTERVAL,
        zeros=tuple(zeros.tolist()),
        field=MarkovField(areas, areas.totals(), precision=3),
        symbolic=True,
        bind=None,
    )


def _bind_normal(record: Distribution, given: Sequence[Shape], read: Reader) -> Distribution:
    """As in GeoBUGS: islands are 0, the other areas add up to 0, and each component lowers the rank by 1."""
    areas = _checked(adjacency.read_map(read(0), read(2), read(1)))
    return _intrinsic(record, areas, areas.size - int(areas.components().max()) - 1, True, areas.islands())


def _bind_nimble_normal(record: Distribution, given: Sequence[Shape], read: Reader) -> Distribution:
    """As in NIMBLE: islands have flat priors, and the sum is free unless `zero_mean` is 1. -1 leaves `c` out."""
    areas = _checked(adjacency.read_map(read(0), read(2), read(1)))
    lost = read(4).item() if len(given) > 4 else -1
    lost = areas.components().max() + 1 if lost == -1 else lost
    zero_mean = read(5).item() if len(given) > 5 else 0
    if lost not in range(areas.size):
        raise BadMap(f"c is {lost:g}", f"Give the number of zero eigenvalues, from 0 to {areas.size - 1}.")
    if zero_mean not in (0, 1):
        raise BadMap(f"zero_mean is {zero_mean:g}", "Make it 0 or 1.")
    return _intrinsic(record, areas, areas.size - int(lost), bool(zero_mean), np.zeros(0, int))


def _bind_l1(record: Distribution, given: Sequence[Shape], read: Reader) -> Distribution:
    areas = _checked(adjacency.read_map(read(0), read(2), read(1)))
    if (areas.weights < 0).any():
        raise BadMap("it has negative weights", "Only car.normal takes those.")
    rank = areas.size - int(areas.components().max()) - 1

    def log_density(xp: Any, x: Array, adj: Array, weights: Array, num: Array, rate: Array) -> Array:
        return rank * xp.log(0.5 * rate) - rate * xp.total(_weighted(xp.abs(_differences(areas, x)), areas.weights))

    return replace(record, log_density=log_density, zeros=tuple(areas.islands().tolist()), symbolic=True, bind=None)


def _gamma_bounds(values: np.ndarray) -> tuple[float, float]:
    """Between which 1 - gamma * value is positive for every eigenvalue of C."""
    return (float(1 / values[0]), float(1 / values[-1])) if values[-1] > 0 else (-math.inf, math.inf)


def _bind_proper(record: Distribution, given: Sequence[Shape], read: Reader) -> Distribution:
    """MultiBUGS swaps the mean and the neighbours, which shows in their lengths."""
    mean, adj = (3, 0) if given[0] == given[1] != given[3] == given[2] == given[4] else (0, 2)
    num, parameters = 3 if adj else 2, list(_PROPER)
    parameters[mean], parameters[adj], parameters[num] = _MEAN, _ADJ, _NUM
    c, m, counts = read(1), read(4), read(num)
    if c.size == m.size == 1 and not (c.item() or m.item()):  # both left out: the plain average of the neighbours
        m = 1 / np.maximum(counts, 1)
        c = m[adjacency.owners(read(adj), counts)]
    areas = adjacency.read_proper_map(c, read(adj), counts, m)
    if given[mean] != (areas.size,):
        raise BadMap(f"the mean has length {given[mean][0]}, for {areas.size} areas", "Give each area a mean.")
    values = adjacency.eigenvalues(areas, m)
    totals, constant = areas.totals(), -0.5 * float(np.log(m).sum()) - LOG_ROOT_2PI * areas.size

    def log_density(xp: Any, x: Array, *own: Array) -> Array:
        r, t, gamma = x - own[mean], own[5], own[6]
        across = xp.total(xp.square(r) * totals) - _roughness(xp, areas, r)  # r' W r
        logs = areas.size * xp.log(t) + xp.total(xp.log1m(xp.spread(gamma) * values))
        return 0.5 * logs - 0.5 * t * (xp.total(xp.square(r) * (1 / m)) - gamma * across) + constant

    def draw(xp: Any, noise: RandomStream, *own: Array) -> Array:
        vectors = np.linalg.eigh(adjacency.standardised(areas, m).toarray())[1]
        white = noise.normal(own[mean].shape) / xp.sqrt(xp.spread(own[5]) * (1 - xp.spread(own[6]) * values))
        return own[mean] + white @ xp.asarray(vectors.T * np.sqrt(m), white.dtype)

    parameters[6] = replace(_GAMMA, domain=Domain(*_gamma_bounds(values), open_lower=True, open_upper=True))
    return replace(
        record,
        parameters=tuple(parameters),
        log_density=log_density,
        draw=draw,
        start=lambda xp, *own: shapes.around(xp, own[mean], xp.sqrt(m / xp.spread(own[5]))),
        shape=lambda *_: (areas.size,),
        field=MarkovField(areas, 1 / m, precision=5, mean=mean, dependence=6),
        rigid=tuple(k for k in range(5) if k != mean),
        symbolic=True,
        bind=None,
    )


def _walk_density(xp: Any, x: Array, t: Array, u: Array) -> Array:
    """The joint density of the differences."""
    return (xp.length(u) - 1) * (0.5 * xp.log(t) - LOG_ROOT_2PI) - 0.5 * t * xp.total(xp.square(xp.diff(x, axis=-1)))


def _walk_draw(xp: Any, noise: RandomStream, t: Array, u: Array) -> Array:
    walk = xp.cumsum(noise.normal(u.shape), axis=-1) / xp.spread(xp.sqrt(t))
    return walk - xp.mean(walk, axis=-1, keepdims=True)


def _bind_walk(record: Distribution, given: Sequence[Shape], read: Reader) -> Distribution:
    if (size := given[1][0]) == 1:
        return replace(record, bind=None)
    steps = Map.chain(size)

    def log_density(xp: Any, x: Array, t: Array, u: Array) -> Array:
        return (size - 1) * (0.5 * xp.log(t) - LOG_ROOT_2PI) - 0.5 * t * _roughness(xp, steps, x)

    field = MarkovField(steps, steps.totals(), precision=0)
    return replace(record, log_density=log_density, field=field, symbolic=True, bind=None)


def bound(record: Distribution, parameters: Sequence[Array]) -> Distribution:
    """The record of one call, from the values of its arguments."""
    values = [np.asarray(value) for value in parameters]
    return record.bind(record, [x.shape for x in values], values.__getitem__) if record.bind else record


def _on_any_map(name: str, parameters: tuple[Parameter, ...], bind: Binder, **others: Any) -> Distribution:
    def log_density(xp: Any, x: Array, *own: Array) -> Array:
        return bound(record, own).log_density(xp, x, *own)

    def start(xp: Any, adj: Array, weights: Array, num: Array, t: Array, *rest: Array) -> tuple[Array, Array]:
        return shapes.around(xp, xp.zeros_like(num), xp.spread(1 / xp.sqrt(t)))

    def shape(adj: Shape, weights: Shape, num: Shape, *rest: Shape) -> Shape:
        return num

    record = Distribution(name, parameters, log_density, None, start, rank=1, shape=shape, rigid=(0, 1, 2), bind=bind)
    return replace(record, **others)


def _gamma_bound(side: int) -> Formula:
    def of_one(c: np.ndarray, adj: np.ndarray, num: np.ndarray, m: np.ndarray) -> float:
        return _gamma_bounds(adjacency.eigenvalues(adjacency.read_proper_map(c, adj, num, m), m))[side]

    each: Callable[..., np.ndarray] = np.vectorize(of_one, [float], signature="(a),(b),(c),(d)->()")

    def compute(xp: Any, *vectors: Array) -> Array:
        if xp.is_jax:
            raise ModelError("the bounds of gamma depend on an unknown", remedy="Give C, adj, num and M as data.")
        try:
            return each(*vectors)
        except BadMap as error:
            raise ValueError(error) from None

    return compute


_NIMBLE = (*_INTRINSIC, Parameter("rank deficiency c"), Parameter("zero_mean"))

RANDOM_WALK = Distribution(
    "drw1",
    (Parameter("precision", POSITIVE), Parameter("positions", rank=1)),
    log_density=_walk_density,
    draw=_walk_draw,
    start=lambda xp, t, u: shapes.around(xp, xp.zeros_like(u), xp.spread(1 / xp.sqrt(t))),
    support=ZERO_SUM,
    rank=1,
    shape=shapes.vector,
    conditions=(
        Condition(lambda xp, t, u: xp.all(xp.abs(xp.diff(u, axis=-1) - 1) < 1e-6, axis=-1), "positions that step by 1"),
    ),
    rigid=(1,),
    bind=_bind_walk,
)

RECORDS = (
    _on_any_map("car.normal", _INTRINSIC, _bind_normal, support=ZERO_SUM),
    _on_any_map("car.l1", (*_INTRINSIC[:3], Parameter("rate", POSITIVE)), _bind_l1, support=ZERO_SUM),
    _on_any_map("dcar_normal", _NIMBLE, _bind_nimble_normal, optional=2),
    _on_any_map("car.proper", _PROPER, _bind_proper, aliases=("dcar_proper",)),
)
FUNCTIONS = tuple(
    Function(name, _gamma_bound(side), (1, 1, 1, 1), shapes.scalar, continuous=False, aliases=(alias,))
    for side, (name, alias) in enumerate([("min.bound", "carMinBound"), ("max.bound", "carMaxBound")])
)
