"""Every distribution against SciPy or its definition, under both backends."""

import functools
import itertools
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from diffusion import diffusion
from quick_compilation import QUICK
from scipy import integrate, linalg, special, stats

from jaxgibbs.library import car
from jaxgibbs.library.backend import JAX, NUMPY
from jaxgibbs.library.derived import checked_log_density
from jaxgibbs.library.registry import DISTRIBUTIONS
from jaxgibbs.library.tails import both_tails
from jaxgibbs.library.truncation import draw_between, log_mass
from jaxgibbs.numerics.random_stream import RandomStream

INF = np.inf
DRAWS = 4000
LEVELS = np.array([1e-6, 0.01, 0.3, 0.5, 0.8, 0.9999])
P = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])
M = np.array([1.0, -2.0, 0.5])
RATES = np.array([[-0.4, 0.3, 0.1], [2.0, -2.5, 0.5], [0.0, 0.0, 0.0]])
WORDS = np.array([12, 34], np.uint32)


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


def jit(formula):
    """The formula under JAX. These programs run once, so they are not worth optimising."""
    return jax.jit(functools.partial(formula, JAX), compiler_options=QUICK)


def finite(weights, values=None):
    values = np.arange(1, len(weights) + 1) if values is None else values
    return stats.rv_discrete(values=(values, np.divide(weights, np.sum(weights))))


def normal_mixture(m, t, w):
    w, parts = np.divide(w, np.sum(w)), stats.norm(m, np.power(t, -0.5))
    return SimpleNamespace(
        logpdf=lambda x: np.log(parts.pdf(x[..., None]) @ w),
        cdf=lambda x: parts.cdf(x[..., None]) @ w,
        ppf=lambda p: stats.norm.ppf(p, 0, 2),
    )


def ordered(cdf):
    return lambda m, cuts: finite(np.diff(cdf(np.array([-INF, *cuts, INF]) - m)))


