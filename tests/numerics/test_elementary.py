"""The arithmetic exp and log, against NumPy."""

import jax
import numpy as np
import pytest
import scipy.special

from jaxgibbs.numerics import elementary

RNG = np.random.default_rng(1)
SMALL = RNG.normal(size=20_000) * 10.0 ** RNG.uniform(-300, 0, 20_000)
WIDE = np.r_[RNG.uniform(-708.3, 709.7, 20_000), RNG.normal(size=20_000), SMALL]
POSITIVE = np.r_[np.exp(WIDE), 1 + SMALL / 10, np.finfo(float).tiny, np.finfo(float).max]
EDGES = np.array([0.0, -0.0, 1, -1, -2, 710, -760, 1e300, -1e300, np.inf, -np.inf, np.nan])
CASES = {
    "exp": (np.exp, WIDE, np.exp),
    "log": (np.log, POSITIVE, lambda x: 1 / x),
    "log1p": (np.log1p, np.r_[POSITIVE, SMALL / 10, RNG.uniform(-1, 1, 20_000)], lambda x: 1 / (1 + x)),
    "logistic": (scipy.special.expit, WIDE, lambda x: scipy.special.expit(x) * scipy.special.expit(-x)),
    "softplus": (lambda x: np.logaddexp(x, 0), WIDE[WIDE > -707], scipy.special.expit),
}


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("name", CASES)
def test_values_are_good_to_a_few_units_in_the_last_place(name):
    exact, x, _ = CASES[name]
    np.testing.assert_allclose(jax.jit(getattr(elementary, name))(x), exact(x), rtol=8e-16, atol=0)


@pytest.mark.parametrize("name", CASES)
def test_zeros_infinities_and_invalid_arguments(name):
    np.testing.assert_allclose(jax.jit(getattr(elementary, name))(EDGES), CASES[name][0](EDGES), rtol=8e-16, atol=0)


@pytest.mark.parametrize("name", CASES)
def test_slopes(name):
    x, function = np.linspace(0.1, 3, 9), getattr(elementary, name)
    np.testing.assert_allclose(jax.grad(lambda x: function(x).sum())(x), CASES[name][2](x), rtol=1e-14)


def test_whole_values_are_exact():
    assert not np.asarray(elementary.log(np.ones(8))).any()
    assert (np.asarray(elementary.exp(np.zeros(8))) == 1).all()


@pytest.mark.parametrize("x", [-1000.0, -30.0, -1.0, 0.0, 2.0, 30.0, 1000.0])
@pytest.mark.parametrize("size", [1, 4])
def test_the_curvature_of_softplus_keeps_its_precision(x, size):
    curvature = jax.hessian(lambda x: elementary.softplus(x).sum())(np.full(size, x))[0, 0]
    np.testing.assert_allclose(curvature, scipy.special.expit(x) * scipy.special.expit(-x), rtol=1e-14)
