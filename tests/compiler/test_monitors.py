"""Monitors of parts of a variable, and initial values from a function."""

import numpy as np
import pytest

import jaxgibbs as jg

CODE = """model {
  for (i in 1:4) { y[i] ~ dnorm(u[lake[i]], 1) }
  for (j in 1:3) { u[j] ~ dnorm(0, 1)  for (k in 1:4) { A[j, k] <- u[j] + k } }
}"""
MODEL = jg.Model(CODE, {"lake": ["Erie", "George", "Huron", "Erie"], "y": [1, 2, np.nan, 4]})
RUN = {"draws": 20, "warmup": 10, "seed": 1, "progress": False, "check_convergence": False}
PARTS = ["u[George]", "A[2:3, 4]", "A[2, 1]", "y[2:3]"]


def test_parts_are_the_cells_of_the_whole_under_their_own_names(tmp_path):
    whole = MODEL.sample(monitor=["u", "A", "y"], **RUN | {"draws": 25})["posterior"]
    jg.save(MODEL.sample(monitor=PARTS, **RUN), tmp_path / "fit.nc")
    fit = MODEL.extend(jg.load(tmp_path / "fit.nc"), 5, check_convergence=False)
    assert fit["posterior"]["A"].equals(whole["A"].sel(A_dim_0=["George", "Huron"], A_dim_1=[1, 4]))
    assert fit["posterior"]["u"].equals(whole["u"].sel(u_dim_0=["George"]))
    nodes = ["u[George]", "A[George,1]", "A[George,4]", "A[Huron,1]", "A[Huron,4]", "y[3]"]
    assert list(jg.summary(fit).index) == nodes and fit["observed_data"]["y"].size == 4
    with pytest.raises(jg.ModelError, match="whole variables"):
        MODEL.log_likelihood(fit)


def test_a_whole_variable_wins_over_its_parts_and_batches_take_parts():
    assert MODEL.sample(monitor=["u[1]", "u[]"], **RUN)["posterior"]["u"].shape == (4, 20, 3)
    batch = MODEL.sample_batch({"y": np.ones((2, 4))}, monitor="A[1,]", **RUN)
    assert batch["posterior"]["A"].shape == (4, 20, 2, 1, 4)


@pytest.mark.parametrize(
    ("monitor", "message"),
    [
        ("u[4]", "within 1:3"),
        ("u[3:2]", "no cells at 3:2"),
        ("A[1]", "2 subscripts"),
        ("u[george]", "mean George"),
        ("w[1]", "not a variable"),
    ],
)
def test_a_part_that_is_not_there_is_refused(monitor, message):
    with pytest.raises(jg.ModelError, match=message):
        MODEL.sample(monitor=monitor, **RUN)


def test_a_function_gives_each_chain_its_initial_values():
    states = MODEL.chains(3, inits=lambda chain: {"u": [chain, 0, 0]}).state()
    assert [state["u"][0] for state in states] == [1, 2, 3]
    assert MODEL.chains(2, inits=lambda: {"u": [7, 0, 0]}).state()[1]["u"][0] == 7


def test_a_label_may_hold_a_comma():
    model = MODEL.with_data({"lake": ["Erie", "George, Lake", "Huron", "Erie"]})
    fit = model.sample(monitor=["u[George, Lake]", "A[George, Lake, 2]"], **RUN)
    assert list(jg.summary(fit).index) == ["u[George, Lake]", "A[George, Lake,2]"]


@pytest.mark.parametrize(
    ("monitor", "rows", "columns"),
    [(["B[2,]"], [2], [1, 2, 3]), (["B[3,1]", "B[1,2]"], [1, 3], [1, 2]), (["B[3,2:3]"], [3], [2, 3])],
    ids=str,
)
def test_parts_of_a_variable_whose_size_differs_between_data_sets(monitor, rows, columns):
    code = "model { for (i in 1:N) { for (j in 1:N) { B[i, j] ~ dnorm(10 * i + j, 1e6) } }  a ~ dnorm(0, 1) }"
    found = jg.Model(code, {"N": 2}).sample_batch({"N": [2, 3]}, monitor=monitor, **RUN)["posterior"]["B"]
    assert (found["B_dim_0"].values.tolist(), found["B_dim_1"].values.tolist()) == (rows, columns)
    expected = [[[10 * i + j if max(i, j) <= n else np.nan for j in columns] for i in rows] for n in (2, 3)]
    np.testing.assert_allclose(found.values.mean(axis=(0, 1)), expected, atol=0.01)
