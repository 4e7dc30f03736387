"""JAGS's semantics, on one small model whose answers are known."""

import copy
import subprocess
import sys

import numpy as np
import pytest
from client_model import CODE
from scipy import stats

from jaxgibbs.clients import session as module
from jaxgibbs.clients.checks import faults
from jaxgibbs.clients.seeds import seed_of
from jaxgibbs.clients.session import Session
from jaxgibbs.errors import ModelError, ModelWarning
from jaxgibbs.results.fit import make_fit

Y = stats.norm.ppf((np.arange(20) + 0.5) / 20)
SEEDED = [{".RNG.seed": chain + 0.5} for chain in range(3)]


@pytest.fixture(scope="module")
def compiled():
    session = Session(CODE)
    session.compile({"y": Y}, 3)
    return session


@pytest.fixture
def session(compiled):
    own = copy.copy(compiled)
    own.monitors = {}
    own.initialize(SEEDED)
    return own


def watch(session, thin=1):
    """The same names in every test, so that one compilation serves all."""
    return [session.monitor(name, thin) for name in ("mu", "A[1:2,2:3]", "A[2, 1]", "gap", "deviance")]


def test_warm_up_is_owed_until_draws_are_wanted_and_is_not_counted(session):
    start = session.state()
    assert not session.adapt(0)
    assert session.adapt(10)
    session.update(5)
    assert (session.iteration, session._chains.sweeps) == (15, 0)
    mu, *_ = watch(session, thin=3)
    session.update(7)
    assert (session.iteration, session._chains.sweeps, list(mu.iterations)) == (22, 1007, [16, 19, 22])
    assert [own["mu"] for own in session.state()] == list(mu.values[0, -1]) != [own["mu"] for own in start]
    session.adapt(100)
    assert session.iteration == 22


def test_cells_have_jags_shapes_and_names(session):
    mu, block, cell, gap, deviance = watch(session)
    session.update(4)
    assert block.nodes == ["A[1,2]", "A[2,2]", "A[1,3]", "A[2,3]"]
    assert (cell.name, cell.nodes, mu.nodes, mu.values.shape) == ("A[2,1]", ["A[2,1]"], ["mu"], (1, 4, 3))
    np.testing.assert_allclose(block.values - mu.values, np.tile([[[[12]], [[13]]], [[[22]], [[23]]]], (4, 3)))
    np.testing.assert_allclose(cell.values, mu.values + 21)
    np.testing.assert_array_equal(gap.values, [np.full((4, 3), np.nan), mu.values[0]])
    np.testing.assert_allclose(deviance.values[0], -2 * stats.norm.logpdf(Y[:, None, None], mu.values).sum(axis=0))
    assert (session.data["n"], session.variables) == (20, ["A", "gap", "mu", "n", "y"])
    assert [nodes for _, nodes in session.samplers] == [["mu"]]


def test_monitors_of_any_start_and_thin_see_one_chain(session, monkeypatch):
    monkeypatch.setattr(module, "_HELD", 300)
    saved, whole = session.save(), watch(session)[0]
    session.update(90)
    session.restore(saved)
    thinned = watch(session, thin=6)[0]
    session.update(4)
    mean = session.monitor("mu", 4, "mean")
    session.update(33)
    variance = session.monitor("mu", 1, "variance", first=50)
    session.update(53)
    np.testing.assert_array_equal(thinned.values, whole.values[:, ::6])
    np.testing.assert_allclose(mean.values, whole.values[:, 4::4].mean(axis=1))
    np.testing.assert_allclose(variance.values, whole.values[:, 49:].var(axis=1, ddof=1))


def test_a_saved_session_goes_on_with_the_same_draws(session):
    mu = watch(session)[0]
    session.update(5)
    saved = session.save()
    session.update(5)
    session.restore(saved)
    again = watch(session)[0]
    session.update(5)
    np.testing.assert_array_equal(again.values, mu.values[:, 5:])


