"""Users' functions stay current, refits keep nothing, a fork never hangs, and JAX's errors are explained."""

import gc
import logging
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgibbs as jg
from jaxgibbs.backend.compile import compiled, precision_scope
from jaxgibbs.backend.guard import explaining

QUICK = {"seed": 1, "draws": 20, "warmup": 40, "chains": 2, "progress": False, "check_convergence": False}


def mean(fit, name):
    return float(fit["posterior"][name].mean())


def calling(host, **options):
    return lambda x: jax.pure_callback(
        lambda v: host(np.asarray(v)), jax.ShapeDtypeStruct(x.shape, x.dtype), x, **options
    )


def test_a_callback_runs_in_float64_and_is_the_models_own():
    whole = {"vmap_method": "expand_dims"}
    for host, root, options in ((np.sqrt, 9, whole), (np.exp, np.log(3), whole), (np.square, 3**0.5, {})):
        code = "model { y ~ dnorm(f(m), 1.0E6)  m ~ dunif(0, 20)  d <- f(x) + 0 * m }"
        model = jg.Model(code, {"y": 3, "x": 0.1}, functions={"f": calling(host, **options)})
        fit = model.sample(monitor=["m", "d"], **QUICK)
        assert mean(fit, "m") == pytest.approx(root, abs=0.01)
        assert mean(fit, "d") == pytest.approx(host(0.1), rel=1e-14)


def test_a_function_of_vectors_without_a_gradient_is_found_out():
    def norm(v):
        return jax.pure_callback(np.linalg.norm, jax.ShapeDtypeStruct((), v.dtype), v)

    assert not jg.function(norm, ranks=[1]).continuous
    assert jg.function(lambda v: jnp.linalg.norm(v), ranks=[1]).continuous


def test_a_model_keeps_the_version_of_a_function_that_it_was_built_with():
    scale = [1.0]
    f = jg.function(lambda x: scale[0] * x)
    dshifted = jg.distribution(lambda x, m: -0.5 * (x - m - scale[0]) ** 2)
    code = "model { y ~ dshifted(f(a) + f(1))  a ~ dunif(0, 1) }"
    models = {}
    for scale[0] in (1.0, 2.0):
        models[scale[0]] = jg.Model(code, {"y": 0}, functions={"f": f}, distributions={"dshifted": dshifted})
    scale[0] = 3.0
    for built, model in models.items():
        assert float(model.log_density({"a": 0.5})) == pytest.approx(-0.5 * (2.5 * built) ** 2)


def test_refits_keep_no_programs():
    code = "model { for (i in 1:5) { y[i] ~ dnorm(f(m), 1) }  m ~ dnorm(f(0), 0.1) }"

    def objects_after(fits):
        for _ in range(fits):
            model = jg.Model(code, {"y": np.arange(5)}, functions={"f": lambda x: 2 * x})
            model.predict(model.sample(**QUICK), seed=1)
            model.optimize()
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(2)
    assert objects_after(3) - before < 600  # one traced program has thousands


FORKING = """
import multiprocessing, warnings, jax
warnings.simplefilter("ignore")

def job(_):
    import jaxgibbs as jg
    model = jg.Model("model { y ~ dnorm(m, 1)  m ~ dnorm(0, 1) }", {"y": 1})
    for call in (model.sample, model.optimize, model.simulate, lambda: model.log_density({"m": 0.0})):
        try:
            call()
        except jg.ModelError as error:
            assert "spawn" in str(error)
        else:
            raise AssertionError(call)

def in_a_fork():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(job, (0,)).get(120)

jax.numpy.ones(3).block_until_ready()
in_a_fork()  # which is the first to import jaxgibbs
import jaxgibbs.model
in_a_fork()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_fork_of_a_process_that_used_jax_is_refused():
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_nan_below_a_long_recursion_is_named():
    code = """model { r ~ dbin(p, 20)  p ~ dbeta(1, 1)
      for (k in 1:2) { alive[k, 1] <- 1   for (t in 2:90) { alive[k, t] <- alive[k, t - 1] * (1 - p / k) } }
      gain <- log(sum(alive[2, ]) - 100) }"""
    with pytest.raises(jg.SamplingError, match="gain is not a number"):
        jg.Model(code, {"r": 4}).sample(**QUICK)


def test_the_guard_explains_what_jax_raises(caplog):
    def failing(v):
        raise RuntimeError("the solver gave up")

    def run(function):
        with explaining(), precision_scope():
            return np.asarray(compiled(function, np.ones(2))(np.ones(2)))

    with caplog.at_level(logging.CRITICAL), pytest.raises(jg.SamplingError, match=r"callback.*the solver gave up"):
        run(calling(failing))
    with pytest.raises(jg.ModelError, match="not enough memory"):
        run(lambda x: jnp.full(2**50, x[0]))
    with pytest.raises(jg.ModelError, match="JAX failed with TypeError"):
        run(lambda x: x @ jnp.ones(3))
    with pytest.raises(KeyError), explaining():
        raise KeyError("not JAX's")