# name: (the SciPy law, parameter sets)
SCALARS = {
    "dnorm": (lambda m, t: stats.norm(m, t**-0.5), [(1, 4), (-30, 1e-3)]),
    "dlnorm": (lambda m, t: stats.lognorm(t**-0.5, scale=np.exp(m)), [(1, 4), (-2, 0.3)]),
    "dt": (lambda m, t, k: stats.t(k, m, t**-0.5), [(1, 4, 4), (0, 0.1, 1), (-2, 1, 0.7), (0, 1, 500)]),
    "dnt": (lambda m, t, k: stats.nct(k, m * t**0.5, scale=t**-0.5), [(1, 4, 5), (-0.5, 1, 1.5), (4, 1, 40)]),
    "dlogis": (lambda m, r: stats.logistic(m, 1 / r), [(1, 4), (-3, 0.2)]),
    "ddexp": (lambda m, r: stats.laplace(m, 1 / r), [(1, 4), (-3, 0.2)]),
    "dunif": (lambda a, b: stats.uniform(a, b - a), [(0, 1), (-3, 100)]),
    "dbeta": (stats.beta, [(2, 3), (0.5, 0.8), (1, 1), (300, 2000)]),
    "dexp": (lambda r: stats.expon(scale=1 / r), [(2,), (0.01,)]),
    "dgamma": (lambda a, r: stats.gamma(a, scale=1 / r), [(3, 2), (0.1, 0.1), (1, 5), (2000, 7)]),
    "dgen.gamma": (lambda a, r, b: stats.gengamma(a, b, scale=1 / r), [(3, 2, 1.5), (0.5, 0.1, 0.7)]),
    "dweib": (lambda v, r: stats.weibull_min(v, scale=r ** (-1 / v)), [(3, 2), (0.5, 0.01), (1, 1)]),
    "dchisqr": (stats.chi2, [(1,), (7.5,)]),
    "dnchisqr": (stats.ncx2, [(3, 2), (0.8, 0.1), (10, 900)]),
    "df": (stats.f, [(3, 8), (1, 1.5)]),
    "dpar": (lambda a, c: stats.pareto(a, scale=c), [(3, 2), (0.5, 0.01)]),
    "dscaled.gamma": (lambda s, k: stats.f(k, 1, scale=s**-2), [(10, 2), (0.3, 1)]),
    "dinvgamma": (lambda a, s: stats.invgamma(a, scale=s), [(3, 2), (0.5, 0.1)]),
    "dgpz": (lambda a, r: stats.gompertz(r / a, scale=1 / a), [(0.1, 0.002), (2, 3)]),
    "dlog.logis": (lambda b, s: stats.fisk(b, scale=s), [(3, 2), (0.7, 40)]),
    "dinv.gauss": (lambda m, k: stats.invgauss(m / k, scale=k), [(3, 2), (0.5, 40)]),
    "dweib3": (lambda v, r, c: stats.weibull_min(v, c, r ** (-1 / v)), [(3, 2, 1), (2, 0.01, -1)]),
    "dgumbel": (lambda m, r: stats.gumbel_r(m, 1 / r), [(1, 1.5), (-3, 0.2)]),
    "dgev": (lambda m, s, e: stats.genextreme(-e, m, s), [(1, 2, 0.3), (-3, 0.5, -0.2), (1, 2, 0)]),
    "dgpar": (lambda m, s, e: stats.genpareto(e, m, s), [(0, 2, 0.3), (0, 0.5, -0.2), (0, 2, 0)]),
    "dgeom0": (lambda p: stats.geom(p, -1), [(0.21,), (0.93,)]),
    "dgeom1": (stats.geom, [(0.21,), (0.93,)]),
    "dnormmix": (normal_mixture, [([-1, 2], [1, 9], [3, 1]), ([0, 0], [0.1, 4], [1, 1])]),
    "dpick": (lambda p, a, b: finite([p, 1 - p], [a, b]), [(0.3, 5, 2), (0.9, -1, 0)]),
    "dwiener": (diffusion, [(1.5, 0.3, 0.4, 0.8), (0.7, 0.05, 0.8, -3), (2, 1, 0.45, 0)]),
    "dwieners": (lambda a, t, b, v, s: diffusion(a / s, t, b, v / s), [(0.12, 0.3, 0.55, 0.2, 0.1)]),
    "dbern": (stats.bernoulli, [(0.2,), (0.9,)]),
    "dbin": (lambda p, n: stats.binom(n, p), [(0.3, 7), (0.95, 40), (0.4, 5000)]),
    "dpois": (stats.poisson, [(0.3,), (7,), (2500,)]),
    "dnegbin": (lambda p, r: stats.nbinom(r, p), [(0.3, 2.5), (0.9, 0.4), (0.05, 30)]),
    "dbetabin": (lambda a, b, n: stats.betabinom(n, a, b), [(2, 3, 10), (0.5, 0.5, 60)]),
    "dhyper": (
        lambda n1, n2, m, psi: stats.nchypergeom_fisher(n1 + n2, n1, m, psi),
        [(10, 7, 8, 2.5), (60, 80, 30, 1), (5, 5, 9, 0.2)],
    ),
    "dcat": (finite, [([1, 0, 3, 2],), ([0, 0.5, 0.5, 0],)]),
    "dmstate": (lambda s, t, q: finite(linalg.expm(t * q)[s - 1]), [(1, 1.5, RATES), (2, 0.4, 3 * RATES)]),
    "dordered.logit": (ordered(special.expit), [(0.3, [-1, 0, 2]), (4, [-1, 0, 2])]),
    "dordered.probit": (ordered(special.ndtr), [(0.3, [-1, 0, 2]), (-2, [-1, 0.5, 1])]),
}
TRUNCATABLE = [name for name in SCALARS if DISTRIBUTIONS[name].log_cdf]


def subsets(w, k):
    members = np.array([x for x in itertools.product([0, 1], repeat=len(w)) if sum(x) == k])
    mass = np.prod(np.where(members, w, 1), axis=1)
    return SimpleNamespace(
        logpdf=lambda x: np.log(np.prod(np.where(x, w, 1)) / mass.sum()),
        rvs=lambda size, random_state: random_state.choice(members, size, p=mass / mass.sum()),
    )


def scaled_wishart(s, k):
    """By its definition as a mixture of Wishart laws, integrated one rate at a time."""
    law = functools.partial(stats.wishart, k + len(s) - 1)
    mixing = stats.gamma(0.5, scale=s**2)

    def logpdf(x):
        def factor(a, i):
            return (2 * k * a) ** ((k + len(s) - 1) / 2) * np.exp((0.5 - k * a) * x[i, i]) * mixing.pdf(a)[i]

        ends = 60 / (k * np.diag(x) + s**-2)
        parts = [integrate.quad(factor, 0, end, (i,), epsabs=0, epsrel=1e-11)[0] for i, end in enumerate(ends)]
        return law(np.eye(len(s))).logpdf(x) + np.log(parts).sum()

    def rvs(size, random_state):
        root = (2 * k * mixing.rvs((size, len(s)), random_state)) ** -0.5
        return law(np.eye(len(s))).rvs(size, random_state) * root[:, :, None] * root[:, None, :]

    return SimpleNamespace(logpdf=logpdf, rvs=rvs)


