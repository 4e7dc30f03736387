"""Functions and distributions that users write in JAX, as the records that the compiler works on.

The user's code handles one node. It is mapped over the nodes of a statement here.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import inspect
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap

from jaxgibbs.backend.compile import compiled, forget_lowerings, precision_scope
from jaxgibbs.backend.guard import explaining
from jaxgibbs.backend.target import using
from jaxgibbs.compiler.relations import Library
from jaxgibbs.compiler.replacing import extended_library
from jaxgibbs.errors import ModelError
from jaxgibbs.graph.evaluate import Arguments, Evaluator
from jaxgibbs.graph.nodes import Leaf, Node, ordered
from jaxgibbs.library import records, truncation
from jaxgibbs.library.records import Array, Distribution, Domain, Function, Parameter, Shape
from jaxgibbs.library.registry import DISTRIBUTIONS, FUNCTIONS
from jaxgibbs.numerics.random_stream import RandomStream

Code = Callable[..., Any]
End = float | Code | None
_Record = TypeVar("_Record", Function, Distribution)

_DOMAINS = {
    "real": records.REAL,
    "positive": records.POSITIVE,
    "nonnegative": records.NONNEGATIVE,
    "probability": records.PROBABILITY,
    "count": records.COUNT,
}
_TRIAL_LENGTH = 3  # of each axis, when code of arrays is tried for a gradient
_LEAST_ROWS = 256  # on the host, rows are padded to a power of two from here, so that few sizes are compiled


class _Mapped:
    """A formula from JAX code for one node, whose arguments have these ranks.

    The code is traced once for each set of shapes, so that data and unknowns meet the same version of it. A deep copy
    traces it anew, and each model takes one.
    """

    def __init__(self, code: Code, ranks: Sequence[int]) -> None:
        self._code, self._ranks = code, tuple(ranks)
        self._traced: dict[tuple[tuple[Shape, ...], bool], Code] = {}
        self._on_host: dict[tuple[Shape, ...], Code] = {}

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return _Mapped, (self._code, self._ranks)

    def __deepcopy__(self, memo: object) -> _Mapped:
        fresh = _Mapped(self._code, self._ranks)
        for shapes in {shapes for shapes, _ in list(self._traced)}:
            with contextlib.suppress(ValueError):  # it is reported if these shapes are used
                fresh.shape(*shapes)
        return fresh

    def _version(self, shapes: tuple[Shape, ...], wide: bool) -> Code:
        """The code as it was first traced, in float64 if `wide`."""
        if (shapes, wide) not in self._traced:
            example = [jax.ShapeDtypeStruct(shape, np.float64 if wide else np.float32) for shape in shapes]
            try:
                with precision_scope("float64" if wide else "float32"):
                    self._traced[shapes, wide] = _frozen(self._code, example)
            except ModelError:
                raise
            except Exception as fault:
                first_line = str(fault).partition("\n")[0]
                raise ValueError(f"JAX cannot trace it ({type(fault).__name__}: {first_line})") from fault
        return self._traced[shapes, wide]

    def _one(self, *arguments: Array) -> Array:
        try:
            version = self._version(tuple(x.shape for x in arguments), arguments[0].dtype == np.float64)
        except ValueError as fault:
            raise _unusable(getattr(self._code, "__name__", "one of your functions"), fault) from fault.__cause__
        return version(*arguments)

    def __call__(self, xp: Any, *arguments: Array) -> Array:
        arrays = [xp.asarray(x, dtype=float) for x in arguments]
        cores = [x.shape[x.ndim - rank :] for x, rank in zip(arrays, self._ranks, strict=True)]
        lead = np.broadcast_shapes(*(x.shape[: x.ndim - rank] for x, rank in zip(arrays, self._ranks, strict=True)))
        count = math.prod(lead)
        rows = [xp.broadcast_to(x, lead + s).reshape(count, *s) for x, s in zip(arrays, cores, strict=True)]
        values = jax.vmap(self._one)(*rows) if xp.is_jax else self._host_values(rows)
        return values.reshape(lead + values.shape[1:])

    def _host_values(self, rows: list[np.ndarray]) -> np.ndarray:
        """The host also computes while the caller is tracing, and where the default device has no float64."""
        count = len(rows[0])
        padded = [np.resize(x, (max(_LEAST_ROWS, 1 << (count - 1).bit_length()), *x.shape[1:])) for x in rows]
        shapes = tuple(x.shape for x in padded)
        with using(jax.local_devices(backend="cpu")[0]), precision_scope("float64"), explaining():
            if shapes not in self._on_host:
                self._on_host[shapes] = compiled(jax.vmap(self._one), *padded)
            return np.array(self._on_host[shapes](*padded))[:count]

    def shape(self, *shapes: Shape) -> Shape:
        """Of the result. This is where code that JAX cannot trace is found out."""
        version = self._version(shapes, True)
        with contextlib.suppress(ValueError):
            self._version(shapes, False)
        with precision_scope("float64"):
            return jax.eval_shape(version, *(jax.ShapeDtypeStruct(s, np.float64) for s in shapes)).shape

    def scalar(self, *shapes: Shape) -> Shape:
        if shape := self.shape(*shapes):
            raise ValueError(f"it must give one number, not an array of shape {shape}")
        return shape

    def verify(self, what: str) -> bool:
        """Tries the code at once, and says whether it has a gradient. Code of arrays may need other shapes."""
        shapes = [(_TRIAL_LENGTH,) * rank for rank in self._ranks]
        try:
            self.shape(*shapes) if any(self._ranks) else self.scalar(*shapes)
        except ValueError as fault:
            if any(self._ranks):
                return True
            raise _unusable(what, fault) from fault.__cause__
        try:
            with precision_scope("float64"):
                jax.eval_shape(jax.grad(lambda x: self._one(*x).sum()), [np.ones(shape) for shape in shapes])
        except (TypeError, ValueError, NotImplementedError):
            return False
        return True


def _frozen(code: Code, example: Sequence[jax.ShapeDtypeStruct]) -> Code:
    """The operations that the code performs now, as a function that `vmap` takes."""
    program = jax.make_jaxpr(lambda *arguments: jnp.asarray(code(*arguments), float))(*example)

    def version(*arguments: Array) -> Array:
        return jax.core.eval_jaxpr(program.jaxpr, program.consts, *arguments)[0]

    try:
        jax.eval_shape(jax.vmap(version), *(x.update(shape=(2, *x.shape)) for x in example))
    except NotImplementedError:  # as for a callback that names no vmap_method
        return sequential_vmap(version)
    return version


def _unusable(what: str, fault: ValueError) -> ModelError:
    remedy = "Write it with jax.numpy, and jnp.where in place of if. For arguments that are arrays, set ranks."
    return ModelError(f"{what} cannot be used: {fault}", None, remedy)


def _arguments(code: Code, what: str, ranks: Sequence[int] | None, lead: int = 0) -> list[tuple[str, int]]:
    """The names and ranks of the arguments that have no default, after the first `lead`."""
    if not callable(code):
        raise ModelError(f"{what} must be a function, not {type(code).__name__}", None, "Pass a function in JAX.")
    try:
        listed = list(inspect.signature(code).parameters.values())
    except ValueError:  # some compiled callables have no signature
        listed = []
    names = [p.name for p in listed if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty][lead:]
    if ranks is None:
        ranks = (0,) * len(names)
    elif not isinstance(ranks, Sequence) or any(rank not in (0, 1, 2) for rank in ranks):
        raise ModelError(f"ranks cannot be {ranks!r}", None, "List 0 (scalar), 1 (vector) or 2 (matrix) for each.")
    if not ranks:
        remedy = "Name its arguments, as in def f(x, scale), or set ranks."
        raise ModelError(f"{what} needs at least one {'parameter after x' if lead else 'argument'}", None, remedy)
    return [(names[k] if k < len(names) else f"parameter {k + 1}", rank) for k, rank in enumerate(ranks)]


def function(code: Code, *, ranks: Sequence[int] | None = None, smooth: bool = True) -> Function:
    """A BUGS function from JAX code for one node.

    `ranks` has 0 for each argument that is a scalar (the default), 1 for a vector and 2 for a matrix. Set `smooth` to
    False if the function jumps, so that no gradient sampler is used on it.
    """
    name = getattr(code, "__name__", "the function")
    ranks = tuple(rank for _, rank in _arguments(code, name, ranks))
    compute = _Mapped(code, ranks)
    smooth = compute.verify(name) and smooth
    return Function(name, compute, ranks, compute.shape if any(ranks) else None, continuous=smooth)


@dataclass(frozen=True, eq=False)
class _Law:
    """The formulas of a distribution's record that follow from the user's."""

    density: _Mapped
    ends: tuple[_Mapped | None, ...]
    values: Domain
    ranks: tuple[int, ...]
    user_draw: _Mapped | None  # of four uniforms and the parameters

    def shape(self, *shapes: Shape) -> Shape:
        return self.density.scalar((), *shapes)

    def bounds(self, xp: Any, *parameters: Array) -> tuple[Array, ...]:
        return tuple(end and end(xp, *parameters) for end in self.ends)

    def start(self, xp: Any, *parameters: Array) -> tuple[Array, Array]:
        """The likeliest of a point well inside the support and the parameters, one of which is often the location."""
        fixed = self.values.lower, self.values.upper
        lower, upper = (own if x is None else x for x, own in zip(self.bounds(xp, *parameters), fixed, strict=True))
        step = xp.minimum(1.0, (upper - lower) / 2)
        with np.errstate(all="ignore"):
            near = [x for x, rank in zip(parameters, self.ranks, strict=True) if not rank]
            points = [xp.clip(x, lower + step, upper - step) for x in (0.0, *near)]
            points = [xp.round(x) for x in points] if self.values.whole else points
            best, height = points[0], -np.inf
            for x in points:
                own = self.density(xp, x, *parameters)
                best, height = xp.where(own > height, x, best), xp.where(own > height, own, height)
        return best, xp.ones_like(best) * step

    def draw(self, xp: Any, noise: RandomStream, *parameters: Array) -> Array:
        if self.user_draw is None:
            problem = "a node must be simulated from a distribution that was given neither a draw nor a log_cdf"
            raise ModelError(problem, None, "Pass one to jaxgibbs.distribution, or leave that node out of monitor.")
        lead = parameters[0].shape[: parameters[0].ndim - self.ranks[0]]
        return self.user_draw(xp, noise.uniform((*lead, 4)), *parameters)


def _draw_from_uniforms(draw: Code, uniforms: Array, *parameters: Array) -> Array:
    halves = (uniforms * 2**16).astype(np.uint32)  # a float32 uniform has only 23 random bits
    return draw(jax.random.wrap_key_data(halves[:2] << 16 | halves[2:], impl="threefry2x32"), *parameters)


@dataclass(frozen=True, eq=False)
class _Inversion:
    record: Distribution

    def __call__(self, xp: Any, noise: RandomStream, *parameters: Array) -> Array:
        return truncation.draw_between(xp, noise, self.record, None, xp.full_like(parameters[0], np.inf), *parameters)


def _domain(spec: Any, what: str) -> tuple[Domain, tuple[Code | None, ...]]:
    """A domain, and its ends that are functions of the parameters."""
    if isinstance(spec, str) and spec in _DOMAINS:
        return _DOMAINS[spec], (None, None)
    pair = isinstance(spec, tuple | list) and len(spec) == 2
    if pair and all(end is None or callable(end) or isinstance(end, numbers.Real) for end in spec):
        lower, upper = (
            float(end) if isinstance(end, numbers.Real) else side * math.inf
            for end, side in zip(spec, (-1, 1), strict=True)
        )
        if lower < upper:
            return Domain(lower, upper), tuple(end if callable(end) else None for end in spec)
    remedy = f"Give one of {', '.join(map(repr, _DOMAINS))}, or (lower, upper) with None for no bound."
    raise ModelError(f"{what} cannot be {spec!r}", None, remedy)


def distribution(
    log_density: Code,
    draw: Code | None = None,
    *,
    support: str | tuple[End, End] = "real",
    discrete: bool = False,
    parameters: Mapping[str, str | tuple[float | None, float | None]] | None = None,
    log_cdf: Code | None = None,
    ranks: Sequence[int] | None = None,
    smooth: bool = True,
) -> Distribution:
    """A BUGS distribution of one number, from its normalised `log_density(x, *parameters)` in JAX.

    `draw(key, *parameters)` is needed to simulate a node, and `log_cdf(x, *parameters)` to truncate or censor one; it
    can stand in for `draw`. `support` is "real", "positive", "nonnegative", "probability", "count", or inclusive
    (lower, upper), each a number, None or a function of the parameters. `parameters` gives the valid values of some
    parameters in the same way. `ranks` and `smooth` are as in `function`, for the parameters.
    """
    name = getattr(log_density, "__name__", "the log density")
    arguments = _arguments(log_density, name, ranks, lead=1)
    ranks, limits = tuple(rank for _, rank in arguments), dict(parameters or {})
    listed = tuple(
        Parameter(own, _domain(limits.pop(own, "real"), f"the domain of {own}")[0], rank) for own, rank in arguments
    )
    if limits:
        remedy = f"Its parameters are {', '.join(own for own, _ in arguments)}."
        raise ModelError(f"{name} has no parameter {next(iter(limits))}", None, remedy)
    values, moving = _domain(support, "the support")
    if discrete and not values.whole:
        values = Domain(float(np.ceil(values.lower + values.open_lower)), float(np.floor(values.upper)), whole=True)
    density, cdf = _Mapped(log_density, (0, *ranks)), log_cdf and _Mapped(log_cdf, (0, *ranks))
    drawn = None if draw is None else _Mapped(functools.partial(_draw_from_uniforms, draw), (1, *ranks))
    law = _Law(density, tuple(end and _Mapped(end, ranks) for end in moving), values, ranks, drawn)
    smooth = density.verify(name) and smooth
    for end in filter(None, law.ends):
        end.verify(f"a bound of {name}")
    if drawn is not None and not any(ranks):
        try:
            drawn.scalar((4,), *[()] * len(ranks))
        except ValueError as fault:
            raise _unusable(f"the draw of {name}", fault) from fault.__cause__
    every = tuple(range(len(ranks)))
    record = Distribution(
        name,
        listed,
        density,
        law.draw,
        law.start,
        values,
        bounds=law.bounds if any(moving) else None,
        shape=law.shape if any(ranks) else None,
        log_cdf=cdf,
        rigid=() if smooth else every,
        rigid_cdf=() if cdf is None or (cdf.verify(f"the log_cdf of {name}") and smooth) else every,
    )
    return replace(record, draw=_Inversion(record)) if cdf and draw is None and not any(ranks) else record


def _named(given: Any, keyword: str, pattern: str, rule: str) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise ModelError(f"{keyword} must be a mapping, not {type(given).__name__}", None, 'Write {"name": code}.')
    for name in given or ():
        if not isinstance(name, str) or not re.fullmatch(pattern + r"[A-Za-z0-9._]*", name):
            raise ModelError(f"{name!r} cannot name one of the {keyword}", None, f"Such a name begins with {rule}.")
    return given or {}


def _current(record: _Record) -> _Record:
    """A record that runs the user's code as it is now, with the values that it now reads."""
    formula = record.compute if isinstance(record, Function) else record.log_density
    return copy.deepcopy(record) if isinstance(formula, _Mapped) else record


