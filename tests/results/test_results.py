import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgibbs.errors import ConvergenceWarning, ModelError
from jaxgibbs.results.convergence import check, problems
from jaxgibbs.results.fit import as_tree, make_fit
from jaxgibbs.results.mixing import rank_diagnostics
from jaxgibbs.results.summary import summary

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def noise(*shape, rho=0.0, seed=0):
    """Stationary AR(1) chains with unit variance."""
    x = np.random.default_rng(seed).normal(size=shape)
    for draw in range(1, shape[1] if rho else 0):
        x[:, draw] = rho * x[:, draw - 1] + np.sqrt(1 - rho**2) * x[:, draw]
    return x


def posterior(*, batch=False, labels=None, **arrays):
    return make_fit({f"posterior/{name}": x for name, x in arrays.items()}, {}, batch=batch, labels=labels or {})


def test_a_fit_shares_its_arrays_and_counts_from_one():
    x = noise(2, 5, 3, 2)
    arrays = {"sample_stats/lp": noise(2, 5), "posterior/x.1": x}
    fit = make_fit(arrays, {"seed": 7}, labels={("x.1", 1): ["a", "b"]}, constants={"observed_data/y": np.ones(2)})
    for view in (fit, as_tree(fit)):
        stored = view["posterior"]["x.1"]
        assert stored.dims == ("chain", "draw", "x.1_dim_0", "x.1_dim_1") and np.shares_memory(stored.values, x)
        assert stored.sel({"chain": 1, "draw": 5, "x.1_dim_0": 3, "x.1_dim_1": "b"}) == x[0, 4, 2, 1]
        assert view["observed_data"]["y"].dims == ("y_dim_0",)
        assert view.attrs == view["posterior"].attrs == {"seed": 7}


def test_constants_of_a_batch():
    constants = {"observed_data/y": np.ones((3, 4)), "constant_data/x": np.ones(4)}
    fit = make_fit({"posterior/a": noise(2, 5, 3)}, {}, batch=True, constants=constants, batched=["observed_data/y"])
    assert fit["posterior"]["a"].dims == ("chain", "draw", "dataset")
    assert (fit["observed_data"]["y"].dims, fit["constant_data"]["x"].dims) == (("dataset", "y_dim_0"), ("x_dim_0",))


def test_variables_named_like_dimensions():
    x = noise(2, 5, 1)
    fit = posterior(batch=True, chain=x, chain_=x + 1, draw=x, dataset=x)
    assert list(fit["posterior"].data_vars) == ["chain__", "chain_", "draw_", "dataset_"]
    assert list(summary(fit).loc[1].index) == ["chain", "chain_", "draw", "dataset"]
    assert list(summary(posterior(dataset=x), "dataset").index) == ["dataset[1]"]


def test_the_summary_agrees_with_arviz():
    import arviz

    x = noise(4, 200, 2, rho=0.5)
    fit = posterior(b=x)
    ours, theirs = summary(fit), arviz.summary(fit, round_to="none").rename(columns={"mcse_mean": "mcse"})
    assert list(ours.columns) == ["mean", "sd", "median", "2.5%", "97.5%", "mcse", "ess_bulk", "ess_tail", "r_hat"]
    assert list(ours.index) == list(theirs.index) == ["b[1]", "b[2]"]
    shared = ["mean", "sd", "mcse", "ess_bulk", "r_hat"]
    assert_allclose(ours[shared], theirs[shared].astype(float), rtol=1e-3)
    assert_allclose(ours["97.5%"], np.quantile(x, 0.975, axis=(0, 1)))
    assert_allclose(summary(posterior(b=x * 1e-20))["mcse"], ours["mcse"] * 1e-20)


def test_holes_constants_and_labels_in_the_summary():
    x = noise(2, 20, 2, 2)
    x[..., 0, 0], x[..., 1, 0] = np.nan, 0.1
    fit = posterior(x=x, u=noise(2, 20, 1), labels={("u", 0): ["Lake George"]})
    table = summary(fit)
    assert list(table.index) == ["x[1,2]", "x[2,1]", "x[2,2]", "u[Lake George]"]
    assert_allclose(table.loc["x[2,1]"], [0.1, 0, 0.1, 0.1, 0.1, *[np.nan] * 4], rtol=0)
    assert list(summary(fit, ["u"]).index) == ["u[Lake George]"]
    with pytest.raises(ModelError, match="Did you mean u"):
        summary(fit, "U")
    with pytest.raises(ModelError, match="expected a fit"):
        summary({})


def test_the_summary_of_a_batch():
    x = noise(2, 20, 3, 2)
    table = summary(posterior(batch=True, a=x[..., 0], b=x))
    assert table.index.names == ["dataset", "node"] and len(table) == 9
    assert table.loc[(3, "b[2]"), "mean"] == pytest.approx(x[:, :, 2, 1].mean())


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (2, 4), (1, 50), (16, 1)])
def test_tiny_fits(shape):
    fit = posterior(a=noise(*shape))
    assert summary(fit).loc["a", "mean"] == pytest.approx(noise(*shape).mean())
    assert "Raise draws" in problems(fit)[-1]


