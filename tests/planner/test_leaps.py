"""Leaps between modes: which models get them, that they keep the posterior, and that they find each mode's mass."""

from dataclasses import replace

import numpy as np
import pytest
from geweke import Experiment
from geweke_models.tools import choose, no_jacobian, wrap
from moments import assert_posterior_mean
from scipy import stats

import jaxgibbs as jg
from jaxgibbs.analysis.landscape import Landscape
from jaxgibbs.mcmc.mixture import Mixture
from jaxgibbs.mcmc.peaks import Peaks, owners
from jaxgibbs.planner.rules import leaps

pytestmark = pytest.mark.filterwarnings("ignore:The model does not use")

X = np.linspace(0.05, 1, 12)


def names(code, **data):
    return {update.name for update in jg.Model(f"model {{ {code} }}", {"x": X} | data).plan().updates}


@pytest.mark.parametrize(
    ("priors", "row", "y", "leaps"),
    [
        ("b ~ dnorm(0, 1.0E-6)", "dnorm(b * b * x[i], 100)", 2 * X, True),
        ("b ~ dunif(0, 1.0E-4)", "dnorm(sin(1.0E6 * b * x[i]), 4)", np.sin(20 * X), True),
        ("a ~ dnorm(0, 0.01); b ~ dnorm(0, 0.01)", "dpois(a + b * x[i])", np.floor(4 * X * X), True),
        ("a ~ dnorm(0, 0.01); b ~ dnorm(0, 0.01)", "dpois(a + b * x[i])", np.round(400 + 50 * X), False),
        ("a ~ dnorm(0, 1.0E-6); tau ~ dgamma(0.001, 0.001)", "dnorm(a, tau)", X, False),
        ("b ~ dnorm(0, 1.0E-6)", "dpois(exp(b * x[i]))", np.ones(12), False),
    ],
)
def test_only_several_modes_or_a_touched_wall_call_for_leaps(priors, row, y, leaps):
    assert ("leap" in names(f"{priors}; for (i in 1:12) {{ y[i] ~ {row} }}", y=y)) == leaps


def test_a_plateau_alone_gets_no_step_size_to_diverge_with():
    assert "hmc" not in names("y ~ dpois(10 + k); k ~ dgamma(0.001, 0.001)", y=24)


def test_a_component_that_drifts_onto_a_heavier_mode_counts_for_that_one():
    peaks = Peaks(np.array([[0.0], [-30.0], [9.0]]), np.array([0.0, -20.0, -2.0]), np.array([[[1.0]], [[50]], [[1]]]))
    assert owners(peaks, np.array([[0.1], [-1.0], [8.0]])).tolist() == [0, 0, 2]
    assert owners(peaks, np.array([[9.0], [-20.0], [8.0]])).tolist() == [0, 1, 2]


def test_leaps_take_over_from_the_jumps_of_a_continuous_change_point():
    """The step has several modes. Its height is integrated out for the exact answer."""
    y, grid = np.sin(6 * X + 1.5) + np.abs(X - 0.5), np.linspace(0, 1, 2001)[:, None]
    code = """model { k ~ dunif(0, 1); b ~ dnorm(0, 1); late <- step(k - 0.5)
      for (i in 1:12) { y[i] ~ dnorm(b * step(x[i] - k) + 0.2, 4) } }"""
    after = (grid <= X).astype(float)
    precision = 1 + 4 * after.sum(axis=1)
    mass = np.exp(0.5 * (4 * after @ (y - 0.2)) ** 2 / precision) / np.sqrt(precision)
    costs = {own.name: own.cost for own in jg.Model(code, {"x": X, "y": y}).plan().updates}
    assert costs["jump"] < costs["leap"]
    assert_posterior_mean(code, {"x": X, "y": y}, "late", mass[1000:].sum() / mass.sum())