def make_library(functions: Mapping[str, Any] | None, distributions: Mapping[str, Any] | None) -> Library:
    """The built-in records and the user's, each of which is a record or JAX code."""
    laws = {
        name: _current(own) if isinstance(own, Distribution) else distribution(own)
        for name, own in _named(distributions, "distributions", "d[A-Za-z0-9._]", "d, as dnorm does").items()
    }
    added = {
        name: _current(own) if isinstance(own, Function) else function(own)
        for name, own in _named(functions, "functions", "[A-Za-z]", "a letter").items()
    }
    return extended_library(added, laws)


def extends(library: Library) -> bool:
    return library.functions.keys() != FUNCTIONS.keys() or library.distributions.keys() != DISTRIBUTIONS.keys()


def traced_digest(nodes: list[Node]) -> str:
    """Changes with what the nodes compute, so that it tells an edit of the user's code, or of a value that it reads."""
    arguments = Arguments(nodes)
    leaves = [node for node in ordered(nodes, lambda node: node.inputs) if isinstance(node, Leaf)]
    data = arguments.shared | {name: array[0] for name, array in arguments.batched.items()}

    def program(values: list[Array], data: Mapping[str, Array], words: Array) -> list[Array]:
        ev = Evaluator.traced(dict(zip(leaves, values, strict=True)), arguments, data)
        ev.stream = RandomStream.from_words(words)
        return list(map(ev, nodes))

    with precision_scope("float64"):
        lowered = jax.jit(program).lower([np.zeros(leaf.size) for leaf in leaves], data, np.zeros(2, np.uint32))
    forget_lowerings()
    digest = hashlib.sha256(lowered.as_text().encode())
    # A function of data alone has already become data. Single precision hides how processors differ in rounding.
    with np.errstate(over="ignore"):
        for array in data.values():
            digest.update(np.nan_to_num(array.astype(np.float32)).ravel().data)
    return digest.hexdigest()
