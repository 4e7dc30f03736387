"""Exact conditionals against the joint density, and the sums behind them against brute force."""

import itertools

import jax
import numpy as np
import pytest
import scipy.stats
from quick_compilation import quickly
from scipy.special import logsumexp

import jaxgibbs as jg
from jaxgibbs.analysis import conjugacy
from jaxgibbs.analysis.gaussian import NormalSystem, normal_factors
from jaxgibbs.analysis.sparse_cholesky import CholeskyFactor, SparseCholesky
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.backend.compile import precision_scope
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.library.supports import POSITIVE_DEFINITE, SIMPLEX
from jaxgibbs.numerics import forward
from jaxgibbs.numerics.random_stream import RandomStream

pytestmark = pytest.mark.filterwarnings("ignore:The model does not use")

_rng = np.random.default_rng(0)
DATA = {
    "y": _rng.gamma(2, size=6),
    "x": _rng.normal(size=6),
    "Y": _rng.normal(size=(6, 2)),
    "k": [1, 0, 0, 1, 0, 0],
    "c": [1, 2, 3, 1, 2, 2],
    "R": [[2, 0.7], [0.7, 1]],
    "X": _rng.normal(size=(60, 8)),
    "long": _rng.normal(size=60),
    "weight": _rng.gamma(2, size=60),
    "g": _rng.integers(1, 21, 60),
}


@pytest.fixture(autouse=True)
def _float64():
    with precision_scope("float64"):
        yield


def random_value(latent, rng):
    values, size = latent.leaf.range, latent.leaf.size
    if latent.support == SIMPLEX:
        return rng.dirichlet(np.ones(latent.shape), latent.rows).T.ravel()
    if latent.support == POSITIVE_DEFINITE:
        roots = rng.normal(size=(latent.rows, latent.shape[0], 4))
        return np.einsum("rik,rjk->ijr", roots, roots).ravel()
    if latent.name == "z":  # 1 wherever k is
        return np.array([1.0, 0, 1, 1, 0, 1])
    if latent.discrete:
        return rng.integers(values.lower, values.upper + 1, size).astype(float)
    return rng.uniform(0.1, 0.9, size) if values.lower == 0 else rng.normal(size=size)


class Setting:
    """A model at a random state, and its latents of the variables named a and b."""

    def __init__(self, priors, row):
        self.joint = jg.Model(f"model {{ {priors}\n for (i in 1:6) {{ {row} }} }}", DATA).plan().joint
        self.rng, self.view = np.random.default_rng(1), ModelView(self.joint)
        self.ev = Evaluator.on_host({latent.leaf: random_value(latent, self.rng) for latent in self.joint.latents})
        self.latents = [latent for latent in self.joint.latents if latent.name in ("a", "b")]

    def assert_proportional(self, log_density):
        gaps = []
        for _ in range(6):
            values = {latent.leaf: random_value(latent, self.rng) for latent in self.latents}
            ev = self.ev.given(values)
            whole = sum(ev(factor.checked).sum() for factor in self.joint.factors)
            gaps.append(whole - log_density(np.concatenate([*values.values()])))
        assert np.ptp(gaps) < 1e-8


LABELS = "s[i] ~ dcat(c(1, 1)); "


