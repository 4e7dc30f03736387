"""The functions of the library, and those derived from distributions, under both backends."""

import functools
import math

import jax
import numpy as np
import pytest
from quick_compilation import QUICK
from scipy import stats

from jaxgibbs.library.backend import JAX, NUMPY
from jaxgibbs.library.records import NONNEGATIVE, POSITIVE, Distribution, Parameter
from jaxgibbs.library.registry import FUNCTIONS, derived_functions
from jaxgibbs.library.truncation import draw_between, log_mass
from jaxgibbs.numerics.random_stream import RandomStream

INF, NAN = np.inf, np.nan
P = [[2.0, 0.6], [0.6, 1.0]]
BAD_MATRICES = [[[1, 2], [2, 1]], [[2, 0.5], [0, 1]]]
LONG = np.random.default_rng(0).integers(0, 9, (2, 40))


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


def jit(formula):
    return jax.jit(functools.partial(formula, JAX), compiler_options=QUICK)


CASES = [
    ("probit", ([0, 0.2, 1, -0.1, 1.1],), [-INF, stats.norm.ppf(0.2), INF, NAN, NAN]),
    ("cloglog", ([0, 1e-20, 0.3, 1, -1, 2],), [-INF, math.log(1e-20), math.log(-math.log(0.7)), INF, NAN, NAN]),
    *((name, (0.4,), getattr(math, name)(0.4)) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")),
    *((f"arc{name}", ([0.4, 2],), [getattr(math, f"a{name}")(0.4), NAN]) for name in ("sin", "cos", "tanh")),
    ("atan", (2,), math.atan(2)),
    ("asinh", (2,), math.asinh(2)),
    ("acosh", ([2, 0.5],), [math.acosh(2), NAN]),
    ("interp.lin", ([-INF, 0, 0.5, 1, 2, 3, 9, NAN], [0, 1, 3], [5, 7, 1]), [5, 5, 6, 7, 4, 1, 1, NAN]),
    ("interp.lin", (1, [0, 2, 2], [1, 2, 3]), NAN),
    ("interp.lin", ([0, 5], [2], [7]), [7, 7]),
    ("sort", ([[5, 3, 5, 3], [INF, 0, -INF, 1], [1, NAN, 0, 2]],), [[3, 3, 5, 5], [-INF, 0, 1, INF], [NAN] * 4]),
    ("rank", ([5, 3, 5, 3],), [3, 1, 4, 2]),
    ("order", ([5, 3, 5, 3],), [2, 4, 1, 3]),
    ("sort", (LONG,), np.sort(LONG)),
    ("rank", (LONG,), stats.rankdata(LONG, "ordinal", axis=-1)),
    ("order", (LONG,), np.argsort(LONG, kind="stable") + 1),
    ("inverse", ([P, *BAD_MATRICES],), [np.linalg.inv(P), *np.full((2, 2, 2), NAN)]),
    ("logdet", ([P, *BAD_MATRICES],), [math.log(1.64), NAN, NAN]),
    ("dinterval", ([1, 1.5, 3, NAN], [1, 2]), [0, 1, 2, NAN]),
    ("dround", ([2.5, 3.5, 123.456, 123.456], [0, 0, 2, -1]), [2, 4, 123.46, 120]),
    ("logdensity.norm", (1, 0, [4, 0]), [stats.norm(0, 0.5).logpdf(1), NAN]),
    ("logdensity.pois", ([2, 2 + 1e-9, 2.5, -1, NAN], 3), [*stats.poisson(3).logpmf([2, 2]), -INF, -INF, NAN]),
    ("logdensity.cat", ([2, 3, 1], [[1, 3], [1, 3], [0, 0]]), [math.log(0.75), -INF, NAN]),
    ("logdensity.multi", ([[1, 1], [1, 2]], [1, 1], 2), [math.log(0.5), -INF]),
    ("logdensity.dirch", ([[0.5, 0.5], [0.5, 0.9], [0.5, 0.5]], [[1, 1], [1, 1], [1, 0]]), [0, -INF, -INF]),
    ("logdensity.mnorm", ([0, 0], [0, 0], BAD_MATRICES), [NAN, NAN]),
    ("logdensity.wish", (BAD_MATRICES, P, [3, 1.5]), [-INF, NAN]),
    ("logdensity.interval", ([0, 1], 3, [2]), [-INF, 0]),
    ("dbin", ([1, 5, 1], [0.5, 0.5, 1.0000001], 4), [0.25, 0, NAN]),
    ("dunif", ([0.5, 3, 1], [0, 0, 1], [2, 2, 1]), [0.5, 0, NAN]),
    ("dexp", ([0, -1], 2), [2, 0]),
    ("pweib", ([-1, 2, INF, 2], 2, [0.1, 0.1, 0.1, 0]), [0, -math.expm1(-0.4), 1, NAN]),
    ("ppois", ([2, 2.7], 3), [stats.poisson(3).cdf(2)] * 2),
    ("qlogis", ([0, 0.75, 1, 2], 1, 2), [-INF, 1 + math.log(3) / 2, INF, NAN]),
    ("qbin", ([0.25, 0.26, 0.75, 0.5], [0.5, 0.5, 0.5, 2], 2), [0, 1, 1, NAN]),
]


@pytest.mark.parametrize(("name", "arguments", "expected"), CASES, ids=[case[0] for case in CASES])
def test_values(name, arguments, expected):
    function, arguments = FUNCTIONS[name], [np.array(value, float) for value in arguments]
    for result in (function.compute(NUMPY, *arguments), np.asarray(jit(function.compute)(*arguments))):
        np.testing.assert_allclose(result, expected, 1e-10, 1e-12)
        assert result.dtype == np.float64
        known = result[np.isfinite(result)]
        assert ((function.values.lower <= known) & (known <= function.values.upper)).all()
    shapes = [value.shape[value.ndim - rank :] for value, rank in zip(arguments, function.ranks, strict=True)]
    if any(function.ranks):
        shape = function.shape(*shapes)
        assert result.shape[result.ndim - len(shape) :] == shape


def test_every_family_of_jags_is_present():
    families = "beta bin chisqr dexp exp f gamma gen.gamma hyper logis lnorm negbin nchisqr norm nt par pois t weib"
    for family in [*families.split(), "betabin", "scaled.gamma"]:
        assert {prefix + family for prefix in ("d", "p", "q", "logdensity.")} <= FUNCTIONS.keys()


def test_sorting_and_interpolation_have_gradients():
    def total(xp, v):
        ordered = FUNCTIONS["sort"].compute(xp, v)
        return FUNCTIONS["interp.lin"].compute(xp, xp.asarray(2.0), ordered, xp.array([0.0, 8.0, 9.0]))

    slope = jit(lambda xp, v: jax.grad(functools.partial(total, xp))(v))(np.array([5.0, 9.0, 1.0]))
    np.testing.assert_allclose(slope, [-0.5, 0, -1.5])
    assert FUNCTIONS["sort"].continuous and FUNCTIONS["pgamma"].continuous
    assert not any(FUNCTIONS[name].continuous for name in ("rank", "order", "dround", "qpois", "dunif"))


def test_a_density_has_no_slope_outside_its_support():
    slope = jax.grad(lambda x, v: FUNCTIONS["dweib"].compute(JAX, x, v, 1.0), (0, 1))
    assert jax.jit(slope)(-1.0, 0.5) == (0, 0)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [("interp.lin", [(), (2,), (3,)]), ("inverse", [(2, 3)]), ("logdensity.mnorm", [(3,), (2,), (2, 2)])],
)
def test_shapes_that_clash(name, shapes):
    with pytest.raises(ValueError):
        FUNCTIONS[name].shape(*shapes)


