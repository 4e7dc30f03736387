import re

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.backend.compile import compile_only, precision_scope


def factorised(m):
    lower = jnp.linalg.cholesky(m)
    solved = jax.scipy.linalg.solve_triangular(lower, m, lower=True)
    return lower, solved, jnp.linalg.inv(m), jnp.linalg.eigvalsh(m), jnp.abs(jnp.linalg.qr(m)[1])


def test_lapack_gets_one_matrix_at_a_time_and_gives_the_same_results():
    x = np.random.default_rng(0).normal(size=(2, 3, 7, 9))
    stack = x @ x.mT

    def both(m):
        return jax.vmap(factorised)(m), factorised(m[0, 0])

    with precision_scope("float64"):
        program = compile_only(both, stack)
        results, alone = jax.device_get(program(stack))
    calls = [line for line in program.as_text().splitlines() if 'custom_call_target="lapack_' in line]
    assert calls
    assert not any(re.search(r"f64\[\d+,\d+,\d+", line) for line in calls)
    lower = np.linalg.cholesky(stack)
    expected = lower, lower.mT, np.linalg.inv(stack), np.linalg.eigvalsh(stack), np.abs(np.linalg.qr(stack)[1])
    for result, single, right in zip(results, alone, expected, strict=True):
        np.testing.assert_allclose(result, right, atol=1e-9)
        np.testing.assert_allclose(single, right[0, 0], atol=1e-9)
