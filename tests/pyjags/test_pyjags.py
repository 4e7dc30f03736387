"""pyjags's interface, on a normal mean whose posterior is known."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from client_model import CODE

from jaxgibbs import ConvergenceWarning, ModelWarning, pyjags
from jaxgibbs.pyjags import diagnostics

DATA = {"y": np.ma.masked_array([1, 2, 99, 6], [0, 0, 1, 0])}


@pytest.fixture(scope="module")
def model():
    return pyjags.Model(CODE, DATA, chains=3, adapt=10, seed=1)


@pytest.fixture(scope="module")
def samples(model):
    assert model.sample(90, vars=[]) == {}
    assert model.iteration == 100
    return model.sample(1999, thin=2)


def test_samples_have_pyjags_axes_and_the_exact_posterior(samples):
    shapes = {"A": (2, 3), "gap": (2,), "mu": (1,), "n": (1,), "y": (4,)}
    assert {name: x.shape for name, x in samples.items()} == {name: (*s, 1000, 3) for name, s in shapes.items()}
    mu = samples["mu"][0]
    assert abs(mu.mean() - 3) < 5 * (3 * mu.size) ** -0.5
    assert abs(samples["y"][2].var() / (4 / 3) - 1) < 5 * (2 / mu.size) ** 0.5
    np.testing.assert_allclose(samples["A"][1, 0], mu + 21)
    assert samples["gap"].mask.all(axis=(1, 2)).tolist() == [True, False]
    assert type(mu) is np.ndarray
    assert all(x.flags.writeable for x in samples.values())


def test_a_seed_fixes_the_draws(samples):
    again = pyjags.Model(CODE.encode(), DATA, chains=3, adapt=100, seed=1)
    np.testing.assert_array_equal(again.sample(1999, thin=2)["mu"], samples["mu"])


def test_the_state_starts_another_model(model, samples):
    parameters, state = model.parameters, model.state[1]
    assert parameters[1]["y"].mask.tolist() == [True, True, False, True]
    assert state["y"].tolist() == [1, 2, parameters[1]["y"][2], 6]
    assert (model.data["n"].tolist(), model.samplers[0][1:]) == ([4], ["mu"])
    assert pyjags.Model(CODE, DATA, parameters, chains=3, adapt=0).parameters[1]["mu"] == parameters[1]["mu"]


def test_data_pair_off_by_position_and_the_data_block_can_be_skipped():
    y = pd.Series([1.0, 2, 3], ["c", "a", "b"])
    with pytest.warns(ModelWarning, match="never reads y"):
        model = pyjags.Model(CODE, {"y": y, "n": 2, "gap": []}, generate_data=False)
    assert {name: x.tolist() for name, x in model.data.items()} == {"n": [2], "y": [1, 2, 3]}


def test_dic_has_the_exact_penalty(model, samples):
    dic = pyjags.dic_samples(model, 4000)
    assert abs(dic.penalty.sum() - 1) < 5 * 4000**-0.5  # each iteration's is a chi-squared on 2 degrees, halved
    np.testing.assert_allclose(dic.deviance, np.log(2 * np.pi) + np.array([4, 1, 9]) + 1 / 3, atol=0.2)
    assert f"Penalized deviance: {dic.deviance.sum() + dic.penalty.sum():.2f}" in str(dic)
    assert (dic - dic).delta.tolist() == [0, 0, 0]


def test_sampling_goes_on_until_the_worst_cell_meets_the_criterion(model, samples):
    criterion, seen = pyjags.EffectiveSampleSizeAndRHatCriterion(500, 0.05), []
    found = pyjags.sample_until(model, criterion, chunk_size=50, iteration_function=lambda *a: seen.append(a[1:]))
    assert [met for met, _ in seen] == [False] * (len(seen) - 1) + [True]
    assert found["A"].shape[2] == seen[-1][1] > 100
    apart = samples["A"].copy()
    apart[1, 2, :, 0] += 5
    assert not pyjags.RHatDeviationCriterion(0.05)({"A": apart}, False)
    with pytest.warns(ConvergenceWarning, match="not met"):
        assert pyjags.sample_until(model, criterion, chunk_size=10, max_iterations=25)["mu"].shape == (1, 25, 3)
    *_, last = model.iter_sample(25, 10)
    assert (last.iteration, last.samples["gap"].count(), sorted(last.ess)) == (25, 75, ["A", "gap", "mu", "y"])


def test_arviz_gets_chains_first_and_cells_from_0(samples):
    fit = pyjags.from_pyjags(samples, log_likelihood={"z": "y"}, warmup_iterations=10, save_warmup=True)
    assert fit["posterior"]["mu"].shape == (3, 990)
    assert fit["posterior"]["A"].sel(chain=2, draw=0, A_dim_0=1, A_dim_1=2) == samples["A"][1, 2, 10, 2]
    assert (fit["log_likelihood"]["z"].shape, fit["warmup_posterior"]["gap"].shape) == ((3, 990, 4), (3, 10, 2))
    assert np.isnan(fit["posterior"]["gap"][..., 0]).all()


def test_the_convergence_report_judges_the_worst_cell(samples, monkeypatch):
    def between_means(fit, **options):
        means = fit["posterior"]["A"].values.mean(axis=(1, 2, 3))
        return {"A": abs(means[:, None] - means)}

    monkeypatch.setitem(sys.modules, "divergence", SimpleNamespace(chain_divergence=between_means))
    assert diagnostics.convergence_report(pyjags.from_pyjags(samples))["converged"]
    apart = {"A": samples["A"].copy()}
    apart["A"][1, 2, :, 0] += 6
    report = diagnostics.convergence_report(pyjags.from_pyjags(apart))
    assert not report["converged"]
    assert report["ess_bulk"]["A"] < 100
    assert report["max_chain_divergence"] == pytest.approx(1, abs=0.15)
    monkeypatch.setitem(sys.modules, "divergence", None)
    assert pyjags.SamplingState(apart, 1000).chain_divergence is None


def test_samples_of_any_shape_are_cut_joined_and_stored(samples, tmp_path):
    late = pyjags.discard_burn_in_samples(samples, 990)
    assert pyjags.merge_parallel_chains([late, late])["A"].shape == (2, 3, 10, 6)
    last = pyjags.extract_final_iteration_from_samples_for_initialization(late, {"A", "mu"})[2]
    assert (last["A"].tolist(), last["mu"]) == (samples["A"][..., -1, 2].tolist(), samples["mu"][0, -1, 2])
    pyjags.save_samples_dictionary_to_file(tmp_path / "a.h5", late)
    loaded = pyjags.load_samples_dictionary_from_file(tmp_path / "a.h5")
    assert {name: x.tolist() for name, x in loaded.items()} == {name: x.tolist() for name, x in late.items()}


def test_bad_input_is_refused(model, samples):
    with pytest.raises(pyjags.JagsError, match="line 1"):
        pyjags.check_model("model { y ~ }")
    with pytest.raises(ValueError, match="Unused data for variables: Y"):
        pyjags.Model(CODE, {"Y": [1]})
    with pytest.raises(ValueError, match="each of the 4 chains"):
        pyjags.Model(CODE, DATA, [{}])
    with pytest.raises(pyjags.JagsError, match="cannot monitor nu"):
        model.sample(5, ["mu", "nu"])
    assert model.sample(5)["mu"].shape == (1, 5, 3)
    with pytest.warns(ModelWarning, match="no module vonmises"):
        pyjags.modules.load_module("vonmises")
    pyjags.load_module("wiener")
    assert "wiener" in pyjags.list_modules()


def test_the_example_in_the_manual_runs():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/clients.md").read_text(), re.S)[1], names)
    assert abs(names["fit"]["posterior"]["mu"].mean() - 1.2) < 5 * (3 * 4000) ** -0.5