def test_a_narrow_mode_far_from_the_prior_gets_its_mass():
    """The prior and the likelihood are Cauchy peaks of scales 0.01 and 0.03, whose masses go as 0.03 to 0.01."""
    code = "model { a ~ dt(0, 1.0E4, 1)  y ~ dt(a, pow(0.03, -2), 1)  far <- step(a - 10) }"
    assert_posterior_mean(code, {"y": 20}, "far", 0.25)


def test_initial_values_choose_among_mirror_images_but_not_among_other_modes():
    def positive_shares(mean, **options):
        code = f"model {{ b ~ dnorm({mean}, 1)  y ~ dnorm(b * b, 100) }}"
        fit = jg.Model(code, {"y": 4}).sample(seed=1, progress=False, **options)
        return (fit["posterior"]["b"].values > 0).mean(axis=1)

    assert (positive_shares(0, inits={"b": 1}) == 1).all()
    assert (abs(positive_shares(0) - 0.5) < 0.15).all()
    assert (abs(positive_shares(0.25, inits={"b": 1}) - 0.73) < 0.15).all()


def test_chains_of_a_larger_model_start_in_both_modes_and_learn_to_leap():
    """Only the prior tells b from -b."""
    code = """model { b ~ dnorm(0.25, 1)  positive <- step(b)
      for (i in 1:12) { u[i] ~ dnorm(0, 400)  y[i] ~ dpois(1000 * exp(b * b * x[i] + u[i])) } }"""
    model = jg.Model(code, {"x": X, "y": np.round(1000 * np.exp(4 * X))})
    fit = model.sample(seed=1, monitor=["b", "positive"], progress=False)
    assert "where the chains have been" in str(model.plan(fit))
    row = jg.summary(fit, "positive").iloc[0]
    assert abs(row["mean"] - 1 / (1 + np.exp(-1))) < 5 * row["sd"] / row["ess_bulk"] ** 0.5 < 0.1


def test_starts_share_out_the_modes_whatever_the_seed():
    code = "model { b ~ dnorm(1, 1)  for (i in 1:12) { y[i] ~ dnorm(b * b * x[i], 100) } }"
    compiled = jg.Model(code, {"x": X, "y": 2 * X})._compiled
    (latent,) = compiled.joint.latents
    for seed in range(10):
        starts = compiled.starter([{latent: np.full(1, np.nan)}] * 4, np.arange(1), seed)[0][latent]
        assert np.sum(starts > 0) == 2


def _accepted(rng, lanes, values, chances):
    """An exact sample of the posterior, from draws of the prior and the probability of the data at each."""
    kept = np.flatnonzero(rng.uniform(size=chances.size) < chances)[:lanes]
    return {name: x[kept] for name, x in values.items()}


def change_point(rng, lanes):
    """A batch is not surveyed, so all lanes have the same data."""
    n, y = 400_000, np.array([2, 4, 5])
    values = {"b": rng.normal(0.5, 2, n), "r": rng.gamma(8, 1 / 8, n), "k": choose(rng, np.ones((n, 3)))}
    mean = values["r"][:, None] * (1 + values["b"][:, None] ** 2 * (np.arange(1, 4) >= values["k"][:, None]))
    chances = np.prod(stats.poisson.pmf(y, mean) / stats.poisson.pmf(y, y), axis=1)
    return {"y": y, "w": np.ones(3)}, _accepted(rng, lanes, values, chances), {}


def mixture(rng, lanes):
    y, b = np.r_[-2 + X[:5], 1 + X[5:]], rng.normal(0, 2, (400_000, 2))
    parts = np.array([0.4, 0.6]) * np.exp(-0.5 * (y[:, None] - b[:, None]) ** 2)
    chances = parts.sum(axis=2).prod(axis=1)
    values = _accepted(rng, lanes, {"b": b, "z": choose(rng, parts)}, chances / chances.max())
    return {"y": y, "w": [0.4, 0.6]}, values, {}