def test_a_record_with_only_a_log_cdf_gains_quantiles_and_truncation():
    rayleigh = Distribution(
        "drayleigh",
        (Parameter("scale", POSITIVE),),
        log_density=lambda xp, x, s: xp.log(x / s**2) - 0.5 * (x / s) ** 2,
        draw=None,
        start=lambda xp, s: (s, s),
        values=NONNEGATIVE,
        log_cdf=lambda xp, x, s: xp.log(-xp.expm1(-0.5 * (xp.maximum(x, 0.0) / s) ** 2)),
    )
    law, scale, x = stats.rayleigh(scale=2), np.array(2.0), np.array([-1, 0.2, 0.9])
    functions = {function.name: function for function in derived_functions(rayleigh)}
    for prefix, reference in {"logdensity.": law.logpdf, "d": law.pdf, "p": law.cdf, "q": law.ppf}.items():
        np.testing.assert_allclose(functions[prefix + "rayleigh"].compute(NUMPY, x, scale), reference(x))
        assert np.isnan(functions[prefix + "rayleigh"].compute(NUMPY, x, -scale)).all()
    np.testing.assert_allclose(log_mass(NUMPY, rayleigh, 3.0, np.array(INF), scale), law.logsf(3))
    words = np.array([1, 2], np.uint32)
    draws = jit(lambda xp, s: draw_between(xp, RandomStream.from_words(words), rayleigh, 3.0, None, s))(
        np.full(2000, 2.0)
    )
    assert stats.kstest(draws, lambda x: 1 - law.sf(x) / law.sf(3)).pvalue > 1e-4
