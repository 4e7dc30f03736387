"""A fit is checked against the model and the data that it is used with."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxgibbs as jg
from jaxgibbs.compiled.matching import RECORD, record
from jaxgibbs.results.fit import make_fit

pytestmark = pytest.mark.filterwarnings("error::jaxgibbs.errors.ModelWarning")

CODE = "model { for (i in 1:N) { y[i] ~ dnorm(u[g[i]], 1) }  for (j in 1:4) { u[j] ~ dnorm(0, 0.01) } }"
DATA = {"N": 3, "g": ["a", "b", "c"], "y": [0.0, 10.0, 20.0]}
HELD_OUT = {"N": 2, "g": ["c", "b"], "y": [21.0, 10.0]}
U = np.array([0.0, 10.0, 20.0, 5.0])


def fit_of(model, *, earlier=False, labels=None, constants=None, **values):
    """Two chains of three draws near these values, as `sample` or as an earlier version would return them."""
    compiled, noise = model._compiled, np.linspace(-0.1, 0.1, 6).reshape(2, 3)
    draws = {f"posterior/{name}": np.add.outer(noise, x) for name, x in values.items()}
    attrs = {"model": model.code} | ({} if earlier else {RECORD: record(compiled)})
    labels = compiled.labels if labels is None else labels
    data = {f"{'observed' if name == 'y' else 'constant'}_data/{name}": x for name, x in compiled.data.values.items()}
    return make_fit(draws, attrs, labels=labels, constants=data | (constants or {}))


def scores(model, fit):
    return model.log_likelihood(fit)["log_likelihood"]["y"].values


def expected(fit, y, cells):
    return stats.norm.logpdf(y, fit["posterior"]["u"].values[..., cells])


@pytest.fixture(scope="module")
def model():
    return jg.Model(CODE, DATA)


def test_held_out_rows_are_scored_by_their_own_groups(model, tmp_path):
    jg.save(model.sample(20, 20, seed=1, progress=False, check_convergence=False), tmp_path / "fit.nc")
    fit = jg.load(tmp_path / "fit.nc").isel(chain=[2, 0], draw=slice(None, None, 3))
    assert_allclose(scores(model.with_data(HELD_OUT), fit), expected(fit, [21, 10], [2, 1]))
    new = model.with_data({"N": 1, "g": ["another"], "y": [1.0]})
    assert_allclose(scores(new, fit), expected(fit, [1], [3]))


def test_models_made_from_one_model_share_their_fits(model):
    fit = fit_of(model.with_data({"N": 1, "g": ["c"], "y": [20.0]}), u=U)
    assert_allclose(scores(model.with_data(HELD_OUT), fit), expected(fit, [21, 10], [2, 1]))
    assert_allclose(scores(model, fit), expected(fit, DATA["y"], [0, 1, 2]))
    first, second = (model.with_data({"g": ["a", "b", label]}) for label in "de")
    with pytest.raises(jg.ModelError, match="code 4 of g is 'd' in the fit, but 'e' in the model"):
        second.log_likelihood(fit_of(first, u=U))


@pytest.mark.parametrize("call", ["predict", "log_likelihood", "dic", "report"])
def test_a_fit_of_something_else_is_refused(model, call, tmp_path):
    fit, more = fit_of(model, u=U), [tmp_path / "report.html"] * (call == "report")
    for other, given, words in [
        (jg.Model(CODE, HELD_OUT), fit, "code 1 of g is 'a' in the fit, but 'b' in the model"),
        (jg.Model(CODE.replace("0.01", "1"), DATA), fit, "another model"),
        (model, fit.isel(u_dim_0=[1, 0, 2, 3]), "cells of u are 'b', 'a'"),
    ]:
        with pytest.raises(jg.ModelError, match=words):
            getattr(other, call)(given, *more)


def test_other_data(model, tmp_path):
    fit, other = fit_of(model, u=U), jg.Model(CODE, DATA | {"y": [1.0, 2.0, 3.0]})
    for call in (other.dic, other.predict, lambda fit: model.with_data(HELD_OUT).report(fit, tmp_path / "r.html")):
        with pytest.raises(jg.ModelError, match=r"made with other data for .*y"):
            call(fit)
    with pytest.warns(jg.ModelWarning, match="held-out"):
        assert_allclose(scores(other, fit), expected(fit, [1, 2, 3], [0, 1, 2]))


def test_layout_and_further_outputs_do_not_make_another_model(model):
    fit = fit_of(model, u=U)
    wider = jg.Model(CODE.replace("dnorm(0, 0.01) }", "dnorm(0,  # vague\n0.01) }\n gap <- u[2] - u[1]"), DATA)
    assert_allclose(scores(wider, fit), scores(model, fit))


def test_an_earlier_fit_is_read_where_its_codes_are_the_models(model):
    fit = fit_of(model, earlier=True, labels={}, u=U)
    assert_allclose(scores(model, fit), expected(fit, DATA["y"], [0, 1, 2]))
    assert_allclose(scores(model.with_data(HELD_OUT), fit), expected(fit, [21, 10], [2, 1]))
    with pytest.raises(jg.ModelError, match="holds other data"):
        jg.Model(CODE, HELD_OUT).log_likelihood(fit)


def test_an_earlier_fit_with_other_codes_or_another_order_is_refused():
    games = jg.Model(CODE.replace("u[g[i]]", "u[g[i]] - u[h[i]]"), DATA | {"h": ["b", "c", "b"]})
    apart = fit_of(games, earlier=True, labels={}, constants={"constant_data/h": np.array([1.0, 2.0, 1.0])}, u=U)
    with pytest.raises(jg.ModelError, match="earlier version"):
        games.dic(apart)
    sites = jg.Model(CODE.replace("(0,", "(m[j],"), DATA | {"m": {"d": 4, "c": 3, "b": 2, "a": 1}})
    by_position = fit_of(sites, earlier=True, constants={"constant_data/m": np.array([4.0, 3.0, 2.0, 1.0])}, u=U)
    with pytest.raises(jg.ModelError, match="earlier version"):
        sites.with_data(HELD_OUT).log_likelihood(by_position)


def test_the_latent_nodes_of_fitted_cases_do_not_score_other_cases():
    code = "model { for (i in 1:4) { y[i] ~ dnorm(u[i], 1); u[i] ~ dnorm(0, 1) } }"
    model = jg.Model(code, {"y": [1, 2, 3, None]})
    fit = fit_of(model, u=U)
    assert_allclose(scores(model.with_data({"y": [1, 2, 3, 4]}), fit), expected(fit, [1, 2, 3, 4], [0, 1, 2, 3]))
    with pytest.raises(jg.ModelError, match="fitted cases or for new ones"):
        model.with_data({"y": [4, 3, 2, 1]}).log_likelihood(fit)


def test_labelled_rows_say_which_are_the_fitted_ones():
    code = "model { for (i in 1:4) { u[i] ~ dnorm(0, 1); for (t in 1:1) { y[i, t] ~ dnorm(u[i], 1) } } }"
    y = pd.DataFrame(U, list("dcba"))
    model = jg.Model(code, {"y": y})
    fit = fit_of(model, u=U)
    assert_allclose(scores(model.with_data({"y": y[::-1] + 1}), fit)[..., 0], expected(fit, U + 1, [0, 1, 2, 3]))
    others = y.set_axis(list("wxdz")) + 1
    assert_allclose(scores(model.with_data({"y": others}), fit)[..., 2, :], expected(fit, U[2] + 1, [0]))


def test_the_components_of_a_vector_are_not_cases():
    model = jg.Model("model { y[1:2] ~ dmulti(p[], sum(y0[])); p[1:2] ~ ddirch(y0[]) }", {"y": [1, 3], "y0": [2, 2]})
    fit = make_fit(
        {"posterior/p": np.full((1, 1, 2), 0.5)},
        {"model": model.code, RECORD: record(model._compiled)},
        constants={"observed_data/y": np.array([1.0, 3.0])},
    )
    assert_allclose(scores(model.with_data({"y": [0, 4]}), fit), np.log(0.5**4))
