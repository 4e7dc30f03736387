"""Sums over chains of counts, against a list of all their values."""

import itertools

import jax
import numpy as np
import pytest
import scipy.special
from quick_compilation import quickly

import jaxgibbs as jg
from jaxgibbs.analysis.count_chains import find_chains
from jaxgibbs.analysis.count_sums import ChainSum
from jaxgibbs.analysis.latents import Declined, cell_numbers
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.numerics.random_stream import RandomStream

WIDTH, DRAWS, NA = 4, 4000, np.nan
OPEN = """for (i in 1:2) {{
  N[i, 1] ~ dpois({first})
  for (t in 2:3) {{ S[i, t] ~ dbin({stay}, N[i, t - 1]); R[i, t] ~ dpois({arrive}); N[i, t] <- S[i, t] + R[i, t] }}
  for (t in 1:3) {{ y[i, t] ~ dbin(a, N[i, t]) }}
}}"""
RAGGED = {"y": [[1, 2, NA], [0, 1, 2]], "x": [0.5, 1.0, 0.8]}
MODELS = {
    "alike": (OPEN.format(first="2 * a", stay="a", arrive="a * x[1]"), RAGGED),
    "by year and site": (OPEN.format(first="x[i]", stay="a * x[t]", arrive="x[i] * N[i, t - 1] + a"), RAGGED),
    "three terms": (
        """A[1] ~ dcat(c(1, 2)); B[1] ~ dpois(a) T(, 2); N[1] <- A[1] + B[1]
        A[2] ~ dbin(a, N[1]); B[2] ~ dpois(a * N[1]) T(1, ); C ~ dnegbin(a, 2); N[2] <- sum(A[2], B[2], C) + 1
        for (t in 1:2) { y[t] ~ dpois(N[t]) }; w ~ dbin(a, C)""",
        {"y": [2, 3], "w": 1},
    ),
    "thinning": (
        "N[1] ~ dpois(3); for (t in 2:4) { N[t] ~ dbin(a, N[t - 1]) }; y ~ dbin(a, N[4])",
        {"y": 1},
    ),
    "flag above a chain": (
        "for (i in 1:2) { z[i] ~ dbern(a) }" + OPEN.format(first="z[i]", stay="a", arrive="a * z[i]"),
        {"y": [[0, 0, NA], [0, 1, NA]]},
    ),
    "flag above counts": (
        """for (i in 1:2) {
        z[i] ~ dbern(a); for (t in 1:2) { N[i, t] ~ dpois(z[i] * a); y[i, t] ~ dbin(a, N[i, t]) } }""",
        {"y": [[0, 0], [0, 1]]},
    ),
}


class Listed:
    """A model with one real unknown, `a`, and every state of the others that the window holds."""

    def __init__(self, code, data):
        self.joint = joint = jg.Model(f"model {{ a ~ dbeta(1, 1); {code} }}", data).plan().joint
        self.a, *others = sorted(joint.latents, key=lambda latent: latent.discrete)
        flags, counts = ([p for p in others if (p.name == "z") == kind] for kind in (True, False))
        self.terms = ModelView(joint).terms(others)
        self.sum = ChainSum(find_chains(self.terms, counts, flags), WIDTH)
        self.tables, self.places = self.sum.tables(self.terms, self.a.leaf.leaves), cell_numbers(self.sum.latents)
        ranges = [(p.leaf.range, p.leaf.size) for p in self.sum.latents]
        values = [range(int(r.lower), int(min(r.upper + 1, WIDTH))) for r, size in ranges for _ in range(size)]
        states = np.array([*itertools.product(*values)], float)
        self.states = states[(self.host(states, 0.5)(self.sum.totals) < WIDTH).all(axis=1)]

    def values(self, states, a):
        return {leaf: states[..., at] for leaf, at in self.places.items()} | {self.a.leaf: a * np.ones(1)}

    def host(self, states, a):
        return Evaluator.on_host(self.values(states, a))

    def log_density(self, states, a):
        ev = self.host(states, a)
        return np.nan_to_num(sum(ev(term).sum(axis=-1) for term in self.terms), nan=-np.inf, neginf=-np.inf)

    def traced(self, state, a):
        return Evaluator.traced(self.values(jax.numpy.asarray(state), a) | {self.sum.anchor: np.zeros(1)})

    def log_marginal(self, state, a):
        ev = self.sum.candidates(self.traced(state, a))
        return self.sum.log_marginal(ev, self.tables) + sum(ev(term).sum() for term in self.tables.rest)


