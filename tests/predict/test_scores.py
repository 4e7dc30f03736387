"""The pointwise log-likelihood against SciPy and brute-force sums, and what ArviZ and DIC make of it."""

import itertools
import warnings

import numpy as np
import pytest
from scipy import stats

import jaxgibbs as jg
from jaxgibbs import examples
from jaxgibbs.io.data import read_data
from jaxgibbs.predict.scores import needed_names
from jaxgibbs.results.fit import make_fit


def fit_of(**draws):
    return make_fit({f"posterior/{name}": np.array(x, float)[None] for name, x in draws.items()}, {})


def points(model, **values):
    """The labels and the log-likelihood at one draw."""
    (found,) = model.log_likelihood(fit_of(**{k: [x] for k, x in values.items()}))["log_likelihood"].data_vars.values()
    return list(found[found.dims[-1]].values), found.values[0, 0]


def test_a_whole_response_keeps_its_shape():
    y = np.arange(6.0).reshape(2, 3)
    model = jg.Model("model { for (j in 1:3) { for (i in 1:2) { y[i, j] ~ dpois(r) } }; r ~ dexp(1) }", {"y": y})
    assert points(model, r=2)[1] == pytest.approx(stats.poisson.logpmf(y, 2))


def test_missing_responses_have_no_point_and_several_responses_share_a_variable():
    code = """model {
      for (i in 1:3) { y[i] ~ dnorm(m, 1) }; k[1:2] ~ dmulti(c(1, 3), 4)
      m ~ dnorm(top, 1); top ~ dnorm(0, 1)
    }"""
    model = jg.Model(code, {"y": [1, None, 3], "k": [1, 3]})
    labels, found = points(model, m=0.5)
    assert labels == ["k[1:2]", "y[1]", "y[3]"] and needed_names(model._compiled) == ["m"]
    assert found == pytest.approx([stats.binom.logpmf(1, 4, 0.25), *stats.norm.logpdf([1, 3], 0.5)])


def test_censored_cases_count_with_their_tail_probability():
    data = read_data(examples.files("survival")[1]).values
    law = stats.weibull_min(1.5, scale=np.exp(-1 + 0.5 * data["treated"]) ** (-1 / 1.5))
    wanted = np.where(data["censored"] == 1, law.logsf(data["followup"]), law.logpdf(data["time"]))
    assert points(examples.load("survival"), alpha=-1, beta=0.5, shape=1.5)[1] == pytest.approx(wanted)


def test_a_site_is_one_point():
    data = read_data(examples.files("occupancy")[1]).values
    found, psi = data["y"].sum(axis=1), stats.logistic.cdf(0.3 + data["forest"])
    labels, values = points(examples.load("occupancy"), alpha=0.3, beta=1, p=0.4)
    assert labels[1] == "y[2,1] and 3 more"
    assert values == pytest.approx(np.log(psi * 0.4**found * 0.6 ** (4 - found) + (1 - psi) * (found == 0)))


def test_chains_of_unequal_length_are_a_point_each():
    code = """model {
      for (i in 1:5) {
        s[i, 1] ~ dcat(c(1, 2, 3))
        for (t in 2:n[i]) { s[i, t] ~ dcat(move[s[i, t - 1], ]) }
        for (t in 1:n[i]) { y[i, t] ~ dpois(r * s[i, t]) }
      }
      r ~ dexp(1)
    }"""
    rng, lengths = np.random.default_rng(0), [2, 6, 1, 3, 2]
    y, move = rng.poisson(3, (5, 6)), rng.dirichlet(np.ones(3), 3)

    def total(row):
        paths = np.array(list(itertools.product(range(3), repeat=len(row))))
        prior = (paths[:, 0] + 1) / 6 * move[paths[:, :-1], paths[:, 1:]].prod(axis=1)
        return np.log(prior @ stats.poisson.pmf(row, 1.5 * (paths + 1)).prod(axis=1))

    found = points(jg.Model(code, {"y": y, "n": lengths, "move": move}), r=1.5)[1]
    assert found == pytest.approx([total(row[:n]) for row, n in zip(y, lengths, strict=True)])


def test_nested_states_are_summed_out_together():
    code = """model {
      for (i in 1:2) {
        z[i] ~ dbern(p)
        for (j in 1:3) { u[i, j] ~ dbern(0.2 + 0.5 * z[i]); y[i, j] ~ dnorm(u[i, j], 1) }
      }
      p ~ dbeta(1, 1)
    }"""
    y = np.array([[0.1, 2, 1], [-1, 0, 0.4]])
    given = [(q * stats.norm.pdf(y, 1) + (1 - q) * stats.norm.pdf(y)).prod(axis=1) for q in (0.2, 0.7)]
    assert points(jg.Model(code, {"y": y}), p=0.3)[1] == pytest.approx(np.log(0.7 * given[0] + 0.3 * given[1]))


def test_a_change_point_is_a_parameter():
    model = jg.Model(
        "model { for (i in 1:3) { y[i] ~ dnorm(step(i - k), 1) }; k ~ dcat(c(1, 1, 1)) }", {"y": [0, 2, 3]}
    )
    assert points(model, k=2)[1] == pytest.approx(stats.norm.logpdf([0, 1, 2]))
    assert np.isnan(model.dic(fit_of(k=[1, 2, 2])).plug_in_dic)


def test_loo_and_dic_match_the_exact_answers_for_a_normal_mean():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        import arviz as az

    rng, count, fits = np.random.default_rng(1), 4000, {}
    y = np.r_[np.nan, rng.normal(size=30)]
    seen = y[1:]
    for name, tau in (("narrow", 9), ("right", 1)):
        model = jg.Model("model { for (i in 1:31) { y[i] ~ dnorm(m, tau) }; m ~ dflat() }", {"y": y, "tau": tau})
        draws = rng.normal(seen.mean(), 1 / np.sqrt(30 * tau), (4, count // 4))
        fits[name] = model.log_likelihood(make_fit({"posterior/m": draws}, {}))
    loo = az.loo(fits["right"])
    exact = stats.norm.logpdf(seen, (seen.sum() - seen) / 29, np.sqrt(30 / 29)).sum()
    assert (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) == pytest.approx(exact, abs=4.5 * np.sqrt(2 / count))
    assert list(az.compare(fits).index) == ["right", "narrow"]
    # The deviance is its least value plus a chi-square on 1 degree of freedom, whose fourth central moment is 60.
    dic = model.dic(fits["right"])
    assert dic.penalty == pytest.approx(1, abs=4.5 * np.sqrt(56 / count) / 2)
    assert dic.plug_in_penalty == pytest.approx(1, abs=4.5 * np.sqrt(2 / count))
    least = -2 * stats.norm.logpdf(seen, seen.mean()).sum()
    assert dic.plug_in_dic == pytest.approx(least + 2, abs=9 * np.sqrt(2 / count))
    assert float(dic) == dic.mean_deviance + dic.penalty and str(dic).startswith(f"DIC {dic.dic:.1f}")


def test_faults_are_named():
    with pytest.raises(jg.ModelError, match="no draws of tau"):
        examples.load("line").log_likelihood(fit_of(alpha=[1], beta=[1]))
    with pytest.raises(jg.ModelError, match="no observed node"):
        jg.Model("model { m ~ dnorm(0, 1) }").log_likelihood(fit_of(m=[1]))
    with pytest.raises(jg.ModelError, match="batch"):
        examples.load("line").dic(make_fit({"posterior/tau": np.ones((1, 2, 3))}, {}, batch=True))
    with pytest.raises(jg.ModelError, match="expected a fit"):
        examples.load("line").dic({"tau": 1})