@pytest.mark.parametrize(
    ("priors", "row"),
    [
        ("a ~ dgamma(2, 3); m ~ dnorm(0, a / 4)", "y[i] ~ dnorm(m * x[i], a * c[i])"),
        ("a ~ dexp(2)", "z[i] ~ dbern(0.5); k[i] ~ dpois(z[i] * a * y[i])"),
        ("for (j in 1:3) { a[j] ~ dgamma(j, 2) }; v ~ dexp(1)", "y[i] ~ dweib(v, a[c[i]])"),
        ("for (j in 1:2) { a[j] ~ dchisqr(3) }", LABELS + "y[i] ~ dnorm(0, a[s[i]])"),
        ("a ~ dgamma(2, 3); v ~ dexp(1)", "y[i] ~ dgamma(v, v * a); x[i] ~ ddexp(0, a)"),
        ("a ~ dbeta(2, 0.5)", "z[i] ~ dbern(0.5); k[i] ~ dbin(z[i] * a, c[i])"),
        ("a ~ dunif(0, 1)", "c[i] ~ dnegbin(a, y[i]); k[i] ~ dbern(1 - a)"),
        ("for (j in 1:2) { a[j, 1:3] ~ ddirch(c(j, 2, 0.5)) }", LABELS + "c[i] ~ dcat(a[s[i], ])"),
        ("a[1:3] ~ ddirch(c(1, 2, 3)); c[1:3] ~ dmulti(a, 6)", "s[i] ~ dcat(a); y[i] ~ dnorm(s[i], 1)"),
        ("a[1:2, 1:2] ~ dwish(R, 3); m[1:2] ~ dmnorm(c(0, 1), a)", "Y[i, ] ~ dmnorm(m, a)"),
        ("for (j in 1:2) { a[j, 1:2, 1:2] ~ dwish(R, 2 + j) }", LABELS + "Y[i, ] ~ dmnorm(c(0, 1), a[s[i], , ])"),
    ],
)
def test_a_conjugate_conditional_is_proportional_to_the_joint_density(priors, row):
    setting = Setting(priors, row)
    (latent,) = setting.latents
    found = conjugacy.conditional(setting.view.factors([latent]), latent)
    first, *rest = map(setting.ev, found.parameters)

    def log_density(x):
        if found.family == "gamma":
            return scipy.stats.gamma.logpdf(x, first, scale=1 / rest[0]).sum()
        if found.family == "beta":
            return scipy.stats.beta.logpdf(x, first, rest[0]).sum()
        if found.family == "Dirichlet":
            return np.sum((first - 1) * np.log(x))
        matrices, rates = (np.moveaxis(m.reshape(2, 2, -1), -1, 0) for m in (x, rest[0]))
        rows = zip(matrices, first, rates, strict=True)
        return sum(scipy.stats.wishart.logpdf(m, freedom, np.linalg.inv(r + r.T)) for m, freedom, r in rows)

    setting.assert_proportional(log_density)


def moments(elimination, ev, parts, shift):
    """The mean, covariance and log determinant behind a draw, which is affine in its noise."""
    noise = np.r_[np.zeros((1, shift.size)), np.eye(shift.size)]
    draws = jax.vmap(lambda normal: elimination.draw(ev, parts, shift, normal))
    x, log_determinant = jax.device_get(quickly(draws, noise))
    return x[0], (x[1:] - x[0]).T @ (x[1:] - x[0]), log_determinant[0]


@pytest.mark.parametrize(
    ("priors", "row"),
    [
        ("a ~ dnorm(1, 2); b ~ dnorm(a / 2, t); t ~ dexp(1)", "y[i] ~ dlnorm(a - b * x[i] + a * c[i] + t, t * c[i])"),
        ("for (j in 1:2) { a[j] ~ dnorm(j, 1); t[j] ~ dexp(1) }", LABELS + "y[i] ~ dnorm(a[s[i]], t[s[i]])"),
        ("a ~ dnorm(0, 1); m ~ dnorm(0, 1)", "z[i] ~ dbern(0.5); y[i] ~ dnorm(z[i] * a * m + x[i], 2)"),
        (
            "a[1:2] ~ dmnorm.vcov(c(1, 2), R); P[1:2, 1:2] ~ dwish(R, 3)",
            "b[i, 1:2] ~ dmnorm(a, P); Y[i, ] ~ dmnorm(R %*% b[i, ], R)",
        ),
        (
            "a[1] ~ dnorm(0, 1); r ~ dnorm(0, 1); for (j in 2:60) { a[j] ~ dnorm(r * a[j - 1], weight[j]) }",
            "y[i] ~ dnorm(a[10 * i], 1)",
        ),
        (
            """for (j in 1:8) { a[j] ~ dnorm(0, 1) }; for (j in 1:20) { b[j] ~ dnorm(0, u) }; t ~ dexp(1); u ~ dexp(1)
            for (j in 1:60) { long[j] ~ dnorm(inprod(X[j, ], a) + b[g[j]], t * weight[j]) }""",
            "y[i] ~ dnorm(sum(a), 1)",
        ),
        (
            """for (j in 1:8) { a[j] ~ dnorm(0, 1) }; t ~ dexp(1); mu <- X %*% a
            for (j in 1:60) { long[j] ~ dnorm(mu[j] + t, t * weight[j]) }""",
            "y[i] ~ dnorm(a[i], exp(t * x[i]))",
        ),
    ],
    ids=["weighted", "mixture", "switched", "multivariate", "chain", "effects", "stored products"],
)
def test_a_normal_conditional_is_proportional_to_the_joint_density(priors, row):
    setting = Setting(priors, row)
    forms = [own.form for own in normal_factors(setting.view.factors(setting.latents), setting.latents)]
    system, ev = NormalSystem(forms, [latent.leaf for latent in setting.latents]), setting.ev
    parts = [part and jax.numpy.asarray(ev(part)) for part in system.matrix]
    mean, covariance, _ = moments(system.cholesky, Evaluator.traced({}), parts, jax.numpy.asarray(ev(system.shift)))
    setting.assert_proportional(scipy.stats.multivariate_normal(mean, covariance).logpdf)