def random_walk(t, u):
    def rvs(size, random_state):
        difference = np.diff(np.eye(len(u)), axis=0)
        return random_state.normal(0, t**-0.5, (size, len(u) - 1)) @ np.linalg.pinv(difference).T

    return SimpleNamespace(logpdf=lambda x: stats.norm(0, t**-0.5).logpdf(np.diff(x)).sum(), rvs=rvs)


TRIANGLE = ([2, 3, 1, 3, 1, 2], [1, 2, 1, 0.5, 2, 0.5], [2, 2, 2])  # adj, weights and num
W = np.array([[0, 1, 2], [1, 0, 0.5], [2, 0.5, 0]])
POINTS = ([0, 1, 0.5], [0, 0.2, 1])


def intrinsic_car(adj, weights, num, t, *rest):
    q = t * (np.diag(W.sum(axis=1)) - W)
    differences = stats.multivariate_normal(cov=np.linalg.inv(q[:2, :2]))

    def rvs(size, random_state):
        x = np.c_[differences.rvs(size, random_state), np.zeros(size)]
        return x - x.mean(axis=1, keepdims=True)

    return SimpleNamespace(logpdf=lambda x: differences.logpdf(x[:2] - x[2]), rvs=rvs)


def process(correlation):
    return lambda m, x, y, t, *own: stats.multivariate_normal(
        m, correlation(np.hypot(x - x[:, None], y - y[:, None]), *own) / t
    )


def overlap(d, alpha):
    angle = 2 * np.arccos(np.minimum(d / alpha, 1))
    return (angle - np.sin(angle)) / np.pi


# name: (the SciPy law, one parameter set)
ARRAYS = {
    "dmulti": (lambda w, n: stats.multinomial(int(n), w / w.sum()), ([1, 4, 0.5, 2.5], 60)),
    "dsample": (subsets, ([1, 8, 0.5, 2, 3], 2)),
    "ddirch": (stats.dirichlet, ([0.6, 2, 5],)),
    "dmnorm": (lambda m, p: stats.multivariate_normal(m, np.linalg.inv(p)), (M, P)),
    "dmnorm.vcov": (stats.multivariate_normal, (M, P)),
    "dmt": (lambda m, p, k: stats.multivariate_t(m, np.linalg.inv(p), float(k)), (M, P, 3.5)),
    "dwish": (lambda r, k: stats.wishart(float(k), np.linalg.inv(r)), (P, 4.5)),
    "dinvwish": (lambda s, k: stats.invwishart(float(k), s), (P, 4.5)),
    "dscaled.wishart": (scaled_wishart, ([2, 5], 3)),
    "drw1": (random_walk, (4, [3, 4, 5, 6])),
    "car.normal": (intrinsic_car, (*TRIANGLE, 4)),
    "dcar_normal": (intrinsic_car, (*TRIANGLE, 4, 1, 1)),
    "car.proper": (
        lambda m, c, adj, num, v, t, gamma: stats.multivariate_normal(m, np.linalg.inv(np.eye(3) - gamma * W) * v / t),
        (M, TRIANGLE[1], TRIANGLE[0], TRIANGLE[2], [2, 2, 2], 4, 0.3),
    ),
    "spatial.exp": (process(lambda d, phi, kappa: np.exp(-((phi * d) ** kappa))), (M, *POINTS, 4, 0.7, 1.5)),
    "spatial.disc": (process(overlap), (M, *POINTS, 4, 1.1)),
}


UNTABLED = ("dflat", "dinterval", "dround", "car.l1")  # they have no draws to compare


def array_record(name):
    return car.bound(DISTRIBUTIONS[name], arrays(*ARRAYS[name][1]))


def arrays(*values):
    return [np.array(value, float) for value in values]


def reference_density(law, x):
    return law.logpmf(x) if hasattr(law, "logpmf") else law.logpdf(x)


@functools.cache
def scalar_case(name):
    """The record, one law per parameter set, the sets stacked, and quantiles with one column per set."""
    make, sets = SCALARS[name]
    laws = [make(*one) for one in sets]
    points = np.stack([law.ppf(LEVELS) for law in laws], axis=-1).astype(float)
    return DISTRIBUTIONS[name], laws, arrays(*zip(*sets, strict=True)), points


