"""Spatial priors against dense normal algebra on small maps."""

import jax
import numpy as np
import pytest
from scipy import linalg, stats

import jaxgibbs as jg
from jaxgibbs.analysis.roughness import with_quick_slopes
from jaxgibbs.analysis.view import ModelView
from jaxgibbs.errors import DataError, ModelError
from jaxgibbs.graph.evaluate import Evaluator
from jaxgibbs.library import car
from jaxgibbs.library.backend import JAX, NUMPY
from jaxgibbs.library.registry import DISTRIBUTIONS, FUNCTIONS
from jaxgibbs.numerics.random_stream import RandomStream

RNG = np.random.default_rng(0)


def listed(weights):
    area, other = np.nonzero(weights)
    return {"adj": other + 1.0, "w": weights[area, other], "num": np.bincount(area, minlength=len(weights)) * 1.0}


def grid(rows, columns):
    row, column = np.divmod(np.arange(rows * columns), columns)
    sizes = np.random.default_rng(rows).uniform(0.5, 1, row.size)
    return (np.abs(row - row[:, None]) + np.abs(column - column[:, None]) == 1) * (sizes + sizes[:, None])


def laplacian(weights):
    return np.diag(weights.sum(axis=1)) - weights


def second_order(size):
    q = np.diff(np.eye(size), 2, axis=0).T @ np.diff(np.eye(size), 2, axis=0)
    return np.diag(np.diag(q)) - q


def joint_of(code, data):
    return jg.Model(f"model {{ {code} }}", data)._compiled.joint


def draws_of(record, parameters, count=4000):
    def draw(words):
        return record.draw(
            JAX, RandomStream.from_words(words), *(np.broadcast_to(x, (count, *x.shape)) for x in parameters)
        )

    with jax.enable_x64(True):
        return np.asarray(jax.jit(draw)(np.array([1, 2], np.uint32)))


def assert_normal(x, mean, covariance):
    errors = np.sqrt((np.outer(np.diag(covariance), np.diag(covariance)) + covariance**2) / len(x))
    assert (np.abs((x - mean).T @ (x - mean) / len(x) - covariance) <= 5 * errors + 1e-12).all()


ISLAND = linalg.block_diag(grid(2, 3), 0)
APART = linalg.block_diag(grid(4, 4), 0, grid(2, 3), 0)


@pytest.mark.parametrize(
    ("name", "weights", "more", "power"),
    [
        ("car.normal", APART, [], 10),
        ("car.normal", second_order(9), [], 4),
        ("dcar_normal", APART, [], 10),
        ("dcar_normal", second_order(9), [2, 1], 3.5),
        ("car.l1", APART, [], 20),
    ],
)
def test_the_power_of_the_precision(name, weights, more, power):
    x, own = RNG.normal(size=len(weights)), listed(weights).values()
    rough = x @ laplacian(weights) @ x / 2 if name != "car.l1" else np.sum(weights * np.abs(x - x[:, None])) / 2
    low, high = (DISTRIBUTIONS[name].log_density(NUMPY, x, *own, t, *more) for t in (1.0, 3.0))
    assert high - low == pytest.approx(power * np.log(3) - 2 * rough)


def test_a_connected_intrinsic_prior_is_proper():
    parameters = [*listed(ISLAND).values(), np.array(2.0)]
    record = car.bound(DISTRIBUTIONS["car.normal"], parameters)
    x = draws_of(record, parameters)
    assert_normal(x, 0, np.linalg.pinv(2 * laplacian(ISLAND)))
    differences = stats.multivariate_normal(cov=np.linalg.inv(2 * laplacian(ISLAND)[:5, :5]))
    assert record.log_density(NUMPY, x[:3], *parameters) == pytest.approx(differences.logpdf(x[:3, :5] - x[:3, 5:6]))


