"""`Model.sample` and what it puts in a fit."""

import copy
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import jaxgibbs as jg

QUIET = {"progress": False, "check_convergence": False}
LAKES = """model {
  for (i in 1:N) { y[i] ~ dnorm(u[lake[i]], 4) }
  for (j in 1:3) { u[j] ~ dnorm(0, 0.1); ratio[j] <- exp(u[j]) }
}"""
TABLE = pd.DataFrame({"lake": ["George", "Hancock", "Oklawaha"] * 2, "y": [1.0, 2, 3, 1.2, None, 2.9]})


@pytest.fixture(scope="module")
def model():
    return jg.Model(LAKES, [TABLE, {"N": 6}])


@pytest.fixture(scope="module")
def fit(model):
    return model.sample(300, 10, seed=1, **QUIET)


def test_the_fit_records_how_it_was_made(model, fit):
    wanted = {"model": LAKES, "draws": 300, "warmup": 10, "chains": 4, "thin": 1, "seed": 1, "precision": "float64"}
    assert wanted.items() <= fit.attrs.items()
    assert (fit.attrs["stopped"], fit.attrs["inference_library_version"]) == ("complete", jg.__version__)
    assert model.code == LAKES


def test_a_fresh_seed_is_recorded_and_repeats_the_run(model):
    first, second = (model.sample(5, 0, **QUIET) for _ in range(2))
    assert first.attrs["seed"] != second.attrs["seed"]
    assert model.sample(5, 0, seed=first.attrs["seed"], **QUIET)["posterior"].equals(first["posterior"])


def test_the_fit_holds_the_data_and_cannot_change_the_models(fit):
    np.testing.assert_array_equal(fit["observed_data"]["y"], TABLE["y"])
    assert set(fit["constant_data"].data_vars) == {"lake", "N"}
    with pytest.raises(ValueError, match="read-only"):
        fit["observed_data"]["y"].values[0] = 9


def test_fits_share_no_attributes(model, fit):
    other = model.sample(300, 10, seed=1, **QUIET)
    other["posterior"]["chain"].attrs["note"] = "mine"
    assert not fit["posterior"]["chain"].attrs


def test_text_levels_label_the_rows(fit):
    rows = list(jg.summary(fit, ["u", "ratio"]).index)
    assert rows == [f"{name}[{lake}]" for name in ("u", "ratio") for lake in ("George", "Hancock", "Oklawaha")]


def test_arviz_reads_the_fit(fit, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        import arviz as az
    assert "u[George]" in az.summary(fit, var_names=["u"]).index
    fit.to_netcdf(str(tmp_path / "fit.nc"), engine="h5netcdf")
    assert jg.load(tmp_path / "fit.nc")["posterior"].equals(fit["posterior"])
    assert fit.sel(chain=[1, 2])["posterior"].sizes["chain"] == 2


def test_the_log_likelihood_serves_loo_and_grows_with_the_fit(model):
    import arviz as az

    fit = model.sample(200, 10, seed=1, monitor="ratio", log_likelihood=True, **QUIET)
    fit = model.extend(fit, 100, **QUIET)
    assert fit["log_likelihood"]["y"].shape[:2] == (4, 300)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # five observations give large Pareto k
        assert np.isfinite(az.loo(fit, pointwise=True).pareto_k).all()


def test_a_model_without_unknowns():
    fit = jg.Model("model { s <- sum(x); y ~ dnorm(s, 1) }", {"x": [1, 2], "y": 0}).sample(5, 5, progress=False)
    assert (fit["posterior"]["s"].values == 3).all()


def test_the_gradient_samplers_statistics_have_their_own_types():
    code = "model { for (i in 1:3) { y[i] ~ dpois(exp(a + b * i)) }; a ~ dnorm(0, 1); b ~ dnorm(0, 1) }"
    stats = jg.Model(code, {"y": [1, 3, 6]}).sample(20, 100, seed=1, **QUIET)["sample_stats"]
    assert stats["diverging"].dtype == bool
    assert stats["n_steps"].dtype.kind == "i"
    assert (stats["n_steps"].values >= 1).all()


def test_warnings_point_at_the_users_call(model):
    with pytest.warns(jg.ConvergenceWarning) as caught:
        model.sample(5, 0, progress=False)
    assert caught[0].filename == __file__


def test_a_bad_fit_names_an_improper_prior():
    model = jg.Model("model { a ~ dflat(); y ~ dnorm(step(a), 1) }", {"y": 1})
    with pytest.warns(jg.ConvergenceWarning, match="prior of a is improper"):
        model.sample(seed=1, progress=False)


def test_a_model_pickles_and_copies(model, fit):
    again = pickle.loads(pickle.dumps(model))
    assert again.sample(300, 10, seed=1, **QUIET)["posterior"].equals(fit["posterior"])
    assert copy.copy(model) is copy.deepcopy(model) is model


def test_new_data_makes_a_new_model(model, fit):
    moved = model.with_data({"y": TABLE["y"] + 10}).sample(300, 10, seed=1, **QUIET)["posterior"]["u"]
    precision = np.array([8, 4, 8])
    shift = (moved - fit["posterior"]["u"]).mean(["chain", "draw"])
    np.testing.assert_allclose(shift, 10 * precision / (precision + 0.1), atol=1e-6)
    np.testing.assert_array_equal(fit["observed_data"]["y"], TABLE["y"])


def test_threads_keep_their_own_initial_values():
    # The gap between the modes is too wide to cross, so every draw shows where its chain began.
    model = jg.Model("model { x ~ dnorm(0, 1); y ~ dnorm(abs(x), 10000) }", {"y": 500}, plain=True)

    def run(start):
        return model.sample(3, 0, seed=1, inits={"x": start}, **QUIET)["posterior"]["x"].values

    starts = [500.0, -500.0] * 20
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(run, starts))
    assert all((np.sign(x) == np.sign(start)).all() for x, start in zip(found, starts, strict=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": []}, "list of names"),
        ({"monitor": 3}, "list of names"),
        ({"monitor": "rato"}, "Did you mean ratio"),
        ({"precision": "half"}, "float32"),
        ({"max_draws": 10}, "until_ess"),
        ({"checkpoint": 3}, "path of a file"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_settings_are_refused(model, options, message):
    with pytest.raises(jg.ModelError, match=message):
        model.sample(**options)


def test_importing_is_lazy():
    code = """
import sys, jaxgibbs as jg
assert "jax" not in sys.modules
jg.Model("model { x ~ dnorm(0, 1) }").plan()
print([name for name in ("xarray", "pandas", "arviz", "optax", "matplotlib", "scipy.stats") if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