def by_column(laws, x, method):
    return np.stack([method(law, column) for law, column in zip(laws, x.T, strict=True)], axis=-1)


def draw(record, parameters, count=DRAWS):
    spread = [np.broadcast_to(value, (count, *value.shape)) for value in parameters]
    return np.asarray(jit(lambda xp, words, *p: record.draw(xp, RandomStream.from_words(words), *p))(WORDS, *spread))


def follows(x, cdf):
    """The Dvoretzky-Kiefer-Wolfowitz bound at level 1e-5, which also holds for counts."""
    values, counts = np.unique(x, return_counts=True)
    return np.max(np.abs(np.cumsum(counts) / len(x) - cdf(values))) < np.sqrt(np.log(2e5) / (2 * len(x)))


def value_and_slopes(formula, values, moving):
    """An elementwise formula under JAX, and its gradients in the values at the `moving` positions."""

    def run(xp, *values):
        def part(*some):
            return formula(xp, *{**dict(enumerate(values)), **dict(zip(moving, some, strict=True))}.values())

        result, pull = jax.vjp(part, *(values[i] for i in moving))
        return result, pull(xp.ones_like(result))

    return jit(run)(*values)


def check_formula(formula, values, moving, expected, rtol=1e-8):
    """Values under both backends, and JAX's gradients against NumPy's differences along a random direction."""
    result, slopes = value_and_slopes(formula, values, moving)
    np.testing.assert_allclose(formula(NUMPY, *values), expected, rtol, 1e-10)
    np.testing.assert_allclose(result, expected, rtol, 1e-10)
    for i, slope in zip(moving, slopes, strict=True):
        step = np.random.default_rng(i).uniform(0.5, 1, values[i].shape) * values[i] * 1e-7
        if np.array_equal(values[i], values[i].T):
            step = (step + step.T) / 2
        up, down = (formula(NUMPY, *values[:i], values[i] + sign * step, *values[i + 1 :]) for sign in (1, -1))
        change = np.where(np.isfinite(expected), up - down, 0).sum() / 2
        np.testing.assert_allclose(np.sum(slope * step), change, 1e-3, 1e-10, err_msg=f"argument {i}")


def smooth_arguments(record, rigid):
    domains = [record.values, *(parameter.domain for parameter in record.parameters)]
    return [i for i, domain in enumerate(domains) if not domain.whole and i - 1 not in rigid]


def test_every_distribution_has_a_case():
    assert {d.name for d in DISTRIBUTIONS.values()} == {*SCALARS, *ARRAYS, *UNTABLED}
    assert DISTRIBUTIONS["dbinom"] is DISTRIBUTIONS["dbin"]


@pytest.mark.parametrize("name", SCALARS)
def test_scalar_density(name):
    record, laws, parameters, x = scalar_case(name)
    moving = [1] if name == "dpick" else smooth_arguments(record, record.rigid)
    x = x + 0.01 if name == "ddexp" else x  # off the kink at the median
    check_formula(record.log_density, [x, *parameters], moving, by_column(laws, x, reference_density))


@pytest.mark.parametrize("name", TRUNCATABLE)
def test_tails(name):
    record, laws, parameters, x = scalar_case(name)
    x = x[1:-1] if name in ("dunif", "dpar") else x  # a difference step is too coarse so near a bound
    x = np.concatenate([x, np.broadcast_to([[-INF], [-2.5], [INF]], (3, len(laws)))])
    expected = [by_column(laws, x, lambda law, x, side=side: getattr(law, side)(x)) for side in ("cdf", "sf")]
    if name == "dhyper":  # SciPy subtracts from 1, or sums to just below it
        expected = [np.where(p < 1e-12, 0, p) for p in expected]
    values, moving = [x, *parameters], smooth_arguments(record, record.rigid_cdf)
    np.testing.assert_allclose(np.exp(record.log_cdf(NUMPY, *values)), expected[0], 1e-7, 1e-15)
    np.testing.assert_allclose(np.exp(record.log_survival(NUMPY, *values)), expected[1], 1e-7, 1e-14)

    def mixed(xp, x, *parameters):
        log_p, log_q = both_tails(xp, record, xp.where(np.isinf(values[0]), values[0], x), *parameters)
        return log_p - 0.5 * log_q

    reference = np.log(expected[0]) - 0.5 * np.log(expected[1])
    check_formula(mixed, [np.where(np.isinf(x), 0, x), *parameters], moving, reference, 1e-6)