def _grid(side):
    line = np.eye(side, k=1)
    return np.kron(line, np.eye(side)) + np.kron(np.eye(side), line)


PATTERNS = {
    "diagonal": lambda rng: np.zeros((9, 9)),
    "small": lambda rng: np.ones((4, 4)),
    "full": lambda rng: np.ones((20, 20)),
    "chain": lambda rng: np.eye(33, k=1),
    "second-order chain": lambda rng: np.eye(30, k=1) + np.eye(30, k=2),
    "chain with a border": lambda rng: np.eye(40, k=1) + (np.arange(40) < 2),
    "tree": lambda rng: np.arange(40) == rng.integers(np.maximum(np.arange(40), 1))[:, None],
    "grid": lambda rng: _grid(7),
    "sparse": lambda rng: rng.uniform(size=(50, 50)) < 0.02,
    "filling": lambda rng: rng.uniform(size=(50, 50)) < 0.08,
}


def sparse_system(pattern):
    rng = np.random.default_rng(0)
    linked = PATTERNS[pattern](rng)
    count, order = len(linked), rng.permutation(len(linked))
    upper = np.triu((linked + linked.T)[order][:, order] != 0, 1) * rng.normal(size=(count, count))
    matrix = upper + upper.T + np.diag(np.abs(upper + upper.T).sum(axis=0) + rng.uniform(0.1, 1, count))
    elimination, shift = SparseCholesky(*np.nonzero(upper), count), rng.normal(size=count)
    kind, position = elimination.locate(*np.nonzero(matrix))
    entries = matrix[matrix != 0]
    parts = [np.bincount(position[kind == k], entries[kind == k], n) for k, n in enumerate(elimination.sizes)]
    parts = [jax.numpy.asarray(part) if part.size else None for part in parts]
    return matrix, shift, elimination, parts


@pytest.mark.parametrize("pattern", ["small", "chain with a border", "tree"])
def test_whitening_undoes_colouring(pattern):
    _, shift, elimination, parts = sparse_system(pattern)

    def there_and_back(normal):
        factors = CholeskyFactor(elimination, Evaluator.traced({}), parts, jax.numpy.asarray(shift))
        return factors.whiten(factors.unwhiten(normal))

    normal = np.random.default_rng(1).normal(size=shift.size)
    np.testing.assert_allclose(quickly(there_and_back, normal), normal, atol=1e-10)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_elimination_agrees_with_dense_linear_algebra(pattern):
    matrix, shift, elimination, parts = sparse_system(pattern)
    mean, covariance, log_determinant = moments(elimination, Evaluator.traced({}), parts, jax.numpy.asarray(shift))
    np.testing.assert_allclose(mean, np.linalg.solve(matrix, shift), atol=1e-10)
    np.testing.assert_allclose(covariance, np.linalg.inv(matrix), atol=1e-10)
    assert log_determinant == pytest.approx(np.linalg.slogdet(matrix)[1])


def test_a_chain_takes_about_log2_rounds():
    elimination = SparseCholesky(np.arange(4095), np.arange(1, 4096), 4096)
    assert len(elimination.rounds) <= 13
    assert elimination.dense.size <= 6