def test_the_proper_prior_in_both_orders():
    m, mean = RNG.uniform(0.5, 2, (2, 7))
    c = m[:, None] * ISLAND
    adj, weights, num = listed(c).values()
    lower, upper = (FUNCTIONS[name].compute(NUMPY, weights, adj, num, m) for name in ("min.bound", "max.bound"))
    assert (1 / lower, 1 / upper) == pytest.approx(np.sort(np.linalg.eigvals(c).real)[[0, -1]])
    covariance, rest = np.linalg.solve(np.eye(7) - 0.9 * upper * c, np.diag(m)) / 2, [m, np.array(2.0), 0.9 * upper]
    x = draws_of(car.bound(DISTRIBUTIONS["car.proper"], own := [mean, weights, adj, num, *rest]), own)
    assert_normal(x, mean, covariance)
    for parameters in (own, [adj, weights, num, mean, *rest]):
        found = DISTRIBUTIONS["dcar_proper"].log_density(NUMPY, x[:3], *parameters)
        assert found == pytest.approx(stats.multivariate_normal(mean, covariance).logpdf(x[:3]))


@pytest.mark.parametrize(
    ("prior", "weights"),
    [
        ("car.normal(adj, w, num, 2)", ISLAND),
        ("car.normal(adj, w, num, 2)", APART),
        ("car.normal(adj, w, num, 2)", second_order(30)),
        ("dcar_normal(adj, w, num, 2, 4, 1)", APART),
        ("car.proper(rep(a, n), w, adj, num, rep(1, n), 2, 0.1)", APART),
    ],
    ids=["island", "components", "second order", "zero mean", "proper"],
)
def test_a_normal_block_has_the_exact_posterior(prior, weights):
    """The draw is affine in its standard normal draws, so its moments can be read off."""
    n, is_proper = len(weights), "proper" in prior
    y = np.random.default_rng(1).normal(size=n)
    code = (
        f"a ~ dnorm(0, 0.1); b[1:n] ~ {prior}; for (i in 1:n) {{ y[i] ~ dnorm({'0' if is_proper else 'a'} + b[i], 3) }}"
    )
    joint = joint_of(code, listed(weights) | {"n": n, "y": y})
    law = ModelView(joint).normal_conditional(joint.latents)

    def draw(normal):
        ev = Evaluator.traced({})
        ev = ev.given(law.values(ev, law.system.factor(ev, law.roots).unwhiten(normal)))
        return jax.numpy.concatenate([ev(joint.value(joint.arrays[name])) for name in "ab"])

    with jax.enable_x64(True):
        inputs = np.eye(law.system.size + 1, law.system.size, -1)
        mean, *others = np.asarray(
            jax.jit(jax.vmap(draw), compiler_options={"xla_backend_optimization_level": 0})(inputs)
        )
    design, own = np.c_[np.full(n, 1.0 - is_proper), np.eye(n)], np.c_[np.full(n, -1.0 * is_proper), np.eye(n)]
    precision = (
        3 * design.T @ design + 2 * own.T @ (np.eye(n) - 0.1 * weights if is_proper else laplacian(weights)) @ own
    )
    precision[0, 0] += 0.1
    islands = np.eye(n + 1)[1:][~weights.any(axis=1) & prior.startswith("car")]
    basis = np.eye(n + 1) if is_proper else linalg.null_space(np.vstack([np.r_[0, np.ones(n)], islands]))
    covariance = basis @ np.linalg.solve(basis.T @ precision @ basis, basis.T)
    np.testing.assert_allclose(mean, covariance @ design.T @ (3 * y), atol=1e-9)
    np.testing.assert_allclose((others - mean).T @ (others - mean), covariance, atol=1e-9)