def run(function, *arguments):
    with precision_scope("float64"):
        return jax.device_get(quickly(function, *arguments))


@pytest.mark.parametrize("name", MODELS)
def test_the_sum_its_slope_and_its_draws_are_those_of_the_listed_states(name):
    own, a = Listed(*MODELS[name]), 0.6
    low, weights, high = (own.log_density(own.states, a + step) for step in (-1e-6, 0, 1e-6))
    state, total = own.states[weights.argmax()], scipy.special.logsumexp(weights)

    def draw(words):
        values = own.sum.draw(own.traced(state, a), own.tables, RandomStream.from_words(words))
        return jax.numpy.concatenate([values[leaf] for leaf in own.places])

    def both(a, words):
        return jax.value_and_grad(lambda a: own.log_marginal(state, a))(a), jax.vmap(draw)(words)

    (value, slope), draws = run(both, a, np.random.default_rng(1).integers(2**32, size=(DRAWS, 2), dtype=np.uint32))
    spare = np.log(2) if "flag" in name else 0  # the stand-in flag of chains that have none takes both values
    assert value - spare == pytest.approx(total, abs=1e-9)
    assert slope == pytest.approx((scipy.special.logsumexp(high) - scipy.special.logsumexp(low)) / 2e-6, abs=1e-5)
    assert np.isfinite(own.log_density(draws, a)).all()
    for first, second in itertools.combinations_with_replacement(range(draws.shape[1]), 2):
        exact, law = own.states[:, first] * own.states[:, second], np.exp(weights - total)
        error = np.sqrt(law @ (exact - law @ exact) ** 2 / DRAWS)
        assert abs(np.mean(draws[:, first] * draws[:, second]) - law @ exact) <= 4.5 * error + 1e-9


def test_a_path_that_leaves_the_window_is_held_and_not_cut_off():
    own = Listed(*MODELS["thinning"])
    state = np.array([9.0, 5, 3, 2])

    def both(a, words):
        return own.log_marginal(state, a), [
            *own.sum.draw(own.traced(state, a), own.tables, RandomStream(words)).values()
        ]

    value, values = run(both, 0.6, np.uint64(1))
    assert value == pytest.approx(own.log_density(state, 0.6))
    assert np.array_equal(np.concatenate(values), state)


def test_only_sites_that_are_alike_share_a_transition_matrix():
    alike, unlike = (Listed(*MODELS[name]).tables.nodes[-2:] for name in ("alike", "by year and site"))
    assert [node.size for node in alike] == [1, 1]
    assert [node.size for node in unlike] == [2, 2]


@pytest.mark.parametrize(
    "code",
    [
        "A ~ dpois(a); B ~ dpois(A); C ~ dpois(A * B); y ~ dpois(C + 1)",
        "A ~ dpois(a); B ~ dpois(A); C ~ dpois(A); y ~ dpois(B + 1); w ~ dpois(C + 1)",
        "A ~ dpois(a); B ~ dpois(a); C ~ dpois(a); y ~ dpois(A + B); w ~ dpois(B + C)",
        "A ~ dpois(a); B ~ dpois(a); y ~ dpois(A + B + A); w ~ dpois(a)",
        "A ~ dpois(a); B ~ dpois(a); y ~ dpois(A + B); C ~ dpois(A); w ~ dpois(C)",
    ],
    ids=["second order", "tree", "overlapping sums", "weighted sum", "one term of the total before"],
)
def test_other_structures_are_declined(code):
    with pytest.raises(Declined):
        Listed(code, {"y": 1} | ({"w": 1} if "w ~" in code else {}))