def test_penalties_of_a_normal_mean(session):
    """Each case has pD 1 / n and popt 2 / (n - 1). Their sums have standard errors of about 0.008 and 0.02."""
    mu, trace = watch(session)[0], session.monitor("pD")
    deviance, pd, popt = (session.monitor(name, type="mean") for name in ("deviance", "pD", "popt"))
    session.update(20_000)
    assert pd.nodes == [f"y[{i}]" for i in range(1, 21)]
    np.testing.assert_allclose(deviance.values, -2 * stats.norm.logpdf(Y[:, None], mu.values.ravel()).mean(axis=1))
    np.testing.assert_allclose([pd.values.sum(), popt.values.sum() / 2], [1, 20 / 19], atol=0.035)
    assert trace.values.shape == (1, 20_000)
    assert trace.values.mean() == pytest.approx(pd.values.sum())


def test_the_penalty_of_waic_is_the_variance_of_each_log_density(session):
    mu, waic = watch(session)[0], session.monitor("WAIC", type="mean")
    assert np.isnan(waic.values).all()
    session.update(7)
    session.update(12)
    densities = stats.norm.logpdf(Y[:, None, None], mu.values)
    np.testing.assert_allclose(waic.values, densities.var(axis=1, ddof=1).mean(axis=1))


def test_observed_nodes_stand_in_the_order_of_their_loops():
    session = Session("model { for (j in 1:2) { for (i in 1:2) { y[i, j] ~ dnorm(mu, 1) } }\n mu ~ dnorm(0, 1) }")
    session.compile({"y": np.eye(2)})
    assert session.monitor("WAIC", type="mean").nodes == ["y[1,1]", "y[2,1]", "y[1,2]", "y[2,2]"]


def test_an_empty_initial_value_is_left_out(session):
    session.initialize([{"mu": []}, {"mu": 2}, {}])
    assert session.state()[1]["mu"] == 2


@pytest.mark.parametrize(
    ("name", "type", "words"),
    [
        ("nu", "trace", "not a variable"),
        ("A[3,1]", "trace", "no cells"),
        ("popt", "trace", "mean"),
        ("mu", "x", "types"),
    ],
)
def test_bad_monitors_are_refused(session, name, type, words):
    with pytest.raises(ModelError, match=words):
        session.monitor(name, type=type)


def test_penalties_are_refused_where_the_support_moves():
    session = Session("model { y ~ dbin(0.5, N)\n N ~ dpois(5) }")
    session.compile({"y": 2}, 2)
    with pytest.raises(ModelError, match="line 1: pD and popt are undefined"):
        session.monitor("pD")


def test_seeds(session):
    assert seed_of(SEEDED, 1) == seed_of(SEEDED, 2) != seed_of(SEEDED[::-1])
    assert seed_of([{}], 1) == seed_of([{}], 1) != seed_of([{}], 2)
    assert seed_of([{}]) != seed_of([{}])
    assert seed_of([{"mu": 0}], 1) != seed_of([{"mu": 1}], 1)
    state, seed = session.state(internal=True), session._chains.seed
    with pytest.warns(ModelWarning, match="mu_ is not used"):
        session.initialize([own | {"mu_": 1} for own in state])
    assert [own["mu"] for own in session.state()] == [own["mu"] for own in state]
    assert session._chains.seed != seed


def test_only_gross_disagreement_is_reported():
    draws = np.random.default_rng(1).normal(size=(3, 200, 2))
    assert not dict(faults(make_fit({"posterior/x": draws}, {}), whole=True))
    draws[0, :, 1] += 2
    assert "x[2]" in dict(faults(make_fit({"posterior/x": draws}, {}), whole=True))["rhat"]


def test_a_syntax_check_does_not_import_jax():
    code = "import sys; from jaxgibbs.clients.session import Session; Session('model { x ~ dnorm(0, 1) }').variables"
    assert subprocess.run([sys.executable, "-c", code + "; sys.exit('jax' in sys.modules)"]).returncode == 0