def outliers(rng, lanes):
    """The small component takes either outlier. It may not be empty, as it often would be."""
    y, b = np.r_[-3.5, 3.5, 2 * X - 1], rng.normal(0, [2, 0.3], (100_000, 2))
    parts = np.array([0.03, 0.97]) * np.exp(-0.5 * (y[:, None] - b[:, None]) ** 2)
    z = choose(rng, parts)
    chances = parts.sum(axis=2).prod(axis=1) * (z == 1).any(axis=1)
    values = _accepted(rng, lanes, {"b": b, "z": z}, chances / chances.max())
    return {"y": y, "w": [0.03, 0.97], "one": 1}, values, {}


CODE = {
    outliers: """b[1] ~ dnorm(0, 0.25); b[2] ~ dnorm(0, 1 / 0.09); one ~ dbern(step(27 - sum(z)))
      for (i in 1:14) { z[i] ~ dcat(w); y[i] ~ dnorm(b[z[i]], 1) }""",
    change_point: """b ~ dnorm(0.5, 0.25); r ~ dgamma(8, 8); k ~ dcat(w)
      for (i in 1:3) { y[i] ~ dpois(r * (1 + b * b * step(i - k))) }""",
    mixture: "for (j in 1:2) { b[j] ~ dnorm(0, 0.25) }  for (i in 1:12) { z[i] ~ dcat(w); y[i] ~ dnorm(b[z[i]], 1) }",
}


def experiment(simulate):
    return Experiment(f"model {{ {CODE[simulate]} }}", simulate)


@pytest.mark.parametrize("simulate", CODE)
def test_a_surveyed_leap_keeps_the_posterior(simulate):
    outcome = experiment(simulate).run(only="leaps")
    assert min(outcome.moved.values()) > 0.2, outcome.moved
    assert outcome.z < outcome.limit, outcome.worst


def test_a_leap_within_one_mirror_image_keeps_the_posterior():
    def simulate(rng, lanes):
        b = rng.normal(size=100_000)
        return {"y": 1}, _accepted(rng, lanes, {"b": b}, np.exp(-2 * (b * b - 1) ** 2)), {}

    own = Experiment("model { b ~ dnorm(0, 1)  y ~ dnorm(b * b, 4) }", simulate)
    outcome = own.run(only="leaps", tune=lambda *_: leaps.Labelling(np.array(True)))
    assert min(outcome.moved.values()) > 0.2, outcome.moved
    assert outcome.z < outcome.limit, outcome.worst


def test_a_learned_leap_keeps_the_posterior_whatever_it_has_learned():
    own = experiment(change_point)
    reals = [latent for latent in own.plan.joint.latents if not latent.discrete]
    own.plan = replace(own.plan, updates=(leaps.LearnedLeap(Landscape(own.plan.selection.model, reals), 7),))

    def tune(parameters, rng):
        roots = np.tril(rng.uniform(0.2, 1, parameters.roots.shape))
        return Mixture.of(rng.uniform(size=len(roots)), rng.normal(size=parameters.centres.shape), roots)

    outcome = own.run(tune=tune)
    assert min(outcome.moved.values()) > 0.2, outcome.moved
    assert outcome.z < outcome.limit, outcome.worst


@pytest.mark.parametrize(
    "plant",
    [no_jacobian("r"), wrap(Mixture, "log_terms", lambda terms, *arguments: 0.7 * terms(*arguments))],
    ids=["no Jacobian", "flattened mixture"],
)
def test_a_planted_error_in_a_leap_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    outcome = experiment(change_point).run(only="leaps")
    assert outcome.z > outcome.limit


def test_a_leap_that_ignores_its_constraint_is_caught(monkeypatch):
    wrap(leaps.ConstrainedLeap, "_gain", lambda *_: 0.0)(monkeypatch)
    outcome = experiment(outliers).run(only="accepted by the constraints on z")
    assert outcome.z > outcome.limit
