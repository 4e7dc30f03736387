"""The host's namespace for formulas."""

import numpy as np
import pytest
import scipy.special

from jaxgibbs.library.backend import NUMPY


@pytest.mark.parametrize("x", [5e-300, 1e-3, 0.5, 1.0, 2.0, 3, 7.3, 1e8, 1e304, 1e308, 0.0, -1.0, -2.5, np.inf, np.nan])
@pytest.mark.parametrize("shape", [(), (1,), (3, 1), (0, 1), (2,)])
def test_lgamma_is_the_same_for_scalars_and_vectors(x, shape):
    values = np.full(shape, x)
    np.testing.assert_allclose(NUMPY.lgamma(values), scipy.special.gammaln(values), rtol=1e-14, strict=True)