@pytest.mark.parametrize("name", TRUNCATABLE)
def test_quantiles(name):
    record, laws, parameters, x = scalar_case(name)
    levels = np.array([0, *LEVELS, 1, 1.5])[:, None]
    found = record.quantile(NUMPY, levels, *parameters)
    np.testing.assert_allclose(found[1:-2], x, 1e-7, 1e-10)
    np.testing.assert_array_equal(found[[0, -2]].T, [law.support() for law in laws])
    assert np.isnan(found[-1]).all()


@pytest.mark.parametrize("name", ["dnorm", "dgamma"])
def test_quantiles_have_gradients(name):
    record, _, parameters, x = scalar_case(name)
    check_formula(record.quantile, [LEVELS[1:-1, None], *parameters], range(len(parameters) + 1), x[1:-1], 1e-7)


@pytest.mark.parametrize("name", SCALARS)
def test_scalar_draws(name):
    record, laws, parameters, _ = scalar_case(name)
    x = draw(record, parameters)
    assert all(follows(column, law.cdf) for law, column in zip(laws, x.T, strict=True))
    assert np.isfinite(checked_log_density(NUMPY, record, x[:200], *parameters)).all()


def test_the_draw_check_rejects_a_wrong_sampler():
    gamma = DISTRIBUTIONS["dgamma"]
    wrong = replace(gamma, draw=lambda xp, noise, a, r: gamma.draw(xp, noise, a + 1 / 3, r))
    assert not follows(draw(wrong, arrays(3, 2)), stats.gamma(3, scale=0.5).cdf)


@pytest.mark.parametrize("name", ARRAYS)
def test_array_density_and_draws(name):
    record, parameters = array_record(name), arrays(*ARRAYS[name][1])
    law = ARRAYS[name][0](*parameters)
    reference = law.rvs(size=DRAWS, random_state=np.random.default_rng(0)).astype(float)
    assert record.shape(*(value.shape for value in parameters)) == reference.shape[1:]
    expected = [reference_density(law, x) for x in reference[:2]]
    moving = [i for i in smooth_arguments(record, record.rigid) if i or record.rank < 2]
    check_formula(record.log_density, [reference[:2], *parameters], moving, expected)

    x = draw(record, parameters)
    assert np.isfinite(checked_log_density(NUMPY, record, x, *parameters)).all()
    size = reference[0].size
    directions = np.hstack([np.eye(size), np.random.default_rng(1).integers(-3, 4, (size, 4))])
    ours, theirs = (np.round(v.reshape(DRAWS, size) @ directions, 9) for v in (x, reference))
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue.min() > 1e-5


@pytest.mark.parametrize("name", [*SCALARS, *ARRAYS])
def test_starts_and_single_precision(name):
    record = DISTRIBUTIONS[name] if name in SCALARS else array_record(name)
    parameters = scalar_case(name)[2] if name in SCALARS else [v[None] for v in arrays(*ARRAYS[name][1])]
    centre, spread = record.start(NUMPY, *parameters)
    expected = checked_log_density(NUMPY, record, centre, *parameters)
    assert np.isfinite(expected).all() and expected.shape == parameters[0].shape[:1]
    assert np.isfinite(np.broadcast_to(spread, centre.shape)).all()

    def density(xp, x, *parameters):
        return checked_log_density(xp, record, x, *parameters)

    def others(words, x, *parameters):
        noise = RandomStream.from_words(words)
        cut = draw_between(JAX, noise, record, x, None, *parameters) if record.log_cdf else x
        return record.draw(JAX, noise, *parameters), cut, record.start(JAX, *parameters)[0]

    with jax.enable_x64(False):
        values = [value.astype(np.float32) for value in (centre, *parameters)]
        np.testing.assert_allclose(jit(density)(*values), expected, 2e-3, 2e-3)
        for result in jax.eval_shape(others, WORDS, *values):
            assert (result.shape, result.dtype) == (centre.shape, np.float32)