def test_a_large_map_has_the_same_gradient_by_its_table():
    weights = linalg.block_diag(grid(15, 15), 0)
    weights[0, 30:50] = weights[30:50, 0] = 1  # more neighbours than the table holds
    code = """t ~ dexp(1); for (k in 1:2) { b[k, 1:226] ~ car.normal(adj, w, num, k * t) }
    y ~ dnorm(b[1, 1] + b[2, 1], 1)"""
    joint = joint_of(code, listed(weights) | {"y": 0})
    quick = with_quick_slopes(joint.terms, joint.latents)
    assert sum(new is not old for new, old in zip(quick, joint.terms, strict=True)) == 1

    def density(terms, values):
        ev = Evaluator.traced({latent.leaf: x for latent, x in zip(joint.latents, values, strict=True)})
        return sum(ev(term).sum() for term in terms)

    def both(values):
        return [jax.value_and_grad(density, 1)(terms, values) for terms in (quick, joint.terms)]

    with jax.enable_x64(True):
        values = [RNG.uniform(0.5, 2, latent.leaf.size) for latent in joint.latents]
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-10, 1e-10), *jax.jit(both)(values))


@pytest.mark.parametrize("name", ["spatial.exp", "spatial.disc"])
def test_a_process_and_its_predictions(name):
    x, y, z = np.random.default_rng(2).uniform(size=(3, 11))
    d = np.hypot(x - x[:, None], y - y[:, None])
    r = np.minimum(d / 0.8, 1)
    k = np.exp(-((2 * d) ** 1.5)) if name == "spatial.exp" else (np.arccos(r) - r * np.sqrt(1 - r * r)) * 2 / np.pi
    code = f"""s[1:8] ~ {name}(rep(1, 8), x[1:8], y[1:8], 4, {"2, 1.5" if name == "spatial.exp" else "0.8"})
    u[1:3] ~ spatial.pred(rep(2, 3), x[9:11], y[9:11], s[])
    for (j in 1:3) {{ v[j] ~ spatial.unipred(2, x[8 + j], y[8 + j], s[]) }}"""
    joint, ev = joint_of(code, {"x": x, "y": y, "s": z[:8], "u": z[8:], "v": z[8:]}), Evaluator.on_host({})
    slopes = np.linalg.solve(k[:8, :8], k[:8, 8:]).T
    mean, covariance = 2 + slopes @ (z[:8] - 1), (k[8:, 8:] - slopes @ k[:8, 8:]) / 4
    expected = [
        stats.multivariate_normal(np.ones(8), k[:8, :8] / 4).logpdf(z[:8]),
        stats.multivariate_normal(mean, covariance).logpdf(z[8:]),
        *stats.norm(mean, np.sqrt(np.diag(covariance))).logpdf(z[8:]),
    ]
    assert np.concatenate([ev(factor.density) for factor in joint.factors]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"adj": [2, 1, 3, 1]}, "not symmetric: area 2 lists 3, but 3 does not list 2; area 3 lists 1, but 1 does not"),
        ({"adj": [2, 1, 3, 3]}, "own neighbour: area 3 lists 3"),
        ({"adj": [1, 0, 2, 1]}, "areas 1 to 3: area 2 lists 0"),
        ({"adj": [2, 1, 1, 2]}, "twice: area 2 lists 1"),
        ({"num": [1, 2, 2]}, "add up to 5, but the list of neighbours has 4"),
        ({"num": [1.5, 1.5, 1]}, "counts: area 1 has 1.5"),
        ({"w": [1, 1, 1, 2]}, "areas 2 and 3 have 1 and 2"),
        ({"w": [1, 1, 1]}, "length 3"),
        ({"w": [1, 1, -1, -1]}, "negative weights"),
    ],
)
def test_a_bad_map_is_explained(change, words):
    data = {"adj": [2, 1, 3, 2], "w": [1, 1, 1, 1], "num": [1, 2, 1]} | change
    with pytest.raises(DataError, match=words):
        joint_of("b[1:3] ~ car.normal(adj[], w[], num[], 1)", data)


def test_a_map_must_be_data_and_a_prediction_needs_a_process():
    with pytest.raises(ModelError, match=r"is unknown, but car\.normal needs it as data"):
        joint_of("w ~ dexp(1); b[1:2] ~ car.normal(c(2, 1), c(w, w), c(1, 1), 1)", {})
    with pytest.raises(ModelError, match="not the whole of one"):
        joint_of("for (i in 1:2) { s[i] ~ dnorm(0, 1) }; v ~ spatial.unipred(0, 1, 1, s[])", {})