@pytest.mark.parametrize("length", [100, 301])
def test_the_fast_diagnostics_are_those_of_the_summary(length):
    x = np.stack([noise(4, length, rho=rho, seed=k) for k, rho in enumerate([0, -0.5, 0.5, 0.9, 0.99, 0.7, 0])], 2)
    x[..., 5], x[0, :, 6] = np.round(x[..., 5]), 3 * x[0, :, 6]
    table = summary(posterior(x=x))
    rhat, ess = rank_diagnostics(x)
    assert_allclose(rhat, table["r_hat"], rtol=1e-9)
    assert_allclose(ess, table[["ess_bulk", "ess_tail"]].min(axis=1), rtol=0.01)


def test_a_sound_fit_raises_no_alarm():
    x = noise(4, 1000, 1000, rho=0.4)
    x[..., 0], x[..., 1], x[..., 2], x[..., 3] = np.nan, 2.0, x[..., 2] > 2.5, x[..., 3] > -1
    x[..., 4] = np.exp(8 * x[..., 4])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check(posterior(x=x))
    assert problems(posterior(x=noise(256, 20, 50, rho=0.5))) == []
    assert problems(make_fit({"prior/a": noise(1, 10)}, {})) == []


FAULTS = {
    "apart": (lambda x: x + np.array([[0], [0], [0], [1]]), "R-hat"),
    "wider": (lambda x: x * np.array([[1], [1], [1], [3]]), "R-hat"),
    "slow": (lambda x: noise(*x.shape, rho=0.9), "ESS"),
    "slow with heavy tails": (lambda x: np.exp(30 * noise(*x.shape, rho=0.97)), "ESS"),
    "slow and binary": (lambda x: noise(*x.shape, rho=0.99) > -0.5, "ESS"),
    "stuck": (lambda x: 0 * x + np.array([[0.1], [0.1], [0.1], [0.7]]), "stuck"),
    "infinite": (lambda x: np.where(x > 3, np.inf, x), "infinite"),
    "undefined": (lambda x: np.where(x > 3, np.nan, x), "undefined"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_one_bad_node_among_many_is_named(fault):
    spoil, words = FAULTS[fault]
    x = noise(4, 1000, 300)
    x[..., 270] = spoil(x[..., 270])
    with pytest.warns(ConvergenceWarning, match=rf"{words}.* x\[271\]|x\[271\] \({words}") as caught:
        check(posterior(a=noise(4, 1000), x=x))
    assert len(caught) == 1 and "x[1]" not in str(caught[0].message)


def test_only_the_worst_nodes_are_named():
    x = noise(4, 500, 30) + np.arange(4)[:, None, None] * np.linspace(0.3, 1, 30)
    text = problems(posterior(x=x))[0]
    assert text.count("x[") == 5 and "x[30]" in text and "other nodes" in text


@pytest.mark.parametrize("batch", [False, True])
def test_parameters_are_named_before_the_labels_of_a_mixture(batch):
    apart = np.arange(4)[:, None, None]
    z, mu, k = np.zeros((4, 1000, 400)) + apart % 2, noise(4, 1000, 8) + apart, np.round(noise(4, 1000, 1) + apart / 2)
    arrays = {"z": z, "mu": mu, "k": k[:, :, 0], "sound": noise(4, 1000)}
    found = problems(posterior(batch=batch, **{name: x[:, :, None] if batch else x for name, x in arrays.items()}))
    assert len(found) == 2
    for text in found:
        assert " for mu[" in text and "z[" not in text and "sound" not in text and (batch or ", k (" in text)
    assert "z[4] (stuck) and other nodes" in problems(posterior(z=z, k=arrays["k"]))[0]


def test_each_data_set_is_judged_alone():
    x = noise(4, 500, 3, 2) + 10 * np.arange(3)[:, None]
    x[0, :, 1, 0] += 2
    diverging = np.zeros((4, 500, 3), bool)
    diverging[0, :7, 2] = True
    rhat, _, divergences = problems(make_fit({"posterior/x": x, "sample_stats/diverging": diverging}, {}, batch=True))
    assert "x[1]" in rhat and "data set 2" in rhat and rhat.count("data set") == 1
    assert "7 draws in data set 3" in divergences


def test_many_short_chains():
    x = noise(256, 20)
    assert "nested R-hat" in problems(posterior(x=x + (np.arange(256) < 64)[:, None]))[0]
    assert "drift" in problems(posterior(x=x + np.linspace(1, 0, 20)))[0]
    assert "ESS" in problems(posterior(x=noise(64, 20, rho=0.99)))[-1]
