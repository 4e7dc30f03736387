"""A stored run goes on with the model and data that it began with, or is refused."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from stored_meanings import GAMES, KILLED_AT, RANGE, ROWS, RUN, SIMULATED, START, STARTS, TEAMS

import jaxgibbs as jg
from jaxgibbs.results.fit import as_tree

pytestmark = pytest.mark.filterwarnings("ignore::jaxgibbs.ModelWarning")

STORED = Path(__file__).parents[1] / "stored" / "1"
QUIET = {"progress": False, "check_convergence": False}


@pytest.fixture
def copy(tmp_path):
    return lambda name: Path(shutil.copy(STORED / f"{name}.checkpoint", tmp_path))


def assert_is_of_the_stored_data(fit, kept):
    stored, valid = jg.load(STORED / "simulated.nc"), [0, 2]
    for group, name in [("observed_data", "y"), ("constant_data", "drift"), ("constant_data", "first")]:
        expected = np.broadcast_to(stored[group][name].values, fit[group][name].shape)
        np.testing.assert_allclose(fit[group][name].values[valid], expected[valid])
    draws = fit["posterior"]["a"].values
    np.testing.assert_array_equal(draws[:, :kept], stored["posterior"]["a"].values[:, :kept])
    steps = np.diff(stored["observed_data"]["y"].values[valid]).mean(axis=1)
    assert draws.shape[1] > kept and np.abs(draws[:, :, valid] - steps).max() < 6 * 0.005
    assert list(jg.failures(fit)) == [2]


def test_a_simulated_batch_is_extended_with_its_own_data_again_and_again(tmp_path):
    model = jg.Model(SIMULATED, START)
    jg.save(model.extend(jg.load(STORED / "simulated.nc"), 10, **QUIET), tmp_path / "longer.nc")
    assert_is_of_the_stored_data(model.extend(jg.load(tmp_path / "longer.nc"), 10, **QUIET), 20)


def test_a_simulated_batch_resumes_with_its_own_data_also_once_the_file_is_rewritten(copy):
    model, path = jg.Model(SIMULATED, START), copy("simulated")
    for _ in range(2):
        fit = model.sample_batch(STARTS, checkpoint=path, **RUN)
        assert_is_of_the_stored_data(fit, KILLED_AT - RUN["warmup"])
    assert_is_of_the_stored_data(model.extend(fit, 10, **QUIET), KILLED_AT - RUN["warmup"])


def test_a_seed_for_the_data_block_makes_other_data(copy):
    with pytest.raises(jg.ModelError, match="data block had no seed"):
        jg.Model(SIMULATED, START, seed=1).sample_batch(STARTS, checkpoint=copy("simulated"), **RUN)


def test_a_range_keeps_the_reading_that_it_was_sampled_under(copy):
    path = copy("range")
    with pytest.raises(jg.ModelError, match='give dialect="jags"'):
        jg.Model(RANGE, ROWS).sample(checkpoint=path, **RUN)
    assert path.read_bytes() == (STORED / path.name).read_bytes()
    fit = jg.Model(RANGE, ROWS, dialect="jags").sample(checkpoint=path, **RUN)
    assert abs(fit["posterior"]["a"].mean()) < 1  # with all five rows it is 20


def test_columns_that_were_coded_apart_are_other_data(copy):
    path = copy("teams")
    with pytest.raises(jg.ModelError, match="coded or ordered home otherwise"):
        jg.Model(TEAMS, GAMES).sample(checkpoint=path, **RUN)
    as_coded = GAMES | {"home": [2, 1, 1, 2, 1, 2], "away": [1, 1, 3, 2, 3, 2]}
    assert jg.Model(TEAMS, as_coded).sample(checkpoint=path, **RUN).attrs["draws"] == 20
    assert path.read_bytes() == (STORED / path.name).read_bytes()


@pytest.mark.parametrize("order", [{"chain": [2, 1]}, {"u_dim_0": ["b", "a"]}, {"v_dim_0": [2, 1]}], ids=str)
def test_a_fit_in_another_order_is_not_extended(order):
    code = (
        "model { for (j in 1:2) { y[j] ~ dnorm(u[g[j]] + v[k[j]], 1)  u[j] ~ dexp(1) } v[1] ~ dexp(1) v[2] ~ dexp(2) }"
    )
    model = jg.Model(code, {"y": [1, 9], "g": ["a", "b"], "k": [2, 1]})
    fit = as_tree(model.sample(**RUN))
    assert model.extend(fit, 1, **QUIET).attrs["draws"] == 21
    fit["posterior"] = fit["posterior"].to_dataset().sel(order)
    with pytest.raises(jg.ModelError, match="not in the model's order"):
        model.extend(fit, 1, **QUIET)


def test_counts_that_were_rounded_to_minus_zero_are_the_same_data():
    model = jg.Model("model { for (i in 1:2) { y[i] ~ dpois(rate) }  rate ~ dexp(1) }")
    fit = model.sample_batch({"y": np.round([[-0.2, 1], [2, 3]])}, **RUN)
    assert model.extend(fit, 1, **QUIET).attrs["draws"] == 21