def test_starts_are_moderate():
    assert DISTRIBUTIONS["dgamma"].start(NUMPY, *arrays(0.001, 0.001))[0] == 1
    counts, _ = DISTRIBUTIONS["dmulti"].start(NUMPY, *arrays([[0, 1, 1, 1], [0, 0, 0, 0], [5, 0, 1, 0]], [5, 0, 1]))
    np.testing.assert_array_equal(counts, [[0, 2, 2, 1], [0, 0, 0, 0], [1, 0, 0, 0]])
    np.testing.assert_allclose(DISTRIBUTIONS["dwish"].start(NUMPY, *arrays(P, 4))[0], 4 * np.linalg.inv(P))


EDGES = [
    ("dbern", [0, 1, 1, 0], ([0, 1, 0, 1],), [0, 0, -INF, -INF]),
    ("dpois", [0, 1], (0,), [0, -INF]),
    ("dbin", [0, 0, 5, 4], ([0.3, 0, 1, 1], [0, 5, 5, 5]), [0, 0, 0, -INF]),
    ("dnegbin", [0, 0, 2, 2], ([1, 0.3, 1, 0.3], [2, 0, 2, 0]), [0, 0, -INF, -INF]),
    ("dmulti", [[0, 0], [0, 3], [1, 2]], ([[0, 0], [0, 2], [0, 2]], [0, 3, 3]), [0, 0, -INF]),
    ("dcat", 1, ([3],), 0),
    ("dexp", 0, (2,), np.log(2)),
    ("dgamma", 0, ([0.5, 1, 2], 3), [INF, np.log(3), -INF]),
    ("dbeta", [0, 1], (1, 1), [0, 0]),
    ("ddirch", [0.3, 0, 0.7], ([2, 0, 3],), stats.beta(2, 3).logpdf(0.3)),
    ("dnchisqr", 1.5, (3, 0), stats.chi2(3).logpdf(1.5)),
    ("dordered.probit", 2, (0, [40, 41]), stats.norm.logsf(40)),
    ("dsample", [[1, 0, 1], [1, 1, 0]], ([2, 0, 1], 2), [0, -INF]),
    ("dflat", [3, -1e30], (), [0, 0]),
]


@pytest.mark.parametrize(("name", "x", "parameters", "expected"), EDGES, ids=[edge[0] for edge in EDGES])
def test_edges(name, x, parameters, expected):
    record, values = DISTRIBUTIONS[name], arrays(x, *parameters)
    result, slopes = value_and_slopes(record.log_density, values, smooth_arguments(record, record.rigid))
    np.testing.assert_allclose(record.log_density(NUMPY, *values), expected, atol=1e-12)
    np.testing.assert_allclose(result, expected, atol=1e-12)
    assert all(np.isfinite(slope).all() for slope in slopes)


@pytest.mark.parametrize(
    ("name", "parameters", "point"),
    [("dpois", (0,), 0), ("dbin", (0, 5), 0), ("dbin", (1, 5), 5), ("dbin", (0.3, 0), 0), ("dnegbin", (0.3, 0), 0)],
)
def test_point_masses_have_steps_for_tails(name, parameters, point):
    record, parameters = DISTRIBUTIONS[name], arrays(*parameters)
    np.testing.assert_array_equal(record.log_cdf(NUMPY, point + np.array([-1, 0, 1]), *parameters), [-INF, 0, 0])
    assert record.quantile(NUMPY, 0.4, *parameters) == point


@pytest.mark.parametrize(("name", "parameters"), [("dpois", ([0, 2],)), ("dbin", ([0, 1, 0.3], [5, 5, 0]))])
def test_truncated_point_masses_have_finite_gradients(name, parameters):
    def mass(xp, *parameters):
        return log_mass(xp, DISTRIBUTIONS[name], 0.0, 3.0, *parameters)

    result, (slope,) = value_and_slopes(mass, arrays(*parameters), [0])
    assert result[0] == -INF and np.isfinite(slope).all()


def log_integral(law, lower, upper):
    top = max(law.logpdf([lower, upper]), key=lambda value: np.nan_to_num(value, nan=-INF))
    return top + np.log(integrate.quad(lambda x: np.exp(law.logpdf(x) - top), lower, upper, epsabs=0)[0])


# name, parameters, and intervals. Most have a mass that underflows, or that 1 - F cannot hold.
INTERVALS = [
    ("dnorm", (0, 1), [(40, INF), (-41, -40), (-1, 2), (-INF, INF), (1000, 1000.001)]),
    ("dlnorm", (0, 1e4), [(1.6, 2), (0.9, 1.1)]),
    ("dexp", (2,), [(900, INF), (1e-30, 2e-30)]),
    ("dweib", (2, 3), [(30, INF), (1e-30, 2e-30), (0.2, 1)]),
    ("dgamma", (3, 2), [(800, INF), (1e-120, 2e-120), (0.5, 4)]),
    ("dbeta", (400, 3), [(0.001, 0.1), (0.99, 1)]),
    ("dt", (0, 1, 300), [(400, INF), (0, 3), (-500, -450)]),
    ("dpois", (3,), [(300, INF), (0, INF), (1, 4)]),
]


