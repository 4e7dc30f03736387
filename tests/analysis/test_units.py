"""Units with effects of their own: the matrix that each gets, and the rate of those that were never seen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import jaxgibbs as jg
from jaxgibbs.analysis.latents import Declined
from jaxgibbs.analysis.unit_blocks import UnitBlocks, find_units
from jaxgibbs.analysis.unseen_units import UnseenUnits
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.numerics.random_stream import RandomStream
from jaxgibbs.planner.policy import parents

SEEN, UNITS, SITES = 5, 12, 3
COMMUNITY = """model {{ rate ~ dunif(0, 1)
  for (k in 1:12) {{ w[k] ~ {flag}; a[k] ~ {effect}
    for (i in 1:3) {{ z[k, i] ~ dbern(w[k] * ilogit(a[k] + i)); y[k, i] ~ dbern(z[k, i] * 0.6) }} }}
  {extra} }}"""


def community_plan(flag="dbern(rate)", effect="dnorm(-3, 0.25)", extra="", **data):
    y = np.zeros((UNITS, SITES))
    y[:SEEN, 0] = 1
    return jg.Model(COMMUNITY.format(flag=flag, effect=effect, extra=extra), {"y": y} | data).plan()


def unseen_units(**changes):
    view = ModelView(community_plan(**changes).joint)
    return UnseenUnits(view, [latent for latent in view.joint.latents if latent.discrete], 4000, 8)


def test_many_candidates_give_the_marginal_likelihood_of_the_rate():
    units = unseen_units()
    (prior,), (rate,), (effects,) = units.priors().values(), units.rates, units.latents
    with precision_scope("float64"):

        def density(words):
            ev = Evaluator.traced({rate.leaf: jnp.array([0.7]), effects.leaf: jnp.zeros(UNITS)})
            return units.prepared(ev, RandomStream.from_words(words))(prior.density)

        found = np.exp(jax.jit(density)(np.array([1, 2], np.uint32)))
    points, weights = np.polynomial.hermite_e.hermegauss(60)
    missed = np.prod(1 - 0.6 * expit(2 * points[:, None] - 3 + np.arange(1, SITES + 1)), axis=1)
    mean, square = (weights @ x / weights.sum() for x in (missed, missed**2))
    np.testing.assert_allclose(found[:SEEN], 0.7)
    np.testing.assert_allclose(found[SEEN:], 0.3 + 0.7 * mean, atol=4 * 0.7 * np.sqrt((square - mean**2) / 4000))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"extra": "x ~ dnorm(a[12], 1)", "x": 1}, "read elsewhere"),
        ({"effect": "dnorm(rate, 0.25)"}, "read by more than the flags"),
    ],
)
def test_effects_that_matter_beyond_their_unit_get_no_candidates(changes, reason):
    with pytest.raises(Declined, match=reason):
        unseen_units(**changes)


def test_truncated_flags_get_no_candidates():
    with pytest.raises(Declined, match="bounded"):
        unseen_units(flag="dbin(rate, 1) T(, most[k])", most=np.arange(UNITS) < 9)


def test_effects_that_only_a_bound_ties_to_another_unit_get_no_candidates():
    code = """model { rate ~ dunif(0, 1)
      for (k in 1:4) { w[k] ~ dbern(rate); b[k] ~ dnorm(0, 1); a[k] ~ dunif(b[5 - k] - 1, b[5 - k] + 1)
        y[k] ~ dbin(w[k] * ilogit(a[k] + b[k]), 3) } }"""
    view = ModelView(jg.Model(code, {"y": [1, 0, 0, 0]}).plan().joint)
    with pytest.raises(Declined, match="depend on each other"):
        UnseenUnits(view, [latent for latent in view.joint.latents if latent.discrete], 8, 8)


@pytest.mark.parametrize(
    "changes",
    [
        {"effect": "dnorm(c[k] - 3, 0.25); c[k] ~ dbern(share)", "extra": "share ~ dunif(0, 1)"},
        {"extra": "for (j in 1:4) { v[j] ~ dbern(rate); u[j] ~ dbin(v[j] / 2, 3) }", "u": [0, 1, 0, 2]},
    ],
)
def test_no_candidates_are_drawn_given_the_states_of_another_sum(changes, monkeypatch):
    monkeypatch.setattr(parents, "MOST_CANDIDATE_WORK", np.inf)
    assert "unseen units" in str(community_plan())
    assert "unseen units" not in str(community_plan(**changes))


def test_crossed_effects_make_two_kinds_of_unit():
    code = """model { for (k in 1:20) { a[k] ~ dnorm(0, 1); for (j in 1:2) { b[k, j] ~ dnorm(0, 1) } }
      for (i in 1:30) { c[i] ~ dnorm(0, 1); d[i] ~ dnorm(0, 1)
        for (k in 1:20) { y[i, k] ~ dbern(ilogit(a[k] + b[k, 1] * i + b[k, 2] / i + c[i] + d[i] * k)) } } }"""
    view = ModelView(jg.Model(code, {"y": np.zeros((30, 20))}).plan().joint)
    latents = {latent.name: latent for latent in view.joint.latents}
    places = {latents[name]: 100 * k + latents[name].cells for k, name in enumerate("abcd")}
    species, sites = find_units(places, [], view.terms(view.joint.latents))
    assert sorted(species.T.tolist()) == [[k, 100 + 2 * k, 101 + 2 * k] for k in range(20)]
    assert sorted(sites.T.tolist()) == [[200 + i, 300 + i] for i in range(30)]


@pytest.mark.parametrize("xp", [np, jnp])
def test_the_matrices_decorrelate_each_unit_and_the_history_with_it(xp):
    rng, table = np.random.default_rng(0), np.array([[1, 2], [3, 4], [5, -1]])
    root = np.diag([1.0, 2, 3, 0.1, 1, 5])
    root[[3, 5, 4], [1, 3, 2]] = 0.2, -8, 2
    white, blocks = rng.normal(size=(1, 4, 200, 6)), UnitBlocks([table])
    draws, slopes = white @ root.T, -white @ np.linalg.inv(root)
    learned, q, g = jax.tree.map(lambda x: x[None, None], blocks.start()), draws, slopes
    with precision_scope("float64"):
        retune = jax.jit(blocks.retune, static_argnums=0) if xp is jnp else blocks.retune
        for _ in range(2):  # the second starts from the coordinates of the first
            learned, q, g = retune(xp, learned, q, g, np.ones(200, bool), 1.0, True)
        ev = Evaluator.traced(blocks.leaf_values(jax.tree.map(lambda x: x[0, 0], learned)))
        x, position = jnp.asarray(draws[0, 0, 0]), jnp.asarray(q[0, 0, 0])
        np.testing.assert_allclose(blocks.correlated(ev, position), x)
        np.testing.assert_allclose(blocks.decorrelated(ev, x), position)
    np.testing.assert_allclose(np.sum(np.asarray(q) * np.asarray(g), axis=-1), np.sum(draws * slopes, axis=-1))
    np.testing.assert_allclose(np.corrcoef(np.reshape(q, (-1, 6)).T), np.eye(6), atol=4 / 800**0.5)