def chain_table(gap):
    """Log weights (step, state before, state, lane), with impossible moves and a range that exp would lose."""
    table = np.random.default_rng(0).normal(size=(5, 3, 3, 2)) + np.array([-2000, 900, 0, 0, 0])[:, None, None, None]
    table[0] = table[0, 0]
    table[1, 0, 1], table[2, :, 2, 0], table[3, 1, 0] = -np.inf, -np.inf, np.nan
    table[2, :, 0] -= gap  # which the next step makes up for
    table[3, 0] += gap
    paths = np.array(list(itertools.product(range(3), repeat=5)))
    weights = table[np.arange(5), np.c_[np.zeros(len(paths), int), paths[:, :-1]], paths].sum(axis=1)
    return table, paths, np.where(np.isnan(weights), -np.inf, weights)


def in_blocks(table, blocks):
    order, laid = forward.block_order(5, blocks), np.zeros((3, 3, 5 + -5 % blocks, table.shape[3]))
    laid[:, :, order] = np.moveaxis(table, 0, 2)
    return laid, order


@pytest.mark.parametrize("blocks", [1, 2])
def test_the_forward_sum_and_its_gradient_agree_with_a_sum_over_all_paths(blocks):
    both = jax.jit(jax.value_and_grad(lambda table: forward.sum_out_chains(forward.side_by_side(table, blocks, 5))))
    for gap in (0, 1000):
        table, paths, weights = chain_table(gap)
        laid, order = in_blocks(table, blocks)
        value, slope = both(laid)
        # Each of the 3 states before the first step counts once in each of the 2 lanes.
        assert value == pytest.approx(logsumexp(weights, axis=0).sum() + 2 * np.log(3), abs=1e-9)
        shares, expected = np.exp(weights - logsumexp(weights, axis=0)), np.zeros(table.shape)
        for t in range(1, 5):
            np.add.at(expected[t], (paths[:, t - 1], paths[:, t]), shares)
        np.add.at(expected[0], (slice(None), paths[:, 0]), shares / 3)
        np.testing.assert_allclose(np.moveaxis(slope[:, :, order], 2, 0), expected, atol=1e-12)


def assert_frequencies(draws, log_weights):
    counts, shares = np.bincount(draws, minlength=log_weights.size), np.exp(log_weights - logsumexp(log_weights))
    least, most = scipy.stats.binom.interval(1 - 1e-7, draws.size, shares)
    assert np.all((counts >= least) & (counts <= most))


@pytest.mark.parametrize("blocks", [1, 2])
def test_backward_sampling_draws_each_path_by_its_weight(blocks):
    @jax.jit
    def draw(table):
        return forward.draw_chains(RandomStream.from_words(np.uint32([1, 2])), forward.side_by_side(table, blocks, 5))

    for gap in (0, 1000):
        table, _, weights = chain_table(gap)
        laid, order = in_blocks(np.tile(table, 20_000), blocks)
        states, possible = jax.device_get(draw(laid))
        assert possible.all()
        for lane in range(2):
            assert_frequencies(np.ravel_multi_index(states[order, lane::2], (3,) * 5), weights[:, lane])


def test_blocks_that_are_drawn_apart_fail_that_test(monkeypatch):
    """The planted error ends every block in the state in which the whole chain ends."""
    over_steps = forward._over_steps

    def unlinked(step, carry, xs, reverse=False):
        last, states = over_steps(step, carry, xs, reverse)
        return last, jax.numpy.broadcast_to(carry, states.shape) if reverse and carry.ndim == 1 else states

    monkeypatch.setattr(forward, "_over_steps", unlinked)
    with pytest.raises(AssertionError):
        test_backward_sampling_draws_each_path_by_its_weight(2)


@pytest.mark.parametrize("states", [4, 25])
def test_independent_states_are_summed_and_drawn_by_their_weights(states):
    weights = np.r_[-np.inf, np.random.default_rng(0).normal(-800, 1, states - 2), -np.inf]
    table = np.c_[np.tile(weights[:, None], 20_000), np.full(states, -np.inf)]
    draw = jax.jit(lambda table: forward.draw_states(RandomStream.from_words(np.uint32([1, 2])), table))
    chosen, possible = jax.device_get(draw(table))
    assert possible[:-1].all()
    assert not possible[-1]
    assert_frequencies(chosen[:-1], weights)
    value, slope = jax.jit(jax.value_and_grad(forward.sum_out))(table[:, :1])
    assert value == pytest.approx(logsumexp(weights))
    np.testing.assert_allclose(slope[:, 0], np.exp(weights - logsumexp(weights)))