@pytest.mark.parametrize(("name", "parameters", "intervals"), INTERVALS, ids=[case[0] for case in INTERVALS])
def test_truncation(name, parameters, intervals):
    record, law = DISTRIBUTIONS[name], SCALARS[name][0](*parameters)
    lower, upper = np.array(intervals, float).T
    parameters = arrays(*parameters)

    def reference(a, b):
        if record.values.whole:
            return special.logsumexp(law.logpmf(np.arange(a + 1, min(b, 2000) + 1)))
        if a == -INF:
            return 0.0
        return np.log(law.sf(a)) if b == INF and law.sf(a) > 1e-100 else log_integral(law, a, b)

    def mass(xp, *parameters):
        return log_mass(xp, record, lower, upper, *parameters)

    moving = [i - 1 for i in smooth_arguments(record, record.rigid_cdf) if i]
    check_formula(mass, parameters, moving, [reference(*interval) for interval in intervals], 1e-7)

    def sample(xp, words, lower, *parameters):
        return draw_between(xp, RandomStream.from_words(words), record, lower, upper, *parameters)

    x = np.asarray(jit(sample)(WORDS, np.tile(lower, (DRAWS // 2, 1)), *parameters))
    assert ((x > lower) & (x <= upper)).all()
    for column, a, whole in zip(x.T, lower, mass(NUMPY, *parameters), strict=True):
        assert follows(column, lambda x, a=a, w=whole: np.exp(log_mass(NUMPY, record, a, x, *parameters) - w))


def test_a_vague_gamma_can_be_truncated():
    gamma, law, parameters = DISTRIBUTIONS["dgamma"], stats.gamma(0.001, scale=1000), arrays(0.001, 0.001)
    assert log_mass(NUMPY, gamma, 0.01, 100.0, *parameters) == pytest.approx(np.log(law.sf(0.01) - law.sf(100)))
    assert gamma.quantile(NUMPY, 0.99, *parameters) == pytest.approx(law.ppf(0.99))


def test_blank_and_empty_bounds():
    normal, standard = DISTRIBUTIONS["dnorm"], arrays(0, 1)
    assert log_mass(NUMPY, normal, None, None, *standard) == 0
    assert log_mass(NUMPY, normal, 1.0, None, *standard) == pytest.approx(stats.norm.logsf(1))
    assert log_mass(NUMPY, normal, None, 1.0, *standard) == pytest.approx(stats.norm.logcdf(1))
    assert log_mass(NUMPY, normal, 2.0, 1.0, *standard) == -INF

    def sample(xp, lower):
        noise = RandomStream.from_words(WORDS)
        bounds = (lower, None), (None, -lower), (lower, -lower)
        return [draw_between(xp, noise, normal, *pair, *standard) for pair in bounds]

    above, below, empty = jit(sample)(np.zeros(DRAWS))
    assert follows(above, stats.halfnorm.cdf) and follows(-below, stats.halfnorm.cdf)
    assert np.isnan(empty).all()


@pytest.mark.parametrize("name", ["dnorm", "dlnorm", "dmnorm", "dmnorm.vcov"])
def test_normal_forms(name):
    record = DISTRIBUTIONS[name]
    parameters = arrays(M, P) if record.rank else arrays(0.5, 3)
    x = np.array([[0.3, 1, 2], [1, 0.1, 4]])
    residual, precision = record.normal_form(NUMPY, x, *parameters)
    normal = DISTRIBUTIONS["dmnorm" if record.rank else "dnorm"].log_density(NUMPY, residual, 0 * M, precision)
    jacobian = -np.log(x) if name == "dlnorm" else 0
    np.testing.assert_allclose(record.log_density(NUMPY, x, *parameters), normal + jacobian)


@pytest.mark.parametrize("name", ["dt", "ddexp"])
def test_scale_mixtures_keep_their_law(name):
    """Drawing the factor given the residual, then a residual given the factor, must leave the law as it was."""
    record, one = DISTRIBUTIONS[name], SCALARS[name][1][0]
    law, parameters = SCALARS[name][0](*one), arrays(*one)

    def step(xp, x):
        noise = RandomStream.from_words(WORDS)
        residual, precision = record.normal_form(xp, x, *parameters)
        factor = record.mixing(xp, noise, residual, *parameters)
        return x - residual + noise.normal(x.shape) / xp.sqrt(factor * precision), factor

    x = law.rvs(50_000, np.random.default_rng(0))
    x[0] = parameters[0]
    moved, factor = jit(step)(x)
    assert follows(moved, law.cdf) and 0 < factor[0] < INF


@pytest.mark.parametrize(
    ("name", "t", "other", "expected"),
    [
        ("dinterval", [0, 1, 1.5, 2, 9], [1, 2], [0, 0, 1, 1, 2]),
        ("dinterval", [1, 1.5, 2.5, 9], [1, 1, 3, 2, INF], [0, 2, 2, 4]),
        ("dround", [0.5, 1.5, 2.5, -0.26, 15, 25, 35], [0, 0, 0, 1, -1, -1, -1], [0, 2, 2, -0.3, 20, 20, 40]),
    ],
)
def test_indicators(name, t, other, expected):
    record, (t, other, x) = DISTRIBUTIONS[name], arrays(t, other, expected)

    def everything(xp, t, other, x):
        densities = [record.log_density(xp, y, t, other) for y in (x, x + 1)]
        return record.draw(xp, None, t, other), *densities, *record.interval(xp, x, other)

    for implied, right, wrong, lower, upper in (everything(NUMPY, t, other, x), jit(everything)(t, other, x)):
        np.testing.assert_allclose(implied, x)
        assert (right == 0).all() and (wrong == -INF).all() and ((lower < t) & (t <= upper)).all()
        for end, inward in ((lower, 1e-6), (upper, -1e-6)):
            for step, inside in ((inward, True), (-inward, False)):
                found = record.log_density(NUMPY, x, np.asarray(end) + step, other) == 0
                assert (found == inside)[np.isfinite(end)].all()


class Symbol:
    """An array that allows the symbolic operators and nothing else."""

    __array_ufunc__ = __eq__ = __bool__ = None

    def __init__(self, value):
        self.value = value

    def __getitem__(self, key):
        return Symbol(self.value[..., key[1]])


def on_symbols(function):
    return lambda *values: Symbol(function(*(v.value if isinstance(v, Symbol) else v + 0 for v in values)))


for operator in ["add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "lt", "le", "gt", "ge"]:
    setattr(Symbol, f"__{operator}__", on_symbols(lambda a, b, o=operator: getattr(np.asarray(a), f"__{o}__")(b)))
VOCABULARY = """log log1m log1p exp sqrt square abs power lgamma softplus times equal where minimum maximum floor total
pick logdet inverse quadratic inner spread arccos"""


@pytest.mark.parametrize("name", [name for name in (*SCALARS, *ARRAYS) if DISTRIBUTIONS[name].symbolic])
def test_symbolic_formulas_keep_to_the_vocabulary(name):
    record = DISTRIBUTIONS[name]
    words = {word: on_symbols(getattr(NUMPY, word)) for word in VOCABULARY.split()}
    xp = SimpleNamespace(length=lambda v: v.value.shape[-1], **words)
    xp.call = lambda function, *values: Symbol(function.compute(NUMPY, *(v.value for v in values)))
    parameters = scalar_case(name)[2] if name in SCALARS else arrays(*ARRAYS[name][1])
    values = [record.start(NUMPY, *parameters)[0], *parameters]
    symbols = [Symbol(value) for value in values]
    np.testing.assert_array_equal(record.log_density(xp, *symbols).value, record.log_density(NUMPY, *values))
    assert all(condition.holds(xp, *symbols[1:]).value.all() for condition in record.conditions)
    assert record.bounds is None or len(record.bounds(xp, *symbols[1:])) == 2
    assert record.normal_form is None or len(record.normal_form(xp, *symbols)) == 2


def test_shapes_that_clash():
    with pytest.raises(ValueError, match="length 2"):
        DISTRIBUTIONS["dmnorm"].shape((2,), (3, 3))
    with pytest.raises(ValueError, match="square"):
        DISTRIBUTIONS["dwish"].shape((2, 3), ())
    with pytest.raises(ValueError, match="one length"):
        DISTRIBUTIONS["dnormmix"].shape((2,), (2,), (3,))
